//! Each caller's own credential for a backend, from the vend.

mod token;

use std::pin::pin;

use serde::Deserialize;

pub use self::token::ServiceKey;
pub(crate) use self::token::hmac;
use crate::config::{Egress, Vend};
use crate::headers::{self, Headers};
use crate::host::{Exchange, Failure, Host, HttpMethod, Millis, Outgoing};
use crate::json;
use crate::protocol::{Error, Fault};
use crate::wait;

#[derive(Deserialize)]
struct Reply {
    access_token: Option<String>,
    consent_required: Option<bool>,
    mode: Option<String>,
    connect_url: Option<String>,
    authorize_url: Option<String>,
    pat_header_name: Option<String>,
    pat_value_prefix: Option<String>,
}

pub(crate) enum Vended {
    /// The one header that carries it.
    Credential(Headers),
    /// The backend is to be called without one, for this reason.
    Nothing(&'static str),
}

pub(crate) async fn vend(
    host: &impl Host,
    vend: &Vend,
    egress: &Egress,
    internal_token: &[u8],
    timeout: Millis,
) -> Result<Vended, Error> {
    let path = &egress.server_path;
    let mut headers = Headers::default();
    headers.push("Content-Type", "application/json");
    headers.push("Authorization", vend.key.bearer(host.unix_seconds(), host.random()));
    if !internal_token.is_empty() {
        headers.push("X-Internal-Token", internal_token);
    }
    let body = [r#"{"server_path":"#, &json::quoted(path), "}"].concat();
    let request = Outgoing {
        body: &[body.as_bytes()],
        ..Outgoing::to_service(HttpMethod::Post, &vend.location, &headers)
    };

    let down = |why: &dyn std::fmt::Display| {
        Fault::VendDown.because(format!("no credential for {path}: the vend {why}"))
    };
    let refused = |status| {
        Fault::VendRefused.because(format!("no credential for {path}: the vend refused with HTTP {status}"))
    };
    match wait::fetch(host, timeout, &request).await.map_err(|failure| down(&failure))? {
        (200, body) => interpret(serde_json::from_slice(&body).map_err(|_| down(&"sent an unreadable answer"))?, path),
        (404, _) => Ok(Vended::Nothing("the vend answered 404, so egress credentials are off")),
        (401, _) => Err(refused(401).with_hint(
            "likely its secret is not the one in nginx's environment, the clocks differ, or no internal token was issued",
        )),
        (403, _) => Err(refused(403).with_hint("likely the URL in mcp_egress is not the one registered for this server path")),
        (status @ 400..500, _) if status != 429 => Err(refused(status)),
        (status, _) => Err(down(&format_args!("answered HTTP {status}"))),
    }
}

fn interpret(reply: Reply, path: &str) -> Result<Vended, Error> {
    let given = |text: Option<String>| text.filter(|text| !text.is_empty());
    let refused = |why| Err(Fault::VendRefused.because(format!("no credential for {path}: {why}")));
    if let Some(token) = given(reply.access_token) {
        let name = given(reply.pat_header_name);
        let name = name.as_deref().unwrap_or("Authorization");
        if !headers::is_token(name.as_bytes()) || headers::is_protocol(name) {
            return refused("the vend named a header that can't carry one");
        }
        let mut header = Headers::default();
        if !header.push(name, [reply.pat_value_prefix.as_deref().unwrap_or("Bearer "), &token].concat()) {
            return refused("the vended value has a line break or another control character");
        }
        return Ok(Vended::Credential(header));
    }
    let link = given(reply.connect_url).or(given(reply.authorize_url));
    match (reply.mode.as_deref(), reply.consent_required, link) {
        (Some("obo_exchange"), ..) => refused("its egress mode, obo_exchange, is not supported"),
        (Some("pat"), Some(true), _) => Err(Fault::Consent(None)
            .because(format!("{path} needs your personal access token: add one under Connected Accounts"))),
        (_, Some(true), Some(link)) => {
            Err(Fault::Consent(Some(link)).because(format!("{path} needs your authorization")))
        }
        (None, Some(true), None) => {
            Ok(Vended::Nothing("the server has no egress mode, or the caller is a machine"))
        }
        _ => refused("the vend's answer has neither a token nor a known reason"),
    }
}

/// Has the issuer authorise the client's request again, for an internal token that is bound to `egress`.
pub(crate) async fn issue_token(
    host: &impl Host,
    issuer: &crate::config::Location,
    egress: &Egress,
    timeout: Millis,
) -> Result<Vec<u8>, Error> {
    let mut exchange = host.reauthorize(issuer, &egress.upstream_url);
    let answer = async {
        let status = wait::status(&mut exchange).await?;
        wait::short_body(&mut exchange).await.map(|_| status)
    };
    let status = wait::within(host, timeout, pin!(answer)).await.unwrap_or(Err(Failure::TimedOut));
    let failed = |fault: Fault, why: &dyn std::fmt::Display| {
        fault.because(format!("no credential for {}: {} {why}", egress.server_path, issuer.name))
    };
    match status.map_err(|failure| failed(Fault::VendDown, &failure))? {
        200..300 => Ok(exchange.header("x-internal-token").unwrap_or_default().into()),
        403 if exchange.header("x-ratelimit-throttled").is_some() => {
            Err(failed(Fault::TooMany, &"is throttling this caller"))
        }
        status @ (401 | 403) => Err(failed(Fault::Forbidden, &format_args!("refused with HTTP {status}"))),
        status => Err(failed(Fault::VendDown, &format_args!("answered HTTP {status}"))),
    }
}
