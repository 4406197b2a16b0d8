//! What a backend's HTTP error means. Above all: whether it proves that the request did not run.

use crate::json::Object;
use crate::protocol::error::code;
use crate::protocol::incoming::Messages;
use crate::protocol::reader::Step;
use crate::protocol::{Error, id};

/// A backend's JSON-RPC error object. Its text goes to the client, and never to the log.
#[derive(Clone, Debug)]
pub(crate) struct RpcError {
    pub(crate) code: i64,
    pub(crate) json: String,
}

impl RpcError {
    pub(crate) fn parse(json: &str) -> Option<Self> {
        let object = Object::parse(json)?;
        let code = object.value("code")?;
        // Clients refuse an error without a message.
        let complete = || object.with(&[("message", Some(r#""the backend gave no message""#))]);
        Some(Self { code, json: if object.text("message").is_some() { json.into() } else { complete() } })
    }
}

#[derive(Debug)]
pub(crate) struct Rejection {
    pub(crate) status: u16,
    pub(crate) error: Option<RpcError>,
    /// The error has, or may have, the request's id: the server got as far as reading the request.
    addressed: bool,
    /// The start of the body, in lower case.
    text: String,
}

impl Rejection {
    pub(crate) fn new(status: u16, body: Vec<u8>, sent_id: Option<&str>) -> Self {
        let text = String::from_utf8_lossy(&body[..body.len().min(2048)]).to_lowercase();
        let mut messages = Messages::new(body.len());
        messages.feed(body);
        let whole = messages.step() == Ok(Some(Step::Message));
        let (error, id) = if whole { (messages.reader.error(), messages.reader.id()) } else { (None, None) };
        let addressed = id.is_some() && sent_id.is_some_and(|sent| id::answers(sent, id));
        Self { status, error: error.and_then(RpcError::parse), addressed, text }
    }

    /// For a body that was too long, cut short or late. It could have said anything.
    pub(crate) fn unread(status: u16) -> Self {
        Self { status, error: None, addressed: true, text: String::new() }
    }

    pub(crate) fn code(&self) -> Option<i64> {
        self.error.as_ref().map(|error| error.code)
    }

    fn mentions(&self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| self.text.contains(phrase))
    }

    /// Whether the body says that the session is missing or unknown.
    ///
    /// A tool's own error can say so too, of some other session. It has the request's id, as only a few transports'
    /// errors do, and those are known by their code or wording.
    pub(crate) fn blames_session(&self) -> bool {
        let from_transport = match self.code() {
            _ if !self.addressed => true,
            Some(-32001) => true,
            Some(-32000 | code::INVALID_REQUEST) => self.mentions(&[
                "bad request: ",
                "mcp-session-id",
                "missing session id",
                "no valid session id",
            ]),
            _ => false,
        };
        let problems = [
            "not found",
            "no valid",
            "invalid",
            "unknown",
            "expired",
            "terminated",
            "missing",
            "required",
            "no session",
            "no transport",
            "could not find",
        ];
        matches!(self.status, 400 | 401 | 404 | 410 | 422)
            && from_transport
            && (self.mentions(&["not initialized", "expect initialize request"])
                // A 401 is mostly about a login session. Older rmcp servers send this one.
                || self.mentions(&["session not found"])
                || self.status != 401 && self.mentions(&["session"]) && self.mentions(&problems))
    }

    /// For a request that named a session. The specification's way to say so is a bare 404.
    pub(crate) fn is_unknown_session(&self) -> bool {
        self.blames_session() || self.status == 404 && !self.addressed
    }

    /// A rate limit or a proxy turned the request away, so the session's replica may not have seen it.
    pub(crate) fn is_overload(&self) -> bool {
        matches!(self.status, 429 | 502..=504) && !self.addressed
    }

    pub(crate) fn blames_version(&self) -> bool {
        self.code() == Some(code::UNSUPPORTED_VERSION)
            || self.status == 400
                && !self.addressed
                && self.mentions(&["protocol version", "protocol-version"])
    }

    /// The backend's own JSON-RPC error, where the client can make sense of it.
    pub(crate) fn into_answer(self, location: &str) -> Result<RpcError, Error> {
        match self.error {
            Some(error)
                if !matches!(self.status, 401 | 403) && (self.addressed || !self.is_unknown_session()) =>
            {
                Ok(error)
            }
            _ => Err(self.to_error(location)),
        }
    }

    pub(crate) fn to_error(&self, location: &str) -> Error {
        let status = self.status;
        let failed = |meaning| Error::of_backend(location, format_args!("answered HTTP {status}{meaning}"));
        match status {
            300..=399 => failed(", a redirect").with_hint("give proxy_pass the URL that it redirects to"),
            _ if self.blames_session() => failed(": it does not keep the session that it opened"),
            401 | 403 => failed(": it did not accept the gateway's credential for this user"),
            404 | 405 => {
                failed("").with_hint("proxy_pass must name the server's Streamable HTTP endpoint, often /mcp")
            }
            421 => failed("").with_hint("it does not accept the Host header: set one with proxy_set_header"),
            _ => failed(""),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_unknown(status: u16, body: &str) -> bool {
        Rejection::new(status, body.into(), Some("7")).is_unknown_session()
    }

    #[test]
    fn the_sdks_spellings_of_an_unknown_session_are_recognised() {
        for (status, body) in [
            (404, ""),
            (404, r#"{"jsonrpc":"2.0","error":{"code":-32001,"message":"Session not found"},"id":null}"#),
            (404, r#"{"jsonrpc":"2.0","error":{"code":-32001,"message":"Session not found"},"id":7}"#),
            (
                400,
                r#"{"jsonrpc":"2.0","error":{"code":-32000,"message":"Bad Request: No valid session ID provided"},"id":7}"#,
            ),
            (
                400,
                r#"{"jsonrpc":"2.0","error":{"code":-32000,"message":"Bad Request: Server not initialized"},"id":null}"#,
            ),
            (400, "Invalid session ID\n"),
            (401, "Unauthorized: Session not found"),
        ] {
            assert!(is_unknown(status, body), "{status} {body}");
        }
    }

    #[test]
    fn an_answer_that_may_follow_a_run_is_no_unknown_session() {
        for (status, body) in [
            (
                400,
                r#"{"jsonrpc":"2.0","error":{"code":-32602,"message":"invalid session id for checkout"},"id":7}"#,
            ),
            (404, r#"{"jsonrpc":"2.0","error":{"code":-32002,"message":"Resource not found"},"id":7}"#),
            (401, "your session has expired, log in again"),
            (500, "session not found"),
            (400, "bad request"),
        ] {
            assert!(!is_unknown(status, body), "{status} {body}");
        }
    }
}
