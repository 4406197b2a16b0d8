//! JSON one level at a time. Values below that level stay the bytes that arrived.

mod parser;
pub mod skip;

use std::borrow::Cow;

use serde::Deserialize;
use smallvec::SmallVec;

pub use self::parser::Parser;
use crate::bits;

/// A member takes eight times the memory of its shortest text.
const MAX_MEMBERS: usize = 10_000;

/// An object's members in their order: each key decoded, each value as its JSON text.
#[derive(Clone, Debug, Default)]
pub(crate) struct Object<'a>(SmallVec<[(Cow<'a, str>, &'a str); 4]>);

impl<'a> Object<'a> {
    pub(crate) fn parse(json: &'a str) -> Option<Self> {
        Parser::whole(json, Self::read)
    }

    pub(crate) fn from_bytes(json: &'a [u8]) -> Option<Self> {
        Self::parse(simdutf8::basic::from_utf8(json).ok()?)
    }

    pub(crate) fn read(parser: &mut Parser<'a>) -> Option<Self> {
        let mut object = Self::default();
        object.read_within(MAX_MEMBERS, parser)?;
        (object.len() <= MAX_MEMBERS).then_some(object)
    }

    /// Adds the members of the object that comes next, as [`Object::push_within`] does.
    pub(crate) fn read_within(&mut self, limit: usize, parser: &mut Parser<'a>) -> Option<()> {
        parser.members(|key, parser| parser.value().map(|value| self.push_within(limit, key, value)))
    }

    /// Keeps `limit` members, and one more to show that there were more.
    pub(crate) fn push_within(&mut self, limit: usize, key: Cow<'a, str>, value: &'a str) {
        if self.0.len() <= limit {
            self.0.push((key, value));
        }
    }

    pub(crate) fn of(key: &'a str, value: &'a str) -> Self {
        Self(smallvec::smallvec![(key.into(), value)])
    }

    pub(crate) fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.0.retain(|(key, _)| keep(key));
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, &'a str)> + Clone {
        self.0.iter().map(|(key, value)| (&**key, *value))
    }

    /// A member's JSON text. A null counts as absent.
    pub(crate) fn get(&self, key: &str) -> Option<&'a str> {
        self.iter().find(|(found, _)| *found == key).map(|(_, value)| value).filter(|value| *value != "null")
    }

    pub(crate) fn text(&self, key: &str) -> Option<Cow<'a, str>> {
        text(self.get(key)?)
    }

    pub(crate) fn object(&self, key: &str) -> Option<Self> {
        Self::parse(self.get(key)?)
    }

    pub(crate) fn value<T: Deserialize<'a>>(&self, key: &str) -> Option<T> {
        serde_json::from_str(self.get(key)?).ok()
    }

    /// This object as JSON, with these members set, or removed where there is no value.
    pub(crate) fn with(&self, changes: &[(&str, Option<&str>)]) -> String {
        let mut json =
            String::with_capacity(self.iter().map(|(key, value)| key.len() + value.len() + 4).sum());
        let mut writer = Writer::open(&mut json);
        for (key, value) in self.iter().filter(|(key, _)| changes.iter().all(|(changed, _)| changed != key)) {
            writer.foreign(key, value);
        }
        for &(key, value) in changes {
            if let Some(value) = value {
                writer.foreign(key, value);
            }
        }
        writer.close();
        json
    }
}

/// Writes an object member by member.
pub(crate) struct Writer<'a> {
    json: &'a mut String,
    empty: bool,
}

impl<'a> Writer<'a> {
    pub(crate) fn open(json: &'a mut String) -> Self {
        json.push('{');
        Self { json, empty: true }
    }

    #[inline(always)]
    fn separate(&mut self) {
        if !std::mem::take(&mut self.empty) {
            self.json.push(',');
        }
    }

    /// Writes a key of our own, which needs no escapes, and returns the text for its value to follow.
    #[inline(always)]
    pub(crate) fn key(&mut self, key: &'static str) -> &mut String {
        self.separate();
        self.json.push('"');
        self.json.push_str(key);
        self.json.push_str("\":");
        self.json
    }

    #[inline(always)]
    pub(crate) fn member(&mut self, key: &'static str, json: &str) {
        self.key(key).push_str(json);
    }

    #[inline(always)]
    pub(crate) fn text(&mut self, key: &'static str, text: &str) {
        push_quoted(self.key(key), text);
    }

    /// A member whose key a peer chose.
    pub(crate) fn foreign(&mut self, key: &str, json: &str) {
        self.separate();
        push_quoted(self.json, key);
        self.json.push(':');
        self.json.push_str(json);
    }

    pub(crate) fn close(self) {
        self.json.push('}');
    }
}

/// Rust's ASCII white space has the form feed too, and JSON's doesn't.
pub(crate) fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\r' | b'\n')
}

/// Moves `at` past white space, and returns the byte there.
#[inline]
pub(crate) fn token(bytes: &[u8], at: &mut usize) -> Option<u8> {
    loop {
        match *bytes.get(*at)? {
            byte if byte > b' ' || !is_space(byte) => return Some(byte),
            _ => *at += 1,
        }
    }
}

/// The value of a JSON string.
pub(crate) fn text(json: &str) -> Option<Cow<'_, str>> {
    let inner = json.strip_prefix('"')?.strip_suffix('"')?;
    match bits::position(inner.as_bytes(), bits::is(b'\\')) {
        Some(_) => serde_json::from_str(json).ok().map(Cow::Owned),
        None => Some(inner.into()),
    }
}

pub(crate) fn push_quoted(json: &mut String, text: &str) {
    if bits::position(text.as_bytes(), bits::needs_escape).is_some() {
        json.push_str(&serde_json::Value::from(text).to_string());
    } else {
        json.push('"');
        json.push_str(text);
        json.push('"');
    }
}

pub(crate) fn quoted(text: &str) -> String {
    let mut json = String::with_capacity(text.len() + 2);
    push_quoted(&mut json, text);
    json
}

/// The elements of a JSON array, each as its text.
pub(crate) fn elements(json: &str) -> Option<impl Iterator<Item = &str>> {
    let mut elements = Vec::new();
    Parser::whole(json, |parser| {
        parser.elements(|parser| parser.value().map(|element| elements.push(element)))
    })?;
    Some(elements.into_iter())
}
