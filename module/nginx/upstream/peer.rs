//! Stands between a subrequest and nginx's balancer: pins it to its replica, and finds it an idle connection.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr;
use std::rc::Rc;

use mcp_router_core::host::{Millis, Outgoing, Reuse};
use nginx_sys::*;

use super::keepalive::{self, Group};
use super::pin::{self, Pin};
use crate::ffi::{DONE, ERROR, OK, Pool, guard};
use crate::request::Request;
use crate::subrequest::State;

const DEFAULT_KEEPALIVE: Millis = 1500;
const NGINX_CONNECT_TIMEOUT: ngx_msec_t = 60_000;
/// A host that is gone has to be given up before a list's deadline or the client's. Not for TLS: the same timer
/// covers its handshake, which a replica that is only busy can hold up.
const CONNECT_TIMEOUT_AMONG_PEERS: ngx_msec_t = 5000;

/// Where a subrequest's peers come from.
#[derive(Clone, Copy)]
pub(super) enum Source {
    /// An `upstream{}`, or the one that nginx makes for a literal `proxy_pass`.
    Block(*mut ngx_http_upstream_srv_conf_t),
    Addresses(*mut ngx_http_upstream_resolved_t),
}

/// The balancer's own callbacks.
#[derive(Clone, Copy, Default)]
struct Balancer {
    get: ngx_event_get_peer_pt,
    free: ngx_event_free_peer_pt,
    set_session: ngx_event_set_peer_session_pt,
    save_session: ngx_event_save_peer_session_pt,
}

pub(super) struct Peers {
    pub(super) source: Cell<Source>,
    wanted: Option<&'static [u8]>,
    reuse: Reuse<'static>,
    keepalive: Millis,
    /// The location's own upstream configuration, which stands for all its TLS and socket settings.
    origin: Cell<usize>,
    balancer: Cell<Balancer>,
    /// Holds for the first attempt. If that can't connect, the balancer chooses.
    pin: Cell<Option<Pin>>,
    /// Held from `get` to `free`, which nginx calls in pairs.
    group: Cell<Option<Rc<Group>>>,
    replica: Cell<&'static [u8]>,
    pub(super) connection: Cell<u64>,
    pub(super) timed_out: Cell<bool>,
}

impl Peers {
    pub(super) fn new(pool: Pool, outgoing: &Outgoing<'_>, keepalive: Option<Millis>) -> Option<Self> {
        let reuse = match outgoing.reuse {
            Reuse::Avoid(tried) => Reuse::Avoid(pool.copy(tried)?),
            Reuse::Prefer(connection) => Reuse::Prefer(connection),
            Reuse::Spread => Reuse::Spread,
            Reuse::Never => Reuse::Never,
            Reuse::Any => Reuse::Any,
        };
        let wanted = match outgoing.replica {
            Some(replica) => Some(&*pool.join(&[replica.as_bytes()])?),
            None => None,
        };
        let (origin, balancer, pin, group, replica, connection, timed_out) = Default::default();
        let (source, keepalive) =
            (Cell::new(Source::Block(ptr::null_mut())), keepalive.unwrap_or(DEFAULT_KEEPALIVE));
        Some(Self {
            source,
            wanted,
            reuse,
            keepalive,
            origin,
            balancer,
            pin,
            group,
            replica,
            connection,
            timed_out,
        })
    }

    pub(super) fn set_origin(&self, conf: *const ngx_http_upstream_conf_t) {
        self.origin.set(conf.addr());
    }

    pub(super) fn is_pinned(&self) -> bool {
        self.wanted.is_some()
    }

    pub(super) fn replica(&self) -> &str {
        str::from_utf8(self.replica.get()).unwrap_or_default()
    }

    /// The subrequest and its state, from a callback's argument.
    ///
    /// # Safety
    /// `peer` is that of an upstream which [`init`] has prepared.
    unsafe fn of(peer: *mut ngx_peer_connection_t) -> Option<(Request, &'static Self)> {
        // SAFETY: `peer` is a field of the upstream, and the proxy module makes the request its filter's context.
        unsafe {
            let upstream =
                peer.byte_sub(std::mem::offset_of!(ngx_http_upstream_t, peer)).cast::<ngx_http_upstream_t>();
            let request = Request::new((*upstream).input_filter_ctx.cast());
            Some((request, &State::of(request)?.steering.peers))
        }
    }
}

/// Initialises the real balancer, and puts our callbacks in front of it.
pub(super) unsafe extern "C" fn init(
    raw: *mut ngx_http_request_t,
    _: *mut ngx_http_upstream_srv_conf_t,
) -> ngx_int_t {
    // SAFETY: `resolve::connect` installed this for a live subrequest of ours, and set its source. Its
    // configuration is a copy.
    guard(ERROR, || unsafe {
        let (request, upstream) = (Request::new(raw), (*raw).upstream);
        let Some(peers) = State::of(request).map(|state| &state.steering.peers) else { return ERROR };
        let source = peers.source.get();
        let search = peers.wanted.and_then(|wanted| pin::Search::prepare(request, source, wanted));
        let (block, status) = match source {
            Source::Block(block) => (block, (*block).peer.init.map_or(ERROR, |init| init(raw, block))),
            Source::Addresses(url) => (ptr::null_mut(), ngx_http_upstream_create_round_robin_peer(raw, url)),
        };
        (*upstream).upstream = block;
        if status != OK {
            return status;
        }
        peers.pin.set(search.and_then(|search| search.find(request.pool())));
        let (is_plain, peer) = ((*upstream).ssl() == 0, &mut (*upstream).peer);
        let timeout = &mut (*(*upstream).conf).connect_timeout;
        if peer.tries > 1 && *timeout == NGINX_CONNECT_TIMEOUT && is_plain {
            *timeout = CONNECT_TIMEOUT_AMONG_PEERS;
        }
        peers.balancer.set(Balancer {
            get: peer.get.replace(get),
            free: peer.free.replace(free),
            set_session: peer.set_session,
            save_session: peer.save_session,
        });
        OK
    })
}

