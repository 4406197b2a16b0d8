//! "Unknown session": the one refusal that proves that a call did not run.

use futures_util::future::join_all;
use mcp_router_tests::{Gate, Mock, Reply, Script, Site, eventually, line};
use serde_json::json;

const LOST: &str = "mcp_router: */_vs_backend_main*lost";

fn rpc_error(status: u16, code: i64, message: &str) -> Reply {
    Reply::json(status, json!({"jsonrpc": "2.0", "id": null, "error": {"code": code, "message": message}}))
}

/// A backend whose every call gives the id of its session.
fn showing_its_session() -> Mock {
    Mock::mcp(|request| request.text_result(request.session().unwrap_or_default()))
}

/// Answers the next `times` requests with this method as a replica that doesn't have the session.
fn miss(backend: &Mock, method: &'static str, times: usize) {
    let mut misses = 0..times;
    backend.intercept(move |request| {
        (request.rpc_method() == method && misses.next().is_some()).then(|| Reply::status(404))
    });
}

#[tokio::test]
async fn every_sdks_spelling_gets_the_backend_a_new_session() {
    let spellings: [(&str, Script); 11] = [
        ("the specification", |_| Reply::status(404)),
        ("Rust", |_| Reply::body(404, "text/plain", "Not Found: Session not found")),
        ("Python", |_| rpc_error(404, -32600, "Session not found")),
        ("Python, once ended", |_| rpc_error(404, -32600, "Not Found: Session has been terminated")),
        ("Python, in its transport", |_| rpc_error(404, -32600, "Not Found: Invalid or expired session ID")),
        ("older Python", |_| Reply::body(400, "text/plain", "Bad Request: No valid session ID provided")),
        ("TypeScript", |_| rpc_error(404, -32001, "Session not found")),
        ("TypeScript, restarted", |_| rpc_error(400, -32000, "Bad Request: Server not initialized")),
        ("TypeScript's examples", |_| rpc_error(400, -32000, "Bad Request: No valid session ID provided")),
        ("the conformance fixture", |request| request.error(400, -32000, "Invalid or missing session ID")),
        ("in pieces", |_| Reply::chunked(400).chunk("Session not").chunk(" found").trickle()),
    ];
    let backend = showing_its_session();
    let gateway = Site::over(&backend).router("mcp_session_retries 1;").start().await;
    gateway.expect_log(LOST);
    let alice = gateway.session("alice").await;
    let mut session = alice.run("echo").await.text();

    for (whose, spelling) in spellings {
        let forgotten = session.clone();
        backend.intercept(move |request| (request.session() == Some(&forgotten)).then(|| spelling(request)));

        let response = alice.run("echo").await;

        assert!(response.answer().get("result").is_some(), "{whose}: {response:?}");
        assert_ne!(std::mem::replace(&mut session, response.text()), session, "{whose}");
    }
}

#[tokio::test]
async fn an_error_that_only_resembles_it_is_not_retried() {
    let lookalikes: [Script; 5] = [
        |request| request.error(400, -32602, "Invalid params: no such project"),
        |request| request.error(200, -32603, "Session not found"),
        |request| {
            request
                .result(json!({"isError": true, "content": [{"type": "text", "text": "Session not found"}]}))
        },
        |_| Reply::body(500, "text/plain", "Session not found"),
        |_| Reply::body(400, "text/plain", "Bad Request"),
    ];
    let backend = showing_its_session();
    let gateway = Site::over(&backend).start().await;
    gateway.expect_log("mcp_router: */_vs_backend_main");
    let alice = gateway.session("alice").await;

    for (case, lookalike) in lookalikes.into_iter().enumerate() {
        backend.intercept_method("tools/call", lookalike);
        alice.run("echo").await.answer();
        assert_eq!((backend.count("tools/call"), backend.count("initialize")), (case + 1, 1));
    }
}

#[tokio::test]
async fn a_404_from_a_backend_without_sessions_is_not_retried() {
    let backend = showing_its_session();
    backend.intercept(|request| match request.rpc_method().as_str() {
        "initialize" => Some(request.initialized()),
        "tools/call" => Some(Reply::status(404)),
        _ => None,
    });
    let gateway = Site::over(&backend).start().await;
    gateway.expect_log(line::FAULT);

    gateway.session("alice").await.run("echo").await.assert_error(200, -32603);

    assert_eq!(backend.count("tools/call"), 1);
}

