//! The `$mcp_*` variables in an access log.

use std::collections::HashMap;

use mcp_router_tests::{Backend, Config, Nginx, line};
use serde_json::json;

use super::{brokered_over, client, logged, over, session, vend};

const NAMES: [&str; 10] = [
    "server",
    "method",
    "tool",
    "backend",
    "outcome",
    "era",
    "backend_era",
    "replica",
    "vend_time",
    "backend_time",
];

/// Logs every variable, after the request's `X-Case`.
fn logging(config: Config) -> Config {
    let format = NAMES.map(|name| format!(" $mcp_{name}")).concat();
    config.http(format!("log_format mcp '$http_x_case{format}';")).server("access_log mcp.log mcp;")
}

/// The variables that were set for the request with this `X-Case`.
async fn variables(nginx: &Nginx, case: &str) -> HashMap<&'static str, String> {
    let line = logged(nginx, "mcp.log", &format!("{case} ")).await;
    let values = line.split(' ').skip(1).map(str::to_owned);
    NAMES.into_iter().zip(values).filter(|(_, value)| value != "-").collect()
}

fn set(pairs: &[(&'static str, &str)]) -> HashMap<&'static str, String> {
    pairs.iter().map(|&(name, value)| (name, value.to_owned())).collect()
}

#[track_caller]
fn assert_seconds(time: Option<String>) {
    let time = time.expect("a time");
    assert!(
        time.parse::<f64>().is_ok() && time.split_once('.').is_some_and(|(_, part)| part.len() == 3),
        "{time}"
    );
}

#[tokio::test]
async fn a_brokered_call_sets_every_variable() {
    let (backend, vend) = (Backend::stateful("a"), vend());
    let nginx =
        Nginx::start(logging(brokered_over(&backend, &vend, "mcp_tool alias /_a original=whoami;"))).await;

    session(&nginx, "alice").await.with_header("X-Case", "call").run("alias").await.text();

    let mut variables = variables(&nginx, "call").await;
    assert_seconds(variables.remove("vend_time"));
    assert_seconds(variables.remove("backend_time"));
    let expected = [
        ("server", "team"),
        ("method", "tools/call"),
        ("tool", "alias"),
        ("backend", "/_a"),
        ("outcome", "ok"),
        ("era", "session"),
        ("backend_era", "session"),
        ("replica", &backend.address().to_string()),
    ];
    assert_eq!(variables, set(&expected));
}

#[tokio::test]
async fn each_side_has_an_era_of_its_own() {
    for (backend, backend_era) in [(Backend::stateful("a"), "session"), (Backend::modern("a"), "stateless")] {
        let nginx = Nginx::start(logging(over(&backend, ""))).await;
        let clients =
            [("session", session(&nginx, "alice").await), ("stateless", client(&nginx, "bob").stateless())];

        for (era, client) in clients {
            client.with_header("X-Case", era).run("whoami").await.text();

            let variables = variables(&nginx, era).await;
            assert_eq!([&variables["era"], &variables["backend_era"]], [era, backend_era]);
            assert_eq!(variables["replica"], backend.address().to_string());
            assert!(!variables.contains_key("vend_time"));
        }
    }
}

#[tokio::test]
async fn what_does_not_apply_is_not_set() {
    let backend = Backend::stateful("a");
    let nginx = Nginx::start(logging(over(&backend, "")).server("location = /page { return 204; }")).await;
    let alice = session(&nginx, "alice").await;

    alice.with_header("X-Case", "ping").request("ping", json!({})).await.result();
    alice.with_header("X-Case", "prompt").request("prompts/get", json!({"name": "greet"})).await.result();
    alice.with_header("X-Case", "page").at(nginx.url("/page")).get().await;

    let ping = [("server", "team"), ("method", "ping"), ("outcome", "ok"), ("era", "session")];
    assert_eq!(variables(&nginx, "ping").await, set(&ping));
    let prompt = variables(&nginx, "prompt").await;
    assert_eq!((prompt["backend"].as_str(), prompt.get("tool")), ("/_a", None));
    assert_eq!(variables(&nginx, "page").await, set(&[]));
}

#[tokio::test]
async fn a_call_that_nginx_refuses_is_logged_with_its_tool_even_from_an_error_page() {
    let backend = Backend::stateful("a");
    let page = "error_page 401 /sorry; location = /sorry { return 200 sorry; }";
    let nginx = Nginx::start(logging(over(&backend, "")).server(page)).await;

    nginx.client_at("/mcp").with_header("X-Case", "stranger").run("whoami").await;

    let expected = [("server", "team"), ("method", "tools/call"), ("tool", "whoami"), ("outcome", "denied")];
    assert_eq!(variables(&nginx, "stranger").await, set(&expected));
}

#[tokio::test]
async fn a_clients_line_break_reaches_neither_a_header_nor_a_log() {
    let backend = Backend::stateful("a");
    let nginx = Nginx::start(logging(over(&backend, "add_header X-Tool $mcp_tool;"))).await;
    nginx.expect_log(line::REFUSAL);

    let response = session(&nginx, "alice").await.with_header("X-Case", "odd").run("a\r\nb").await;

    assert_eq!(response.header("X-Tool"), Some("a%0D%0Ab"));
    assert_eq!(variables(&nginx, "odd").await["tool"], "a%0D%0Ab");
}

#[tokio::test]
async fn a_log_can_be_kept_for_failures_alone() {
    let backend = Backend::stateful("a");
    let config = over(&backend, "access_log failures.log tools if=$failed;")
        .http("map $mcp_outcome $failed { ok 0; default 1; } log_format tools '$mcp_tool';");
    let nginx = Nginx::start(config).await;
    let alice = session(&nginx, "alice").await;

    alice.run("whoami").await.text();
    alice.run("fail").await.tool_error();

    logged(&nginx, "failures.log", "fail").await;
    assert_eq!(nginx.read("failures.log"), "fail\n");
}
