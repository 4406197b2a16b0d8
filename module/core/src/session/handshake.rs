//! Opens a link: finds out which era a backend speaks, and starts a session if it has them.
//!
//! The client's own era is tried first, so that nothing is bridged without need (2026-07-28, Versioning).

use std::rc::Rc;

use serde_json::json;

use super::rejection::Rejection;
use super::{Channel, Conversation, Link, Post, RpcError, Sent, own_request};
use crate::host::{Exchange, Host, Millis, Reuse};
use crate::json::{self, Object};
use crate::protocol::error::code;
use crate::protocol::{self, Era, Error, IMPLEMENTATION, Version, id};
use crate::table::{Key, Terms};
use crate::{metrics, wait};

/// How long a backend's era is taken as known, for callers that have no link yet.
const VERDICT_LIFETIME: Millis = 300_000;

/// After a restart, all sessions are restored at once. These are for a whole handshake, and fit a list's deadline.
const OVERLOAD_PAUSES: [Millis; 4] = [100, 400, 1000, 2500];

/// Why a backend didn't go along.
enum Refusal {
    Http(Box<Rejection>),
    Rpc(RpcError),
}

impl Refusal {
    fn error(&self) -> Option<&RpcError> {
        match self {
            Self::Http(rejection) => rejection.error.as_ref(),
            Self::Rpc(error) => Some(error),
        }
    }

    /// These can come from any server, or from something in front of it.
    fn says_nothing_of_the_era(&self) -> bool {
        matches!(self, Self::Http(rejection) if matches!(rejection.status, 300..=399 | 401 | 403 | 429 | 500..))
    }
}

fn stateless_link() -> Link {
    Link { era: Era::Stateless, version: Some(Version::STATELESS.name().into()), ..Link::default() }
}

