//! nginx.conf for each contender. All that differs between them is in `floor`, `module` and `lua`.
//!
//! The routers get their locations in the form that the registry generates, without keepalive. The floor has
//! the same proxy settings over keepalive upstreams. Nobody has the registry's rate limits.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context, Result};

use super::mapping::{self, backend_location};
use super::{Router, lua};
use crate::Bench;
use crate::inputs::{ALIAS_PREFIX, Inputs, TOOL_SCOPE};
use crate::job::{Egress, Job, Setup, Watching};

const REGISTRY_CONF: &str = include_str!("../../../../nginx-conf/registry.conf");
const KEEPALIVE: &str = "keepalive 1024; keepalive_requests 1000000000;";
const LOG_FORMAT: &str = "$remote_addr [$time_local] $request $status $body_bytes_sent $request_time";
const MODULE_VARIABLES: &str = "$mcp_method $mcp_tool $mcp_backend $mcp_outcome $mcp_backend_time";

pub(super) struct Site<'a> {
    pub(super) bench: &'a Bench,
    pub(super) router: Router,
    pub(super) job: &'a Job,
    pub(super) inputs: &'a Inputs,
    pub(super) address: SocketAddr,
    pub(super) folder: &'a Path,
}

/// A contender's own lines, by context.
#[derive(Default)]
struct Lines {
    main: String,
    http: String,
    server: String,
    endpoint: String,
}

