//! A backend's requests to a session client, and the way back for their answers.
//!
//! Backends' ids collide, and the answer can reach any worker on any node. So the id that the client sees says
//! which backend asked and under which id, and is signed with what only that pair of sessions knows.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use hmac::{Hmac, Mac};
use sha2::Sha256;

use super::access;
use super::context::Context;
use crate::catalog::Catalog;
use crate::egress::hmac;
use crate::host::Host;
use crate::json::{self, Object};
use crate::protocol::request::{Answer, Request};
use crate::protocol::{self, Era, Error, Fault, id, meta};
use crate::session::{Channel, Conversation, Link, Post, Session};

const SIGNATURE_SIZE: usize = 12;

/// A backend's id or progress token, as the client sees it.
struct Sealed {
    location: String,
    /// JSON, so that its type is kept.
    original: String,
    signature: Vec<u8>,
}

impl Sealed {
    fn read(json: &str) -> Option<Self> {
        let text = json::text(json)?;
        let mut parts = text.split('.').map(|part| URL_SAFE_NO_PAD.decode(part).ok());
        let mut text_part = || String::from_utf8(parts.next()??).ok();
        let (location, original) = (text_part()?, text_part()?);
        Some(Self {
            location,
            original,
            signature: parts.next()?.filter(|signature| signature.len() == SIGNATURE_SIZE)?,
        })
    }
}

fn signer(session: &Session, link: &Link, location: &str, original: &str) -> Hmac<Sha256> {
    let key = [&session.id, link.session.as_deref().unwrap_or_default()].join("\n");
    hmac(key.as_bytes()).chain_update(location).chain_update("\n").chain_update(original)
}

fn seal<H: Host>(session: &Session, channel: &Channel<'_, H>, original: &str) -> String {
    let signature = signer(session, &channel.link, channel.location(), original).finalize().into_bytes();
    let parts = [channel.location().as_bytes(), original.as_bytes(), &signature[..SIGNATURE_SIZE]];
    json::quoted(&parts.map(|part| URL_SAFE_NO_PAD.encode(part)).join("."))
}

/// The location that an answer's id names. Unverified.
pub(super) fn backend_of(id: &str) -> Option<String> {
    Sealed::read(id).map(|sealed| sealed.location)
}

/// Puts the current question to the client, or answers it where there is no way to ask.
pub(super) async fn pass_on<H: Host>(
    cx: &Context<'_, H>,
    conversation: &mut Conversation<'_, '_, H>,
) -> Result<(), Error> {
    let can_ask = cx.reply.takes_events && conversation.channel.link.era == Era::Session;
    let (Some(session), Some((method, params)), Some(id)) =
        (cx.session.as_ref().filter(|_| can_ask), conversation.notification(), conversation.reader().id())
    else {
        return conversation.answer_for_client().await;
    };
    let with_sealed_token =
        params.filter(|params| params.contains(meta::PROGRESS_TOKEN)).and_then(|params| {
            let params = Object::parse(params)?;
            let meta = params.object("_meta")?;
            let token = seal(session, conversation.channel, meta.get(meta::PROGRESS_TOKEN)?);
            Some(params.with(&[("_meta", Some(&meta.with(&[(meta::PROGRESS_TOKEN, Some(&token))])))]))
        });
    cx.reply.event(
        Some(&seal(session, conversation.channel, id)),
        &method,
        with_sealed_token.as_deref().or(params),
    );
    Ok(())
}

/// Passes on a backend's cancellation of its own question.
pub(super) fn withdraw<H: Host>(cx: &Context<'_, H>, conversation: &Conversation<'_, '_, H>) {
    let params = conversation.reader().params().and_then(Object::parse).unwrap_or_default();
    if let (Some(session), Some(id), Era::Session) =
        (&cx.session, params.get("requestId"), conversation.channel.link.era)
    {
        let params = params.with(&[("requestId", Some(&seal(session, conversation.channel, id)))]);
        cx.reply.event(None, "notifications/cancelled", Some(&params));
    }
}

pub(super) async fn deliver<H: Host>(cx: &mut Context<'_, H>, answer: &Answer<'_>) -> Result<(), Error> {
    cx.resume_session().await?;
    send_back(cx, cx.catalog()?, answer.id, |id| {
        let head = protocol::answer_start(id, answer.member).concat();
        Post { bulk: answer.value, tail: "}", ..Post::of(None, head) }
    })
    .await?;
    cx.reply.accept(202)
}

/// A client's progress on a question.
pub(super) async fn relay_progress<H: Host>(
    cx: &Context<'_, H>,
    catalog: &Catalog,
    notification: &Request<'_>,
) {
    let sealed = notification.params.get(meta::PROGRESS_TOKEN).unwrap_or_default();
    let sent = send_back(cx, catalog, sealed, |token| {
        let params = notification.params.with(&[(meta::PROGRESS_TOKEN, Some(token))]);
        Post::of(None, protocol::message(None, &notification.method, Some(&params)))
    });
    if let Err(error) = sent.await {
        cx.account.report("a client's progress was not passed on", &error);
    }
}

/// Sends what `write` makes of the original id to the backend that a sealed id came from.
async fn send_back<'p, H: Host>(
    cx: &Context<'_, H>,
    catalog: &Catalog,
    sealed: &str,
    write: impl FnOnce(&str) -> Post<'p>,
) -> Result<(), Error> {
    let unknown =
        || Fault::InvalidRequest.because("no backend of this session has asked a question with this id");
    let sealed = Sealed::read(sealed).ok_or_else(unknown)?;
    let backend = catalog.source_at(&sealed.location).ok_or_else(unknown)?.backend()?;
    let slot = cx.slot(backend, 0);
    let session = cx.session()?;
    let has_asked = |link: &Link| {
        let signer = signer(session, link, &sealed.location, &sealed.original);
        signer.verify_truncated_left(&sealed.signature).is_ok()
    };
    let link = match slot.find().await?.filter(has_asked) {
        Some(link) => link,
        None => slot.stored().await?.filter(has_asked).ok_or_else(unknown)?,
    };
    // Where the backend keeps no session, a client could sign for itself. It must not write JSON of its own here.
    if !id::is_well_formed(&sealed.original) {
        return Err(unknown());
    }
    cx.report.backend.replace(Some(backend.clone()));
    Channel::on(&slot, &access::to(cx, backend).await?, link).tell(&write(&sealed.original)).await
}
