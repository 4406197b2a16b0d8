//! The stateless era's copies of the body in headers: checked from the client, and true for the backend.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::Era::{self, Session, Stateless};
use super::router::site;
use super::{Peer, Router, tool};

in_each_era!(
    headers_that_differ_from_the_body_reach_no_backend,
    parameters_are_checked_against_the_arguments,
    an_alias_is_undone_in_header_and_body,
    a_name_that_a_header_cannot_hold_travels_encoded,
    a_tool_with_a_bad_annotation_is_not_listed,
);

fn encoded(value: &str) -> String {
    format!("=?base64?{}?=", BASE64_STANDARD.encode(value))
}

fn tool_with(name: &str, properties: Value) -> Value {
    json!({"name": name, "inputSchema": {"type": "object", "properties": properties}})
}

fn query_tool() -> Value {
    let mirrored = |kind, header| json!({"type": kind, "x-mcp-header": header});
    let options = json!({"type": "object", "properties": {"dry": mirrored("boolean", "Dry")}});
    let properties = json!({"region": mirrored("string", "Region"), "limit": mirrored("integer", "Limit"), "options": options});
    json!({"tools": [tool_with("query", properties)]})
}

async fn headers_that_differ_from_the_body_reach_no_backend(backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::over(&[&peer]).await;
    router.allow_refusals();
    let caller = router.client(Stateless).await;
    let body = caller.message("tools/call", json!({"name": "a_whoami"})).to_string();
    let right = caller.with_header("Mcp-Method", "tools/call").with_header("Mcp-Name", "a_whoami");

    let wrong = [
        right.without_header("MCP-Protocol-Version"),
        right.without_header("Mcp-Method"),
        right.without_header("Mcp-Name"),
        right.with_header("MCP-Protocol-Version", "2025-11-25"),
        right.with_header("Mcp-Method", "tools/list"),
        right.with_header("Mcp-Method", "TOOLS/CALL"),
        right.with_header("Mcp-Name", "whoami"),
        right.with_extra_header("Mcp-Name", "a_live"),
        right.with_header("Mcp-Name", &encoded("a_live")),
        right.with_header("Mcp-Name", &encoded("a_whoami").replace("base64", "BASE64")),
        right.with_header("Mcp-Name", &encoded("a_whoami").replace("=?=", "?=")),
        right.with_header("Mcp-Name", "=?base64?!!?="),
    ];
    for (case, client) in wrong.iter().enumerate() {
        let response = client.post(body.clone()).await;
        assert_eq!(
            (response.status, &response.answer()["error"]["code"]),
            (400, &json!(-32020)),
            "case {case}"
        );
    }
    assert_eq!(peer.count("tools/call"), 0);
    assert_eq!(right.with_header("Mcp-Name", &encoded("a_whoami")).post(body).await.text(), "a");
}

/// A proxy in front may have acted on them.
async fn parameters_are_checked_against_the_arguments(backend: Era) {
    let peer = Peer::new("a", backend);
    peer.answer("tools/list", query_tool());
    let router = Router::over(&[&peer]).await;
    router.allow_refusals();
    let caller = router.client(Stateless).await;
    caller.tool_names().await;
    let arguments = json!({"region": "north", "limit": 42.0});
    let right =
        caller.with_header("Mcp-Param-Region", &encoded("north")).with_header("Mcp-Param-Limit", "42");

    for wrong in [right.with_header("Mcp-Param-Region", "south"), right.without_header("Mcp-Param-Limit")] {
        wrong.call("a_query", arguments.clone()).await.assert_error(400, -32020);
    }
    assert_eq!(peer.count("tools/call"), 0);
    assert_eq!(right.call("a_query", arguments).await.text(), "a");
}

async fn an_alias_is_undone_in_header_and_body(client: Era) {
    let peer = Peer::new("a", Stateless);
    let router = Router::over(&[&peer]).await;
    let caller = router.client(client).await;

    for (method, member, sent, received) in [
        ("tools/call", "name", "a_whoami", "whoami"),
        ("prompts/get", "name", "a_greet", "greet"),
        ("resources/read", "uri", "note://a/readme", "note://a/readme"),
    ] {
        caller.request(method, json!({member: sent})).await.result();
        let request = peer.last(method);
        assert_eq!(request.header_values("Mcp-Method"), [method]);
        assert_eq!(request.header_values("Mcp-Name"), [received]);
        assert_eq!(request.json()["params"][member], received);
    }
}

