//! Replies: as JSON or as events, in any spelling and chunking, at any size, and as they happen.

use std::iter;

use bytes::Bytes;
use futures_util::stream;
use mcp_router_tests::{Backend, Gate, Mock, Reply, Request, Site};
use serde_json::{Value, json};

const DONE: &str = r#"{"content":[{"type":"text","text":"done"}]}"#;

fn progress(request: &Request, step: usize) -> Value {
    let token = &request.json()["params"]["_meta"]["progressToken"];
    json!({"jsonrpc": "2.0", "method": "notifications/progress", "params": {"progressToken": token, "progress": step}})
}

fn watched_call() -> Value {
    json!({"name": "progress", "_meta": {"progressToken": "watch"}})
}

#[tokio::test]
async fn each_progress_event_arrives_before_the_next_is_sent() {
    let gates = [Gate::new(), Gate::new(), Gate::new()];
    let script = gates.clone();
    let backend = Mock::mcp(move |request| {
        let steps = script.iter().enumerate();
        let reply = steps
            .fold(Reply::events(), |reply, (step, gate)| reply.event(progress(request, step)).wait(gate));
        reply.event(request.answer(DONE))
    });
    let gateway = Site::over(&backend).start().await;

    let mut stream = gateway.session("alice").await.begin("tools/call", watched_call()).await;

    for (step, gate) in gates.iter().enumerate() {
        assert_eq!(
            stream.next_message().await["params"],
            json!({"progressToken": "watch", "progress": step})
        );
        gate.open();
    }
    assert_eq!(stream.finish().await.text(), "done");
}

#[tokio::test]
async fn an_sdk_backends_progress_comes_in_order_in_events_named_message() {
    for backend in [Backend::stateful("a"), Backend::stateless("b")] {
        let gateway = Site::over(&backend).start().await;

        let response = gateway.session("alice").await.request("tools/call", watched_call()).await;

        let steps: Vec<_> =
            response.messages().iter().map(|message| message["params"]["progress"].as_f64()).collect();
        assert_eq!(steps, [Some(1.0), Some(2.0), Some(3.0), None]);
        assert_eq!(response.text(), "done");
        assert!(response.events.iter().all(|event| event.name.as_deref() == Some("message")), "{response:?}");
        assert!(
            response.events.iter().all(|event| event.id.is_none()),
            "ids promise resumption: {response:?}"
        );
    }
}

#[tokio::test]
async fn events_are_read_as_the_standard_says_across_any_chunking() {
    let spellings = [
        "id: 1\ndata:\n\ndata: ANSWER\n\n",
        "id: 1\r\nretry: 500\r\ndata: \r\n\r\nevent: message\r\ndata: ANSWER\r\n\r\n",
        "event: message\rdata: ANSWER\r\r",
        "event:message\ndata:ANSWER\n\n",
        ": keepalive\n\n:\ndata: ANSWER\n: between fields\nid: 2\n\n",
        "\u{feff}data: ANSWER\n\n",
        "data: ANSWER\nevent: message\n\n",
        "event: ping\ndata: not JSON\n\nunknown: field\ndata: ANSWER\n\n",
        "data: SPLIT\n\n",
    ];
    let backend = Mock::mcp(|request| {
        let arguments = request.json()["params"]["arguments"].take();
        let answer = request.answer(DONE);
        let spelling = arguments["spelling"].as_str().unwrap();
        let text = spelling.replace("ANSWER", &answer).replace("SPLIT", &answer.replace(',', ",\ndata: "));
        let size = arguments["chunk"].as_u64().unwrap() as usize;
        text.as_bytes().chunks(size).fold(Reply::events(), |reply, chunk| reply.chunk(chunk.to_vec()))
    });
    let gateway = Site::over(&backend).start().await;
    let alice = gateway.session("alice").await;

    for spelling in spellings {
        for chunk in [1, 2, 7, 1000] {
            let response = alice.call("echo", json!({"spelling": spelling, "chunk": chunk})).await;
            assert_eq!(response.answer()["result"]["content"][0]["text"], "done", "{spelling:?} by {chunk}");
        }
    }
}

