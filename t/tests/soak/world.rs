//! One nginx with both ways in, and the peers behind it.

use mcp_router_tests::{Client, Gateway, Mapping, Mock, Port, Registry, Site, line};

use crate::peers::{self, Backend};

pub(crate) const USERS: usize = 8;

/// Each backend's name, which is also the name of its tool.
pub(crate) const BACKENDS: [&str; 2] = ["session", "modern"];

#[derive(Clone, Copy, Debug)]
pub(crate) enum Way {
    /// With /validate, the vend and the store.
    Registry,
    /// With a password, and a credential that the client sends along.
    Directives,
}

pub(crate) struct World {
    pub(crate) gateway: Gateway,
    pub(crate) backends: [Backend; 2],
    pub(crate) http2: Port,
}

pub(crate) fn credential(user: &str, way: Way) -> String {
    format!("{way:?}-credential-of-{user}")
}

impl World {
    pub(crate) async fn start() -> Self {
        let (backends, http2) = ([Backend::with_sessions(), Backend::modern()], Port::reserve());
        let mut site = Site::new().workers(2).brokered(peers::UNVENDABLE, &backends[0].mock);
        site =
            site.virtual_server("unvendable", Some(Mapping::new().tool("session", peers::UNVENDABLE, "run")));
        for (name, backend) in BACKENDS.into_iter().zip(&backends) {
            let (path, url) = (format!("/{name}"), backend.mock.url());
            let location =
                format!("location /_{name} {{ internal; proxy_pass {url}; proxy_http_version 1.1; }}");
            site = site
                .brokered(&path, &backend.mock)
                .tool(name, &path, "run")
                .configure(|config| config.server(location));
        }
        let passwords: String = (0..USERS).map(|number| format!("user{number}:{{PLAIN}}secret\n")).collect();
        let listen = format!("listen {} http2;", http2.address());
        let site =
            site.http(HTTP).configure(|config| config.file("users", passwords).server(listen).server(SERVER));

        let gateway = site.start().await;
        for pattern in [line::FAULT, line::REFUSAL, line::UPSTREAM, line::SPILLED_BODY] {
            gateway.allow_log(pattern);
        }
        gateway.allow_log("auth request unexpected status");
        gateway.allow_log("http2\" directive is deprecated");
        for user in (0..USERS).map(|number| format!("user{number}")) {
            for name in BACKENDS {
                gateway.registry.connect(&user, &format!("/{name}"), &credential(&user, Way::Registry));
            }
        }
        peers::spoil_services(&gateway.registry);
        Self { gateway, backends, http2 }
    }

    /// A client that has sent nothing yet.
    pub(crate) fn client(&self, user: &str, way: Way) -> Client {
        match way {
            Way::Registry => self.gateway.client(user),
            Way::Directives => {
                let client = self.gateway.client_at("/mcp").with_password(user, "secret");
                client.with_header("X-Credential", &credential(user, way))
            }
        }
    }

    /// The mocks record every request, which a long run has no room for.
    pub(crate) fn forget_recordings(&self) {
        let Registry { validate, vend, store, .. } = &*self.gateway.registry;
        let mocks =
            [validate, vend, store].into_iter().chain(self.backends.iter().map(|backend| &backend.mock));
        mocks.map(Mock::take_requests).for_each(drop);
    }

    /// Whether nginx has no connection but the one that asks.
    pub(crate) async fn is_idle(&self) -> bool {
        let Registry { vend, store, .. } = &*self.gateway.registry;
        let mut mocks = [vend, store].into_iter().chain(self.backends.iter().map(|backend| &backend.mock));
        let status = self.gateway.client_at("/status").get().await.finish().await.body_text();
        status.starts_with("Active connections: 1 ") && mocks.all(|mock| mock.open_connections() == 0)
    }
}

/// Lists expire soon, so that the cache reaches its working size early in the run.
const HTTP: &str = "
    keepalive_requests 1000000000;
    mcp_list_cache 1s;
    mcp_max_message_size 256k;
    mcp_max_sessions 100000000;";

const SERVER: &str = "
    location = /mcp {
        auth_basic mcp;
        auth_basic_user_file users;
        mcp_router team;
        mcp_user $remote_user;
        mcp_pass_header X-Credential;
        mcp_tool session /_session original=run;
        mcp_tool modern /_modern original=run;
    }
    location = /metrics { mcp_metrics; }
    location = /status { stub_status; }";
