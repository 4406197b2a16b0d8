//! `initialize`, `ping` and notifications: with the client, and with each backend.

use futures_util::future::join_all;
use mcp_router_tests::{Backend, Gate, Mock, Registry, Reply, Site, line};
use rmcp::ServiceExt;
use rmcp::model::CallToolRequestParams;
use rmcp::transport::StreamableHttpClientTransport;
use rmcp::transport::streamable_http_client::StreamableHttpClientTransportConfig;
use serde_json::json;

#[tokio::test]
async fn initialize_opens_a_session_and_contacts_no_backend() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;

    let response = gateway.client("alice").initialize().await;

    let result = response.result();
    assert!(result["capabilities"]["tools"].is_object(), "{result}");
    assert!(result["serverInfo"]["name"].is_string() && result["serverInfo"]["version"].is_string());
    let row = &gateway.registry.rows()[response.header("Mcp-Session-Id").unwrap()];
    assert_eq!((row.user.as_str(), row.server_path.as_str()), ("alice", "/virtual/dev"));
    assert_eq!(backend.accepted_connections(), 0);
}

#[tokio::test]
async fn initialize_declares_nothing_that_default_scopes_would_refuse_or_a_405_would_break() {
    let gateway = Site::new().start().await;

    let capabilities = gateway.client("alice").initialize().await.result()["capabilities"].take();

    assert!(capabilities.get("logging").is_none(), "{capabilities}");
    assert_ne!(capabilities["resources"]["subscribe"], true);
    assert_ne!(capabilities["tools"]["listChanged"], true);
}

#[tokio::test]
async fn every_session_era_version_is_accepted_and_asked_of_the_backend() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;

    for version in ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25"] {
        let client = gateway.client("alice").with_version(version);
        assert_eq!(client.initialize().await.result()["protocolVersion"], version);
        assert_eq!(client.connect().await.run("whoami").await.text(), "a");
        assert_eq!(backend.last("initialize").json()["params"]["protocolVersion"], version);
    }
}

#[tokio::test]
async fn an_unknown_version_gets_the_newest_session_version_as_a_counter_offer() {
    let gateway = Site::new().start().await;

    let result = gateway.client("alice").with_version("2023-01-01").initialize().await.result();

    assert_eq!(result["protocolVersion"], "2025-11-25");
}

#[tokio::test]
async fn ping_and_notifications_work_with_and_without_a_session() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;

    for client in [gateway.client("alice"), gateway.session("alice").await] {
        assert_eq!(client.request("ping", json!({})).await.result(), json!({}));
        for (method, params) in
            [("notifications/initialized", json!({})), ("notifications/cancelled", json!({"requestId": 9}))]
        {
            let response = client.notify(method, params).await;
            assert_eq!((response.status, response.body_text().as_str()), (202, ""));
        }
    }
    assert_eq!(backend.accepted_connections(), 0);
}

#[tokio::test]
async fn the_official_client_lists_and_calls() {
    let backend = Backend::stateful("a");
    let gateway = Site::new().backend("/a", &backend).tool("a_name", "/a", "whoami").start().await;
    let config = StreamableHttpClientTransportConfig::with_uri(gateway.endpoint("dev"))
        .auth_header(Registry::token("alice"));
    let http = reqwest::Client::builder().no_proxy().build().unwrap();
    let client = ().serve(StreamableHttpClientTransport::with_client(http, config)).await.unwrap();

    let tools = client.list_all_tools().await.unwrap();
    let result = client.call_tool(CallToolRequestParams::new("a_name")).await.unwrap();
    client.cancel().await.unwrap();

    assert_eq!(tools.iter().map(|tool| &*tool.name).collect::<Vec<_>>(), ["a_name"]);
    assert_eq!(result.content[0].as_text().unwrap().text, "a");
}

#[tokio::test]
async fn a_backend_gets_the_whole_handshake_once_before_the_first_call() {
    let backend = Mock::mcp(|request| request.text_result("ok"));
    let gateway = Site::over(&backend).start().await;
    let alice = gateway.session("alice").await;

    alice.run("echo").await.text();
    alice.run("echo").await.text();

    assert_eq!(backend.methods(), ["initialize", "notifications/initialized", "tools/call", "tools/call"]);
    let sessions: Vec<_> =
        backend.requests().iter().map(|request| request.session().map(str::to_owned)).collect();
    assert_eq!(sessions[0], None);
    assert!(sessions[1..].iter().all(|id| id.as_deref() == Some("mock-session-1")), "{sessions:?}");
}

