//! The request pipeline. Both eras share it, and differ where a request comes in and where it goes out.

mod access;
mod adapt;
mod call;
mod cancel;
mod client;
mod consent;
mod context;
mod feed;
mod lifecycle;
mod listen;
mod lists;
mod outbound;
mod params;
mod questions;
mod relay;
mod reply;
mod report;
mod resolve;
#[cfg(test)]
mod tests;
mod visit;

use std::cell::{Cell, RefCell};
use std::rc::Rc;

pub use self::client::Caller;
pub use self::report::Variable;
pub use self::visit::Visit;
use crate::catalog::Catalog;
use crate::catalog::cache::ViewCache;
use crate::config::Settings;
use crate::host::{LogLevel, Millis, Node};
use crate::metrics;
use crate::session::ConnectionHints;
use crate::table::{Key, Terms};

/// What all the routers of one worker share.
#[derive(Default)]
pub struct Worker {
    pub(crate) hints: ConnectionHints,
    views: RefCell<ViewCache>,
    catalogs_built: Cell<u64>,
}

/// One MCP endpoint, in one worker.
pub struct Router {
    pub(crate) id: String,
    pub(crate) settings: Settings,
    pub(crate) worker: Rc<Worker>,
    /// None until a mapping has been read.
    catalog: RefCell<Option<Rc<Catalog>>>,
}

impl Router {
    pub fn new(id: String, settings: Settings, worker: Rc<Worker>) -> Self {
        Self { id, settings, worker, catalog: RefCell::default() }
    }

    pub(crate) fn catalog(&self) -> Option<Rc<Catalog>> {
        self.catalog.borrow().clone()
    }

    /// Requests under way keep the catalog that they began with.
    pub fn set_catalog(&self, mut catalog: Catalog) {
        self.worker.catalogs_built.update(|count| count + 1);
        catalog.serial = self.worker.catalogs_built.get();
        self.catalog.replace(Some(Rc::new(catalog)));
    }

    /// Takes a changed mapping file, or keeps the last good one. `revision` tells one change from the next, so
    /// that only the first worker to see it reports it.
    pub fn mapping_changed(
        &self,
        node: &impl Node,
        path: &str,
        revision: &str,
        loaded: Result<Catalog, String>,
    ) {
        let outcome = if loaded.is_ok() { "ok" } else { "failed" };
        if is_news(node, &[path, revision, outcome].concat(), 60_000) {
            metrics::MAPPING_LOADS.count(node, [&self.id, outcome]);
            if let Err(cause) = &loaded {
                let consequence = if self.catalog().is_some() {
                    "the last good one stays"
                } else {
                    "there is no earlier one"
                };
                node.log(
                    LogLevel::Error,
                    format_args!("the mapping {path} can't be used, and {consequence}: {cause}"),
                );
            }
        }
        if let Ok(catalog) = loaded {
            self.set_catalog(catalog);
        }
    }
}

/// True for the first worker that asks about `subject`, and again after `lifetime`.
fn is_news(node: &impl Node, subject: &str, lifetime: Millis) -> bool {
    let key = Key::of(node, "news").and(subject).finish();
    node.table(|table| table.claim(key, Terms::shared(lifetime)))
}

/// For what would otherwise fill the log with one line for each request.
fn log_hourly(node: &impl Node, level: LogLevel, message: &str) {
    if is_news(node, message, 3_600_000) {
        node.log(level, format_args!("{message}"));
    }
}
