//! Directives at the `http` and `server` levels, and the sizes and times that they take.

use mcp_router_tests::{Backend, Config, Nginx, line};

use super::{base, brokered_over, client, location, over, router_at, session, vend};

/// Each level in turn, as a way to add directives to it.
const LEVELS: [fn(Config, &str) -> Config; 2] =
    [|config, text| config.http(text), |config, text| config.server(text)];

#[tokio::test]
async fn the_identity_comes_from_the_innermost_level_that_sets_it() {
    let backend = Backend::stateful("a");
    let config = base()
        .http("mcp_user from-http; mcp_username name-from-http;")
        .server(location("a", &backend, ""))
        .server(
            "mcp_user from-server;
        location = /plain { mcp_router team; mcp_import /_a; }
        location /outer/ {
            mcp_user from-outer;
            location = /outer/plain { mcp_router team; mcp_import /_a; }
            location = /outer/own   { mcp_router team; mcp_import /_a; mcp_user from-inner; }
        }",
        );
    let nginx = Nginx::start(config).await;

    for (path, user) in
        [("/plain", "from-server"), ("/outer/plain", "from-outer"), ("/outer/own", "from-inner")]
    {
        nginx.client_at(path).stateless().run("whoami").await.text();

        let call = backend.last("tools/call");
        assert_eq!((call.header("X-User"), call.header("X-Username")), (Some(user), Some("name-from-http")));
    }
}

#[tokio::test]
async fn a_list_of_values_adds_up_in_one_level_and_replaces_the_level_above() {
    for level in LEVELS {
        let backend = Backend::stateful("a");
        let own = "mcp_import /_a; mcp_allow_origin https://one.test; mcp_allow_origin https://two.test;";
        let config = over(&backend, "").server(router_at("/own", "own", own));
        let nginx = Nginx::start(level(config, "mcp_allow_origin https://above.test;")).await;
        nginx.expect_log(line::REFUSAL);
        let status = async |path, origin| {
            client(&nginx, "alice")
                .at(nginx.url(path))
                .with_header("Origin", origin)
                .initialize()
                .await
                .status
        };

        assert_eq!(status("/mcp", "https://above.test").await, 200);
        assert_eq!(status("/own", "https://above.test").await, 403);
        assert_eq!(status("/own", "https://one.test").await, 200);
        assert_eq!(status("/own", "https://two.test").await, 200);
    }
}

#[tokio::test]
async fn limits_and_switches_are_inherited_and_can_be_overridden() {
    for level in LEVELS {
        let backend = Backend::stateful("a");
        let own = "mcp_import /_a; mcp_max_message_size 1M; mcp_listen on; mcp_offer_logging on;";
        let config = over(&backend, "").server(router_at("/own", "own", own));
        let above = "mcp_max_message_size 300; mcp_listen off; mcp_offer_logging off;";
        let nginx = Nginx::start(level(config, above)).await;
        nginx.expect_log(line::FAULT);

        for (path, is_own) in [("/mcp", false), ("/own", true)] {
            let alice = client(&nginx, "alice").at(nginx.url(path));
            assert_eq!(alice.initialize().await.result()["capabilities"]["logging"].is_object(), is_own);
            let alice = alice.connect().await;
            assert_eq!(alice.tool_names().await.len(), if is_own { 5 } else { 0 });
            assert_eq!(alice.get().await.status, if is_own { 200 } else { 405 });
        }
    }
}

#[tokio::test]
async fn the_credential_cache_is_inherited() {
    for level in LEVELS {
        assert_eq!(vends_for_two_calls(level, "").await, 1);
    }
}

#[tokio::test]
async fn a_router_can_turn_off_a_credential_cache_that_it_would_inherit() {
    for level in LEVELS {
        assert_eq!(vends_for_two_calls(level, "mcp_egress_cache off;").await, 2);
    }
}

async fn vends_for_two_calls(level: fn(Config, &str) -> Config, in_router: &str) -> usize {
    let (backend, vend) = (Backend::stateful("a"), vend());
    let config = brokered_over(&backend, &vend, &format!("mcp_tool whoami /_a; {in_router}"));
    let nginx = Nginx::start(level(config, "mcp_egress_cache 1h;")).await;
    let alice = session(&nginx, "alice").await;
    alice.run("whoami").await.text();
    alice.run("whoami").await.text();
    vend.requests().len()
}

#[tokio::test]
async fn a_nested_location_is_no_router() {
    let backend = Backend::stateful("a");
    let outer = "location /mcp { mcp_router team; mcp_user guest; mcp_import /_a; location /mcp/page { root {prefix}; } }";
    let nginx =
        Nginx::start(base().server(outer).server(location("a", &backend, "")).file("mcp/page", "a page"))
            .await;

    assert_eq!(nginx.client_at("/mcp/page").get().await.finish().await.body_text(), "a page");
    assert_eq!(nginx.client_at("/mcp/other").stateless().run("whoami").await.text(), "a");
}

#[tokio::test]
async fn every_inheritable_directive_takes_nginxs_units_at_every_level() {
    let directives = r#"
        mcp_mappings maps; mcp_username staff; mcp_scopes "read write"; mcp_authorized_server virtual/team;
        mcp_allow_origin http://localhost:*; mcp_vend /_a; mcp_egress_cache 1m30s;
        mcp_pass_header X-One; mcp_session_header X-Two; mcp_session_store /_a refresh=10 valid=1h;
        mcp_session_timeout 1d; mcp_session_retries 0; mcp_listen off; mcp_offer_logging off;
        mcp_list_timeout 1500ms; mcp_list_cache "1h 30m"; mcp_subrequest_timeout 5; mcp_keepalive_timeout 0;
        mcp_max_message_size 512K; mcp_max_sessions 10; mcp_max_streams 10;"#;
    let backend = Backend::stateful("a");
    let config = over(&backend, directives).server(directives).http(directives).http("mcp_zone 2048k;");

    let output = Nginx::check(&config).unwrap();

    assert!(!output.contains("[warn]"), "{output}");
}
