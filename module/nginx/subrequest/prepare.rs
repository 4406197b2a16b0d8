//! Creates a subrequest that shares nothing with the client's request but what is chosen here.

use std::cell::{Cell, RefCell};
use std::ptr;

use mcp_router_core::config::Location;
use mcp_router_core::headers::{self, Headers};
use mcp_router_core::host::{HttpMethod, Outgoing};
use nginx_sys::*;
use ngx::http::{HttpModuleMainConf, NgxHttpCoreModule};
use smallvec::SmallVec;

use super::{State, finished};
use crate::ffi::{self, OK, Pool};
use crate::request::{self, Request};
use crate::task::Client;
use crate::upstream::Steering;
use crate::variables;

/// Below this, copying a part of the client's body is cheaper than another buffer.
const MIN_SHARED_PART: usize = 1024;

/// A subrequest with a header list and a body of its own.
pub(super) fn fresh(client: &'static Client, outgoing: &Outgoing<'_>) -> Option<&'static State> {
    let pool = client.request.pool();
    let (entries, body) = (header_entries(pool, outgoing.offered)?, body(client, outgoing.body)?);
    let (state, request) = create(client, outgoing)?;
    let has_body = matches!(outgoing.method, HttpMethod::Post | HttpMethod::Put);
    // SAFETY: the subrequest has not run yet, and all that it is pointed to is in its pool.
    unsafe {
        let (parent, headers) = (&(*client.request.as_ptr()).headers_in, &mut (*request.as_ptr()).headers_in);
        // These two are for `$host` and `$http_host`. They are in no list, so they are not passed on.
        *headers = ngx_http_headers_in_t { host: parent.host, server: parent.server, ..std::mem::zeroed() };
        headers.content_length_n =
            if has_body { outgoing.body.iter().map(|part| part.len() as off_t).sum() } else { -1 };
        headers.keep_alive_n = -1;
        headers.content_type = entries
            .iter_mut()
            .find(|entry| entry.key.as_bytes() == b"Content-Type")
            .map_or(ptr::null_mut(), ptr::from_mut);
        let list = &mut headers.headers;
        (list.part.elts, list.part.nelts) = (entries.as_mut_ptr().cast(), entries.len());
        (list.last, list.size, list.nalloc, list.pool) =
            (&raw mut list.part, size_of::<ngx_table_elt_t>(), entries.len().max(1), pool.as_ptr());
        (*(*request.as_ptr()).request_body).bufs = body;
    }
    state.is_abandoned.set(false);
    Some(state)
}

/// A subrequest like that of `auth_request`: the client's headers, `X-Body` among them, and no body.
pub(super) fn repeated(
    client: &'static Client,
    issuer: &Location,
    upstream_url: &str,
) -> Option<&'static State> {
    let (state, request) = create(client, &Outgoing::to_service(HttpMethod::Get, issuer, Headers::NONE))?;
    // SAFETY: the subrequest has not run yet.
    let headers = unsafe { &mut (*request.as_ptr()).headers_in };
    (headers.content_length_n, headers.upgrade) = (-1, ptr::null_mut());
    headers.set_chunked(0);
    let variable = client.request.location_conf().vend.as_ref()?.content.upstream_variable?;
    request.set_variable(variable, upstream_url.as_bytes())?;
    state.is_abandoned.set(false);
    Some(state)
}

