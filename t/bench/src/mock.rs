//! Everything that stands behind the gateway, on loopback ports of the driver's own thread.

mod backend;
mod response;
mod services;

use std::cell::{Cell, RefCell};
use std::net::{Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket};
use tokio::task::spawn_local;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::{ServerConfig, crypto, pki_types::PrivateKeyDer};

pub(crate) use self::backend::Backend;
use self::response::Response;
use self::services::Services;
use crate::wire::{Message, Wire};

/// Each backend or replica has a port of its own, so that connections are pooled as in real life.
const BACKEND_PORTS: usize = 20;

pub(crate) struct Mocks {
    /// /validate, the vend and the session store.
    pub(crate) services: SocketAddr,
    pub(crate) backends: Vec<SocketAddr>,
    pub(crate) tls_backend: SocketAddr,
    /// The TLS backend's certificate for `localhost`, as PEM.
    pub(crate) certificate: String,
    state: Rc<State>,
}

#[derive(Default)]
struct State {
    backend: RefCell<Option<Rc<Backend>>>,
    services: Services,
    exchanges: Cell<usize>,
}

impl Mocks {
    /// `first_port` is the first backend's, or 0 for any that is free.
    pub(crate) fn start(first_port: u16) -> Result<Self> {
        let state = Rc::new(State::default());
        let listen = |port, tls| -> Result<SocketAddr> {
            let socket = TcpSocket::new_v4()?;
            socket.set_reuseaddr(true)?;
            socket
                .bind((Ipv4Addr::LOCALHOST, port).into())
                .with_context(|| format!("can't use port {port}"))?;
            let address = socket.local_addr()?;
            spawn_local(accept(socket.listen(4096)?, tls, state.clone()));
            Ok(address)
        };
        let (certificate, acceptor) = self_signed()?;
        let ports = (0..BACKEND_PORTS).map(|index| if index == 0 { first_port } else { 0 });
        Ok(Self {
            backends: ports.map(|port| listen(port, None)).collect::<Result<_>>()?,
            services: listen(0, None)?,
            tls_backend: listen(0, Some(acceptor))?,
            certificate,
            state,
        })
    }

    /// Contenders take turns, and each brings the backend for its own job.
    pub(crate) fn play(&self, backend: &Rc<Backend>) {
        self.state.backend.replace(Some(backend.clone()));
    }

    /// How many requests all the mocks have answered.
    pub(crate) fn exchanges(&self) -> usize {
        self.state.exchanges.get()
    }
}

fn self_signed() -> Result<(String, TlsAcceptor)> {
    let made = rcgen::generate_simple_self_signed(["localhost".to_owned()])?;
    let key = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
    #[allow(deprecated, reason = "ring builds quickly, and a mock needs no post-quantum key exchange")]
    let provider = crypto::ring::default_provider();
    let config = ServerConfig::builder_with_provider(Arc::new(provider))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![made.cert.der().clone()], key)?;
    Ok((made.cert.pem(), Arc::new(config).into()))
}

async fn accept(listener: TcpListener, tls: Option<TlsAcceptor>, state: Rc<State>) -> Result<()> {
    let port = listener.local_addr()?.port();
    loop {
        let (stream, _) = listener.accept().await?;
        stream.set_nodelay(true)?;
        let (tls, state) = (tls.clone(), state.clone());
        // An error ends only this connection. If that costs a reply, the driver reports it.
        spawn_local(async move {
            match tls {
                Some(tls) => serve(Wire::new(tls.accept(stream).await?), port, &state).await,
                None => serve(Wire::new(stream), port, &state).await,
            }
        });
    }
}

async fn serve(mut wire: Wire<impl AsyncRead + AsyncWrite + Unpin>, port: u16, state: &State) -> Result<()> {
    let (mut request, mut response) = (Message::default(), Response::default());
    while !request.is_last_on_connection() {
        wire.read(&mut request).await?;
        state.exchanges.set(state.exchanges.get() + 1);
        let backend = state.backend.borrow().clone().context("no job has begun")?;
        response.clear();
        match request.path().strip_prefix("/mcp") {
            Some(rest) => {
                let index = rest.trim_matches('/').parse().unwrap_or(0);
                backend.answer(index, port, &request, &mut response);
            }
            None => state.services.answer(&backend.inputs, &request, &mut response),
        }
        for piece in response.pieces() {
            wire.write(piece).await?;
        }
    }
    Ok(())
}
