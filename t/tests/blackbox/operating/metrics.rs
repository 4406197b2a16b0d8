//! `mcp_metrics`. `outcomes` has the requests of each outcome.

use http::Method;
use mcp_router_tests::{Backend, Mapping, Mock, Nginx, Reply, Site, eventually, line};
use serde_json::json;

use super::scrape::{METRICS, Scrape};
use super::{brokered_over, client, over, session, tools, vend};

const REQUESTS: &str = "mcp_requests_total";

/// The sum of a metric for each of these outcomes.
fn by_outcome<const N: usize>(scrape: &Scrape, name: &str, outcomes: [&str; N]) -> [f64; N] {
    outcomes.map(|outcome| scrape.sum(name, &[("outcome", outcome)]))
}

#[tokio::test]
async fn an_idle_nginx_serves_prometheus_text_to_get_and_head() {
    let nginx = Nginx::start(super::base().http("mcp_zone 2m;").server(METRICS)).await;
    let scraper = nginx.client_at("/metrics");

    let head = scraper.open(Method::HEAD, "").await;
    assert!(head.header("Content-Type").unwrap().starts_with("text/plain; version=0.0.4"));
    assert_eq!(scraper.post("").await.status, 405);

    let scrape = Scrape::of(&nginx).await;
    let types: Vec<_> = scrape.samples.iter().map(|sample| [&sample["name"], &sample["type"]]).collect();
    let expected = [
        ["mcp_sessions", "gauge"],
        ["mcp_zone_bytes", "gauge"],
        ["mcp_zone_used_bytes", "gauge"],
        ["mcp_zone_evictions_total", "counter"],
    ];
    assert_eq!(types, expected);
    assert!((1e6..2.1e6).contains(&scrape.sum("mcp_zone_bytes", &[])));
}

#[tokio::test]
async fn requests_are_summed_over_workers_and_kept_over_a_reload() {
    let backend = Backend::stateful("a");
    let nginx = Nginx::start(over(&backend, "").server(METRICS).workers(2)).await;
    let (alice, mut calls) = (client(&nginx, "alice").stateless(), 0);

    for _ in 0..2 {
        for alice in nginx.at_each_worker(&alice) {
            alice.run("whoami").await.text();
            calls += 1;
        }
        nginx.reload().await;
    }

    let labels = [("server", "team"), ("backend", "/_a"), ("tool", "whoami"), ("outcome", "ok")];
    assert_eq!(Scrape::after(&nginx, calls).await.sum(REQUESTS, &labels), f64::from(calls));
}

#[tokio::test]
async fn durations_are_a_histogram_of_the_same_requests() {
    let backend = Backend::stateful("a");
    let nginx = Nginx::start(over(&backend, "").server(METRICS)).await;
    for _ in 0..3 {
        client(&nginx, "alice").stateless().run("whoami").await.text();
    }

    let scrape = Scrape::after(&nginx, 3).await;

    let labels = [("server", "team"), ("backend", "/_a"), ("tool", "whoami"), ("outcome", "ok")];
    let buckets: Vec<_> = scrape.select("mcp_request_duration_seconds_bucket", &labels).collect();
    assert!(buckets.iter().all(|bucket| bucket["type"] == "histogram"));
    assert!(buckets.iter().map(|bucket| bucket["value"].as_f64()).is_sorted());
    let last = buckets.last().unwrap();
    assert_eq!((last["labels"]["le"].as_str(), last["value"].as_f64()), (Some("+Inf"), Some(3.0)));
    assert_eq!(scrape.sum("mcp_request_duration_seconds_count", &labels), 3.0);
    assert_eq!(scrape.select("mcp_request_duration_seconds_sum", &labels).count(), 1);
}

#[tokio::test]
async fn a_client_cannot_invent_a_label_value() {
    // It would run a tool of any name.
    let backend = Mock::mcp(|request| match request.rpc_method().as_str() {
        "tools/list" => request.result(tools(&["real"])),
        _ => request.text_result("ran"),
    });
    let nginx = Nginx::start(over(&backend, "").server(METRICS)).await;
    nginx.expect_log(line::REFUSAL);
    nginx.allow_log(line::FAULT);
    let alice = session(&nginx, "alice").await;

    alice.run("real").await.text();
    alice.run("invented").await;
    alice.run("a_invented").await;
    alice.request("invented/method", json!({})).await;
    alice.request("prompts/get", json!({"name": "invented"})).await;
    alice.with_session("invented").run("invented").await;
    alice.without_header("Authorization").run("invented").await;
    // Nor while the backend can't say what it has.
    backend.intercept_method("tools/list", |_| Reply::status(500));
    client(&nginx, "bob").stateless().run("invented").await;

    let scrape = Scrape::after(&nginx, 10).await;
    assert_eq!(scrape.values_of("tool"), ["", "real"]);
    assert!(!scrape.text.contains("invented") && !scrape.text.contains("alice"), "{}", scrape.text);
}

#[tokio::test]
async fn a_name_with_quotes_and_backslashes_stays_one_label() {
    const NAME: &str = "a\"} 1 \\ é";
    let backend = Mock::mcp(|request| match request.rpc_method().as_str() {
        "tools/list" => request.result(tools(&[NAME])),
        _ => request.text_result("ran"),
    });
    let nginx = Nginx::start(over(&backend, "").server(METRICS)).await;

    client(&nginx, "alice").stateless().run(NAME).await.text();

    assert_eq!(Scrape::after(&nginx, 1).await.values_of("tool"), [NAME]);
}

