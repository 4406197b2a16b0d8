//! `resultType`, `ttlMs` and `cacheScope`.

use serde_json::{Value, json};

use super::Era::{self, Session, Stateless};
use super::router::site;
use super::{Peer, Router, reserved, tool};

in_each_era!(every_cacheable_result_has_hints, every_other_result_has_a_type);

fn listing(peer: &Peer, ttl: u64, scope: &str) {
    peer.answer("tools/list", json!({"tools": [tool("whoami")], "ttlMs": ttl, "cacheScope": scope}));
}

fn hints(result: &Value) -> (u64, &str) {
    let found = result["ttlMs"].as_u64().zip(result["cacheScope"].as_str());
    found.unwrap_or_else(|| panic!("no hints in {result}"))
}

async fn every_cacheable_result_has_hints(backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::over(&[&peer]).await;
    let caller = router.client(Stateless).await;

    for method in
        ["tools/list", "prompts/list", "resources/list", "resources/templates/list", "resources/read"]
    {
        let params = if method == "resources/read" { json!({"uri": "note://a/readme"}) } else { json!({}) };
        let result = caller.request(method, params).await.result();
        let (ttl, scope) = hints(&result);
        assert_eq!((&result["resultType"], scope), (&json!("complete"), "private"), "{method}");
        assert!(
            method == "resources/read" || result["_meta"][reserved("serverInfo")].is_object(),
            "{result}"
        );
        // A session backend promises nothing.
        assert_eq!(ttl == 0, backend == Session, "{method}: {result}");
    }
    let discovery = caller.request("server/discover", json!({})).await.result();
    assert!(["public", "private"].contains(&hints(&discovery).1));
    assert_eq!(discovery["resultType"], "complete");
}

async fn every_other_result_has_a_type(backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::over(&[&peer]).await;
    let caller = router.client(Stateless).await;
    let completion =
        json!({"ref": {"type": "ref/prompt", "name": "a_greet"}, "argument": {"name": "n", "value": ""}});

    for (method, params) in [
        ("tools/call", json!({"name": "a_whoami"})),
        ("prompts/get", json!({"name": "a_greet"})),
        ("completion/complete", completion),
    ] {
        // Even a stateless backend may leave the type out, and the splice must cope with an empty object.
        for result in ["{}", r#"{ "nested": {"resultType": "other"} }"#] {
            peer.intercept_method(method, move |request| request.result(result));
            assert_eq!(
                caller.request(method, params.clone()).await.result()["resultType"],
                "complete",
                "{method}"
            );
        }
    }
}

#[tokio::test]
async fn a_merged_list_has_the_shortest_life_and_is_private_if_any_part_is() {
    let (a, b) = (Peer::new("a", Stateless), Peer::new("b", Stateless));
    listing(&a, 900_000, "public");
    listing(&b, 25_000, "private");
    let router = Router::over(&[&a, &b]).await;

    let result = router.client(Stateless).await.list_tools().await.result();

    assert!(matches!(hints(&result), (1..=25_000, "private")), "{result}");
}

#[tokio::test]
async fn a_list_with_a_missing_backend_is_not_to_be_kept() {
    let (a, b) = (Peer::new("a", Stateless), Peer::new("b", Stateless));
    b.intercept_method("tools/list", |request| request.error(500, -32603, "broken"));
    let router = Router::over(&[&a, &b]).await;
    router.allow_failures();

    assert_eq!(hints(&router.client(Stateless).await.list_tools().await.result()).0, 0);
}

#[tokio::test]
async fn a_list_that_depends_on_the_caller_is_private_whatever_the_backend_says() {
    let peer = Peer::new("a", Stateless);
    listing(&peer, 60_000, "public");
    let by_scope = Router::start(Router::config(
        &[&peer],
        "mcp_scopes read; mcp_tool x /_a original=whoami scopes=write;",
    ))
    .await;
    let by_credential = site(&[&peer]).brokered("/a", &peer).start().await;
    by_credential.registry.connect("alice", "/a", "alices-token");

    for caller in [by_scope.client(Stateless).await, by_credential.client("alice").stateless()] {
        assert_eq!(hints(&caller.list_tools().await.result()).1, "private");
    }
}

#[tokio::test]
async fn a_list_that_lives_no_time_is_fetched_each_time() {
    let peer = Peer::new("a", Stateless);
    listing(&peer, 0, "public");
    let router = Router::over(&[&peer]).await;
    let caller = router.client(Stateless).await;
    assert_eq!(caller.tool_names().await, ["a_whoami"]);

    peer.behave();

    assert_eq!(caller.tool_names().await, ["a_whoami", "a_live"]);
}

#[tokio::test]
async fn a_resource_keeps_its_backends_hints() {
    let peer = Peer::new("a", Stateless);
    peer.answer("resources/read", json!({"contents": [], "ttlMs": 1234, "cacheScope": "private"}));
    let router = Router::over(&[&peer]).await;

    let response =
        router.client(Stateless).await.request("resources/read", json!({"uri": "note://a/readme"})).await;

    assert_eq!(hints(&response.result()), (1234, "private"));
    assert_eq!(response.body_text().matches("ttlMs").count(), 1);
}
