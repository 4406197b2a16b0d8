//! A client's body: whatever is authorised is what another JSON parser reads there too.

#![no_main]

use std::rc::Rc;

use mcp_router_core::host::HttpMethod;
use mcp_router_core::{Router, Visit};
use serde_json::Value;

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    let router = Rc::new(Router::new("fuzz".into(), Default::default(), Rc::default()));
    let header = Visit::admit(router, HttpMethod::Post, body, 0).auth_body();
    assert!(header.bytes().all(|byte| (b' '..=b'~').contains(&byte)));

    // serde_json's own values refuse numbers out of range, which the router passes on as text.
    let (Ok(authorised), Ok(sent)) =
        (serde_json::from_str::<Value>(&header), serde_json::from_slice::<Value>(body))
    else {
        return assert!(serde_json::from_str::<&serde_json::value::RawValue>(&header).is_ok());
    };
    if authorised["method"] != "ping" && sent["method"] != "server/discover" {
        assert_eq!((&authorised["method"], &authorised["id"]), (&sent["method"], &sent["id"]));
        for key in ["name", "uri"] {
            assert_eq!(authorised["params"][key].as_str(), sent["params"][key].as_str());
        }
    }
});
