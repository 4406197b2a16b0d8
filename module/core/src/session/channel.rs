//! Sends to one backend as one caller: on its session, to its replica, and at most once.

use std::pin::pin;
use std::rc::Rc;

use super::rejection::Rejection;
use super::search::Search;
use super::{Account, Link, LinkSlot};
use crate::Text;
use crate::config::Backend;
use crate::headers::Headers;
use crate::host::{Exchange, Failure, Host, HttpMethod, LogLevel, Outgoing, Reuse};
use crate::protocol::{self, Era, Error, Fault};
use crate::table::Key;
use crate::{metrics, wait};

/// Who a backend is told that the caller is.
#[derive(Clone)]
pub(crate) struct Access {
    pub(crate) backend: Rc<Backend>,
    /// The identity and the client's forwarded headers.
    pub(crate) offered: Headers,
    pub(crate) credential: Headers,
    pub(crate) confidential: bool,
    /// Where `mcp_egress_cache` keeps the credential.
    pub(crate) cache_key: Option<Key>,
}

/// A request to a backend, without what its link adds.
pub(crate) struct Post<'a> {
    pub(crate) method: HttpMethod,
    /// The JSON-RPC id, if an answer is due.
    pub(crate) id: Option<Text>,
    pub(crate) headers: Headers,
    /// The body in three parts, so that a client's arguments are never copied.
    pub(crate) head: String,
    pub(crate) bulk: &'a str,
    pub(crate) tail: &'static str,
    /// Running it twice does no harm.
    pub(crate) repeatable: bool,
    pub(crate) listening: bool,
}

impl Post<'_> {
    pub(crate) fn bodiless(method: HttpMethod) -> Self {
        let (id, headers, head, bulk, tail) = Default::default();
        Self { method, id, headers, head, bulk, tail, repeatable: true, listening: false }
    }

    /// A message of the router's own.
    pub(crate) fn of(id: Option<&str>, message: String) -> Self {
        Self { id: id.map(Text::from), head: message, ..Self::bodiless(HttpMethod::Post) }
    }
}

pub(crate) enum Sent<E> {
    Accepted(E),
    Rejected(Box<Rejection>),
}

/// How far one request has got in replacing a lost link.
#[derive(PartialEq, Eq)]
enum Replaced {
    No,
    /// By one that another request, another node or the Lua router opened. That can be lost as well.
    ByAnothers,
    ForGood,
}

pub(crate) struct Channel<'a, H: Host> {
    pub(crate) slot: &'a LinkSlot<'a, H>,
    pub(super) access: &'a Access,
    pub(crate) link: Link,
    /// The link was not in the table, so opening the channel took time.
    pub(crate) was_cold: bool,
    /// The id of a request that is to be cancelled if its client leaves, which drops the channel.
    pub(crate) cancel_on_drop: Option<Text>,
}

impl<'a, H: Host> Channel<'a, H> {
    pub(crate) fn on(slot: &'a LinkSlot<'a, H>, access: &'a Access, link: Link) -> Self {
        Self { slot, access, link, was_cold: false, cancel_on_drop: None }
    }

    /// Finds the backend session, or opens it.
    pub(crate) async fn open(slot: &'a LinkSlot<'a, H>, access: &'a Access) -> Result<Self, Error> {
        if let Some(link) = slot.cached() {
            return Ok(Self::on(slot, access, link));
        }
        let mut channel = Self::on(slot, access, Link::default());
        (channel.link, _) = Box::pin(channel.obtain(None, true)).await?;
        channel.was_cold = true;
        Ok(channel)
    }

