//! The methods that open, describe, tune and end a client's relation to the router.

use serde_json::json;

use super::access;
use super::context::Context;
use crate::config::Settings;
use crate::host::{Host, HttpMethod};
use crate::json::Object;
use crate::protocol::request::Request;
use crate::protocol::{self, Error, Fault, IMPLEMENTATION, Outcome, Severity, Version, meta};
use crate::session::{Post, Profile, Session};

/// A longer `clientInfo`, as with an inline icon, is cut down to its name and version.
const MAX_CLIENT_INFO: usize = 512;

pub(super) fn allowed_methods(settings: &Settings) -> &'static str {
    match (settings.listen, settings.store.is_none()) {
        (true, true) => "GET, POST, DELETE",
        (true, false) => "GET, POST",
        (false, true) => "POST, DELETE",
        (false, false) => "POST",
    }
}

/// No backend is asked: each is reached on first use, so a dead one can't keep a client out.
pub(super) async fn initialize<H: Host>(cx: &Context<'_, H>, request: &Request<'_>) -> Result<(), Error> {
    let asked = request.params.text("protocolVersion").and_then(|name| Version::parse(&*name));
    let version = asked.unwrap_or(Version::LAST_WITH_SESSIONS).min(Version::LAST_WITH_SESSIONS);
    let declared = request.params.get("capabilities").filter(|json| json.starts_with('{') && *json != "{}");
    let profile = Profile {
        version: Some(version),
        capabilities: declared.map(|declared| protocol::without_tasks(declared).into()),
        client_info: request.params.object("clientInfo").and_then(|info| client_info(&info)).map(Into::into),
        ..Profile::default()
    };
    let session = Session::open(cx.account, profile, access::session_headers(cx)).await?;
    let (version, capabilities) = (version.name(), capabilities(cx));
    let result = format!(
        r#"{{"protocolVersion":"{version}","capabilities":{capabilities},"serverInfo":{IMPLEMENTATION}}}"#
    );
    cx.reply.answer(Outcome::Ok, 200, &[("Mcp-Session-Id", &session.id)], "result", &result);
    Ok(())
}

/// None unless it has what backends insist on.
fn client_info(info: &Object<'_>) -> Option<String> {
    let essentials = ["name", "version"].map(|key| (key, info.get(key).filter(|json| json.starts_with('"'))));
    let forms = [info.with(&[]), Object::default().with(&essentials)];
    forms
        .into_iter()
        .find(|form| form.len() <= MAX_CLIENT_INFO)
        .filter(|_| essentials.iter().all(|(_, value)| value.is_some()))
}

pub(super) fn discover<H: Host>(cx: &Context<'_, H>) -> Result<(), Error> {
    cx.reply.result(&Object::default().with(&[
        ("resultType", Some(r#""complete""#)),
        ("supportedVersions", Some(&json!(Version::NEWEST_FIRST).to_string())),
        ("capabilities", Some(&capabilities(cx))),
        ("ttlMs", Some(&cx.settings().list_cache.to_string())),
        ("cacheScope", Some(r#""private""#)),
        ("_meta", Some(&Object::default().with(&[(meta::SERVER_INFO, Some(IMPLEMENTATION))]))),
    ]))
}

fn capabilities<H: Host>(cx: &Context<'_, H>) -> String {
    let settings = cx.settings();
    let has_imports = cx.account.router.catalog().is_none_or(|catalog| !catalog.imports.is_empty());
    let (list, resources) = match settings.listen {
        true => (r#"{"listChanged":true}"#, r#"{"listChanged":true,"subscribe":true}"#),
        false => (r#"{"listChanged":false}"#, r#"{"listChanged":false,"subscribe":false}"#),
    };
    Object::default().with(&[
        ("tools", Some(list)),
        ("prompts", has_imports.then_some(list)),
        ("resources", has_imports.then_some(resources)),
        ("completions", has_imports.then_some("{}")),
        ("logging", settings.offer_logging.then_some("{}")),
    ])
}

pub(super) async fn set_level<H: Host>(cx: &Context<'_, H>, request: &Request<'_>) -> Result<(), Error> {
    let catalog = cx.catalog()?;
    let level: Option<Severity> = request.params.value("level");
    let level = level.ok_or_else(|| {
        Fault::InvalidParams.because(r#""level" must be a log level, from debug to emergency"#)
    })?;
    cx.session()?.update(cx.account, |profile| profile.log_level = Some(level)).await?;
    let params = json!({ "level": level }).to_string();
    cx.with_open_sessions(catalog.backends(), "a log level was not passed on", async |channel| {
        if !channel.link.lacks("logging") {
            // The router filters by level too, so a refusal changes nothing.
            _ = channel.ask(&request.method, &params, None, &mut { cx.settings().max_message_size }).await?;
        }
        Ok(())
    })
    .await;
    cx.reply.result("{}")
}

/// Repeats a notification without params to every backend session.
pub(super) async fn announce<H: Host>(cx: &Context<'_, H>, catalog: &crate::catalog::Catalog, method: &str) {
    let post = Post::of(None, protocol::message(None, method, None));
    cx.with_open_sessions(catalog.backends(), "a notification was not passed on", async |channel| {
        channel.tell(&post).await
    })
    .await;
}

pub(super) async fn delete<H: Host>(cx: &mut Context<'_, H>) -> Result<(), Error> {
    cx.resume_session().await?;
    let (cx, catalog) = (&*cx, cx.account.router.catalog().unwrap_or_default());
    cx.session()?.close(cx.account);
    // The client need not wait for the answer, and its backends' sessions must end all the same.
    cx.host.outlive_client();
    cx.with_open_sessions(catalog.backends(), "a backend session was not ended", async |channel| {
        let has_state = channel.link.session.is_some();
        if has_state { channel.tell(&Post::bodiless(HttpMethod::Delete)).await } else { Ok(()) }
    })
    .await;
    cx.session()?.unlink(cx.account, catalog.backends());
    cx.reply.accept(200)
}
