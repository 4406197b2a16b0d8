//! What ties a session to its replica, how far that reaches, and where it ends.

use std::collections::HashSet;

use futures_util::future::join_all;
use mcp_router_tests::{Backend, Balancing, Client, Kind, Mock, Reply, Script, Site, eventually, line};

use super::LOST;
use super::fleet::{Arrangement, Fleet, counted, upstream, upstream_location};

async fn count(session: &Client) -> (usize, usize) {
    counted(&session.run("count").await.text())
}

#[tokio::test]
async fn sessions_that_open_one_after_another_spread_over_the_replicas() {
    for arrangement in [Arrangement::Upstream(""), Arrangement::NameAtStart, Arrangement::Resolver] {
        let fleet = Fleet::new(arrangement, Kind::Stateful).await;
        let gateway = fleet.site.clone().start().await;

        let mut homes = HashSet::new();
        for _ in 0..50 {
            homes.insert(count(&gateway.session("alice").await).await.0);
        }

        assert_eq!(homes.len(), 3, "{arrangement:?}");
    }
}

#[tokio::test]
async fn a_stateless_backend_is_not_pinned() {
    for arrangement in [Arrangement::Upstream(""), Arrangement::Resolver] {
        let fleet = Fleet::new(arrangement, Kind::Stateless).await;
        let gateway = fleet.site.clone().start().await;
        let alice = gateway.session("alice").await;

        let mut used = HashSet::new();
        for _ in 0..50 {
            used.insert(alice.run("whoami").await.text());
        }

        assert_eq!(used.len(), 3, "{arrangement:?}");
    }
}

#[tokio::test]
async fn a_pin_holds_across_reloads_restarts_and_nodes() {
    for arrangement in
        [Arrangement::Upstream(""), Arrangement::Resolver, Arrangement::Balancer(Balancing::Cookie)]
    {
        let fleet = Fleet::new(arrangement, Kind::Stateful).await;
        let gateway = fleet.site.clone().start().await;
        let other = gateway.another_node().await;
        let mut sessions = Vec::new();
        for _ in 0..3 {
            let session = gateway.session("alice").await;
            sessions.push((count(&session).await.0, session));
        }
        let assert_counts = async |url: String, expected: usize| {
            for (home, session) in sessions.iter().rev() {
                assert_eq!(count(&session.at(url.clone())).await, (*home, expected), "{arrangement:?}");
            }
        };

        gateway.reload().await;
        assert_counts(gateway.endpoint("dev"), 2).await;
        assert_counts(other.endpoint("dev"), 3).await;
        gateway.restart().await;
        assert_counts(gateway.endpoint("dev"), 4).await;

        let sent: usize = fleet.replicas.iter().map(|replica| replica.count("tools/call")).sum();
        assert_eq!(sent, 12, "{arrangement:?} found a replica by trying");
    }
}

#[tokio::test]
async fn a_replica_that_was_taken_out_of_the_upstream_is_left_although_it_is_up() {
    for marked_down in [false, true] {
        let fleet = Fleet::new(Arrangement::Upstream(""), Kind::Stateful).await;
        let mut gateway = fleet.site.clone().start().await;
        gateway.expect_log(LOST);
        let alice = gateway.session("alice").await;
        let retired = &fleet.replicas[count(&alice).await.0];
        retired.take_requests();

        let rest = fleet.replicas.iter().filter(|replica| replica.address() != retired.address());
        let down = if marked_down { format!("server {} down;", retired.address()) } else { String::new() };
        gateway.regenerate(|_| Site::at(upstream_location()).http(upstream("replicas", rest, &down))).await;

        assert_eq!(count(&alice).await.1, 1);
        assert!(retired.requests().is_empty());
    }
}

#[tokio::test]
async fn a_replica_that_the_name_no_longer_has_is_left_although_it_is_up() {
    let fleet = Fleet::new(Arrangement::Resolver, Kind::Stateful).await;
    let gateway = fleet.site.clone().start().await;
    gateway.expect_log(LOST);
    let alice = gateway.session("alice").await;
    let (home, _) = count(&alice).await;
    let next = (home + 1) % 3;

    fleet.dns.as_ref().unwrap().set_answers(vec![fleet.replicas[next].address().ip()]);

    eventually("the session to follow the name", async || count(&alice).await.0 == next).await;
}

