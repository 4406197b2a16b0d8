//! Checks a text against RFC 8259 as it passes over it, and gives out its values as they are written.
//!
//! It accepts what serde_json takes as a `RawValue`, and leaves it to word the refusals. serde_json stops at every
//! escape of a string, and alone takes several times as long for large arguments as nginx does to pass them on.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::token;
use crate::bits::{self, BLOCK, Block, is, is_control};

/// After `None` from any method, the text is not JSON, or not of the type that was asked for.
pub struct Parser<'a> {
    text: &'a str,
    at: usize,
    /// The objects and arrays that are open around the place.
    depth: usize,
    deepest: usize,
}

impl<'a> Parser<'a> {
    /// What `read` makes of a text that is one value.
    pub fn whole<T>(text: &'a str, read: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let mut parser = Self { text, at: 0, depth: 0, deepest: 0 };
        read(&mut parser).filter(|_| parser.peek().is_none())
    }

    /// The most objects and arrays that have been open at once.
    pub(crate) fn deepest(&self) -> usize {
        self.deepest
    }

    /// The first byte of what comes next.
    #[inline]
    pub(crate) fn peek(&mut self) -> Option<u8> {
        token(self.text.as_bytes(), &mut self.at)
    }

    /// Any value, as its text.
    pub fn value(&mut self) -> Option<&'a str> {
        let (first, bytes, start) = (self.peek()?, self.text.as_bytes(), self.at);
        self.at = match first {
            b'{' | b'[' => {
                let (end, depth) = container_end(bytes, start)?;
                self.deepest = self.deepest.max(self.depth + depth);
                end
            }
            _ => scalar_end(bytes, start, first)?,
        };
        self.text.get(start..self.at)
    }

    /// An object. `read` gets each key, and has to take its value.
    #[inline]
    pub(crate) fn members(
        &mut self,
        mut read: impl FnMut(Cow<'a, str>, &mut Self) -> Option<()>,
    ) -> Option<()> {
        self.sequence([b'{', b'}'], |parser| read(parser.key()?, parser))
    }

    /// An array. `read` has to take each element.
    pub(crate) fn elements(&mut self, read: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        self.sequence([b'[', b']'], read)
    }

    #[inline]
    fn sequence(
        &mut self,
        [open, close]: [u8; 2],
        mut read: impl FnMut(&mut Self) -> Option<()>,
    ) -> Option<()> {
        self.take(open)?;
        self.depth += 1;
        self.deepest = self.deepest.max(self.depth);
        if self.peek()? != close {
            loop {
                read(self)?;
                if self.take(b',').is_none() {
                    break;
                }
            }
        }
        self.depth -= 1;
        self.take(close)
    }

    #[inline]
    fn key(&mut self) -> Option<Cow<'a, str>> {
        self.take(b'"')?;
        let (bytes, start) = (self.text.as_bytes(), self.at);
        let key = if let Some(end) = plain_string_end(bytes, start) {
            self.at = end;
            self.text.get(start..end - 1)?.into()
        } else {
            self.at = any_string_end(bytes, start)?;
            super::text(self.text.get(start - 1..self.at)?)?
        };
        self.take(b':').map(|()| key)
    }

    #[inline]
    fn take(&mut self, wanted: u8) -> Option<()> {
        (self.peek()? == wanted).then(|| self.at += 1)
    }
}

/// Where the object or array that opens at `at` ends, and how deep it nests. No depth takes any of the stack.
fn container_end(bytes: &[u8], mut at: usize) -> Option<(usize, usize)> {
    // The bracket that closes the innermost open one, and those of the others.
    let (mut close, mut outer, mut deepest) = (0, SmallVec::<[u8; 32]>::new(), 0);
    let next = |at: &mut usize| token(bytes, at).inspect(|_| *at += 1);
    loop {
        if close == b'}' {
            (next(&mut at)? == b'"').then_some(())?;
            at = string_end(bytes, at)?;
            (next(&mut at)? == b':').then_some(())?;
        }
        match token(bytes, &mut at)? {
            open @ (b'{' | b'[') => {
                outer.push(std::mem::replace(&mut close, open + 2));
                deepest = deepest.max(outer.len());
                at += 1;
                if token(bytes, &mut at)? != close {
                    continue;
                }
            }
            first => at = scalar_end(bytes, at, first)?,
        }
        loop {
            match next(&mut at)? {
                b',' => break,
                byte if byte == close => close = outer.pop()?,
                _ => return None,
            }
            if close == 0 {
                return Some((at, deepest));
            }
        }
    }
}

#[inline(always)]
fn scalar_end(bytes: &[u8], at: usize, first: u8) -> Option<usize> {
    let word = |word: &[u8]| bytes[at..].starts_with(word).then_some(at + word.len());
    match first {
        b'"' => string_end(bytes, at + 1),
        b't' => word(b"true"),
        b'f' => word(b"false"),
        b'n' => word(b"null"),
        _ => number_end(bytes, at + usize::from(first == b'-')),
    }
}

/// `at` is past any minus sign.
fn number_end(bytes: &[u8], at: usize) -> Option<usize> {
    let digits = |at: usize| {
        let count = bytes.get(at..)?.iter().take_while(|byte| byte.is_ascii_digit()).count();
        (count > 0).then_some(at + count)
    };
    let mut at = if bytes.get(at) == Some(&b'0') { at + 1 } else { digits(at)? };
    if bytes.get(at) == Some(&b'.') {
        at = digits(at + 1)?;
    }
    if let Some(b'e' | b'E') = bytes.get(at) {
        at = digits(at + 1 + usize::from(matches!(bytes.get(at + 1), Some(b'+' | b'-'))))?;
    }
    Some(at)
}

