//! Mapping files: edited in place under a running nginx, sometimes badly.

use std::mem;
use std::time::{Duration, Instant};

use mcp_router_tests::{
    Backend, Client, Gate, Gateway, Mapping, Mock, Reply, Site, Tool, eventually, line, stretched,
};
use serde_json::json;

/// The time within which an edit is promised to apply. These tests sleep, since it is the time that they test.
async fn let_an_edit_apply() {
    // In steps, so that a pause of the whole machine uses up only one.
    for _ in 0..10 {
        tokio::time::sleep(stretched(Duration::from_millis(100))).await;
    }
}

async fn assert_every_worker_lists(gateway: &Gateway, client: &Client, tools: &[&str]) {
    for client in gateway.at_each_worker(client) {
        assert_eq!(client.tool_names().await, tools);
    }
}

#[tokio::test]
async fn an_edit_applies_within_a_second_in_every_worker() {
    let backend = Backend::stateful("a");
    let gateway = Site::new().backend("/a", &backend).tool("old", "/a", "whoami").workers(3).start().await;
    gateway.expect_log(line::REFUSAL);
    let alice = gateway.session("alice").await;
    assert_every_worker_lists(&gateway, &alice, &["old"]).await;

    // The file keeps its size, and may keep its time to the second.
    gateway.write_mapping("dev", &Mapping::new().tool("new", "/a", "whoami"));
    let_an_edit_apply().await;

    assert_eq!(alice.run("new").await.text(), "a");
    alice.run("old").await.assert_error(200, -32602);
    assert_every_worker_lists(&gateway, &alice, &["new"]).await;
    assert_eq!(backend.count("initialize"), 1, "the edit cost the backend's session");
}

#[tokio::test]
async fn a_scope_that_an_edit_adds_is_enforced() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    gateway.expect_log(line::REFUSAL);
    let alice = gateway.session("alice").await;
    alice.run("echo").await.text();

    let guarded = Tool::new("echo", "/main", "echo").with("required_scopes", ["admin"]);
    gateway.write_mapping("dev", &Mapping::new().entry(guarded));
    let_an_edit_apply().await;

    alice.run("echo").await.assert_error(200, -32603);
}

#[tokio::test]
async fn a_broken_file_leaves_the_last_good_table_and_one_log_line() {
    let backend = Backend::stateful("a");
    let gateway = Site::new().backend("/a", &backend).tool("good", "/a", "whoami").workers(2).start().await;
    let complaint = format!("{}*dev.json*line", line::FAULT);
    gateway.expect_log(&complaint);
    let alice = gateway.session("alice").await;
    assert_every_worker_lists(&gateway, &alice, &["good"]).await;
    let next = Mapping::new().tool("better", "/a", "whoami").to_string();

    gateway.write(&Mapping::path("dev"), &next[..next.len() / 2]);
    for _ in 0..2 {
        let_an_edit_apply().await;
        assert_every_worker_lists(&gateway, &alice, &["good"]).await;
    }
    assert_eq!(alice.run("good").await.text(), "a");
    assert_eq!(gateway.log_lines(&complaint).len(), 1, "{}", gateway.log());

    gateway.write(&Mapping::path("dev"), next);
    let_an_edit_apply().await;
    assert_every_worker_lists(&gateway, &alice, &["better"]).await;
}

#[tokio::test]
async fn a_file_that_is_caught_in_a_write_is_not_reported() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    let complaint = format!("{}*dev.json", line::FAULT);
    gateway.allow_log(&complaint);
    let (next, mut stalls) = (Mapping::new().tool("next", "/main", "whoami").to_string(), 0);

    let mut written = Instant::now();
    for length in (0..next.len()).step_by(next.len() / 30).chain([next.len()]) {
        tokio::time::sleep(Duration::from_millis(30)).await;
        let began = Instant::now();
        gateway.write(&Mapping::path("dev"), &next[..length]);
        // A writer that the machine holds up does leave a broken file.
        stalls += usize::from(mem::replace(&mut written, began).elapsed() > Duration::from_millis(100));
    }

    let alice = gateway.session("alice").await;
    eventually("the whole file", async || alice.tool_names().await == ["next"]).await;
    assert!(gateway.log_lines(&complaint).len() <= stalls, "{}", gateway.log());
}

