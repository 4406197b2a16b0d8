//! The configuration: what each directive stored, and what is built from it once all are read.

pub(crate) mod directives;
mod identity;
pub(crate) mod neighbours;
pub(crate) mod reader;
pub(crate) mod routers;

use std::cell::{Cell, OnceCell, RefCell};
use std::path::PathBuf;
use std::ptr::NonNull;
use std::rc::Rc;

use mcp_router_core::catalog::{Import, Tool};
use mcp_router_core::config::Egress;
use mcp_router_core::host::Millis;
use mcp_router_core::{Router, ServiceKey};
use nginx_sys::ngx_http_complex_value_t;

use self::neighbours::Location;
use crate::mappings::Mapping;
use crate::variables::Inherited;
use crate::zone::Zone;

#[derive(Default)]
pub(crate) struct MainConf {
    pub(crate) zone: Zone,
    pub(crate) serves_metrics: Cell<bool>,
    /// Every location of every server. The core's handles are indexes into this.
    pub(crate) locations: RefCell<Vec<Location>>,
    pub(crate) mappings: OnceCell<Vec<Mapping>>,
    /// Found on first use: nginx settles its variables after this module's configuration.
    pub(crate) inherited_variables: OnceCell<Inherited>,
}

impl MainConf {
    pub(crate) fn is_used(&self) -> bool {
        self.serves_metrics.get()
            || self.locations.borrow().iter().any(|location| location.conf.router.is_some())
    }
}

/// A directive's content, with its place for the errors that show only later.
#[derive(Clone)]
pub(crate) struct Placed<T> {
    pub(crate) content: T,
    directive: String,
    place: String,
}

impl<T> Placed<T> {
    fn error(&self, problem: impl std::fmt::Display) -> String {
        format!("\"{}\" directive: {problem} in {}", self.directive, self.place)
    }
}

/// A text with variables, compiled into the configuration's pool.
#[derive(Clone, Copy)]
pub(crate) struct Value(NonNull<ngx_http_complex_value_t>);

impl Value {
    pub(crate) fn as_ptr(self) -> *mut ngx_http_complex_value_t {
        self.0.as_ptr()
    }
}

/// A value that says who the caller is, with the text that it was compiled from.
#[derive(Clone)]
pub(crate) struct Claim {
    pub(crate) value: Value,
    text: String,
}

#[derive(Clone)]
pub(crate) struct VendConf {
    location: String,
    key: ServiceKey,
    pub(crate) token: Option<Claim>,
    issuer: Option<String>,
    /// The index of the variable that tells the issuer which backend a token is for.
    pub(crate) upstream_variable: Option<usize>,
}

#[derive(Clone)]
struct StoreConf {
    location: String,
    refresh: Millis,
    valid: Millis,
}

/// `mcp_router`, shared with the `if` and `limit_except` blocks of its location.
pub(crate) struct RouterConf {
    id: Placed<String>,
    pub(crate) built: OnceCell<Rc<Router>>,
}

/// Declares the fields that a level takes from the one above unless it sets them.
macro_rules! location_conf {
    (own { $($own_visibility:vis $own:ident: $own_type:ty,)+ } inherited { $($visibility:vis $field:ident: $type:ty,)+ }) => {
        #[derive(Default)]
        pub(crate) struct LocationConf {
            $($own_visibility $own: $own_type,)+
            $($visibility $field: Option<$type>,)+
        }

        impl LocationConf {
            fn inherit(&mut self, above: &Self) {
                $(self.$field = self.$field.take().or_else(|| above.$field.clone());)+
            }
        }
    };
}

location_conf! {
    own {
        pub(crate) router: Option<Rc<RouterConf>>,
        // Each with its backend's location.
        tools: Vec<Placed<(Tool, String)>>,
        imports: Vec<Placed<(Import, String)>>,
        egress: Option<Placed<Egress>>,
        // Only this overrides a router's value. One from further up may be what the router has turned off.
        own_egress_cache: Option<Millis>,
    }
    inherited {
        pub(crate) user: Placed<Vec<Claim>>,
        pub(crate) username: Placed<Claim>,
        pub(crate) scopes: Placed<Claim>,
        pub(crate) authorized_server: Placed<Claim>,
        pub(crate) vend: Placed<VendConf>,
        pub(crate) keepalive_timeout: Millis,
        mappings: PathBuf,
        store: Placed<Option<StoreConf>>,
        egress_cache: Millis,
        pass_headers: Vec<String>,
        session_headers: Vec<String>,
        allowed_origins: Vec<String>,
        listen: bool,
        offer_logging: bool,
        session_timeout: Millis,
        session_retries: usize,
        list_timeout: Millis,
        list_cache: Millis,
        subrequest_timeout: Millis,
        max_message_size: usize,
        max_sessions: usize,
        max_streams: usize,
    }
}
