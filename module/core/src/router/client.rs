//! The client's edge: who is calling, what its headers say, and which era it speaks.

use std::borrow::Cow;

use serde_json::json;

use crate::config::Settings;
use crate::headers::{self, GATEWAY_CREDENTIALS, Headers};
use crate::host::Host;
use crate::protocol::request::Request;
use crate::protocol::{Era, Error, Fault, Version, meta, mirror};
use crate::table::KeyBuilder;

/// What nginx's access checks found out.
#[derive(Clone, Copy, Default)]
pub struct Caller<'a> {
    pub user: &'a [u8],
    pub username: &'a [u8],
    pub scopes: &'a [u8],
    /// None where the config doesn't ask for it.
    pub authorized_server: Option<&'a [u8]>,
    /// Names the caller to the vend.
    pub internal_token: &'a [u8],
}

impl<'a> Caller<'a> {
    /// The user's name, if this request may be served here at all.
    pub(super) fn verify(
        &self,
        server: &str,
        settings: &Settings,
        headers: &ClientHeaders<'_>,
    ) -> Result<&'a str, Error> {
        // The auth server reads the raw URL, and nginx the normalised one: they can name different servers.
        if self
            .authorized_server
            .is_some_and(|name| name.strip_prefix(b"virtual/") != Some(server.as_bytes()))
        {
            return Err(Fault::Forbidden
                .because(format!("this URL was not authorised for the server virtual/{server}")));
        }
        if let Some(origin) = headers.origin.filter(|origin| !settings.allows_origin(origin)) {
            let origin = String::from_utf8_lossy(&origin[..origin.len().min(256)]);
            return Err(Fault::Forbidden
                .because(format!("the Origin {origin} is not allowed"))
                .with_hint("see mcp_allow_origin"));
        }
        if self.user.is_empty() {
            return Err(Fault::NoIdentity
                .because("the request has no verified user")
                .with_hint("mcp_user is empty"));
        }
        let user = str::from_utf8(self.user).ok().filter(|_| headers::is_value(self.user));
        let user = user.ok_or_else(|| {
            Fault::NoIdentity.because("the user's name is not UTF-8, or has a control character")
        })?;
        match headers.repeated {
            Some(name) => {
                let is_mirror = matches!(name, b"mcp-method" | b"mcp-name");
                let fault = if is_mirror { Fault::HeaderMismatch } else { Fault::InvalidRequest };
                Err(fault.because(format!("the header {} is given twice", name.escape_ascii())))
            }
            None => Ok(user),
        }
    }
}

/// The headers that every request is checked for, found in one pass.
#[derive(Default)]
pub(super) struct ClientHeaders<'a> {
    pub(super) session: Option<&'a [u8]>,
    pub(super) version: Option<&'a [u8]>,
    method: Option<&'a [u8]>,
    name: Option<&'a [u8]>,
    origin: Option<&'a [u8]>,
    pub(super) accept: Option<&'a [u8]>,
    pub(super) traceparent: Option<&'a [u8]>,
    /// One that came with two different values.
    repeated: Option<&'a [u8]>,
}

impl<'a> ClientHeaders<'a> {
    pub(super) fn read(host: &'a impl Host) -> Self {
        let mut headers = Self::default();
        for (name, value) in host.client_headers().filter(|(_, value)| !value.is_empty()) {
            let place = match name {
                b"mcp-session-id" => &mut headers.session,
                b"mcp-protocol-version" => &mut headers.version,
                b"mcp-method" => &mut headers.method,
                b"mcp-name" => &mut headers.name,
                b"origin" => &mut headers.origin,
                b"traceparent" => {
                    headers.traceparent = Some(value);
                    continue;
                }
                b"accept" => {
                    // Over several lines, it names more than one type: as good as any.
                    headers.accept = Some(headers.accept.map_or(value, |_| b"*/*"));
                    continue;
                }
                _ => continue,
            };
            if place.replace(value).is_some_and(|earlier| earlier != value) {
                headers.repeated = Some(name);
            }
        }
        headers
    }

    /// The era of a request, or without one that of a GET, a DELETE or an answer.
    pub(super) fn era(&self, request: Option<&Request<'_>>) -> Era {
        let is_session_era =
            |name: &[u8]| Version::parse(name).is_some_and(|version| version.era() == Era::Session);
        let in_body = request.and_then(|request| request.meta.get(meta::VERSION));
        let stateless =
            self.version.and_then(Version::parse).is_some_and(|version| version.era() == Era::Stateless)
                || in_body.is_some_and(|json| !is_session_era(json.trim_matches('"').as_bytes()));
        if stateless { Era::Stateless } else { Era::Session }
    }

