//! Sessions that live in shared memory alone.

use mcp_router_tests::{Backend, Nginx, line};

use super::{PASSWORD, location, over, router, router_at, session};

#[tokio::test]
async fn a_session_and_its_backend_state_outlive_reloads_in_every_worker() {
    let backend = Backend::stateful("a");
    let nginx = Nginx::start(over(&backend, "").workers(2)).await;
    let alice = session(&nginx, "alice").await;

    for round in 0..3 {
        for (count, alice) in (2 * round + 1..).zip(nginx.at_both_workers(&alice)) {
            assert_eq!(alice.run("count").await.text(), format!("a:{count}"));
        }
        nginx.reload().await;
    }

    assert_eq!(backend.count("initialize"), 1);
}

#[tokio::test]
async fn a_session_sees_the_tools_of_the_new_config() {
    let (a, b) = (Backend::stateful("a"), Backend::stateful("b"));
    let config = |tools| router(tools).server(location("a", &a, "")).server(location("b", &b, ""));
    let nginx = Nginx::start(config("mcp_import /_a only=count,echo;")).await;
    nginx.expect_log(line::REFUSAL);
    let alice = session(&nginx, "alice").await;
    assert_eq!(alice.tool_names().await, ["echo", "count"]);
    assert_eq!(alice.run("count").await.text(), "a:1");

    nginx.reload_with(config("mcp_import /_b only=whoami; mcp_import /_a only=count;")).await;

    assert_eq!(alice.tool_names().await, ["whoami", "count"]);
    assert_eq!(alice.run("count").await.text(), "a:2");
    alice.run("echo").await.assert_error(200, -32602);
}

#[tokio::test]
async fn a_restart_or_a_zone_of_another_size_ends_sessions_with_a_404() {
    let backend = Backend::stateful("a");
    let nginx = Nginx::start(over(&backend, "")).await;
    nginx.expect_log(line::REFUSAL);

    let before_the_restart = session(&nginx, "alice").await;
    nginx.restart().await;
    before_the_restart.run("whoami").await.assert_refused(404);

    let before_the_reload = session(&nginx, "alice").await;
    nginx.reload_with(over(&backend, "").http("mcp_zone 2m;")).await;
    before_the_reload.run("whoami").await.assert_refused(404);

    assert_eq!(session(&nginx, "alice").await.run("whoami").await.text(), "a");
}

#[tokio::test]
async fn a_session_belongs_to_its_user_and_its_router() {
    let backend = Backend::stateful("a");
    let nginx =
        Nginx::start(over(&backend, "").server(router_at("/other", "other", "mcp_import /_a;"))).await;
    nginx.expect_log(line::REFUSAL);
    let alice = session(&nginx, "alice").await;

    alice.with_password("bob", PASSWORD).run("whoami").await.assert_refused(404);
    alice.at(nginx.url("/other")).run("whoami").await.assert_refused(404);

    assert!(backend.requests().is_empty());
}
