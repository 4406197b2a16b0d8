//! Request ids on their way to a backend and back. All are JSON text.

use std::borrow::Cow;

use crate::Text;
use crate::host::Host;
use crate::json::{self, Parser};

/// An id that no client and no other worker uses.
pub(crate) fn fresh(host: &impl Host) -> Text {
    let mut digits = [0; 24];
    // Twelve bytes make 24 digits.
    _ = hex::encode_to_slice(&host.random()[..12], &mut digits);
    ["\"mcp-router-", str::from_utf8(&digits).unwrap_or_default(), "\""].into_iter().collect()
}

/// A client's id for its own backend session. A number that a backend might round or respell goes as a string.
pub(crate) fn portable(id: &str) -> Cow<'_, str> {
    let exact_in_a_double = id.len() <= 15 && id.bytes().all(|byte| byte.is_ascii_digit());
    if exact_in_a_double || id.starts_with('"') { id.into() } else { format!("\"mcp-router:{id}\"").into() }
}

/// Whether text that no parser has checked yet is a number or a string, so that it can be written back.
pub(crate) fn is_well_formed(id: &str) -> bool {
    super::request::is_id(id) && Parser::whole(id, Parser::value).is_some()
}

/// An id's value, whichever way it is escaped.
pub(crate) fn value(id: &str) -> Cow<'_, str> {
    json::text(id).unwrap_or(id.into())
}

/// Whether an answer's id is the one that was sent. Servers turn `1` into `"1"` and `1.0`, and leave the id out
/// of an error.
pub(crate) fn answers(sent: &str, received: Option<&str>) -> bool {
    received.is_none_or(|received| {
        received == sent || received.strip_suffix(".0") == Some(sent) || value(received) == value(sent)
    })
}
