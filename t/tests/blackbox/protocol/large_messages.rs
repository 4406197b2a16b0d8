//! Results past 64 KB stream instead of being held, which must not change what they mean.

use mcp_router_tests::{Reply, Request};
use serde_json::{Value, json};

use super::Era::{self, Session, Stateless};
use super::questions::reply;
use super::{Peer, Router, notification, said};

in_each_pair!(a_large_notification_is_relayed, a_large_error_is_relayed, a_large_result_may_name_its_id_last);
in_each_era!(a_large_resource_has_its_hints_once);

fn filler() -> String {
    "\"é\" ".repeat(50_000)
}

/// The reply as plain JSON, then as an event.
fn both_forms() -> [fn(String) -> Reply; 2] {
    [|answer| Reply::json(200, answer), |answer| Reply::events().event(answer)]
}

async fn a_large_notification_is_relayed(client: Era, backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::over(&[&peer]).await;
    let (mut stream, call) = peer.start_call(&router.client(client).await).await;

    let token = call.request.json()["params"]["_meta"]["progressToken"].take();
    call.send(notification(
        "notifications/progress",
        json!({"progressToken": token, "progress": 2, "message": filler()}),
    ));
    call.finish("done");

    let report = stream.next_message().await["params"].take();
    assert!(report["progressToken"] == "token" && report["message"] == filler());
    assert_eq!(stream.finish().await.text(), "done");
}

async fn a_large_error_is_relayed(client: Era, backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::over(&[&peer]).await;
    let caller = router.client(client).await;

    for form in both_forms() {
        peer.intercept_method("tools/call", move |request| {
            let error = json!({"code": -32000, "message": "It broke", "data": filler()});
            form(json!({"jsonrpc": "2.0", "id": request.json()["id"], "error": error}).to_string())
        });
        assert!(caller.run("a_whoami").await.answer()["error"]["data"] == filler());
    }
}

/// The TypeScript SDK writes its members in this order.
async fn a_large_result_may_name_its_id_last(client: Era, backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::over(&[&peer]).await;
    let caller = router.client(client).await;
    let answer = |request: &Request| {
        format!(r#"{{"result":{},"jsonrpc":"2.0","id":{}}}"#, said(&filler()), request.id().unwrap())
    };

    for form in both_forms() {
        peer.intercept_method("tools/call", move |request| form(answer(request)));
        let message = caller.message("tools/call", json!({"name": "a_whoami"}));
        let response = caller.send(&message).await;
        assert!(response.text() == filler());
        assert_eq!(response.answer()["id"], message["id"]);
    }
}

async fn a_large_resource_has_its_hints_once(backend: Era) {
    let peer = Peer::new("a", backend);
    peer.answer("resources/read", json!({"contents": [{"uri": "note://a/readme", "text": filler()}]}));
    let router = Router::over(&[&peer]).await;

    let response =
        router.client(Stateless).await.request("resources/read", json!({"uri": "note://a/readme"})).await;

    assert_eq!(response.result()["ttlMs"], if backend == Session { 0 } else { 60_000 });
    for member in ["resultType", "ttlMs", "cacheScope"] {
        assert_eq!(response.body_text().matches(member).count(), 1, "{member}");
    }
}

#[tokio::test]
async fn a_large_question_and_its_large_answer_make_the_round_trip() {
    let peer = Peer::new("a", Session);
    let router = Router::over(&[&peer]).await;
    router.allow_log("buffered to a temporary file");
    let caller = router.client_with(Session, json!({"sampling": {}})).await;
    let (mut stream, call) = peer.start_call(&caller).await;

    call.ask(&json!(0), "sampling/createMessage", json!({"systemPrompt": filler()}));
    let question = stream.next_message().await;
    reply(&caller, &question, said(&filler())).await;

    assert!(question["params"]["systemPrompt"] == filler());
    assert!(
        peer.wait_for_answer().await.json() == json!({"jsonrpc": "2.0", "id": 0, "result": said(&filler())})
    );
    call.finish("done");
    assert_eq!(stream.finish().await.text(), "done");
}

#[tokio::test]
async fn large_structured_content_is_an_object_or_absent_for_a_session_client() {
    let peer = Peer::new("a", Stateless);
    let mut result = said(&filler());
    result["structuredContent"] = json!([filler()]);
    peer.answer("tools/call", result);
    let router = Router::over(&[&peer]).await;

    let result = router.client(Session).await.run("a_whoami").await.result();

    assert!(result.get("structuredContent").is_none_or(Value::is_object));
}
