//! A client's session: opened by `initialize`, and found again on every request.

use std::rc::Rc;

use hmac::Mac;
use serde::{Deserialize, Serialize};

use super::store::{OUR_KEY, Store};
use super::{Account, LinkSlot, Profile};
use crate::Text;
use crate::config::Backend;
use crate::egress::hmac;
use crate::headers::Headers;
use crate::host::{Host, Millis};
use crate::protocol::{Error, Fault};
use crate::table::{Class, Key, MAX_VALUE};
use crate::{metrics, wait};

/// How often, at least, a session in use renews its links.
pub(super) const RENEWALS_PER_TIMEOUT: Millis = 4;

/// A session in the shared table.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) profile: Profile,
    /// The values of `mcp_session_header`. They never leave this node's memory.
    pub(crate) headers: Headers,
    /// When the session's other records and rows were last renewed, or that was last tried.
    renewed: Millis,
    /// The profile has a change that the store may lack.
    pub(super) is_unstored: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Session {
    pub(crate) id: Text,
    pub(crate) record: Record,
    pub(super) key: Key,
}

pub(super) fn is_session_id(id: &str) -> bool {
    // No early exit, so that the compiler checks many digits at once.
    id.len() <= 128
        && id
            .strip_prefix("vs-")
            .is_some_and(|digits| digits.bytes().fold(true, |all, digit| all & digit.is_ascii_hexdigit()))
}

fn unknown() -> Error {
    Fault::UnknownSession.because("the session is unknown or has expired: send initialize again")
}

fn too_large() -> Error {
    Fault::TooLarge.because(format!(
        "a session's capabilities, headers and subscriptions can take {MAX_VALUE} bytes together, and these take more"
    ))
}

fn digest(id: &str, headers: &Headers) -> Option<String> {
    let mac = || hmac(id.as_bytes()).chain_update(headers.as_bytes()).finalize().into_bytes();
    (!headers.is_empty()).then(|| hex::encode(mac()))
}

impl Session {
    fn new<H: Host>(account: Account<'_, H>, id: &str, profile: Profile, headers: Headers) -> Self {
        let key = account.key("session").and(id).finish();
        let record = Record { profile, headers, renewed: account.host.now(), is_unstored: false };
        Self { id: id.into(), key, record }
    }

    pub(crate) async fn open<H: Host>(
        account: Account<'_, H>,
        profile: Profile,
        headers: Headers,
    ) -> Result<Self, Error> {
        let limit = account.settings().max_sessions;
        // Counted before the store is asked, so that many at once can't pass the limit.
        let counted = Counted(account);
        if count_session(account, 1) > limit {
            return Err(Fault::TooMany.because(format!(
                "this user has opened {limit} sessions, the most that mcp_max_sessions allows"
            )));
        }
        let store = Store::of(account);
        let id = match &store {
            Some(store) => store.create_session().await?,
            None => format!("vs-{:032x}", u128::from_ne_bytes(account.host.random())),
        };
        let profile = Profile { header_digest: digest(&id, &headers), ..profile };
        let session = Self::new(account, &id, profile, headers);
        session.cache(account)?;
        if let Some(store) = store {
            let stored = store.put(&session.id, OUR_KEY, &session.record.profile).await;
            stored.inspect_err(|_| account.host.table(|table| table.remove(session.key)))?;
        }
        std::mem::forget(counted);
        metrics::SESSIONS.count(account.host, [&account.router.id, "opened"]);
        Ok(session)
    }

    /// Finds a session, and keeps it alive. `headers` gives the current request's values of `mcp_session_header`.
    pub(crate) async fn resume<H: Host>(
        account: Account<'_, H>,
        id: &[u8],
        headers: impl FnOnce() -> Headers,
    ) -> Result<Self, Error> {
        let id = str::from_utf8(id).ok().filter(|id| is_session_id(id)).ok_or_else(unknown)?;
        let (settings, key) = (account.settings(), account.key("session").and(id).finish());
        let Some(record) = account.host.table(|table| table.get(key, Some(settings.session_timeout))) else {
            return Box::pin(Self::restore(account, id, headers())).await;
        };
        let session = Self { id: id.into(), record, key };
        let age = account.host.now().saturating_sub(session.record.renewed);
        let interval = settings.store.as_ref().map_or(Millis::MAX, |store| store.refresh.min(store.valid));
        if age < interval.min(settings.session_timeout / RENEWALS_PER_TIMEOUT) {
            return Ok(session);
        }
        Box::pin(session.renew(account, age)).await
    }

