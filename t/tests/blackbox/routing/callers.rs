//! What a backend told one caller decides nothing for another.

use mcp_router_tests::{Backend, Mock, Reply};
use serde_json::json;

use super::{client, serve, tools};

/// A backend that lists `deploy` for one user alone, and answers any call with its `name`.
fn deploying_for(user: &'static str, name: &'static str) -> Mock {
    Mock::mcp(move |request| match request.rpc_method().as_str() {
        "tools/list" if request.header("X-User") == Some(user) => request.result(tools(&["deploy"])),
        "tools/list" => request.result(tools(&[])),
        _ => request.text_result(name),
    })
}

#[tokio::test]
async fn a_call_goes_to_the_backend_that_listed_the_tool_for_its_own_caller() {
    let (a, b) = (deploying_for("alice", "a"), deploying_for("bob", "b"));
    let nginx = serve(&[&a, &b], "mcp_import /_a; mcp_import /_b;").await;
    let (alice, bob) = (client(&nginx, "alice").connect().await, client(&nginx, "bob").connect().await);
    assert_eq!(alice.tool_names().await, ["deploy"]);
    assert_eq!(alice.run("deploy").await.text(), "a");

    bob.list_tools().await.result();

    assert_eq!(alice.run("deploy").await.text(), "a");
}

#[tokio::test]
async fn one_callers_failed_probe_does_not_lock_the_others_out_of_a_stateless_backend() {
    let backend = Backend::modern("a");
    backend.intercept(|request| (request.header("X-User") == Some("bob")).then(|| Reply::status(400)));
    let nginx = serve(&[&backend], "mcp_tool whoami /_a;").await;

    client(&nginx, "bob").stateless().run("whoami").await.assert_refused(200);

    assert_eq!(client(&nginx, "alice").stateless().run("whoami").await.text(), "a");
}

#[tokio::test]
async fn arguments_are_mirrored_although_another_callers_list_lacks_the_tool() {
    let backend = Backend::modern("a");
    backend.intercept(|request| match (request.rpc_method().as_str(), request.header("X-User")) {
        ("tools/list", Some("alice")) => {
            let properties = json!({"region": {"type": "string", "x-mcp-header": "Region"}});
            let tool = json!({"name": "deploy", "inputSchema": {"type": "object", "properties": properties}});
            Some(request.result(json!({"tools": [tool]})))
        }
        ("tools/list", _) => Some(request.result(tools(&[]))),
        ("tools/call", _) => Some(request.text_result(request.header("Mcp-Param-Region").unwrap_or("none"))),
        _ => None,
    });
    let nginx = serve(&[&backend], "mcp_tool deploy /_a;").await;
    let (alice, bob) = (client(&nginx, "alice").connect().await, client(&nginx, "bob").connect().await);
    assert_eq!(alice.call("deploy", json!({"region": "eu"})).await.text(), "eu");

    bob.list_tools().await.result();

    assert_eq!(alice.call("deploy", json!({"region": "eu"})).await.text(), "eu");
}
