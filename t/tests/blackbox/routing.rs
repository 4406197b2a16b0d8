//! Where a request goes, and how often, when callers and backends don't all see the same.

mod bounds;
mod callers;
mod filters;
mod sending;

use mcp_router_tests::{Client, Config, Mock, Nginx, line};
use serde_json::{Value, json};

/// A router over the locations `/_a`, `/_b` and so on. These tests are not about the log.
async fn serve(backends: &[&Mock], directives: &str) -> Nginx {
    let mut config = Config::new().file("users", "alice:{PLAIN}pw\nbob:{PLAIN}pw\n").server(format!(
        "location = /mcp {{ auth_basic mcp; auth_basic_user_file users;
            mcp_router team; mcp_user $remote_user; {directives} }}"
    ));
    for (name, backend) in ('a'..).zip(backends) {
        config = config.server(format!("location = /_{name} {{ internal; proxy_pass {}; }}", backend.url()));
    }
    let nginx = Nginx::start(config).await;
    for pattern in [line::REFUSAL, line::FAULT, line::UPSTREAM, line::SPILLED_BODY] {
        nginx.allow_log(pattern);
    }
    nginx
}

fn client(nginx: &Nginx, user: &str) -> Client {
    nginx.client_at("/mcp").with_password(user, "pw")
}

fn tools(names: &[&str]) -> Value {
    let tool = |name| json!({"name": name, "inputSchema": {"type": "object"}});
    json!({"tools": names.iter().map(tool).collect::<Vec<_>>()})
}
