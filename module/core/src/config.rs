//! What the directives say, in the core's terms.

use std::collections::HashMap;
use std::rc::Rc;

use crate::ServiceKey;
use crate::host::Millis;

/// A location that the host can send requests to.
#[derive(Clone, Debug)]
pub struct Location {
    pub name: String,
    /// Means something to the host alone.
    pub handle: usize,
}

#[derive(Clone, Debug)]
pub struct Backend {
    pub location: Location,
    pub egress: Option<Egress>,
    pub forwarding: Forwarding,
}

impl Backend {
    /// Whether it gets a credential or a header of each caller's own.
    pub(crate) fn is_personal(&self) -> bool {
        self.egress.is_some() || !self.forwarding.is_empty()
    }
}

/// A server's locations by name: a backend, or why that location can't be one.
pub type Backends = HashMap<String, Result<Rc<Backend>, &'static str>>;

#[derive(Clone, Debug)]
pub struct Egress {
    pub server_path: String,
    pub upstream_url: String,
    /// Overrides [`Settings::egress_cache`].
    pub cache: Option<Millis>,
}

impl Egress {
    /// The scheme, host and port: what an internal token is bound to.
    pub(crate) fn origin(&self) -> &str {
        let authority = self.upstream_url.find("://").map_or(0, |at| at + 3);
        let end = self.upstream_url[authority..].find(['/', '?', '#']);
        &self.upstream_url[..end.map_or(self.upstream_url.len(), |end| authority + end)]
    }
}

/// The names of the client's headers that reach a backend, in lower case.
#[derive(Clone, Debug, Default)]
pub struct Forwarding {
    pub per_request: Vec<String>,
    pub per_session: Vec<String>,
}

impl Forwarding {
    pub fn is_empty(&self) -> bool {
        self.per_request.is_empty() && self.per_session.is_empty()
    }
}

#[derive(Clone)]
pub struct Vend {
    pub location: Location,
    pub key: ServiceKey,
    /// Mints an internal token for each backend origin.
    pub issuer: Option<Location>,
}

#[derive(Clone, Debug)]
pub struct Store {
    pub location: Location,
    pub refresh: Millis,
    pub valid: Millis,
}

/// One router location's settings. `docs/directives.md` explains each.
#[derive(Clone)]
pub struct Settings {
    pub vend: Option<Vend>,
    pub store: Option<Store>,
    pub forwarding: Forwarding,
    pub allowed_origins: Vec<String>,
    pub listen: bool,
    pub offer_logging: bool,
    pub egress_cache: Millis,
    pub session_timeout: Millis,
    pub session_retries: usize,
    pub list_timeout: Millis,
    pub list_cache: Millis,
    pub subrequest_timeout: Millis,
    pub max_message_size: usize,
    pub max_sessions: usize,
    pub max_streams: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            vend: None,
            store: None,
            forwarding: Forwarding::default(),
            allowed_origins: Vec::new(),
            listen: true,
            offer_logging: true,
            egress_cache: 0,
            session_timeout: 3_600_000,
            session_retries: 32,
            list_timeout: 10_000,
            list_cache: 30_000,
            subrequest_timeout: 15_000,
            max_message_size: 16 << 20,
            max_sessions: 100_000,
            max_streams: 256,
        }
    }
}

impl Settings {
    pub(crate) fn allows_origin(&self, origin: &[u8]) -> bool {
        self.allowed_origins.iter().any(|allowed| match allowed.strip_suffix(":*") {
            None => origin.eq_ignore_ascii_case(allowed.as_bytes()),
            Some(site) => origin.split_at_checked(site.len()).is_some_and(|(start, port)| {
                start.eq_ignore_ascii_case(site.as_bytes())
                    && match port {
                        [] => true,
                        [b':', digits @ ..] => !digits.is_empty() && digits.iter().all(u8::is_ascii_digit),
                        _ => false,
                    }
            }),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_wildcard_stands_for_a_port_only() {
        let settings = Settings { allowed_origins: vec!["http://localhost:*".into()], ..Settings::default() };
        for allowed in ["http://localhost", "HTTP://LocalHost:6274"] {
            assert!(settings.allows_origin(allowed.as_bytes()), "{allowed}");
        }
        for other in ["http://localhost.example", "http://localhost:80.example", "https://localhost", "null"]
        {
            assert!(!settings.allows_origin(other.as_bytes()), "{other}");
        }
    }
}
