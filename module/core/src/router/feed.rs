//! Follows one backend's stream of changes for a listening client, in whichever era the backend speaks.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use serde_json::json;

use super::context::Context;
use super::{lists, questions, relay};
use crate::catalog::listing::Kind;
use crate::catalog::{Catalog, Scopes, Source};
use crate::host::{Exchange, Failure, Host, HttpMethod, Millis};
use crate::json::{self, Object};
use crate::protocol::{Era, Error, id, meta};
use crate::session::{
    Channel, Conversation, Link, Post, Received, RpcError, Sent, Subscription, own_request,
};
use crate::{Text, wait};

/// Each flag of a `subscriptions/listen` filter, with the notification that it asks for.
pub(super) const LIST_CHANGES: [(&str, &str); 3] = [
    ("toolsListChanged", "notifications/tools/list_changed"),
    ("promptsListChanged", "notifications/prompts/list_changed"),
    ("resourcesListChanged", "notifications/resources/list_changed"),
];

const FIRST_PAUSE: Millis = 1000;
const LONGEST_PAUSE: Millis = 60_000;
/// A stream that lasts this long has worked, however it ends: balancers cut them after 15 or 30 s.
const STEADY: Millis = 5000;

/// Each connection takes memory until the client's stream ends, so that ends after this many for each backend.
const MAX_CONNECTIONS: usize = 64;

/// What one listening client wants, shared by all its feeds.
pub(super) struct Audience {
    wants_list: [bool; 3],
    pub(super) subscriptions: RefCell<Vec<Subscription>>,
    lane: usize,
    /// The client's stream has begun, so the feeds may write.
    is_open: Cell<bool>,
    /// The feeds that are still connecting, or have yet to see changed subscriptions.
    unsettled: Cell<usize>,
    unseen_change: Cell<bool>,
    connections: Cell<usize>,
}

impl Audience {
    pub(super) fn new(wants_list: [bool; 3], subscriptions: Vec<Subscription>, lane: usize) -> Self {
        let (is_open, unsettled, unseen_change, connections) = Default::default();
        Self {
            wants_list,
            subscriptions: subscriptions.into(),
            lane,
            is_open,
            unsettled,
            unseen_change,
            connections,
        }
    }

    pub(super) fn list_changes(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        LIST_CHANGES
            .into_iter()
            .zip(self.wants_list)
            .filter_map(|(change, is_wanted)| is_wanted.then_some(change))
    }

    /// The wanted list changes, as flags of a `subscriptions/listen` filter.
    pub(super) fn list_filter(&self) -> serde_json::Map<String, serde_json::Value> {
        self.list_changes().map(|(flag, _)| (flag.into(), true.into())).collect()
    }

    /// The sources of which the caller may see anything.
    pub(super) fn sources(&self, catalog: &Catalog, held: Scopes<'_>) -> Vec<usize> {
        let mut sources =
            [Kind::Tools, Kind::Resources].map(|kind| catalog.visible_sources(kind, held)).concat();
        sources.sort_unstable();
        sources.dedup();
        sources
    }

    pub(super) fn open(&self, host: &impl Host) {
        self.is_open.set(true);
        host.wake_at(host.now());
    }

    /// Takes the session's current subscriptions. The feeds see them when they are next polled.
    pub(super) fn subscribe(&self, host: &impl Host, subscriptions: Vec<Subscription>) {
        let changed = *self.subscriptions.borrow() != subscriptions;
        self.unseen_change.set(changed);
        if changed {
            self.subscriptions.replace(subscriptions);
            host.wake_at(host.now());
        }
    }

    pub(super) fn has_just_changed(&self) -> bool {
        self.unseen_change.get()
    }

    pub(super) fn is_settled(&self) -> bool {
        self.unsettled.get() == 0 && !self.unseen_change.get()
    }

    pub(super) fn is_worn_out(&self, feeds: usize) -> bool {
        self.connections.get() > MAX_CONNECTIONS * feeds
    }

    fn uris_at(&self, location: &str) -> Vec<String> {
        backend_uris(&self.subscriptions.borrow(), location).cloned().collect()
    }

    fn has_exactly(&self, location: &str, uris: &[String]) -> bool {
        backend_uris(&self.subscriptions.borrow(), location).eq(uris)
    }
}

fn backend_uris<'a>(subscriptions: &'a [Subscription], location: &str) -> impl Iterator<Item = &'a String> {
    subscriptions.iter().filter(move |one| one.backend == location).map(|one| &one.backend_uri)
}

/// Counts a feed as connecting, for as long as it lives.
struct Connecting<'a>(&'a Audience);

impl<'a> Connecting<'a> {
    fn new(audience: &'a Audience) -> Self {
        audience.unsettled.update(|count| count + 1);
        audience.connections.update(|count| count + 1);
        Self(audience)
    }
}

