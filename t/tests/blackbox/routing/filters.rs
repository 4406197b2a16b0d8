//! A template opens no way to a resource that is withheld or contested.

use mcp_router_tests::{Backend, Mock, Reply};
use serde_json::json;

use super::{client, serve};

/// A backend with a template for all files, one for some of them, and one listed file.
fn files() -> Mock {
    Mock::mcp(|request| {
        request.result(match request.rpc_method().as_str() {
            "resources/list" => json!({"resources": [{"name": "payroll", "uri": "file:///payroll"}]}),
            "resources/templates/list" => json!({"resourceTemplates": [
                {"name": "files", "uriTemplate": "file:///{path}"},
                {"name": "private", "uriTemplate": "file:///private/{path}"},
            ]}),
            _ => json!({"contents": []}),
        })
    })
}

#[tokio::test]
async fn a_template_that_is_left_out_is_not_reached_through_a_wider_one() {
    let backend = files();
    let nginx = serve(&[&backend], "mcp_import /_a except=private;").await;
    let alice = client(&nginx, "alice").connect().await;

    alice.request("resources/read", json!({"uri": "file:///private/key"})).await;

    assert_eq!(backend.count("resources/read"), 0);
}

#[tokio::test]
async fn a_resource_that_is_left_out_is_not_reached_under_its_label() {
    let (a, b) = (files(), files());
    let nginx = serve(&[&a, &b], "mcp_import /_a except=payroll; mcp_import /_b except=payroll;").await;
    let alice = client(&nginx, "alice").connect().await;
    alice.request("resources/read", json!({"uri": "file:///payroll"})).await.assert_error(200, -32002);

    alice.request("resources/read", json!({"uri": "a+file:///payroll"})).await;

    assert_eq!(a.count("resources/read"), 0);
}

#[tokio::test]
async fn a_resource_that_is_left_out_is_not_reached_while_its_list_fails() {
    let backend = files();
    backend.intercept_method("resources/list", |_| Reply::status(503));
    let nginx = serve(&[&backend], "mcp_import /_a except=payroll;").await;
    let alice = client(&nginx, "alice").connect().await;

    alice.request("resources/read", json!({"uri": "file:///payroll"})).await;

    assert_eq!(backend.count("resources/read"), 0);
}

#[tokio::test]
async fn a_template_stays_contested_while_its_rival_is_down() {
    let (a, b) = (Backend::stateful("twin"), Backend::stateful("twin"));
    let nginx = serve(&[&a, &b], "mcp_import /_a; mcp_import /_b; mcp_list_cache off;").await;
    let alice = client(&nginx, "alice").connect().await;
    let read = async || alice.request("resources/read", json!({"uri": "note://twin/pages/7"})).await;
    read().await.assert_refused(200);

    a.stop().await;
    read().await;

    assert_eq!(b.count("resources/read"), 0);
}
