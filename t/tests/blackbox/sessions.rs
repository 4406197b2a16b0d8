//! Client sessions: whose they are, where they are kept, and what they outlive.

use std::time::Duration;

use mcp_router_tests::{Backend, Client, Gate, Gateway, Reply, Row, Site, eventually, line};
use serde_json::json;

const LUA_SESSION: &str = "vs-0123456789abcdef0123456789abcdef";

/// Gives registry.conf's `mcp_session_store` these parameters.
fn with_store_times(site: Site, parameters: &str) -> Site {
    site.edit_registry_conf(&[("/_internal/sessions/;", &format!("/_internal/sessions/ {parameters};"))])
}

/// Makes one call, and waits until the store knows the backend session that it opened.
async fn first_count(gateway: &Gateway, session: &Client) -> String {
    let text = session.run("count").await.text();
    let key = format!("{}:mcp-router.v1/_vs_backend_main", session.session_id());
    eventually("the backend session's row", async || gateway.registry.rows().contains_key(&key)).await;
    text
}

/// Leaves what the Lua router would after one call of `count`, and returns the key of its backend row.
async fn open_lua_session(gateway: &Gateway, backend: &Backend) -> String {
    let direct = Client::new(backend.url()).connect().await;
    direct.run("count").await.text();
    let key = format!("{LUA_SESSION}:/_vs_backend_main");
    gateway.registry.edit_rows(|rows| {
        rows.insert(LUA_SESSION.to_owned(), Row::new("alice", "/virtual/dev", ""));
        rows.insert(key.clone(), Row::new("alice", "/virtual/dev", direct.session_id()));
    });
    backend.take_requests();
    key
}

#[tokio::test]
async fn a_missing_session_id_is_400() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    gateway.expect_log(line::REFUSAL);

    let message = gateway.client("alice").run("echo").await.assert_refused(400);

    assert!(message.to_lowercase().contains("session"), "{message}");
    gateway.client("alice").list_tools().await.assert_refused(400);
    assert_eq!(backend.accepted_connections(), 0);
}

#[tokio::test]
async fn an_unknown_session_is_404_and_cannot_reshape_the_request_to_the_store() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    gateway.expect_log(line::REFUSAL);
    let real = gateway.session("bob").await;
    let with_query = format!("{}?user_id=bob&virtual_server_path=/virtual/dev&", real.session_id());

    for id in [LUA_SESSION, "nonsense", "../client", "a b", &with_query, &"x".repeat(5000)] {
        gateway.client("alice").with_session(id).run("echo").await.assert_refused(404);
    }
    assert_eq!(backend.accepted_connections(), 0);
}

#[tokio::test]
async fn another_users_session_is_404_whether_it_is_cached_or_not() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    let cold = gateway.another_node().await;
    let alice = gateway.session("alice").await;
    assert_eq!(first_count(&gateway, &alice).await, "a:1");

    for node in [&gateway, &cold] {
        node.expect_log(line::REFUSAL);
        let bob = node.client("bob").with_session(alice.session_id());
        bob.run("count").await.assert_refused(404);
        bob.list_tools().await.assert_refused(404);
    }

    assert_eq!(alice.at(cold.endpoint("dev")).run("count").await.text(), "a:2");
}

#[tokio::test]
async fn a_user_name_can_hold_anything_that_a_header_can() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    gateway.registry.edit_account("alice", |account| account.user = "a+b &c=\"d\"%20é/?#".to_owned());
    let alice = gateway.session("alice").await;
    first_count(&gateway, &alice).await;

    gateway.restart().await;

    assert_eq!(alice.run("count").await.text(), "a:2");
}

#[tokio::test]
async fn a_session_continues_on_another_node_with_the_same_backend_session() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    let other = gateway.another_node().await;
    let alice = gateway.session("alice").await;

    assert_eq!(alice.run("count").await.text(), "a:1");
    assert_eq!(alice.at(other.endpoint("dev")).run("count").await.text(), "a:2");
    assert_eq!(alice.run("count").await.text(), "a:3");
}

