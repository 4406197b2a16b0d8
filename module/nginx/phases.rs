//! Where the module enters nginx's request phases.

use mcp_router_core::host::HttpMethod;
use mcp_router_core::{Caller, Visit, metrics};
use nginx_sys::*;

use crate::conf::reader::Reader;
use crate::conf::{Claim, LocationConf, Placed};
use crate::ffi::{self, DECLINED, DONE, INTERNAL_ERROR, guard};
use crate::request::Request;
use crate::task::Task;
use crate::zone::Server;
use crate::{body, upstream};

pub(crate) type Handler = unsafe extern "C" fn(*mut ngx_http_request_t) -> ngx_int_t;

pub(crate) fn register(reader: &mut Reader) -> Result<(), String> {
    reader.add_last_handler(ngx_http_phases_NGX_HTTP_SERVER_REWRITE_PHASE, announce_no_body)?;
    // After `limit_req`, so that a flood is turned away before its bodies are read.
    reader.add_last_handler(ngx_http_phases_NGX_HTTP_PREACCESS_PHASE, read_body)?;
    reader.add_last_handler(ngx_http_phases_NGX_HTTP_PRECONTENT_PHASE, upstream::intercept)
}

/// Before the access checks: has the body read, and then [`admit`]s the request.
unsafe extern "C" fn read_body(raw: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: nginx passes a live request. Reading the body takes a reference to it, which NGX_DONE gives back.
    guard(INTERNAL_ERROR, || unsafe {
        let request = Request::new(raw);
        if request.location_conf().router.is_none() || !request.is_main() || Task::of(request).is_some() {
            return DECLINED;
        }
        (*raw).set_request_body_in_single_buf(1);
        let status = ngx_http_read_client_request_body(raw, Some(body_is_read));
        if status >= NGX_HTTP_SPECIAL_RESPONSE as _ {
            return status;
        }
        ngx_http_finalize_request(raw, DONE);
        DONE
    })
}

unsafe extern "C" fn body_is_read(raw: *mut ngx_http_request_t) {
    // SAFETY: nginx passes a live request, which is waiting in the phase that `read_body` left.
    unsafe {
        if guard(None, || admit(Request::new(raw))).is_none() {
            return ngx_http_finalize_request(raw, INTERNAL_ERROR);
        }
        (*raw).set_preserve_body(1);
        (*raw).write_event_handler = Some(ngx_http_core_run_phases);
        ngx_http_core_run_phases(raw);
    }
}

/// Parses and routes the request, and tells `auth_request` what it is about.
fn admit(request: Request) -> Option<()> {
    request.pool().make_room()?;
    let conf = request.location_conf();
    let router = conf.router.as_ref()?.built.get()?.clone();
    let body = body::whole(request)?;
    let visit =
        Task::for_client(request, body, Visit::admit(router, request.method(), body, ffi::now()))?.visit()?;
    if let (Some(url), Some(variable)) =
        (visit.upstream_url(), conf.vend.as_ref().and_then(|vend| vend.content.upstream_variable))
    {
        request.set_variable(variable, url.as_bytes())?;
    }
    request.set_auth_body(visit.auth_body().as_bytes())
}

/// `auth_request` sends no body, yet announces the client's length. Its own location would then apply
/// `client_max_body_size` to that, and an auth server could wait for the body, or read the next request as it.
unsafe extern "C" fn announce_no_body(raw: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: nginx passes a live request.
    unsafe {
        let request = Request::new(raw);
        let has_no_body = (*raw).request_body.as_ref().is_some_and(|body| body.bufs.is_null());
        if has_no_body && !request.is_main() && Task::of(request.main()).is_some() {
            (*raw).headers_in.content_length_n = -1;
        }
    }
    DECLINED
}

/// The content handler of a router location.
pub(crate) unsafe extern "C" fn serve(raw: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: nginx passes a live request.
    let request = unsafe { Request::new(raw) };
    guard(INTERNAL_ERROR, || {
        // A subrequest has none: nginx skips its access checks.
        let Some(task) = Task::of(request) else {
            request
                .log()
                .write(NGX_LOG_ERR, format_args!("a router location serves clients only, not subrequests"));
            return INTERNAL_ERROR;
        };
        caller(request, request.location_conf()).map_or(INTERNAL_ERROR, |caller| task.serve(caller))
    })
}

fn caller(request: Request, conf: &LocationConf) -> Option<Caller<'static>> {
    let evaluate =
        |claim: Option<&Claim>| claim.map_or(Some(None), |claim| request.evaluate(claim.value).map(Some));
    let placed = |claim: &Option<Placed<Claim>>| evaluate(claim.as_ref().map(|placed| &placed.content));
    let mut users =
        conf.user.iter().flat_map(|placed| &placed.content).map(|claim| request.evaluate(claim.value));
    let user = users.find(|user| user.is_none_or(|user| !user.is_empty())).unwrap_or(Some(b""))?;
    Some(Caller {
        user,
        username: placed(&conf.username)?.unwrap_or(user),
        scopes: placed(&conf.scopes)?.unwrap_or_default(),
        authorized_server: placed(&conf.authorized_server)?,
        internal_token: evaluate(conf.vend.as_ref().and_then(|vend| vend.content.token.as_ref()))?
            .unwrap_or(user),
    })
}

/// The content handler of `mcp_metrics`.
pub(crate) unsafe extern "C" fn serve_metrics(raw: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: nginx passes a live request. A zeroed complex value is a constant, and the text is in the pool.
    guard(INTERNAL_ERROR, || unsafe {
        let request = Request::new(raw);
        if request.method() != HttpMethod::Get && (*raw).method != NGX_HTTP_HEAD as ngx_uint_t {
            return NGX_HTTP_NOT_ALLOWED as _;
        }
        let text = metrics::render(&Server { conf: request.main_conf(), log: request.log(), client: () });
        let Some(value) = request.pool().string(text.as_bytes()) else { return INTERNAL_ERROR };
        let mut body = ngx_http_complex_value_t { value, ..std::mem::zeroed() };
        ngx_http_send_response(
            raw,
            NGX_HTTP_OK as _,
            &mut ffi::to_ngx(metrics::CONTENT_TYPE.as_bytes()),
            &mut body,
        )
    })
}
