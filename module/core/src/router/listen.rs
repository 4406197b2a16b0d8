//! The streams on which a client hears of changes: GET in the session era, `subscriptions/listen` in the other.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;

use serde_json::Value;

use super::context::Context;
use super::feed::{self, Audience, LIST_CHANGES};
use super::{access, resolve};
use crate::catalog::Catalog;
use crate::catalog::listing::Kind;
use crate::host::{Host, Millis};
use crate::json::Object;
use crate::lease::Lease;
use crate::protocol::error::status_of;
use crate::protocol::request::Request;
use crate::protocol::{Era, Error, Fault, IMPLEMENTATION, Outcome, meta};
use crate::session::{Session, Subscription};
use crate::table::{Class, Key};
use crate::wait;

/// How often an idle stream looks at its session.
const TICK: Millis = 1000;
/// Subscriptions come in bursts, so a stream looks this soon after a change, and slows down from there.
const SHORTEST_TICK: Millis = 25;
/// How long a stream's records outlive a worker that died with it.
const LEASE: Millis = 5 * TICK;
const MAX_SUBSCRIPTIONS: usize = 256;

/// One of the streams that a user may hold open, with its number.
fn take_seat<'a, H: Host>(cx: &Context<'a, H>) -> Result<(Lease<'a, H>, usize), Error> {
    let (limit, terms) = (cx.settings().max_streams, cx.account.terms(Class::Mark, LEASE));
    let seats = Key::of(cx.host, "stream").and(cx.account.user).and(cx.era.name());
    let take = |number: usize| {
        Some((Lease::take(cx.host, seats.clone().and(number.to_ne_bytes()).finish(), terms)?, number))
    };
    let full = || format!("this user has {limit} streams open, the most that mcp_max_streams allows");
    (0..limit).find_map(take).ok_or_else(|| Fault::TooMany.because(full()))
}

/// A session's one GET stream, as other requests see it: its identity, and the subscriptions that it serves.
type Presence = ([u8; 16], [u8; 16]);

fn presence_key<H: Host>(cx: &Context<'_, H>, session: &Session) -> Key {
    cx.account.key("listener").and(&session.id).finish()
}

fn digest<H: Host>(cx: &Context<'_, H>, subscriptions: &[Subscription]) -> [u8; 16] {
    bytemuck::cast(
        subscriptions.iter().fold(Key::of(cx.host, "subscriptions"), |key, one| key.and(&one.uri)).finish(),
    )
}

/// Waits until the session's stream, if it has one, serves all its subscriptions.
async fn until_served<H: Host>(cx: &Context<'_, H>, session: &Session) {
    let key = presence_key(cx, session);
    while let Some(wanted) = session.current_profile(cx.host)
        && let Some((_, served)) = cx.host.table(|table| table.get::<Presence>(key, None))
        && served != digest(cx, &wanted.subscriptions)
    {
        wait::sleep(cx.host, SHORTEST_TICK).await;
    }
}

pub(super) async fn get<H: Host>(cx: &mut Context<'_, H>) -> Result<(), Error> {
    cx.resume_session().await?;
    let (cx, session, catalog) = (&*cx, cx.session()?, cx.catalog()?);
    let (seat, _) = take_seat(cx)?;
    let audience = Audience::new([true; 3], session.record.profile.subscriptions.clone(), 0);
    let (key, identity, terms) =
        (presence_key(cx, session), cx.host.random(), cx.account.terms(Class::Mark, LEASE));
    // A message goes on one stream only, so a new stream ends the one before it.
    cx.host.table(|table| table.put(key, &(identity, [0u8; 16]), terms));

    let still_wanted = async || {
        // Ends the stream of a session that was deleted, and keeps alive one that only listens.
        let Ok(current) =
            Session::resume(cx.account, session.id.as_bytes(), || access::session_headers(cx)).await
        else {
            return false;
        };
        audience.subscribe(cx.host, current.record.profile.subscriptions);
        let served =
            if audience.is_settled() { digest(cx, &audience.subscriptions.borrow()) } else { [0; 16] };
        cx.host.table(|table| {
            let is_newest = table.get::<Presence>(key, None).is_none_or(|(newest, _)| newest == identity);
            is_newest && table.put(key, &(identity, served), terms)
        })
    };
    run(cx, catalog, &seat, &audience, || cx.reply.open_stream(), still_wanted).await;
    cx.reply.end(Outcome::Ok, 200, &[]);
    Ok(())
}

