//! Small safe pieces over nginx's strings, lists, buffers, events and log.

mod pool;

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{fmt, ptr, slice};

use mcp_router_core::host::Millis;
use nginx_sys::*;

pub(crate) use self::pool::{Pool, PoolBox};

pub(crate) const OK: ngx_int_t = NGX_OK as _;
pub(crate) const ERROR: ngx_int_t = NGX_ERROR as _;
pub(crate) const DONE: ngx_int_t = NGX_DONE as _;
pub(crate) const DECLINED: ngx_int_t = NGX_DECLINED as _;
pub(crate) const INTERNAL_ERROR: ngx_int_t = NGX_HTTP_INTERNAL_SERVER_ERROR as _;

/// Wraps every entry from nginx: a panic fails one request, and not the worker.
pub(crate) fn guard<T>(failed: T, entry: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(entry)).unwrap_or_else(|_| {
        Log::of_cycle().write(NGX_LOG_ALERT, format_args!("panicked, which is a bug in the module"));
        failed
    })
}

pub(crate) fn now() -> Millis {
    // SAFETY: only this thread writes the clock.
    unsafe { ngx_current_msec as Millis }
}

pub(crate) fn is_exiting() -> bool {
    // SAFETY: plain flags of this process.
    unsafe { ngx_exiting != 0 || ngx_terminate != 0 }
}

/// nginx must not write to it, nor keep it longer than `bytes` live.
pub(crate) fn to_ngx(bytes: &[u8]) -> ngx_str_t {
    ngx_str_t { len: bytes.len(), data: bytes.as_ptr().cast_mut() }
}

/// # Safety
/// `data` points to `length` elements that stay as they are for `'a`, or `length` is zero.
pub(crate) unsafe fn borrow<'a, T>(data: *const T, length: usize) -> &'a [T] {
    // SAFETY: by the contract. nginx's empty strings and arrays have null pointers.
    if length == 0 { &[] } else { unsafe { slice::from_raw_parts(data, length) } }
}

/// The entries of a header list that have not been deleted.
///
/// # Safety
/// `list` is zeroed or holds `ngx_table_elt_t`, and outlives `'a`.
pub(crate) unsafe fn header_entries<'a>(
    list: *const ngx_list_t,
) -> impl Iterator<Item = &'a ngx_table_elt_t> {
    // SAFETY: by the contract, for the list and each of its parts.
    let (mut next, mut entries) = (Some(unsafe { &(*list).part }), [].iter());
    // `flat_map` would add a call to every search for a header.
    std::iter::from_fn(move || {
        loop {
            if let Some(entry) = entries.find(|entry: &&ngx_table_elt_t| entry.hash != 0) {
                return Some(entry);
            }
            let part = next?;
            // SAFETY: as above.
            (next, entries) = unsafe { (part.next.as_ref(), borrow(part.elts.cast(), part.nelts).iter()) };
        }
    })
}

/// Lower-case names with their values.
///
/// # Safety
/// As for [`header_entries`], and nginx's parser has filled the list.
pub(crate) unsafe fn headers<'a>(list: *const ngx_list_t) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
    // SAFETY: by the contract. The parser gives each entry a `lowcase_key` as long as its key.
    unsafe {
        header_entries(list)
            .map(|header| (borrow(header.lowcase_key, header.key.len), header.value.as_bytes()))
    }
}

/// A buffer that nginx may read but not change. An empty one is only a signal.
pub(crate) fn buffer_over(bytes: &[u8]) -> ngx_buf_t {
    // SAFETY: zeros are an empty buffer.
    let mut buffer: ngx_buf_t = unsafe { std::mem::zeroed() };
    if !bytes.is_empty() {
        let range = bytes.as_ptr_range();
        (buffer.start, buffer.end) = (range.start.cast_mut(), range.end.cast_mut());
        (buffer.pos, buffer.last) = (buffer.start, buffer.end);
        buffer.set_memory(1);
    }
    buffer
}

/// The buffers of a chain.
///
/// # Safety
/// The chain stays as it is, and nothing else uses its buffers, for `'a`.
pub(crate) unsafe fn buffers<'a>(chain: *mut ngx_chain_t) -> impl Iterator<Item = &'a mut ngx_buf_t> {
    // SAFETY: by the contract.
    unsafe { std::iter::successors(chain.as_ref(), |link| link.next.as_ref()).map(|link| &mut *link.buf) }
}

