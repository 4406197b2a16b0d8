//! Progress, and the stream that carries it.

use mcp_router_tests::Reply;
use serde_json::json;

use super::Era::{self, Session, Stateless};
use super::{Peer, Router, notification, said};

in_each_pair!(
    each_report_arrives_before_the_next_is_sent,
    the_token_comes_back_as_the_client_wrote_it,
    nothing_follows_the_result,
    a_client_that_accepts_only_json_gets_the_result_alone,
    a_client_that_accepts_only_events_gets_them,
);

async fn each_report_arrives_before_the_next_is_sent(client: Era, backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::over(&[&peer]).await;
    let (mut stream, call) = peer.start_call(&router.client(client).await).await;

    for step in 2..=4 {
        call.progress(step);
        let expected =
            notification("notifications/progress", json!({"progressToken": "token", "progress": step}));
        assert_eq!(stream.next_message().await, expected);
    }
    call.finish("done");

    let response = stream.finish().await;
    assert_eq!(response.text(), "done");
    assert_eq!(response.header("X-Accel-Buffering"), Some("no"));
    assert!(response.events.iter().all(|event| event.name.as_deref() == Some("message")), "{response:?}");
}

async fn the_token_comes_back_as_the_client_wrote_it(client: Era, backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::over(&[&peer]).await;
    let caller = router.client(client).await;

    for token in [json!(0), json!("0"), json!(""), json!("\"é\n"), json!(9_007_199_254_740_993_u64)] {
        let (mut stream, call) = peer.start_call_with(&caller, json!({"progressToken": token})).await;
        call.progress(2);
        assert_eq!(stream.next_message().await["params"]["progressToken"], token);
        call.finish("done");
        assert_eq!(stream.finish().await.text(), "done");
    }
}

async fn nothing_follows_the_result(client: Era, backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::over(&[&peer]).await;
    let (stream, call) = peer.start_call(&router.client(client).await).await;

    call.send(call.request.answer(said("done")));
    call.progress(2);
    call.finish("again");

    let response = stream.finish().await;
    assert_eq!(response.text(), "done");
    assert_eq!(response.messages().len(), 2, "{response:?}");
}

async fn a_client_that_accepts_only_json_gets_the_result_alone(client: Era, backend: Era) {
    let peer = Peer::new("a", backend);
    peer.intercept_method("tools/call", |request| {
        let token = &request.json()["params"]["_meta"]["progressToken"];
        let report = notification("notifications/progress", json!({"progressToken": token, "progress": 1}));
        Reply::events().event(report).event(request.answer(said("done")))
    });
    let router = Router::over(&[&peer]).await;
    let caller = client.ready(router.user("alice").with_header("Accept", "application/json")).await;

    let response =
        caller.request("tools/call", json!({"name": "a_whoami", "_meta": {"progressToken": 1}})).await;

    assert_eq!(response.text(), "done");
    assert_eq!(response.header("Content-Type"), Some("application/json"));
    let accepted = peer.last("tools/call").header("Accept").unwrap().to_owned();
    assert!(accepted.contains("application/json") && accepted.contains("text/event-stream"), "{accepted}");
}

async fn a_client_that_accepts_only_events_gets_them(client: Era, backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::over(&[&peer]).await;
    let caller = client.ready(router.user("alice").with_header("Accept", "text/event-stream")).await;

    for response in [caller.list_tools().await, caller.run("a_whoami").await] {
        assert!(response.is_event_stream() && response.result().is_object(), "{response:?}");
    }
}

#[tokio::test]
async fn a_shared_session_does_not_leak_another_calls_progress() {
    let peer = Peer::new("a", Session);
    let router = Router::over(&[&peer]).await;
    let caller = router.client(Stateless).await;
    let (stream, call) = peer.start_call(&caller).await;
    let (_other_stream, other) = peer.start_call(&caller).await;

    let token = &other.request.json()["params"]["_meta"]["progressToken"];
    call.send(notification("notifications/progress", json!({"progressToken": token, "progress": 99})));
    call.finish("done");

    let response = stream.finish().await;
    assert_eq!(response.messages().len(), 2, "{response:?}");
}
