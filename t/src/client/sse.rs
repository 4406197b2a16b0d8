//! Server-sent events, read as the HTML standard says.

use std::mem;
use std::time::Instant;

use serde_json::Value;

#[derive(Clone, Debug)]
pub struct Event {
    /// The `event` field, if the event had one.
    pub name: Option<String>,
    pub id: Option<String>,
    pub data: String,
    /// When its last byte was read.
    pub at: Instant,
}

impl Event {
    /// Whether a client would take it for a JSON-RPC message.
    pub fn is_message(&self) -> bool {
        !self.data.is_empty() && self.name.as_deref().is_none_or(|name| name == "message")
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.data).unwrap_or_else(|error| panic!("{error} in the event {self:?}"))
    }
}

#[derive(Default)]
pub(super) struct Parser {
    line: Vec<u8>,
    after_cr: bool,
    name: Option<String>,
    id: Option<String>,
    data: Vec<String>,
}

impl Parser {
    pub(super) fn feed(&mut self, bytes: &[u8], events: &mut Vec<Event>) {
        for &byte in bytes {
            match (mem::replace(&mut self.after_cr, byte == b'\r'), byte) {
                (true, b'\n') => {}
                (_, b'\r' | b'\n') => events.extend(self.end_line()),
                _ => self.line.push(byte),
            }
        }
    }

    fn end_line(&mut self) -> Option<Event> {
        let line = String::from_utf8_lossy(&mem::take(&mut self.line)).into_owned();
        if line.is_empty() {
            let (name, id, data) = (self.name.take(), self.id.take(), mem::take(&mut self.data));
            return (!data.is_empty()).then(|| Event { name, id, data: data.join("\n"), at: Instant::now() });
        }
        let (field, value) = line.split_once(':').unwrap_or((&line, ""));
        let value = value.strip_prefix(' ').unwrap_or(value).to_owned();
        match field {
            "event" => self.name = Some(value),
            "id" => self.id = Some(value),
            "data" => self.data.push(value),
            _ => {}
        }
        None
    }
}
