//! A call is sent once, on the session that it belongs to, and not after it was cancelled.

use std::time::Duration;

use mcp_router_tests::{Backend, Gate, Mock};
use serde_json::json;
use tokio::time::sleep;

use super::{client, serve};

#[tokio::test]
async fn a_tools_own_error_about_some_session_does_not_run_it_again() {
    let backend = Backend::modern("a");
    backend.intercept_method("tools/call", |request| request.error(400, -32000, "Browser session expired"));
    let nginx = serve(&[&backend], "mcp_tool whoami /_a;").await;

    client(&nginx, "alice").stateless().run("whoami").await;

    assert_eq!(backend.count("tools/call"), 1);
}

#[tokio::test]
async fn a_404_with_a_long_error_for_the_request_does_not_run_it_again() {
    let backend = Mock::mcp(|request| request.error(404, -32603, &"no such page ".repeat(6000)));
    let nginx = serve(&[&backend], "mcp_tool fetch /_a;").await;

    client(&nginx, "alice").connect().await.run("fetch").await;

    assert_eq!(backend.count("tools/call"), 1);
}

#[tokio::test]
async fn a_call_that_is_cancelled_during_the_handshake_is_not_sent() {
    let (backend, gate) = (Mock::mcp(|request| request.text_result("ran")), Gate::new());
    let held = gate.clone();
    backend.intercept_method("initialize", move |request| {
        request.initialized().header("Mcp-Session-Id", "one").after(&held)
    });
    let nginx = serve(&[&backend], "mcp_tool delete /_a;").await;
    let alice = client(&nginx, "alice").connect().await;
    let call = alice.message("tools/call", json!({"name": "delete"}));

    tokio::join!(alice.send(&call), async {
        backend.wait_for("initialize", 1).await;
        alice.notify("notifications/cancelled", json!({"requestId": call["id"]})).await;
        gate.open();
    });

    assert_eq!(backend.count("tools/call"), 0, "{:?}", backend.methods());
}

#[tokio::test]
async fn a_backend_session_lives_as_long_as_its_client_session() {
    let backend = Backend::stateful("a");
    let nginx = serve(&[&backend], "mcp_tool count /_a; mcp_session_timeout 16s;").await;
    let alice = client(&nginx, "alice").connect().await;
    assert_eq!(alice.run("count").await.text(), "a:1");

    sleep(Duration::from_millis(3000)).await;
    alice.request("ping", json!({})).await.result();
    sleep(Duration::from_millis(13_600)).await;

    assert_eq!(alice.run("count").await.text(), "a:2");
}
