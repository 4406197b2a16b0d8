//! One caller's merged list of one kind: what each backend gave, and what each name in it leads to.

use std::rc::Rc;

use super::listing::{Contents, Kind, Listing};
pub(crate) use super::merged::Entry;
use super::merged::{Absence, Merged, Parts};
use super::{Catalog, Import, Scopes, render};
use crate::protocol::{Era, Error};

/// What a source gave when it was asked.
pub(crate) type Fetched = Result<Listing, Error>;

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
    /// By source. `None` for one that was not asked.
    pub(crate) fetched: Vec<Option<Fetched>>,
    merged: Rc<Merged>,
}

impl View {
    /// Shows `warn` what an operator should know about the names in a list that is new.
    pub(crate) fn new(
        catalog: Rc<Catalog>,
        kind: Kind,
        era: Era,
        held: Scopes<'_>,
        fetched: Vec<Option<Fetched>>,
        warn: impl FnMut(String),
    ) -> Self {
        let lists = fetched.iter().zip(&catalog.sources).map(|(fetched, source)| {
            Some(match fetched.as_ref()? {
                Ok(listing) => Ok(listing.contents.clone()),
                Err(error) => Err(Absence { reason: error.for_client(), last_list: source.latest(kind) }),
            })
        });
        let parts = Parts { kind, era, scopes: held.0.into(), lists: lists.collect() };
        let mut last = catalog.last_merged.borrow_mut();
        let merged =
            last[kind as usize].take().filter(|last| last.parts.are_same(&parts)).unwrap_or_else(|| {
                let merged = Merged::new(&catalog, parts);
                merged.warnings(&catalog).take(32).for_each(warn);
                Rc::new(merged)
            });
        last[kind as usize] = Some(merged.clone());
        drop(last);
        Self { catalog, fetched, merged }
    }

    pub(crate) fn lookup(&self, name: &str) -> Lookup<'_> {
        let entries = &self.merged.entries;
        match self.merged.by_name.get(name).map(Vec::as_slice) {
            None => Lookup::Unknown,
            Some([]) => Lookup::Withheld,
            Some(&[index]) if entries[index].name == name => Lookup::Found(&entries[index]),
            Some(several) => Lookup::Ambiguous(several.iter().map(|&index| &*entries[index].name).collect()),
        }
    }

    /// The most specific template that `uri` fits.
    pub(crate) fn expansion_of(&self, uri: &str) -> Lookup<'_> {
        // One that would win must not leave its URIs to a rival whenever its backend is down.
        let absent =
            self.absent_lists().flat_map(|list| &list.items).filter_map(|item| fit(&item.key, uri)).max();
        let fits = |template: &dyn Fn(&Entry) -> &str| {
            let scored =
                self.merged.entries.iter().filter_map(|entry| Some((fit(template(entry), uri)?, entry)));
            let scored: Vec<_> = scored.collect();
            let best = scored.iter().map(|(score, _)| *score).max().filter(|best| Some(*best) >= absent);
            scored
                .into_iter()
                .filter(|(score, _)| Some(*score) == best)
                .map(|(_, entry)| entry)
                .collect::<Vec<_>>()
        };
        let (mut found, mut is_bare) = (fits(&|entry| &entry.name), false);
        if found.is_empty() {
            // Only a qualified template can fit now.
            (found, is_bare) = (fits(&|entry| &entry.item().key), true);
        }
        match found[..] {
            [] => Lookup::Unknown,
            [first, ..] if !is_bare && found.iter().all(|entry| entry.source == first.source) => {
                Lookup::Found(first)
            }
            _ => Lookup::Ambiguous(found.iter().map(|entry| &*entry.name).collect()),
        }
    }

    /// The last lists of the sources that have failed. One that took a credential was perhaps another user's.
    pub(crate) fn absent_lists(&self) -> impl Iterator<Item = &Contents> {
        let lists = self.catalog.sources.iter().zip(&self.merged.parts.lists);
        lists
            .filter(|(source, _)| source.backend().is_ok_and(|backend| !backend.is_personal()))
            .filter_map(|(_, list)| list.as_ref()?.as_ref().err()?.last_list.as_deref())
    }

    pub(crate) fn listing(&self, source: usize) -> Option<&Listing> {
        self.fetched[source].as_ref()?.as_ref().ok()
    }

    pub(crate) fn listings(&self) -> impl Iterator<Item = (usize, &Listing)> {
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
            + self.listings().map(|(_, listing)| 4 * listing.size).sum::<usize>()
    }

    /// The result's members, and what closes the message. It has no line break.
    pub(crate) fn rendered(&self) -> &Rc<Vec<u8>> {
        self.merged.rendered.get_or_init(|| Rc::new(render::list(&self.catalog, &self.merged)))
    }
}

/// Whether a filter lets `uri` through, by the name of what the backend would take it for: a resource that it
/// lists, or else its most specific templates.
pub(crate) fn filter_admits(import: &Import, resources: &Listing, templates: &Listing, uri: &str) -> bool {
    if let Some(resource) = resources.item(uri) {
        return import.admits(resource.name());
    }
    let fitting = templates
        .items
        .iter()
        .filter_map(|template| Some((fit(&template.key, uri)?, !import.admits(template.name()))));
    fitting.max().is_some_and(|(_, is_withheld)| !is_withheld)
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
    use serde_json::json;

    use super::*;
    use crate::config::Backends;

    fn view(kind: Kind, backends: &[(&str, &[&str])]) -> View {
        let (mut catalog, mut fetched) = (Catalog::default(), Vec::new());
        for (location, keys) in backends {
            catalog.add_import(Import::default(), location, &Backends::new()).unwrap();
            let items: Vec<_> = keys.iter().map(|key| json!({ kind.key(): key })).collect();
            let mut listing = Contents::default();
            listing.add_page(kind, &json!({ kind.member(): items }).to_string()).unwrap();
            fetched.push(Some(Ok(Listing { contents: Rc::new(listing), fetched_at: 0 })));
        }
        View::new(Rc::new(catalog), kind, Era::Session, Scopes(b""), fetched, drop)
    }

    fn target<'a>(lookup: Lookup<'a>) -> Result<(usize, &'a str), Vec<&'a str>> {
        match lookup {
            Lookup::Found(entry) => Ok((entry.source, &*entry.item().key)),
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
