//! Each era's own status and code for each fault.

use mcp_router_tests::Reply;
use serde_json::{Value, json};

use super::Era::{self, Session, Stateless};
use super::{Peer, Router, STATELESS_VERSION, notification, reserved};

in_each_pair!(
    a_missing_resource_has_the_code_of_the_clients_era,
    a_backends_own_error_keeps_its_code_message_and_data,
    a_backends_404_does_not_end_the_clients_session,
    a_backends_challenge_is_not_relayed,
    a_stream_that_ends_without_a_result_gets_one_error,
);
in_each_era!(
    unknown_names_are_invalid_params,
    an_unknown_method_is_not_found,
    a_batch_is_refused,
    any_notification_is_accepted,
    only_listed_origins_are_served,
);

async fn unknown_names_are_invalid_params(client: Era) {
    let peer = Peer::new("a", client);
    let router = Router::over(&[&peer]).await;
    router.allow_refusals();
    let caller = router.client(client).await;

    caller.run("nothing").await.assert_error(200, -32602);
    caller.request("prompts/get", json!({"name": "nothing"})).await.assert_error(200, -32602);
    caller.request("tools/list", json!({"cursor": "never given"})).await.assert_error(200, -32602);
    assert_eq!(peer.count("tools/call") + peer.count("prompts/get"), 0);
}

async fn an_unknown_method_is_not_found(client: Era) {
    let peer = Peer::new("a", client);
    let router = Router::over(&[&peer]).await;
    router.allow_refusals();
    let caller = router.client(client).await;

    let (status, methods) = match client {
        Session => (200, &["no/such", "subscriptions/listen"][..]),
        Stateless => (
            404,
            &[
                "no/such",
                "initialize",
                "ping",
                "logging/setLevel",
                "resources/subscribe",
                "resources/unsubscribe",
            ][..],
        ),
    };
    for method in methods {
        caller.request(method, json!({})).await.assert_error(status, -32601);
    }
}

async fn a_batch_is_refused(client: Era) {
    let peer = Peer::new("a", client);
    let router = Router::over(&[&peer]).await;
    router.allow_refusals();
    let caller = client.ready(router.user("alice").with_version("2025-03-26")).await;

    let batch = json!([caller.message("tools/call", json!({"name": "a_whoami"}))]);
    caller.post(batch.to_string()).await.assert_error(400, -32600);
    assert_eq!(peer.count("tools/call"), 0);
}

async fn any_notification_is_accepted(client: Era) {
    let peer = Peer::new("a", client);
    let router = Router::over(&[&peer]).await;
    let caller = router.client(client).await;

    for method in ["notifications/cancelled", "notifications/roots/list_changed", "notifications/no_such"] {
        let params = caller.message(method, json!({"requestId": 99}))["params"].take();
        let response = caller.send(&notification(method, params)).await;
        assert_eq!((response.status, response.body.len()), (202, 0), "{method}: {response:?}");
    }
}

async fn only_listed_origins_are_served(client: Era) {
    let peer = Peer::new("a", client);
    let directives = "mcp_allow_origin https://app.example.test http://localhost:*;";
    let router = Router::start(Router::config(&[&peer], directives)).await;
    router.allow_refusals();
    let caller = router.client(client).await;

    // The router's own origin is among them: a page on a rebound name sends a matching `Host`.
    let own = router.url("");
    for origin in [
        "null",
        "http://app.example.test",
        "https://app.example.test.example",
        "http://localhost.test:1",
        &own,
    ] {
        let page = caller.with_header("Origin", origin);
        page.run("a_whoami").await.assert_refused(403);
        assert_eq!(page.get().await.status, 403, "GET from {origin}");
        assert_eq!(page.delete().await.status, 403, "DELETE from {origin}");
    }
    assert_eq!(peer.count("tools/call"), 0);
    for origin in ["https://app.example.test", "http://localhost:6274"] {
        assert_eq!(caller.with_header("Origin", origin).run("a_whoami").await.text(), "a");
    }
}

async fn a_missing_resource_has_the_code_of_the_clients_era(client: Era, backend: Era) {
    let code_in = |era| if era == Session { -32002 } else { -32602 };
    let peer = Peer::new("a", backend);
    // The Python SDK sends the stateless era's code with 400.
    let status = if backend == Session { 200 } else { 400 };
    peer.intercept_method("resources/read", move |request| {
        let data = json!({"uri": request.json()["params"]["uri"]});
        let error = json!({"code": code_in(backend), "message": "Resource not found", "data": data});
        Reply::json(status, json!({"jsonrpc": "2.0", "id": request.json()["id"], "error": error}))
    });
    let router = Router::over(&[&peer]).await;
    router.allow_refusals();
    let caller = router.client(client).await;

    for uri in ["note://a/pages/404", "note://nobody/readme"] {
        let error = caller.request("resources/read", json!({"uri": uri})).await.answer()["error"].take();
        assert_eq!((&error["code"], &error["data"]["uri"]), (&json!(code_in(client)), &json!(uri)));
    }
}

async fn a_backends_own_error_keeps_its_code_message_and_data(client: Era, backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::over(&[&peer]).await;
    let caller = router.client(client).await;

    for status in [200, 400] {
        let error = json!({"code": -32602, "message": "b must be even", "data": {"argument": "b"}});
        let sent = error.clone();
        peer.intercept_method("tools/call", move |request| {
            Reply::json(status, json!({"jsonrpc": "2.0", "id": request.json()["id"], "error": sent}))
        });
        let response = caller.run("a_whoami").await;
        assert_eq!(response.answer()["error"], error);
        // The SDKs of the session era don't read the body of an HTTP error.
        assert!(client == Stateless || response.status == 200, "{response:?}");
    }
    assert_eq!(peer.count("tools/call"), 2);
}

