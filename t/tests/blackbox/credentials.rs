//! Backends with `mcp_egress`: each row of the vend's contract, and whose credential goes where.

use futures_util::future::join_all;
use mcp_router_tests::{Backend, Egress, Gateway, Location, Mock, Registry, Reply, Request, Site, line};
use serde_json::json;

async fn brokered(backend: &Mock, egress: Egress) -> Gateway {
    Site::at(Location::new("/main", &backend.url()).egress(egress)).start().await
}

/// A gateway whose vend has a personal token of alice's for the backend.
async fn connected(backend: &Mock) -> Gateway {
    let gateway = brokered(backend, Egress::BEARER_PAT).await;
    gateway.registry.connect("alice", "/main", "pat-of-alice");
    gateway
}

#[tokio::test]
async fn the_credential_goes_on_every_request_in_the_header_that_the_vend_names() {
    let modes = [
        (Egress::BEARER_PAT, "Authorization", "Bearer s3cret"),
        (Egress::OAuth, "Authorization", "Bearer s3cret"),
        (Egress::Pat { header: "Authorization", prefix: "Token " }, "Authorization", "Token s3cret"),
        (Egress::Pat { header: "PRIVATE-TOKEN", prefix: "" }, "PRIVATE-TOKEN", "s3cret"),
    ];
    for (egress, header, value) in modes {
        let backend = Backend::stateful("a");
        let gateway = brokered(&backend, egress).await;
        gateway.registry.connect("alice", "/main", "s3cret");
        let alice = gateway.session("alice").await;

        alice.list_tools().await.result();
        alice.run("echo").await.text();
        alice.request("resources/list", json!({})).await.result();

        let methods =
            ["initialize", "notifications/initialized", "tools/list", "tools/call", "resources/list"];
        assert_eq!(backend.methods(), methods);
        for request in backend.requests() {
            assert_eq!(request.header_values(header), [value], "{request:?}");
            assert_eq!(request.header("Authorization").is_some(), header == "Authorization");
            assert_eq!((request.header("X-User"), request.header("X-Username")), (None, None));
        }
    }
}

#[tokio::test]
async fn two_backends_get_two_credentials_and_two_users_never_each_others() {
    let show_credential =
        |request: &Request| request.text_result(request.header("Authorization").unwrap_or("none"));
    let (jira, wiki) = (Mock::mcp(show_credential), Mock::mcp(show_credential));
    let site = Site::new().brokered("/jira", &jira).brokered("/wiki", &wiki);
    let gateway = site.tool("jira", "/jira", "echo").tool("wiki", "/wiki", "echo").workers(2).start().await;
    let mut calls = Vec::new();
    for user in ["alice", "bob"] {
        let session = gateway.session(user).await;
        for tool in ["jira", "wiki"] {
            gateway.registry.connect(user, &format!("/{tool}"), &format!("{tool}-of-{user}"));
            calls.push((user, tool, session.clone()));
        }
    }

    join_all(calls.iter().cycle().take(60).map(async |(user, tool, session)| {
        assert_eq!(session.run(tool).await.text(), format!("Bearer {tool}-of-{user}"));
    }))
    .await;

    assert!(jira.requests().iter().all(|request| !request.contains("wiki-of")));
    assert!(wiki.requests().iter().all(|request| !request.contains("jira-of")));
}

#[tokio::test]
async fn a_list_asks_validate_once_for_each_origin_and_gives_each_backend_its_own_credential() {
    let (shared, other) = (Backend::stateful("shared"), Backend::stateful("other"));
    let servers = [("/one", &shared), ("/two", &shared), ("/three", &other)];
    let site = servers.iter().fold(Site::new(), |site, (path, backend)| {
        let location = Location::new(path, &format!("{}{path}", backend.origin())).egress(Egress::BEARER_PAT);
        site.location(location).tool(path, path, "echo")
    });
    let gateway = site.start().await;
    for (path, _) in servers {
        gateway.registry.connect("alice", path, &format!("for{path}"));
    }
    let alice = gateway.session("alice").await;
    gateway.registry.validate.take_requests();

    let result = alice.list_tools().await.result();

    assert_eq!(result["_meta"]["mcp-router/unavailable"], json!(null));
    assert_eq!((shared.count("tools/list"), other.count("tools/list")), (2, 1));
    for request in shared.requests().iter().chain(&other.requests()) {
        assert_eq!(request.header("Authorization").unwrap(), format!("Bearer for{}", request.target));
    }
    assert!(gateway.registry.validate.requests().len() <= 3, "{:#?}", gateway.registry.validate.requests());
    assert_eq!(gateway.registry.vend.requests().len(), 3);
}

