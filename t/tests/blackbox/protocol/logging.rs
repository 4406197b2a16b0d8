//! Log messages, and the level that a client chooses.

use mcp_router_tests::{Reply, Request, Response, eventually};
use serde_json::{Value, json};

use super::Era::{self, Session, Stateless};
use super::{Peer, Router, reserved};

in_each_era!(
    a_sessions_level_reaches_backends_that_open_later,
    a_sessions_new_level_reaches_open_backends,
    a_stateless_client_that_names_no_level_gets_no_logs,
    a_stateless_client_that_names_a_level_gets_logs,
);

fn logged_levels(response: &Response) -> Vec<Value> {
    let logs = response.messages().into_iter().filter(|message| message["method"] == "notifications/message");
    logs.map(|mut message| message["params"]["level"].take()).collect()
}

/// The level that was in force for the peer's last call.
fn level_at(peer: &Peer, era: Era) -> Value {
    match era {
        Session => {
            let newest = peer.received("logging/setLevel").pop();
            newest.map(|request| request.json()["params"]["level"].take()).unwrap_or_default()
        }
        Stateless => peer.last("tools/call").json()["params"]["_meta"][reserved("logLevel")].take(),
    }
}

async fn a_sessions_level_reaches_backends_that_open_later(backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::start(Router::config(&[&peer], "").workers(2)).await;
    let caller = router.client(Session).await;

    assert_eq!(caller.request("logging/setLevel", json!({"level": "debug"})).await.result(), json!({}));
    let (stream, call) = peer.start_call(&caller).await;
    call.log("debug");
    call.finish("done");

    assert_eq!(level_at(&peer, backend), "debug");
    assert_eq!(logged_levels(&stream.finish().await), ["debug"]);
}

async fn a_sessions_new_level_reaches_open_backends(backend: Era) {
    let (a, b) = (Peer::new("a", backend), Peer::new("b", backend));
    let router = Router::over(&[&a, &b]).await;
    let caller = router.client(Session).await;
    let call_both = async || (caller.run("a_whoami").await.text(), caller.run("b_whoami").await.text());
    call_both().await;

    caller.request("logging/setLevel", json!({"level": "error"})).await.result();
    call_both().await;

    assert_eq!([level_at(&a, backend), level_at(&b, backend)], ["error"; 2]);
}

async fn a_stateless_client_that_names_no_level_gets_no_logs(backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::over(&[&peer]).await;
    let (stream, call) = peer.start_call(&router.client(Stateless).await).await;

    call.log("emergency");
    call.finish("done");

    let response = stream.finish().await;
    assert_eq!(response.text(), "done");
    assert!(logged_levels(&response).is_empty(), "{response:?}");
}

async fn a_stateless_client_that_names_a_level_gets_logs(backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::over(&[&peer]).await;
    let meta = json!({reserved("logLevel"): "warning"});
    let (stream, call) = peer.start_call_with(&router.client(Stateless).await, meta).await;

    match backend {
        // A shared session has no level of one call's own, so the router must filter.
        Session => call.log("notice"),
        Stateless => assert_eq!(level_at(&peer, backend), "warning"),
    }
    call.log("warning");
    call.log("alert");
    call.finish("done");

    assert_eq!(logged_levels(&stream.finish().await), ["warning", "alert"]);
}

#[tokio::test]
async fn an_unknown_level_is_invalid() {
    let peer = Peer::new("a", Session);
    let router = Router::over(&[&peer]).await;
    router.allow_refusals();

    let response = router.client(Session).await.request("logging/setLevel", json!({"level": "loud"})).await;

    assert_eq!(response.answer()["error"]["code"], -32602);
}

#[tokio::test]
async fn a_backend_without_logging_does_not_fail_the_client() {
    let peer = Peer::new("a", Session);
    peer.intercept_method("logging/setLevel", |request| request.error(200, -32601, "Method not found"));
    let router = Router::over(&[&peer]).await;
    let caller = router.client(Session).await;
    caller.run("a_whoami").await.text();

    assert_eq!(caller.request("logging/setLevel", json!({"level": "info"})).await.result(), json!({}));
    assert_eq!(caller.run("a_whoami").await.text(), "a");
    eventually("the level to be offered", async || peer.count("logging/setLevel") == 1).await;
}

#[tokio::test]
async fn logs_are_relayed_even_where_logging_is_not_offered() {
    let peer = Peer::new("a", Session);
    for (setting, offered) in [("on", true), ("off", false)] {
        let router = Router::start(Router::config(&[&peer], &format!("mcp_offer_logging {setting};"))).await;
        let capabilities = router.user("alice").initialize().await.result()["capabilities"].take();
        assert_eq!(capabilities.get("logging").is_some(), offered);

        let (stream, call) = peer.start_call(&router.client(Session).await).await;
        call.log("info");
        call.finish("done");
        assert_eq!(logged_levels(&stream.finish().await), ["info"]);
    }
}

#[tokio::test]
async fn a_renewed_backend_session_gets_the_level_again_despite_a_rate_limit() {
    let peer = Peer::new("a", Session);
    let router = Router::over(&[&peer]).await;
    router.allow_log("mcp_router:*session");
    let caller = router.client(Session).await;
    caller.run("a_whoami").await.text();
    caller.request("logging/setLevel", json!({"level": "error"})).await.result();

    peer.take_requests();
    let mut limited = Some(Reply::status(429));
    peer.intercept(move |request| match request.session() {
        Some("a-1") => Some(request.error(404, -32001, "Session not found")),
        _ => limited.take_if(|_| request.rpc_method() == "logging/setLevel"),
    });
    caller.run("a_whoami").await.text();

    let sent = peer.received("logging/setLevel");
    assert!(sent.iter().map(Request::session).eq([Some("a-2"); 2]), "{sent:?}");
    assert_eq!(level_at(&peer, Session), "error");
}

#[tokio::test]
async fn a_new_level_applies_to_a_stream_that_is_open() {
    let peer = Peer::new("a", Session);
    let router = Router::over(&[&peer]).await;
    let caller = router.client(Session).await;
    caller.request("logging/setLevel", json!({"level": "error"})).await.result();
    let mut stream = caller.get().await;
    peer.wait_for_listeners(1).await;

    caller.request("logging/setLevel", json!({"level": "info"})).await.result();
    ["debug", "info", "error"].into_iter().for_each(|level| peer.listeners()[0].log(level));

    assert_eq!(stream.next_message().await["params"]["level"], "info");
}
