//! The backend's edge: writes a client's request anew, for the backend's names and era.

use serde_json::json;

use super::context::Context;
use super::resolve::Target;
use super::{client, consent};
use crate::Text;
use crate::catalog::listing::Kind;
use crate::headers::{self, Headers};
use crate::host::Host;
use crate::json::Writer;
use crate::protocol::mirror::{self, Param};
use crate::protocol::request::Request;
use crate::protocol::{self, Era, IMPLEMENTATION, Severity, Version, id, meta};
use crate::session::{Link, Post};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Subject {
    Tool,
    Prompt,
    Resource,
    Completion(Kind),
}

pub(super) struct Call<'a, 'r> {
    pub(super) request: &'a Request<'r>,
    pub(super) subject: Subject,
    pub(super) target: &'a Target<'a>,
    /// The arguments to mirror for a session client.
    pub(super) params: Vec<Param>,
    /// Stands in for the client's id and progress token where these may not be unique.
    pub(super) own_id: Option<Text>,
    /// The `requestState` with which the backend last put a session client's request off.
    pub(super) state: Option<String>,
    /// The answer depends on more than the backend can know, so no shared cache may keep it.
    pub(super) is_personal: bool,
}

impl Call<'_, '_> {
    /// The id that the backend sees.
    pub(super) fn id_for(&self, link: &Link) -> Text {
        match &self.own_id {
            Some(id) if link.era == Era::Session || self.state.is_some() => id.clone(),
            _ => Text::from(&*id::portable(self.request.id.unwrap_or("null"))),
        }
    }
}

pub(super) fn write<'r, H: Host>(cx: &Context<'_, H>, call: &Call<'_, 'r>, link: &Link) -> Post<'r> {
    let (request, id) = (call.request, call.id_for(link));
    let both_stateless = (cx.era, link.era) == (Era::Stateless, Era::Stateless);
    let mut head = String::with_capacity(if link.era == Era::Stateless { 512 } else { 192 });
    let mut message = protocol::start_message(&mut head, Some(&id), &request.method);
    let mut params = Writer::open(message.key("params"));
    for (key, value) in request.params.iter() {
        match (key, call.subject) {
            ("name", Subject::Tool | Subject::Prompt) => params.text("name", &call.target.name),
            ("uri", Subject::Resource) => params.text("uri", &call.target.name),
            ("ref", Subject::Completion(kind)) => params.foreign(key, &reference(kind, &call.target.name)),
            ("inputResponses", _) if both_stateless => {
                if let Some(responses) = consent::without_our_responses(value) {
                    params.foreign(key, &responses);
                }
            }
            ("requestState", _) if both_stateless => params.foreign(key, value),
            // No tasks are relayed, and a server that offers none must run the request as usual.
            ("arguments" | "_meta" | "task" | "inputResponses" | "requestState", _) => {}
            _ => params.foreign(key, value),
        }
    }
    if let Some(state) = &call.state {
        params.member("requestState", state);
    }
    if link.era == Era::Stateless || request.meta.len() > 0 {
        write_meta(cx, call, link, Writer::open(params.key("_meta")));
    }
    let arguments =
        request.params.get("arguments").map(|arguments| if arguments == "[]" { "{}" } else { arguments });
    if arguments.is_some() {
        params.key("arguments");
    }
    let headers = headers(cx, call, link, arguments.unwrap_or("{}"));
    Post {
        headers,
        bulk: arguments.unwrap_or(""),
        tail: "}}",
        repeatable: false,
        ..Post::of(Some(&id), head)
    }
}

fn reference(kind: Kind, name: &str) -> String {
    match kind {
        Kind::Prompts => json!({ "type": "ref/prompt", "name": name }),
        _ => json!({ "type": "ref/resource", "uri": name }),
    }
    .to_string()
}

fn write_meta<H: Host>(cx: &Context<'_, H>, call: &Call<'_, '_>, link: &Link, mut writer: Writer<'_>) {
    let both_stateless = (cx.era, link.era) == (Era::Stateless, Era::Stateless);
    for (key, value) in call.request.meta.iter() {
        match (key, &call.own_id) {
            (meta::CAPABILITIES, _) if both_stateless => writer.foreign(key, &protocol::without_tasks(value)),
            (meta::VERSION | meta::CAPABILITIES | meta::CLIENT_INFO | meta::LOG_LEVEL, _)
                if !both_stateless => {}
            (meta::PROGRESS_TOKEN, Some(id)) if link.era == Era::Session => writer.foreign(key, id),
            _ => writer.foreign(key, value),
        }
    }
    if let (Some(session), Era::Stateless) = (&cx.session, link.era) {
        let profile = &session.record.profile;
        writer.text(meta::VERSION, Version::STATELESS.name());
        // Questions in the middle of a call don't cross between the eras, so no way to answer them is declared.
        writer.member(meta::CAPABILITIES, "{}");
        writer.member(meta::CLIENT_INFO, profile.client_info.as_deref().unwrap_or(IMPLEMENTATION));
        // A session client that has set no level gets every message.
        writer.text(meta::LOG_LEVEL, profile.log_level.unwrap_or(Severity::Debug).name());
    }
    writer.close();
}

fn headers<H: Host>(cx: &Context<'_, H>, call: &Call<'_, '_>, link: &Link, arguments: &str) -> Headers {
    let mut headers = Headers::default();
    if let Some(version) = call.target.version {
        headers.push("X-MCP-Server-Version", version);
    }
    if link.era == Era::Session {
        return headers;
    }
    headers.push("Mcp-Method", &*call.request.method);
    if !matches!(call.subject, Subject::Completion(_)) {
        headers.push("Mcp-Name", &*mirror::encode(&call.target.name));
    }
    for param in &call.params {
        if let Some(value) = param.value(arguments) {
            headers.push(&param.header, &*mirror::encode(&value));
        }
    }
    if cx.era == Era::Stateless {
        let names = cx
            .host
            .client_headers()
            .map(|(name, _)| name)
            .filter(|name| name.starts_with(mirror::PARAM_PREFIX.as_bytes()));
        for name in names.filter(|name| headers::is_token(name)).filter_map(|name| str::from_utf8(name).ok())
        {
            client::pass_on(cx.host, &mut headers, name, client::header(cx.host, name));
        }
    }
    headers
}
