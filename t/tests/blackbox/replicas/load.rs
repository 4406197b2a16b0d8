//! Every arrangement under load: with all of its replicas, and while one of them stops.

use std::cell::Cell;
use std::collections::HashSet;

use futures_util::future::join_all;
use mcp_router_tests::{Backend, Balancing, Client, Gateway, Kind, eventually, line};
use serde_json::json;

use super::fleet::{Arrangement, Fleet, counted};

const SESSIONS: usize = 20;
const CALLS_PER_SESSION: usize = 50;

async fn open_sessions(gateway: &Gateway) -> Vec<Client> {
    join_all((0..SESSIONS).map(async |n| gateway.session(&format!("user{}", n % 4)).await)).await
}

async fn keeps_every_session_on_its_replica(arrangement: Arrangement) {
    let fleet = Fleet::new(arrangement, Kind::Stateful).await;
    let gateway = fleet.site.clone().workers(2).start().await;

    let homes = join_all(open_sessions(&gateway).await.iter().map(async |session| {
        let (home, _) = counted(&session.run("count").await.text());
        for count in 2..=CALLS_PER_SESSION {
            assert_eq!(counted(&session.run("count").await.text()), (home, count));
        }
        home
    }))
    .await;

    assert!(homes.iter().any(|home| *home != homes[0]), "every session is on replica {}", homes[0]);
    let total = |count: fn(&Backend) -> usize| fleet.replicas.iter().map(count).sum::<usize>();
    assert_eq!(total(|replica| replica.count("initialize")), SESSIONS);
    assert_eq!(total(|replica| replica.runs().len()), SESSIONS * CALLS_PER_SESSION);
    if !matches!(arrangement, Arrangement::Balancer(Balancing::PerConnection | Balancing::PerRequest)) {
        let sent = total(|replica| replica.count("tools/call"));
        assert_eq!(sent, SESSIONS * CALLS_PER_SESSION, "a pinned call went to the wrong replica first");
    }
}

async fn moves_the_sessions_of_a_stopped_replica(arrangement: Arrangement) {
    let fleet = Fleet::new(arrangement, Kind::Stateful).await;
    let gateway = fleet.site.clone().workers(2).start().await;
    gateway.expect_log("mcp_router: */_vs_backend_main*lost");
    gateway.allow_log(line::FAULT);
    gateway.allow_log(line::UPSTREAM);
    let sessions = open_sessions(&gateway).await;
    let homes =
        join_all(sessions.iter().map(async |session| counted(&session.run("count").await.text()).0)).await;
    let victim = homes[0];
    let (calls, stopped) = (Cell::new(0), Cell::new(false));

    let load = join_all(sessions.iter().zip(&homes).map(async |(session, &home)| {
        let (mut last, mut calls_since_the_stop) = ((home, 1), 0);
        while calls_since_the_stop < 10 {
            let began_after_the_stop = stopped.get();
            let response = session.call("count", json!({"call": calls.replace(calls.get() + 1)})).await;
            calls_since_the_stop += usize::from(began_after_the_stop);
            if response.answer().get("error").is_some() {
                // It may have run, so it can't be sent again. A balancer can also lose one on its way elsewhere.
                let at_risk = home == victim || fleet.balancer.is_some();
                assert!(at_risk && !began_after_the_stop, "{response:?}");
                continue;
            }
            let now = counted(&response.text());
            let moved = last.0 == victim && now.0 != victim;
            assert_eq!(now, if moved { (now.0, 1) } else { (last.0, last.1 + 1) });
            last = now;
        }
        assert_ne!(last.0, victim);
    }));
    tokio::join!(load, async {
        eventually("the load to build up", async || calls.get() >= 100).await;
        fleet.replicas[victim].stop().await;
        stopped.set(true);
    });

    let runs = fleet.replicas.iter().flat_map(|replica| replica.runs());
    let mut seen = HashSet::new();
    for call in runs.filter_map(|arguments| arguments["call"].as_u64()) {
        assert!(seen.insert(call), "call {call} ran twice");
    }
}

macro_rules! in_each_arrangement {
    ($($name:ident: $arrangement:expr,)*) => {$(
        mod $name {
            use super::*;

            #[tokio::test]
            async fn a_thousand_calls_over_twenty_sessions_lose_no_state() {
                keeps_every_session_on_its_replica($arrangement).await;
            }

            #[tokio::test]
            async fn a_stopped_replicas_sessions_move_and_no_call_runs_twice() {
                moves_the_sessions_of_a_stopped_replica($arrangement).await;
            }
        }
    )*};
}

in_each_arrangement! {
    upstream: Arrangement::Upstream(""),
    upstream_with_zone_and_keepalive: Arrangement::Upstream("zone replicas 64k; least_conn; keepalive 8;"),
    name_resolved_at_start: Arrangement::NameAtStart,
    name_through_a_resolver: Arrangement::Resolver,
    balancer_with_a_cookie: Arrangement::Balancer(Balancing::Cookie),
    balancer_of_connections: Arrangement::Balancer(Balancing::PerConnection),
    balancer_of_requests: Arrangement::Balancer(Balancing::PerRequest),
}

/// The control: the arrangements above are ones that a session does not survive by itself.
#[tokio::test]
async fn plain_proxy_pass_loses_sessions_in_every_arrangement() {
    let balancers =
        [Balancing::Cookie, Balancing::PerConnection, Balancing::PerRequest].map(Arrangement::Balancer);
    let names = [Arrangement::Upstream(""), Arrangement::NameAtStart, Arrangement::Resolver];
    for arrangement in [names, balancers].concat() {
        let fleet = Fleet::new(arrangement, Kind::Stateful).await;
        let plain = "location = /plain { rewrite ^ /_vs_backend_main last; }";
        let gateway = fleet.site.clone().configure(|config| config.server(plain)).start().await;
        let client = gateway.client_at("/plain");
        let session = client.with_session(client.initialize().await.header("Mcp-Session-Id").unwrap());

        let mut statuses = HashSet::new();
        for _ in 0..50 {
            statuses.insert(session.request("ping", json!({})).await.status);
        }

        assert_eq!(statuses, HashSet::from([200, 404]), "{arrangement:?}");
    }
}
