//! The tour of t/sdk/README.md on the official Rust SDK.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use mcp_router_tests::eventually;
use rmcp::model::*;
use rmcp::service::{NotificationContext, PeerRequestOptions, RequestContext, RunningService};
use rmcp::transport::StreamableHttpClientTransport;
use rmcp::{ClientHandler, ClientLifecycleMode, ClientServiceExt, RoleClient};
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::{model, name_of};
use crate::protocol::Era;

type Client = RunningService<RoleClient, Tourist>;

#[derive(Default)]
struct Tourist {
    progressed: Notify,
    tools_changed: Arc<AtomicBool>,
}

impl ClientHandler for Tourist {
    fn get_info(&self) -> ClientConfig {
        let info = json!({"name": "tour", "version": "1.0.0"});
        model(
            json!({"protocolVersion": "2025-11-25", "capabilities": {"elicitation": {"form": {}}}, "clientInfo": info}),
        )
    }

    async fn create_elicitation(
        &self,
        _: ElicitRequestParams,
        _: RequestContext<RoleClient>,
    ) -> Result<ElicitResult, ErrorData> {
        Ok(model(json!({"action": "accept", "content": {"name": "Ada"}})))
    }

    async fn on_progress(&self, _: ProgressNotificationParam, _: NotificationContext<RoleClient>) {
        self.progressed.notify_one();
    }

    async fn on_tool_list_changed(&self, _: NotificationContext<RoleClient>) {
        self.tools_changed.store(true, Ordering::Relaxed);
    }
}

pub(super) async fn tour(url: &str, era: Era, prefixes: &[String]) -> Value {
    let lifecycle = match era {
        Era::Session => ClientLifecycleMode::Initialize,
        Era::Stateless => ClientLifecycleMode::Auto {
            preferred_versions: vec![ProtocolVersion::V_2026_07_28],
            legacy_version: None,
        },
    };
    let transport = StreamableHttpClientTransport::from_uri(url);
    let client = Tourist::default().serve_with_lifecycle(transport, lifecycle).await.unwrap();
    if era == Era::Stateless {
        let mut subscription = client.listen(model(json!({"toolsListChanged": true}))).await.unwrap();
        let changed = client.service().tools_changed.clone();
        tokio::spawn(async move {
            while let Ok(Some(_)) = subscription.next().await {
                changed.store(true, Ordering::Relaxed);
            }
        });
    }

    let mut report = json!({
        "version": client.peer_info().unwrap().protocol_version,
        "tools": sorted(client.list_all_tools().await.unwrap(), |tool| tool.name.into_owned()),
        "prompts": sorted(client.list_all_prompts().await.unwrap(), |prompt| prompt.name),
        "resources": sorted(client.list_all_resources().await.unwrap(), |resource| resource.uri),
    });
    let mut visits = Vec::new();
    for prefix in prefixes {
        visits.push(visit(&client, era, prefix).await);
    }
    report["visits"] = visits.into();
    client.cancel().await.unwrap();
    report
}

fn sorted<T>(items: Vec<T>, name: impl Fn(T) -> String) -> Vec<String> {
    let mut names: Vec<_> = items.into_iter().map(name).collect();
    names.sort();
    names
}

async fn visit(client: &Client, era: Era, prefix: &str) -> Value {
    let params =
        |name: &str, arguments: Value| json!({"name": format!("{prefix}{name}"), "arguments": arguments});
    let call = async |tool, arguments| json!(client.call_tool(model(params(tool, arguments))).await.unwrap());
    let run = async |tool| call(tool, json!({})).await["content"][0]["text"].take();
    let read = async |uri: String| {
        json!(client.read_resource(model(json!({"uri": uri}))).await.unwrap())["contents"][0]["text"].take()
    };

    let whoami = run("whoami").await;
    let (label, backend_era) = whoami.as_str().and_then(|text| text.split_once(' ')).unwrap();

    let hang = model(json!({"method": "tools/call", "params": params("hang", json!({}))}));
    let hanging = client.send_cancellable_request(hang, PeerRequestOptions::no_options()).await.unwrap();
    client.service().progressed.notified().await;
    hanging.cancel(None).await.unwrap();

    // Nothing tells a session client when its stream has reached the backend.
    let changed = &client.service().tools_changed;
    changed.store(false, Ordering::Relaxed);
    eventually("the announcement", async || {
        run("announce").await == "announced" && changed.load(Ordering::Relaxed)
    })
    .await;

    let prompt = client.get_prompt(model(params("visit", json!({"city": "Oslo"})))).await.unwrap();
    json!({
        "whoami": whoami,
        "echo": call("echo", json!({"text": " Grüße, 世界"})).await["content"][0]["text"],
        "add": call("add", json!({"a": 2, "b": 3})).await["structuredContent"],
        "ask": if backend_era == name_of(era) { run("ask").await } else { Value::Null },
        "hang": run("await_cancel").await,
        "prompt": json!(prompt)["messages"][0]["content"]["text"],
        "completion": client.complete_prompt_simple(format!("{prefix}visit"), "city", "Par").await.unwrap(),
        "resource": read(format!("memo://{label}/today")).await,
        "template": read(format!("memo://{label}/notes/7")).await,
    })
}
