//! The service token with which the router proves itself to the vend: an HS256 JWT (RFC 7519).

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use hmac::{Hmac, Mac};
use sha2::Sha256;

const LIFETIME_SECONDS: u64 = 60;

const FIXED_CLAIMS: &str = concat!(
    r#"{"iss":"mcp-auth-server","aud":"mcp-internal","sub":"nginx-mcp-router","purpose":"egress-token-vend","#,
    r#""token_kind":"internal-service","token_use":"access""#,
);

pub(crate) fn hmac(key: &[u8]) -> Hmac<Sha256> {
    Hmac::new_from_slice(key).expect("HMAC takes a key of any length")
}

/// The key that the registry derives from its secret for service tokens.
#[derive(Clone)]
pub struct ServiceKey(Hmac<Sha256>);

impl ServiceKey {
    pub fn derive(secret: &[u8]) -> Self {
        Self(hmac(&hmac(secret).chain_update("mcp-internal-token-v1").finalize().into_bytes()))
    }

    /// An `Authorization` value. The vend accepts each `nonce` once.
    pub(crate) fn bearer(&self, now: u64, nonce: [u8; 16]) -> String {
        let (jti, expires) = (u128::from_ne_bytes(nonce), now + LIFETIME_SECONDS);
        let mut bearer = String::with_capacity(512);
        bearer.push_str("Bearer ");
        self.sign(
            &format!(r#"{FIXED_CLAIMS},"jti":"{jti:032x}","iat":{now},"exp":{expires}}}"#),
            &mut bearer,
        );
        bearer
    }

    fn sign(&self, claims: &str, token: &mut String) {
        let start = token.len();
        URL_SAFE_NO_PAD.encode_string(r#"{"alg":"HS256","typ":"JWT"}"#, token);
        token.push('.');
        URL_SAFE_NO_PAD.encode_string(claims, token);
        let signature = self.0.clone().chain_update(&token[start..]).finalize().into_bytes();
        token.push('.');
        URL_SAFE_NO_PAD.encode_string(signature, token);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The signature is the one that the registry's own code gives for this secret and these claims.
    #[test]
    fn signs_as_the_registry_does() {
        let claims = concat!(
            r#"{"iss":"mcp-auth-server","aud":"mcp-internal","sub":"vmcp-router@rig","service":"vmcp-router","#,
            r#""instance_id":"rig","purpose":"egress-token-vend","token_kind":"internal-service","token_use":"access","#,
            r#""jti":"0123456789abcdef0123456789abcdef","iat":1900000000,"exp":1900000060}"#,
        );
        let mut token = String::new();
        ServiceKey::derive(format!("clé-ü-{}", "z".repeat(32)).as_bytes()).sign(claims, &mut token);
        let signature = URL_SAFE_NO_PAD.decode(token.rsplit('.').next().unwrap()).unwrap();
        assert_eq!(
            hex::encode(signature),
            "f890e38b80bd4f9ce7f62343f424d2f58c47409240c9a06032df2d7c6e72ff1f"
        );
    }
}
