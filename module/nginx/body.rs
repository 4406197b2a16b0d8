//! The client's body in one piece, with as little copying as nginx's buffers allow.

use std::ops::Range;
use std::ptr::NonNull;

use nginx_sys::*;
use smallvec::SmallVec;

use crate::ffi::{self, Pool};
use crate::request::Request;

/// Once nginx has read it. With `may_move`, nobody else has seen its buffers, and they may be rewritten.
pub(crate) fn whole(request: Request, may_move: bool) -> Option<&'static [u8]> {
    // SAFETY: the buffers and their file belong to the request, and nginx has finished with them.
    unsafe {
        let Some(body) = (*request.as_ptr()).request_body.as_mut() else { return Some(&[]) };
        if ffi::buffers(body.bufs).any(|buffer| buffer.in_file() != 0) {
            return copy(body.bufs, request.pool());
        }
        // Each read has a link of its own, though most of them continue the last one's memory.
        let mut parts = SmallVec::<[Range<*mut u8>; 2]>::new();
        for buffer in ffi::buffers(body.bufs).filter(|buffer| buffer.pos != buffer.last) {
            match parts.last_mut() {
                Some(part) if part.end == buffer.pos => part.end = buffer.last,
                _ => parts.push(buffer.pos..buffer.last),
            }
        }
        match &parts[..] {
            [] => Some(&[]),
            [part] => Some(ffi::borrow(part.start, length(part))),
            [first, rest] if may_move => {
                prepend(first, rest, body).or_else(|| copy(body.bufs, request.pool()))
            }
            _ => copy(body.bufs, request.pool()),
        }
    }
}

fn length(part: &Range<*mut u8>) -> usize {
    part.end.addr() - part.start.addr()
}

/// Puts what came with the headers in front of the `rest`, in the body's own buffer. `request_body_in_single_buf`
/// has nginx leave room there, and fresh memory would take a page fault for every 4 KB.
///
/// # Safety
/// `body` is whole, and these two parts are all of it.
unsafe fn prepend(
    first: &Range<*mut u8>,
    rest: &Range<*mut u8>,
    body: &mut ngx_http_request_body_t,
) -> Option<&'static [u8]> {
    // SAFETY: by the contract. The buffer has room for both parts, and `first` lies outside it.
    unsafe {
        let (start, end) = body.buf.as_ref().map(|buffer| (buffer.start, buffer.end))?;
        let total = length(first) + length(rest);
        if rest.start != start || total > length(&(start..end)) || (start..end).contains(&first.start) {
            return None;
        }
        start.add(length(first)).copy_from(start, length(rest));
        start.copy_from_nonoverlapping(first.start, length(first));
        // `$request_body` and `mirror` read the chain.
        let (link, only) = (&mut *body.bufs, &mut *(*body.bufs).buf);
        (only.start, only.pos, only.last, only.end) = (start, start, start.add(total), end);
        only.set_last_buf(1);
        link.next = std::ptr::null_mut();
        Some(ffi::borrow(start, total))
    }
}

/// # Safety
/// `chain` is a whole body.
unsafe fn copy(chain: *mut ngx_chain_t, pool: Pool) -> Option<&'static [u8]> {
    // SAFETY: by the contract. The copy is as long as the buffers together, and each fills its own part of it.
    unsafe {
        let size = |buffer: &ngx_buf_t| match buffer.in_file() {
            0 => ffi::unread(buffer).len(),
            _ => (buffer.file_last - buffer.file_pos) as usize,
        };
        let total = ffi::buffers(chain).map(|buffer| size(buffer)).sum();
        let start = NonNull::new(ngx_pnalloc(pool.as_ptr(), total).cast::<u8>())?.as_ptr();
        ffi::buffers(chain).try_fold(start, |end, buffer| {
            let size = size(buffer);
            if buffer.in_file() == 0 {
                end.copy_from_nonoverlapping(ffi::unread(buffer).as_ptr(), size);
            } else if ngx_read_file(buffer.file, end, size, buffer.file_pos) != size as isize {
                return None;
            }
            Some(end.add(size))
        })?;
        Some(ffi::borrow(start, total))
    }
}
