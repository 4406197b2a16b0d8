//! A stand-in for the three services of mcp-gateway-registry, as strict as the real ones.

mod sessions;
mod validate;
mod vend;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use reqwest::Url;
use serde_json::json;

pub use self::sessions::Row;
pub use self::validate::Account;
use self::validate::InternalToken;
pub use self::vend::Egress;
use crate::{Mock, Reply, Request};

/// What nginx adds to its own requests to /validate and the sessions API.
pub(crate) const NGINX_SECRET: &str = "secret-of-nginx";

const TOKEN_PREFIX: &str = "gateway-token-";

/// Dropping it fails the test if a request broke the services' contract.
pub struct Registry {
    pub validate: Mock,
    pub vend: Mock,
    pub store: Mock,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    root_path: String,
    accounts: HashMap<String, Account>,
    internal_tokens: HashMap<String, InternalToken>,
    used_token_ids: HashSet<String>,
    /// The origin and egress mode of each server path.
    servers: HashMap<String, (String, Egress)>,
    /// Credentials by subject and server path.
    vault: HashMap<(String, String), String>,
    /// Client sessions by `SID`, backend sessions by `SID:KEY`.
    rows: HashMap<String, Row>,
    violations: Vec<String>,
}

impl Registry {
    /// The `SECRET_KEY` that service tokens are signed under.
    pub const SECRET_KEY: &str = "a-signing-secret-that-only-these-tests-use";

    pub fn start() -> Self {
        let state = Arc::new(Mutex::new(State::default()));
        let service = |serve: fn(&mut State, &Request) -> Reply| {
            let state = state.clone();
            move |request: &Request| serve(&mut state.lock().unwrap(), request)
        };
        Self {
            validate: Mock::ignoring_bodies(service(State::validate)),
            vend: Mock::new(service(State::vend)),
            store: Mock::new(service(State::sessions)),
            state,
        }
    }

    /// The gateway token of the account `name`. Every name has an account, with the default scopes.
    pub fn token(name: &str) -> String {
        format!("{TOKEN_PREFIX}{name}")
    }

    pub fn edit_account(&self, name: &str, edit: impl FnOnce(&mut Account)) {
        edit(self.state().account(name));
    }

    /// Lets `name` use every method, not only the default ones.
    pub fn grant_all_methods(&self, name: &str) {
        self.edit_account(name, |account| account.methods = vec!["*".to_owned()]);
    }

    /// Sets what /validate reports as the scopes of `name`.
    pub fn set_scopes(&self, name: &str, scopes: &str) {
        self.edit_account(name, |account| account.scopes = scopes.to_owned());
    }

    /// Registers a server, or changes its egress mode.
    pub fn register(&self, server_path: &str, url: &str, egress: Egress) {
        self.state().servers.insert(server_path.to_owned(), (origin(url), egress));
    }

    /// Puts the credential of the account `name` for a server in the vault.
    pub fn connect(&self, name: &str, server_path: &str, credential: &str) {
        self.state().vault.insert((name.to_owned(), server_path.to_owned()), credential.to_owned());
    }

    pub fn revoke(&self, name: &str, server_path: &str) {
        self.state().vault.remove(&(name.to_owned(), server_path.to_owned()));
    }

    /// The store's rows: client sessions under `SID`, backend sessions under `SID:KEY`.
    pub fn rows(&self) -> HashMap<String, Row> {
        self.state().rows.clone()
    }

    pub fn edit_rows(&self, edit: impl FnOnce(&mut HashMap<String, Row>)) {
        edit(&mut self.state().rows);
    }

    /// The breaches of the contract so far, which then no longer fail the test.
    pub fn take_violations(&self) -> Vec<String> {
        std::mem::take(&mut self.state().violations)
    }

    pub(crate) fn set_root_path(&self, root_path: &str) {
        self.state().root_path = root_path.to_owned();
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        if !thread::panicking() {
            let violations = self.take_violations();
            assert!(violations.is_empty(), "the registry's contract was broken:\n{}", violations.join("\n"));
        }
    }
}

impl State {
    fn account(&mut self, name: &str) -> &mut Account {
        self.accounts.entry(name.to_owned()).or_insert_with(|| Account::new(name))
    }

    /// Refuses a request that a correct router never sends.
    fn violation(&mut self, request: &Request, status: u16, what: &str) -> Reply {
        self.violations.push(format!("{what}: {request:?}"));
        refusal(status, what)
    }
}

fn refusal(status: u16, detail: &str) -> Reply {
    Reply::json(status, json!({"detail": detail}))
}

fn origin(url: &str) -> String {
    Url::parse(url).map(|url| url.origin().ascii_serialization()).unwrap_or_default()
}
