//! Takes a reply's body out of its framing: plain JSON, or server-sent events (HTML standard, section 9.2.6).
//!
//! Data is passed on as it comes. The SSE crates collect a whole event first, and an event can be any size.

use crate::bits::line_break;

/// Longer than any field name that matters, and than any event id that we can send back.
const MAX_LINE: usize = 1024;

#[derive(Debug, PartialEq, Eq)]
pub enum Frame<'a> {
    Data(&'a [u8]),
    EventEnd,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    /// Servers mislabel their bodies both ways, so the first byte decides.
    #[default]
    Undecided,
    Json,
    LineStart,
    /// In a line that is not known to be data.
    Line,
    DataStart,
    Data,
}

#[derive(Debug, Default)]
pub struct Framing {
    state: State,
    line: Vec<u8>,
    after_carriage_return: bool,
    event_has_data: bool,
    event_id: Option<Vec<u8>>,
    /// The id of the last event that arrived whole.
    pub(crate) last_event_id: Option<Vec<u8>>,
    /// How long the server wants us to wait before we reconnect.
    pub(crate) retry: Option<u64>,
}

impl Framing {
    pub(crate) fn is_json(&self) -> bool {
        self.state == State::Json
    }

    /// Takes the next frame off the front of `input`. `None` means that it is used up.
    pub fn next<'a>(&mut self, input: &mut &'a [u8]) -> Option<Frame<'a>> {
        loop {
            let &first = input.first()?;
            match self.state {
                State::Undecided => match first {
                    b'{' | b'[' => self.state = State::Json,
                    // White space, and the bytes of a byte order mark.
                    b' ' | b'\t' | b'\r' | b'\n' | 0xef | 0xbb | 0xbf => *input = &input[1..],
                    _ => self.state = State::LineStart,
                },
                State::Json => return Some(Frame::Data(std::mem::take(input))),
                State::LineStart => {
                    if std::mem::take(&mut self.after_carriage_return) && first == b'\n' {
                        *input = &input[1..];
                    } else if matches!(first, b'\r' | b'\n') {
                        self.end_line(input, 0);
                        self.event_has_data = false;
                        if self.event_id.is_some() {
                            self.last_event_id = self.event_id.take();
                        }
                        return Some(Frame::EventEnd);
                    } else {
                        self.state = State::Line;
                    }
                }
                State::Line => {
                    if self.read_line(input) && std::mem::replace(&mut self.event_has_data, true) {
                        return Some(Frame::Data(b"\n"));
                    }
                }
                State::DataStart => {
                    *input = &input[usize::from(first == b' ')..];
                    self.state = State::Data;
                }
                State::Data => {
                    let Some(end) = line_break(input) else {
                        return Some(Frame::Data(std::mem::take(input)));
                    };
                    let data = &input[..end];
                    self.end_line(input, end);
                    return Some(Frame::Data(data));
                }
            }
        }
    }

    /// Reads on in a line. Returns true once that turns out to be a data line.
    fn read_line(&mut self, input: &mut &[u8]) -> bool {
        let after_name = match self.line[..] {
            // The arm below covers this too, but its `memcmp` on an empty `Vec` doubles the cost of an event.
            [] => input.strip_prefix(b"data:"),
            _ => b"data:".strip_prefix(&self.line[..]).and_then(|missing| input.strip_prefix(missing)),
        };
        if let Some(rest) = after_name {
            (*input, self.state) = (rest, State::DataStart);
            self.line.clear();
            return true;
        }
        let end = line_break(input);
        let part = &input[..end.unwrap_or(input.len())];
        if self.line.is_empty() && end.is_some() {
            self.read_field(part);
        } else {
            self.line.extend_from_slice(&part[..part.len().min(MAX_LINE + 1 - self.line.len())]);
            if end.is_some() {
                let line = std::mem::take(&mut self.line);
                self.read_field(&line);
            }
        }
        match end {
            Some(end) => self.end_line(input, end),
            None => *input = &[],
        }
        false
    }

    /// The event's type plays no part: a message is known by its content.
    fn read_field(&mut self, line: &[u8]) {
        let value = |name: &[u8]| {
            let value = line.strip_prefix(name).filter(|_| line.len() <= MAX_LINE)?;
            Some(value.strip_prefix(b" ").unwrap_or(value))
        };
        if let Some(id) = value(b"id:") {
            self.event_id = Some(id.to_vec());
        } else if let Some(time) = value(b"retry:") {
            self.retry = str::from_utf8(time).ok().and_then(|time| time.parse().ok()).or(self.retry);
        }
    }

    fn end_line(&mut self, input: &mut &[u8], end: usize) {
        self.after_carriage_return = input[end] == b'\r';
        (*input, self.state) = (&input[end + 1..], State::LineStart);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fake::seeded;

    fn read(stream: &str, size: usize) -> (Vec<String>, Option<Vec<u8>>, Option<u64>) {
        let (mut framing, mut events) = (Framing::default(), vec![Vec::new()]);
        for mut chunk in stream.as_bytes().chunks(size) {
            while let Some(frame) = framing.next(&mut chunk) {
                match frame {
                    Frame::Data(data) => events.last_mut().unwrap().extend(data),
                    Frame::EventEnd => events.push(Vec::new()),
                }
            }
        }
        let events = events.into_iter().map(|event| String::from_utf8(event).unwrap()).collect();
        (events, framing.last_event_id, framing.retry)
    }

    #[test]
    fn every_line_ending_and_chunking_reads_alike() {
        let stream = "\u{feff}id: 1\nretry: 50\ndata:\n\n: ping\nevent: message\ndata:{\ndata:  }\nid:2\n\nid: 3\ndatum: x";
        for ending in ["\n", "\r\n", "\r"] {
            for size in 1..=stream.len() {
                let (events, id, retry) = read(&stream.replace('\n', ending), size);
                assert_eq!(events, ["", "{\n }", ""]);
                assert_eq!((id.as_deref(), retry), (Some(&b"2"[..]), Some(50)));
            }
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_chunking_of_any_stream_reads_the_same(
            stream in r"(data|id|retry|:| |\r|\n|7|\{|d){0,60}",
            size in 1..9usize,
        ) {
            prop_assert_eq!(read(&stream, size), read(&stream, usize::MAX));
        }
    }
}
