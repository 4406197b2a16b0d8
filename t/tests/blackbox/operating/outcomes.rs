//! Every outcome: in the access log, in the metrics, and as a cause in the error log that gives no secret away.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use mcp_router_tests::{Backend, Client, Mock, Nginx, Reply, line, repository};
use serde_json::json;

use super::scrape::{METRICS, Scrape};
use super::{PASSWORD, VEND_SECRET, brokered_over, location, logged, router_at, session, vend};

const BACKENDS_TEXT: &str = "text-from-the-backend";
const FORWARDED: &str = "forwarded-value";

/// A router with all that can go wrong, after one call that went well.
struct Stage {
    nginx: Nginx,
    backend: Backend,
    vend: Mock,
    _store: Mock,
    /// Her next request is the one that is judged.
    alice: Client,
}

impl Stage {
    async fn start() -> Self {
        let (backend, vend, store) = (Backend::stateful("a"), vend(), Mock::new(|_| Reply::status(500)));
        let directives =
            "mcp_tool guarded /_a original=count scopes=admin; mcp_max_sessions 1; mcp_pass_header X-Key;";
        let config = brokered_over(&backend, &vend, directives)
            .http("log_format outcome '$http_x_case $mcp_outcome';")
            .server("access_log mcp.log outcome;")
            .server(router_at("/stored", "team", "mcp_tool echo /_store; mcp_session_store /_store;"))
            .server(location("store", &store, ""))
            .server(router_at("/unmapped", "unmapped", ""))
            .server(METRICS);
        let nginx = Nginx::start(config).await;
        nginx.allow_log("mcp_router: *unmapped.json");
        let alice = session(&nginx, "alice").await.with_header("X-Key", FORWARDED);
        alice.run("whoami").await.text();
        Self { alice: alice.with_header("X-Case", "judged"), nginx, backend, vend, _store: store }
    }

    /// Declares the line that gives the cause.
    fn expect(&self, level: &str, cause: &str) -> &Self {
        self.nginx.expect_log(&format!("{level}*{cause}"));
        self
    }

    async fn assert_outcome(&self, outcome: &str) {
        assert_eq!(logged(&self.nginx, "mcp.log", "judged ").await, format!("judged {outcome}"));
        // Setting the stage took three requests.
        let scrape = Scrape::after(&self.nginx, 4).await;
        let expected = if outcome == "ok" { 4.0 } else { 1.0 };
        assert_eq!(scrape.sum("mcp_requests_total", &[("outcome", outcome)]), expected);

        let (login, backend_call) =
            (BASE64_STANDARD.encode(format!("alice:{PASSWORD}")), self.backend.last("tools/call"));
        let sessions = [self.alice.session_id(), backend_call.session().unwrap()];
        let secrets = [PASSWORD, &login, VEND_SECRET, "Bearer ", "key-of-alice", FORWARDED, BACKENDS_TEXT];
        let published = self.nginx.log() + &scrape.text;
        for secret in secrets.into_iter().chain(sessions) {
            assert!(!published.contains(secret), "{secret} is in:\n{published}");
        }
    }
}

/// One test for each outcome, named after it.
macro_rules! outcomes {
    ($($outcome:ident($stage:ident) $provoke:block)+) => {
        const OUTCOMES: &[&str] = &[$(stringify!($outcome)),+];
        $(#[tokio::test]
        async fn $outcome() {
            let $stage = Stage::start().await;
            $provoke
            $stage.assert_outcome(stringify!($outcome)).await;
        })+
    };
}

outcomes! {
    ok(stage) {
        // Only the result's own member counts.
        stage.backend.intercept_method("tools/call", |call| call.result(r#"{"structuredContent":{"isError":true}}"#));
        stage.alice.run("whoami").await.result();
    }
    tool_error(stage) {
        stage.alice.run("fail").await.tool_error();
    }
    backend_error(stage) {
        stage.backend.intercept_method("tools/call", |call| call.error(200, -32000, BACKENDS_TEXT));
        stage.expect("[info]*mcp_router: ", "/_a*-32000").alice.run("whoami").await.assert_error(200, -32000);
    }
    backend_failed(stage) {
        stage.backend.intercept_method("tools/call", |_| Reply::body(500, "text/plain", BACKENDS_TEXT));
        stage.expect(line::FAULT, "/_a*500").alice.run("whoami").await.assert_error(200, -32603);
    }
    bad_request(stage) {
        stage.expect(line::REFUSAL, "JSON").alice.post("{").await.assert_error(400, -32700);
    }
    not_found(stage) {
        stage.expect(line::REFUSAL, "missing_tool").alice.run("missing_tool").await.assert_error(200, -32602);
    }
    denied(stage) {
        stage.expect(line::REFUSAL, "scope").alice.run("guarded").await.assert_error(200, -32603);
    }
    unknown_session(stage) {
        let bob = stage.expect(line::REFUSAL, "session").alice.with_password("bob", PASSWORD);
        bob.run("whoami").await.assert_refused(404);
    }
    consent_required(stage) {
        stage.vend.intercept(|_| Some(Reply::json(200, json!({"consent_required": true, "mode": "pat"}))));
        stage.expect(line::REFUSAL, "/a needs").alice.run("whoami").await.tool_error();
    }
    vend_failed(stage) {
        // A vend that echoes the request would show its service token.
        stage.vend.intercept(|request| Some(Reply::body(500, "text/plain", format!("{request:?}"))));
        stage.expect(line::FAULT, "vend*500").alice.run("whoami").await.assert_refused(503);
    }
    store_failed(stage) {
        let bob = stage.alice.at(stage.nginx.url("/stored")).with_password("bob", PASSWORD);
        stage.expect(line::FAULT, "store*500");
        bob.without_header("Mcp-Session-Id").initialize().await.assert_refused(503);
    }
    limited(stage) {
        stage.expect(line::REFUSAL, "mcp_max_sessions");
        stage.alice.without_header("Mcp-Session-Id").initialize().await.assert_refused(429);
    }
    misconfigured(stage) {
        let alice = stage.alice.at(stage.nginx.url("/unmapped")).without_header("Mcp-Session-Id").stateless();
        stage.expect(line::FAULT, "mapping*unmapped");
        alice.run("whoami").await.assert_refused(500);
    }
    cancelled(stage) {
        stage.backend.intercept_method("tools/call", |_| Reply::raw().hang());
        tokio::select! {
            response = stage.alice.run("whoami") => panic!("{response:?}"),
            () = stage.backend.wait_for("tools/call", 2) => {}
        }
    }
}

#[test]
fn the_manual_has_these_outcomes_and_no_others() {
    let manual = fs::read_to_string(repository().join("docs/monitoring.md")).unwrap();
    let section = manual.split("\n## ").find(|section| section.starts_with("Outcomes")).unwrap();
    let first_cells = section.lines().filter_map(|row| row.split('|').nth(1));

    let documented: Vec<_> = first_cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect();

    assert_eq!(documented, OUTCOMES);
}
