//! "Unknown session": the one refusal that proves that a call did not run.

use futures_util::future::join_all;
use mcp_router_tests::{Reply, Script, Site, line};
use serde_json::json;

use super::{LOST, miss, showing_its_session};

fn rpc_error(status: u16, code: i64, message: &str) -> Reply {
    Reply::json(status, json!({"jsonrpc": "2.0", "id": null, "error": {"code": code, "message": message}}))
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
async fn a_call_is_tried_again_40_times_or_as_configured_before_its_session_is_given_up() {
    for (directive, retries) in [("", 40), ("mcp_session_retries 4;", 5), ("mcp_session_retries 0;", 0)] {
        let backend = showing_its_session();
        let gateway = Site::over(&backend).router(directive).start().await;
        let alice = gateway.session("alice").await;
        alice.run("echo").await.text();

        miss(&backend, "tools/call", retries);
        assert_eq!(alice.run("echo").await.text(), "mock-session-1", "with {retries} retries");
        assert!(gateway.log_lines(LOST).is_empty());

        gateway.expect_log(LOST);
        miss(&backend, "tools/call", retries + 1);
        assert_eq!(alice.run("echo").await.text(), "mock-session-2", "with {retries} retries");
    }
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
