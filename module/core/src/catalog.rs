//! The routing table: which tools a router offers, and which backends stand behind them.

pub(crate) mod cache;
pub(crate) mod listing;
pub mod mapping;
mod merged;
mod render;
pub(crate) mod view;

use std::cell::RefCell;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};

use self::listing::{Contents, Kind};
use self::merged::Merged;
use crate::bits;
use crate::config::{Backend, Backends};
use crate::protocol::{Error, Fault};

/// Bounds a list's fan-out.
const MAX_BACKENDS: usize = 256;

/// A tool that a mapping or `mcp_tool` names.
#[derive(Clone, Debug, Default)]
pub struct Tool {
    pub name: String,
    pub original: String,
    pub scopes: Vec<String>,
    /// Replaces the backend's.
    pub description: Option<String>,
    /// JSON. Listed when the backend can't be asked.
    pub input_schema: Option<String>,
    pub version: Option<String>,
}

/// A rule that offers whatever a backend lists.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Import {
    pub prefix: String,
    pub only: Option<Vec<String>>,
    pub except: Vec<String>,
    pub scopes: Vec<String>,
    /// A mapping names its tools, and brings only its backends' prompts and resources whole.
    pub without_tools: bool,
}

impl Import {
    pub(crate) fn covers(&self, kind: Kind) -> bool {
        !(self.without_tools && kind == Kind::Tools)
    }

    pub(crate) fn admits(&self, name: &str) -> bool {
        let has = |names: &Vec<String>| names.iter().any(|other| other == name);
        self.only.as_ref().is_none_or(has) && !has(&self.except)
    }

    pub(crate) fn is_filtered(&self) -> bool {
        self.only.is_some() || !self.except.is_empty()
    }

    pub(crate) fn prefix_for(&self, kind: Kind) -> &str {
        if kind.is_named_by_uri() { "" } else { &self.prefix }
    }
}

/// A backend as one catalog sees it.
#[derive(Debug)]
pub(crate) struct Source {
    pub(crate) location: String,
    backend: Result<Rc<Backend>, &'static str>,
    /// Tells this backend's names from another's. Fits in a tool's name and in a URI's scheme.
    label: String,
    /// The backend's names of its declared tools. An import leaves these out, or it would offer them again
    /// without their scopes.
    declared: HashSet<String>,
    /// The last list of each kind that came for any caller. Another caller is shown it only if the backend
    /// sends that caller the same bytes.
    latest: RefCell<[Option<Rc<Contents>>; 4]>,
}

impl Source {
    pub(crate) fn backend(&self) -> Result<&Rc<Backend>, Error> {
        let unusable =
            |why| Fault::Misconfigured.because(format!("the backend location {} {why}", self.location));
        self.backend.as_ref().map_err(unusable)
    }

    pub(crate) fn latest(&self, kind: Kind) -> Option<Rc<Contents>> {
        self.latest.borrow()[kind as usize].clone()
    }

    pub(crate) fn set_latest(&self, kind: Kind, contents: Option<Rc<Contents>>) {
        self.latest.borrow_mut()[kind as usize] = contents;
    }

    pub(crate) fn declares(&self, original: &str) -> bool {
        self.declared.contains(original)
    }

    pub(crate) fn qualify(&self, kind: Kind, name: &str) -> String {
        format!("{}{}{name}", self.label, Self::separator(kind))
    }

    pub(crate) fn unqualify<'a>(&self, kind: Kind, name: &'a str) -> Option<&'a str> {
        name.strip_prefix(&self.label)?.strip_prefix(Self::separator(kind))
    }

    fn separator(kind: Kind) -> char {
        if kind.is_named_by_uri() { '+' } else { '_' }
    }
}

/// An import that a client's name could belong to.
#[derive(Clone, Copy)]
pub(crate) struct Claim<'a> {
    pub(crate) source: usize,
    pub(crate) import: &'a Import,
    /// The backend's own name.
    pub(crate) original: &'a str,
    pub(crate) qualified: bool,
}

/// Built once for a config or a mapping, and then only read.
#[derive(Debug, Default)]
pub struct Catalog {
    /// What a caller needs for anything at all.
    pub(crate) scopes: Vec<String>,
    pub(crate) sources: Vec<Source>,
    /// Each with the index of its source.
    pub(crate) tools: Vec<(Tool, usize)>,
    pub(crate) imports: Vec<(Import, usize)>,
    by_name: HashMap<String, usize>,
    has_scoped_entries: bool,
    /// The last list of each kind that was merged, for the next caller who has the same parts.
    last_merged: RefCell<[Option<Rc<Merged>>; 4]>,
    /// Differs between all the catalogs of a worker.
    pub(crate) serial: u64,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum CatalogError {
    #[error("the tool name {0:?} is given twice, so rename one")]
    RepeatedName(String),
    #[error("{0} is imported twice under one prefix, so tell the two apart with only= or prefix=")]
    RepeatedImport(String),
    #[error("there are more than {MAX_BACKENDS} backends")]
    TooManyBackends,
}

impl Catalog {
    pub fn add_tool(&mut self, tool: Tool, location: &str, backends: &Backends) -> Result<(), CatalogError> {
        if self.by_name.insert(tool.name.clone(), self.tools.len()).is_some() {
            return Err(CatalogError::RepeatedName(tool.name));
        }
        let source = self.add_source(location, backends)?;
        self.sources[source].declared.insert(tool.original.clone());
        self.has_scoped_entries |= !tool.scopes.is_empty();
        self.tools.push((tool, source));
        Ok(())
    }

