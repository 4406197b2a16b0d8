//! Resources, templates, prompts and completion, across backends.

use mcp_router_tests::{Backend, Client, Egress, Gateway, Location, Mock, Reply, Request, Site, line};
use serde_json::{Value, json};

/// The backends `/a` and `/b` behind one virtual server, and a session that may use every method.
async fn serve(a: &Mock, b: &Mock) -> (Gateway, Client) {
    let site = Site::new().backend("/a", a).backend("/b", b);
    let gateway = site.tool("a_echo", "/a", "echo").tool("b_echo", "/b", "echo").start().await;
    gateway.allow_log("[warn]*mcp_router: *collides");
    gateway.registry.grant_all_methods("alice");
    let alice = gateway.session("alice").await;
    (gateway, alice)
}

async fn read(client: &Client, uri: &str) -> Value {
    client.request("resources/read", json!({"uri": uri})).await.result()["contents"][0].take()
}

async fn prompt_text(client: &Client, name: &str) -> Value {
    client.request("prompts/get", json!({"name": name})).await.result()["messages"][0]["content"]["text"]
        .take()
}

async fn complete(client: &Client, reference: Value) -> Value {
    let params = json!({"ref": reference, "argument": {"name": "topic", "value": ""}});
    client.request("completion/complete", params).await.result()["completion"]["values"].take()
}

#[tokio::test]
async fn every_listed_resource_is_read_from_its_backend_under_the_uri_that_was_listed() {
    let (a, b) = (Backend::stateful("a"), Backend::stateless("b"));
    let (_gateway, alice) = serve(&a, &b).await;

    let uris = alice.request("resources/list", json!({})).await.listed("resources", "uri");

    assert_eq!(uris, ["note://a/readme", "a+note://shared", "note://b/readme", "b+note://shared"]);
    let texts =
        ["note://a/readme from a", "note://shared from a", "note://b/readme from b", "note://shared from b"];
    for (uri, text) in uris.iter().zip(texts) {
        assert_eq!(read(&alice, uri).await, json!({"uri": uri, "text": text}));
    }
}

#[tokio::test]
async fn a_resource_and_a_prompt_can_be_used_without_a_list_first() {
    let (a, b) = (Backend::stateful("a"), Backend::stateful("b"));
    let (_gateway, alice) = serve(&a, &b).await;

    assert_eq!(read(&alice, "note://b/readme").await["text"], "note://b/readme from b");
    assert_eq!(prompt_text(&alice, "b_intro").await, "b_intro from b");
    assert_eq!((a.count("resources/read"), a.count("prompts/get")), (0, 0));
}

#[tokio::test]
async fn a_uri_that_fits_a_template_goes_to_that_templates_backend() {
    let (a, b) = (Backend::stateful("a"), Backend::stateful("b"));
    let (_gateway, alice) = serve(&a, &b).await;

    let templates = alice.request("resources/templates/list", json!({})).await;

    assert_eq!(
        templates.listed("resourceTemplates", "uriTemplate"),
        ["note://a/pages/{page}", "note://b/pages/{page}"]
    );
    assert_eq!(read(&alice, "note://b/pages/caf%C3%A9").await["text"], "note://b/pages/caf%C3%A9 from b");
    assert_eq!(a.count("resources/read"), 0);
}

#[tokio::test]
async fn one_template_on_two_backends_stays_reachable_on_both() {
    let (a, b) = (Backend::stateful("twin"), Backend::stateful("twin"));
    let (_gateway, alice) = serve(&a, &b).await;

    let templates = alice.request("resources/templates/list", json!({})).await;

    for (template, backend) in templates.listed("resourceTemplates", "uriTemplate").iter().zip([&a, &b]) {
        let uri = template.replace("{page}", "7");
        assert_eq!(read(&alice, &uri).await["uri"], uri);
        assert_eq!(backend.last("resources/read").json()["params"]["uri"], "note://twin/pages/7");
    }
    assert_eq!((a.count("resources/read"), b.count("resources/read")), (1, 1));
}

#[tokio::test]
async fn one_prompt_name_on_two_backends_stays_reachable_on_both() {
    let (a, b) = (Backend::stateful("a"), Backend::stateless("b"));
    let (gateway, alice) = serve(&a, &b).await;
    gateway.expect_log("[warn]*mcp_router: *greet*a_greet");

    let response = alice.request("prompts/list", json!({})).await;

    let names = response.listed("prompts", "name");
    assert_eq!(names, ["a_intro", "a_greet", "b_intro", "b_greet"]);
    assert_eq!(response.result()["prompts"][1]["arguments"], json!([{"name": "topic"}]));
    for (name, text) in names.iter().zip(["a_intro from a", "greet from a", "b_intro from b", "greet from b"])
    {
        assert_eq!(prompt_text(&alice, name).await, text);
    }
}

