//! Runs one future of the core for one request, whose pool owns and drops it.
//!
//! The future is polled from an event of its own, and from the client's write event:
//! never from inside a filter or an upstream callback, where ending a subrequest would pull the ground away.

mod detached;
mod host;
mod output;

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::pin::Pin;
use std::ptr;
use std::task::Poll;

use mcp_router_core::host::Millis;
use mcp_router_core::{Caller, Visit, wait};
use nginx_sys::*;
use ngx::http::HttpModule;

use self::output::Output;
use crate::Module;
use crate::ffi::{self, DONE, ERROR, Event, OK, guard};
use crate::request::Request;
use crate::zone::Server;

/// The request that a future runs in.
pub(crate) struct Client {
    pub(crate) request: Request,
    /// It lives as long as the request, so a subrequest can send a part of it without a copy.
    pub(crate) body: &'static [u8],
    pub(crate) wake: Event,
    /// nginx is ending the request, and has ended its subrequests' connections.
    pub(crate) is_ending: Cell<bool>,
    deadline: Cell<Option<Millis>>,
    outlives_client: Cell<bool>,
    output: RefCell<Output>,
}

impl Client {
    fn pinned(&self) -> &'static Self {
        // SAFETY: a client exists only inside a task, which stays in its request's pool as long as any subrequest.
        unsafe { &*ptr::from_ref(self) }
    }

    /// From now on, only a failed write shows that the client has left.
    fn stop_watching(&self) {
        self.outlives_client.set(true);
        // SAFETY: the request is live.
        unsafe { (*self.request.as_ptr()).read_event_handler = Some(ngx_http_block_reading) }
    }
}

pub(crate) struct Task {
    /// First, so that it is dropped before what it borrows.
    future: Cell<Option<Pin<ffi::PoolBox<dyn Future<Output = ()>>>>>,
    /// None for a detached task.
    visit: Option<Visit<'static>>,
    host: Server<Client>,
}

