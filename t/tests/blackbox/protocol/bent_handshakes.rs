//! Handshakes and sessions as real servers bend them.

use mcp_router_tests::{Gate, Reply, Request};
use serde_json::json;

use super::Era::{Session, Stateless};
use super::{Peer, Router, notification, tool};

/// Asserts that clients of both eras can call a session backend that answers `method` like this.
async fn assert_usable(method: &str, reply: fn(&Request) -> Reply) {
    let peer = Peer::new("a", Session);
    peer.intercept_method(method, reply);
    let router = Router::over(&[&peer]).await;

    for client in [Session, Stateless] {
        assert_eq!(router.client(client).await.run("a_whoami").await.text(), "a");
    }
    assert_eq!(peer.count("initialize"), 2);
}

fn welcome(request: &Request) -> String {
    request.answer(json!({"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": {}}))
}

#[tokio::test]
async fn a_notification_may_be_accepted_with_any_success() {
    let replies: [fn(&Request) -> Reply; 6] = [
        |_| Reply::status(200),
        |_| Reply::head(204),
        |_| Reply::json(200, "{}"),
        |_| Reply::json(200, "null"),
        |_| Reply::body(202, "text/plain", "Accepted"),
        |_| Reply::events().chunk(": open\n\n").hang(),
    ];
    for reply in replies {
        assert_usable("notifications/initialized", reply).await;
    }
}

#[tokio::test]
async fn a_backend_may_not_know_the_initialized_notification() {
    assert_usable("notifications/initialized", |request| request.error(200, -32601, "Method not found"))
        .await;
    assert_usable("notifications/initialized", |request| request.error(400, -32600, "id is required")).await;
}

#[tokio::test]
async fn initialize_may_be_answered_late_on_a_stream_that_stays_open() {
    assert_usable("initialize", |request| {
        let log = notification("notifications/message", json!({"level": "info", "data": "starting"}));
        let head = Reply::events().header("mcp-session-id", "only");
        head.chunk("id: 0\ndata:\n\n").event(log).event(welcome(request)).hang()
    })
    .await;
}

#[tokio::test]
async fn initialize_may_leave_out_capabilities_that_the_backend_has() {
    assert_usable("initialize", |request| {
        request
            .result(json!({"protocolVersion": "2025-11-25", "capabilities": {}}))
            .header("Mcp-Session-Id", "only")
    })
    .await;
}

#[tokio::test]
async fn a_session_id_may_be_long_and_hold_any_visible_character() {
    let id: String = ('!'..='~').cycle().take(1500).collect();
    let peer = Peer::new("a", Session);
    let given = id.clone();
    peer.intercept_method("initialize", move |request| {
        Reply::json(200, welcome(request)).header("Mcp-Session-Id", &given)
    });
    let router = Router::over(&[&peer]).await;

    assert_eq!(router.client(Session).await.run("a_whoami").await.text(), "a");
    assert_eq!(peer.last("tools/call").session(), Some(id.as_str()));
}

#[tokio::test]
async fn a_backend_may_refuse_a_version_instead_of_offering_its_own() {
    let peer = Peer::new("a", Session);
    peer.intercept(|request| {
        let asked = request.json()["params"]["protocolVersion"].take();
        let data = json!({"supported": ["2025-03-26"], "requested": asked});
        let error = json!({"code": -32602, "message": "Unsupported protocol version", "data": data});
        (request.rpc_method() == "initialize" && asked != "2025-03-26")
            .then(|| Reply::json(200, json!({"jsonrpc": "2.0", "id": request.json()["id"], "error": error})))
    });
    let router = Router::over(&[&peer]).await;

    assert_eq!(router.client(Stateless).await.run("a_whoami").await.text(), "a");
    assert_eq!(peer.last("tools/call").header("MCP-Protocol-Version"), Some("2025-03-26"));
}

#[tokio::test]
async fn a_lost_session_may_be_reported_with_400() {
    let reports: [fn(&Request) -> Reply; 3] = [
        |request| request.error(400, -32000, "Bad Request: No valid session ID provided"),
        |request| request.error(400, -32000, "Bad Request: Unknown Mcp-Session-Id header"),
        |_| Reply::body(400, "text/plain", "Invalid or missing session ID"),
    ];
    for report in reports {
        let peer = Peer::new("a", Session);
        let router = Router::over(&[&peer]).await;
        router.allow_log("mcp_router:*session");
        let caller = router.client(Session).await;
        caller.run("a_whoami").await.text();

        peer.intercept(move |request| (request.session() == Some("a-1")).then(|| report(request)));

        assert_eq!(caller.run("a_whoami").await.text(), "a");
        assert_eq!(peer.last("tools/call").session(), Some("a-2"));
    }
}

#[tokio::test]
async fn a_backend_may_ping_before_it_lists() {
    let peer = Peer::new("a", Session);
    let answered = Gate::new();
    peer.intercept(move |request| match request.rpc_method().as_str() {
        "tools/list" => {
            let ping = json!({"jsonrpc": "2.0", "id": 1, "method": "ping"});
            Some(
                Reply::events()
                    .event(ping)
                    .wait(&answered)
                    .event(request.answer(json!({"tools": [tool("x")]}))),
            )
        }
        "" if request.id() == Some("1") => {
            answered.open();
            None
        }
        _ => None,
    });
    let router = Router::over(&[&peer]).await;

    assert_eq!(router.client(Session).await.tool_names().await, ["a_x"]);
}

#[tokio::test]
async fn a_redirect_is_named_and_not_followed() {
    let peer = Peer::new("a", Session);
    let elsewhere = format!("{}/", peer.url());
    let router = Router::over(&[&peer]).await;
    router.expect_log("[error]*mcp_router:*/_a*307");
    let caller = router.client(Session).await;
    caller.tool_names().await;
    peer.intercept(move |_| Some(Reply::status(307).header("Location", &elsewhere)));

    let response = caller.run("a_whoami").await;

    assert!(response.assert_error(200, -32603).contains("307"));
    assert_eq!((response.header("Location"), peer.count("tools/call")), (None, 1));
}

#[tokio::test]
async fn a_backend_may_lack_a_list_that_its_capabilities_promise() {
    let (a, b) = (Peer::new("a", Session), Peer::new("b", Stateless));
    for (peer, status) in [(&a, 200), (&b, 404)] {
        peer.intercept_method("resources/templates/list", move |request| {
            request.error(status, -32601, "Method not found")
        });
    }
    let router = Router::over(&[&a, &b]).await;
    let caller = router.client(Session).await;

    let result = caller.request("resources/templates/list", json!({})).await.result();

    assert!(
        result["resourceTemplates"] == json!([]) && result["_meta"]["mcp-router/unavailable"].is_null(),
        "{result}"
    );
    assert_eq!(
        caller.request("resources/read", json!({"uri": "note://b/readme"})).await.listed("contents", "text"),
        ["b"]
    );
}
