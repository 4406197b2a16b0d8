//! What comes back to a [`Client`](super::Client): piece by piece, or whole.

use std::fmt;
use std::ops::Deref;

use http::HeaderMap;
use serde_json::Value;

use super::sse::{Event, Parser};
use crate::in_time;

/// A response that is still arriving. It derefs to what has been read so far. Dropping it disconnects.
pub struct Stream {
    source: reqwest::Response,
    so_far: Response,
    parser: Parser,
    delivered: usize,
}

impl Stream {
    pub(super) fn new(source: reqwest::Response) -> Self {
        let so_far = Response {
            status: source.status().as_u16(),
            headers: source.headers().clone(),
            body: Vec::new(),
            events: Vec::new(),
            aborted: false,
        };
        Self { source, so_far, parser: Parser::default(), delivered: 0 }
    }

    /// The next event, or `None` at the end.
    pub async fn next_event(&mut self) -> Option<Event> {
        while self.delivered == self.so_far.events.len() {
            if !self.read().await {
                return None;
            }
        }
        self.delivered += 1;
        Some(self.so_far.events[self.delivered - 1].clone())
    }

    /// The next JSON-RPC message of an event stream, which must not end first.
    pub async fn next_message(&mut self) -> Value {
        while let Some(event) = self.next_event().await {
            if event.is_message() {
                return event.json();
            }
        }
        panic!("no further message in {:?}", self.so_far);
    }

    /// Reads one more piece, and says whether there was one.
    pub async fn read(&mut self) -> bool {
        match in_time("more of the response", self.source.chunk()).await {
            Ok(Some(chunk)) => {
                if self.so_far.is_event_stream() {
                    self.parser.feed(&chunk, &mut self.so_far.events);
                }
                self.so_far.body.extend_from_slice(&chunk);
                true
            }
            end => {
                self.so_far.aborted |= end.is_err();
                false
            }
        }
    }

    /// Reads to the end. The response includes what was read before.
    pub async fn finish(mut self) -> Response {
        in_time("the end of the response", async { while self.read().await {} }).await;
        self.so_far
    }
}

impl Deref for Stream {
    type Target = Response;

    fn deref(&self) -> &Response {
        &self.so_far
    }
}

pub struct Response {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
    pub events: Vec<Event>,
    /// Whether the connection broke before the end of the body.
    pub aborted: bool,
}

impl Response {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// The process id of the worker that served it.
    pub fn worker(&self) -> u32 {
        self.header("X-Worker").and_then(|pid| pid.parse().ok()).expect("an X-Worker header")
    }

    pub fn is_event_stream(&self) -> bool {
        self.header("Content-Type").is_some_and(|value| value.starts_with("text/event-stream"))
    }

    pub fn body_text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    /// Every JSON-RPC message, whether the body is JSON or events.
    #[track_caller]
    pub fn messages(&self) -> Vec<Value> {
        if self.is_event_stream() {
            return self.events.iter().filter(|event| event.is_message()).map(Event::json).collect();
        }
        match serde_json::from_slice(&self.body) {
            Ok(message) => vec![message],
            Err(error) => panic!("{error} in {self:?}"),
        }
    }

    /// The JSON-RPC answer. There must be exactly one, in a response that ended cleanly.
    #[track_caller]
    pub fn answer(&self) -> Value {
        assert!(!self.aborted, "the response was aborted: {self:?}");
        let mut answers = self.messages();
        answers.retain(|message| message.get("method").is_none());
        assert_eq!(answers.len(), 1, "not exactly one answer: {self:?}");
        assert_eq!(answers[0]["jsonrpc"], "2.0", "not JSON-RPC: {self:?}");
        answers.remove(0)
    }

    #[track_caller]
    pub fn result(&self) -> Value {
        let result = self.answer()["result"].take();
        assert!(self.status == 200 && !result.is_null(), "not a result: {self:?}");
        result
    }

    /// The first text of a tool's result, which must not have `isError`.
    #[track_caller]
    pub fn text(&self) -> String {
        self.tool_text(false)
    }

    /// The first text of a tool's result, which must have `isError`.
    #[track_caller]
    pub fn tool_error(&self) -> String {
        self.tool_text(true)
    }

    #[track_caller]
    fn tool_text(&self, is_error: bool) -> String {
        let result = self.result();
        assert_eq!(result["isError"] == true, is_error, "isError in {self:?}");
        result["content"][0]["text"].as_str().expect("a text").to_owned()
    }

    /// One field of each item of a list, such as `("tools", "name")`.
    #[track_caller]
    pub fn listed(&self, list: &str, field: &str) -> Vec<String> {
        let result = self.result();
        let Some(items) = result[list].as_array() else { panic!("no {list} in {self:?}") };
        items.iter().map(|item| item[field].as_str().expect("a string").to_owned()).collect()
    }

    /// Asserts that this is a JSON-RPC error with this HTTP status and code, and returns its message.
    #[track_caller]
    pub fn assert_error(&self, status: u16, code: i64) -> String {
        let message = self.assert_refused(status);
        assert_eq!(self.answer()["error"]["code"], code, "{self:?}");
        message
    }

    /// Like [`assert_error`](Self::assert_error), where the status says it all.
    #[track_caller]
    pub fn assert_refused(&self, status: u16) -> String {
        assert_eq!(self.status, status, "{self:?}");
        let answer = self.answer();
        let Some(message) = answer["error"]["message"].as_str() else { panic!("not an error: {self:?}") };
        message.to_owned()
    }
}

impl fmt::Debug for Response {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let start = String::from_utf8_lossy(&self.body[..self.body.len().min(2000)]);
        write!(f, "HTTP {} {:?}\n{start}", self.status, self.headers)
    }
}
