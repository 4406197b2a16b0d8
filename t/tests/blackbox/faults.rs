//! Bad input, bad peers and failing machines.

mod bodies;
mod costly_lists;
mod departures;
mod echoes;
mod endless;
mod full_zone;
mod injection;
mod journey;
mod limits;
mod matrix;
mod smuggling;
mod wire;
mod workers;

use bytes::Bytes;
use futures_util::{Stream, stream};
use mcp_router_tests::{Client, Config, Mock, Nginx, Reply, Request, eventually, in_time};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const MEGABYTE: usize = 1 << 20;

/// The users of [`plain`] are `user0`, `user1` and so on.
const USERS: usize = 20;

/// Directives alone: `/mcp` has the backend's `echo`, its other tools under `a_`, and `directives`.
fn plain(backend: &Mock, directives: &str) -> Config {
    let url = backend.url();
    let passwords: String = (0..USERS).map(|number| format!("user{number}:{{PLAIN}}secret\n")).collect();
    Config::new().file("users", passwords).server(format!(
        "location = /mcp {{
            auth_basic mcp;
            auth_basic_user_file users;
            mcp_router team;
            mcp_user $remote_user;
            mcp_tool echo /_a;
            mcp_import /_a prefix=a_;
            {directives}
        }}
        location /_a {{ internal; proxy_pass {url}; proxy_http_version 1.1; }}
        location = /metrics {{ mcp_metrics; }}"
    ))
}

fn user(nginx: &Nginx, number: usize) -> Client {
    nginx.client_at("/mcp").with_password(&format!("user{number}"), "secret")
}

/// Makes the server speak HTTP/2 alone, in the one spelling that every nginx knows.
fn http2(config: Config) -> Config {
    config.listen("http2")
}

/// What newer versions of nginx say about that spelling.
const OLD_HTTP2_SPELLING: &str = "[warn]*http2\" directive is deprecated";

/// A backend that has `echo`, which answers with its arguments.
fn echoing() -> Mock {
    Mock::mcp(echo)
}

fn echo(request: &Request) -> Reply {
    match request.rpc_method().as_str() {
        "tools/list" => request.result(json!({"tools": [tool("echo")]})),
        "tools/call" => request.text_result(&request.json()["params"]["arguments"].to_string()),
        _ => request.error(200, -32601, "no such method"),
    }
}

fn tool(name: &str) -> Value {
    json!({"name": name, "inputSchema": {"type": "object"}})
}

/// `piece` over and over, in chunks that are large enough to be fast.
fn forever(piece: &str) -> impl Stream<Item = Bytes> + use<> {
    stream::repeat(Bytes::from(piece.repeat(1 + 64 * 1024 / piece.len())))
}

async fn metrics(nginx: &Nginx) -> String {
    nginx.client_at("/metrics").get().await.finish().await.body_text()
}

/// The descriptors of workers that have started, and serve nobody.
async fn idle_descriptors(nginx: &Nginx) -> usize {
    // The end of a connection shows that the worker has started, and has let go of it. Not so after a response,
    // when nginx may linger with one direction closed.
    let mut socket = TcpStream::connect(nginx.address()).await.unwrap();
    socket.shutdown().await.unwrap();
    _ = in_time("nginx to close", socket.read_to_end(&mut Vec::new())).await;
    nginx.descriptors()
}

async fn until_descriptors_are_back(nginx: &Nginx, idle: usize, after: &str) {
    eventually(&format!("every descriptor to close after {after}"), async || nginx.descriptors() <= idle)
        .await;
}

#[track_caller]
fn assert_growth_below(nginx: &Nginx, before: usize, after: usize, limit: usize) {
    let growth = after.saturating_sub(before);
    assert!(growth < limit || !nginx.memory_is_measurable(), "the worker grew by {growth} bytes");
}
