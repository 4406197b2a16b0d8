//! `tools/call`: where it goes, and that its bytes arrive as they were sent.

use futures_util::future::join_all;
use mcp_router_tests::{Backend, Mock, Reply, Site, Tool, line};
use serde_json::json;

/// What a JSON library changes when it decodes and encodes again.
const FRAGILE: &str = r#"{ "big":1234567890123456789012345, "float":1.0, "exp":1E+2, "zero":-0, "list":[], "map":{},
    "text":"\u00e9é\/\ud83d\ude00", "z":null, "a":1, "a":2 }"#;

fn call_with(id: &str, arguments: &str) -> String {
    format!(
        r#"{{"jsonrpc":"2.0","id":{id},"method":"tools/call","params":{{"name":"echo","arguments":{arguments}}}}}"#
    )
}

#[tokio::test]
async fn an_alias_reaches_its_backend_under_the_original_name() {
    let (a, b) = (Backend::stateful("a"), Backend::stateless("b"));
    let site = Site::new().backend("/a", &a).backend("/b", &b);
    let gateway = site.tool("a_name", "/a", "whoami").tool("b_name", "/b", "whoami").start().await;
    let alice = gateway.session("alice").await;

    assert_eq!(alice.run("a_name").await.text(), "a");
    assert_eq!(alice.run("b_name").await.text(), "b");

    for backend in [&a, &b] {
        assert_eq!(backend.count("tools/call"), 1);
        assert_eq!(backend.last("tools/call").json()["params"]["name"], "whoami");
        assert_eq!(backend.last("tools/call").target, "/mcp");
    }
}

#[tokio::test]
async fn an_alias_and_an_original_name_can_be_any_string() {
    let names = ["with space", "quo\"te\\", "é😀", "line\nbreak", "del\u{7f}", "a/b?c=d#e", "$uri"];
    let backend =
        Mock::mcp(|request| request.text_result(request.json()["params"]["name"].as_str().unwrap()));
    let site = names.iter().fold(Site::new(), |site, name| site.tool(name, "/a", &format!("own {name}")));
    let gateway = site.backend("/a", &backend).start().await;
    gateway.allow_log("[warn]*mcp_router: *name");
    let alice = gateway.session("alice").await;

    for name in names {
        assert_eq!(alice.run(name).await.text(), format!("own {name}"));
    }
}

#[tokio::test]
async fn an_unknown_tool_is_invalid_params_and_reaches_no_backend() {
    let backend = Backend::stateful("a");
    let gateway = Site::new().backend("/a", &backend).tool("a_echo", "/a", "echo").start().await;
    gateway.expect_log(line::REFUSAL);
    let alice = gateway.session("alice").await;

    for name in ["missing", "echo", "A_ECHO", "a_echo "] {
        let message = alice.run(name).await.assert_error(200, -32602);
        assert!(message.contains(name), "{message}");
    }
    assert_eq!(backend.accepted_connections(), 0);
}

#[tokio::test]
async fn arguments_reach_the_backend_byte_for_byte() {
    let backend = Mock::mcp(|request| request.text_result("ok"));
    let gateway = Site::new().backend("/a", &backend).tool("echo", "/a", "renamed").start().await;

    gateway.session("alice").await.post(call_with("1", FRAGILE)).await.text();

    let received = backend.last("tools/call").text();
    assert!(received.contains(FRAGILE), "{received}");
}

#[tokio::test]
async fn other_members_of_params_reach_the_backend_too() {
    let backend = Mock::mcp(|request| request.text_result("ok"));
    let gateway = Site::over(&backend).start().await;
    let params = json!({"name": "echo", "_meta": {"vendor/trace": [1]}, "later": {"field": true}});

    gateway.session("alice").await.request("tools/call", params.clone()).await.text();

    assert_eq!(backend.last("tools/call").json()["params"], params);
}

