//! The filters that take a subrequest's response before any other filter, or the client, sees it.

use mcp_router_core::host::Failure;
use nginx_sys::*;

use super::State;
use crate::ffi::{self, ERROR, OK, guard};
use crate::request::Request;

const LARGE_INBOX: usize = 256 * 1024;
/// With this much waiting for the future, the backend is no longer read.
const FULL_INBOX: usize = LARGE_INBOX - 32 * 1024;

static mut NEXT_HEADER_FILTER: ngx_http_output_header_filter_pt = None;
static mut NEXT_BODY_FILTER: ngx_http_output_body_filter_pt = None;

pub(crate) fn register() {
    // SAFETY: nginx builds the chains anew for each configuration, on one thread.
    unsafe {
        (NEXT_HEADER_FILTER, NEXT_BODY_FILTER) = (ngx_http_top_header_filter, ngx_http_top_body_filter);
        ngx_http_top_header_filter = Some(header_filter);
        ngx_http_top_body_filter = Some(body_filter);
    }
}

unsafe extern "C" fn header_filter(request: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: nginx passes a live request.
    unsafe {
        let Some(state) = State::of(Request::new(request)) else {
            return NEXT_HEADER_FILTER.map_or(ERROR, |next| next(request));
        };
        (*request).set_header_sent(1);
        state.status.set(Some((*request).headers_out.status as u16));
        if let Some(upstream) = state.upstream() {
            state.steering.response_has_begun(upstream);
        }
        state.wake();
        OK
    }
}

unsafe extern "C" fn body_filter(request: *mut ngx_http_request_t, chain: *mut ngx_chain_t) -> ngx_int_t {
    // SAFETY: nginx passes a live request, and buffers that a filter may consume.
    unsafe {
        match State::of(Request::new(request)) {
            Some(state) => guard(ERROR, || take(state, chain)),
            None => NEXT_BODY_FILTER.map_or(ERROR, |next| next(request, chain)),
        }
    }
}

/// # Safety
/// `chain` is what the subrequest passed to the body filter.
unsafe fn take(state: &State, chain: *mut ngx_chain_t) -> ngx_int_t {
    let mut inbox = state.inbox.borrow_mut();
    // The upstream module keeps the buffers that are left unread, and reads no further once they fill its own.
    let held = state.upstream().map(|upstream| upstream.busy_bufs);
    // SAFETY: by the contract.
    let buffers = || unsafe { ffi::buffers(held.unwrap_or_default()).chain(ffi::buffers(chain)) };
    // SAFETY: the memory stays until the buffer is marked as read.
    let size: usize = buffers().map(|buffer| unsafe { ffi::unread(buffer) }.len()).sum();
    if held.is_some() && size > 0 && inbox.len() >= FULL_INBOX {
        state.is_paused.set(true);
        state.has_paused.set(true);
        return OK;
    }
    if !state.is_abandoned() && size > 0 {
        // `length` is what is still to come, where the backend has said so.
        let coming = size + state.upstream().map_or(0, |upstream| upstream.length.max(0) as usize);
        let expected = if state.has_paused.get() { LARGE_INBOX } else { coming.min(LARGE_INBOX) };
        let room = expected.saturating_sub(inbox.len()).max(size);
        inbox.reserve(room);
    }
    for buffer in buffers() {
        if buffer.in_file() != 0 {
            state.conclude(Err(Failure::NotProxied));
            buffer.file_pos = buffer.file_last;
        } else if !state.is_abandoned() {
            // SAFETY: as above.
            inbox.extend_from_slice(unsafe { ffi::unread(buffer) });
        }
        buffer.pos = buffer.last;
        state.has_whole_body.update(|whole| whole || buffer.last_in_chain() != 0);
    }
    if size > 0 {
        state.wake();
    }
    OK
}
