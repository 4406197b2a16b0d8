//! The sessions API.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use reqwest::Url;
use serde_json::json;

use super::{NGINX_SECRET, State, refusal};
use crate::{Reply, Request};

#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    pub user: String,
    pub server_path: String,
    /// The `backend_session_id`: empty in a client's row.
    pub value: String,
    /// How often a GET has renewed it.
    pub touches: usize,
}

impl Row {
    pub fn new(user: &str, server_path: &str, value: &str) -> Self {
        Self {
            user: user.to_owned(),
            server_path: server_path.to_owned(),
            value: value.to_owned(),
            touches: 0,
        }
    }
}

impl State {
    pub(super) fn sessions(&mut self, request: &Request) -> Reply {
        if request.header("X-Internal-Secret") != Some(NGINX_SECRET) {
            return self.violation(request, 403, "no internal secret");
        }
        self.try_sessions(request).unwrap_or_else(|| self.violation(request, 422, "not in the sessions API"))
    }

    fn try_sessions(&mut self, request: &Request) -> Option<Reply> {
        let url = Url::parse(&format!("http://store{}", request.target)).ok()?;
        let query: HashMap<_, _> = url.query_pairs().collect();
        let parameter = |name| query.get(name).map(|value| &**value).filter(|value| !value.is_empty());
        let body = request.json();
        let member = |name: &str| body[name].as_str();
        let path = percent_decoded(url.path().strip_prefix("/api/internal/sessions/")?)?;
        let not_found = || refusal(404, "no such session");

        Some(match (request.method.as_str(), path.split_once('/')) {
            ("POST", None) if path == "client" => {
                let row = Row::new(member("user_id")?, member("virtual_server_path")?, "");
                let id = format!("vs-{:016x}{:016x}", random(), random());
                self.rows.insert(id.clone(), row);
                Reply::json(201, json!({"client_session_id": id}))
            }
            ("GET", Some(("client", id))) if !id.contains([':', '/']) => {
                let (user, server_path) = (parameter("user_id")?, parameter("virtual_server_path")?);
                match self.rows.get_mut(id).filter(|row| row.user == user && row.server_path == server_path) {
                    Some(row) => {
                        row.touches += 1;
                        Reply::json(200, json!({"status": "valid"}))
                    }
                    None => not_found(),
                }
            }
            ("GET", Some(("backend", key))) if key.contains(':') => {
                let user = parameter("user_id")?;
                match self.rows.get_mut(key).filter(|row| row.user == user) {
                    Some(row) => {
                        row.touches += 1;
                        Reply::json(200, json!({"backend_session_id": row.value}))
                    }
                    None => not_found(),
                }
            }
            ("PUT", Some(("backend", key))) if key.split_once(':')?.0 == member("client_session_id")? => {
                let row = Row::new(
                    member("user_id")?,
                    member("virtual_server_path")?,
                    member("backend_session_id")?,
                );
                self.rows.insert(key.to_owned(), row);
                Reply::json(200, json!({"status": "stored"}))
            }
            ("DELETE", Some(("backend", key))) if key.contains(':') => {
                let user = parameter("user_id")?;
                self.rows.retain(|other, row| other != key || row.user != user);
                Reply::json(200, json!({"status": "deleted"}))
            }
            _ => return None,
        })
    }
}

fn percent_decoded(text: &str) -> Option<String> {
    let mut pieces = text.split('%');
    let mut bytes = pieces.next()?.as_bytes().to_vec();
    for piece in pieces {
        let (hex, rest) = piece.split_at_checked(2)?;
        bytes.push(u8::from_str_radix(hex, 16).ok()?);
        bytes.extend_from_slice(rest.as_bytes());
    }
    String::from_utf8(bytes).ok()
}

fn random() -> u64 {
    RandomState::new().hash_one(())
}
