//! Steers nginx's proxy module for the router's own subrequests, with no change to their locations.
//!
//! The proxy module's handler sets an upstream up and starts it in one go. `ngx_http_upstream_init_request`
//! returns at once while `r->aio` is set, though, and that opens a gap between the two. In the gap the request
//! gets a configuration and callbacks of ours, and is then started for real. nginx doesn't document that early
//! return: if it ever goes, the request fails closed.

mod keepalive;
mod peer;
mod pin;
mod resolve;

use std::cell::Cell;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::time::Duration;

use mcp_router_core::headers;
use mcp_router_core::host::{Failure, Outgoing};
use nginx_sys::*;
use socket2::{SockRef, TcpKeepalive};

use self::peer::Peers;
use crate::conf::neighbours::Location;
use crate::ffi::{self, DECLINED, DONE, ERROR, OK, Pool, guard};
use crate::request::Request;
use crate::subrequest::State;

/// A listening stream is ended by the router, and a dead peer is found by TCP keepalive.
const LISTENING_TIMEOUT: ngx_msec_t = 24 * 3600 * 1000;
/// The system's own starts after two hours. A NAT forgets a quiet connection within minutes.
const LISTENING_PROBES: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10));

pub(crate) struct Steering {
    imposed: &'static [u8],
    confidential: bool,
    listening: bool,
    /// The proxy module's handler, if the location has `proxy_pass`.
    proxy_handler: ngx_http_handler_pt,
    create_request: Cell<ngx_http_handler_pt>,
    resolving: Cell<*mut ngx_resolver_ctx_t>,
    peers: Peers,
}

impl Steering {
    pub(crate) fn new(pool: Pool, outgoing: &Outgoing<'_>, location: &Location) -> Option<Self> {
        Some(Self {
            imposed: pool.join(&[outgoing.imposed.as_bytes()])?,
            confidential: outgoing.confidential || location.proxy.is_some_and(|proxy| proxy.sets_secret),
            listening: outgoing.listening,
            proxy_handler: location.proxy.and_then(|proxy| proxy.handler),
            create_request: Cell::new(None),
            resolving: Cell::new(ptr::null_mut()),
            peers: Peers::new(pool, outgoing, location.conf.keepalive_timeout)?,
        })
    }

    pub(crate) fn replica(&self) -> &str {
        self.peers.replica()
    }

    /// The number of the connection that was last let go of.
    pub(crate) fn connection(&self) -> u64 {
        self.peers.connection.get()
    }

    pub(crate) fn timed_out(&self) -> bool {
        self.peers.timed_out.get()
    }

    /// nginx's own `socket_keepalive` is not enough: it leaves a reused connection as it is.
    pub(crate) fn response_has_begun(&self, upstream: &ngx_http_upstream_t) {
        // SAFETY: an upstream's connection is open, or null.
        if let Some(connection) = unsafe { upstream.peer.connection.as_ref() }.filter(|_| self.listening) {
            // SAFETY: as above.
            let socket = unsafe { BorrowedFd::borrow_raw(connection.fd) };
            _ = SockRef::from(&socket).set_tcp_keepalive(&LISTENING_PROBES);
        }
    }
}

/// The precontent handler.
pub(crate) unsafe extern "C" fn intercept(raw: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: nginx passes a live request.
    unsafe {
        let Some(state) = State::of(Request::new(raw)) else { return DECLINED };
        let handlers = (*raw).content_handler.zip(state.steering.proxy_handler);
        if state.is_abandoned() {
            ERROR
        } else if handlers.is_some_and(|(current, proxy)| ptr::fn_addr_eq(current, proxy)) {
            (*raw).content_handler = Some(proxy);
            DECLINED
        } else if state.steering.imposed.is_empty() {
            // A service may be something else than a proxy. A backend may not.
            DECLINED
        } else {
            ERROR
        }
    }
}

