//! Finding out which era a backend speaks.

use mcp_router_tests::{Backend, Reply, Request, Site, eventually};
use serde_json::json;

use super::Era::{self, Session, Stateless};
use super::peer::era_of;
use super::router::site;
use super::{Peer, Router};

type Refusal = fn(&Request) -> Reply;

in_each_pair!(a_warm_call_is_one_request, an_outage_is_no_evidence_of_an_era, a_backend_may_change_its_era);
in_each_era!(a_backend_of_both_eras_is_never_bridged, one_server_mixes_both_eras);

fn other(era: Era) -> Era {
    if era == Session { Stateless } else { Session }
}

async fn one_server_mixes_both_eras(client: Era) {
    let (old, new) = (Peer::new("old", Session), Peer::new("new", Stateless));
    let router = Router::over(&[&old, &new]).await;
    let caller = router.client(client).await;

    assert_eq!(caller.tool_names().await, ["old_whoami", "old_live", "new_whoami", "new_live"]);
    assert_eq!(caller.run("old_whoami").await.text(), "old");
    assert_eq!(caller.run("new_whoami").await.text(), "new");
}

async fn a_backend_of_both_eras_is_never_bridged(first_client: Era) {
    let peer = Peer::new("a", Session);
    peer.also_speak_as(&Peer::new("a", Stateless));
    let router = Router::over(&[&peer]).await;

    for client in [first_client, other(first_client), first_client] {
        assert_eq!(router.client(client).await.run("a_whoami").await.text(), "a");
        assert_eq!(era_of(&peer.last("tools/call")), client);
    }
}

async fn a_warm_call_is_one_request(client: Era, backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::over(&[&peer]).await;
    let caller = router.client(client).await;
    caller.run("a_whoami").await.text();
    peer.take_requests();

    for _ in 0..3 {
        assert_eq!(caller.run("a_whoami").await.text(), "a");
    }
    assert_eq!(peer.methods(), ["tools/call"; 3]);
}

async fn an_outage_is_no_evidence_of_an_era(client: Era, backend: Era) {
    for status in [401, 403, 500, 503] {
        // It speaks the client's era too, so a wrong verdict would show as a bridge.
        let peer = Peer::new("a", backend);
        let gateway = site(&[&peer]).start().await;
        gateway.allow_log("[error]*mcp_router:");
        let caller = client.ready(gateway.client("alice")).await;

        peer.intercept(move |_| Some(Reply::status(status)));
        caller.run("a_whoami").await.assert_error(200, -32603);
        peer.also_speak_as(&Peer::new("a", client));

        assert_eq!(caller.run("a_whoami").await.text(), "a");
        assert_eq!(era_of(&peer.last("tools/call")), client, "after {status}");
    }
}

async fn a_backend_may_change_its_era(client: Era, backend: Era) {
    let peer = Peer::new("a", backend);
    let router = Router::over(&[&peer]).await;
    router.allow_log("mcp_router:");
    let caller = router.client(client).await;
    assert_eq!(caller.run("a_whoami").await.text(), "a");

    peer.become_like(&Peer::new("changed", other(backend)));

    // The call that meets the change may fail, since no call is sent twice on a guess.
    caller.run("a_whoami").await.answer();
    assert_eq!(caller.run("a_whoami").await.text(), "changed");
}

#[tokio::test]
async fn any_refusal_of_discovery_means_the_session_era() {
    let refusals: [(&str, Refusal); 9] = [
        ("no such method", |request| request.error(200, -32601, "Method not found")),
        ("invalid params", |request| request.error(200, -32602, "Invalid request parameters")),
        ("an error without the id", |_| {
            Reply::json(
                400,
                json!({"jsonrpc": "2.0", "id": null, "error": {"code": -32000, "message": "No session"}}),
            )
        }),
        ("an error with an id of its own", |_| {
            let error = json!({"code": -32600, "message": "Missing session ID"});
            Reply::json(400, json!({"jsonrpc": "2.0", "id": "server-error", "error": error}))
        }),
        ("404 as text", |_| Reply::body(404, "text/plain", "Invalid session ID")),
        ("422 as text", |_| Reply::body(422, "text/plain", "Expected an initialize request")),
        ("an empty 202", |_| Reply::status(202)),
        ("an empty result", |request| request.result("{}")),
        ("an unsupported version", |request| {
            let data = json!({"supported": ["2025-11-25"], "requested": "2026-07-28"});
            let error = json!({"code": -32022, "message": "Unsupported version", "data": data});
            Reply::json(400, json!({"jsonrpc": "2.0", "id": request.json()["id"], "error": error}))
        }),
    ];
    assert_bridged_after(&refusals, "server/discover", Stateless).await;
}

#[tokio::test]
async fn any_refusal_of_initialize_leads_to_discovery() {
    let refusals: [(&str, Refusal); 5] = [
        ("no such method", |request| request.error(404, -32601, "Method not found")),
        ("missing _meta", |request| request.error(400, -32602, "_meta is required")),
        ("missing headers", |request| request.error(400, -32020, "Mcp-Method is required")),
        ("an unsupported version under 200", |request| request.error(200, -32022, "Unsupported version")),
        ("400 as text", |_| Reply::body(400, "text/plain", "Bad Request")),
    ];
    assert_bridged_after(&refusals, "initialize", Session).await;
}

async fn assert_bridged_after(refusals: &[(&str, Refusal)], method: &str, client: Era) {
    let mut failures = Vec::new();
    for &(what, refusal) in refusals {
        let peer = Peer::new("a", other(client));
        peer.intercept_method(method, refusal);
        let router = Router::over(&[&peer]).await;

        let answer = router.client(client).await.run("a_whoami").await.answer();
        if answer["result"]["content"][0]["text"] != "a" {
            router.allow_log("mcp_router:");
            failures.push(format!("{what}: {answer}"));
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

#[tokio::test]
async fn a_backend_that_was_down_at_first_is_probed_once_it_is_up() {
    let peer = Peer::new("a", Session);
    peer.stop().await;
    let router = Router::over(&[&peer]).await;
    router.allow_log("[error]");
    let caller = router.client(Stateless).await;
    assert!(caller.tool_names().await.is_empty());

    peer.resume();

    eventually("the backend's tools", async || !caller.tool_names().await.is_empty()).await;
    assert_eq!(caller.run("a_whoami").await.text(), "a");
}

#[tokio::test]
async fn a_backend_without_session_ids_is_still_of_the_session_era() {
    let backend = Backend::stateless("a");
    let gateway = Site::over(&backend).start().await;
    let caller = gateway.client("alice").stateless();

    for _ in 0..3 {
        assert_eq!(caller.run("whoami").await.text(), "a");
    }

    assert_eq!(era_of(&backend.last("tools/call")), Session);
    assert_eq!((backend.count("server/discover"), backend.count("initialize")), (1, 1));
}
