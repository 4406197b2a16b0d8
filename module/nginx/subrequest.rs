//! The core's exchanges, as background subrequests whose responses come to the module and never to the client.

pub(crate) mod capture;
mod prepare;

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::ptr;
use std::task::Poll;

use mcp_router_core::config::Location;
use mcp_router_core::host::{Exchange, Failure, Outgoing};
use nginx_sys::*;

use crate::ffi::{self, OK, guard};
use crate::request::Request;
use crate::task::Client;
use crate::upstream::Steering;

/// What a subrequest and the future that waits for it share. It is in the request's pool, and owns no other
/// memory once its [`Subrequest`] has been dropped.
pub(crate) struct State {
    pub(crate) client: &'static Client,
    pub(crate) steering: Steering,
    request: Cell<*mut ngx_http_request_t>,
    status: Cell<Option<u16>>,
    inbox: RefCell<Vec<u8>>,
    /// The inbox was full, so the upstream module holds data back.
    is_paused: Cell<bool>,
    /// Data comes faster than it leaves, so the worker's other requests get a turn before each further part.
    has_paused: Cell<bool>,
    /// Lets the subrequest run on without a further allocation.
    resumption: Cell<ngx_http_posted_request_t>,
    has_whole_body: Cell<bool>,
    end: Cell<Option<Result<(), Failure>>>,
    is_abandoned: Cell<bool>,
}

impl State {
    /// The state of a subrequest of ours. Unlike a module's context, the callback survives an internal redirect.
    pub(crate) fn of(request: Request) -> Option<&'static Self> {
        // SAFETY: only `prepare` pairs `finished` with its data, a state in the request's pool.
        unsafe {
            let callback = (*request.as_ptr()).post_subrequest.as_ref()?;
            let is_ours = ptr::fn_addr_eq(callback.handler?, finished as unsafe extern "C" fn(_, _, _) -> _);
            is_ours.then(|| &*callback.data.cast())
        }
    }

    pub(crate) fn is_abandoned(&self) -> bool {
        self.is_abandoned.get()
    }

    /// The first ending stands.
    pub(crate) fn conclude(&self, end: Result<(), Failure>) {
        self.end.update(|earlier| earlier.or(Some(end)));
        self.wake();
    }

    fn wake(&self) {
        match (self.is_abandoned.get(), self.has_paused.get()) {
            (true, _) => {}
            (false, true) => self.client.wake.post_next(),
            (false, false) => self.client.wake.post(),
        }
    }

    fn upstream(&self) -> Option<&ngx_http_upstream_t> {
        // SAFETY: the subrequest and its upstream are in the pool. Callers only read, and call nothing meanwhile.
        unsafe { self.request.get().as_ref()?.upstream.as_ref() }
    }

    /// How a subrequest ended that nginx finalized with `code`.
    fn ending(&self, code: ngx_int_t) -> Result<(), Failure> {
        let Some(upstream) = self.upstream() else {
            // The location answered by itself, as with `return`.
            self.status.update(|status| status.or(code.try_into().ok().filter(|status| *status >= 200)));
            return self.status.get().filter(|_| code >= OK).map(drop).ok_or(Failure::NotProxied);
        };
        // SAFETY: the state, if there is one yet, is in the pool.
        let heard_nothing = unsafe { upstream.state.as_ref() }.is_none_or(|state| state.bytes_received == 0);
        // A truncated response is finalized with NGX_OK too, but has no last buffer.
        if self.has_whole_body.get() {
            Ok(())
        } else if upstream.request_sent() == 0 {
            Err(Failure::Unreachable)
        } else if self.steering.timed_out() {
            Err(Failure::TimedOut)
        } else if upstream.peer.cached() != 0 && heard_nothing {
            Err(Failure::Stale)
        } else {
            Err(Failure::Broken)
        }
    }
}

