//! A session backend asks in the middle of a call, and the answer comes as a request of its own.

use mcp_router_tests::{Client, Gate, Reply, Response};
use serde_json::{Value, json};

use super::Era::{Session, Stateless};
use super::router::site;
use super::{Peer, Router, notification, said};

fn capabilities() -> Value {
    json!({"sampling": {}, "elicitation": {"form": {}, "url": {}}, "roots": {"listChanged": true}})
}

pub(super) async fn reply(client: &Client, question: &Value, result: Value) -> Response {
    client.send(&json!({"jsonrpc": "2.0", "id": question["id"], "result": result})).await
}

#[tokio::test]
async fn sampling_elicitation_and_roots_make_the_round_trip() {
    let peer = Peer::new("a", Session);
    let router = Router::over(&[&peer]).await;
    let caller = router.client_with(Session, capabilities()).await;
    let (mut stream, call) = peer.start_call(&caller).await;
    let exchanges = [
        ("sampling/createMessage", json!({"messages": [], "maxTokens": 9}), json!({"role": "assistant"})),
        (
            "elicitation/create",
            json!({"message": "Who?", "requestedSchema": {}}),
            json!({"action": "decline"}),
        ),
        ("roots/list", json!({}), json!({"roots": [{"uri": "file:///home"}]})),
    ];

    for (id, (method, params, result)) in exchanges.into_iter().enumerate() {
        peer.take_requests();
        call.ask(&json!(id), method, params.clone());
        let question = stream.next_message().await;
        assert_eq!((&question["method"], &question["params"]), (&json!(method), &params));

        assert_eq!(reply(&caller, &question, result.clone()).await.status, 202);
        let answer = peer.wait_for_answer().await;
        assert_eq!(answer.json(), json!({"jsonrpc": "2.0", "id": id, "result": result}));
        assert_eq!(answer.session(), call.request.session());
    }
    call.finish("done");
    assert_eq!(stream.finish().await.text(), "done");
}

#[tokio::test]
async fn an_error_is_an_answer_too() {
    let peer = Peer::new("a", Session);
    let router = Router::over(&[&peer]).await;
    let caller = router.client_with(Session, capabilities()).await;
    let (mut stream, call) = peer.start_call(&caller).await;
    call.ask(&json!("q"), "roots/list", json!({}));
    let error = json!({"code": -1, "message": "The user said no"});

    caller.send(&json!({"jsonrpc": "2.0", "id": stream.next_message().await["id"], "error": error})).await;

    assert_eq!(peer.wait_for_answer().await.json(), json!({"jsonrpc": "2.0", "id": "q", "error": error}));
}

#[tokio::test]
async fn backends_that_use_the_same_id_each_get_their_own_answer() {
    let peers = [Peer::new("a", Session), Peer::new("b", Session), Peer::new("c", Session)];
    let ids = [json!(1), json!(1), json!("1")];
    let router = Router::over(&peers.each_ref()).await;
    let caller = router.client_with(Session, capabilities()).await;

    let mut asked = Vec::new();
    for (peer, id) in peers.iter().zip(&ids) {
        let (mut stream, call) = peer.start_call(&caller).await;
        call.ask(id, "roots/list", json!({}));
        asked.push((stream.next_message().await, stream));
    }
    for (peer, (question, _)) in peers.iter().zip(&asked).rev() {
        reply(&caller, question, json!({"for": peer.name()})).await;
    }

    for (peer, id) in peers.iter().zip(&ids) {
        let answer = peer.wait_for_answer().await.json();
        assert_eq!((&answer["id"], &answer["result"]["for"]), (id, &json!(peer.name())));
    }
}

#[tokio::test]
async fn a_backends_ping_is_answered_with_its_own_id() {
    let peer = Peer::new("a", Session);
    let router = Router::over(&[&peer]).await;
    let caller = router.client(Session).await;
    let (mut stream, call) = peer.start_call(&caller).await;

    call.send(json!({"jsonrpc": "2.0", "id": 1, "method": "ping"}));
    call.progress(2);

    // The router may answer for the client, or let it answer.
    let next = stream.next_message().await;
    if next["method"] == "ping" {
        reply(&caller, &next, json!({})).await;
    }
    assert_eq!(peer.wait_for_answer().await.json(), json!({"jsonrpc": "2.0", "id": 1, "result": {}}));
}

#[tokio::test]
async fn the_answer_may_arrive_at_another_worker() {
    let peer = Peer::new("a", Session);
    let router = Router::start(Router::config(&[&peer], "").workers(2)).await;
    let caller = router.client_with(Session, capabilities()).await;
    let [here, there] = router.at_both_workers(&caller);
    let (mut stream, call) = peer.start_call(&here).await;

    call.ask(&json!(1), "roots/list", json!({}));
    reply(&there, &stream.next_message().await, json!({"roots": []})).await;

    assert_eq!(peer.wait_for_answer().await.json()["id"], 1);
}

#[tokio::test]
async fn the_answer_may_arrive_at_another_node_and_carries_the_users_credential() {
    let peer = Peer::new("a", Session);
    let gateway = site(&[&peer]).brokered("/a", &peer).start().await;
    gateway.registry.connect("alice", "/a", "alices-token");
    let other_node = gateway.another_node().await;
    let caller = gateway.client("alice").with_capabilities(capabilities()).connect().await;
    let (mut stream, call) = peer.start_call(&caller).await;
    call.ask(&json!(0), "roots/list", json!({}));
    let question = stream.next_message().await;

    let response = reply(&caller.at(other_node.endpoint("dev")), &question, json!({"roots": []})).await;

    assert_eq!(response.status, 202, "{response:?}");
    let answer = peer.wait_for_answer().await;
    assert_eq!((answer.id(), answer.session()), (Some("0"), call.request.session()));
    assert_eq!(answer.header("Authorization"), Some("Bearer alices-token"));
}

