//! The vend: one user's credential for one server.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use hmac::{Hmac, Mac};
use serde_json::{Value, json};
use sha2::Sha256;

use super::{Registry, State, refusal};
use crate::{Reply, Request};

const INTERNAL_TOKEN_LIFE: Duration = Duration::from_secs(30);

/// How a registered server gets its callers' credentials.
#[derive(Clone, Copy, Debug)]
pub enum Egress {
    None,
    Pat { header: &'static str, prefix: &'static str },
    OAuth,
    OnBehalfOf,
}

impl Egress {
    pub const BEARER_PAT: Self = Self::Pat { header: "Authorization", prefix: "Bearer " };

    /// Where an [`OAuth`](Self::OAuth) server sends a user who has not connected it yet.
    pub const CONNECT_URL: &str = "https://gateway.example.test/oauth2/egress/connect?server=%2Fwiki";
}

impl State {
    pub(super) fn vend(&mut self, request: &Request) -> Reply {
        if let Err(what) = self.check_service_token(request) {
            return self.violation(request, 401, what);
        }
        let token = request.header("X-Internal-Token").and_then(|token| self.internal_tokens.get(token));
        let Some(token) = token.filter(|token| token.minted.elapsed() < INTERNAL_TOKEN_LIFE) else {
            return self.violation(request, 401, "no valid internal token");
        };
        let is_json = request.method == "POST" && request.header("Content-Type") == Some("application/json");
        let body = request.json();
        let Some(path) = body["server_path"].as_str().filter(|_| is_json) else {
            return self.violation(request, 422, "not a JSON POST with a server_path");
        };
        let is_machine = self.accounts[&token.account].is_machine;
        let credential = self.vault.get(&(token.account.clone(), path.to_owned()));
        let (origin, egress) = match self.servers.get(path) {
            Some((origin, egress)) if !is_machine => (origin, *egress),
            _ => (&token.origin, Egress::None),
        };
        vend_reply(match (egress, credential) {
            (Egress::None, _) => json!({"consent_required": true}),
            _ if *origin != token.origin => return refusal(403, "upstream not registered for this server"),
            (Egress::Pat { header, prefix }, Some(credential)) => {
                json!({"access_token": credential, "pat_header_name": header, "pat_value_prefix": prefix})
            }
            (Egress::Pat { .. }, None) => json!({"consent_required": true, "mode": "pat"}),
            (Egress::OAuth, Some(credential)) => json!({"access_token": credential}),
            (Egress::OAuth, None) => json!({
                "consent_required": true,
                "authorize_url": "https://provider.example.test/authorize?response_type=code",
                "connect_url": Egress::CONNECT_URL,
                "request_state": "opaque",
                "provider": "example",
            }),
            (Egress::OnBehalfOf, _) => json!({
                "mode": "obo_exchange",
                "obo_target_audience": "api://inner",
                "obo_scopes": ["api://inner/read"],
            }),
        })
    }

    fn check_service_token(&mut self, request: &Request) -> Result<(), &'static str> {
        let [authorization] = request.header_values("Authorization")[..] else {
            return Err("not exactly one Authorization");
        };
        let token = authorization.strip_prefix("Bearer ").ok_or("no bearer token")?;
        let claims =
            verified_claims(token, Registry::SECRET_KEY).ok_or("the service token doesn't verify")?;
        let fixed = [
            ("iss", "mcp-auth-server"),
            ("aud", "mcp-internal"),
            ("token_kind", "internal-service"),
            ("token_use", "access"),
        ];
        if fixed.iter().any(|(name, value)| claims[name] != *value) {
            return Err("the service token is of the wrong kind");
        }
        if ["sub", "purpose", "jti"].iter().any(|name| claims[name].as_str().is_none_or(str::is_empty)) {
            return Err("the service token lacks a claim");
        }
        let now = SystemTime::now().duration_since(UNIX_EPOCH).expect("a clock after 1970").as_secs();
        match (claims["iat"].as_u64(), claims["exp"].as_u64()) {
            (Some(issued), Some(expires)) if expires == issued + 60 && (issued..expires).contains(&now) => {}
            _ => return Err("the service token is not valid now, for 60 seconds"),
        }
        let is_new = self.used_token_ids.insert(claims["jti"].to_string());
        is_new.then_some(()).ok_or("the service token was replayed")
    }
}

/// The vend writes every member, the absent ones as null.
fn vend_reply(mut body: Value) -> Reply {
    let members = [
        "access_token",
        "authorize_url",
        "connect_url",
        "request_state",
        "provider",
        "mode",
        "obo_target_audience",
        "obo_scopes",
        "pat_header_name",
        "pat_value_prefix",
    ];
    let object = body.as_object_mut().expect("an object");
    object.entry("consent_required").or_insert(false.into());
    for member in members {
        object.entry(member).or_insert(Value::Null);
    }
    Reply::json(200, body)
}

fn verified_claims(token: &str, secret: &str) -> Option<Value> {
    let (signed, signature) = token.rsplit_once('.')?;
    let (header, claims) = signed.split_once('.')?;
    let decode = |part| serde_json::from_slice::<Value>(&BASE64_URL_SAFE_NO_PAD.decode(part).ok()?).ok();
    let key = hmac(secret.as_bytes(), "mcp-internal-token-v1");
    let genuine =
        decode(header)?["alg"] == "HS256" && BASE64_URL_SAFE_NO_PAD.encode(hmac(&key, signed)) == signature;
    decode(claims).filter(|_| genuine)
}

fn hmac(key: &[u8], text: &str) -> Vec<u8> {
    let mac = Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes any key");
    mac.chain_update(text).finalize().into_bytes().to_vec()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn derives_the_key_that_the_registry_does() {
        let key = hmac("k".repeat(100).as_bytes(), "mcp-internal-token-v1");
        let hex: String = key.iter().map(|byte| format!("{byte:02x}")).collect();
        assert_eq!(hex, "ec6040c73fa31676fd0a56fe2f12537518a5573747cf0ed1a3151d8a8477d6f9");
    }
}
