//! What nginx's own modules say about a location.
//!
//! The proxy, auth_basic and SSI modules keep their structures private. Each directive's entry in their command
//! tables has the offset of its field, though, and that is how they are read here.

use std::ffi::{CStr, c_void};

use mcp_router_core::headers;
use nginx_sys::*;
use ngx::http::{HttpModuleLocationConf, HttpModuleServerConf, NgxHttpCoreModule, NgxHttpSslModule};

use super::LocationConf;
use crate::ffi;

pub(crate) struct Location {
    /// None for a server, and for a location that no name stands for: a regex, an `@name`, an `if`.
    pub(super) name: Option<String>,
    /// The block of an `if` or a `limit_except`.
    pub(super) is_inner_block: bool,
    pub(super) is_exact: bool,
    pub(super) is_internal: bool,
    /// Identifies its server.
    pub(super) server: usize,
    pub(super) has_post_action: bool,
    pub(super) has_ssi: bool,
    pub(super) checks_password: bool,
    pub(super) verifies_certificates: bool,
    pub(crate) proxy: Option<Proxy>,
    pub(crate) conf: &'static LocationConf,
    /// Every module's configuration for it.
    pub(crate) loc_conf: *mut *mut c_void,
}

#[derive(Clone, Copy)]
pub(crate) struct Proxy {
    /// The proxy module's content handler.
    pub(crate) handler: ngx_http_handler_pt,
    /// `proxy_pass` has a literal `https` URL.
    pub(super) uses_tls: bool,
    pub(super) verifies_tls: bool,
    /// A `proxy_set_header` seems to carry a key.
    pub(crate) sets_secret: bool,
}

impl Location {
    /// # Safety
    /// nginx is merging this location, and its own modules have done so.
    pub(super) unsafe fn read(cf: *mut ngx_conf_t, conf: &'static LocationConf) -> Self {
        // SAFETY: by the contract, the parser's context is that of the location.
        unsafe {
            let context = &*(*cf).ctx.cast::<ngx_http_conf_ctx_t>();
            let core = NgxHttpCoreModule::location_conf(&*cf).expect("every location has one");
            let is_named = core.noname() == 0 && core.name.as_bytes().starts_with(b"/") && !is_regex(core);
            let auth_basic = Neighbour::find(cf, c"ngx_http_auth_basic_module");
            let realm = auth_basic.and_then(|module| {
                module.field::<*const ngx_http_complex_value_t>("auth_basic", 0)?.as_ref()
            });
            // 1 is `on` and 2 is `optional`. With `optional_no_ca`, any certificate passes.
            let verify_client = NgxHttpSslModule::server_conf(&*cf).map_or(0, |ssl| ssl.verify);
            Self {
                name: is_named.then(|| core.name.to_string()),
                is_inner_block: core.noname() != 0,
                is_exact: core.exact_match() != 0,
                is_internal: core.internal != 0,
                server: context.srv_conf.addr(),
                has_post_action: !core.post_action.is_empty(),
                has_ssi: Neighbour::find(cf, c"ngx_http_ssi_filter_module")
                    .and_then(|module| module.field::<ngx_flag_t>("ssi", 0))
                    == Some(1),
                checks_password: core.satisfy == NGX_HTTP_SATISFY_ALL as ngx_uint_t
                    && realm.is_some_and(|realm| realm.lengths.is_null() && realm.value.as_bytes() != b"off")
                    && auth_basic
                        .and_then(|module| module.field::<usize>("auth_basic_user_file", 0))
                        .is_some_and(|file| file != 0),
                verifies_certificates: matches!(verify_client, 1 | 2),
                proxy: Neighbour::find(cf, c"ngx_http_proxy_module")
                    .and_then(|module| read_proxy(module, core)),
                conf,
                loc_conf: context.loc_conf,
            }
        }
    }
}

#[cfg(ngx_feature = "pcre")]
fn is_regex(core: &ngx_http_core_loc_conf_t) -> bool {
    !core.regex.is_null()
}

#[cfg(not(ngx_feature = "pcre"))]
fn is_regex(_: &ngx_http_core_loc_conf_t) -> bool {
    false
}

/// # Safety
/// `module` is the proxy module.
unsafe fn read_proxy(module: Neighbour, core: &ngx_http_core_loc_conf_t) -> Option<Proxy> {
    // SAFETY: `ngx_http_proxy_loc_conf_t` starts with the upstream configuration. Its flag `ssl`, which is set for
    // `https` and for a URL with variables, stands just before `ssl_protocols`.
    unsafe {
        let upstream = &*module.conf.cast::<ngx_http_upstream_conf_t>();
        let may_use_tls = module.field::<ngx_uint_t>("proxy_ssl_protocols", 1)? == 1;
        let is_literal = !upstream.upstream.is_null();
        let headers = module.field::<*const ngx_array_t>("proxy_set_header", 0)?.as_ref();
        let is_secret = |header: &ngx_keyval_t| {
            !header.value.is_empty() && headers::names_a_secret(&header.key.to_string())
        };
        (core.handler.is_some() && (is_literal || may_use_tls)).then(|| Proxy {
            handler: core.handler,
            uses_tls: is_literal && may_use_tls,
            verifies_tls: upstream.ssl_verify == 1,
            sets_secret: headers.is_some_and(|headers| headers.as_slice().iter().any(is_secret)),
        })
    }
}

/// Another module, with its configuration for the location at hand.
#[derive(Clone, Copy)]
struct Neighbour {
    commands: *const ngx_command_t,
    conf: *const u8,
}

impl Neighbour {
    /// # Safety
    /// As for [`Location::read`]. `name` is that of an HTTP module with a location configuration.
    unsafe fn find(cf: *mut ngx_conf_t, name: &CStr) -> Option<Self> {
        // SAFETY: by the contract. A cycle's modules all have names.
        unsafe {
            let cycle = &*(*cf).cycle;
            let module = ffi::borrow(cycle.modules, cycle.modules_n)
                .iter()
                .map(|module| &**module)
                .find(|module| CStr::from_ptr(module.name) == name)?;
            let conf = *(*(*cf).ctx.cast::<ngx_http_conf_ctx_t>()).loc_conf.add(module.ctx_index);
            Some(Self { commands: module.commands, conf: conf.cast() })
        }
    }

    /// The field that `directive` sets, or the one that many places before it.
    ///
    /// # Safety
    /// That field is a `T`.
    unsafe fn field<T: Copy>(self, directive: &str, places_before: usize) -> Option<T> {
        // SAFETY: by the contract. A table of commands ends with one that has no name.
        unsafe {
            let mut commands =
                (0..).map(|index| &*self.commands.add(index)).take_while(|command| !command.name.is_empty());
            let command = commands.find(|command| command.name.as_bytes() == directive.as_bytes())?;
            Some(*self.conf.add(command.offset).cast::<T>().sub(places_before))
        }
    }
}
