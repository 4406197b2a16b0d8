//! A backend of one era, whose streams the test writes to as it goes.

use std::collections::VecDeque;
use std::fmt::Display;
use std::ops::Deref;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures_util::{StreamExt, future, stream};
use mcp_router_tests::{Client, Mock, Reply, Request, Stream, eventually};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::{Era, STATELESS_VERSION, notification, reserved, said, tool};

/// The peer called NAME has:
///
/// | Kind | Name | Gives |
/// |-|-|-|
/// | Tool | `whoami` | `NAME` |
/// | Tool | `live` | A first progress report, then whatever the test sends: see [`start_call`](Self::start_call) |
/// | Prompt | `greet` | `NAME` |
/// | Resource | `note://NAME/readme`, template `note://NAME/pages/{page}` | `NAME` |
///
/// It refuses the other era, and a stateless request whose headers differ from its body.
pub(super) struct Peer {
    mock: Mock,
    state: Arc<State>,
}

struct State {
    name: &'static str,
    era: Era,
    sessions: AtomicUsize,
    calls: Mutex<VecDeque<Live>>,
    listeners: Mutex<Vec<Live>>,
}

impl Peer {
    pub(super) fn new(name: &'static str, era: Era) -> Self {
        let state = Arc::new(State {
            name,
            era,
            sessions: AtomicUsize::new(1),
            calls: Mutex::default(),
            listeners: Mutex::default(),
        });
        let serving = state.clone();
        Self { mock: Mock::new(move |request| serving.serve(request)), state }
    }

    pub(super) fn name(&self) -> &'static str {
        self.state.name
    }

    /// From now on, leaves the requests of `other`'s era to it.
    pub(super) fn also_speak_as(&self, other: &Self) {
        let other = other.state.clone();
        self.intercept(move |request| (era_of(request) == other.era).then(|| other.serve(request)));
    }

    /// From now on, leaves every request to `other`, as after an upgrade or a rollback.
    pub(super) fn become_like(&self, other: &Self) {
        let other = other.state.clone();
        self.intercept(move |request| Some(other.serve(request)));
    }

    /// From now on, answers `method` with `result`.
    pub(super) fn answer(&self, method: &str, result: Value) {
        let era = self.state.era;
        self.intercept_method(method, move |request| request.result(in_era(era, result.clone())));
    }

    /// From now on, doesn't know this session.
    pub(super) fn forget_session(&self, session: &'static str) {
        self.intercept(move |request| {
            (request.session() == Some(session)).then(|| request.error(404, -32001, "Session not found"))
        });
    }

    /// Calls `live` with the id 7, and returns both ends once its first progress report has come through.
    pub(super) async fn start_call(&self, client: &Client) -> (Stream, Live) {
        self.start_call_with(client, json!({})).await
    }

    pub(super) async fn start_call_with(&self, client: &Client, mut meta: Value) -> (Stream, Live) {
        meta["progressToken"] = meta.get("progressToken").cloned().unwrap_or(json!("token"));
        let params = json!({"name": format!("{}_live", self.name()), "arguments": {}, "_meta": meta});
        let mut message = client.message("tools/call", params);
        message["id"] = json!(7);
        let mut stream = client.begin_message(&message).await;
        assert_eq!(stream.next_message().await["params"]["progressToken"], meta["progressToken"]);
        (stream, self.state.calls.lock().unwrap().pop_front().expect("a call of `live`"))
    }

    /// The open GET or `subscriptions/listen` streams.
    pub(super) fn listeners(&self) -> Vec<Live> {
        self.state.listeners.lock().unwrap().iter().filter(|live| live.is_open()).cloned().collect()
    }

    pub(super) async fn wait_for_listeners(&self, count: usize) {
        eventually(&format!("{count} listeners"), async || self.listeners().len() == count).await;
    }

    /// Waits until updates of `uri` have been asked for, and have a stream to go on.
    pub(super) async fn wait_for_subscription(&self, uri: &str) {
        eventually(&format!("a subscription to {uri}"), async || match self.state.era {
            Era::Session => {
                !self.listeners().is_empty()
                    && self.received("resources/subscribe").iter().any(|request| request.contains(uri))
            }
            Era::Stateless => self.listeners().iter().any(|live| live.request.contains(uri)),
        })
        .await;
    }

    /// Sends a notification to every listener, whether or not it asked for that kind.
    pub(super) fn announce(&self, method: &str, mut params: Value) {
        for live in self.listeners() {
            if self.state.era == Era::Stateless {
                params["_meta"][reserved("subscriptionId")] = live.request.json()["id"].take();
            }
            live.send(notification(method, params.clone()));
        }
    }

    /// The JSON-RPC answers that were posted to it.
    pub(super) fn answers(&self) -> Vec<Request> {
        self.received("").into_iter().filter(|request| request.id().is_some()).collect()
    }

    pub(super) async fn wait_for_answer(&self) -> Request {
        eventually("an answer", async || !self.answers().is_empty()).await;
        self.answers().remove(0)
    }

    pub(super) fn with_http_method(&self, method: &str) -> Vec<Request> {
        self.requests().into_iter().filter(|request| request.method == method).collect()
    }
}

