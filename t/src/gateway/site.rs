//! What an operator has registered, and the nginx config that follows from it.

use std::fs;

use super::{Gateway, Location, Mapping, Tool};
use crate::registry::NGINX_SECRET;
use crate::{Config, Egress, Mock, Nginx, Registry, repository};

/// Backends and virtual servers. The virtual server `dev` always exists.
#[derive(Clone, Default)]
#[must_use]
pub struct Site {
    base: Config,
    pub(super) root_path: String,
    locations: Vec<Location>,
    dev: Mapping,
    others: Vec<(String, Option<Mapping>)>,
    router: String,
}

impl Site {
    pub fn new() -> Self {
        Self::default().configure(|config| config.env("SECRET_KEY", Registry::SECRET_KEY))
    }

    /// One plain backend at `/main`, with the tools of a [`Backend`](crate::Backend) under their own names.
    pub fn over(backend: &Mock) -> Self {
        Self::at(Location::new("/main", &backend.url()))
    }

    /// Like [`over`](Self::over), for any location.
    pub fn at(location: Location) -> Self {
        let tools = ["echo", "whoami", "count", "progress", "fail"];
        let site = tools.iter().fold(Self::new(), |site, tool| site.tool(tool, &location.server_path, tool));
        site.location(location)
    }

    pub fn backend(self, server_path: &str, backend: &Mock) -> Self {
        self.location(Location::new(server_path, &backend.url()))
    }

    /// A backend that takes each user's personal token as a bearer token.
    pub fn brokered(self, server_path: &str, backend: &Mock) -> Self {
        self.location(Location::new(server_path, &backend.url()).egress(Egress::BEARER_PAT))
    }

    /// Adds a backend's location, in place of any for the same server path.
    pub fn location(mut self, location: Location) -> Self {
        self.locations.retain(|other| other.server_path != location.server_path);
        self.locations.push(location);
        self
    }

    /// Adds a tool to the mapping of `dev`.
    pub fn tool(self, alias: &str, server_path: &str, original: &str) -> Self {
        self.entry(Tool::new(alias, server_path, original))
    }

    pub fn entry(mut self, tool: Tool) -> Self {
        self.dev = self.dev.entry(tool);
        self
    }

    /// Replaces the mapping of `dev`.
    pub fn mapping(mut self, mapping: Mapping) -> Self {
        self.dev = mapping;
        self
    }

    /// Adds a virtual server. Without a mapping, its file is not written.
    pub fn virtual_server(mut self, id: &str, mapping: Option<Mapping>) -> Self {
        self.others.push((id.to_owned(), mapping));
        self
    }

    /// Adds directives to every virtual server's location.
    pub fn router(mut self, directives: &str) -> Self {
        self.router.push_str(directives);
        self
    }

    /// Runs with a copy of registry.conf that has the second text of each pair in place of the first.
    pub fn edit_registry_conf(self, edits: &[(&str, &str)]) -> Self {
        let mut text =
            fs::read_to_string(repository().join("nginx-conf/registry.conf")).expect("registry.conf");
        for (old, new) in edits {
            assert!(text.contains(old), "registry.conf has no {old:?}");
            text = text.replace(old, new);
        }
        self.configure(|config| config.file("mcp-router/registry.conf", text))
    }

    pub fn root_path(mut self, root_path: &str) -> Self {
        self.root_path = root_path.to_owned();
        self
    }

    pub fn workers(self, count: usize) -> Self {
        self.configure(|config| config.workers(count))
    }

    /// Adds directives at `http` level.
    pub fn http(self, directives: impl AsRef<str>) -> Self {
        self.configure(|config| config.http(directives))
    }

    pub fn configure(mut self, change: impl FnOnce(Config) -> Config) -> Self {
        self.base = change(self.base);
        self
    }

    pub async fn start(self) -> Gateway {
        Gateway::start(self, Registry::start().into()).await
    }

    /// Runs [`Nginx::check`] on it.
    pub fn check(&self) -> Result<String, String> {
        Nginx::check(&self.config(&Registry::start()))
    }

    pub(super) fn register(&self, registry: &Registry) {
        registry.set_root_path(&self.root_path);
        for location in &self.locations {
            registry.register(&location.server_path, &location.url, location.egress.unwrap_or(Egress::None));
        }
    }

