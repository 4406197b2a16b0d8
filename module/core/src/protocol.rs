//! MCP on the wire: JSON-RPC envelopes, event streams, the two eras, and errors.

pub(crate) mod auth_body;
pub(crate) mod error;
pub mod framing;
pub(crate) mod id;
pub mod incoming;
pub(crate) mod mirror;
pub mod reader;
pub(crate) mod request;

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

pub(crate) use self::error::{Error, Fault, Outcome};
use crate::json::{Object, Writer};

/// How the router names itself, to clients and to backends.
pub(crate) const IMPLEMENTATION: &str =
    concat!(r#"{"name":"nginx-mcp-router","version":""#, env!("CARGO_PKG_VERSION"), r#""}"#);

/// The keys that the specification reserves in `_meta`.
pub(crate) mod meta {
    pub(crate) const VERSION: &str = "io.modelcontextprotocol/protocolVersion";
    pub(crate) const CAPABILITIES: &str = "io.modelcontextprotocol/clientCapabilities";
    pub(crate) const CLIENT_INFO: &str = "io.modelcontextprotocol/clientInfo";
    pub(crate) const LOG_LEVEL: &str = "io.modelcontextprotocol/logLevel";
    pub(crate) const SERVER_INFO: &str = "io.modelcontextprotocol/serverInfo";
    pub(crate) const SUBSCRIPTION_ID: &str = "io.modelcontextprotocol/subscriptionId";
    pub(crate) const PROGRESS_TOKEN: &str = "progressToken";
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Era {
    /// Up to 2025-11-25: `initialize` opens a session.
    #[default]
    Session,
    /// From 2026-07-28: each request stands alone.
    Stateless,
}

impl Era {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Session => "session",
            Self::Stateless => "stateless",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Version {
    #[serde(rename = "2024-11-05")]
    Nov2024,
    #[serde(rename = "2025-03-26")]
    Mar2025,
    #[serde(rename = "2025-06-18")]
    Jun2025,
    #[serde(rename = "2025-11-25")]
    Nov2025,
    #[serde(rename = "2026-07-28")]
    Jul2026,
}

impl Version {
    pub(crate) const NEWEST_FIRST: [Self; 5] =
        [Self::Jul2026, Self::Nov2025, Self::Jun2025, Self::Mar2025, Self::Nov2024];
    pub(crate) const LAST_WITH_SESSIONS: Self = Self::Nov2025;
    pub(crate) const STATELESS: Self = Self::Jul2026;

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Nov2024 => "2024-11-05",
            Self::Mar2025 => "2025-03-26",
            Self::Jun2025 => "2025-06-18",
            Self::Nov2025 => "2025-11-25",
            Self::Jul2026 => "2026-07-28",
        }
    }

    pub(crate) fn parse(name: impl AsRef<[u8]>) -> Option<Self> {
        Self::NEWEST_FIRST.into_iter().find(|version| version.name().as_bytes() == name.as_ref())
    }

    pub(crate) fn era(self) -> Era {
        if self > Self::LAST_WITH_SESSIONS { Era::Stateless } else { Era::Session }
    }
}

/// The severity of a `notifications/message`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Severity {
    Debug,
    Info,
    Notice,
    Warning,
    Error,
    Critical,
    Alert,
    Emergency,
}

impl Severity {
    pub(crate) fn name(self) -> &'static str {
        ["debug", "info", "notice", "warning", "error", "critical", "alert", "emergency"][self as usize]
    }
}

/// A client's capabilities without either era's tasks, which the router doesn't relay.
pub(crate) fn without_tasks(capabilities: &str) -> Cow<'_, str> {
    let Some(declared) = capabilities.contains("tasks").then(|| Object::parse(capabilities)).flatten() else {
        return capabilities.into();
    };
    let extensions =
        declared.object("extensions").map(|all| all.with(&[("io.modelcontextprotocol/tasks", None)]));
    declared.with(&[("tasks", None), ("extensions", extensions.as_deref())]).into()
}

/// A request, or without `id` a notification. `id` and `params` are JSON.
pub(crate) fn message(id: Option<&str>, method: &str, params: Option<&str>) -> String {
    let mut json = String::with_capacity(
        64 + method.len() + [id, params].into_iter().flatten().map(str::len).sum::<usize>(),
    );
    let mut writer = start_message(&mut json, id, method);
    if let Some(params) = params {
        writer.member("params", params);
    }
    writer.close();
    json
}

/// Writes a message up to its `params`.
pub(crate) fn start_message<'a>(json: &'a mut String, id: Option<&str>, method: &str) -> Writer<'a> {
    let mut writer = Writer::open(json);
    writer.member("jsonrpc", r#""2.0""#);
    if let Some(id) = id {
        writer.member("id", id);
    }
    writer.text("method", method);
    writer
}

/// An answer up to its value. `member` is `result` or `error`.
pub(crate) fn answer_start<'a>(id: &'a str, member: &'a str) -> [&'a str; 5] {
    [r#"{"jsonrpc":"2.0","id":"#, id, r#",""#, member, r#"":"#]
}
