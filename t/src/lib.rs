//! The rig of the black-box tests and the demo: real nginx with the module, and everything around it.
//!
//! - [`Gateway`] is nginx configured as mcp-gateway-registry would, from a [`Site`], in front of a
//!   stand-in for the [`Registry`]'s services. [`Nginx`] runs any other [`Config`].
//! - [`Backend`] is an MCP server on the official SDK. [`Mock`] is a peer scripted byte by byte.
//!   Both record what they receive.
//! - [`Client`] speaks both eras of MCP, and hides nothing of what comes back.
//!
//! | Environment | Meaning |
//! |-|-|
//! | `NGINX_BINARY` | Default: `/usr/sbin/nginx` |
//! | `MCP_ROUTER_MODULE` | Default: `dist/ngx_http_mcp_router_module.so` |
//! | `NGINX_WRAPPER` | Words put before the binary, such as `valgrind -q`. Any output of theirs fails the test |

mod backend;
mod balancer;
mod client;
mod dns;
mod gateway;
pub mod line;
mod mock;
mod nginx;
mod port;
mod registry;
mod wait;

pub use backend::{Backend, Kind};
pub use balancer::{Balancing, balancer};
pub use client::{Client, Event, Response, Stream};
pub use dns::Dns;
pub use gateway::{Gateway, Location, Mapping, Site, Tool};
pub use mock::{Mock, Reply, Request, Script};
pub use nginx::{Config, Nginx, repository};
pub use port::Port;
pub use registry::{Account, Egress, Registry, Row};
pub use wait::{Gate, eventually, in_time, stretched};
