//! Connections that carry one request after another: to backends, and from clients.

use std::collections::HashSet;
use std::time::Duration;

use mcp_router_tests::{
    Backend, Config, Egress, Gate, Location, Mock, Nginx, Registry, Reply, Script, Site, eventually, line,
};
use serde_json::json;

#[tokio::test]
async fn backend_connections_are_kept_alive_although_the_location_does_not_ask() {
    for backend in [Backend::stateful("events"), Backend::stateless("json")] {
        let gateway = Site::over(&backend).http("mcp_keepalive_timeout 1m;").start().await;
        let alice = gateway.session("alice").await;

        for _ in 0..20 {
            alice.run("whoami").await.text();
        }

        // A connection is given up if the end of its stream lags behind the answer, as on a busy machine.
        let calls = backend.received("tools/call");
        let connections: HashSet<_> = calls.iter().map(|call| call.connection).collect();
        assert!(connections.len() < 10, "20 calls took {} connections", connections.len());
    }
}

#[tokio::test]
async fn a_keepalive_timeout_of_zero_keeps_no_connection() {
    let backend = Backend::stateless("a");
    let location = Location::new("/a", &backend.url()).with("mcp_keepalive_timeout 0;");
    let gateway = Site::at(location).start().await;

    gateway.session("alice").await.run("whoami").await.text();

    assert_eq!(backend.accepted_connections(), backend.requests().len());
}

#[tokio::test]
async fn an_idle_connection_is_closed_before_its_server_would() {
    let backend = Backend::stateless("a");
    let gateway = Site::over(&backend).http("mcp_keepalive_timeout 100ms;").start().await;

    gateway.session("alice").await.run("whoami").await.text();

    eventually("the router to close its connection", async || backend.open_connections() == 0).await;
}

#[tokio::test]
async fn connections_that_fell_idle_at_different_times_are_all_closed() {
    let both_arrived = Gate::new();
    let gate = both_arrived.clone();
    let backend = Mock::mcp(move |request| {
        let pause = Duration::from_millis(if request.json()["params"]["name"] == "count" { 100 } else { 0 });
        let reply = request.text_result("done");
        Reply::later(async move {
            tokio::time::sleep(pause).await;
            reply
        })
        .after(&gate)
    });
    let gateway = Site::over(&backend).http("mcp_keepalive_timeout 300ms;").start().await;
    let alice = gateway.session("alice").await;

    let answers = tokio::join!(alice.run("whoami"), alice.run("count"), async {
        backend.wait_for("tools/call", 2).await;
        both_arrived.open();
    });

    assert_eq!([answers.0.text(), answers.1.text()], ["done", "done"]);
    assert!(backend.accepted_connections() > 1);
    eventually("the router to close them", async || backend.open_connections() == 0).await;
}

#[tokio::test]
async fn locations_that_lead_to_one_proxy_keep_their_own_timeouts() {
    let backend = Backend::stateless("a");
    let proxy = format!("proxy_pass {};", backend.url());
    let config = Config::new().server(format!(
        "location = /mcp {{ mcp_router team; mcp_user alice; mcp_tool whoami /_long; mcp_tool echo /_short; }}
        location /_long {{ internal; mcp_keepalive_timeout 1h; rewrite ^ /_shared last; {proxy} }}
        location /_short {{ internal; mcp_keepalive_timeout 100ms; rewrite ^ /_shared last; {proxy} }}
        location /_shared {{ internal; {proxy} }}"
    ));
    let nginx = Nginx::start(config).await;
    let alice = nginx.client_at("/mcp").connect().await;
    alice.run("whoami").await.text();
    let kept_long = backend.accepted_connections();

    alice.run("echo").await.text();

    assert!(backend.last("tools/call").connection >= kept_long);
    eventually("the short one to close", async || backend.open_connections() <= kept_long).await;
}

#[tokio::test]
async fn a_kept_connection_that_the_backend_closed_costs_no_call() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).http("mcp_keepalive_timeout 1m;").start().await;
    let alice = gateway.session("alice").await;
    alice.run("count").await.text();

    backend.stop().await;
    backend.resume();

    assert_eq!(alice.run("count").await.text(), "a:2");
}