impl Drop for Connecting<'_> {
    fn drop(&mut self) {
        self.0.unsettled.update(|count| count - 1);
    }
}

enum Next {
    Reconnect,
    ReconnectNow,
    /// The backend has no such stream.
    Stop,
}

/// What a feed keeps from one connection to the next.
#[derive(Default)]
struct Memory {
    /// The backend session that the rest belongs to.
    session: Option<Option<Text>>,
    last_event_id: Option<Vec<u8>>,
    /// When the backend accepted the current stream.
    accepted_at: Option<Millis>,
}

impl Memory {
    fn was_steady(&self, now: Millis) -> bool {
        self.accepted_at.is_some_and(|at| now > at + STEADY)
    }

    fn is_of(&self, link: &Link) -> bool {
        self.session.as_ref() == Some(&link.session)
    }
}

pub(super) async fn follow<H: Host>(cx: &Context<'_, H>, source: &Source, audience: &Audience) {
    let (mut pause, mut memory) = (FIRST_PAUSE, Memory::default());
    loop {
        let connecting = Connecting::new(audience);
        memory.accepted_at = None;
        let next = cx.with_channel(source, audience.lane, async |channel| match channel.link.era {
            Era::Session => by_get(cx, channel, audience, connecting, &mut memory).await,
            Era::Stateless => by_listen(cx, channel, audience, connecting, &mut memory).await,
        });
        match next.await {
            Ok(Next::Stop) => return,
            Ok(Next::ReconnectNow) => continue,
            Ok(Next::Reconnect) => {}
            Err(error) => cx.account.report("a backend's changes are not being followed", &error),
        }
        if memory.was_steady(cx.host.now()) {
            pause = FIRST_PAUSE;
        }
        wait::sleep(cx.host, pause).await;
        pause = (2 * pause).min(LONGEST_PAUSE);
    }
}

async fn by_get<H: Host>(
    cx: &Context<'_, H>,
    channel: &mut Channel<'_, H>,
    audience: &Audience,
    connecting: Connecting<'_>,
    memory: &mut Memory,
) -> Result<Next, Error> {
    let sent = channel.request(|link| {
        let mut post = Post { listening: true, ..Post::bodiless(HttpMethod::Get) };
        if let Some(id) = memory.last_event_id.as_ref().filter(|_| memory.is_of(link)) {
            post.headers.push("Last-Event-ID", id);
        }
        post
    });
    let exchange = match sent.await? {
        Sent::Accepted(exchange) if exchange.is_event_stream() => exchange,
        // 409: the backend has not yet noticed that this session's last stream is gone.
        Sent::Rejected(rejection) if rejection.status == 409 => return Ok(Next::Reconnect),
        Sent::Rejected(rejection) if memory.last_event_id.is_some() && !rejection.is_overload() => {
            memory.last_event_id = None;
            return Ok(Next::Reconnect);
        }
        Sent::Rejected(rejection) if matches!(rejection.status, 401 | 403 | 429 | 500 | 502..) => {
            return Err(rejection.to_error(channel.location()));
        }
        _ => return Ok(Next::Stop),
    };
    if !memory.is_of(&channel.link) {
        // A session client subscribes by itself, but not again in a session that another node opened.
        if cx.era == Era::Stateless || memory.session.is_some() {
            for uri in audience.uris_at(channel.location()) {
                Box::pin(ask_about(channel, "resources/subscribe", &uri)).await?;
            }
        }
        *memory = Memory { session: Some(channel.link.session.clone()), ..Memory::default() };
    }
    drop(connecting);
    memory.accepted_at = Some(cx.host.now());
    // Two nodes that each opened a session settle on one.
    let (slot, link) = (channel.slot, channel.link.clone());
    let replaced = async {
        slot.until_replaced(link).await;
        Ok(Next::ReconnectNow)
    };
    let mut conversation = Conversation::new(channel, exchange, None);
    let next = wait::race(pin!(pass_on(cx, &mut conversation, audience, None)), pin!(replaced)).await;
    // A backend that has forgotten an id may just end the stream.
    let earlier = memory.last_event_id.take().filter(|_| memory.was_steady(cx.host.now()));
    memory.last_event_id = conversation.incoming.messages.framing.last_event_id.take().or(earlier);
    next
}

