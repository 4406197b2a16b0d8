//! /validate, the generated error pages, scopes and `Origin`.

use mcp_router_tests::{Backend, Gateway, Mapping, Registry, Reply, Site, Tool, line};
use serde_json::{Value, json};

/// What /validate was last asked to authorise.
fn presented(gateway: &Gateway) -> Value {
    let request = gateway.registry.validate.requests().pop().unwrap();
    serde_json::from_str(request.header("X-Body").unwrap()).unwrap()
}

#[tokio::test]
async fn validate_is_shown_the_method_and_the_alias_but_no_arguments() {
    let backend = Backend::stateful("a");
    let gateway = Site::new().backend("/a", &backend).tool("é\u{7f}", "/a", "echo").start().await;
    gateway.allow_log("[warn]*mcp_router: *name");
    let alice = gateway.session("alice").await;

    let call = alice.message("tools/call", json!({"name": "é\u{7f}", "arguments": {"password": "hunter2"}}));
    alice.send(&call).await.text();

    let expected =
        json!({"jsonrpc": "2.0", "id": call["id"], "method": "tools/call", "params": {"name": "é\u{7f}"}});
    assert_eq!(presented(&gateway), expected);
}

#[tokio::test]
async fn validate_is_shown_what_its_audit_record_needs() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    gateway.registry.grant_all_methods("alice");

    gateway.client("alice").initialize().await.result();
    let params = presented(&gateway)["params"].take();
    assert_eq!(params["clientInfo"], json!({"name": "rig", "version": "1"}));
    assert_eq!(params["protocolVersion"], "2025-11-25");

    gateway
        .session("alice")
        .await
        .request("resources/read", json!({"uri": "note://a/readme"}))
        .await
        .result();
    assert_eq!(presented(&gateway)["params"], json!({"uri": "note://a/readme"}));
}

#[tokio::test]
async fn what_only_continues_or_ends_work_or_will_be_refused_is_shown_as_ping() {
    let gateway = Site::new().start().await;
    gateway.expect_log(line::REFUSAL);
    let alice = gateway.session("alice").await;

    alice.notify("notifications/cancelled", json!({"requestId": 1})).await;
    assert_eq!(presented(&gateway)["method"], "ping");
    alice.get().await;
    assert_eq!(presented(&gateway)["method"], "ping");
    alice.delete().await;
    assert_eq!(presented(&gateway)["method"], "ping");
    for body in [r#"{"jsonrpc":"2.0","id":"x","result":{}}"#, "{broken", "[]"] {
        alice.post(body).await;
        assert_eq!(presented(&gateway)["method"], "ping", "for {body}");
    }
}

#[tokio::test]
async fn a_clients_own_x_body_is_dropped() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    gateway.registry.edit_account("alice", |account| account.tools = vec!["echo".to_owned()]);
    let harmless = r#"{"jsonrpc":"2.0","id":1,"method":"ping"}"#;
    let alice = gateway.session("alice").await.with_header("X-Body", harmless);
    let alice = alice.with_extra_header("X-Body", harmless).with_header("X-Body-Uninspectable", "1");

    assert_eq!(alice.run("whoami").await.status, 403);
    assert_eq!(backend.accepted_connections(), 0);
    assert_eq!(alice.run("echo").await.text(), "{}");
}

