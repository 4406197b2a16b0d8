//! Where the caller's identity can come from. `refusals` has where it can't.

use mcp_router_tests::{Backend, Config, Mock, Nginx, Reply, line};

use super::curl::{self, Certificate};
use super::{BASIC_AUTH, PASSWORD, base, client, location, over, session};

/// Takes `Bearer token-of-NAME`. It knows no user for the token of `nobody`, yet lets it pass.
fn auth_server() -> Mock {
    Mock::ignoring_bodies(|request| {
        match request.header("Authorization").and_then(|value| value.strip_prefix("Bearer token-of-")) {
            Some("nobody") => Reply::status(200),
            Some(user) => Reply::status(200).header("X-User", user).header("X-Scopes", format!("of/{user}")),
            None => Reply::status(401).header("WWW-Authenticate", "Bearer realm=\"team\""),
        }
    })
}

/// A router that has `directives` for its access checks and its identity.
fn identified_by(directives: &str, backend: &Mock) -> Config {
    let router = format!("location = /mcp {{ mcp_router team; mcp_import /_a; {directives} }}");
    base().server(router).server(location("a", backend, ""))
}

fn behind_auth_request(auth: &Mock, backend: &Mock, directives: &str) -> Config {
    let directives =
        format!("auth_request /_auth; auth_request_set $caller $upstream_http_x_user; {directives}");
    identified_by(&directives, backend).server(location("auth", auth, ""))
}

#[tokio::test]
async fn auth_basic_names_the_user_and_the_backend_never_sees_the_password() {
    let backend = Backend::stateful("a");
    let nginx = Nginx::start(over(&backend, "")).await;

    session(&nginx, "alice").await.with_header("X-User", "bob").run("whoami").await.text();

    for request in backend.requests() {
        assert_eq!(request.header_values("X-User"), ["alice"]);
        assert_eq!(request.header("Authorization"), None);
    }
}

#[tokio::test]
async fn a_wrong_or_missing_password_gets_nginxs_challenge() {
    let backend = Backend::stateful("a");
    let nginx = Nginx::start(over(&backend, "")).await;
    nginx.expect_log("[error]*password mismatch");
    let alice = session(&nginx, "alice").await;

    for stranger in [alice.with_password("alice", "guess"), alice.without_header("Authorization")] {
        let response = stranger.run("whoami").await;
        assert_eq!(response.status, 401);
        assert_eq!(response.header("WWW-Authenticate"), Some("Basic realm=\"mcp\""));
    }
    assert!(backend.requests().is_empty());
}

#[tokio::test]
async fn auth_request_names_the_user_and_the_scopes_and_is_shown_the_tool() {
    let (auth, backend) = (auth_server(), Backend::stateful("a"));
    let directives = "mcp_user $caller; auth_request_set $scopes $upstream_http_x_scopes; mcp_scopes $scopes;
        mcp_tool private /_a original=whoami scopes=of/alice;";
    let nginx = Nginx::start(behind_auth_request(&auth, &backend, directives)).await;
    nginx.expect_log(line::REFUSAL);
    let with_token = |token| nginx.client_at("/mcp").stateless().with_token(token);

    assert_eq!(with_token("token-of-alice").run("private").await.text(), "a");
    assert_eq!(backend.last("tools/call").header("X-User"), Some("alice"));
    assert!(auth.requests()[0].header("X-Body").unwrap().contains("private"));

    with_token("token-of-bob").run("private").await.assert_error(200, -32603);
    let refused = with_token("guess").run("private").await;
    assert_eq!((refused.status, refused.header("WWW-Authenticate")), (401, Some("Bearer realm=\"team\"")));
    assert_eq!(backend.count("tools/call"), 1);
}

