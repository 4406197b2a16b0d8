//! A session client's GET stream, over backends of either era.

use mcp_router_tests::{Reply, eventually};
use serde_json::json;

use super::Era::{self, Session};
use super::questions::reply;
use super::{Peer, Router, tool};

const UPDATED: &str = "notifications/resources/updated";
const TOOLS_CHANGED: &str = "notifications/tools/list_changed";

in_each_era!(
    changes_of_every_list_arrive_from_every_backend,
    a_changed_list_is_fetched_anew_by_every_worker,
    a_subscription_made_before_the_stream_brings_updates,
    a_subscription_made_at_any_worker_joins_the_open_stream,
    updates_stop_after_unsubscribing,
    leaving_closes_the_backends_streams,
    a_backend_stream_that_ends_is_opened_again,
);

async fn changes_of_every_list_arrive_from_every_backend(backend: Era) {
    let peers = [Peer::new("a", Session), Peer::new("b", backend)];
    let router = Router::over(&peers.each_ref()).await;
    let mut stream = router.client(Session).await.get().await;
    assert!(stream.status == 200 && stream.is_event_stream(), "{:?}", *stream);
    assert_eq!(stream.header("X-Accel-Buffering"), Some("no"));

    for peer in &peers {
        peer.wait_for_listeners(1).await;
        for list in ["tools", "prompts", "resources"] {
            let method = format!("notifications/{list}/list_changed");
            peer.announce(&method, json!({}));
            let message = stream.next_message().await;
            assert_eq!(message["method"], method);
            assert!(!message.to_string().contains("subscriptionId"), "{message}");
        }
    }
}

async fn a_changed_list_is_fetched_anew_by_every_worker(backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::start(Router::config(&[&peer], "").workers(2)).await;
    let caller = router.client(Session).await;
    let assert_listed_everywhere = async |names: &[&str]| {
        for caller in router.at_each_worker(&caller) {
            assert_eq!(caller.tool_names().await, names);
        }
    };
    assert_listed_everywhere(&["a_whoami", "a_live"]).await;
    let mut stream = caller.get().await;
    peer.wait_for_listeners(1).await;

    peer.answer("tools/list", json!({"tools": [tool("new")]}));
    peer.announce(TOOLS_CHANGED, json!({}));

    assert_eq!(stream.next_message().await["method"], TOOLS_CHANGED);
    assert_listed_everywhere(&["a_new"]).await;
    assert_eq!(caller.run("a_new").await.text(), "a");
}

async fn a_subscription_made_before_the_stream_brings_updates(backend: Era) {
    let (a, b) = (Peer::new("a", backend), Peer::new("b", backend));
    let router = Router::over(&[&a, &b]).await;
    let caller = router.client(Session).await;
    let resource = json!({"uri": "note://b/readme"});

    caller.request("resources/subscribe", resource.clone()).await.result();
    let mut stream = caller.get().await;
    b.wait_for_subscription("note://b/readme").await;
    b.announce(UPDATED, resource.clone());

    assert_eq!(stream.next_message().await["params"]["uri"], resource["uri"]);
    assert!(!a.requests().iter().any(|request| request.contains("note://b/readme")));
}

async fn a_subscription_made_at_any_worker_joins_the_open_stream(backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::start(Router::config(&[&peer], "").workers(2)).await;
    let callers = router.at_both_workers(&router.client(Session).await);
    let mut stream = callers[0].get().await;
    peer.wait_for_listeners(1).await;

    for (page, caller) in (100..).zip(&callers) {
        let uri = format!("note://a/pages/{page}");
        caller.request("resources/subscribe", json!({"uri": uri})).await.result();
        peer.wait_for_subscription(&uri).await;
        peer.wait_for_listeners(1).await;
        peer.announce(UPDATED, json!({"uri": uri}));

        assert_eq!(stream.next_message().await["params"]["uri"], uri);
    }
}

async fn updates_stop_after_unsubscribing(backend: Era) {
    const URI: &str = "note://a/readme";
    let peer = Peer::new("a", backend);
    let router = Router::over(&[&peer]).await;
    let caller = router.client(Session).await;
    caller.request("resources/subscribe", json!({"uri": URI})).await.result();
    let _stream = caller.get().await;
    peer.wait_for_subscription(URI).await;

    caller.request("resources/unsubscribe", json!({"uri": URI})).await.result();

    eventually("the backend to lose the subscription", async || match backend {
        Session => peer.received("resources/unsubscribe").iter().any(|request| request.contains(URI)),
        Era::Stateless => matches!(&peer.listeners()[..], [only] if !only.request.contains(URI)),
    })
    .await;
}