#[tokio::test]
async fn a_backend_that_negotiates_an_older_version_is_spoken_to_in_that_one() {
    let backend = Mock::mcp(|request| request.text_result("ok"));
    backend.intercept_method("initialize", |request| {
        let info = json!({"name": "old", "version": "1"});
        let result =
            json!({"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info});
        request.result(result).header("Mcp-Session-Id", "old-session")
    });
    let gateway = Site::over(&backend).start().await;

    gateway.session("alice").await.run("echo").await.text();

    for method in ["notifications/initialized", "tools/call"] {
        assert_eq!(backend.last(method).header_values("MCP-Protocol-Version"), ["2025-06-18"]);
    }
}

#[tokio::test]
async fn a_backend_without_session_ids_is_initialised_once_and_causes_no_lookups() {
    let backend = Backend::stateless("a");
    let gateway = Site::over(&backend).workers(2).start().await;
    let alice = gateway.session("alice").await;
    alice.run("whoami").await.text();

    for _ in 0..20 {
        assert_eq!(alice.run("whoami").await.text(), "a");
    }

    assert_eq!(backend.count("initialize"), 1);
    assert!(backend.requests().iter().all(|request| request.session().is_none()));
    let lookups = gateway.registry.store.requests().into_iter().filter(|request| request.method == "GET");
    assert!(lookups.count() <= 3, "{:#?}", gateway.registry.store.requests());
}

#[tokio::test]
async fn ten_first_calls_at_once_across_workers_open_one_backend_session() {
    let backend = Mock::mcp(|request| request.text_result(request.session().unwrap_or_default()));
    let handshake = Gate::new();
    let gate = handshake.clone();
    backend.intercept_method("initialize", move |request| {
        request.initialized().header("Mcp-Session-Id", "the-only-one").after(&gate)
    });
    let gateway = Site::over(&backend).workers(4).start().await;
    let alice = gateway.session("alice").await;
    gateway.registry.validate.take_requests();
    let clients = gateway.at_each_worker(&alice);
    let calls = clients.iter().cycle().take(10).map(|alice| alice.run("echo"));

    let (responses, ()) = tokio::join!(join_all(calls), async {
        gateway.registry.validate.wait_for("", 10).await;
        backend.wait_for("initialize", 1).await;
        handshake.open();
    });

    assert!(responses.iter().all(|response| response.text() == "the-only-one"));
    assert_eq!((backend.count("initialize"), backend.count("notifications/initialized")), (1, 1));
}

#[tokio::test]
async fn a_failed_backend_handshake_fails_the_call_and_is_tried_afresh_by_the_next() {
    let backend = Mock::mcp(|request| request.text_result("ok"));
    let gateway = Site::over(&backend).start().await;
    gateway.expect_log(&format!("{}*/_vs_backend_main", line::FAULT));
    let alice = gateway.session("alice").await;

    backend.intercept_method("initialize", |_| Reply::status(503));
    alice.run("echo").await.assert_error(200, -32603);
    assert_eq!(backend.count("tools/call"), 0);

    backend.behave();
    assert_eq!(alice.run("echo").await.text(), "ok");
}

#[tokio::test]
async fn a_session_client_reaches_a_backend_of_the_stateless_era() {
    let backend = Backend::modern("a");
    let gateway = Site::over(&backend).start().await;

    assert_eq!(gateway.session("alice").await.run("whoami").await.text(), "a");
}

#[tokio::test]
async fn calls_that_waited_for_a_handshake_go_on_when_its_own_client_leaves() {
    let backend = Mock::mcp(|request| request.text_result("ok"));
    let handshake = Gate::new();
    let gate = handshake.clone();
    backend.intercept_method("initialize", move |request| request.initialized().after(&gate));
    let gateway = Site::over(&backend).router("mcp_subrequest_timeout 5m;").start().await;
    let alice = gateway.session("alice").await;
    gateway.registry.validate.take_requests();
    let mut leaver = Box::pin(alice.run("echo"));
    tokio::select! {
        response = &mut leaver => panic!("answered before the handshake: {response:?}"),
        () = backend.wait_for("initialize", 1) => {}
    }

    let (response, ()) = tokio::join!(alice.run("echo"), async {
        gateway.registry.validate.wait_for("", 2).await;
        drop(leaver);
        gateway.wait_for_log("prematurely closed connection").await;
        handshake.open();
    });

    assert_eq!(response.text(), "ok");
}
