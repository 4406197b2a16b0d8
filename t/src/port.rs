//! Loopback ports that parallel tests can't take from each other.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};

use tokio::net::{TcpListener, TcpSocket};

/// A reserved address, which refuses connections until something listens on it.
///
/// It is held by a socket that is bound but never listens. Linux gives such a port to nobody who asks for
/// a free one, yet lets a server with `SO_REUSEADDR` bind it by number, as often as that server restarts.
pub struct Port(TcpSocket);

impl Port {
    pub fn reserve() -> Self {
        Self::at((Ipv4Addr::LOCALHOST, 0).into()).expect("a free loopback port")
    }

    /// One port number on each of 127.0.0.1, 127.0.0.2 and so on, as replicas behind one name have.
    pub fn on_several_addresses(count: u8) -> Vec<Self> {
        let attempt = || {
            let mut ports = vec![Self::reserve()];
            for host in 2..=count {
                ports.push(Self::at(([127, 0, 0, host], ports[0].number()).into())?);
            }
            io::Result::Ok(ports)
        };
        (0..100).find_map(|_| attempt().ok()).expect("a port that is free on every address")
    }

    fn at(address: SocketAddr) -> io::Result<Self> {
        bind(address).map(Self)
    }

    pub fn address(&self) -> SocketAddr {
        self.0.local_addr().expect("a bound socket has an address")
    }

    pub fn number(&self) -> u16 {
        self.address().port()
    }

    pub(crate) fn listen(&self) -> TcpListener {
        self.listen_with_backlog(1024)
    }

    pub(crate) fn listen_with_backlog(&self, backlog: u32) -> TcpListener {
        bind(self.address()).and_then(|socket| socket.listen(backlog)).expect("listening on a reserved port")
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}
