//! The router among nginx's own directives.

use http::Method;
use mcp_router_tests::{Backend, Gate, Mock, Nginx, Reply, line};
use serde_json::json;

use super::{BASIC_AUTH, base, client, location, over, router, router_at, session};

#[tokio::test]
async fn limit_req_counts_a_clients_requests_and_not_the_routers_own() {
    let backend = Backend::stateful("a");
    let limit = "limit_req_zone $server_port zone=all:1m rate=1r/m;
        limit_req zone=all burst=2 nodelay; limit_req_status 429;";
    let nginx = Nginx::start(over(&backend, "").http(limit)).await;
    nginx.expect_log("[error]*limiting requests");
    let alice = client(&nginx, "alice").stateless();

    for _ in 0..3 {
        assert_eq!(alice.run("whoami").await.text(), "a");
    }
    assert_eq!(alice.run("whoami").await.status, 429);

    assert_eq!(backend.runs().len(), 3);
}

#[tokio::test]
async fn a_request_that_limit_req_delays_is_served() {
    let backend = Backend::stateful("a");
    let config = over(&backend, "limit_req zone=all burst=20;");
    let nginx = Nginx::start(config.http("limit_req_zone $server_port zone=all:1m rate=10r/s;")).await;
    nginx.allow_log("[warn]*delaying request");
    let alice = session(&nginx, "alice").await;

    let calls = futures_util::future::join_all((0..5).map(|_| alice.run("whoami"))).await;

    assert!(calls.iter().all(|call| call.text() == "a"));
}

#[tokio::test]
async fn limit_conn_counts_a_call_for_as_long_as_it_runs() {
    let (backend, gate) = (Backend::stateful("a"), Gate::new());
    let config = over(&backend, "limit_conn users 1;").http("limit_conn_zone $remote_user zone=users:1m;");
    let nginx = Nginx::start(config).await;
    nginx.expect_log("[error]*limiting connections");
    let (alice, held) = (client(&nginx, "alice").stateless(), gate.clone());
    backend.intercept_method("tools/call", move |request| request.text_result("late").after(&held));

    let (first, second) = tokio::join!(alice.run("whoami"), async {
        backend.wait_for("tools/call", 1).await;
        let second = alice.run("whoami").await;
        gate.open();
        second
    });

    assert_eq!((first.text().as_str(), second.status), ("late", 503));
}

#[tokio::test]
async fn client_max_body_size_of_the_routers_location_is_the_one_that_counts() {
    let backend = Backend::stateful("a");
    let nginx =
        Nginx::start(over(&backend, "client_max_body_size 4k;").http("client_max_body_size 1k;")).await;
    nginx.expect_log("[error]*too large body");
    let alice = session(&nginx, "alice").await;

    assert!(alice.call("echo", json!({"text": "x".repeat(3000)})).await.text().len() > 3000);
    assert_eq!(alice.call("echo", json!({"text": "x".repeat(5000)})).await.status, 413);
}

#[tokio::test]
async fn add_header_reaches_results_streams_and_with_always_errors() {
    let (a, b) = (Backend::stateless("a"), Backend::stateful("b"));
    let directives = "mcp_import /_b prefix=b_; add_header X-Plain 1; add_header X-Always 1 always;";
    let nginx = Nginx::start(over(&a, directives).server(location("b", &b, "add_header X-Inner 1;"))).await;
    nginx.expect_log(line::REFUSAL);
    let alice = session(&nginx, "alice").await;
    let added = |response: &mcp_router_tests::Response| {
        ["X-Plain", "X-Always", "X-Inner"].map(|name| response.headers.get_all(name).iter().count())
    };

    assert_eq!(added(&alice.run("whoami").await), [1, 1, 0]);
    assert_eq!(added(&alice.run("b_whoami").await), [1, 1, 0]);
    assert_eq!(added(&alice.with_session("unknown").run("whoami").await), [0, 1, 0]);
}

#[tokio::test]
async fn error_page_serves_nginxs_refusals_and_leaves_the_routers_answers_alone() {
    let backend = Backend::stateful("a");
    let pages = "error_page 400 401 404 500 502 /sorry; location = /sorry { return 200 sorry; }";
    let nginx = Nginx::start(over(&backend, "").server(pages).server("proxy_intercept_errors on;")).await;
    [line::REFUSAL, line::FAULT, line::UPSTREAM].into_iter().for_each(|line| nginx.expect_log(line));
    let alice = session(&nginx, "alice").await;
    assert_eq!(alice.run("count").await.text(), "a:1");

    let refused = nginx.client_at("/mcp").initialize().await;
    assert_eq!((refused.status, refused.body_text().as_str()), (401, "sorry"));

    alice.post("{").await.assert_error(400, -32700);
    alice.with_session("unknown").run("count").await.assert_refused(404);

    // The router must see this 404 itself, to open a new session.
    backend.forget_sessions().await;
    assert_eq!(alice.run("count").await.text(), "a:1");

    backend.stop().await;
    assert!(alice.run("count").await.assert_error(200, -32603).contains("could not be reached"));
}

#[tokio::test]
async fn error_page_cannot_send_a_failed_call_to_another_backend() {
    let (a, spare) = (Backend::stateful("a"), Backend::stateful("spare"));
    let config = router("mcp_tool whoami /_a;")
        .server(location("a", &a, "error_page 502 = @spare;"))
        .server(format!("location @spare {{ proxy_pass {}; }}", spare.origin()));
    let nginx = Nginx::start(config).await;
    nginx.expect_log(line::FAULT);
    nginx.expect_log(line::UPSTREAM);
    a.stop().await;

    session(&nginx, "alice").await.run("whoami").await.assert_error(200, -32603);

    assert!(spare.requests().is_empty());
}

