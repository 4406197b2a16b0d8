//! What it takes to reach one backend for one client, and where that is kept.

use std::pin::pin;

use serde::{Deserialize, Serialize};
use smallstr::SmallString;

use super::client::RENEWALS_PER_TIMEOUT;
use super::store::{OUR_KEY, Store};
use super::{Account, Session};
use crate::Text;
use crate::config::Backend;
use crate::host::{Host, Millis};
use crate::lease::Lease;
use crate::protocol::{Era, Error};
use crate::table::{Class, Key, MAX_VALUE};
use crate::wait;

/// How long the right to open a link outlives a worker that died with it.
const LEASE: Millis = 2000;

const LOOK_FOR_REPLACEMENT: Millis = 2000;

const MAX_COOKIES_SIZE: usize = 3000;

/// As JSON, a record in the store.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Link {
    pub(crate) era: Era,
    /// None for a backend that keeps no state.
    pub(crate) session: Option<Text>,
    /// As the backend named it. Unknown for a session that the Lua router opened.
    pub(crate) version: Option<Text>,
    pub(crate) replica: Option<Text>,
    /// A `Cookie` value, for a balancer in front of the backend.
    pub(crate) cookie: Option<String>,
    /// Those of `prompts`, `resources` and `logging` that the backend did not declare, separated by spaces.
    pub(crate) lacks: SmallString<[u8; 32]>,
}

impl Link {
    pub(crate) fn lacks(&self, capability: &str) -> bool {
        self.lacks.split(' ').any(|lacking| lacking == capability)
    }

    /// Applies a `Set-Cookie` value. There is one server, so its domain and path don't matter.
    pub(super) fn set_cookie(&mut self, header: &[u8]) {
        let mut parts = str::from_utf8(header).unwrap_or_default().split(';').map(str::trim);
        let Some((pair, (name, value))) = parts.next().and_then(|pair| Some((pair, pair.split_once('=')?)))
        else {
            return;
        };
        let expired = parts.filter_map(|part| part.split_once('=')).any(|(attribute, value)| {
            attribute.eq_ignore_ascii_case("max-age")
                && value.parse::<i64>().is_ok_and(|seconds| seconds <= 0)
        });
        let mut jar: Vec<&str> = self.cookie.iter().flat_map(|cookies| cookies.split("; ")).collect();
        let kept = (!expired && !value.is_empty()).then_some(pair);
        match jar.iter().position(|cookie| cookie.split('=').next() == Some(name)) {
            Some(at) => _ = jar.splice(at..=at, kept),
            None => jar.extend(kept),
        }
        let cookies = jar.join("; ");
        if cookies.len() <= MAX_COOKIES_SIZE {
            self.cookie = Some(cookies).filter(|cookies| !cookies.is_empty());
        }
    }
}

/// Which row of the store has a cached link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Row {
    Ours,
    /// Ours, but with an older replica or cookie.
    Behind,
    Lua,
    None,
}

/// The place of one link: in the table, and for a client session in the store as well.
pub(crate) struct LinkSlot<'a, H> {
    pub(super) account: Account<'a, H>,
    pub(super) session: Option<&'a Session>,
    pub(super) backend: &'a Backend,
    pub(super) key: Key,
}

impl<'a, H: Host> LinkSlot<'a, H> {
    pub(crate) fn of_session(account: Account<'a, H>, session: &'a Session, backend: &'a Backend) -> Self {
        let key = Key::of(account.host, "link")
            .and(bytemuck::bytes_of(&session.key))
            .and(&backend.location.name)
            .finish();
        Self { account, session: Some(session), backend, key }
    }

    /// For a client without sessions, whose requests share the link under `key`.
    pub(crate) fn of_caller(account: Account<'a, H>, key: Key, backend: &'a Backend) -> Self {
        Self { account, session: None, backend, key }
    }

    fn store(&self) -> Option<(Store<'a, H>, &'a str)> {
        Some((Store::of(self.account)?, &self.session?.id))
    }

    /// A session renews its links only now and then, and they must not expire before it does.
    fn lifetime(&self) -> Millis {
        let timeout = self.account.settings().session_timeout;
        timeout + timeout / RENEWALS_PER_TIMEOUT
    }

    fn our_key(&self) -> String {
        [OUR_KEY, &self.backend.location.name].concat()
    }

    fn cached_with_row(&self) -> Option<(Link, Row)> {
        self.account.host.table(|table| table.get(self.key, Some(self.lifetime())))
    }

    pub(crate) fn cached(&self) -> Option<Link> {
        self.cached_with_row().map(|(link, _)| link)
    }

    fn cache(&self, link: &Link, row: Row) -> bool {
        let class = if link.session.is_some() { Class::State } else { Class::Cache };
        let terms = self.account.terms(class, self.lifetime());
        self.account.host.table(|table| table.put(self.key, &(link, row), terms))
    }

    /// The link, if any node has opened one.
    pub(crate) async fn find(&self) -> Result<Option<Link>, Error> {
        match self.cached() {
            Some(link) => Ok(Some(link)),
            None => self.fetch(None).await,
        }
    }

    /// The link that we have in the store. Another node may have replaced the cached one.
    pub(crate) async fn stored(&self) -> Result<Option<Link>, Error> {
        let Some((store, session)) = self.store() else { return Ok(None) };
        store.record(session, &self.our_key()).await
    }

    /// Ends once the table has another link than `link`.
    pub(crate) async fn until_replaced(&self, link: Link) {
        loop {
            wait::sleep(self.account.host, LOOK_FOR_REPLACEMENT).await;
            if self.cached().is_some_and(|current| !is_same(&current, Some(&link))) {
                return;
            }
        }
    }

