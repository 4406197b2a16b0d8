//! An MCP server of either era. It gives a result only to a request that arrived as it should.

use std::borrow::Cow;
use std::cell::Cell;
use std::fmt::Arguments;
use std::rc::Rc;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::response::Response;
use crate::inputs::Inputs;
use crate::job::{Egress, Era, Framing, Kind};
use crate::wire::Message;

const CAPABILITIES: &str = r#""capabilities":{"tools":{"listChanged":true},"resources":{},"prompts":{}}"#;
const SERVER_INFO: &str = r#"{"name":"bench-backend","version":"1"}"#;

pub(crate) struct Backend {
    pub(super) inputs: Rc<Inputs>,
    /// For each backend, its tools, resources and prompts as JSON arrays.
    lists: Vec<[String; 3]>,
    sessions: Cell<usize>,
    streams: Cell<usize>,
}

#[derive(Deserialize)]
struct Request<'a> {
    #[serde(borrow)]
    id: Option<&'a RawValue>,
    #[serde(default, borrow)]
    method: Cow<'a, str>,
    #[serde(default, borrow)]
    params: Params<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Params<'a> {
    name: &'a str,
    #[serde(borrow)]
    uri: Cow<'a, str>,
    #[serde(borrow)]
    arguments: CallArguments<'a>,
    #[serde(borrow, rename = "_meta")]
    meta: Meta<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct CallArguments<'a> {
    ticket: &'a str,
    user: &'a str,
    #[serde(borrow)]
    text: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
struct Meta<'a> {
    #[serde(borrow, rename = "progressToken")]
    progress_token: Option<&'a RawValue>,
    #[serde(rename = "io.modelcontextprotocol/protocolVersion")]
    version: Option<&'a str>,
}

