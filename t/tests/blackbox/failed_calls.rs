//! A backend that fails a call: the client gets one answer, and the call has run at most once.

use mcp_router_tests::{Backend, Gate, Location, Mock, Reply, Request, Script, Site, line};
use serde_json::json;

/// Past what the router holds back, so that the reply has begun to leave.
fn start_of_a_large_answer(request: &Request) -> String {
    let answer = request.answer(json!({"content": [{"type": "text", "text": "x".repeat(300_000)}]}));
    answer[..answer.len() - 100].to_owned()
}

#[tokio::test]
async fn an_http_error_becomes_a_json_rpc_error_and_the_call_is_not_repeated() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    let alice = gateway.session("alice").await;

    for status in [302, 400, 401, 403, 405, 413, 429, 500, 502, 503] {
        gateway.expect_log(&format!("{}*{status}", line::FAULT));
        backend.intercept_method("tools/call", move |_| {
            Reply::body(status, "text/html", "<h1>private detail</h1>").header("WWW-Authenticate", "Basic")
        });
        backend.take_requests();

        let response = alice.run("echo").await;

        assert!(response.assert_error(200, -32603).contains(&status.to_string()), "{response:?}");
        assert_eq!(response.header("WWW-Authenticate"), None);
        assert_eq!(backend.count("tools/call"), 1, "after {status}");
    }
    assert!(!gateway.log().contains("private detail"));
    backend.behave();
    assert_eq!(alice.run("whoami").await.text(), "a");
    assert_eq!(backend.count("initialize"), 0, "the backend's session was given up");
}

#[tokio::test]
async fn a_reply_that_is_no_answer_becomes_one_error() {
    let replies: [Script; 10] = [
        |_| Reply::raw().close(),
        |_| Reply::raw().reset(),
        |_| Reply::raw().send("not HTTP\r\n\r\n").close(),
        |_| Reply::status(202),
        |_| Reply::body(200, "text/html", "<html>Sign in</html>"),
        |_| Reply::json(200, "{}"),
        |_| Reply::json(200, r#"{"jsonrpc":"2.0","id":"another","result":{}}"#),
        |_| Reply::events().chunk(": nothing\n\n"),
        |request| Reply::events().chunk(format!("data: {}", &request.answer("{}")[..25])).close(),
        |request| {
            let head =
                Reply::head(200).header("Content-Type", "application/json").header("Content-Length", 500);
            head.send(request.answer(r#"{"content":["#)).close()
        },
    ];
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    gateway.expect_log(line::FAULT);
    gateway.allow_log(line::UPSTREAM);
    let alice = gateway.session("alice").await;

    for (case, reply) in replies.into_iter().enumerate() {
        // The failing call travels on the connection that this one leaves open, which nginx would retry.
        backend.behave();
        assert_eq!(alice.run("whoami").await.text(), "a");
        backend.take_requests();
        backend.intercept_method("tools/call", reply);

        let response = alice.run("echo").await;

        assert_eq!(response.answer()["error"]["code"], -32603, "case {case}: {response:?}");
        assert_eq!((response.status, backend.count("tools/call")), (200, 1), "case {case}");
    }
}

#[tokio::test]
async fn a_backend_that_is_down_gives_an_error_and_works_once_it_is_back() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    gateway.expect_log(&format!("{}*/_vs_backend_main", line::FAULT));
    gateway.allow_log(line::UPSTREAM);
    let alice = gateway.session("alice").await;

    backend.stop().await;
    alice.run("whoami").await.assert_error(200, -32603);

    backend.resume();
    assert_eq!(alice.run("whoami").await.text(), "a");
}

#[tokio::test]
async fn a_call_that_outlasts_the_read_timeout_runs_once() {
    let backend = Mock::mcp(|_| Reply::raw().hang());
    let location = Location::new("/a", &backend.url()).with("proxy_read_timeout 3s;");
    let gateway = Site::at(location).start().await;
    gateway.expect_log(line::FAULT);
    gateway.expect_log("upstream timed out");

    gateway.session("alice").await.run("echo").await.assert_error(200, -32603);

    assert_eq!(backend.count("tools/call"), 1);
}

#[tokio::test]
async fn a_stream_that_dies_after_progress_ends_with_an_error_event() {
    let seen = Gate::new();
    let gate = seen.clone();
    let backend = Mock::mcp(move |_| {
        let params = json!({"progressToken": 1, "progress": 1});
        let progress = json!({"jsonrpc": "2.0", "method": "notifications/progress", "params": params});
        Reply::events().event(progress).wait(&gate).close()
    });
    let gateway = Site::over(&backend).start().await;
    gateway.expect_log(line::FAULT);
    gateway.allow_log(line::UPSTREAM);
    let alice = gateway.session("alice").await;

    let call = alice.message("tools/call", json!({"name": "echo", "_meta": {"progressToken": 1}}));
    let mut stream = alice.begin_message(&call).await;
    assert_eq!(stream.next_message().await["method"], "notifications/progress");
    seen.open();

    let response = stream.finish().await;
    response.assert_error(200, -32603);
    assert_eq!(response.answer()["id"], call["id"]);
    assert_eq!(backend.count("tools/call"), 1);
}

#[tokio::test]
async fn a_large_event_that_is_cut_is_followed_by_an_error_event() {
    let backend = Mock::mcp(|request| {
        Reply::events().chunk(format!("data: {}", start_of_a_large_answer(request))).close()
    });
    let gateway = Site::over(&backend).start().await;
    gateway.expect_log(line::FAULT);
    gateway.allow_log(line::UPSTREAM);

    gateway.session("alice").await.run("echo").await.assert_error(200, -32603);
}

#[tokio::test]
async fn a_json_body_that_has_begun_to_leave_is_aborted_when_it_is_cut() {
    let begun = Gate::new();
    let gate = begun.clone();
    let backend = Mock::mcp(move |request| {
        let reply = Reply::chunked(200).header("Content-Type", "application/json");
        reply.chunk(start_of_a_large_answer(request)).wait(&gate).close()
    });
    let gateway = Site::over(&backend).start().await;
    gateway.expect_log(line::FAULT);
    gateway.allow_log(line::UPSTREAM);

    let stream = gateway.session("alice").await.begin("tools/call", json!({"name": "echo"})).await;
    begun.open();

    let response = stream.finish().await;
    assert!(response.aborted, "a cut body passed for whole: {response:?}");
}
