//! The response to the client: exactly one answer, as JSON or at the end of a stream of events.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;

use super::report::Report;
use crate::bits::line_break;
use crate::host::{Chunk, Flush, Host, Millis, ResponseHead};
use crate::protocol::reader::Part;
use crate::protocol::{self, Era, Error, Outcome};

/// Shorter than the idle timeouts of common balancers.
const KEEPALIVE: Millis = 15_000;

const EVENT_START: &[u8] = b"event: message\ndata: ";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Format {
    Json,
    Events,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    BetweenMessages,
    /// In an answer that is written piece by piece.
    InAnswer,
    Ended,
}

pub(super) struct Reply<'a, H> {
    host: &'a H,
    pub(super) report: &'a Report,
    /// The request's id, as the client wrote it.
    pub(super) id: Option<&'a str>,
    pub(super) era: Era,
    takes_json: bool,
    pub(super) takes_events: bool,
    /// The backend answers with events, so the client gets events too.
    mirrors_events: Cell<bool>,
    /// Settled by the first message. Until then an error can still choose the status.
    format: Cell<Option<Format>>,
    stage: Cell<Stage>,
    /// What goes out before `unsent`: large pieces, which are not copied.
    queued: RefCell<Vec<Chunk>>,
    unsent: RefCell<Vec<u8>>,
    /// Spares each event an allocation.
    scratch: Cell<String>,
    head_is_sent: Cell<bool>,
    last_write: Cell<Millis>,
}

impl<'a, H: Host> Reply<'a, H> {
    pub(super) fn new(
        host: &'a H,
        report: &'a Report,
        id: Option<&'a str>,
        era: Era,
        accept: Option<&[u8]>,
    ) -> Self {
        let (mut json, mut events) = (false, false);
        for range in accept.unwrap_or_default().split(|&byte| byte == b',').map(<[u8]>::trim_ascii_start) {
            let names =
                |name: &[u8]| range.get(..name.len()).is_some_and(|start| start.eq_ignore_ascii_case(name));
            json |= names(b"application/json") || names(b"*/*");
            events |= names(b"text/event-stream") || names(b"*/*");
        }
        Self {
            host,
            report,
            id,
            era,
            takes_json: json || !events,
            takes_events: events || !json,
            mirrors_events: Cell::new(false),
            format: Cell::new(None),
            stage: Cell::new(Stage::BetweenMessages),
            queued: RefCell::default(),
            unsent: RefCell::default(),
            scratch: Cell::default(),
            head_is_sent: Cell::new(false),
            last_write: Cell::new(host.now()),
        }
    }

    pub(super) fn mirror_events(&self) {
        self.mirrors_events.set(self.takes_events);
    }

    /// An empty response.
    pub(super) fn accept(&self, status: u16) -> Result<(), Error> {
        self.end(Outcome::Ok, status, &[]);
        Ok(())
    }

    pub(super) fn result(&self, result: &str) -> Result<(), Error> {
        self.answer(Outcome::Ok, 200, &[], "result", result);
        Ok(())
    }

