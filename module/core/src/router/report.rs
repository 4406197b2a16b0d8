//! What became of a request, for nginx's variables and the metrics.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use smallvec::SmallVec;

use crate::config::Backend;
use crate::host::Millis;
use crate::protocol::{Era, Outcome};

#[derive(Clone, Copy, Debug)]
pub enum Variable {
    Server,
    Method,
    Tool,
    Backend,
    Outcome,
    Era,
    BackendEra,
    Replica,
    VendTime,
    BackendTime,
}

impl Variable {
    pub const ALL: [(&str, Self); 10] = [
        ("mcp_server", Self::Server),
        ("mcp_method", Self::Method),
        ("mcp_tool", Self::Tool),
        ("mcp_backend", Self::Backend),
        ("mcp_outcome", Self::Outcome),
        ("mcp_era", Self::Era),
        ("mcp_backend_era", Self::BackendEra),
        ("mcp_replica", Self::Replica),
        ("mcp_vend_time", Self::VendTime),
        ("mcp_backend_time", Self::BackendTime),
    ];
}

#[derive(Default)]
pub(super) struct Report {
    /// None until nginx's access checks have passed.
    pub(super) outcome: Cell<Option<Outcome>>,
    pub(super) era: Cell<Option<Era>>,
    pub(super) backend: RefCell<Option<Rc<Backend>>>,
    pub(super) backend_era: Cell<Option<Era>>,
    pub(super) replica: RefCell<SmallVec<[u8; 32]>>,
    /// The config or a backend names the tool, so it can be a label.
    pub(super) tool_is_known: Cell<bool>,
    pub(super) vend: Stopwatch,
    pub(super) backend_wait: Stopwatch,
}

impl Report {
    pub(super) fn outcome(&self) -> Outcome {
        self.outcome.get().unwrap_or(Outcome::Denied)
    }
}

/// From the first start to the last stop, so that waits side by side count once.
#[derive(Default)]
pub(super) struct Stopwatch {
    started: Cell<Option<Millis>>,
    stopped: Cell<Option<Millis>>,
}

impl Stopwatch {
    pub(super) fn start(&self, now: Millis) {
        self.started.update(|started| started.or(Some(now)));
    }

    pub(super) fn stop(&self, now: Millis) {
        self.stopped.set(Some(now));
    }

    /// In seconds, as nginx writes its own times.
    pub(super) fn read(&self, now: Millis) -> Option<String> {
        let time = self.stopped.get().unwrap_or(now).saturating_sub(self.started.get()?);
        // The 1 keeps the leading zeros of the milliseconds.
        Some(
            [
                itoa::Buffer::new().format(time / 1000),
                ".",
                &itoa::Buffer::new().format(1000 + time % 1000)[1..],
            ]
            .concat(),
        )
    }
}