/// An HTTP status, a JSON-RPC code, and a message.
struct Refusal(u16, i32, &'static str);

impl Backend {
    pub(crate) fn new(inputs: Rc<Inputs>) -> Self {
        let list = |backend, kind| {
            let own = inputs.items.iter().filter(|item| item.backend == backend);
            own.map(|item| item.listed(kind, "")).collect::<Value>().to_string()
        };
        let kinds = [Kind::Tools, Kind::Resources, Kind::Prompts];
        let lists = (0..inputs.job.backends).map(|backend| kinds.map(|kind| list(backend, kind))).collect();
        Self { inputs, lists, sessions: Cell::new(0), streams: Cell::new(0) }
    }

    /// How many listening streams have been opened here.
    pub(crate) fn streams(&self) -> usize {
        self.streams.get()
    }

    /// Answers as the backend numbered `index`. Its replicas differ in their `port`.
    pub(super) fn answer(&self, index: usize, port: u16, http: &Message, response: &mut Response) {
        match http.method() {
            "POST" => {}
            "GET" => {
                self.listen(response);
                return;
            }
            _ => return response.status(200).empty(),
        }
        let request = serde_json::from_slice::<Request>(&http.body).ok();
        let outcome = match &request {
            Some(request) => self.dispatch(index, port, http, request, response),
            None => Err(Refusal(400, -32700, "the backend can't parse the request")),
        };
        if let Err(Refusal(status, code, message)) = outcome {
            let id = request.and_then(|request| request.id).unwrap_or(RawValue::NULL);
            let version = self.inputs.job.backend_era.version();
            let error =
                format!(r#""code":{code},"message":"{message}","data":{{"supported":["{version}"]}}"#);
            response
                .status(status)
                .json(format_args!(r#"{{"jsonrpc":"2.0","id":{id},"error":{{{error}}}}}"#));
        }
    }

    fn dispatch(
        &self,
        index: usize,
        port: u16,
        http: &Message,
        request: &Request,
        response: &mut Response,
    ) -> Result<(), Refusal> {
        self.check_era(port, http, request)?;
        let Some(id) = request.id else {
            response.status(202).empty();
            return Ok(());
        };
        let Inputs { job, reply, structure, .. } = &*self.inputs;
        let version = job.backend_era.version();
        let ticket = request.params.arguments.ticket;
        let (complete, lifetime) = match job.backend_era {
            Era::Session => ("", ""),
            Era::Stateless => (r#","resultType":"complete""#, r#","ttlMs":60000,"cacheScope":"private""#),
        };
        let send = |response: &mut Response, members: Arguments| {
            self.frame(
                request,
                response,
                format_args!(r#"{{"jsonrpc":"2.0","id":{id},"result":{{{members}{complete}}}}}"#),
            );
        };
        let list = |response: &mut Response, kind: Kind| {
            let items = self.lists.get(index).map_or("[]", |lists| &lists[kind as usize]);
            let stamp =
                if job.lists_change { format!(r#","_meta":{{"request":{id}}}"#) } else { String::new() };
            send(response.status(200), format_args!(r#""{}":{items}{lifetime}{stamp}"#, kind.key()));
        };
        match &*request.method {
            "initialize" => {
                let count = self.sessions.replace(self.sessions.get() + 1);
                response.status(200).header(format_args!("Mcp-Session-Id: {port}-{count:030x}"));
                send(
                    response,
                    format_args!(
                        r#""protocolVersion":"{version}",{CAPABILITIES},"serverInfo":{SERVER_INFO}"#
                    ),
                );
            }
            "server/discover" => {
                send(
                    response.status(200),
                    format_args!(r#""supportedVersions":["{version}"],{CAPABILITIES}{lifetime}"#),
                );
            }
            "subscriptions/listen" => {
                let meta = format!(r#""_meta":{{"io.modelcontextprotocol/subscriptionId":{id}}}"#);
                let params = format!(r#"{{"notifications":{{"toolsListChanged":true}},{meta}}}"#);
                let method = "notifications/subscriptions/acknowledged";
                self.listen(response)
                    .event(format_args!(r#"{{"jsonrpc":"2.0","method":"{method}","params":{params}}}"#));
            }
            "tools/list" => list(response, Kind::Tools),
            "resources/list" => list(response, Kind::Resources),
            "prompts/list" => list(response, Kind::Prompts),
            "resources/templates/list" => {
                send(response.status(200), format_args!(r#""resourceTemplates":[]{lifetime}"#))
            }
            "tools/call" | "prompts/get" => {
                self.check_call(index, http, &request.params)?;
                let (open, close) = match &*request.method {
                    "prompts/get" => (r#""messages":[{"role":"user","content":"#, "}]"),
                    _ if job.structured => (r#""content":["#, r#"],"structuredContent":"#),
                    _ => (r#""content":["#, r#"],"isError":false"#),
                };
                send(
                    response.status(200),
                    format_args!(r#"{open}{{"type":"text","text":"{ticket} {reply}"}}{close}{structure}"#),
                );
            }
            "resources/read" => {
                let uri = &request.params.uri;
                send(
                    response.status(200),
                    format_args!(r#""contents":[{{"uri":"{uri}","text":"{reply}"}}]{lifetime}"#),
                );
            }
            _ => return Err(Refusal(200, -32601, "the backend has no such method")),
        }
        Ok(())
    }

    fn check_era(&self, port: u16, http: &Message, request: &Request) -> Result<(), Refusal> {
        let era = self.inputs.job.backend_era;
        if era == Era::Stateless {
            if request.params.meta.version != Some(era.version()) {
                return Err(Refusal(400, -32022, "Unsupported protocol version"));
            }
            let name = http.header("mcp-name").unwrap_or_default();
            let named = name == request.params.name || name == request.params.uri;
            if !named || http.header("mcp-method") != Some(&request.method) {
                return Err(Refusal(400, -32020, "the headers don't mirror the body"));
            }
        } else if request.method != "initialize" {
            let session = http.header("mcp-session-id").ok_or(Refusal(400, -32600, "Missing session ID"))?;
            if session.split('-').next().and_then(|owner| owner.parse().ok()) != Some(port) {
                return Err(Refusal(404, -32001, "Session not found"));
            }
        }
        Ok(())
    }

    fn check_call(&self, index: usize, http: &Message, params: &Params) -> Result<(), Refusal> {
        let require = |holds: bool, message| holds.then_some(()).ok_or(Refusal(200, -32602, message));
        let CallArguments { ticket, user, text } = params.arguments;
        let job = &self.inputs.job;

        let item = self.inputs.item_for(ticket.parse().unwrap_or_default());
        require(item.name == params.name && item.backend == index, "the backend got the wrong name")?;
        require(text.map(RawValue::get) == Some(&self.inputs.argument), "the backend got changed arguments")?;
        if job.egress != Egress::Direct {
            let owner = http.header("authorization").and_then(|value| value.strip_prefix("Bearer key-"));
            require(owner == Some(user), "the backend got the wrong credential")?;
        }
        if job.forwarded_headers {
            let forwarded = ["x-tenant", "x-project"].iter().all(|name| http.header(name) == Some(user));
            require(forwarded, "the backend got the wrong forwarded headers")?;
        }
        Ok(())
    }

    /// Sends a result as JSON, or after its progress events.
    fn frame(&self, request: &Request, response: &mut Response, message: Arguments) {
        let job = &self.inputs.job;
        if job.framing == Framing::Json {
            return response.json(message);
        }
        response.begin_events();
        if let Some(token) = request.params.meta.progress_token {
            let total = job.progress_events;
            for step in 1..=total {
                response.event(format_args!(
                    concat!(
                        r#"{{"jsonrpc":"2.0","method":"notifications/progress","#,
                        r#""params":{{"progressToken":{},"progress":{},"total":{}}}}}"#,
                    ),
                    token, step, total
                ));
                if job.framing == Framing::Trickle {
                    response.cut();
                }
            }
        }
        response.event(message).end_events();
    }

    /// Begins a stream that stays open.
    fn listen<'a>(&self, response: &'a mut Response) -> &'a mut Response {
        self.streams.set(self.streams.get() + 1);
        response.status(200).begin_events()
    }
}
