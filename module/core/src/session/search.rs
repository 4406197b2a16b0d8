//! Looks for the replica that has a session, where a balancer hides which one a connection reaches.

use super::LinkSlot;
use crate::host::{Host, Millis, Reuse};
use crate::table::{Class, Key, Terms};

const TALLY_LIFETIME: Millis = 300_000;

/// The tries of one request, from its first "unknown session".
pub(super) struct Search<'a, H: Host> {
    slot: &'a LinkSlot<'a, H>,
    tried: Vec<u64>,
    /// Where its misses are left if it is cut short. Otherwise a deadline or a rate limit that stops every search
    /// would keep a lost session for ever. None for misses that prove nothing.
    tally: Option<Key>,
    earlier_misses: usize,
}

impl<'a, H: Host> Search<'a, H> {
    pub(super) fn for_session(slot: &'a LinkSlot<'a, H>, session: &str) -> Self {
        let host = slot.account.host;
        let tally = Key::of(host, "misses").and(bytemuck::bytes_of(&slot.key)).and(session).finish();
        let earlier_misses = host.table(|table| table.get(tally, None)).unwrap_or(0);
        Self { slot, tried: Vec::new(), tally: Some(tally), earlier_misses }
    }

    /// For a refusal that could also mean "no such route". Only a balancer makes that worth a search.
    pub(super) fn in_doubt(slot: &'a LinkSlot<'a, H>) -> Option<Self> {
        slot.account.host.table(|table| table.get::<()>(balancer_key(slot), None))?;
        Some(Self { slot, tried: Vec::new(), tally: None, earlier_misses: 0 })
    }

    /// After a refusal that may have come from the session's replica.
    pub(super) fn doubted(mut self) -> Self {
        self.settle();
        self.earlier_misses = 0;
        self
    }

    /// The next try, after a miss on `connection`.
    ///
    /// Only a new connection is a fair draw: the idle ones can all be the misses of other searches, whose hits are
    /// busy or closed.
    pub(super) fn after_miss(&mut self, connection: u64) -> Option<Reuse<'_>> {
        self.tried.push(connection);
        if self.tried.len() > self.least() && self.misses() > self.least() + self.retries() {
            self.settle();
            return None;
        }
        Some(if self.misses() > self.least() { Reuse::Never } else { Reuse::Avoid(&self.tried) })
    }

    pub(super) fn found(mut self, at_same_address: bool) {
        self.settle();
        if at_same_address {
            let (account, key) = (self.slot.account, balancer_key(self.slot));
            account
                .host
                .table(|table| table.put(key, &(), Terms::shared(account.settings().session_timeout)));
        }
    }

    /// Leaves nothing for the next request to continue.
    fn settle(&mut self) {
        if let Some(tally) = self.tally.take() {
            self.slot.account.host.table(|table| table.remove(tally));
        }
    }

    fn retries(&self) -> usize {
        self.slot.account.settings().session_retries
    }

    /// The tries on idle connections. So few misses are no news behind a balancer, and count for nothing alone.
    fn least(&self) -> usize {
        self.retries() / 4
    }

    fn misses(&self) -> usize {
        self.earlier_misses + self.tried.len()
    }
}

impl<H: Host> Drop for Search<'_, H> {
    fn drop(&mut self) {
        let Some(tally) = self.tally.filter(|_| self.tried.len() > self.least()) else { return };
        let account = self.slot.account;
        let terms = account.terms(Class::Cache, TALLY_LIFETIME);
        account.host.table(|table| table.put(tally, &self.misses(), terms));
    }
}

/// Marks a backend at which one address has turned a session away, and then known it.
fn balancer_key<H: Host>(slot: &LinkSlot<'_, H>) -> Key {
    Key::of(slot.account.host, "balancer").and(&slot.backend.location.name).finish()
}
