//! The requests that one backend answers: a tool call, a prompt, a resource, a completion.

use std::pin::pin;
use std::rc::Rc;

use super::context::Context;
use super::outbound::{self, Call, Subject};
use super::relay::{self, Ending};
use super::resolve::{self, Target};
use super::{access, cancel, consent, params};
use crate::catalog::Catalog;
use crate::catalog::listing::Kind;
use crate::host::{Exchange, Host, Millis};
use crate::protocol::request::{self, Request};
use crate::protocol::{Era, Error, Fault, id};
use crate::session::{Channel, Conversation, Sent};
use crate::wait;

/// How often a backend can put a session client's request off with a bare `requestState`.
const MAX_ROUNDS: usize = 16;
/// Most calls are sent this soon, and are spared the look for a cancellation.
const BRIEF_WAIT: Millis = 2;

pub(super) async fn route<H: Host>(cx: &Context<'_, H>, request: &Request<'_>) -> Result<(), Error> {
    let catalog = cx.catalog()?;
    if request
        .params
        .get("arguments")
        .is_some_and(|arguments| !arguments.starts_with('{') && arguments != "[]")
    {
        return Err(Fault::InvalidParams.because(r#""arguments" must be an object"#));
    }
    let reference;
    let (subject, kind, name) = match &*request.method {
        "tools/call" => (Subject::Tool, Kind::Tools, request.name.as_deref()),
        "prompts/get" => (Subject::Prompt, Kind::Prompts, request.name.as_deref()),
        "resources/read" => (Subject::Resource, Kind::Resources, request.uri.as_deref()),
        _ => {
            reference = read_reference(request)?;
            (Subject::Completion(reference.0), reference.0, reference.1.as_deref())
        }
    };
    let key = if kind.is_named_by_uri() { "uri" } else { "name" };
    let name = name.ok_or_else(|| {
        Fault::InvalidParams.because(format!(r#"the {}'s "{key}" is missing, or not a string"#, kind.noun()))
    })?;

    let forwarded = async {
        let target = match kind {
            Kind::Tools => resolve::tool(cx, catalog, name).await?,
            _ => resolve::item(cx, catalog, kind, name).await?,
        };
        forward(cx, catalog, request, subject, &target).await
    };
    match forwarded.await {
        Err(error) if matches!(error.fault, Fault::Consent(_)) => consent::ask(cx, request, error),
        other => other,
    }
}

/// What a completion is for.
fn read_reference<'a>(request: &Request<'a>) -> Result<(Kind, Option<std::borrow::Cow<'a, str>>), Error> {
    let reference =
        request::nested(request.params.get("ref").unwrap_or_default(), &["type", "name", "uri"], "ref")?;
    match reference.text("type").as_deref() {
        Some("ref/prompt") => Ok((Kind::Prompts, reference.text("name"))),
        Some("ref/resource") => Ok((Kind::Templates, reference.text("uri"))),
        _ => Err(Fault::InvalidParams.because(r#"the "type" of "ref" must be ref/prompt or ref/resource"#)),
    }
}

async fn forward<H: Host>(
    cx: &Context<'_, H>,
    catalog: &Rc<Catalog>,
    request: &Request<'_>,
    subject: Subject,
    target: &Target<'_>,
) -> Result<(), Error> {
    let backend = target.source.backend()?;
    cx.report.backend.replace(Some(backend.clone()));
    let access = access::to(cx, backend).await?;
    let slot = cx.slot(backend, 0);
    cx.report.backend_wait.start(cx.host.now());
    let mut channel = Channel::open(&slot, &access).await?;

    let params = match (subject, cx.era, channel.link.era) {
        (Subject::Tool, Era::Session, Era::Stateless) => params::wanted(cx, catalog, target).await,
        (Subject::Tool, Era::Stateless, _) => {
            params::check(cx, catalog, request, target).await.map(|()| Vec::new())?
        }
        _ => Vec::new(),
    };
    if channel.was_cold || backend.egress.is_some() || cx.host.now() > cx.started + BRIEF_WAIT {
        // The client may have cancelled while we waited, and a backend can't cancel what it hasn't got yet.
        cancel::check(cx)?;
    }
    let is_personal = access.confidential || catalog.has_scopes();
    let mut call = Call { request, subject, target, params, own_id: None, state: None, is_personal };
    if cx.era == Era::Stateless {
        call.own_id = Some(id::fresh(cx.host));
    }
    let ended =
        wait::race(pin!(converse(cx, &mut channel, &mut call)), pin!(cancel::watch(cx, target.source))).await;
    // A backend may just close the stream of a request that was cancelled.
    ended.map_err(|error| cancel::check(cx).err().unwrap_or(error))
}

async fn converse<H: Host>(
    cx: &Context<'_, H>,
    channel: &mut Channel<'_, H>,
    call: &mut Call<'_, '_>,
) -> Result<(), Error> {
    for _ in 0..MAX_ROUNDS {
        // Leaving cancels in the stateless era, and only there.
        match (cx.era, channel.link.era, &call.own_id) {
            (Era::Stateless, Era::Session, Some(id)) => channel.cancel_on_drop = Some(id.clone()),
            (Era::Session, Era::Stateless, _) => cx.host.outlive_client(),
            _ => {}
        }
        let sent = channel.request(|link| outbound::write(cx, call, link)).await;
        cx.report.backend_era.set(Some(channel.link.era));
        let exchange = match sent.inspect_err(|_| channel.cancel_on_drop = None)? {
            Sent::Accepted(exchange) => exchange,
            Sent::Rejected(rejection) => {
                channel.cancel_on_drop = None;
                return relay::error(cx, call, &rejection.into_answer(channel.location())?);
            }
        };
        cx.report.replica.replace(exchange.replica().as_bytes().into());
        let id = call.id_for(&channel.link);
        let ending = relay::reply(cx, call, &mut Conversation::new(channel, exchange, Some(&id))).await?;
        match ending {
            Ending::Answered => return Ok(()),
            Ending::PutOff(state) => (call.state, call.own_id) = (Some(state), Some(id::fresh(cx.host))),
        }
    }
    Err(channel.failed(format_args!("put the request off {MAX_ROUNDS} times")))
}