#[tokio::test]
async fn validates_refusals_get_the_generated_pages_before_any_error_of_the_routers() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    gateway.registry.edit_account("bob", |account| account.methods.clear());
    let bodies = ["{broken", r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"missing"}}"#];

    for body in bodies {
        let response = gateway.client("alice").with_token("expired").post(body).await;
        assert_eq!((response.status, response.body_text().as_str()), (401, r#"{"page": "unauthenticated"}"#));
        assert!(response.header("WWW-Authenticate").unwrap().starts_with("Bearer"));

        let response = gateway.client("bob").post(body).await;
        assert_eq!((response.status, response.body_text().as_str()), (403, r#"{"page": "forbidden"}"#));
    }
    assert_eq!(backend.accepted_connections(), 0);
}

#[tokio::test]
async fn a_method_that_the_scopes_do_not_grant_stays_403() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;

    assert_eq!(gateway.session("alice").await.request("prompts/list", json!({})).await.status, 403);
    assert_eq!(backend.accepted_connections(), 0);
}

#[tokio::test]
async fn throttling_becomes_a_429_with_its_headers() {
    let gateway = Site::new().start().await;
    gateway.registry.edit_account("alice", |account| account.throttled = true);

    let response = gateway.client("alice").initialize().await;

    assert_eq!(response.status, 429);
    let headers = ["Retry-After", "X-RateLimit-Limit", "X-RateLimit-Reset"].map(|name| response.header(name));
    assert_eq!(headers, [Some("7"), Some("5"), Some("1900000000")]);
}

#[tokio::test]
async fn nothing_is_served_while_validate_is_broken() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    gateway.expect_log("[error]*auth request unexpected status: 503");
    let alice = gateway.session("alice").await;

    gateway.registry.validate.intercept(|_| Some(Reply::status(503)));

    assert_eq!(alice.run("echo").await.status, 500);
    assert_eq!(backend.accepted_connections(), 0);
}

#[tokio::test]
async fn a_token_without_a_user_gets_401_whatever_the_client_claims() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    gateway.expect_log(line::REFUSAL);
    gateway.registry.edit_account("nobody", |account| (account.user, account.username) = Default::default());
    let alice = gateway.session("alice").await;
    let nobody = gateway.client("nobody").with_header("X-User", "alice").with_header("X-Username", "alice");

    nobody.initialize().await.assert_refused(401);
    nobody.with_session(alice.session_id()).run("echo").await.assert_refused(401);
    assert_eq!(backend.accepted_connections(), 0);
}

#[tokio::test]
async fn the_username_is_the_identity_where_there_is_no_user() {
    let gateway = Site::new().start().await;
    gateway.registry.edit_account("alice", |account| account.user.clear());

    let alice = gateway.session("alice").await;

    assert_eq!(gateway.registry.rows()[alice.session_id()].user, "alice@example.test");
}

#[tokio::test]
async fn the_root_and_the_three_transport_paths_are_served_and_others_are_403() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    gateway.expect_log(line::REFUSAL);
    let alice = gateway.session("alice").await;

    for path in ["", "mcp", "mcp/", "sse", "messages", "mcp?client=desktop"] {
        let client = alice.at(gateway.url(&format!("/virtual/dev/{path}")));
        assert_eq!(client.run("whoami").await.text(), "a");
        assert_eq!(backend.last("tools/call").target, "/mcp");
    }
    backend.take_requests();
    for path in ["other", "mcp/more"] {
        alice.at(gateway.url(&format!("/virtual/dev/{path}"))).run("whoami").await.assert_refused(403);
    }
    assert!(backend.requests().is_empty());
}

#[tokio::test]
async fn only_the_server_that_validate_authorised_is_served() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    gateway.expect_log(line::REFUSAL);
    let alice = gateway.session("alice").await;

    // nginx decodes this to the location of `dev`, while /validate reads it as another name.
    alice.at(gateway.url("/virtual/%64ev/mcp")).run("whoami").await.assert_refused(403);

    for name in ["virtual/other", "virtual/dev2", "dev", ""] {
        let verdict = move || Reply::status(200).header("X-User", "alice").header("X-Server-Name", name);
        gateway.registry.validate.intercept(move |_| Some(verdict()));
        alice.run("whoami").await.assert_refused(403);
    }
    assert_eq!(backend.accepted_connections(), 0);
}

#[tokio::test]
async fn a_root_path_changes_the_url_and_not_the_stores_name_for_the_server() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).root_path("/registry").start().await;

    let alice = gateway.session("alice").await;

    assert!(alice.url().ends_with("/registry/virtual/dev/mcp"));
    assert_eq!(alice.run("whoami").await.text(), "a");
    assert_eq!(gateway.registry.rows()[alice.session_id()].server_path, "/virtual/dev");
}