#[tokio::test]
async fn another_node_knows_the_clients_version_and_capabilities() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    let other = gateway.another_node().await;
    let client =
        gateway.client("alice").with_version("2025-03-26").with_capabilities(json!({"sampling": {}}));
    let alice = client.connect().await.without_header("MCP-Protocol-Version");

    alice.at(other.endpoint("dev")).run("echo").await.text();

    let params = backend.last("initialize").json()["params"].take();
    assert_eq!(
        (&params["protocolVersion"], &params["capabilities"]),
        (&json!("2025-03-26"), &json!({"sampling": {}}))
    );
}

#[tokio::test]
async fn a_stateless_backend_is_not_initialised_again_on_another_node() {
    let backend = Backend::stateless("a");
    let gateway = Site::over(&backend).start().await;
    let other = gateway.another_node().await;
    let alice = gateway.session("alice").await;
    first_count(&gateway, &alice).await;

    alice.at(other.endpoint("dev")).run("echo").await.text();

    assert_eq!(backend.count("initialize"), 1);
}

#[tokio::test]
async fn a_session_outlives_a_reload_in_memory_and_a_restart_in_the_store() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).workers(2).start().await;
    let alice = gateway.session("alice").await;
    first_count(&gateway, &alice).await;
    gateway.registry.store.take_requests();

    gateway.reload().await;
    assert_eq!(alice.run("count").await.text(), "a:2");
    assert!(gateway.registry.store.requests().is_empty());

    gateway.restart().await;
    assert_eq!(alice.run("count").await.text(), "a:3");
}

#[tokio::test]
async fn a_session_that_the_lua_router_opened_continues_with_no_version_header() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    open_lua_session(&gateway, &backend).await;
    let alice =
        gateway.client("alice").with_session(LUA_SESSION).with_header("MCP-Protocol-Version", "2025-11-25");

    assert_eq!(alice.run("count").await.text(), "a:2");

    assert_eq!(backend.methods(), ["tools/call"]);
    assert_eq!(backend.last("tools/call").header("MCP-Protocol-Version"), None);
}

#[tokio::test]
async fn nothing_is_written_under_a_key_that_the_lua_router_reads() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    gateway.allow_log("mcp_router: *lost");
    open_lua_session(&gateway, &backend).await;
    backend.forget_sessions().await;

    for session in [gateway.client("alice").with_session(LUA_SESSION), gateway.session("bob").await] {
        assert_eq!(first_count(&gateway, &session).await, "a:1");
    }

    let writes = gateway.registry.store.requests().into_iter().filter(|request| request.method == "PUT");
    for write in writes {
        assert!(write.target.replace("%3A", ":").contains(":mcp-router.v1"), "{write:?}");
    }
    gateway.restart().await;
    assert_eq!(gateway.client("alice").with_session(LUA_SESSION).run("count").await.text(), "a:2");
}

#[tokio::test]
async fn a_record_that_cannot_be_read_costs_only_the_backend_session() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    gateway.allow_log("mcp_router: ");
    let alice = gateway.session("alice").await;
    first_count(&gateway, &alice).await;

    gateway.registry.edit_rows(|rows| {
        let backend_rows = rows.iter_mut().filter(|(key, _)| key.ends_with("_vs_backend_main"));
        backend_rows.for_each(|(_, row)| row.value = "{not a record".to_owned());
    });
    gateway.restart().await;

    assert_eq!(alice.run("count").await.text(), "a:1");
}

#[tokio::test]
async fn a_warm_call_asks_the_store_nothing() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).workers(2).start().await;
    let alice = gateway.session("alice").await;
    first_count(&gateway, &alice).await;
    gateway.registry.store.take_requests();

    for _ in 0..20 {
        alice.run("count").await.text();
    }

    assert!(gateway.registry.store.requests().is_empty());
}

