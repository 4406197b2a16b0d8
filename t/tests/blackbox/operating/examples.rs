//! The files in nginx-conf/, loaded as they are but for their ports and paths.

use std::collections::BTreeSet;
use std::fs;

use http::Method;
use mcp_router_tests::{Backend, Client, Mock, Nginx, Port, Site, line, repository};

use super::{PASSWORD, VEND_SECRET, base, logged, vend};

/// An example, with backends called one, two and three on its ports 3001 to 3003, and a vend on 3000.
struct Example {
    nginx: Nginx,
    port: Port,
    backends: [Backend; 3],
    _vend: Mock,
}

impl Example {
    async fn start(name: &str) -> Self {
        let (port, vend, backends) =
            (Port::reserve(), vend(), ["one", "two", "three"].map(Backend::stateful));
        let peers = [&vend, &backends[0], &backends[1], &backends[2]].map(Mock::address);
        let addresses = (3000..).zip(peers).chain([(8080, port.address())]);

        let text = fs::read_to_string(repository().join(format!("nginx-conf/{name}.conf"))).unwrap();
        // In one pass, as a port that was put in could itself start with 3001.
        let addresses: Vec<_> = addresses.map(|(port, address)| (port.to_string(), address)).collect();
        let mut pieces = text.split("127.0.0.1:");
        let mut text = pieces.next().unwrap().to_owned();
        for piece in pieces {
            let (old, new) = addresses.iter().find(|(old, _)| piece.starts_with(old)).expect("a known port");
            text += &format!("{new}{}", &piece[old.len()..]);
        }

        let config = base().env("MCP_VEND_SECRET", VEND_SECRET).http("include example.conf;");
        let nginx = Nginx::start(config.file("example.conf", text.replace("/var/log/nginx/", ""))).await;
        Self { nginx, port, backends, _vend: vend }
    }

    fn anonymous(&self, path: &str) -> Client {
        Client::new(format!("http://{}{path}", self.port.address()))
    }

    fn client(&self, user: &str) -> Client {
        self.anonymous("/mcp").with_password(user, PASSWORD)
    }

    /// A header of the last call to each of the first two backends.
    fn received(&self, header: &str) -> [Option<String>; 2] {
        [0, 1].map(|index| self.backends[index].last("tools/call").header(header).map(str::to_owned))
    }
}

#[test]
fn every_file_has_a_test_of_its_name() {
    let files = fs::read_dir(repository().join("nginx-conf")).unwrap();
    let names: BTreeSet<_> = files.map(|file| file.unwrap().path().file_stem().unwrap().to_owned()).collect();

    assert!(!names.is_empty());
    for name in names {
        let test = format!("#[tokio::test]\nasync fn {}()", name.display());
        assert!(include_str!("examples.rs").contains(&test), "nothing tests {name:?}");
    }
}

#[tokio::test]
async fn smallest() {
    let example = Example::start("smallest").await;
    let alice = example.client("alice").connect().await;

    assert_eq!(alice.run("one_whoami").await.text(), "one");
    assert_eq!(alice.run("two_whoami").await.text(), "two");
    assert_eq!(alice.tool_names().await.len(), 10);
    assert_eq!(example.anonymous("/mcp").initialize().await.status, 401);
}

#[tokio::test]
async fn scopes() {
    let example = Example::start("scopes").await;
    example.nginx.expect_log(line::REFUSAL);
    for (backend, names) in example.backends.iter().zip([["read", "delete"], ["search", "edit"]]) {
        backend.intercept(move |request| match request.rpc_method().as_str() {
            "tools/list" => Some(request.result(super::tools(&names))),
            "tools/call" => Some(request.text_result("done")),
            _ => None,
        });
    }
    let [alice, bob, carol] = ["alice", "bob", "carol"].map(|user| example.client(user).stateless());

    assert_eq!(alice.tool_names().await, ["issues_delete", "wiki_search", "issues_read"]);
    assert_eq!(bob.tool_names().await, ["wiki_search", "issues_read"]);
    assert_eq!(carol.tool_names().await, ["wiki_search"]);
    bob.run("issues_delete").await.assert_error(200, -32603);
    alice.run("issues_delete").await.text();
    carol.run("wiki_search").await.text();

    assert_eq!(example.received("Authorization"), [None, Some("Bearer the-wiki-key".into())]);
    logged(&example.nginx, "mcp.log", r#"carol 200 tools/call "wiki_search" /_wiki ok "#).await;
    assert!(example.anonymous("/metrics").get().await.finish().await.body_text().contains("wiki_search"));
}

#[tokio::test]
async fn credentials() {
    let example = Example::start("credentials").await;

    for user in ["alice", "bob"] {
        let session = example.client(user).connect().await;
        assert_eq!(session.run("issues_whoami").await.text(), "one");
        assert_eq!(session.run("wiki_whoami").await.text(), "two");

        let expected = ["issues", "wiki"].map(|path| Some(format!("Bearer key-of-{user}/{path}")));
        assert_eq!(example.received("Authorization"), expected);
    }
}

#[tokio::test]
async fn headers() {
    let example = Example::start("headers").await;
    let alice = example.client("alice").with_header("X-Tenant", "first").connect().await;
    let alice = alice.with_header("X-Tenant", "later").with_header("X-Api-Key", "her-key");

    alice.run("one_whoami").await.text();
    alice.run("two_whoami").await.text();

    assert_eq!(example.received("X-Tenant"), [Some("first".into()), Some("first".into())]);
    assert_eq!(example.received("X-Api-Key"), [None, Some("her-key".into())]);
}

#[tokio::test]
async fn replicas() {
    let example = Example::start("replicas").await;
    let mut used = BTreeSet::new();

    for _ in 0..9 {
        let alice = example.client("alice").connect().await;
        let replica = alice.run("whoami").await.text();
        for count in 1..=3 {
            assert_eq!(alice.run("count").await.text(), format!("{replica}:{count}"));
        }
        used.insert(replica);
    }

    assert_eq!(used.len(), 3);
}

#[tokio::test]
async fn browser() {
    const APP: &str = "https://app.example.com";
    let example = Example::start("browser").await;
    example.nginx.expect_log(&format!("{}*Origin", line::REFUSAL));
    let asked = "authorization, mcp-session-id";
    let page = example.anonymous("/mcp").with_header("Origin", APP);

    let preflight = page.with_header("Access-Control-Request-Headers", asked).open(Method::OPTIONS, "").await;
    assert_eq!(preflight.status, 204);
    assert_eq!(preflight.header("Access-Control-Allow-Headers"), Some(asked));

    // A page can read neither a challenge nor its session id without these.
    let alice = page.with_password("alice", PASSWORD);
    for response in [page.initialize().await, alice.initialize().await] {
        assert_eq!(response.header("Access-Control-Allow-Origin"), Some(APP));
        assert!(response.header("Access-Control-Expose-Headers").unwrap().contains("Mcp-Session-Id"));
    }
    assert_eq!(alice.connect().await.run("whoami").await.text(), "one");

    let elsewhere = alice.with_header("Origin", "https://other.example.com").initialize().await;
    assert_eq!((elsewhere.status, elsewhere.header("Access-Control-Allow-Origin")), (403, None));
}

#[tokio::test]
async fn registry() {
    let backend = Backend::stateful("a");
    let gateway = Site::over(&backend).start().await;

    assert!(gateway.read("nginx.conf").contains("include mcp-router/registry.conf;"));
    assert_eq!(gateway.session("alice").await.run("whoami").await.text(), "a");
}
