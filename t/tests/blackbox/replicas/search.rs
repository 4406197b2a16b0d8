//! The search for a session's replica behind an opaque balancer, when things don't go its way.

use futures_util::future::join_all;
use mcp_router_tests::{
    Client, Config, Gate, Gateway, Location, Mock, Nginx, Reply, Request, Site, eventually, line,
};

use super::fleet::upstream_location;
use super::{LOST, miss, showing_its_session};

const KEEPING_CONNECTIONS: &str = "mcp_keepalive_timeout 1m;";

async fn with_open_session(site: Site) -> (Gateway, Client) {
    let gateway = site.start().await;
    let alice = gateway.session("alice").await;
    assert_eq!(alice.run("echo").await.text(), "mock-session-1");
    (gateway, alice)
}

/// As if a balancer gave connections to three replicas in turn.
fn reaches_first_replica(request: &Request) -> bool {
    request.connection.is_multiple_of(3)
}

/// Each call holds the one connection that reached its replica, and leaves two idle that didn't.
#[tokio::test]
async fn idle_connections_to_other_replicas_cost_no_session_its_state() {
    const CALLS: usize = 40;
    let (backend, gate) = (showing_its_session(), Gate::new());
    let (_gateway, alice) = with_open_session(Site::over(&backend).http(KEEPING_CONNECTIONS)).await;
    backend.take_requests();
    let held = gate.clone();
    backend.tamper(
        move |request, reply| {
            if reaches_first_replica(request) { reply.after(&held) } else { Reply::status(404) }
        },
    );

    let mut calls = Vec::new();
    while calls.len() < CALLS {
        let alice = alice.clone();
        calls.push(tokio::spawn(async move { alice.run("echo").await.text() }));
        let hits = || backend.requests().into_iter().filter(reaches_first_replica).count();
        eventually("the call to reach its replica", async || hits() == calls.len()).await;
    }
    gate.open();

    for session in join_all(calls).await {
        assert_eq!(session.unwrap(), "mock-session-1");
    }
}

#[tokio::test]
async fn an_upstreams_own_idle_connection_is_not_tried_twice() {
    for directives in [KEEPING_CONNECTIONS, "mcp_keepalive_timeout 0;"] {
        let backend = showing_its_session();
        let upstream = format!("upstream replicas {{ server {}; keepalive 8; }}", backend.address());
        let site = Site::at(upstream_location()).http(upstream).http(directives);
        let (_gateway, alice) = with_open_session(site).await;
        let known = backend.accepted_connections();
        backend.intercept(move |request| (request.connection < known).then(|| Reply::status(404)));

        assert_eq!(alice.run("echo").await.text(), "mock-session-1", "with {directives}");
    }
}

/// A closed connection would hold its port for a minute, and a restart of a busy backend could take them all.
#[tokio::test]
async fn the_connections_that_searches_leave_over_are_reset() {
    let backend = showing_its_session();
    let (_gateway, alice) = with_open_session(Site::over(&backend).http(KEEPING_CONNECTIONS)).await;

    for _ in 0..2 {
        miss(&backend, "tools/call", 40);
        alice.run("echo").await.text();
    }

    let only_32_are_left = async || backend.accepted_connections() <= backend.reset_connections() + 32;
    eventually("the others to be reset", only_32_are_left).await;
    assert!(backend.accepted_connections() > 64);
}

/// The first session is lost. Every 20th request in it gets the `obstacle`, so that no search runs to its end.
async fn a_lost_session_is_replaced_despite(obstacle: fn() -> Reply, directives: &str) {
    let backend = showing_its_session();
    let site = Site::at(Location::new("/main", &backend.url()).with(directives));
    let (gateway, alice) = with_open_session(site).await;
    gateway.expect_log(LOST);
    gateway.expect_log(line::FAULT);
    gateway.allow_log(line::UPSTREAM);
    let mut requests = 1..;
    backend.intercept(move |request| {
        let is_obstructed = requests.next().unwrap() % 20 == 0;
        let reply = if is_obstructed { obstacle() } else { Reply::status(404) };
        (request.session() == Some("mock-session-1")).then_some(reply)
    });

    for _ in 0..2 {
        alice.run("echo").await.assert_error(200, -32603);
    }

    assert_eq!(alice.run("echo").await.text(), "mock-session-2");
}

#[tokio::test]
async fn a_lost_session_is_replaced_despite_a_rate_limit() {
    a_lost_session_is_replaced_despite(|| Reply::status(429), "").await;
}

