//! Ending a session.

use mcp_router_tests::{Reply, eventually};

use super::Era::{Session, Stateless};
use super::{Peer, Router};

#[tokio::test]
async fn it_ends_the_session_at_every_worker_and_every_session_backend() {
    let peers = [Peer::new("a", Session), Peer::new("b", Session), Peer::new("c", Stateless)];
    let router = Router::start(Router::config(&peers.each_ref(), "").workers(2)).await;
    router.allow_refusals();
    let (caller, other) = (router.client(Session).await, router.client(Session).await);
    caller.tool_names().await;
    other.tool_names().await;

    assert!([200, 204].contains(&caller.delete().await.status));

    for caller in router.at_each_worker(&caller) {
        caller.run("a_whoami").await.assert_refused(404);
    }
    assert_eq!(caller.delete().await.status, 404);
    for peer in &peers[..2] {
        eventually("the backend's DELETE", async || !peer.with_http_method("DELETE").is_empty()).await;
        let deletes = peer.with_http_method("DELETE");
        let sessions: Vec<_> = deletes.iter().filter_map(|request| request.session()).collect();
        assert_eq!(sessions, [format!("{}-1", peer.name())]);
    }
    assert!(peers[2].with_http_method("DELETE").is_empty());
    assert_eq!(other.run("a_whoami").await.text(), "a");
}

#[tokio::test]
async fn it_opens_no_backend_session_just_to_end_it() {
    let peer = Peer::new("a", Session);
    let router = Router::over(&[&peer]).await;

    assert!([200, 204].contains(&router.client(Session).await.delete().await.status));
    assert!(peer.requests().is_empty());
}

#[tokio::test]
async fn a_backend_that_refuses_it_does_not_keep_the_session_alive() {
    let peer = Peer::new("a", Session);
    peer.intercept(|request| (request.method == "DELETE").then(|| Reply::status(405)));
    let router = Router::over(&[&peer]).await;
    router.allow_refusals();
    let caller = router.client(Session).await;
    caller.tool_names().await;

    assert!([200, 204].contains(&caller.delete().await.status));
    caller.list_tools().await.assert_refused(404);
}

#[tokio::test]
async fn it_ends_the_sessions_stream() {
    let peer = Peer::new("a", Session);
    let router = Router::start(Router::config(&[&peer], "").workers(2)).await;
    let caller = router.client(Session).await;
    let stream = caller.get().await;
    peer.wait_for_listeners(1).await;

    caller.delete().await;

    assert!(!stream.finish().await.aborted);
    peer.wait_for_listeners(0).await;
}

#[tokio::test]
async fn only_the_owner_can_end_a_session() {
    let peer = Peer::new("a", Session);
    let router = Router::over(&[&peer]).await;
    router.allow_refusals();
    let alice = router.client(Session).await;

    assert_eq!(router.user("bob").with_session(alice.session_id()).delete().await.status, 404);
    assert_eq!(alice.run("a_whoami").await.text(), "a");
}