    pub(crate) fn account(&self) -> Account<'a, H> {
        self.slot.account
    }

    pub(crate) fn location(&self) -> &'a str {
        &self.slot.backend.location.name
    }

    pub(crate) fn failed(&self, why: impl std::fmt::Display) -> Error {
        Error::of_backend(self.location(), why)
    }

    async fn obtain(&self, lost: Option<&Link>, trust_store: bool) -> Result<(Link, bool), Error> {
        let handshake = || Self::on(self.slot, self.access, Link::default()).handshake(lost.is_some());
        let obtained = pin!(self.slot.obtain(lost, trust_store, handshake));
        let timeout = self.account().settings().subrequest_timeout;
        // A moment longer, so that a silent store is named by its own timeout.
        let obtained = wait::within(self.account().host, timeout + timeout / 8, obtained).await;
        obtained.unwrap_or_else(|| Err(self.failed("did not finish its handshake in time")))
    }

    /// Sends a request, and again on a new session if the backend has lost this one.
    pub(crate) async fn request<'p>(
        &mut self,
        write: impl Fn(&Link) -> Post<'p>,
    ) -> Result<Sent<H::Exchange>, Error> {
        let mut replaced = Replaced::No;
        loop {
            let post = write(&self.link);
            let sent = self.send(&post).await?;
            if replaced == Replaced::ForGood
                || !matches!(&sent, Sent::Rejected(rejection) if self.is_lost(&post, rejection))
            {
                return Ok(sent);
            }
            let is_first = replaced == Replaced::No;
            let is_new = Box::pin(self.replace_link(is_first)).await?;
            replaced = if is_first && !is_new { Replaced::ByAnothers } else { Replaced::ForGood };
        }
    }

    /// Whether the backend turned the request away unread, because the link no longer fits it.
    fn is_lost(&self, post: &Post<'_>, rejection: &Rejection) -> bool {
        self.missed_session(post, rejection) || rejection.blames_session() || rejection.blames_version()
    }

    fn missed_session(&self, post: &Post<'_>, rejection: &Rejection) -> bool {
        // A server without a route for GET or DELETE answers those with a bare 404 too.
        let bare_404_counts = post.method == HttpMethod::Post;
        self.link.session.is_some()
            && if bare_404_counts { rejection.is_unknown_session() } else { rejection.blames_session() }
    }

    /// Returns whether the new link was opened just now.
    async fn replace_link(&mut self, trust_store: bool) -> Result<bool, Error> {
        let (account, location) = (self.account(), self.location());
        let (link, opened) = self.obtain(Some(&self.link), trust_store).await?;
        if opened && self.link.session.is_some() {
            metrics::BACKEND_SESSIONS.count(account.host, [&account.router.id, location, "lost"]);
            let message = format_args!(
                "backend {location} no longer knows a session, so its state was lost: opened a new one"
            );
            account.host.log(LogLevel::Warn, message);
        }
        metrics::RETRIES.count(account.host, [&account.router.id, location]);
        self.link = link;
        Ok(opened)
    }

    /// Sends on this session. On "unknown session", which proves that nothing ran, looks for the replica that has it.
    pub(crate) async fn send(&mut self, post: &Post<'_>) -> Result<Sent<H::Exchange>, Error> {
        let (account, mut search, mut doubtful) = (self.account(), None::<Search<'_, H>>, None);
        let mut reuse = account.router.worker.hints.get(self.slot.key);
        loop {
            let (exchange, rejection) = self.attempt(post, reuse).await?;
            let Some(rejection) = rejection else {
                if let Some(search) = search {
                    search.found(self.link.replica.as_deref() == Some(exchange.replica()));
                }
                self.learn_route(&exchange);
                return Ok(Sent::Accepted(exchange));
            };
            search = self.search_after(post, &rejection, search);
            let Some(next) = search.as_mut().and_then(|search| search.after_miss(exchange.connection()))
            else {
                // A refusal that is no clear miss may have come from the session's own replica.
                return Ok(Sent::Rejected(doubtful.filter(|_| search.is_some()).unwrap_or(rejection)));
            };
            if !self.missed_session(post, &rejection) {
                doubtful = Some(rejection);
            }
            // If another replica answered, the pinned one is gone.
            self.link.replica.take_if(|pinned| pinned != exchange.replica());
            metrics::RETRIES.count(account.host, [&account.router.id, self.location()]);
            reuse = next;
        }
    }

    /// Begins a search, goes on with it or ends it.
    fn search_after(
        &self,
        post: &Post<'_>,
        rejection: &Rejection,
        search: Option<Search<'a, H>>,
    ) -> Option<Search<'a, H>> {
        let session = self.link.session.as_ref()?;
        if self.missed_session(post, rejection) {
            return search.or_else(|| Some(Search::for_session(self.slot, session)));
        }
        if rejection.is_unknown_session() {
            return search.map(Search::doubted).or_else(|| Search::in_doubt(self.slot));
        }
        if !rejection.is_overload() {
            search?.found(false);
        }
        None
    }

    /// One exchange, up to its status. An HTTP error is read whole.
    pub(super) async fn attempt(
        &self,
        post: &Post<'_>,
        reuse: Reuse<'_>,
    ) -> Result<(H::Exchange, Option<Box<Rejection>>), Error> {
        let host = self.account().host;
        let mut exchange = start(host, self.access, &self.link, post, reuse);
        let mut status = wait::status(&mut exchange).await;
        if status == Err(Failure::Stale) && post.repeatable {
            // The other idle connections may be as old.
            exchange = start(host, self.access, &self.link, post, Reuse::Never);
            status = wait::status(&mut exchange).await;
        }
        match status {
            Ok(200..300) if exchange.header("content-encoding").is_some_and(|name| name != b"identity") => {
                Err(self.failed("sent a compressed answer, which was not asked for"))
            }
            Ok(200..300) => Ok((exchange, None)),
            Ok(status) => {
                if let (401, Some(key)) = (status, self.access.cache_key) {
                    host.table(|table| table.remove(key));
                }
                let timeout = self.account().settings().subrequest_timeout;
                let body = wait::within(host, timeout, pin!(wait::short_body(&mut exchange))).await;
                let rejection = match body {
                    Some(Ok(body)) => Rejection::new(status, body, post.id.as_deref()),
                    _ => Rejection::unread(status),
                };
                Ok((exchange, Some(Box::new(rejection))))
            }
            Err(failure @ (Failure::UnverifiedTls | Failure::NotProxied)) => {
                Err(Fault::Misconfigured.because(format!("backend {} {failure}", self.location())))
            }
            Err(failure) => Err(self.failed(failure)),
        }
    }

    /// Remembers where the session was found.
    fn learn_route(&mut self, exchange: &H::Exchange) {
        if self.link.session.is_none() {
            return;
        }
        self.account().router.worker.hints.set(self.slot.key, exchange.connection());
        if self.link.replica.as_deref() != Some(exchange.replica()) || exchange.header("set-cookie").is_some()
        {
            let before = self.link.clone();
            self.pin(exchange);
            if self.link != before {
                self.slot.amend(&self.link);
            }
        }
    }

    pub(super) fn pin(&mut self, exchange: &H::Exchange) {
        self.link.replica = Some(exchange.replica().into());
        for (_, cookie) in exchange.headers().filter(|(name, _)| *name == b"set-cookie") {
            self.link.set_cookie(cookie);
        }
    }

    /// Sends what needs no answer, and waits for the backend to take it.
    pub(crate) async fn tell(&mut self, post: &Post<'_>) -> Result<(), Error> {
        let (host, timeout) = (self.account().host, self.account().settings().subrequest_timeout);
        let sent = wait::within(host, timeout, pin!(self.send(post))).await;
        match sent.ok_or_else(|| self.failed(Failure::TimedOut))?? {
            Sent::Accepted(mut exchange) => wait::end(host, &mut exchange).await,
            // The specification lets a server refuse to end its sessions.
            Sent::Rejected(rejection)
                if post.method == HttpMethod::Delete && matches!(rejection.status, 404 | 405) => {}
            Sent::Rejected(rejection) => return Err(rejection.to_error(self.location())),
        }
        Ok(())
    }
}