/// `at` is past the opening quote, and the result past the closing one.
#[inline(always)]
fn string_end(bytes: &[u8], at: usize) -> Option<usize> {
    plain_string_end(bytes, at).or_else(|| any_string_end(bytes, at))
}

/// For a string without escapes.
#[inline(always)]
fn plain_string_end(bytes: &[u8], at: usize) -> Option<usize> {
    let stop = at + bits::position(bytes.get(at..)?, bits::needs_escape)?;
    (bytes[stop] == b'"').then_some(stop + 1)
}

/// Takes no branch for the escapes that fill ordinary text.
fn any_string_end(bytes: &[u8], start: usize) -> Option<usize> {
    let mut carry = false;
    for at in (start..bytes.len()).step_by(BLOCK) {
        let block = Block::new(&bytes[at..]);
        let escaped = block.escaped(&mut carry);
        let stops = block.find(|lane| is(b'"')(lane) | is_control(lane)) & !escaped;
        let rare = escaped & !block.find(|lane| is(b'n')(lane) | is(b'"')(lane) | is(b'\\')(lane));
        if stops | rare == 0 {
            continue;
        }
        let before_stop = !stops & stops.wrapping_sub(1);
        bits::places(rare & before_stop).all(|place| is_rare_escape(&bytes[at + place..])).then_some(())?;
        if let Some(place) = bits::places(stops).next() {
            return (*bytes.get(at + place)? == b'"').then_some(at + place + 1);
        }
    }
    None
}

/// Some text is nothing but `\u` escapes.
static IS_HEX: [bool; 256] = {
    let (mut table, mut byte) = ([false; 256], 0);
    while byte < 256 {
        table[byte] = (byte as u8).is_ascii_hexdigit();
        byte += 1;
    }
    table
};

fn is_rare_escape(after_backslash: &[u8]) -> bool {
    match *after_backslash {
        [b'u', a, b, c, d, ..] => {
            [a, b, c, d].iter().fold(true, |all, &digit| all & IS_HEX[usize::from(digit)])
        }
        [letter, ..] => matches!(letter, b'/' | b'b' | b'f' | b'r' | b't'),
        [] => false,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde::de::IgnoredAny;
    use serde_json::Value;

    use super::*;
    use crate::fake::{any_json, seeded};

    fn check(text: &str) {
        let expected = serde_json::from_str::<IgnoredAny>(text).is_ok().then(|| text.trim_ascii());
        assert_eq!(Parser::whole(text, Parser::value), expected, "{text:?}");
    }

    /// The same, level by level.
    fn walk(parser: &mut Parser<'_>) -> Option<()> {
        match parser.peek()? {
            b'{' => parser.members(|_, parser| walk(parser)),
            b'[' => parser.elements(walk),
            _ => parser.value().map(drop),
        }
    }

    fn depth(value: &Value) -> usize {
        match value {
            Value::Array(all) => 1 + all.iter().map(depth).max().unwrap_or(0),
            Value::Object(all) => 1 + all.values().map(depth).max().unwrap_or(0),
            _ => 0,
        }
    }

    fn sequences(parts: &[&str], length: u32) -> impl Iterator<Item = String> {
        (0..parts.len().pow(length)).map(move |code| {
            (0..length).map(|place| parts[code / parts.len().pow(place) % parts.len()]).collect()
        })
    }

    #[test]
    fn every_short_sequence_of_tokens_is_judged_as_serde_judges_it() {
        let numbers = sequences(&["", "0", "7", "-", "+", ".", "e", "E"], 5);
        for text in sequences(&["", "{", "}", "[", "]", ",", ":", r#""k""#, "1"], 6).chain(numbers) {
            check(&text);
            assert_eq!(
                Parser::whole(&text, walk).is_some(),
                Parser::whole(&text, Parser::value).is_some(),
                "{text}"
            );
        }
    }

    #[test]
    fn every_byte_and_escape_is_judged_at_every_place_of_a_block() {
        let letters = (0..=0x80u8).map(char::from);
        let inserts =
            letters.flat_map(|letter| ["", r"\", r"\\", r"\u00a"].map(|start| format!("{start}{letter}")));
        for insert in inserts {
            for place in 0..2 * BLOCK + 2 {
                let padding = "x".repeat(place);
                check(&format!(r#""{padding}{insert}""#));
                check(&format!(r#""\n{padding}{insert}"#));
                check(&format!(r#"["\t{padding}{insert}","\t{padding}"]"#));
            }
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_value_is_judged_as_serde_judges_it_with_any_change(
            value in any_json(),
            pretty: bool,
            place: prop::sample::Index,
            removed in 0..3usize,
            inserted in r#"[\[\]{}",:\\ \n\x00\x0c0-9tfnue.+-]{0,2}"#,
        ) {
            let text = if pretty { format!("{value:#}") } else { value.to_string() };
            for read in [walk, |parser: &mut Parser<'_>| parser.value().map(drop)] {
                let deepest = Parser::whole(&text, |parser| read(parser).map(|()| parser.deepest()));
                prop_assert_eq!(deepest, Some(depth(&value)));
            }
            let mut letters: Vec<char> = text.chars().collect();
            let at = place.index(letters.len());
            letters.splice(at..letters.len().min(at + removed), inserted.chars());
            check(&String::from_iter(letters));
        }
    }
}
