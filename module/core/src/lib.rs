//! Everything that nginx-mcp-router decides, with no nginx, no clock and no I/O of its own.
//!
//! A [`Router`] is one MCP endpoint. Each HTTP request to it is a [`Visit`]: admitted before nginx's access
//! checks, then served by one future that reaches the world through a [`Host`].

#![forbid(unsafe_code)]

mod bits;
pub mod catalog;
pub mod config;
mod egress;
#[cfg(any(test, feature = "fake"))]
pub mod fake;
pub mod headers;
pub mod host;
pub mod json;
mod lease;
pub mod metrics;
pub mod protocol;
mod router;
mod session;
pub mod table;
pub mod wait;

pub use egress::ServiceKey;
pub use host::{Host, Node};
pub use router::{Caller, Router, Variable, Visit, Worker};

/// A name or an id that is often copied. Up to a UUID's length, that takes no allocation.
type Text = smallstr::SmallString<[u8; 40]>;
