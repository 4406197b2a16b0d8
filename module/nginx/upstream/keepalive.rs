//! A worker's idle connections to backends and services, for locations that have no `keepalive` of their own.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::rc::Rc;
use std::time::Duration;

use foldhash::HashMap;
use mcp_router_core::host::{Millis, Reuse};
use nginx_sys::*;
use smallvec::SmallVec;
use socket2::SockRef;

use crate::ffi::{self, Event, Log, OK, Wakeable, guard};
use crate::request::Request;

const MAX_IDLE: usize = 128;
/// Past this many, a search's new connection takes the place of the oldest. It counts towards `worker_connections`.
const MAX_IDLE_AFTER_SEARCH: usize = 32;
/// New sessions take turns on this many connections, which an opaque balancer spreads over its replicas.
const SPREAD: usize = 16;
/// As nginx's `keepalive_requests`.
const MAX_REQUESTS: ngx_uint_t = 1000;
/// Addresses come and go with DNS. Past this many groups, the unused ones are forgotten.
const MAX_GROUPS: usize = 1024;

type Connection = NonNull<ngx_connection_t>;

struct Idle {
    connection: Connection,
    /// A copy, so that a search reads no connection.
    number: u64,
    expires: Millis,
}

/// Idle connections that can stand in for each other.
pub(super) struct Group {
    /// The most recently used come last, so the first expires first.
    idle: RefCell<VecDeque<Idle>>,
    /// One for all: a timer of each connection's own would be set and deleted for every request.
    expiry: Event,
    timeout: Millis,
}

type Groups = HashMap<Box<[u8]>, Rc<Group>>;

thread_local! {
    /// Never dropped: at exit, the other timers around a group's may have been freed.
    static GROUPS: ManuallyDrop<RefCell<Groups>> = ManuallyDrop::default();
}

impl Group {
    /// The group for a subrequest's location, peer and TLS server name. `None` where variables choose its
    /// client certificate or its source address, which belong to one caller.
    ///
    /// # Safety
    /// The subrequest's peer has been chosen. `origin` stands for its location.
    pub(super) unsafe fn of(request: Request, origin: usize, timeout: Millis) -> Option<Rc<Self>> {
        let mut key = SmallVec::<[u8; 128]>::from_slice(&origin.to_ne_bytes());
        key.extend_from_slice(&timeout.to_ne_bytes());
        // SAFETY: by the contract.
        unsafe {
            let upstream = (*request.as_ptr()).upstream;
            let conf = &*(*upstream).conf;
            let varies = |value: *mut ngx_http_complex_value_t| {
                value.as_ref().is_some_and(|value| !value.lengths.is_null())
            };
            if varies(conf.ssl_certificate)
                || varies(conf.ssl_certificate_key)
                || conf.local.as_ref().is_some_and(|local| !local.value.is_null())
            {
                return None;
            }
            key.extend_from_slice(ffi::borrow(
                (*upstream).peer.sockaddr.cast(),
                (*upstream).peer.socklen as _,
            ));
            if (*upstream).ssl() != 0 {
                let mut name = (*upstream).ssl_name;
                if !conf.ssl_name.is_null()
                    && ngx_http_complex_value(request.as_ptr(), conf.ssl_name, &mut name) != OK
                {
                    return None;
                }
                key.push(b's');
                key.extend_from_slice(name.as_bytes());
            }
        }
        Some(GROUPS.with(|groups| {
            let mut groups = groups.borrow_mut();
            if let Some(group) = groups.get(&key[..]) {
                return group.clone();
            }
            if groups.len() >= MAX_GROUPS {
                groups.retain(|_, group| Rc::strong_count(group) > 1 || !group.idle.borrow().is_empty());
            }
            let group =
                Rc::new(Self { idle: RefCell::default(), expiry: Event::new(Log::of_cycle()), timeout });
            group.pinned().expiry.bind_to(group.pinned());
            groups.insert(key[..].into(), group.clone());
            group
        }))
    }

