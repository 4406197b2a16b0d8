//! Backends and services that fail on demand, so that each request has exactly one right answer.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use mcp_router_tests::{Mock, Registry, Reply, Request};
use serde_json::json;

/// The vend fails for this server path, /validate for this user, and the store for that one.
pub(crate) const UNVENDABLE: &str = "/unvendable";
pub(crate) const UNVALIDATED: &str = "unvalidated";
pub(crate) const UNSTORED: &str = "unstored";

const FAULTS: usize = 6;

fn fault(number: usize) -> Reply {
    match number % FAULTS {
        0 => Reply::raw().reset(),
        1 => Reply::raw().close(),
        2 => Reply::raw().send("not HTTP\r\n\r\n").close(),
        3 => Reply::body(503, "text/html", "<h1>Down</h1>"),
        4 => Reply::events().chunk(r#"data: {"jsonrpc":"2.0","res"#).close(),
        _ => Reply::chunked(200)
            .chunk(r#"{"endless":""#)
            .chunks(stream::repeat(Bytes::from(vec![b'x'; 65_536]))),
    }
}

pub(crate) fn spoil_services(registry: &Registry) {
    let spoil = |service: &Mock, is_doomed: fn(&Request) -> bool| {
        let mut faults = (0..).map(fault);
        service.intercept(move |request| is_doomed(request).then(|| faults.next()).flatten());
    };
    spoil(&registry.validate, |request| {
        request.header("Authorization").is_some_and(|token| token.ends_with(UNVALIDATED))
    });
    spoil(&registry.vend, |request| request.text().contains(UNVENDABLE));
    spoil(&registry.store, |request| request.text().contains(UNSTORED));
}

/// Its one tool, `run`, answers with its arguments and the credential that it got. So does its description.
pub(crate) struct Backend {
    pub(crate) mock: Mock,
    ledger: Arc<Ledger>,
}

#[derive(Default)]
struct Ledger {
    /// The credential that opened each session.
    sessions: Mutex<HashMap<String, String>>,
    opened: AtomicUsize,
    /// Each lane numbers its calls, so a number that doesn't rise is a call that ran twice.
    last_calls: Mutex<HashMap<u64, u64>>,
    breaches: Mutex<Vec<String>>,
}

impl Backend {
    pub(crate) fn with_sessions() -> Self {
        Self::serving(Ledger::serve_in_session)
    }

    pub(crate) fn modern() -> Self {
        Self::serving(|ledger, request| match request.rpc_method().as_str() {
            "initialize" => request.error(404, -32601, "no such method"),
            "server/discover" => {
                request.result(json!({"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}}))
            }
            method => ledger.serve(request, method),
        })
    }

    fn serving(serve: fn(&Ledger, &Request) -> Reply) -> Self {
        let ledger = Arc::new(Ledger::default());
        Self { ledger: ledger.clone(), mock: Mock::new(move |request| serve(&ledger, request)) }
    }

    pub(crate) fn assert_no_breach(&self) {
        let breaches = self.ledger.breaches.lock().unwrap();
        assert!(breaches.is_empty(), "{breaches:?}");
    }
}

fn credential(request: &Request) -> &str {
    let vended = request.header("Authorization").and_then(|value| value.strip_prefix("Bearer "));
    vended.or(request.header("X-Credential")).unwrap_or_default()
}

impl Ledger {
    fn serve_in_session(&self, request: &Request) -> Reply {
        let (method, mut sessions) = (request.rpc_method(), self.sessions.lock().unwrap());
        if method == "initialize" {
            let session = self.opened.fetch_add(1, Ordering::Relaxed).to_string();
            sessions.insert(session.clone(), credential(request).into());
            return request.initialized().header("Mcp-Session-Id", session);
        }
        let Some(session) = request.session() else { return request.error(400, -32000, "no session id") };
        match sessions.get(session) {
            None => return request.error(404, -32001, "Session not found"),
            Some(owner) if owner != credential(request) => self.breach("another user's session", request),
            Some(_) => {}
        }
        if request.method == "DELETE" || request.body.windows(8).any(|word| word == b"\"forget\"") {
            sessions.remove(session);
        }
        self.serve(request, &method)
    }

    fn serve(&self, request: &Request, method: &str) -> Reply {
        match method {
            "tools/call" => self.call(request),
            "tools/list" => {
                request.result(json!({"tools": [{"name": "run", "description": credential(request)}]}))
            }
            _ if request.method == "GET" || method == "subscriptions/listen" => Reply::status(405),
            _ => Reply::status(202),
        }
    }

    fn call(&self, request: &Request) -> Reply {
        let params = request.json()["params"].take();
        let arguments = &params["arguments"];
        let number = |name: &str| arguments[name].as_u64();
        if self.last_calls.lock().unwrap().insert(number("lane").unwrap(), number("call").unwrap())
            >= number("call")
        {
            self.breach("a call ran twice", request);
        }
        let answer =
            request.answer(json!({"content": [], "got": arguments, "credential": credential(request)}));
        let progress = || {
            let params = json!({"progressToken": params["_meta"]["progressToken"], "progress": 1});
            Reply::events()
                .event(json!({"jsonrpc": "2.0", "method": "notifications/progress", "params": params}))
        };
        match arguments["then"].as_str() {
            Some("fail") => fault(number("call").unwrap() as usize),
            Some("stream") => progress().event(answer),
            Some("dawdle") => progress().pause(Duration::from_millis(200)).event(answer),
            _ => Reply::json(200, answer),
        }
    }

    fn breach(&self, what: &str, request: &Request) {
        self.breaches.lock().unwrap().push(format!("{what}: {request:?}"));
    }
}
