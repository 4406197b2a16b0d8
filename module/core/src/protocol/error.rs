//! What can go wrong, and the one place that turns it into HTTP, JSON-RPC, a log level and an outcome.

use serde_json::{Value, json};

use super::Era;
use crate::host::LogLevel;

pub(crate) mod code {
    pub(crate) const PARSE: i64 = -32700;
    pub(crate) const INVALID_REQUEST: i64 = -32600;
    pub(crate) const METHOD_NOT_FOUND: i64 = -32601;
    pub(crate) const INVALID_PARAMS: i64 = -32602;
    pub(crate) const INTERNAL: i64 = -32603;
    pub(crate) const CANCELLED: i64 = -32800;
    /// Session era only.
    pub(crate) const RESOURCE_NOT_FOUND: i64 = -32002;
    /// 2025-11-25 only.
    pub(crate) const URL_ELICITATION: i64 = -32042;
    pub(crate) const HEADER_MISMATCH: i64 = -32020;
    pub(crate) const MISSING_CAPABILITY: i64 = -32021;
    pub(crate) const UNSUPPORTED_VERSION: i64 = -32022;
}

/// How a request ended, for `$mcp_outcome` and the metrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Ok,
    ToolError,
    BackendError,
    BackendFailed,
    BadRequest,
    NotFound,
    Denied,
    UnknownSession,
    ConsentRequired,
    VendFailed,
    StoreFailed,
    Limited,
    Misconfigured,
    Cancelled,
}

