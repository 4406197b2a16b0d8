//! A few large buffers, passed from the replies that have been sent to those that come in.
//!
//! Freed, a buffer of this size goes back to the system, and the next one takes a page fault for every 4 KB.

#![forbid(unsafe_code)]

use std::cell::RefCell;

pub(crate) const SIZE: usize = 256 * 1024;
const MOST_KEPT: usize = 8;

thread_local! {
    static SPARE: RefCell<Vec<Vec<u8>>> = RefCell::default();
}

pub(crate) fn take() -> Vec<u8> {
    SPARE.with_borrow_mut(Vec::pop).unwrap_or_else(|| Vec::with_capacity(SIZE))
}

/// Keeps a buffer if it is one of these.
pub(crate) fn give_back(mut buffer: Vec<u8>) {
    if buffer.capacity() == SIZE {
        buffer.clear();
        SPARE.with_borrow_mut(|spare| spare.extend((spare.len() < MOST_KEPT).then_some(buffer)));
    }
}
