//! The router among nginx's other directives, in its own location and in those of its backends.

use std::time::Duration;

use mcp_router_tests::{Backend, Client, Config, Gate, Mock, Nginx, Reply, eventually, line};
use serde_json::json;

use crate::tls::Terminator;

const STATIC_KEY: &str = "proxy_set_header Authorization s3cret;";

/// `/mcp` has the tool `whoami`, and `router`. `backend` follows `proxy_pass URL;` in that tool's location.
fn site(router: &str, url: &str, backend: &str) -> Config {
    Config::new().file("users", "alice:{PLAIN}secret\n").server(format!(
        "location = /mcp {{
            auth_basic mcp;
            auth_basic_user_file users;
            mcp_router team;
            mcp_user $remote_user;
            mcp_tool whoami /_a;
            {router}
        }}
        location /_a {{ internal; proxy_pass {url}; {backend} }}"
    ))
}

fn alice(nginx: &Nginx) -> Client {
    nginx.client_at("/mcp").with_password("alice", "secret")
}

/// An ordinary location at `/plain`, which shares a peer with the router's backend.
fn neighbour(url: &str, directives: &str) -> String {
    format!(
        "location = /plain {{
            proxy_pass {url};
            proxy_http_version 1.1;
            proxy_set_header Connection \"\";
            {directives}
        }}"
    )
}

async fn visit_neighbour(nginx: &Nginx) {
    assert_eq!(nginx.client_at("/plain").initialize().await.status, 200);
}

#[tokio::test]
async fn a_neighbour_that_verifies_nothing_does_not_spoil_a_verified_backend() {
    let tls = Terminator::new();
    let config = site("", &tls.url(), &tls.verifying("backend.test"));
    let nginx = Nginx::start(config.server(neighbour(&tls.url(), "")).http(tls.server())).await;

    visit_neighbour(&nginx).await;

    assert_eq!(alice(&nginx).connect().await.run("whoami").await.text(), "a");
}

#[tokio::test]
async fn a_neighbours_tls_session_does_not_stand_in_for_verification() {
    let (tls, other) = (Terminator::new(), Terminator::new());
    let config = site("", &tls.url(), &format!("{} {STATIC_KEY}", other.verifying("backend.test")));
    let trusting = neighbour(&tls.url(), &tls.verifying("backend.test"));
    let nginx = Nginx::start(config.server(trusting).http(tls.server())).await;
    nginx.allow_log(line::UPSTREAM);
    nginx.allow_log(line::FAULT);

    visit_neighbour(&nginx).await;
    alice(&nginx).connect().await.run("whoami").await;

    assert!(!tls.backend.requests().iter().any(|request| request.contains("s3cret")));
}

#[tokio::test]
async fn an_upstreams_own_keepalive_brings_no_unverified_connection() {
    let (tls, url) = (Terminator::new(), "https://shared/mcp");
    let address = tls.url().replace("https://", "").replace("/mcp", "");
    let config = site("", url, &format!("{} {STATIC_KEY}", tls.verifying("other.test")))
        .http(format!("upstream shared {{ server {address}; keepalive 4; }}"));
    let nginx = Nginx::start(config.server(neighbour(url, "")).http(tls.server())).await;
    nginx.allow_log(line::UPSTREAM);
    nginx.allow_log(line::FAULT);

    visit_neighbour(&nginx).await;
    alice(&nginx).stateless().run("whoami").await;

    assert!(!tls.backend.requests().iter().any(|request| request.contains("s3cret")));
}

#[tokio::test]
async fn a_call_that_its_backends_limit_req_delays_is_answered() {
    let backend = Backend::stateful("a");
    let config = site("", &backend.url(), "limit_req zone=calls burst=10;");
    let nginx = Nginx::start(config.http("limit_req_zone all zone=calls:1m rate=2r/s;")).await;
    nginx.allow_log("[warn]*delaying request");
    let alice = alice(&nginx).connect().await;

    for _ in 0..3 {
        assert_eq!(alice.run("whoami").await.text(), "a");
    }
}

