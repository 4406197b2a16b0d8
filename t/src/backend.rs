//! MCP servers built on the official SDK.

mod fixture;

use std::ops::Deref;
use std::sync::Arc;

use futures_util::StreamExt;
use http_body_util::{BodyExt, Full};
use rmcp::ServerHandler;
use rmcp::transport::streamable_http_server::session::local::LocalSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};
use serde_json::Value;

use self::fixture::{Fixture, Runs};
use crate::{Mock, Port, Reply, Request};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// The session era, with sessions. Replies are event streams.
    Stateful,
    /// The session era, but it gives no session id. Replies are plain JSON where they can be.
    Stateless,
    /// 2026-07-28 and nothing older.
    Modern,
}

/// An `rmcp` server behind a [`Mock`], which records its traffic and can intercept it.
///
/// Unless it is [`serving`](Self::serving) another handler, the backend called NAME has:
///
/// | Kind | Name | Gives |
/// |-|-|-|
/// | Tool | `echo` | Its arguments, as JSON text |
/// | Tool | `whoami` | `NAME` |
/// | Tool | `count` | `NAME:N` for the Nth such call in this session |
/// | Tool | `progress` | Three progress notifications, then `done` |
/// | Tool | `fail` | A result with `isError` |
/// | Resource | `note://NAME/readme`, `note://shared`, template `note://NAME/pages/{page}` | `URI from NAME` |
/// | Prompt | `NAME_intro`, `greet` | `PROMPT from NAME` |
/// | Completion | Of anything | `NAME` |
pub struct Backend {
    mock: Mock,
    sessions: Arc<LocalSessionManager>,
    runs: Runs,
}

impl Backend {
    pub fn stateful(name: &str) -> Self {
        Self::on(Port::reserve(), name, Kind::Stateful)
    }

    pub fn stateless(name: &str) -> Self {
        Self::on(Port::reserve(), name, Kind::Stateless)
    }

    pub fn modern(name: &str) -> Self {
        Self::on(Port::reserve(), name, Kind::Modern)
    }

    pub fn on(port: Port, name: &str, kind: Kind) -> Self {
        let (name, runs) = (name.to_owned(), Runs::default());
        Self {
            runs: runs.clone(),
            ..Self::serving(port, kind, move || Fixture::new(&name, kind, runs.clone()))
        }
    }

    /// Serves a handler of the test's own. `handler` is called for each session.
    pub fn serving<H>(port: Port, kind: Kind, handler: impl Fn() -> H + Send + Sync + 'static) -> Self
    where
        H: ServerHandler + Send + 'static,
    {
        let config = StreamableHttpServerConfig::default()
            .disable_allowed_hosts()
            .with_legacy_session_mode(kind == Kind::Stateful)
            .with_json_response(kind != Kind::Stateful)
            .with_stateless_protocol_metadata_required(kind == Kind::Modern);
        let sessions = Arc::new(LocalSessionManager::default());
        let service = Arc::new(StreamableHttpService::new(move || Ok(handler()), sessions.clone(), config));
        let mock = Mock::on(port, move |request| {
            let (service, request) = (service.clone(), to_http(request));
            Reply::later(async move {
                let (head, body) = service.handle(request).await.into_parts();
                let reply =
                    head.headers.iter().fold(Reply::chunked(head.status.as_u16()), |reply, header| {
                        reply.header(header.0.as_str(), String::from_utf8_lossy(header.1.as_bytes()))
                    });
                reply.chunks(body.into_data_stream().map(|Ok(chunk)| chunk))
            })
        });
        Self { mock, sessions, runs: Runs::default() }
    }

    /// The arguments of each call that ran, which one that was refused as "unknown session" did not.
    pub fn runs(&self) -> Vec<Value> {
        self.runs.lock().unwrap().clone()
    }

    pub async fn session_count(&self) -> usize {
        self.sessions.sessions.read().await.len()
    }

    /// Loses every session, as a restart would.
    pub async fn forget_sessions(&self) {
        self.sessions.sessions.write().await.clear();
    }
}

impl Deref for Backend {
    type Target = Mock;

    fn deref(&self) -> &Mock {
        &self.mock
    }
}

fn to_http(request: &Request) -> http::Request<Full<bytes::Bytes>> {
    let head = http::Request::builder().method(request.method.as_str()).uri(&request.target);
    let head = request.headers.iter().fold(head, |head, (name, value)| head.header(name, value.as_bytes()));
    head.body(Full::new(request.body.clone())).expect("a request that was parsed once already")
}
