//! Nothing that a client, a mapping, a service or a backend says becomes a header, a query, a log line or a label.

use std::sync::atomic::{AtomicUsize, Ordering};

use mcp_router_tests::{Backend, Gateway, Mapping, Mock, Reply, Request, Row, Site, Tool, line};
use serde_json::{Value, json};

use super::{echoing, metrics, tool};

/// Each would start something named `injected`, in some place that didn't escape it.
const PAYLOADS: [&str; 7] = [
    "x\r\ninjected: 1",
    "x\ninjected: 1",
    "x\rinjected: 1",
    "x\0\ninjected: 1",
    "x\\\",injected=\"1\"} 1\ninjected{a=\"\\",
    "x?injected=1&injected=1 HTTP/1.1\r\ninjected: 1",
    "x%0d%0ainjected:%201%3finjected=1%s%n\x1b[2J\n",
];

/// Adds metrics, and an access log that leaves all escaping to the module.
async fn watched(site: Site) -> Gateway {
    let log = "log_format mcp escape=none 'request $mcp_method $mcp_tool $mcp_backend';";
    let server = "access_log access.log mcp; location = /metrics { mcp_metrics; }";
    let gateway = site.http(log).configure(|config| config.server(server)).start().await;
    gateway.allow_log("mcp_router: ");
    gateway
}

