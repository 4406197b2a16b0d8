//! A connection on which a test writes HTTP itself, in one of alice's sessions.

use mcp_router_tests::{Gateway, Registry, in_time};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

pub(super) struct Wire {
    socket: BufReader<TcpStream>,
    session: String,
}

impl Wire {
    pub(super) async fn open(gateway: &Gateway) -> Self {
        let session = gateway.session("alice").await.session_id().to_owned();
        let socket = TcpStream::connect(gateway.address()).await.unwrap();
        socket.set_nodelay(true).unwrap();
        Self { socket: BufReader::new(socket), session }
    }

    pub(super) fn head(&self, version: &str, headers: &str) -> String {
        let (token, session) = (Registry::token("alice"), &self.session);
        format!(
            "POST /virtual/dev/mcp HTTP/{version}\r\nHost: gateway\r\nAuthorization: Bearer {token}\r\n\
            Mcp-Session-Id: {session}\r\n{headers}\r\n\r\n"
        )
    }

    pub(super) async fn write(&mut self, bytes: impl AsRef<[u8]>) {
        self.socket.write_all(bytes.as_ref()).await.unwrap();
    }

    /// Stops writing, and waits until nginx has closed its side too.
    pub(super) async fn hang_up(mut self) {
        self.socket.shutdown().await.unwrap();
        _ = in_time("nginx to close", self.socket.read_to_end(&mut Vec::new())).await;
    }

    /// The status line and the header lines of the next response.
    pub(super) async fn response_head(&mut self) -> Vec<String> {
        let mut lines = Vec::new();
        loop {
            match self.line().await {
                line if line.is_empty() => return lines,
                line => lines.push(line),
            }
        }
    }

    /// The result in the next response. Whether a large one comes in chunks depends on how fast its backend is.
    pub(super) async fn result(&mut self) -> Value {
        let head = self.response_head().await;
        assert_eq!(head[0], "HTTP/1.1 200 OK", "{head:?}");
        let body = match head.iter().find_map(|line| line.strip_prefix("Content-Length: ")) {
            Some(length) => self.bytes(length.parse().unwrap()).await,
            None => self.chunks().await,
        };
        serde_json::from_slice::<Value>(&body).unwrap()["result"].take()
    }

    async fn chunks(&mut self) -> Vec<u8> {
        let mut body = Vec::new();
        loop {
            let size = usize::from_str_radix(&self.line().await, 16).unwrap();
            body.extend(self.bytes(size).await);
            assert_eq!(self.line().await, "");
            if size == 0 {
                return body;
            }
        }
    }

    async fn line(&mut self) -> String {
        let mut line = String::new();
        in_time("a line of the response", self.socket.read_line(&mut line)).await.unwrap();
        line.strip_suffix("\r\n").expect("a whole line").to_owned()
    }

    async fn bytes(&mut self, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        in_time("the body of the response", self.socket.read_exact(&mut bytes)).await.unwrap();
        bytes
    }
}
