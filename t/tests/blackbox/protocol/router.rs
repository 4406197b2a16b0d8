//! The two ways to put [`Peer`]s behind nginx. In both, the peer NAME has the tools `NAME_whoami` and `NAME_live`.

use std::ops::Deref;

use mcp_router_tests::{Client, Config, Nginx, Site};
use serde_json::{Value, json};

use super::{Era, Peer};

/// nginx with directives alone, and the users alice and bob.
pub(super) struct Router(Nginx);

impl Router {
    pub(super) async fn over(peers: &[&Peer]) -> Self {
        Self::start(Self::config(peers, "")).await
    }

    pub(super) async fn start(config: Config) -> Self {
        Self(Nginx::start(config).await)
    }

    /// Imports each peer, and adds `directives` to the router's location.
    pub(super) fn config(peers: &[&Peer], directives: &str) -> Config {
        let backends: Vec<_> = peers.iter().map(|peer| (peer.name(), peer.url())).collect();
        let directives =
            format!("auth_basic mcp; auth_basic_user_file users; mcp_user $remote_user; {directives}");
        importing(&backends, &directives).file("users", "alice:{PLAIN}secret\nbob:{PLAIN}secret\n")
    }

    /// A client that has sent nothing yet.
    pub(super) fn user(&self, name: &str) -> Client {
        self.client_at("/mcp").with_password(name, "secret")
    }

    /// A client of alice that is ready to call.
    pub(super) async fn client(&self, era: Era) -> Client {
        self.client_with(era, json!({})).await
    }

    pub(super) async fn client_with(&self, era: Era, capabilities: Value) -> Client {
        era.ready(self.user("alice").with_capabilities(capabilities)).await
    }

    /// Declares that a client will be refused.
    pub(super) fn allow_refusals(&self) {
        self.allow_log("[warn]*mcp_router:");
    }

    /// Declares that a backend will fail.
    pub(super) fn allow_failures(&self) {
        self.allow_log("[error]*mcp_router:");
    }
}

impl Deref for Router {
    type Target = Nginx;

    fn deref(&self) -> &Nginx {
        &self.0
    }
}

impl Era {
    /// Does whatever a client of this era must do before its first call.
    pub(super) async fn ready(self, client: Client) -> Client {
        match self {
            Self::Session => client.connect().await,
            Self::Stateless => client.stateless(),
        }
    }
}

/// A router at `/mcp` that imports each `(name, url)` under the prefix `NAME_`.
pub(super) fn importing(backends: &[(&str, String)], directives: &str) -> Config {
    let imports: String =
        backends.iter().map(|(name, _)| format!("mcp_import /_{name} prefix={name}_;")).collect();
    let router = format!("location = /mcp {{ mcp_router team; {imports} {directives} }}");
    backends.iter().fold(Config::new().server(router), |config, (name, url)| {
        config.server(format!("location /_{name} {{ internal; proxy_pass {url}; proxy_http_version 1.1; }}"))
    })
}

/// The registry's config, with each peer registered at `/NAME`.
pub(super) fn site(peers: &[&Peer]) -> Site {
    peers.iter().fold(Site::new(), |site, peer| {
        let (name, path) = (peer.name(), format!("/{}", peer.name()));
        site.backend(&path, peer).tool(&format!("{name}_whoami"), &path, "whoami").tool(
            &format!("{name}_live"),
            &path,
            "live",
        )
    })
}
