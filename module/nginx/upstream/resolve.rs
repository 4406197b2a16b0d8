//! Finds a subrequest's peers, and starts it.
//!
//! For a `proxy_pass` with variables, nginx resolves and connects without calling any balancer. So that step is
//! done here, the way `ngx_http_upstream_init_request` does it, and every request then goes through [`peer`].

use std::ptr;

use mcp_router_core::host::Failure;
use nginx_sys::*;
use ngx::http::{HttpModuleLocationConf, HttpModuleMainConf, NgxHttpCoreModule, NgxHttpUpstreamModule};

use super::Steering;
use super::peer::{self, Source};
use crate::ffi::{self, ERROR, OK, guard};
use crate::request::Request;
use crate::subrequest::State;

/// # Safety
/// The subrequest's upstream has been set up with a configuration of its own, and not started.
pub(super) unsafe fn start(state: &'static State, request: Request) -> Result<(), Failure> {
    // SAFETY: by the contract. The resolver's context is released by `resolved` or by `stop_resolving`.
    unsafe {
        let (raw, upstream) = (request.as_ptr(), (*request.as_ptr()).upstream);
        let Some(url) = std::mem::take(&mut (*upstream).resolved).as_mut() else {
            return connect(state, request, Source::Block((*(*upstream).conf).upstream));
        };
        let blocks = NgxHttpUpstreamModule::main_conf(&*raw)
            .map_or(&[][..], |conf| conf.upstreams.as_slice::<*mut ngx_http_upstream_srv_conf_t>());
        let is_named = |block: &ngx_http_upstream_srv_conf_t| {
            block.host.as_bytes().eq_ignore_ascii_case(url.host.as_bytes())
                && (block.port == url.port || block.port == 0 && url.no_port != 0)
        };
        if let Some(&block) = blocks.iter().find(|block| is_named(&***block)) {
            return connect(state, request, Source::Block(block));
        }
        if !url.sockaddr.is_null() {
            return connect(state, request, Source::Addresses(url));
        }

        let core = NgxHttpCoreModule::location_conf(&*raw).ok_or(Failure::Unreachable)?;
        let context = ngx_resolve_start(core.resolver, ptr::null_mut());
        // NGX_NO_RESOLVER is -1.
        if context.is_null() || context.addr() == usize::MAX {
            request.log().write(NGX_LOG_ERR, format_args!("no resolver defined to resolve {}", url.host));
            return Err(Failure::Unreachable);
        }
        ((*context).name, (*context).timeout) = (url.host, core.resolver_timeout);
        (*context).handler = Some(resolved);
        (*context).data = raw.cast();
        state.steering.peers.source.set(Source::Addresses(url));
        state.steering.resolving.set(context);
        if ngx_resolve_name(context) != OK {
            // It has freed the context.
            state.steering.resolving.set(ptr::null_mut());
            return Err(Failure::Unreachable);
        }
        Ok(())
    }
}

unsafe extern "C" fn resolved(context: *mut ngx_resolver_ctx_t) {
    // SAFETY: `start` gave the context a subrequest of ours, which cancels it before its pool goes. The addresses
    // are copied by `connect`, before the context is released.
    guard((), || unsafe {
        let (request, is_async) = (Request::new((*context).data.cast()), (*context).async_() != 0);
        let (Some(state), connection) = (State::of(request), (*request.as_ptr()).connection) else { return };
        let Source::Addresses(url) = state.steering.peers.source.get() else { return };
        state.steering.resolving.set(ptr::null_mut());
        if !state.client.is_ending.get() {
            let connected = if (*context).state == 0 {
                // A fresh answer comes in DNS's order, which would put every new session on its first address.
                let mut addresses = ffi::borrow((*context).addrs, (*context).naddrs).to_vec();
                let first = rand::random_range(0..addresses.len().max(1));
                addresses.rotate_left(first);
                ((*url).addrs, (*url).naddrs) = (addresses.as_mut_ptr(), addresses.len());
                connect(state, request, Source::Addresses(url))
            } else {
                let cause =
                    std::ffi::CStr::from_ptr(ngx_resolver_strerror((*context).state)).to_string_lossy();
                request
                    .log()
                    .write(NGX_LOG_ERR, format_args!("{} could not be resolved ({cause})", (*url).host));
                Err(Failure::Unreachable)
            };
            if connected.is_err() {
                ngx_http_finalize_request(request.as_ptr(), ERROR);
            }
        }
        ngx_resolve_name_done(context);
        if is_async {
            ngx_http_run_posted_requests(connection);
        }
    });
}

impl Steering {
    /// Returns whether the subrequest was waiting for the resolver, and so still has to be finalized.
    pub(crate) fn stop_resolving(&self) -> bool {
        let context = self.resolving.replace(ptr::null_mut());
        // SAFETY: a context is stored only while it is ours to release.
        (!context.is_null()).then(|| unsafe { ngx_resolve_name_done(context) }).is_some()
    }
}

/// # Safety
/// As for [`start`].
unsafe fn connect(state: &'static State, request: Request, source: Source) -> Result<(), Failure> {
    // SAFETY: by the contract. nginx reads only these two fields of the stand-in, and `peer::init` puts the real
    // block back.
    unsafe {
        let stand_in =
            &mut *request.pool().zeroed::<ngx_http_upstream_srv_conf_t>(1).ok_or(Failure::Unreachable)?;
        stand_in.peer.init = Some(peer::init);
        stand_in.host = match source {
            Source::Block(block) => (*block).host,
            Source::Addresses(url) => (*url).host,
        };
        state.steering.peers.source.set(source);
        (*(*(*request.as_ptr()).upstream).conf).upstream = stand_in;
        ngx_http_upstream_init(request.as_ptr());
    }
    Ok(())
}
