//! An MCP client that sends exactly what a test says, in either era.

mod response;
mod sse;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderMap, HeaderName, HeaderValue, Method};
use serde_json::{Value, json};

pub use self::response::{Response, Stream};
pub use self::sse::Event;
use crate::in_time;

const STATELESS_VERSION: &str = "2026-07-28";

/// Each request has a connection of its own, so that requests spread over workers and none meets a
/// connection that a reload is closing. The `with_*` methods give a changed copy, in the same session.
#[derive(Clone)]
#[must_use]
pub struct Client {
    http: reqwest::Client,
    url: String,
    headers: HeaderMap,
    version: String,
    capabilities: Value,
    next_id: Arc<AtomicU64>,
}

impl Client {
    /// A client of version 2025-11-25, with no capabilities.
    pub fn new(url: String) -> Self {
        let client = Self {
            http: http_client(reqwest::Client::builder().pool_max_idle_per_host(0)),
            url,
            headers: HeaderMap::new(),
            version: "2025-11-25".to_owned(),
            capabilities: json!({}),
            next_id: Arc::new(AtomicU64::new(1)),
        };
        client
            .with_header("Content-Type", "application/json")
            .with_header("Accept", "application/json, text/event-stream")
    }

    /// The same client and session, at another node or path.
    pub fn at(&self, url: String) -> Self {
        Self { url, ..self.clone() }
    }

    /// The same client, but it and its copies use one connection again and again.
    pub fn keeping_alive(&self) -> Self {
        self.with_connections(reqwest::Client::builder())
    }

    /// The same client and session, on connections as `builder` makes and keeps them.
    pub fn with_connections(&self, builder: reqwest::ClientBuilder) -> Self {
        Self { http: http_client(builder), ..self.clone() }
    }

    /// Speaks HTTP/2 without TLS, on one connection that this client and its copies keep open.
    pub fn over_http2(&self) -> Self {
        self.with_connections(reqwest::Client::builder().http2_prior_knowledge())
    }

    /// Sets a header. It wins over any that the client would derive from a message.
    pub fn with_header(&self, name: &str, value: &str) -> Self {
        self.without_header(name).with_extra_header(name, value)
    }

    /// Adds a header line, beside any of the same name.
    pub fn with_extra_header(&self, name: &str, value: &str) -> Self {
        let mut client = self.clone();
        let name = HeaderName::try_from(name).expect("a header name");
        client.headers.append(name, HeaderValue::from_bytes(value.as_bytes()).expect("a header value"));
        client
    }

    pub fn without_header(&self, name: &str) -> Self {
        let mut client = self.clone();
        client.headers.remove(name);
        client
    }

    pub fn with_token(&self, token: &str) -> Self {
        self.with_header("Authorization", &format!("Bearer {token}"))
    }

