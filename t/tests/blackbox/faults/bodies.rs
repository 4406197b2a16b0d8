//! Bodies as real clients send them, and mappings as people save them.

use std::io;

use futures_util::stream;
use mcp_router_tests::{Client, Mapping, Site, eventually, line};
use serde_json::{Value, json};

use super::wire::Wire;
use super::{OLD_HTTP2_SPELLING, echoing, http2, idle_descriptors, until_descriptors_are_back};

fn call(arguments: &Value) -> Value {
    json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "echo", "arguments": arguments}})
}

/// Around the sizes at which nginx uses the header's buffer, one buffer, two, and a temporary file.
async fn assert_every_size_and_framing_works(client: &Client) {
    for size in [0, 500, 1100, 8100, 16_300, 20_000, 70_000, 300_000] {
        let arguments = json!({"text": "é".repeat(size / 2)});
        let (body, expected) = (call(&arguments).to_string().into_bytes(), arguments.to_string());
        let pieces: Vec<io::Result<_>> = body.chunks(7 + size / 9).map(|piece| Ok(piece.to_vec())).collect();

        for body in [reqwest::Body::wrap_stream(stream::iter(pieces)), body.into()] {
            assert!(client.post(body).await.text() == expected, "{size} bytes changed");
        }
    }
}

#[tokio::test]
async fn a_body_can_be_chunked_and_spill_to_a_file() {
    let backend = echoing();
    let gateway = Site::over(&backend).start().await;
    gateway.expect_log(line::SPILLED_BODY);

    assert_every_size_and_framing_works(&gateway.session("alice").await).await;
}

#[tokio::test]
async fn a_body_can_come_over_http2_with_or_without_a_length() {
    let backend = echoing();
    let gateway = Site::over(&backend).configure(http2).start().await;
    gateway.expect_log(line::SPILLED_BODY);
    gateway.allow_log(OLD_HTTP2_SPELLING);

    assert_every_size_and_framing_works(&gateway.client("alice").over_http2().connect().await).await;
}

#[tokio::test]
async fn a_body_is_read_however_nginx_is_told_to_buffer_it() {
    let backend = echoing();
    for directives in [
        "client_body_in_file_only clean;",
        "client_body_in_single_buffer on; client_body_buffer_size 1m;",
        "proxy_request_buffering off; sendfile on;",
    ] {
        let gateway = Site::over(&backend).http(directives).start().await;
        gateway.allow_log(line::SPILLED_BODY);

        assert_every_size_and_framing_works(&gateway.session("alice").await).await;
    }
}

