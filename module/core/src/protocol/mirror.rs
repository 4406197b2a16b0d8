//! The stateless era's headers that mirror the body (2026-07-28, Streamable HTTP, "Request Metadata").

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::headers;
use crate::json::{self, Object};

pub(crate) const PARAM_PREFIX: &str = "mcp-param-";
const ANNOTATION: &str = "x-mcp-header";

const MAX_ANNOTATED_SCHEMA: usize = 256 * 1024;
const MAX_DEPTH: usize = 12;
const MAX_PARAMS: usize = 32;
const MAX_PATH: usize = 256;

fn wrapped(value: &[u8]) -> Option<&[u8]> {
    value.strip_prefix(b"=?base64?")?.strip_suffix(b"?=")
}

pub(crate) fn encode(text: &str) -> Cow<'_, str> {
    let plain = text.bytes().all(|byte| (b' '..=b'~').contains(&byte))
        && text.trim_ascii().len() == text.len()
        && wrapped(text.as_bytes()).is_none();
    if plain { text.into() } else { format!("=?base64?{}?=", STANDARD.encode(text)).into() }
}

pub(crate) fn decode(value: &[u8]) -> Option<Cow<'_, [u8]>> {
    match wrapped(value) {
        Some(base64) => STANDARD.decode(base64).ok().map(Cow::Owned),
        None => value.is_ascii().then_some(value.into()),
    }
}

/// An argument that a tool wants repeated in a header.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Param {
    /// In lower case.
    pub(crate) header: String,
    path: Vec<String>,
}

impl Param {
    /// The argument's JSON, if it is there. An error where parsers disagree, because a key on its path is repeated.
    fn find<'a>(&self, arguments: &'a str) -> Result<Option<&'a str>, ()> {
        self.path.iter().try_fold(Some(arguments), |json, key| {
            let Some(json) = json.filter(|json| json.starts_with('{')) else { return Ok(None) };
            let object = Object::parse(json).ok_or(())?;
            if object.iter().filter(|(found, _)| found == key).count() > 1 {
                Err(())
            } else {
                Ok(object.get(key))
            }
        })
    }

    /// The argument as header text, before [`encode`].
    pub(crate) fn value<'a>(&self, arguments: &'a str) -> Option<Cow<'a, str>> {
        let json = self.find(arguments).ok()??;
        match json.as_bytes().first()? {
            b'"' => json::text(json),
            b'{' | b'[' => None,
            _ => Some(whole_number(json).map_or(json.into(), |number| number.to_string().into())),
        }
    }

    pub(crate) fn matches(&self, arguments: &str, header: Option<&[u8]>) -> bool {
        match (self.value(arguments), header.map(decode)) {
            (None, None) => self.find(arguments).is_ok(),
            (Some(value), Some(Some(header))) => {
                let number = str::from_utf8(&header).ok().and_then(whole_number);
                *header == *value.as_bytes() || number.is_some_and(|number| number.to_string() == value)
            }
            _ => false,
        }
    }
}

/// `42.0` is the integer 42.
fn whole_number(text: &str) -> Option<i64> {
    let float =
        || text.parse::<f64>().ok().filter(|float| float.fract() == 0.0 && float.abs() < 2f64.powi(53));
    text.parse().ok().or_else(|| float().map(|float| float as i64))
}

/// The mirrored arguments of an input schema, or why its annotations are invalid.
pub(crate) fn params(schema: &str) -> Result<Vec<Param>, &'static str> {
    let mut found = Vec::new();
    collect(schema, Some(&[]), 0, &mut found).map(|()| found)
}

