//! Sends a user to a URL: as URL elicitation where the client has that, and otherwise as text.

use std::borrow::Cow;

use serde_json::{Map, Value, json};

use super::context::Context;
use crate::host::Host;
use crate::json::{self, Object};
use crate::protocol::error::code;
use crate::protocol::request::Request;
use crate::protocol::{Era, Error, Fault, Outcome, Version, id, meta};

/// Starts the keys of the router's own `inputRequests`.
const OUR_KEYS: &str = "mcp-router/";

fn elicits_urls<H: Host>(cx: &Context<'_, H>, request: &Request<'_>) -> bool {
    let declared = match &cx.session {
        Some(session) => {
            session.record.profile.capabilities.as_deref().filter(|_| cx.version >= Version::Nov2025)
        }
        None => request.meta.get(meta::CAPABILITIES).filter(|_| request.method != "completion/complete"),
    };
    declared.and_then(|declared| Object::parse(declared)?.object("elicitation")?.get("url")).is_some()
        && !has_declined(request)
}

/// Answers a request whose backend the user has not connected yet.
pub(super) fn ask<H: Host>(cx: &Context<'_, H>, request: &Request<'_>, error: Error) -> Result<(), Error> {
    let (member, value) = match &error.fault {
        Fault::Consent(Some(url)) if elicits_urls(cx, request) => match cx.era {
            Era::Stateless => ("result", input_required(request, [(&*error.message, &**url)])),
            Era::Session => {
                let id = id::fresh(cx.host);
                let elicitation = json!({ "mode": "url", "elicitationId": id::value(&id), "url": url, "message": error.message });
                let data = json!({ "elicitations": [elicitation] });
                (
                    "error",
                    json!({ "code": code::URL_ELICITATION, "message": error.for_client(), "data": data }),
                )
            }
        },
        // A model reads a tool's error, and can tell the user.
        _ if request.method == "tools/call" => {
            let mut result =
                json!({ "content": [{ "type": "text", "text": error.for_client() }], "isError": true });
            if cx.era == Era::Stateless {
                result["resultType"] = "complete".into();
            }
            ("result", result)
        }
        _ => return Err(error),
    };
    cx.host.log(error.log_level(), format_args!("{error}"));
    cx.reply.answer(Outcome::ConsentRequired, 200, &[], member, &value.to_string());
    Ok(())
}

/// Turns a session backend's error -32042 into what a stateless client understands.
pub(super) fn bridge<H: Host>(
    cx: &Context<'_, H>,
    request: &Request<'_>,
    location: &str,
    error: &Object<'_>,
) -> Result<(), Error> {
    let elicitations = error.object("data").and_then(|data| json::elements(data.get("elicitations")?));
    let links: Vec<_> = (elicitations.into_iter().flatten().filter_map(Object::parse))
        .filter_map(|one| Some((one.text("message").unwrap_or_default(), one.text("url")?)))
        .collect();
    if links.is_empty() || !elicits_urls(cx, request) {
        let url = links.first().map(|(_, url)| url.to_string());
        return Err(
            Fault::Consent(url).because(format!("backend {location} needs something of you in a browser"))
        );
    }
    let result = input_required(request, links.iter().map(|(message, url)| (&**message, &**url)));
    cx.reply.answer(Outcome::ConsentRequired, 200, &[], "result", &result.to_string());
    Ok(())
}

fn input_required<'a>(request: &Request<'_>, links: impl IntoIterator<Item = (&'a str, &'a str)>) -> Value {
    let requests = links.into_iter().enumerate().map(|(index, (message, url))| {
        let params = json!({ "mode": "url", "message": message, "url": url });
        (format!("{OUR_KEYS}{index}"), json!({ "method": "elicitation/create", "params": params }))
    });
    let mut result =
        json!({ "resultType": "input_required", "inputRequests": requests.collect::<Map<_, _>>() });
    // The router keeps no state of its own: on the retry it asks the vend again. A backend's has to come back.
    if let Some(state) = request.params.text("requestState") {
        result["requestState"] = state.into();
    }
    result
}

/// Whether this is a retry whose user has said no, and must not be asked again and again.
fn has_declined(request: &Request<'_>) -> bool {
    let is_accepted = |response| {
        Object::parse(response).and_then(|response| response.text("action")).as_deref() == Some("accept")
    };
    let responses = request.params.object("inputResponses").unwrap_or_default();
    responses.iter().any(|(key, response)| key.starts_with(OUR_KEYS) && !is_accepted(response))
}

/// `inputResponses` as the backend should see them, if any are left.
pub(super) fn without_our_responses(responses: &str) -> Option<Cow<'_, str>> {
    let mut kept = Object::parse(responses).unwrap_or_default();
    let before = kept.len();
    kept.retain(|key| !key.starts_with(OUR_KEYS));
    match kept.len() {
        length if length == before => Some(responses.into()),
        0 => None,
        _ => Some(kept.with(&[]).into()),
    }
}
