//! Passes what a backend sends for a request on to the client, each message as soon as it has come.

use super::adapt::{self, Adapter};
use super::context::Context;
use super::outbound::{Call, Subject};
use super::{consent, lists, questions};
use crate::catalog::listing::Kind;
use crate::host::{Exchange, Host};
use crate::json::Object;
use crate::protocol::error::{code, status_of};
use crate::protocol::reader::{Field, Reader};
use crate::protocol::{Era, Error, Outcome, Severity, id, meta};
use crate::session::{Conversation, Received, RpcError, Session};
use crate::wait;

pub(super) enum Ending {
    Answered,
    /// A stateless backend wants a session client's request again, with this `requestState`.
    PutOff(String),
}

pub(super) async fn reply<H: Host>(
    cx: &Context<'_, H>,
    call: &Call<'_, '_>,
    conversation: &mut Conversation<'_, '_, H>,
) -> Result<Ending, Error> {
    if conversation.incoming.exchange.is_event_stream() {
        cx.reply.mirror_events();
    }
    let mut adapter = Adapter::new(cx, call, &conversation.channel.link);
    loop {
        match conversation.ready()? {
            Some(Received::Answer) => break,
            Some(Received::LargeResult) => write_result(cx, conversation, &mut adapter),
            Some(Received::Notification) => notification(cx, call, conversation),
            Some(Received::Question) => Box::pin(questions::pass_on(cx, conversation)).await?,
            None => {
                cx.reply.flush().await;
                conversation.more().await?;
            }
        }
    }
    conversation.channel.cancel_on_drop = None;
    cx.report.backend_wait.stop(cx.host.now());
    let ending = answer(cx, call, conversation, &mut adapter)?;
    wait::end(cx.host, &mut conversation.incoming.exchange).await;
    Ok(ending)
}

fn answer<H: Host>(
    cx: &Context<'_, H>,
    call: &Call<'_, '_>,
    conversation: &mut Conversation<'_, '_, H>,
    adapter: &mut Adapter<'_>,
) -> Result<Ending, Error> {
    let (reader, channel) = (conversation.reader(), &conversation.channel);
    let has_begun = conversation.incoming.messages.committed;
    match conversation.error()? {
        Some(_) if has_begun => return Err(channel.failed("sent both a result and an error")),
        Some(backend_error) => return error(cx, call, &backend_error).map(|()| Ending::Answered),
        None if reader.result().is_none() => {
            return Err(channel.failed("sent an answer whose result is not an object"));
        }
        None => {}
    }
    let is_bridged_down = (cx.era, channel.link.era) == (Era::Session, Era::Stateless);
    let needs_input = "needs input from the client, which can't be relayed between protocol eras";
    let is_interim = || reader.field(Field::ResultType).is_some_and(adapt::is_interim);
    if is_bridged_down && !has_begun && is_interim() {
        return put_off(reader).map(Ending::PutOff).ok_or_else(|| channel.failed(needs_input));
    }
    write_result(cx, conversation, adapter);
    // A large result shows this only as it passes.
    if is_bridged_down && adapter.is_interim {
        return Err(conversation.channel.failed(needs_input));
    }
    adapter.add_missing(conversation.reader(), |json| cx.reply.push(json.as_bytes()));
    cx.reply.push(b"}}");
    cx.reply.end(if adapter.is_error { Outcome::ToolError } else { Outcome::Ok }, 200, &[]);
    Ok(Ending::Answered)
}

/// The state of an interim result that asks the client nothing.
fn put_off(reader: &Reader) -> Option<String> {
    let result = Object::from_bytes(reader.result()?)?;
    let asks_nothing = result.object("inputRequests").is_none_or(|requests| requests.len() == 0);
    result.get("requestState").filter(|_| asks_nothing).map(String::from)
}

fn write_result<H: Host>(
    cx: &Context<'_, H>,
    conversation: &mut Conversation<'_, '_, H>,
    adapter: &mut Adapter<'_>,
) {
    let messages = &mut conversation.incoming.messages;
    if !std::mem::replace(&mut messages.committed, true) {
        cx.reply.begin_answer(200, "result", messages.reader.result().map_or(0, <[u8]>::len));
    }
    messages.reader.drain_result(adapter, |part| cx.reply.push_part(part));
}

