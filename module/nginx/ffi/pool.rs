//! Memory from nginx's pools.

use std::mem::MaybeUninit;
use std::{ptr, slice};

use nginx_sys::*;

use super::buffer_over;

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
