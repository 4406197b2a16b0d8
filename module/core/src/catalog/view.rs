//! One caller's merged list of one kind: what it is shown, and what each name in it leads to.

use std::cell::OnceCell;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use serde_json::json;

use super::listing::{Item, Kind, Listing, object_schema};
use super::{Catalog, Scopes};
use crate::json::{self, Writer};
use crate::protocol::{Era, Error, IMPLEMENTATION, meta};

/// Model APIs refuse longer tool names.
const MAX_PORTABLE_NAME: usize = 64;

/// What a source gave when it was asked.
pub(crate) type Fetched = Result<Rc<Listing>, Error>;

/// An imported item, under the name that the client sees.
pub(crate) struct Entry {
    pub(crate) name: String,
    pub(crate) source: usize,
    /// The name starts with the source's label.
    pub(crate) qualified: bool,
    listing: Rc<Listing>,
    item: usize,
}

impl Entry {
    pub(crate) fn item(&self) -> &Item {
        &self.listing.items[self.item]
    }
}

pub(crate) enum Lookup<'a> {
    Found(&'a Entry),
    /// Several backends have it, under these names.
    Ambiguous(Vec<&'a str>),
    /// A backend lists it, and a filter leaves it out.
    Withheld,
    Unknown,
}

pub(crate) struct View {
    catalog: Rc<Catalog>,
    kind: Kind,
    /// By source. `None` for one that was not asked.
    pub(crate) fetched: Vec<Option<Fetched>>,
    entries: Vec<Entry>,
    /// The entries for a name: one, several that had to be qualified, or none if it is withheld.
    by_name: HashMap<String, Vec<usize>>,
    rendered: OnceCell<Rc<Vec<u8>>>,
}

impl View {
    pub(crate) fn new(
        catalog: Rc<Catalog>,
        kind: Kind,
        held: Scopes<'_>,
        fetched: Vec<Option<Fetched>>,
    ) -> Self {
        let (entries, by_name, rendered) = Default::default();
        let mut view = Self { catalog, kind, fetched, entries, by_name, rendered };
        view.import(held);
        view.qualify_collisions();
        view
    }

    fn import(&mut self, held: Scopes<'_>) {
        let mut taken = HashSet::default();
        for (import, source) in &self.catalog.imports {
            let Some(Ok(listing)) = &self.fetched[*source] else { continue };
            if !import.covers(self.kind) || !held.grant(&import.scopes) {
                continue;
            }
            let prefix = import.prefix_for(self.kind);
            for (index, item) in listing.items.iter().enumerate() {
                let declared = self.kind == Kind::Tools && self.catalog.sources[*source].declares(&item.key);
                let name = [prefix, &item.key].concat();
                let named = self.by_name.entry(name.clone()).or_default();
                if import.admits(item.name())
                    && !declared
                    && is_usable(listing, item)
                    && taken.insert((source, prefix, index))
                {
                    named.push(self.entries.len());
                    let listing = listing.clone();
                    self.entries.push(Entry {
                        name,
                        source: *source,
                        qualified: false,
                        listing,
                        item: index,
                    });
                }
            }
        }
    }

    /// Gives each entry whose name is not its own alone a label. The new name can collide in turn.
    fn qualify_collisions(&mut self) {
        let is_declared = |name: &str| self.kind == Kind::Tools && self.catalog.tool(name).is_some();
        let contested = self.by_name.iter().filter(|(name, entries)| entries.len() > 1 || is_declared(name));
        let mut pending: Vec<usize> = contested.flat_map(|(_, entries)| entries).copied().collect();
        while let Some(index) = pending.pop() {
            let entry = &mut self.entries[index];
            if std::mem::replace(&mut entry.qualified, true) {
                continue;
            }
            entry.name = self.catalog.sources[entry.source].qualify(self.kind, &entry.name);
            pending.extend(self.by_name.insert(entry.name.clone(), vec![index]).unwrap_or_default());
        }
    }

    pub(crate) fn lookup(&self, name: &str) -> Lookup<'_> {
        match self.by_name.get(name).map(Vec::as_slice) {
            None => Lookup::Unknown,
            Some([]) => Lookup::Withheld,
            Some(&[index]) => Lookup::Found(&self.entries[index]),
            Some(several) => {
                Lookup::Ambiguous(several.iter().map(|&index| &*self.entries[index].name).collect())
            }
        }
    }

    /// The most specific template that `uri` fits.
    pub(crate) fn expansion_of(&self, uri: &str) -> Lookup<'_> {
        let fits = |template: &dyn Fn(&Entry) -> &str| {
            let scored = self.entries.iter().filter_map(|entry| Some((fit(template(entry), uri)?, entry)));
            let scored: Vec<_> = scored.collect();
            let best = scored.iter().map(|(score, _)| *score).max();
            scored
                .into_iter()
                .filter(|(score, _)| Some(*score) == best)
                .map(|(_, entry)| entry)
                .collect::<Vec<_>>()
        };
        let mut found = fits(&|entry| &entry.name);
        if found.is_empty() {
            found = fits(&|entry| &entry.item().key);
        }
        match found[..] {
            [] => Lookup::Unknown,
            [first, ..] if found.iter().all(|entry| entry.source == first.source) => Lookup::Found(first),
            _ => Lookup::Ambiguous(found.iter().map(|entry| &*entry.name).collect()),
        }
    }

    pub(crate) fn listings(&self) -> impl Iterator<Item = (usize, &Rc<Listing>)> {
        self.fetched
            .iter()
            .enumerate()
            .filter_map(|(source, fetched)| Some((source, fetched.as_ref()?.as_ref().ok()?)))
    }

    pub(crate) fn failures(&self) -> impl Iterator<Item = (usize, &Error)> {
        self.fetched
            .iter()
            .enumerate()
            .filter_map(|(source, fetched)| Some((source, fetched.as_ref()?.as_ref().err()?)))
    }

    /// Roughly, the memory that it takes once it is rendered.
    pub(crate) fn size(&self) -> usize {
        let fallback = if self.failures().next().is_some() { 512 * self.catalog.tools.len() } else { 0 };
        1024 + fallback
            + 64 * self.fetched.len()
            + self.listings().map(|(_, listing)| 3 * listing.size).sum::<usize>()
    }

    /// What an operator should know about the names in this list.
    pub(crate) fn warnings(&self) -> impl Iterator<Item = String> {
        let noun = self.kind.noun();
        let location = |source: usize| &self.catalog.sources[source].location;
        let collisions = self.entries.iter().filter(|entry| entry.qualified).map(move |entry| {
            let (location, name) = (location(entry.source), &entry.name);
            format!(
                "the {noun} {:?} of {location} collides with another, and is listed as {name:?}",
                entry.item().key
            )
        });
        let names = self
            .catalog
            .tools
            .iter()
            .map(|(tool, _)| &tool.name)
            .chain(self.entries.iter().map(|entry| &entry.name));
        let long = names.filter(|name| self.kind == Kind::Tools && name.len() > MAX_PORTABLE_NAME).map(|name| {
            format!("the tool name {name:?} is longer than {MAX_PORTABLE_NAME} characters, which some clients refuse")
        });
        let invalid = self.listings().filter(|(_, listing)| listing.era == Era::Stateless).flat_map(
            move |(source, listing)| {
                listing.items.iter().filter_map(move |item| {
                    let why = item.params.as_ref().err()?;
                    Some(format!(
                        "the tool {:?} of {} is left out: an x-mcp-header {why}",
                        item.key,
                        location(source)
                    ))
                })
            },
        );
        collisions.chain(long).chain(invalid)
    }

    /// The result's members and what closes the message. One view serves one era and one set of scopes.
    pub(crate) fn rendered(&self, era: Era, held: Scopes<'_>) -> &Rc<Vec<u8>> {
        self.rendered.get_or_init(|| {
            let mut json = String::with_capacity(self.listings().map(|(_, listing)| listing.size).sum());
            json.extend(["\"", self.kind.member(), "\":["]);
            if self.kind == Kind::Tools {
                self.write_declared(&mut json, era, held);
            }
            for entry in self
                .entries
                .iter()
                .filter(|entry| self.catalog.tool(&entry.name).is_none() || self.kind != Kind::Tools)
            {
                self.start_item(&mut json, &entry.name);
                entry.item().write_members(&mut json, era, true);
                json.push('}');
            }
            json.push(']');
            self.write_meta(&mut json, era);
            json.push_str("}}");
            // A line break can only be white space here, and without any the list fits in one event.
            let mut bytes = json.into_bytes();
            let mut from = 0;
            while let Some(at) = memchr::memchr2(b'\r', b'\n', &bytes[from..]) {
                from += at;
                bytes[from] = b' ';
            }
            Rc::new(bytes)
        })
    }

    fn write_declared(&self, json: &mut String, era: Era, held: Scopes<'_>) {
        for (tool, source) in self.catalog.tools.iter().filter(|(tool, _)| held.grant(&tool.scopes)) {
            let item = match &self.fetched[*source] {
                Some(Ok(listing)) => match listing.item(&tool.original) {
                    Some(item) if is_usable(listing, item) => Some(item),
                    _ => continue,
                },
                _ => None,
            };
            self.start_item(json, &tool.name);
            if let Some(description) = &tool.description {
                json.push_str(r#","description":"#);
                json::push_quoted(json, description);
            }
            match item {
                Some(item) => item.write_members(json, era, tool.description.is_none()),
                None => json.extend([r#","inputSchema":"#, &object_schema(tool.input_schema.as_deref())]),
            }
            json.push('}');
        }
    }

    fn start_item(&self, json: &mut String, name: &str) {
        if !json.ends_with('[') {
            json.push(',');
        }
        Writer::open(json).text(self.kind.key(), name);
    }

    fn write_meta(&self, json: &mut String, era: Era) {
        let unavailable: Vec<_> = self
            .failures()
            .map(|(source, error)| json!({ "backend": self.catalog.sources[source].location, "reason": error.for_client() }))
            .collect();
        if unavailable.is_empty() && era == Era::Session {
            return;
        }
        json.push_str(r#","_meta":"#);
        let mut writer = Writer::open(json);
        if era == Era::Stateless {
            writer.member(meta::SERVER_INFO, IMPLEMENTATION);
        }
        if !unavailable.is_empty() {
            writer.member("mcp-router/unavailable", &json!(unavailable).to_string());
        }
        writer.close();
    }
}

fn is_usable(listing: &Listing, item: &Item) -> bool {
    !item.needs_task && (item.params.is_ok() || listing.era == Era::Session)
}

/// If `uri` could be an expansion of `template`, the length of the template's fixed text.
///
/// Any expression fits any text. This only has to tell backends apart: each reads its own templates, and their
/// SDKs disagree on RFC 6570.
fn fit(template: &str, uri: &str) -> Option<usize> {
    let mut pieces = template.split('{');
    let start = pieces.next()?;
    let mut literals = pieces.map(|piece| piece.split_once('}').map_or(piece, |(_, literal)| literal));
    let mut rest = uri.strip_prefix(start)?;
    let Some(end) = literals.next_back() else { return rest.is_empty().then_some(uri.len()) };
    rest = rest.strip_suffix(end)?;
    literals.try_fold(start.len() + end.len(), |score, literal| {
        rest = rest.split_once(literal)?.1;
        Some(score + literal.len())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::Import;
    use crate::config::Backends;

    fn view(kind: Kind, backends: &[(&str, &[&str])]) -> View {
        let (mut catalog, mut fetched) = (Catalog::default(), Vec::new());
        for (location, keys) in backends {
            catalog.add_import(Import::default(), location, &Backends::new()).unwrap();
            let items: Vec<_> = keys.iter().map(|key| json!({ kind.key(): key })).collect();
            let mut listing = Listing::default();
            listing.add_page(kind, &json!({ kind.member(): items }).to_string()).unwrap();
            fetched.push(Some(Ok(Rc::new(listing))));
        }
        View::new(Rc::new(catalog), kind, Scopes(b""), fetched)
    }

    fn target<'a>(lookup: Lookup<'a>) -> Result<(usize, &'a str), Vec<&'a str>> {
        match lookup {
            Lookup::Found(entry) => Ok((entry.source, &entry.item().key)),
            Lookup::Ambiguous(names) => Err(names),
            Lookup::Withheld | Lookup::Unknown => Err(Vec::new()),
        }
    }

    #[test]
    fn a_backend_cannot_take_anothers_qualified_name() {
        let view = view(Kind::Prompts, &[("/_a", &["x"]), ("/_b", &["x", "a_x"])]);
        assert_eq!(target(view.lookup("x")), Err(vec!["a_x", "b_x"]));
        assert_eq!(target(view.lookup("a_x")), Ok((0, "x")));
        assert_eq!(target(view.lookup("b_a_x")), Ok((1, "a_x")));
    }

    #[test]
    fn a_uri_goes_to_the_most_specific_template() {
        let view = view(
            Kind::Templates,
            &[("/_a", &["db://{+path}", "t://{x}"]), ("/_b", &["db://users/{id}/bio", "t://{x}"])],
        );
        assert_eq!(target(view.expansion_of("db://users/7/bio")), Ok((1, "db://users/{id}/bio")));
        assert_eq!(target(view.expansion_of("db://users/7")), Ok((0, "db://{+path}")));
        assert_eq!(target(view.expansion_of("b+t://1")), Ok((1, "t://{x}")));
        assert_eq!(target(view.expansion_of("t://1")), Err(vec!["a+t://{x}", "b+t://{x}"]));
        assert_eq!(target(view.expansion_of("other://1")), Err(vec![]));
    }
}
