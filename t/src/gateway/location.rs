//! Backend locations, in the shape that the registry generates.

use std::fmt;
use std::net::SocketAddr;

use crate::Egress;

/// It displays as its `location` block.
#[derive(Clone)]
pub struct Location {
    pub(super) server_path: String,
    pub(super) url: String,
    pub(super) egress: Option<Egress>,
    resolver: Option<SocketAddr>,
    directives: String,
}

impl Location {
    pub fn new(server_path: &str, url: &str) -> Self {
        Self {
            server_path: server_path.to_owned(),
            url: url.to_owned(),
            egress: None,
            resolver: None,
            directives: String::new(),
        }
    }

    /// The location's name for the server registered at `server_path`.
    pub fn name_of(server_path: &str) -> String {
        format!("/_vs_backend{}", server_path.replace(['/', '-', '.'], "_"))
    }

    /// Adds `mcp_egress`, and registers the server at the vend in this mode.
    pub fn egress(mut self, egress: Egress) -> Self {
        self.egress = Some(egress);
        self
    }

    /// Passes the URL through a variable, so that `resolver` looks its host up at run time.
    pub fn resolver(mut self, resolver: SocketAddr) -> Self {
        self.resolver = Some(resolver);
        self
    }

    pub fn with(mut self, directives: &str) -> Self {
        self.directives.push_str(directives);
        self
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { server_path, url, directives, .. } = self;
        let name = Self::name_of(server_path);
        let host = url.split('/').nth(2).unwrap_or_default();
        let variable = name.replace("/_", "$");
        let proxy_pass = match self.resolver {
            None => format!("proxy_pass {url};"),
            Some(dns) => format!("resolver {dns} valid=1s; set {variable} {url}; proxy_pass {variable};"),
        };
        let egress = self.egress.map(|_| format!("mcp_egress {server_path} {url};")).unwrap_or_default();
        write!(
            f,
            r#"location {name} {{
                internal;
                {proxy_pass}
                proxy_http_version 1.1;
                proxy_buffering off;
                proxy_ssl_server_name on;
                proxy_set_header Host {host};
                proxy_set_header Accept "application/json, text/event-stream";
                proxy_set_header Content-Type $content_type;
                proxy_set_header Authorization "";
                proxy_set_header Cookie "";
                proxy_set_header X-User $http_x_user;
                proxy_set_header X-Username $http_x_username;
                {egress}
                {directives}
            }}"#
        )
    }
}
