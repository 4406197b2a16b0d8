//! Listening streams over hours: backends restart, clients reconnect, catalogues change.

use mcp_router_tests::{Client, Config, Location, Mapping, Nginx, Stream, eventually};
use serde_json::{Value, json};

use super::Era::{self, Session, Stateless};
use super::{Peer, Router, notification, reserved, tool};

const UPDATED: &str = "notifications/resources/updated";
const TOOLS_CHANGED: &str = "notifications/tools/list_changed";
const README: &str = "note://a/readme";

in_each_pair!(
    a_backend_that_restarts_is_listened_to_again,
    an_update_names_a_colliding_resource_as_it_was_listed,
    a_backend_outside_the_callers_scopes_is_not_heard,
);
in_each_era!(
    a_forgotten_session_is_renewed_with_its_subscriptions,
    a_backends_goodbye_does_not_end_the_clients_stream,
    an_edited_mapping_is_announced,
    a_change_told_during_a_call_refreshes_the_list,
    a_session_with_two_streams_hears_each_message_once,
);

/// Opens the client's listening stream, for changed tools and for updates of `uris`.
async fn watch(era: Era, client: &Client, uris: &[&str]) -> Stream {
    if era == Session {
        for uri in uris {
            client.request("resources/subscribe", json!({"uri": uri})).await.result();
        }
        return client.get().await;
    }
    let filter = json!({"toolsListChanged": true, "resourceSubscriptions": uris});
    let mut stream = client.begin("subscriptions/listen", json!({"notifications": filter})).await;
    assert_eq!(stream.next_message().await["method"], "notifications/subscriptions/acknowledged");
    stream
}

/// After a gap the router may say that lists have changed, since it can't know.
async fn next_update(stream: &mut Stream) -> Value {
    loop {
        let mut message = stream.next_message().await;
        if !message["method"].as_str().is_some_and(|method| method.ends_with("list_changed")) {
            assert_eq!(message["method"], UPDATED, "{message}");
            return message["params"]["uri"].take();
        }
    }
}

async fn a_backend_that_restarts_is_listened_to_again(client: Era, backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::over(&[&peer]).await;
    router.allow_log("[error]");
    let mut stream = watch(client, &router.client(client).await, &[README]).await;
    peer.wait_for_subscription(README).await;

    peer.stop().await;
    router.wait_for_log("Connection refused").await;
    peer.resume();

    peer.wait_for_subscription(README).await;
    peer.announce(UPDATED, json!({"uri": README}));
    assert_eq!(next_update(&mut stream).await, README);
}

async fn a_forgotten_session_is_renewed_with_its_subscriptions(client: Era) {
    let peer = Peer::new("a", Session);
    let router = Router::over(&[&peer]).await;
    router.allow_log("mcp_router:*session");
    let caller = router.client(client).await;
    // The SDKs' session clients subscribe once their stream is open.
    let mut stream = watch(client, &caller, if client == Session { &[] } else { &[README] }).await;
    if client == Session {
        caller.request("resources/subscribe", json!({"uri": README})).await.result();
    }
    peer.wait_for_subscription(README).await;
    let first = peer.listeners().remove(0);

    peer.take_requests();
    peer.forget_session("a-1");
    first.end();
    first.wait_until_closed().await;

    eventually("a stream and a subscription in one new session", async || {
        let subscriptions = peer.received("resources/subscribe");
        let subscribed = |session| subscriptions.iter().any(|request| request.session() == session);
        peer.listeners().iter().any(|live| subscribed(live.request.session()))
    })
    .await;
    peer.announce(UPDATED, json!({"uri": README}));
    assert_eq!(next_update(&mut stream).await, README);
}

async fn a_backends_goodbye_does_not_end_the_clients_stream(client: Era) {
    let peer = Peer::new("a", Stateless);
    let router = Router::over(&[&peer]).await;
    let mut stream = watch(client, &router.client(client).await, &[README]).await;
    peer.wait_for_subscription(README).await;

    let first = peer.listeners().remove(0);
    let id = first.request.json()["id"].take();
    peer.announce("notifications/cancelled", json!({"requestId": id}));
    first.send(
        first.request.answer(json!({"resultType": "complete", "_meta": {reserved("subscriptionId"): id}})),
    );
    first.end();
    first.wait_until_closed().await;

    peer.wait_for_subscription(README).await;
    peer.announce(UPDATED, json!({"uri": README}));
    assert_eq!(next_update(&mut stream).await, README);
}

