//! An HTTP peer on a bare socket, which records what it receives and replies as scripted.
//!
//! Every server of the rig is one of these, so any of them can be stopped, restarted or made to misbehave.

mod connection;
mod reply;
mod request;

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use rustix::net::{Shutdown, shutdown};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, JoinSet};

pub use self::reply::Reply;
pub use self::request::Request;
use crate::{Gate, Port, eventually};

/// One way to reply, as a row in a table of cases.
pub type Script = fn(&Request) -> Reply;

type Handler = Box<dyn Fn(&Request) -> Reply + Send + Sync>;
type Interceptor = Box<dyn FnMut(&Request) -> Option<Reply> + Send>;

pub struct Mock {
    port: Port,
    shared: Arc<Shared>,
    /// The task that accepts connections, and what stops it.
    running: Mutex<Option<(JoinHandle<()>, Gate)>>,
}

struct Shared {
    handler: Handler,
    reads_bodies: bool,
    listener: Mutex<Option<Arc<TcpListener>>>,
    interceptor: Mutex<Option<Interceptor>>,
    requests: Mutex<Vec<Request>>,
    accepted: AtomicUsize,
    open: AtomicUsize,
    reset: AtomicUsize,
}

impl Mock {
    /// A peer whose every reply comes from `handler`.
    pub fn new(handler: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        Self::on(Port::reserve(), handler)
    }

    pub fn on(port: Port, handler: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        Self::build(port, Box::new(handler), true)
    }

    /// A session-era MCP server that does the handshake, and leaves other requests to `handler`.
    ///
    /// Its sessions are `mock-session-1` and so on, and it never checks them.
    pub fn mcp(handler: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        let sessions = AtomicUsize::new(1);
        Self::new(move |request| match (request.method.as_str(), request.rpc_method().as_str()) {
            ("GET", _) => Reply::status(405),
            ("DELETE", _) => Reply::status(200),
            (_, "initialize") => {
                let number = sessions.fetch_add(1, Ordering::Relaxed);
                request.initialized().header("Mcp-Session-Id", format!("mock-session-{number}"))
            }
            (_, "server/discover") => request.error(400, -32000, "Bad Request: Server not initialized"),
            (_, method) if method.is_empty() || request.id().is_none() => Reply::status(202),
            _ => handler(request),
        })
    }

    /// A peer that answers on the headers alone, as the target of `auth_request` must.
    pub fn ignoring_bodies(handler: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        Self::build(Port::reserve(), Box::new(handler), false)
    }

