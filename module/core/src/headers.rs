//! Header lists built from nothing, and the rules for what may enter them.

use std::fmt;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::bits::{is, is_control, position};

/// Header lines as they go on the wire. No name or value that gets in can start another line.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Headers(#[serde(with = "serde_bytes")] Vec<u8>);

impl Headers {
    pub const NONE: &'static Self = &Self(Vec::new());

    /// Adds a header under a name that is known to be a token. Leaves it out, and returns false, if `value`
    /// has a control character.
    #[inline]
    pub(crate) fn push(&mut self, name: &str, value: impl AsRef<[u8]>) -> bool {
        let value = value.as_ref();
        debug_assert!(is_token(name.as_bytes()));
        let valid = is_value(value);
        if valid {
            // Room for a usual request's headers, in one allocation.
            self.0.reserve(if self.0.is_empty() { 256 } else { 0 });
            for part in [name.as_bytes(), b": ", value, b"\r\n"] {
                self.0.extend_from_slice(part);
            }
        }
        valid
    }

    pub(crate) fn extend(&mut self, other: &Self) {
        self.0.extend_from_slice(&other.0);
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&[u8], &[u8])> + Clone {
        lines(&self.0)
    }

    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.iter().find(|(found, _)| found.eq_ignore_ascii_case(name.as_bytes())).map(|(_, value)| value)
    }
}

impl fmt::Debug for Headers {
    /// Names only: values can be credentials.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_list().entries(self.iter().map(|(name, _)| String::from_utf8_lossy(name))).finish()
    }
}

/// Finishes the head of a request that nginx's proxy module wrote: the lines in `imposed` replace those of the
/// same name, and the connection stays open. Returns the length written to `output`, which is at most that of
/// the two inputs, or `None` if `head` is not HTTP/1.
pub fn impose(head: &[u8], imposed: &[u8], output: &mut [u8]) -> Option<usize> {
    let mut length = 0;
    let mut write = |part: &[u8]| {
        output[length..length + part.len()].copy_from_slice(part);
        length += part.len();
    };
    let (request_line, own) = head.split_at(position(head, is(b'\n'))? + 1);
    write(
        request_line
            .strip_suffix(b" HTTP/1.1\r\n")
            .or_else(|| request_line.strip_suffix(b" HTTP/1.0\r\n"))?,
    );
    write(b" HTTP/1.1\r\n");

    let is_cookie = |line: &Line| line.name().eq_ignore_ascii_case(b"cookie");
    let imposed: SmallVec<[Line; 12]> = Lines(imposed).collect();
    let is_replaced =
        |line: &Line| imposed.iter().any(|other| other.name().eq_ignore_ascii_case(line.name()));
    let (mut own, mut cookies) = (Lines(own), SmallVec::<[&[u8]; 2]>::new());
    for line in
        own.by_ref().filter(|line| is_cookie(line) || !is_replaced(line)).chain(imposed.iter().copied())
    {
        if is_cookie(&line) {
            cookies.push(line.value());
        } else if !line.name().eq_ignore_ascii_case(b"connection") {
            write(line.whole);
        }
    }
    // A balancer's cookie joins a configured or vended one: HTTP/1 allows one such line.
    if !cookies.is_empty() {
        [b"Cookie: ", &cookies.join(&b"; "[..])[..], b"\r\n"].into_iter().for_each(&mut write);
    }
    // The empty line, and any `proxy_set_body`.
    own.0.starts_with(b"\r\n").then(|| write(own.0))?;
    Some(length)
}

/// The names and values of `Name: value\r\n` lines, up to the first line of another form.
pub fn lines(text: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> + Clone {
    Lines(text).map(|line| (line.name(), line.value()))
}

#[derive(Clone, Copy)]
struct Line<'a> {
    whole: &'a [u8],
    colon: usize,
}

impl<'a> Line<'a> {
    fn name(self) -> &'a [u8] {
        &self.whole[..self.colon]
    }

    fn value(self) -> &'a [u8] {
        &self.whole[self.colon + 2..self.whole.len() - 2]
    }
}

/// Holds the text that is left.
#[derive(Clone)]
struct Lines<'a>(&'a [u8]);

impl<'a> Iterator for Lines<'a> {
    type Item = Line<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Line<'a>> {
        let (whole, rest) = self.0.split_at(position(self.0, is(b'\n'))? + 1);
        let colon = position(self.0, is(b':'))?;
        matches!(whole.get(colon..)?, [b':', b' ', .., b'\r', b'\n']).then(|| self.0 = rest)?;
        Some(Line { whole, colon })
    }
}