impl Task {
    fn new(request: Request, body: &'static [u8], visit: Option<Visit<'static>>) -> Option<&'static Self> {
        let (log, (is_ending, deadline, outlives_client, output)) = (request.log(), Default::default());
        let client =
            Client { request, body, wake: Event::new(log), is_ending, deadline, outlives_client, output };
        // SAFETY: the request is live. Both cleanups run before its pool frees the task, and the second drops it.
        unsafe {
            let ending = ngx_http_cleanup_add(request.as_ptr(), 0).as_mut()?;
            let freeing = ngx_pool_cleanup_add(request.pool().as_ptr(), 0).as_mut()?;
            let host = Server { conf: request.main_conf(), log, client };
            let task = ptr::from_mut(request.pool().keep(Self { future: Cell::new(None), visit, host })?);
            ending.handler = Some(request_is_ending);
            freeing.handler = Some(drop_task);
            (ending.data, freeing.data) = (task.cast(), task.cast());
            *(*request.as_ptr()).ctx.add(Module::module().ctx_index) = task.cast();
            Some(&*task)
        }
    }

    pub(crate) fn for_client(
        request: Request,
        body: &'static [u8],
        visit: Visit<'static>,
    ) -> Option<&'static Self> {
        let task = Self::new(request, body, Some(visit))?;
        task.host.client.wake.bind(woken, ptr::from_ref(task).cast());
        Some(task)
    }

    /// The task for the request's current location.
    pub(crate) fn of(request: Request) -> Option<&'static Self> {
        // SAFETY: only `new` sets this module's context.
        unsafe { (*(*request.as_ptr()).ctx.add(Module::module().ctx_index)).cast::<Self>().as_ref() }
    }

    /// Also after an `error_page`, whose redirect clears every module's context.
    pub(crate) fn last_of(request: Request) -> Option<&'static Self> {
        // SAFETY: the pool is live, and only `new` registers this cleanup.
        Self::of(request).or_else(|| unsafe {
            let mut cleanups =
                std::iter::successors((*request.pool().as_ptr()).cleanup.as_ref(), |cleanup| {
                    cleanup.next.as_ref()
                });
            let is_ours = |handler| ptr::fn_addr_eq(handler, drop_task as unsafe extern "C" fn(*mut c_void));
            cleanups.find(|cleanup| cleanup.handler.is_some_and(is_ours))?.data.cast::<Self>().as_ref()
        })
    }

    pub(crate) fn visit(&self) -> Option<&Visit<'static>> {
        self.visit.as_ref()
    }

    /// Starts answering. Returns what the content handler must.
    pub(crate) fn serve(&'static self, caller: Caller<'static>) -> ngx_int_t {
        let (Some(visit), request) = (&self.visit, self.host.client.request.as_ptr()) else { return ERROR };
        if self.start(|| visit.serve(&self.host, caller)).is_none() {
            return ERROR;
        }
        // SAFETY: the request is live. The task holds a reference to it until `run` finalizes it.
        unsafe {
            (*request).set_count((*request).count() + 1);
            (*request).write_event_handler = Some(client_is_writable);
            (*request).read_event_handler = Some(ngx_http_test_reading);
            // The client may have left during the access checks, when nobody was listening.
            let connection = (*request).connection;
            if (*(*connection).read).pending_eof() != 0 || (*connection).error() != 0 {
                ngx_post_event((*connection).read, &raw mut ngx_posted_events);
            } else if ngx_handle_read_event((*connection).read, 0) != OK {
                self.host.client.output.borrow_mut().fail();
            }
        }
        // All the requests that are ready take this step together, after nginx's own. Its code is then in the
        // processor's cache, and a backend is woken once for several of them.
        self.host.client.wake.post();
        DONE
    }

    /// The future is made in its place, since it is large.
    fn start<F: Future<Output = ()> + 'static>(&self, make: impl FnOnce() -> F) -> Option<()> {
        let future = ffi::PoolBox::write(self.host.client.request.pool().place()?, make());
        self.future.set(Some(ffi::PoolBox::into_pin(ngx::allocator::unsize_box!(future))));
        Some(())
    }

    /// Polls the future once. Ready with false if it panicked.
    fn poll(&'static self) -> Poll<bool> {
        let client = &self.host.client;
        let Some(mut future) = self.future.take() else { return Poll::Pending };
        // SAFETY: an HTTP connection's log has this context. Lines would otherwise name the last subrequest.
        unsafe {
            let log = &mut *(*(*client.request.as_ptr()).connection).log;
            (*log.data.cast::<ngx_http_log_ctx_t>()).current_request = client.request.as_ptr();
            log.action = ptr::null_mut();
        }
        let polled = guard(Poll::Ready(false), || {
            let polled = wait::poll_once(future.as_mut());
            self.future.set(polled.is_pending().then_some(future));
            polled.map(|()| true)
        });
        let gives_up_at = client.output.borrow_mut().check_progress(client.request);
        match client.deadline.take().into_iter().chain(gives_up_at).min() {
            _ if polled.is_ready() => client.wake.cancel(),
            Some(deadline) if deadline <= ffi::now() => client.wake.post_next(),
            Some(deadline) => client.wake.schedule(deadline, false),
            None => {}
        }
        polled
    }

    /// Polls, and ends the request if the future has. The task may be gone after this.
    fn run(&'static self) {
        let client = &self.host.client;
        if client.is_ending.get() {
            return;
        }
        let polled = self.poll();
        let has_failed = client.output.borrow().has_failed();
        let status = match polled {
            Poll::Ready(true) if !has_failed => OK,
            Poll::Pending if !has_failed || client.outlives_client.get() => return,
            _ => ERROR,
        };
        // SAFETY: this gives back the reference that `serve` took. nginx sends what is still buffered.
        unsafe { ngx_http_finalize_request(client.request.as_ptr(), status) }
    }
}

unsafe extern "C" fn woken(event: *mut ngx_event_t) {
    // SAFETY: a task cancels its event when it is dropped. A connection's structure outlives its requests.
    unsafe {
        let task: &'static Task = &*(*event).data.cast();
        let connection = (*task.host.client.request.as_ptr()).connection;
        guard((), || task.run());
        ngx_http_run_posted_requests(connection);
    }
}

unsafe extern "C" fn client_is_writable(raw: *mut ngx_http_request_t) {
    // SAFETY: nginx passes a live request.
    let request = unsafe { Request::new(raw) };
    guard((), || {
        if let Some(task) = Task::of(request) {
            task.host.client.output.borrow_mut().resume(request);
            task.run();
        }
    });
}

unsafe extern "C" fn request_is_ending(task: *mut c_void) {
    // SAFETY: `Task::new` registered this, and the pool is still there.
    unsafe { (*task.cast::<Task>()).host.client.is_ending.set(true) }
}

unsafe extern "C" fn drop_task(task: *mut c_void) {
    let task = task.cast::<Task>();
    // SAFETY: `Task::new` registered this. It runs once, while the pool's memory is still there.
    guard((), || unsafe {
        drop((*task).future.take());
        if let Some(visit) = &(*task).visit {
            visit.conclude(&(*task).host);
        }
        task.drop_in_place();
    });
}