impl Site<'_> {
    pub(super) fn write(&self) -> Result<()> {
        let lines = match self.router {
            Router::Floor => self.floor(),
            Router::Module => self.module()?,
            Router::Lua | Router::LuaKeepingMapping => self.lua()?,
        };
        fs::write(self.folder.join("backend.pem"), &self.bench.mocks.certificate)?;
        Ok(fs::write(self.folder.join("nginx.conf"), self.frame(lines))?)
    }

    fn frame(&self, Lines { main, http, server, endpoint }: Lines) -> String {
        let Self { bench, job, address, .. } = self;
        let (workers, services) = (job.workers, bench.mocks.services);
        let master = if bench.options.wrap.is_some() { "off" } else { "on" };
        // Workers of root's would otherwise become a user who can't enter the folder.
        let user = when(rustix::process::geteuid().is_root(), "user root;");
        let http2 = when(job.http2, if bench.nginx.has_http2_directive() { "; http2 on" } else { " http2" });
        let body_buffer = when(job.body_in_memory, "client_body_buffer_size 2m;");
        let variables =
            when(job.watching == Watching::Everything && self.router == Router::Module, MODULE_VARIABLES);
        let log = if job.watching == Watching::Off { "off" } else { "/dev/null bench buffer=64k" };
        let temp_paths = lines(["client_body", "proxy", "fastcgi", "uwsgi", "scgi"], |kind| {
            format!("{kind}_temp_path {kind};")
        });
        let registry_variables =
            lines(["backend_url", "rl_throttled", "rl_limit", "rl_reset", "rl_retry"], |name| {
                format!("map $host ${name} {{ default ''; }}")
            });
        format!(
            "{main}
            {user}
            daemon off;
            master_process {master};
            worker_processes {workers};
            worker_rlimit_nofile 4096;
            pid nginx.pid;
            error_log error.log error;
            env SECRET_KEY;
            events {{ worker_connections 4096; }}

            http {{
                {temp_paths}
                log_format bench '{LOG_FORMAT} {variables}';
                access_log {log};
                keepalive_requests 1000000000;
                client_max_body_size 16m;
                {body_buffer}
                large_client_header_buffers 4 32k;
                proxy_buffer_size 16k;
                proxy_buffers 4 16k;
                proxy_http_version 1.1;
                {registry_variables}
                upstream services {{ server {services}; {KEEPALIVE} }}
                {http}

                server {{
                    listen {address} reuseport{http2};

                    location /virtual/bench/ {{
                        set $virtual_server_id bench;
                        auth_request /validate;
                        auth_request_set $auth_scopes $upstream_http_x_scopes;
                        auth_request_set $auth_user $upstream_http_x_user;
                        auth_request_set $auth_username $upstream_http_x_username;
                        auth_request_set $auth_method $upstream_http_x_auth_method;
                        {endpoint}
                    }}
                    location = /validate {{
                        internal;
                        proxy_pass http://services/validate;
                        proxy_pass_request_body off;
                        proxy_set_header Connection '';
                        proxy_set_header Content-Length '';
                        proxy_set_header X-Original-URL $scheme://$host$request_uri;
                        proxy_set_header X-Resolved-Upstream $backend_url;
                    }}
                    location = /alive {{ return 204; }}
                    {server}
                }}
            }}"
        )
    }

    /// One exchange brings all the reply's bytes. Each other exchange that the job needs is a `mirror`, the
    /// cheapest subrequest in stock nginx.
    fn floor(&self) -> Lines {
        let job = self.job;
        let (scheme, address) = self.origin(0);
        let credential = when(job.egress != Egress::Direct, "Bearer key-$auth_user");
        let settings = self.proxy_settings(address, credential, "$auth_user", "$auth_username");
        let mut endpoint = format!(
            "proxy_pass {scheme}://backend/mcp;
            proxy_set_header Connection '';
            {settings}
            mirror_request_body off;
            {}",
            lines(0..job.side_exchanges(), |_| "mirror /_side;".to_owned())
        );
        if job.egress == Egress::Vended {
            endpoint += &format!(
                "set $backend_url {scheme}://{address};
                auth_request_set $internal_token $upstream_http_x_internal_token;
                mirror /_vend;"
            );
        }
        let side = |location: &str, headers: &str| {
            format!(
                r#"location = {location} {{
                    internal;
                    proxy_pass http://services/side;
                    proxy_pass_request_headers off;
                    proxy_set_body '{{"server_path":"/mock-0"}}';
                    proxy_set_header Connection '';
                    proxy_set_header Content-Type application/json;
                    {headers}
                }}
                "#
            )
        };
        let mut server = side("/_side", "");
        if job.egress == Egress::Vended {
            let tokens = "proxy_set_header X-Internal-Token $internal_token;
                proxy_set_header Authorization 'Bearer $internal_token';";
            server += &side("/_vend", tokens);
        }
        let http = format!("upstream backend {{ server {address}; {KEEPALIVE} }}");
        Lines { http, server, endpoint, ..Lines::default() }
    }

    fn module(&self) -> Result<Lines> {
        let Self { bench, job, inputs, folder, .. } = self;
        let module = bench.options.module.as_ref().context("MCP_ROUTER_MODULE is not set")?;
        mapping::write(folder, inputs, 0)?;
        fs::write(folder.join("registry.conf"), REGISTRY_CONF)?;

        let caller = match job.setup {
            Setup::Registry => "include registry.conf;",
            _ => "mcp_user $auth_user; mcp_scopes $auth_scopes;",
        };
        let tools = match job.setup {
            Setup::Registry | Setup::Mapping => format!("mcp_mappings '{}';", folder.display()),
            Setup::ToolDirectives => lines(&inputs.items, |item| {
                let (name, location) = (&item.name, backend_location(item.backend));
                format!("mcp_tool {ALIAS_PREFIX}{name} {location} original={name} scopes={TOOL_SCOPE};")
            }),
            Setup::ImportDirectives => lines(0..job.backends, |index| {
                format!("mcp_import {} prefix={ALIAS_PREFIX} scopes={TOOL_SCOPE};", backend_location(index))
            }),
        };
        let settings = [
            when(job.egress == Egress::Cached, "mcp_egress_cache 10m;"),
            when(!job.list_cache, "mcp_list_cache off;"),
            when(job.forwarded_headers, "mcp_pass_header X-Tenant; mcp_session_header X-Project;"),
        ];
        let metrics = when(job.watching == Watching::Everything, "location = /metrics { mcp_metrics; }");
        let replicas = lines(&bench.mocks.backends[..job.replicas], |address| format!("server {address};"));
        Ok(Lines {
            main: format!("load_module '{}';", module.display()),
            http: if job.replicas > 1 {
                format!("upstream replicas {{ {replicas} }}")
            } else {
                String::new()
            },
            server: self.generated_locations() + metrics,
            endpoint: format!("mcp_router bench;\n{caller}\n{tools}\n{}", settings.join("\n")),
        })
    }

    fn lua(&self) -> Result<Lines> {
        let source = self.bench.options.lua.as_ref().context("--lua is missing")?;
        lua::install(source, self.folder, self.router == Router::LuaKeepingMapping)?;
        mapping::write(self.folder, self.inputs, 0)?;
        Ok(Lines {
            main: lines(["ndk_http_module.so", "ngx_http_lua_module.so"], |name| {
                format!("load_module '{}';", self.bench.nginx.modules.join(name).display())
            }),
            http: "lua_shared_dict virtual_server_map 2m;".to_owned(),
            server: self.generated_locations(),
            endpoint: "rewrite_by_lua_file capture_body.lua; content_by_lua_file virtual_router.lua;"
                .to_owned(),
        })
    }

    fn generated_locations(&self) -> String {
        let services = self.bench.mocks.services;
        let backends = lines(0..self.job.backends, |index| {
            let (scheme, address) = self.origin(index);
            let host = if self.job.replicas > 1 { "replicas".to_owned() } else { address.to_string() };
            let egress = format!("mcp_egress /mock-{index} {scheme}://{address};");
            format!(
                "location {} {{
                    internal;
                    proxy_pass {scheme}://{host}/mcp/{index};
                    {}
                    {}
                }}",
                backend_location(index),
                self.proxy_settings(address, "", "$http_x_user", "$http_x_username"),
                when(self.job.egress != Egress::Direct, &egress),
            )
        });
        format!(
            "{backends}
            location /_internal/sessions/ {{
                internal;
                proxy_pass http://{services}/sessions/;
                proxy_set_header Host $host;
                proxy_set_header Content-Type application/json;
            }}
            location = /_egress_internal/egress-token {{
                proxy_pass http://{services}/vend;
                proxy_set_header Host $host;
            }}
            "
        )
    }

    fn proxy_settings(&self, host: SocketAddr, authorization: &str, user: &str, username: &str) -> String {
        let tls = "proxy_ssl_verify on; proxy_ssl_name localhost; proxy_ssl_trusted_certificate backend.pem;";
        format!(
            "proxy_buffering off;
            proxy_ssl_server_name on;
            {}
            proxy_set_header Host {host};
            proxy_set_header Authorization '{authorization}';
            proxy_set_header Cookie '';
            proxy_set_header X-User {user};
            proxy_set_header X-Username {username};
            proxy_set_header Accept 'application/json, text/event-stream';
            proxy_set_header Content-Type $content_type;",
            when(self.job.backend_tls, tls)
        )
    }

    fn origin(&self, backend: usize) -> (&'static str, SocketAddr) {
        let mocks = &self.bench.mocks;
        if self.job.backend_tls { ("https", mocks.tls_backend) } else { ("http", mocks.backends[backend]) }
    }
}

fn when(condition: bool, text: &str) -> &str {
    if condition { text } else { "" }
}

fn lines<T>(items: impl IntoIterator<Item = T>, line: impl Fn(T) -> String) -> String {
    items.into_iter().map(|item| line(item) + "\n").collect()
}
