//! Joins backends' lists into one set of names, in which no name stands for two things.

use std::cell::OnceCell;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};

use super::listing::{Contents, Item, Kind};
use super::{Catalog, Scopes};
use crate::protocol::Era;

/// Model APIs refuse longer tool names.
const MAX_PORTABLE_NAME: usize = 64;

/// All that a merged list depends on, besides its catalog.
#[derive(Debug)]
pub(super) struct Parts {
    pub(super) kind: Kind,
    pub(super) era: Era,
    pub(super) scopes: Vec<u8>,
    /// By source: its list or why there is none, if it was asked.
    pub(super) lists: Vec<Option<Result<Rc<Contents>, Absence>>>,
}

#[derive(Debug)]
pub(super) struct Absence {
    pub(super) reason: String,
    /// Its names stay contested, or they would fall to a rival whenever this backend is down.
    pub(super) last_list: Option<Rc<Contents>>,
}

impl Parts {
    pub(super) fn are_same(&self, other: &Self) -> bool {
        (self.kind, self.era, &self.scopes) == (other.kind, other.era, &other.scopes)
            && self.lists.iter().zip(&other.lists).all(|pair| match pair {
                (Some(Ok(one)), Some(Ok(other))) => Rc::ptr_eq(one, other),
                (Some(Err(one)), Some(Err(other))) => {
                    one.reason == other.reason
                        && one.last_list.as_ref().map(Rc::as_ptr) == other.last_list.as_ref().map(Rc::as_ptr)
                }
                (one, other) => one.is_none() && other.is_none(),
            })
    }

    pub(super) fn list(&self, source: usize) -> Option<&Rc<Contents>> {
        self.lists[source].as_ref()?.as_ref().ok()
    }

    pub(super) fn grant(&self, required: &[String]) -> bool {
        Scopes(&self.scopes).grant(required)
    }
}

/// An imported item, under the name that the client sees.
#[derive(Debug)]
pub(crate) struct Entry {
    pub(crate) name: String,
    pub(crate) source: usize,
    /// The name starts with the source's label.
    pub(crate) qualified: bool,
    pub(super) list: Rc<Contents>,
    item: usize,
}

impl Entry {
    pub(crate) fn item(&self) -> &Item {
        &self.list.items[self.item]
    }
}

#[derive(Debug)]
pub(super) struct Merged {
    pub(super) parts: Parts,
    pub(super) entries: Vec<Entry>,
    /// The entries for a name: one, several that had to be qualified, or none if it is withheld.
    pub(super) by_name: HashMap<String, Vec<usize>>,
    pub(super) rendered: OnceCell<Rc<Vec<u8>>>,
}

impl Merged {
    pub(super) fn new(catalog: &Catalog, parts: Parts) -> Self {
        let (entries, by_name, rendered) = Default::default();
        let mut merged = Self { parts, entries, by_name, rendered };
        merged.import(catalog);
        merged.qualify_collisions(catalog);
        merged
    }

    fn import(&mut self, catalog: &Catalog) {
        let (kind, mut taken) = (self.parts.kind, HashSet::default());
        for (import, source) in &catalog.imports {
            let Some(list) =
                self.parts.list(*source).filter(|_| import.covers(kind) && self.parts.grant(&import.scopes))
            else {
                continue;
            };
            let prefix = import.prefix_for(kind);
            for (index, item) in list.items.iter().enumerate() {
                let declared = kind == Kind::Tools && catalog.sources[*source].declares(&item.key);
                let name = [prefix, &item.key].concat();
                let named = self.by_name.entry(name.clone()).or_default();
                if import.admits(item.name())
                    && !declared
                    && list.can_offer(item)
                    && taken.insert((source, prefix, index))
                {
                    named.push(self.entries.len());
                    self.entries.push(Entry {
                        name,
                        source: *source,
                        qualified: false,
                        list: list.clone(),
                        item: index,
                    });
                }
            }
        }
    }

    /// Gives each entry whose name is not its own alone a label. The new name can collide in turn.
    fn qualify_collisions(&mut self, catalog: &Catalog) {
        let kind = self.parts.kind;
        let is_declared = |name: &str| kind == Kind::Tools && catalog.tool(name).is_some();
        let has_absences = self.parts.lists.iter().flatten().any(Result::is_err);
        let is_claimed_in_absence = |name: &str| {
            has_absences && catalog.claims(kind, name).filter(|claim| !claim.qualified && self.parts.grant(&claim.import.scopes)).any(|claim| {
                matches!(&self.parts.lists[claim.source], Some(Err(Absence { last_list: Some(list), .. })) if list.item(claim.original).is_some())
            })
        };
        let contested = self
            .by_name
            .iter()
            .filter(|(name, entries)| entries.len() > 1 || is_declared(name) || is_claimed_in_absence(name));
        let mut pending: Vec<usize> = contested.flat_map(|(_, entries)| entries).copied().collect();
        while let Some(index) = pending.pop() {
            let entry = &mut self.entries[index];
            if std::mem::replace(&mut entry.qualified, true) {
                continue;
            }
            entry.name = catalog.sources[entry.source].qualify(kind, &entry.name);
            pending.extend(self.by_name.insert(entry.name.clone(), vec![index]).unwrap_or_default());
        }
    }

    pub(super) fn warnings<'a>(&'a self, catalog: &'a Catalog) -> impl Iterator<Item = String> {
        let kind = self.parts.kind;
        let collisions = self.entries.iter().filter(|entry| entry.qualified).map(move |entry| {
            let (noun, location, name) = (kind.noun(), &catalog.sources[entry.source].location, &entry.name);
            format!(
                "the {noun} {:?} of {location} collides with another, and is listed as {name:?}",
                entry.item().key
            )
        });
        let names = catalog
            .tools
            .iter()
            .map(|(tool, _)| &tool.name)
            .chain(self.entries.iter().map(|entry| &entry.name));
        let long = names.filter(move |name| kind == Kind::Tools && name.len() > MAX_PORTABLE_NAME).map(|name| {
            format!("the tool name {name:?} is longer than {MAX_PORTABLE_NAME} characters, which some clients refuse")
        });
        let lists = catalog
            .sources
            .iter()
            .enumerate()
            .filter_map(|(index, source)| Some((source, self.parts.list(index)?)));
        let invalid = lists.filter(|(_, list)| list.era == Era::Stateless).flat_map(|(source, list)| {
            list.items.iter().filter_map(|item| {
                let why = item.params.as_ref().err()?;
                Some(format!(
                    "the tool {:?} of {} is left out: an x-mcp-header {why}",
                    item.key, source.location
                ))
            })
        });
        collisions.chain(long).chain(invalid)
    }
}
