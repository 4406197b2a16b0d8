//! The one parse of a client's message.
//!
//! A backend never sees the client's own spelling of the envelope or of the keys in `params`: both are
//! written anew from what was read here. So what is authorised and routed is what runs.

use std::borrow::Cow;

use super::{Error, Fault, meta};
use crate::json::{self, Object, Parser};

const MAX_DEPTH: usize = 512;
const MAX_MEMBERS: usize = 256;
/// For ids, methods and names. They travel in headers, and so do URIs.
const MAX_NAME: usize = 1024;
const MAX_URI: usize = 8 * 1024;

const ENVELOPE_KEYS: [&str; 6] = ["jsonrpc", "id", "method", "params", "result", "error"];
const PARAMS_KEYS: &[&str] =
    &["name", "arguments", "_meta", "uri", "ref", "requestId", "task", "inputResponses", "requestState"];
const META_KEYS: &[&str] = &[meta::PROGRESS_TOKEN, meta::VERSION, meta::CAPABILITIES];

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "the large variant is the common one")]
pub(crate) enum Message<'a> {
    /// Without an id, a notification.
    Request(Request<'a>),
    Answer(Answer<'a>),
}

#[derive(Debug)]
pub(crate) struct Request<'a> {
    /// As the client wrote it.
    pub(crate) id: Option<&'a str>,
    pub(crate) method: Cow<'a, str>,
    pub(crate) params: Object<'a>,
    pub(crate) meta: Object<'a>,
    /// `params.name` and `params.uri`, where they are strings.
    pub(crate) name: Option<Cow<'a, str>>,
    pub(crate) uri: Option<Cow<'a, str>>,
}

/// A client's answer to a backend's request.
#[derive(Debug)]
pub(crate) struct Answer<'a> {
    pub(crate) id: &'a str,
    /// `result` or `error`.
    pub(crate) member: &'static str,
    pub(crate) value: &'a str,
}

/// A body that will be refused, under its id if that could be read.
#[derive(Debug)]
pub(crate) struct Unreadable<'a> {
    pub(crate) id: Option<&'a str>,
    pub(crate) error: Error,
}

impl<'a> Message<'a> {
    pub(crate) fn parse(body: &'a [u8]) -> Result<Self, Unreadable<'a>> {
        let mut envelope = Envelope::default();
        envelope.read(body).map_err(|error| Unreadable { id: None, error })?;
        let id = envelope.members.get("id").filter(|id| is_id(id));
        envelope.into_message().map_err(|error| Unreadable { id, error })
    }
}

fn invalid(message: impl Into<String>) -> Error {
    Fault::InvalidRequest.because(message)
}

/// Why a text is no JSON object.
#[cold]
fn explain(text: &str) -> Error {
    let first = text.trim_ascii_start().bytes().next();
    let cause = match (first, serde_json::from_str::<serde::de::IgnoredAny>(text)) {
        (None, _) => return Fault::Parse.because("the body is empty"),
        (_, Err(error)) => error.to_string(),
        // Only a key that is decoded can fail a text that is well formed.
        (Some(b'{'), Ok(_)) => "a key has half of a surrogate pair".into(),
        (Some(b'['), Ok(_)) => return invalid("a batch is not supported: send one message in each request"),
        (_, Ok(_)) => return invalid("the body is not a JSON-RPC object"),
    };
    Fault::Parse.because(format!("the body is not JSON: {cause}"))
}

pub(crate) fn is_id(json: &str) -> bool {
    json.len() <= MAX_NAME
        && (json.starts_with(|first: char| first == '-' || first.is_ascii_digit())
            || json::text(json).is_some())
}

#[derive(Default)]
struct Envelope<'a> {
    /// A `params` that is an object stands here as null, so that a repeat of it shows.
    members: Object<'a>,
    params: Object<'a>,
    depth: usize,
}