#[tokio::test]
async fn a_name_that_two_backends_claim_is_not_given_to_either() {
    let (a, b) = (Backend::stateful("a"), Backend::stateful("b"));
    let (gateway, alice) = serve(&a, &b).await;
    gateway.expect_log(line::REFUSAL);

    let prompt = alice.request("prompts/get", json!({"name": "greet"})).await.assert_refused(200);
    let resource = alice.request("resources/read", json!({"uri": "note://shared"})).await.assert_refused(200);

    assert!(prompt.contains("a_greet") && prompt.contains("b_greet"), "{prompt}");
    assert!(resource.contains("a+note://shared") && resource.contains("b+note://shared"), "{resource}");
}

#[tokio::test]
async fn what_no_backend_has_gets_the_specifications_error() {
    let (a, b) = (Backend::stateful("a"), Backend::stateful("b"));
    let (gateway, alice) = serve(&a, &b).await;
    gateway.expect_log(line::REFUSAL);

    alice.request("resources/read", json!({"uri": "note://c/readme"})).await.assert_error(200, -32002);
    alice.request("prompts/get", json!({"name": "missing"})).await.assert_error(200, -32602);
}

#[tokio::test]
async fn a_prompts_arguments_reach_its_backend() {
    let (a, b) = (Backend::stateful("a"), Backend::stateful("b"));
    let (_gateway, alice) = serve(&a, &b).await;

    alice.request("prompts/get", json!({"name": "b_greet", "arguments": {"topic": "é"}})).await.result();

    assert_eq!(b.last("prompts/get").json()["params"], json!({"name": "greet", "arguments": {"topic": "é"}}));
}

#[tokio::test]
async fn completion_goes_to_the_owner_of_the_prompt_or_template() {
    let (a, b) = (Backend::stateful("a"), Backend::stateful("b"));
    let (_gateway, alice) = serve(&a, &b).await;

    assert_eq!(
        complete(&alice, json!({"type": "ref/resource", "uri": "note://a/pages/{page}"})).await,
        json!(["a"])
    );
    assert_eq!(complete(&alice, json!({"type": "ref/prompt", "name": "b_greet"})).await, json!(["b"]));
    assert_eq!(b.last("completion/complete").json()["params"]["ref"]["name"], "greet");
}

#[tokio::test]
async fn a_backend_without_resources_or_prompts_is_not_a_fault() {
    let tools_only = Mock::mcp(|request| request.error(200, -32601, "Method not found"));
    let b = Backend::stateful("b");
    let (_gateway, alice) = serve(&tools_only, &b).await;

    for (method, list, count) in [("resources/list", "resources", 2), ("prompts/list", "prompts", 2)] {
        let response = alice.request(method, json!({})).await;
        assert_eq!(response.listed(list, "name").len(), count);
        assert_eq!(response.result()["_meta"]["mcp-router/unavailable"], json!(null));
    }
}

#[tokio::test]
async fn a_dead_backend_costs_the_others_resources_nothing() {
    let (a, b) = (Backend::stateful("a"), Backend::stateful("b"));
    a.intercept(|_| Some(Reply::status(503)));
    let (gateway, alice) = serve(&a, &b).await;
    gateway.expect_log(&format!("{}*/_vs_backend_a", line::FAULT));

    let response = alice.request("resources/list", json!({})).await;

    assert_eq!(response.listed("resources", "name"), ["readme", "shared"]);
    assert_eq!(response.result()["_meta"]["mcp-router/unavailable"][0]["backend"], "/_vs_backend_a");
    assert_eq!(read(&alice, "note://b/readme").await["text"], "note://b/readme from b");
}

#[tokio::test]
async fn reads_prompts_and_completion_carry_the_callers_credential() {
    let backend = Backend::stateful("a");
    let gateway = Site::at(Location::new("/a", &backend.url()).egress(Egress::OAuth)).start().await;
    gateway.registry.grant_all_methods("alice");
    gateway.registry.connect("alice", "/a", "s3cret");
    let alice = gateway.session("alice").await;

    read(&alice, "note://shared").await;
    prompt_text(&alice, "greet").await;
    complete(&alice, json!({"type": "ref/prompt", "name": "greet"})).await;

    assert!(
        backend.requests().iter().all(|request| request.header("Authorization") == Some("Bearer s3cret"))
    );
}