pub(super) async fn listen<H: Host>(cx: &Context<'_, H>, request: &Request<'_>) -> Result<(), Error> {
    let catalog = cx.catalog()?;
    let filter = request.params.object("notifications");
    let filter =
        filter.ok_or_else(|| Fault::InvalidParams.because(r#""notifications" must be an object"#))?;
    let uris: Vec<String> = filter.value("resourceSubscriptions").unwrap_or_default();
    if uris.len() > MAX_SUBSCRIPTIONS {
        return Err(
            Fault::TooLarge.because(format!("a stream can follow {MAX_SUBSCRIPTIONS} resources at most"))
        );
    }
    let mut subscriptions = Vec::new();
    for uri in &uris {
        // The acknowledgement tells the client which ones are left out.
        subscriptions.extend(subscription(cx, catalog, uri).await.ok());
    }
    // The stream would hold them for as long as it lasts.
    cx.fetched_views.take();
    let (seat, lane) = take_seat(cx)?;
    // A backend session has one GET stream, so each further stream of a caller needs a session of its own.
    let audience =
        Audience::new(LIST_CHANGES.map(|(flag, _)| filter.get(flag) == Some("true")), subscriptions, lane);

    let acknowledge = || {
        let mut honoured = audience.list_filter();
        if filter.get("resourceSubscriptions").is_some() {
            honoured.insert(
                "resourceSubscriptions".into(),
                audience.subscriptions.borrow().iter().map(|one| &*one.uri).collect(),
            );
        }
        cx.reply.open_stream();
        let honoured = Value::Object(honoured).to_string();
        feed::emit(
            cx,
            "notifications/subscriptions/acknowledged",
            &Object::of("notifications", &honoured),
            None,
        );
    };
    run(cx, catalog, &seat, &audience, acknowledge, async || true).await;

    // The specification's pages differ on how a server ends a subscription, so it is done both ways.
    feed::emit(cx, "notifications/cancelled", &Object::of("requestId", request.id.unwrap_or("null")), None);
    let meta = Object::default()
        .with(&[(meta::SUBSCRIPTION_ID, request.id), (meta::SERVER_INFO, Some(IMPLEMENTATION))]);
    cx.reply.result(&format!(r#"{{"resultType":"complete","_meta":{meta}}}"#))
}

/// Feeds the stream until its time is up. `open` starts it, once no change can be missed any more.
async fn run<H: Host>(
    cx: &Context<'_, H>,
    catalog: &Rc<Catalog>,
    seat: &Lease<'_, H>,
    audience: &Audience,
    open: impl FnOnce(),
    still_wanted: impl AsyncFn() -> bool,
) {
    let (mut catalog, mut open) = (catalog.clone(), Some(open));
    loop {
        let sources = audience.sources(&catalog, cx.scopes());
        let feeds = async {
            wait::all(sources.iter().map(|&source| feed::follow(cx, &catalog.sources[source], audience)))
                .await;
            std::future::pending().await
        };
        // Ends with the new catalog if the mapping changes.
        let supervise = async {
            if let Some(open) = open.take() {
                let settled =
                    poll_fn(|_| if audience.is_settled() { Poll::Ready(()) } else { Poll::Pending });
                // A backend that is slower than this joins later.
                wait::within(cx.host, 2 * TICK, pin!(settled)).await;
                open();
                cx.reply.send();
                audience.open(cx.host);
            }
            let mut tick = SHORTEST_TICK;
            loop {
                seat.renew();
                let is_over = cx.host.exiting()
                    || cx.host.client_left()
                    || audience.is_worn_out(sources.len())
                    || cx.host.now() >= cx.started + cx.settings().session_timeout;
                if is_over || !still_wanted().await {
                    return None;
                }
                if let Some(current) =
                    cx.account.router.catalog().filter(|current| !Rc::ptr_eq(current, &catalog))
                {
                    return Some(current).filter(|current| cx.scopes().grant(&current.scopes));
                }
                cx.reply.keep_alive();
                tick = if audience.has_just_changed() { SHORTEST_TICK } else { TICK.min(2 * tick) };
                wait::sleep(cx.host, tick).await;
            }
        };
        let Some(changed) = wait::race(pin!(feeds), pin!(supervise)).await else { return };
        catalog = changed;
        audience.list_changes().for_each(|(_, method)| feed::emit(cx, method, &Object::default(), None));
        cx.reply.send();
    }
}

async fn subscription<H: Host>(
    cx: &Context<'_, H>,
    catalog: &Rc<Catalog>,
    uri: &str,
) -> Result<Subscription, Error> {
    let target = resolve::item(cx, catalog, Kind::Resources, uri).await?;
    Ok(Subscription {
        uri: uri.into(),
        backend: target.source.location.clone(),
        backend_uri: target.name.into(),
    })
}

/// `resources/subscribe` and `resources/unsubscribe`.
pub(super) async fn subscribe<H: Host>(cx: &Context<'_, H>, request: &Request<'_>) -> Result<(), Error> {
    let (catalog, session) = (cx.catalog()?, cx.session()?);
    let uri = request
        .uri
        .as_deref()
        .ok_or_else(|| Fault::InvalidParams.because(r#""uri" is missing, or not a string"#))?;
    let wanted = match session.record.profile.subscriptions.iter().find(|one| one.uri == uri) {
        Some(known) => known.clone(),
        None => subscription(cx, catalog, uri).await?,
    };
    let mut is_bridged = false;
    if let Some(source) = catalog.source_at(&wanted.backend) {
        let answer = cx.with_channel(source, 0, async |channel| {
            is_bridged = channel.link.era == Era::Stateless;
            if is_bridged {
                Ok(None)
            } else {
                feed::ask_about(channel, &request.method, &wanted.backend_uri).await
            }
        });
        if let Some(error) = answer.await? {
            cx.host.log(
                Outcome::BackendError.log_level(),
                format_args!(
                    "backend {} refused {} with error {}",
                    source.location, request.method, error.code
                ),
            );
            cx.reply.answer(Outcome::BackendError, status_of(error.code, cx.era), &[], "error", &error.json);
            return Ok(());
        }
    }
    let change = |profile: &mut crate::session::Profile| {
        profile.subscriptions.retain(|one| one.uri != uri);
        profile.subscriptions.extend((request.method == "resources/subscribe").then_some(wanted));
    };
    let session = session.update(cx.account, change).await?;

    // The GET stream has to tell a stateless backend, and to learn a qualified URI. An update that follows our
    // answer must find it ready.
    if is_bridged || session.record.profile.subscriptions.iter().any(|one| one.uri != one.backend_uri) {
        wait::within(cx.host, 3 * TICK, pin!(until_served(cx, &session))).await;
    }
    cx.reply.result("{}")
}
