//! Replies that real servers send against the letter of the protocol, each with one clear meaning.

use mcp_router_tests::{Reply, Request};
use serde_json::{Value, json};

use super::Era::{self, Session};
use super::{Peer, Router, notification, said, tool};

/// One test for each way to wrap `$answer`, the text of a JSON-RPC answer to `$request`.
macro_rules! understood {
    ($($test:ident: |$request:pat_param, $answer:pat_param| $reply:expr;)+) => {$(
        #[tokio::test]
        async fn $test() {
            assert_understood(|$request, $answer| $reply).await;
        }
    )+};
}

/// Lists are read whole and calls are relayed, so each wrapping is tried on both, from both eras.
async fn assert_understood(wrap: fn(&Request, String) -> Reply) {
    let peer = Peer::new("a", Session);
    peer.intercept(move |request| match request.rpc_method().as_str() {
        "tools/list" => Some(wrap(request, request.answer(json!({"tools": [tool("bent")]})))),
        "tools/call" => Some(wrap(request, request.answer(said("understood é")))),
        _ => None,
    });
    let router = Router::over(&[&peer]).await;

    for client in [Session, Era::Stateless] {
        let caller = router.client(client).await;
        assert_eq!(caller.tool_names().await, ["a_bent"]);
        let mut message = caller.message("tools/call", json!({"name": "a_bent"}));
        message["id"] = json!(41);
        let response = caller.send(&message).await;
        assert_eq!(response.text(), "understood é");
        assert_eq!(response.answer().get("error"), None);
        assert_eq!(response.answer()["id"], 41);
    }
}

fn stream(text: String) -> Reply {
    Reply::events().chunk(text)
}

fn edited(answer: &str, edit: impl FnOnce(&mut Value)) -> Value {
    let mut answer = serde_json::from_str(answer).unwrap();
    edit(&mut answer);
    answer
}

fn pretty(answer: &str) -> String {
    format!("{:#}", edited(answer, |_| ()))
}

fn log() -> Value {
    notification("notifications/message", json!({"level": "info", "data": "working"}))
}