async fn by_listen<H: Host>(
    cx: &Context<'_, H>,
    channel: &mut Channel<'_, H>,
    audience: &Audience,
    connecting: Connecting<'_>,
    memory: &mut Memory,
) -> Result<Next, Error> {
    let location = channel.location();
    let uris = audience.uris_at(location);
    let mut filter = audience.list_filter();
    if !uris.is_empty() {
        filter.insert("resourceSubscriptions".into(), json!(uris));
    }
    let (id, params) = (id::fresh(cx.host), json!({ "notifications": filter }).to_string());
    let exchange = match channel
        .request(|link| Post { listening: true, ..own_request(link, &id, "subscriptions/listen", &params) })
        .await?
    {
        Sent::Accepted(exchange) => exchange,
        Sent::Rejected(rejection) => return rejection.into_answer(location).map(|_| Next::Stop),
    };
    memory.accepted_at = Some(cx.host.now());
    let resubscribed = poll_fn(|_| {
        if audience.has_exactly(location, &uris) {
            Poll::Pending
        } else {
            Poll::Ready(Ok(Next::ReconnectNow))
        }
    });
    let mut conversation = Conversation::new(channel, exchange, Some(&id));
    wait::race(pin!(pass_on(cx, &mut conversation, audience, Some(connecting))), pin!(resubscribed)).await
}

/// `connecting` ends with the first message, which is a stateless backend's acknowledgement.
async fn pass_on<H: Host>(
    cx: &Context<'_, H>,
    conversation: &mut Conversation<'_, '_, H>,
    audience: &Audience,
    mut connecting: Option<Connecting<'_>>,
) -> Result<Next, Error> {
    loop {
        let Some(received) = conversation.ready()? else {
            cx.reply.flush().await;
            match conversation.incoming.fill().await {
                Ok(true) => continue,
                Ok(false) | Err(Failure::TimedOut) => return Ok(Next::Reconnect),
                Err(failure) => return Err(conversation.channel.failed(failure)),
            }
        };
        connecting.take();
        poll_fn(|_| if audience.is_open.get() { Poll::Ready(()) } else { Poll::Pending }).await;
        match received {
            Received::Notification => notification(cx, conversation, audience),
            Received::Question => Box::pin(questions::pass_on(cx, conversation)).await?,
            Received::Answer if conversation.reader().error().is_some() => return Ok(Next::Stop),
            Received::Answer | Received::LargeResult => return Ok(Next::Reconnect),
        }
    }
}

fn notification<H: Host>(cx: &Context<'_, H>, conversation: &Conversation<'_, '_, H>, audience: &Audience) {
    let Some((method, params)) = conversation.notification() else { return };
    let params = params.and_then(Object::parse).unwrap_or_default();
    let both_have_sessions = (cx.era, conversation.channel.link.era) == (Era::Session, Era::Session);
    if method == "notifications/resources/updated" {
        let uri = params.text("uri").unwrap_or_default();
        let subscriptions = audience.subscriptions.borrow();
        // An update can be for a part of the resource that was subscribed to.
        let mut theirs = subscriptions.iter().filter(|one| one.backend == conversation.channel.location());
        match theirs.find_map(|one| Some([&one.uri, uri.strip_prefix(&one.backend_uri)?].concat())) {
            Some(uri) => emit(cx, &method, &params, Some(&uri)),
            None if both_have_sessions => emit(cx, &method, &params, None),
            None => {}
        }
    } else if both_have_sessions {
        relay::to_session_client(cx, conversation, |session| session.current_profile(cx.host)?.log_level);
    } else if relay::is_list_change(&method) {
        lists::invalidate(cx);
        if audience.list_changes().any(|(_, wanted)| wanted == method) {
            emit(cx, &method, &params, None);
        }
    }
}

/// Writes a notification under the client's own subscription id, if its era has one, and with `uri` if given.
pub(super) fn emit<H: Host>(cx: &Context<'_, H>, method: &str, params: &Object<'_>, uri: Option<&str>) {
    let meta = params.object("_meta").unwrap_or_default().with(&[(meta::SUBSCRIPTION_ID, cx.reply.id)]);
    let uri = uri.map(json::quoted);
    let changes =
        [("_meta", Some(&*meta).filter(|meta| *meta != "{}")), ("uri", uri.as_deref().or(params.get("uri")))];
    cx.reply.event(None, method, Some(&params.with(&changes)));
}

/// Subscribes or unsubscribes at a session backend. Returns its error, if it has one.
pub(super) async fn ask_about<H: Host>(
    channel: &mut Channel<'_, H>,
    method: &str,
    uri: &str,
) -> Result<Option<RpcError>, Error> {
    let (account, params) = (channel.account(), json!({ "uri": uri }).to_string());
    let mut budget = account.settings().max_message_size;
    let asked = wait::within(
        account.host,
        account.settings().subrequest_timeout,
        pin!(channel.ask(method, &params, None, &mut budget)),
    )
    .await;
    Ok(asked.ok_or_else(|| channel.failed(Failure::TimedOut))??.err())
}
