//! Mistakes in a registry's config that `nginx -t` finds.

use mcp_router_tests::{Config, Egress, Location, Nginx, Site};

fn brokered(url: &str) -> Location {
    Location::new("/a", url).egress(Egress::BEARER_PAT)
}

/// Asserts that the config is refused, in a message with these words and a line of the config.
#[track_caller]
fn assert_refused(verdict: Result<String, String>, words: &[&str]) {
    let message = verdict.expect_err("nginx -t accepted it");
    assert!(words.iter().all(|word| message.contains(word)), "not all of {words:?} in {message}");
    let has_line = |(_, rest): (&str, &str)| rest.starts_with(|next: char| next.is_ascii_digit());
    assert!(message.split_once(".conf:").is_some_and(has_line), "no line in {message}");
}

#[tokio::test]
async fn the_generated_config_passes_without_a_warning() {
    let output = Site::at(brokered("http://127.0.0.1:8000/mcp")).check().unwrap();

    assert!(!output.contains("[warn]"), "{output}");
}

#[tokio::test]
async fn a_router_needs_an_identity() {
    let config = Config::new().server("location /mcp { mcp_router dev; }");

    assert_refused(Nginx::check(&config), &["mcp_user"]);
}

#[tokio::test]
async fn a_location_has_one_router() {
    assert_refused(Site::new().router("mcp_router other;").check(), &["mcp_router", "duplicate"]);
}

#[tokio::test]
async fn a_vend_needs_its_secret() {
    let site =
        Site::at(brokered("http://127.0.0.1:8000/mcp")).configure(|config| config.env("SECRET_KEY", ""));

    assert_refused(site.check(), &["SECRET_KEY"]);
}

#[tokio::test]
async fn mcp_egress_needs_a_path_and_a_url() {
    for directive in
        ["mcp_egress /a;", "mcp_egress /a jira:8000;", "mcp_egress /a http://a; mcp_egress /b http://b;"]
    {
        let site = Site::at(Location::new("/a", "http://127.0.0.1:8000/mcp").with(directive));
        assert_refused(site.check(), &["mcp_egress"]);
    }
}

#[tokio::test]
async fn a_credential_is_not_sent_over_unverified_tls() {
    assert_refused(Site::at(brokered("https://127.0.0.1:8443/mcp")).check(), &["proxy_ssl_verify"]);
}

#[tokio::test]
async fn the_store_and_the_vend_must_exist() {
    for directive in ["mcp_session_store", "mcp_vend"] {
        let router = format!("location /mcp {{ mcp_router dev; mcp_user operator; {directive} /_missing; }}");
        let config = Config::new().env("SECRET_KEY", &"s".repeat(40)).server(router);
        assert_refused(Nginx::check(&config), &[directive, "/_missing"]);
    }
}
