//! A stateless client's `subscriptions/listen`, over backends of either era.

use mcp_router_tests::{Client, Reply, Stream};
use serde_json::{Value, json};

use super::Era::{self, Session, Stateless};
use super::{Peer, Router, reserved, tool};

const UPDATED: &str = "notifications/resources/updated";
const TOOLS_CHANGED: &str = "notifications/tools/list_changed";
const PROMPTS_CHANGED: &str = "notifications/prompts/list_changed";

in_each_era!(
    backends_merge_under_one_acknowledgement_and_id,
    only_what_was_asked_for_arrives,
    a_resource_is_watched_at_its_own_backend,
    a_changed_list_is_fetched_anew,
    two_listeners_of_one_caller_both_hear,
    leaving_closes_the_backends_streams,
);

/// Listens under the id `mine`, and returns the stream with the filter that was acknowledged.
async fn listen(client: &Client, filter: Value) -> (Stream, Value) {
    let mut message = client.message("subscriptions/listen", json!({"notifications": filter}));
    message["id"] = json!("mine");
    let mut stream = client.begin_message(&message).await;
    let mut params = expect(&mut stream, "notifications/subscriptions/acknowledged").await;
    (stream, params["notifications"].take())
}

/// Asserts the method and the tag of the next message, and returns its params.
async fn expect(stream: &mut Stream, method: &str) -> Value {
    let mut message = stream.next_message().await;
    assert_eq!(message["method"], method, "{message}");
    assert_eq!(message["params"]["_meta"][reserved("subscriptionId")], "mine", "{message}");
    message["params"].take()
}

async fn backends_merge_under_one_acknowledgement_and_id(backend: Era) {
    let peers = [Peer::new("a", Stateless), Peer::new("b", backend)];
    let router = Router::over(&peers.each_ref()).await;
    let filter = json!({"toolsListChanged": true, "promptsListChanged": true, "resourcesListChanged": true});

    let (mut stream, honoured) = listen(&router.client(Stateless).await, filter.clone()).await;

    assert_eq!(honoured, filter);
    // No waiting: a change right after the acknowledgement must not be lost.
    for peer in &peers {
        for list in ["tools", "prompts", "resources"] {
            let method = format!("notifications/{list}/list_changed");
            peer.announce(&method, json!({}));
            expect(&mut stream, &method).await;
        }
    }
}

async fn only_what_was_asked_for_arrives(backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::over(&[&peer]).await;
    let filter = json!({"promptsListChanged": true, "toolsListChanged": false, "unknownKind": true});
    let (mut stream, honoured) = listen(&router.client(Stateless).await, filter).await;
    peer.wait_for_listeners(1).await;

    peer.announce(TOOLS_CHANGED, json!({}));
    peer.announce(UPDATED, json!({"uri": "note://a/readme"}));
    peer.announce("notifications/message", json!({"level": "error", "data": "a line"}));
    if backend == Session {
        peer.listeners()[0].ask(&json!(1), "ping", json!({}));
    }
    peer.announce(PROMPTS_CHANGED, json!({}));

    assert_eq!(honoured, json!({"promptsListChanged": true}));
    expect(&mut stream, PROMPTS_CHANGED).await;
}

async fn a_resource_is_watched_at_its_own_backend(backend: Era) {
    let (a, b) = (Peer::new("a", backend), Peer::new("b", backend));
    let router = Router::over(&[&a, &b]).await;
    let filter = json!({"resourceSubscriptions": ["note://b/readme", "note://nobody/readme"]});

    let (mut stream, honoured) = listen(&router.client(Stateless).await, filter).await;
    b.wait_for_subscription("note://b/readme").await;
    b.announce(UPDATED, json!({"uri": "note://b/readme"}));

    assert_eq!(honoured, json!({"resourceSubscriptions": ["note://b/readme"]}));
    assert_eq!(expect(&mut stream, UPDATED).await["uri"], "note://b/readme");
    assert!(!a.requests().iter().any(|request| request.contains("note://b/readme")));
}