impl<H: Host> Channel<'_, H> {
    /// With `doubt`, what is known of the backend's era has just failed.
    pub(super) async fn handshake(mut self, doubt: bool) -> Result<Link, Error> {
        let client = self.slot.session.map(|session| &session.record.profile);
        if client.is_none() && self.era(doubt).await? == Some(Era::Stateless) {
            return Ok(stateless_link());
        }
        let mut version = client.and_then(|client| client.version).unwrap_or(Version::LAST_WITH_SESSIONS);
        let mut probed = false;
        let mut untried = Version::NEWEST_FIRST
            .into_iter()
            .filter(move |other| other.era() == Era::Session && *other != version);
        while let Err(refusal) = self.initialize(version).await? {
            let conclusive = !refusal.says_nothing_of_the_era();
            if conclusive
                && !std::mem::replace(&mut probed, true)
                && self.era(true).await? == Some(Era::Stateless)
            {
                return Ok(stateless_link());
            }
            // Some servers refuse a version instead of offering their own.
            let blames_version =
                refusal.error().is_some_and(|error| error.json.to_lowercase().contains("version"));
            version =
                untried.next().filter(|_| conclusive && blames_version).ok_or_else(|| match refusal {
                    Refusal::Http(rejection) => rejection.to_error(self.location()),
                    Refusal::Rpc(error) => {
                        self.failed(format_args!("refused initialize with error {}", error.code))
                    }
                })?;
        }
        let initialized = Post::of(None, protocol::message(None, "notifications/initialized", None));
        match self.send(&initialized).await? {
            Sent::Accepted(mut exchange) => wait::end(self.account().host, &mut exchange).await,
            Sent::Rejected(rejection) if rejection.blames_session() => {
                return Err(rejection.to_error(self.location()));
            }
            // Simple servers answer any notification with an error, and work all the same.
            Sent::Rejected(_) => {}
        }
        Box::pin(self.restore_wishes()).await?;
        let account = self.account();
        metrics::BACKEND_SESSIONS.count(account.host, [&account.router.id, self.location(), "opened"]);
        Ok(std::mem::take(&mut self.link))
    }

    /// Whether the backend speaks the stateless era. `None` if its answer doesn't tell.
    async fn era(&mut self, doubt: bool) -> Result<Option<Era>, Error> {
        let (host, server) = (self.account().host, &self.account().router.id);
        let key = Key::of(host, "era").and(server).and(self.location()).finish();
        if let Some(known) = host.table(|table| table.get(key, None)).filter(|_| !doubt) {
            return Ok(Some(known));
        }
        self.link = stateless_link();
        let probe = own_request(&self.link, &id::fresh(host), "server/discover", "{}");
        let (exchange, rejection) = self.attempt(&probe, Reuse::Any).await?;
        let era = match self.outcome(&probe, exchange, rejection).await {
            Ok(Ok(result)) => {
                let versions = Object::parse(&result)
                    .and_then(|result| result.value::<Vec<String>>("supportedVersions"));
                if versions.unwrap_or_default().iter().any(|name| name == Version::STATELESS.name()) {
                    Era::Stateless
                } else {
                    Era::Session
                }
            }
            Ok(Err(refusal)) if !refusal.says_nothing_of_the_era() => {
                match refusal.error().map(|error| error.code) {
                    Some(code::HEADER_MISMATCH | code::MISSING_CAPABILITY) => Era::Stateless,
                    _ => Era::Session,
                }
            }
            _ => return Ok(None),
        };
        host.table(|table| table.put(key, &era, Terms::shared(VERDICT_LIFETIME)));
        Ok(Some(era))
    }

    async fn initialize(&mut self, version: Version) -> Result<Result<(), Refusal>, Error> {
        // A stateless client can't be asked in the middle of a call, so nothing is declared for it.
        let client = self.slot.session.map(|session| &session.record.profile);
        let params = Object::default().with(&[
            ("protocolVersion", Some(&json::quoted(version.name()))),
            ("capabilities", Some(client.and_then(|client| client.capabilities.as_deref()).unwrap_or("{}"))),
            (
                "clientInfo",
                Some(client.and_then(|client| client.client_info.as_deref()).unwrap_or(IMPLEMENTATION)),
            ),
        ]);
        self.link = Link::default();
        let post = own_request(&self.link, &id::fresh(self.account().host), "initialize", &params);
        let (exchange, rejection) = self.attempt(&post, Reuse::Spread).await?;
        if let Some(session) = exchange.header("mcp-session-id").filter(|id| !id.is_empty()) {
            let session =
                str::from_utf8(session).map_err(|_| self.failed("gave a session id that is not text"))?;
            self.link.session = Some(session.into());
            self.pin(&exchange);
            self.account().router.worker.hints.set(self.slot.key, exchange.connection());
        }
        let result = match self.outcome(&post, exchange, rejection).await? {
            Ok(result) => result,
            Err(refusal) => return Ok(Err(refusal)),
        };
        let result = Object::parse(&result).unwrap_or_default();
        let agreed = result.text("protocolVersion").filter(|agreed| agreed.len() <= 32);
        self.link.version = Some(agreed.as_deref().unwrap_or(version.name()).into());
        let declared = result.object("capabilities").unwrap_or_default();
        let lacking =
            ["prompts", "resources", "logging"].into_iter().filter(|name| declared.get(name).is_none());
        self.link.lacks = lacking.collect::<Vec<_>>().join(" ").into();
        Ok(Ok(()))
    }

    /// Tells a new backend session what the client has asked of earlier ones. A refusal changes nothing for the request at hand.
    async fn restore_wishes(&mut self) -> Result<(), Error> {
        let (account, location) = (self.account(), self.location());
        // A listening stream's own copy is as old as the stream.
        let Some(profile) = self.slot.session.and_then(|session| session.current_profile(account.host))
        else {
            return Ok(());
        };
        let level = profile
            .log_level
            .filter(|_| !self.link.lacks("logging"))
            .map(|level| ("logging/setLevel", json!({ "level": level })));
        let subscriptions =
            profile.subscriptions.iter().filter(|subscription| subscription.backend == location);
        let subscriptions = subscriptions
            .map(|subscription| ("resources/subscribe", json!({ "uri": subscription.backend_uri })));
        let mut pauses = OVERLOAD_PAUSES.into_iter();
        for (method, params) in level.into_iter().chain(subscriptions) {
            let post = own_request(&self.link, &id::fresh(account.host), method, &params.to_string());
            loop {
                match self.send(&post).await? {
                    Sent::Accepted(exchange) => _ = self.answer_to(&post, exchange).await?,
                    Sent::Rejected(rejection) if rejection.is_overload() => {
                        if let Some(pause) = pauses.next() {
                            wait::sleep(account.host, pause).await;
                            continue;
                        }
                        account.report(&format!("{method} was not restored"), &rejection.to_error(location));
                    }
                    Sent::Rejected(_) => {}
                }
                break;
            }
        }
        Ok(())
    }

    async fn outcome(
        &mut self,
        post: &Post<'_>,
        exchange: H::Exchange,
        rejection: Option<Box<Rejection>>,
    ) -> Result<Result<Rc<str>, Refusal>, Error> {
        if let Some(rejection) = rejection {
            return Ok(Err(Refusal::Http(rejection)));
        }
        Ok(self.answer_to(post, exchange).await?.map_err(Refusal::Rpc))
    }

    async fn answer_to(
        &mut self,
        post: &Post<'_>,
        exchange: H::Exchange,
    ) -> Result<Result<Rc<str>, RpcError>, Error> {
        let mut budget = self.account().settings().max_message_size;
        Conversation::new(self, exchange, post.id.as_deref()).answer(&mut budget).await
    }
}
