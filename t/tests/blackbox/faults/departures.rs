//! A client that leaves, or stops reading, leaves nothing behind.

use std::net::Ipv4Addr;
use std::time::Duration;

use futures_util::future::join_all;
use mcp_router_tests::{Dns, Gate, Gateway, Location, Mock, Nginx, Reply, Site, in_time, line, stretched};
use serde_json::json;
use tokio::net::UdpSocket;

use super::journey::{Journey, Stage};
use super::{
    MEGABYTE, OLD_HTTP2_SPELLING, assert_growth_below, echoing, forever, http2, idle_descriptors, plain,
    until_descriptors_are_back, user,
};

/// No timeout may clean up in the router's place.
const PATIENT: &str =
    "mcp_keepalive_timeout 50ms; mcp_subrequest_timeout 1h; mcp_list_timeout 1h; proxy_read_timeout 1h;";

/// Drops `request` once `moment` has come.
async fn leave_at<T>(moment: impl Future<Output = T>, request: impl Future) -> T {
    tokio::select! {
        value = in_time("the moment to leave", moment) => value,
        _ = request => panic!("the request was answered before its client could leave"),
    }
}

async fn leave_at_every_step(is_http2: bool, peer_answers_late: bool) {
    let stages = join_all(Journey::ALL.map(async |journey| {
        let stage = Stage::start(journey, PATIENT, is_http2).await;
        let idle = idle_descriptors(&stage.gateway).await;
        for (at, step) in stage.steps().await.into_iter().enumerate() {
            let (attempt, reached, left) = (stage.prepare().await, Gate::new(), Gate::new());
            let gates = (reached.clone(), left.clone());
            stage.tamper(move |number, _, _, reply| {
                if number != at {
                    return reply;
                }
                gates.0.open();
                reply.after(&gates.1)
            });

            leave_at(reached.opened(), attempt.run()).await;
            if peer_answers_late {
                left.open();
            }

            // Over HTTP/2 the client resets one stream, and keeps its connection.
            let after = format!("{journey:?} was left at {step:?}");
            until_descriptors_are_back(&stage.gateway, idle + usize::from(is_http2), &after).await;
            assert!(stage.backend.count("tools/call") <= 1, "after {after}");
            stage.behave();
            attempt.assert_success(&attempt.run().await);
        }
        until_descriptors_are_back(&stage.gateway, idle, &format!("{journey:?}")).await;
        stage
    }));
    stages.await.iter().for_each(Stage::assert_no_credential_was_kept);
}

#[tokio::test]
async fn a_client_leaves_while_a_peer_is_silent() {
    leave_at_every_step(false, false).await;
}

#[tokio::test]
async fn a_client_leaves_just_as_a_peer_answers() {
    leave_at_every_step(false, true).await;
}

#[tokio::test]
async fn an_http2_client_resets_its_stream_while_a_peer_is_silent() {
    leave_at_every_step(true, false).await;
}

#[tokio::test]
async fn an_http2_client_resets_its_stream_just_as_a_peer_answers() {
    leave_at_every_step(true, true).await;
}