    /// The version that a session client names, if it names one.
    pub(super) fn session_version(&self) -> Result<Option<Version>, Error> {
        self.version
            .map(|name| Version::parse(name).ok_or_else(|| unsupported(&String::from_utf8_lossy(name))))
            .transpose()
    }

    /// Checks a stateless request in the order that its errors take precedence: `_meta`, headers, version.
    pub(super) fn check_stateless(&self, request: &Request<'_>) -> Result<(), Error> {
        let missing = |key| Fault::InvalidMeta.because(format!("params._meta must have {key}"));
        let version = request.meta.text(meta::VERSION).ok_or_else(|| missing(meta::VERSION))?;
        request
            .meta
            .get(meta::CAPABILITIES)
            .filter(|json| json.starts_with('{'))
            .ok_or_else(|| missing(meta::CAPABILITIES))?;

        check_mirror("MCP-Protocol-Version", self.version.map(Cow::from), &version)?;
        check_mirror("Mcp-Method", self.method.map(Cow::from), &request.method)?;
        let name = match &*request.method {
            "tools/call" | "prompts/get" => request.name.as_deref(),
            "resources/read" => request.uri.as_deref(),
            _ => None,
        };
        if let Some(name) = name {
            // What can't be decoded matches nothing.
            check_mirror(
                "Mcp-Name",
                self.name.map(|value| mirror::decode(value).unwrap_or(b"\xff".into())),
                name,
            )?;
        }
        if Version::parse(&*version) == Some(Version::STATELESS) {
            Ok(())
        } else {
            Err(unsupported(&version))
        }
    }
}

fn check_mirror(header: &str, value: Option<Cow<'_, [u8]>>, in_body: &str) -> Result<(), Error> {
    match value {
        Some(value) if *value == *in_body.as_bytes() => Ok(()),
        Some(_) => Err(Fault::HeaderMismatch.because(format!("the header {header} does not match the body"))),
        None => Err(Fault::HeaderMismatch.because(format!("the header {header} is missing"))),
    }
}

fn unsupported(requested: &str) -> Error {
    let requested: String = requested.chars().take(64).collect();
    Fault::UnsupportedVersion
        .because(format!("the protocol version {requested} is not supported"))
        .with_data(json!({ "supported": Version::NEWEST_FIRST, "requested": requested }))
}

/// A header's value, with its lines joined as RFC 9110 allows. `name` is in lower case.
pub(super) fn header<'a>(host: &'a impl Host, name: &str) -> Option<Cow<'a, [u8]>> {
    let lines = host.client_headers().filter(|(found, _)| *found == name.as_bytes());
    lines
        .map(|(_, value)| Cow::from(value))
        .reduce(|joined, line| [&joined[..], b", ", &line].concat().into())
}

/// Adds a client's header for a backend, unless it is there already or repeats the gateway's credential.
pub(super) fn pass_on(host: &impl Host, headers: &mut Headers, name: &str, value: Option<Cow<'_, [u8]>>) {
    if let Some(value) = value
        && headers.get(name).is_none()
        && !repeats_gateway_credential(host, &value)
    {
        headers.push(name, value);
    }
}

fn gateway_credentials(host: &impl Host) -> impl Iterator<Item = (&[u8], &[u8])> {
    host.client_headers()
        .filter(|(name, _)| GATEWAY_CREDENTIALS.iter().any(|known| known.as_bytes() == *name))
}

/// Binds a key to the credential that the caller presented. A user's name alone can stand for two people.
pub(super) fn with_gateway_credentials(host: &impl Host, key: KeyBuilder) -> KeyBuilder {
    gateway_credentials(host).fold(key, |key, (name, value)| key.and(name).and(value))
}

/// Whether a header that is about to be forwarded repeats the caller's token or cookie, as it does where a
/// client sends one secret under several names.
pub(super) fn repeats_gateway_credential(host: &impl Host, value: &[u8]) -> bool {
    // Anything shorter is no secret, and could match by chance.
    const MIN_LENGTH: usize = 8;
    const MIN_SECRET_COOKIE: usize = 24;
    let has = |secret: &[u8]| {
        (MIN_LENGTH..=value.len()).contains(&secret.len()) && memchr::memmem::find(value, secret).is_some()
    };
    value.len() >= MIN_LENGTH
        && gateway_credentials(host).any(|(name, credential)| {
            if name != b"cookie" {
                return credential.splitn(2, |&byte| byte == b' ').last().is_some_and(has);
            }
            // A cookie can also be a setting, such as a tenant's name, that is rightly in a header too.
            let values = credential
                .split(|&byte| byte == b';')
                .filter_map(|pair| pair.splitn(2, |&byte| byte == b'=').last());
            has(credential) || values.filter(|value| value.len() >= MIN_SECRET_COOKIE).any(has)
        })
}
