//! A session client cancels with a notification, a stateless one by leaving. Each backend hears it its own way.

use std::time::Duration;

use mcp_router_tests::{Client, Gate, Reply, eventually};
use serde_json::{Value, json};

use super::Era::{self, Session, Stateless};
use super::router::site;
use super::{Live, Peer, Router};

in_each_pair!(only_the_cancelled_call_stops, a_finished_call_is_not_cancelled);
in_each_era!(
    a_cancellation_may_arrive_at_another_worker,
    a_session_client_that_leaves_cancels_nothing,
    a_cancellation_stays_within_its_session,
    leaving_before_the_backend_has_answered_cancels,
    a_cancelled_call_ends_without_a_result,
    a_cancellation_before_the_backend_has_answered_cancels,
);

async fn cancel(client: &Client, id: Value) {
    let response =
        client.notify("notifications/cancelled", json!({"requestId": id, "reason": "bored"})).await;
    assert_eq!(response.status, 202, "{response:?}");
}

fn is_cancelled(peer: &Peer, era: Era, call: &Live) -> bool {
    match era {
        Stateless => !call.is_open(),
        Session => peer.received("notifications/cancelled").iter().any(|notice| {
            notice.session() == call.request.session()
                && notice.json()["params"]["requestId"] == call.request.json()["id"]
        }),
    }
}

pub(super) async fn wait_until_cancelled(peer: &Peer, era: Era, call: &Live) {
    eventually("the backend to hear of the cancellation", async || is_cancelled(peer, era, call)).await;
}

async fn only_the_cancelled_call_stops(client: Era, backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::over(&[&peer]).await;
    let caller = router.client(client).await;
    let (stream, call) = peer.start_call(&caller).await;
    let (other_stream, other) = peer.start_call(&router.client(client).await).await;

    match client {
        Session => cancel(&caller, json!(7)).await,
        Stateless => drop(stream),
    }

    wait_until_cancelled(&peer, backend, &call).await;
    assert!(!is_cancelled(&peer, backend, &other));
    if (client, backend) == (Session, Session) {
        assert_eq!(peer.last("notifications/cancelled").json()["params"]["reason"], "bored");
    }
    other.finish("done");
    assert_eq!(other_stream.finish().await.text(), "done");
}

async fn a_finished_call_is_not_cancelled(client: Era, backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::over(&[&peer]).await;
    let caller = router.client(client).await;
    let (mut stream, call) = peer.start_call(&caller).await;

    call.finish("done");
    assert_eq!(stream.next_message().await["id"], 7);
    drop(stream);

    assert_eq!(caller.run("a_whoami").await.text(), "a");
    assert_eq!(peer.count("notifications/cancelled"), 0);
}

async fn a_cancellation_may_arrive_at_another_worker(backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::start(Router::config(&[&peer], "").workers(2)).await;
    let [here, there] = router.at_both_workers(&router.client(Session).await);
    let (_stream, call) = peer.start_call(&here).await;

    cancel(&there, json!(7)).await;

    wait_until_cancelled(&peer, backend, &call).await;
}

#[tokio::test]
async fn a_cancellation_may_arrive_at_another_node() {
    let (a, b) = (Peer::new("a", Session), Peer::new("b", Session));
    let gateway = site(&[&a, &b]).start().await;
    let other_node = gateway.another_node().await;
    let caller = gateway.session("alice").await;
    caller.run("a_whoami").await.text();
    let (_stream, call) = b.start_call(&caller).await;
    eventually("the backend session to be stored", async || {
        gateway.registry.rows().keys().any(|key| key.ends_with("_vs_backend_b"))
    })
    .await;

    cancel(&caller.at(other_node.endpoint("dev")), json!(7)).await;

    wait_until_cancelled(&b, Session, &call).await;
}

async fn a_session_client_that_leaves_cancels_nothing(backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::over(&[&peer]).await;
    let caller = router.client(Session).await;
    let (stream, call) = peer.start_call(&caller).await;

    drop(stream);
    // Each whole call gives the router time to notice, first the closed socket, then the failed write.
    for step in 2..=4 {
        caller.run("a_whoami").await.text();
        call.progress(step);
    }
    caller.run("a_whoami").await.text();

    assert!(!is_cancelled(&peer, backend, &call));
    call.finish("for nobody");
}

