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
    // bindgen's `set_len` loops over its 28 bits, which takes longer than finding the value. Four flags follow them.
    let without_flags = (text.len as u32) << 4 >> if cfg!(target_endian = "little") { 4 } else { 0 };
    value._bitfield_1 = __BindgenBitfieldUnit::new(without_flags.to_ne_bytes());
    value.set_valid(1);
    value.data = text.data;
}

/// Gives `child` an array of variables of its own, with only the [`Inherited`] ones of `parent`.
///
/// nginx's subrequests share their parent's array. They would all see the first one's `$http_x_user`, and the
/// client's `$http_authorization`.
pub(crate) fn inherit(parent: Request, child: Request) -> Option<()> {
    // SAFETY: both requests are of one configuration, whose arrays all have `variables.nelts` values.
    unsafe {
        let declared =
            NgxHttpCoreModule::main_conf(&*parent.as_ptr())?.variables.as_slice::<ngx_http_variable_t>();
        let inherited = parent.main_conf().inherited_variables.get_or_init(|| Inherited::among(declared));
        let (old_pool, new_pool) = ((*parent.as_ptr()).pool, child.pool());
        // A request that is being freed has no pool, and has had these evaluated for an earlier subrequest.
        for &index in inherited.about_client.iter().filter(|_| !old_pool.is_null()) {
            ngx_http_get_indexed_variable(parent.as_ptr(), index);
        }
        let (old, new) =
            ((*parent.as_ptr()).variables, new_pool.zeroed::<ngx_variable_value_t>(declared.len())?);
        for &index in inherited.assigned.iter().chain(&inherited.about_client) {
            let mut value = *old.add(index);
            if old_pool != new_pool.as_ptr() && value.valid() != 0 {
                value.data = new_pool.string(value.as_bytes())?.data;
            }
            *new.add(index) = value;
        }
        (*child.as_ptr()).variables = new;
    }
    Some(())
}

/// The indexes of the variables that a subrequest takes from its parent.
pub(crate) struct Inherited {
    /// By `set`, `auth_request_set`, `map` and their like.
    assigned: Vec<usize>,
    /// nginx's own, which a subrequest would get wrong by itself.
    about_client: Vec<usize>,
}

impl Inherited {
    fn among(declared: &[ngx_http_variable_t]) -> Self {
        let those = |test: fn(&ngx_http_variable_t) -> bool| {
            (0..declared.len()).filter(|&index| test(&declared[index])).collect()
        };
        Self {
            assigned: those(|variable| {
                variable.flags as u32 & (NGX_HTTP_VAR_CHANGEABLE | NGX_HTTP_VAR_NOCACHEABLE)
                    == NGX_HTTP_VAR_CHANGEABLE
            }),
            about_client: those(|variable| {
                let name = variable.name.as_bytes();
                matches!(name, b"remote_user" | b"request_id") || name.starts_with(b"ssl_client_")
            }),
        }
    }
}
