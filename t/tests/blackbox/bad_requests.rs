//! What clients get wrong, and what they merely write unusually.

use http::Method;
use mcp_router_tests::{Backend, Site, line};
use serde_json::json;

#[tokio::test]
async fn a_body_that_is_not_json_is_a_parse_error() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    gateway.expect_log(line::REFUSAL);
    let alice = gateway.session("alice").await;
    let call = r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"echo","arguments":{}}}"#;

    let bodies = [
        Vec::new(),
        b"hello".to_vec(),
        call[..call.len() - 1].into(),
        format!("{call}{call}").into(),
        call.replace("{}", "{,}").into(),
        [&call.as_bytes()[..65], b"\xff", &call.as_bytes()[65..]].concat(),
    ];
    for body in bodies {
        let response = alice.post(body).await;
        response.assert_error(400, -32700);
        assert_eq!(response.answer().get("id"), Some(&json!(null)));
    }
    assert_eq!(backend.accepted_connections(), 0);
}

#[tokio::test]
async fn json_that_is_not_a_request_is_an_invalid_request() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    gateway.expect_log(line::REFUSAL);
    let alice = gateway.session("alice").await;

    let bodies = [
        "1",
        "null",
        r#""tools/list""#,
        "{}",
        r#"{"jsonrpc":"2.0","id":1}"#,
        r#"{"jsonrpc":"2.0","id":1,"method":7}"#,
        r#"{"jsonrpc":"2.0","id":{},"method":"tools/list"}"#,
        r#"{"jsonrpc":"2.0","id":1,"method":"ping","method":"tools/list"}"#,
    ];
    for body in bodies {
        alice.post(body).await.assert_error(400, -32600);
    }
    assert_eq!(backend.accepted_connections(), 0);
}

#[tokio::test]
async fn a_batch_is_refused_by_name() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    gateway.expect_log(&format!("{}*batch", line::REFUSAL));
    let alice = gateway.client("alice").with_version("2025-03-26").connect().await;

    for batch in [json!([]), json!([alice.message("tools/call", json!({"name": "echo"}))])] {
        let message = alice.send(&batch).await.assert_error(400, -32600);
        assert!(message.contains("batch"), "{message}");
    }
    assert_eq!(backend.accepted_connections(), 0);
}

#[tokio::test]
async fn a_call_without_a_usable_name_says_what_is_wrong() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    gateway.expect_log(line::REFUSAL);
    let alice = gateway.session("alice").await;

    for params in
        [json!(null), json!({}), json!([]), json!("echo"), json!({"name": 1}), json!({"name": null})]
    {
        let request = alice.message("tools/call", params);
        let answer = alice.send(&request).await.answer();
        let message = answer["error"]["message"].as_str().unwrap();
        assert!(message.contains("name") || message.contains("params"), "{answer}");
        assert_eq!(answer["id"], request["id"]);
    }
    assert_eq!(backend.accepted_connections(), 0);
}

#[tokio::test]
async fn an_unknown_method_is_method_not_found() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    gateway.expect_log(line::REFUSAL);
    gateway.registry.grant_all_methods("alice");

    let response = gateway.session("alice").await.request("tools/destroy", json!({})).await;

    assert!(response.assert_error(200, -32601).contains("tools/destroy"));
    assert_eq!(backend.accepted_connections(), 0);
}

#[tokio::test]
async fn a_missing_jsonrpc_and_missing_or_null_params_are_accepted() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    let alice = gateway.session("alice").await;

    let call = r#"{"id":1,"method":"tools/call","params":{"name":"whoami"}}"#;
    assert_eq!(alice.post(call).await.text(), "a");
    for list in [r#"{"id":2,"method":"tools/list"}"#, r#"{"id":3,"method":"tools/list","params":null}"#] {
        assert_eq!(alice.post(list).await.listed("tools", "name").len(), 5);
    }
    let bare = gateway.client("alice").post(r#"{"id":4,"method":"initialize","params":null}"#).await;
    assert_eq!(bare.result()["protocolVersion"], "2025-11-25");
}

#[tokio::test]
async fn any_content_type_and_accept_are_served_and_the_backend_gets_proper_ones() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    let alice = gateway.session("alice").await;

    let clients = [
        alice.without_header("Content-Type").without_header("Accept"),
        alice.with_header("Content-Type", "text/plain").with_header("Accept", "text/html"),
        alice.with_header("Content-Type", "application/x-www-form-urlencoded").with_header("Accept", "*/*"),
    ];
    for client in clients {
        assert_eq!(client.run("whoami").await.text(), "a");
        let call = backend.last("tools/call");
        assert_eq!(call.header_values("Content-Type"), ["application/json"]);
        assert_eq!(call.header_values("Accept"), ["application/json, text/event-stream"]);
    }
}

#[tokio::test]
async fn every_http_method_but_post_gets_405() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    let alice = gateway.session("alice").await;

    for method in [Method::GET, Method::DELETE, Method::PUT, Method::HEAD] {
        for client in [&alice, &gateway.client("alice")] {
            let response = client.open(method.clone(), "").await.finish().await;
            assert_eq!((response.status, response.header("Allow")), (405, Some("POST")), "{method}");
        }
    }
    assert_eq!(alice.run("whoami").await.text(), "a");
}