unsafe extern "C" fn proxy(raw: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: `intercept` installed this for a live subrequest of ours. Where the proxy module's handler returns
    // NGX_DONE it has taken a reference, so that the subrequest is finalized once more than it is here.
    guard(ERROR, || unsafe {
        let Some(state) = State::of(Request::new(raw)) else { return ERROR };
        // Subrequests that were created together have all counted on the same room.
        let Some(()) = Request::new(raw).pool().make_room() else { return ERROR };
        (*raw).set_aio(1);
        let status = state.steering.proxy_handler.map_or(ERROR, |handler| handler(raw));
        (*raw).set_aio(0);
        if status != DONE {
            return status;
        }
        let upstream = (*raw).upstream;
        if !(*upstream).request_bufs.is_null() || !(*raw).upstream_states.is_null() {
            state.conclude(Err(Failure::NotProxied));
            if let Some(close) = (*upstream).cleanup.as_ref().copied().flatten() {
                close(raw.cast());
            }
        } else if let Err(failure) = steer(state, Request::new(raw)) {
            state.conclude(Err(failure));
            ngx_http_finalize_request(raw, ERROR);
        }
        DONE
    })
}

/// # Safety
/// The subrequest's upstream has been set up, and not started.
unsafe fn steer(state: &'static State, request: Request) -> Result<(), Failure> {
    // SAFETY: by the contract. The copy of the configuration is in the request's pool.
    unsafe {
        let (steering, upstream) = (&state.steering, &mut *(*request.as_ptr()).upstream);
        if steering.confidential && upstream.ssl() != 0 && (*upstream.conf).ssl_verify != 1 {
            return Err(Failure::UnverifiedTls);
        }
        steering.peers.set_origin(upstream.conf);
        let conf = request.pool().keep(*upstream.conf).ok_or(Failure::Unreachable)?;
        // A backend can't make nginx serve another location, buffer, cache or replace its response.
        conf.ignore_headers |=
            (NGX_HTTP_UPSTREAM_IGN_XA_REDIRECT | NGX_HTTP_UPSTREAM_IGN_XA_BUFFERING) as ngx_uint_t;
        conf.intercept_errors = 0;
        conf.set_store(0);
        #[cfg(ngx_feature = "http_cache")]
        conf.set_cache(0);
        // Without `non_idempotent`, nginx tries another peer for a POST only if none of it was sent.
        conf.next_upstream = (NGX_HTTP_UPSTREAM_FT_ERROR | NGX_HTTP_UPSTREAM_FT_TIMEOUT) as _;
        // Nor may a session's GET or DELETE stray to another replica. The request line has `method_name`.
        if steering.peers.is_pinned() {
            (*request.as_ptr()).method = NGX_HTTP_POST as _;
        }
        // TLS sessions are kept for a peer, and another location may have verified it differently or not at all.
        if conf.ssl_verify == 1 {
            conf.ssl_session_reuse = 0;
        }
        // The task watches the client.
        conf.ignore_client_abort = 1;
        if steering.listening {
            (conf.read_timeout, conf.socket_keepalive) = (LISTENING_TIMEOUT, 1);
        }
        upstream.conf = conf;
        upstream.set_buffering(0);
        (upstream.rewrite_redirect, upstream.rewrite_cookie) = (None, None);
        steering.create_request.set(upstream.create_request.replace(create_request));
        resolve::start(state, request)
    }
}

/// Lets the proxy module write the request, and then imposes our headers on it.
unsafe extern "C" fn create_request(raw: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: `steer` installed this for a live subrequest of ours. The proxy module puts the head into the first
    // buffer, and the new one is in the same pool.
    guard(ERROR, || unsafe {
        let request = Request::new(raw);
        let Some(state) = State::of(request) else { return ERROR };
        if state.steering.create_request.get().is_none_or(|create| create(raw) != OK) {
            return ERROR;
        }
        let buffer = &mut *(*(*(*raw).upstream).request_bufs).buf;
        let (head, imposed) = (ffi::unread(buffer), state.steering.imposed);
        // Lines only go, so the two together have room for the result.
        let Some(finished) = request.pool().join(&[head, imposed]) else { return ERROR };
        let Some(length) = headers::impose(head, imposed, finished) else {
            state.conclude(Err(Failure::NotProxied));
            return ERROR;
        };
        let range = finished[..length].as_mut_ptr_range();
        (buffer.start, buffer.pos, buffer.last, buffer.end) =
            (range.start, range.start, range.end, range.end);
        OK
    })
}