async fn leaving_closes_the_backends_streams(backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::over(&[&peer]).await;
    let caller = router.client(Session).await;
    let stream = caller.get().await;
    peer.wait_for_listeners(1).await;

    drop(stream);

    peer.wait_for_listeners(0).await;
    assert_eq!(caller.run("a_whoami").await.text(), "a");
}

async fn a_backend_stream_that_ends_is_opened_again(backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::over(&[&peer]).await;
    let caller = router.client(Session).await;
    let mut stream = caller.get().await;
    peer.wait_for_listeners(1).await;

    let first = peer.listeners().remove(0);
    first.end();
    first.wait_until_closed().await;
    peer.wait_for_listeners(1).await;
    peer.announce(TOOLS_CHANGED, json!({}));

    assert_eq!(stream.next_message().await["method"], TOOLS_CHANGED);
}

#[tokio::test]
async fn a_backend_that_offers_no_stream_is_asked_once() {
    let refusals: [fn() -> Reply; 3] =
        [|| Reply::status(405), || Reply::status(404), || Reply::json(200, json!({"status": "up"}))];
    for refusal in refusals {
        let (mute, talker) = (Peer::new("mute", Session), Peer::new("talker", Session));
        mute.intercept(move |request| (request.method == "GET").then(refusal));
        let router = Router::over(&[&mute, &talker]).await;
        let caller = router.client(Session).await;
        let mut stream = caller.get().await;
        eventually("the refused GET", async || !mute.with_http_method("GET").is_empty()).await;

        // A stream that is opened again shows that the router has had time for a retry.
        talker.wait_for_listeners(1).await;
        let first = talker.listeners().remove(0);
        first.end();
        first.wait_until_closed().await;
        talker.wait_for_listeners(1).await;
        talker.announce(TOOLS_CHANGED, json!({}));

        assert_eq!(stream.next_message().await["method"], TOOLS_CHANGED);
        assert_eq!(caller.run("mute_whoami").await.text(), "mute");
        assert_eq!((mute.with_http_method("GET").len(), mute.count("initialize")), (1, 1));
    }
}

#[tokio::test]
async fn questions_and_logs_travel_on_it_too() {
    let peer = Peer::new("a", Session);
    let router = Router::over(&[&peer]).await;
    let caller = router.client_with(Session, json!({"roots": {}})).await;
    let mut stream = caller.get().await;
    peer.wait_for_listeners(1).await;
    let backend_end = peer.listeners().remove(0);

    backend_end.log("info");
    backend_end.ask(&json!(0), "roots/list", json!({}));

    assert_eq!(stream.next_message().await["method"], "notifications/message");
    reply(&caller, &stream.next_message().await, json!({"roots": []})).await;
    let answer = peer.wait_for_answer().await;
    assert_eq!((answer.id(), answer.session()), (Some("0"), backend_end.request.session()));
}

#[tokio::test]
async fn it_needs_the_callers_own_session() {
    let peer = Peer::new("a", Session);
    let router = Router::over(&[&peer]).await;
    router.allow_refusals();
    let alice = router.client(Session).await;

    assert!([400, 405].contains(&router.user("alice").get().await.status));
    assert_eq!(router.user("bob").with_session(alice.session_id()).get().await.status, 404);
    assert!(peer.with_http_method("GET").is_empty());
}

#[tokio::test]
async fn it_ends_cleanly_on_a_reload_so_that_the_old_worker_can_exit() {
    let peer = Peer::new("a", Session);
    let router = Router::over(&[&peer]).await;
    let caller = router.client(Session).await;
    let stream = caller.get().await;
    peer.wait_for_listeners(1).await;

    router.reload().await;

    assert!(!stream.finish().await.aborted);
    assert_eq!(caller.get().await.status, 200);
}

#[tokio::test]
async fn with_listening_off_there_is_no_stream_and_no_subscription() {
    let peer = Peer::new("a", Session);
    let router = Router::start(Router::config(&[&peer], "mcp_listen off;")).await;
    router.allow_refusals();
    let caller = router.client(Session).await;

    assert_eq!(caller.get().await.status, 405);
    caller.request("resources/subscribe", json!({"uri": "note://a/readme"})).await.assert_error(200, -32601);
}

#[tokio::test]
async fn a_quiet_stream_is_kept_alive_with_comments() {
    let peer = Peer::new("a", Session);
    let router = Router::over(&[&peer]).await;
    let mut stream = router.client(Session).await.get().await;

    // A first comment may only be there to flush the headers.
    while stream.body_text().lines().filter(|line| line.starts_with(':')).count() < 2 {
        assert!(stream.read().await, "the stream ended: {:?}", *stream);
    }

    assert!(stream.events.is_empty(), "{:?}", *stream);
}