#[tokio::test]
async fn every_row_of_a_session_in_use_is_renewed_in_the_store() {
    let (used, idle) = (Backend::stateful("used"), Backend::stateful("idle"));
    let site = Site::over(&used).backend("/idle", &idle).tool("idle", "/idle", "echo");
    let gateway = with_store_times(site, "refresh=1s").start().await;
    open_lua_session(&gateway, &used).await;
    let sessions = [gateway.client("alice").with_session(LUA_SESSION), gateway.session("bob").await];
    for session in &sessions {
        session.run("idle").await.text();
        session.run("echo").await.text();
    }

    gateway.registry.edit_rows(|rows| rows.values_mut().for_each(|row| row.touches = 0));

    eventually("every row to be renewed", async || {
        for session in &sessions {
            session.run("echo").await.text();
        }
        gateway.registry.rows().values().all(|row| row.touches > 0)
    })
    .await;
}

#[tokio::test]
async fn a_warm_call_does_not_wait_for_a_silent_store() {
    let backend = Backend::stateful("a");
    let site = Site::over(&backend).router("mcp_subrequest_timeout 5m;");
    let gateway = with_store_times(site, "refresh=1s").start().await;
    // Nor may the next request on the same connection.
    let alice = gateway.session("alice").await.keeping_alive();
    first_count(&gateway, &alice).await;
    gateway.registry.store.take_requests();

    gateway.registry.store.intercept(|_| Some(Reply::raw().hang()));

    eventually("a call during which the store is asked", async || {
        assert_eq!(alice.run("whoami").await.text(), "a");
        !gateway.registry.store.requests().is_empty()
    })
    .await;
    assert_eq!(alice.run("whoami").await.text(), "a");
}

#[tokio::test]
async fn a_session_that_the_store_has_dropped_does_not_live_on_in_the_cache() {
    let backend = Backend::stateful("a");
    let gateway = with_store_times(Site::over(&backend), "refresh=1s valid=2s").start().await;
    gateway.expect_log(line::REFUSAL);
    let (busy, idle) = (gateway.session("alice").await, gateway.session("bob").await);
    first_count(&gateway, &busy).await;

    gateway.registry.edit_rows(|rows| rows.clear());

    eventually("the busy session to end", async || busy.run("echo").await.status == 404).await;
    tokio::time::sleep(Duration::from_secs(2)).await;
    idle.run("echo").await.assert_refused(404);
}

#[tokio::test]
async fn a_store_outage_is_503_for_what_needs_the_store_while_warm_sessions_work() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    let cold = gateway.another_node().await;
    for node in [&gateway, &cold] {
        node.expect_log(line::FAULT);
        node.allow_log(line::UPSTREAM);
    }
    let alice = gateway.session("alice").await;
    first_count(&gateway, &alice).await;
    let assert_outage = async || {
        for response in
            [gateway.client("bob").initialize().await, alice.at(cold.endpoint("dev")).run("echo").await]
        {
            response.assert_refused(503);
            assert!(response.header("Retry-After").is_some() && response.header("Mcp-Session-Id").is_none());
        }
        assert_eq!(alice.run("whoami").await.text(), "a");
    };

    gateway.registry.store.intercept(|_| Some(Reply::body(500, "text/plain", "Internal Server Error")));
    assert_outage().await;
    gateway.registry.store.behave();
    gateway.registry.store.stop().await;
    assert_outage().await;

    gateway.registry.store.resume();
    assert_eq!(alice.at(cold.endpoint("dev")).run("count").await.text(), "a:2");
}

#[tokio::test]
async fn a_backend_that_forgets_its_session_gets_a_new_one_and_the_others_keep_theirs() {
    let (forgetful, steady) = (Backend::stateful("forgetful"), Backend::stateful("steady"));
    let gateway = Site::over(&forgetful).backend("/steady", &steady).tool("steady", "/steady", "count");
    let gateway = gateway.router("mcp_list_cache off;").start().await;
    gateway.expect_log("mcp_router: */_vs_backend_main*lost");
    let alice = gateway.session("alice").await;
    alice.run("count").await.text();
    alice.run("steady").await.text();

    forgetful.forget_sessions().await;
    assert_eq!(alice.run("count").await.text(), "forgetful:1");
    assert_eq!(alice.run("count").await.text(), "forgetful:2");

    forgetful.forget_sessions().await;
    assert_eq!(alice.list_tools().await.result()["tools"][0]["description"], "echo of forgetful");
    assert_eq!(alice.run("steady").await.text(), "steady:2");
}

