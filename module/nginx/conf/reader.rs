//! nginx's configuration parser, behind a safe face.

use std::ffi::{CStr, OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::{self, NonNull};

use mcp_router_core::host::Millis;
use nginx_sys::*;
use ngx::core::{NGX_CONF_ERROR, NGX_CONF_OK};
use ngx::http::{HttpModuleLocationConf, HttpModuleMainConf, NgxHttpCoreModule};

use super::neighbours::Location;
use super::{Claim, LocationConf, MainConf, Placed, Value};
use crate::ffi::{self, Log, OK, Pool, guard};
use crate::{Module, phases};

/// Reads one directive's arguments into a location's configuration.
pub(crate) type Parser = fn(&mut Reader, &[&str], &mut LocationConf) -> Result<(), String>;

pub(crate) struct Reader(*mut ngx_conf_t);

impl Reader {
    /// # Safety
    /// `cf` is nginx's parser inside an `http` block, and outlives this value.
    pub(crate) unsafe fn new(cf: *mut ngx_conf_t) -> Self {
        Self(cf)
    }

    pub(crate) fn as_ptr(&mut self) -> *mut ngx_conf_t {
        self.0
    }

    fn raw(&self) -> &ngx_conf_t {
        // SAFETY: the parser is live, and nginx changes it only in calls that borrow `self` mutably.
        unsafe { &*self.0 }
    }

    fn pool(&self) -> Pool {
        // SAFETY: this pool lives as long as the configuration.
        unsafe { Pool::new(self.raw().pool) }
    }

    pub(crate) fn main(&self) -> &'static MainConf {
        Module::main_conf(self.raw()).expect("nginx creates it with the http block")
    }

    /// The current directive's name and arguments.
    fn words(&self) -> Result<Vec<&'static str>, String> {
        // SAFETY: the words are in the configuration's pool.
        let words = unsafe {
            (*self.raw().args).as_slice::<ngx_str_t>().iter().map(|word| ffi::borrow(word.data, word.len))
        };
        words.map(|word| str::from_utf8(word).map_err(|_| "an argument is not UTF-8".into())).collect()
    }

    pub(super) fn placed<T>(&self, content: T) -> Placed<T> {
        // SAFETY: a directive is read from a file.
        let file = unsafe { &*self.raw().conf_file };
        let directive = self.words().map(|words| words[0].into()).unwrap_or_default();
        Placed { content, directive, place: format!("{}:{}", file.file.name, file.line) }
    }

    pub(super) fn claim(&mut self, text: &str) -> Result<Claim, String> {
        let invalid = || format!("invalid value \"{text}\"");
        let (mut source, value) =
            self.pool().string(text.as_bytes()).zip(self.pool().zeroed(1)).ok_or_else(invalid)?;
        // SAFETY: zeros are the compiler's defaults, and the text and the result are in the configuration's pool.
        let compiled = unsafe {
            let mut compiler = ngx_http_compile_complex_value_t {
                cf: self.0,
                value: &mut source,
                complex_value: value,
                ..std::mem::zeroed()
            };
            ngx_http_compile_complex_value(&mut compiler) == OK
        };
        Ok(Claim {
            value: Value(NonNull::new(value).filter(|_| compiled).ok_or_else(invalid)?),
            text: text.into(),
        })
    }

    pub(super) fn variable_index(&mut self, text: &str) -> Result<usize, String> {
        let name = text.strip_prefix('$').ok_or_else(|| format!("\"{text}\" is not a variable"))?;
        // SAFETY: nginx copies the name.
        let index = unsafe { ngx_http_get_variable_index(self.0, &mut ffi::to_ngx(name.as_bytes())) };
        index.try_into().map_err(|_| format!("invalid variable \"{text}\""))
    }

    /// A path that starts at the folder of nginx.conf unless it is absolute.
    pub(super) fn path(&self, path: &str) -> PathBuf {
        // SAFETY: the cycle is the one being configured.
        Path::new(OsStr::from_bytes(unsafe { (*self.raw().cycle).conf_prefix.as_bytes() })).join(path)
    }

    /// Makes `handler` answer the current location's requests.
    pub(super) fn take_location(&mut self, handler: phases::Handler) -> Result<(), String> {
        let location = NgxHttpCoreModule::location_conf_mut(self.raw()).ok_or("it is not in a location")?;
        location
            .handler
            .replace(handler)
            .map_or(Ok(()), |_| Err("this location already has something that answers its requests".into()))
    }

    /// Adds a handler that runs after the phase's others.
    pub(crate) fn add_last_handler(
        &mut self,
        phase: ngx_http_phases,
        handler: phases::Handler,
    ) -> Result<(), String> {
        let handlers = &mut NgxHttpCoreModule::main_conf_mut(self.raw()).ok_or("no http block")?.phases
            [phase as usize]
            .handlers;
        // SAFETY: the array holds handlers, and the new element is written before the array is read.
        unsafe {
            *ngx_array_push(handlers).cast::<ngx_http_handler_pt>().as_mut().ok_or("out of memory")? =
                Some(handler);
            // nginx runs them from the last to the first.
            handlers.as_slice_mut::<ngx_http_handler_pt>().rotate_right(1);
        }
        Ok(())
    }

    /// For an error that names its own place.
    pub(crate) fn refuse_late(&self, message: &str) {
        // SAFETY: the parser's log is live.
        unsafe { Log::new(self.raw().log) }.write(NGX_LOG_EMERG, format_args!("{message}"));
    }
}

