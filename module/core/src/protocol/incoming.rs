//! A backend's response, as a sequence of JSON-RPC messages.

use std::future::poll_fn;

use super::framing::{Frame, Framing};
use super::reader::{Reader, Step, Unreadable};
use crate::host::{Exchange, Failure};

/// Messages out of a body's bytes.
#[derive(Debug)]
pub struct Messages {
    pub(crate) framing: Framing,
    pub reader: Reader,
    /// A part of the current message has gone on to the client, so it can't be passed over.
    pub(crate) committed: bool,
    /// An event was passed over that might have been meant as a message.
    pub(crate) garbled: bool,
    skipping_event: bool,
    chunk: Vec<u8>,
    consumed: usize,
    /// The bytes since the last message. Bounds a body that goes on without ever saying anything.
    noise: usize,
    limit: usize,
}

impl Messages {
    pub fn new(limit: usize) -> Self {
        Self {
            framing: Framing::default(),
            reader: Reader::new(limit),
            committed: false,
            garbled: false,
            skipping_event: false,
            chunk: Vec::new(),
            consumed: 0,
            noise: 0,
            limit,
        }
    }

    /// Takes more bytes, once [`Messages::step`] has asked for them.
    pub fn feed(&mut self, chunk: Vec<u8>) {
        self.noise += chunk.len();
        (self.chunk, self.consumed) = (chunk, 0);
    }

    /// `None` asks for more bytes.
    pub fn step(&mut self) -> Result<Option<Step>, Unreadable> {
        loop {
            match self.reader.step() {
                Ok(None) => {}
                Ok(step) => {
                    self.noise = 0;
                    return Ok(step);
                }
                // Streams carry other events too, such as `data: ping`.
                Err(Unreadable::Malformed) if !self.framing.is_json() && !self.committed => {
                    self.reader.reset();
                    (self.garbled, self.skipping_event) = (true, true);
                }
                Err(error) => return Err(error),
            }
            let mut rest = &self.chunk[self.consumed..];
            let frame = self.framing.next(&mut rest);
            self.consumed = self.chunk.len() - rest.len();
            match frame {
                Some(Frame::Data(_)) if self.skipping_event => {}
                Some(Frame::Data(data)) if std::ptr::eq(data, &self.chunk[..]) => {
                    self.consumed = 0;
                    self.reader.push_whole(std::mem::take(&mut self.chunk));
                }
                Some(Frame::Data(data)) => self.reader.push(data),
                Some(Frame::EventEnd) if self.committed => return Err(Unreadable::Malformed),
                Some(Frame::EventEnd) => {
                    self.garbled |= self.reader.reset();
                    self.skipping_event = false;
                }
                None if self.noise > 2 * self.limit => return Err(Unreadable::TooLarge),
                None => {
                    self.feed(Vec::new());
                    self.reader.shrink();
                    return Ok(None);
                }
            }
        }
    }
}

pub(crate) struct Incoming<E> {
    pub(crate) exchange: E,
    pub(crate) messages: Messages,
    /// The body's bytes so far.
    pub(crate) received: usize,
}

impl<E: Exchange> Incoming<E> {
    pub(crate) fn new(exchange: E, limit: usize) -> Self {
        Self { exchange, messages: Messages::new(limit), received: 0 }
    }

    /// Waits for more of the body. Returns false at its end.
    pub(crate) async fn fill(&mut self) -> Result<bool, Failure> {
        let Some(chunk) = poll_fn(|_| self.exchange.poll_body()).await? else { return Ok(false) };
        self.received += chunk.len();
        self.messages.feed(chunk);
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_of_a_broken_event_shows_in_the_next() {
        let whole = r#"{"id":1,"method":"m","params":{},"error":{"code":1},"result":{"isError":true,"a":1}}"#;
        for (cut, junk) in (0..whole.len()).flat_map(|cut| [(cut, ""), (cut, " !")]) {
            let mut messages = Messages::new(1000);
            messages.feed(format!("data: {}{junk}\n\ndata: {{}}\n\n", &whole[..cut]).into());

            assert_eq!(messages.step(), Ok(Some(Step::Message)), "{cut}");
            let reader = &messages.reader;
            assert_eq!([reader.id(), reader.method(), reader.params(), reader.error()], [None; 4], "{cut}");
            assert_eq!((reader.result(), reader.result_has_members()), (None, false), "{cut}");
        }
    }
}
