//! The stateless era's questions: a result that asks for input, and a retry that brings it.

use mcp_router_tests::Reply;
use serde_json::{Value, json};

use super::Era::{Session, Stateless};
use super::{Peer, Router};

fn input_required() -> Value {
    let question =
        json!({"method": "elicitation/create", "params": {"message": "Who?", "requestedSchema": {}}});
    json!({"resultType": "input_required", "inputRequests": {"who": question}, "requestState": "é \"opaque\""})
}

#[tokio::test]
async fn questions_state_and_answers_pass_untouched_for_all_three_methods() {
    let peer = Peer::new("a", Stateless);
    let router = Router::start(Router::config(&[&peer], "").workers(2)).await;
    let caller = router.client_with(Stateless, json!({"elicitation": {}})).await;
    let answers = json!({"who": {"action": "accept", "content": {"name": "Ada"}}});

    for (method, mut params) in [
        ("tools/call", json!({"name": "a_whoami"})),
        ("prompts/get", json!({"name": "a_greet"})),
        ("resources/read", json!({"uri": "note://a/readme"})),
    ] {
        peer.answer(method, input_required());
        let mut interim = caller.request(method, params.clone()).await.result();
        interim.as_object_mut().unwrap().remove("_meta");
        assert_eq!(interim, input_required(), "{method}");

        peer.behave();
        params["inputResponses"] = answers.clone();
        params["requestState"] = interim["requestState"].take();
        assert_eq!(caller.request(method, params).await.result()["resultType"], "complete");
        let retry = peer.last(method).json()["params"].take();
        assert_eq!(
            (&retry["inputResponses"], &retry["requestState"]),
            (&answers, &input_required()["requestState"])
        );
    }
}

#[tokio::test]
async fn a_list_that_asks_for_input_counts_as_a_failed_backend() {
    let (a, b) = (Peer::new("a", Stateless), Peer::new("b", Stateless));
    a.answer("tools/list", input_required());
    let router = Router::over(&[&a, &b]).await;
    router.allow_failures();

    let response = router.client(Stateless).await.list_tools().await;

    assert_eq!(response.listed("tools", "name"), ["b_whoami", "b_live"]);
    assert_eq!(response.result()["resultType"], "complete");
    assert_eq!(response.result()["_meta"]["mcp-router/unavailable"][0]["backend"], "/_a");
}

#[tokio::test]
async fn a_session_client_never_takes_a_request_for_input_as_the_result() {
    let peer = Peer::new("a", Stateless);
    peer.answer("tools/call", input_required());
    let router = Router::over(&[&peer]).await;
    router.allow_log("mcp_router:");

    let answer = router.client(Session).await.run("a_whoami").await.answer();

    assert!(answer["error"].is_object() || answer["result"]["isError"] == true, "{answer}");
}

#[tokio::test]
async fn a_session_backends_url_elicitation_reaches_a_stateless_client_in_its_own_form() {
    const LINK: &str = "https://wiki.example.test/connect";
    let peer = Peer::new("a", Session);
    peer.intercept_method("tools/call", |request| {
        let elicitation = json!({"mode": "url", "elicitationId": "e1", "url": LINK, "message": "Connect"});
        let error =
            json!({"code": -32042, "message": "Connect first", "data": {"elicitations": [elicitation]}});
        Reply::json(200, json!({"jsonrpc": "2.0", "id": request.json()["id"], "error": error}))
    });
    let router = Router::over(&[&peer]).await;
    router.allow_refusals();

    let able = router.client_with(Stateless, json!({"elicitation": {"url": {}}})).await;
    let result = able.run("a_whoami").await.result();
    assert_eq!(result["resultType"], "input_required");
    let (key, question) = result["inputRequests"].as_object().unwrap().iter().next().unwrap();
    let params = json!({"mode": "url", "url": LINK, "message": "Connect"});
    assert_eq!(*question, json!({"method": "elicitation/create", "params": params}));

    let unable = router.client(Stateless).await.run("a_whoami").await;
    assert_ne!(unable.answer()["error"]["code"], -32042);
    assert_ne!(unable.answer()["result"]["resultType"], "input_required");

    peer.behave();
    let retry = json!({"name": "a_whoami", "inputResponses": {key: {"action": "accept"}}});
    assert_eq!(able.request("tools/call", retry).await.text(), "a");
    assert!(!peer.last("tools/call").contains("inputResponses"));
}

#[tokio::test]
async fn a_missing_capability_is_an_ordinary_error_to_a_session_client() {
    let peer = Peer::new("a", Stateless);
    peer.intercept_method("tools/call", |request| request.error(400, -32021, "This tool needs elicitation"));
    let router = Router::over(&[&peer]).await;

    let response = router.client_with(Session, json!({"elicitation": {}})).await.run("a_whoami").await;

    assert!(response.assert_refused(200).contains("elicitation"));
}