#[tokio::test]
async fn the_vend_is_asked_for_the_server_path_exactly_as_registered() {
    let backend = Backend::stateful("a");
    let location = Location::new("/mcp-jira.v2/", &backend.url()).egress(Egress::BEARER_PAT);
    let gateway = Site::at(location).start().await;
    gateway.registry.connect("alice", "/mcp-jira.v2/", "s3cret");

    gateway.session("alice").await.run("echo").await.text();

    let vend = gateway.registry.vend.last("");
    assert_eq!(vend.json(), json!({"server_path": "/mcp-jira.v2/"}));
    assert!(!vend.contains(&Registry::token("alice")), "{vend:?}");
}

#[tokio::test]
async fn a_warm_call_costs_one_validate_and_one_vend() {
    let backend = Backend::stateful("a");
    let gateway = connected(&backend).await;
    let alice = gateway.session("alice").await;
    alice.run("echo").await.text();
    let peers = [&gateway.registry.validate, &gateway.registry.vend, &*backend];
    let before = peers.map(|peer| peer.requests().len());

    alice.run("echo").await.text();

    assert_eq!(peers.map(|peer| peer.requests().len()), before.map(|count| count + 1));
}

#[tokio::test]
async fn a_changed_or_revoked_credential_takes_effect_on_the_next_call() {
    let backend = Backend::stateful("a");
    let gateway = connected(&backend).await;
    gateway.allow_log(line::REFUSAL);
    let alice = gateway.session("alice").await;
    alice.run("echo").await.text();

    gateway.registry.connect("alice", "/main", "rotated");
    alice.run("echo").await.text();
    assert_eq!(backend.last("tools/call").header("Authorization"), Some("Bearer rotated"));

    gateway.registry.revoke("alice", "/main");
    alice.run("echo").await.tool_error();
    assert_eq!(backend.count("tools/call"), 2);
}

#[tokio::test]
async fn a_backend_without_mcp_egress_is_called_with_no_vend() {
    let (plain, other) = (Backend::stateful("plain"), Backend::stateful("other"));
    let gateway = Site::over(&plain).brokered("/other", &other).tool("other", "/other", "echo").start().await;

    assert_eq!(gateway.session("alice").await.run("whoami").await.text(), "plain");

    assert_eq!(gateway.registry.vend.accepted_connections(), 0);
    let call = plain.last("tools/call");
    assert_eq!(call.header_values("X-User"), ["alice"]);
    assert_eq!(call.header_values("X-Username"), ["alice@example.test"]);
    assert_eq!(call.header("Authorization"), None);
}

#[tokio::test]
async fn a_refused_call_vends_nothing() {
    let backend = Backend::stateful("a");
    let gateway = connected(&backend).await;
    gateway.expect_log(line::REFUSAL);
    let bob = gateway.session("bob").await;

    gateway.client("alice").with_session(bob.session_id()).run("echo").await.assert_refused(404);

    assert_eq!(gateway.registry.vend.accepted_connections(), 0);
}

#[tokio::test]
async fn a_missing_personal_token_is_a_tool_error_that_says_where_to_add_one() {
    let backend = Backend::stateful("a");
    let gateway = brokered(&backend, Egress::BEARER_PAT).await;
    gateway.allow_log(line::REFUSAL);
    let alice = gateway.session("alice").await;

    assert!(alice.run("whoami").await.tool_error().contains("Connected Accounts"));
    assert_eq!(backend.accepted_connections(), 0);

    gateway.registry.connect("alice", "/main", "s3cret");
    assert_eq!(alice.run("whoami").await.text(), "a");
}

#[tokio::test]
async fn a_consent_link_comes_in_a_tool_error_unless_the_client_can_open_urls() {
    let backend = Backend::stateful("a");
    let gateway = brokered(&backend, Egress::OAuth).await;
    gateway.allow_log(line::REFUSAL);
    let client = gateway.client("alice");

    for capabilities in [json!({}), json!({"elicitation": {}}), json!({"elicitation": {"form": {}}})] {
        let text = client.with_capabilities(capabilities).connect().await.run("echo").await.tool_error();
        assert!(text.contains(Egress::CONNECT_URL), "{text}");
    }

    let response =
        client.with_capabilities(json!({"elicitation": {"url": {}}})).connect().await.run("echo").await;
    response.assert_error(200, -32042);
    let elicitation = response.answer()["error"]["data"]["elicitations"][0].take();
    assert_eq!((&elicitation["mode"], &elicitation["url"]), (&json!("url"), &json!(Egress::CONNECT_URL)));
    assert!(elicitation["elicitationId"].is_string() && elicitation["message"].is_string(), "{elicitation}");
    assert_eq!(backend.accepted_connections(), 0);
}

