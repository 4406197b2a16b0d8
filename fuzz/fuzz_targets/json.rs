//! Any text: the router's parser accepts what serde_json accepts, and the reader of replies ends a value there too.

#![no_main]

use mcp_router_core::json::Parser;
use mcp_router_core::json::skip::Skip;
use serde_json::value::RawValue;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let value = Parser::whole(text, Parser::value);
    assert_eq!(value, serde_json::from_str::<&RawValue>(text).ok().map(RawValue::get));

    if let Some([first, rest @ ..]) = value.map(str::as_bytes)
        && let Some(mut skip) = Skip::after(*first)
    {
        assert_eq!(skip.end(&[rest, br#","next":[{}]}"#].concat()), Some(rest.len()));
    }
});