async fn a_changed_list_is_fetched_anew(backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::over(&[&peer]).await;
    let caller = router.client(Stateless).await;
    caller.tool_names().await;
    let (mut stream, _) = listen(&caller, json!({"toolsListChanged": true})).await;
    peer.wait_for_listeners(1).await;

    peer.answer("tools/list", json!({"tools": [tool("new")]}));
    peer.announce(TOOLS_CHANGED, json!({}));

    expect(&mut stream, TOOLS_CHANGED).await;
    assert_eq!(caller.tool_names().await, ["a_new"]);
}

/// A session backend sends each message on one stream of a session, and the SDKs refuse a second stream.
async fn two_listeners_of_one_caller_both_hear(backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::over(&[&peer]).await;
    let caller = router.client(Stateless).await;
    let (mut first, _) = listen(&caller, json!({"toolsListChanged": true})).await;
    let (mut second, _) = listen(&caller, json!({"toolsListChanged": true})).await;

    peer.announce(TOOLS_CHANGED, json!({}));

    expect(&mut first, TOOLS_CHANGED).await;
    expect(&mut second, TOOLS_CHANGED).await;
    if let (Session, [one, other]) = (backend, &peer.listeners()[..]) {
        assert_ne!(one.request.session(), other.request.session());
    }
}

async fn leaving_closes_the_backends_streams(backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::over(&[&peer]).await;
    let caller = router.client(Stateless).await;
    let (stream, _) = listen(&caller, json!({"toolsListChanged": true})).await;
    peer.wait_for_listeners(1).await;

    drop(stream);

    peer.wait_for_listeners(0).await;
    assert_eq!(caller.run("a_whoami").await.text(), "a");
}

#[tokio::test]
async fn backends_that_cannot_listen_do_not_spoil_the_stream() {
    let (old, new, able) =
        (Peer::new("old", Session), Peer::new("new", Stateless), Peer::new("able", Stateless));
    old.intercept(|request| (request.method == "GET").then(|| Reply::status(405)));
    new.intercept_method("subscriptions/listen", |request| request.error(404, -32601, "Method not found"));
    let router = Router::over(&[&old, &new, &able]).await;

    let (mut stream, _) = listen(&router.client(Stateless).await, json!({"toolsListChanged": true})).await;
    able.announce(TOOLS_CHANGED, json!({}));

    expect(&mut stream, TOOLS_CHANGED).await;
}

#[tokio::test]
async fn the_router_ends_a_subscription_with_a_cancellation_and_a_result() {
    let peer = Peer::new("a", Stateless);
    let timed = Router::start(Router::config(&[&peer], "mcp_session_timeout 1s;")).await;
    let reloaded = Router::over(&[&peer]).await;
    let filter = json!({"toolsListChanged": true});
    let streams = [
        listen(&timed.client(Stateless).await, filter.clone()).await.0,
        listen(&reloaded.client(Stateless).await, filter).await.0,
    ];

    reloaded.reload().await;

    for stream in streams {
        let response = stream.finish().await;
        let result = response.result();
        assert_eq!(
            (&result["resultType"], &result["_meta"][reserved("subscriptionId")]),
            (&json!("complete"), &json!("mine"))
        );
        let notice =
            response.messages().into_iter().find(|message| message["method"] == "notifications/cancelled");
        assert_eq!(notice.expect("a cancellation")["params"]["requestId"], "mine");
    }
}

#[tokio::test]
async fn with_listening_off_the_method_does_not_exist() {
    let peer = Peer::new("a", Stateless);
    let router = Router::start(Router::config(&[&peer], "mcp_listen off;")).await;
    router.allow_refusals();
    let params = json!({"notifications": {"toolsListChanged": true}});

    router.client(Stateless).await.request("subscriptions/listen", params).await.assert_error(404, -32601);
}
