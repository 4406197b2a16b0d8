//! `mcp_tool` and `mcp_import`.

use mcp_router_tests::{Backend, Config, Gate, Mock, Nginx, Reply, line};
use serde_json::json;

use super::{location, over, router, session, tools};

const SCOPES: &str = r#"map $remote_user $scopes { default ""; alice "read write"; bob read; }"#;

/// A router with these directives, over the standard backends `/_a` and `/_b`.
async fn two_backends(directives: &str) -> (Nginx, [Backend; 2]) {
    let (a, b) = (Backend::stateful("a"), Backend::stateful("b"));
    (Nginx::start(over_both(&a, &b, directives)).await, [a, b])
}

fn over_both(a: &Mock, b: &Mock, directives: &str) -> Config {
    router(directives).http(SCOPES).server(location("a", a, "")).server(location("b", b, ""))
}

/// A backend whose every tool answers with its own name.
fn offering(names: &'static [&str]) -> Mock {
    Mock::mcp(|request| match request.rpc_method().as_str() {
        "tools/list" => request.result(tools(names)),
        _ => request.text_result(request.json()["params"]["name"].as_str().unwrap()),
    })
}

#[tokio::test]
async fn mcp_tool_offers_one_tool_under_its_own_name_or_another() {
    let directives = r#"mcp_tool whoami /_a; mcp_tool other /_b original=whoami "description=Who is b?";"#;
    let (nginx, _backends) = two_backends(directives).await;
    nginx.expect_log(line::REFUSAL);
    let alice = session(&nginx, "alice").await;

    assert_eq!(alice.run("whoami").await.text(), "a");
    assert_eq!(alice.run("other").await.text(), "b");
    alice.run("echo").await.assert_error(200, -32602);

    let list = alice.list_tools().await;
    assert_eq!(list.listed("tools", "name"), ["whoami", "other"]);
    assert_eq!(list.listed("tools", "description"), ["whoami of a", "Who is b?"]);
}

#[tokio::test]
async fn mcp_tool_brings_no_prompts_or_resources() {
    let (nginx, _backends) = two_backends("mcp_tool whoami /_a; mcp_import /_b prefix=b_;").await;
    let alice = session(&nginx, "alice").await;

    let prompts = alice.request("prompts/list", json!({})).await.listed("prompts", "name");
    let resources = alice.request("resources/list", json!({})).await.listed("resources", "uri");

    assert_eq!(prompts, ["b_b_intro", "b_greet"]);
    assert_eq!(resources, ["note://b/readme", "note://shared"]);
}

#[tokio::test]
async fn a_prefix_goes_before_tools_and_prompts_and_not_before_uris() {
    let (nginx, _backends) = two_backends("mcp_import /_a prefix=x_;").await;
    nginx.expect_log(line::REFUSAL);
    let alice = session(&nginx, "alice").await;

    assert_eq!(alice.tool_names().await, ["x_echo", "x_whoami", "x_count", "x_progress", "x_fail"]);
    assert_eq!(alice.run("x_whoami").await.text(), "a");
    alice.run("whoami").await.assert_error(200, -32602);

    let prompt = alice.request("prompts/get", json!({"name": "x_greet"})).await.result();
    assert_eq!(prompt["messages"][0]["content"]["text"], "greet from a");
    let page = alice.request("resources/read", json!({"uri": "note://a/pages/7"})).await.result();
    assert_eq!(page["contents"][0]["text"], "note://a/pages/7 from a");
}

#[tokio::test]
async fn what_a_filter_leaves_out_is_neither_listed_nor_reachable() {
    for filter in ["only=whoami,greet,readme", "except=echo,count,progress,fail,a_intro,shared,page"] {
        let (nginx, [a, _]) = two_backends(&format!("mcp_import /_a prefix=x_ {filter};")).await;
        nginx.expect_log(line::REFUSAL);
        let alice = session(&nginx, "alice").await;

        // Nor under the label that a collision would give it.
        for name in ["x_echo", "echo", "a_x_echo"] {
            alice.run(name).await.assert_error(200, -32602);
        }
        alice.request("prompts/get", json!({"name": "x_a_intro"})).await.assert_error(200, -32602);
        for uri in ["note://shared", "a+note://shared", "note://a/pages/7"] {
            alice.request("resources/read", json!({"uri": uri})).await.assert_error(200, -32002);
        }
        assert_eq!(["tools/call", "prompts/get", "resources/read"].map(|method| a.count(method)), [0; 3]);

        assert_eq!(alice.tool_names().await, ["x_whoami"]);
        assert_eq!(alice.request("prompts/list", json!({})).await.listed("prompts", "name"), ["x_greet"]);
        assert_eq!(alice.request("resources/list", json!({})).await.listed("resources", "name"), ["readme"]);
    }
}