#[tokio::test]
async fn the_authorize_url_is_the_link_where_there_is_no_connect_url() {
    const LINK: &str = "https://provider.example.test/authorize?state=a&scope=b";
    let backend = Backend::stateful("a");
    let gateway = brokered(&backend, Egress::OAuth).await;
    gateway.allow_log(line::REFUSAL);
    let consent = json!({"consent_required": true, "connect_url": null, "authorize_url": LINK});
    gateway.registry.vend.intercept(move |_| Some(Reply::json(200, &consent)));

    assert!(gateway.session("alice").await.run("echo").await.tool_error().contains(LINK));
}

#[tokio::test]
async fn where_the_vend_has_nothing_to_give_the_backend_is_called_directly_and_the_log_says_why() {
    let causes: [fn(&Registry, &Mock); 3] = [
        |registry, backend| registry.register("/main", &backend.url(), Egress::None),
        |registry, _| registry.edit_account("alice", |account| account.is_machine = true),
        |registry, _| {
            registry.vend.intercept(|_| Some(Reply::json(404, r#"{"detail":"egress auth disabled"}"#)))
        },
    ];
    for cause in causes {
        let backend = Backend::stateful("a");
        let gateway = connected(&backend).await;
        gateway.expect_log("mcp_router: *credential");
        cause(&gateway.registry, &backend);

        assert_eq!(gateway.session("alice").await.run("whoami").await.text(), "a");

        let call = backend.last("tools/call");
        assert_eq!((call.header("Authorization"), call.header("X-User")), (None, Some("alice")));
    }
}

#[tokio::test]
async fn an_on_behalf_of_exchange_is_not_supported() {
    let backend = Backend::stateful("a");
    let gateway = brokered(&backend, Egress::OnBehalfOf).await;
    gateway.expect_log(line::FAULT);

    let message = gateway.session("alice").await.run("echo").await.assert_error(200, -32603);

    assert!(message.contains("not supported"), "{message}");
    assert_eq!(backend.accepted_connections(), 0);
}

#[tokio::test]
async fn a_vend_outage_is_a_503_with_retry_after() {
    let outages: [fn() -> Reply; 5] = [
        || Reply::body(500, "text/plain", "Internal Server Error"),
        || Reply::json(503, r#"{"detail":"egress credential store temporarily unavailable"}"#),
        || Reply::raw().reset(),
        || Reply::raw().hang(),
        || Reply::chunked(200).chunk(r#"{"access_token":"half"#).close(),
    ];
    let backend = Backend::stateful("a");
    let location = Location::new("/main", &backend.url()).egress(Egress::BEARER_PAT);
    let gateway = Site::at(location).router("mcp_subrequest_timeout 2s;").start().await;
    gateway.expect_log(line::FAULT);
    gateway.allow_log(line::UPSTREAM);
    gateway.registry.connect("alice", "/main", "s3cret");
    let alice = gateway.session("alice").await;
    let assert_unavailable = async || {
        let response = alice.run("whoami").await;
        response.assert_refused(503);
        assert!(response.header("Retry-After").is_some(), "{response:?}");
    };

    for outage in outages {
        gateway.registry.vend.intercept(move |_| Some(outage()));
        assert_unavailable().await;
    }
    gateway.registry.vend.stop().await;
    assert_unavailable().await;
    assert_eq!(backend.accepted_connections(), 0);

    gateway.registry.vend.behave();
    gateway.registry.vend.resume();
    assert_eq!(alice.run("whoami").await.text(), "a");
}

#[tokio::test]
async fn a_wrong_secret_is_an_error_whose_log_line_names_the_secret() {
    let backend = Backend::stateful("a");
    let site = Site::at(Location::new("/main", &backend.url()).egress(Egress::BEARER_PAT));
    let gateway = site.configure(|config| config.env("SECRET_KEY", &"another ".repeat(5))).start().await;
    gateway.expect_log(&format!("{}*401*secret", line::FAULT));

    gateway.session("alice").await.run("echo").await.assert_error(200, -32603);

    assert_eq!(gateway.registry.take_violations().len(), 1);
    assert_eq!(backend.accepted_connections(), 0);
}

#[tokio::test]
async fn an_upstream_that_the_vend_does_not_know_is_an_error_whose_log_line_names_the_directive() {
    let backend = Backend::stateful("a");
    let gateway = connected(&backend).await;
    gateway.expect_log(&format!("{}*403*mcp_egress", line::FAULT));
    gateway.registry.register("/main", "http://moved.example.test/mcp", Egress::BEARER_PAT);

    gateway.session("alice").await.run("echo").await.assert_error(200, -32603);

    assert_eq!(backend.accepted_connections(), 0);
}

#[tokio::test]
async fn a_backend_without_a_credential_is_listed_from_the_mapping_and_not_asked() {
    for egress in [Egress::BEARER_PAT, Egress::OAuth, Egress::OnBehalfOf] {
        let (locked, plain) = (Backend::stateful("locked"), Backend::stateful("plain"));
        let site = Site::new().location(Location::new("/locked", &locked.url()).egress(egress));
        let site =
            site.backend("/plain", &plain).tool("locked", "/locked", "echo").tool("plain", "/plain", "echo");
        let gateway = site.start().await;
        gateway.allow_log("mcp_router: *locked");

        let response = gateway.session("alice").await.list_tools().await;

        assert_eq!(response.listed("tools", "name"), ["locked", "plain"]);
        assert_eq!(response.result()["_meta"]["mcp-router/unavailable"][0]["backend"], "/_vs_backend_locked");
        assert_eq!(locked.accepted_connections(), 0);
    }
}

#[tokio::test]
async fn a_credential_is_never_logged_stored_or_shown_to_the_client() {
    let backend = Backend::stateful("a");
    let gateway = connected(&backend).await;
    gateway.expect_log(line::FAULT);
    let alice = gateway.session("alice").await;
    alice.run("echo").await.text();

    // Servers do quote the credential that they refuse.
    backend.intercept(|request| Some(Reply::body(401, "text/plain", format!("{request:?}"))));
    let responses = [alice.run("echo").await, alice.list_tools().await];

    let traces = format!("{responses:?} {} {:?}", gateway.log(), gateway.registry.store.requests());
    for secret in ["pat-of-alice", "gateway-token", "internal-token", Registry::SECRET_KEY] {
        assert!(!traces.contains(secret), "{secret} in {traces}");
    }
    assert!(!gateway.log().contains(alice.session_id()));
}

#[tokio::test]
async fn two_accounts_with_one_user_name_share_no_credential_and_no_list() {
    let backend = Mock::mcp(|request| {
        request.result(json!({"tools": [{"name": "echo", "title": request.header("Authorization")}]}))
    });
    let gateway = connected(&backend).await;
    gateway.registry.edit_account("namesake", |account| {
        (account.user, account.username) = ("alice".to_owned(), "alice@example.test".to_owned());
    });
    gateway.registry.connect("namesake", "/main", "pat-of-namesake");
    let alice = gateway.session("alice").await;
    let namesake = alice.with_token(&Registry::token("namesake"));

    assert_eq!(alice.list_tools().await.result()["tools"][0]["title"], "Bearer pat-of-alice");
    assert_eq!(namesake.list_tools().await.result()["tools"][0]["title"], "Bearer pat-of-namesake");
}

#[tokio::test]
async fn a_list_made_without_a_credential_is_not_kept_once_there_is_one() {
    let backend = Backend::stateful("a");
    let gateway = brokered(&backend, Egress::BEARER_PAT).await;
    gateway.allow_log(line::REFUSAL);
    let alice = gateway.session("alice").await;
    alice.list_tools().await.result();

    gateway.registry.connect("alice", "/main", "s3cret");

    assert_eq!(alice.list_tools().await.result()["tools"][0]["description"], "echo of a");
}

#[tokio::test]
async fn a_vend_outage_or_a_throttled_token_costs_a_list_only_its_brokered_backends() {
    let outages: [fn(&Registry); 2] = [
        |registry| registry.vend.intercept(|_| Some(Reply::status(503))),
        |registry| {
            let throttled = || Reply::status(403).header("X-RateLimit-Throttled", 1);
            let mut seen = 0..;
            registry.validate.intercept(move |_| (seen.next() != Some(0)).then(throttled));
        },
    ];
    for outage in outages {
        let backends = ["plain", "one", "two"].map(Backend::stateful);
        let site = Site::over(&backends[0]).brokered("/one", &backends[1]).brokered("/two", &backends[2]);
        let gateway = site.tool("one", "/one", "echo").tool("two", "/two", "echo").start().await;
        gateway.expect_log("mcp_router: */_vs_backend_two");
        gateway.allow_log("mcp_router: ");
        gateway.registry.connect("alice", "/one", "s3cret");
        gateway.registry.connect("alice", "/two", "s3cret");
        let alice = gateway.session("alice").await;

        outage(&gateway.registry);
        let response = alice.list_tools().await;

        assert_eq!(response.listed("tools", "name").len(), 7);
        assert_eq!(response.result()["tools"][0]["description"], "echo of plain");
        assert!(
            response.result()["_meta"]["mcp-router/unavailable"].to_string().contains("/_vs_backend_two")
        );
    }
}