async fn an_update_names_a_colliding_resource_as_it_was_listed(client: Era, backend: Era) {
    let (a, b) = (Peer::new("a", backend), Peer::new("b", backend));
    b.answer("resources/list", json!({"resources": [{"uri": README, "name": "readme"}]}));
    let router = Router::over(&[&a, &b]).await;
    router.allow_refusals();
    let caller = router.client(client).await;
    let listed = caller.request("resources/list", json!({})).await.listed("resources", "uri");
    assert_eq!(listed, ["a+note://a/readme", "b+note://a/readme"]);

    let mut stream = watch(client, &caller, &[&listed[1]]).await;
    b.wait_for_subscription(&format!("\"{README}\"")).await;
    b.announce(UPDATED, json!({"uri": README}));

    assert_eq!(next_update(&mut stream).await, listed[1]);
}

async fn a_backend_outside_the_callers_scopes_is_not_heard(client: Era, backend: Era) {
    let (open, closed) = (Peer::new("open", backend), Peer::new("closed", backend));
    let config = Router::config(&[&open], "mcp_scopes read; mcp_import /_closed scopes=admin;").server(
        format!("location /_closed {{ internal; proxy_pass {}; proxy_http_version 1.1; }}", closed.url()),
    );
    let router = Router::start(config).await;
    let mut stream = watch(client, &router.client(client).await, &[]).await;

    open.wait_for_listeners(1).await;
    open.announce(TOOLS_CHANGED, json!({}));

    assert_eq!(stream.next_message().await["method"], TOOLS_CHANGED);
    assert!(closed.requests().is_empty());
}

async fn an_edited_mapping_is_announced(client: Era) {
    let peer = Peer::new("a", client);
    let mapping = Mapping::new().tool("first", "/a", "whoami");
    let config = Config::new()
        .server("location = /mcp { mcp_router dev; mcp_user alice; }")
        .server(Location::new("/a", &peer.url()).to_string())
        .file(&Mapping::path("dev"), mapping.to_string());
    let nginx = Nginx::start(config).await;
    let caller = client.ready(nginx.client_at("/mcp")).await;
    let mut stream = watch(client, &caller, &[]).await;
    peer.wait_for_listeners(1).await;

    nginx.write(&Mapping::path("dev"), mapping.tool("second", "/a", "whoami").to_string());

    assert_eq!(stream.next_message().await["method"], TOOLS_CHANGED);
    assert_eq!(caller.tool_names().await, ["first", "second"]);
}

/// A session backend may put the notice on any stream, and a stateless client has not asked for it there.
async fn a_change_told_during_a_call_refreshes_the_list(client: Era) {
    let peer = Peer::new("a", Session);
    let router = Router::over(&[&peer]).await;
    let caller = router.client(client).await;
    caller.tool_names().await;
    let (stream, call) = peer.start_call(&caller).await;

    peer.answer("tools/list", json!({"tools": [tool("unlocked")]}));
    call.send(notification(TOOLS_CHANGED, json!({})));
    call.finish("done");

    assert_eq!(stream.finish().await.body_text().contains(TOOLS_CHANGED), client == Session);
    assert_eq!(caller.tool_names().await, ["a_unlocked"]);
}

/// A client opens a second stream when it has lost the first without the router's noticing.
async fn a_session_with_two_streams_hears_each_message_once(backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::start(Router::config(&[&peer], "").workers(2)).await;
    let caller = router.client(Session).await;
    let _lost = caller.get().await;
    peer.wait_for_listeners(1).await;
    let first = peer.listeners().remove(0);

    let mut second = caller.get().await;

    first.wait_until_closed().await;
    peer.wait_for_listeners(1).await;
    peer.announce(TOOLS_CHANGED, json!({}));
    assert_eq!(second.next_message().await["method"], TOOLS_CHANGED);
}

#[tokio::test]
async fn listeners_that_come_and_go_leave_no_backend_sessions_behind() {
    let peer = Peer::new("a", Session);
    let router = Router::over(&[&peer]).await;
    let caller = router.client(Stateless).await;

    for _ in 0..3 {
        drop(watch(Stateless, &caller, &[README]).await);
        peer.wait_for_listeners(0).await;
    }

    let open = || peer.count("initialize") - peer.with_http_method("DELETE").len();
    eventually("no session but the caller's shared one", async || open() <= 1).await;
}

/// A peer that has vanished would otherwise pass for a quiet one.
#[tokio::test]
async fn a_quiet_streams_connection_is_probed_within_a_minute() {
    let peer = Peer::new("a", Session);
    let router = Router::over(&[&peer]).await;
    let _stream = router.client(Session).await.get().await;

    // proc_net_tcp(5): the kind of timer, where 02 is keepalive, and its hundredths of a second.
    let is_probed = |socket: &str| {
        let columns: Vec<_> = socket.split_whitespace().collect();
        let time = columns[5].strip_prefix("02:").and_then(|time| u32::from_str_radix(time, 16).ok());
        columns[2].ends_with(&format!(":{:04X}", peer.address().port()))
            && time.is_some_and(|time| time <= 6000)
    };
    let sockets = || std::fs::read_to_string("/proc/net/tcp").unwrap();
    eventually("a keepalive timer", async || sockets().lines().any(is_probed)).await;
}
