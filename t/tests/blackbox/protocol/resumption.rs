//! A session backend may close a call's stream once it has named an event, and deliver the rest on a GET.

use mcp_router_tests::{Reply, Request};
use serde_json::json;

use super::Era::{self, Session};
use super::{Peer, Router, said, tool};

in_each_era!(
    the_result_is_fetched_after_priming,
    a_stream_may_be_resumed_many_times,
    a_refused_resumption_is_one_error
);

fn primed(event_id: &str) -> Reply {
    Reply::events().chunk(format!("id: {event_id}\nretry: 10\ndata: \n\n"))
}

/// Primes each request for `method` with the event id `first`, and leaves each GET to `resume`, which gets the
/// request that is being continued and the `Last-Event-ID`.
fn polling(method: &'static str, resume: impl Fn(&Request, &str) -> Reply + Send + 'static) -> Peer {
    let peer = Peer::new("a", Session);
    let mut pending = None;
    peer.intercept(move |request| {
        if request.rpc_method() == method {
            pending = Some(request.clone());
            return Some(primed("first"));
        }
        let continued = pending.as_ref().filter(|continued| continued.session() == request.session())?;
        Some(resume(continued, request.header("Last-Event-ID")?))
    });
    peer
}

fn last_event_ids(peer: &Peer) -> Vec<String> {
    peer.with_http_method("GET").iter().map(|get| get.header_values("Last-Event-ID").concat()).collect()
}

async fn the_result_is_fetched_after_priming(client: Era) {
    // The stream of a GET has no reason to end after the result.
    let peer = polling("tools/call", |call, _| {
        Reply::events().chunk(format!("id: second\ndata: {}\n\n", call.answer(said("late")))).hang()
    });
    let router = Router::over(&[&peer]).await;

    let response = router.client(client).await.run("a_whoami").await;

    assert_eq!(response.text(), "late");
    assert_eq!((last_event_ids(&peer), peer.count("tools/call")), (vec!["first".to_owned()], 1));
    // The client could not resume from a backend's id.
    assert!(response.events.iter().all(|event| event.id.is_none()), "{response:?}");
}

async fn a_stream_may_be_resumed_many_times(client: Era) {
    let peer = polling("tools/call", |call, after| match after {
        "first" => primed("second"),
        "second" => primed("third").close(),
        _ => Reply::events().event(call.answer(said("late"))),
    });
    let router = Router::over(&[&peer]).await;
    router.allow_log("upstream prematurely closed");

    assert_eq!(router.client(client).await.run("a_whoami").await.text(), "late");
    assert_eq!(last_event_ids(&peer), ["first", "second", "third"]);
}

async fn a_refused_resumption_is_one_error(client: Era) {
    for status in [404, 405] {
        let peer = polling("tools/call", move |_, _| Reply::status(status));
        let router = Router::over(&[&peer]).await;
        router.allow_failures();

        router.client(client).await.run("a_whoami").await.assert_error(200, -32603);
        // Here 404 doesn't show that the call never ran.
        assert_eq!(peer.count("tools/call"), 1, "after {status}");
    }
}

#[tokio::test]
async fn a_list_is_resumed_too() {
    let peer =
        polling("tools/list", |list, _| Reply::events().event(list.answer(json!({"tools": [tool("late")]}))));
    let router = Router::over(&[&peer]).await;

    assert_eq!(router.client(Session).await.tool_names().await, ["a_late"]);
}

#[tokio::test]
async fn a_listening_stream_is_resumed_where_it_broke_off() {
    let peer = Peer::new("a", Session);
    let router = Router::over(&[&peer]).await;
    let _stream = router.client(Session).await.get().await;
    peer.wait_for_listeners(1).await;

    let first = peer.listeners().remove(0);
    first.write("id: 41\nretry: 10\ndata:\n\n");
    first.end();
    first.wait_until_closed().await;

    peer.wait_for_listeners(1).await;
    assert_eq!(last_event_ids(&peer), ["", "41"]);
}
