//! Just enough HTTP/1.1 for the driver and the mocks, in buffers that are used again.
//!
//! A general HTTP stack would take more CPU than the worker under test, and leave it waiting.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use memchr::memchr;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// A request or a response.
#[derive(Default)]
pub(crate) struct Message {
    head: String,
    lines: Vec<Range<usize>>,
    pub(crate) body: Vec<u8>,
}

impl Message {
    pub(crate) fn clear(&mut self) {
        self.head.clear();
        self.lines.clear();
        self.body.clear();
    }

    /// Adds the start line, or a header after it.
    pub(crate) fn push_line(&mut self, line: &str) {
        self.lines.push(self.head.len()..self.head.len() + line.len());
        self.head.push_str(line);
    }

    pub(crate) fn method(&self) -> &str {
        self.word(0)
    }

    pub(crate) fn path(&self) -> &str {
        self.word(1).split('?').next().unwrap_or_default()
    }

    pub(crate) fn status(&self) -> &str {
        self.word(1)
    }

    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.lines.iter().skip(1).find_map(|line| {
            let (start, rest) = self.head[line.clone()].split_at_checked(name.len())?;
            let value = rest.strip_prefix(':')?;
            start.eq_ignore_ascii_case(name).then(|| value.trim_ascii())
        })
    }

    pub(crate) fn is_last_on_connection(&self) -> bool {
        self.header("connection").is_some_and(|value| value.eq_ignore_ascii_case("close"))
    }

    /// The start of the body, for an error message.
    pub(crate) fn excerpt(&self) -> String {
        String::from_utf8_lossy(&self.body[..self.body.len().min(300)]).replace(['\r', '\n'], " ")
    }

    fn word(&self, index: usize) -> &str {
        let line = self.lines.first().map_or("", |line| &self.head[line.clone()]);
        line.split(' ').nth(index).unwrap_or_default()
    }
}

pub(crate) struct Wire<S> {
    stream: S,
    buffer: Vec<u8>,
    consumed: usize,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Wire<S> {
    pub(crate) fn new(stream: S) -> Self {
        Self { stream, buffer: Vec::new(), consumed: 0 }
    }

    pub(crate) async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.stream.write_all(bytes).await?;
        Ok(self.stream.flush().await?)
    }

    pub(crate) async fn read(&mut self, message: &mut Message) -> Result<()> {
        self.read_head(message).await?;
        if message.header("transfer-encoding").is_none() {
            let length = message.header("content-length").map_or(Ok(0), str::parse)?;
            return self.read_exactly(length, &mut message.body).await;
        }
        loop {
            let length = usize::from_str_radix(self.read_line().await?, 16).context("a bad chunk size")?;
            self.read_exactly(length, &mut message.body).await?;
            ensure!(self.read_line().await?.is_empty(), "a chunk is longer than it said");
            if length == 0 {
                return Ok(());
            }
        }
    }

    pub(crate) async fn read_head(&mut self, message: &mut Message) -> Result<()> {
        message.clear();
        loop {
            match self.read_line().await? {
                "" => return Ok(()),
                line => message.push_line(line),
            }
        }
    }

    async fn read_line(&mut self) -> Result<&str> {
        loop {
            let start = self.consumed;
            if let Some(length) = memchr(b'\n', &self.buffer[start..]) {
                self.consumed += length + 1;
                return Ok(str::from_utf8(self.buffer[start..start + length].trim_ascii_end())?);
            }
            self.fill().await?;
        }
    }

    async fn read_exactly(&mut self, mut length: usize, body: &mut Vec<u8>) -> Result<()> {
        loop {
            let ready = &self.buffer[self.consumed..];
            let taken = ready.len().min(length);
            body.extend_from_slice(&ready[..taken]);
            self.consumed += taken;
            length -= taken;
            if length == 0 {
                return Ok(());
            }
            self.fill().await?;
        }
    }

    async fn fill(&mut self) -> Result<()> {
        self.buffer.drain(..self.consumed);
        self.consumed = 0;
        self.buffer.reserve(128 * 1024);
        ensure!(self.stream.read_buf(&mut self.buffer).await? > 0, "the connection was closed");
        Ok(())
    }
}

/// `write!` into a `Vec<u8>`, which can't fail.
macro_rules! put {
    ($buffer:expr, $($format:tt)*) => {{
        use std::io::Write;
        let _ = write!($buffer, $($format)*);
    }};
}
pub(crate) use put;
