//! A client for what the rig's own doesn't speak: TLS and compression.

use std::fs;
use std::process::Command;

use mcp_router_tests::Nginx;
use serde_json::json;
use tempfile::TempDir;
use tokio::task::spawn_blocking;

/// A self-signed certificate for `localhost`, in one file with its key.
pub(super) struct Certificate(TempDir);

impl Certificate {
    pub(super) fn new(common_name: &str) -> Self {
        let arguments = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -keyout - \
             -subj /CN={common_name} -addext subjectAltName=DNS:localhost,IP:127.0.0.1"
        );
        let certificate = Self(TempDir::new().unwrap());
        fs::write(certificate.path(), output(Command::new("openssl").args(arguments.split(' ')))).unwrap();
        certificate
    }

    pub(super) fn path(&self) -> String {
        self.0.path().join("certificate.pem").display().to_string()
    }

    /// What a server needs to present it.
    pub(super) fn directives(&self) -> String {
        format!("ssl_certificate {0}; ssl_certificate_key {0};", self.path())
    }
}

#[derive(Debug)]
pub(super) struct Answer {
    pub(super) status: u16,
    /// Such as `HTTP/2`.
    pub(super) protocol: String,
    /// In lower case.
    pub(super) headers: String,
    pub(super) body: String,
}

/// Calls a tool at `/mcp` over HTTPS, as a stateless client that wants progress.
pub(super) async fn call(nginx: &Nginx, server: &Certificate, tool: &str, options: &[&str]) -> Answer {
    let params = json!({"name": tool, "_meta": {"progressToken": 1}});
    let message = nginx.client_at("/mcp").stateless().message("tools/call", params);
    let mut curl = Command::new("curl");
    curl.args(["--disable", "--silent", "--show-error", "--include", "--noproxy", "*", "--max-time", "60"])
        .args(["--cacert", &server.path(), "--data", &message.to_string()])
        .args(["--header", "Accept: application/json, text/event-stream"])
        .args(["--header", "MCP-Protocol-Version: 2026-07-28", "--header", "Mcp-Method: tools/call"])
        .args(["--header", &format!("Mcp-Name: {tool}")])
        .args(options)
        .arg(format!("https://{}/mcp", nginx.address()));

    // The backends run on this thread.
    let text = spawn_blocking(move || output(&mut curl)).await.unwrap();

    let (head, body) = text.split_once("\r\n\r\n").unwrap();
    let mut words = head.split(' ');
    let (protocol, status) = (words.next().unwrap().to_owned(), words.next().unwrap().parse().unwrap());
    Answer { status, protocol, headers: head.to_lowercase(), body: body.to_owned() }
}

fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}