#[tokio::test]
async fn an_empty_identity_gets_401() {
    let (auth, backend) = (auth_server(), Backend::stateful("a"));
    let nginx = Nginx::start(behind_auth_request(&auth, &backend, "mcp_user $caller;")).await;
    nginx.expect_log(&format!("{}*no verified user", line::REFUSAL));

    let nobody = nginx.client_at("/mcp").with_token("token-of-nobody").with_header("X-User", "alice");

    nobody.initialize().await.assert_refused(401);
}

#[tokio::test]
async fn the_first_value_that_is_not_empty_is_the_user() {
    let (auth, backend) = (auth_server(), Backend::stateful("a"));
    let directives = "mcp_user $caller guest; mcp_username staff;";
    let nginx = Nginx::start(behind_auth_request(&auth, &backend, directives)).await;

    for (token, user) in [("token-of-alice", "alice"), ("token-of-nobody", "guest")] {
        nginx.client_at("/mcp").with_token(token).stateless().run("whoami").await.text();

        let call = backend.last("tools/call");
        assert_eq!((call.header("X-User"), call.header("X-Username")), (Some(user), Some("staff")));
    }
}

#[tokio::test]
async fn under_satisfy_any_a_trusted_address_still_needs_an_identity() {
    let (auth, backend) = (auth_server(), Backend::stateful("a"));
    let directives = "mcp_user $caller; satisfy any; allow 127.0.0.1; deny all;";
    let nginx = Nginx::start(behind_auth_request(&auth, &backend, directives)).await;
    nginx.expect_log(&format!("{}*no verified user", line::REFUSAL));

    nginx.client_at("/mcp").initialize().await.assert_refused(401);
}

#[tokio::test]
async fn under_satisfy_any_auth_request_admits_an_untrusted_address() {
    let (auth, backend) = (auth_server(), Backend::stateful("a"));
    let directives = "mcp_user $caller; satisfy any; deny all;";
    let nginx = Nginx::start(behind_auth_request(&auth, &backend, directives)).await;

    let alice = nginx.client_at("/mcp").with_token("token-of-alice").connect().await;

    assert_eq!(alice.run("whoami").await.text(), "a");
    assert_eq!(alice.with_token("guess").run("whoami").await.status, 401);
}

#[tokio::test]
async fn under_satisfy_all_a_password_does_not_outweigh_deny() {
    let backend = Backend::stateful("a");
    let nginx = Nginx::start(over(&backend, "deny all;")).await;
    nginx.expect_log("[error]*access forbidden by rule");

    assert_eq!(client(&nginx, "alice").initialize().await.status, 403);
}

#[tokio::test]
async fn a_password_check_can_be_inherited() {
    let backend = Backend::stateful("a");
    let nginx = Nginx::start(identified_by("mcp_user $remote_user;", &backend).http(BASIC_AUTH)).await;
    let anonymous = nginx.client_at("/mcp").stateless();

    assert_eq!(anonymous.run("whoami").await.status, 401);
    assert_eq!(anonymous.with_password("bob", PASSWORD).run("whoami").await.text(), "a");
}

#[tokio::test]
async fn a_client_certificate_names_the_user() {
    let backend = Backend::stateful("a");
    let (server, alice, forged) =
        (Certificate::new("server"), Certificate::new("alice"), Certificate::new("alice"));
    let config =
        identified_by("mcp_user $ssl_client_s_dn;", &backend).listen("ssl").server(server.directives());
    let verify = format!("ssl_verify_client optional; ssl_client_certificate {};", alice.path());
    let nginx = Nginx::start(config.server(verify)).await;
    nginx.expect_log(&format!("{}*no verified user", line::REFUSAL));
    let call = async |options: &[&str]| curl::call(&nginx, &server, "whoami", options).await.status;

    assert_eq!(call(&[]).await, 401);
    assert_eq!(call(&["--cert", &forged.path()]).await, 400);
    assert!(backend.requests().is_empty());

    assert_eq!(call(&["--cert", &alice.path()]).await, 200);
    assert_eq!(backend.last("tools/call").header("X-User"), Some("CN=alice"));
}
