//! A session client's cancellation. It comes in a request of its own, perhaps to another worker, so the two
//! requests find each other through the shared table.

use super::context::Context;
use crate::catalog::{Catalog, Source};
use crate::host::{Host, Millis};
use crate::protocol::request::{self, Request};
use crate::protocol::{self, Error, Fault, id};
use crate::session::Post;
use crate::table::{Class, Key};
use crate::wait;

/// Most calls end sooner, and never touch the table for this.
const FIRST_LOOK: Millis = 25;
const NEXT_LOOK: Millis = 250;
const RUNNING_LIFETIME: Millis = 10_000;
/// Outlasts a call's waits for the access check, the store, the vend, a handshake and a list.
const CANCELLED_LIFETIME: Millis = 180_000;

/// How long a call that must outlive its client may go on without one.
const MAX_TIME_ALONE: Millis = 300_000;

/// The keys that say where a request runs, and when it was cancelled.
fn marks<H: Host>(cx: &Context<'_, H>, request_id: &str) -> Option<[Key; 2]> {
    let session = cx.session.as_ref()?;
    let is_text = [u8::from(request_id.starts_with('"'))];
    Some(
        ["running", "cancelled"].map(|kind| {
            cx.account.key(kind).and(&session.id).and(is_text).and(&*id::value(request_id)).finish()
        }),
    )
}

/// An error if the client has cancelled the current request.
pub(super) fn check<H: Host>(cx: &Context<'_, H>) -> Result<(), Error> {
    let Some([_, cancelled]) = cx.reply.id.and_then(|id| marks(cx, id)) else { return Ok(()) };
    // Some clients use an id again: an earlier request's mark is not this one's.
    match cx.host.table(|table| table.get::<Millis>(cancelled, None)) {
        Some(at) if at >= cx.started && !cx.reply.has_ended() => {
            Err(Fault::Cancelled.because("the client cancelled the request"))
        }
        _ => Ok(()),
    }
}

/// Runs beside a call: keeps its stream alive, and ends with an error if it is cancelled.
pub(super) async fn watch<H: Host>(cx: &Context<'_, H>, source: &Source) -> Result<(), Error> {
    wait::sleep(cx.host, FIRST_LOOK).await;
    let marks = cx.reply.id.and_then(|id| marks(cx, id));
    let terms = cx.account.terms(Class::Cache, RUNNING_LIFETIME);
    let mut alone_since = None;
    loop {
        if let Some([running, _]) = marks {
            cx.host.table(|table| table.put(running, &source.location, terms));
        }
        check(cx)?;
        if cx.host.client_left() && cx.host.now() > *alone_since.get_or_insert(cx.host.now()) + MAX_TIME_ALONE
        {
            return Err(Fault::Cancelled.because("the client left, and the call did not end"));
        }
        cx.reply.keep_alive();
        wait::sleep(cx.host, if marks.is_some() { NEXT_LOOK } else { 4 * NEXT_LOOK }).await;
    }
}

/// A session backend is told. A stateless one sees its request closed, once the call's watch finds the mark.
pub(super) async fn relay<H: Host>(cx: &Context<'_, H>, catalog: &Catalog, notification: &Request<'_>) {
    let Some(request_id) = notification.params.get("requestId").filter(|id| request::is_id(id)) else {
        return;
    };
    let Some([running, cancelled]) = marks(cx, request_id) else { return };
    let (now, terms) = (cx.host.now(), cx.account.terms(Class::Mark, CANCELLED_LIFETIME));
    let location: Option<String> = cx.host.table(|table| {
        table.put(cancelled, &now, terms);
        table.get(running, None)
    });
    // A call that has only just begun, or runs on another node, could be at any backend. The others ignore an id
    // that they don't know, and have no business with the reason.
    let backends = catalog
        .backends()
        .filter(|backend| location.as_ref().is_none_or(|location| *location == backend.location.name));
    let reason =
        notification.params.get("reason").filter(|_| location.is_some() || catalog.sources.len() == 1);
    let params =
        notification.params.with(&[("requestId", Some(&id::portable(request_id))), ("reason", reason)]);
    let post = Post::of(None, protocol::message(None, &notification.method, Some(&params)));
    cx.with_open_sessions(backends, "a cancellation was not passed on", async |channel| {
        channel.tell(&post).await
    })
    .await;
}