    pub fn with_password(&self, user: &str, password: &str) -> Self {
        self.with_header(
            "Authorization",
            &format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))),
        )
    }

    pub fn with_session(&self, id: &str) -> Self {
        self.with_header("Mcp-Session-Id", id)
    }

    /// The version that `initialize` asks for.
    pub fn with_version(&self, version: &str) -> Self {
        Self { version: version.to_owned(), ..self.clone() }
    }

    pub fn with_capabilities(&self, capabilities: Value) -> Self {
        Self { capabilities, ..self.clone() }
    }

    /// A client of 2026-07-28: it needs no [`connect`](Self::connect), and adds `_meta` and the mirrored
    /// headers to each message.
    pub fn stateless(&self) -> Self {
        self.with_version(STATELESS_VERSION).with_header("MCP-Protocol-Version", STATELESS_VERSION)
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    pub fn session_id(&self) -> &str {
        self.headers.get("Mcp-Session-Id").and_then(|id| id.to_str().ok()).expect("a client with a session")
    }

    /// Sends `initialize` and nothing more.
    pub async fn initialize(&self) -> Response {
        let params =
            json!({"protocolVersion": self.version, "capabilities": self.capabilities, "clientInfo": info()});
        self.request("initialize", params).await
    }

    /// Does the whole handshake, and returns the client of the new session.
    pub async fn connect(&self) -> Self {
        let response = self.initialize().await;
        let result = response.result();
        let session = self
            .with_session(response.header("Mcp-Session-Id").expect("a session id"))
            .with_header("MCP-Protocol-Version", result["protocolVersion"].as_str().expect("a version"));
        let response = session.notify("notifications/initialized", json!({})).await;
        assert_eq!(response.status, 202, "{response:?}");
        session
    }

    pub async fn call(&self, tool: &str, arguments: Value) -> Response {
        self.request("tools/call", json!({"name": tool, "arguments": arguments})).await
    }

    /// Calls a tool without arguments.
    pub async fn run(&self, tool: &str) -> Response {
        self.call(tool, json!({})).await
    }

    pub async fn list_tools(&self) -> Response {
        self.request("tools/list", json!({})).await
    }

    pub async fn tool_names(&self) -> Vec<String> {
        self.list_tools().await.listed("tools", "name")
    }

    pub async fn request(&self, method: &str, params: Value) -> Response {
        self.begin(method, params).await.finish().await
    }

    /// Sends a request, and returns as soon as the response's headers are in.
    pub async fn begin(&self, method: &str, params: Value) -> Stream {
        self.begin_message(&self.message(method, params)).await
    }

    pub async fn notify(&self, method: &str, params: Value) -> Response {
        self.send(&json!({"jsonrpc": "2.0", "method": method, "params": params})).await
    }

    /// A request with a fresh id, and in the stateless era with the `_meta` that `params` lacks.
    pub fn message(&self, method: &str, mut params: Value) -> Value {
        if self.version == STATELESS_VERSION {
            let defaults = [
                ("protocolVersion", json!(self.version)),
                ("clientCapabilities", self.capabilities.clone()),
                ("clientInfo", info()),
            ];
            for (name, value) in defaults {
                let member = &mut params["_meta"][format!("io.modelcontextprotocol/{name}")];
                if member.is_null() {
                    *member = value;
                }
            }
        }
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params})
    }

    /// Sends any message, in the stateless era with its mirrored headers.
    pub async fn send(&self, message: &Value) -> Response {
        self.begin_message(message).await.finish().await
    }

    pub async fn begin_message(&self, message: &Value) -> Stream {
        let mut client = self.clone();
        if self.version == STATELESS_VERSION {
            let name = message["params"]["name"].as_str().or(message["params"]["uri"].as_str());
            for (header, value) in [("Mcp-Method", message["method"].as_str()), ("Mcp-Name", name)] {
                if let Some(value) = value.filter(|_| !self.headers.contains_key(header)) {
                    client = client.with_header(header, &mirrored(value));
                }
            }
        }
        client.open(Method::POST, message.to_string()).await
    }

    /// Posts these very bytes, and derives no header from them.
    pub async fn post(&self, body: impl Into<reqwest::Body>) -> Response {
        self.open(Method::POST, body).await.finish().await
    }

    pub async fn get(&self) -> Stream {
        self.open(Method::GET, "").await
    }

    pub async fn delete(&self) -> Response {
        self.open(Method::DELETE, "").await.finish().await
    }

    pub async fn open(&self, method: Method, body: impl Into<reqwest::Body>) -> Stream {
        self.try_open(method, body).await.expect("a response")
    }

    /// Like [`open`](Self::open), where the connection may break before any response.
    pub async fn try_open(&self, method: Method, body: impl Into<reqwest::Body>) -> reqwest::Result<Stream> {
        let request = self.http.request(method, &self.url).headers(self.headers.clone()).body(body);
        in_time("the response's headers", request.send()).await.map(Stream::new)
    }
}

fn http_client(builder: reqwest::ClientBuilder) -> reqwest::Client {
    builder.no_proxy().redirect(reqwest::redirect::Policy::none()).build().expect("an HTTP client")
}

fn info() -> Value {
    json!({"name": "rig", "version": "1"})
}

/// A value as a mirrored header carries it.
fn mirrored(value: &str) -> String {
    let printable = value.bytes().all(|byte| (b' '..=b'~').contains(&byte));
    if printable && value.trim() == value && !value.starts_with("=?base64?") {
        value.to_owned()
    } else {
        format!("=?base64?{}?=", BASE64_STANDARD.encode(value))
    }
}
