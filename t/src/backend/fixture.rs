//! The tools, resources and prompts of a standard [`Backend`](super::Backend).

use std::borrow::Cow;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use rmcp::model::*;
use rmcp::service::RequestContext;
use rmcp::{RoleServer, ServerHandler};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::Kind;

type Context = RequestContext<RoleServer>;
type Page = Option<PaginatedRequestParams>;
type Outcome<T> = Result<T, ErrorData>;

/// The arguments of every call that ran, in any session.
pub(super) type Runs = Arc<Mutex<Vec<Value>>>;

pub(super) struct Fixture {
    name: String,
    kind: Kind,
    count: AtomicUsize,
    runs: Runs,
}

impl Fixture {
    pub(super) fn new(name: &str, kind: Kind, runs: Runs) -> Self {
        Self { name: name.to_owned(), kind, count: AtomicUsize::new(0), runs }
    }

    fn prompts(&self) -> [String; 2] {
        [format!("{}_intro", self.name), "greet".to_owned()]
    }
}

impl ServerHandler for Fixture {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(model(json!({"tools": {}, "resources": {}, "prompts": {}, "completions": {}})))
    }

    fn supported_protocol_versions(&self) -> Cow<'static, [ProtocolVersion]> {
        let in_era = |version: &&ProtocolVersion| {
            (**version == ProtocolVersion::V_2026_07_28) == (self.kind == Kind::Modern)
        };
        ProtocolVersion::KNOWN_VERSIONS.iter().filter(in_era).cloned().collect()
    }

    async fn list_tools(&self, _: Page, _: Context) -> Outcome<ListToolsResult> {
        let tools = ["echo", "whoami", "count", "progress", "fail"].map(|tool| {
            let description = format!("{tool} of {}", self.name);
            model(json!({"name": tool, "description": description, "inputSchema": {"type": "object"}}))
        });
        Ok(ListToolsResult::with_all_items(tools.into()))
    }

    async fn call_tool(&self, call: CallToolRequestParams, context: Context) -> Outcome<CallToolResponse> {
        let arguments = Value::Object(call.arguments.unwrap_or_default());
        self.runs.lock().unwrap().push(arguments.clone());
        let text = match &*call.name {
            "echo" => arguments.to_string(),
            "whoami" => self.name.clone(),
            "count" => format!("{}:{}", self.name, self.count.fetch_add(1, Ordering::Relaxed) + 1),
            "progress" => {
                report_progress(&context).await;
                "done".to_owned()
            }
            "fail" => return Ok(CallToolResult::error(vec![ContentBlock::text("it failed")]).into()),
            other => return Err(ErrorData::invalid_params(format!("no tool {other}"), None)),
        };
        Ok(CallToolResult::success(vec![ContentBlock::text(text)]).into())
    }

    async fn list_resources(&self, _: Page, _: Context) -> Outcome<ListResourcesResult> {
        Ok(ListResourcesResult::with_all_items(model(json!([
            {"uri": format!("note://{}/readme", self.name), "name": "readme"},
            {"uri": "note://shared", "name": "shared"},
        ]))))
    }

    async fn list_resource_templates(&self, _: Page, _: Context) -> Outcome<ListResourceTemplatesResult> {
        let template = json!({"uriTemplate": format!("note://{}/pages/{{page}}", self.name), "name": "page"});
        Ok(ListResourceTemplatesResult::with_all_items(vec![model(template)]))
    }

    async fn read_resource(
        &self,
        read: ReadResourceRequestParams,
        _: Context,
    ) -> Outcome<ReadResourceResponse> {
        let uri = read.uri;
        if uri != "note://shared" && !uri.starts_with(&format!("note://{}/", self.name)) {
            return Err(ErrorData::resource_not_found("no such resource", Some(json!({"uri": uri}))));
        }
        let contents = json!({"uri": uri, "text": format!("{uri} from {}", self.name)});
        Ok(ReadResourceResult::new(vec![model(contents)]).into())
    }

    async fn list_prompts(&self, _: Page, _: Context) -> Outcome<ListPromptsResult> {
        let prompts =
            self.prompts().map(|name| model(json!({"name": name, "arguments": [{"name": "topic"}]})));
        Ok(ListPromptsResult::with_all_items(prompts.into()))
    }

    async fn get_prompt(&self, prompt: GetPromptRequestParams, _: Context) -> Outcome<GetPromptResponse> {
        if !self.prompts().contains(&prompt.name) {
            return Err(ErrorData::invalid_params("no such prompt", None));
        }
        let content = json!({"type": "text", "text": format!("{} from {}", prompt.name, self.name)});
        Ok(GetPromptResult::new(vec![model(json!({"role": "user", "content": content}))]).into())
    }

    async fn complete(&self, _: CompleteRequestParams, _: Context) -> Outcome<CompleteResult> {
        Ok(CompleteResult::new(model(json!({"values": [self.name]}))))
    }
}

async fn report_progress(context: &Context) {
    let Some(token) = context.meta.get_progress_token() else { return };
    for step in 1..=3 {
        let progress = ProgressNotificationParam::new(token.clone(), step.into());
        // The caller may have left, which is its right.
        let _ = context.peer.notify_progress(progress).await;
    }
}

/// One of the SDK's types, written as the JSON that it stands for.
fn model<T: DeserializeOwned>(json: Value) -> T {
    serde_json::from_value(json).expect("valid MCP")
}
