//! Clients that reach one chosen worker. The kernel picks a worker for each connection by chance.

use std::net::SocketAddr;

use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::TcpStream;

use super::Nginx;
use crate::{Client, Port};

/// Answers with nothing but the name of its worker.
pub(super) const PROBE: &str = "/_which_worker";

impl Nginx {
    /// A copy of `client` for each of the current [`workers`](Self::workers), which reaches that one alone.
    pub fn at_each_worker(&self, client: &Client) -> Vec<Client> {
        let path = client.url().strip_prefix(&self.url("")).expect("a client of this nginx");
        let steer = |worker| client.at(format!("http://{}{path}", relay(self.address(), worker)));
        self.workers().into_iter().map(steer).collect()
    }

    pub fn at_both_workers(&self, client: &Client) -> [Client; 2] {
        self.at_each_worker(client).try_into().ok().expect("two workers")
    }
}

/// An address whose connections all go on to `worker`.
fn relay(nginx: SocketAddr, worker: u32) -> SocketAddr {
    let port = Port::reserve();
    let listener = port.listen();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            tokio::spawn(
                async move { copy_bidirectional(&mut client, &mut connect(nginx, worker).await).await },
            );
        }
    });
    port.address()
}

async fn connect(nginx: SocketAddr, worker: u32) -> TcpStream {
    loop {
        let mut connection = TcpStream::connect(nginx).await.expect("a connection to nginx");
        let probe = format!("GET {PROBE} HTTP/1.1\r\nHost: localhost\r\n\r\n");
        connection.write_all(probe.as_bytes()).await.expect("sending a probe");
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            head.push(connection.read_u8().await.expect("an answer to the probe").into());
        }
        if head.contains(&format!("X-Worker: {worker}\r\n")) {
            return connection;
        }
    }
}