#[tokio::test]
async fn a_reply_is_read_in_every_http_framing() {
    let framings: [fn(String) -> Reply; 6] = [
        |answer| Reply::json(200, answer).trickle(),
        |answer| Reply::events().event(answer).trickle(),
        |answer| Reply::body(200, "Application/JSON; charset=utf-8", format!("\n {answer}\r\n")),
        |answer| Reply::chunked(200).header("Content-Type", "application/json").chunk(answer),
        |answer| Reply::head(200).header("Content-Type", "application/json").send(answer).close(),
        |answer| Reply::body(200, "text/event-stream; charset=utf-8", format!("data: {answer}\n\n")),
    ];
    let backend = Mock::mcp(move |request| {
        let framing = request.json()["params"]["arguments"]["framing"].as_u64().unwrap();
        framings[framing as usize](request.answer(DONE))
    });
    let gateway = Site::over(&backend).start().await;
    let alice = gateway.session("alice").await;

    for framing in 0..framings.len() {
        assert_eq!(alice.call("echo", json!({"framing": framing})).await.text(), "done");
    }
}

#[tokio::test]
async fn the_result_is_found_by_its_id_wherever_it_is_on_the_stream() {
    let backend = Mock::mcp(|request| {
        let log = json!({"jsonrpc": "2.0", "method": "notifications/message", "params": {"level": "info", "data": 1}});
        let result = if request.rpc_method() == "tools/list" {
            r#"{"tools":[{"name":"echo","title":"Live"}]}"#
        } else {
            DONE
        };
        Reply::events()
            .event(json!({"jsonrpc": "2.0", "id": "another request's", "result": {"content": []}}))
            .event(request.answer(result))
            .event(log)
    });
    let gateway = Site::new().backend("/a", &backend).tool("echo", "/a", "echo").start().await;
    let alice = gateway.session("alice").await;

    assert_eq!(alice.run("echo").await.text(), "done");
    assert_eq!(alice.list_tools().await.listed("tools", "title"), ["Live"]);
}

