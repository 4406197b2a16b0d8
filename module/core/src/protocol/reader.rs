//! Reads a backend's JSON-RPC messages as their bytes come in.
//!
//! A message is held until it is whole. A large result is the exception: it can be drained as it arrives,
//! which keeps memory constant. Only the envelope's members and the result's own are told apart.

use std::ops::Range;
use std::rc::Rc;

use smallvec::SmallVec;

use crate::bits;
use crate::json::skip::Skip;
use crate::json::{self, is_space};

/// How much of a result is held before it has to be drained.
const HOLD: usize = 64 * 1024;

/// Below this, copying a part is cheaper than giving its buffer away.
const MIN_OWNED_PART: usize = 4096;

/// A piece of a result.
pub enum Part<'a> {
    Borrowed(&'a [u8]),
    /// A span of a buffer that the reader no longer needs.
    Owned(Vec<u8>, Range<usize>),
}

impl std::ops::Deref for Part<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Owned(bytes, span) => &bytes[span.clone()],
        }
    }
}

/// The members of a result that the router looks at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    IsError,
    ResultType,
    TtlMs,
    CacheScope,
    Meta,
    Content,
    Contents,
    Messages,
    StructuredContent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Key {
    Id,
    Method,
    Params,
    Error,
    Result,
    Field(Field),
    Other,
}

impl Key {
    fn named(name: &[u8], in_result: bool) -> Self {
        match (in_result, name) {
            (false, b"id") => Self::Id,
            (false, b"method") => Self::Method,
            (false, b"params") => Self::Params,
            (false, b"error") => Self::Error,
            (false, b"result") => Self::Result,
            (true, b"isError") => Self::Field(Field::IsError),
            (true, b"resultType") => Self::Field(Field::ResultType),
            (true, b"ttlMs") => Self::Field(Field::TtlMs),
            (true, b"cacheScope") => Self::Field(Field::CacheScope),
            (true, b"_meta") => Self::Field(Field::Meta),
            (true, b"content") => Self::Field(Field::Content),
            (true, b"contents") => Self::Field(Field::Contents),
            (true, b"messages") => Self::Field(Field::Messages),
            (true, b"structuredContent") => Self::Field(Field::StructuredContent),
            _ => Self::Other,
        }
    }
}

/// Changes the members of a result as it is drained.
pub trait Editor {
    /// Whether [`Editor::edit`] needs this member, whose value starts with `first`.
    fn wants(&self, field: Field, first: u8) -> bool;

