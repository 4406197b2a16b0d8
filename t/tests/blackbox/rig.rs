//! The rig itself: other tests rely on its parts being what they claim.

use mcp_router_tests::{Backend, Client, Config, Nginx};
use serde_json::json;

#[tokio::test]
async fn a_stateful_backend_keeps_state_per_session_and_refuses_unknown_ones() {
    let backend = Backend::stateful("a");
    let session = Client::new(backend.url()).connect().await;

    assert_eq!(session.run("count").await.text(), "a:1");
    assert_eq!(session.run("count").await.text(), "a:2");
    backend.forget_sessions().await;
    assert_eq!(session.run("count").await.status, 404);
}

#[tokio::test]
async fn a_stateless_backend_gives_no_session_id() {
    let backend = Backend::stateless("a");
    let client = Client::new(backend.url());

    assert_eq!(client.initialize().await.header("Mcp-Session-Id"), None);
    assert_eq!(client.run("whoami").await.text(), "a");
}

#[tokio::test]
async fn a_modern_backend_serves_only_its_own_era() {
    let backend = Backend::modern("a");
    let client = Client::new(backend.url());

    assert_eq!(client.stateless().call("echo", json!({"n": 1})).await.text(), r#"{"n":1}"#);
    assert_eq!(client.initialize().await.answer()["error"]["code"], -32022);
}

#[tokio::test]
async fn a_stopped_peer_refuses_connections_until_it_resumes() {
    let backend = Backend::stateless("a");

    backend.stop().await;
    assert!(tokio::net::TcpStream::connect(backend.address()).await.is_err());
    backend.resume();
    assert_eq!(Client::new(backend.url()).run("whoami").await.text(), "a");
}

#[tokio::test]
async fn a_steered_client_reaches_its_own_worker_alone() {
    let nginx = Nginx::start(Config::new().workers(3).server("return 204;")).await;
    let clients = nginx.at_each_worker(&nginx.client_at("/"));

    for (client, worker) in clients.iter().zip(nginx.workers()).cycle().take(30) {
        assert_eq!(client.get().await.worker(), worker);
    }
}

#[tokio::test]
async fn nginx_serves_from_new_workers_after_a_reload_a_kill_and_a_restart() {
    let nginx = Nginx::start(Config::new().workers(2).server("return 204;")).await;
    let assert_replaced = async |old: &[u32]| {
        let worker = nginx.client_at("/").get().await.worker();
        assert!(nginx.workers().contains(&worker) && !old.contains(&worker));
    };

    let old = nginx.workers();
    nginx.reload().await;
    assert_replaced(&old).await;

    let old = nginx.workers()[0];
    nginx.kill_worker(old).await;
    assert_replaced(&[old]).await;

    let old = nginx.workers();
    nginx.restart().await;
    assert_replaced(&old).await;
}

#[tokio::test]
#[should_panic(expected = "the error log is not as declared")]
async fn an_undeclared_error_fails_the_test() {
    let nginx = Nginx::start(Config::new()).await;

    nginx.client_at("/no-such-file").get().await;
}
