//! Hands the response to nginx's filters, and keeps each chunk until they are done with it.

use std::ptr;

use mcp_router_core::host::{Chunk, Flush, Millis, ResponseHead};
use nginx_sys::*;
use ngx::http::{HttpModuleLocationConf, NgxHttpCoreModule};
use smallvec::SmallVec;

use crate::ffi::{self, ERROR, OK};
use crate::request::{self, Request};

#[derive(Default)]
pub(super) struct Output {
    /// A buffer without a chunk is free. Using it again keeps a long stream from growing the pool.
    buffers: SmallVec<[(*mut ngx_buf_t, Option<Chunk>); 2]>,
    has_failed: bool,
    /// When a client that takes nothing is given up. The write event's own timer won't do: the upstream module
    /// sets and deletes that, by the backend location's `send_timeout`.
    gives_up_at: Option<Millis>,
}

impl Output {
    pub(super) fn has_failed(&self) -> bool {
        self.has_failed
    }

    pub(super) fn fail(&mut self) {
        self.has_failed = true;
    }

    pub(super) fn respond(&mut self, request: Request, head: &ResponseHead<'_>) {
        let raw = request.as_ptr();
        // SAFETY: the request is live, and its response has not begun.
        let send = || unsafe {
            let out = &mut (*raw).headers_out;
            out.status = head.status.into();
            out.content_length_n = head.content_length.map_or(-1, |length| length as _);
            out.content_type = ffi::to_ngx(head.content_type.unwrap_or_default().as_bytes());
            out.content_type_len = out.content_type.len;
            for (name, value) in head.headers {
                let mut entry =
                    request::header(name.as_bytes(), b"", request.pool().string(value.as_bytes())?);
                (entry.hash, entry.lowcase_key) = (1, ptr::null_mut());
                *ngx_list_push(&mut out.headers).cast::<ngx_table_elt_t>().as_mut()? = entry;
            }
            // As for any unbuffered proxying. The upstream module would delete `limit_rate`'s timer.
            (*raw).set_disable_not_modified(1);
            (*raw).limit_rate = 0;
            (*raw).set_limit_rate_set(1);
            let status = ngx_http_send_header(raw);
            (status != ERROR && status <= OK).then_some(())
        };
        self.has_failed = self.has_failed || send().is_none();
    }

    pub(super) fn write(&mut self, request: Request, chunk: Chunk, flush: Flush) {
        // SAFETY: the request is live.
        if self.has_failed || unsafe { (*request.as_ptr()).header_only() } != 0 {
            return;
        }
        let mut filled = ffi::buffer_over(&chunk);
        filled.set_flush((flush == Flush::Now).into());
        filled.set_last_buf((flush == Flush::Last).into());
        let free = self
            .buffers
            .iter()
            .position(|(_, chunk)| chunk.is_none())
            .map(|index| self.buffers.swap_remove(index).0);
        let Some(buffer) = free.or_else(|| request.pool().zeroed(1)) else { return self.fail() };
        // SAFETY: the buffer is in the request's pool, and nginx has finished with it.
        unsafe { buffer.write(filled) };
        self.buffers.push((buffer, Some(chunk)));
        self.pass(request, &mut ngx_chain_t { buf: buffer, next: ptr::null_mut() });
        self.is_drained();
    }

    /// Lets go of the chunks that have been sent, and returns whether that is all of them.
    pub(super) fn is_drained(&mut self) -> bool {
        for (buffer, chunk) in &mut self.buffers {
            // SAFETY: the buffer is in the request's pool. A filter moves `pos` past what it no longer needs.
            let is_sent = unsafe { (**buffer).pos == (**buffer).last };
            chunk.take_if(|_| is_sent);
        }
        self.has_failed || self.buffers.iter().all(|(_, chunk)| chunk.is_none())
    }

    /// On the client's write event.
    pub(super) fn resume(&mut self, request: Request) {
        // SAFETY: the request and its connection are live.
        unsafe {
            let connection = (*request.as_ptr()).connection;
            if (*(*connection).write).timedout() != 0 {
                (*(*connection).write).set_timedout(0);
            } else if (*connection).error() != 0 || (*(*connection).write).error() != 0 {
                self.fail();
            } else if !self.has_failed && (*request.as_ptr()).header_sent() != 0 {
                self.pass(request, ptr::null_mut());
            }
        }
    }

    /// Fails if the client has taken nothing for `send_timeout`, and otherwise says when that would be.
    pub(super) fn check_progress(&mut self, request: Request) -> Option<Millis> {
        if self.gives_up_at.take_if(|at| *at <= ffi::now()).is_some() {
            request.log().write(NGX_LOG_INFO, format_args!("the client stopped reading, and timed out"));
            // SAFETY: the request and its connection are live.
            unsafe { (*(*request.as_ptr()).connection).set_timedout(1) };
            self.fail();
        }
        self.gives_up_at
    }

    fn pass(&mut self, request: Request, chain: *mut ngx_chain_t) {
        let raw = request.as_ptr();
        // SAFETY: the request is live. Filters copy the links that they keep, and the chunks stay in `buffers`.
        unsafe {
            let connection = (*raw).connection;
            let sent_before = (*connection).sent;
            self.has_failed = ngx_http_output_filter(raw, chain) == ERROR;
            if (*(*connection).write).ready() != 0 || self.has_failed {
                self.gives_up_at = None;
            } else if let Some(core) = NgxHttpCoreModule::location_conf(&*raw) {
                self.has_failed = ngx_handle_write_event((*connection).write, core.send_lowat) != OK;
                let earlier = self.gives_up_at.filter(|_| (*connection).sent == sent_before);
                self.gives_up_at = earlier.or(Some(ffi::now() + core.send_timeout as Millis));
            }
        }
    }
}