/// A backend's own error, in the client's era.
pub(super) fn error<H: Host>(
    cx: &Context<'_, H>,
    call: &Call<'_, '_>,
    error: &RpcError,
) -> Result<(), Error> {
    let source = call.target.source;
    cx.host.log(
        Outcome::BackendError.log_level(),
        format_args!(
            "backend {} answered {} with error {}",
            source.location, call.request.method, error.code
        ),
    );
    let object = Object::parse(&error.json).unwrap_or_default();
    let recode = |code: i64, data: Option<&str>| {
        (code, object.with(&[("code", Some(&code.to_string())), ("data", data)]))
    };
    let is_read = call.subject == Subject::Resource;
    let (code, json) = match (cx.era, error.code) {
        (Era::Stateless, code::URL_ELICITATION) => {
            return consent::bridge(cx, call.request, &source.location, &object);
        }
        (Era::Stateless, code::RESOURCE_NOT_FOUND) => {
            let uri = call.request.params.get("uri").filter(|_| is_read);
            recode(
                code::INVALID_PARAMS,
                Some(&object.object("data").unwrap_or_default().with(&[("uri", uri)])),
            )
        }
        (Era::Session, code::INVALID_PARAMS)
            if is_read && cx.report.backend_era.get() == Some(Era::Stateless) =>
        {
            recode(code::RESOURCE_NOT_FOUND, object.get("data"))
        }
        (Era::Session, code::HEADER_MISMATCH) => {
            // The tool's schema has changed since we read which arguments to mirror.
            source.set_latest(Kind::Tools, None);
            lists::invalidate(cx);
            recode(code::INTERNAL, None)
        }
        (_, code) => (code, error.json.clone()),
    };
    cx.reply.answer(Outcome::BackendError, status_of(code, cx.era), &[], "error", &json);
    Ok(())
}

fn notification<H: Host>(cx: &Context<'_, H>, call: &Call<'_, '_>, conversation: &Conversation<'_, '_, H>) {
    let Some((method, params)) = conversation.notification() else { return };
    let pass = |params: Option<&str>| cx.reply.event(None, &method, params);
    let fields = || params.and_then(Object::parse).unwrap_or_default();
    match (cx.era, &*method) {
        (Era::Session, "notifications/progress") => pass(params),
        (Era::Session, _) => to_session_client(cx, conversation, |session| session.record.profile.log_level),
        (Era::Stateless, "notifications/progress") => match &call.own_id {
            Some(own_token) if conversation.channel.link.era == Era::Session => {
                // A shared session's stream could carry another request's progress.
                let (fields, token) = (fields(), call.request.meta.get(meta::PROGRESS_TOKEN));
                if token.is_some()
                    && fields
                        .get(meta::PROGRESS_TOKEN)
                        .is_some_and(|found| id::answers(own_token, Some(found)))
                {
                    pass(Some(&fields.with(&[(meta::PROGRESS_TOKEN, token)])));
                }
            }
            _ => pass(params),
        },
        (Era::Stateless, "notifications/message") => {
            if call.request.meta.value(meta::LOG_LEVEL).is_some_and(|wanted| is_severe_enough(params, wanted))
            {
                pass(params);
            }
        }
        // This era has these on `subscriptions/listen` alone, or not at all.
        (Era::Stateless, method) if is_list_change(method) => lists::invalidate(cx),
        (
            Era::Stateless,
            "notifications/resources/updated"
            | "notifications/cancelled"
            | "notifications/elicitation/complete",
        ) => {}
        (Era::Stateless, _) => pass(params),
    }
}

/// A notification that reads the same on a request's stream and on the GET stream.
pub(super) fn to_session_client<H: Host>(
    cx: &Context<'_, H>,
    conversation: &Conversation<'_, '_, H>,
    log_level: impl Fn(&Session) -> Option<Severity>,
) {
    let (Some((method, params)), Some(session)) = (conversation.notification(), &cx.session) else { return };
    match &*method {
        "notifications/message"
            if log_level(session).is_some_and(|wanted| !is_severe_enough(params, wanted)) => {}
        "notifications/cancelled" => questions::withdraw(cx, conversation),
        _ => {
            if is_list_change(&method) {
                lists::invalidate(cx);
            }
            cx.reply.event(None, &method, params);
        }
    }
}

pub(super) fn is_list_change(method: &str) -> bool {
    method.ends_with("/list_changed")
}

fn is_severe_enough(params: Option<&str>, wanted: Severity) -> bool {
    params
        .and_then(Object::parse)
        .and_then(|params| params.value::<Severity>("level"))
        .is_none_or(|level| level >= wanted)
}