#[tokio::test]
async fn vends_are_counted_by_what_came_of_them() {
    let (backend, vend) = (Backend::stateful("a"), vend());
    let directives = "mcp_tool whoami /_a; mcp_egress_cache 1h;";
    let nginx = Nginx::start(brokered_over(&backend, &vend, directives).server(METRICS)).await;
    nginx.expect_log(line::REFUSAL);
    nginx.expect_log(line::FAULT);
    let alice = client(&nginx, "alice").stateless();

    for (status, answer) in [(500, ""), (404, ""), (200, r#"{"consent_required":true,"mode":"pat"}"#)] {
        vend.intercept(move |_| Some(Reply::json(status, answer)));
        alice.run("whoami").await;
    }
    vend.behave();
    for _ in 0..3 {
        alice.run("whoami").await.text();
    }

    let scrape = Scrape::of(&nginx).await;
    let outcomes = ["failed", "no_credential", "consent_required", "ok", "cached"];
    assert_eq!(by_outcome(&scrape, "mcp_vends_total", outcomes), [1.0, 1.0, 1.0, 1.0, 2.0]);
    assert_eq!(scrape.sum("mcp_vends_total", &[("server", "team"), ("backend", "/_a")]), 6.0);
}

#[tokio::test]
async fn sessions_are_counted_as_they_open_and_close() {
    let backend = Backend::stateful("a");
    let nginx = Nginx::start(over(&backend, "").server(METRICS)).await;
    let (alice, _bob) = (session(&nginx, "alice").await, session(&nginx, "bob").await);
    let before = Scrape::of(&nginx).await;

    alice.delete().await;

    let after = Scrape::of(&nginx).await;
    assert_eq!(by_outcome(&after, "mcp_sessions_total", ["opened", "closed"]), [2.0, 1.0]);
    assert_eq!([&before, &after].map(|scrape| scrape.sum("mcp_sessions", &[])), [2.0, 1.0]);
    assert!(after.sum("mcp_zone_used_bytes", &[]) < before.sum("mcp_zone_used_bytes", &[]));
}

#[tokio::test]
async fn a_session_from_the_store_is_counted_as_restored() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).configure(|config| config.server(METRICS)).start().await;
    let alice = gateway.session("alice").await;

    gateway.restart().await;
    alice.run("whoami").await.text();

    let scrape = Scrape::of(&gateway).await;
    assert_eq!(by_outcome(&scrape, "mcp_sessions_total", ["opened", "restored"]), [0.0, 1.0]);
}

#[tokio::test]
async fn a_backend_that_forgets_a_session_shows_as_a_loss_and_as_retries() {
    let backend = Backend::stateful("a");
    let nginx = Nginx::start(over(&backend, "mcp_session_retries 3;").server(METRICS)).await;
    nginx.expect_log("mcp_router: *state was lost");
    let alice = session(&nginx, "alice").await;
    alice.run("whoami").await.text();

    backend.forget_sessions().await;
    alice.run("whoami").await.text();

    let scrape = Scrape::of(&nginx).await;
    assert_eq!(by_outcome(&scrape, "mcp_backend_sessions_total", ["opened", "lost"]), [2.0, 1.0]);
    // Three tries at other replicas, and the one on the new session.
    assert_eq!(scrape.sum("mcp_retries_total", &[("server", "team"), ("backend", "/_a")]), 4.0);
}

#[tokio::test]
async fn the_list_cache_counts_hits_and_misses() {
    let backend = Backend::stateful("a");
    let nginx = Nginx::start(over(&backend, "mcp_list_cache 1h;").server(METRICS)).await;
    let alice = session(&nginx, "alice").await;

    for _ in 0..3 {
        alice.list_tools().await.result();
    }

    assert_eq!(by_outcome(&Scrape::of(&nginx).await, "mcp_list_cache_total", ["miss", "hit"]), [1.0, 2.0]);
}

#[tokio::test]
async fn changes_of_a_mapping_are_counted_as_loaded_or_failed() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).configure(|config| config.server(METRICS)).start().await;
    let alice = gateway.session("alice").await;
    let loads = async || by_outcome(&Scrape::of(&gateway).await, "mcp_mapping_loads_total", ["ok", "failed"]);
    // Renaming is one change, where writing in place can be seen as two.
    let replace = |content: &str| {
        gateway.write("next.json", content);
        std::fs::rename(gateway.path("next.json"), gateway.path(&Mapping::path("dev"))).unwrap();
    };
    let [loaded, _] = loads().await;

    replace(&Mapping::new().tool("renamed", "/main", "whoami").to_string());
    eventually("the new mapping", async || alice.tool_names().await == ["renamed"]).await;
    replace("{");
    gateway.wait_for_log("mcp_router: *dev.json").await;

    assert_eq!(loads().await, [loaded + 1.0, 1.0]);
}

#[tokio::test]
async fn a_full_zone_counts_what_it_drops() {
    let backend = Backend::stateful("a");
    let nginx = Nginx::start(over(&backend, "").http("mcp_zone 1m;").server(METRICS)).await;
    nginx.allow_log("[warn]*mcp_router: *zone");
    let bulky = json!({"experimental": {"padding": {"text": "x".repeat(5000)}}});
    let alice = client(&nginx, "alice").keeping_alive().with_capabilities(bulky);

    for _ in 0..300 {
        alice.initialize().await.result();
    }

    let scrape = Scrape::of(&nginx).await;
    let [kept, dropped, used, room] =
        ["mcp_sessions", "mcp_zone_evictions_total", "mcp_zone_used_bytes", "mcp_zone_bytes"]
            .map(|name| scrape.sum(name, &[]));
    assert!(dropped > 0.0 && kept + dropped >= 300.0 && used <= room, "{}", scrape.text);
}
