//! Refuses an identity that a client could simply choose.

use super::neighbours::Location;
use super::{Claim, Placed};

const CHOSEN_PREFIXES: [&str; 4] = ["http_", "cookie_", "arg_", "mcp_tool"];
const CHOSEN: [&str; 13] = [
    "args",
    "query_string",
    "request",
    "request_uri",
    "request_body",
    "request_filename",
    "uri",
    "document_uri",
    "host",
    "content_type",
    "content_length",
    "ssl_server_name",
    "mcp_method",
];

pub(super) fn check(location: &Location) -> Result<(), String> {
    let conf = location.conf;
    for placed in [&conf.username, &conf.scopes, &conf.authorized_server].into_iter().flatten() {
        check_claim(location, placed, &placed.content)?;
    }
    if let Some(placed) = &conf.user {
        placed.content.iter().try_for_each(|claim| check_claim(location, placed, claim))?;
    }
    Ok(())
}

fn check_claim<T>(location: &Location, placed: &Placed<T>, claim: &Claim) -> Result<(), String> {
    for reference in claim.text.to_ascii_lowercase().split('$').skip(1) {
        let name = reference
            .trim_start_matches('{')
            .split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_')
            .next();
        let name = name.unwrap_or_default();
        let is_capture = name.starts_with(|first: char| first.is_ascii_digit());
        let problem = if is_capture
            || CHOSEN.contains(&name)
            || CHOSEN_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        {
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
