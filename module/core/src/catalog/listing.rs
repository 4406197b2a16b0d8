//! What one backend lists, of one kind, over all its pages.

use std::borrow::Cow;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::rc::Rc;

use foldhash::HashMap;

use crate::Text;
use crate::host::Millis;
use crate::json::{self, Object, Parser};
use crate::protocol::Era;
use crate::protocol::mirror::{self, Param};

const MAX_ITEMS: usize = 50_000;
const MAX_CURSOR: usize = 8 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Tools,
    Prompts,
    Resources,
    Templates,
}

impl Kind {
    pub(crate) fn listed_by(method: &str) -> Option<Self> {
        [Self::Tools, Self::Prompts, Self::Resources, Self::Templates]
            .into_iter()
            .find(|kind| kind.method() == method)
    }

    pub(crate) fn method(self) -> &'static str {
        match self {
            Self::Tools => "tools/list",
            Self::Prompts => "prompts/list",
            Self::Resources => "resources/list",
            Self::Templates => "resources/templates/list",
        }
    }

    /// The result's member that has the items.
    pub(crate) fn member(self) -> &'static str {
        match self {
            Self::Tools => "tools",
            Self::Prompts => "prompts",
            Self::Resources => "resources",
            Self::Templates => "resourceTemplates",
        }
    }

    /// The item's member that a client refers to it by.
    pub(crate) fn key(self) -> &'static str {
        match self {
            Self::Tools | Self::Prompts => "name",
            Self::Resources => "uri",
            Self::Templates => "uriTemplate",
        }
    }

    pub(crate) fn capability(self) -> &'static str {
        if self == Self::Templates { "resources" } else { self.member() }
    }

    pub(crate) fn noun(self) -> &'static str {
        match self {
            Self::Tools => "tool",
            Self::Prompts => "prompt",
            Self::Resources | Self::Templates => "resource",
        }
    }

    pub(crate) fn is_named_by_uri(self) -> bool {
        matches!(self, Self::Resources | Self::Templates)
    }
}

#[derive(Debug)]
pub(crate) struct Item {
    pub(crate) key: Text,
    resource_name: Option<String>,
    /// In the list's `members`, as are the next two.
    members: Range<usize>,
    description: Range<usize>,
    /// An output schema of another type than object, which the session era doesn't allow.
    unportable_schema: Range<usize>,
    /// Or why its `x-mcp-header` annotations are invalid.
    pub(crate) params: Result<Vec<Param>, &'static str>,
    /// The router relays no tasks, so such a tool could never be called.
    needs_task: bool,
}

impl Item {
    /// Adds every member but the key to `members`, each after a comma.
    fn new(kind: Kind, key: Text, object: &Object<'_>, members: &mut String) -> Self {
        let start = members.len();
        let mut push = |key: &str, value: &str| {
            let start = members.len();
            members.push(',');
            json::push_quoted(members, key);
            members.push(':');
            members.push_str(value);
            start..members.len()
        };
        let mut item = Self {
            key,
            resource_name: kind.is_named_by_uri().then(|| object.text("name").unwrap_or_default().into()),
            members: start..start,
            description: start..start,
            unportable_schema: start..start,
            params: Ok(Vec::new()),
            needs_task: false,
        };
        let mut has_schema = false;
        for (key, value) in object.iter().filter(|(key, _)| *key != kind.key()) {
            match (kind, key) {
                (Kind::Tools, "inputSchema") => {
                    has_schema = true;
                    push(key, &object_schema(Some(value)));
                    item.params = mirror::params(value);
                }
                // Official clients reject the whole list for one null.
                _ if value == "null" => {}
                (_, "description") => item.description = push(key, value),
                (Kind::Tools, "outputSchema") if !is_object_schema(value) => {
                    item.unportable_schema = push(key, value)
                }
                _ => _ = push(key, value),
            }
        }
        if kind == Kind::Tools {
            if !has_schema {
                push("inputSchema", &object_schema(object.get("input_schema")));
            }
            let task_support = object.object("execution").and_then(|execution| execution.text("taskSupport"));
            item.needs_task = task_support.as_deref() == Some("required");
        }
        item.members.end = members.len();
        item
    }