impl Deref for Peer {
    type Target = Mock;

    fn deref(&self) -> &Mock {
        &self.mock
    }
}

impl State {
    fn serve(&self, request: &Request) -> Reply {
        match self.era {
            Era::Session => self.serve_session(request),
            Era::Stateless => self.serve_stateless(request),
        }
    }

    fn serve_session(&self, request: &Request) -> Reply {
        match (request.method.as_str(), request.rpc_method().as_str()) {
            (_, "initialize") => {
                let session = format!("{}-{}", self.name, self.sessions.fetch_add(1, Ordering::Relaxed));
                let result = json!({
                    "protocolVersion": request.json()["params"]["protocolVersion"],
                    "capabilities": capabilities(),
                    "serverInfo": {"name": self.name, "version": "1"},
                });
                request.result(result).header("Mcp-Session-Id", session)
            }
            _ if request.session().is_none() => request.error(400, -32000, "Bad Request: no session"),
            ("GET", _) => self.listen(request, None),
            ("DELETE", _) => Reply::status(200),
            (_, method) if method.is_empty() || request.id().is_none() => Reply::status(202),
            (_, "ping" | "logging/setLevel" | "resources/subscribe" | "resources/unsubscribe") => {
                request.result("{}")
            }
            _ => self.serve_either(request),
        }
    }

    fn serve_stateless(&self, request: &Request) -> Reply {
        let (method, params) = (request.rpc_method(), request.json()["params"].take());
        if request.method != "POST" {
            return Reply::status(405);
        }
        if era_of(request) != Era::Stateless {
            let data = json!({"supported": [STATELESS_VERSION], "requested": params["protocolVersion"]});
            let error = json!({"code": -32022, "message": "Unsupported version", "data": data});
            return Reply::json(400, json!({"jsonrpc": "2.0", "id": request.json()["id"], "error": error}));
        }
        if request.id().is_none() {
            return Reply::status(202);
        }
        if params["_meta"][reserved("protocolVersion")] != STATELESS_VERSION
            || !params["_meta"][reserved("clientCapabilities")].is_object()
        {
            return request.error(400, -32602, "_meta is incomplete");
        }
        let name = params["name"].as_str().or(params["uri"].as_str());
        let encoded = request.header("Mcp-Name").is_some_and(|name| name.starts_with("=?base64?"));
        if request.header_values("Mcp-Method") != [&method]
            || (request.header("Mcp-Name") != name && !encoded)
        {
            return request.error(400, -32020, "Header mismatch");
        }
        match method.as_str() {
            "server/discover" => {
                let result =
                    json!({"supportedVersions": [STATELESS_VERSION], "capabilities": capabilities()});
                request.result(in_era(self.era, result))
            }
            "subscriptions/listen" => {
                let meta = json!({reserved("subscriptionId"): request.json()["id"]});
                let params = json!({"notifications": params["notifications"], "_meta": meta});
                self.listen(request, Some(notification("notifications/subscriptions/acknowledged", params)))
            }
            _ => self.serve_either(request),
        }
    }