#[tokio::test]
async fn a_stored_pin_to_an_address_that_is_not_the_backends_is_never_used() {
    for arrangement in [Arrangement::Upstream(""), Arrangement::Resolver] {
        let stranger = Backend::stateful("stranger");
        let fleet = Fleet::new(arrangement, Kind::Stateful).await;
        let gateway = fleet.site.clone().start().await;
        gateway.allow_log(LOST);
        let alice = gateway.session("alice").await;
        let home = fleet.replicas[count(&alice).await.0].address().to_string();
        let is_stored = async || gateway.registry.rows().values().any(|row| row.value.contains(&home));
        eventually("the pin to be stored", is_stored).await;

        gateway.registry.edit_rows(|rows| {
            for row in rows.values_mut() {
                row.value = row.value.replace(&home, &stranger.address().to_string());
            }
        });
        gateway.restart().await;

        alice.run("count").await.text();
        assert_eq!(stranger.accepted_connections(), 0, "{arrangement:?}");
    }
}

#[tokio::test]
async fn a_new_session_passes_over_a_replica_that_is_down() {
    for arrangement in [Arrangement::Upstream(""), Arrangement::Resolver] {
        let fleet = Fleet::new(arrangement, Kind::Stateful).await;
        let gateway = fleet.site.clone().start().await;
        gateway.allow_log(line::UPSTREAM);
        fleet.replicas[0].stop().await;

        for _ in 0..10 {
            let session = gateway.session("alice").await;
            let (home, _) = count(&session).await;
            assert_eq!(count(&session).await, (home, 2));
        }
    }
}

#[tokio::test]
async fn a_call_that_may_have_run_is_not_sent_again_whatever_proxy_next_upstream_says() {
    let failures: [Script; 4] =
        [|_| Reply::status(500), |_| Reply::raw().close(), |_| Reply::raw().reset(), |_| Reply::raw().hang()];
    let eager = "proxy_next_upstream error timeout http_500 non_idempotent; proxy_read_timeout 3s;";
    for (kind, keepalive) in [(Kind::Stateful, ""), (Kind::Stateless, ""), (Kind::Stateless, "keepalive 8;")]
    {
        let fleet = Fleet::new(Arrangement::Upstream(keepalive), kind).await;
        let gateway = fleet.site.clone().location(upstream_location().with(eager)).start().await;
        gateway.expect_log(line::FAULT);
        gateway.allow_log(line::UPSTREAM);

        for failure in failures {
            // nginx shuns a replica that failed, and only a reload makes it forget.
            gateway.reload().await;
            let alice = gateway.session("alice").await;
            for replica in &fleet.replicas {
                replica.take_requests();
                replica.intercept_method("tools/call", failure);
            }

            alice.run("count").await.assert_error(200, -32603);

            let sent: usize = fleet.replicas.iter().map(|replica| replica.count("tools/call")).sum();
            assert_eq!(sent, 1, "{kind:?} {keepalive}");
        }
    }
}

#[tokio::test]
async fn a_balancers_cookie_is_returned_to_it_and_never_shown_to_the_client() {
    let fleet = Fleet::new(Arrangement::Balancer(Balancing::Cookie), Kind::Stateful).await;
    let gateway = fleet.site.clone().start().await;
    let balancer = fleet.balancer.as_ref().unwrap();

    for user in ["alice", "bob"] {
        let response =
            gateway.session(user).await.with_header("Cookie", "replica=2; own=1").run("count").await;

        assert_eq!(response.header("Set-Cookie"), None);
        assert_eq!(balancer.last("initialize").header("Cookie"), None);
        let cookie = format!("replica={}", counted(&response.text()).0);
        for method in ["notifications/initialized", "tools/call"] {
            assert_eq!(balancer.last(method).header_values("Cookie"), [cookie.as_str()]);
        }
    }
}