    fn pinned(&self) -> &'static Self {
        // SAFETY: a group stays in its `Rc`. Only its event keeps this, and that is cancelled when it is dropped.
        unsafe { &*ptr::from_ref(self) }
    }

    /// Chooses between this group's connections and one that is `offered`, which is kept here if it loses.
    ///
    /// # Safety
    /// `offered` is an idle connection that nobody else has. `log` lives until the connection is kept or closed.
    pub(super) unsafe fn take(
        &self,
        reuse: Reuse<'_>,
        offered: Option<Connection>,
        log: *mut ngx_log_t,
    ) -> Option<Connection> {
        // SAFETY: by the contract. The group's own connections stay open while they are in it.
        unsafe {
            let mut idle = self.idle.borrow_mut();
            let last = idle.len().checked_sub(1);
            let (index, prefers_offered) = match reuse {
                Reuse::Any => (last, true),
                Reuse::Prefer(wanted) => match idle.iter().rposition(|idle| idle.number == wanted) {
                    None => (last, true),
                    found => (found, false),
                },
                Reuse::Avoid(_) | Reuse::Never => (
                    idle.iter().rposition(|idle| reuse.allows(idle.number)),
                    offered.is_some_and(|offered| reuse.allows(offered.as_ref().number as _)),
                ),
                Reuse::Spread => ((idle.len() >= SPREAD).then_some(0), false),
            };
            if offered.is_some() && prefers_offered {
                return offered;
            }
            let chosen = index.and_then(|index| idle.remove(index)).map(|idle| idle.connection);
            drop(idle);
            if let Some(offered) = offered {
                self.keep(offered, Reuse::Any);
            }
            let connection = chosen?.as_ptr();
            ((*connection).data, (*connection).sent) = (ptr::null_mut(), 0);
            (*connection).set_idle(0);
            set_log(connection, log);
            chosen
        }
    }

    /// Keeps a connection that was chosen by `reuse` for a while, or closes it.
    ///
    /// # Safety
    /// Its last response has been read to the end, and nobody else has it.
    pub(super) unsafe fn keep(&self, kept: Connection, reuse: Reuse<'_>) {
        // SAFETY: by the contract. A group that has connections is never forgotten, so `data` stays good.
        unsafe {
            let connection = kept.as_ptr();
            let (read, write) = ((*connection).read, (*connection).write);
            set_log(connection, (*ngx_cycle).log);
            let is_broken = [read, write]
                .iter()
                .any(|&event| (*event).eof() | (*event).error() | (*event).timedout() != 0);
            if is_broken
                || (*connection).requests >= MAX_REQUESTS
                || ffi::is_exiting()
                || ngx_handle_read_event(read, 0) != OK
            {
                return close(connection);
            }
            for event in [read, write].into_iter().filter(|&event| (*event).timer_set() != 0) {
                ngx_del_timer(event);
            }
            (*read).set_delayed(0);
            (*read).handler = Some(idle_connection_is_readable);
            (*write).handler = Some(ngx_http_empty_handler);
            (*connection).data = ptr::from_ref(self).cast_mut().cast();
            // A worker that shuts down closes these by itself.
            (*connection).set_idle(1);

            let mut idle = self.idle.borrow_mut();
            let expires = ffi::now() + self.timeout;
            idle.push_back(Idle { connection: kept, number: (*connection).number as _, expires });
            self.pinned().expiry.schedule(expires, true);
            let limit = if matches!(reuse, Reuse::Never) { MAX_IDLE_AFTER_SEARCH } else { MAX_IDLE };
            if let Some(oldest) = (idle.len() > limit).then(|| idle.pop_front()).flatten() {
                reset(oldest.connection.as_ptr());
            }
            drop(idle);
            if (*read).ready() != 0 {
                idle_connection_is_readable(read);
            }
        }
    }
}

impl Wakeable for Group {
    fn woken(&'static self) {
        let mut idle = self.idle.borrow_mut();
        let expired = idle.partition_point(|idle| idle.expires <= ffi::now());
        // SAFETY: a connection is open, and nobody else has it, while it is in the group.
        idle.drain(..expired).for_each(|idle| unsafe { close(idle.connection.as_ptr()) });
        if let Some(next) = idle.front() {
            self.expiry.schedule(next.expires, true);
        }
    }
}

/// An idle connection has nothing to say: whatever comes closes it.
unsafe extern "C" fn idle_connection_is_readable(event: *mut ngx_event_t) {
    // SAFETY: `keep` installed this for a connection in the group that `data` points to.
    guard((), || unsafe {
        let connection: *mut ngx_connection_t = (*event).data.cast();
        if (*connection).close() == 0 {
            let mut byte = 0u8;
            if recv((*connection).fd, (&raw mut byte).cast(), 1, MSG_PEEK as _) == -1
                && ngx_socket_errno() == NGX_EAGAIN as ngx_err_t
            {
                (*event).set_ready(0);
                if ngx_handle_read_event(event, 0) == OK {
                    return;
                }
            }
        }
        (*(*connection).data.cast::<Group>())
            .idle
            .borrow_mut()
            .retain(|idle| idle.connection.as_ptr() != connection);
        close(connection);
    });
}

/// # Safety
/// The connection is open. `log` lives until this is called again.
unsafe fn set_log(connection: *mut ngx_connection_t, log: *mut ngx_log_t) {
    // SAFETY: by the contract. The upstream module gives each connection a pool.
    unsafe {
        let connection = &mut *connection;
        (connection.log, (*connection.read).log, (*connection.write).log, (*connection.pool).log) =
            (log, log, log, log);
    }
}

/// Closes without TIME_WAIT. Searches for many lost sessions would otherwise use up the local ports.
///
/// # Safety
/// As for [`close`].
unsafe fn reset(connection: *mut ngx_connection_t) {
    // SAFETY: by the contract.
    unsafe {
        _ = SockRef::from(&BorrowedFd::borrow_raw((*connection).fd)).set_linger(Some(Duration::ZERO));
        close(connection);
    }
}

/// # Safety
/// The connection is open, and nobody else has it.
pub(super) unsafe fn close(connection: *mut ngx_connection_t) {
    // SAFETY: by the contract. With these two flags the TLS shutdown ends at once.
    unsafe {
        if let Some(tls) = (*connection).ssl.as_mut() {
            tls.set_no_wait_shutdown(1);
            tls.set_no_send_shutdown(1);
            ngx_ssl_shutdown(connection);
        }
        ngx_destroy_pool((*connection).pool);
        ngx_close_connection(connection);
    }
}