    /// `member` is `result` or `error`.
    pub(super) fn answer(
        &self,
        outcome: Outcome,
        status: u16,
        headers: &[(&'static str, &str)],
        member: &str,
        value: &str,
    ) {
        self.begin_answer(status, member, value.len());
        self.push(value.as_bytes());
        self.push(b"}");
        self.end(outcome, status, headers);
    }

    /// A result whose `rest` many requests share. That has no line break, and closes the message.
    pub(super) fn shared_result(&self, start: &str, rest: &Rc<Vec<u8>>) {
        self.begin_answer(200, "result", start.len());
        self.push(start.as_bytes());
        self.enqueue(Chunk::Shared(rest.clone()));
        self.end(Outcome::Ok, 200, &[]);
    }

    /// Writes the answer up to its value, of which about `size` bytes will follow at once.
    pub(super) fn begin_answer(&self, status: u16, member: &str, size: usize) {
        let as_event = status == 200 && (self.mirrors_events.get() || !self.takes_json);
        let format = self.format.get().unwrap_or(if as_event { Format::Events } else { Format::Json });
        self.format.set(Some(format));
        self.stage.set(Stage::InAnswer);
        let mut unsent = self.unsent.borrow_mut();
        unsent.reserve(size.min(4096) + 256);
        if format == Format::Events {
            unsent.extend_from_slice(EVENT_START);
        }
        for part in protocol::answer_start(self.id.unwrap_or("null"), member) {
            unsent.extend_from_slice(part.as_bytes());
        }
    }

    /// Adds JSON text to the current message.
    pub(super) fn push(&self, mut json: &[u8]) {
        let mut unsent = self.unsent.borrow_mut();
        if self.format.get() == Some(Format::Events) {
            // A line break would end the event's data, and let the rest pose as other fields or events.
            while let Some(at) = line_break(json) {
                unsent.extend_from_slice(&json[..at]);
                unsent.extend_from_slice(if json[at] == b'\n' { b"\ndata: " } else { b"" });
                json = &json[at + 1..];
            }
        }
        unsent.extend_from_slice(json);
    }

    pub(super) fn push_part(&self, part: Part<'_>) {
        let is_event = self.format.get() == Some(Format::Events);
        match part {
            Part::Owned(bytes, span) if !is_event || line_break(&bytes[span.clone()]).is_none() => {
                self.enqueue(Chunk::Owned(bytes, span));
            }
            _ => self.push(&part),
        }
    }

    fn enqueue(&self, chunk: Chunk) {
        let before = Some(self.unsent.take()).filter(|before| !before.is_empty());
        self.queued.borrow_mut().extend(before.map(Chunk::from).into_iter().chain([chunk]));
    }

    /// Hands all that has been written to the host. `status` and `headers` count if nothing has been sent yet.
    fn transmit(&self, status: u16, headers: &[(&'static str, &str)], flush: Flush) {
        let (mut queued, unsent) = (self.queued.take(), self.unsent.take());
        let length = queued.iter().map(|chunk| chunk.len()).sum::<usize>() + unsent.len();
        self.send_head(status, headers, (flush == Flush::Last).then_some(length));
        let last = queued.pop_if(|_| unsent.is_empty()).unwrap_or(unsent.into());
        queued.into_iter().for_each(|chunk| self.host.write(chunk, Flush::Later));
        self.host.write(last, flush);
        self.last_write.set(self.host.now());
    }

    /// Starts the stream of events now, whatever the client said that it accepts.
    pub(super) fn open_stream(&self) {
        self.format.set(Some(Format::Events));
        self.unsent.borrow_mut().extend_from_slice(b": open\n\n");
    }

    /// A notification, or with an id a request. A client that takes JSON alone goes without.
    pub(super) fn event(&self, id: Option<&str>, method: &str, params: Option<&str>) {
        if !self.takes_events && self.format.get() != Some(Format::Events) {
            return;
        }
        self.format.set(Some(Format::Events));
        let mut start = self.scratch.take();
        start.clear();
        protocol::start_message(&mut start, id, method);
        self.unsent.borrow_mut().extend_from_slice(EVENT_START);
        self.push(start.as_bytes());
        self.scratch.set(start);
        if let Some(params) = params {
            self.unsent.borrow_mut().extend_from_slice(br#","params":"#);
            self.push(params.as_bytes());
        }
        self.unsent.borrow_mut().extend_from_slice(b"}\n\n");
    }

    /// Sends what has been written, and waits until the client has taken it.
    pub(super) fn flush(&self) -> impl Future<Output = ()> {
        self.send();
        poll_fn(|_| self.host.poll_drained())
    }

    pub(super) fn send(&self) {
        if !self.unsent.borrow().is_empty() || !self.queued.borrow().is_empty() {
            self.transmit(200, &[], Flush::Now);
        }
    }

    /// Shows whatever is between us and the client that a quiet stream is alive.
    pub(super) fn keep_alive(&self) {
        let is_stream =
            self.format.get().map_or(self.mirrors_events.get(), |format| format == Format::Events);
        let is_due = self.host.now() >= self.last_write.get() + KEEPALIVE;
        if is_stream
            && is_due
            && self.stage.get() == Stage::BetweenMessages
            && self.host.poll_drained().is_ready()
        {
            self.format.set(Some(Format::Events));
            self.unsent.borrow_mut().extend_from_slice(b": keepalive\n\n");
            self.send();
        }
    }

    pub(super) fn has_ended(&self) -> bool {
        self.stage.get() == Stage::Ended
    }

    /// Ends the response. `status` and `headers` count if none of it has been sent.
    pub(super) fn end(&self, outcome: Outcome, status: u16, headers: &[(&'static str, &str)]) {
        self.report.outcome.set(Some(outcome));
        let is_stream = self.format.get() == Some(Format::Events);
        if self.stage.replace(Stage::Ended) == Stage::InAnswer && is_stream {
            self.unsent.borrow_mut().extend_from_slice(b"\n\n");
        }
        self.transmit(if is_stream { 200 } else { status }, headers, Flush::Last);
    }

    /// Answers with an error, wherever the response has got to.
    pub(super) fn fail(&self, error: &Error, allowed_methods: &str) {
        let (status, _, outcome) = error.fault.on_the_wire(self.era);
        match (self.stage.get(), self.format.get()) {
            (Stage::Ended, _) => return,
            (Stage::BetweenMessages, _) => {}
            // The last `event` line names an event, and clients read only those named `message`.
            (Stage::InAnswer, Some(Format::Events)) => {
                self.unsent.borrow_mut().extend_from_slice(b"\nevent: incomplete\n\n")
            }
            (Stage::InAnswer, _) if self.head_is_sent.get() => {
                self.report.outcome.set(Some(outcome));
                return self.host.abort();
            }
            (Stage::InAnswer, _) => _ = (self.queued.take(), self.unsent.take()),
        }
        // Where no JSON-RPC answer is awaited, only the status can tell of a failure.
        let status = match (status, self.id, outcome) {
            (200, None, Outcome::Denied | Outcome::ConsentRequired) => 403,
            (200, None, Outcome::BadRequest | Outcome::NotFound) => 400,
            (200, None, _) => 502,
            _ => status,
        };
        let headers: &[_] = match status {
            405 => &[("Allow", allowed_methods)],
            429 | 503 => &[("Retry-After", "5")],
            _ => &[],
        };
        self.answer(outcome, status, headers, "error", &error.to_json(self.era));
    }

    fn send_head(&self, status: u16, headers: &[(&'static str, &str)], content_length: Option<usize>) {
        if self.head_is_sent.replace(true) {
            return;
        }
        let mut all = smallvec::SmallVec::<[_; 4]>::from_slice(headers);
        let content_type = self.format.get().map(|format| match format {
            Format::Json => "application/json",
            Format::Events => {
                all.extend([("Cache-Control", "no-cache"), ("X-Accel-Buffering", "no")]);
                "text/event-stream"
            }
        });
        self.host.respond(&ResponseHead { status, content_type, content_length, headers: &all });
    }
}
