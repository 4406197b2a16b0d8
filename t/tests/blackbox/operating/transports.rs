//! TLS, HTTP/2 and compression, towards the client and towards a backend.

use mcp_router_tests::{Backend, Config, Mock, Nginx, Port, line};

use super::curl::{self, Answer, Certificate};
use super::{PASSWORD, client, over, router, session};

/// From 1.25.1, nginx warns of the only spelling that 1.22 knows.
const OLD_HTTP2_SPELLING: &str = "[warn]*http2\" directive is deprecated";

const GZIP: &str = "gzip on; gzip_min_length 1; gzip_types application/json text/event-stream;";

/// Alice's call to `tool` over HTTPS, with these options of curl's.
async fn call(config: Config, tool: &str, options: &[&str]) -> Answer {
    let certificate = Certificate::new("server");
    let nginx = Nginx::start(config.listen("ssl http2").server(certificate.directives())).await;
    nginx.allow_log(OLD_HTTP2_SPELLING);
    let user = format!("alice:{PASSWORD}");
    curl::call(&nginx, &certificate, tool, &[options, &["--user", &user]].concat()).await
}

#[track_caller]
fn assert_whole_stream(answer: &Answer) {
    assert_eq!(answer.body.matches("notifications/progress").count(), 3, "{answer:?}");
    assert!(answer.body.contains(r#""text":"done""#), "{answer:?}");
}

/// HTTPS in front of `backend`, and a router whose `/_a` leads there with `directives`.
fn behind_tls(backend: &Mock, port: &Port, certificate: &Certificate, directives: &str) -> Config {
    let (address, origin, certificate) = (port.address(), backend.origin(), certificate.directives());
    router("mcp_import /_a;")
        .http(format!(
            "server {{ listen {address} ssl; {certificate} location / {{ proxy_pass {origin}; }} }}"
        ))
        .server(format!("location = /_a {{ internal; proxy_pass https://{address}/mcp; {directives} }}"))
}

fn with_a_key_trusting(certificate: &Certificate) -> String {
    format!(
        "proxy_set_header X-Api-Key static-key;
        proxy_ssl_verify on; proxy_ssl_name localhost; proxy_ssl_trusted_certificate {};",
        certificate.path()
    )
}

#[tokio::test]
async fn a_stream_arrives_whole_over_tls_in_either_version_of_http() {
    for (option, protocol) in [("--http1.1", "HTTP/1.1"), ("--http2", "HTTP/2")] {
        let backend = Backend::stateful("a");

        let answer = call(over(&backend, ""), "progress", &[option]).await;

        assert_eq!(answer.protocol, protocol);
        assert_whole_stream(&answer);
    }
}

#[tokio::test]
async fn calls_run_side_by_side_on_one_http2_connection() {
    let backend = Backend::stateful("a");
    let nginx = Nginx::start(over(&backend, "").listen("http2")).await;
    nginx.allow_log(OLD_HTTP2_SPELLING);
    let alice = client(&nginx, "alice").over_http2().connect().await;

    let echoes = (0..20).map(async |n| alice.call("echo", serde_json::json!({"n": n})).await.text());

    for (n, echo) in futures_util::future::join_all(echoes).await.into_iter().enumerate() {
        assert_eq!(echo, format!(r#"{{"n":{n}}}"#));
    }
}

#[tokio::test]
async fn gzip_compresses_an_answer_and_the_backend_is_not_asked_to() {
    let backend = Backend::stateless("a");

    let answer = call(over(&backend, "").http(GZIP), "whoami", &["--compressed"]).await;

    assert!(answer.headers.contains("content-encoding: gzip"), "{answer:?}");
    assert!(answer.body.contains(r#""text":"a""#), "{answer:?}");
    assert_eq!(backend.last("tools/call").header("Accept-Encoding"), None);
}

#[tokio::test]
async fn gzip_leaves_a_stream_whole() {
    let backend = Backend::stateful("a");

    assert_whole_stream(&call(over(&backend, "").http(GZIP), "progress", &["--compressed"]).await);
}

#[tokio::test]
async fn a_backend_without_secrets_can_be_reached_over_unverified_tls() {
    let (backend, port, certificate) = (Backend::stateful("a"), Port::reserve(), Certificate::new("a"));
    let nginx = Nginx::start(behind_tls(&backend, &port, &certificate, "")).await;

    assert_eq!(session(&nginx, "alice").await.run("whoami").await.text(), "a");
}

#[tokio::test]
async fn a_static_key_reaches_a_verified_backend() {
    let (backend, port, certificate) = (Backend::stateful("a"), Port::reserve(), Certificate::new("a"));
    let config = behind_tls(&backend, &port, &certificate, &with_a_key_trusting(&certificate));

    assert_whole_stream(&call(config, "progress", &[]).await);

    assert_eq!(backend.last("tools/call").header("X-Api-Key"), Some("static-key"));
}

#[tokio::test]
async fn a_static_key_does_not_reach_a_backend_with_another_certificate() {
    let (backend, port) = (Backend::stateful("a"), Port::reserve());
    let (presented, trusted) = (Certificate::new("a"), Certificate::new("b"));
    let nginx = Nginx::start(behind_tls(&backend, &port, &presented, &with_a_key_trusting(&trusted))).await;
    nginx.expect_log("[error]*upstream SSL certificate verify error");
    nginx.expect_log(line::FAULT);

    session(&nginx, "alice").await.run("whoami").await.assert_error(200, -32603);

    assert!(backend.requests().is_empty());
}
