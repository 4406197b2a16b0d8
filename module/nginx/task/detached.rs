//! Work that a request neither waits for nor takes with it when it ends.
//!
//! A subrequest dies with its main request, and keeps that one's connection from its next request while it
//! lives. So such work gets a main request of its own, on a connection without a socket.

use std::ptr;

use nginx_sys::*;

use super::{Client, Task};
use crate::ffi::{self, Log, OK, Pool, guard};
use crate::request::{self, Request};
use crate::variables;
use crate::zone::Server;

/// How often a finished task looks whether a subrequest that it couldn't abandon has ended.
const RECHECK: u64 = 100;

pub(super) fn spawn(origin: Request, job: impl AsyncFnOnce(&Server<Client>) + 'static) {
    // SAFETY: `origin` is live, or at the start of freeing its pool. What was created is closed exactly once.
    let task = unsafe {
        create_request(origin).and_then(|request| {
            let task = copy_identity(origin, request).and_then(|()| Task::new(request, &[], None));
            let task = task.filter(|task| task.start(|| job(&task.host)).is_some());
            task.or_else(|| {
                close(request);
                None
            })
        })
    };
    let Some(task) = task else {
        return Log::of_cycle().write(NGX_LOG_ALERT, format_args!("no memory for background work"));
    };
    task.host.client.wake.bind(woken, ptr::from_ref(task).cast());
    task.host.client.wake.post();
}

/// All that a request needs around it, in one piece.
struct Surroundings {
    connection: ngx_connection_t,
    read: ngx_event_t,
    write: ngx_event_t,
    log: ngx_log_t,
    log_context: ngx_http_log_ctx_t,
    http: ngx_http_connection_t,
}

/// # Safety
/// `origin` and its connection can be read.
unsafe fn create_request(origin: Request) -> Option<Request> {
    // SAFETY: by the contract. The new connection points only to its own pool and to the configuration.
    unsafe {
        // On a wildcard address, only the socket can tell.
        ngx_connection_local_sockaddr((*origin.as_ptr()).connection, ptr::null_mut(), 0);
        let (origin, model) = (&*origin.as_ptr(), &*(*origin.as_ptr()).connection);
        let pool = Pool::new(ptr::NonNull::new(ngx_create_pool(2048, (*ngx_cycle).log))?.as_ptr());
        let create = || {
            let all = pool.zeroed::<Surroundings>(1)?;
            let (connection, log) = (&raw mut (*all).connection, &raw mut (*all).log);
            (*all).log = ngx_log_t {
                data: (&raw mut (*all).log_context).cast(),
                action: ptr::null_mut(),
                ..*model.log
            };
            (*all).log_context.connection = connection;
            (*all).http.addr_conf = (*origin.http_connection).addr_conf;
            (*all).http.conf_ctx = (**origin
                .srv_conf
                .add(ngx_http_core_module.ctx_index)
                .cast::<*mut ngx_http_core_srv_conf_t>())
            .ctx;
            for event in [&raw mut (*all).read, &raw mut (*all).write] {
                ((*event).data, (*event).log) = (connection.cast(), log);
                // This keeps the upstream module from adding them to the event loop.
                (*event).set_active(1);
                (*event).set_ready(1);
            }
            let address = |address: *mut sockaddr, length: socklen_t| {
                pool.copy::<u8>(ffi::borrow(address.cast(), length as _)).map(<[u8]>::as_mut_ptr)
            };
            let new = &mut *connection;
            (new.fd, new.number, new.listening, new.pool, new.log) =
                (-1, model.number, model.listening, pool.as_ptr(), log);
            (new.read, new.write, new.data) =
                (&raw mut (*all).read, &raw mut (*all).write, (&raw mut (*all).http).cast());
            (new.sockaddr, new.socklen) = (address(model.sockaddr, model.socklen)?.cast(), model.socklen);
            (new.local_sockaddr, new.local_socklen) =
                (address(model.local_sockaddr, model.local_socklen)?.cast(), model.local_socklen);
            new.addr_text = pool.string(model.addr_text.as_bytes())?;
            new.set_tcp_nodelay(ngx_connection_tcp_nodelay_e_NGX_TCP_NODELAY_DISABLED);

            let request = ngx_http_create_request(connection).as_mut()?;
            (*connection).data = ptr::from_mut(request).cast();
            request.loc_conf = origin.loc_conf;
            request.write_event_handler = Some(ngx_http_request_empty_handler);
            // nginx neither frees a blocked request, nor logs a logged one.
            request.set_blocked(1);
            request.set_logged(1);
            Some(Request::new(request))
        };
        create().or_else(|| {
            ngx_destroy_pool(pool.as_ptr());
            None
        })
    }
}

/// Gives the new request what a backend's location is likely to read of the old one.
///
/// # Safety
/// Both can be read, and nothing else uses `request`.
unsafe fn copy_identity(origin: Request, request: Request) -> Option<()> {
    // SAFETY: by the contract.
    unsafe {
        let (old, new, pool) =
            (&(*origin.as_ptr()).headers_in, &raw mut (*request.as_ptr()).headers_in, request.pool());
        (*new).server = pool.string(old.server.as_bytes())?;
        if let Some(host) = old.host.as_ref() {
            (*new).host =
                pool.keep(request::header(b"Host", b"host", pool.string(host.value.as_bytes())?))?;
        }
        (*request.as_ptr()).unparsed_uri = pool.string((*origin.as_ptr()).unparsed_uri.as_bytes())?;
        (ngx_list_init(&raw mut (*new).headers, pool.as_ptr(), 1, size_of::<ngx_table_elt_t>()) == OK)
            .then_some(())?;
    }
    variables::inherit(origin, request)
}

/// # Safety
/// `create_request` made the request, and nothing uses it after this.
unsafe fn close(request: Request) {
    // SAFETY: by the contract.
    unsafe {
        let pool = (*(*request.as_ptr()).connection).pool;
        ngx_http_free_request(request.as_ptr(), 0);
        ngx_destroy_pool(pool);
    }
}

unsafe extern "C" fn woken(event: *mut ngx_event_t) {
    // SAFETY: a task cancels its event when it is dropped, and only this function frees a detached one.
    guard((), || unsafe {
        let task: &'static Task = &*(*event).data.cast();
        let (client, raw) = (&task.host.client, task.host.client.request.as_ptr());
        if !client.is_ending.get() {
            _ = task.poll();
            ngx_http_run_posted_requests((*raw).connection);
        }
        let future = task.future.take();
        if client.is_ending.get() || future.is_none() && (*raw).count() == 1 {
            drop(future);
            close(client.request);
        } else if future.is_some() {
            task.future.set(future);
        } else {
            client.wake.schedule(ffi::now() + RECHECK, false);
        }
    });
}