#[tokio::test]
async fn a_result_reaches_the_client_byte_for_byte() {
    let result = format!(r#"{{"content":[],"structuredContent":{}}}"#, FRAGILE.replace('\n', " "));
    let sent = result.clone();
    let backend = Mock::mcp(move |request| match request.json()["params"]["name"].as_str() {
        Some("echo") => request.result(&sent),
        _ => Reply::events().event(request.answer(&sent)),
    });
    let gateway = Site::over(&backend).start().await;
    let alice = gateway.session("alice").await;

    for tool in ["echo", "progress"] {
        let response = alice.run(tool).await;
        assert!(response.body_text().contains(&result), "{response:?}");
    }
}

#[tokio::test]
async fn the_client_gets_its_id_back_as_it_wrote_it() {
    // Like many servers, this one answers with its own spelling of the id.
    let backend = Mock::mcp(|request| {
        Reply::json(200, json!({"jsonrpc": "2.0", "id": request.json()["id"], "result": {"content": []}}))
    });
    let gateway = Site::over(&backend).start().await;
    gateway.expect_log(line::REFUSAL);
    let alice = gateway.session("alice").await;

    let ids = ["0", "-1", "123456789012345", "9007199254740993", "1.0", r#""7""#, r#""""#, r#""\u00e9\"""#];
    for id in ids {
        let call = call_with(id, "{}");
        let ping = format!(r#"{{"jsonrpc":"2.0","id":{id},"method":"ping"}}"#);
        for (body, member) in [(call.replace("echo", "missing"), "error"), (call, "result"), (ping, "result")]
        {
            let response = alice.post(body).await;
            assert!(response.answer().get(member).is_some(), "{response:?}");
            assert!(response.body_text().contains(&format!(r#""id":{id},"#)), "{id} in {response:?}");
        }
    }
}

#[tokio::test]
async fn a_body_of_any_size_up_to_the_limit_passes() {
    let backend = Mock::mcp(|request| request.text_result("ok"));
    let gateway = Site::over(&backend).router("client_max_body_size 4m;").start().await;
    gateway.allow_log(line::SPILLED_BODY);
    let alice = gateway.session("alice").await;
    let overhead = call_with("1", r#"{"text":""}"#).len();

    for size in [10_000, 16_384, 100_000, 4 << 20] {
        let text: String = ('a'..='z').cycle().take(size - overhead).collect();
        let arguments = format!(r#"{{"text":"{text}"}}"#);
        assert_eq!(alice.post(call_with("1", &arguments)).await.text(), "ok");
        assert!(backend.last("tools/call").text().contains(&arguments), "changed at {size} bytes");
    }
}

#[tokio::test]
async fn a_body_past_the_limit_is_refused_by_nginx() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).router("client_max_body_size 1k;").start().await;
    gateway.expect_log("[error]*client intended to send too large body");

    let response = gateway.session("alice").await.call("echo", json!({"text": "x".repeat(1024)})).await;

    assert_eq!(response.status, 413);
    assert_eq!(backend.accepted_connections(), 0);
}

#[tokio::test]
async fn a_tools_own_failure_and_a_backends_own_error_pass_unchanged() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    gateway.allow_log("mcp_router: */_vs_backend_main");
    let alice = gateway.session("alice").await;
    assert_eq!(alice.run("fail").await.tool_error(), "it failed");

    let error = json!({"code": -32050, "message": "over quota", "data": {"limit": 3}});
    let sent = error.clone();
    backend.intercept_method("tools/call", move |request| {
        Reply::json(200, json!({"jsonrpc": "2.0", "id": request.json()["id"], "error": sent}))
    });
    assert_eq!(alice.run("echo").await.answer()["error"], error);
}

#[tokio::test]
async fn a_pinned_tool_carries_its_version_and_no_other_does() {
    let backend = Backend::stateful("a");
    let pinned = Tool::new("pinned", "/main", "echo").with("backend_version", "v2.1");
    let gateway = Site::over(&backend).entry(pinned).start().await;
    let alice = gateway.session("alice").await.with_header("X-MCP-Server-Version", "the client's choice");

    alice.run("pinned").await.text();
    assert_eq!(backend.last("tools/call").header_values("X-MCP-Server-Version"), ["v2.1"]);

    alice.run("echo").await.text();
    assert_eq!(backend.last("tools/call").header("X-MCP-Server-Version"), None);
}

#[tokio::test]
async fn a_location_that_only_matches_as_a_prefix_is_never_called() {
    let backend = Backend::stateful("a");
    let site = Site::new().backend("/jira", &backend).tool("deleted", "/jira-staging", "echo");
    let gateway = site.tool("unrelated", "/gone", "echo").start().await;
    let alice = gateway.session("alice").await;

    for (tool, location) in [("deleted", "/_vs_backend_jira_staging"), ("unrelated", "/_vs_backend_gone")] {
        gateway.expect_log(&format!("{}*{location}", line::FAULT));
        let message = alice.run(tool).await.assert_error(200, -32603);
        assert!(message.contains(location), "{message}");
    }
    assert_eq!(backend.accepted_connections(), 0);
}

#[tokio::test]
async fn concurrent_calls_each_get_their_own_answer() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).workers(2).start().await;
    let alice = gateway.session("alice").await;

    let responses = join_all((0..50).map(|n| alice.call("echo", json!({"n": n})))).await;

    for (n, response) in responses.iter().enumerate() {
        assert_eq!(response.text(), json!({"n": n}).to_string());
    }
}