understood! {
    lines_end_in_crlf: |_, answer| stream(format!("event: message\r\ndata: {answer}\r\n\r\n")).trickle();
    lines_end_in_cr: |_, answer| stream(format!("event:message\rdata:{answer}\r\r")).hang();
    a_priming_event_comes_first: |_, answer| stream(format!("id: 1\nretry: 500\ndata:\n\nid: 2\ndata: {answer}\n\n"));
    comments_come_between_fields: |_, answer| stream(format!(": ping\n\nevent: message\n: ok\ndata: {answer}\n\n"));
    the_event_is_named_after_its_data: |_, answer| stream(format!("data: {answer}\nevent: message\n\n"));
    data_spans_many_lines: |_, answer| stream(format!("data: {}\n\n", pretty(&answer).replace('\n', "\ndata: ")));
    a_stream_starts_with_a_byte_order_mark: |_, answer| stream(format!("\u{feff}data: {answer}\n\n")).trickle();
    other_events_carry_no_json: |_, answer| stream(format!("event: ping\ndata: 12:00\n\ndata: {answer}\n\n"));
    a_heartbeat_is_an_unnamed_event: |_, answer| stream(format!("data: ping\n\ndata: {{}}\n\ndata: {answer}\n\n"));
    a_broken_notification_comes_first: |_, answer| Reply::events().event(r#"{"method":"m","params":{},}"#).event(answer);
    a_broken_answer_comes_first: |_, answer| Reply::events().event(r#"{"result":{"a":1} oops"#).event(answer);
    an_end_marker_follows: |_, answer| stream(format!("data: {answer}\n\ndata: [DONE]\n\n"));
    the_stream_stays_open: |_, answer| Reply::events().event(answer).hang();
    the_last_event_is_not_ended: |_, answer| stream(format!("data: {answer}"));
    the_last_event_is_not_ended_and_the_stream_stays_open: |_, answer| stream(format!("data: {answer}\n")).hang();
    a_stream_ends_by_closing: |_, answer| {
        Reply::head(200).header("Content-Type", "text/event-stream").send(format!("data: {answer}\n\n")).close()
    };
    an_answer_to_something_else_comes_first: |_, answer| {
        Reply::events().event(json!({"jsonrpc": "2.0", "id": "stale", "result": said("stale")})).event(answer)
    };

    an_event_holds_a_batch: |_, answer| Reply::events().event(format!("[{}, {answer}, {}]", log(), log()));
    the_body_is_a_batch: |_, answer| Reply::json(200, format!("[{answer}]"));
    the_json_is_indented: |_, answer| Reply::json(200, format!("\r\n{}\n", pretty(&answer)));
    the_json_starts_with_a_byte_order_mark: |_, answer| Reply::json(200, format!("\u{feff}{answer}"));
    the_error_is_null: |_, answer| Reply::json(200, edited(&answer, |answer| answer["error"] = Value::Null));
    the_method_is_null: |_, answer| Reply::events().event(edited(&answer, |answer| answer["method"] = Value::Null));
    jsonrpc_is_missing: |_, answer| Reply::json(200, answer.replace(r#""jsonrpc":"2.0","#, ""));
    the_id_comes_last: |request, answer| {
        let result = &edited(&answer, |_| ())["result"];
        Reply::events().event(format!(r#"{{"result":{result},"jsonrpc":"2.0","id":{}}}"#, request.id().unwrap()))
    };
    a_numeric_id_comes_back_as_text: |request, answer| {
        let id = request.id().unwrap().trim_matches('"');
        Reply::events().event(edited(&answer, |answer| answer["id"] = json!(id)))
    };

    the_content_type_has_capitals_and_a_charset: |_, answer| {
        Reply::body(200, "Text/Event-Stream; charset=UTF-8", format!("data: {answer}\n\n"))
    };
    json_is_labelled_as_text: |_, answer| Reply::body(200, "text/plain", answer);
    json_has_no_label: |_, answer| Reply::chunked(200).chunk(answer);
    json_is_labelled_as_events: |_, answer| Reply::body(200, "text/event-stream", answer);
    events_are_labelled_as_json: |_, answer| Reply::json(200, format!("event: message\ndata: {answer}\n\n"));
    the_status_is_another_success: |_, answer| Reply::json(201, answer);
}

#[tokio::test]
async fn an_error_that_lacks_the_id_still_answers_the_call() {
    let peer = Peer::new("a", Session);
    let router = Router::over(&[&peer]).await;
    let caller = router.client(Session).await;
    let error = json!({"code": -32602, "message": "b must be even"});

    for streamed in [false, true] {
        let answer = json!({"jsonrpc": "2.0", "id": null, "error": error, "result": null});
        peer.intercept_method("tools/call", move |_| {
            if streamed { Reply::events().event(&answer) } else { Reply::json(200, &answer) }
        });
        let answer = caller.run("a_whoami").await.answer();
        assert!(answer["error"] == error && answer["id"].is_u64(), "{answer}");
    }
}

#[tokio::test]
async fn a_batch_reaches_the_client_as_single_messages() {
    let peer = Peer::new("a", Session);
    let router = Router::over(&[&peer]).await;
    let (stream, call) = peer.start_call(&router.client_with(Session, json!({"roots": {}})).await).await;

    call.send(json!([log(), {"jsonrpc": "2.0", "id": 0, "method": "roots/list"}]));
    call.finish("done");

    let methods: Vec<_> =
        stream.finish().await.messages().iter().map(|message| message["method"].clone()).collect();
    assert_eq!(
        json!(methods),
        json!(["notifications/progress", "notifications/message", "roots/list", null])
    );
}

#[tokio::test]
async fn a_question_with_the_calls_own_id_is_not_its_answer() {
    let peer = Peer::new("a", Session);
    let router = Router::over(&[&peer]).await;
    let (mut stream, call) = peer.start_call(&router.client_with(Session, json!({"roots": {}})).await).await;

    call.ask(&call.request.json()["id"], "roots/list", json!({}));
    call.finish("done");

    assert_eq!(stream.next_message().await["method"], "roots/list");
    assert_eq!(stream.finish().await.text(), "done");
}

#[tokio::test]
async fn nulls_in_a_list_mean_nothing_more() {
    let (a, b) = (Peer::new("a", Session), Peer::new("b", Session));
    a.answer("tools/list", json!({"tools": [tool("whoami")], "nextCursor": null}));
    b.answer("tools/list", json!({"tools": null}));
    let router = Router::over(&[&a, &b]).await;

    let result = router.client(Session).await.list_tools().await.result();

    assert_eq!(result["tools"], json!([tool("a_whoami")]));
    assert!(
        result.get("nextCursor").is_none() && result["_meta"]["mcp-router/unavailable"].is_null(),
        "{result}"
    );
}

#[tokio::test]
async fn an_empty_cursor_is_followed_but_not_in_circles() {
    let (paged, circular) = (Peer::new("paged", Session), Peer::new("circular", Session));
    paged.intercept_method("tools/list", |request| match request.json()["params"].get("cursor") {
        None => request.result(json!({"tools": [tool("first")], "nextCursor": ""})),
        Some(_) => request.result(json!({"tools": [tool("second")]})),
    });
    circular.answer("tools/list", json!({"tools": [tool("only")], "nextCursor": ""}));
    let router = Router::over(&[&paged, &circular]).await;

    let names = router.client(Session).await.tool_names().await;

    assert_eq!(names, ["paged_first", "paged_second", "circular_only"]);
    assert!(circular.count("tools/list") <= 2);
}
