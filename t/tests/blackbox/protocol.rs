//! Both eras of MCP, and the bridges between them.

/// Runs each `async fn(client: Era, backend: Era)` in the four pairs of eras.
macro_rules! in_each_pair {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            use crate::protocol::Era::{Session, Stateless};
            cases!($test:
                session_over_session(Session, Session),
                session_over_stateless(Session, Stateless),
                stateless_over_session(Stateless, Session),
                stateless_over_stateless(Stateless, Stateless)
            );
        }
    )+};
}

/// Runs each `async fn(Era)` in both eras. The parameter's name says whose era it is.
macro_rules! in_each_era {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            use crate::protocol::Era::{Session, Stateless};
            cases!($test: session(Session), stateless(Stateless));
        }
    )+};
}

macro_rules! cases {
    ($test:ident: $($case:ident $arguments:tt),+) => {$(
        #[tokio::test]
        async fn $case() {
            super::$test $arguments.await;
        }
    )+};
}

mod bent_handshakes;
mod bent_replies;
mod bridge;
mod cache_hints;
mod cancellation;
mod consent;
mod default_scopes;
mod delete;
mod errors;
mod get_stream;
mod large_messages;
mod listen;
mod logging;
mod mirrored_headers;
mod nodes;
mod peer;
mod probing;
mod progress;
mod questions;
mod resumption;
mod round_trips;
mod router;
mod sdk;
mod stream_upkeep;
mod versions;

use serde_json::{Value, json};

use self::peer::{Live, Peer};
use self::router::Router;

const STATELESS_VERSION: &str = "2026-07-28";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Era {
    Session,
    Stateless,
}

/// A `_meta` key that the specification reserves.
fn reserved(name: &str) -> String {
    format!("io.modelcontextprotocol/{name}")
}

fn notification(method: &str, params: Value) -> Value {
    json!({"jsonrpc": "2.0", "method": method, "params": params})
}

/// A tool's result that is one text.
fn said(text: &str) -> Value {
    json!({"content": [{"type": "text", "text": text}]})
}

fn tool(name: &str) -> Value {
    json!({"name": name, "inputSchema": {"type": "object"}})
}
