//! Backends that keep to the protocol's form and never come to an end. Memory is capped.

use std::sync::atomic::{AtomicUsize, Ordering};

use mcp_router_tests::{Backend, Mock, Nginx, Reply, Request, Script, line};
use serde_json::json;

use super::{MEGABYTE, assert_growth_below, echoing, forever, plain, user};

async fn capped(backend: &Mock, directives: &str) -> Nginx {
    let nginx = Nginx::start(plain(backend, directives)).await;
    nginx.cap_memory(64 * MEGABYTE);
    nginx
}

/// An answer to `request` up to where `rest` leaves off.
fn unfinished(request: &Request, rest: &str) -> Reply {
    Reply::events().chunk(format!(r#"data: {{"id":{},{rest}"#, request.id().unwrap()))
}

#[tokio::test]
async fn whatever_has_to_be_held_ends_at_mcp_max_message_size() {
    let replies: [Script; 9] = [
        |_| Reply::events().chunks(forever("x")),
        |_| Reply::events().chunks(forever("\n")),
        |_| Reply::events().chunks(forever("data:\n")),
        |_| Reply::events().chunks(forever("data: not JSON\n\n")),
        |_| Reply::events().chunk(r#"data: {"id":"#).chunks(forever("1")),
        |request| unfinished(request, r#""error":{"message":""#).chunks(forever("x")),
        |request| unfinished(request, r#""params":"#).chunks(forever("[")),
        |request| unfinished(request, r#""result":{""#).chunks(forever("k")),
        |request| unfinished(request, r#""result":{}"#).chunks(forever(r#","error":null"#)),
    ];
    let backend = echoing();
    let nginx = capped(&backend, "mcp_max_message_size 256k;").await;
    nginx.expect_log(line::FAULT);
    let client = user(&nginx, 0).connect().await;

    for (case, reply) in replies.into_iter().enumerate() {
        eprintln!("case {case}");
        backend.intercept_method("tools/call", reply);
        assert!(client.run("echo").await.assert_error(200, -32603).contains("mcp_max_message_size"));
    }
}

#[tokio::test]
async fn an_http_error_with_an_endless_body_gives_one_error() {
    let backend = Mock::mcp(|_| Reply::chunked(500).chunks(forever("x")));
    let nginx = capped(&backend, "mcp_subrequest_timeout 1h;").await;
    nginx.expect_log(line::FAULT);

    assert!(user(&nginx, 0).connect().await.run("echo").await.assert_error(200, -32603).contains("500"));
}

#[tokio::test]
async fn an_endless_result_streams_in_flat_memory_whatever_its_shape() {
    let shapes =
        [(r#""_meta":{"a":""#, "x"), (r#""content":"#, "["), (r#""a":0"#, r#","isError":false"#), ("", " ")];
    let backend = echoing();
    let nginx = capped(&backend, "mcp_max_message_size 256k;").await;
    let client = user(&nginx, 0).stateless();
    client.run("echo").await.result();
    let before = nginx.peak_memory();

    for (start, piece) in shapes {
        backend.intercept_method("tools/call", move |request| {
            let start = format!(r#"{{"id":{},"result":{{{start}"#, request.id().unwrap());
            Reply::chunked(200).chunk(start).chunks(forever(piece))
        });
        let mut stream = client.begin("tools/call", json!({"name": "echo"})).await;
        while stream.body.len() < 8 * MEGABYTE {
            assert!(stream.read().await, "{start}{piece} ended");
        }
    }

    assert_growth_below(&nginx, before, nginx.peak_memory(), 6 * MEGABYTE);
}

#[tokio::test]
async fn a_flood_of_messages_that_nobody_gets_does_not_starve_other_requests() {
    let backend = echoing();
    let nginx = capped(&backend, "").await;
    let client = user(&nginx, 0).connect().await;
    backend.intercept_method("tools/call", |_| {
        let first = Reply::events().event(json!({"jsonrpc": "2.0", "method": "notifications/other"}));
        first.chunks(forever("data: {\"id\":\"another\",\"result\":{}}\n\n"))
    });
    let flooded = client.begin("tools/call", json!({"name": "echo"})).await;
    backend.behave();

    for _ in 0..5 {
        assert_eq!(client.run("echo").await.text(), "{}");
    }
    assert!(flooded.is_event_stream());
}

#[tokio::test]
async fn a_backend_can_ask_the_router_1000_questions_in_one_reply() {
    let backend = Mock::mcp(|_| Reply::events().chunks(forever("data: {\"id\":1,\"method\":\"ping\"}\n\n")));
    let nginx = capped(&backend, "").await;
    nginx.expect_log(line::FAULT);

    assert!(user(&nginx, 0).stateless().run("echo").await.assert_error(200, -32603).contains("1000"));

    assert_eq!(backend.count(""), 1000);
}

#[tokio::test]
async fn a_reply_is_resumed_1000_times() {
    let (backend, events) = (echoing(), AtomicUsize::new(0));
    backend.intercept(move |request| {
        let event = format!("id: {}\nretry: 0\ndata:\n\n", events.fetch_add(1, Ordering::Relaxed));
        (request.method == "GET" || request.rpc_method() == "tools/call")
            .then(|| Reply::events().chunk(event))
    });
    let nginx = capped(&backend, "").await;
    nginx.expect_log(line::FAULT);

    user(&nginx, 0).connect().await.run("echo").await.assert_error(200, -32603);

    assert_eq!((backend.count("tools/call"), backend.count("")), (1, 1000));
}

#[tokio::test]
async fn a_call_is_put_off_16_times() {
    let backend = Backend::modern("a");
    backend.intercept_method("tools/call", |request| {
        request.result(json!({"resultType": "input_required", "requestState": "later"}))
    });
    let nginx = capped(&backend, "").await;
    nginx.expect_log(line::FAULT);

    assert!(user(&nginx, 0).connect().await.run("echo").await.assert_error(200, -32603).contains("16"));

    assert_eq!(backend.count("tools/call"), 16);
}

#[tokio::test]
async fn lists_that_are_cached_for_ever_more_sessions_take_bounded_memory() {
    let description = "x".repeat(4 * MEGABYTE);
    let list = format!(r#"{{"tools":[{{"name":"big","description":"{description}"}}]}}"#);
    let backend = Mock::mcp(move |request| {
        Reply::chunked(200)
            .chunk(format!(r#"{{"id":{},"result":"#, request.id().unwrap()))
            .chunk(list.clone())
            .chunk("}")
    });
    let nginx = Nginx::start(plain(&backend, "mcp_list_cache 1h; mcp_list_timeout 1h;")).await;
    // Without eviction, the lists and their rendered forms would take twice this.
    nginx.cap_memory(128 * MEGABYTE);

    for _ in 0..32 {
        let client = user(&nginx, 0).connect().await;
        assert!(client.list_tools().await.body.len() > 4 * MEGABYTE);
    }
}
