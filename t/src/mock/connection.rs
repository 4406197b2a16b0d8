//! HTTP/1.1 on one connection of a mock.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::{Buf, Bytes, BytesMut};
use rustix::net::{Shutdown, connect_unspec, shutdown};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::net::tcp::ReadHalf;

use super::reply::Ending;
use super::{Request, Shared};

/// Ends its connection when it is dropped. Closing isn't enough while a child that another test is starting
/// still shares the descriptor: nginx would take the connection for a live one.
struct Socket(TcpStream);

impl Drop for Socket {
    fn drop(&mut self) {
        _ = shutdown(&self.0, Shutdown::Both);
    }
}

pub(super) async fn serve(socket: TcpStream, number: usize, shared: Arc<Shared>) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let mut socket = Socket(socket);
    let (reader, mut writer) = socket.0.split();
    let mut input = Input { reader, buffer: BytesMut::new() };
    loop {
        let mut request = input.head(number).await?;
        assert_eq!(request.header("Transfer-Encoding"), None, "nginx sends bodies with their length");
        let length = request.header("Content-Length").map_or(0, |text| text.parse().expect("a length"));
        if shared.reads_bodies {
            request.body = input.take(length).await?;
        }
        let reply = shared.receive(&request);
        let ending = tokio::select! {
            biased;
            ending = reply.play(&mut writer) => ending,
            error = input.closed() => Err(error),
        };
        let ending = ending.inspect_err(|_| request.abandoned.store(true, Ordering::Relaxed))?;
        if ending == Ending::Reset {
            // Linux resets a connection that is connected to nothing.
            return Ok(connect_unspec(&socket.0)?);
        }
        if ending == Ending::Close || request.header("Connection") == Some("close") {
            return Ok(());
        }
        if !shared.reads_bodies {
            // As a real server would, it takes what comes next for the body that was announced.
            input.take(length).await?;
        }
    }
}

struct Input<'a> {
    reader: ReadHalf<'a>,
    buffer: BytesMut,
}

impl Input<'_> {
    async fn head(&mut self, connection: usize) -> io::Result<Request> {
        loop {
            if let Some((request, length)) = Request::parse_head(&self.buffer, connection) {
                self.buffer.advance(length);
                return Ok(request);
            }
            self.fill().await?;
        }
    }

    async fn take(&mut self, length: usize) -> io::Result<Bytes> {
        while self.buffer.len() < length {
            self.fill().await?;
        }
        Ok(self.buffer.split_to(length).freeze())
    }

    async fn closed(&mut self) -> io::Error {
        loop {
            if let Err(error) = self.fill().await {
                return error;
            }
        }
    }

    async fn fill(&mut self) -> io::Result<()> {
        self.buffer.reserve(4096);
        match self.reader.read_buf(&mut self.buffer).await? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(()),
        }
    }
}
