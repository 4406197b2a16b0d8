//! Keeps each router's catalog in step with its mapping file. No request ever waits for a file.

#![forbid(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::pin::Pin;
use std::rc::Rc;
use std::task::Poll;

use mcp_router_core::catalog::{Catalog, mapping};
use mcp_router_core::config::Backends;
use mcp_router_core::host::Millis;
use mcp_router_core::{Router, wait};

use crate::conf::MainConf;
use crate::ffi::{self, Event, Log, Wakeable, guard};
use crate::zone::Server;

const INTERVAL: Millis = 250;
const BYTES_PER_TURN: u64 = 1 << 20;

pub(crate) struct Mapping {
    router: Rc<Router>,
    backends: Rc<Backends>,
    path: PathBuf,
    /// The revision that was last taken into use, or reported.
    seen: RefCell<String>,
    /// That revision could not be read. This can pass without a change to the file, as when descriptors ran out.
    was_unreadable: Cell<bool>,
    /// The revision at the last check.
    last_found: RefCell<String>,
}

impl Mapping {
    /// Reads the file now, so that workers start with it. A bad one is left for a worker to report: the registry
    /// may be about to write it.
    pub(crate) fn open(
        router: Rc<Router>,
        backends: Rc<Backends>,
        path: PathBuf,
    ) -> (Self, Result<(), String>) {
        let (seen, was_unreadable, last_found) = Default::default();
        let mapping = Self { router, backends, path, seen, was_unreadable, last_found };
        let revision = mapping.revision();
        mapping.last_found.replace(revision.clone());
        let loaded =
            wait::finish(mapping.read()).unwrap_or_else(|error| Err(error.to_string())).map(|catalog| {
                mapping.router.set_catalog(catalog);
                mapping.seen.replace(revision);
            });
        (mapping, loaded)
    }

    fn revision(&self) -> String {
        match fs::metadata(&self.path) {
            Ok(file) => format!("{:?}", (file.ino(), file.size(), file.ctime(), file.ctime_nsec())),
            Err(error) => error.to_string(),
        }
    }

    /// The catalog, or what is wrong with the file's content.
    async fn read(&self) -> io::Result<Result<Catalog, String>> {
        let file = File::open(&self.path)?;
        let size = file.metadata()?.size();
        if size > mapping::MAX_SIZE {
            return Ok(Err(format!("it is larger than {} MB", mapping::MAX_SIZE >> 20)));
        }
        let (mut file, mut bytes) = (file.take(size), Vec::with_capacity(size as usize));
        while file.by_ref().take(BYTES_PER_TURN).read_to_end(&mut bytes)? > 0 {
            wait::pause().await;
        }
        Ok(mapping::load(&bytes, &self.backends).await.map_err(|error| error.to_string()))
    }

    async fn check(&self, server: &Server) {
        let revision = self.revision();
        let has_lasted = self.last_found.replace(revision.clone()) == revision;
        let is_seen = *self.seen.borrow() == revision;
        if is_seen && !self.was_unreadable.get() {
            return;
        }
        let (loaded, is_unreadable) = match self.read().await {
            Ok(loaded) => (loaded, false),
            Err(_) if is_seen => return,
            Err(error) => (Err(error.to_string()), true),
        };
        // The registry writes in place. What changed as it was read is not used, and a fault is reported only
        // once it has lasted from one check to the next.
        if self.revision() == revision && (loaded.is_ok() || has_lasted) {
            self.router.mapping_changed(server, &self.path.to_string_lossy(), &revision, loaded);
            self.seen.replace(revision);
            self.was_unreadable.set(is_unreadable);
        }
    }
}

struct Watcher {
    server: Server,
    timer: Event,
    round: RefCell<Option<Pin<Box<dyn Future<Output = ()>>>>>,
}

impl Watcher {
    async fn check_all(&self) {
        for mapping in self.server.conf.mappings.get().into_iter().flatten() {
            mapping.check(&self.server).await;
        }
    }
}

/// Starts this worker's timer.
pub(crate) fn watch(conf: &'static MainConf) {
    if conf.mappings.get().is_none_or(Vec::is_empty) {
        return;
    }
    let log = Log::of_cycle();
    let watcher = Watcher {
        server: Server { conf, log, client: () },
        timer: Event::new(log),
        round: RefCell::default(),
    };
    let watcher: &'static Watcher = Box::leak(Box::new(watcher));
    // A worker that replaces a dead one starts from the master's copy, which can be old.
    wait::finish(watcher.check_all());
    watcher.timer.bind_to(watcher);
    watcher.timer.schedule(ffi::now() + INTERVAL, true);
}

impl Wakeable for Watcher {
    fn woken(&'static self) {
        let mut round = self.round.take().unwrap_or_else(|| Box::pin(self.check_all()));
        if guard(Poll::Ready(()), || wait::poll_once(round.as_mut())).is_pending() {
            self.round.replace(Some(round));
            self.timer.post_next();
        } else {
            self.timer.schedule(ffi::now() + INTERVAL, true);
        }
    }
}
