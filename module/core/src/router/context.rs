//! What every step knows about a request that has a verified caller.

use std::cell::RefCell;
use std::pin::pin;
use std::rc::Rc;

use super::Caller;
use super::access::{self, Tokens};
use super::client::{self, ClientHeaders};
use super::reply::Reply;
use super::report::Report;
use crate::catalog::view::View;
use crate::catalog::{Catalog, Scopes, Source};
use crate::config::{Backend, Settings};
use crate::host::{Failure, Host, Millis};
use crate::protocol::{Era, Error, Fault, Version};
use crate::session::{Account, Channel, LinkSlot, Session};
use crate::table::Key;
use crate::wait;

pub(super) struct Context<'a, H> {
    pub(super) host: &'a H,
    pub(super) account: Account<'a, H>,
    pub(super) caller: Caller<'a>,
    pub(super) headers: &'a ClientHeaders<'a>,
    pub(super) reply: &'a Reply<'a, H>,
    pub(super) report: &'a Report,
    pub(super) era: Era,
    pub(super) version: Version,
    pub(super) session: Option<Session>,
    pub(super) started: Millis,
    /// The origin that the caller's own internal token is bound to.
    pub(super) token_origin: Option<&'a str>,
    pub(super) tokens: RefCell<Tokens>,
    /// One request never asks for the same lists twice.
    pub(super) fetched_views: RefCell<Vec<(Key, Rc<View>)>>,
    catalog: Option<&'a Rc<Catalog>>,
}

impl<'a, H: Host> Context<'a, H> {
    pub(super) fn new(
        account: Account<'a, H>,
        caller: Caller<'a>,
        headers: &'a ClientHeaders<'a>,
        reply: &'a Reply<'a, H>,
        catalog: Option<&'a Rc<Catalog>>,
        started: Millis,
    ) -> Self {
        // Clients before 2025-06-18 name no version in their requests.
        let version = if reply.era == Era::Stateless { Version::STATELESS } else { Version::Mar2025 };
        Self {
            host: account.host,
            account,
            caller,
            headers,
            reply,
            report: reply.report,
            era: reply.era,
            version,
            session: None,
            started,
            token_origin: None,
            tokens: RefCell::default(),
            fetched_views: RefCell::default(),
            catalog,
        }
    }

    pub(super) fn expect_token_for(&mut self, backend: Option<&'a Backend>) {
        self.token_origin = backend.and_then(|backend| Some(backend.egress.as_ref()?.origin()));
    }

    pub(super) fn settings(&self) -> &'a Settings {
        self.account.settings()
    }

    pub(super) fn scopes(&self) -> Scopes<'a> {
        Scopes(self.caller.scopes)
    }

    /// The catalog, if the caller has the scopes that the whole server needs.
    pub(super) fn catalog(&self) -> Result<&'a Rc<Catalog>, Error> {
        let id = &self.account.router.id;
        let missing =
            || Fault::NoMapping.because(format!("the mapping {id}.json is missing or can't be read"));
        let catalog = self.catalog.ok_or_else(|| missing().with_hint("see mcp_mappings"))?;
        self.require(&catalog.scopes, "the server", id).map(|()| catalog)
    }

    pub(super) fn require(&self, scopes: &[String], what: &str, name: &str) -> Result<(), Error> {
        if self.scopes().grant(scopes) { Ok(()) } else { Err(missing_scopes(what, name)) }
    }

    pub(super) async fn resume_session(&mut self) -> Result<(), Error> {
        let id = self.headers.session;
        let id = id.ok_or_else(|| {
            Fault::InvalidRequest.because("the header Mcp-Session-Id is missing: send initialize first")
        })?;
        let named = self.headers.session_version()?.filter(|version| version.era() == Era::Session);
        let session = Session::resume(self.account, id, || access::session_headers(self)).await?;
        self.version = session.record.profile.version.or(named).unwrap_or(self.version);
        self.session = Some(session);
        Ok(())
    }

    /// The session, after [`Context::resume_session`].
    pub(super) fn session(&self) -> Result<&Session, Error> {
        self.session.as_ref().ok_or_else(|| Fault::InvalidRequest.because("this needs a session"))
    }

    /// Where this client's link to a backend is kept. A stateless caller has one for each `lane`.
    pub(super) fn slot<'s>(&'s self, backend: &'s Backend, lane: usize) -> LinkSlot<'s, H> {
        if let Some(session) = &self.session {
            return LinkSlot::of_session(self.account, session, backend);
        }
        let mut key = self.account.key("shared link").and(&backend.location.name).and(lane.to_ne_bytes());
        if backend.egress.is_some() {
            key = client::with_gateway_credentials(self.host, key);
        }
        for name in self.settings().forwarding.per_session.iter().chain(&backend.forwarding.per_session) {
            key = key.and(client::header(self.host, name).unwrap_or_default());
        }
        LinkSlot::of_caller(self.account, key.finish(), backend)
    }

    /// Does `job` with a backend, on a link that is opened if need be.
    pub(super) async fn with_channel<T>(
        &self,
        source: &Source,
        lane: usize,
        job: impl AsyncFnOnce(&mut Channel<'_, H>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let access = access::to(self, source.backend()?).await?;
        let slot = self.slot(&access.backend, lane);
        job(&mut Channel::open(&slot, &access).await?).await
    }

    /// Does `job` with each backend that has a session for this client already. Failures are only logged.
    pub(super) async fn with_open_sessions<'s>(
        &self,
        backends: impl Iterator<Item = &'s Rc<Backend>>,
        doing: &str,
        job: impl AsyncFn(&mut Channel<'_, H>) -> Result<(), Error>,
    ) {
        let each = async |backend: &Rc<Backend>| {
            let slot = self.slot(backend, 0);
            let Some(link) = slot.find().await?.filter(|link| link.era == Era::Session) else {
                return Ok(());
            };
            job(&mut Channel::on(&slot, &access::to(self, backend).await?, link)).await
        };
        let timeout = self.settings().subrequest_timeout;
        wait::all(backends.map(async |backend| {
            let late = || Err(Error::of_backend(&backend.location.name, Failure::TimedOut));
            if let Err(error) =
                wait::within(self.host, timeout, pin!(each(backend))).await.unwrap_or_else(late)
            {
                self.account.report(doing, &error);
            }
        }))
        .await;
    }
}

pub(super) fn missing_scopes(what: &str, name: &str) -> Error {
    Fault::MissingScopes.because(format!("access denied: missing required scopes for {what} {name}"))
}
