//! Builds each router once all locations are known, and finds the mistakes that span several of them.

#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::rc::Rc;

use mcp_router_core::catalog::Catalog;
use mcp_router_core::config::{self, Backend, Backends, Egress, Forwarding, Settings};
use mcp_router_core::{Router, Worker};

use super::neighbours::Location;
use super::{LocationConf, MainConf, Placed, identity, reader};
use crate::mappings::Mapping;

const VERIFY_TLS: &str =
    "over unverified TLS, so add \"proxy_ssl_verify on\" and proxy_ssl_trusted_certificate there";

/// The locations of one server that have a name, each with its handle.
struct Server<'a> {
    locations: HashMap<&'a str, (usize, &'a Location)>,
    backends: Rc<Backends>,
}

pub(crate) fn build(main: &MainConf) -> Result<(), String> {
    let (locations, worker) = (main.locations.borrow(), Rc::new(Worker::default()));
    let (mut servers, mut mappings) = (HashMap::new(), Vec::new());
    for location in locations.iter() {
        check_placement(location)?;
        let conf = location.conf;
        let Some(declared) = &conf.router else { continue };
        identity::check(location)?;
        if location.has_post_action {
            return Err(declared
                .id
                .error("post_action would keep a failed request from ending, so remove it here"));
        }
        if location.has_ssi {
            return Err(declared
                .id
                .error("SSI could run commands in a backend's results, so add \"ssi off\" here"));
        }
        if location.is_inner_block {
            continue;
        }
        if conf.user.is_none() {
            return Err(declared.id.error("it needs a verified caller, so add mcp_user"));
        }
        let server =
            servers.entry(location.server).or_insert_with(|| Server::new(&locations, location.server));
        let router =
            Rc::new(Router::new(declared.id.content.clone(), settings(conf, server)?, worker.clone()));
        if conf.tools.is_empty() && conf.imports.is_empty() {
            let path =
                conf.mappings.clone().unwrap_or_default().join(format!("{}.json", declared.id.content));
            let (mapping, loaded) = Mapping::open(router.clone(), server.backends.clone(), path.clone());
            if let Err(cause) = loaded {
                reader::warn_when_testing(format_args!(
                    "the mapping {} can't be used yet: {cause}",
                    path.display()
                ));
            }
            mappings.push(mapping);
        } else {
            router.set_catalog(catalog(conf, server)?);
        }
        declared.built.get_or_init(|| router);
    }
    main.mappings.get_or_init(|| mappings);
    Ok(())
}

fn check_placement(location: &Location) -> Result<(), String> {
    let conf = location.conf;
    if conf.router.is_none() {
        let problem = "it needs mcp_router in the same location";
        conf.tools.first().map_or(Ok(()), |tool| Err(tool.error(problem)))?;
        conf.imports.first().map_or(Ok(()), |import| Err(import.error(problem)))?;
    }
    let Some(egress) = &conf.egress else { return Ok(()) };
    let proxy = backend_objection(location).map_err(|why| {
        egress.error(format_args!("it belongs in a backend's location, and this one {why}"))
    })?;
    if (proxy.uses_tls || egress.content.upstream_url.starts_with("https:")) && !proxy.verifies_tls {
        return Err(egress.error(format_args!("this location would send a credential {VERIFY_TLS}")));
    }
    Ok(())
}

fn backend_objection(location: &Location) -> Result<super::neighbours::Proxy, &'static str> {
    match location.proxy {
        _ if location.name.is_none() => Err("has no plain name"),
        None => Err("has no proxy_pass, so add one"),
        Some(_) if !location.is_internal => {
            Err("is not \"internal\", so add that, or clients could go round the router")
        }
        Some(_) if location.has_post_action => Err("has post_action, so remove that"),
        Some(proxy) => Ok(proxy),
    }
}

fn forwarding(conf: &LocationConf) -> Forwarding {
    Forwarding {
        per_request: conf.pass_headers.clone().unwrap_or_default(),
        per_session: conf.session_headers.clone().unwrap_or_default(),
    }
}

impl<'a> Server<'a> {
    fn new(all: &'a [Location], server: usize) -> Self {
        let mut named: Vec<_> =
            all.iter().enumerate().filter(|(_, location)| location.server == server).collect();
        // As in nginx, `location = /x` wins over `location /x`.
        named.sort_by_key(|(_, location)| location.is_exact);
        let locations: HashMap<_, _> =
            named.into_iter().filter_map(|entry| Some((entry.1.name.as_deref()?, entry))).collect();
        let backends = locations.iter().map(|(&name, &(handle, location))| {
            let conf = location.conf;
            let backend = backend_objection(location).map(|_| Backend {
                location: config::Location { name: name.into(), handle },
                egress: conf
                    .egress
                    .as_ref()
                    .map(|egress| Egress { cache: conf.own_egress_cache, ..egress.content.clone() }),
                forwarding: forwarding(conf),
            });
            (name.into(), backend.map(Rc::new))
        });
        Self { backends: Rc::new(backends.collect()), locations }
    }

