//! Small safe pieces over nginx's memory, strings, lists, events and log.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{fmt, ptr, slice};

use mcp_router_core::host::Millis;
use nginx_sys::*;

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
    // With `flat_map`, a search takes twice as long.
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

/// A request's pool. `'static` here means "as long as the request": nothing that the module takes from a pool
/// is kept anywhere that outlives it.
#[derive(Clone, Copy)]
pub(crate) struct Pool(*mut ngx_pool_t);

impl Pool {
    /// # Safety
    /// The pool outlives this value, its copies, and all that is taken from it.
    pub(crate) unsafe fn new(pool: *mut ngx_pool_t) -> Self {
        Self(pool)
    }

    pub(crate) fn as_ptr(self) -> *mut ngx_pool_t {
        self.0
    }

    /// Makes sure of one block with room for a subrequest. nginx would add 4 KB at a time, and search all of its
    /// blocks for each allocation. What is left in the earlier ones stays unused.
    pub(crate) fn make_room(self) -> Option<()> {
        const SUBREQUEST: usize = 8 * 1024;
        // A call takes two, and about as much for its task.
        const BLOCK: usize = 3 * SUBREQUEST;
        // SAFETY: the pool is live. The block is made as `ngx_palloc_block` makes one, so the pool frees it as its own.
        unsafe {
            let current = (*self.0).current;
            if (*current).d.end.addr() - (*current).d.last.addr() >= SUBREQUEST {
                return Some(());
            }
            let start = ptr::NonNull::new(ngx_alloc(BLOCK, (*self.0).log).cast::<u8>())?.as_ptr();
            let block = start.cast::<ngx_pool_t>();
            let last = start.add(size_of::<ngx_pool_data_t>());
            (*block).d = ngx_pool_data_t { last, end: start.add(BLOCK), next: (*current).d.next, failed: 0 };
            ((*current).d.next, (*self.0).current) = (block, block);
        }
        Some(())
    }

    /// For nginx's own structures, which start as zeros.
    pub(crate) fn zeroed<T>(self, count: usize) -> Option<*mut T> {
        // SAFETY: the pool is live.
        let memory = unsafe { ngx_pcalloc(self.0, count.checked_mul(size_of::<T>())?) };
        (!memory.is_null()).then_some(memory.cast())
    }

    /// The value is never dropped.
    pub(crate) fn keep<T>(self, value: T) -> Option<&'static mut T> {
        const { assert!(align_of::<T>() <= align_of::<usize>()) };
        // SAFETY: the pool is live, and gives fresh memory that is aligned to a word.
        unsafe {
            ngx_palloc(self.0, size_of::<T>())
                .cast::<MaybeUninit<T>>()
                .as_mut()
                .map(|place| place.write(value))
        }
    }

    /// For a value that is dropped as usual, which has to be before the pool is.
    pub(crate) fn place<T>(self) -> Option<PoolBox<MaybeUninit<T>>> {
        // SAFETY: the pool is live.
        PoolBox::try_new_uninit_in(unsafe { ngx::core::Pool::from_ngx_pool(self.0) }).ok()
    }

    /// The parts in one piece.
    pub(crate) fn join(self, parts: &[&[u8]]) -> Option<&'static mut [u8]> {
        let length = parts.iter().map(|part| part.len()).sum();
        // SAFETY: the pool is live, and the parts fill exactly the fresh memory.
        unsafe {
            let start = ptr::NonNull::new(ngx_pnalloc(self.0, length).cast::<u8>())?.as_ptr();
            parts.iter().fold(start, |end, part| {
                end.copy_from_nonoverlapping(part.as_ptr(), part.len());
                end.add(part.len())
            });
            Some(slice::from_raw_parts_mut(start, length))
        }
    }

    /// A copy that is aligned for any of nginx's structures.
    pub(crate) fn copy<T: Copy>(self, items: &[T]) -> Option<&'static mut [T]> {
        let copy = self.zeroed::<T>(items.len())?;
        // SAFETY: the fresh memory is as long as `items`.
        unsafe {
            copy.copy_from_nonoverlapping(items.as_ptr(), items.len());
            Some(slice::from_raw_parts_mut(copy, items.len()))
        }
    }

    pub(crate) fn string(self, bytes: &[u8]) -> Option<ngx_str_t> {
        self.join(&[bytes]).map(|copy| ngx_str_t { len: copy.len(), data: copy.as_mut_ptr() })
    }

    /// A link with a buffer over `bytes`, which is marked as temporary if they are its own.
    pub(crate) fn link(
        self,
        bytes: &'static [u8],
        is_own: bool,
        next: *mut ngx_chain_t,
    ) -> Option<*mut ngx_chain_t> {
        let buf = self.keep(buffer_over(bytes))?;
        buf.set_temporary(is_own.into());
        self.keep(ngx_chain_t { buf, next }).map(ptr::from_mut)
    }
}

pub(crate) type PoolBox<T> = ngx::allocator::Box<T, ngx::core::Pool>;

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