#[tokio::test]
async fn a_large_resource_comes_back_under_the_uri_that_was_listed() {
    let large = || {
        Mock::mcp(|request| match request.rpc_method().as_str() {
            "resources/read" => {
                request.result(json!({"contents": [{"text": "x".repeat(300_000), "uri": "file:///big"}]}))
            }
            _ => request.result(
                json!({"resources": [{"uri": "file:///big", "name": "big"}], "resourceTemplates": []}),
            ),
        })
    };
    let (a, b) = (large(), large());
    let (_gateway, alice) = serve(&a, &b).await;

    let contents = read(&alice, "b+file:///big").await;

    assert_eq!(contents["uri"], "b+file:///big");
    assert_eq!(contents["text"].as_str().unwrap().len(), 300_000);
}

#[tokio::test]
async fn a_label_that_was_listed_keeps_working_while_the_other_backend_is_down() {
    let (a, b) = (Backend::stateful("a"), Backend::stateful("b"));
    let (gateway, alice) = serve(&a, &b).await;
    gateway.allow_log(line::FAULT);
    alice.request("prompts/list", json!({})).await.result();

    a.intercept(|_| Some(Reply::status(503)));
    // A new worker has no list of its own, as when the cached one has expired.
    gateway.reload().await;

    assert_eq!(prompt_text(&alice, "b_greet").await, "greet from b");
    assert_eq!(read(&alice, "b+note://shared").await["text"], "note://shared from b");
}

#[tokio::test]
async fn a_read_without_a_credential_is_an_error_with_the_link() {
    let backend = Backend::stateful("a");
    let gateway = Site::at(Location::new("/a", &backend.url()).egress(Egress::OAuth)).start().await;
    gateway.allow_log(line::REFUSAL);
    gateway.registry.grant_all_methods("alice");
    let alice = gateway.session("alice").await;

    for (method, params) in
        [("resources/read", json!({"uri": "note://shared"})), ("prompts/get", json!({"name": "greet"}))]
    {
        let message = alice.request(method, params).await.assert_refused(200);
        assert!(message.contains(Egress::CONNECT_URL), "{message}");
    }
    assert_eq!(backend.accepted_connections(), 0);
}

fn any_note(request: &Request) -> Reply {
    request.result(json!({"resourceTemplates": [{"uriTemplate": "note://{+path}", "name": "any"}]}))
}

#[tokio::test]
async fn a_backend_whose_lists_fail_loses_no_uri_to_anothers_template() {
    let (a, b) = (Backend::stateful("a"), Backend::stateful("b"));
    b.intercept_method("resources/templates/list", any_note);
    let (gateway, earlier) = serve(&a, &b).await;
    gateway.expect_log(line::FAULT);
    gateway.expect_log("mcp_router: unknown resource*could not be asked");
    let uris = ["note://a/readme", "note://a/pages/7"];
    for uri in uris {
        read(&earlier, uri).await;
    }

    a.intercept(|request| request.rpc_method().ends_with("/list").then(|| Reply::status(503)));
    let alice = gateway.session("alice").await;
    for uri in uris {
        alice.request("resources/read", json!({"uri": uri})).await.assert_error(200, -32002);
    }
    a.behave();

    assert_eq!(read(&alice, uris[0]).await["text"], "note://a/readme from a");
    assert_eq!(b.count("resources/read"), 0);
}

#[tokio::test]
async fn one_users_list_at_a_brokered_backend_has_no_say_in_anothers_reads() {
    let (a, b) = (Backend::stateful("a"), Backend::stateful("b"));
    b.intercept(|request| match request.rpc_method().as_str() {
        "resources/templates/list" => Some(any_note(request)),
        "resources/read" => Some(request.result(json!({"contents": [{"text": "from b"}]}))),
        _ => None,
    });
    let site = Site::new().brokered("/a", &a).backend("/b", &b);
    let gateway = site.tool("a_echo", "/a", "echo").tool("b_echo", "/b", "echo").start().await;
    gateway.allow_log("[warn]*mcp_router: ");
    gateway.registry.connect("alice", "/a", "her-token");

    for (user, text) in [("alice", "note://a/readme from a"), ("bob", "from b")] {
        gateway.registry.grant_all_methods(user);
        assert_eq!(read(&gateway.session(user).await, "note://a/readme").await["text"], text);
    }
}
