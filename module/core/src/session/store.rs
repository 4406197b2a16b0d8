//! The registry's sessions API. `docs/sessions.md` describes the rows.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Account;
use crate::config;
use crate::headers::Headers;
use crate::host::{Host, HttpMethod, Outgoing};
use crate::json::{Object, Writer};
use crate::protocol::{Error, Fault};
use crate::wait;

/// The key of a session's profile, and the start of its links' keys. It names the format's version.
pub(super) const OUR_KEY: &str = "mcp-router.v1";

pub(super) struct Store<'a, H> {
    account: Account<'a, H>,
    pub(super) config: &'a config::Store,
}

impl<'a, H: Host> Store<'a, H> {
    pub(super) fn of(account: Account<'a, H>) -> Option<Self> {
        Some(Self { account, config: account.settings().store.as_ref()? })
    }

    pub(super) async fn create_session(&self) -> Result<String, Error> {
        let created = self.call(HttpMethod::Post, "client", &self.body(&[])).await?;
        let id = member(&created.ok_or_else(|| down("answered HTTP 404"))?, "client_session_id")?;
        if super::client::is_session_id(&id) { Ok(id) } else { Err(down("gave a malformed session id")) }
    }

    /// Also renews the row, as every read does.
    pub(super) async fn has_session(&self, session: &str) -> Result<bool, Error> {
        Ok(self.call(HttpMethod::Get, &format!("client/{session}"), "").await?.is_some())
    }

    pub(super) async fn text(&self, session: &str, key: &str) -> Result<Option<String>, Error> {
        let row = self.call(HttpMethod::Get, &format!("backend/{session}:{key}"), "").await?;
        row.map(|row| member(&row, "backend_session_id")).transpose()
    }

    /// A record that can't be read counts as absent, and is written anew.
    pub(super) async fn record<T: DeserializeOwned>(
        &self,
        session: &str,
        key: &str,
    ) -> Result<Option<T>, Error> {
        Ok(self.text(session, key).await?.and_then(|json| serde_json::from_str(&json).ok()))
    }

    pub(super) async fn put(&self, session: &str, key: &str, record: &impl Serialize) -> Result<(), Error> {
        let record = serde_json::to_string(record).map_err(|_| down("can't be given this record"))?;
        let body = self.body(&[("backend_session_id", &record), ("client_session_id", session)]);
        let stored = self.call(HttpMethod::Put, &format!("backend/{session}:{key}"), &body).await?;
        stored.map(drop).ok_or_else(|| down("answered HTTP 404"))
    }

    /// These texts, and whose they are.
    fn body(&self, members: &[(&'static str, &str)]) -> String {
        let mut json = String::with_capacity(512);
        let mut writer = Writer::open(&mut json);
        members.iter().for_each(|(key, text)| writer.text(key, text));
        writer.text("user_id", self.account.user);
        writer.text("virtual_server_path", &self.server_path());
        writer.close();
        json
    }

    fn server_path(&self) -> String {
        format!("/virtual/{}", self.account.router.id)
    }

    /// The answer's body, or `None` for a 404.
    async fn call(&self, method: HttpMethod, path: &str, body: &str) -> Result<Option<Vec<u8>>, Error> {
        let mut query = form_urlencoded::Serializer::new(String::new());
        let mut headers = Headers::default();
        if method == HttpMethod::Get {
            query.append_pair("user_id", self.account.user);
            if path.starts_with("client") {
                query.append_pair("virtual_server_path", &self.server_path());
            }
        } else {
            headers.push("Content-Type", "application/json");
        }
        let location = &self.config.location;
        let request = Outgoing {
            path: &[if location.name.ends_with('/') { "" } else { "/" }, path].concat(),
            query: &query.finish(),
            body: &[body.as_bytes()],
            ..Outgoing::to_service(method, location, &headers)
        };
        match wait::fetch(self.account.host, self.account.settings().subrequest_timeout, &request).await {
            // Some other server's page must not confirm a session.
            Ok((200..300, body)) if body.trim_ascii_start().starts_with(b"{") => Ok(Some(body)),
            Ok((200..300, _)) => Err(down("sent an unreadable answer")),
            Ok((404, _)) => Ok(None),
            Ok((status, _)) => Err(down(format_args!("answered HTTP {status}"))),
            Err(failure) => Err(down(failure)),
        }
    }
}

fn member(body: &[u8], key: &str) -> Result<String, Error> {
    let object = Object::from_bytes(body);
    object
        .and_then(|object| object.text(key))
        .map(String::from)
        .ok_or_else(|| down("sent an unreadable answer"))
}

fn down(why: impl std::fmt::Display) -> Error {
    Fault::StoreDown.because(format!("the session store {why}"))
}
