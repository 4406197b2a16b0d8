//! The client's body in one piece.

use std::ptr::NonNull;

use nginx_sys::*;

use crate::ffi::{self, Pool};
use crate::request::Request;

/// Once nginx has read it.
pub(crate) fn whole(request: Request) -> Option<&'static [u8]> {
    // SAFETY: the buffers and their file belong to the request, and nginx has finished with them.
    unsafe {
        let Some(body) = (*request.as_ptr()).request_body.as_ref() else { return Some(&[]) };
        // Each read has a link of its own, though most of them continue the last one's memory.
        let adjoining =
            ffi::buffers(body.bufs).try_fold(&[][..], |so_far, buffer| match ffi::unread(buffer) {
                _ if buffer.in_file() != 0 => None,
                [] => Some(so_far),
                part if so_far.is_empty() => Some(part),
                part if part.as_ptr() == so_far.as_ptr_range().end => {
                    Some(ffi::borrow(buffer.pos.sub(so_far.len()), so_far.len() + part.len()))
                }
                _ => None,
            });
        adjoining.or_else(|| copy(body.bufs, request.pool()))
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
