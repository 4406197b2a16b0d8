//! A backend's body, through the event framing, the message reader and the value skipper.

#![no_main]

use mcp_router_core::protocol::incoming::Messages;
use mcp_router_core::protocol::reader::{Editor, Field, Step};
use serde_json::Value;

struct Unchanged;

impl Editor for Unchanged {
    fn wants(&self, field: Field, _: u8) -> bool {
        field == Field::IsError
    }

    fn edit(&mut self, _: Field, value: &str) -> Option<String> {
        Some(value.into())
    }
}

/// Each message's id, method, params and error, and its result without the closing brace.
fn read(body: &[u8], chunk_size: usize, limit: usize) -> Vec<([Option<String>; 4], Vec<u8>)> {
    let (mut messages, mut found, mut result) = (Messages::new(limit), Vec::new(), Vec::new());
    for chunk in body.chunks(chunk_size) {
        messages.feed(chunk.into());
        loop {
            match messages.step() {
                Ok(Some(step)) => {
                    let reader = &messages.reader;
                    let members = [reader.id(), reader.method(), reader.params(), reader.error()]
                        .map(|json| json.map(String::from));
                    messages.reader.drain_result(&mut Unchanged, |part| result.extend_from_slice(&part));
                    if step == Step::Message {
                        found.push((members, std::mem::take(&mut result)));
                    }
                }
                Ok(None) => break,
                Err(_) => return found,
            }
        }
    }
    found
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&chunk_size, body)) = input.split_first() else { return };
    let chunk_size = 1 + usize::from(chunk_size);
    let whole = read(body, usize::MAX, 1 << 20);
    assert_eq!(read(body, chunk_size, 1 << 20), whole);
    // A small limit makes results stream.
    read(body, chunk_size, 64);

    if let (Ok(message), [(_, result)]) = (serde_json::from_slice::<Value>(body), &whole[..])
        && message["result"].is_object()
        && !body.contains(&b'\\')
    {
        assert_eq!(
            serde_json::from_slice::<Value>(&[result, &b"}"[..]].concat()).unwrap(),
            message["result"]
        );
    }
});
