//! Refuses an identity that a client could simply choose.

#![forbid(unsafe_code)]

use super::neighbours::Location;
use super::{Claim, Placed};

const CHOSEN_PREFIXES: [&str; 4] = ["http_", "cookie_", "arg_", "mcp_tool"];
const CHOSEN: [&str; 14] = [
    "args",
    "query_string",
    "request",
    "request_uri",
    "request_body",
    "request_filename",
    "uri",
    "document_uri",
    "host",
    "proxy_add_x_forwarded_for",
    "content_type",
    "content_length",
    "ssl_server_name",
    "mcp_method",
];

pub(super) fn check(location: &Location) -> Result<(), String> {
    let conf = location.conf;
    for placed in [&conf.username, &conf.scopes, &conf.authorized_server].into_iter().flatten() {
        check_claim(location, placed, &placed.content, is_chosen)?;
    }
    if let Some(placed) = &conf.user {
        placed.content.iter().try_for_each(|claim| check_claim(location, placed, claim, is_chosen))?;
    }
    // A header can be a fair token, which the vend verifies. A bare name can't.
    let token = conf.vend.as_ref().and_then(|placed| Some((placed, placed.content.token.as_ref()?)));
    token.map_or(Ok(()), |(placed, token)| check_claim(location, placed, token, |_| false))
}

fn is_chosen(variable: &str) -> bool {
    let is_capture = variable.starts_with(|first: char| first.is_ascii_digit());
    is_capture
        || CHOSEN.contains(&variable)
        || CHOSEN_PREFIXES.iter().any(|prefix| variable.starts_with(prefix))
}

fn check_claim<T>(
    location: &Location,
    placed: &Placed<T>,
    claim: &Claim,
    is_refused: fn(&str) -> bool,
) -> Result<(), String> {
    for reference in claim.text.to_ascii_lowercase().split('$').skip(1) {
        let ends_name = |letter: char| !letter.is_ascii_alphanumeric() && letter != '_';
        let name = reference.trim_start_matches('{').split(ends_name).next().unwrap_or_default();
        let problem = if is_refused(name) {
            "is whatever the client sends, so use a variable from auth_request_set, auth_basic or a client certificate"
        } else if name == "remote_user" && !location.checks_password {
            "is unchecked unless the router's location has auth_basic, auth_basic_user_file and \"satisfy all\""
        } else if name.starts_with("ssl_client_") && !location.verifies_certificates {
            "is unchecked unless the server has \"ssl_verify_client on\" or \"optional\""
        } else {
            continue;
        };
        return Err(placed.error(format_args!("${name} {problem}")));
    }
    Ok(())
}