#[tokio::test]
async fn the_members_of_an_answer_can_come_in_any_order() {
    let backend = Mock::mcp(|request| {
        Reply::json(
            200,
            format!(r#"{{"result": {DONE}, "id": {}, "jsonrpc": "2.0"}}"#, request.id().unwrap()),
        )
    });
    let gateway = Site::over(&backend).start().await;

    assert_eq!(gateway.session("alice").await.run("echo").await.text(), "done");
}

#[tokio::test]
async fn a_stream_that_stays_open_after_its_result_does_not_hold_the_client() {
    let backend = Mock::mcp(|request| Reply::events().event(request.answer(DONE)).hang());
    backend.intercept_method("initialize", |request| {
        let info = json!({"name": "lingering", "version": "1"});
        let result = json!({"protocolVersion": "2025-11-25", "capabilities": {}, "serverInfo": info});
        Reply::events().event(request.answer(result)).hang()
    });
    let gateway = Site::over(&backend).start().await;

    assert_eq!(gateway.session("alice").await.run("echo").await.text(), "done");
}

#[tokio::test]
async fn a_client_that_accepts_one_kind_of_reply_gets_that_kind() {
    for backend in [Backend::stateful("events"), Backend::stateless("json")] {
        let gateway = Site::over(&backend).start().await;

        for kind in ["application/json", "text/event-stream"] {
            let alice = gateway.client("alice").with_header("Accept", kind).connect().await;
            let responses = [
                alice.initialize().await,
                alice.request("ping", json!({})).await,
                alice.list_tools().await,
                alice.run("echo").await,
                alice.request("tools/call", watched_call()).await,
            ];
            for response in responses {
                assert!(response.header("Content-Type").unwrap().starts_with(kind), "{response:?}");
                assert!(response.result().is_object());
            }
        }
    }
}

#[tokio::test]
async fn a_client_that_accepts_gzip_gets_readable_replies() {
    let backend = Mock::mcp(|request| match request.header("Accept-Encoding") {
        Some(codings) if codings.contains("gzip") => {
            Reply::body(200, "application/json", &b"\x1f\x8b\x08"[..]).header("Content-Encoding", "gzip")
        }
        _ => request.text_result("plain"),
    });
    let gateway = Site::over(&backend).start().await;

    let alice = gateway.session("alice").await.with_header("Accept-Encoding", "gzip, br");

    assert_eq!(alice.run("echo").await.text(), "plain");
}

#[tokio::test]
async fn a_50_mb_reply_streams_in_constant_memory() {
    const MEGABYTE: usize = 1 << 20;
    let backend = Mock::mcp(|request| {
        let arguments = request.json()["params"]["arguments"].take();
        let answer = request.answer(DONE);
        let (start, end) = answer.split_once("done").unwrap();
        let megabytes = arguments["megabytes"].as_u64().unwrap() as usize;
        let text = stream::iter(iter::repeat_n(Bytes::from(vec![b'x'; MEGABYTE]), megabytes));
        if arguments["events"] == true {
            Reply::events().chunk(format!("data: {start}")).chunks(text).chunk(format!("{end}\n\n"))
        } else {
            let reply = Reply::chunked(200).header("Content-Type", "application/json");
            reply.chunk(start.to_owned()).chunks(text).chunk(end.to_owned())
        }
    });
    let gateway = Site::over(&backend).start().await;
    let alice = gateway.session("alice").await;
    alice.call("echo", json!({"megabytes": 1})).await.text();
    let before = gateway.peak_memory();

    for events in [false, true] {
        let response = alice.call("echo", json!({"megabytes": 50, "events": events})).await;
        assert_eq!(response.text().len(), 50 * MEGABYTE);
    }

    let growth = gateway.peak_memory().saturating_sub(before);
    assert!(growth < 8 * MEGABYTE || !gateway.memory_is_measurable(), "the worker grew by {growth} bytes");
}

#[tokio::test]
async fn pings_with_one_id_from_two_backends_each_get_their_own_answer() {
    let answered = Gate::new();
    let pinging = |id: Value| {
        let answered = answered.clone();
        Mock::mcp(move |request| {
            let ping = json!({"jsonrpc": "2.0", "id": id, "method": "ping"});
            Reply::events().event(ping).wait(&answered).event(request.answer(DONE))
        })
    };
    let ids = [json!(1), json!(1), json!("1")];
    let backends = ids.clone().map(pinging);
    let paths = ["/a", "/b", "/c"];
    let site = iter::zip(paths, &backends)
        .fold(Site::new(), |site, (path, backend)| site.backend(path, backend).tool(path, path, "echo"));
    let gateway = site.workers(2).start().await;
    let alice = gateway.session("alice").await;

    let mut calls = Vec::new();
    for tool in paths {
        let mut stream = alice.begin("tools/call", json!({"name": tool})).await;
        calls.push((stream.next_message().await["id"].take(), stream));
    }
    for (path, (id, _)) in iter::zip(paths, &calls) {
        let answer = json!({"jsonrpc": "2.0", "id": id, "result": {"_meta": {"for": path}}});
        assert_eq!(alice.send(&answer).await.status, 202);
    }

    for ((path, id), backend) in iter::zip(paths, ids).zip(&backends) {
        backend.wait_for("", 1).await;
        let answer = backend.last("").json();
        assert_eq!((&answer["id"], &answer["result"]["_meta"]["for"]), (&id, &json!(path)));
    }
    answered.open();
    for (_, stream) in calls {
        assert_eq!(stream.finish().await.text(), "done");
    }
}

#[tokio::test]
async fn a_large_answer_is_relayed_wherever_its_id_stands() {
    // The TypeScript SDK writes the result first.
    let backend = Mock::mcp(|request| {
        let result = json!({"content": [{"type": "text", "text": "é\"}".repeat(100_000)}]});
        let answer = format!(r#"{{"result":{result},"jsonrpc":"2.0","id":{}}}"#, request.id().unwrap());
        match request.json()["params"]["name"].as_str() {
            Some("echo") => Reply::json(200, answer),
            _ => Reply::events().event(progress(request, 1)).event(answer),
        }
    });
    let gateway = Site::over(&backend).start().await;
    let alice = gateway.session("alice").await;

    for accept in ["application/json, text/event-stream", "application/json", "text/event-stream"] {
        for params in [json!({"name": "echo"}), watched_call()] {
            let call = alice.message("tools/call", params);
            let response = alice.with_header("Accept", accept).send(&call).await;
            assert_eq!(response.answer()["id"], call["id"]);
            assert!(response.text() == "é\"}".repeat(100_000), "changed for {accept}");
        }
    }
}

#[tokio::test]
async fn a_pretty_printed_answer_becomes_one_whole_event() {
    let backend = Mock::mcp(|request| {
        let size = request.json()["params"]["arguments"]["size"].as_u64().unwrap() as usize;
        let result = json!({"content": vec![json!({"type": "text", "text": "line"}); size]});
        Reply::json(200, request.answer(format!("{result:#}").replace('\n', "\r\n\n")))
    });
    let gateway = Site::over(&backend).start().await;
    let alice = gateway.session("alice").await.with_header("Accept", "text/event-stream");

    for size in [1, 10_000] {
        let result = alice.call("echo", json!({"size": size})).await.result();
        assert_eq!(result["content"].as_array().unwrap().len(), size);
    }
}