#[tokio::test]
async fn a_body_can_be_pretty_printed_and_start_with_a_byte_order_mark() {
    let backend = echoing();
    let gateway = Site::over(&backend).start().await;
    let alice = gateway.session("alice").await;
    let pretty = format!("{:#}\n", call(&json!({"list": [1, 2]})));

    for body in
        [pretty.replace('\n', "\r\n"), pretty.replace("  ", "\t"), format!("\u{feff}{pretty}"), pretty]
    {
        assert_eq!(alice.post(body).await.text(), r#"{"list":[1,2]}"#);
    }
}

async fn assert_echoed(wire: &mut Wire, arguments: &Value) {
    let result = wire.result().await;
    assert!(
        result["content"][0]["text"].as_str() == Some(&arguments.to_string()),
        "{:.200}",
        result.to_string()
    );
}

#[tokio::test]
async fn one_connection_carries_continued_trickled_pipelined_and_old_requests() {
    let backend = echoing();
    let gateway = Site::over(&backend).start().await;
    let mut wire = Wire::open(&gateway).await;
    let marked = |marker: &str| json!({"marker": marker});
    let body = |marker| call(&marked(marker)).to_string();
    let sized = |marker| format!("Content-Length: {}", body(marker).len());

    wire.write(wire.head("1.1", &format!("Expect: 100-continue\r\n{}", sized("continued")))).await;
    assert_eq!(wire.response_head().await, ["HTTP/1.1 100 Continue"]);
    wire.write(body("continued")).await;
    assert_echoed(&mut wire, &marked("continued")).await;

    wire.write(wire.head("1.1", "Transfer-Encoding: chunked")).await;
    for letter in body("trickled").chars() {
        wire.write(format!("1;extension\r\n{letter}\r\n")).await;
    }
    wire.write("0\r\nTrailer: 1\r\n\r\n").await;
    assert_echoed(&mut wire, &marked("trickled")).await;

    let requests = [("1.1", "first"), ("1.1", "second"), ("1.0", "old")];
    wire.write(requests.map(|(version, marker)| wire.head(version, &sized(marker)) + &body(marker)).concat())
        .await;
    for (_, marker) in requests {
        assert_echoed(&mut wire, &marked(marker)).await;
    }
    assert_eq!(backend.count("tools/call"), 5);
}

#[tokio::test]
async fn a_body_that_spans_two_buffers_stays_whole_for_nginx_and_spares_the_next_request() {
    let backend = echoing();
    let site =
        Site::over(&backend).http("client_body_buffer_size 1m; log_format body escape=none $request_body;");
    let gateway = site.router("access_log body.log body;").start().await;
    let mut wire = Wire::open(&gateway).await;

    // Each starts in the buffer of its headers, and doesn't fit there.
    let numbers: String = (0..20_000).map(|number| format!("{number} ")).collect();
    let arguments = ["sized", "chunked"].map(|marker| json!({"a": numbers, "z": marker}));
    let [sized, chunked] = arguments.each_ref().map(|arguments| call(arguments).to_string());
    let requests = [
        wire.head("1.1", &format!("Content-Length: {}", sized.len())) + &sized,
        wire.head("1.1", "Transfer-Encoding: chunked")
            + &format!("{:x}\r\n{chunked}\r\n0\r\n\r\n", chunked.len()),
    ];
    for (request, arguments) in requests.into_iter().zip(&arguments) {
        wire.write(request + &wire.head("1.1", "Content-Length: 24") + r#"{"id":2,"method":"ping"}"#).await;
        assert_echoed(&mut wire, arguments).await;
        assert_eq!(wire.result().await, json!({}));
    }

    let is_logged = |body: &str| gateway.read("body.log").lines().any(|line| line == body);
    eventually("both bodies in the log", async || is_logged(&sized) && is_logged(&chunked)).await;
}

#[tokio::test]
async fn a_body_that_never_ends_properly_runs_nothing_and_leaves_nothing() {
    let backend = echoing();
    let gateway = Site::over(&backend).http("mcp_keepalive_timeout 0; lingering_close off;").start().await;
    gateway.allow_log(line::SPILLED_BODY);
    gateway.expect_log("client sent invalid chunked body");
    gateway.expect_log("client intended to send too large chunked body");
    let idle = idle_descriptors(&gateway).await;
    let (whole, chunked) = (call(&json!({})).to_string(), "Transfer-Encoding: chunked");
    let chunk = format!("{:x}\r\n{whole}\r\n", whole.len());

    for (headers, body) in [
        ("Content-Length: 1000", whole.clone()),
        ("Content-Length: 100000", format!("{whole}{}", " ".repeat(50_000))),
        (chunked, chunk.clone()),
        (chunked, format!("{chunk}not a size\r\n")),
        (chunked, format!("{chunk}ffffff\r\n ")),
    ] {
        let mut wire = Wire::open(&gateway).await;
        wire.write(wire.head("1.1", headers) + &body).await;
        wire.hang_up().await;
    }

    until_descriptors_are_back(&gateway, idle, "the clients left").await;
    assert_eq!(backend.accepted_connections(), 0);
}

#[tokio::test]
async fn a_mapping_as_editors_save_it_works_or_its_fault_is_named() {
    let text = Mapping::new().tool("café", "/main", "echo").to_string();
    let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let files: [(&str, Vec<u8>, Option<&str>); 7] = [
        ("windows", format!("\u{feff}{}\r\n", text.replace('\n', "\r\n")).into(), None),
        ("ascii", text.replace('é', r"\u00e9").replace('/', r"\/").into(), None),
        ("utf16", utf16, Some("UTF-")),
        ("latin1", text.chars().map(|letter| letter as u8).collect(), Some("UTF-8*line")),
        ("comment", format!("// mine\n{text}").into(), Some("line 1")),
        ("comma", text.replace("\n  ]", ",\n  ]").into(), Some("line")),
        ("halved", text.as_bytes()[..text.len() / 2].into(), Some("line")),
    ];
    let backend = echoing();
    let site = files.iter().fold(Site::over(&backend), |site, (id, file, _)| {
        site.virtual_server(id, None).configure(|config| config.file(&Mapping::path(id), file.clone()))
    });
    let gateway = site.start().await;
    gateway.expect_log(line::FAULT);

    for (id, _, cause) in files {
        let response = gateway.client("alice").at(gateway.endpoint(id)).stateless().run("café").await;
        match cause {
            None => assert_eq!(response.text(), "{}"),
            Some(cause) => {
                response.assert_refused(500);
                gateway.expect_log(&format!("{id}.json*{cause}"));
            }
        }
    }
}
