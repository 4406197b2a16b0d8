//! `tools/list`: merged from the backends, under the mapping's names, for one caller at a time.

use std::time::Duration;

use mcp_router_tests::{Backend, Gate, Mock, Reply, Request, Response, Script, Site, Tool, eventually, line};
use serde_json::{Value, json};

fn listing(tools: Value) -> Mock {
    Mock::mcp(move |request| request.result(json!({"tools": tools})))
}

fn live_echo(request: &Request) -> Reply {
    request.result(
        json!({"tools": [{"name": "echo", "description": "live", "inputSchema": {"type": "object"}}]}),
    )
}

/// The tool `echo` of `/a` and of `/b`, as `a_echo` and `b_echo`.
fn two_echoes(a: &Mock, b: &Mock) -> Site {
    Site::new().backend("/a", a).backend("/b", b).tool("a_echo", "/a", "echo").tool("b_echo", "/b", "echo")
}

/// The backends that a list says it lacks, with the reasons.
fn unavailable(response: &Response) -> Vec<(String, String)> {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let entries =
        response.result()["_meta"]["mcp-router/unavailable"].as_array().cloned().unwrap_or_default();
    entries.iter().map(|entry| (text(&entry["backend"]), text(&entry["reason"]))).collect()
}

#[tokio::test]
async fn only_mapped_tools_are_listed_in_the_mappings_order() {
    let backend = Backend::stateful("a");
    let site = Site::new().backend("/a", &backend).tool("z", "/a", "count").tool("y", "/a", "echo");
    let gateway = site.tool("x", "/a", "count").start().await;

    let response = gateway.session("alice").await.list_tools().await;

    assert_eq!(response.listed("tools", "name"), ["z", "y", "x"]);
    assert_eq!(response.listed("tools", "description"), ["count of a", "echo of a", "count of a"]);
    assert_eq!(unavailable(&response), []);
    assert_eq!(response.result().get("nextCursor"), None);
}

#[tokio::test]
async fn a_tool_keeps_every_field_but_its_name_and_a_mapped_description() {
    let mut tool = json!({
        "name": "search",
        "title": "Search",
        "description": "The backend's words",
        "inputSchema": {"type": "object", "properties": {"name": {"description": "inner"}}, "required": []},
        "outputSchema": {"type": "object"},
        "annotations": {"readOnlyHint": true},
        "icons": [{"src": "https://example.test/icon.png"}],
        "_meta": {"vendor/x": 1},
        "aFieldOfTheFuture": [],
    });
    let backend = listing(json!([tool]));
    let described = Tool::new("described", "/a", "search").with("description", "The \"mapping's\" words");
    let gateway =
        Site::new().backend("/a", &backend).tool("renamed", "/a", "search").entry(described).start().await;

    let tools = gateway.session("alice").await.list_tools().await.result()["tools"].take();

    tool["name"] = json!("renamed");
    assert_eq!(tools[0], tool);
    (tool["name"], tool["description"]) = (json!("described"), json!("The \"mapping's\" words"));
    assert_eq!(tools[1], tool);
}

