//! More sessions than the zone has room for.

use futures_util::future::join_all;
use mcp_router_tests::{Backend, Client, Nginx, Site};
use serde_json::json;

use super::{USERS, metrics, plain, user};

/// Opens sessions that together take twice a zone of `1m`.
async fn flood(client: &Client) {
    let client = client.with_capabilities(json!({"experimental": {"padding": "x".repeat(4000)}}));
    for _ in 0..500 {
        client.initialize().await.result();
    }
}

async fn assert_evictions(nginx: &Nginx) {
    let metrics = metrics(nginx).await;
    let evictions = metrics.lines().find_map(|line| line.strip_prefix("mcp_zone_evictions_total "));
    assert!(evictions.is_some_and(|count| count != "0"), "the zone never filled: {metrics}");
}

#[tokio::test]
async fn one_user_cannot_push_out_the_sessions_of_others() {
    let backend = Backend::stateful("a");
    let nginx = Nginx::start(plain(&backend, "mcp_tool count /_a;").http("mcp_zone 1m;")).await;
    let others = join_all((1..USERS).map(async |number| user(&nginx, number).connect().await)).await;
    for other in &others {
        assert_eq!(other.run("count").await.text(), "a:1");
    }

    flood(&user(&nginx, 0)).await;

    assert_evictions(&nginx).await;
    for other in &others {
        assert_eq!(other.run("count").await.text(), "a:2");
    }
    assert_eq!(user(&nginx, 0).connect().await.run("count").await.text(), "a:1");
}

#[tokio::test]
async fn what_a_full_zone_evicts_comes_back_from_the_store() {
    let backend = Backend::stateful("a");
    let site = Site::over(&backend).http("mcp_zone 1m;");
    let gateway =
        site.configure(|config| config.server("location = /metrics { mcp_metrics; }")).start().await;
    let sessions = join_all((0..10).map(|_| gateway.session("alice"))).await;
    for session in &sessions {
        assert_eq!(session.run("count").await.text(), "a:1");
    }

    flood(&gateway.client("alice")).await;

    for session in &sessions {
        assert_eq!(session.run("count").await.text(), "a:2");
    }
    assert_evictions(&gateway).await;
    assert!(metrics(&gateway).await.contains("restored"));
}
