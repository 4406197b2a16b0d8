//! /validate: who is calling, and may they?

use std::time::Instant;

use serde_json::{Value, json};

use super::{NGINX_SECRET, State, TOKEN_PREFIX, origin, refusal};
use crate::{Reply, Request};

const DEFAULT_METHODS: [&str; 7] = [
    "initialize",
    "notifications/initialized",
    "ping",
    "tools/list",
    "tools/call",
    "resources/list",
    "resources/templates/list",
];

/// What /validate knows of one gateway token. The vault keys on the account's name, not on `user`.
#[derive(Clone)]
pub struct Account {
    pub user: String,
    pub username: String,
    pub scopes: String,
    /// The methods that it may use. `*` stands for all.
    pub methods: Vec<String>,
    /// The tools that it may call. `*` stands for all.
    pub tools: Vec<String>,
    pub throttled: bool,
    /// A machine has no vault.
    pub is_machine: bool,
}

impl Account {
    pub(super) fn new(name: &str) -> Self {
        Self {
            user: name.to_owned(),
            username: format!("{name}@example.test"),
            scopes: "mcp-users".to_owned(),
            methods: DEFAULT_METHODS.map(str::to_owned).into(),
            tools: vec!["*".to_owned()],
            throttled: false,
            is_machine: false,
        }
    }

    fn may(&self, message: &Value) -> bool {
        let grants = |grants: &[String], name: &str| grants.iter().any(|grant| grant == "*" || grant == name);
        let method = message["method"].as_str().unwrap_or_default();
        let tool = message["params"]["name"].as_str().unwrap_or_default();
        grants(&self.methods, method) && (method != "tools/call" || grants(&self.tools, tool))
    }
}

pub(super) struct InternalToken {
    pub(super) account: String,
    pub(super) origin: String,
    pub(super) minted: Instant,
}

impl State {
    pub(super) fn validate(&mut self, request: &Request) -> Reply {
        let Some(name) = account_name(request) else {
            return refusal(401, "no valid credential").header("WWW-Authenticate", "Bearer");
        };
        let message = match presented_message(request) {
            Ok(message) => message,
            Err(what) => return self.violation(request, 500, what),
        };
        let account = self.account(name).clone();
        if account.throttled {
            return refusal(403, "throttled")
                .header("X-RateLimit-Throttled", 1)
                .header("X-RateLimit-Limit", 5)
                .header("X-RateLimit-Reset", 1_900_000_000)
                .header("Retry-After", 7);
        }
        if !account.may(&message) {
            return refusal(403, "not in the caller's scopes");
        }
        let reply = Reply::json(200, json!({"valid": true}))
            .header("X-User", &account.user)
            .header("X-Username", &account.username)
            .header("X-Scopes", &account.scopes)
            .header("X-Auth-Method", "oauth2")
            .header("X-Server-Name", self.server_name(request));
        match request.header("X-Resolved-Upstream") {
            Some(url) if request.header("X-Validate-Source-Secret") == Some(NGINX_SECRET) => {
                reply.header("X-Internal-Token", self.mint(name, url))
            }
            _ => reply,
        }
    }

    /// From the URL as the client wrote it, which need not be the one that nginx routed.
    fn server_name(&self, request: &Request) -> String {
        let url = request.header("X-Original-URL").unwrap_or_default();
        let path = url.split('?').next().and_then(|url| url.splitn(4, '/').nth(3)).unwrap_or_default();
        let path = path.strip_prefix(self.root_path.trim_matches('/')).unwrap_or(path).trim_matches('/');
        match path.rsplit_once('/') {
            Some((server, "mcp" | "sse" | "messages")) => server.to_owned(),
            _ => path.to_owned(),
        }
    }

    fn mint(&mut self, account: &str, url: &str) -> String {
        let token = format!("internal-token-{}", self.internal_tokens.len());
        let grant =
            InternalToken { account: account.to_owned(), origin: origin(url), minted: Instant::now() };
        self.internal_tokens.insert(token.clone(), grant);
        token
    }
}

fn account_name(request: &Request) -> Option<&str> {
    let bearer = |header| request.header(header)?.strip_prefix("Bearer ");
    let cookie =
        || request.header("Cookie")?.split("; ").find_map(|pair| pair.strip_prefix("mcp_gateway_session="));
    bearer("X-Authorization").or_else(|| bearer("Authorization")).or_else(cookie)?.strip_prefix(TOKEN_PREFIX)
}

fn presented_message(request: &Request) -> Result<Value, &'static str> {
    if request.header("X-Body-Uninspectable").is_some() {
        return Err("X-Body-Uninspectable was passed on");
    }
    let [text] = request.header_values("X-Body")[..] else {
        return Err("not exactly one X-Body");
    };
    if !text.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
        return Err("X-Body is not printable ASCII");
    }
    let message: Value = serde_json::from_str(text).map_err(|_| "X-Body is not JSON")?;
    let readable = message["method"].is_string() && message.get("params").is_none_or(Value::is_object);
    readable.then_some(message).ok_or("X-Body is not a JSON-RPC request")
}