impl<'a> Envelope<'a> {
    /// A member of the wrong type is no error yet: the id may still follow.
    fn read(&mut self, body: &'a [u8]) -> Result<(), Error> {
        let text = simdutf8::compat::from_utf8(body)
            .map_err(|error| Fault::Parse.because(format!("the body is not UTF-8: {error}")))?
            .trim_start_matches('\u{feff}');
        let read = |parser: &mut Parser<'a>| {
            parser.members(|key, parser| {
                let value = match (&*key, parser.peek()?) {
                    ("params", b'{') => self.params.read_within(MAX_MEMBERS, parser).map(|()| "null")?,
                    _ => parser.value()?,
                };
                self.members.push_within(MAX_MEMBERS, key, value);
                Some(())
            })?;
            Some(parser.deepest())
        };
        self.depth = Parser::whole(text, read).ok_or_else(|| explain(text))?;
        Ok(())
    }

    fn into_message(self) -> Result<Message<'a>, Error> {
        let Self { members, params, depth } = self;
        check_keys(&members, &ENVELOPE_KEYS, "the message")?;
        if depth > MAX_DEPTH {
            return Err(Fault::TooLarge.because(format!("the body nests deeper than {MAX_DEPTH} levels")));
        }
        if members.get("jsonrpc").is_some_and(|version| json::text(version).as_deref() != Some("2.0")) {
            return Err(invalid(r#""jsonrpc" must be "2.0""#));
        }
        let id = members.get("id");
        if id.is_some_and(|id| !is_id(id)) {
            return Err(invalid(format!(
                r#""id" must be a number or a string, of at most {MAX_NAME} bytes"#
            )));
        }
        let Some(method) = members.get("method") else {
            let answer = ["error", "result"]
                .into_iter()
                .find_map(|member| Some(Answer { id: id?, member, value: members.get(member)? }));
            return answer.map(Message::Answer).ok_or_else(|| invalid(r#"the message has no "method""#));
        };
        let method = json::text(method).ok_or_else(|| invalid(r#""method" must be a string"#))?;
        if id.is_none() && !method.starts_with("notifications/") && members.iter().any(|(key, _)| key == "id")
        {
            return Err(invalid(r#"the "id" of a request must not be null"#));
        }
        // PHP and Lua write an empty object as `[]`.
        if members
            .get("params")
            .is_some_and(|other| !other.bytes().filter(|&byte| !json::is_space(byte)).eq(*b"[]"))
        {
            return Err(invalid(r#""params" must be an object"#));
        }
        check_keys(&params, PARAMS_KEYS, "params")?;
        let meta = match params.get("_meta").filter(|meta| *meta != "[]") {
            Some(meta) => nested(meta, META_KEYS, "_meta")?,
            None => Object::default(),
        };
        let (name, uri) = (params.text("name"), params.text("uri"));
        check_length("method", Some(&method), MAX_NAME)?;
        check_length("name", name.as_deref(), MAX_NAME)?;
        check_length("uri", uri.as_deref(), MAX_URI)?;
        // Each of a backend's progress events may be written anew around it.
        check_length(meta::PROGRESS_TOKEN, meta.get(meta::PROGRESS_TOKEN), MAX_NAME)?;
        Ok(Message::Request(Request { id, method, params, meta, name, uri }))
    }
}

/// An object inside `params`, under the same rules.
pub(crate) fn nested<'a>(json: &'a str, reserved: &[&str], place: &str) -> Result<Object<'a>, Error> {
    let mut object = Object::default();
    Parser::whole(json, |parser| object.read_within(MAX_MEMBERS, parser))
        .ok_or_else(|| Fault::InvalidParams.because(format!(r#""{place}" must be an object"#)))?;
    check_keys(&object, reserved, place).map(|()| object)
}

fn check_length(key: &str, text: Option<&str>, limit: usize) -> Result<(), Error> {
    match text {
        Some(text) if text.len() > limit => {
            Err(Fault::TooLarge.because(format!(r#""{key}" is longer than {limit} bytes"#)))
        }
        _ => Ok(()),
    }
}

/// Refuses keys that another parser could take for one of `reserved`, where we took another or none.
#[inline(always)]
fn check_keys(object: &Object<'_>, reserved: &[&str], place: &str) -> Result<(), Error> {
    if object.len() > MAX_MEMBERS {
        return Err(Fault::TooLarge.because(format!("{place} has more than {MAX_MEMBERS} members")));
    }
    let mut seen = 0u32;
    for (key, _) in object.iter() {
        if let Some(index) = reserved.iter().position(|known| *known == key) {
            if seen & (1 << index) != 0 {
                return Err(invalid(format!(r#"{place} repeats the key "{key}""#)));
            }
            seen |= 1 << index;
        } else if let Some(known) = reserved.iter().find(|known| could_be(key, known)) {
            return Err(invalid(format!(
                r#"{place} has a key that could be read as "{known}": spell it exactly so"#
            )));
        }
    }
    Ok(())
}

fn could_be(key: &str, known: &str) -> bool {
    // Most keys differ in their first letter already.
    let starts_alike = key
        .bytes()
        .zip(known.bytes())
        .next()
        .is_some_and(|(own, other)| !own.is_ascii() || own.eq_ignore_ascii_case(&other));
    starts_alike && loosely(key).eq(loosely(known))
}

/// A key as the most lenient parsers read it. Go's fold case, by Unicode's rules, and can ignore `_` and
/// `-`. C's stop at a NUL.
fn loosely(key: &str) -> impl Iterator<Item = char> {
    let kept = key.char_indices().take_while(|&(_, letter)| letter != '\0');
    // A leading `_` stays, or a `meta` of the client's own would count as `_meta`.
    kept.filter(|&(at, letter)| at == 0 || !matches!(letter, '_' | '-')).map(|(_, letter)| match letter {
        '\u{17f}' => 's',
        '\u{212a}' => 'k',
        '\u{130}' | '\u{131}' => 'i',
        _ => letter.to_ascii_lowercase(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(body: &str) -> (Option<&str>, Fault, String) {
        let Unreadable { id, error } = Message::parse(body.as_bytes()).expect_err(body);
        (id, error.fault.clone(), error.message.clone())
    }

    #[test]
    fn escaped_keys_are_read_as_what_they_spell() {
        let body = r#"{"id":1.0,"m\u0065thod":"tools\/call","params":{"n\u0061me":"\u00e9","arguments":{"n":1e400}}}"#;
        let Ok(Message::Request(request)) = Message::parse(body.as_bytes()) else { panic!("refused") };
        assert_eq!(
            (request.id, &*request.method, request.name.as_deref()),
            (Some("1.0"), "tools/call", Some("é"))
        );
        assert_eq!(request.params.get("arguments"), Some(r#"{"n":1e400}"#));
    }

    #[test]
    fn keys_that_parsers_disagree_on_are_refused() {
        for key in ["name", r"n\u0061me", "Name", "NA_ME", r"name\u0000x", "argumentſ", "_META"] {
            let body = format!(r#"{{"id":7,"method":"tools/call","params":{{"name":"a","{key}":"b"}}}}"#);
            assert!(matches!(refusal(&body), (Some("7"), Fault::InvalidRequest, _)), "{key}");
        }
        for key in ["params", "paramſ", "Method", "ID"] {
            let body = format!(r#"{{"id":7,"method":"ping","params":{{}},"{key}":{{}}}}"#);
            assert_eq!(refusal(&body).1, Fault::InvalidRequest, "{key}");
        }
    }

    #[test]
    fn the_limit_on_depth_counts_the_envelope() {
        let body = |depth: usize| {
            let (open, close) = ("[".repeat(depth - 2), "]".repeat(depth - 2));
            format!(r#"{{"id":1,"method":"m","params":{{"a":{open}"[[["{close}}}}}"#)
        };
        assert!(Message::parse(body(MAX_DEPTH).as_bytes()).is_ok());
        assert_eq!(refusal(&body(MAX_DEPTH + 1)).1, Fault::TooLarge);
    }

    #[test]
    fn each_refusal_names_its_cause() {
        let deep = format!(
            r#"{{"id":1,"method":"m","params":{{"a":{}{}}}}}"#,
            "[".repeat(200_000),
            "]".repeat(200_000)
        );
        for (body, cause) in [
            ("", "empty"),
            ("{", "not JSON"),
            (r#"{"\ud800":1}"#, "surrogate"),
            ("1", "not a JSON-RPC object"),
            ("[{}]", "batch"),
            (r#"{"id":{},"method":"ping"}"#, "\"id\""),
            (r#"{"id":null,"method":"ping"}"#, "null"),
            (r#"{"id":1,"method":2}"#, "\"method\""),
            (r#"{"params":3,"id":1,"method":"ping"}"#, "\"params\""),
            (r#"{"id":1,"method":"m","params":{"arguments":{"a":nope}}}"#, "not JSON"),
            (&deep, "nests"),
        ] {
            assert!(refusal(body).2.contains(cause), "{cause}");
        }
    }
}