#[tokio::test]
async fn a_router_can_be_reached_through_rewrite_and_try_files() {
    let backend = Backend::stateful("a");
    let named =
        format!("location @mcp {{ {BASIC_AUTH} mcp_router team; mcp_user $remote_user; mcp_import /_a; }}");
    let config = over(&backend, "")
        .server("location = /old { rewrite ^ /mcp last; } location = /tried { try_files /none @mcp; }")
        .server(named);
    let nginx = Nginx::start(config).await;
    let alice = session(&nginx, "alice").await;

    assert_eq!(alice.at(nginx.url("/old")).run("count").await.text(), "a:1");
    assert_eq!(alice.at(nginx.url("/tried")).run("count").await.text(), "a:2");
}

#[tokio::test]
async fn a_request_that_enters_an_if_block_is_still_routed_and_still_checked() {
    let backend = Backend::stateful("a");
    let nginx = Nginx::start(over(&backend, "if ($http_x_debug) { add_header X-Debug on; }")).await;
    let alice = session(&nginx, "alice").await.with_header("X-Debug", "1");

    let response = alice.run("whoami").await;

    assert_eq!((response.text().as_str(), response.header("X-Debug")), ("a", Some("on")));
    assert_eq!(alice.without_header("Authorization").run("whoami").await.status, 401);
}

#[tokio::test]
async fn an_if_block_in_a_backends_location_keeps_its_proxy_pass() {
    let backend = Backend::stateful("a");
    let directives =
        "set $team none; if ($http_x_user = alice) { set $team red; } proxy_set_header X-Team $team;";
    let nginx = Nginx::start(router("mcp_import /_a;").server(location("a", &backend, directives))).await;

    for (user, team) in [("alice", "red"), ("bob", "none")] {
        assert_eq!(session(&nginx, user).await.run("whoami").await.text(), "a");

        let call = backend.last("tools/call");
        assert_eq!((call.target.as_str(), call.header("X-Team")), ("/mcp", Some(team)));
    }
}

#[tokio::test]
async fn limit_except_refuses_the_methods_that_it_denies() {
    let backend = Backend::stateful("a");
    let nginx = Nginx::start(over(&backend, "limit_except POST { deny all; }")).await;
    nginx.expect_log("[error]*access forbidden by rule");
    let alice = session(&nginx, "alice").await;

    assert_eq!(alice.delete().await.status, 403);
    assert_eq!(alice.run("whoami").await.text(), "a");
}

#[tokio::test]
async fn limit_except_routes_the_methods_that_it_allows() {
    let backend = Backend::stateful("a");
    let nginx = Nginx::start(over(&backend, "limit_except GET { allow 127.0.0.1; deny all; }")).await;

    assert_eq!(session(&nginx, "alice").await.run("whoami").await.text(), "a");
}

#[tokio::test]
async fn proxy_settings_meant_for_other_locations_do_not_hold_a_stream_back_or_cache_it() {
    let (backend, gate) = (Backend::stateful("a"), Gate::new());
    let inherited = "proxy_cache_path {prefix}/cache keys_zone=pages:1m; proxy_cache pages;
        proxy_cache_methods POST; proxy_cache_valid any 1h; proxy_buffering on;";
    let nginx = Nginx::start(over(&backend, "").http(inherited)).await;
    let alice = session(&nginx, "alice").await;
    assert_eq!(alice.run("count").await.text(), "a:1");
    assert_eq!(alice.run("count").await.text(), "a:2");

    let held = gate.clone();
    backend.intercept_method("tools/call", move |request| {
        let params =
            json!({"progressToken": request.json()["params"]["_meta"]["progressToken"], "progress": 1});
        let progress = json!({"jsonrpc": "2.0", "method": "notifications/progress", "params": params});
        Reply::events().event(progress).wait(&held).event(request.answer(json!({"content": []})))
    });
    let mut call = alice.begin("tools/call", json!({"name": "echo", "_meta": {"progressToken": 1}})).await;

    assert_eq!(call.next_message().await["method"], "notifications/progress");
    gate.open();
    call.finish().await.result();
}

#[tokio::test]
async fn a_backends_location_is_closed_to_clients() {
    let backend = Backend::stateful("a");
    let nginx = Nginx::start(over(&backend, "")).await;

    assert_eq!(client(&nginx, "alice").at(nginx.url("/_a")).initialize().await.status, 404);

    assert!(backend.requests().is_empty());
}

#[tokio::test]
async fn other_locations_are_served_as_without_the_module() {
    let (backend, site) = (Backend::stateful("a"), Mock::new(|request| Reply::json(200, request.text())));
    let config = base()
        .server(router_at("/mcp", "team", "mcp_import /_a;"))
        .server(location("a", &backend, ""))
        .server(format!("location /site {{ proxy_pass {}; }}", site.origin()));
    let nginx = Nginx::start(config).await;
    let visitor = nginx.client_at("/site").with_header("Cookie", "id=1").with_header("X-Body", "mine");

    assert_eq!(visitor.open(Method::PUT, "[1]").await.finish().await.body_text(), "[1]");

    let request = &site.requests()[0];
    assert_eq!((request.header("Cookie"), request.header("X-Body")), (Some("id=1"), Some("mine")));
}
