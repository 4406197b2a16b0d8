//! What is authorised is what runs, however a backend's parser reads keys.

use mcp_router_tests::{Gateway, Mock, Site, line};

use super::echoing;

/// Alice may call `echo`, and not `erase`.
async fn guarded(backend: &Mock) -> Gateway {
    let gateway = Site::over(backend).tool("erase", "/main", "erase").start().await;
    gateway.registry.edit_account("alice", |account| account.tools = vec!["echo".into()]);
    gateway
}

#[tokio::test]
async fn a_second_spelling_of_a_key_is_refused_in_either_order() {
    let backend = echoing();
    let gateway = guarded(&backend).await;
    gateway.expect_log(line::REFUSAL);
    let alice = gateway.session("alice").await;
    let both_orders = |ours: &str, keys: &[&str], value: &str| -> Vec<String> {
        let orders = |key| [format!(r#"{ours},"{key}":{value}"#), format!(r#""{key}":{value},{ours}"#)];
        keys.iter().flat_map(orders).collect()
    };

    let names = ["name", r"n\u0061me", "Name", "NAME", r"\u004eame", "na_me", "na-me", r"name\u0000"];
    let names = both_orders(r#""name":"echo""#, &names, r#""erase""#);
    let params = ["params", r"p\u0061rams", "Params", "paramſ", r"param\u017f"];
    let params = both_orders(r#""params":{"name":"echo"}"#, &params, r#"{"name":"erase"}"#);
    let methods = both_orders(r#""method":"ping""#, &["method", r"m\u0065thod", "Method"], r#""tools/call""#);
    let bodies = (names
        .iter()
        .map(|names| format!(r#"{{"id":1,"method":"tools/call","params":{{{names}}}}}"#)))
    .chain(params.iter().map(|params| format!(r#"{{"id":1,"method":"tools/call",{params}}}"#)))
    .chain(methods.iter().map(|methods| format!(r#"{{"id":1,{methods},"params":{{"name":"erase"}}}}"#)));

    for body in bodies {
        alice.post(body).await.assert_error(400, -32600);
    }
    assert_eq!(backend.accepted_connections(), 0);
}

#[tokio::test]
async fn an_escaped_spelling_is_authorised_and_sent_as_what_it_spells() {
    let backend = echoing();
    let gateway = guarded(&backend).await;
    let alice = gateway.session("alice").await;
    let call =
        |name| format!(r#"{{"id":1,"m\u0065thod":"tools\/call","p\u0061rams":{{"n\u0061me":"{name}"}}}}"#);

    assert_eq!(alice.post(call(r"\u0065rase")).await.status, 403);
    alice.post(call(r"\u0065cho")).await.result();

    assert_eq!(backend.count("tools/call"), 1);
    let sent = backend.last("tools/call").text();
    assert!(sent.contains(r#""name":"echo""#) && !sent.contains('\\'), "{sent}");
}

#[tokio::test]
async fn no_value_breaks_out_of_its_place_in_the_rewritten_request() {
    let backend = echoing();
    let gateway = guarded(&backend).await;
    let alice = gateway.session("alice").await;
    let escape = r#""x\",\"name\":\"erase\",\"y\":\"\\""#;

    for (id, members) in [
        (escape, r#""arguments":{}"#.to_owned()),
        ("1", format!("{escape}:1")),
        ("1", format!(r#""other":{escape}"#)),
        ("1", format!(r#""_meta":{{{escape}:1,"progressToken":{escape}}}"#)),
        ("1", r#""arguments":{"name":"erase","params":{"name":"erase"}}"#.to_owned()),
    ] {
        let body = format!(r#"{{"id":{id},"method":"tools/call","params":{{"name":"echo",{members}}}}}"#);
        alice.post(body.clone()).await.result();

        let expected: serde_json::Value = serde_json::from_str(&body).unwrap();
        assert_eq!(backend.last("tools/call").json()["params"], expected["params"]);
    }
}

#[tokio::test]
async fn a_call_disguised_as_a_notification_or_an_answer_does_not_run() {
    let backend = echoing();
    let gateway = guarded(&backend).await;
    gateway.allow_log(line::REFUSAL);
    let alice = gateway.session("alice").await;
    alice.run("echo").await.result();
    backend.take_requests();

    for body in [
        r#"{"method":"tools/call","params":{"name":"erase"}}"#,
        r#"{"id":null,"method":"tools/call","params":{"name":"erase"}}"#,
        r#"{"id":1,"result":{},"method":"tools/call","params":{"name":"erase"}}"#,
        r#"{"id":1,"result":{},"method":null,"params":{"name":"erase"}}"#,
        r#"{"id":1,"result":{},"METHOD":"tools/call","params":{"name":"erase"}}"#,
        r#"{"id":1,"method":"Tools/Call","params":{"name":"erase"}}"#,
        r#"{"id":1,"method":"notifications/../tools/call","params":{"name":"erase"}}"#,
        r#"{"id":1,"method":"tools/call\u0000","params":{"name":"erase"}}"#,
    ] {
        let response = alice.post(body).await;
        assert!(backend.requests().is_empty(), "{body} reached the backend: {response:?}");
    }
}