/// RFC 9110, section 5.6.2.
pub(crate) fn is_token(name: &[u8]) -> bool {
    !name.is_empty()
        && name.iter().all(|byte| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(byte))
}

pub(crate) fn is_value(value: &[u8]) -> bool {
    position(value, |lane| is_control(lane) & !is(b'\t')(lane) | is(0x7f)(lane)).is_none()
}

/// The headers in which a caller presents its credential to the gateway.
pub(crate) const GATEWAY_CREDENTIALS: [&str; 3] = ["authorization", "x-authorization", "cookie"];

const OTHER_CREDENTIALS: &[&str] = &["proxy-authorization", "cookie2", "x-internal-*", "x-validate-*"];

const IDENTITY: &[&str] = &[
    "x-user",
    "x-username",
    "x-scopes",
    "x-groups",
    "x-client-id",
    "x-auth-method",
    "x-auth-request-*",
    "x-server-name",
    "x-tool-name",
    "x-resolved-upstream",
    "x-original-*",
    "x-body*",
    "x-real-ip",
    "x-forwarded-*",
    "forwarded",
    "remote-user",
    "x-remote-user",
];

const PROTOCOL: &[&str] = &[
    "host",
    "accept",
    "accept-encoding",
    "content-*",
    "expect",
    "range",
    "if-*",
    "last-event-id",
    "mcp-*",
    "x-mcp-server-version",
    "x-http-method*",
    "x-method-override",
    "connection",
    "keep-alive",
    "proxy",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
    "http2-settings",
];

fn is_among(name: &str, patterns: &[&str]) -> bool {
    // CGI-style servers read `_` as `-`.
    let name = name.to_ascii_lowercase().replace('_', "-");
    patterns
        .iter()
        .any(|pattern| pattern.strip_suffix('*').map_or(name == *pattern, |start| name.starts_with(start)))
}

/// Whether the header belongs to HTTP or MCP themselves.
pub(crate) fn is_protocol(name: &str) -> bool {
    is_among(name, PROTOCOL)
}

/// Why a client's header of this name must not be forwarded, if so.
pub fn forwarding_objection(name: &str) -> Option<&'static str> {
    if !is_token(name.as_bytes()) || name.contains(['*', '$']) {
        Some("is not a header name")
    } else if is_among(name, &GATEWAY_CREDENTIALS) || is_among(name, OTHER_CREDENTIALS) {
        Some("would leak the gateway's credentials")
    } else if is_among(name, IDENTITY) {
        Some("would let a client forge its identity")
    } else if is_protocol(name) {
        Some("belongs to the protocol")
    } else {
        None
    }
}

/// Whether a header's name suggests that its value is a secret.
pub fn names_a_secret(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    ["authorization", "cookie", "key", "token", "secret", "password"].iter().any(|word| name.contains(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_cannot_start_another_line() {
        let mut headers = Headers::default();
        assert!(headers.push("A", "one: two\tthree"));
        assert!(headers.push("Empty", ""));
        for value in ["x\r\nB: y", "x\nB: y", "x\ry", "x\0"] {
            assert!(!headers.push("C", value));
        }
        for byte in 0..=u8::MAX {
            assert_eq!(is_value(&[b'x', byte]), byte == b'\t' || !byte.is_ascii_control(), "{byte}");
        }
        let expected: [(&[u8], &[u8]); 2] = [(b"A", b"one: two\tthree"), (b"Empty", b"")];
        assert!(headers.iter().eq(expected));
    }

    #[test]
    fn imposed_headers_replace_the_locations_own() {
        let mut imposed = Headers::default();
        imposed.push("x-key", "vended");
        imposed.push("Cookie", "lb=2");
        let head =
            b"POST /mcp HTTP/1.0\r\nHost: h\r\nConnection: close\r\nX-Key: static\r\nCookie: a=1\r\n\r\n";
        let mut sent = [head, imposed.as_bytes()].concat();
        let length = impose(head, imposed.as_bytes(), &mut sent).unwrap();
        assert_eq!(
            &sent[..length],
            b"POST /mcp HTTP/1.1\r\nHost: h\r\nx-key: vended\r\nCookie: a=1; lb=2\r\n\r\n"
        );
        assert!(impose(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", imposed.as_bytes(), &mut sent).is_none());
    }

    #[test]
    fn forbidden_names_are_found_in_any_spelling() {
        for name in ["AUTHORIZATION", "X_User", "Mcp-Session-Id", "x-internal-token", "TE", "a b", "$name"] {
            assert!(forwarding_objection(name).is_some(), "{name}");
        }
        assert_eq!(forwarding_objection("X-Api-Key"), None);
    }
}
