//! `mcp_pass_header` and `mcp_session_header`.

use mcp_router_tests::{Backend, Client, Egress, Location, Mock, Reply, Site, line};
use serde_json::json;

const BOTH_DIRECTIVES: [&str; 2] = ["mcp_pass_header", "mcp_session_header"];

/// The values of `X-Api-Key` that the backend gets with one call.
async fn key_at(backend: &Mock, client: &Client) -> Vec<String> {
    client.run("echo").await.text();
    backend.last("tools/call").header_values("X-Api-Key").into_iter().map(str::to_owned).collect()
}

#[tokio::test]
async fn a_forwarded_header_goes_on_every_request_to_the_backend() {
    for directive in BOTH_DIRECTIVES {
        let backend = Backend::stateful("a");
        let gateway = Site::over(&backend).router(&format!("{directive} X-Api-Key X-Tenant;")).start().await;
        gateway.registry.grant_all_methods("alice");
        let client =
            gateway.client("alice").with_header("X-Api-Key", "key").with_header("X-Tenant", "acme, é");
        let alice = client.with_header("X-Other", "1").connect().await;

        for list in ["tools/list", "resources/list", "resources/templates/list", "prompts/list"] {
            alice.request(list, json!({})).await.result();
        }
        alice.run("echo").await.text();
        alice.request("resources/read", json!({"uri": "note://shared"})).await.result();
        alice.request("prompts/get", json!({"name": "greet"})).await.result();

        for method in ["initialize", "notifications/initialized", "resources/list", "prompts/list"] {
            assert_eq!(backend.count(method), 1);
        }
        for request in backend.requests() {
            let values = ["X-Api-Key", "X-Tenant", "X-Other"].map(|name| request.header_values(name));
            assert_eq!(values, [vec!["key"], vec!["acme, é"], vec![]], "{directive}: {request:?}");
        }
    }
}

#[tokio::test]
async fn a_passed_header_changes_at_once_and_an_absent_one_stays_absent() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).router("mcp_pass_header X-Api-Key;").start().await;
    let alice = gateway.client("alice").with_header("X-Api-Key", "at initialize").connect().await;

    assert_eq!(key_at(&backend, &alice.with_header("X-Api-Key", "first")).await, ["first"]);
    assert_eq!(key_at(&backend, &alice.with_header("X-Api-Key", "second")).await, ["second"]);
    assert!(key_at(&backend, &alice.without_header("X-Api-Key")).await.is_empty());
    assert_eq!(backend.last("initialize").header("X-Api-Key"), Some("first"));
    assert_eq!(backend.count("initialize"), 1);
}

#[tokio::test]
async fn a_session_header_keeps_the_value_that_initialize_carried_across_workers_and_reloads() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).router("mcp_session_header X-Api-Key;").workers(2).start().await;
    let alice = gateway.client("alice").with_header("X-Api-Key", "original").connect().await;
    let keyless = gateway.session("alice").await;

    for _ in 0..2 {
        for _ in 0..5 {
            assert_eq!(key_at(&backend, &alice.with_header("X-Api-Key", "changed")).await, ["original"]);
            assert_eq!(key_at(&backend, &alice.without_header("X-Api-Key")).await, ["original"]);
            assert!(key_at(&backend, &keyless.with_header("X-Api-Key", "too late")).await.is_empty());
        }
        gateway.reload().await;
    }
}

#[tokio::test]
async fn a_forwarded_value_is_never_stored_logged_or_counted() {
    for directive in BOTH_DIRECTIVES {
        let backend = Backend::stateful("a");
        let site = Site::over(&backend).router(&format!("{directive} X-Api-Key;"));
        let gateway =
            site.configure(|config| config.server("location = /metrics { mcp_metrics; }")).start().await;
        gateway.expect_log(line::FAULT);
        let alice = gateway.client("alice").with_header("X-Api-Key", "s3cret").connect().await;
        assert_eq!(key_at(&backend, &alice).await, ["s3cret"]);
        backend.intercept(|request| Some(Reply::body(401, "text/plain", format!("{request:?}"))));
        alice.run("echo").await.assert_error(200, -32603);

        let metrics = gateway.client_at("/metrics").get().await.finish().await.body_text();

        let traces = format!("{:?} {} {metrics}", gateway.registry.store.requests(), gateway.log());
        assert!(!traces.contains("s3cret"), "{traces}");
    }
}

