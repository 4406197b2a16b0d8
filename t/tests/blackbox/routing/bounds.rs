//! Finding a name's backend takes bounded time, memory and requests.

use std::sync::atomic::{AtomicUsize, Ordering};

use mcp_router_tests::{Backend, Mock, Reply, Site, in_time, line};
use serde_json::json;

use super::{client, serve};

#[tokio::test]
async fn cached_lists_stay_within_their_bound_whatever_stands_beside_the_items() {
    const MB: usize = 1 << 20;
    let lists = AtomicUsize::new(0);
    let backend = Mock::mcp(move |request| {
        let (number, padding) = (lists.fetch_add(1, Ordering::Relaxed), "x".repeat(4 * MB));
        request.result(format!(r#"{{"tools":[],"_meta":{{"number":{number},"padding":"{padding}"}}}}"#))
    });
    let nginx = serve(&[&backend], "mcp_import /_a;").await;

    for _ in 0..60 {
        client(&nginx, "alice").connect().await.list_tools().await.result();
    }

    let peak = nginx.peak_memory() / MB;
    assert!(!nginx.memory_is_measurable() || peak < 140, "{peak} MB");
}

#[tokio::test]
async fn one_listen_request_asks_for_fresh_lists_once() {
    let (a, b) = (Backend::stateful("a"), Backend::stateful("b"));
    let nginx = serve(&[&a, &b], "mcp_import /_a; mcp_import /_b;").await;
    let uris: Vec<_> = (0..256).map(|number| format!("gone://{number}")).collect();
    let params = json!({"notifications": {"resourceSubscriptions": uris}});

    client(&nginx, "alice").stateless().begin("subscriptions/listen", params).await.next_message().await;

    assert!(a.count("resources/list") <= 2, "{}", a.count("resources/list"));
}

#[tokio::test]
async fn a_read_is_answered_after_its_list_gave_up_on_the_token_issuer() {
    let a = Backend::stateful("a");
    let tools_only = Mock::mcp(|request| request.error(200, -32601, "Method not found"));
    let site = Site::new().brokered("/a", &a).backend("/b", &tools_only).router("mcp_list_timeout 300ms;");
    let gateway = site.tool("a_echo", "/a", "echo").tool("b_echo", "/b", "echo").start().await;
    gateway.allow_log(line::FAULT);
    // On a busy machine the other backend is late too, and then no backend has the resource.
    gateway.allow_log(line::REFUSAL);
    gateway.registry.grant_all_methods("alice");
    gateway.registry.connect("alice", "/a", "key");
    let alice = gateway.session("alice").await;
    // The first request authorises the read, and the second asks for the backend's token.
    let mut requests = 0;
    gateway.registry.validate.intercept(move |_| {
        requests += 1;
        (requests == 2).then(|| Reply::raw().hang())
    });

    let read = alice.request("resources/read", json!({"uri": "note://a/readme"}));

    in_time("an answer", read).await.answer();
}