#[tokio::test]
async fn a_backends_location_sees_the_user_and_the_id_of_the_request() {
    let backend = Backend::stateful("a");
    let headers = "proxy_set_header X-Remote $remote_user; proxy_set_header X-Id $request_id;";
    let nginx = Nginx::start(site("add_header X-Id $request_id;", &backend.url(), headers)).await;

    let response = alice(&nginx).connect().await.run("whoami").await;

    let call = backend.last("tools/call");
    assert_eq!((call.header("X-Remote"), call.header("X-Id")), (Some("alice"), response.header("X-Id")));
}

#[tokio::test]
async fn a_cancellation_after_the_client_has_left_still_has_its_host() {
    let backend = Mock::mcp(|_| Reply::events().hang());
    let nginx = Nginx::start(site("", &backend.url(), "proxy_set_header Host $http_host;")).await;
    let alice = alice(&nginx).stateless();

    tokio::select! {
        _ = alice.run("whoami") => panic!("the call was answered"),
        _ = backend.wait_for("tools/call", 1) => {}
    }

    backend.wait_for("notifications/cancelled", 1).await;
    let (call, cancellation) = (backend.last("tools/call"), backend.last("notifications/cancelled"));
    assert_eq!(cancellation.header("Host"), call.header("Host"));
}

#[tokio::test]
async fn a_delete_ends_the_session_when_its_http2_stream_is_reset() {
    let (backend, gate) = (Backend::stateful("a"), Gate::new());
    let nginx = Nginx::start(site("", &backend.url(), "").listen("http2")).await;
    nginx.allow_log("[warn]*http2\" directive is deprecated");
    nginx.allow_log(line::REFUSAL);
    let alice = alice(&nginx).over_http2().connect().await;
    alice.run("whoami").await.text();
    let held = gate.clone();
    backend.intercept(move |request| (request.method == "DELETE").then(|| Reply::status(200).after(&held)));

    let has_arrived = async || backend.requests().iter().any(|request| request.method == "DELETE");
    tokio::select! {
        _ = alice.delete() => {}
        () = eventually("the DELETE", has_arrived) => {}
    }
    // The reset is on the same connection, so nginx has seen it once it answers this.
    alice.request("ping", json!({})).await;
    gate.open();

    eventually("the session's end", async || alice.request("ping", json!({})).await.status == 404).await;
}

#[tokio::test]
async fn a_replica_at_its_max_conns_keeps_its_sessions_from_the_backup() {
    let (primary, backup) = (Backend::stateful("a"), Backend::stateful("b"));
    let (first, second) = (primary.address(), backup.address());
    let upstream = format!("upstream pair {{ server {first} max_conns=1; server {second} backup; }}");
    let nginx = Nginx::start(site("", "http://pair/mcp", "").http(upstream)).await;
    nginx.allow_log("mcp_router: ");
    nginx.allow_log(line::UPSTREAM);
    let alice = alice(&nginx).connect().await;
    assert_eq!(alice.run("whoami").await.text(), "a");
    let gate = Gate::new();
    let mut held = Some(gate.clone());
    primary.intercept(move |request| held.take().map(|gate| request.text_result("a").after(&gate)));

    tokio::join!(alice.run("whoami"), async {
        primary.wait_for("tools/call", 2).await;
        alice.run("whoami").await;
        gate.open();
    });

    assert_eq!(backup.methods(), Vec::<String>::new());
}

#[tokio::test]
async fn post_action_is_refused_or_lets_a_cut_answer_be_aborted() {
    let backend = Mock::mcp(|request| {
        let answer = request.answer(json!({"padding": "x".repeat(400_000)}));
        let head = Reply::chunked(200).header("Content-Type", "application/json");
        head.chunk(answer[..300_000].to_owned()).pause(Duration::from_millis(100)).close()
    });
    let config =
        site("post_action /after;", &backend.url(), "").server("location = /after { internal; return 204; }");
    if let Err(refusal) = Nginx::check(&config) {
        return assert!(refusal.contains("post_action"), "{refusal}");
    }
    let nginx = Nginx::start(config).await;
    nginx.allow_log(line::UPSTREAM);
    nginx.allow_log(line::FAULT);

    assert!(alice(&nginx).connect().await.run("whoami").await.aborted);
}