#[tokio::test]
async fn a_backend_session_that_one_node_renewed_is_taken_over_by_the_other() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    let other = gateway.another_node().await;
    gateway.expect_log("mcp_router: *lost");
    other.allow_log("mcp_router: *lost");
    let here = gateway.session("alice").await;
    let there = here.at(other.endpoint("dev"));
    first_count(&gateway, &here).await;
    assert_eq!(there.run("count").await.text(), "a:2");

    backend.forget_sessions().await;

    assert_eq!(here.run("count").await.text(), "a:1");
    assert_eq!(there.run("count").await.text(), "a:2");
}

#[tokio::test]
async fn a_backend_session_opened_during_a_store_outage_is_stored_once_the_store_is_back() {
    let backend = Backend::stateful("a");
    let gateway = with_store_times(Site::over(&backend), "refresh=1s").start().await;
    gateway.expect_log(line::FAULT);
    let alice = gateway.session("alice").await;

    gateway.registry.store.intercept(|request| (request.method == "PUT").then(|| Reply::status(500)));
    assert_eq!(alice.run("count").await.text(), "a:1");
    gateway.registry.store.behave();

    eventually("the backend session's row", async || {
        alice.run("echo").await.text();
        gateway.registry.rows().keys().any(|key| key.ends_with("/_vs_backend_main"))
    })
    .await;
    gateway.restart().await;
    assert_eq!(alice.run("count").await.text(), "a:2");
}

#[tokio::test]
async fn a_store_outage_does_not_make_a_node_replace_a_backend_session_that_it_cannot_look_up() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    let other = gateway.another_node().await;
    other.expect_log(line::FAULT);
    let here = gateway.session("alice").await;
    let there = here.at(other.endpoint("dev"));
    first_count(&gateway, &here).await;

    gateway
        .registry
        .store
        .intercept(|request| request.target.contains("_vs_backend").then(|| Reply::status(500)));
    there.run("count").await.assert_refused(503);
    gateway.registry.store.behave();

    assert_eq!(there.run("count").await.text(), "a:2");
}

#[tokio::test]
async fn a_session_in_use_stays_warm_through_a_failed_renewal() {
    let backend = Backend::stateful("a");
    let gateway = with_store_times(Site::over(&backend), "refresh=1s").start().await;
    gateway.allow_log(line::FAULT);
    let alice = gateway.session("alice").await;
    first_count(&gateway, &alice).await;
    gateway.registry.store.take_requests();

    gateway.registry.store.intercept(|_| Some(Reply::status(500)));

    eventually("a renewal to fail", async || {
        alice.run("echo").await.text();
        !gateway.registry.store.requests().is_empty()
    })
    .await;
    assert_eq!(alice.run("count").await.text(), "a:2");
}

#[tokio::test]
async fn the_store_ends_with_the_later_of_two_changes_whose_writes_cross() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    gateway.registry.grant_all_methods("alice");
    let alice = gateway.session("alice").await;
    let (store, key) = (&gateway.registry.store, format!("{}:mcp-router.v1", alice.session_id()));
    let (sent, landed) = (Gate::new(), Gate::new());
    let mut gates = Some((sent.clone(), landed.clone()));
    store.intercept(move |request| {
        let (sent, landed) = gates.take_if(|_| request.method == "PUT")?;
        sent.open();
        Some(Reply::json(200, json!({"status": "stored"})).after(&landed))
    });
    let set_level = async |level| alice.request("logging/setLevel", json!({"level": level})).await.result();

    tokio::join!(set_level("debug"), async {
        sent.opened().await;
        set_level("error").await;
        gateway.registry.edit_rows(|rows| {
            let row = rows.get_mut(&key).unwrap();
            row.value = row.value.replace("error", "debug");
        });
        landed.open();
    });

    assert!(gateway.registry.rows()[&key].value.contains(r#""log_level":"error""#));
}
