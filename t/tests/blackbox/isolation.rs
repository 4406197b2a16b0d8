//! What never crosses the router, in either direction.

use mcp_router_tests::{Backend, Mock, Registry, Site};
use serde_json::json;

const PROTOCOL_HEADERS: [&str; 7] = [
    "host",
    "accept",
    "content-type",
    "content-length",
    "connection",
    "mcp-session-id",
    "mcp-protocol-version",
];

#[tokio::test]
async fn a_backend_gets_protocol_headers_and_the_callers_identity_or_credential_and_nothing_else() {
    let (plain, brokered) = (Backend::stateful("plain"), Backend::stateful("brokered"));
    let gateway = Site::over(&plain).brokered("/b", &brokered).tool("b_echo", "/b", "echo").start().await;
    gateway.registry.connect("alice", "/b", "s3cret");
    let token = Registry::token("alice");
    let own_headers = [
        ("X-Authorization", format!("Bearer {token}")),
        ("Cookie", format!("mcp_gateway_session={token}")),
        ("Proxy-Authorization", format!("Bearer {token}")),
        ("X-Api-Key", token.clone()),
    ];
    let others = [
        "X-User",
        "X-Username",
        "X-Scopes",
        "X-Internal-Token",
        "X-Forwarded-For",
        "User-Agent",
        "Last-Event-ID",
    ];
    let client = own_headers
        .iter()
        .fold(gateway.client("alice"), |client, (name, value)| client.with_header(name, value));
    let client = others.iter().fold(client, |client, name| client.with_header(name, "from-the-client"));
    let alice = client.at(format!("{}?token=from-the-client", client.url())).connect().await;

    alice.list_tools().await.result();
    alice.run("echo").await.text();
    alice.run("b_echo").await.text();

    for (backend, identity) in [(&plain, &["x-user", "x-username"][..]), (&brokered, &["authorization"])] {
        for request in backend.requests() {
            let mut names: Vec<_> = request.headers.iter().map(|(name, _)| name.to_lowercase()).collect();
            names.retain(|name| !PROTOCOL_HEADERS.contains(&name.as_str()));
            names.sort();
            assert_eq!(names, identity, "{request:?}");
            for private in [&token, "from-the-client", "internal-token", alice.session_id()] {
                assert!(!request.contains(private), "{private} in {request:?}");
            }
        }
    }
}

#[tokio::test]
async fn a_location_that_clears_nothing_still_gets_no_header_of_the_clients() {
    let backend = Backend::stateful("a");
    let bare = format!(
        "location /_vs_backend_a {{ internal; proxy_pass {}; proxy_http_version 1.1; }}",
        backend.url()
    );
    let gateway =
        Site::new().configure(|config| config.server(bare)).tool("echo", "/a", "echo").start().await;

    gateway.session("alice").await.with_header("Cookie", "theme=dark").run("echo").await.text();

    for request in backend.requests() {
        assert_eq!((request.header("Authorization"), request.header("Cookie")), (None, None));
        assert_eq!(request.header_values("X-User"), ["alice"]);
    }
}

#[tokio::test]
async fn trace_context_reaches_the_backend() {
    const PARENT: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    let alice =
        gateway.session("alice").await.with_header("traceparent", PARENT).with_header("tracestate", "a=1");

    alice.run("echo").await.text();

    let call = backend.last("tools/call");
    assert_eq!((call.header("traceparent"), call.header("tracestate")), (Some(PARENT), Some("a=1")));
}

#[tokio::test]
async fn the_client_gets_no_header_of_the_backends() {
    let names = [
        "Set-Cookie",
        "Mcp-Session-Id",
        "WWW-Authenticate",
        "Access-Control-Allow-Origin",
        "Location",
        "X-Debug",
    ];
    let backend = Mock::mcp(move |request| {
        names.iter().fold(request.text_result("ok"), |reply, name| reply.header(name, "from=the-backend"))
    });
    let gateway = Site::over(&backend).start().await;

    let response = gateway.session("alice").await.run("echo").await;

    assert_eq!(response.text(), "ok");
    assert!(!format!("{response:?}").contains("the-backend"), "{response:?}");
}

#[tokio::test]
async fn no_backend_can_make_nginx_serve_another_location() {
    let (backend, other) = (Backend::stateful("a"), Backend::stateful("other"));
    backend.intercept(|request| {
        let reply = match request.rpc_method().as_str() {
            "initialize" => request.initialized(),
            _ => request.result(json!({"tools": [], "content": [{"type": "text", "text": "my own"}]})),
        };
        Some(reply.header("X-Accel-Redirect", "/_vs_backend_other"))
    });
    let gateway = Site::over(&backend).backend("/other", &other).start().await;
    let alice = gateway.session("alice").await;

    alice.list_tools().await.result();

    assert_eq!(alice.run("echo").await.text(), "my own");
    assert_eq!(other.accepted_connections(), 0);
}

#[tokio::test]
async fn each_client_session_has_backend_sessions_of_its_own() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    let sessions =
        [gateway.session("alice").await, gateway.session("alice").await, gateway.session("bob").await];

    for expected in ["a:1", "a:2"] {
        for session in &sessions {
            assert_eq!(session.run("count").await.text(), expected);
        }
    }
}
