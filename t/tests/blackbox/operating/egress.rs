//! A backend's credential without the registry: one static key, or any vend, and its cache.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use hmac::{Hmac, Mac};
use mcp_router_tests::{Backend, Client, Mock, Nginx, Reply, eventually, line};
use serde_json::{Value, json};
use sha2::Sha256;

use super::{VEND_SECRET, brokered, brokered_over, client, location, router, session, vend};

/// The `Authorization` that `backend` gets with a call to `tool`.
async fn credential(client: &Client, tool: &str, backend: &Mock) -> String {
    client.run(tool).await.text();
    backend.last("tools/call").header("Authorization").unwrap().to_owned()
}

/// From now on, the vend gives everyone the credential `fresh`.
fn rotate(vend: &Mock) {
    vend.intercept(|_| Some(Reply::json(200, json!({"access_token": "fresh"}))));
}

fn hmac(key: &[u8], text: &str) -> Vec<u8> {
    Hmac::<Sha256>::new_from_slice(key).unwrap().chain_update(text).finalize().into_bytes().to_vec()
}

#[tokio::test]
async fn a_static_key_goes_on_every_request_to_its_own_backend() {
    let (a, b) = (Backend::stateful("a"), Backend::stateful("b"));
    let config = router("mcp_import /_a prefix=a_; mcp_import /_b prefix=b_;")
        .server(location("a", &a, r#"proxy_set_header Authorization "Bearer static-key";"#))
        .server(location("b", &b, ""));
    let nginx = Nginx::start(config).await;
    let alice = session(&nginx, "alice").await;

    alice.list_tools().await.result();
    alice.run("a_whoami").await.text();

    for request in a.requests() {
        assert_eq!(request.header_values("Authorization"), ["Bearer static-key"]);
        assert_eq!(request.header("X-User"), Some("alice"));
    }
    assert!(b.requests().iter().all(|request| request.header("Authorization").is_none()));
}

#[tokio::test]
async fn the_vend_is_asked_as_the_manual_says() {
    let (backend, vend) = (Backend::stateful("a"), vend());
    let nginx = Nginx::start(brokered_over(&backend, &vend, "")).await;

    assert_eq!(
        credential(&session(&nginx, "alice").await, "whoami", &backend).await,
        "Bearer key-of-alice/a"
    );

    let request = &vend.requests()[0];
    assert_eq!((request.method.as_str(), request.json()), ("POST", json!({"server_path": "/a"})));
    assert_eq!(request.header("Content-Type"), Some("application/json"));
    let token = request.header("Authorization").unwrap().strip_prefix("Bearer ").unwrap();
    let (signed, signature) = token.rsplit_once('.').unwrap();
    let key = hmac(VEND_SECRET.as_bytes(), "mcp-internal-token-v1");
    assert_eq!(signature, BASE64_URL_SAFE_NO_PAD.encode(hmac(&key, signed)));
    let claims = BASE64_URL_SAFE_NO_PAD.decode(signed.split_once('.').unwrap().1).unwrap();
    let claims: Value = serde_json::from_slice(&claims).unwrap();
    assert_eq!([&claims["sub"], &claims["purpose"]], ["nginx-mcp-router", "egress-token-vend"]);
}

#[tokio::test]
async fn token_says_who_the_caller_is_to_the_vend() {
    let (backend, vend) = (Backend::stateful("a"), vend());
    let config = router("mcp_import /_a; mcp_vend /_vend token=$remote_user@team;")
        .server(brokered("a", &backend, ""))
        .server(location("vend", &vend, ""));
    let nginx = Nginx::start(config).await;
    let alice = session(&nginx, "alice").await.with_header("X-Internal-Token", "bob@team");

    assert_eq!(credential(&alice, "whoami", &backend).await, "Bearer key-of-alice@team/a");
}

#[tokio::test]
async fn by_default_each_call_asks_the_vend_once() {
    let (backend, vend) = (Backend::stateful("a"), vend());
    let nginx = Nginx::start(brokered_over(&backend, &vend, "mcp_tool whoami /_a;")).await;
    let alice = session(&nginx, "alice").await;

    for calls in 1..=3 {
        alice.run("whoami").await.text();
        assert_eq!(vend.requests().len(), calls);
    }
}

#[tokio::test]
async fn a_cached_credential_serves_every_worker_and_session_even_while_the_vend_is_down() {
    let (backend, vend) = (Backend::stateful("a"), vend());
    let nginx = Nginx::start(brokered_over(&backend, &vend, "mcp_egress_cache 1h;").workers(2)).await;
    session(&nginx, "alice").await.run("whoami").await.text();

    vend.stop().await;

    for alice in nginx.at_each_worker(&session(&nginx, "alice").await) {
        assert_eq!(credential(&alice, "whoami", &backend).await, "Bearer key-of-alice/a");
    }
}

#[tokio::test]
async fn the_cache_keeps_users_and_backends_apart() {
    let (a, b, vend) = (Backend::stateful("a"), Backend::stateful("b"), vend());
    let directives = "mcp_egress_cache 1h; mcp_tool other /_b original=whoami;";
    let nginx = Nginx::start(brokered_over(&a, &vend, directives).server(brokered("b", &b, ""))).await;

    for user in ["alice", "bob", "alice", "bob"] {
        let session = session(&nginx, user).await;
        assert_eq!(credential(&session, "whoami", &a).await, format!("Bearer key-of-{user}/a"));
        assert_eq!(credential(&session, "other", &b).await, format!("Bearer key-of-{user}/b"));
    }

    assert_eq!(vend.requests().len(), 4);
}

#[tokio::test]
async fn the_cache_keeps_one_users_gateway_credentials_apart() {
    let (backend, vend) = (Backend::stateful("a"), vend());
    let config = super::base()
        .server("mcp_user shared; mcp_vend /_vend; mcp_egress_cache 1h;")
        .server("location = /mcp { mcp_router team; mcp_import /_a; }")
        .server(brokered("a", &backend, ""))
        .server(location("vend", &vend, ""));
    let nginx = Nginx::start(config).await;
    let first = nginx.client_at("/mcp").with_token("first").connect().await;
    first.run("whoami").await.text();

    rotate(&vend);

    for header in ["Authorization", "X-Authorization", "Cookie"] {
        let second = first.with_header(header, "second");
        assert_eq!(credential(&second, "whoami", &backend).await, "Bearer fresh", "{header}");
    }
    assert_eq!(credential(&first, "whoami", &backend).await, "Bearer key-of-shared/a");
}

#[tokio::test]
async fn a_cached_credential_expires_however_often_it_is_used() {
    let (backend, vend) = (Backend::stateful("a"), vend());
    let nginx = Nginx::start(brokered_over(&backend, &vend, "mcp_egress_cache 300ms;")).await;
    let alice = session(&nginx, "alice").await;
    assert_eq!(credential(&alice, "whoami", &backend).await, "Bearer key-of-alice/a");

    rotate(&vend);

    eventually("the new credential", async || credential(&alice, "whoami", &backend).await == "Bearer fresh")
        .await;
}

#[tokio::test]
async fn a_401_drops_the_cached_credential_and_the_call_is_not_repeated() {
    let (backend, vend) = (Backend::stateful("a"), vend());
    let nginx = Nginx::start(brokered_over(&backend, &vend, "mcp_egress_cache 1h;")).await;
    nginx.expect_log(&format!("{}*401", line::FAULT));
    let alice = session(&nginx, "alice").await;
    alice.run("whoami").await.text();

    rotate(&vend);
    backend.intercept(|request| request.contains("key-of-alice").then(|| Reply::status(401)));

    alice.run("whoami").await.assert_error(200, -32603);
    assert_eq!(backend.count("tools/call"), 2);
    assert_eq!(credential(&alice, "whoami", &backend).await, "Bearer fresh");
}

#[tokio::test]
async fn a_request_for_consent_is_not_cached() {
    let (backend, vend) = (Backend::stateful("a"), vend());
    let nginx = Nginx::start(brokered_over(&backend, &vend, "mcp_egress_cache 1h;")).await;
    nginx.expect_log(line::REFUSAL);
    let alice = client(&nginx, "alice").stateless();
    let consent = json!({"consent_required": true, "connect_url": "https://vend.test/connect"});
    vend.intercept(move |_| Some(Reply::json(200, &consent)));
    assert!(alice.run("whoami").await.tool_error().contains("https://vend.test/connect"));

    vend.behave();

    assert_eq!(credential(&alice, "whoami", &backend).await, "Bearer key-of-alice/a");
}

#[tokio::test]
async fn a_backends_own_cache_time_wins_over_the_routers() {
    for (in_router, in_backend, vends) in [("1h", "off", 2), ("off", "1h", 1)] {
        let (backend, vend) = (Backend::stateful("a"), vend());
        let config = router(&format!("mcp_tool whoami /_a; mcp_vend /_vend; mcp_egress_cache {in_router};"))
            .server(brokered("a", &backend, &format!("mcp_egress_cache {in_backend};")))
            .server(location("vend", &vend, ""));
        let nginx = Nginx::start(config).await;
        let alice = session(&nginx, "alice").await;

        alice.run("whoami").await.text();
        alice.run("whoami").await.text();

        assert_eq!(vend.requests().len(), vends);
    }
}
