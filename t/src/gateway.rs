//! nginx as mcp-gateway-registry configures it, with the registry's services behind it.

mod location;
mod mapping;
mod site;

use std::ops::Deref;
use std::sync::Arc;

pub use self::location::Location;
pub use self::mapping::{Mapping, Tool};
pub use self::site::Site;
use crate::{Client, Nginx, Registry};

/// One node, started by [`Site::start`]. It derefs to its [`Nginx`].
pub struct Gateway {
    nginx: Nginx,
    pub registry: Arc<Registry>,
    site: Site,
}

impl Gateway {
    async fn start(site: Site, registry: Arc<Registry>) -> Self {
        site.register(&registry);
        Self { nginx: Nginx::start(site.config(&registry)).await, registry, site }
    }

    /// A second nginx with the same config and the same registry.
    pub async fn another_node(&self) -> Self {
        Self::start(self.site.clone(), self.registry.clone()).await
    }

    /// Writes the config and mappings of a changed site, and reloads.
    pub async fn regenerate(&mut self, change: impl FnOnce(Site) -> Site) {
        self.site = change(self.site.clone());
        self.site.register(&self.registry);
        self.nginx.reload_with(self.site.config(&self.registry)).await;
    }

    /// Overwrites a mapping in place, with no reload.
    pub fn write_mapping(&self, id: &str, mapping: &Mapping) {
        self.write(&Mapping::path(id), mapping.to_string());
    }

    /// The URL of the virtual server `id`.
    pub fn endpoint(&self, id: &str) -> String {
        self.url(&format!("{}/virtual/{id}/mcp", self.site.root_path))
    }

    /// A client of `dev` with the token of `user`, and no session yet.
    pub fn client(&self, user: &str) -> Client {
        Client::new(self.endpoint("dev")).with_token(&Registry::token(user))
    }

    /// A new session of `user` with `dev`.
    pub async fn session(&self, user: &str) -> Client {
        self.client(user).connect().await
    }
}

impl Deref for Gateway {
    type Target = Nginx;

    fn deref(&self) -> &Nginx {
        &self.nginx
    }
}