async fn a_name_that_a_header_cannot_hold_travels_encoded(client: Era) {
    let names = ["größe", " padded ", "two\r\nX-Lines: 2", "=?base64?YQ==?="];
    let peer = Peer::new("a", Stateless);
    peer.answer("tools/list", json!({"tools": names.map(tool)}));
    let router = Router::over(&[&peer]).await;
    let caller = router.client(client).await;

    for name in names {
        assert_eq!(caller.run(&format!("a_{name}")).await.text(), "a");
        assert_eq!(peer.last("tools/call").header_values("Mcp-Name"), [encoded(name)]);
    }
}

async fn a_tool_with_a_bad_annotation_is_not_listed(client: Era) {
    let header = |name| json!({"type": "string", "x-mcp-header": name});
    let tools = [
        tool_with("good", json!({"a": header("A"), "x-mcp-header": {"type": "string"}})),
        tool_with("empty", json!({"a": header("")})),
        tool_with("no_token", json!({"a": header("A: b\r\nC")})),
        tool_with("twice", json!({"a": header("Same"), "b": header("same")})),
        tool_with("number", json!({"a": {"type": "number", "x-mcp-header": "A"}})),
        tool_with("in_array", json!({"a": {"type": "array", "items": header("A")}})),
        tool_with("in_choice", json!({"a": {"oneOf": [header("A")]}})),
    ];
    let peer = Peer::new("a", Stateless);
    peer.answer("tools/list", json!({"tools": tools}));
    let router = Router::over(&[&peer]).await;
    router.allow_log("mcp_router:");

    assert_eq!(router.client(client).await.tool_names().await, ["a_good"]);
}

#[tokio::test]
async fn a_stateless_clients_parameters_are_forwarded_known_or_not() {
    let peer = Peer::new("a", Stateless);
    peer.answer("tools/list", query_tool());
    let router = Router::over(&[&peer]).await;
    let caller = router.client(Stateless).await;
    let caller =
        caller.with_header("Mcp-Param-Region", &encoded("süd")).with_header("mcp-param-unknown", "kept");

    caller.call("a_query", json!({"region": "süd"})).await.text();

    let call = peer.last("tools/call");
    assert_eq!(call.header_values("Mcp-Param-Region"), [encoded("süd")]);
    assert_eq!(call.header_values("Mcp-Param-Unknown"), ["kept"]);
}

#[tokio::test]
async fn a_session_clients_arguments_are_mirrored_without_its_having_listed() {
    let peer = Peer::new("a", Stateless);
    peer.answer("tools/list", query_tool());
    let imported = Router::over(&[&peer]).await;
    let mapped = site(&[&peer]).tool("a_query", "/a", "query").start().await;

    for caller in [imported.client(Session).await, mapped.session("alice").await] {
        let mirrored = async |arguments| {
            caller.call("a_query", arguments).await.text();
            let call = peer.last("tools/call");
            ["Region", "Limit", "Dry"].map(|name| call.header_values(&format!("Mcp-Param-{name}")).join(","))
        };
        let all = json!({"region": "north", "limit": -7, "options": {"dry": true}});
        assert_eq!(mirrored(all).await, ["north", "-7", "true"]);
        assert_eq!(mirrored(json!({"region": "a\nb", "limit": null})).await, [&encoded("a\nb"), "", ""]);
    }
}

#[tokio::test]
async fn a_session_clients_own_mirrored_headers_count_for_nothing() {
    let peer = Peer::new("a", Stateless);
    peer.answer("tools/list", query_tool());
    let router = Router::over(&[&peer]).await;
    let caller =
        router.client(Session).await.with_header("Mcp-Name", "other").with_header("Mcp-Method", "ping");
    let caller = caller.with_header("Mcp-Param-Region", "south").with_header("Mcp-Param-Limit", "1");

    assert_eq!(caller.call("a_query", json!({"region": "north"})).await.text(), "a");

    let call = peer.last("tools/call");
    assert_eq!(call.header_values("Mcp-Name"), ["query"]);
    assert_eq!(call.header_values("Mcp-Param-Region"), ["north"]);
    assert_eq!(call.header("Mcp-Param-Limit"), None);
}

#[tokio::test]
async fn a_new_annotation_is_learnt_from_the_backends_refusal() {
    let peer = Peer::new("a", Stateless);
    peer.answer("tools/list", json!({"tools": [tool("query")]}));
    let router = Router::over(&[&peer]).await;
    let caller = router.client(Session).await;
    let query = async || caller.call("a_query", json!({"region": "north"})).await;
    query().await.text();

    peer.intercept(|request| match request.rpc_method().as_str() {
        "tools/list" => Some(request.result(query_tool())),
        "tools/call" if request.header("Mcp-Param-Region").is_none() => {
            Some(request.error(400, -32020, "Header mismatch"))
        }
        _ => None,
    });

    // A session client knows nothing of these headers, so it can't mend this itself.
    assert_eq!(query().await.status, 200);
    assert_eq!(query().await.text(), "a");
}