/// What a buffer has in memory.
///
/// # Safety
/// That memory outlives `'a`.
pub(crate) unsafe fn unread<'a>(buffer: &ngx_buf_t) -> &'a [u8] {
    // SAFETY: by the contract. A buffer without memory has `pos == last`.
    unsafe { borrow(buffer.pos, buffer.last.addr() - buffer.pos.addr()) }
}

#[derive(Clone, Copy)]
pub(crate) struct Log(*mut ngx_log_t);

impl Log {
    /// # Safety
    /// The log outlives this value and its copies.
    pub(crate) unsafe fn new(log: *mut ngx_log_t) -> Self {
        Self(log)
    }

    pub(crate) fn of_cycle() -> Self {
        Self(ngx::log::ngx_cycle_log().as_ptr())
    }

    /// Writes one line. Control characters are escaped, so no text can forge another.
    pub(crate) fn write(self, level: u32, message: fmt::Arguments<'_>) {
        // SAFETY: the log is live.
        if unsafe { (*self.0).log_level } < level as _ {
            return;
        }
        let mut line = String::from("mcp_router: ");
        for letter in message.to_string().chars() {
            if letter.is_control() || matches!(letter, '\u{2028}' | '\u{2029}') {
                line.extend(letter.escape_default());
            } else {
                line.push(letter);
            }
        }
        // SAFETY: the log is live, and the line is passed as data, not as a format.
        unsafe { ngx::log::log_error(level as _, self.0, 0, line.as_bytes()) }
    }
}

/// An event that can be posted and timed. It takes itself off nginx's queues when it is dropped.
pub(crate) struct Event(UnsafeCell<ngx_event_t>);

/// What has an [`Event`], and stays in its place until it is dropped.
pub(crate) trait Wakeable {
    fn woken(&'static self);
}

impl Event {
    pub(crate) fn new(log: Log) -> Self {
        // SAFETY: zeros are an idle event.
        Self(UnsafeCell::new(ngx_event_t { log: log.0, ..unsafe { std::mem::zeroed() } }))
    }

    /// `'static` keeps the event from moving once nginx can point to it. `handler` finds `data` in the event.
    pub(crate) fn bind(&'static self, handler: unsafe extern "C" fn(*mut ngx_event_t), data: *const c_void) {
        // SAFETY: nginx doesn't know the event yet.
        unsafe { ((*self.0.get()).handler, (*self.0.get()).data) = (Some(handler), data.cast_mut()) }
    }

    pub(crate) fn bind_to<T: Wakeable + 'static>(&'static self, owner: &'static T) {
        unsafe extern "C" fn handler<T: Wakeable + 'static>(event: *mut ngx_event_t) {
            // SAFETY: `bind_to` paired this handler with a `T` that outlives the event.
            guard((), || unsafe { &*(*event).data.cast::<T>() }.woken());
        }
        self.bind(handler::<T>, ptr::from_ref(owner).cast());
    }

    /// Runs the handler before nginx waits again.
    pub(crate) fn post(&'static self) {
        // SAFETY: the event stays in place until it is dropped.
        unsafe { ngx_post_event(self.0.get(), &raw mut ngx_posted_events) }
    }

    /// Runs the handler after nginx has looked at its other connections.
    pub(crate) fn post_next(&'static self) {
        // SAFETY: as above.
        unsafe { ngx_post_event(self.0.get(), &raw mut ngx_posted_next_events) }
    }

    /// Runs the handler no later than `deadline`. A timer that is `cancelable` doesn't keep a worker from exiting.
    pub(crate) fn schedule(&'static self, deadline: Millis, cancelable: bool) {
        let event = self.0.get();
        // SAFETY: as above.
        unsafe {
            if (*event).timer_set() != 0 {
                if (*event).timer.key as Millis <= deadline {
                    return;
                }
                // `ngx_add_timer` would ignore a change of less than 300 ms.
                ngx_del_timer(event);
            }
            (*event).set_cancelable(cancelable.into());
            ngx_add_timer(event, deadline.saturating_sub(now()) as _);
        }
    }

    pub(crate) fn cancel(&self) {
        let event = self.0.get();
        // SAFETY: the flags say which queues the event is on.
        unsafe {
            if (*event).timer_set() != 0 {
                ngx_del_timer(event);
            }
            if (*event).posted() != 0 {
                ngx_delete_posted_event(event);
            }
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        self.cancel();
    }
}