    pub(super) fn config(&self, registry: &Registry) -> Config {
        let mut config = self
            .base
            .clone()
            .main("env SECRET_KEY;")
            .http(HTTP)
            .server(services(registry))
            .server(ERROR_PAGES);
        let others = self.others.iter().map(|(id, mapping)| (id.as_str(), mapping.as_ref()));
        for (id, mapping) in [("dev", Some(&self.dev))].into_iter().chain(others) {
            config = config.server(self.router_location(id));
            if let Some(mapping) = mapping {
                config = config.file(&Mapping::path(id), mapping.to_string());
            }
        }
        self.locations.iter().fold(config, |config, location| config.server(location.to_string()))
    }

    fn router_location(&self, id: &str) -> String {
        let Self { root_path, router, .. } = self;
        format!(
            "location {root_path}/virtual/{id}/ {{
                limit_req zone=edge burst=10000 nodelay;
                limit_conn connections 500;
                set $virtual_server_id {id};
                auth_request /validate;
                auth_request_set $auth_user $upstream_http_x_user;
                auth_request_set $auth_username $upstream_http_x_username;
                auth_request_set $auth_scopes $upstream_http_x_scopes;
                auth_request_set $auth_method $upstream_http_x_auth_method;
                error_page 401 = @unauthenticated;
                error_page 403 = @forbidden;
                include mcp-router/registry.conf;
                mcp_router {id};
                {router}
            }}"
        )
    }
}

/// The limits are there as in the registry, but wide: every test client has the same address.
const HTTP: &str = r#"
    large_client_header_buffers 4 32k;
    proxy_buffer_size 16k;
    proxy_buffers 4 16k;
    variables_hash_max_size 2048;
    variables_hash_bucket_size 128;
    limit_req_zone $binary_remote_addr zone=edge:1m rate=10000r/s;
    limit_conn_zone $binary_remote_addr zone=connections:1m;
    limit_req_status 429;
    limit_conn_status 429;
    map $host $backend_url { default ""; }
    map $host $rl_throttled { default ""; }
    map $host $rl_limit { default ""; }
    map $host $rl_reset { default ""; }
    map $host $rl_retry { default ""; }"#;

const ERROR_PAGES: &str = r#"
    default_type application/json;
    error_page 403 = @forbidden;
    error_page 502 /502.html;
    location = /502.html {
        internal;
        return 200 "<html>the gateway's 502 page</html>";
    }
    location @unauthenticated {
        add_header WWW-Authenticate 'Bearer realm="mcp"' always;
        return 401 '{"page": "unauthenticated"}';
    }
    location @forbidden {
        if ($rl_throttled = 1) {
            add_header X-RateLimit-Limit $rl_limit always;
            add_header X-RateLimit-Reset $rl_reset always;
            add_header Retry-After $rl_retry always;
            return 429 '{"page": "throttled"}';
        }
        return 403 '{"page": "forbidden"}';
    }"#;

fn services(registry: &Registry) -> String {
    let (validate, vend, store) =
        (registry.validate.origin(), registry.vend.origin(), registry.store.origin());
    format!(
        "location = /validate {{
            internal;
            proxy_pass {validate}/validate;
            proxy_http_version 1.1;
            proxy_set_header X-Original-URL $scheme://$host$request_uri;
            proxy_set_header X-Original-Method $request_method;
            proxy_set_header X-Authorization $http_x_authorization;
            proxy_set_header X-Resolved-Upstream $backend_url;
            proxy_set_header X-Validate-Source-Secret {NGINX_SECRET};
        }}
        location = /_egress_internal/egress-token {{
            proxy_pass {vend}/api/internal/egress-token;
            proxy_http_version 1.1;
            proxy_set_header Host $host;
        }}
        location /_internal/sessions/ {{
            internal;
            set $store_secret {NGINX_SECRET};
            proxy_pass {store}/api/internal/sessions/;
            proxy_http_version 1.1;
            proxy_set_header Host $host;
            proxy_set_header Content-Type application/json;
            proxy_set_header X-Internal-Secret $store_secret;
        }}"
    )
}