    fn build(port: Port, handler: Handler, reads_bodies: bool) -> Self {
        let shared = Shared {
            handler,
            reads_bodies,
            listener: Mutex::default(),
            interceptor: Mutex::default(),
            requests: Mutex::default(),
            accepted: AtomicUsize::new(0),
            open: AtomicUsize::new(0),
            reset: AtomicUsize::new(0),
        };
        let mock = Self { port, shared: Arc::new(shared), running: Mutex::default() };
        mock.resume();
        mock
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    pub fn origin(&self) -> String {
        format!("http://{}", self.address())
    }

    pub fn url(&self) -> String {
        format!("{}/mcp", self.origin())
    }

    /// From now on, offers each request to `interceptor` first. `None` leaves it to the usual handler.
    pub fn intercept(&self, interceptor: impl FnMut(&Request) -> Option<Reply> + Send + 'static) {
        *self.shared.interceptor.lock().unwrap() = Some(Box::new(interceptor));
    }

    /// Intercepts every request with this JSON-RPC method.
    pub fn intercept_method(&self, method: &str, mut reply: impl FnMut(&Request) -> Reply + Send + 'static) {
        let method = method.to_owned();
        self.intercept(move |request| (request.rpc_method() == method).then(|| reply(request)));
    }

    /// From now on, lets `change` spoil each reply after the usual handler has done its work.
    pub fn tamper(&self, mut change: impl FnMut(&Request, Reply) -> Reply + Send + 'static) {
        let shared = Arc::downgrade(&self.shared);
        self.intercept(move |request| Some(change(request, (shared.upgrade()?.handler)(request))));
    }

    /// Stops intercepting.
    pub fn behave(&self) {
        *self.shared.interceptor.lock().unwrap() = None;
    }

    /// Closes every connection, and refuses new ones until [`resume`](Self::resume).
    pub async fn stop(&self) {
        let (task, stop) = self.running.lock().unwrap().take().expect("a running mock");
        stop.open();
        task.await.expect("a mock that did not panic");
    }

    /// Stops, and ignores attempts to connect for as long as the result lives, like a host that is off.
    pub async fn vanish(&self) -> impl Sized + use<> {
        self.stop().await;
        // Linux queues one connection more than it is told to.
        let listener = self.port.listen_with_backlog(1);
        let connect = async || TcpStream::connect(self.address()).await.expect("filling the backlog");
        (listener, connect().await, connect().await)
    }

    /// Gives a switch that makes it refuse new connections, while those that are open go on.
    /// [`stop`](Self::stop) and [`resume`](Self::resume) undo that.
    pub fn refusal_switch(&self) -> impl Fn() + Send + use<> {
        let shared = self.shared.clone();
        move || shared.refuse_connections()
    }

    pub fn resume(&self) {
        let (stop, listener) = (Gate::new(), Arc::new(self.port.listen()));
        *self.shared.listener.lock().unwrap() = Some(listener.clone());
        let task = tokio::spawn(accept(listener, self.shared.clone(), stop.clone()));
        *self.running.lock().unwrap() = Some((task, stop));
    }

    /// Everything received so far, oldest first.
    pub fn requests(&self) -> Vec<Request> {
        self.shared.requests.lock().unwrap().clone()
    }

    /// Like [`requests`](Self::requests), and forgets them.
    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.shared.requests.lock().unwrap())
    }

    /// The requests with this JSON-RPC method.
    pub fn received(&self, method: &str) -> Vec<Request> {
        self.requests().into_iter().filter(|request| request.rpc_method() == method).collect()
    }

    pub fn count(&self, method: &str) -> usize {
        self.received(method).len()
    }

    /// The newest request with this JSON-RPC method.
    #[track_caller]
    pub fn last(&self, method: &str) -> Request {
        let Some(request) = self.received(method).pop() else {
            panic!("no {method} among {:?}", self.methods());
        };
        request
    }

    /// The JSON-RPC method of each request so far.
    pub fn methods(&self) -> Vec<String> {
        self.requests().iter().map(Request::rpc_method).collect()
    }

    /// Waits until `count` requests with this JSON-RPC method have arrived.
    pub async fn wait_for(&self, method: &str, count: usize) {
        eventually(&format!("{count} of {method}"), async || self.count(method) >= count).await;
    }

    pub fn accepted_connections(&self) -> usize {
        self.shared.accepted.load(Ordering::Relaxed)
    }

    pub fn open_connections(&self) -> usize {
        self.shared.open.load(Ordering::Relaxed)
    }

    /// How many connections the other side has reset.
    pub fn reset_connections(&self) -> usize {
        self.shared.reset.load(Ordering::Relaxed)
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        if let Ok(Some((_, stop))) = self.running.get_mut() {
            stop.open();
        }
    }
}

impl Shared {
    fn refuse_connections(&self) {
        // Closing isn't enough while a child that another test is starting still shares the descriptor.
        if let Some(listener) = self.listener.lock().unwrap().take() {
            shutdown(&*listener, Shutdown::Read).expect("shutting the listener down");
        }
    }

    fn receive(&self, request: &Request) -> Reply {
        self.requests.lock().unwrap().push(request.clone());
        let intercepted = self.interceptor.lock().unwrap().as_mut().and_then(|intercept| intercept(request));
        intercepted.unwrap_or_else(|| (self.handler)(request))
    }
}

async fn accept(listener: Arc<TcpListener>, shared: Arc<Shared>, stop: Gate) {
    let mut connections = JoinSet::<io::Result<()>>::new();
    loop {
        tokio::select! {
            biased;
            () = stop.opened() => break,
            Some(ended) = connections.join_next() => {
                let was_reset = matches!(ended, Ok(Err(error)) if error.kind() == ErrorKind::ConnectionReset);
                shared.reset.fetch_add(was_reset.into(), Ordering::Relaxed);
            }
            Ok((socket, _)) = listener.accept() => {
                let number = shared.accepted.fetch_add(1, Ordering::Relaxed);
                connections.spawn(connection::serve(socket, number, shared.clone()));
            }
        }
        shared.open.store(connections.len(), Ordering::Relaxed);
    }
    shared.refuse_connections();
    connections.shutdown().await;
    shared.open.store(0, Ordering::Relaxed);
}
