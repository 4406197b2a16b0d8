//! Decides what a backend learns of the caller: a credential or an identity, and the forwarded headers.

use std::borrow::Cow;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;

use foldhash::HashMap;

use super::context::Context;
use super::{client, log_hourly};
use crate::config::{Backend, Egress, Forwarding, Vend};
use crate::egress::{self, Vended};
use crate::headers::Headers;
use crate::host::{Host, LogLevel, Millis};
use crate::metrics;
use crate::protocol::{Error, Fault};
use crate::session::Access;
use crate::table::{Class, Key, KeyBuilder};

/// The registry's internal tokens last 30 seconds.
const TOKEN_LIFETIME: Millis = 20_000;

/// The internal tokens that one request has asked for, by origin: when, and once it is there the answer.
pub(super) type Tokens = HashMap<String, (Millis, Option<Result<Vec<u8>, Error>>)>;

pub(super) async fn to<H: Host>(cx: &Context<'_, H>, backend: &Rc<Backend>) -> Result<Access, Error> {
    let (credential, cache_key) = match &backend.egress {
        Some(egress) => Box::pin(credential(cx, backend, egress)).await?,
        None => Default::default(),
    };
    let mut offered = Headers::default();
    let mut confidential = !credential.is_empty();
    forwarded(cx, backend, |name, value| confidential |= offered.push(name, value));
    if credential.is_empty() {
        offered.push("X-User", cx.account.user);
        if !cx.caller.username.is_empty() {
            offered.push("X-Username", cx.caller.username);
        }
    }
    if let Some(parent) = cx.headers.traceparent {
        client::pass_on(cx.host, &mut offered, "traceparent", Some(parent.into()));
        client::pass_on(cx.host, &mut offered, "tracestate", client::header(cx.host, "tracestate"));
    }
    Ok(Access { backend: backend.clone(), offered, credential, confidential, cache_key })
}

/// Shows `each` the client's headers that go to this backend, each name once. A session's value wins.
fn forwarded<H: Host>(cx: &Context<'_, H>, backend: &Backend, mut each: impl FnMut(&str, &[u8])) {
    let (router, own) = (&cx.settings().forwarding, &backend.forwarding);
    let per_session = router.per_session.iter().chain(&own.per_session).map(|name| (name, true));
    let names =
        per_session.chain(router.per_request.iter().chain(&own.per_request).map(|name| (name, false)));
    for (index, (name, is_per_session)) in names.clone().enumerate() {
        if names.clone().take(index).any(|(earlier, _)| earlier == name) {
            continue;
        }
        let value = match &cx.session {
            Some(session) if is_per_session => session.record.headers.get(name).map(Cow::from),
            _ => current(cx, name),
        };
        if let Some(value) = value {
            each(name, &value);
        }
    }
}

fn current<'a, H: Host>(cx: &Context<'a, H>, name: &str) -> Option<Cow<'a, [u8]>> {
    let value = client::header(cx.host, name)?;
    if client::repeats_gateway_credential(cx.host, &value) {
        log_hourly(
            cx.host,
            LogLevel::Warn,
            &format!("the header {name} is not forwarded where it repeats the gateway's credential"),
        );
        return None;
    }
    Some(value)
}

/// The current request's values for every `mcp_session_header`, in an order that all nodes agree on.
pub(super) fn session_headers<H: Host>(cx: &Context<'_, H>) -> Headers {
    let catalog = cx.account.router.catalog();
    let backends = catalog.iter().flat_map(|catalog| catalog.backends()).map(|backend| &backend.forwarding);
    let mut names: Vec<_> =
        backends.chain([&cx.settings().forwarding]).flat_map(|all: &Forwarding| &all.per_session).collect();
    names.sort();
    names.dedup();
    let mut headers = Headers::default();
    for name in names {
        if let Some(value) = current(cx, name) {
            headers.push(name, value);
        }
    }
    headers
}

/// Binds a key to all that could make these backends answer one caller differently from another.
pub(super) fn fingerprint<'b, H: Host>(
    cx: &Context<'_, H>,
    backends: impl Iterator<Item = &'b Rc<Backend>>,
    key: KeyBuilder,
) -> KeyBuilder {
    let mut key = with_principal(cx, key).and(cx.caller.username);
    for backend in backends {
        forwarded(cx, backend, |name, value| {
            key = key.clone().and(&backend.location.name).and(name).and(value)
        });
    }
    key
}

