//! Two users call three MCP servers through one nginx endpoint. `scripts/demo` builds and runs this.

use std::env;
use std::error::Error;
use std::process::ExitCode;

use mcp_router_tests::{Backend, Egress, Gateway, Location, Registry, Request, Site};
use rmcp::ServiceExt;
use rmcp::model::CallToolRequestParams;
use rmcp::transport::StreamableHttpClientTransport;
use rmcp::transport::streamable_http_client::StreamableHttpClientTransportConfig;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

type Outcome = Result<(), Box<dyn Error>>;

const USERS: [&str; 2] = ["alice", "bob"];
const TOOLS: [&str; 3] = ["jira_echo", "wiki_echo", "docs_echo"];

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let keep = arguments == ["--keep"];
    if !keep && !arguments.is_empty() {
        eprintln!("usage: demo [--keep]");
        return ExitCode::from(2);
    }
    match run(keep).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("demo: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn run(keep: bool) -> Outcome {
    let (jira, wiki, docs) =
        (Backend::stateful("jira"), Backend::stateless("wiki"), Backend::stateful("docs"));
    let own_header = Egress::Pat { header: "Private-Token", prefix: "" };
    let gateway = Site::new()
        .location(Location::new("/jira", &jira.url()).egress(own_header))
        .location(Location::new("/wiki", &wiki.url()).egress(Egress::OAuth))
        .backend("/docs", &docs)
        .tool("jira_echo", "/jira", "echo")
        .tool("wiki_echo", "/wiki", "echo")
        .tool("docs_echo", "/docs", "echo")
        .start()
        .await;
    println!("nginx serves three backends as one MCP server, at {}", gateway.endpoint("dev"));
    println!("  jira  takes each user's personal token");
    println!("  wiki  takes each user's OAuth token, and keeps no sessions");
    println!("  docs  takes no credential");

    for user in USERS {
        gateway.registry.connect(user, "/jira", &format!("jira-token-of-{user}"));
        gateway.registry.connect(user, "/wiki", &format!("wiki-token-of-{user}"));
        call_every_tool(&gateway, user).await?;
    }
    for (name, backend) in [("jira", &jira), ("wiki", &wiki), ("docs", &docs)] {
        report(name, backend)?;
    }
    println!("\nNo backend received a user's gateway token.");

    if keep { serve_until_interrupted(&gateway).await } else { Ok(()) }
}

async fn call_every_tool(gateway: &Gateway, user: &str) -> Outcome {
    let token = Registry::token(user);
    println!("\n{user} connects with the official Rust SDK and the token {token}");
    let config = StreamableHttpClientTransportConfig::with_uri(gateway.endpoint("dev")).auth_header(token);
    let http = reqwest::Client::builder().no_proxy().build()?;
    let client = ().serve(StreamableHttpClientTransport::with_client(http, config)).await?;

    let listed: Vec<_> = client.list_all_tools().await?.into_iter().map(|tool| tool.name).collect();
    println!("  tools/list            -> {}", listed.join(", "));
    for tool in TOOLS {
        let arguments = serde_json::from_value(json!({"from": user}))?;
        let result = client.call_tool(CallToolRequestParams::new(tool).with_arguments(arguments)).await?;
        let text =
            result.content.first().and_then(|content| content.as_text()).ok_or("a result without text")?;
        if result.is_error == Some(true) {
            return Err(format!("{tool} failed: {}", text.text).into());
        }
        println!("  tools/call {tool}  -> {}", text.text);
    }
    client.cancel().await?;
    Ok(())
}

fn report(name: &str, backend: &Backend) -> Outcome {
    println!("\n{name} received");
    for request in backend.requests() {
        if USERS.iter().any(|user| request.contains(&Registry::token(user))) {
            return Err(format!("a gateway token reached {name}: {request:?}").into());
        }
        let tool = request.json()["params"]["name"].as_str().unwrap_or_default().to_owned();
        println!("  {:<27}{}", format!("{} {tool}", request.rpc_method()), caller(&request));
    }
    Ok(())
}

/// The headers that tell a backend who is calling.
fn caller(request: &Request) -> String {
    let shown = |name| Some(format!("{name}: {}", request.header(name)?));
    ["Authorization", "Private-Token", "X-User"].into_iter().filter_map(shown).collect::<Vec<_>>().join(", ")
}

async fn serve_until_interrupted(gateway: &Gateway) -> Outcome {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    // From here on the requests are someone else's, and their mistakes are no failure of the demo.
    gateway.allow_log("*");
    gateway.registry.grant_all_methods("alice");
    println!("\nStill running, for any MCP client that speaks streamable HTTP. Ctrl-C stops it.");
    println!("  URL     {}", gateway.endpoint("dev"));
    println!("  Header  Authorization: Bearer {}", Registry::token("alice"));
    println!("  Config  {}", gateway.path("nginx.conf").display());
    println!("  Log     {}", gateway.path("error.log").display());
    tokio::select! {
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
    Ok(())
}