#[tokio::test]
async fn a_tool_needs_all_of_its_scopes_to_be_listed_or_called() {
    let backend = Backend::stateful("a");
    let guarded = Tool::new("guarded", "/a", "whoami").with("required_scopes", ["a/read", "a/write"]);
    let gateway = Site::new().backend("/a", &backend).tool("open", "/a", "echo").entry(guarded).start().await;
    gateway.expect_log(line::REFUSAL);
    let alice = gateway.session("alice").await;

    for scopes in ["", "a/read", "a/read a/writer", "a/read,a/write", "a/read A/WRITE"] {
        gateway.registry.set_scopes("alice", scopes);
        assert_eq!(alice.tool_names().await, ["open"], "with {scopes:?}");
        assert!(alice.run("guarded").await.assert_error(200, -32603).contains("scope"));
    }
    assert_eq!(backend.count("tools/call"), 0);

    gateway.registry.set_scopes("alice", "a/write other  a/read");
    assert_eq!(alice.tool_names().await, ["open", "guarded"]);
    assert_eq!(alice.run("guarded").await.text(), "a");

    gateway.registry.set_scopes("alice", "a/read");
    assert_eq!(alice.tool_names().await, ["open"], "a cached list outlived its scopes");
}

#[tokio::test]
async fn scopes_that_hide_every_tool_leave_an_empty_array() {
    let backend = Backend::stateful("a");
    let guarded = Tool::new("guarded", "/a", "whoami").with("required_scopes", ["admin"]);
    let gateway = Site::new().backend("/a", &backend).entry(guarded).start().await;

    assert_eq!(gateway.session("alice").await.list_tools().await.result()["tools"], json!([]));
}

#[tokio::test]
async fn a_servers_scopes_guard_everything_that_reaches_a_backend() {
    let backend = Backend::stateful("a");
    let mapping = Mapping::new().scopes(&["team", "vpn"]).tool("echo", "/a", "echo");
    let gateway = Site::new().backend("/a", &backend).mapping(mapping).start().await;
    gateway.expect_log(line::REFUSAL);
    gateway.registry.grant_all_methods("alice");
    gateway.registry.set_scopes("alice", "team");
    let alice = gateway.session("alice").await;
    let completion =
        json!({"ref": {"type": "ref/prompt", "name": "greet"}, "argument": {"name": "topic", "value": ""}});
    let requests = [
        ("tools/list", json!({})),
        ("tools/call", json!({"name": "echo"})),
        ("resources/list", json!({})),
        ("resources/templates/list", json!({})),
        ("resources/read", json!({"uri": "note://a/readme"})),
        ("prompts/list", json!({})),
        ("prompts/get", json!({"name": "greet"})),
        ("completion/complete", completion),
    ];

    for (method, params) in requests.clone() {
        assert!(alice.request(method, params).await.assert_error(200, -32603).contains("scope"), "{method}");
    }
    assert_eq!(backend.accepted_connections(), 0);

    gateway.registry.set_scopes("alice", "team vpn");
    for (method, params) in requests {
        assert!(alice.request(method, params).await.result().is_object());
    }
}

#[tokio::test]
async fn an_origin_is_refused_unless_it_is_allowed() {
    let backend = Backend::stateful("a");
    let allowed = "mcp_allow_origin https://app.example.test http://localhost:*;";
    let gateway = Site::over(&backend).router(allowed).start().await;
    gateway.expect_log(line::REFUSAL);
    let alice = gateway.session("alice").await;

    let others = [
        "https://other.example.test",
        "https://app.example.test.other.test",
        "https://app.example.test:8443",
        "http://app.example.test",
        "null",
        &gateway.url(""),
    ];
    for origin in others {
        alice.with_header("Origin", origin).run("whoami").await.assert_refused(403);
    }
    assert_eq!(backend.accepted_connections(), 0);
    for origin in ["https://app.example.test", "http://localhost:6274"] {
        assert_eq!(alice.with_header("Origin", origin).run("whoami").await.text(), "a");
    }
}

#[tokio::test]
async fn no_origin_is_allowed_by_default() {
    let gateway = Site::new().start().await;
    gateway.expect_log(line::REFUSAL);
    let browser = gateway.client_at("/virtual/dev/mcp").with_header("Origin", "https://app.example.test");
    let browser = browser.with_header("Cookie", &format!("mcp_gateway_session={}", Registry::token("alice")));

    browser.initialize().await.assert_refused(403);
    assert!(gateway.registry.rows().is_empty());
}