    fn find<T>(&self, name: &str, directive: &Placed<T>) -> Result<(usize, &'a Location), String> {
        let missing = || {
            directive.error(format_args!(
                "the location {name} does not exist, so add it to this server under exactly that name"
            ))
        };
        self.locations.get(name).copied().ok_or_else(missing)
    }

    /// The vend, the issuer or the store, which all get secrets.
    fn service<T>(&self, name: &str, directive: &Placed<T>) -> Result<config::Location, String> {
        let (handle, location) = self.find(name, directive)?;
        if location.proxy.is_some_and(|proxy| proxy.uses_tls && !proxy.verifies_tls) {
            return Err(
                directive.error(format_args!("the location {name} would send a credential {VERIFY_TLS}"))
            );
        }
        Ok(config::Location { name: name.into(), handle })
    }

    fn check_backend<T>(
        &self,
        name: &str,
        router: &LocationConf,
        directive: &Placed<T>,
    ) -> Result<(), String> {
        let (_, location) = self.find(name, directive)?;
        let proxy = backend_objection(location)
            .map_err(|why| directive.error(format_args!("the location {name} {why}")))?;
        let has_secrets =
            proxy.sets_secret || !forwarding(router).is_empty() || !forwarding(location.conf).is_empty();
        if has_secrets && proxy.uses_tls && !proxy.verifies_tls {
            return Err(
                directive.error(format_args!("the location {name} would send a credential {VERIFY_TLS}"))
            );
        }
        if location.conf.egress.is_some() && router.vend.is_none() {
            return Err(
                directive.error(format_args!("the location {name} has mcp_egress, so add mcp_vend here"))
            );
        }
        Ok(())
    }
}

fn settings(conf: &LocationConf, server: &Server<'_>) -> Result<Settings, String> {
    let vend = conf.vend.as_ref().map(|placed| {
        let vend = &placed.content;
        let issuer = vend.issuer.as_ref().map(|issuer| server.service(issuer, placed)).transpose()?;
        Ok::<_, String>(config::Vend {
            location: server.service(&vend.location, placed)?,
            key: vend.key.clone(),
            issuer,
        })
    });
    let store = conf.store.as_ref().and_then(|placed| {
        let store = placed.content.as_ref()?;
        Some(server.service(&store.location, placed).map(|location| config::Store {
            location,
            refresh: store.refresh,
            valid: store.valid,
        }))
    });
    let default = Settings::default();
    Ok(Settings {
        vend: vend.transpose()?,
        store: store.transpose()?,
        forwarding: forwarding(conf),
        allowed_origins: conf.allowed_origins.clone().unwrap_or_default(),
        listen: conf.listen.unwrap_or(default.listen),
        offer_logging: conf.offer_logging.unwrap_or(default.offer_logging),
        egress_cache: conf.egress_cache.unwrap_or(default.egress_cache),
        session_timeout: conf.session_timeout.unwrap_or(default.session_timeout),
        session_retries: conf.session_retries.unwrap_or(default.session_retries),
        list_timeout: conf.list_timeout.unwrap_or(default.list_timeout),
        list_cache: conf.list_cache.unwrap_or(default.list_cache),
        subrequest_timeout: conf.subrequest_timeout.unwrap_or(default.subrequest_timeout),
        max_message_size: conf.max_message_size.unwrap_or(default.max_message_size),
        max_sessions: conf.max_sessions.unwrap_or(default.max_sessions),
        max_streams: conf.max_streams.unwrap_or(default.max_streams),
    })
}

fn catalog(conf: &LocationConf, server: &Server<'_>) -> Result<Catalog, String> {
    let mut catalog = Catalog::default();
    for placed in &conf.tools {
        let (tool, location) = &placed.content;
        server.check_backend(location, conf, placed)?;
        catalog.add_tool(tool.clone(), location, &server.backends).map_err(|error| placed.error(error))?;
    }
    for placed in &conf.imports {
        let (import, location) = &placed.content;
        server.check_backend(location, conf, placed)?;
        catalog
            .add_import(import.clone(), location, &server.backends)
            .map_err(|error| placed.error(error))?;
    }
    Ok(catalog)
}