async fn a_backends_404_does_not_end_the_clients_session(client: Era, backend: Era) {
    let peer = Peer::new("a", backend);
    peer.intercept_method("tools/call", |_| Reply::body(404, "text/html", "<h1>Not Found</h1>"));
    let router = Router::over(&[&peer]).await;
    router.allow_log("mcp_router:");
    let caller = router.client(client).await;

    caller.run("a_whoami").await.assert_error(200, -32603);
    peer.behave();
    assert_eq!(caller.run("a_whoami").await.text(), "a");
}

async fn a_backends_challenge_is_not_relayed(client: Era, backend: Era) {
    let peer = Peer::new("a", backend);
    peer.intercept_method("tools/call", |_| Reply::status(401).header("WWW-Authenticate", "Bearer realm=a"));
    let router = Router::over(&[&peer]).await;
    router.allow_failures();

    let response = router.client(client).await.run("a_whoami").await;

    response.assert_error(200, -32603);
    assert_eq!(response.header("WWW-Authenticate"), None);
}

async fn a_stream_that_ends_without_a_result_gets_one_error(client: Era, backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::over(&[&peer]).await;
    router.allow_failures();
    let (stream, call) = peer.start_call(&router.client(client).await).await;

    call.end();

    let response = stream.finish().await;
    response.assert_error(200, -32603);
    assert_eq!(response.answer()["id"], 7);
    assert_eq!(peer.count("tools/call"), 1);
}

#[tokio::test]
async fn a_missing_session_is_400_and_an_unknown_one_404() {
    let peer = Peer::new("a", Session);
    let router = Router::over(&[&peer]).await;
    router.allow_refusals();

    router.user("alice").list_tools().await.assert_refused(400);
    router.user("alice").with_session("unknown").list_tools().await.assert_refused(404);
}

#[tokio::test]
async fn a_stateless_request_ignores_a_session_id() {
    let peer = Peer::new("a", Stateless);
    let router = Router::over(&[&peer]).await;

    let response = router.client(Stateless).await.with_session("unknown").run("a_whoami").await;

    assert_eq!(response.text(), "a");
    assert_eq!(response.header("Mcp-Session-Id"), None);
    assert_eq!(peer.last("tools/call").session(), None);
}

#[tokio::test]
async fn the_stateless_era_has_no_get_or_delete() {
    let peer = Peer::new("a", Stateless);
    let router = Router::over(&[&peer]).await;
    let caller = router.client(Stateless).await;

    for response in [caller.get().await.finish().await, caller.delete().await] {
        assert_eq!(response.status, 405);
        assert!(response.header("Allow").is_some_and(|methods| methods.contains("POST")), "{response:?}");
    }
}

#[tokio::test]
async fn a_stateless_request_is_checked_for_meta_then_headers_then_version_then_method() {
    let peer = Peer::new("a", Stateless);
    let router = Router::over(&[&peer]).await;
    router.allow_refusals();
    let (version, capabilities) = (reserved("protocolVersion"), reserved("clientCapabilities"));
    let send = async |header: &str, meta: Value| {
        let caller = router.client(Stateless).await.with_header("MCP-Protocol-Version", header);
        let message = json!({"jsonrpc": "2.0", "id": "mine", "method": "no/such", "params": {"_meta": meta}});
        let response = caller.send(&message).await;
        assert_eq!(response.answer()["id"], "mine");
        response
    };

    let future = json!({&version: "2099-01-01", &capabilities: {}});
    for incomplete in
        [json!({}), json!({&version: "2099-01-01"}), json!({&version: STATELESS_VERSION, &capabilities: []})]
    {
        send(STATELESS_VERSION, incomplete).await.assert_error(400, -32602);
    }
    send(STATELESS_VERSION, future.clone()).await.assert_error(400, -32020);
    let unsupported = send("2099-01-01", future).await;
    unsupported.assert_error(400, -32022);
    let data = &unsupported.answer()["error"]["data"];
    assert_eq!(data["requested"], "2099-01-01");
    assert!(data["supported"].as_array().unwrap().contains(&json!(STATELESS_VERSION)));
    send(STATELESS_VERSION, json!({&version: STATELESS_VERSION, &capabilities: {}}))
        .await
        .assert_error(404, -32601);
}

#[tokio::test]
async fn a_missing_capability_is_400_also_when_the_backend_streams_it() {
    let peer = Peer::new("a", Stateless);
    let router = Router::over(&[&peer]).await;
    let caller = router.client(Stateless).await;

    for streamed in [false, true] {
        peer.intercept_method("tools/call", move |request| {
            let error =
                json!({"code": -32021, "message": "no", "data": {"requiredCapabilities": {"sampling": {}}}});
            let answer = json!({"jsonrpc": "2.0", "id": request.json()["id"], "error": error});
            if streamed { Reply::events().event(answer) } else { Reply::json(400, answer) }
        });
        let response = caller.run("a_whoami").await;
        response.assert_error(400, -32021);
        assert_eq!(response.answer()["error"]["data"]["requiredCapabilities"], json!({"sampling": {}}));
    }
}
