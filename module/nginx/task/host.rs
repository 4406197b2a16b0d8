//! The core's [`Host`], made of the pieces around it.

#![forbid(unsafe_code)]

use std::task::Poll;

use mcp_router_core::Host;
use mcp_router_core::config::Location;
use mcp_router_core::host::{Chunk, Flush, Millis, Outgoing, ResponseHead};
use nginx_sys::ngx_time;

use super::{Client, detached};
use crate::ffi;
use crate::subrequest::Subrequest;
use crate::zone::Server;

impl Host for Server<Client> {
    type Exchange = Subrequest;

    fn client_headers(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.client.request.headers()
    }

    fn send(&self, request: &Outgoing<'_>) -> Subrequest {
        Subrequest::send(self.client.pinned(), request)
    }

    fn reauthorize(&self, issuer: &Location, upstream_url: &str) -> Subrequest {
        Subrequest::reauthorize(self.client.pinned(), issuer, upstream_url)
    }

    fn respond(&self, head: &ResponseHead<'_>) {
        self.client.output.borrow_mut().respond(self.client.request, head);
    }

    fn write(&self, chunk: Chunk, flush: Flush) {
        self.client.output.borrow_mut().write(self.client.request, chunk, flush);
    }

    fn poll_drained(&self) -> Poll<()> {
        if self.client.output.borrow_mut().is_drained() { Poll::Ready(()) } else { Poll::Pending }
    }

    fn abort(&self) {
        self.client.output.borrow_mut().fail();
    }

    fn outlive_client(&self) {
        self.client.stop_watching();
    }

    fn client_left(&self) -> bool {
        self.client.output.borrow().has_failed()
    }

    fn detach(&self, job: impl AsyncFnOnce(&Self) + 'static) {
        detached::spawn(self.client.request, job);
    }

    fn exiting(&self) -> bool {
        ffi::is_exiting()
    }

    fn wake_at(&self, deadline: Millis) {
        self.client
            .deadline
            .update(|earlier| Some(earlier.map_or(deadline, |earlier| earlier.min(deadline))));
    }

    fn unix_seconds(&self) -> u64 {
        ngx_time() as u64
    }

    fn random(&self) -> [u8; 16] {
        rand::random::<u128>().to_ne_bytes()
    }
}