unsafe extern "C" fn get(peer: *mut ngx_peer_connection_t, data: *mut c_void) -> ngx_int_t {
    // SAFETY: `init` installed this, and left the balancer its own `data`.
    guard(ERROR, || unsafe {
        let Some((request, peers)) = Peers::of(peer) else { return ERROR };
        let balancer = peers.balancer.get();
        let mut status = if let Some(Pin::Direct { address, length, name }) = peers.pin.get() {
            ((*peer).sockaddr, (*peer).socklen, (*peer).name) = (address, length, name);
            (*peer).set_session = Some(no_session_to_set);
            (*peer).save_session = Some(no_session_to_save);
            OK
        } else {
            ((*peer).set_session, (*peer).save_session) = (balancer.set_session, balancer.save_session);
            balancer.get.map_or(ERROR, |get| get(peer, data))
        };
        if status != OK && status != DONE {
            return status;
        }
        peers.replica.set(request.pool().join(&[(*(*peer).name).as_bytes()]).unwrap_or_default());
        let group = Group::of(request, peers.origin.get(), peers.keepalive).filter(|_| peers.keepalive > 0);
        // A group can keep an offer that the request doesn't want.
        let is_unwanted = || group.is_none() && !peers.reuse.allows((*(*peer).connection).number as _);
        if status == DONE && (verifies_tls(request) || is_unwanted()) {
            keepalive::close(std::mem::take(&mut (*peer).connection));
            (*peer).set_cached(0);
            status = OK;
        }
        let Some(group) = group else { return status };
        // With NGX_DONE, the upstream's own `keepalive` has offered a connection.
        let offered = ptr::NonNull::new((*peer).connection).filter(|_| status == DONE);
        let chosen = group.take(peers.reuse, offered, (*peer).log);
        peers.group.set(Some(group));
        (*peer).connection = chosen.map_or(ptr::null_mut(), ptr::NonNull::as_ptr);
        (*peer).set_cached(chosen.is_some().into());
        if chosen.is_some() { DONE } else { OK }
    })
}

unsafe extern "C" fn free(peer: *mut ngx_peer_connection_t, data: *mut c_void, outcome: ngx_uint_t) {
    // SAFETY: as for `get`. nginx closes the connection unless it is taken out of `peer`.
    guard((), || unsafe {
        let Some((request, peers)) = Peers::of(peer) else { return };
        if let Some(connection) = (*peer).connection.as_ref() {
            peers.connection.set(connection.number as _);
            peers.timed_out.set((*connection.read).timedout() != 0 || (*connection.write).timedout() != 0);
        }
        let pin = peers.pin.take();
        if let Some(Pin::Balanced(others)) = pin {
            others.allow();
        }
        let release = || {
            if let Some(free) = peers.balancer.get().free.filter(|_| !matches!(pin, Some(Pin::Direct { .. })))
            {
                free(peer, data, outcome);
            }
        };
        let keep = || {
            let upstream = &*(*request.as_ptr()).upstream;
            let is_clean = outcome & NGX_PEER_FAILED as ngx_uint_t == 0
                && upstream.keepalive() != 0
                && upstream.request_body_sent() != 0;
            if let (true, Some(group), Some(connection)) =
                (is_clean, peers.group.take(), ptr::NonNull::new((*peer).connection))
            {
                (*peer).connection = ptr::null_mut();
                group.keep(connection, peers.reuse);
            }
        };
        // Whichever comes first gets the connection: we, or an upstream's own `keepalive`.
        if verifies_tls(request) {
            keep();
            release();
        } else {
            release();
            keep();
        }
    });
}

/// Such a request takes no connection from an upstream's own `keepalive`, which all locations share, whatever
/// each of them verified.
///
/// # Safety
/// The subrequest has an upstream.
unsafe fn verifies_tls(request: Request) -> bool {
    // SAFETY: by the contract.
    unsafe {
        let upstream = &*(*request.as_ptr()).upstream;
        upstream.ssl() != 0 && (*upstream.conf).ssl_verify == 1
    }
}

/// The balancer keeps TLS sessions for the peer that it chose, and has chosen none.
unsafe extern "C" fn no_session_to_set(_: *mut ngx_peer_connection_t, _: *mut c_void) -> ngx_int_t {
    OK
}

unsafe extern "C" fn no_session_to_save(_: *mut ngx_peer_connection_t, _: *mut c_void) {}