#[tokio::test]
async fn a_call_is_tried_again_32_times_or_as_configured_before_its_session_is_given_up() {
    for (directive, retries, longer) in
        [("", 32, 48), ("mcp_session_retries 3;", 3, 4), ("mcp_session_retries 0;", 0, 0)]
    {
        let backend = showing_its_session();
        let gateway = Site::over(&backend).router(directive).start().await;
        gateway.expect_log(LOST);
        let alice = gateway.session("alice").await;
        alice.run("echo").await.text();

        // A try that succeeds after a miss shows a balancer, behind which a search goes on for longer.
        for (misses, session) in [(retries + 1, 2), (retries, 2), (longer, 2), (longer + 1, 3)] {
            miss(&backend, "tools/call", misses);
            let found = alice.run("echo").await.text();
            assert_eq!(found, format!("mock-session-{session}"), "{misses} misses, {retries} retries");
            assert_eq!(gateway.log_lines(LOST).len(), session - 1);
        }
    }
}

/// Each call takes the one idle connection that reached its replica, and its search leaves two that didn't.
#[tokio::test]
async fn idle_connections_to_other_replicas_cost_no_session_its_state() {
    let (backend, gate) = (showing_its_session(), Gate::new());
    let gateway = Site::over(&backend).http("mcp_keepalive_timeout 1m;").start().await;
    let alice = gateway.session("alice").await;
    alice.run("echo").await.text();
    let (held, running) = (gate.clone(), json!({"jsonrpc": "2.0", "method": "notifications/other"}));
    backend.intercept_method("tools/call", move |request| match request.connection % 3 {
        0 => Reply::events().event(&running).wait(&held).event(request.answer("{}")),
        _ => Reply::status(404),
    });

    let mut calls = Vec::new();
    for _ in 0..40 {
        calls.push(alice.begin("tools/call", json!({"name": "echo"})).await);
    }
    gate.open();

    for call in calls {
        call.finish().await.result();
    }
    assert_eq!(backend.count("initialize"), 1);
}

/// A closed connection would hold its port for a minute, and a restart of many replicas could take them all.
#[tokio::test]
async fn searches_open_connections_only_behind_a_balancer_and_reset_the_surplus() {
    let backend = showing_its_session();
    let gateway = Site::over(&backend).http("mcp_keepalive_timeout 1m;").start().await;
    gateway.expect_log(LOST);
    let alice = gateway.session("alice").await;
    let call_after = async |misses| {
        miss(&backend, "tools/call", misses);
        alice.run("echo").await.text();
    };

    for _ in 0..5 {
        call_after(33).await;
    }
    assert!(backend.accepted_connections() < 2 * 33, "{} connections", backend.accepted_connections());

    for misses in [1, 49, 49, 49, 49, 49] {
        call_after(misses).await;
    }
    eventually("a reset", async || backend.reset_connections() > 0).await;
}

#[tokio::test]
async fn the_initialized_notification_is_tried_again_too() {
    let backend = showing_its_session();
    miss(&backend, "notifications/initialized", 32);
    let gateway = Site::over(&backend).start().await;

    assert_eq!(gateway.session("alice").await.run("echo").await.text(), "mock-session-1");

    assert_eq!(backend.count("notifications/initialized"), 33);
}

#[tokio::test]
async fn a_backend_that_never_knows_its_sessions_gives_an_error_and_no_404() {
    let backend = showing_its_session();
    miss(&backend, "tools/call", usize::MAX);
    let gateway = Site::over(&backend).start().await;
    gateway.expect_log(line::FAULT);
    gateway.allow_log(LOST);

    gateway.session("alice").await.run("echo").await.assert_error(200, -32603);

    assert!(backend.count("initialize") <= 3, "{} handshakes", backend.count("initialize"));
}

#[tokio::test]
async fn calls_that_lose_their_session_together_open_one_new_one() {
    let backend = showing_its_session();
    let gateway = Site::over(&backend).workers(2).start().await;
    gateway.expect_log(LOST);
    let alice = gateway.session("alice").await;
    alice.run("echo").await.text();

    backend.intercept(|request| (request.session() == Some("mock-session-1")).then(|| Reply::status(404)));

    for response in join_all((0..10).map(|_| alice.run("echo"))).await {
        assert_eq!(response.text(), "mock-session-2");
    }
    assert_eq!(backend.count("initialize"), 2);
}
