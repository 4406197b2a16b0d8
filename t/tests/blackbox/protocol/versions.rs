//! What each side is told of versions and capabilities.

use serde_json::json;

use super::Era::{self, Session, Stateless};
use super::{Peer, Router, STATELESS_VERSION, reserved, tool};

const SESSION_VERSIONS: [&str; 4] = ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25"];

in_each_pair!(tasks_are_offered_to_neither_side);
in_each_era!(every_session_version_is_served, without_listening_no_changes_are_promised);

async fn every_session_version_is_served(backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::over(&[&peer]).await;

    for version in SESSION_VERSIONS {
        let client = router.user("alice").with_version(version);
        assert_eq!(client.initialize().await.result()["protocolVersion"], version);
        assert_eq!(client.connect().await.run("a_whoami").await.text(), "a");
        let spoken = if backend == Session { version } else { STATELESS_VERSION };
        assert_eq!(peer.last("tools/call").header_values("MCP-Protocol-Version"), [spoken]);
    }
}

#[tokio::test]
async fn initialize_counters_an_unknown_version_with_the_newest_of_its_era() {
    let peer = Peer::new("a", Session);
    let router = Router::over(&[&peer]).await;

    for version in ["2023-01-01", "2099-01-01", "1.0", STATELESS_VERSION] {
        let params = json!({"protocolVersion": version, "capabilities": {}, "clientInfo": {"name": "c", "version": "1"}});
        let response = router.user("alice").request("initialize", params).await;
        assert_eq!(response.result()["protocolVersion"], "2025-11-25", "{version}");
    }
}

#[tokio::test]
async fn each_backend_is_spoken_to_in_the_version_that_it_chose() {
    let (old, new) = (Peer::new("old", Session), Peer::new("new", Session));
    for (peer, version) in [(&old, "2025-03-26"), (&new, "2025-11-25")] {
        peer.intercept_method("initialize", move |request| {
            let result = json!({"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": {}});
            request.result(result).header("Mcp-Session-Id", "only")
        });
    }
    let router = Router::over(&[&old, &new]).await;
    let client = router.user("alice").with_version("2025-06-18").connect().await;

    for (peer, version) in [(&old, "2025-03-26"), (&new, "2025-11-25")] {
        assert_eq!(client.run(&format!("{}_whoami", peer.name())).await.text(), peer.name());
        for method in ["notifications/initialized", "tools/call"] {
            assert_eq!(peer.last(method).header_values("MCP-Protocol-Version"), [version], "{method}");
        }
    }
}

#[tokio::test]
async fn a_session_may_omit_the_version_header_but_not_name_an_unknown_version() {
    let peer = Peer::new("a", Session);
    let router = Router::over(&[&peer]).await;
    router.allow_refusals();
    let client = router.client(Session).await;

    assert_eq!(client.without_header("MCP-Protocol-Version").run("a_whoami").await.text(), "a");
    client.with_header("MCP-Protocol-Version", "1999-01-01").run("a_whoami").await.assert_refused(400);
    assert_eq!(peer.count("tools/call"), 1);
}

#[tokio::test]
async fn discovery_names_the_versions_the_capabilities_and_the_server() {
    let peer = Peer::new("a", Session);
    let router = Router::over(&[&peer]).await;

    let response = router.client(Stateless).await.request("server/discover", json!({})).await;

    let result = response.result();
    assert!(result["supportedVersions"].as_array().unwrap().contains(&json!(STATELESS_VERSION)));
    for capability in ["tools", "prompts", "resources", "completions"] {
        assert!(result["capabilities"][capability].is_object(), "{capability} in {result}");
    }
    let server = &result["_meta"][reserved("serverInfo")];
    assert!(server["name"].is_string() && server["version"].is_string(), "{result}");
    assert_eq!(response.header("Mcp-Session-Id"), None);
}

async fn without_listening_no_changes_are_promised(client: Era) {
    let peer = Peer::new("a", client);
    for (setting, promised) in [("on", true), ("off", false)] {
        let router = Router::start(Router::config(&[&peer], &format!("mcp_listen {setting};"))).await;
        let capabilities = &match client {
            Session => router.user("alice").initialize().await.result(),
            Stateless => router.client(client).await.request("server/discover", json!({})).await.result(),
        }["capabilities"];

        for list in ["tools", "prompts", "resources"] {
            assert_eq!(capabilities[list]["listChanged"] == true, promised, "{capabilities}");
        }
        assert_eq!(capabilities["resources"]["subscribe"] == true, promised, "{capabilities}");
    }
}

async fn tasks_are_offered_to_neither_side(client: Era, backend: Era) {
    let peer = Peer::new("a", backend);
    let mut task_only = tool("task_only");
    task_only["execution"] = json!({"taskSupport": "required"});
    peer.answer("tools/list", json!({"tools": [tool("whoami"), task_only]}));
    let router = Router::over(&[&peer]).await;
    router.allow_refusals();
    let capabilities = json!({"tasks": {"list": {}}, "extensions": {reserved("tasks"): {}}});
    let caller = router.client_with(client, capabilities).await;

    assert_eq!(caller.tool_names().await, ["a_whoami"]);
    assert_eq!(caller.run("a_whoami").await.text(), "a");
    assert_eq!(caller.request("tasks/get", json!({"taskId": "1"})).await.answer()["error"]["code"], -32601);
    for request in peer.requests() {
        assert!(!request.text().contains("tasks"), "{request:?}");
    }
}