#[tokio::test]
async fn a_lost_session_is_replaced_despite_timeouts() {
    a_lost_session_is_replaced_despite(|| Reply::raw().hang(), "proxy_read_timeout 3s;").await;
}

#[tokio::test]
async fn misses_count_no_longer_once_the_sessions_replica_has_answered() {
    let backend = showing_its_session();
    let (gateway, alice) = with_open_session(Site::over(&backend)).await;
    gateway.allow_log("[warn]*answered tools/call with error");
    gateway.expect_log(line::FAULT);

    for status in [429, 200, 429, 400, 429] {
        let mut misses = 0..15;
        backend.intercept_method("tools/call", move |request| match (misses.next(), status) {
            (Some(_), _) => Reply::status(404),
            (None, 429) => Reply::status(status),
            (None, _) => request.error(status, -32602, "no such project"),
        });
        alice.run("echo").await.answer();
    }

    assert_eq!(backend.count("initialize"), 1);
}

#[tokio::test]
async fn a_few_misses_before_each_refusal_of_a_busy_replica_never_add_up() {
    let backend = showing_its_session();
    let (gateway, alice) = with_open_session(Site::over(&backend)).await;
    gateway.expect_log(line::FAULT);
    let mut statuses = [404, 404, 404, 503].into_iter().cycle();
    backend.intercept_method("tools/call", move |_| Reply::status(statuses.next().unwrap()));

    for _ in 0..20 {
        alice.run("echo").await.assert_error(200, -32603);
    }

    assert_eq!(backend.count("initialize"), 1);
}

/// As when a proxy in front of the backend has lost its route for a while.
#[tokio::test]
async fn a_session_that_could_not_be_replaced_gets_a_whole_search_again() {
    let backend = showing_its_session();
    let (gateway, alice) = with_open_session(Site::over(&backend)).await;
    gateway.expect_log(line::FAULT);
    backend.intercept(|_| Some(Reply::status(404)));
    alice.run("echo").await.assert_error(200, -32603);

    miss(&backend, "tools/call", 40);

    assert_eq!(alice.run("echo").await.text(), "mock-session-1");
}

/// Without a store, so that GET and DELETE are served.
async fn with_directives_alone(backend: &Mock) -> (Nginx, Client) {
    let config = Config::new()
        .server("location = /mcp { mcp_router team; mcp_user alice; mcp_tool echo /_vs_backend_main; }")
        .server(Location::new("/main", &backend.url()).to_string());
    let nginx = Nginx::start(config).await;
    let alice = nginx.client_at("/mcp").connect().await;
    (nginx, alice)
}

#[tokio::test]
async fn a_replica_that_knows_the_session_and_has_no_get_route_keeps_it() {
    let backend = showing_its_session();
    let (_nginx, alice) = with_directives_alone(&backend).await;
    alice.run("echo").await.text();
    backend.take_requests();
    let mut texts = ["Session not found", "Session not found", "Cannot GET /mcp"].into_iter().cycle();
    backend.intercept(move |request| {
        (request.method == "GET").then(|| Reply::body(404, "text/plain", texts.next().unwrap()))
    });

    let _stream = alice.get().await;
    eventually("the search to end", async || backend.requests().len() >= 41).await;

    for _ in 0..2 {
        assert_eq!(alice.run("echo").await.text(), "mock-session-1");
    }
    assert_eq!(backend.count("initialize"), 0);
}

/// Elsewhere that is how a server without such a route answers.
#[tokio::test]
async fn a_bare_404_to_a_get_or_delete_starts_a_search_where_a_balancer_has_shown() {
    for (misses_of_a_call, tries) in [(0, 1), (1, 3)] {
        let backend = showing_its_session();
        let (_nginx, alice) = with_directives_alone(&backend).await;
        miss(&backend, "tools/call", misses_of_a_call);
        alice.run("echo").await.text();
        backend.take_requests();
        let mut requests = 1..;
        backend.intercept(move |_| (requests.next().unwrap() % 3 != 0).then(|| Reply::status(404)));
        let sent = |method| backend.requests().iter().filter(|request| request.method == method).count();

        let _stream = alice.get().await;
        eventually("each try of the GET", async || sent("GET") == tries).await;
        alice.delete().await;
        eventually("each try of the DELETE", async || sent("DELETE") == tries).await;

        assert_eq!(backend.requests().len(), 2 * tries);
    }
}
