//! scripts/adopt-registry, on the miniature of a registry in t/adoption.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use mcp_router_tests::{Backend, Client, Egress, Gateway, Mapping, Registry, Site, line, repository};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::tls::Terminator;

const GENERATOR: &str = "registry/core/nginx_service.py";
const EGRESS_ROUTES: &str = "registry/api/egress_auth_routes.py";
const ADDED_FILE: &str = "registry/core/mcp_router_config.py";
const OWN_BACKEND_FILE: &str = "mcp-router/backends/mcp_jira/own.conf";

/// A copy of the miniature.
struct Checkout(TempDir);

impl Checkout {
    fn new() -> Self {
        let checkout = Self(TempDir::new().unwrap());
        for (file, text) in sources(&repository().join("t/adoption")) {
            let path = checkout.path(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        checkout
    }

    fn adopted() -> Self {
        let checkout = Self::new();
        checkout.adopt(&[]);
        checkout
    }

    fn path(&self, file: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(file)
    }

    fn files(&self) -> BTreeMap<PathBuf, String> {
        sources(self.0.path())
    }

    fn replace(&self, file: &str, old: &str, new: &str) {
        let text = fs::read_to_string(self.path(file)).unwrap();
        assert!(text.contains(old), "{file} lacks {old:?}");
        fs::write(self.path(file), text.replace(old, new)).unwrap();
    }

    fn script(&self, options: &[&str]) -> Output {
        Command::new(repository().join("scripts/adopt-registry"))
            .args(options)
            .arg(self.0.path())
            .output()
            .unwrap()
    }

    fn adopt(&self, options: &[&str]) -> String {
        printed(self.script(options))
    }

    /// The complaint of a run that must fail, and change nothing.
    fn refusal(&self) -> String {
        let before = self.files();
        let output = self.script(&[]);
        let complaint = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(1), "{complaint}");
        assert!(complaint.starts_with("adopt-registry: "), "{complaint}");
        assert_eq!(self.files(), before);
        complaint
    }

    fn python(&self, arguments: &[&str]) -> String {
        printed(Command::new("python3").arg("-B").args(arguments).current_dir(&self.0).output().unwrap())
    }

    fn generate(&self, catalog: &Value) -> String {
        self.python(&["generate.py", &catalog.to_string()])
    }
}

/// The Python files below `root`, by their relative paths.
fn sources(root: &Path) -> BTreeMap<PathBuf, String> {
    let mut files = BTreeMap::new();
    let mut folders = vec![root.to_owned()];
    while let Some(folder) = folders.pop() {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            if path.is_dir() {
                folders.push(path);
            } else if path.is_file() && path.extension().is_some_and(|extension| extension == "py") {
                files.insert(path.strip_prefix(root).unwrap().to_owned(), fs::read_to_string(&path).unwrap());
            }
        }
    }
    files
}