    fn serve_either(&self, request: &Request) -> Reply {
        let (name, params) = (self.name, request.json()["params"].take());
        let result = match request.rpc_method().as_str() {
            "tools/list" => json!({"tools": [tool("whoami"), tool("live")]}),
            "tools/call" if params["name"] == "live" => {
                let (live, reply) = Live::open(request, self.era);
                live.progress(1);
                self.calls.lock().unwrap().push_back(live);
                return reply;
            }
            "tools/call" => said(name),
            "prompts/list" => json!({"prompts": [{"name": "greet"}]}),
            "prompts/get" => {
                json!({"messages": [{"role": "user", "content": {"type": "text", "text": name}}]})
            }
            "completion/complete" => json!({"completion": {"values": [name]}}),
            "resources/list" => {
                json!({"resources": [{"uri": format!("note://{name}/readme"), "name": "readme"}]})
            }
            "resources/templates/list" => {
                let template =
                    json!({"uriTemplate": format!("note://{name}/pages/{{page}}"), "name": "page"});
                json!({"resourceTemplates": [template]})
            }
            "resources/read" => json!({"contents": [{"uri": params["uri"], "text": name}]}),
            _ if self.era == Era::Session => return request.error(200, -32601, "Method not found"),
            _ => return request.error(404, -32601, "Method not found"),
        };
        request.result(in_era(self.era, result))
    }

    fn listen(&self, request: &Request, greeting: Option<Value>) -> Reply {
        let (live, reply) = Live::open(request, self.era);
        greeting.into_iter().for_each(|message| live.send(message));
        self.listeners.lock().unwrap().push(live);
        reply
    }
}

fn capabilities() -> Value {
    json!({
        "tools": {"listChanged": true},
        "prompts": {"listChanged": true},
        "resources": {"listChanged": true, "subscribe": true},
        "completions": {},
        "logging": {},
    })
}

pub(super) fn era_of(request: &Request) -> Era {
    if request.header("MCP-Protocol-Version") == Some(STATELESS_VERSION) {
        Era::Stateless
    } else {
        Era::Session
    }
}

/// `result` with the members that the stateless era requires, unless it has its own.
fn in_era(era: Era, mut result: Value) -> Value {
    if era == Era::Stateless {
        let members = result.as_object_mut().expect("a result");
        members.entry("resultType").or_insert(json!("complete"));
        if !["content", "messages", "completion", "inputRequests"]
            .iter()
            .any(|key| members.contains_key(*key))
        {
            members.entry("ttlMs").or_insert(json!(60_000));
            members.entry("cacheScope").or_insert(json!("private"));
        }
    }
    result
}

/// The backend's end of an event stream.
#[derive(Clone)]
pub(super) struct Live {
    pub(super) request: Request,
    era: Era,
    /// `None` ends the stream.
    pieces: mpsc::UnboundedSender<Option<Bytes>>,
}

impl Live {
    fn open(request: &Request, era: Era) -> (Self, Reply) {
        let (pieces, mut receiver) = mpsc::unbounded_channel();
        // A stream that the test has let go of stays open, like a call that is still running.
        let sent = stream::poll_fn(move |context| receiver.poll_recv(context)).chain(stream::pending());
        let body = sent.scan((), |(), piece| future::ready(piece));
        (Self { request: request.clone(), era, pieces }, Reply::events().chunks(body))
    }

    /// Whether the router still holds the connection.
    pub(super) fn is_open(&self) -> bool {
        !self.pieces.is_closed()
    }

    pub(super) async fn wait_until_closed(&self) {
        eventually("the router to close the backend's stream", async || !self.is_open()).await;
    }

    pub(super) fn write(&self, text: &str) {
        // Like any server, it writes into the void once the other side has left.
        let _ = self.pieces.send(Some(text.to_owned().into()));
    }

    pub(super) fn send(&self, message: impl Display) {
        self.write(&format!("event: message\ndata: {message}\n\n"));
    }

    pub(super) fn progress(&self, progress: u32) {
        let token = &self.request.json()["params"]["_meta"]["progressToken"];
        self.send(notification(
            "notifications/progress",
            json!({"progressToken": token, "progress": progress}),
        ));
    }

    pub(super) fn log(&self, level: &str) {
        self.send(notification("notifications/message", json!({"level": level, "data": "a line"})));
    }

    pub(super) fn ask(&self, id: &Value, method: &str, params: Value) {
        self.send(json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params}));
    }

    /// Answers the call with one text, and ends the stream.
    pub(super) fn finish(&self, text: &str) {
        self.send(self.request.answer(in_era(self.era, said(text))));
        self.end();
    }

    pub(super) fn end(&self) {
        let _ = self.pieces.send(None);
    }
}
