//! A stateful backend with several replicas: each session stays on the one that has its state.

mod fleet;
mod load;
mod pins;
mod search;
mod unknown_session;

use mcp_router_tests::{Mock, Reply};

const LOST: &str = "mcp_router: */_vs_backend_main*lost";

/// A backend whose every call gives the id of its session.
fn showing_its_session() -> Mock {
    Mock::mcp(|request| request.text_result(request.session().unwrap_or_default()))
}

/// Answers the next `times` requests with this method as a replica that doesn't have the session.
fn miss(backend: &Mock, method: &'static str, times: usize) {
    let mut misses = 0..times;
    backend.intercept(move |request| {
        (request.rpc_method() == method && misses.next().is_some()).then(|| Reply::status(404))
    });
}
