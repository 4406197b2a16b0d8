//! Patterns for the kinds of line that tests declare with [`Nginx::expect_log`](crate::Nginx::expect_log).

/// The module refused a client's request.
pub const REFUSAL: &str = "[warn]*mcp_router: ";

/// The module met a fault of a backend, a service or the config.
pub const FAULT: &str = "[error]*mcp_router: ";

/// nginx itself had trouble with a peer: refused, reset, timed out or cut short.
pub const UPSTREAM: &str = "*, upstream: \"http";

/// nginx wrote a request's body to disk.
pub const SPILLED_BODY: &str = "[warn]*a client request body is buffered to a temporary file";
