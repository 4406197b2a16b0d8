//! The `X-Body` header: as much of a message as `auth_request` needs to decide on it.

use std::fmt::Write;

use super::request::Request;
use super::{meta, start_message};
use crate::json::Writer;

/// Stands for what only continues or ends authorised work, and for what is about to be refused.
pub(crate) const PING: &str = r#"{"jsonrpc":"2.0","method":"ping"}"#;

/// The characters kept of a client's name and version.
const MAX_DETAIL: usize = 256;

pub(crate) fn of(request: &Request<'_>) -> String {
    let method = match &*request.method {
        "notifications/cancelled" => return PING.into(),
        "server/discover" => "initialize",
        method => method,
    };
    let mut json = String::with_capacity(128);
    let mut message = start_message(&mut json, request.id, method);
    let mut params = Writer::open(message.key("params"));
    for (key, value) in [("name", &request.name), ("uri", &request.uri)] {
        if let Some(value) = value {
            params.text(key, value);
        }
    }
    if method == "initialize" {
        describe_client(request, &mut params);
    }
    params.close();
    message.close();
    printable_ascii(json)
}

fn describe_client(request: &Request<'_>, params: &mut Writer<'_>) {
    let short = |text: &str| text.chars().take(MAX_DETAIL).collect::<String>();
    if let Some(version) = request.params.text("protocolVersion").or_else(|| request.meta.text(meta::VERSION))
    {
        params.text("protocolVersion", &short(&version));
    }
    if let Some(info) = request.params.object("clientInfo").or_else(|| request.meta.object(meta::CLIENT_INFO))
    {
        let mut client = Writer::open(params.key("clientInfo"));
        for key in ["name", "version"] {
            if let Some(value) = info.text(key) {
                client.text(key, &short(&value));
            }
        }
        client.close();
    }
}

/// Compact JSON has such characters only inside strings, where an escape means the same.
fn printable_ascii(json: String) -> String {
    if json.bytes().fold(0, u8::max) < 0x7f {
        return json;
    }
    json.encode_utf16().fold(String::new(), |mut ascii, unit| {
        match u8::try_from(unit) {
            Ok(byte) if byte < 0x7f => ascii.push(byte.into()),
            _ => _ = write!(ascii, "\\u{unit:04x}"),
        }
        ascii
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::super::request::Message;
    use crate::fake::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_name_arrives_whole_in_printable_ascii(name in "(?s).{0,40}", id in "(?s).{0,9}") {
            let expected = json!({"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": {"name": name}});
            let mut body = expected.clone();
            body["params"]["arguments"] = json!({"secret": 1});
            let body = format!("{body:#}");
            let Ok(Message::Request(request)) = Message::parse(body.as_bytes()) else { panic!("refused") };
            let header = super::of(&request);
            prop_assert!(header.bytes().all(|byte| (b' '..=b'~').contains(&byte)));
            prop_assert_eq!(serde_json::from_str::<Value>(&header).unwrap(), expected);
        }
    }
}
