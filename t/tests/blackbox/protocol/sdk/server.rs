//! The backends of t/sdk/README.md on the official Rust SDK.

use std::borrow::Cow;

use mcp_router_tests::{Backend, Gate, Kind, Port};
use rmcp::model::*;
use rmcp::service::{RequestContext, SubscriptionContext};
use rmcp::{RoleServer, ServerHandler};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::{TOOLS, model};
use crate::protocol::{said, tool};

type Context = RequestContext<RoleServer>;
type Page = Option<PaginatedRequestParams>;
type Outcome<T> = Result<T, ErrorData>;

pub(super) fn start(label: &'static str) -> Backend {
    let server = Server { label, cancelled: Gate::new(), changes: watch::Sender::default() };
    let kind = if label == "stateless" { Kind::Modern } else { Kind::Stateful };
    Backend::serving(Port::reserve(), kind, move || server.clone())
}

#[derive(Clone)]
struct Server {
    label: &'static str,
    cancelled: Gate,
    changes: watch::Sender<()>,
}

fn is_stateless(context: &Context) -> bool {
    context.protocol_version() == Some(ProtocolVersion::V_2026_07_28)
}

fn complete(result: Value) -> CallToolResponse {
    let mut complete = CallToolResult::success(model(result["content"].clone()));
    complete.structured_content = result.get("structuredContent").cloned();
    complete.into()
}

async fn ask(call: &CallToolRequestParams, context: &Context) -> CallToolResponse {
    let schema = json!({"type": "object", "properties": {"name": {"type": "string"}}});
    let params = json!({"mode": "form", "message": "Who?", "requestedSchema": schema});
    let question = json!({"method": "elicitation/create", "params": params});
    let answer = match &call.input_responses {
        Some(answers) => answers["who"].clone(),
        None if is_stateless(context) => {
            let interim = json!({"resultType": "input_required", "inputRequests": {"who": question}});
            return CallToolResponse::InputRequired(model(interim));
        }
        None => json!(context.peer.send_request(model(question)).await.expect("an answer")),
    };
    complete(said(&format!("Hello, {}", answer["content"]["name"].as_str().expect("a name"))))
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(model(
            json!({"tools": {"listChanged": true}, "resources": {}, "prompts": {}, "completions": {}}),
        ))
    }

    fn supported_protocol_versions(&self) -> Cow<'static, [ProtocolVersion]> {
        Cow::Borrowed(match self.label {
            "session" => &[ProtocolVersion::V_2025_11_25],
            "stateless" => &[ProtocolVersion::V_2026_07_28],
            _ => ProtocolVersion::KNOWN_VERSIONS,
        })
    }

    fn get_tool(&self, name: &str) -> Option<Tool> {
        let mut tool = tool(name);
        match name {
            "echo" => {
                tool["inputSchema"]["properties"] =
                    json!({"text": {"type": "string", "x-mcp-header": "Text"}})
            }
            "add" => tool["outputSchema"] = json!({"type": "object", "required": ["sum"]}),
            _ => {}
        }
        Some(model(tool))
    }

    async fn list_tools(&self, _: Page, _: Context) -> Outcome<ListToolsResult> {
        Ok(ListToolsResult::with_all_items(TOOLS.iter().filter_map(|name| self.get_tool(name)).collect()))
    }

    async fn call_tool(&self, call: CallToolRequestParams, context: Context) -> Outcome<CallToolResponse> {
        let arguments = json!(call.arguments);
        let result = match &*call.name {
            "whoami" => said(&format!(
                "{} {}",
                self.label,
                if is_stateless(&context) { "stateless" } else { "session" }
            )),
            "echo" => said(arguments["text"].as_str().expect("a text")),
            "add" => {
                let sum: i64 = ["a", "b"].iter().filter_map(|term| arguments[term].as_i64()).sum();
                json!({"content": [], "structuredContent": {"sum": sum}})
            }
            "ask" => return Ok(ask(&call, &context).await),
            "hang" => {
                let token = context.meta.get_progress_token().expect("a progress token");
                // The caller may leave as soon as it has the report.
                let _ = context.peer.notify_progress(ProgressNotificationParam::new(token, 1.0)).await;
                context.ct.cancelled().await;
                self.cancelled.open();
                said("too late")
            }
            "await_cancel" => {
                self.cancelled.opened().await;
                said("cancelled")
            }
            "announce" if is_stateless(&context) => {
                self.changes.send_replace(());
                said("announced")
            }
            "announce" => {
                context.peer.notify_tool_list_changed().await.expect("a session");
                said("announced")
            }
            other => return Err(ErrorData::invalid_params(format!("no tool {other}"), None)),
        };
        Ok(complete(result))
    }

    fn accepted_subscription_filter(&self, requested: &SubscriptionFilter) -> Option<SubscriptionFilter> {
        Some(requested.supported_by(&self.get_info().capabilities))
    }

    async fn listen(&self, context: SubscriptionContext) -> Outcome<()> {
        let mut changes = self.changes.subscribe();
        loop {
            tokio::select! {
                () = context.cancelled() => return Ok(()),
                _ = changes.changed() => drop(context.sink().notify_tool_list_changed().await),
            }
        }
    }

    async fn list_prompts(&self, _: Page, _: Context) -> Outcome<ListPromptsResult> {
        Ok(ListPromptsResult::with_all_items(model(
            json!([{"name": "visit", "arguments": [{"name": "city"}]}]),
        )))
    }

    async fn get_prompt(&self, prompt: GetPromptRequestParams, _: Context) -> Outcome<GetPromptResponse> {
        let text =
            format!("{} visits {}", self.label, json!(prompt.arguments)["city"].as_str().expect("a city"));
        Ok(GetPromptResult::new(model(json!([{"role": "user", "content": {"type": "text", "text": text}}])))
            .into())
    }

    async fn complete(&self, request: CompleteRequestParams, _: Context) -> Outcome<CompleteResult> {
        Ok(CompleteResult::new(model(json!({"values": [format!("{}is", request.argument.value)]}))))
    }

    async fn list_resources(&self, _: Page, _: Context) -> Outcome<ListResourcesResult> {
        let today = json!({"uri": format!("memo://{}/today", self.label), "name": "today"});
        Ok(ListResourcesResult::with_all_items(vec![model(today)]))
    }

    async fn list_resource_templates(&self, _: Page, _: Context) -> Outcome<ListResourceTemplatesResult> {
        let note = json!({"uriTemplate": format!("memo://{}/notes/{{id}}", self.label), "name": "note"});
        Ok(ListResourceTemplatesResult::with_all_items(vec![model(note)]))
    }

    async fn read_resource(
        &self,
        read: ReadResourceRequestParams,
        _: Context,
    ) -> Outcome<ReadResourceResponse> {
        let text = match read.uri.split_once("/notes/") {
            Some((_, id)) => format!("{} note {id}", self.label),
            None => format!("{} today", self.label),
        };
        Ok(ReadResourceResult::new(vec![model(json!({"uri": read.uri, "text": text}))]).into())
    }
}
