//! What a backend sends between a request and its answer.

use std::borrow::Cow;
use std::rc::Rc;

use super::{Channel, Link, Post, RpcError, Sent};
use crate::headers::Headers;
use crate::host::{Failure, Host, HttpMethod, Millis};
use crate::json::{self, Object};
use crate::protocol::error::code;
use crate::protocol::incoming::Incoming;
use crate::protocol::reader::{Reader, Step, Unreadable};
use crate::protocol::{self, Era, Error, IMPLEMENTATION, Version, id, meta};
use crate::wait;

/// Each takes memory until the client's request ends.
const MAX_RESUMPTIONS: usize = 1000;
const MAX_OWN_ANSWERS: usize = 1000;
const MAX_RESUMPTIONS_WITHOUT_NEWS: usize = 3;
const MAX_RETRY_WAIT: Millis = 30_000;
/// Sealed, it still has to fit the limit on a client's ids.
const MAX_QUESTION_ID: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Received {
    Notification,
    /// A request from the backend.
    Question,
    Answer,
    /// The start or the next part of a result that is too large to hold.
    LargeResult,
}

pub(crate) struct Conversation<'c, 'a, H: Host> {
    pub(crate) channel: &'c mut Channel<'a, H>,
    pub(crate) incoming: Incoming<H::Exchange>,
    /// None on a stream that answers no request.
    id: Option<&'c str>,
    resumed_from: Option<Vec<u8>>,
    resumptions: usize,
    resumptions_without_news: usize,
    own_answers: usize,
}

impl<'c, 'a, H: Host> Conversation<'c, 'a, H> {
    pub(crate) fn new(channel: &'c mut Channel<'a, H>, exchange: H::Exchange, id: Option<&'c str>) -> Self {
        Self {
            incoming: Incoming::new(exchange, channel.account().settings().max_message_size),
            channel,
            id,
            resumed_from: None,
            resumptions: 0,
            resumptions_without_news: 0,
            own_answers: 0,
        }
    }

    pub(crate) fn reader(&self) -> &Reader {
        &self.incoming.messages.reader
    }

    /// The method and params of the current notification or question.
    pub(crate) fn notification(&self) -> Option<(Cow<'_, str>, Option<&str>)> {
        Some((json::text(self.reader().method()?)?, self.reader().params()))
    }

    /// The next message among the bytes that have come.
    pub(crate) fn ready(&mut self) -> Result<Option<Received>, Error> {
        while let Some(step) = self.incoming.messages.step().map_err(|error| self.channel.failed(error))? {
            let reader = self.reader();
            let is_ours = || self.id.is_some_and(|sent| id::answers(sent, reader.id()));
            return Ok(Some(match (step, reader.has_method()) {
                (_, true) if self.incoming.messages.committed => {
                    return Err(self.channel.failed(Unreadable::Malformed));
                }
                (Step::Message, true)
                    if reader
                        .id()
                        .is_some_and(|id| id.len() > MAX_QUESTION_ID || !id::is_well_formed(id)) =>
                {
                    return Err(self.channel.failed(format_args!(
                        "asked a question whose id is malformed, or longer than {MAX_QUESTION_ID} bytes"
                    )));
                }
                (Step::Message, true) if reader.id().is_some() => Received::Question,
                (Step::Message, true) => Received::Notification,
                (Step::Message, false)
                    if is_ours()
                        && (reader.id().or(reader.error()).is_some() || reader.result().is_some()) =>
                {
                    Received::Answer
                }
                (Step::LargeResult, false) if is_ours() => Received::LargeResult,
                _ if self.incoming.messages.committed => {
                    return Err(self.channel.failed("answered with another request's id"));
                }
                _ => continue,
            }));
        }
        Ok(None)
    }

    /// Waits for more bytes. A stream that ends before its answer is resumed, if the backend allows that.
    pub(crate) async fn more(&mut self) -> Result<(), Error> {
        match self.incoming.fill().await {
            Ok(true) => Ok(()),
            ended => Box::pin(self.resume(ended.err())).await,
        }
    }