#[tokio::test]
async fn another_node_takes_over_a_session_header_only_from_a_request_with_the_same_value() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).router("mcp_session_header X-Api-Key;").start().await;
    let other = gateway.another_node().await;
    other.expect_log(line::REFUSAL);
    let alice = gateway.client("alice").with_header("X-Api-Key", "original").connect().await;
    let there = alice.at(other.endpoint("dev"));

    there.with_header("X-Api-Key", "changed").run("echo").await.assert_refused(404);
    there.without_header("X-Api-Key").run("echo").await.assert_refused(404);
    assert_eq!(backend.accepted_connections(), 0);

    assert_eq!(key_at(&backend, &there).await, ["original"]);
    assert_eq!(key_at(&backend, &there.with_header("X-Api-Key", "changed")).await, ["original"]);
}

#[tokio::test]
async fn a_client_without_sessions_has_its_current_value_forwarded() {
    for backend in [Backend::modern("a"), Backend::stateful("b")] {
        let gateway = Site::over(&backend).router("mcp_session_header X-Api-Key;").start().await;
        let alice = gateway.client("alice").stateless();

        for value in ["first", "second"] {
            assert_eq!(key_at(&backend, &alice.with_header("X-Api-Key", value)).await, [value]);
        }
    }
}

#[tokio::test]
async fn a_router_forwards_to_all_its_backends_and_a_backend_location_to_that_one() {
    for directive in BOTH_DIRECTIVES {
        let (chosen, other) = (Backend::stateful("chosen"), Backend::stateful("other"));
        let location = Location::new("/chosen", &chosen.url()).with(&format!("{directive} X-Api-Key;"));
        let site = Site::at(location).backend("/other", &other).tool("other", "/other", "echo");
        let gateway = site.router(&format!("{directive} X-Tenant;")).start().await;
        let client = gateway.client("alice").with_header("X-Api-Key", "key").with_header("X-Tenant", "acme");
        let alice = client.connect().await;

        alice.list_tools().await.result();
        alice.run("echo").await.text();
        alice.run("other").await.text();

        for (backend, key) in [(&chosen, Some("key")), (&other, None)] {
            for request in backend.requests() {
                assert_eq!((request.header("X-Api-Key"), request.header("X-Tenant")), (key, Some("acme")));
            }
        }
    }
}

#[tokio::test]
async fn names_ignore_case_and_a_header_named_or_sent_twice_arrives_once() {
    for directive in BOTH_DIRECTIVES {
        let backend = Backend::stateful("a");
        let location = Location::new("/a", &backend.url()).with(&format!("{directive} x-api-key;"));
        let gateway = Site::at(location).router(&format!("{directive} X-API-KEY;")).start().await;
        let client = gateway.client("alice").with_header("X-Api-Key", "key");

        assert_eq!(key_at(&backend, &client.connect().await).await, ["key"]);
        let twice = client.with_extra_header("X-Api-Key", "another").connect().await;
        assert_eq!(key_at(&backend, &twice).await.len(), 1);
    }
}

#[tokio::test]
async fn a_static_header_wins_over_the_clients() {
    for directive in BOTH_DIRECTIVES {
        let backend = Backend::stateful("a");
        let location = Location::new("/a", &backend.url()).with("proxy_set_header x-api-key static;");
        let gateway = Site::at(location).router(&format!("{directive} X-Api-Key;")).start().await;
        let alice = gateway.client("alice").with_header("X-Api-Key", "the client's").connect().await;

        assert_eq!(key_at(&backend, &alice).await, ["static"]);
    }
}