#[tokio::test]
async fn a_caller_needs_every_scope_of_a_tool_or_an_import() {
    let directives = "mcp_scopes $scopes;
        mcp_tool free /_a original=whoami;
        mcp_tool guarded /_a original=echo scopes=read,write;
        mcp_import /_b only=whoami,greet,readme scopes=read;";
    let (nginx, [a, b]) = two_backends(directives).await;
    nginx.expect_log(&format!("{}*scope", line::REFUSAL));

    let carol = session(&nginx, "carol").await;
    assert_eq!(carol.tool_names().await, ["free"]);
    carol.run("whoami").await.assert_refused(200);
    carol.request("prompts/get", json!({"name": "greet"})).await.assert_refused(200);
    carol.request("resources/read", json!({"uri": "note://b/readme"})).await.assert_refused(200);
    assert!(b.requests().is_empty());

    let bob = session(&nginx, "bob").await;
    assert_eq!(bob.tool_names().await, ["free", "whoami"]);
    assert_eq!(bob.run("whoami").await.text(), "b");
    bob.run("guarded").await.assert_error(200, -32603);
    assert_eq!(a.count("tools/call"), 0);

    let alice = session(&nginx, "alice").await;
    assert_eq!(alice.tool_names().await, ["free", "guarded", "whoami"]);
    assert_eq!(alice.run("guarded").await.text(), "{}");
}

#[tokio::test]
async fn an_import_is_no_way_round_the_scopes_of_mcp_tool() {
    let directives = "mcp_scopes $scopes; mcp_import /_a; mcp_tool guarded /_a original=echo scopes=write;";
    let (nginx, [a, _]) = two_backends(directives).await;
    nginx.expect_log(line::REFUSAL);
    let bob = session(&nginx, "bob").await;

    assert_eq!(bob.tool_names().await, ["whoami", "count", "progress", "fail"]);
    for name in ["guarded", "echo", "a_echo"] {
        bob.run(name).await.assert_refused(200);
    }
    assert_eq!(a.count("tools/call"), 0);
}

#[tokio::test]
async fn a_tool_can_be_called_without_a_list_in_either_era() {
    let (nginx, _backends) = two_backends("mcp_import /_a only=whoami; mcp_import /_b except=whoami;").await;

    assert_eq!(session(&nginx, "alice").await.run("whoami").await.text(), "a");
    assert_eq!(super::client(&nginx, "bob").stateless().run("count").await.text(), "b:1");
}

#[tokio::test]
async fn a_new_tool_can_be_called_while_the_cached_list_lacks_it() {
    let (a, b) = (offering(&["old"]), offering(&["other"]));
    let nginx = Nginx::start(over_both(&a, &b, "mcp_import /_a; mcp_import /_b; mcp_list_cache 1h;")).await;
    let alice = session(&nginx, "alice").await;
    assert_eq!(alice.tool_names().await, ["old", "other"]);

    a.intercept_method("tools/list", |request| request.result(tools(&["old", "new"])));

    assert_eq!(alice.run("new").await.text(), "new");
}

#[tokio::test]
async fn without_a_cache_every_list_is_the_backends_current_one() {
    let backend = offering(&["old"]);
    let nginx = Nginx::start(over(&backend, "mcp_list_cache off;")).await;
    let alice = session(&nginx, "alice").await;
    assert_eq!(alice.tool_names().await, ["old"]);

    backend.intercept_method("tools/list", |request| request.result(tools(&["new"])));

    assert_eq!(alice.tool_names().await, ["new"]);
}

#[tokio::test]
async fn a_change_that_the_backend_announces_ends_the_cached_list_in_every_worker() {
    let backend = offering(&["old"]);
    let nginx = Nginx::start(over(&backend, "mcp_list_cache 1h;").workers(2)).await;
    let alice = session(&nginx, "alice").await;
    for alice in nginx.at_each_worker(&alice) {
        assert_eq!(alice.tool_names().await, ["old"]);
    }

    let announcement = json!({"jsonrpc": "2.0", "method": "notifications/tools/list_changed"});
    let (changed, expected) = (Gate::new(), announcement["method"].clone());
    let events = changed.clone();
    backend.intercept(move |request| match (request.method.as_str(), request.rpc_method().as_str()) {
        ("GET", _) => Some(Reply::events().wait(&events).event(&announcement).hang()),
        (_, "tools/list") => Some(request.result(tools(&["new"]))),
        _ => None,
    });
    let mut stream = alice.get().await;
    changed.open();

    assert_eq!(stream.next_message().await["method"], expected);
    for alice in nginx.at_each_worker(&alice) {
        assert_eq!(alice.tool_names().await, ["new"]);
    }
}