pub(super) fn time(text: &str) -> Result<Millis, String> {
    // SAFETY: nginx only reads the text.
    let time = unsafe { ngx_parse_time(&mut ffi::to_ngx(text.as_bytes()), 0) };
    // A year at most, so that no sum of times overflows.
    let time = time.try_into().ok().filter(|time| *time <= 366 * 86_400_000);
    time.ok_or_else(|| format!("invalid time \"{text}\", expected one like 30s or 500ms"))
}

pub(super) fn size(text: &str) -> Result<usize, String> {
    // SAFETY: nginx only reads the text, and doesn't look before the start of one that isn't empty.
    let size = (!text.is_empty()).then(|| unsafe { ngx_parse_size(&mut ffi::to_ngx(text.as_bytes())) });
    size.and_then(|size| size.try_into().ok())
        .ok_or_else(|| format!("invalid size \"{text}\", expected one like 512k or 16m"))
}

/// Logs a warning while `nginx -t` runs.
pub(super) fn warn_when_testing(message: std::fmt::Arguments<'_>) {
    // SAFETY: a flag that is set from the command line.
    if unsafe { ngx_test_config } != 0 {
        Log::of_cycle().write(NGX_LOG_WARN, message);
    }
}

pub(super) const fn command(name: &'static CStr, kind: u32, parser: Parser) -> ngx_command_t {
    ngx_command_t {
        name: ngx_str_t { len: name.count_bytes(), data: name.as_ptr().cast_mut().cast() },
        type_: kind as _,
        set: Some(read_directive),
        conf: NGX_HTTP_LOC_CONF_OFFSET,
        offset: 0,
        post: parser as *mut c_void,
    }
}

unsafe extern "C" fn read_directive(
    cf: *mut ngx_conf_t,
    command: *mut ngx_command_t,
    conf: *mut c_void,
) -> *mut c_char {
    // SAFETY: nginx passes its parser, an entry that `command` made, and this module's location configuration.
    let (mut reader, name, parser, conf) = unsafe {
        (
            Reader::new(cf),
            (*command).name,
            std::mem::transmute::<*mut c_void, Parser>((*command).post),
            &mut *conf.cast(),
        )
    };
    guard(NGX_CONF_ERROR, || match reader.words().and_then(|words| parser(&mut reader, &words[1..], conf)) {
        Ok(()) => NGX_CONF_OK,
        Err(problem) => {
            ngx::ngx_conf_log_error!(NGX_LOG_EMERG, cf, "\"{name}\" directive: {problem}");
            NGX_CONF_ERROR
        }
    })
}

pub(crate) unsafe extern "C" fn merge_location(
    cf: *mut ngx_conf_t,
    above: *mut c_void,
    conf: *mut c_void,
) -> *mut c_char {
    // SAFETY: nginx passes two different configurations of this module, and has pointed the parser at the block of
    // the second. Nothing changes that one after this.
    guard(NGX_CONF_ERROR, || unsafe {
        let (reader, above, conf) =
            (Reader::new(cf), &*above.cast::<LocationConf>(), &mut *conf.cast::<LocationConf>());
        let Some(core) = NgxHttpCoreModule::location_conf_mut(reader.raw()) else { return NGX_CONF_ERROR };
        conf.own_egress_cache = conf.egress_cache;
        conf.inherit(above);
        conf.mappings.get_or_insert_with(|| reader.path("lua/virtual_mappings"));
        // The blocks of `if` and `limit_except` stand in for their location.
        if core.noname() != 0 && above.router.is_some() {
            conf.router.clone_from(&above.router);
            core.handler.get_or_insert(phases::serve);
        }
        // A `proxy_pass` after `mcp_router` would take the location silently.
        if let Some(router) = conf.router.as_ref().filter(|_| core.noname() == 0)
            && !core.handler.is_some_and(|handler| ptr::fn_addr_eq(handler, phases::serve as phases::Handler))
        {
            reader.refuse_late(
                &router.id.error("another directive answers this location's requests, so remove that one"),
            );
            return NGX_CONF_ERROR;
        }
        reader.main().locations.borrow_mut().push(Location::read(cf, conf));
        NGX_CONF_OK
    })
}