/// The state starts as abandoned, so that a subrequest that can't be completed is never sent.
fn create(client: &'static Client, outgoing: &Outgoing<'_>) -> Option<(&'static State, Request)> {
    let (parent, pool) = (client.request, client.request.pool());
    pool.make_room()?;
    let locations = parent.main_conf().locations.borrow();
    let location = &locations[outgoing.location.handle];
    let state: &State = pool.keep(State {
        client,
        steering: Steering::new(pool, outgoing, location)?,
        request: Cell::new(ptr::null_mut()),
        status: Cell::new(None),
        inbox: RefCell::default(),
        is_paused: Cell::new(false),
        has_paused: Cell::new(false),
        resumption: Cell::new(ngx_http_posted_request_t { request: ptr::null_mut(), next: ptr::null_mut() }),
        has_whole_body: Cell::new(false),
        end: Cell::new(None),
        is_abandoned: Cell::new(true),
    })?;
    let callback = pool.keep(ngx_http_post_subrequest_t {
        handler: Some(finished),
        data: ptr::from_ref(state).cast_mut().cast(),
    })?;
    let mut uri = ffi::to_ngx(pool.join(&[outgoing.location.name.as_bytes(), outgoing.path.as_bytes()])?);
    let (mut query, body) = (pool.string(outgoing.query.as_bytes())?, pool.zeroed(1)?);
    let (method, method_name): (_, &[u8]) = match outgoing.method {
        HttpMethod::Post => (NGX_HTTP_POST, b"POST"),
        HttpMethod::Put => (NGX_HTTP_PUT, b"PUT"),
        HttpMethod::Delete => (NGX_HTTP_DELETE, b"DELETE"),
        HttpMethod::Get | HttpMethod::Other => (NGX_HTTP_GET, b"GET"),
    };
    // SAFETY: the parent is live. nginx only posts the subrequest, so it can be changed until the task yields.
    unsafe {
        // `limit_req` can't delay a background subrequest: it would never be resumed. nginx limits a request only
        // until it has a verdict, so with one it passes.
        let main = &mut *parent.as_ptr();
        main.set_limit_req_status(main.limit_req_status().max(1));
        main.set_limit_conn_status(main.limit_conn_status().max(1));
        let flags = NGX_HTTP_SUBREQUEST_BACKGROUND as _;
        (ngx_http_subrequest(parent.as_ptr(), &mut uri, &mut query, state.request.as_ptr(), callback, flags)
            == OK)
            .then_some(())?;
        let raw = state.request.get();
        ((*raw).method, (*raw).method_name, (*raw).request_body) =
            (method as _, ffi::to_ngx(method_name), body);
        (*raw).set_discard_body(0);

        // Straight into the location, as for a named one. A search by URI could end in a prefix or a regex.
        (*raw).loc_conf = location.loc_conf;
        (*raw).set_valid_location(1);
        ngx_http_update_location_config(raw);
        (*raw).phase_handler = NgxHttpCoreModule::main_conf(&*raw)?.phase_engine.location_rewrite_index as _;
        (*raw).write_event_handler = Some(ngx_http_core_run_phases);
        variables::inherit(parent, Request::new(raw))?;
        Some((state, Request::new(raw)))
    }
}

fn header_entries(pool: Pool, offered: &Headers) -> Option<&'static mut [ngx_table_elt_t]> {
    let text = offered.as_bytes();
    let (copy, lower) = pool.join(&[text, text])?.split_at_mut(text.len());
    lower.make_ascii_lowercase();
    let (copy, lower): (&'static [u8], &'static [u8]) = (copy, lower);
    let lines: SmallVec<[_; 8]> = headers::lines(copy).collect();
    let count = lines.len();
    // SAFETY: zeros are empty entries. One spare lets nginx push to a list that is empty.
    let entries = unsafe { std::slice::from_raw_parts_mut(pool.zeroed(count.max(1))?, count) };
    for (entry, (name, value)) in entries.iter_mut().zip(lines) {
        let at = name.as_ptr().addr() - copy.as_ptr().addr();
        *entry = request::header(name, &lower[at..at + name.len()], ffi::to_ngx(value));
    }
    Some(entries)
}

/// The parts as a chain. A large one that lies in the client's body is sent from there.
fn body(client: &'static Client, parts: &[&[u8]]) -> Option<*mut ngx_chain_t> {
    let pool = client.request.pool();
    let prepend = |parts: &[&[u8]], next| match parts.iter().all(|part| part.is_empty()) {
        true => Some(next),
        false => pool.link(pool.join(parts)?, true, next),
    };
    let shared = parts.iter().enumerate().filter(|(_, part)| part.len() >= MIN_SHARED_PART).find_map(
        |(index, part)| {
            let at = part.as_ptr().addr().checked_sub(client.body.as_ptr().addr())?;
            Some((index, client.body.get(at..)?.get(..part.len())?))
        },
    );
    match shared {
        Some((index, part)) => {
            prepend(&parts[..index], pool.link(part, false, prepend(&parts[index + 1..], ptr::null_mut())?)?)
        }
        None => prepend(parts, ptr::null_mut()),
    }
}
