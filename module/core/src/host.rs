//! What the core needs from the server that runs it.
//!
//! Nothing here takes a waker. A host polls a request's whole future after any event that concerns it.

use std::fmt;
use std::ops::{Deref, Range};
use std::rc::Rc;
use std::task::Poll;

use crate::config::Location;
use crate::headers::Headers;
use crate::table::Table;

/// A span of time, or a reading of the clock that all workers share.
pub type Millis = u64;

/// What all of a server's workers share.
pub trait Node {
    fn now(&self) -> Millis;

    /// The secret that the keys of the shared tables are hashed with.
    fn table_secret(&self) -> [u8; 16];

    /// Locks the table of sessions.
    fn table<R>(&self, access: impl FnOnce(&mut Table<'_>) -> R) -> R;

    /// Whether anything reads the metrics.
    fn keeps_metrics(&self) -> bool;

    /// Locks the table of metrics.
    fn metrics<R>(&self, access: impl FnOnce(&mut Table<'_>) -> R) -> R;

    /// Writes one line, whatever characters `message` has.
    fn log(&self, level: LogLevel, message: fmt::Arguments<'_>);
}

/// One client request's view of the server.
pub trait Host: Node + Sized + 'static {
    type Exchange: Exchange;

    /// The client's headers, with their names in lower case.
    fn client_headers(&self) -> impl Iterator<Item = (&[u8], &[u8])>;

    /// Starts a request to a location.
    fn send(&self, request: &Outgoing<'_>) -> Self::Exchange;

    /// Repeats the client's authorisation request, as if its backend were `upstream_url`.
    fn reauthorize(&self, issuer: &Location, upstream_url: &str) -> Self::Exchange;

    /// Sends the response's status and headers.
    fn respond(&self, head: &ResponseHead<'_>);

    /// Queues a part of the response's body.
    fn write(&self, chunk: Chunk, flush: Flush);

    /// Ready once the client has taken all that was written, or has left.
    fn poll_drained(&self) -> Poll<()>;

    /// Breaks the client's connection, so that what it got can't pass for a whole response.
    fn abort(&self);

    /// Keeps this future running when the client leaves. Otherwise it is dropped then.
    fn outlive_client(&self);

    /// Whether a write has shown that the client left.
    fn client_left(&self) -> bool;

    /// Runs `job` apart from this request, which neither waits for it nor ends it.
    fn detach(&self, job: impl AsyncFnOnce(&Self) + 'static);

    /// Whether this worker is shutting down, and waits for its streams to end.
    fn exiting(&self) -> bool;

    /// Has the future polled again no later than `deadline`. Holds until the next poll.
    fn wake_at(&self, deadline: Millis);

    fn unix_seconds(&self) -> u64;

    /// Bytes that nobody can guess.
    fn random(&self) -> [u8; 16];
}

/// A request to a location. Dropping it abandons the request.
pub trait Exchange {
    /// Ready with the response's status once its headers are in.
    fn poll_status(&mut self) -> Poll<Result<u16, Failure>>;

    /// The response's headers, with their names in lower case.
    fn headers(&self) -> impl Iterator<Item = (&[u8], &[u8])>;

    /// The address that answered.
    fn replica(&self) -> &str;

    /// Identifies, within this worker, the connection that answered.
    fn connection(&self) -> u64;

    /// Ready with the next part of the body, or `None` at its end.
    fn poll_body(&mut self) -> Poll<Result<Option<Vec<u8>>, Failure>>;

    #[inline]
    fn header(&self, name: &str) -> Option<&[u8]> {
        self.headers().find(|(found, _)| *found == name.as_bytes()).map(|(_, value)| value)
    }

    fn is_event_stream(&self) -> bool {
        let media_type = self.header("content-type").and_then(|value| value.get(..17));
        media_type.is_some_and(|name| name.eq_ignore_ascii_case(b"text/event-stream"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HttpMethod {
    Get,
    Post,
    Put,
    Delete,
    Other,
}

pub struct Outgoing<'a> {
    pub method: HttpMethod,
    pub location: &'a Location,
    /// Follows the location's name. Not percent-encoded.
    pub path: &'a str,
    pub query: &'a str,
    /// Headers that the location's `proxy_set_header` can read and override.
    pub offered: &'a Headers,
    /// Headers that replace the location's own.
    pub imposed: &'a Headers,
    pub body: &'a [&'a [u8]],
    /// Refuse to send this over unverified TLS.
    pub confidential: bool,
    /// The response may be silent for any time, whatever the location's read timeout.
    pub listening: bool,
    /// The address to use, if it is one of the location's peers and takes the connection.
    pub replica: Option<&'a str>,
    pub reuse: Reuse<'a>,
}

impl<'a> Outgoing<'a> {
    /// A request to the vend, the issuer or the store, which all get secrets.
    pub fn to_service(method: HttpMethod, location: &'a Location, offered: &'a Headers) -> Self {
        Self {
            method,
            location,
            path: "",
            query: "",
            offered,
            imposed: Headers::NONE,
            body: &[],
            confidential: true,
            listening: false,
            replica: None,
            reuse: Reuse::Any,
        }
    }
}

/// Which idle connection to take. Behind an opaque balancer, that chooses the replica.
#[derive(Clone, Copy, Debug)]
pub enum Reuse<'a> {
    Any,
    Prefer(u64),
    Avoid(&'a [u64]),
    /// Not the one that was just used, so that new sessions land on different replicas.
    Spread,
    Never,
}

impl Reuse<'_> {
    pub fn allows(self, connection: u64) -> bool {
        match self {
            Self::Avoid(tried) => !tried.contains(&connection),
            Self::Never => false,
            Self::Any | Self::Prefer(_) | Self::Spread => true,
        }
    }
}

/// Why an exchange brought no whole response. Reads after the peer's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("could not be reached")]
    Unreachable,
    #[error("did not answer in time")]
    TimedOut,
    #[error("closed an idle connection as it was reused")]
    Stale,
    #[error("broke off its answer, or sent one that is not HTTP")]
    Broken,
    #[error("sent more than the size limit")]
    TooLarge,
    #[error("would get a credential over unverified TLS: its location needs proxy_ssl_verify on")]
    UnverifiedTls,
    #[error("has a location that did not proxy the request over HTTP/1")]
    NotProxied,
}

pub struct ResponseHead<'a> {
    pub status: u16,
    pub content_type: Option<&'static str>,
    pub content_length: Option<usize>,
    pub headers: &'a [(&'static str, &'a str)],
}

pub enum Chunk {
    /// A span of a buffer.
    Owned(Vec<u8>, Range<usize>),
    Shared(Rc<Vec<u8>>),
}

impl From<Vec<u8>> for Chunk {
    fn from(bytes: Vec<u8>) -> Self {
        let span = 0..bytes.len();
        Self::Owned(bytes, span)
    }
}

impl Deref for Chunk {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Owned(bytes, span) => &bytes[span.clone()],
            Self::Shared(bytes) => bytes,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flush {
    /// More follows at once.
    Later,
    Now,
    /// The response ends here.
    Last,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogLevel {
    Error,
    Warn,
    Info,
}