    /// Brings a session from the store into this node's table.
    async fn restore<H: Host>(account: Account<'_, H>, id: &str, headers: Headers) -> Result<Self, Error> {
        let store = Store::of(account).ok_or_else(unknown)?;
        if !store.has_session(id).await? {
            return Err(unknown());
        }
        let (profile, headers) = match store.record::<Profile>(id, OUR_KEY).await? {
            Some(profile) if profile.header_digest.is_none() => (profile, Headers::default()),
            Some(profile) if profile.header_digest == digest(id, &headers) => (profile, headers),
            Some(_) => {
                let cause =
                    "this node lacks the headers that the session began with, and the request has others";
                return Err(Fault::UnknownSession.because(format!("{cause}: send initialize again")));
            }
            // The Lua router opened it. Its headers are those that we see first.
            None => (Profile::default(), headers),
        };
        let session = Self::new(account, id, profile, headers);
        session.cache(account)?;
        metrics::SESSIONS.count(account.host, [&account.router.id, "restored"]);
        Ok(session)
    }

    /// Keeps the session's links and rows alive with it, and learns whether the store has dropped it.
    async fn renew<H: Host>(self, account: Account<'_, H>, age: Millis) -> Result<Self, Error> {
        let catalog = account.router.catalog().unwrap_or_default();
        let is_linked =
            |backend: &&Rc<Backend>| LinkSlot::of_session(account, &self, backend).cached().is_some();
        let linked: Vec<_> = catalog.backends().filter(is_linked).cloned().collect();
        match Store::of(account) {
            None => {}
            Some(store) if age < store.config.valid => {
                let copy = self.clone();
                account.detach(async move |account| copy.confirm(account, &linked).await);
            }
            Some(_) => self.confirm(account, &linked).await,
        }
        self.edit(account, |record| record.renewed = account.host.now())
    }

    /// While the store is down, the table's word stands.
    async fn confirm<H: Host>(&self, account: Account<'_, H>, linked: &[Rc<Backend>]) {
        let Some(store) = Store::of(account) else { return };
        let outcome = async {
            if !store.has_session(&self.id).await? {
                account.host.table(|table| table.remove(self.key));
                self.unlink(account, linked.iter());
                return Ok(());
            }
            self.confirm_profile(account, &store).await?;
            let links = linked
                .iter()
                .map(async |backend| LinkSlot::of_session(account, self, backend).confirm().await);
            wait::all(links).await.into_iter().collect()
        };
        if let Err(error) = outcome.await {
            account.report("a cached session could not be confirmed", &error);
        }
    }

    /// Changes the record as it is now, under the table's lock: other workers change it too.
    pub(super) fn edit<H: Host>(
        &self,
        account: Account<'_, H>,
        change: impl FnOnce(&mut Record),
    ) -> Result<Self, Error> {
        let terms = account.terms(Class::Session, account.settings().session_timeout);
        let record = account.host.table(|table| {
            let mut record = table.get(self.key, None).ok_or_else(unknown)?;
            change(&mut record);
            table.put(self.key, &record, terms).then_some(record).ok_or_else(too_large)
        })?;
        Ok(Self { id: self.id.clone(), record, key: self.key })
    }

    fn cache<H: Host>(&self, account: Account<'_, H>) -> Result<(), Error> {
        let terms = account.terms(Class::Session, account.settings().session_timeout);
        account
            .host
            .table(|table| table.put(self.key, &self.record, terms))
            .then_some(())
            .ok_or_else(too_large)
    }

    /// Its links stay until [`Session::unlink`], so that their backends can be told.
    pub(crate) fn close<H: Host>(&self, account: Account<'_, H>) {
        account.host.table(|table| table.remove(self.key));
        count_session(account, -1);
        metrics::SESSIONS.count(account.host, [&account.router.id, "closed"]);
    }

    pub(crate) fn unlink<'b, H: Host>(
        &self,
        account: Account<'_, H>,
        backends: impl Iterator<Item = &'b Rc<Backend>>,
    ) {
        backends.for_each(|backend| LinkSlot::of_session(account, self, backend).remove());
    }
}

/// Takes a session off its user's count again, unless it is forgotten once the session is open.
struct Counted<'a, H: Host>(Account<'a, H>);

impl<H: Host> Drop for Counted<'_, H> {
    fn drop(&mut self) {
        count_session(self.0, -1);
    }
}

/// Changes the number of sessions that this user has opened in the current period, and returns it.
fn count_session<H: Host>(account: Account<'_, H>, change: isize) -> usize {
    let key = Key::of(account.host, "session count").and(account.user).finish();
    let terms = account.terms(Class::Mark, account.settings().session_timeout);
    account.host.table(|table| {
        let Some(stored) = table.bytes(key, None).and_then(|bytes| bytes.first_chunk_mut()) else {
            let count = change.max(0).unsigned_abs();
            table.put_bytes(key, &count.to_ne_bytes(), terms);
            return count;
        };
        let count = usize::from_ne_bytes(*stored).saturating_add_signed(change);
        *stored = count.to_ne_bytes();
        count
    })
}