async fn a_cancellation_stays_within_its_session(backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::over(&[&peer]).await;
    let caller = router.client(Session).await;
    let (stream, call) = peer.start_call(&caller).await;

    cancel(&router.user("bob").connect().await, json!(7)).await;
    cancel(&router.client(Session).await, json!(7)).await;
    cancel(&caller, json!("7")).await;
    caller.run("a_whoami").await.text();

    assert!(!is_cancelled(&peer, backend, &call));
    call.finish("done");
    assert_eq!(stream.finish().await.text(), "done");
}

async fn leaving_before_the_backend_has_answered_cancels(backend: Era) {
    let peer = Peer::new("a", backend);
    let never = Gate::new();
    peer.intercept_method("tools/call", move |request| request.text_result("late").after(&never));
    let router = Router::over(&[&peer]).await;
    let caller = router.client(Stateless).await;

    tokio::select! {
        response = caller.run("a_whoami") => panic!("an answer from nowhere: {response:?}"),
        () = peer.wait_for("tools/call", 1) => {}
    }

    let call = peer.last("tools/call");
    if backend == Session {
        peer.wait_for("notifications/cancelled", 1).await;
        assert_eq!(peer.last("notifications/cancelled").json()["params"]["requestId"], call.json()["id"]);
    }
    eventually("the backend's connection to close", async || call.was_abandoned()).await;
}

/// A backend owes no answer to a cancelled call, so the log must stay clean.
async fn a_cancelled_call_ends_without_a_result(backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::over(&[&peer]).await;
    let caller = router.client(Session).await;
    let (stream, call) = peer.start_call(&caller).await;

    cancel(&caller, json!(7)).await;
    wait_until_cancelled(&peer, backend, &call).await;
    call.end();

    let response = stream.finish().await;
    assert!(!response.aborted && !response.body_text().contains("result"), "{response:?}");
}

async fn a_cancellation_before_the_backend_has_answered_cancels(backend: Era) {
    let peer = Peer::new("a", backend);
    let stopped = Gate::new();
    let gate = stopped.clone();
    peer.intercept_method("tools/call", move |request| request.text_result("late").after(&gate));
    let router = Router::over(&[&peer]).await;
    let caller = router.client(Session).await;
    let message = caller.message("tools/call", json!({"name": "a_whoami"}));

    let (response, ()) = tokio::join!(caller.send(&message), async {
        peer.wait_for("tools/call", 1).await;
        cancel(&caller, message["id"].clone()).await;
        eventually("the backend to hear of the cancellation", async || match backend {
            Session => peer.count("notifications/cancelled") == 1,
            Stateless => peer.last("tools/call").was_abandoned(),
        })
        .await;
        stopped.open();
    });

    assert!(response.status < 300 && !response.aborted, "{response:?}");
}

#[tokio::test]
async fn a_call_that_its_cancellation_overtakes_never_runs() {
    let peer = Peer::new("a", Session);
    let gateway = site(&[&peer]).start().await;
    let alice = gateway.session("alice").await;
    alice.run("a_whoami").await.text();
    let (reached, cancelled) = (Gate::new(), Gate::new());
    let mut gates = Some((reached.clone(), cancelled.clone()));
    gateway.registry.validate.tamper(move |_, reply| {
        let Some((reached, cancelled)) = gates.take() else { return reply };
        reached.open();
        Reply::later(async move {
            cancelled.opened().await;
            // The router doesn't look for the cancellation of a call that has hardly waited.
            tokio::time::sleep(Duration::from_millis(20)).await;
            reply
        })
    });
    let message = alice.message("tools/call", json!({"name": "a_whoami"}));

    let (response, ()) = tokio::join!(alice.send(&message), async {
        reached.opened().await;
        cancel(&alice, message["id"].clone()).await;
        cancelled.open();
    });

    response.assert_error(200, -32800);
    assert_eq!(peer.count("tools/call"), 1);
}
