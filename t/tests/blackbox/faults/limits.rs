//! Each limit: what is just within it works, and what is just past it gets a clear refusal. Memory is capped.

use futures_util::future::join_all;
use mcp_router_tests::{
    Backend, Client, Gateway, Mapping, Mock, Nginx, Reply, Response, Site, eventually, line,
};
use serde_json::{Map, Value, json};

use super::{MEGABYTE, echo, echoing, plain, tool, user};

async fn capped(site: Site) -> Gateway {
    let gateway = site.start().await;
    gateway.cap_memory(128 * MEGABYTE);
    gateway.expect_log("mcp_router: ");
    gateway
}

#[track_caller]
fn assert_refused_with(response: &Response, status: u16, cause: &str) {
    let message = response.assert_refused(status);
    assert!(message.contains(cause), "{message}");
}

/// Asserts that a list is whole, or else that its backend is missing for `cause`.
async fn assert_list(client: &Client, cause: Option<&str>) {
    let missing = client.list_tools().await.result()["_meta"]["mcp-router/unavailable"].take();
    match cause {
        None => assert!(missing.is_null(), "{missing}"),
        Some(cause) => assert!(missing.to_string().contains(cause), "no {cause} in {missing}"),
    }
}

#[tokio::test]
async fn json_nests_512_deep() {
    let backend = Mock::mcp(|request| request.text_result("ran"));
    let gateway =
        capped(Site::over(&backend).http("client_body_buffer_size 2m; client_max_body_size 2m;")).await;
    let alice = gateway.session("alice").await;

    for (open, close) in [("[", "]"), (r#"{"":"#, "}")] {
        // The message, its params and the arguments are three levels.
        let nested = |depth: usize| [open.repeat(depth - 3), "0".into(), close.repeat(depth - 3)].concat();
        let call = |depth| {
            let value = nested(depth);
            format!(
                r#"{{"id":1,"method":"tools/call","params":{{"name":"echo","arguments":{{"a":{value}}}}}}}"#
            )
        };
        assert_eq!(alice.post(call(512)).await.text(), "ran");
        for depth in [513, 200_000] {
            assert_refused_with(&alice.post(call(depth)).await, 400, "512");
        }
        for body in [nested(200_000), open.repeat(200_000), format!(r#"{{"id":{}}}"#, nested(200_000))] {
            alice.post(body).await.assert_refused(400);
        }
    }
    assert_eq!(backend.count("tools/call"), 2);
}

#[tokio::test]
async fn an_id_a_progress_token_and_a_name_take_1_kb_and_a_uri_8_kb() {
    let backend = Mock::mcp(|request| match request.rpc_method().as_str() {
        "resources/list" => request.result(json!({"resources": [{"name": "a", "uri": "u".repeat(8192)}]})),
        "resources/read" => request.result(json!({"contents": []})),
        _ => echo(request),
    });
    // Escaped for /validate, these take three times their size.
    let name = "é".repeat(512);
    let gateway = capped(Site::over(&backend).tool(&name, "/main", "echo")).await;
    gateway.registry.grant_all_methods("alice");
    let alice = gateway.session("alice").await;
    let call = |id: &str, name: &str| json!({"id": id, "method": "tools/call", "params": {"name": name}});
    let read = async |length| alice.request("resources/read", json!({"uri": "u".repeat(length)})).await;
    let follow = async |length| {
        alice
            .request("tools/call", json!({"name": "echo", "_meta": {"progressToken": "t".repeat(length)}}))
            .await
    };

    // An id's quotes count.
    alice.send(&call(&"é".repeat(511), &name)).await.result();
    read(8192).await.result();
    follow(1022).await.result();

    assert_refused_with(&alice.send(&call(&"i".repeat(1023), "echo")).await, 400, "1024");
    assert_refused_with(&alice.send(&call("1", &format!("{name}x"))).await, 400, "1024");
    assert_refused_with(&alice.request(&"m".repeat(1025), json!({})).await, 400, "1024");
    assert_refused_with(&follow(1025).await, 400, "1024");
    assert_refused_with(&read(8193).await, 400, "8192");
}

#[tokio::test]
async fn params_have_256_members_and_arguments_any_number() {
    let backend = echoing();
    let gateway = capped(Site::over(&backend).http("client_body_buffer_size 1m;")).await;
    let alice = gateway.session("alice").await;
    let members =
        |count| Value::Object((0..count).map(|n| (format!("k{n}"), json!(0))).collect::<Map<_, _>>());
    let call = async |count: usize| {
        let mut params = members(count - 1);
        params["name"] = "echo".into();
        alice.request("tools/call", params).await
    };

    call(256).await.result();
    alice.call("echo", members(10_000)).await.result();

    for count in [257, 50_000] {
        assert_refused_with(&call(count).await, 400, "256");
    }
}

#[tokio::test]
async fn an_event_that_is_no_result_takes_16_mb() {
    let backend = Mock::mcp(|request| {
        let data = "x".repeat(request.json()["params"]["arguments"]["size"].as_u64().unwrap() as usize);
        let event =
            format!(r#"{{"jsonrpc":"2.0","method":"notifications/other","params":{{"data":"{data}"}}}}"#);
        Reply::events().event(event).event(request.answer("{}"))
    });
    let gateway = capped(Site::over(&backend)).await;
    // This client has the event read and dropped, which spares the test from parsing it.
    let alice = gateway.session("alice").await.with_header("Accept", "application/json");

    alice.call("echo", json!({"size": 16 * MEGABYTE - 100})).await.result();

    let response = alice.call("echo", json!({"size": 17 * MEGABYTE})).await;
    assert_refused_with(&response, 200, "mcp_max_message_size");
}

/// Has `backend` list `pages` pages, each with one tool and `size` bytes of padding.
fn paginate(backend: &Mock, pages: u64, size: usize) {
    backend.intercept_method("tools/list", move |request| {
        let page = request.json()["params"]["cursor"].as_str().map_or(1, |cursor| cursor.parse().unwrap());
        let (tool, padding) = (tool(&format!("tool{page}")), "x".repeat(size));
        let next = json!((page < pages).then(|| (page + 1).to_string()));
        request.result(format!(r#"{{"tools":[{tool}],"nextCursor":{next},"padding":"{padding}"}}"#))
    });
}

#[tokio::test]
async fn a_list_has_100_pages_and_16_mb_in_all() {
    let backend = echoing();
    let gateway = capped(Site::over(&backend).router("mcp_list_cache off; mcp_list_timeout 1h;")).await;
    let alice = gateway.session("alice").await;

    for (pages, size, cause) in [
        (100, 0, None),
        (101, 0, Some("100 pages")),
        (16, MEGABYTE - 1000, None),
        (16, MEGABYTE, Some("mcp_max_message_size")),
    ] {
        paginate(&backend, pages, size);
        assert_list(&alice, cause).await;
    }
}

#[tokio::test]
async fn a_list_has_50_000_items_and_a_cursor_8_kb() {
    let backend = echoing();
    let gateway = capped(Site::over(&backend).router("mcp_list_cache off; mcp_list_timeout 1h;")).await;
    let alice = gateway.session("alice").await;

    // A cursor's quotes count.
    for (items, cursor, cause) in
        [(50_000, 1, None), (50_001, 1, Some("50000")), (1, 8190, None), (1, 8193, Some("8192"))]
    {
        let tools: Vec<_> = (0..items).map(|number| format!(r#"{{"name":"t{number}"}}"#)).collect();
        let page = format!(r#"{{"tools":[{}],"nextCursor":"{}"}}"#, tools.join(","), "c".repeat(cursor));
        backend.intercept_method("tools/list", move |request| {
            request.result(if request.text().contains("cursor") { r#"{"tools":[]}"# } else { &page })
        });
        assert_list(&alice, cause).await;
    }
}

#[tokio::test]
async fn a_tool_mirrors_32_arguments() {
    let backend = Backend::modern("a");
    backend.intercept_method("tools/list", |request| {
        let argument = |n| (format!("p{n}"), json!({"type": "string", "x-mcp-header": format!("h{n}")}));
        let tools = [32, 33].map(|count| {
            let properties: Map<_, _> = (0..count).map(argument).collect();
            json!({"name": count.to_string(), "inputSchema": {"type": "object", "properties": properties}})
        });
        request.result(json!({"tools": tools}))
    });
    let nginx = Nginx::start(plain(&backend, "")).await;
    nginx.expect_log("mcp_router: *33*x-mcp-header");

    assert_eq!(user(&nginx, 0).stateless().tool_names().await, ["a_32"]);
}

#[tokio::test]
async fn a_server_has_256_backends() {
    let backend = echoing();
    let mapping = |count| {
        (0..count).fold(Mapping::new(), |all, n| all.tool(&format!("t{n}"), &format!("/b{n}"), "echo"))
    };
    let site = (0..257).fold(Site::new(), |site, n| site.backend(&format!("/b{n}"), &backend));
    let site = site.mapping(mapping(256)).virtual_server("past", Some(mapping(257)));
    let gateway = capped(site.router("mcp_list_timeout 1h; mcp_subrequest_timeout 1h;")).await;
    gateway.expect_log("past.json*256 backends");

    assert_list(&gateway.session("alice").await, None).await;
    assert_eq!(backend.count("tools/list"), 256);

    gateway.client("alice").at(gateway.endpoint("past")).stateless().list_tools().await.assert_refused(500);
}

#[tokio::test]
async fn a_mapping_takes_32_mb() {
    let backend = echoing();
    let site = [("within", 32 * MEGABYTE), ("past", 32 * MEGABYTE + 1)].into_iter().fold(
        Site::over(&backend),
        |site, (id, size)| {
            let text = Mapping::new().tool("echo", "/main", "echo").to_string();
            let file = " ".repeat(size - text.len()) + &text;
            site.virtual_server(id, None).configure(|config| config.file(&Mapping::path(id), file))
        },
    );
    let gateway = capped(site).await;
    gateway.expect_log("past.json*larger");
    let call = async |id| gateway.client("alice").at(gateway.endpoint(id)).stateless().run("echo").await;

    eventually("the mapping to load", async || call("within").await.status == 200).await;

    call("past").await.assert_refused(500);
}

#[tokio::test]
async fn a_session_keeps_6000_bytes_of_its_client() {
    let backend = echoing();
    let gateway = capped(Site::over(&backend)).await;
    let client =
        |size| gateway.client("alice").with_capabilities(json!({"experimental": {"a": "x".repeat(size)}}));

    assert_eq!(client(5800).connect().await.run("echo").await.text(), "{}");

    assert_refused_with(&client(6000).initialize().await, 400, "6000");
}

#[tokio::test]
async fn a_vend_answers_in_64_kb() {
    let backend = echoing();
    let gateway = capped(Site::new().brokered("/a", &backend).tool("echo", "/a", "echo")).await;
    let alice = gateway.session("alice").await;
    let call = async |size| {
        gateway.registry.connect("alice", "/a", &"c".repeat(size));
        alice.run("echo").await
    };

    call(65_000).await.result();
    assert_eq!(backend.last("tools/call").header("Authorization").unwrap().len(), "Bearer ".len() + 65_000);

    assert_refused_with(&call(65_536).await, 503, "vend");
}

#[tokio::test]
async fn mcp_max_sessions_holds_for_each_user_across_workers() {
    let backend = echoing();
    let nginx = Nginx::start(plain(&backend, "mcp_max_sessions 10;").workers(2)).await;
    nginx.expect_log(line::REFUSAL);
    let mut sessions = Vec::new();
    for _ in 0..10 {
        sessions.push(user(&nginx, 0).connect().await);
    }

    assert_refused_with(&user(&nginx, 0).initialize().await, 429, "mcp_max_sessions");

    user(&nginx, 1).initialize().await.result();
    assert_eq!(sessions[0].run("echo").await.text(), "{}");
    assert_eq!(sessions[1].delete().await.status, 200);
    user(&nginx, 0).initialize().await.result();
}

#[tokio::test]
async fn mcp_max_sessions_holds_while_the_store_is_asked_for_many_at_once() {
    let backend = echoing();
    let gateway = capped(Site::over(&backend).router("mcp_max_sessions 5;")).await;
    let alice = gateway.client("alice");

    let responses = join_all((0..20).map(|_| alice.initialize())).await;

    assert_eq!(responses.iter().filter(|response| response.status == 200).count(), 5);
}

#[tokio::test]
async fn mcp_max_streams_holds_for_each_user_and_a_stream_that_ends_frees_its_place() {
    let backend = echoing();
    let nginx = Nginx::start(plain(&backend, "mcp_max_streams 3;").workers(2)).await;
    nginx.expect_log(line::REFUSAL);

    for is_stateless in [false, true] {
        let listen = async |number| match is_stateless {
            true => {
                user(&nginx, number)
                    .stateless()
                    .begin("subscriptions/listen", json!({"notifications": {}}))
                    .await
            }
            false => user(&nginx, number).connect().await.get().await,
        };
        let mut streams = join_all([0, 0, 0, 1].map(listen)).await;
        assert!(streams.iter().all(|stream| stream.status == 200));

        assert_refused_with(&listen(0).await.finish().await, 429, "mcp_max_streams");

        drop(streams.remove(0));
        eventually("a free place", async || listen(0).await.status == 200).await;
    }
}

#[tokio::test]
async fn a_stream_follows_256_resources() {
    let backend = echoing();
    let nginx = Nginx::start(plain(&backend, "")).await;
    nginx.expect_log(line::REFUSAL);
    let listen = async |count| {
        let uris: Vec<_> = (0..count).map(|number| format!("note://{number}")).collect();
        let filter = json!({"notifications": {"resourceSubscriptions": uris}});
        user(&nginx, 0).stateless().begin("subscriptions/listen", filter).await
    };

    assert_eq!(listen(256).await.next_message().await["method"], "notifications/subscriptions/acknowledged");

    assert_refused_with(&listen(257).await.finish().await, 400, "256");
}