#[tokio::test]
async fn several_cookies_are_kept_and_each_is_replaced_when_it_is_set_again() {
    let backend = Mock::mcp(|request| {
        let reply = request.text_result(request.header("Cookie").unwrap_or_default());
        reply.header("Set-Cookie", "ALB=second; Expires=Wed, 01 Jan 2070 00:00:00 GMT; Path=/")
    });
    backend.intercept_method("initialize", |request| {
        let reply = request.initialized().header("Mcp-Session-Id", "one");
        reply.header("Set-Cookie", "ALB=first; Path=/").header("set-cookie", "ALBCORS=a/b+c==; SameSite=None")
    });
    let gateway = Site::over(&backend).start().await;
    let alice = gateway.session("alice").await;

    for expected in [["ALB=first", "ALBCORS=a/b+c=="], ["ALB=second", "ALBCORS=a/b+c=="]] {
        let cookies = alice.run("echo").await.text();
        assert_eq!(cookies.split("; ").collect::<HashSet<_>>(), HashSet::from(expected));
    }
}

#[tokio::test]
async fn behind_a_balancer_of_connections_the_one_that_last_worked_is_preferred() {
    let fleet = Fleet::new(Arrangement::Balancer(Balancing::PerConnection), Kind::Stateful).await;
    let gateway = fleet.site.clone().http("mcp_keepalive_timeout 1m;").start().await;
    let balancer = fleet.balancer.as_ref().unwrap();
    let sessions = join_all((0..6).map(async |_| {
        let session = gateway.session("alice").await;
        (count(&session).await.0, session)
    }))
    .await;
    assert!(sessions.iter().any(|(home, _)| *home != sessions[0].0), "the sessions share one replica");
    balancer.take_requests();

    for (home, session) in sessions.iter().cycle().take(120) {
        assert_eq!(count(session).await.0, *home);
    }

    // Chance alone would need three tries for each call.
    let tries = balancer.count("tools/call");
    assert!(tries <= 150, "120 calls took {tries} tries");
}

#[tokio::test]
async fn a_get_on_a_connection_that_its_replica_closes_stays_with_that_replica() {
    let fleet = Fleet::new(Arrangement::Upstream(""), Kind::Stateful).await;
    let site = fleet.site.clone().edit_registry_conf(&[("mcp_listen off;", "mcp_listen on;")]);
    let gateway = site.http("mcp_keepalive_timeout 1m;").start().await;
    gateway.registry.grant_all_methods("alice");
    gateway.expect_log(line::UPSTREAM);
    gateway.allow_log("upstream server temporarily disabled");
    gateway.allow_log("mcp_router: a backend's changes are not being followed");
    let alice = gateway.session("alice").await;
    let (home, _) = count(&alice).await;
    let mut closing = Some(Reply::raw().close());
    fleet.replicas[home].intercept(move |request| closing.take_if(|_| request.method == "GET"));
    let gets = || {
        fleet
            .replicas
            .iter()
            .map(|replica| replica.requests().iter().filter(|request| request.method == "GET").count())
    };

    let _stream = alice.get().await;
    eventually("a second GET", async || gets().sum::<usize>() >= 2).await;

    assert_eq!(gets().nth(home), Some(2));
    assert_eq!(count(&alice).await, (home, 2));
}

#[tokio::test]
async fn a_replica_that_drops_packets_is_given_up_before_a_client_would_give_up() {
    let fleet = Fleet::new(Arrangement::Upstream(""), Kind::Stateful).await;
    let gateway = fleet.site.clone().http("mcp_keepalive_timeout 0;").start().await;
    gateway.expect_log(LOST);
    gateway.expect_log("upstream timed out");
    gateway.allow_log("upstream server temporarily disabled");
    let alice = gateway.session("alice").await;
    let (home, _) = count(&alice).await;

    let _silence = fleet.replicas[home].vanish().await;

    let (moved_to, count) = count(&alice).await;
    assert!(moved_to != home && count == 1);
}
