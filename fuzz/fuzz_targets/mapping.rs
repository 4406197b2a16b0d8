//! A mapping file: only well-formed JSON is ever accepted.

#![no_main]

use mcp_router_core::catalog::mapping;
use mcp_router_core::wait::finish;
use serde_json::value::RawValue;

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    match finish(mapping::load(file, &Default::default())) {
        Ok(_) => {
            _ = serde_json::from_slice::<&RawValue>(file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file))
                .unwrap()
        }
        Err(error) => assert!(!error.to_string().is_empty()),
    }
});
