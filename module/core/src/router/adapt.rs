//! The few changes that a result needs for a client of another version than its backend's.

use serde_json::json;

use super::context::Context;
use super::outbound::{Call, Subject};
use crate::catalog::Source;
use crate::catalog::listing::Kind;
use crate::host::Host;
use crate::json::{self, Object};
use crate::protocol::reader::{Editor, Field, Reader};
use crate::protocol::{Era, IMPLEMENTATION, Version, meta};
use crate::session::Link;

pub(super) struct Adapter<'a> {
    client: Version,
    backend: Version,
    subject: Subject,
    is_personal: bool,
    /// The source whose label the client's URI has.
    label: Option<&'a Source>,
    pub(super) is_error: bool,
    pub(super) is_interim: bool,
}

impl<'a> Adapter<'a> {
    pub(super) fn new<H: Host>(cx: &Context<'_, H>, call: &Call<'a, '_>, link: &Link) -> Self {
        Self {
            client: cx.version,
            backend: link.version.as_ref().and_then(Version::parse).unwrap_or(Version::LAST_WITH_SESSIONS),
            subject: call.subject,
            is_personal: call.is_personal,
            label: Some(call.target.source)
                .filter(|_| call.target.qualified && call.subject == Subject::Resource),
            is_error: false,
            is_interim: false,
        }
    }

    fn is_bridged_up(&self) -> bool {
        (self.client.era(), self.backend.era()) == (Era::Stateless, Era::Session)
    }

    /// Appends what the stateless era requires and the backend left out.
    pub(super) fn add_missing(&self, reader: &Reader, mut write: impl FnMut(&str)) {
        if self.client.era() == Era::Session {
            return;
        }
        let is_cacheable = self.subject == Subject::Resource && !self.is_interim;
        let members = [
            (Field::ResultType, true, &[r#""resultType":"complete""#][..]),
            (Field::TtlMs, is_cacheable, &[r#""ttlMs":0"#]),
            (Field::CacheScope, is_cacheable, &[r#""cacheScope":"private""#]),
            (
                Field::Meta,
                self.is_bridged_up(),
                &[r#""_meta":{""#, meta::SERVER_INFO, r#"":"#, IMPLEMENTATION, "}"],
            ),
        ];
        let mut needs_comma = reader.result_has_members();
        for (_, _, member) in
            members.into_iter().filter(|(field, is_due, _)| *is_due && !reader.had_field(*field))
        {
            write(if std::mem::replace(&mut needs_comma, true) { "," } else { "" });
            member.iter().for_each(|part| write(part));
        }
    }

    /// A text block in place of one that the client's version doesn't have.
    fn older_block(&self, block: &str) -> Option<String> {
        let block = Object::parse(block)?;
        let text = match &*block.text("type")? {
            "resource_link" => {
                format!("{}: {}", block.text("name").unwrap_or("resource".into()), block.text("uri")?)
            }
            "audio" if self.client < Version::Mar2025 => {
                format!("(audio, which MCP {} can't carry)", self.client.name())
            }
            _ => return None,
        };
        Some(json!({ "type": "text", "text": text }).to_string())
    }
}

impl Editor for Adapter<'_> {
    fn wants(&self, field: Field, first: u8) -> bool {
        match field {
            Field::IsError | Field::ResultType => true,
            Field::TtlMs => false,
            Field::CacheScope => self.is_personal,
            Field::Meta => self.is_bridged_up(),
            Field::Content | Field::Messages => self.client < Version::Jun2025 && self.client < self.backend,
            Field::Contents => self.label.is_some(),
            Field::StructuredContent => {
                first != b'{' && (self.client.era(), self.backend.era()) == (Era::Session, Era::Stateless)
            }
        }
    }

    fn edit(&mut self, field: Field, value: &str) -> Option<String> {
        match field {
            Field::IsError => self.is_error = value == "true",
            Field::ResultType => self.is_interim = is_interim(value),
            Field::TtlMs => {}
            Field::CacheScope => return Some(r#""private""#.into()),
            Field::Meta => {
                return Some(
                    Object::parse(value)
                        .unwrap_or_default()
                        .with(&[(meta::SERVER_INFO, Some(IMPLEMENTATION))]),
                );
            }
            Field::StructuredContent => return Some(format!(r#"{{"result":{value}}}"#)),
            Field::Content => return replace_elements(value, |block| self.older_block(block)),
            Field::Messages => {
                return replace_elements(value, |message| {
                    replace_member(message, "content", |block| self.older_block(block))
                });
            }
            Field::Contents => {
                let qualify =
                    |uri: &str| Some(json::quoted(&self.label?.qualify(Kind::Resources, &json::text(uri)?)));
                return replace_elements(value, |content| replace_member(content, "uri", qualify));
            }
        }
        None
    }
}

/// Whether a `resultType` asks for another round.
pub(super) fn is_interim(result_type: &str) -> bool {
    json::text(result_type).is_some_and(|name| name != "complete")
}

/// `None` if no element changes, so that the array keeps its bytes.
fn replace_elements(array: &str, replace: impl Fn(&str) -> Option<String>) -> Option<String> {
    let elements: Vec<_> = json::elements(array)?.map(|element| (replace(element), element)).collect();
    let texts: Vec<&str> = elements.iter().map(|(new, old)| new.as_deref().unwrap_or(old)).collect();
    elements.iter().any(|(new, _)| new.is_some()).then(|| format!("[{}]", texts.join(",")))
}

fn replace_member(object: &str, key: &str, replace: impl Fn(&str) -> Option<String>) -> Option<String> {
    let object = Object::parse(object)?;
    Some(object.with(&[(key, Some(&replace(object.get(key)?)?))]))
}
