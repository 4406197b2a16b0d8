//! A reply as a script: bytes, waits, and ways to end.

use std::fmt::Display;
use std::time::Duration;
use std::{future, io};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, Stream, StreamExt};
use tokio::io::{AsyncWrite, AsyncWriteExt};

use crate::Gate;

/// What a [`Mock`](super::Mock) does in answer to one request.
///
/// A chunked reply gets its last chunk when the script runs out, unless the script ends in
/// [`close`](Self::close), [`reset`](Self::reset) or [`hang`](Self::hang).
#[derive(Default)]
#[must_use]
pub struct Reply {
    prelude: Option<BoxFuture<'static, ()>>,
    /// The status line and headers, without the empty line that ends them.
    head: Option<String>,
    steps: Vec<Step>,
    chunked: bool,
    trickle: bool,
}

enum Step {
    Send(BoxStream<'static, Bytes>),
    Wait(BoxFuture<'static, ()>),
    Continue(BoxFuture<'static, Reply>),
    End(Ending),
}

#[derive(PartialEq)]
pub(super) enum Ending {
    KeepAlive,
    Close,
    Reset,
}

impl Reply {
    /// An empty script, to go on with [`send`](Self::send), [`close`](Self::close) and the like.
    pub fn raw() -> Self {
        Self::default()
    }

    /// A status line alone: framing is up to the script.
    pub fn head(status: u16) -> Self {
        Self { head: Some(format!("HTTP/1.1 {status} Scripted\r\n")), ..Self::default() }
    }

    /// A reply without a body.
    pub fn status(status: u16) -> Self {
        Self::head(status).header("Content-Length", 0)
    }

    pub fn body(status: u16, content_type: &str, body: impl Into<Bytes>) -> Self {
        let body = body.into();
        Self::head(status)
            .header("Content-Type", content_type)
            .header("Content-Length", body.len())
            .send(body)
    }

    pub fn json(status: u16, json: impl Display) -> Self {
        Self::body(status, "application/json", json.to_string())
    }

    /// The start of a reply that goes on with [`chunk`](Self::chunk).
    pub fn chunked(status: u16) -> Self {
        Self { chunked: true, ..Self::head(status).header("Transfer-Encoding", "chunked") }
    }

    /// The start of an event stream.
    pub fn events() -> Self {
        Self::chunked(200).header("Content-Type", "text/event-stream")
    }

    /// A reply that takes some work to decide on.
    pub fn later(reply: impl Future<Output = Self> + Send + 'static) -> Self {
        Self::raw().step(Step::Continue(reply.boxed()))
    }

    pub fn header(mut self, name: &str, value: impl Display) -> Self {
        self.head.as_mut().expect("a reply with a head").push_str(&format!("{name}: {value}\r\n"));
        self
    }

    /// Sends nothing at all until `gate` opens.
    pub fn after(mut self, gate: &Gate) -> Self {
        self.prelude = Some(gate.opened().boxed());
        self
    }

    /// Writes everything one byte at a time.
    pub fn trickle(mut self) -> Self {
        self.trickle = true;
        self
    }

    /// Sends bytes as they are, outside any chunk.
    pub fn send(self, bytes: impl Into<Bytes>) -> Self {
        self.step(Step::Send(stream::iter([bytes.into()]).boxed()))
    }

    pub fn chunk(self, bytes: impl Into<Bytes>) -> Self {
        self.chunks(stream::iter([bytes.into()]))
    }

    /// Sends each item as a chunk, when it comes. The stream can be endless.
    pub fn chunks(self, chunks: impl Stream<Item = Bytes> + Send + 'static) -> Self {
        let frame =
            |chunk: Bytes| [format!("{:x}\r\n", chunk.len()).as_bytes(), &chunk, b"\r\n"].concat().into();
        self.step(Step::Send(chunks.filter(|chunk| future::ready(!chunk.is_empty())).map(frame).boxed()))
    }

    /// Sends one JSON-RPC message as an event.
    pub fn event(self, message: impl Display) -> Self {
        self.chunk(format!("event: message\ndata: {message}\n\n"))
    }

    pub fn wait(self, gate: &Gate) -> Self {
        self.step(Step::Wait(gate.opened().boxed()))
    }

    pub fn pause(self, duration: Duration) -> Self {
        self.step(Step::Wait(async move { tokio::time::sleep(duration).await }.boxed()))
    }

    /// Stays silent until the other side gives up.
    pub fn hang(self) -> Self {
        self.step(Step::Wait(future::pending().boxed()))
    }

    pub fn close(self) -> Self {
        self.step(Step::End(Ending::Close))
    }

    pub fn reset(self) -> Self {
        self.step(Step::End(Ending::Reset))
    }

    /// Everything that the script would send.
    pub async fn into_bytes(self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.play(&mut bytes).await.expect("writing to memory");
        bytes
    }

    fn step(mut self, step: Step) -> Self {
        self.steps.push(step);
        self
    }

    pub(super) async fn play(self, socket: &mut (impl AsyncWrite + Unpin)) -> io::Result<Ending> {
        if let Some(prelude) = self.prelude {
            prelude.await;
        }
        if let Some(head) = self.head {
            write(socket, format!("{head}\r\n").as_bytes(), self.trickle).await?;
        }
        for step in self.steps {
            match step {
                Step::Send(mut pieces) => {
                    while let Some(piece) = pieces.next().await {
                        write(socket, &piece, self.trickle).await?;
                    }
                }
                Step::Wait(event) => event.await,
                Step::Continue(reply) => return Box::pin(reply.await.play(socket)).await,
                Step::End(ending) => return Ok(ending),
            }
        }
        if self.chunked {
            write(socket, b"0\r\n\r\n", self.trickle).await?;
        }
        Ok(Ending::KeepAlive)
    }
}

async fn write(socket: &mut (impl AsyncWrite + Unpin), bytes: &[u8], trickle: bool) -> io::Result<()> {
    if !trickle {
        return socket.write_all(bytes).await;
    }
    for byte in bytes {
        socket.write_all(&[*byte]).await?;
        // Or the reader would find them all in one read.
        tokio::time::sleep(Duration::from_micros(100)).await;
    }
    Ok(())
}
