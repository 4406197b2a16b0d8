//! Finds a session's replica among a backend's own peers. An address that is not among them is never used.

use std::ptr;

use nginx_sys::*;

use super::peer::Source;
use crate::ffi::{self, Pool};
use crate::request::Request;

#[derive(Clone, Copy)]
pub(super) enum Pin {
    /// The balancer has only this peer left to choose, and keeps count of it as usual.
    Balanced(Others),
    /// Past the balancer: it chooses by hash, or the peer is a backup or has failed lately. One timeout must not
    /// cost all of a live replica's sessions their state.
    Direct { address: *mut sockaddr, length: socklen_t, name: *mut ngx_str_t },
}

/// The peers that are marked as tried, so that the balancer passes over them.
#[derive(Clone, Copy)]
pub(super) struct Others {
    tried: *mut usize,
    count: usize,
    pinned: usize,
}

impl Others {
    fn mark(self, are_tried: bool) {
        for index in (0..self.count).filter(|&index| index != self.pinned) {
            let bit = 1 << (index % usize::BITS as usize);
            // SAFETY: the balancer's bitmap has a bit for each peer, and is in the request's pool.
            let word = unsafe { &mut *self.tried.add(index / usize::BITS as usize) };
            *word = if are_tried { *word | bit } else { *word & !bit };
        }
    }

    pub(super) fn allow(self) {
        self.mark(false);
    }
}

pub(super) struct Search {
    wanted: &'static [u8],
    /// The block's list, if the source is one.
    listed: *mut ngx_http_upstream_rr_peers_t,
    /// Round robin and `least_conn` fill this in. The other balancers bring their own.
    round_robin: *mut ngx_http_upstream_rr_peer_data_t,
}

impl Search {
    /// # Safety
    /// The subrequest's balancer is about to be initialised from `source`.
    pub(super) unsafe fn prepare(request: Request, source: Source, wanted: &'static [u8]) -> Option<Self> {
        // SAFETY: by the contract. nginx's own balancers, which all take `max_conns`, keep round robin's list. A
        // third party's may not, and is treated as an opaque balancer.
        unsafe {
            let listed: *mut ngx_http_upstream_rr_peers_t = match source {
                Source::Addresses(_) => ptr::null_mut(),
                Source::Block(block)
                    if (*block).peer.init_upstream.is_none()
                        || (*block).flags as u32 & NGX_HTTP_UPSTREAM_MAX_CONNS != 0 =>
                {
                    (*block).peer.data.cast()
                }
                Source::Block(_) => return None,
            };
            if listed.as_ref().is_some_and(|peers| peers.single() != 0) {
                return None;
            }
            let round_robin = request.pool().zeroed(1)?;
            (*(*request.as_ptr()).upstream).peer.data = round_robin as *mut _;
            Some(Self { wanted, listed, round_robin })
        }
    }

    /// # Safety
    /// The balancer has been initialised, and not yet asked.
    pub(super) unsafe fn find(self, pool: Pool) -> Option<Pin> {
        // SAFETY: by the contract. A list in shared memory is read under its lock, and nothing of it is kept.
        unsafe {
            let round_robin = &*self.round_robin;
            let primary = if round_robin.peers.is_null() { self.listed } else { round_robin.peers };
            let lists = std::iter::successors(ptr::NonNull::new(primary), |list| {
                ptr::NonNull::new(list.as_ref().next)
            });
            lists.map(ptr::NonNull::as_ptr).find_map(|list| {
                let _lock = ReadLock::new(list);
                let peers = std::iter::successors((*list).peer.as_ref(), |peer| peer.next.as_ref());
                let (pinned, peer) = peers
                    .enumerate()
                    .find(|(_, peer)| peer.name.as_bytes() == self.wanted && peer.down == 0)?;
                // At its limit, the balancer would pass the request to a backup.
                let is_certain = peer.fails == 0 && (peer.max_conns == 0 || (*list).next.is_null());
                if list == round_robin.peers && is_certain && is_current(round_robin) {
                    let others = Others { tried: round_robin.tried, count: (*list).number, pinned };
                    others.mark(true);
                    return Some(Pin::Balanced(others));
                }
                let address = pool
                    .copy::<u8>(ffi::borrow(peer.sockaddr.cast(), peer.socklen as _))?
                    .as_mut_ptr()
                    .cast();
                Some(Pin::Direct {
                    address,
                    length: peer.socklen,
                    name: pool.keep(ffi::to_ngx(self.wanted))?,
                })
            })
        }
    }
}

/// Whether the list still has the length that the bitmap was made for. With `resolve`, another worker can change it.
///
/// # Safety
/// The balancer has filled `round_robin` in, and its list is locked.
unsafe fn is_current(round_robin: &ngx_http_upstream_rr_peer_data_t) -> bool {
    #[cfg(all(ngx_upstream_resolve, ngx_feature = "http_upstream_zone"))]
    // SAFETY: by the contract.
    return unsafe { (*round_robin.peers).config.as_ref() }
        .is_none_or(|config| *config == round_robin.config);
    #[cfg(not(all(ngx_upstream_resolve, ngx_feature = "http_upstream_zone")))]
    !round_robin.peers.is_null()
}

/// As `ngx_http_upstream_rr_peers_rlock`, which is a macro.
struct ReadLock(Option<*mut ngx_atomic_t>);

impl ReadLock {
    /// # Safety
    /// `list` is live.
    #[cfg_attr(not(ngx_feature = "http_upstream_zone"), expect(unused_variables))]
    unsafe fn new(list: *mut ngx_http_upstream_rr_peers_t) -> Self {
        #[cfg(ngx_feature = "http_upstream_zone")]
        // SAFETY: by the contract.
        unsafe {
            if !(*list).shpool.is_null() {
                ngx_rwlock_rlock(&raw mut (*list).rwlock);
                return Self(Some(&raw mut (*list).rwlock));
            }
        }
        Self(None)
    }
}

impl Drop for ReadLock {
    fn drop(&mut self) {
        if let Some(lock) = self.0 {
            // SAFETY: `new` took it.
            unsafe { ngx_rwlock_unlock(lock) }
        }
    }
}