#[tokio::test]
async fn the_answer_may_arrive_after_a_reload() {
    let peer = Peer::new("a", Session);
    let router = Router::over(&[&peer]).await;
    let caller = router.client_with(Session, capabilities()).await;
    let (mut stream, call) = peer.start_call(&caller).await;
    call.ask(&json!(0), "roots/list", json!({}));
    let question = stream.next_message().await;

    router.reload().await;
    reply(&caller, &question, json!({"roots": []})).await;

    assert_eq!(peer.wait_for_answer().await.id(), Some("0"));
    call.finish("done");
    assert_eq!(stream.finish().await.text(), "done");
}

#[tokio::test]
async fn only_the_session_that_was_asked_can_answer() {
    let peer = Peer::new("a", Session);
    let router = Router::over(&[&peer]).await;
    router.allow_refusals();
    let caller = router.client_with(Session, capabilities()).await;
    let (mut stream, call) = peer.start_call(&caller).await;
    call.ask(&json!(0), "roots/list", json!({}));
    let question = stream.next_message().await;

    for stranger in [router.user("bob").connect().await, router.client(Session).await] {
        stranger.run("a_whoami").await.text();
        reply(&stranger, &question, json!({"from": "a stranger"})).await;
    }
    reply(&caller, &json!({"id": 0}), json!({"from": "a guessed id"})).await;
    reply(&caller, &question, json!({"from": "alice"})).await;

    peer.wait_for_answer().await;
    let senders: Vec<_> =
        peer.answers().iter().map(|answer| answer.json()["result"]["from"].take()).collect();
    assert_eq!(senders, ["alice"]);
}

#[tokio::test]
async fn a_withdrawn_question_is_named_by_the_id_that_the_client_saw() {
    let peer = Peer::new("a", Session);
    let router = Router::over(&[&peer]).await;
    let (mut stream, call) = peer.start_call(&router.client_with(Session, capabilities()).await).await;

    call.ask(&json!(0), "roots/list", json!({}));
    call.send(notification("notifications/cancelled", json!({"requestId": 0, "reason": "too slow"})));

    let id = stream.next_message().await["id"].take();
    let expected = notification("notifications/cancelled", json!({"requestId": id, "reason": "too slow"}));
    assert_eq!(stream.next_message().await, expected);
}

#[tokio::test]
async fn changed_roots_are_announced_to_every_open_backend() {
    let peers = [Peer::new("a", Session), Peer::new("b", Session)];
    let router = Router::over(&peers.each_ref()).await;
    let caller = router.client_with(Session, capabilities()).await;
    caller.tool_names().await;

    caller.notify("notifications/roots/list_changed", json!({})).await;

    for peer in &peers {
        peer.wait_for("notifications/roots/list_changed", 1).await;
        assert_eq!(
            peer.last("notifications/roots/list_changed").session(),
            peer.last("tools/list").session()
        );
    }
}

#[tokio::test]
async fn the_router_answers_for_a_stateless_client_so_that_the_backend_does_not_wait() {
    let peer = Peer::new("a", Session);
    let router = Router::over(&[&peer]).await;
    let (stream, call) = peer.start_call(&router.client_with(Stateless, capabilities()).await).await;

    call.ask(&json!("p"), "ping", json!({}));
    assert_eq!(peer.wait_for_answer().await.json(), json!({"jsonrpc": "2.0", "id": "p", "result": {}}));
    peer.take_requests();
    call.ask(&json!(2), "roots/list", json!({}));
    let refusal = peer.wait_for_answer().await.json();
    assert!(refusal["id"] == 2 && refusal["error"]["code"].is_i64(), "{refusal}");
    call.finish("done");

    let response = stream.finish().await;
    assert_eq!((response.text().as_str(), response.messages().len()), ("done", 2), "{response:?}");
}

#[tokio::test]
async fn the_router_answers_for_a_client_that_takes_no_stream() {
    let peer = Peer::new("a", Session);
    let question = json!({"jsonrpc": "2.0", "id": 0, "method": "roots/list"});
    let answered = Gate::new();
    let gate = answered.clone();
    peer.intercept_method("tools/call", move |request| {
        Reply::events().event(&question).wait(&gate).event(request.answer(said("done")))
    });
    let router = Router::over(&[&peer]).await;
    let caller = router.client_with(Session, capabilities()).await.with_header("Accept", "application/json");

    let (response, ()) = tokio::join!(caller.run("a_whoami"), async {
        assert!(peer.wait_for_answer().await.json()["error"].is_object());
        answered.open();
    });

    assert_eq!(response.text(), "done");
}

#[tokio::test]
async fn a_backends_long_session_id_neither_shows_in_a_question_nor_blocks_the_answer() {
    let session = "backend-session-".repeat(90);
    let peer = Peer::new("a", Session);
    let given = session.clone();
    peer.intercept_method("initialize", move |request| {
        request.initialized().header("Mcp-Session-Id", &given)
    });
    let router = Router::over(&[&peer]).await;
    let caller = router.client_with(Session, capabilities()).await;
    let (mut stream, call) = peer.start_call(&caller).await;
    let id = json!("\"é\n.:/");

    call.ask(&id, "roots/list", json!({}));
    let question = stream.next_message().await;
    let response = reply(&caller, &question, json!({"roots": []})).await;

    assert!(!question.to_string().contains("backend-session"), "{question}");
    assert_eq!(response.status, 202, "{response:?}");
    let answer = peer.wait_for_answer().await;
    assert_eq!((&answer.json()["id"], answer.session()), (&id, Some(session.as_str())));
}
