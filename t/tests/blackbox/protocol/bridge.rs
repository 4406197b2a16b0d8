//! What a message gains and loses between the eras.

use std::collections::HashSet;

use mcp_router_tests::{Reply, Response};
use serde_json::{Value, json};

use super::Era::{self, Session, Stateless};
use super::{Peer, Router, reserved, said, tool};

in_each_pair!(
    prompts_resources_and_completions_reach_their_backend,
    arguments_results_and_ids_keep_their_bytes,
    a_result_too_large_to_hold_is_whole,
    a_call_needs_no_arguments,
    questions_are_declared_only_where_they_can_be_relayed,
);

async fn prompts_resources_and_completions_reach_their_backend(client: Era, backend: Era) {
    let (a, b) = (Peer::new("a", client), Peer::new("b", backend));
    let router = Router::over(&[&a, &b]).await;
    let caller = router.client(client).await;
    let complete = async |reference: Value| {
        let params = json!({"ref": reference, "argument": {"name": "page", "value": ""}});
        caller.request("completion/complete", params).await.result()["completion"]["values"][0].take()
    };

    let prompt = caller.request("prompts/get", json!({"name": "b_greet"})).await.result();
    assert_eq!(prompt["messages"][0]["content"]["text"], "b");
    assert_eq!(b.last("prompts/get").json()["params"]["name"], "greet");
    for uri in ["note://b/readme", "note://b/pages/3"] {
        assert_eq!(
            caller.request("resources/read", json!({"uri": uri})).await.listed("contents", "text"),
            ["b"]
        );
    }
    assert_eq!(complete(json!({"type": "ref/prompt", "name": "b_greet"})).await, "b");
    assert_eq!(b.last("completion/complete").json()["params"]["ref"]["name"], "greet");
    assert_eq!(complete(json!({"type": "ref/resource", "uri": "note://b/pages/{page}"})).await, "b");
}

