//! Large values that a peer gets the router to repeat many times within one request. Memory is capped.

use futures_util::StreamExt;
use mcp_router_tests::{Mock, Nginx, Reply};
use serde_json::json;

use super::{MEGABYTE, forever, plain, user};

async fn capped(backend: &Mock) -> Nginx {
    let directives = "client_body_buffer_size 1m; mcp_list_timeout 1h; mcp_session_retries 20;";
    let nginx = Nginx::start(plain(backend, directives)).await;
    nginx.cap_memory(128 * MEGABYTE);
    nginx.allow_log("mcp_router: ");
    nginx
}

#[tokio::test]
async fn a_clients_progress_token_in_a_burst_of_progress() {
    let backend = Mock::mcp(|request| {
        let params =
            json!({"progressToken": request.json()["params"]["_meta"]["progressToken"], "progress": 1});
        let progress = json!({"jsonrpc": "2.0", "method": "notifications/progress", "params": params});
        Reply::events().chunks(forever(&format!("data: {progress}\n\n")))
    });
    let nginx = capped(&backend).await;
    let call = json!({"name": "echo", "_meta": {"progressToken": "t".repeat(900_000)}});

    let mut stream = user(&nginx, 0).stateless().begin("tools/call", call).await;

    // Progress or a refusal will do.
    assert!(stream.read().await);
}

#[tokio::test]
async fn the_id_of_a_backends_pings() {
    let ping = json!({"jsonrpc": "2.0", "id": "i".repeat(MEGABYTE), "method": "ping"});
    let backend = Mock::mcp(move |request| {
        let pings = forever(&format!("data: {ping}\n\n")).take(200);
        Reply::events().chunks(pings).event(request.answer("{}"))
    });
    let nginx = capped(&backend).await;

    user(&nginx, 0).stateless().run("echo").await.answer();

    assert_eq!(backend.count("tools/call"), 1);
}

#[tokio::test]
async fn a_cursor_whose_session_is_never_found() {
    let page = json!({"tools": [], "nextCursor": "c".repeat(6 * MEGABYTE)}).to_string();
    let backend = Mock::mcp(move |request| match request.body.len() {
        ..MEGABYTE => request.result(&page),
        _ => Reply::status(404),
    });
    let nginx = capped(&backend).await;

    let list = user(&nginx, 0).connect().await.list_tools().await.result();

    assert!(list["_meta"]["mcp-router/unavailable"].is_array(), "{list}");
}