fn printed(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The virtual server `team` over one backend, whose registered path ends in a slash.
fn catalog(url: &str, egress_mode: &str) -> Value {
    json!({
        "servers": [{"path": "/mcp-jira/", "url": url, "egress_auth_mode": egress_mode}],
        "virtual": [{"id": "team", "tool_mappings": [{"tool_name": "whoami"}], "required_scopes": []}],
    })
}

/// The registry's services, with the locations that the adopted generator writes for [`catalog`].
fn adopted_site(url: &str, egress_mode: &str) -> Site {
    let locations = Checkout::adopted().generate(&catalog(url, egress_mode));
    let mapping = Mapping::new().tool("whoami", "/mcp-jira", "whoami");
    Site::new().configure(|config| config.server(locations).file(&Mapping::path("team"), mapping.to_string()))
}

async fn session_with_credential(gateway: &Gateway, url: &str) -> Client {
    gateway.registry.register("/mcp-jira/", url, Egress::BEARER_PAT);
    gateway.registry.connect("alice", "/mcp-jira/", "s3cret");
    gateway.client_at("/virtual/team/mcp").with_token(&Registry::token("alice")).connect().await
}

#[test]
fn a_dry_run_shows_the_diff_and_writes_nothing() {
    let checkout = Checkout::new();
    let before = checkout.files();

    let diff = checkout.adopt(&["--dry-run"]);

    assert_eq!(checkout.files(), before);
    for file in [GENERATOR, EGRESS_ROUTES, ADDED_FILE] {
        assert!(diff.contains(&format!("\n+++ b/{file}\n")), "{diff}");
    }
    assert!(diff.contains("\n-        content_by_lua_file "), "{diff}");
    assert!(diff.contains("\n+        {mcp_router_config.router("), "{diff}");
}

#[test]
fn a_second_run_changes_nothing() {
    let checkout = Checkout::adopted();
    let adopted = checkout.files();

    assert!(checkout.adopt(&[]).starts_with("Nothing to do"));
    assert_eq!(checkout.files(), adopted);
}

#[test]
fn undo_restores_every_byte_with_either_line_ending() {
    for newline in ["\n", "\r\n"] {
        let checkout = Checkout::new();
        checkout.replace(GENERATOR, "\n", newline);
        checkout.replace(EGRESS_ROUTES, "\n", newline);
        let original = checkout.files();

        checkout.adopt(&[]);
        let generator = &checkout.files()[Path::new(GENERATOR)];
        assert_eq!(generator.matches('\n').count(), generator.matches(newline).count());
        assert!(checkout.generate(&catalog("http://jira/mcp", "pat")).contains("mcp_router \"team\";"));

        checkout.adopt(&["--undo"]);
        assert_eq!(checkout.files(), original);
        assert!(checkout.adopt(&["--undo"]).starts_with("Nothing to do"));
    }
}

#[test]
fn a_mismatch_names_its_place_and_nothing_is_written() {
    let cases = [
        (GENERATOR, "virtual_router.lua", "router.lua", "in _generate_virtual_server_blocks: expected"),
        (GENERATOR, "proxy_buffering off;", "proxy_buffering off; proxy_buffering off;", "found it 2 times"),
        (GENERATOR, "mcp_proxy_url", "url", "no longer sets mcp_proxy_url"),
        (GENERATOR, "text += f\"", "text += \"", "in an f-string"),
        (GENERATOR, "class Scheduler:", "class Scheduler", "can't parse"),
        (EGRESS_ROUTES, "configure_egress_auth", "configure", "no function configure_egress_auth"),
    ];
    for (file, old, new, cause) in cases {
        let checkout = Checkout::new();
        checkout.replace(file, old, new);

        let complaint = checkout.refusal();

        assert!(complaint.contains(&format!("{file}:")) && complaint.contains(cause), "{complaint}");
    }
}

#[test]
fn a_folder_that_is_no_checkout_is_refused() {
    let complaint = Checkout(TempDir::new().unwrap()).refusal();

    assert!(complaint.contains(&format!("{GENERATOR} does not exist")), "{complaint}");
}

#[test]
fn a_write_that_fails_takes_back_those_before_it() {
    let checkout = Checkout::new();
    // Unlike a file's mode, a link into a missing folder stops root too.
    symlink("missing/file", checkout.path(ADDED_FILE)).unwrap();

    let complaint = checkout.refusal();

    assert!(complaint.contains(ADDED_FILE), "{complaint}");
}

#[test]
fn the_config_changes_with_whatever_reaches_a_mapping_and_with_nothing_else() {
    let checkout = Checkout::adopted();
    let catalog = catalog("http://jira/mcp", "none");
    let original = checkout.generate(&catalog);
    let edits = [
        ("tool_mappings", json!([{"tool_name": "whoami", "alias": "me"}]), true),
        ("required_scopes", json!(["team/use"]), true),
        ("tool_scope_overrides", json!([{"tool_alias": "whoami", "required_scopes": ["admin"]}]), true),
        ("num_stars", json!(5), false),
    ];
    for (field, value, changes) in edits {
        let mut edited = catalog.clone();
        edited["virtual"][0][field] = value;

        assert_eq!(checkout.generate(&edited) != original, changes, "{field}");
    }
}

#[test]
fn a_new_egress_mode_asks_for_a_new_config() {
    let program = "from registry.api.egress_auth_routes import configure_egress_auth\n\
                   from registry.core.nginx_service import nginx_reload_scheduler\n\
                   print(configure_egress_auth({}, 'pat'), nginx_reload_scheduler.is_dirty)";

    assert_eq!(Checkout::adopted().python(&["-c", program]), "pat True\n");
}

#[tokio::test]
async fn a_brokered_call_is_served_with_the_operators_includes() {
    let tls = Terminator::new();
    let own = format!("mcp_pass_header X-Tenant; proxy_read_timeout 10m; {}", tls.trusting("backend.test"));
    let site = adopted_site(&tls.url(), "pat").http(tls.server()).configure(|config| {
        config
            .file(OWN_BACKEND_FILE, own)
            .file("mcp-router/servers/team/own.conf", "mcp_allow_origin https://app.test;")
    });
    let gateway = site.start().await;
    let alice = session_with_credential(&gateway, &tls.url()).await;

    let answer =
        alice.with_header("Origin", "https://app.test").with_header("X-Tenant", "t1").run("whoami").await;

    assert_eq!(answer.text(), "a");
    let call = tls.backend.last("tools/call");
    assert_eq!((call.header("Authorization"), call.header("X-Tenant")), (Some("Bearer s3cret"), Some("t1")));
}

#[tokio::test]
async fn without_an_include_a_brokered_backend_needs_a_certificate_that_the_system_trusts() {
    let tls = Terminator::new();
    let gateway = adopted_site(&tls.url(), "pat").http(tls.server()).start().await;
    gateway.expect_log("[error]*upstream SSL certificate verify error");
    gateway.expect_log(line::FAULT);
    let alice = session_with_credential(&gateway, &tls.url()).await;

    alice.run("whoami").await.assert_error(200, -32603);

    assert_eq!(tls.backend.accepted_connections(), 0);
}

#[tokio::test]
async fn a_backend_without_an_egress_mode_is_called_with_no_vend() {
    let backend = Backend::stateful("a");
    let gateway = adopted_site(&backend.url(), "none").start().await;
    let alice = session_with_credential(&gateway, &backend.url()).await;

    assert_eq!(alice.run("whoami").await.text(), "a");

    assert_eq!(backend.last("tools/call").header("Authorization"), None);
    assert!(gateway.registry.vend.requests().is_empty());
}

/// The registry drops a config that fails `nginx -t`, and with it every later change.
#[tokio::test]
async fn an_include_that_verifies_stays_valid_when_the_egress_mode_changes() {
    let tls = Terminator::new();
    let own = format!("mcp_pass_header X-Tenant; {}", tls.verifying("backend.test"));
    for mode in ["none", "oauth_user"] {
        let site =
            adopted_site(&tls.url(), mode).configure(|config| config.file(OWN_BACKEND_FILE, own.clone()));

        assert_eq!(site.check().err(), None, "{mode}");
    }
}
