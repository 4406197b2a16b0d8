//! A whole request against backends that answer anything. This reaches the small parsers: lists and schemas, URI
//! templates, cookies, rejections, sealed ids, mirrored headers, and the head of a request.
//!
//! The input's parts, separated by NUL: a seed, the client's body, a header's value, and the backends' replies.

#![no_main]

use std::cell::Cell;
use std::rc::Rc;

use mcp_router_core::catalog::{Catalog, Import};
use mcp_router_core::config::{Backend, Backends, Location, Settings};
use mcp_router_core::fake::{Script, Seen, World};
use mcp_router_core::host::HttpMethod;
use mcp_router_core::{Router, headers};
use serde_json::Value;
use serde_json::value::RawValue;

fn router() -> Rc<Router> {
    let backend = |name: &str| Backend {
        location: Location { name: name.into(), handle: 0 },
        egress: None,
        forwarding: Default::default(),
    };
    let backends: Backends = ["/a", "/b"].map(|name| (name.into(), Ok(Rc::new(backend(name))))).into();
    let mut catalog = Catalog::default();
    for name in ["/a", "/b"] {
        catalog.add_import(Import::default(), name, &backends).unwrap();
    }
    let settings = Settings {
        session_retries: 1,
        session_timeout: 3000,
        list_timeout: 500,
        subrequest_timeout: 500,
        ..Settings::default()
    };
    let router = Router::new("fuzz".into(), settings, Rc::default());
    router.set_catalog(catalog);
    Rc::new(router)
}

/// A reply's first byte chooses its status. Its messages need no id.
fn answer(seen: &Seen, reply: &[u8], cookie: &[u8]) -> Script {
    if !seen.body.is_empty() {
        serde_json::from_str::<&RawValue>(&seen.body).expect("the router sends JSON");
    }
    let (status, body) = reply.split_first().unwrap_or((&0, b""));
    let script = Script::new([200, 200, 200, 202, 400, 404, 500][usize::from(*status) % 7], body);
    script.with_header("mcp-session-id", "s").with_header("set-cookie", cookie)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let parts: Vec<Vec<u8>> = input.split(|&byte| byte == 0).map(Vec::from).collect();
    let [seed, body, header, replies @ ..] = &parts[..] else { return };
    headers::impose(body, b"A: b\r\n", &mut [&body[..], b"A: b\r\n"].concat());

    let (replies, cookie, turn) = (replies.to_vec(), header.clone(), Cell::new(0));
    let world = World::new(seed.len() as u64, move |_, seen| {
        answer(seen, replies.get(turn.replace(turn.get() + 1)).map_or(&[], |reply| reply), &cookie)
    });
    let (client, body, header) = (world.clone(), body.clone(), String::from_utf8_lossy(header).into_owned());
    let version = ["2025-03-26", "2025-11-25"][seed.len() % 2];
    world.spawn(async move {
        let (router, message) = (router(), serde_json::from_slice::<Value>(&body).unwrap_or_default());
        let initialize =
            format!(r#"{{"id":0,"method":"initialize","params":{{"protocolVersion":"{version}"}}}}"#);
        let session =
            client.serve(&router, HttpMethod::Post, "user", &[], initialize.as_bytes()).await.headers[0]
                .1
                .clone();
        let (params, text) =
            (&message["params"], |value: &Value| value.as_str().unwrap_or_default().to_owned());
        let headers = [
            ("mcp-session-id", &*session),
            ("mcp-protocol-version", &text(&params["_meta"]["io.modelcontextprotocol/protocolVersion"])),
            ("mcp-method", &text(&message["method"])),
            ("mcp-name", &text(params.get("name").unwrap_or(&params["uri"]))),
            ("mcp-param-p", &header),
        ];
        let response = client.serve(&router, HttpMethod::Post, "user", &headers, &body).await;
        assert!(response.is_whole != response.is_aborted);
    });
    world.run();
});