/// nginx's callback for a subrequest's end.
unsafe extern "C" fn finished(_: *mut ngx_http_request_t, state: *mut c_void, code: ngx_int_t) -> ngx_int_t {
    // SAFETY: `prepare` paired this callback with a state in the request's pool.
    let state: &State = unsafe { &*state.cast() };
    guard((), || state.conclude(state.ending(code)));
    // Any other code would bring an error page, or end the client's request.
    OK
}

/// `None` if there was no memory for it.
pub(crate) struct Subrequest(Option<&'static State>);

impl Subrequest {
    pub(crate) fn send(client: &'static Client, outgoing: &Outgoing<'_>) -> Self {
        Self(prepare::fresh(client, outgoing))
    }

    pub(crate) fn reauthorize(client: &'static Client, issuer: &Location, upstream_url: &str) -> Self {
        Self(prepare::repeated(client, issuer, upstream_url))
    }
}

impl Exchange for Subrequest {
    fn poll_status(&mut self) -> Poll<Result<u16, Failure>> {
        let Some(state) = self.0 else { return Poll::Ready(Err(Failure::Unreachable)) };
        match (state.status.get(), state.end.get()) {
            (Some(status), _) => Poll::Ready(Ok(status)),
            (None, Some(end)) => Poll::Ready(Err(end.err().unwrap_or(Failure::Broken))),
            (None, None) => Poll::Pending,
        }
    }

    fn headers(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        // SAFETY: the proxy module's parser filled the list, in the request's pool.
        self.0
            .and_then(State::upstream)
            .into_iter()
            .flat_map(|upstream| unsafe { ffi::headers(&upstream.headers_in.headers) })
    }

    fn replica(&self) -> &str {
        self.0.map_or("", |state| state.steering.replica())
    }

    fn connection(&self) -> u64 {
        let Some(state) = self.0 else { return 0 };
        // SAFETY: the upstream points to a connection only while that is open.
        let open = state.upstream().and_then(|upstream| unsafe { upstream.peer.connection.as_ref() });
        open.map_or(state.steering.connection(), |connection| connection.number as _)
    }

    fn poll_body(&mut self) -> Poll<Result<Option<Vec<u8>>, Failure>> {
        let Some(state) = self.0 else { return Poll::Ready(Err(Failure::Unreachable)) };
        let inbox = state.inbox.take();
        match state.end.get() {
            _ if !inbox.is_empty() => Poll::Ready(Ok(Some(inbox))),
            Some(end) => Poll::Ready(end.map(|()| None)),
            None => {
                if state.is_paused.replace(false) {
                    // SAFETY: the subrequest is running. Its last resumption is over, or it couldn't have paused again.
                    unsafe { ngx_http_post_request(state.request.get(), state.resumption.as_ptr()) };
                }
                Poll::Pending
            }
        }
    }
}

impl Drop for Subrequest {
    fn drop(&mut self) {
        let Some(state) = self.0 else { return };
        state.is_abandoned.set(true);
        state.inbox.take();
        let request = state.request.get();
        let was_resolving = state.steering.stop_resolving();
        if state.client.is_ending.get() {
            return;
        }
        // SAFETY: the subrequest is in the pool. The task that drops this is never polled from inside an upstream
        // callback, and holds a reference that keeps the main request alive.
        unsafe {
            let Some(upstream) = (*request).upstream.as_mut().map(ptr::from_mut) else { return };
            if let Some(close) = (*upstream).cleanup.as_ref().copied().flatten() {
                close(request.cast());
                // A resumption may still be posted.
                (*request).write_event_handler = Some(ngx_http_request_empty_handler);
            } else if was_resolving {
                ngx_http_finalize_request(request, ffi::DONE);
            }
            // The large things that a subrequest leaves in the pool, where retries and long streams pile them up.
            let copies =
                ffi::buffers((*(*request).request_body).bufs).filter(|buffer| buffer.temporary() != 0);
            for start in copies
                .map(|buffer| buffer.start)
                .chain([(*upstream).buffer.start])
                .filter(|start| !start.is_null())
            {
                ngx_pfree((*request).pool, start.cast());
            }
        }
    }
}
