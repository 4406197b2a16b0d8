//! The shared memory, as the two tables of the core.

use std::cell::Cell;
use std::ffi::c_void;
use std::{fmt, ptr, slice};

use mcp_router_core::Node;
use mcp_router_core::host::{LogLevel, Millis};
use mcp_router_core::table::Table;
use nginx_sys::*;
use ngx::http::HttpModule;

use crate::Module;
use crate::conf::MainConf;
use crate::conf::reader::Reader;
use crate::ffi::{self, ERROR, Log, OK, guard};

pub(crate) const DEFAULT_SIZE: usize = 64 << 20;
pub(crate) const MIN_SIZE: usize = 1 << 20;

/// The metrics take one part in this many.
const METRICS_SHARE: usize = 16;

/// At the start of the zone's one allocation. The tables follow it.
///
/// Its size puts their pages' tags in the middle of a system page, with the slots and data that are used first.
#[repr(C, align(2048))]
struct Header {
    secret: [u8; 16],
    metrics_words: usize,
    sessions_words: usize,
}

#[derive(Default)]
pub(crate) struct Zone {
    pub(crate) size: Cell<Option<usize>>,
    zone: Cell<Option<ptr::NonNull<ngx_shm_zone_t>>>,
}

impl Zone {
    pub(crate) fn register(&self, reader: &mut Reader) -> Result<(), String> {
        let (size, tag) =
            (self.size.get().unwrap_or(DEFAULT_SIZE), ptr::from_ref(Module::module()).cast_mut().cast());
        // SAFETY: the parser is live, and nginx keeps the name, which is static.
        let zone = unsafe {
            ngx_shared_memory_add(reader.as_ptr(), &mut ffi::to_ngx(b"mcp_router"), size, tag).as_mut()
        };
        let zone = zone.ok_or("the shared memory zone \"mcp_router\" can't be added")?;
        zone.init = Some(initialize);
        self.zone.set(Some(zone.into()));
        Ok(())
    }

    fn parts(&self) -> (*mut ngx_slab_pool_t, *mut Header) {
        // SAFETY: the zone lives as long as the configuration, and nginx initialises it before any worker starts.
        let zone = unsafe { self.zone.get().expect("a config that uses the module has a zone").as_ref() };
        (zone.shm.addr.cast(), zone.data.cast())
    }

    /// `part` gives a table's offset and length, in words.
    fn lock<R>(&self, part: fn(&Header) -> (usize, usize), access: impl FnOnce(&mut Table<'_>) -> R) -> R {
        struct Unlock(*mut ngx_shmtx_t);

        impl Drop for Unlock {
            fn drop(&mut self) {
                // SAFETY: this process holds the lock.
                unsafe { ngx_shmtx_unlock(self.0) }
            }
        }

        let (pool, header) = self.parts();
        // SAFETY: the lock makes this the only access to the tables in any process. It is the slab's own, which
        // the master releases for a worker that dies.
        unsafe {
            ngx_shmtx_lock(&raw mut (*pool).mutex);
            let _unlock = Unlock(&raw mut (*pool).mutex);
            let (offset, length) = part(&*header);
            access(&mut Table::new(
                slice::from_raw_parts_mut(header.add(1).cast::<u64>().add(offset), length),
                ffi::now(),
            ))
        }
    }
}

unsafe extern "C" fn initialize(zone: *mut ngx_shm_zone_t, before_reload: *mut c_void) -> ngx_int_t {
    // SAFETY: nginx passes a mapped zone that starts with a slab pool, which nobody else allocates from.
    guard(ERROR, || unsafe {
        (*zone).data = before_reload;
        if before_reload.is_null() {
            let pool: *mut ngx_slab_pool_t = (*zone).shm.addr.cast();
            let size = (*pool).pfree * ngx_pagesize;
            // A new mapping is zeroed already, and the system backs a page only once it is used.
            let header: *mut Header = ngx_slab_alloc(pool, size).cast();
            if header.is_null() {
                return ERROR;
            }
            let words = (size - size_of::<Header>()) / size_of::<u64>();
            let metrics_words = (words / METRICS_SHARE).next_multiple_of(Table::PAGE_WORDS);
            header.write(Header {
                secret: rand::random(),
                metrics_words,
                sessions_words: words - metrics_words,
            });
            (*zone).data = header.cast();
        }
        OK
    })
}

/// The server as the core sees it. `R` adds what only a request has.
pub(crate) struct Server<R = ()> {
    pub(crate) conf: &'static MainConf,
    pub(crate) log: Log,
    pub(crate) client: R,
}

impl<R> Node for Server<R> {
    fn now(&self) -> Millis {
        ffi::now()
    }

    fn table_secret(&self) -> [u8; 16] {
        // SAFETY: the header never changes.
        unsafe { (*self.conf.zone.parts().1).secret }
    }

    fn table<T>(&self, access: impl FnOnce(&mut Table<'_>) -> T) -> T {
        self.conf.zone.lock(|header| (header.metrics_words, header.sessions_words), access)
    }

    fn keeps_metrics(&self) -> bool {
        self.conf.serves_metrics.get()
    }

    fn metrics<T>(&self, access: impl FnOnce(&mut Table<'_>) -> T) -> T {
        self.conf.zone.lock(|header| (0, header.metrics_words), access)
    }

    fn log(&self, level: LogLevel, message: fmt::Arguments<'_>) {
        let level = match level {
            LogLevel::Error => NGX_LOG_ERR,
            LogLevel::Warn => NGX_LOG_WARN,
            LogLevel::Info => NGX_LOG_INFO,
        };
        self.log.write(level, message);
    }
}