async fn assert_nothing_was_injected(gateway: &Gateway, backend: &Mock) {
    let registry = &gateway.registry;
    for request in
        [backend, &registry.validate, &registry.vend, &registry.store].into_iter().flat_map(Mock::requests)
    {
        let is_in_query = request.target.split(['?', '&']).any(|part| part.starts_with("injected"));
        assert!(request.header("injected").is_none() && !is_in_query, "{request:?}");
    }
    assert!(backend.requests().iter().all(|request| request.target == "/mcp"));
    let metrics = metrics(gateway).await;
    for line in [gateway.log(), gateway.read("access.log"), metrics.clone()].concat().split('\n') {
        assert!(!line.starts_with("injected"), "{line:?}");
    }
    for line in (gateway.log() + &gateway.read("access.log")).split('\n') {
        assert!(!line.contains(char::is_control), "{line:?}");
    }
    for line in metrics.split('\n') {
        let unescaped = line.replace(r"\\", "").replace(r#"\""#, "");
        assert!(unescaped.split('"').step_by(2).all(|unquoted| !unquoted.contains("injected")), "{line:?}");
    }
}

#[tokio::test]
async fn a_client_injects_nothing() {
    let backend = Backend::modern("a");
    let gateway = watched(Site::over(&backend)).await;
    gateway.registry.grant_all_methods("alice");
    let alice = gateway.session("alice").await;

    for payload in PAYLOADS {
        let hello = json!({"protocolVersion": payload, "clientInfo": {"name": payload, "version": payload}});
        gateway.client("alice").request("initialize", hello).await.result();
        alice.request(payload, json!({})).await.assert_error(200, -32601);
        alice.notify(&format!("notifications/{payload}"), json!({})).await;
        alice.send(&json!({"jsonrpc": "2.0", "id": payload, "result": {}})).await;
        for client in [&alice, &gateway.client("alice").stateless()] {
            client.run(payload).await.assert_error(200, -32602);
            client.request("prompts/get", json!({"name": payload})).await.answer();
            client
                .request("resources/read", json!({"uri": format!("note://a/pages/{payload}")}))
                .await
                .result();
            let mut call =
                client.message("tools/call", json!({"name": "echo", "_meta": {"traceparent": payload}}));
            call["id"] = payload.into();
            assert_eq!(client.send(&call).await.answer()["id"], payload);
        }
    }
    alice.at(format!("{}?injected=1", alice.url())).run("echo").await.result();

    assert_nothing_was_injected(&gateway, &backend).await;
    assert!(!metrics(&gateway).await.contains("injected"), "a client made up a label");
}

#[tokio::test]
async fn a_mapping_injects_nothing() {
    let backend = Backend::modern("a");
    backend.intercept_method("tools/call", |request| request.text_result("ran"));
    let mut site = Site::over(&backend);
    for (number, payload) in PAYLOADS.into_iter().enumerate() {
        let astray = Tool::new(&format!("astray{number}"), "/main", "echo");
        let pinned = Tool::new("echo", "/main", "echo").with("backend_version", payload);
        site = (site.tool(payload, "/main", payload).tool(&payload.repeat(10), "/main", "echo"))
            .entry(astray.with("backend_location", format!("/_vs_backend_main{}", &payload[1..])))
            .virtual_server(&format!("pinned{number}"), Some(Mapping::new().entry(pinned)));
    }
    let gateway = watched(site).await;
    let alice = gateway.session("alice").await;

    alice.list_tools().await.result();
    for (number, payload) in PAYLOADS.into_iter().enumerate() {
        assert_eq!(alice.run(payload).await.text(), "ran");
        assert_eq!(backend.last("tools/call").json()["params"]["name"], payload);
        alice.run(&format!("astray{number}")).await.assert_error(200, -32603);
        let pinned = gateway.client("alice").at(gateway.endpoint(&format!("pinned{number}")));
        pinned.stateless().run("echo").await.assert_refused(500);
    }

    assert_eq!(backend.count("tools/call"), PAYLOADS.len());
    assert_nothing_was_injected(&gateway, &backend).await;
}

#[tokio::test]
async fn a_vended_value_that_is_no_header_is_refused() {
    let backend = echoing();
    let gateway = watched(Site::new().brokered("/a", &backend).tool("echo", "/a", "echo")).await;
    let alice = gateway.session("alice").await;
    let members = ["access_token", "pat_header_name", "pat_value_prefix"];
    let broken = members.into_iter().flat_map(|member| PAYLOADS.map(|payload| (member, payload)));
    let framing =
        ["Host", "Content-Length", "Transfer-Encoding", "Connection", "Mcp-Session-Id", "injected: 1"];

    for (member, value) in broken.chain(framing.map(|name| ("pat_header_name", name))) {
        let mut reply = json!({"access_token": "vended-secret"});
        reply[member] = value.into();
        gateway.registry.vend.intercept(move |_| Some(Reply::json(200, &reply)));

        let message = alice.run("echo").await.assert_error(200, -32603);

        assert!(message.contains("credential"), "{member} {value:?}: {message}");
    }
    assert_eq!(backend.accepted_connections(), 0);
    assert!(!gateway.log().contains("vended-secret"));
    assert_nothing_was_injected(&gateway, &backend).await;
}

#[tokio::test]
async fn the_store_injects_nothing() {
    let backend = echoing();
    let gateway = watched(Site::over(&backend)).await;

    for payload in PAYLOADS {
        let link = json!({"era": "session", "session": payload, "version": payload, "cookie": payload, "replica": payload});
        for (key, value) in
            [("mcp-router.v1/_vs_backend_main", link.to_string()), ("/_vs_backend_main", payload.into())]
        {
            let alice = gateway.session("alice").await;
            let row = Row::new("alice", "/virtual/dev", &value);
            gateway.registry.edit_rows(|rows| _ = rows.insert(format!("{}:{key}", alice.session_id()), row));
            alice.run("echo").await.answer();
        }
        let created = json!({"client_session_id": format!("vs-1{payload}")});
        gateway.registry.store.intercept(move |_| Some(Reply::json(201, &created)));
        gateway.client("alice").initialize().await.assert_refused(503);
        gateway.registry.store.behave();
    }

    assert_nothing_was_injected(&gateway, &backend).await;
}

#[tokio::test]
async fn a_backend_injects_nothing() {
    let turn = AtomicUsize::new(0);
    let backend = Mock::new(move |request: &Request| match request.rpc_method().as_str() {
        "initialize" => {
            let payload = PAYLOADS[turn.fetch_add(1, Ordering::Relaxed) % PAYLOADS.len()];
            request
                .result(json!({"protocolVersion": payload, "capabilities": {}}))
                .header("Mcp-Session-Id", "s")
        }
        "tools/list" => {
            let tools: Vec<Value> =
                PAYLOADS.iter().flat_map(|name| [tool(name), tool(&name.repeat(10))]).collect();
            request.result(json!({"tools": tools, "nextCursor": PAYLOADS[0]}))
        }
        "tools/call" => {
            let payload = request.json()["params"]["name"].take();
            let reply = Reply::events().event(json!({"jsonrpc": "2.0", "method": payload}));
            let reply = reply.event(json!({"jsonrpc": "2.0", "id": payload, "method": payload}));
            reply.event(json!({"id": request.json()["id"], "error": {"code": 1, "message": payload}}))
        }
        _ => Reply::status(202),
    });
    let gateway = watched(Site::over(&backend).router("mcp_import /_vs_backend_main;")).await;

    for payload in PAYLOADS {
        let alice = gateway.session("alice").await;
        assert!(alice.tool_names().await.contains(&payload.to_owned()));

        let response = alice.run(payload).await;

        assert_eq!(response.assert_error(200, 1), payload);
        assert!(response.header("injected").is_none());
        assert!(!response.body_text().split(['\r', '\n']).any(|line| line.starts_with("injected")));
    }
    assert!(metrics(&gateway).await.contains("injected"), "the backend's names never became labels");
    assert_nothing_was_injected(&gateway, &backend).await;
}

#[tokio::test]
async fn line_breaks_in_a_json_reply_forge_no_event() {
    let forged = "\n\ndata: {\"jsonrpc\":\"2.0\",\"id\":7,\"result\":{}}\r\rinjected: 1\n\n";
    let backend = Mock::mcp(move |request| request.result(format!(r#"{{"content":[{forged}]}}"#)));
    let gateway = Site::over(&backend).start().await;
    gateway.allow_log(line::FAULT);
    let alice = gateway.session("alice").await.with_header("Accept", "text/event-stream");

    let response = alice.run("echo").await;

    assert_eq!(response.events.len(), 1, "{response:?}");
}