impl<H: Host> Drop for Channel<'_, H> {
    fn drop(&mut self) {
        let Some(id) = self.cancel_on_drop.take() else { return };
        let params = format!(r#"{{"requestId":{id},"reason":"the client is no longer waiting"}}"#);
        let message = protocol::message(None, "notifications/cancelled", Some(&params));
        let (access, link, key) = (self.access.clone(), std::mem::take(&mut self.link), self.slot.key);
        self.account().detach(async move |account| {
            let slot = LinkSlot::of_caller(account, key, &access.backend);
            if let Err(error) = Channel::on(&slot, &access, link).tell(&Post::of(None, message)).await {
                account.report("a cancellation was not delivered", &error);
            }
        });
    }
}

fn start<H: Host>(host: &H, access: &Access, link: &Link, post: &Post<'_>, reuse: Reuse<'_>) -> H::Exchange {
    let mut imposed = Headers::default();
    imposed.push("Accept", "application/json, text/event-stream");
    if post.method == HttpMethod::Post {
        imposed.push("Content-Type", "application/json");
    }
    for (name, value) in [
        ("Mcp-Session-Id", link.session.as_deref()),
        ("MCP-Protocol-Version", link.version.as_deref()),
        ("Cookie", link.cookie.as_deref()),
    ] {
        if let Some(value) = value {
            imposed.push(name, value);
        }
    }
    imposed.extend(&post.headers);
    imposed.extend(&access.credential);
    host.send(&Outgoing {
        method: post.method,
        location: &access.backend.location,
        path: "",
        query: "",
        offered: &access.offered,
        imposed: &imposed,
        body: &[post.head.as_bytes(), post.bulk.as_bytes(), post.tail.as_bytes()],
        confidential: access.confidential,
        listening: post.listening,
        replica: link.replica.as_deref().filter(|_| link.era == Era::Session),
        reuse,
    })
}
