//! What the module reads from a client's request, and the little that it changes there.

use mcp_router_core::host::HttpMethod;
use nginx_sys::*;
use ngx::http::{HttpModuleLocationConf, HttpModuleMainConf};

use crate::Module;
use crate::conf::{LocationConf, MainConf, Value};
use crate::ffi::{self, Log, OK, Pool};

/// A request, or a subrequest.
///
/// It holds a pointer, not a reference: nginx changes the request in nearly every call.
#[derive(Clone, Copy)]
pub(crate) struct Request(*mut ngx_http_request_t);

impl Request {
    /// # Safety
    /// The request outlives this value, its copies, and all that is read through them.
    pub(crate) unsafe fn new(request: *mut ngx_http_request_t) -> Self {
        Self(request)
    }

    pub(crate) fn as_ptr(self) -> *mut ngx_http_request_t {
        self.0
    }

    /// For one read. Nothing may call nginx while this is held.
    fn raw(&self) -> &ngx_http_request_t {
        // SAFETY: the request is live.
        unsafe { &*self.0 }
    }

    pub(crate) fn main(self) -> Self {
        Self(self.raw().main)
    }

    pub(crate) fn is_main(self) -> bool {
        self.raw().main == self.0
    }

    pub(crate) fn pool(self) -> Pool {
        // SAFETY: the pool is the request's own.
        unsafe { Pool::new(self.raw().pool) }
    }

    pub(crate) fn log(self) -> Log {
        // SAFETY: a connection outlives its requests.
        unsafe { Log::new((*self.raw().connection).log) }
    }

    pub(crate) fn main_conf(self) -> &'static MainConf {
        Module::main_conf(self.raw()).expect("nginx creates it with the http block")
    }

    pub(crate) fn location_conf(self) -> &'static LocationConf {
        Module::location_conf(self.raw()).expect("nginx creates it with each location")
    }

    pub(crate) fn method(self) -> HttpMethod {
        match self.raw().method as u32 {
            NGX_HTTP_GET => HttpMethod::Get,
            NGX_HTTP_POST => HttpMethod::Post,
            NGX_HTTP_DELETE => HttpMethod::Delete,
            _ => HttpMethod::Other,
        }
    }

    pub(crate) fn headers<'a>(self) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
        // SAFETY: the request's own list, as it was parsed.
        unsafe { ffi::headers(&raw const (*self.0).headers_in.headers) }
    }

    pub(crate) fn evaluate(self, value: Value) -> Option<&'static [u8]> {
        let mut text = ngx_str_t::empty();
        // SAFETY: the value was compiled for this configuration, and its result is in the request's pool.
        unsafe {
            (ngx_http_complex_value(self.0, value.as_ptr(), &mut text) == OK)
                .then(|| ffi::borrow(text.data, text.len))
        }
    }

    /// Does what `set` does.
    pub(crate) fn set_variable(self, index: usize, text: &[u8]) -> Option<()> {
        let text = self.pool().string(text)?;
        // SAFETY: nginx gave out the index for this configuration.
        crate::variables::assign(unsafe { &mut *self.raw().variables.add(index) }, text);
        Some(())
    }

    /// Sets `X-Body`, and removes what the client sent under that name or as `X-Body-Uninspectable`.
    pub(crate) fn set_auth_body(self, value: &[u8]) -> Option<()> {
        let is_forged = |name: &[u8]| matches!(name, [b'x' | b'X', b'-' | b'_', rest @ ..] if rest.get(..4).is_some_and(|word| word.eq_ignore_ascii_case(b"body")));
        let header = header(b"X-Body", b"x-body", self.pool().string(value)?);
        // SAFETY: the list is the request's own. Its old entries stay in the pool, so pointers to them stay good.
        unsafe {
            let list = &raw mut (*self.0).headers_in.headers;
            let push =
                |entry| ngx_list_push(list).cast::<ngx_table_elt_t>().as_mut().map(|place| *place = entry);
            // The proxy module passes on entries that are marked as deleted, so the list is built anew.
            if self.headers().any(|(name, _)| is_forged(name)) {
                let kept: Vec<_> = ffi::header_entries(list)
                    .filter(|entry| !is_forged(entry.key.as_bytes()))
                    .copied()
                    .collect();
                (ngx_list_init(list, self.raw().pool, kept.len() + 1, size_of::<ngx_table_elt_t>()) == OK)
                    .then_some(())?;
                kept.into_iter().try_for_each(push)?;
            }
            push(header)
        }
    }
}

/// An entry for a list of headers. `lower` is `name` in lower case.
pub(crate) fn header(name: &'static [u8], lower: &'static [u8], value: ngx_str_t) -> ngx_table_elt_t {
    // SAFETY: zeros are an empty entry, whichever fields this nginx has.
    let mut entry: ngx_table_elt_t = unsafe { std::mem::zeroed() };
    // As `ngx_hash_key`.
    entry.hash =
        lower.iter().fold(0, |hash: ngx_uint_t, &byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
    (entry.key, entry.lowcase_key, entry.value) = (ffi::to_ngx(name), lower.as_ptr().cast_mut(), value);
    entry
}