/// Binds a key to whoever the vend takes the caller for. An issuer's token is new each time, and follows from
/// the gateway credential.
fn with_principal<H: Host>(cx: &Context<'_, H>, key: KeyBuilder) -> KeyBuilder {
    let is_issued = cx.settings().vend.as_ref().is_none_or(|vend| vend.issuer.is_some());
    client::with_gateway_credentials(cx.host, key.and(if is_issued { &[] } else { cx.caller.internal_token }))
}

/// The credential's header, if there is one, and where it is cached.
async fn credential<H: Host>(
    cx: &Context<'_, H>,
    backend: &Backend,
    egress: &Egress,
) -> Result<(Headers, Option<Key>), Error> {
    let (settings, location) = (cx.settings(), &backend.location.name);
    let vend = settings.vend.as_ref();
    let vend = vend.ok_or_else(|| {
        Fault::Misconfigured.because(format!("backend {location} has mcp_egress, and its router no mcp_vend"))
    })?;
    let count = |outcome| metrics::VENDS.count(cx.host, [&cx.account.router.id, location, outcome]);

    let lifetime = egress.cache.unwrap_or(settings.egress_cache);
    let key = (lifetime > 0).then(|| {
        with_principal(
            cx,
            cx.account.key("credential").and(location).and(&egress.server_path).and(&egress.upstream_url),
        )
        .finish()
    });
    if let Some(cached) = key.and_then(|key| cx.host.table(|table| table.get(key, None))) {
        count("cached");
        return Ok((cached, key));
    }

    cx.report.vend.start(cx.host.now());
    let vended = match internal_token(cx, vend, egress).await {
        Ok(token) => egress::vend(cx.host, vend, egress, &token, settings.subrequest_timeout).await,
        Err(error) => Err(error),
    };
    cx.report.vend.stop(cx.host.now());
    match vended.inspect_err(|error| {
        count(if matches!(error.fault, Fault::Consent(_)) { "consent_required" } else { "failed" })
    })? {
        Vended::Credential(header) => {
            count("ok");
            if let Some(key) = key {
                let terms = cx.account.terms(Class::Cache, lifetime);
                cx.host.table(|table| table.put(key, &header, terms));
            }
            Ok((header, key))
        }
        Vended::Nothing(why) => {
            count("no_credential");
            cx.host.log(
                LogLevel::Warn,
                format_args!("backend {location} is called without a credential: {why}"),
            );
            Ok(Default::default())
        }
    }
}

/// Each request to the issuer costs the caller a rate-limit unit, so backends on one origin share a token.
async fn internal_token<'a, H: Host>(
    cx: &Context<'a, H>,
    vend: &Vend,
    egress: &Egress,
) -> Result<Cow<'a, [u8]>, Error> {
    let (origin, now) = (egress.origin(), cx.host.now());
    let has_own = cx.token_origin == Some(origin) && now < cx.started + TOKEN_LIFETIME;
    let Some(issuer) = vend.issuer.as_ref().filter(|_| !has_own) else {
        return Ok(cx.caller.internal_token.into());
    };

    let is_awaited = || cx.tokens.borrow().get(origin).is_some_and(|(_, answer)| answer.is_none());
    poll_fn(|_| if is_awaited() { Poll::Pending } else { Poll::Ready(()) }).await;
    if let Some((_, Some(answer))) =
        cx.tokens.borrow().get(origin).filter(|(asked, _)| cx.host.now() < asked + TOKEN_LIFETIME)
    {
        return answer.clone().map(Cow::Owned);
    }
    let (asking, asked) = (Asking::begin(cx, origin), cx.host.now());
    let token =
        Box::pin(egress::issue_token(cx.host, issuer, egress, cx.settings().subrequest_timeout)).await;
    drop(asking);
    cx.tokens.borrow_mut().insert(origin.into(), (asked, Some(token.clone())));
    token.map(Cow::Owned)
}

/// Has the request's other parts wait for a token, and releases them also if a deadline ends the asking.
struct Asking<'c, 'a, H: Host>(&'c Context<'a, H>, &'c str);

impl<'c, 'a, H: Host> Asking<'c, 'a, H> {
    fn begin(cx: &'c Context<'a, H>, origin: &'c str) -> Self {
        cx.tokens.borrow_mut().insert(origin.into(), (cx.host.now(), None));
        Self(cx, origin)
    }
}

impl<H: Host> Drop for Asking<'_, '_, H> {
    fn drop(&mut self) {
        self.0.tokens.borrow_mut().remove(self.1);
        self.0.host.wake_at(self.0.host.now());
    }
}
