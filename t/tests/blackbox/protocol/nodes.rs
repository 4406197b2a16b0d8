//! One session on two nodes, whose caches differ until they have asked the store.

use mcp_router_tests::{Client, Gateway, eventually};
use serde_json::json;

use super::Era::Session;
use super::Peer;
use super::questions::reply;
use super::router::site;

const README: &str = "note://a/readme";

async fn start(peer: &Peer, store_parameters: &str) -> (Gateway, Client) {
    let store = format!("/_internal/sessions/ {store_parameters};");
    let edits = [("mcp_listen off;", "mcp_listen on;"), ("/_internal/sessions/;", &store)];
    let gateway = site(&[peer]).edit_registry_conf(&edits).start().await;
    gateway.registry.grant_all_methods("alice");
    let alice = gateway.session("alice").await;
    (gateway, alice)
}

#[tokio::test]
async fn a_change_of_the_profile_keeps_what_another_node_has_changed() {
    let peer = Peer::new("a", Session);
    let (gateway, here) = start(&peer, "").await;
    let other = gateway.another_node().await;
    let there = here.at(other.endpoint("dev"));
    there.request("ping", json!({})).await.result();

    here.request("resources/subscribe", json!({"uri": README})).await.result();
    there.request("logging/setLevel", json!({"level": "error"})).await.result();

    let profile = &gateway.registry.rows()[&format!("{}:mcp-router.v1", here.session_id())].value;
    assert!(profile.contains(README) && profile.contains(r#""log_level":"error""#), "{profile}");
}

#[tokio::test]
async fn calls_and_the_stream_move_to_the_backend_session_that_another_node_stored() {
    let peer = Peer::new("a", Session);
    // As some balancers do.
    let mut cookies = 0..;
    peer.tamper(move |_, reply| reply.header("Set-Cookie", format!("lb={}", cookies.next().unwrap())));
    let (gateway, alice) = start(&peer, "refresh=1s").await;
    alice.request("resources/subscribe", json!({"uri": README})).await.result();
    let _stream = alice.get().await;
    peer.wait_for_listeners(1).await;
    let key = format!("{}:mcp-router.v1/_vs_backend_a", alice.session_id());

    eventually("a call in the other session", async || {
        gateway.registry.edit_rows(|rows| {
            let row = rows.get_mut(&key).unwrap();
            row.value = row.value.replace("a-1", "theirs");
        });
        alice.run("a_whoami").await.text();
        peer.last("tools/call").session() == Some("theirs")
    })
    .await;

    let listened_to =
        || peer.listeners().into_iter().filter_map(|live| live.request.session().map(str::to_owned));
    eventually("the stream to follow", async || listened_to().eq(["theirs"])).await;
    eventually("its subscription", async || peer.last("resources/subscribe").session() == Some("theirs"))
        .await;
}

#[tokio::test]
async fn an_answer_may_reach_a_node_that_still_has_the_lost_backend_session() {
    let peer = Peer::new("a", Session);
    let (gateway, here) = start(&peer, "").await;
    gateway.expect_log("mcp_router: *lost");
    let other = gateway.another_node().await;
    let there = here.at(other.endpoint("dev"));
    for client in [&here, &there] {
        client.run("a_whoami").await.text();
    }
    peer.forget_session("a-1");
    let (mut stream, call) = peer.start_call(&here).await;
    call.ask(&json!(1), "ping", json!({}));

    assert_eq!(reply(&there, &stream.next_message().await, json!({})).await.status, 202);

    assert_eq!(peer.wait_for_answer().await.session(), Some("a-2"));
    call.finish("done");
}
