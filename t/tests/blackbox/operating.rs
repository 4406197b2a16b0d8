//! The module in any nginx, without the registry: configured by directives alone, and watched.

mod curl;
mod egress;
mod examples;
mod identity;
mod imports;
mod inheritance;
mod metrics;
mod neighbours;
mod outcomes;
mod refusals;
mod scrape;
mod sessions;
mod transports;
mod variables;

use mcp_router_tests::{Client, Config, Mock, Nginx, Reply, Request, eventually};
use serde_json::json;

const PASSWORD: &str = "open-sesame";
const BASIC_AUTH: &str = "auth_basic mcp; auth_basic_user_file mcp.htpasswd;";
const VEND_SECRET: &str = "the-vends-signing-secret";

/// No server yet, but the passwords of alice, bob and carol, and a secret for a vend.
fn base() -> Config {
    let passwords = ["alice", "bob", "carol"].map(|user| format!("{user}:{{PLAIN}}{PASSWORD}\n"));
    Config::new().file("mcp.htpasswd", passwords.concat()).env("SECRET_KEY", VEND_SECRET)
}

/// The router `team` at `/mcp`, behind `auth_basic`.
fn router(directives: &str) -> Config {
    base().server(router_at("/mcp", "team", directives))
}

fn router_at(path: &str, id: &str, directives: &str) -> String {
    format!("location = {path} {{ {BASIC_AUTH} mcp_router {id}; mcp_user $remote_user; {directives} }}")
}

/// The internal location `/_NAME`.
fn location(name: &str, peer: &Mock, directives: &str) -> String {
    format!("location = /_{name} {{ internal; proxy_pass {}; {directives} }}", peer.url())
}

/// The location `/_NAME`, whose credentials the vend knows as `/NAME`.
fn brokered(name: &str, backend: &Mock, directives: &str) -> String {
    location(name, backend, &format!("mcp_egress /{name} {}; {directives}", backend.origin()))
}

/// A router that imports all of `backend`, at `/_a`.
fn over(backend: &Mock, directives: &str) -> Config {
    router(&format!("mcp_import /_a; {directives}")).server(location("a", backend, ""))
}

/// Like [`over`], with a credential from `vend`.
fn brokered_over(backend: &Mock, vend: &Mock, directives: &str) -> Config {
    router(&format!("mcp_import /_a; mcp_vend /_vend; {directives}"))
        .server(brokered("a", backend, ""))
        .server(location("vend", vend, ""))
}

/// A vend that is not the registry's. The credential of alice for `/a` is `key-of-alice/a`.
fn vend() -> Mock {
    Mock::new(vended)
}

fn vended(request: &Request) -> Reply {
    let (user, body) = (request.header("X-Internal-Token").unwrap(), request.json());
    let credential = format!("key-of-{user}{}", body["server_path"].as_str().unwrap());
    Reply::json(200, json!({"access_token": credential}))
}

fn client(nginx: &Nginx, user: &str) -> Client {
    nginx.client_at("/mcp").with_password(user, PASSWORD)
}

async fn session(nginx: &Nginx, user: &str) -> Client {
    client(nginx, user).connect().await
}

/// The result of `tools/list` for tools that have nothing but a name.
fn tools(names: &[&str]) -> serde_json::Value {
    let tool = |name| json!({"name": name, "inputSchema": {"type": "object"}});
    json!({"tools": names.iter().map(tool).collect::<Vec<_>>()})
}

/// The first line of an access log that starts with `start`. nginx writes it after the response has left.
async fn logged(nginx: &Nginx, file: &str, start: &str) -> String {
    let find = || nginx.read(file).lines().find(|line| line.starts_with(start)).map(str::to_owned);
    eventually(&format!("a line {start:?} in {file}"), async || find().is_some()).await;
    find().unwrap()
}
