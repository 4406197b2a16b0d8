//! The bytes of a mock's answer, and where its writes end.

use std::fmt::Arguments;

use crate::wire::put;

#[derive(Default)]
pub(super) struct Response {
    bytes: Vec<u8>,
    cuts: Vec<usize>,
    /// Content waits here until its length is known.
    content: Vec<u8>,
}

impl Response {
    pub(super) fn clear(&mut self) {
        self.bytes.clear();
        self.cuts.clear();
    }

    pub(super) fn status(&mut self, status: u16) -> &mut Self {
        put!(self.bytes, "HTTP/1.1 {status} Mock\r\n");
        self
    }

    pub(super) fn header(&mut self, line: Arguments) -> &mut Self {
        put!(self.bytes, "{line}\r\n");
        self
    }

    pub(super) fn empty(&mut self) {
        put!(self.bytes, "Content-Length: 0\r\n\r\n");
    }

    pub(super) fn json(&mut self, json: Arguments) {
        put!(self.content, "{json}");
        put!(self.bytes, "Content-Type: application/json\r\nContent-Length: {}\r\n\r\n", self.content.len());
        self.bytes.append(&mut self.content);
    }

    pub(super) fn begin_events(&mut self) -> &mut Self {
        put!(self.bytes, "Content-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n");
        self
    }

    /// One event in one chunk, as the SDKs' servers write them.
    pub(super) fn event(&mut self, json: Arguments) -> &mut Self {
        put!(self.content, "event: message\ndata: {json}\n\n");
        put!(self.bytes, "{:x}\r\n", self.content.len());
        self.bytes.append(&mut self.content);
        put!(self.bytes, "\r\n");
        self
    }

    pub(super) fn end_events(&mut self) {
        put!(self.bytes, "0\r\n\r\n");
    }

    /// What follows goes out in another write.
    pub(super) fn cut(&mut self) {
        self.cuts.push(self.bytes.len());
    }

    pub(super) fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        let starts = [0].into_iter().chain(self.cuts.iter().copied());
        let ends = self.cuts.iter().copied().chain([self.bytes.len()]);
        starts.zip(ends).map(|(start, end)| &self.bytes[start..end])
    }
}
