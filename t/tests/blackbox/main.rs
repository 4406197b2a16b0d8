//! The module as its users meet it: in real nginx, between real clients and servers.

mod adoption;
mod authorization;
mod bad_requests;
mod calls;
mod configuration;
mod connections;
mod credentials;
mod failed_calls;
mod faults;
mod forwarded_headers;
mod handshake;
mod isolation;
mod lists;
mod mappings;
mod nginx_features;
mod operating;
mod protocol;
mod replicas;
mod resources_and_prompts;
mod rig;
mod routing;
mod sessions;
mod streaming;
mod tls;