async fn arguments_results_and_ids_keep_their_bytes(client: Era, backend: Era) {
    const ODD: &str = r#"{"big":12345678901234567890123, "one":1.0,"none":[],"text":"\u00e9\/"}"#;
    let peer = Peer::new("a", backend);
    peer.intercept_method("tools/call", |request| {
        request.result(format!(r#"{{"content":[],"structuredContent":{ODD}}}"#))
    });
    let router = Router::over(&[&peer]).await;
    let caller = router.client(client).await;
    let mut message = caller.message("tools/call", json!({"name": "a_whoami", "arguments": "ODD"}));
    message["id"] = json!("ID");
    let body = message.to_string().replace(r#""ODD""#, ODD).replace(r#""ID""#, "9007199254740993");

    let response =
        caller.with_header("Mcp-Method", "tools/call").with_header("Mcp-Name", "a_whoami").post(body).await;

    assert!(peer.last("tools/call").text().contains(ODD));
    assert!(response.body_text().contains(ODD), "{response:?}");
    assert!(response.body_text().contains(r#""id":9007199254740993"#), "{response:?}");
    assert_complete(client, &response);
}

async fn a_result_too_large_to_hold_is_whole(client: Era, backend: Era) {
    let text = "long ".repeat(100_000);
    let peer = Peer::new("a", backend);
    let router = Router::over(&[&peer]).await;
    let caller = router.client(client).await;

    for streamed in [false, true] {
        let mut result = said(&text);
        if backend == Stateless {
            result["resultType"] = json!("complete");
        }
        peer.intercept_method("tools/call", move |request| {
            if streamed { Reply::events().event(request.answer(&result)) } else { request.result(&result) }
        });
        let response = caller.run("a_whoami").await;
        assert!(response.text() == text, "{response:?}");
        assert_complete(client, &response);
    }
}

#[track_caller]
fn assert_complete(client: Era, response: &Response) {
    if client == Stateless {
        assert_eq!(response.result()["resultType"], "complete");
        assert_eq!(response.body_text().matches("resultType").count(), 1);
    }
}

async fn a_call_needs_no_arguments(client: Era, backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::over(&[&peer]).await;

    let response = router.client(client).await.request("tools/call", json!({"name": "a_whoami"})).await;

    assert_eq!(response.text(), "a");
}

async fn questions_are_declared_only_where_they_can_be_relayed(client: Era, backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::over(&[&peer]).await;
    let own = json!({"sampling": {"tools": {}}, "elicitation": {"form": {}}, "roots": {}});

    router.client_with(client, own.clone()).await.run("a_whoami").await.text();

    let declared = match backend {
        Session => peer.last("initialize").json()["params"]["capabilities"].take(),
        Stateless => peer.last("tools/call").json()["params"]["_meta"][reserved("clientCapabilities")].take(),
    };
    assert_eq!(declared, if client == backend { own } else { json!({}) });
}

#[tokio::test]
async fn a_session_backend_gets_the_clients_own_meta_and_nothing_of_the_stateless_era() {
    let peer = Peer::new("a", Session);
    let router = Router::over(&[&peer]).await;
    let params =
        json!({"name": "a_whoami", "_meta": {"example.test/tenant": 7, reserved("logLevel"): "info"}});

    router.client(Stateless).await.request("tools/call", params).await.text();

    let call = peer.last("tools/call");
    assert_eq!(call.json()["params"]["_meta"], json!({"example.test/tenant": 7}));
    assert_eq!(call.header_values("MCP-Protocol-Version"), ["2025-11-25"]);
    assert_ne!(call.header("Mcp-Name"), Some("a_whoami"));
}

#[tokio::test]
async fn a_stateless_backend_gets_the_clients_own_meta_and_no_session() {
    let peer = Peer::new("a", Stateless);
    let router = Router::over(&[&peer]).await;
    let caller = router.client(Session).await;
    let params = json!({"name": "a_whoami", "_meta": {"example.test/tenant": 7}});

    assert_eq!(caller.request("tools/call", params).await.text(), "a");
    assert_eq!(caller.request("ping", json!({})).await.result(), json!({}));

    let call = peer.last("tools/call");
    assert_eq!(call.json()["params"]["_meta"]["example.test/tenant"], 7);
    assert_eq!(call.session(), None);
    assert_eq!(peer.count("ping"), 0);
}

#[tokio::test]
async fn each_stateless_caller_has_one_backend_session() {
    let peer = Peer::new("a", Session);
    let router = Router::start(Router::config(&[&peer], "").workers(2)).await;
    let sessions_of = async |user| {
        let mut sessions = Vec::new();
        for _ in 0..8 {
            router.user(user).stateless().run("a_whoami").await.text();
            sessions.push(peer.last("tools/call").session().unwrap().to_owned());
        }
        sessions.dedup();
        sessions
    };

    assert_eq!(sessions_of("alice").await, ["a-1"]);
    assert_eq!(sessions_of("bob").await, ["a-2"]);
}

#[tokio::test]
async fn two_calls_with_one_id_and_token_stay_apart_on_a_shared_session() {
    let peer = Peer::new("a", Session);
    let router = Router::start(Router::config(&[&peer], "").workers(2)).await;
    let caller = router.client(Stateless).await;
    let (first, first_call) = peer.start_call(&caller).await;
    let (second, second_call) = peer.start_call(&caller).await;

    assert_eq!(first_call.request.session(), second_call.request.session());
    for member in ["/id", "/params/_meta/progressToken"] {
        assert_ne!(first_call.request.json().pointer(member), second_call.request.json().pointer(member));
    }
    second_call.finish("second");
    first_call.finish("first");
    for (stream, text) in [(first, "first"), (second, "second")] {
        let response = stream.finish().await;
        assert_eq!((response.text().as_str(), &response.answer()["id"]), (text, &json!(7)));
    }
}

#[tokio::test]
async fn ids_never_repeat_on_a_shared_session_across_workers_and_reloads() {
    let peer = Peer::new("a", Session);
    let router = Router::start(Router::config(&[&peer], "").workers(2)).await;
    for _ in 0..2 {
        for _ in 0..8 {
            router.client(Stateless).await.run("a_whoami").await.text();
        }
        router.reload().await;
    }

    let calls = peer.received("tools/call");
    let distinct: HashSet<_> = calls.iter().map(|call| (call.session(), call.id())).collect();
    assert_eq!(distinct.len(), 16);
}

#[tokio::test]
async fn a_shared_session_that_the_backend_forgot_is_renewed() {
    let peer = Peer::new("a", Session);
    let router = Router::over(&[&peer]).await;
    router.allow_log("mcp_router:*session");
    let caller = router.client(Stateless).await;
    caller.run("a_whoami").await.text();

    peer.intercept(|request| {
        (request.session() == Some("a-1")).then(|| request.error(404, -32001, "Session not found"))
    });

    assert_eq!(caller.run("a_whoami").await.text(), "a");
    assert_eq!(peer.last("tools/call").session(), Some("a-2"));
}

#[tokio::test]
async fn a_session_client_never_sees_structured_content_that_is_not_an_object() {
    let peer = Peer::new("a", Stateless);
    let mut primes = tool("primes");
    primes["outputSchema"] = json!({"type": "array"});
    peer.answer("tools/list", json!({"tools": [primes]}));
    let router = Router::over(&[&peer]).await;
    let caller = router.client(Session).await;

    // The SDKs of the session era would refuse the whole list, or the whole result.
    let listed = caller.list_tools().await.result()["tools"][0].take();
    assert_eq!(listed["name"], "a_primes");
    assert!(listed.get("outputSchema").is_none_or(|schema| schema["type"] == "object"), "{listed}");

    let mut result = said("[2,3]");
    result["structuredContent"] = json!([2, 3]);
    peer.answer("tools/call", result);
    let response = caller.run("a_primes").await;
    assert_eq!(response.text(), "[2,3]");
    assert!(response.result().get("structuredContent").is_none_or(Value::is_object), "{response:?}");
}

#[tokio::test]
async fn a_client_from_before_resource_links_gets_them_as_text() {
    let peer = Peer::new("a", Stateless);
    let link = json!({"type": "resource_link", "uri": "note://a/readme", "name": "readme"});
    peer.answer("tools/call", json!({"content": [link]}));
    let router = Router::over(&[&peer]).await;

    let old = router.user("alice").with_version("2025-03-26").connect().await;
    assert!(old.run("a_whoami").await.text().contains("note://a/readme"));
    let new = router.user("alice").with_version("2025-06-18").connect().await;
    assert_eq!(new.run("a_whoami").await.result()["content"][0], link);
}
