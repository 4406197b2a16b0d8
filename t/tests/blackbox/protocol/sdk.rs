//! Every official SDK's client, in both eras, against every official SDK's server. See t/sdk/README.md.

mod client;
mod server;

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use mcp_router_tests::{Backend, Nginx, in_time, repository};
use serde_json::{Value, json};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::Era::{self, Session};
use super::STATELESS_VERSION;
use super::router::importing;

const LABELS: [&str; 3] = ["both", "session", "stateless"];
const TOOLS: [&str; 7] = ["add", "announce", "ask", "await_cancel", "echo", "hang", "whoami"];

/// Longer than the rig's: loading an SDK takes seconds of CPU, and many tours may start at once.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Clone, Copy)]
enum Sdk {
    TypeScript,
    Python,
    Rust,
}

macro_rules! tours {
    ($($name:ident: $client:ident,)+) => {$(
        mod $name {
            use super::Sdk::*;
            use crate::protocol::Era::{Session, Stateless};
            cases!(tour:
                session_over_typescript($client, Session, TypeScript),
                session_over_python($client, Session, Python),
                session_over_rust($client, Session, Rust),
                stateless_over_typescript($client, Stateless, TypeScript),
                stateless_over_python($client, Stateless, Python),
                stateless_over_rust($client, Stateless, Rust)
            );
        }
    )+};
}

tours! {
    typescript_client: TypeScript,
    python_client: Python,
    rust_client: Rust,
}

async fn tour(client: Sdk, era: Era, server: Sdk) {
    let servers = Servers::start(server).await;
    let backends = LABELS.map(|label| (label, servers.url(label)));
    let nginx = Nginx::start(importing(&backends, "mcp_user tourist;").workers(2)).await;
    // After a list change the TypeScript client omits mirrored arguments, until a refusal makes it list again.
    nginx.allow_log("[warn]*mcp_router:*mcp-param-text");
    let (url, prefixes) = (nginx.url("/mcp"), LABELS.map(|label| format!("{label}_")));

    let report = match client.script("client") {
        Some(mut command) => Process::spawn(command.arg(url).arg(name_of(era)).args(prefixes)).report().await,
        None => in_time("the tour", client::tour(&url, era, &prefixes)).await,
    };

    assert_eq!(report, expected_report(era), "{report:#}");
}

fn name_of(era: Era) -> &'static str {
    if era == Session { "session" } else { "stateless" }
}

fn expected_report(era: Era) -> Value {
    let visit = |label| {
        let spoken = if label == "both" { name_of(era) } else { label };
        json!({
            "whoami": format!("{label} {spoken}"),
            "echo": " Grüße, 世界",
            "add": {"sum": 5},
            "ask": (spoken == name_of(era)).then_some("Hello, Ada"),
            "hang": "cancelled",
            "prompt": format!("{label} visits Oslo"),
            "completion": ["Paris"],
            "resource": format!("{label} today"),
            "template": format!("{label} note 7"),
        })
    };
    json!({
        "version": if era == Session { "2025-11-25" } else { STATELESS_VERSION },
        "tools": LABELS.map(|label| TOOLS.map(|tool| format!("{label}_{tool}"))).concat(),
        "prompts": LABELS.map(|label| format!("{label}_visit")),
        "resources": LABELS.map(|label| format!("memo://{label}/today")),
        "visits": LABELS.map(visit),
    })
}

impl Sdk {
    /// The command for its `client` or `server`, unless that runs in this process.
    fn script(self, role: &str) -> Option<Command> {
        let (interpreter, extension) = match self {
            Self::TypeScript => ("node_modules/.bin/node", "ts"),
            Self::Python => ("venv/bin/python", "py"),
            Self::Rust => return None,
        };
        let mut command = Command::new(repository().join("target/sdk").join(interpreter));
        command.arg(repository().join(format!("t/sdk/{role}.{extension}"))).env("no_proxy", "*");
        Some(command)
    }
}

enum Servers {
    Script { port: String, _process: Process },
    InProcess([Backend; 3]),
}

impl Servers {
    async fn start(sdk: Sdk) -> Self {
        let Some(mut command) = sdk.script("server") else {
            return Self::InProcess(LABELS.map(server::start));
        };
        let mut process = Process::spawn(&mut command);
        Self::Script { port: process.first_line().await, _process: process }
    }

    fn url(&self, label: &str) -> String {
        match self {
            Self::Script { port, .. } => format!("http://127.0.0.1:{port}/{label}"),
            Self::InProcess(backends) => {
                backends[LABELS.iter().position(|&known| known == label).unwrap()].url()
            }
        }
    }
}

/// A peer's process, which ends with the test. What it says on stderr is shown if the test fails.
struct Process(Child);

impl Process {
    fn spawn(command: &mut Command) -> Self {
        let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = child.unwrap_or_else(|error| panic!("{error}: run t/sdk/install for {command:?}"));
        let stderr = BufReader::new(child.stderr.take().unwrap());
        std::thread::spawn(|| stderr.lines().map_while(Result::ok).for_each(|line| eprintln!("{line}")));
        Self(child)
    }

    async fn first_line(&mut self) -> String {
        let stdout = BufReader::new(self.0.stdout.take().unwrap());
        let line = timeout(PATIENCE, spawn_blocking(|| stdout.lines().next())).await.expect("a peer in time");
        line.unwrap().expect("a peer that prints a line before it exits").unwrap()
    }

    async fn report(mut self) -> Value {
        serde_json::from_str(&self.first_line().await).expect("a report in JSON")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // It may have exited already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// One of the Rust SDK's types, written as the JSON that it stands for.
fn model<T: serde::de::DeserializeOwned>(json: Value) -> T {
    serde_json::from_value(json).expect("valid MCP")
}