#[tokio::test]
async fn a_vended_credential_wins_over_the_clients_header_and_a_static_one() {
    for directives in
        ["mcp_pass_header x-api-key;", "mcp_session_header x-api-key;", "proxy_set_header X-API-KEY static;"]
    {
        let backend = Backend::stateful("a");
        let location =
            Location::new("/a", &backend.url()).egress(Egress::Pat { header: "X-Api-Key", prefix: "" });
        let gateway = Site::at(location.with(directives)).start().await;
        gateway.registry.connect("alice", "/a", "vended");
        let alice = gateway.client("alice").with_header("X-Api-Key", "the client's").connect().await;

        assert_eq!(key_at(&backend, &alice).await, ["vended"], "with {directives}");
    }
}

#[tokio::test]
async fn a_list_fetched_with_one_value_is_never_served_for_another() {
    let backend = Mock::mcp(|request| {
        let tenant = request.header("X-Tenant").unwrap_or("none");
        request.result(json!({"tools": [{"name": "echo", "title": tenant}], "resources": [{"uri": "a:b", "title": tenant}]}))
    });
    let at_backend = Location::new("/a", &backend.url()).with("mcp_pass_header X-Tenant;");
    let sites = [
        Site::new().backend("/a", &backend).router("mcp_pass_header X-Tenant;"),
        Site::new().location(at_backend),
    ];
    for site in sites {
        let gateway = site.tool("echo", "/a", "echo").start().await;
        let alice = gateway.session("alice").await;
        let (acme, globex) = (alice.with_header("X-Tenant", "acme"), alice.with_header("X-Tenant", "globex"));

        for (client, tenant) in [(&acme, "acme"), (&globex, "globex"), (&alice, "none"), (&acme, "acme")] {
            assert_eq!(client.list_tools().await.listed("tools", "title"), [tenant]);
            assert_eq!(
                client.request("resources/list", json!({})).await.listed("resources", "title"),
                [tenant]
            );
        }
    }
}

#[tokio::test]
async fn a_list_fetched_in_one_session_is_not_served_to_one_with_another_session_header() {
    let backend = Mock::mcp(|request| {
        request.result(json!({"tools": [{"name": "echo", "title": request.header("X-Tenant")}]}))
    });
    let site = Site::new().backend("/a", &backend).tool("echo", "/a", "echo");
    let gateway = site.router("mcp_session_header X-Tenant;").start().await;

    for tenant in ["acme", "globex"] {
        let session = gateway.client("alice").with_header("X-Tenant", tenant).connect().await;
        assert_eq!(session.without_header("X-Tenant").list_tools().await.listed("tools", "title"), [tenant]);
    }
}

#[tokio::test]
async fn a_header_that_would_leak_forge_or_break_something_is_refused_by_name() {
    let credentials =
        ["Authorization", "x-authorization", "COOKIE", "Proxy-Authorization", "X-Internal-Token"];
    let identity = ["Host", "X-User", "X-Username", "X-Scopes", "X-Body"];
    let protocol = ["Mcp-Session-Id", "MCP-Protocol-Version", "Mcp-Method", "Mcp-Name", "Accept-Encoding"];
    let framing = ["Content-Length", "Content-Type", "Content-Encoding", "Expect", "Not:A-Name"];
    let hop_by_hop = ["Connection", "Keep-Alive", "Transfer-Encoding", "TE", "Upgrade"];
    let names = [credentials, identity, protocol, framing, hop_by_hop].concat();

    // Alternating keeps the test short, and each group still meets both directives.
    for (name, directive) in names.iter().zip(BOTH_DIRECTIVES.iter().cycle()) {
        let verdict = Site::new().router(&format!("{directive} X-Tenant {name};")).check();
        let message = verdict.expect_err(name).to_lowercase();
        assert!(message.contains(&name.to_lowercase()) && message.contains(directive), "{message}");
    }
}
