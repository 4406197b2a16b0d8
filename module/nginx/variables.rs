//! The `$mcp_*` variables.

use mcp_router_core::Variable;
use nginx_sys::*;
use ngx::http::{HttpModuleMainConf, NgxHttpCoreModule};

use crate::ffi::{self, ERROR, OK, guard};
use crate::request::Request;
use crate::task::Task;

pub(crate) unsafe extern "C" fn register(cf: *mut ngx_conf_t) -> ngx_int_t {
    for (index, (name, _)) in Variable::ALL.into_iter().enumerate() {
        let flags = NGX_HTTP_VAR_NOCACHEABLE as _;
        // SAFETY: nginx passes the state of its parser, and copies the name.
        let Some(variable) =
            (unsafe { ngx_http_add_variable(cf, &mut ffi::to_ngx(name.as_bytes()), flags).as_mut() })
        else {
            return ERROR;
        };
        variable.get_handler = Some(get);
        variable.data = index;
    }
    OK
}

unsafe extern "C" fn get(
    request: *mut ngx_http_request_t,
    value: *mut ngx_variable_value_t,
    index: usize,
) -> ngx_int_t {
    // SAFETY: nginx passes a live request, and a place for the value.
    let (request, value) = unsafe { (Request::new(request), &mut *value) };
    guard(ERROR, || {
        let visit = Task::last_of(request.main()).and_then(Task::visit);
        match visit.and_then(|visit| {
            visit.variable(Variable::ALL[index].1, ffi::now(), |text| request.pool().string(text.as_bytes()))
        }) {
            Some(Some(text)) => assign(value, text),
            Some(None) => return ERROR,
            None => value.set_not_found(1),
        }
        OK
    })
}

pub(crate) fn assign(value: &mut ngx_variable_value_t, text: ngx_str_t) {
    value.data = text.data;
    value.set_len(text.len as _);
    value.set_valid(1);
    value.set_no_cacheable(0);
    value.set_not_found(0);
}

/// Gives `child` an array of variables of its own, with only what the config has assigned in `parent`.
///
/// nginx's subrequests share their parent's array. They would all see the first one's `$http_x_user`, and the
/// client's `$http_authorization`.
pub(crate) fn inherit(parent: Request, child: Request) -> Option<()> {
    // SAFETY: both requests are of one configuration, whose arrays all have `variables.nelts` values.
    unsafe {
        let declared =
            NgxHttpCoreModule::main_conf(&*parent.as_ptr())?.variables.as_slice::<ngx_http_variable_t>();
        let assigned = parent.main_conf().assigned_variables.get_or_init(|| {
            let kind = |index: usize| {
                declared[index].flags as u32 & (NGX_HTTP_VAR_CHANGEABLE | NGX_HTTP_VAR_NOCACHEABLE)
            };
            (0..declared.len()).filter(|&index| kind(index) == NGX_HTTP_VAR_CHANGEABLE).collect()
        });
        let shares_pool = (*parent.as_ptr()).pool == (*child.as_ptr()).pool;
        let (old, new) =
            ((*parent.as_ptr()).variables, child.pool().zeroed::<ngx_variable_value_t>(declared.len())?);
        for &index in assigned {
            let mut value = *old.add(index);
            if !shares_pool && value.valid() != 0 {
                value.data = child.pool().string(value.as_bytes())?.data;
            }
            *new.add(index) = value;
        }
        (*child.as_ptr()).variables = new;
    }
    Some(())
}