    /// 2025-11-25, Transports, "Resumability and Redelivery". This only reads on: the request is not sent again.
    async fn resume(&mut self, failure: Option<Failure>) -> Result<(), Error> {
        let messages = &mut self.incoming.messages;
        let unreadable = messages.reader.reset() || messages.garbled;
        let error = match failure {
            Some(failure) => self.channel.failed(failure),
            None if unreadable => self.channel.failed(Unreadable::Malformed),
            None => self.channel.failed("ended its reply without an answer"),
        };
        let resumable = self.channel.link.session.is_some()
            && !messages.committed
            && failure != Some(Failure::TimedOut)
            && self.resumptions < MAX_RESUMPTIONS
            && self.resumptions_without_news < MAX_RESUMPTIONS_WITHOUT_NEWS;
        let mut post = Post::bodiless(HttpMethod::Get);
        let event_id = messages.framing.last_event_id.take();
        if !resumable
            || !event_id.as_ref().is_some_and(|id| !id.is_empty() && post.headers.push("Last-Event-ID", id))
        {
            return Err(error);
        }
        let (retry, received) = (messages.framing.retry, self.incoming.received);
        let familiar = messages.reader.familiar.take();
        // A backend that died can't have meant its `retry`.
        if failure.is_none() {
            wait::sleep(self.channel.account().host, retry.unwrap_or(100).min(MAX_RETRY_WAIT)).await;
        }
        let Ok(Sent::Accepted(exchange)) = self.channel.send(&post).await else { return Err(error) };
        self.incoming = Incoming::new(exchange, self.channel.account().settings().max_message_size);
        (self.incoming.received, self.incoming.messages.reader.familiar) = (received, familiar);
        self.resumptions += 1;
        self.resumptions_without_news =
            if self.resumed_from == event_id { self.resumptions_without_news + 1 } else { 0 };
        self.resumed_from.clone_from(&event_id);
        let framing = &mut self.incoming.messages.framing;
        (framing.last_event_id, framing.retry) = (event_id, retry);
        Ok(())
    }

    /// Answers the current question, for a client that can't be asked.
    pub(crate) async fn answer_for_client(&mut self) -> Result<(), Error> {
        self.own_answers += 1;
        if self.own_answers > MAX_OWN_ANSWERS {
            return Err(self
                .channel
                .failed(format_args!("asked more than {MAX_OWN_ANSWERS} questions in one reply")));
        }
        let refusal = format!(
            r#"{{"code":{},"message":"the gateway can't ask this client now"}}"#,
            code::METHOD_NOT_FOUND
        );
        let is_ping = self.notification().is_some_and(|(method, _)| method == "ping");
        let (member, value) = if is_ping { ("result", "{}") } else { ("error", &*refusal) };
        let start = protocol::answer_start(self.reader().id().unwrap_or("null"), member).concat();
        if let Err(error) = self.channel.tell(&Post::of(None, [&start, value, "}"].concat())).await {
            self.channel.account().report("a backend's question stays unanswered", &error);
        }
        Ok(())
    }

    /// The current answer's error, if it is one.
    pub(crate) fn error(&self) -> Result<Option<RpcError>, Error> {
        match self.reader().error() {
            Some(error) => RpcError::parse(error)
                .map(Some)
                .ok_or_else(|| self.channel.failed("sent an error without a code")),
            None => Ok(None),
        }
    }

    /// The whole answer to a request of the router's own, within `budget` bytes, which it uses up.
    pub(super) async fn answer(&mut self, budget: &mut usize) -> Result<Result<Rc<str>, RpcError>, Error> {
        loop {
            match self.ready()? {
                Some(Received::Answer) => break,
                Some(Received::Question) => Box::pin(self.answer_for_client()).await?,
                Some(Received::Notification | Received::LargeResult) => {}
                None => self.more().await?,
            }
            if self.incoming.received > *budget {
                return Err(self.channel.failed(Unreadable::TooLarge));
            }
        }
        *budget = budget.saturating_sub(self.incoming.received);
        let answer = match self.error()? {
            Some(error) => Err(error),
            None => {
                let result = self.reader().result_text();
                Ok(result.ok_or_else(|| self.channel.failed("sent an answer that is not UTF-8"))?)
            }
        };
        wait::end(self.channel.account().host, &mut self.incoming.exchange).await;
        Ok(answer)
    }
}

impl<H: Host> Channel<'_, H> {
    /// Makes a request of the router's own. `params` is a JSON object. The caller sets the deadline.
    ///
    /// A result that repeats a `familiar` one is not read again, and comes back as that very `Rc`.
    pub(crate) async fn ask(
        &mut self,
        method: &str,
        params: &str,
        familiar: Option<Rc<str>>,
        budget: &mut usize,
    ) -> Result<Result<Rc<str>, RpcError>, Error> {
        let id = id::fresh(self.account().host);
        match self.request(|link| own_request(link, &id, method, params)).await? {
            Sent::Accepted(exchange) => {
                let mut conversation = Conversation::new(self, exchange, Some(&id));
                conversation.incoming.messages.reader.familiar = familiar;
                conversation.answer(budget).await
            }
            Sent::Rejected(rejection) => rejection.into_answer(self.location()).map(Err),
        }
    }
}

/// A request in the link's era.
pub(crate) fn own_request(link: &Link, id: &str, method: &str, params: &str) -> Post<'static> {
    if link.era == Era::Session {
        return Post::of(Some(id), protocol::message(Some(id), method, Some(params)));
    }
    let meta = Object::default().with(&[
        (meta::VERSION, Some(&json::quoted(Version::STATELESS.name()))),
        (meta::CAPABILITIES, Some("{}")),
        (meta::CLIENT_INFO, Some(IMPLEMENTATION)),
    ]);
    let params = Object::parse(params).unwrap_or_default().with(&[("_meta", Some(&meta))]);
    let mut headers = Headers::default();
    headers.push("Mcp-Method", method);
    Post { headers, ..Post::of(Some(id), protocol::message(Some(id), method, Some(&params))) }
}