#[tokio::test]
async fn a_connection_whose_reply_was_not_clean_is_not_used_again() {
    let replies: [Script; 3] = [
        |request| request.text_result("first").header("Connection", "close").hang(),
        |request| {
            let answer = request.answer(json!({"content": [{"type": "text", "text": "first"}]}));
            let head = Reply::head(200)
                .header("Content-Type", "application/json")
                .header("Content-Length", answer.len());
            head.send(format!("{answer}HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{{}}"))
        },
        |request| {
            Reply::events()
                .event(request.answer(json!({"content": [{"type": "text", "text": "first"}]})))
                .hang()
        },
    ];
    for (case, reply) in replies.into_iter().enumerate() {
        let backend = Backend::stateless("a");
        let gateway = Site::over(&backend).http("mcp_keepalive_timeout 1m;").start().await;
        gateway.allow_log("[warn]*upstream sent more data than specified");
        let alice = gateway.session("alice").await;

        backend.intercept_method("tools/call", reply);
        assert_eq!(alice.run("echo").await.text(), "first");
        backend.behave();
        assert_eq!(alice.run("whoami").await.text(), "a");

        let calls = backend.received("tools/call");
        assert_ne!(calls[0].connection, calls[1].connection, "case {case}");
    }
}

#[tokio::test]
async fn two_users_on_one_connection_share_nothing() {
    let backend = Mock::mcp(|request| {
        request.text_result(&format!(
            "{:?} {:?}",
            request.header("Authorization"),
            request.header("X-Tenant")
        ))
    });
    let location =
        Location::new("/a", &backend.url()).egress(Egress::OAuth).with("mcp_pass_header X-Tenant;");
    let gateway = Site::at(location).router("add_header X-Connection $connection always;").start().await;
    gateway.registry.connect("alice", "/a", "of-alice");
    gateway.registry.connect("bob", "/a", "of-bob");
    let proxy = gateway.client("alice").keeping_alive();
    let alice = proxy.with_header("X-Tenant", "acme").connect().await;
    let bob = proxy.with_token(&Registry::token("bob")).connect().await;
    let expected =
        [(alice, r#"Some("Bearer of-alice") Some("acme")"#), (bob, r#"Some("Bearer of-bob") None"#)];

    let mut connections = HashSet::new();
    for (client, text) in expected.iter().cycle().take(20) {
        let response = client.run("echo").await;
        assert_eq!(response.text(), *text);
        connections.insert(response.header("X-Connection").unwrap().to_owned());
    }

    assert!(connections.len() < 10, "the client's connection was not kept: {connections:?}");
}

#[tokio::test]
async fn a_clients_connection_serves_the_next_request_after_every_kind_of_answer() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    gateway.expect_log(line::REFUSAL);
    gateway.expect_log(line::FAULT);
    let alice = gateway.client("alice").keeping_alive().connect().await;
    let assert_usable = async || assert_eq!(alice.run("whoami").await.text(), "a");

    alice.post("{broken").await.assert_refused(400);
    assert_usable().await;
    assert_eq!(alice.request("prompts/list", json!({})).await.status, 403);
    assert_usable().await;
    assert_eq!(alice.open(http::Method::PUT, "a body that nobody reads").await.finish().await.status, 405);
    assert_usable().await;
    alice.list_tools().await.result();
    assert_usable().await;
    backend.intercept_method("tools/call", |_| Reply::status(500));
    alice.run("echo").await.assert_refused(200);
    backend.behave();
    assert_usable().await;
}

#[tokio::test]
async fn a_backends_stream_that_stays_open_does_not_hold_up_the_clients_next_request() {
    let backend =
        Mock::mcp(|request| Reply::events().event(request.answer(r#"{"content":[],"tools":[]}"#)).hang());
    let gateway =
        Site::over(&backend).router("mcp_subrequest_timeout 5m; mcp_list_timeout 5m;").start().await;
    let alice = gateway.client("alice").keeping_alive().connect().await;

    for _ in 0..3 {
        alice.list_tools().await.result();
        alice.run("echo").await.result();
    }

    eventually("the router to hang up", async || {
        backend.received("tools/call").iter().all(|call| call.was_abandoned())
    })
    .await;
}