#[tokio::test]
async fn an_edit_that_could_not_be_read_applies_once_it_can() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    let alice = gateway.session("alice").await;

    gateway
        .without_descriptors(async {
            gateway.write_mapping("dev", &Mapping::new().tool("next", "/main", "whoami"));
            gateway.wait_for_log(&format!("{}*dev.json*Too many open files", line::FAULT)).await;
        })
        .await;

    eventually("the edit", async || alice.tool_names().await == ["next"]).await;
}

#[tokio::test]
async fn an_empty_or_misshapen_file_is_broken_too() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;
    let complaint = format!("{}*dev.json", line::FAULT);
    gateway.expect_log(&complaint);
    let alice = gateway.session("alice").await;
    alice.run("whoami").await.text();

    for text in ["", "[]", r#"{"tools": 7}"#] {
        let complaints = gateway.log_lines(&complaint).len();
        gateway.write(&Mapping::path("dev"), text);
        eventually(&format!("a complaint about {text:?}"), async || {
            assert_eq!(alice.run("whoami").await.text(), "a");
            gateway.log_lines(&complaint).len() > complaints
        })
        .await;
    }
}

#[tokio::test]
async fn a_file_that_appears_later_is_found() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).virtual_server("late", None).start().await;
    gateway.expect_log(&format!("{}*late.json", line::FAULT));
    let alice = gateway.client("alice").at(gateway.endpoint("late"));
    let mut first_refusal = alice.initialize().await;
    if first_refusal.status == 200 {
        first_refusal = alice.connect().await.list_tools().await;
    }
    first_refusal.assert_refused(500);

    gateway.write_mapping("late", &Mapping::new().tool("name", "/main", "whoami"));
    let_an_edit_apply().await;

    assert_eq!(alice.connect().await.run("name").await.text(), "a");
}

#[tokio::test]
async fn a_mapping_can_name_a_backend_before_the_reload_that_brings_it() {
    let (old, new) = (Backend::stateful("old"), Backend::stateful("new"));
    let mut gateway = Site::over(&old).tool("newcomer", "/new", "whoami").start().await;
    gateway.expect_log(&format!("{}*/_vs_backend_new", line::FAULT));
    let alice = gateway.session("alice").await;
    alice.run("newcomer").await.assert_error(200, -32603);
    assert_eq!(alice.run("whoami").await.text(), "old");

    gateway.regenerate(|site| site.backend("/new", &new)).await;

    assert_eq!(alice.run("newcomer").await.text(), "new");
}

#[tokio::test]
async fn values_can_be_null() {
    let backend = Backend::stateful("a");
    let nulls = ["description", "inputSchema", "backend_version", "required_scopes", "original_name"];
    let tool =
        nulls.iter().fold(Tool::new("whoami", "/a", ""), |tool, member| tool.with(member, json!(null)));
    let mut mapping = Mapping::new().entry(tool).json();
    mapping["server_name"] = json!(null);
    mapping["required_scopes"] = json!(null);
    mapping["a_later_addition"] = json!({"of": ["the registry"]});
    let site = Site::new().backend("/a", &backend).virtual_server("nulls", None);
    let gateway =
        site.configure(|config| config.file(&Mapping::path("nulls"), mapping.to_string())).start().await;

    let alice = gateway.client("alice").at(gateway.endpoint("nulls")).connect().await;

    assert_eq!(alice.list_tools().await.listed("tools", "description"), ["whoami of a"]);
    assert_eq!(alice.run("whoami").await.text(), "a");
}

#[tokio::test]
async fn mcp_mappings_names_another_folder() {
    let backend = Backend::stateful("a");
    let elsewhere = Mapping::new().tool("elsewhere", "/main", "whoami").to_string();
    let site = Site::over(&backend).http("mcp_mappings tables;");
    let gateway = site.configure(|config| config.file("tables/dev.json", elsewhere)).start().await;

    assert_eq!(gateway.session("alice").await.tool_names().await, ["elsewhere"]);
}