#[tokio::test]
async fn clients_that_leave_in_the_middle_of_a_reply_cost_no_memory() {
    let backend = Mock::mcp(|request| {
        let start = request.answer(format!(r#"{{"content":["{}"#, "x".repeat(100_000)));
        Reply::events().chunk(format!("data: {start}")).hang()
    });
    let nginx = Nginx::start(plain(&backend, "").http(PATIENT)).await;
    let idle = idle_descriptors(&nginx).await;
    let clients = [user(&nginx, 0).connect().await, user(&nginx, 1).stateless()];
    let memory_after = async |rounds| {
        for client in clients.iter().cycle().take(rounds) {
            assert!(client.begin("tools/call", json!({"name": "echo"})).await.read().await);
        }
        until_descriptors_are_back(&nginx, idle, "the clients left").await;
        nginx.private_memory()
    };

    let (before, after) = (memory_after(40).await, memory_after(400).await);

    assert_growth_below(&nginx, before, after, MEGABYTE);
    // Leaving is how a stateless client cancels, and a session backend has to be told.
    backend.wait_for("notifications/cancelled", 220).await;
}

async fn stop_reading(is_http2: bool) {
    let backend = Mock::mcp(|request| {
        let log =
            json!({"jsonrpc": "2.0", "method": "notifications/other", "params": {"data": "x".repeat(1000)}});
        let result = format!(r#"{{"id":{},"result":{{"content":[""#, request.id().unwrap());
        match request.json()["params"]["arguments"]["endless"].as_str().unwrap() {
            "events" => Reply::events().chunks(forever(&format!("data: {log}\n\n"))),
            "event" => Reply::events().chunk(format!("data: {result}")).chunks(forever("x")),
            _ => Reply::chunked(200).chunk(result).chunks(forever("x")),
        }
    });
    let config = plain(&backend, "send_timeout 500ms;").http(PATIENT);
    let nginx = Nginx::start(if is_http2 { http2(config) } else { config }).await;
    nginx.allow_log(OLD_HTTP2_SPELLING);
    let (idle, before) = (idle_descriptors(&nginx).await, nginx.peak_memory());
    nginx.cap_memory(64 * MEGABYTE);

    let streams = join_all(["events", "event", "json"].map(async |endless| {
        let client = if is_http2 { user(&nginx, 0).over_http2() } else { user(&nginx, 0) }.stateless();
        client.begin("tools/call", json!({"name": "echo", "arguments": {"endless": endless}})).await
    }))
    .await;

    // An HTTP/2 connection outlives a stream that has timed out.
    until_descriptors_are_back(&nginx, idle + if is_http2 { streams.len() } else { 0 }, "send_timeout").await;
    assert_growth_below(&nginx, before, nginx.peak_memory(), 8 * MEGABYTE);
    for stream in streams {
        assert!(stream.finish().await.aborted);
    }
}

#[tokio::test]
async fn a_client_that_stops_reading_holds_its_backend_back_until_send_timeout() {
    stop_reading(false).await;
}

#[tokio::test]
async fn an_http2_client_that_stops_reading_holds_its_backend_back_until_send_timeout() {
    stop_reading(true).await;
}

/// A backend behind a name, and a resolver that answers only when it is told to.
struct SlowName {
    gateway: Gateway,
    backend: Mock,
    resolver: UdpSocket,
    dns: Dns,
}

impl SlowName {
    async fn start(directives: &str) -> Self {
        let (backend, dns) = (echoing(), Dns::start(vec![Ipv4Addr::LOCALHOST.into()]).await);
        let resolver = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let url = format!("http://backend.test:{}/mcp", backend.address().port());
        let location = Location::new("/a", &url).resolver(resolver.local_addr().unwrap());
        let gateway = Site::at(location).http(directives).start().await;
        // nginx may have asked again by the time that its first query is answered.
        gateway.allow_log("*DNS response for backend.test");
        Self { gateway, backend, resolver, dns }
    }

    async fn is_asked(&self) {
        self.resolver.peek_sender().await.unwrap();
    }

    /// Answers the waiting queries, and all that come while `work` lasts.
    async fn answering<T>(&self, work: impl Future<Output = T>) -> T {
        let relay = async {
            let (mut packet, upstream) = ([0; 512], UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap());
            loop {
                let (length, asker) = self.resolver.recv_from(&mut packet).await.unwrap();
                upstream.send_to(&packet[..length], self.dns.address()).await.unwrap();
                let length = upstream.recv(&mut packet).await.unwrap();
                self.resolver.send_to(&packet[..length], asker).await.unwrap();
            }
        };
        leave_at(work, relay).await
    }
}

#[tokio::test]
async fn a_client_leaves_while_its_backends_name_is_resolved() {
    let name = SlowName::start(PATIENT).await;
    let idle = idle_descriptors(&name.gateway).await;
    let alice = name.gateway.session("alice").await;

    leave_at(name.is_asked(), alice.run("echo")).await;

    // nginx keeps its socket to the resolver.
    until_descriptors_are_back(&name.gateway, idle + 1, "the client left").await;
    assert_eq!(name.answering(alice.run("echo")).await.text(), "{}");
    assert_eq!((name.backend.count("initialize"), name.backend.count("tools/call")), (1, 1));
}

#[tokio::test]
async fn a_name_that_resolves_after_a_lists_deadline_holds_nothing_up() {
    let name =
        SlowName::start("mcp_list_timeout 300ms; mcp_keepalive_timeout 50ms; resolver_timeout 1h;").await;
    name.gateway.expect_log(line::FAULT);
    let idle = idle_descriptors(&name.gateway).await;
    let alice = name.gateway.session("alice").await;

    assert!(alice.list_tools().await.result()["_meta"]["mcp-router/unavailable"].is_array());

    assert_eq!(name.answering(alice.run("echo")).await.text(), "{}");
    assert_eq!((name.backend.count("initialize"), name.backend.count("tools/list")), (1, 0));
    until_descriptors_are_back(&name.gateway, idle + 1, "the name was resolved").await;
}

#[tokio::test]
async fn a_silent_resolver_gives_one_error() {
    let wait = stretched(Duration::from_secs(1)).as_secs();
    let name = SlowName::start(&format!("resolver_timeout {wait}s;")).await;
    name.gateway.expect_log(line::FAULT);
    name.gateway.expect_log("backend.test could not be resolved");

    name.gateway.session("alice").await.run("echo").await.assert_error(200, -32603);
}