    pub fn add_import(
        &mut self,
        import: Import,
        location: &str,
        backends: &Backends,
    ) -> Result<(), CatalogError> {
        let source = self.add_source(location, backends)?;
        for (other, other_source) in self.imports.iter().filter(|(other, _)| other.prefix == import.prefix) {
            // Only `only` makes it certain that two imports claim one name.
            let both_admit = |name: &&String| import.admits(name) && other.admits(name);
            let shared = match (&import.only, &other.only) {
                (Some(names), Some(_)) => names.iter().find(both_admit),
                (Some(names), None) | (None, Some(names)) if source == *other_source => {
                    names.iter().find(both_admit)
                }
                (None, None) if source == *other_source => {
                    return Err(CatalogError::RepeatedImport(location.into()));
                }
                _ => None,
            };
            if let Some(name) = shared {
                return Err(CatalogError::RepeatedName([&*import.prefix, name].concat()));
            }
        }
        self.has_scoped_entries |= !import.scopes.is_empty();
        self.imports.push((import, source));
        Ok(())
    }

    fn add_source(&mut self, location: &str, backends: &Backends) -> Result<usize, CatalogError> {
        if let Some(index) = self.sources.iter().rposition(|source| source.location == location) {
            return Ok(index);
        }
        if self.sources.len() == MAX_BACKENDS {
            return Err(CatalogError::TooManyBackends);
        }
        self.sources.push(Source {
            location: location.into(),
            backend: backends.get(location).cloned().unwrap_or(Err("does not exist")),
            label: self.unused_label(location),
            declared: HashSet::default(),
            latest: RefCell::default(),
        });
        Ok(self.sources.len() - 1)
    }

    fn unused_label(&self, location: &str) -> String {
        let name = location.strip_prefix("/_vs_backend").unwrap_or(location).to_ascii_lowercase();
        let words: Vec<_> = name
            .split(|letter: char| !letter.is_ascii_alphanumeric())
            .filter(|word| !word.is_empty())
            .collect();
        let mut base = words.join("-");
        if !base.starts_with(|first: char| first.is_ascii_lowercase()) {
            base.insert_str(0, "mcp");
        }
        let (mut label, mut number) = (base.clone(), 1);
        while self.sources.iter().any(|source| source.label == label) {
            number += 1;
            label = format!("{base}-{number}");
        }
        label
    }

    pub(crate) fn tool(&self, name: &str) -> Option<&(Tool, usize)> {
        self.by_name.get(name).map(|&index| &self.tools[index])
    }

    pub(crate) fn source_at(&self, location: &str) -> Option<&Source> {
        self.sources.iter().find(|source| source.location == location)
    }

    pub(crate) fn backends(&self) -> impl Iterator<Item = &Rc<Backend>> {
        self.sources.iter().filter_map(|source| source.backend.as_ref().ok())
    }

    /// The imports that could have listed `name`, going by its spelling alone.
    pub(crate) fn claims<'a>(&'a self, kind: Kind, name: &'a str) -> impl Iterator<Item = Claim<'a>> + Clone {
        self.imports.iter().filter(move |(import, _)| import.covers(kind)).flat_map(move |(import, index)| {
            let source = &self.sources[*index];
            [(Some(name), false), (source.unqualify(kind, name), true)].into_iter().filter_map(
                move |(name, qualified)| {
                    let original = name?.strip_prefix(import.prefix_for(kind))?;
                    // A filter takes a resource's name, which its URI doesn't tell.
                    let offered = kind.is_named_by_uri()
                        || import.admits(original) && !(kind == Kind::Tools && source.declares(original));
                    offered.then_some(Claim { source: *index, import, original, qualified })
                },
            )
        })
    }

    /// The sources of which a caller with `held` scopes may see anything of this kind.
    pub(crate) fn visible_sources(&self, kind: Kind, held: Scopes<'_>) -> Vec<usize> {
        let tools =
            self.tools.iter().filter(|_| kind == Kind::Tools).map(|(tool, source)| (&tool.scopes, source));
        let imports = self.imports.iter().filter(|(import, _)| import.covers(kind));
        let mut visible = vec![false; self.sources.len()];
        for (scopes, &source) in tools.chain(imports.map(|(import, source)| (&import.scopes, source))) {
            visible[source] = visible[source] || held.grant(scopes);
        }
        (0..visible.len()).filter(|&source| visible[source]).collect()
    }

    /// Whether what a caller may see depends on its scopes.
    pub(crate) fn has_scopes(&self) -> bool {
        self.has_scoped_entries || !self.scopes.is_empty()
    }
}

/// A caller's scopes, separated by white space.
#[derive(Clone, Copy)]
pub(crate) struct Scopes<'a>(pub(crate) &'a [u8]);

impl Scopes<'_> {
    pub(crate) fn grant(self, required: &[String]) -> bool {
        required.iter().all(|scope| !scope.is_empty() && self.held().any(|held| held == scope.as_bytes()))
    }

    /// A caller can have hundreds.
    fn held(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = Some(self.0);
        std::iter::from_fn(move || {
            let text = rest?;
            let end = bits::position(text, bits::is_white_space).unwrap_or(text.len());
            rest = text.get(end + 1..);
            Some(&text[..end])
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fake::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_scope_is_granted_only_as_a_whole_word(held in r"[ab \t\n\r\x0c\x0b\x00]{0,50}", scope in "[ab]{0,2}") {
            let expected = held.split_ascii_whitespace().any(|word| word == scope);
            prop_assert_eq!(Scopes(held.as_bytes()).grant(&[scope]), expected);
        }
    }
}
