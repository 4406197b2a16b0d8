//! A request as a peer received it.

use std::collections::HashMap;
use std::fmt::{self, Display};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::Reply;

#[derive(Clone)]
pub struct Request {
    pub method: String,
    /// The path and query, as sent.
    pub target: String,
    /// In the order and spelling in which they arrived.
    pub headers: Vec<(String, String)>,
    pub body: Bytes,
    /// Which of the peer's connections carried it, counted from 0.
    pub connection: usize,
    pub(super) abandoned: Arc<AtomicBool>,
}

impl Request {
    /// The head at the start of `bytes` and its length, once it is whole.
    pub(super) fn parse_head(bytes: &[u8], connection: usize) -> Option<(Self, usize)> {
        let mut headers = [httparse::EMPTY_HEADER; 256];
        let mut head = httparse::Request::new(&mut headers);
        let httparse::Status::Complete(length) = head.parse(bytes).expect("well-formed HTTP") else {
            return None;
        };
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let request = Self {
            method: head.method?.to_owned(),
            target: head.path?.to_owned(),
            headers: head.headers.iter().map(|header| (header.name.to_owned(), text(header.value))).collect(),
            body: Bytes::new(),
            connection,
            abandoned: Arc::default(),
        };
        Some((request, length))
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.header_values(name).first().copied()
    }

    pub fn header_values(&self, name: &str) -> Vec<&str> {
        let named = self.headers.iter().filter(|(candidate, _)| candidate.eq_ignore_ascii_case(name));
        named.map(|(_, value)| value.as_str()).collect()
    }

    /// The `Mcp-Session-Id`.
    pub fn session(&self) -> Option<&str> {
        self.header("Mcp-Session-Id")
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    /// Whether `needle` is anywhere in the target, the headers or the body.
    pub fn contains(&self, needle: &str) -> bool {
        format!("{self:?}").contains(needle)
    }

    /// The body, or null if it isn't JSON.
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    /// The JSON-RPC method, or "" if there is none.
    pub fn rpc_method(&self) -> String {
        self.member("method").and_then(|raw| serde_json::from_str(raw).ok()).unwrap_or_default()
    }

    /// The JSON-RPC id, as it was written.
    pub fn id(&self) -> Option<&str> {
        self.member("id")
    }

    fn member(&self, name: &str) -> Option<&str> {
        let members: HashMap<String, &RawValue> = serde_json::from_slice(&self.body).ok()?;
        members.get(name).map(|&raw| raw.get())
    }

    /// Whether the sender closed the connection before the whole reply was written.
    pub fn was_abandoned(&self) -> bool {
        self.abandoned.load(Ordering::Relaxed)
    }

    /// The text of the JSON-RPC answer with `result`, which is a [`Value`] or raw JSON.
    pub fn answer(&self, result: impl Display) -> String {
        format!(r#"{{"jsonrpc":"2.0","id":{},"result":{result}}}"#, self.id().unwrap_or("null"))
    }

    /// A plain JSON reply with `result`.
    pub fn result(&self, result: impl Display) -> Reply {
        Reply::json(200, self.answer(result))
    }

    /// A plain JSON reply with a tool's result that is one text.
    pub fn text_result(&self, text: &str) -> Reply {
        self.result(json!({"content": [{"type": "text", "text": text}]}))
    }

    /// A plain JSON reply with a JSON-RPC error.
    pub fn error(&self, status: u16, code: i64, message: &str) -> Reply {
        let (id, error) = (self.id().unwrap_or("null"), json!({"code": code, "message": message}));
        Reply::json(status, format!(r#"{{"jsonrpc":"2.0","id":{id},"error":{error}}}"#))
    }

    /// A plain JSON reply to `initialize` that accepts the version asked for, and names no session.
    pub fn initialized(&self) -> Reply {
        self.result(json!({
            "protocolVersion": self.json()["params"]["protocolVersion"],
            "capabilities": {"tools": {}, "resources": {}, "prompts": {}, "completions": {}, "logging": {}},
            "serverInfo": {"name": "mock", "version": "1"},
        }))
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} {}", self.method, self.target)?;
        for (name, value) in &self.headers {
            writeln!(f, "{name}: {value}")?;
        }
        write!(f, "\n{}", self.text())
    }
}
