//! `ngx_http_mcp_router_module`: runs the core inside nginx.
//!
//! [`conf`] reads the directives. [`phases`] takes a request in, and gives it to a [`task`] that polls the core's
//! future. The future's I/O is [`subrequest`]s, which [`upstream`] steers through nginx's proxy module.

#[cfg(not(ngx_feature = "http_ssl"))]
compile_error!("configure nginx with --with-http_ssl_module: the module has to know whether TLS is verified");

mod body;
mod conf;
mod ffi;
mod mappings;
mod phases;
mod request;
mod subrequest;
mod task;
mod upstream;
mod variables;
mod zone;

use nginx_sys::{
    NGX_HTTP_MODULE, NGX_PROCESS_HELPER, ngx_conf_t, ngx_cycle_t, ngx_http_module_t, ngx_int_t, ngx_module_t,
    ngx_process,
};
use ngx::http::{HttpModule, HttpModuleLocationConf, HttpModuleMainConf};

use crate::conf::{LocationConf, MainConf};
use crate::ffi::{ERROR, OK, guard};

pub(crate) struct Module;

impl HttpModule for Module {
    fn module() -> &'static ngx_module_t {
        let module = &raw const ngx_http_mcp_router_module;
        // SAFETY: nginx writes to it only while it loads modules, when no such reference is in use.
        unsafe { &*module }
    }
}

// SAFETY: `CONTEXT` creates exactly these types.
unsafe impl HttpModuleMainConf for Module {
    type MainConf = MainConf;
}

// SAFETY: as above.
unsafe impl HttpModuleLocationConf for Module {
    type LocationConf = LocationConf;
}

static CONTEXT: ngx_http_module_t = ngx_http_module_t {
    preconfiguration: Some(variables::register),
    postconfiguration: Some(postconfiguration),
    create_main_conf: Some(Module::create_main_conf),
    init_main_conf: None,
    create_srv_conf: None,
    merge_srv_conf: None,
    create_loc_conf: Some(Module::create_loc_conf),
    merge_loc_conf: Some(conf::reader::merge_location),
};

#[cfg(feature = "export-modules")]
ngx::ngx_modules!(ngx_http_mcp_router_module);

#[used]
#[allow(non_upper_case_globals)]
#[cfg_attr(not(feature = "export-modules"), unsafe(no_mangle))]
pub static mut ngx_http_mcp_router_module: ngx_module_t = ngx_module_t {
    ctx: (&raw const CONTEXT).cast_mut().cast(),
    commands: (&raw mut conf::directives::COMMANDS).cast(),
    type_: NGX_HTTP_MODULE as _,
    init_process: Some(init_process),
    ..ngx_module_t::default()
};

unsafe extern "C" fn postconfiguration(cf: *mut ngx_conf_t) -> ngx_int_t {
    // SAFETY: nginx passes the state of its parser, at the end of the `http` block.
    let mut reader = unsafe { conf::reader::Reader::new(cf) };
    guard(ERROR, || {
        let main = reader.main();
        let mut finish = || {
            conf::routers::build(main)?;
            if main.is_used() {
                main.zone.register(&mut reader)?;
                phases::register(&mut reader)?;
                subrequest::capture::register();
            }
            Ok::<_, String>(())
        };
        finish().inspect_err(|message| reader.refuse_late(message)).map_or(ERROR, |()| OK)
    })
}

unsafe extern "C" fn init_process(cycle: *mut ngx_cycle_t) -> ngx_int_t {
    // SAFETY: nginx passes the worker's cycle, and has set `ngx_process`.
    let (cycle, is_helper) = unsafe { (&*cycle, ngx_process == NGX_PROCESS_HELPER as usize) };
    guard(ERROR, || {
        // Every worker starts with a copy of the master's generator.
        if rand::rng().reseed().is_err() {
            return ERROR;
        }
        if let Some(main) = Module::main_conf(cycle).filter(|_| !is_helper) {
            mappings::watch(main);
            if main.is_used() {
                keep_freed_memory();
            }
        }
        OK
    })
}

/// glibc gives free memory back to the system, and the next large message then takes a page fault for every 4 KB.
/// It keeps twice the largest block that it has freed, unless the operator has set its limits (mallopt(3)).
fn keep_freed_memory() {
    drop(std::hint::black_box(Vec::<u8>::with_capacity(8 << 20)));
}