#[tokio::test]
async fn a_name_that_two_imports_claim_goes_to_neither() {
    let (a, b) = (offering(&["search", "mine"]), offering(&["search"]));
    let nginx = Nginx::start(over_both(&a, &b, "mcp_import /_a; mcp_import /_b;")).await;
    nginx.expect_log(&format!("{}*search*collides", line::REFUSAL));
    nginx.expect_log(&format!("{}*a_search*b_search", line::REFUSAL));
    let alice = session(&nginx, "alice").await;

    let message = alice.run("search").await.assert_error(200, -32602);
    assert!(message.contains("a_search") && message.contains("b_search"), "{message}");
    assert_eq!(alice.tool_names().await, ["a_search", "mine", "b_search"]);
    assert_eq!(alice.run("b_search").await.text(), "search");

    assert_eq!((a.count("tools/call"), b.count("tools/call")), (0, 1));
}

#[tokio::test]
async fn a_contested_name_does_not_fall_to_one_backend_while_the_other_is_down() {
    let (a, b) = (offering(&["search"]), offering(&["search"]));
    let nginx = Nginx::start(over_both(&a, &b, "mcp_import /_a; mcp_import /_b; mcp_list_cache off;")).await;
    [line::REFUSAL, line::FAULT, line::UPSTREAM].into_iter().for_each(|line| nginx.allow_log(line));
    let alice = session(&nginx, "alice").await;
    assert_eq!(alice.tool_names().await, ["a_search", "b_search"]);

    b.stop().await;

    alice.run("search").await.assert_refused(200);
    assert_eq!(a.count("tools/call"), 0);
    assert_eq!(alice.run("a_search").await.text(), "search");
}

#[tokio::test]
async fn mcp_tool_keeps_its_name_against_an_import() {
    let (nginx, _backends) = two_backends("mcp_import /_a only=whoami; mcp_tool whoami /_b;").await;
    nginx.expect_log(&format!("{}*collides", line::REFUSAL));
    let alice = session(&nginx, "alice").await;

    assert_eq!(alice.tool_names().await, ["whoami", "a_whoami"]);
    assert_eq!(alice.run("whoami").await.text(), "b");
    assert_eq!(alice.run("a_whoami").await.text(), "a");
}

#[tokio::test]
async fn a_name_over_64_characters_works_and_is_warned_of_once() {
    let prefix = "p".repeat(60);
    let (nginx, _backends) = two_backends(&format!("mcp_import /_a prefix={prefix} only=echo,count;")).await;
    let warning = format!("{}*longer than 64", line::REFUSAL);
    nginx.expect_log(&format!("{}*{prefix}count*longer than 64", line::REFUSAL));

    for user in ["alice", "bob"] {
        let session = session(&nginx, user).await;
        assert_eq!(session.tool_names().await, [format!("{prefix}echo"), format!("{prefix}count")]);
        assert_eq!(session.run(&format!("{prefix}count")).await.text(), "a:1");
    }

    assert_eq!(nginx.log_lines(&warning).len(), 1);
}

#[tokio::test]
async fn a_dead_import_is_named_in_the_list_and_costs_the_others_nothing() {
    let (nginx, [a, _b]) = two_backends("mcp_import /_a prefix=a_; mcp_import /_b only=whoami;").await;
    nginx.expect_log(line::UPSTREAM);
    nginx.expect_log(&format!("{}*/_a", line::FAULT));
    a.stop().await;
    let alice = session(&nginx, "alice").await;

    let list = alice.list_tools().await;
    assert_eq!(list.listed("tools", "name"), ["whoami"]);
    assert_eq!(list.result()["_meta"]["mcp-router/unavailable"][0]["backend"], "/_a");
    assert_eq!(alice.run("whoami").await.text(), "b");
    alice.run("a_whoami").await.assert_error(200, -32603);

    a.resume();
    assert_eq!(alice.run("a_whoami").await.text(), "a");
}