    /// What `only=` and `except=` are compared with.
    pub(crate) fn name(&self) -> &str {
        self.resource_name.as_deref().unwrap_or(&self.key)
    }
}

fn is_object_schema(schema: &str) -> bool {
    // Nearly every schema says so first or last, which spares parsing it.
    schema.starts_with(r#"{"type":"object""#)
        || schema.ends_with(r#","type":"object"}"#)
        || Object::parse(schema).and_then(|schema| schema.text("type")).as_deref() == Some("object")
}

/// An input schema of type object, as MCP requires.
pub(crate) fn object_schema(schema: Option<&str>) -> Cow<'_, str> {
    match schema.filter(|schema| schema.starts_with('{')) {
        None => r#"{"type":"object","properties":{}}"#.into(),
        Some(schema) if is_object_schema(schema) => schema.into(),
        Some(schema) => match Object::parse(schema) {
            Some(untyped) if untyped.get("type").is_none() => {
                untyped.with(&[("type", Some(r#""object""#))]).into()
            }
            _ => format!(r#"{{"type":"object","properties":{{"value":{schema}}}}}"#).into(),
        },
    }
}

/// The items of a list, and the terms that came with them.
#[derive(Debug, Default)]
pub(crate) struct Contents {
    pub(crate) items: Vec<Item>,
    by_key: HashMap<Text, usize>,
    /// The JSON of all items' members.
    members: String,
    /// False for a backend that has no such list.
    pub(crate) supported: bool,
    pub(crate) era: Era,
    ttl: Option<Millis>,
    pub(crate) public: bool,
    /// The result that all this was read from, if it was a single page.
    pub(crate) only_page: Option<Rc<str>>,
    /// Roughly, the memory that the items take.
    pub(crate) size: usize,
}

/// A list as one caller fetched it. Callers who were sent the same bytes share what was made of them.
#[derive(Clone, Debug)]
pub(crate) struct Listing {
    pub(crate) contents: Rc<Contents>,
    pub(crate) fetched_at: Millis,
}

impl Listing {
    /// When the backend's own `ttlMs` runs out, if it gave one.
    pub(crate) fn stale_at(&self) -> Option<Millis> {
        self.ttl.map(|ttl| self.fetched_at.saturating_add(ttl))
    }
}

impl std::ops::Deref for Listing {
    type Target = Contents;

    fn deref(&self) -> &Contents {
        &self.contents
    }
}

impl Contents {
    pub(crate) fn item(&self, key: &str) -> Option<&Item> {
        self.by_key.get(key).map(|&index| &self.items[index])
    }

    pub(crate) fn can_offer(&self, item: &Item) -> bool {
        !item.needs_task && (item.params.is_ok() || self.era == Era::Session)
    }

    /// Takes a result's items, and returns its `nextCursor` as JSON.
    pub(crate) fn add_page(&mut self, kind: Kind, result: &str) -> Result<Option<String>, BadList> {
        self.members.reserve(result.len());
        let terms = Parser::whole(result, |parser| self.read_page(kind, parser));
        let terms =
            terms.ok_or(if self.items.len() > MAX_ITEMS { BadList::TooLong } else { BadList::Unreadable })?;
        self.public =
            (self.public || !self.supported) && terms.text("cacheScope").as_deref() == Some("public");
        self.supported = true;
        self.ttl = self.ttl.into_iter().chain(terms.value::<f64>("ttlMs").map(|ttl| ttl as Millis)).min();
        match terms.get("nextCursor") {
            Some(cursor) if cursor.len() > MAX_CURSOR => Err(BadList::LongCursor),
            cursor => Ok(cursor.map(String::from)),
        }
    }

    /// After the last page. Room was made for each whole page, and `size` counts only its items.
    pub(crate) fn finish(mut self) -> Rc<Self> {
        self.members.shrink_to_fit();
        Rc::new(self)
    }

    /// Takes a result's items, and returns its other terms.
    fn read_page<'a>(&mut self, kind: Kind, parser: &mut Parser<'a>) -> Option<Object<'a>> {
        let (mut terms, mut has_items) = (Object::default(), false);
        parser.members(|key, parser| match &*key {
            key if key == kind.member() => {
                has_items = true;
                unless_null(parser, |parser| parser.elements(|parser| self.read_item(kind, parser)))
            }
            "nextCursor" | "ttlMs" | "cacheScope" => {
                parser.value().map(|value| terms.push_within(3, key, value))
            }
            _ => parser.value().map(drop),
        })?;
        // A server without prompts or resources may answer `{}`.
        (has_items || kind != Kind::Tools).then_some(terms)
    }

    fn read_item(&mut self, kind: Kind, parser: &mut Parser<'_>) -> Option<()> {
        unless_null(parser, |parser| {
            self.add(kind, &Object::read(parser)?);
            (self.items.len() <= MAX_ITEMS).then_some(())
        })
    }

    /// Passes over an item whose key is missing or taken.
    fn add(&mut self, kind: Kind, object: &Object<'_>) {
        let Some(key) = object.text(kind.key()).map(|key| Text::from(&*key)) else { return };
        if let Entry::Vacant(entry) = self.by_key.entry(key.clone()) {
            entry.insert(self.items.len());
            let item = Item::new(kind, key, object, &mut self.members);
            self.size += size_of::<Item>() + 2 * item.key.len() + item.members.len();
            self.items.push(item);
        }
    }

    /// Writes the members that follow an item's key.
    pub(crate) fn write_members(&self, item: &Item, json: &mut String, era: Era, with_description: bool) {
        let mut left_out =
            [(&item.description, !with_description), (&item.unportable_schema, era == Era::Session)];
        left_out.sort_by_key(|(span, _)| span.end);
        let mut written = item.members.start;
        for (span, _) in left_out.into_iter().filter(|(_, is_left_out)| *is_left_out) {
            json.push_str(&self.members[written..span.start]);
            written = span.end;
        }
        json.push_str(&self.members[written..item.members.end]);
    }
}

/// Go writes an empty list, and a missing item, as null.
fn unless_null<'a>(parser: &mut Parser<'a>, read: impl FnOnce(&mut Parser<'a>) -> Option<()>) -> Option<()> {
    if parser.peek()? == b'n' { parser.value().map(drop) } else { read(parser) }
}

/// Reads after the backend's name.
#[derive(Debug, thiserror::Error)]
pub(crate) enum BadList {
    #[error("sent a list that can't be read")]
    Unreadable,
    #[error("has a list of more than {MAX_ITEMS} items")]
    TooLong,
    #[error("sent a cursor of more than {MAX_CURSOR} bytes")]
    LongCursor,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_schema_becomes_one_of_type_object() {
        for (schema, expected) in [
            (r#"{"required":[],"type": "object"}"#, r#"{"required":[],"type": "object"}"#),
            (r#"{"properties":{}}"#, r#"{"properties":{},"type":"object"}"#),
            (r#"{"type":"string"}"#, r#"{"type":"object","properties":{"value":{"type":"string"}}}"#),
            ("null", r#"{"type":"object","properties":{}}"#),
        ] {
            assert_eq!(object_schema(Some(schema)), expected);
        }
    }

    #[test]
    fn a_list_holds_no_more_than_its_size_says() {
        let mut listing = Contents::default();
        let page = format!(r#"{{"tools":[{{"name":"a"}}],"_meta":{{"pad":"{}"}}}}"#, "x".repeat(100_000));
        listing.add_page(Kind::Tools, &page).unwrap();
        let listing = listing.finish();
        assert!(listing.members.capacity() <= listing.size);
    }

    #[test]
    fn pages_merge_to_the_shortest_and_most_private_terms() {
        let mut listing = Contents::default();
        let first = r#"{"prompts":[{"name":"a"},null,{}],"ttlMs":50,"cacheScope":"private","nextCursor":""}"#;
        let second = r#"{"prompts":[{"name":"a"},{"name":"b"}],"ttlMs":900,"cacheScope":"public"}"#;
        assert_eq!(listing.add_page(Kind::Prompts, first).unwrap().as_deref(), Some(r#""""#));
        assert_eq!(listing.add_page(Kind::Prompts, second).unwrap(), None);
        assert_eq!((listing.items.len(), listing.ttl, listing.public), (2, Some(50), false));
    }
}