    /// A replacement for the member's value.
    fn edit(&mut self, field: Field, value: &str) -> Option<String>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// A message is whole.
    Message,
    /// A result has grown too large to hold: drain it, or read on and let it grow to the limit.
    LargeResult,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unreadable {
    #[error("sent something that is not JSON-RPC")]
    Malformed,
    #[error("sent a message larger than mcp_max_message_size")]
    TooLarge,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Expect {
    #[default]
    Message,
    FirstKey,
    Key,
    KeyEnd,
    Colon,
    Value,
    ValueEnd,
    /// The rest of [`Reader::familiar`].
    FamiliarEnd,
    Comma,
    /// The message is whole, and still there to be read.
    Nothing,
}

/// What is known of the current message. Offsets count from the start of the stream.
#[derive(Debug, Default)]
struct Progress {
    start: usize,
    /// A copy, since it can come before a result that is drained. Empty if there is none.
    id: SmallVec<[u8; 32]>,
    /// Each is empty if it is absent or null.
    method: Range<usize>,
    params: Range<usize>,
    error: Range<usize>,
    /// The result's members that have not been drained, in their order.
    fields: SmallVec<[(Field, Range<usize>); 4]>,
    in_result: bool,
    /// The part of the result that has not been drained. Its end is known once `in_result` is false again.
    result: Option<Range<usize>>,
    result_has_members: bool,
    result_is_familiar: bool,
    /// A bit for each [`Field`] that the result has.
    fields_seen: u16,
}

impl Progress {
    /// Takes note of a member whose value has ended. The last of a repeated key counts, as in most parsers.
    #[inline]
    fn note(&mut self, key: Key, span: Range<usize>, value: &[u8]) {
        let unless_null = if value == b"null" { 0..0 } else { span.clone() };
        match key {
            Key::Id => self.id = SmallVec::from_slice(&value[..unless_null.len()]),
            Key::Method => self.method = unless_null,
            Key::Params => self.params = unless_null,
            Key::Error => self.error = unless_null,
            Key::Field(field) => {
                self.fields.retain(|(other, _)| *other != field);
                self.fields.push((field, span));
            }
            Key::Result | Key::Other => {}
        }
    }
}

#[derive(Debug)]
pub struct Reader {
    limit: usize,
    held: Vec<u8>,
    /// The offset of `held`'s first byte.
    base: usize,
    cursor: usize,
    expect: Expect,
    /// For a value that is no scalar.
    skip: Option<Skip>,
    key: Key,
    /// Where the current key or value began.
    token: usize,
    message: Progress,
    /// An earlier result. One that repeats it is only compared, so it has no fields, and can't be drained.
    pub(crate) familiar: Option<Rc<str>>,
}

impl Reader {
    pub fn new(limit: usize) -> Self {
        let (expect, message) = Default::default();
        Self {
            limit,
            held: Vec::new(),
            base: 0,
            cursor: 0,
            expect,
            skip: None,
            key: Key::Other,
            token: 0,
            message,
            familiar: None,
        }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        let spent = self.message.start - self.base;
        if spent > 0 {
            self.held.drain(..spent);
            self.base = self.message.start;
        }
        self.held.extend_from_slice(bytes);
    }

    /// Takes a chunk over if nothing else is held, which spares a copy.
    pub(crate) fn push_whole(&mut self, chunk: Vec<u8>) {
        if self.message.start == self.base + self.held.len() {
            (self.held, self.base) = (chunk, self.message.start);
        } else {
            self.push(&chunk);
        }
    }

    /// Forgets what is held, and returns whether a message was left unfinished.
    pub fn reset(&mut self) -> bool {
        let unfinished = !matches!(self.expect, Expect::Message | Expect::Nothing);
        self.held.clear();
        (self.base, self.cursor, self.expect, self.message) = Default::default();
        unfinished
    }

    /// Lets go of the memory that the last messages took, before a wait that may be long.
    pub(crate) fn shrink(&mut self) {
        if matches!(self.expect, Expect::Message) && self.cursor == self.base + self.held.len() {
            *self = Self { familiar: self.familiar.take(), ..Self::new(self.limit) };
        }
    }

    /// Reads on. `None` asks for more bytes.
    #[inline]
    pub fn step(&mut self) -> Result<Option<Step>, Unreadable> {
        if matches!(self.expect, Expect::Nothing) {
            self.expect = Expect::Message;
            self.message = Progress { start: self.cursor, ..Progress::default() };
        }
        let before = self.cursor;
        if before < self.base + self.held.len() {
            self.scan()?;
        }
        let size = self.cursor - self.message.start;
        if matches!(self.expect, Expect::Nothing) && (size <= self.limit || self.message.result.is_some()) {
            Ok(Some(Step::Message))
        } else if self.message.in_result && size > HOLD.min(self.limit / 2) && self.cursor > before {
            Ok(Some(Step::LargeResult))
        } else if size > self.limit {
            Err(Unreadable::TooLarge)
        } else {
            Ok(None)
        }
    }

    /// Reads to the end of the current message, or of what is held.
    ///
    /// One turn of the loop takes one member. It is entered where the last bytes left off.
    fn scan(&mut self) -> Result<(), Unreadable> {
        let Self { held, base, cursor, expect, skip, key, token, message, familiar, .. } = self;
        let (held, base) = (&held[..], *base);
        let (mut at, mut state) = (*cursor - base, *expect);
        'bytes: loop {
            while state == Expect::Message {
                message.start = base + at;
                match held.get(at) {
                    None => break 'bytes,
                    Some(b'{') => state = Expect::FirstKey,
                    // What stands between the messages of a batch, or of newline-delimited JSON.
                    Some(b'[' | b',' | b']' | b' ' | b'\t' | b'\r' | b'\n') => {}
                    Some(_) => return Err(Unreadable::Malformed),
                }
                at += 1;
            }
            if matches!(state, Expect::FirstKey | Expect::Key) {
                match json::token(held, &mut at) {
                    None => break,
                    Some(b'"') => {
                        at += 1;
                        (*token, state) = (base + at, Expect::KeyEnd);
                        message.result_has_members |= message.in_result;
                    }
                    Some(b'}') if state == Expect::FirstKey => state = Expect::Comma,
                    Some(_) => return Err(Unreadable::Malformed),
                }
            }
            if state == Expect::KeyEnd {
                let Some(length) = bits::position(&held[at..], bits::is(b'"')) else { break };
                let name = &held[*token - base..at + length];
                at += length + 1;
                if name.iter().rev().take_while(|&&byte| byte == b'\\').count() % 2 == 1 {
                    continue;
                }
                (*key, state) = (Key::named(name, message.in_result), Expect::Colon);
            }
            if state == Expect::Colon {
                match json::token(held, &mut at) {
                    None => break,
                    Some(b':') => (at, state) = (at + 1, Expect::Value),
                    Some(_) => return Err(Unreadable::Malformed),
                }
            }
            if state == Expect::Value {
                match json::token(held, &mut at) {
                    None => break,
                    Some(b'{') if *key == Key::Result => {
                        if message.result.replace(base + at..base + at + 1).is_some() {
                            return Err(Unreadable::Malformed);
                        }
                        (*token, message.in_result) = (base + at, familiar.is_none());
                        state = if message.in_result { Expect::FirstKey } else { Expect::FamiliarEnd };
                    }
                    Some(first @ (b'"' | b'{' | b'[' | b'-' | b'0'..=b'9' | b't' | b'f' | b'n')) => {
                        (*token, *skip, state) = (base + at, Skip::after(first), Expect::ValueEnd);
                        if let Key::Field(field) = *key {
                            message.fields_seen |= 1 << field as u16;
                        }
                    }
                    Some(_) => return Err(Unreadable::Malformed),
                }
                at += 1;
            }
            if state == Expect::ValueEnd {
                let length = match skip {
                    Some(skip) => skip.end(&held[at..]),
                    None => held[at..].iter().position(|&byte| matches!(byte, b',' | b'}') || is_space(byte)),
                };
                let Some(length) = length else { break };
                (at, state) = (at + length, Expect::Comma);
                if *key != Key::Other {
                    message.note(*key, *token..base + at, &held[*token - base..at]);
                }
            }
            if state == Expect::FamiliarEnd {
                let rest = &familiar.as_deref().unwrap_or_default().as_bytes()[base + at - *token..];
                if held[at..].starts_with(rest) {
                    (at, state) = (at + rest.len(), Expect::Comma);
                    (message.result, message.result_is_familiar) = (Some(*token..base + at), true);
                } else if rest.starts_with(&held[at..]) {
                    break;
                } else {
                    (at, state, message.in_result) = (*token - base + 1, Expect::FirstKey, true);
                }
            }
            if state == Expect::Comma {
                match (json::token(held, &mut at), &mut message.result) {
                    (None, _) => break,
                    (Some(b','), _) => state = Expect::Key,
                    (Some(b'}'), Some(result)) if message.in_result => {
                        (result.end, message.in_result) = (base + at + 1, false);
                    }
                    (Some(b'}'), _) => {
                        (*cursor, *expect) = (base + at + 1, Expect::Nothing);
                        return Ok(());
                    }
                    _ => return Err(Unreadable::Malformed),
                }
                at += 1;
            }
        }
        (*cursor, *expect) = (base + held.len(), state);
        Ok(())
    }

    fn slice(&self, span: Range<usize>) -> &[u8] {
        &self.held[span.start - self.base..span.end - self.base]
    }

    fn member(&self, span: &Range<usize>) -> Option<&str> {
        if span.is_empty() { None } else { str::from_utf8(self.slice(span.clone())).ok() }
    }

    /// The message's members as JSON. A null counts as absent.
    pub fn id(&self) -> Option<&str> {
        if self.message.id.is_empty() { None } else { str::from_utf8(&self.message.id).ok() }
    }

    pub(crate) fn has_method(&self) -> bool {
        !self.message.method.is_empty()
    }

    pub fn method(&self) -> Option<&str> {
        self.member(&self.message.method)
    }

    pub fn params(&self) -> Option<&str> {
        self.member(&self.message.params)
    }

    pub fn error(&self) -> Option<&str> {
        self.member(&self.message.error)
    }

    /// A whole message's result, if it is an object and none of it was drained.
    pub fn result(&self) -> Option<&[u8]> {
        self.message.result.clone().map(|span| self.slice(span))
    }

    /// The same as text. `None` if it is not UTF-8.
    pub(crate) fn result_text(&self) -> Option<Rc<str>> {
        if self.message.result_is_familiar {
            return self.familiar.clone();
        }
        simdutf8::basic::from_utf8(self.result().unwrap_or(b"{}")).ok().map(Rc::from)
    }

    /// A member of the result that has not been drained.
    pub(crate) fn field(&self, field: Field) -> Option<&str> {
        let (_, span) = self.message.fields.iter().find(|(found, _)| *found == field)?;
        self.member(span).filter(|value| *value != "null")
    }

    pub(crate) fn had_field(&self, field: Field) -> bool {
        self.message.fields_seen & (1 << field as u16) != 0
    }

    pub(crate) fn result_has_members(&self) -> bool {
        self.message.result_has_members
    }

    /// Writes what has come of the result and lets go of it. The closing brace is left to the caller, who may
    /// have members to add.
    pub fn drain_result(&mut self, editor: &mut impl Editor, mut write: impl FnMut(Part<'_>)) {
        let Some(result) = self.message.result.clone() else { return };
        let mut written = result.start;
        (self.message.method, self.message.params, self.message.error) = Default::default();
        for (field, span) in std::mem::take(&mut self.message.fields) {
            let value = self.slice(span.clone());
            let wanted = editor.wants(field, value[0]).then(|| str::from_utf8(value).ok()).flatten();
            if let Some(replacement) = wanted.and_then(|value| editor.edit(field, value)) {
                write(Part::Borrowed(self.slice(written..span.start)));
                write(Part::Borrowed(replacement.as_bytes()));
                written = span.end;
            }
        }
        let end = if self.message.in_result { self.drainable(editor) } else { result.end - 1 };
        let rest = self.slice(end..self.base + self.held.len());
        if end - written >= MIN_OWNED_PART.max(rest.len()) {
            let rest = rest.to_vec();
            write(Part::Owned(std::mem::replace(&mut self.held, rest), written - self.base..end - self.base));
            self.base = end;
        } else {
            write(Part::Borrowed(self.slice(written..end)));
        }
        self.message.start = end;
        self.message.result = Some(end..result.end.max(end));
    }

    /// Where an unfinished result has to be held from: its current key, or a value that the editor wants.
    fn drainable(&mut self, editor: &impl Editor) -> usize {
        match (self.expect, self.key) {
            (Expect::KeyEnd, _) => self.token,
            (Expect::ValueEnd, Key::Field(field)) => {
                let value = self.slice(self.token..self.cursor);
                if editor.wants(field, value[0]) && value.len() <= self.limit {
                    return self.token;
                }
                self.key = Key::Other;
                self.cursor
            }
            _ => self.cursor,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::fake::{any_json, seeded};

    struct MakePrivate;

    impl Editor for MakePrivate {
        fn wants(&self, field: Field, _: u8) -> bool {
            field == Field::CacheScope
        }

        fn edit(&mut self, _: Field, _: &str) -> Option<String> {
            Some(r#""private""#.into())
        }
    }

    /// Each message's id and drained result, and the most that was held.
    fn relay(stream: &str, size: usize, limit: usize) -> Result<(Vec<(String, String)>, usize), Unreadable> {
        let (mut reader, mut result, mut messages, mut peak) =
            (Reader::new(limit), Vec::new(), Vec::new(), 0);
        for chunk in stream.as_bytes().chunks(size) {
            reader.push(chunk);
            peak = peak.max(reader.held.len());
            while let Some(step) = reader.step()? {
                reader.drain_result(&mut MakePrivate, |part| result.extend_from_slice(&part));
                if step == Step::Message {
                    let result = String::from_utf8(std::mem::take(&mut result)).unwrap();
                    messages.push((reader.id().unwrap_or_default().into(), result));
                }
            }
        }
        Ok((messages, peak))
    }

    #[test]
    fn a_large_result_is_never_held_whole() {
        let text = "x".repeat(5_000_000);
        let stream = format!(r#"{{"result":{{"content":["{text}"],"cacheScope":"public"}},"id":1}}"#);
        let (messages, peak) = relay(&stream, 4096, 1 << 20).unwrap();
        assert_eq!(messages, [("1".into(), format!(r#"{{"content":["{text}"],"cacheScope":"private""#))]);
        assert!(peak < 2 * HOLD, "{peak}");
    }

    #[test]
    fn other_messages_have_a_limit_however_they_arrive() {
        let stream = format!(r#"{{"method":"m","params":{{"data":"{}"}}}}"#, "x".repeat(5000));
        for size in [100, stream.len()] {
            assert_eq!(
                relay(&stream, size, stream.len() - 1),
                Err(Unreadable::TooLarge),
                "in pieces of {size}"
            );
            assert!(relay(&stream, size, stream.len()).is_ok(), "in pieces of {size}");
        }
    }

    #[test]
    fn what_is_not_json_rpc_is_malformed() {
        for stream in ["<html>", r#"{"id" 1}"#, r#"{"result":{},"result":{}}"#, r#"{"id":1,}"#] {
            assert_eq!(relay(stream, 3, 1000), Err(Unreadable::Malformed), "{stream}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_familiar_result_is_recognised_and_no_other(
            content in any_json(),
            other in any_json(),
            size in 1..90usize,
        ) {
            let familiar: Rc<str> = json!({ "a": content, "b": content }).to_string().into();
            for sent in [&familiar, &*json!({ "a": content, "b": other }).to_string(), "{}"] {
                let mut reader = Reader { familiar: Some(familiar.clone()), ..Reader::new(1 << 20) };
                let steps = format!(r#"{{"result": {sent} ,"id":1}}"#).as_bytes().chunks(size).filter_map(|chunk| {
                    reader.push(chunk);
                    reader.step().unwrap()
                }).collect::<Vec<_>>();

                prop_assert_eq!((&steps[..], reader.id()), (&[Step::Message][..], Some("1")));
                let result = reader.result_text().unwrap();
                prop_assert_eq!((&*result, Rc::ptr_eq(&result, &familiar)), (sent, sent == &*familiar));
            }
        }

        #[test]
        fn any_chunking_changes_a_result_only_where_meant(
            content in any_json(),
            key in r#"[a"\\]{0,4}"#,
            pretty: bool,
            size in 1..90usize,
            limit in prop::sample::select(vec![128, 1 << 20]),
        ) {
            let result = json!({ key: content, "cacheScope": "public", "content": content });
            let print = |value: &Value| if pretty { format!("{value:#}") } else { value.to_string() };
            let sent = print(&result);
            let stream = format!(r#"[{{"result": {sent} ,"id":"a"}}, {{"id":2,"result":{sent}}}]"#);
            let expected = sent[..sent.len() - 1].replacen(r#""public""#, r#""private""#, 1);
            let (messages, _) = relay(&stream, size, limit).unwrap();
            prop_assert_eq!(messages, [(r#""a""#.into(), expected.clone()), ("2".into(), expected)]);
        }
    }
}
