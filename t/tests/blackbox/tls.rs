//! Credentials over HTTPS: only to a backend whose certificate was verified.

use std::process::Command;

use mcp_router_tests::{Backend, Dns, Egress, Location, Port, Site, line};
use tempfile::TempDir;

/// HTTPS in front of a backend, served by the gateway's own nginx under the name `backend.test`.
pub(crate) struct Terminator {
    port: Port,
    folder: TempDir,
    pub(crate) backend: Backend,
}

impl Terminator {
    pub(crate) fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let arguments = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 \
                         -subj /CN=backend.test -keyout key.pem -out certificate.pem";
        let output =
            Command::new("openssl").args(arguments.split(' ')).current_dir(&folder).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        Self { port: Port::reserve(), folder, backend: Backend::stateful("a") }
    }

    pub(crate) fn server(&self) -> String {
        let (address, folder, backend) =
            (self.port.address(), self.folder.path().display(), self.backend.origin());
        format!(
            "server {{
                listen {address} ssl;
                ssl_certificate {folder}/certificate.pem;
                ssl_certificate_key {folder}/key.pem;
                location / {{ proxy_pass {backend}; proxy_http_version 1.1; proxy_set_header X-Connection $connection; }}
            }}"
        )
    }

    pub(crate) fn url(&self) -> String {
        format!("https://{}/mcp", self.port.address())
    }

    fn location(&self, server_path: &str) -> Location {
        Location::new(server_path, &self.url())
    }

    pub(crate) fn trusting(&self, name: &str) -> String {
        let folder = self.folder.path().display();
        format!("proxy_ssl_trusted_certificate {folder}/certificate.pem; proxy_ssl_name {name};")
    }

    pub(crate) fn verifying(&self, name: &str) -> String {
        format!("proxy_ssl_verify on; {}", self.trusting(name))
    }
}

#[tokio::test]
async fn a_credential_reaches_a_verified_backend_on_a_connection_that_is_kept() {
    let tls = Terminator::new();
    let location = tls.location("/a").egress(Egress::OAuth).with(&tls.verifying("backend.test"));
    let gateway = Site::at(location).http(tls.server()).http("mcp_keepalive_timeout 1m;").start().await;
    gateway.registry.connect("alice", "/a", "s3cret");
    let alice = gateway.session("alice").await;

    for _ in 0..10 {
        assert_eq!(alice.run("whoami").await.text(), "a");
    }

    let calls = tls.backend.received("tools/call");
    assert!(calls.iter().all(|call| call.header("Authorization") == Some("Bearer s3cret")));
    assert!(calls.windows(2).any(|pair| pair[0].header("X-Connection") == pair[1].header("X-Connection")));
}

#[tokio::test]
async fn an_unverified_connection_is_not_reused_for_a_location_that_verifies() {
    let tls = Terminator::new();
    let strict = tls.location("/strict").egress(Egress::OAuth).with(&tls.verifying("another.test"));
    let site = Site::at(tls.location("/lax")).location(strict).tool("strict", "/strict", "echo");
    let gateway = site.http(tls.server()).http("mcp_keepalive_timeout 1m;").start().await;
    gateway.expect_log("[error]*upstream SSL certificate");
    gateway.expect_log(line::FAULT);
    gateway.registry.connect("alice", "/strict", "s3cret");
    let alice = gateway.session("alice").await;

    assert_eq!(alice.run("whoami").await.text(), "a");
    alice.run("strict").await.assert_error(200, -32603);

    assert!(tls.backend.requests().iter().all(|request| !request.contains("s3cret")));
}

#[tokio::test]
async fn where_nginx_t_cannot_see_the_scheme_the_request_fails_closed() {
    let tls = Terminator::new();
    let dns = Dns::start(vec![tls.port.address().ip()]).await;
    let location = Location::new("/a", &format!("https://backend.test:{}/mcp", tls.port.number()));
    let location = location.resolver(dns.address()).with("mcp_pass_header X-Api-Key;");
    let gateway = Site::at(location).http(tls.server()).start().await;
    gateway.expect_log(&format!("{}*proxy_ssl_verify", line::FAULT));
    let alice = gateway.session("alice").await.with_header("X-Api-Key", "s3cret");

    alice.run("whoami").await.assert_error(200, -32603);

    assert_eq!(tls.backend.accepted_connections(), 0);
}
