//! A key of the shared table that one request holds. If its worker dies, it is free again soon.

use crate::host::Node;
use crate::table::{Key, Terms};

pub(crate) struct Lease<'a, N: Node> {
    node: &'a N,
    key: Key,
    terms: Terms,
}

impl<'a, N: Node> Lease<'a, N> {
    pub(crate) fn take(node: &'a N, key: Key, terms: Terms) -> Option<Self> {
        node.table(|table| table.claim(key, terms)).then(|| Self { node, key, terms })
    }

    /// Due well within the lifetime in its terms.
    pub(crate) fn renew(&self) {
        self.node.table(|table| table.put_bytes(self.key, &[], self.terms));
    }
}

impl<N: Node> Drop for Lease<'_, N> {
    fn drop(&mut self) {
        self.node.table(|table| table.remove(self.key));
    }
}