#[tokio::test]
async fn each_of_500_tools_is_routed() {
    let backend = Mock::mcp(|request| request.text_result(&request.json()["params"]["name"].to_string()));
    let site =
        (0..500).fold(Site::new(), |site, n| site.tool(&format!("alias_{n}"), "/a", &format!("tool_{n}")));
    let gateway = site.backend("/a", &backend).start().await;
    let alice = gateway.session("alice").await;

    for n in 0..500 {
        assert_eq!(alice.run(&format!("alias_{n}")).await.text(), format!("\"tool_{n}\""));
    }
}

#[tokio::test]
async fn virtual_servers_over_one_backend_keep_their_own_tools_and_sessions() {
    let backend = Backend::stateful("a");
    let site = Site::new().backend("/a", &backend).tool("dev_count", "/a", "count");
    let gateway =
        site.virtual_server("ops", Some(Mapping::new().tool("ops_count", "/a", "count"))).start().await;
    gateway.expect_log(line::REFUSAL);
    let dev = gateway.session("alice").await;
    let ops = gateway.client("alice").at(gateway.endpoint("ops")).connect().await;

    assert_eq!(dev.tool_names().await, ["dev_count"]);
    assert_eq!(ops.tool_names().await, ["ops_count"]);
    assert_eq!(dev.run("dev_count").await.text(), "a:1");
    assert_eq!(ops.run("ops_count").await.text(), "a:1");
    ops.run("dev_count").await.assert_error(200, -32602);
    dev.at(gateway.endpoint("ops")).run("ops_count").await.assert_refused(404);
}

#[tokio::test]
async fn a_name_past_64_characters_is_served_with_a_warning_that_names_it() {
    let name = "long_".repeat(13);
    let backend = Backend::stateful("a");
    let gateway = Site::new().backend("/a", &backend).tool(&name, "/a", "whoami").start().await;
    gateway.expect_log(&format!("[warn]*mcp_router: *{name}"));
    let alice = gateway.session("alice").await;

    assert_eq!(alice.tool_names().await, [name.as_str()]);
    assert_eq!(alice.run(&name).await.text(), "a");
}

#[tokio::test]
async fn an_edit_during_a_call_cannot_send_a_credential_to_another_backend() {
    let (old, new) = (Backend::stateful("old"), Backend::stateful("new"));
    let gateway = Site::new().brokered("/old", &old).brokered("/new", &new).tool("name", "/old", "whoami");
    let gateway = gateway.start().await;
    gateway.registry.connect("alice", "/old", "for-old");
    gateway.registry.connect("alice", "/new", "for-new");
    let alice = gateway.session("alice").await;
    let vended = Gate::new();
    let gate = vended.clone();
    let mut first = true;
    gateway.registry.vend.intercept(move |_| {
        mem::take(&mut first).then(|| Reply::json(200, json!({"access_token": "for-old"})).after(&gate))
    });

    let (before, ()) = tokio::join!(alice.run("name"), async {
        gateway.registry.vend.wait_for("", 1).await;
        gateway.write_mapping("dev", &Mapping::new().tool("name", "/new", "whoami"));
        let_an_edit_apply().await;
        assert_eq!(alice.run("name").await.text(), "new");
        vended.open();
    });

    assert_eq!(before.text(), "old");
    assert!(new.requests().iter().all(|request| !request.contains("for-old")));
}

#[tokio::test]
async fn a_prefix_that_takes_a_name_past_64_characters_gets_a_warning_too() {
    let prefix = "p".repeat(60);
    let backend = Backend::stateful("a");
    let gateway =
        Site::over(&backend).router(&format!("mcp_import /_vs_backend_main prefix={prefix};")).start().await;
    gateway.expect_log(&format!("[warn]*mcp_router: *{prefix}whoami"));
    gateway.allow_log(&format!("[warn]*mcp_router: *{prefix}"));

    let names = gateway.session("alice").await.tool_names().await;

    assert!(names.contains(&format!("{prefix}whoami")), "{names:?}");
    assert!(gateway.log_lines(&format!("{prefix}echo")).is_empty(), "64 characters are allowed");
}
