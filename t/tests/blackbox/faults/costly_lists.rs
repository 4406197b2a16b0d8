//! Lists within `mcp_max_message_size` that are shaped to cost the most. Anyone can register a backend.

use mcp_router_tests::{Mock, Nginx, Response};
use serde_json::{Value, json};

use super::{MEGABYTE, plain, user};

fn joined(count: usize, item: impl Fn(usize) -> String) -> String {
    (0..count).map(item).collect::<Vec<_>>().join(",")
}

/// The router may serve such a list or leave it out, but within the memory cap and the rig's patience.
async fn ask(method: &str, params: Value, list: String) -> Response {
    assert!(list.len() < 16 * MEGABYTE);
    let backend = Mock::mcp(move |request| request.result(&list));
    let nginx = Nginx::start(plain(&backend, "mcp_list_timeout 1h;")).await;
    nginx.cap_memory(160 * MEGABYTE);
    nginx.allow_log("mcp_router: ");
    user(&nginx, 0).connect().await.request(method, params).await
}

async fn assert_survives_tools(tools: String) {
    let response = ask("tools/list", json!({}), format!(r#"{{"tools":[{{"name":"echo"}},{tools}]}}"#)).await;
    assert!(!response.aborted && response.body_text().contains(r#""name":"echo""#), "{response:?}");
}

async fn assert_survives_schema(members: String) {
    assert_survives_tools(format!(r#"{{"name":"t","inputSchema":{{"type":"object",{members}}}}}"#)).await;
}

fn mirrored(number: usize) -> String {
    format!(r#""p{number}":{{"type":"string","x-mcp-header":"h{number}"}}"#)
}

#[tokio::test]
async fn a_great_many_tiny_tools() {
    assert_survives_tools(joined(800_000, |number| format!(r#"{{"name":"{number:x}"}}"#))).await;
}

#[tokio::test]
async fn a_great_many_mirrored_arguments() {
    assert_survives_schema(format!(r#""properties":{{{}}}"#, joined(250_000, mirrored))).await;
}

#[tokio::test]
async fn many_arguments_below_one_long_name() {
    let name = "n".repeat(4 * MEGABYTE);
    let plain = joined(200_000, |number| format!(r#""q{number}":{{}}"#));
    for inner in [joined(1000, mirrored), format!("{},{plain}", mirrored(0))] {
        assert_survives_schema(format!(r#""properties":{{"{name}":{{"properties":{{{inner}}}}}}}"#)).await;
    }
}

#[tokio::test]
async fn a_mirrored_argument_beside_a_great_many_values() {
    let values = r#"{"":0},"#.repeat(1_000_000);
    assert_survives_schema(format!(r#""properties":{{{}}},"examples":[{values}0]"#, mirrored(0))).await;
}

#[tokio::test]
async fn many_tools_that_each_have_a_deep_schema_with_a_mirrored_argument() {
    let innermost = format!("{},{}", joined(10_000, |number| format!(r#""q{number}":{{}}"#)), mirrored(0));
    let properties = (0..10).fold(innermost, |inner, _| format!(r#""a":{{"properties":{{{inner}}}}}"#));
    let tool = |number| format!(r#"{{"name":"t{number}","inputSchema":{{"properties":{{{properties}}}}}}}"#);
    assert_survives_tools(joined(50, tool)).await;
}

#[tokio::test]
async fn many_templates_that_nearly_match_a_long_uri() {
    let variables = "{+a}a".repeat(100);
    let template = |number| format!(r#"{{"name":"t","uriTemplate":"x://{variables}{number}{{+b}}"}}"#);
    let list = format!(r#"{{"resources":[],"resourceTemplates":[{}]}}"#, joined(5000, template));

    let response = ask("resources/read", json!({"uri": format!("x://{}", "a".repeat(8000))}), list).await;

    assert_eq!(response.status, 200);
}