impl Outcome {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::ToolError => "tool_error",
            Self::BackendError => "backend_error",
            Self::BackendFailed => "backend_failed",
            Self::BadRequest => "bad_request",
            Self::NotFound => "not_found",
            Self::Denied => "denied",
            Self::UnknownSession => "unknown_session",
            Self::ConsentRequired => "consent_required",
            Self::VendFailed => "vend_failed",
            Self::StoreFailed => "store_failed",
            Self::Limited => "limited",
            Self::Misconfigured => "misconfigured",
            Self::Cancelled => "cancelled",
        }
    }

    pub(crate) fn log_level(self) -> LogLevel {
        match self {
            Self::BackendFailed | Self::VendFailed | Self::StoreFailed | Self::Misconfigured => {
                LogLevel::Error
            }
            Self::Cancelled | Self::BackendError => LogLevel::Info,
            _ => LogLevel::Warn,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    Parse,
    InvalidRequest,
    InvalidParams,
    /// A stateless request lacks what `_meta` must have.
    InvalidMeta,
    HeaderMismatch,
    UnsupportedVersion,
    HttpMethod,
    UnknownMethod,
    /// No such tool or prompt.
    UnknownName,
    UnknownResource,
    NoIdentity,
    Forbidden,
    MissingScopes,
    UnknownSession,
    /// The user has to connect the backend first, at this URL if there is one.
    Consent(Option<String>),
    VendRefused,
    VendDown,
    StoreDown,
    Backend,
    TooMany,
    TooLarge,
    NoMapping,
    Misconfigured,
    Cancelled,
}

impl Fault {
    /// The HTTP status, the JSON-RPC code and the outcome.
    pub(crate) fn on_the_wire(&self, era: Era) -> (u16, i64, Outcome) {
        use code::*;
        let stateless = era == Era::Stateless;
        match self {
            Self::Parse => (400, PARSE, Outcome::BadRequest),
            Self::InvalidRequest => (400, INVALID_REQUEST, Outcome::BadRequest),
            Self::InvalidParams => (200, INVALID_PARAMS, Outcome::BadRequest),
            Self::InvalidMeta => (400, INVALID_PARAMS, Outcome::BadRequest),
            Self::HeaderMismatch => (400, HEADER_MISMATCH, Outcome::BadRequest),
            Self::UnsupportedVersion if stateless => (400, UNSUPPORTED_VERSION, Outcome::BadRequest),
            Self::UnsupportedVersion => (400, INVALID_REQUEST, Outcome::BadRequest),
            Self::HttpMethod => (405, INVALID_REQUEST, Outcome::BadRequest),
            Self::UnknownMethod => (status_of(METHOD_NOT_FOUND, era), METHOD_NOT_FOUND, Outcome::NotFound),
            Self::UnknownResource if !stateless => (200, RESOURCE_NOT_FOUND, Outcome::NotFound),
            Self::UnknownName | Self::UnknownResource => (200, INVALID_PARAMS, Outcome::NotFound),
            Self::NoIdentity => (401, INVALID_REQUEST, Outcome::Denied),
            Self::Forbidden => (403, INVALID_REQUEST, Outcome::Denied),
            Self::MissingScopes => (200, INTERNAL, Outcome::Denied),
            Self::UnknownSession => (404, INVALID_REQUEST, Outcome::UnknownSession),
            Self::Consent(_) => (200, INTERNAL, Outcome::ConsentRequired),
            Self::VendRefused => (200, INTERNAL, Outcome::VendFailed),
            Self::VendDown => (503, INTERNAL, Outcome::VendFailed),
            Self::StoreDown => (503, INTERNAL, Outcome::StoreFailed),
            Self::Backend => (200, INTERNAL, Outcome::BackendFailed),
            Self::TooMany => (429, INTERNAL, Outcome::Limited),
            Self::TooLarge => (400, INVALID_REQUEST, Outcome::Limited),
            Self::NoMapping => (500, INTERNAL, Outcome::Misconfigured),
            Self::Misconfigured => (200, INTERNAL, Outcome::Misconfigured),
            Self::Cancelled => (200, CANCELLED, Outcome::Cancelled),
        }
    }

    #[cold]
    pub(crate) fn because(self, message: impl Into<String>) -> Error {
        Error(Box::new(Details { fault: self, message: message.into(), data: None, hint: None }))
    }
}

/// The HTTP status that goes with a backend's error code.
pub(crate) fn status_of(error_code: i64, era: Era) -> u16 {
    match (era, error_code) {
        (Era::Stateless, code::METHOD_NOT_FOUND) => 404,
        (Era::Stateless, code::HEADER_MISMATCH | code::MISSING_CAPABILITY | code::UNSUPPORTED_VERSION) => 400,
        _ => 200,
    }
}

/// Boxed, so that the results of the fast path stay small.
#[derive(Clone, Debug)]
pub(crate) struct Error(Box<Details>);

#[derive(Clone, Debug)]
pub(crate) struct Details {
    pub(crate) fault: Fault,
    /// For the client and the log.
    pub(crate) message: String,
    /// For the client alone.
    data: Option<Value>,
    /// For the log alone.
    hint: Option<&'static str>,
}

impl std::ops::Deref for Error {
    type Target = Details;

    fn deref(&self) -> &Details {
        &self.0
    }
}

impl Error {
    #[cold]
    pub(crate) fn of_backend(location: &str, why: impl std::fmt::Display) -> Self {
        Fault::Backend.because(format!("backend {location} {why}"))
    }

    pub(crate) fn with_data(mut self, data: Value) -> Self {
        self.0.data = Some(data);
        self
    }

    pub(crate) fn with_hint(mut self, hint: &'static str) -> Self {
        self.0.hint = Some(hint);
        self
    }

    pub(crate) fn outcome(&self) -> Outcome {
        self.fault.on_the_wire(Era::Session).2
    }

    pub(crate) fn log_level(&self) -> LogLevel {
        // Clients try GET and DELETE as a matter of course.
        if self.fault == Fault::HttpMethod { LogLevel::Info } else { self.outcome().log_level() }
    }

    /// The message with a consent link, which the log must not have.
    pub(crate) fn for_client(&self) -> String {
        match &self.fault {
            Fault::Consent(Some(url)) => format!("{}: open {url} and then try again", self.message),
            _ => self.message.clone(),
        }
    }

    /// The JSON-RPC error object.
    pub(crate) fn to_json(&self, era: Era) -> String {
        let mut error = json!({ "code": self.fault.on_the_wire(era).1, "message": self.for_client() });
        if let Some(data) = &self.data {
            error["data"] = data.clone();
        }
        error.to_string()
    }
}

/// The line for the log.
impl std::fmt::Display for Error {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.message)?;
        self.hint.map_or(Ok(()), |hint| write!(formatter, " ({hint})"))
    }
}
