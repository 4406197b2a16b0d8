//! The link that connects an OAuth backend, in the best form that each client understands.

use mcp_router_tests::{Egress, Gateway, Location};
use serde_json::{Value, json};

use super::Era::{self, Session, Stateless};
use super::Peer;
use super::router::site;

const REFUSAL: &str = "[warn]*mcp_router:";

in_each_era!(
    a_session_client_gets_the_error_that_carries_a_link,
    a_stateless_client_is_asked_for_input_until_it_has_connected,
    a_client_without_url_elicitation_gets_the_link_as_text,
);

async fn gateway(peer: &Peer) -> Gateway {
    let gateway =
        site(&[peer]).location(Location::new("/a", &peer.url()).egress(Egress::OAuth)).start().await;
    gateway.allow_log(REFUSAL);
    gateway
}

fn url_capability() -> Value {
    json!({"elicitation": {"url": {}}})
}

#[track_caller]
fn assert_is_the_link(params: &Value) {
    assert_eq!((&params["mode"], &params["url"]), (&json!("url"), &json!(Egress::CONNECT_URL)));
    assert!(params["message"].is_string(), "{params}");
}

async fn a_session_client_gets_the_error_that_carries_a_link(backend: Era) {
    let peer = Peer::new("a", backend);
    let gateway = gateway(&peer).await;
    let other_node = gateway.another_node().await;
    other_node.allow_log(REFUSAL);
    let caller = gateway.client("alice").with_capabilities(url_capability()).connect().await;

    for node in [&gateway, &other_node] {
        let response = caller.at(node.endpoint("dev")).run("a_whoami").await;
        response.assert_error(200, -32042);
        let elicitation = &response.answer()["error"]["data"]["elicitations"][0];
        assert_is_the_link(elicitation);
        assert!(elicitation["elicitationId"].is_string(), "{elicitation}");
    }
    assert!(peer.requests().is_empty());

    gateway.registry.connect("alice", "/a", "granted");
    assert_eq!(caller.run("a_whoami").await.text(), "a");
}

async fn a_stateless_client_is_asked_for_input_until_it_has_connected(backend: Era) {
    let peer = Peer::new("a", backend);
    let gateway = gateway(&peer).await;
    let caller = gateway.client("alice").with_capabilities(url_capability()).stateless();

    let result = caller.run("a_whoami").await.result();
    assert_eq!(result["resultType"], "input_required");
    let (key, question) = result["inputRequests"].as_object().unwrap().iter().next().unwrap();
    assert_eq!(question["method"], "elicitation/create");
    assert_is_the_link(&question["params"]);
    assert_eq!(question["params"].get("elicitationId"), None);

    // Accepting means that the user will open the link, not that the account is connected.
    let retry = retry_of(&result, key, "accept");
    assert!(caller.request("tools/call", retry.clone()).await.body_text().contains(Egress::CONNECT_URL));
    assert!(peer.requests().is_empty());

    gateway.registry.connect("alice", "/a", "granted");
    assert_eq!(caller.request("tools/call", retry).await.text(), "a");
    let params = peer.last("tools/call").json()["params"].take();
    assert!(params["inputResponses"][key].is_null() && params["requestState"].is_null(), "{params}");
}

fn retry_of(result: &Value, key: &str, action: &str) -> Value {
    let mut params = json!({"name": "a_whoami", "inputResponses": {key: {"action": action}}});
    if let Some(state) = result.get("requestState") {
        params["requestState"] = state.clone();
    }
    params
}

#[tokio::test]
async fn a_user_who_declines_is_not_asked_in_a_loop() {
    let peer = Peer::new("a", Stateless);
    let gateway = gateway(&peer).await;
    let caller = gateway.client("alice").with_capabilities(url_capability()).stateless();
    let result = caller.run("a_whoami").await.result();
    let key = result["inputRequests"].as_object().unwrap().keys().next().unwrap();

    for action in ["decline", "cancel"] {
        let response = caller.request("tools/call", retry_of(&result, key, action)).await;
        assert_eq!(response.result()["resultType"], "complete");
        assert!(response.tool_error().contains(Egress::CONNECT_URL));
    }
    assert!(peer.requests().is_empty());
}

async fn a_client_without_url_elicitation_gets_the_link_as_text(client: Era) {
    let peer = Peer::new("a", Session);
    let gateway = gateway(&peer).await;

    // An empty `elicitation` means forms only.
    for capabilities in [json!({}), json!({"elicitation": {}}), json!({"elicitation": {"form": {}}})] {
        let caller = client.ready(gateway.client("alice").with_capabilities(capabilities)).await;
        let response = caller.run("a_whoami").await;
        assert!(response.tool_error().contains(Egress::CONNECT_URL));
        assert_eq!(response.result()["resultType"] == "complete", client == Stateless);
    }
}