/// `path` is `None` once the walk has left the chain of `properties`. Only the way to an annotation is parsed.
fn collect(
    schema: &str,
    path: Option<&[&str]>,
    depth: usize,
    found: &mut Vec<Param>,
) -> Result<(), &'static str> {
    if !schema.contains(ANNOTATION) {
        return Ok(());
    }
    if schema.len() > MAX_ANNOTATED_SCHEMA || depth > MAX_DEPTH {
        return Err("is in a schema that is too large or too deep");
    }
    if let Some(mut schemas) = json::elements(schema) {
        return schemas.try_for_each(|schema| collect(schema, None, depth + 1, found));
    }
    let members = Object::parse(schema).unwrap_or_default();
    for (keyword, value) in members.iter() {
        match keyword {
            ANNOTATION => found.push(annotated(&members, value, path, found)?),
            "properties" | "patternProperties" | "$defs" | "definitions" if value.contains(ANNOTATION) => {
                for (name, inner) in Object::parse(value).unwrap_or_default().iter() {
                    let path = path.filter(|_| keyword == "properties").map(|path| [path, &[name]].concat());
                    collect(inner, path.as_deref(), depth + 1, found)?;
                }
            }
            // These hold data, not schemas.
            "const" | "default" | "enum" | "examples" => {}
            _ => collect(value, None, depth + 1, found)?,
        }
    }
    Ok(())
}

fn annotated(
    schema: &Object<'_>,
    name: &str,
    path: Option<&[&str]>,
    earlier: &[Param],
) -> Result<Param, &'static str> {
    let name =
        json::text(name).filter(|name| headers::is_token(name.as_bytes())).ok_or("is no header name")?;
    let header = format!("{PARAM_PREFIX}{}", name.to_ascii_lowercase());
    let path = path.filter(|path| !path.is_empty()).ok_or("is not on a plain property")?;
    let types = schema
        .value::<Vec<String>>("type")
        .unwrap_or_else(|| schema.text("type").into_iter().map(String::from).collect());
    let mut types = types.iter().filter(|name| *name != "null").peekable();
    if types.peek().is_none() || !types.all(|name| matches!(&**name, "string" | "integer" | "boolean")) {
        Err("is not on a string, an integer or a boolean")
    } else if earlier.iter().any(|other| other.header == header) {
        Err("is given twice")
    } else if earlier.len() == MAX_PARAMS || path.iter().map(|key| key.len()).sum::<usize>() > MAX_PATH {
        Err("is one too many, or on a property whose name is too long")
    } else {
        Ok(Param { header, path: path.iter().map(|&key| key.into()).collect() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unsafe_text_travels_as_base64() {
        for (text, header) in [
            ("us-west1", "us-west1"),
            (" padded ", "=?base64?IHBhZGRlZCA=?="),
            ("line1\nline2", "=?base64?bGluZTEKbGluZTI=?="),
            ("=?base64?literal?=", "=?base64?PT9iYXNlNjQ/bGl0ZXJhbD89?="),
        ] {
            assert_eq!(encode(text), header);
            assert_eq!(decode(header.as_bytes()).as_deref(), Some(text.as_bytes()));
        }
    }

    #[test]
    fn nested_integers_are_compared_as_numbers() {
        let schema = r#"{"properties":{"a":{"properties":{"n":{"type":"integer","x-mcp-header":"N"}}}}}"#;
        let [param] = &params(schema).unwrap()[..] else { panic!("not one parameter") };
        assert_eq!(param.header, "mcp-param-n");
        assert!(param.matches(r#"{"a":{"n":42.0}}"#, Some(b"42")));
        assert!(param.matches(r#"{"a":{"n":null}}"#, None));
        assert!(!param.matches(r#"{"a":{"n":42}}"#, Some(b"43")));
        assert!(!param.matches(r#"{"a":{"n":42}}"#, None));
        for header in [None, Some(&b"1"[..]), Some(b"2")] {
            assert!(!param.matches(r#"{"a":{"n":1,"n":2}}"#, header));
        }
    }

    #[test]
    fn misplaced_annotations_are_invalid() {
        for property in [
            r#"{"type":"number","x-mcp-header":"A"}"#,
            r#"{"type":"string","x-mcp-header":"a b"}"#,
            r#"{"items":{"type":"string","x-mcp-header":"A"}}"#,
            r#"{"type":"string","x-mcp-header":"A"},"q":{"type":"string","x-mcp-header":"a"}"#,
        ] {
            assert!(params(&format!(r#"{{"properties":{{"p":{property}}}}}"#)).is_err(), "{property}");
        }
    }
}
