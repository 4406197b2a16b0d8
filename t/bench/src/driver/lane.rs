//! One request at a time, on a connection of its own or on a shared HTTP/2 one.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use h2::client::SendRequest;
use tokio::net::TcpStream;

use crate::wire::{Message, Wire, put};

/// Flow control must not be what a large reply waits for.
const HTTP2_WINDOW: u32 = 1 << 30;

#[derive(Clone)]
pub(crate) struct Endpoint {
    pub(crate) address: SocketAddr,
    pub(crate) path: String,
    pub(crate) http2: bool,
}

pub(crate) struct Lane {
    endpoint: Endpoint,
    transport: Transport,
    /// The next request's header lines, each with its CRLF.
    pub(super) headers: Vec<u8>,
    pub(super) body: Vec<u8>,
    pub(super) reply: Message,
    outgoing: Vec<u8>,
    stall: Option<Duration>,
}

enum Transport {
    Http1(Wire<TcpStream>),
    Http2(SendRequest<Bytes>),
}

impl Lane {
    pub(crate) async fn connect(endpoint: &Endpoint) -> Result<Self> {
        Ok(Self::new(endpoint, Transport::Http1(Wire::new(dial(endpoint).await?))))
    }

    pub(super) async fn connect_many(endpoint: &Endpoint, count: usize) -> Result<Vec<Self>> {
        let mut lanes = Vec::new();
        if endpoint.http2 {
            let (sender, connection) = h2::client::Builder::new()
                .initial_window_size(HTTP2_WINDOW)
                .initial_connection_window_size(HTTP2_WINDOW)
                .handshake(dial(endpoint).await?)
                .await?;
            tokio::task::spawn_local(connection);
            lanes.resize_with(count, || Self::new(endpoint, Transport::Http2(sender.clone())));
        }
        while lanes.len() < count {
            lanes.push(Self::connect(endpoint).await?);
        }
        Ok(lanes)
    }

    fn new(endpoint: &Endpoint, transport: Transport) -> Self {
        Self {
            endpoint: endpoint.clone(),
            transport,
            headers: Vec::new(),
            body: Vec::new(),
            reply: Message::default(),
            outgoing: Vec::new(),
            stall: None,
        }
    }

    pub(super) fn stall_once(&mut self, stall: Duration) {
        self.stall = Some(stall);
    }

    /// Fetches the endpoint as a plain page.
    pub(crate) async fn get(&mut self) -> Result<&Message> {
        self.exchange("GET").await?;
        Ok(&self.reply)
    }

    /// Sends `headers` and `body`, and reads all of `reply`.
    pub(super) async fn exchange(&mut self, method: &str) -> Result<()> {
        if self.reply.is_last_on_connection() {
            self.transport = Transport::Http1(Wire::new(dial(&self.endpoint).await?));
        }
        if let Transport::Http2(sender) = &self.transport {
            let sender = sender.clone();
            return self.exchange_over_http2(sender, method).await;
        }
        let stall = self.stall.take();
        let (wire, reply) = self.send(method).await?;
        if let Some(stall) = stall {
            tokio::time::sleep(stall).await;
        }
        wire.read(reply).await
    }

    /// Like `exchange`, for a reply that never ends.
    pub(super) async fn open_stream(&mut self, method: &str) -> Result<()> {
        let (wire, reply) = self.send(method).await?;
        wire.read_head(reply).await
    }

    async fn send(&mut self, method: &str) -> Result<(&mut Wire<TcpStream>, &mut Message)> {
        let Self { endpoint, transport: Transport::Http1(wire), headers, body, reply, outgoing, .. } = self
        else {
            bail!("this request needs HTTP/1.1");
        };
        outgoing.clear();
        put!(outgoing, "{method} {} HTTP/1.1\r\nHost: {}\r\n", endpoint.path, endpoint.address);
        outgoing.append(headers);
        put!(outgoing, "Content-Length: {}\r\n\r\n", body.len());
        outgoing.append(body);
        wire.write(outgoing).await?;
        Ok((wire, reply))
    }

    async fn exchange_over_http2(&mut self, sender: SendRequest<Bytes>, method: &str) -> Result<()> {
        let uri = format!("http://{}{}", self.endpoint.address, self.endpoint.path);
        let mut request =
            http::Request::builder().method(method).uri(uri).header("content-length", self.body.len());
        for (name, value) in str::from_utf8(&self.headers)?.lines().filter_map(|line| line.split_once(": ")) {
            request = request.header(name, value);
        }
        self.headers.clear();
        let (response, mut upload) = sender.ready().await?.send_request(request.body(())?, false)?;
        upload.send_data(std::mem::take(&mut self.body).into(), true)?;

        let (head, mut download) = response.await?.into_parts();
        self.reply.clear();
        self.reply.push_line(&format!("HTTP/2 {}", head.status));
        for (name, value) in &head.headers {
            self.reply.push_line(&format!("{name}: {}", value.to_str()?));
        }
        while let Some(data) = download.data().await.transpose()? {
            self.reply.body.extend_from_slice(&data);
            download.flow_control().release_capacity(data.len())?;
        }
        Ok(())
    }
}

async fn dial(endpoint: &Endpoint) -> Result<TcpStream> {
    let address = endpoint.address;
    let stream = TcpStream::connect(address).await.with_context(|| format!("can't connect to {address}"))?;
    stream.set_nodelay(true)?;
    Ok(stream)
}