#[tokio::test]
async fn a_schema_keeps_its_bytes() {
    const SCHEMA: &str =
        r#"{"type":"object","required":[],"z":1.0,"a":12345678901234567890123,"s":"\u00e9"}"#;
    let backend = Mock::mcp(|request| {
        request.result(format!(r#"{{"tools":[{{"name":"echo","inputSchema":{SCHEMA}}}]}}"#))
    });
    let gateway = Site::over(&backend).start().await;

    let response = gateway.session("alice").await.list_tools().await;

    assert!(response.body_text().contains(SCHEMA), "{response:?}");
}

#[tokio::test]
async fn every_tool_has_an_input_schema_of_type_object() {
    let backend = listing(json!([
        {"name": "echo"},
        {"name": "whoami", "inputSchema": null},
        {"name": "count", "inputSchema": {}},
        {"name": "progress", "inputSchema": {"properties": {"q": {"type": "string"}}}},
        {"name": "fail", "inputSchema": {"type": "string"}},
    ]));
    let gateway = Site::over(&backend).start().await;

    let tools = gateway.session("alice").await.list_tools().await.result()["tools"].take();

    for index in 0..5 {
        assert_eq!(tools[index]["inputSchema"]["type"], "object", "{}", tools[index]);
    }
    assert_eq!(tools[3]["inputSchema"]["properties"]["q"]["type"], "string");
}

#[tokio::test]
async fn one_name_on_two_backends_is_listed_twice_each_with_its_own_schema() {
    let echo =
        |title: &str| listing(json!([{"name": "echo", "inputSchema": {"type": "object", "title": title}}]));
    let (a, b) = (echo("of a"), echo("of b"));
    let gateway = two_echoes(&a, &b).start().await;

    let response = gateway.session("alice").await.list_tools().await;

    assert_eq!(response.listed("tools", "name"), ["a_echo", "b_echo"]);
    let tools = response.result()["tools"].take();
    assert_eq!([&tools[0]["inputSchema"]["title"], &tools[1]["inputSchema"]["title"]], ["of a", "of b"]);
}

#[tokio::test]
async fn every_page_is_read_even_behind_an_empty_cursor() {
    let backend = Mock::mcp(|request| {
        let (name, next) = match request.json()["params"]["cursor"].as_str() {
            None => ("echo", json!("")),
            Some("") => ("whoami", json!("page \"3\"")),
            Some(_) => ("count", json!(null)),
        };
        request.result(json!({"tools": [{"name": name, "description": "live"}], "nextCursor": next}))
    });
    let site = ["echo", "whoami", "count"].iter().fold(Site::new(), |site, name| site.tool(name, "/a", name));
    let gateway = site.backend("/a", &backend).start().await;

    let response = gateway.session("alice").await.list_tools().await;

    assert_eq!(response.listed("tools", "description"), ["live"; 3]);
    assert_eq!(backend.last("tools/list").json()["params"]["cursor"], "page \"3\"");
}

#[tokio::test]
async fn endless_pages_are_cut_off_and_reported() {
    let endless = Mock::mcp(|request| {
        let page = request.json()["params"]["cursor"].as_str().map_or(0, |cursor| cursor.parse().unwrap());
        request.result(json!({"tools": [], "nextCursor": (page + 1_u32).to_string()}))
    });
    let healthy = Mock::mcp(live_echo);
    let gateway = two_echoes(&endless, &healthy).start().await;
    gateway.expect_log(&format!("{}*/_vs_backend_a", line::FAULT));

    let response = gateway.session("alice").await.list_tools().await;

    assert_eq!(response.listed("tools", "name"), ["a_echo", "b_echo"]);
    assert_eq!(unavailable(&response)[0].0, "/_vs_backend_a");
    assert!(endless.count("tools/list") <= 100);
}

#[tokio::test]
async fn backends_are_asked_in_parallel() {
    let all_asked = Gate::new();
    let backends: Vec<_> = (0..20)
        .map(|_| {
            let all_asked = all_asked.clone();
            Mock::mcp(move |request| live_echo(request).after(&all_asked))
        })
        .collect();
    let site = backends.iter().enumerate().fold(Site::new(), |site, (n, backend)| {
        site.backend(&format!("/b{n}"), backend).tool(&format!("echo{n}"), &format!("/b{n}"), "echo")
    });
    let gateway = site.router("mcp_list_timeout 5m;").start().await;
    let alice = gateway.session("alice").await;

    let (response, ()) = tokio::join!(alice.list_tools(), async {
        for backend in &backends {
            backend.wait_for("tools/list", 1).await;
        }
        all_asked.open();
    });

    assert_eq!(response.listed("tools", "description"), ["live"; 20]);
}

#[tokio::test]
async fn a_refusing_backend_is_listed_from_the_mapping_and_named_with_the_reason() {
    let refusals: [(&str, Script); 5] = [
        ("401", |_| Reply::status(401)),
        ("500", |_| Reply::status(500)),
        ("-32001", |request| request.error(200, -32001, "not today")),
        ("", |request| request.result(json!({"tools": "none"}))),
        ("", |_| Reply::body(200, "text/html", "<html>")),
    ];
    let (broken, healthy) = (Mock::mcp(live_echo), Mock::mcp(live_echo));
    let schema = json!({"type": "object", "properties": {"q": {"type": "string"}}, "required": []});
    let mapped =
        Tool::new("a_echo", "/a", "echo").with("description", "mapped").with("inputSchema", schema.clone());
    let site = Site::new().backend("/a", &broken).backend("/b", &healthy).entry(mapped);
    let gateway = site.tool("b_echo", "/b", "echo").start().await;

    for (reason, refusal) in refusals {
        gateway.expect_log(&format!("{}*/_vs_backend_a*{reason}", line::FAULT));
        broken.intercept_method("tools/list", refusal);

        let response = gateway.session("alice").await.list_tools().await;

        let tools = response.result()["tools"].take();
        assert_eq!(tools[0], json!({"name": "a_echo", "description": "mapped", "inputSchema": schema}));
        assert_eq!(tools[1]["description"], "live");
        let [(backend, why)] = &unavailable(&response)[..] else { panic!("{response:?}") };
        assert!(backend == "/_vs_backend_a" && !why.is_empty() && why.contains(reason), "{response:?}");
    }
}

#[tokio::test]
async fn a_silent_backend_is_given_up_at_the_deadline() {
    for silent_at in ["initialize", "notifications/initialized", "tools/list"] {
        let (silent, healthy) = (Mock::mcp(live_echo), Mock::mcp(live_echo));
        silent.intercept_method(silent_at, |_| Reply::raw().hang());
        let gateway = two_echoes(&silent, &healthy).router("mcp_list_timeout 2s; mcp_subrequest_timeout 5m;");
        let gateway = gateway.start().await;
        gateway.expect_log(&format!("{}*/_vs_backend_a", line::FAULT));
        let alice = gateway.session("alice").await;

        let response = alice.list_tools().await;

        assert_eq!(response.listed("tools", "name"), ["a_echo", "b_echo"]);
        assert_eq!(response.result()["tools"][1]["description"], "live");
        assert_eq!(unavailable(&response)[0].0, "/_vs_backend_a");
        eventually("the router to hang up", async || silent.last(silent_at).was_abandoned()).await;

        silent.behave();
        assert_eq!(alice.list_tools().await.listed("tools", "description"), ["live", "live"]);
    }
}

#[tokio::test]
async fn a_list_made_while_a_backend_was_down_is_not_kept() {
    let (flaky, healthy) = (Mock::mcp(live_echo), Mock::mcp(live_echo));
    let gateway = two_echoes(&flaky, &healthy).start().await;
    gateway.expect_log(&format!("{}*/_vs_backend_a", line::FAULT));
    gateway.allow_log(line::UPSTREAM);
    let alice = gateway.session("alice").await;

    flaky.stop().await;
    let response = alice.list_tools().await;
    assert_eq!(response.listed("tools", "name"), ["a_echo", "b_echo"]);
    assert_eq!(unavailable(&response).len(), 1);

    flaky.resume();
    let response = alice.list_tools().await;
    assert_eq!(response.listed("tools", "description"), ["live", "live"]);
    assert_eq!(unavailable(&response), []);
}

#[tokio::test]
async fn a_list_is_cached_for_its_caller_alone() {
    let backend = Mock::mcp(|request| {
        request.result(json!({"tools": [{"name": "echo", "title": request.header("X-User")}]}))
    });
    let gateway = Site::new().backend("/a", &backend).tool("echo", "/a", "echo").start().await;
    let (alice, bob) = (gateway.session("alice").await, gateway.session("bob").await);

    for _ in 0..3 {
        assert_eq!(alice.list_tools().await.listed("tools", "title"), ["alice"]);
        assert_eq!(bob.list_tools().await.listed("tools", "title"), ["bob"]);
    }

    assert_eq!(backend.count("tools/list"), 2);
}

#[tokio::test]
async fn a_cached_list_answers_with_each_requests_own_id() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    let alice = gateway.session("alice").await;

    for id in [json!(1), json!("a much longer id"), json!(2)] {
        let answer = alice.send(&json!({"jsonrpc": "2.0", "id": id, "method": "tools/list"})).await.answer();
        assert_eq!(answer["id"], id);
    }
}

#[tokio::test]
async fn a_cached_list_lasts_no_longer_than_mcp_list_cache() {
    for (setting, lifetime) in [("off", Duration::ZERO), ("200ms", Duration::from_millis(300))] {
        let backend = Backend::stateful("a");
        let gateway = Site::over(&backend).router(&format!("mcp_list_cache {setting};")).start().await;
        let alice = gateway.session("alice").await;

        alice.list_tools().await.result();
        tokio::time::sleep(lifetime).await;
        alice.list_tools().await.result();

        assert_eq!(backend.count("tools/list"), 2, "with {setting}");
    }
}

#[tokio::test]
async fn a_list_past_the_size_limit_counts_as_unavailable() {
    let huge = listing(json!([{"name": "echo", "description": "x".repeat(200_000)}]));
    let healthy = Mock::mcp(live_echo);
    let gateway = two_echoes(&huge, &healthy).router("mcp_max_message_size 100k;").start().await;
    gateway.expect_log(&format!("{}*/_vs_backend_a", line::FAULT));

    let response = gateway.session("alice").await.list_tools().await;

    assert_eq!(response.listed("tools", "name"), ["a_echo", "b_echo"]);
    assert_eq!(unavailable(&response)[0].0, "/_vs_backend_a");
}

#[tokio::test]
async fn the_cache_has_a_bound_however_many_sessions_list() {
    const MEGABYTE: usize = 1 << 20;
    let tools = json!({"tools": [{"name": "echo", "description": "x".repeat(MEGABYTE)}]}).to_string();
    let backend = Mock::mcp(move |request| request.result(&tools));
    let gateway = Site::over(&backend).router("mcp_list_cache 1h;").start().await;
    let before = gateway.peak_memory();

    for _ in 0..300 {
        assert!(gateway.session("alice").await.list_tools().await.body.len() > MEGABYTE);
    }

    let growth = gateway.peak_memory().saturating_sub(before);
    assert!(growth < 150 * MEGABYTE || !gateway.memory_is_measurable(), "the worker grew by {growth} bytes");
}
