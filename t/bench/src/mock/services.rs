//! The registry's three services. They trust their caller: the tests check what the module sends them.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use super::response::Response;
use crate::inputs::{Inputs, SERVER_SCOPE, TOOL_SCOPE};
use crate::wire::Message;

const VEND_FIELDS: &str = concat!(
    r#""consent_required":false,"authorize_url":null,"connect_url":null,"request_state":null,"#,
    r#""provider":null,"mode":null,"obo_target_audience":null,"obo_scopes":null,"#,
    r#""pat_header_name":"Authorization","pat_value_prefix":"Bearer ""#,
);

#[derive(Default)]
pub(super) struct Services {
    client_sessions: Cell<u128>,
    backend_sessions: RefCell<HashMap<String, String>>,
}

impl Services {
    pub(super) fn answer(&self, inputs: &Inputs, request: &Message, response: &mut Response) {
        match request.path() {
            "/validate" => validate(inputs, request, response),
            "/vend" => {
                let user = user_in(request, "x-internal-token");
                response.status(200).json(format_args!(r#"{{"access_token":"key-{user}",{VEND_FIELDS}}}"#));
            }
            // The floor's side requests are header-only, and a body would cost them their connection.
            "/side" => response.status(200).header(format_args!("X-Reply: {{{VEND_FIELDS}}}")).empty(),
            path => match path.strip_prefix("/sessions/") {
                Some(key) => self.store(key, request, response),
                None => response.status(404).empty(),
            },
        }
    }

    fn store(&self, key: &str, request: &Message, response: &mut Response) {
        let mut rows = self.backend_sessions.borrow_mut();
        match request.method() {
            "POST" => {
                let count = self.client_sessions.replace(self.client_sessions.get() + 1);
                // An odd factor keeps ids distinct, and spreads them as random ones would be.
                let id = (count + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835);
                response.status(201).json(format_args!(r#"{{"client_session_id":"vs-{id:032x}"}}"#));
            }
            "GET" if key.starts_with("backend/") => match rows.get(key) {
                Some(row) => response.status(200).json(format_args!("{row}")),
                None => response.status(404).json(format_args!(r#"{{"detail":"no such session"}}"#)),
            },
            method => {
                if method == "PUT" {
                    rows.insert(key.to_owned(), String::from_utf8_lossy(&request.body).into_owned());
                } else if method == "DELETE" {
                    rows.remove(key);
                }
                response.status(200).json(format_args!(r#"{{"status":"ok"}}"#));
            }
        }
    }
}

fn validate(inputs: &Inputs, request: &Message, response: &mut Response) {
    let user = user_in(request, "authorization");
    response
        .status(200)
        .header(format_args!("X-User: {user}"))
        .header(format_args!("X-Username: {user}"))
        .header(format_args!("X-Scopes: profile catalog/read {SERVER_SCOPE} wiki/read {TOOL_SCOPE}"))
        .header(format_args!("X-Auth-Method: oauth2"))
        .header(format_args!("X-Server-Name: virtual/bench"));
    if request.header("x-resolved-upstream").is_some() {
        response.header(format_args!("X-Internal-Token: {user}.{}", &inputs.token_padding[..300]));
    }
    response.empty();
}

/// Every token here is a user's name, a dot, and padding.
fn user_in<'a>(request: &'a Message, header: &str) -> &'a str {
    let token = request.header(header).unwrap_or_default().trim_start_matches("Bearer ");
    token.split('.').next().unwrap_or_default()
}