    /// Brings the store's link into the table, unless it is the one that was `lost`.
    async fn fetch(&self, lost: Option<&Link>) -> Result<Option<Link>, Error> {
        let Some((store, session)) = self.store() else { return Ok(None) };
        let found = match self.stored().await? {
            Some(link) if !is_same(&link, lost) => Some((link, Row::Ours)),
            _ => {
                let id = store.text(session, &self.backend.location.name).await?.filter(|id| !id.is_empty());
                id.map(|id| (Link { session: Some(id.into()), ..Link::default() }, Row::Lua))
            }
        };
        Ok(found.filter(|(link, row)| !is_same(link, lost) && self.cache(link, *row)).map(|(link, _)| link))
    }

    /// A link other than the `lost` ones: another request's if there is one, or else a new one from `open`.
    /// Returns whether it is new. Of all the requests that come here at once, one opens it.
    pub(super) async fn obtain(
        &self,
        lost: Option<&Link>,
        trust_store: bool,
        open: impl AsyncFnOnce() -> Result<Link, Error>,
    ) -> Result<(Link, bool), Error> {
        let (host, mut pause) = (self.account.host, 1);
        let opening = Key::of(host, "opening").and(bytemuck::bytes_of(&self.key)).finish();
        let lease = loop {
            let lease = Lease::take(host, opening, self.account.terms(Class::Mark, LEASE));
            match (self.cached().filter(|link| !is_same(link, lost)), lease) {
                (Some(link), _) => return Ok((link, false)),
                (None, Some(lease)) => break lease,
                (None, None) => wait::sleep(host, pause).await,
            }
            pause = (2 * pause).min(50);
        };
        let work = pin!(async {
            match if trust_store { self.fetch(lost).await } else { Ok(None) } {
                Ok(Some(link)) => return Ok((link, false)),
                // Another node may hold state in a session that we can't look up. One that is lost holds none.
                Err(error) if lost.is_none() => return Err(error),
                _ => {}
            }
            let link = open().await?;
            if !self.cache(&link, Row::None) {
                return Err(Error::of_backend(
                    &self.backend.location.name,
                    format_args!("gave a session id that doesn't fit in {MAX_VALUE} bytes"),
                ));
            }
            if let Err(error) = self.publish(&link).await {
                self.account.report("a backend session is known to this node alone", &error);
            }
            Ok((link, true))
        });
        let hold = pin!(async {
            loop {
                wait::sleep(host, LEASE / 4).await;
                lease.renew();
            }
        });
        wait::race(work, hold).await
    }

    async fn publish(&self, link: &Link) -> Result<(), Error> {
        if let Some((store, session)) = self.store() {
            store.put(session, &self.our_key(), link).await?;
            self.replace(link, |current| Some((current, Row::Ours)));
        }
        Ok(())
    }

    /// Changes the cached link, if it is still for the same backend session as `known`.
    fn replace(&self, known: &Link, change: impl FnOnce(Link) -> Option<(Link, Row)>) {
        let terms = self.account.terms(Class::State, self.lifetime());
        self.account.host.table(|table| {
            let current =
                table.get::<(Link, Row)>(self.key, None).filter(|(current, _)| is_same(current, Some(known)));
            if let Some(changed) = current.and_then(|(current, _)| change(current)) {
                table.put(self.key, &changed, terms);
            }
        });
    }

    /// Keeps a new replica or cookie. The store gets it when the session is next confirmed.
    pub(super) fn amend(&self, link: &Link) {
        let row = match self.cached_with_row() {
            Some((_, Row::Ours)) => Row::Behind,
            Some((_, row)) => row,
            None => return,
        };
        self.replace(link, |_| Some((link.clone(), row)));
    }

    /// Renews the link's row, writes it if it is missing, and follows another node that replaced it.
    pub(super) async fn confirm(&self) -> Result<(), Error> {
        let (Some((store, session)), Some((link, row))) = (self.store(), self.cached_with_row()) else {
            return Ok(());
        };
        match row {
            // A rollback needs the row.
            Row::Lua => _ = store.text(session, &self.backend.location.name).await?,
            Row::None => self.publish(&link).await?,
            Row::Ours | Row::Behind => match self.stored().await? {
                Some(stored) if !is_same(&stored, Some(&link)) => {
                    self.replace(&link, |_| Some((stored, Row::Ours)))
                }
                Some(_) if row == Row::Ours => {}
                _ => self.publish(&link).await?,
            },
        }
        Ok(())
    }

    pub(super) fn remove(&self) {
        self.account.host.table(|table| table.remove(self.key));
    }
}

fn is_same(link: &Link, other: Option<&Link>) -> bool {
    other.is_some_and(|other| (link.era, &link.session) == (other.era, &other.session))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cookies_are_replaced_and_removed_by_name() {
        let mut link = Link::default();
        for header in
            ["lb=1; Path=/", "other=a=b", "gone=1", "lb=2; HttpOnly", "gone=1; Max-Age=0", "nonsense"]
        {
            link.set_cookie(header.as_bytes());
        }
        assert_eq!(link.cookie.as_deref(), Some("lb=2; other=a=b"));
    }

    /// Stored records must open in every later release: add to this test, and never change it.
    #[test]
    fn a_stored_link_of_format_1_opens_whole() {
        let stored = r#"{"era":"session","session":"s","version":"2025-06-18","replica":"127.0.0.1:80","cookie":"lb=1","lacks":"prompts"}"#;
        let text = |text: &str| Some(text.into());
        let expected = Link {
            era: Era::Session,
            session: text("s"),
            version: text("2025-06-18"),
            replica: text("127.0.0.1:80"),
            cookie: Some("lb=1".into()),
            lacks: "prompts".into(),
        };
        assert_eq!(serde_json::from_str::<Link>(stored).unwrap(), expected);
    }
}
