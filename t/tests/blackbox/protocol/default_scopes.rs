//! The registry's default scopes were written for the session era, and name only seven methods.

use mcp_router_tests::Gateway;
use serde_json::{Value, json};

use super::Era::{self, Session, Stateless};
use super::Peer;
use super::cancellation::wait_until_cancelled;
use super::questions::reply;
use super::router::site;

in_each_pair!(lists_and_calls_work, cancellation_works_and_carries_the_credential);
in_each_era!(other_methods_need_their_own_grant, a_foreign_origin_is_refused);

/// The method that /validate was last asked about.
fn presented(gateway: &Gateway) -> Value {
    let request = gateway.registry.validate.requests().pop().expect("a request to /validate");
    serde_json::from_str::<Value>(request.header("X-Body").unwrap()).unwrap()["method"].take()
}

async fn lists_and_calls_work(client: Era, backend: Era) {
    let peer = Peer::new("a", backend);
    let gateway = site(&[&peer]).brokered("/a", &peer).start().await;
    gateway.registry.connect("alice", "/a", "alices-token");
    let caller = client.ready(gateway.client("alice")).await;

    assert_eq!(caller.tool_names().await, ["a_whoami", "a_live"]);
    assert_eq!(caller.run("a_whoami").await.text(), "a");
    assert_eq!(caller.request("resources/list", json!({})).await.listed("resources", "name"), ["readme"]);
    let templates = caller.request("resources/templates/list", json!({})).await;
    assert_eq!(templates.listed("resourceTemplates", "name"), ["page"]);
    for request in peer.requests() {
        assert_eq!(request.header("Authorization"), Some("Bearer alices-token"), "{request:?}");
    }
}

async fn cancellation_works_and_carries_the_credential(client: Era, backend: Era) {
    let peer = Peer::new("a", backend);
    let gateway = site(&[&peer]).brokered("/a", &peer).start().await;
    gateway.registry.connect("alice", "/a", "alices-token");
    let caller = client.ready(gateway.client("alice")).await;
    let (stream, call) = peer.start_call(&caller).await;

    if client == Session {
        assert_eq!(caller.notify("notifications/cancelled", json!({"requestId": 7})).await.status, 202);
        assert_eq!(presented(&gateway), "ping");
    } else {
        drop(stream);
    }

    wait_until_cancelled(&peer, backend, &call).await;
    for notice in peer.received("notifications/cancelled") {
        assert_eq!(notice.header("Authorization"), Some("Bearer alices-token"));
    }
}

async fn other_methods_need_their_own_grant(client: Era) {
    let peer = Peer::new("a", client);
    let gateway = site(&[&peer]).start().await;
    let caller = client.ready(gateway.client("alice")).await;
    let requests = [
        ("prompts/list", json!({})),
        ("prompts/get", json!({"name": "greet"})),
        ("resources/read", json!({"uri": "note://a/readme"})),
        ("completion/complete", json!({"ref": {"type": "ref/prompt", "name": "greet"}, "argument": {}})),
    ];

    for (method, params) in requests.clone() {
        assert_eq!(caller.request(method, params).await.status, 403, "{method}");
    }
    assert!(peer.requests().is_empty());
    gateway.registry.grant_all_methods("alice");
    for (method, params) in requests {
        assert!(caller.request(method, params).await.result().is_object());
    }
}

async fn a_foreign_origin_is_refused(client: Era) {
    let peer = Peer::new("a", client);
    let gateway = site(&[&peer]).start().await;
    gateway.expect_log("[warn]*mcp_router:*rigin");
    let caller = client.ready(gateway.client("alice")).await;

    caller.with_header("Origin", "https://elsewhere.example.test").run("a_whoami").await.assert_refused(403);
    assert!(peer.requests().is_empty());
}

#[tokio::test]
async fn discovery_takes_the_grant_of_initialize() {
    let peer = Peer::new("a", Stateless);
    let gateway = site(&[&peer]).start().await;
    gateway.registry.edit_account("bob", |account| account.methods.retain(|method| method != "initialize"));
    let discover = async |user| gateway.client(user).stateless().request("server/discover", json!({})).await;

    assert!(discover("alice").await.result()["capabilities"]["tools"].is_object());
    assert_eq!(presented(&gateway), "initialize");
    assert_eq!(discover("bob").await.status, 403);
}

#[tokio::test]
async fn an_answer_takes_the_grant_of_ping() {
    let peer = Peer::new("a", Session);
    let gateway = site(&[&peer]).start().await;
    let caller = gateway.client("alice").with_capabilities(json!({"roots": {}})).connect().await;
    let (mut stream, call) = peer.start_call(&caller).await;
    call.ask(&json!(0), "roots/list", json!({}));

    assert_eq!(reply(&caller, &stream.next_message().await, json!({"roots": []})).await.status, 202);

    assert_eq!(presented(&gateway), "ping");
    assert_eq!(peer.wait_for_answer().await.id(), Some("0"));
}

#[tokio::test]
async fn a_mirrored_header_cannot_stand_in_for_a_forbidden_tool() {
    let peer = Peer::new("a", Stateless);
    let gateway = site(&[&peer]).start().await;
    gateway.allow_log("[warn]*mcp_router:");
    gateway.registry.edit_account("alice", |account| account.tools = vec!["a_live".to_owned()]);
    let caller = gateway.client("alice").stateless();

    assert_eq!(caller.run("a_whoami").await.status, 403);
    assert!([400, 403].contains(&caller.with_header("Mcp-Name", "a_live").run("a_whoami").await.status));
    assert!(peer.requests().is_empty());
}

#[tokio::test]
async fn get_and_delete_are_405_and_the_session_lives_on() {
    let peer = Peer::new("a", Session);
    let gateway = site(&[&peer]).start().await;
    let caller = gateway.session("alice").await;

    assert_eq!(caller.get().await.status, 405);
    assert_eq!(caller.delete().await.status, 405);
    assert_eq!(caller.run("a_whoami").await.text(), "a");
}
