//! The command line.

use std::env;
use std::net::SocketAddr;
use std::path::{self, PathBuf};

use anyhow::{Context, Result, ensure};
use lexopt::prelude::*;

use crate::driver::Endpoint;
use crate::process::Process;

pub(crate) const USAGE: &str = "\
Usage: scripts/bench [OPTION]...

Measures the CPU that an nginx worker spends per request with the module, beside the floor:
proxy_pass of the same bytes over a keepalive upstream, behind the same auth_request.

  --list               Name the rows, and run none
  --only PATTERN       Run the row of this name, or else all whose names contain it. Commas separate several
  --rounds N           Interleaved rounds for each row (15)
  --requests N         Requests in a round (as many as take 0.1 s)
  --seed N             Where names and payloads come from (random)
  --lua DIR            Add the Lua router: DIR has virtual_router.lua and capture_body.lua
  --peer URL PID       Add a gateway that runs on loopback; the CPU of PID and its children counts.
                       Its one backend must be http://127.0.0.1:18700/mcp. The same port has /validate
  --backend-port PORT  Use this port in place of 18700
  --wrap COMMAND       Run one row's nginx as a single process under a tool, for --requests (1000)
                       checked requests after the warm-up. For example:
                         --only call-10-tools --wrap 'valgrind --tool=callgrind'
                       The difference between two runs leaves out the start and the warm-up
  --floor              With --wrap: run the floor, not the module

  MCP_ROUTER_MODULE    The module to load (a fresh release build)
  NGINX_BINARY         The nginx to run (/usr/sbin/nginx)

A wrong reply from the module or the floor makes the exit status 1. A missed target doesn't.
";

const PEER_BACKEND_PORT: u16 = 18700;

#[derive(Default)]
pub(crate) struct Options {
    pub(crate) help: bool,
    pub(crate) list: bool,
    pub(crate) only: Vec<String>,
    pub(crate) rounds: usize,
    pub(crate) requests: Option<usize>,
    pub(crate) seed: u64,
    pub(crate) lua: Option<PathBuf>,
    pub(crate) peer: Option<Peer>,
    /// 0 takes any free port.
    pub(crate) backend_port: u16,
    pub(crate) wrap: Option<String>,
    pub(crate) floor: bool,
    pub(crate) module: Option<PathBuf>,
    pub(crate) nginx: PathBuf,
}

pub(crate) struct Peer {
    pub(crate) endpoint: Endpoint,
    pub(crate) process: Process,
}

impl Options {
    pub(crate) fn parse() -> Result<Self> {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
        let mut options = Self {
            rounds: 15,
            seed: fastrand::u64(..1_000_000),
            module: variable("MCP_ROUTER_MODULE").map(path::absolute).transpose()?,
            nginx: variable("NGINX_BINARY").unwrap_or("/usr/sbin/nginx".into()).into(),
            ..Self::default()
        };
        let mut parser = lexopt::Parser::from_env();
        while let Some(argument) = parser.next()? {
            match argument {
                Short('h') | Long("help") => options.help = true,
                Long("list") => options.list = true,
                Long("only") => options.only.extend(parser.value()?.string()?.split(',').map(str::to_owned)),
                Long("rounds") => options.rounds = parser.value()?.parse()?,
                Long("requests") => options.requests = Some(parser.value()?.parse()?),
                Long("seed") => options.seed = parser.value()?.parse()?,
                Long("lua") => options.lua = Some(parser.value()?.into()),
                Long("peer") => {
                    options.peer = Some(Peer::new(&parser.value()?.string()?, &parser.value()?.string()?)?)
                }
                Long("backend-port") => options.backend_port = parser.value()?.parse()?,
                Long("wrap") => options.wrap = Some(parser.value()?.string()?),
                Long("floor") => options.floor = true,
                _ => return Err(argument.unexpected().into()),
            }
        }
        ensure!(
            options.rounds > 0 && options.requests != Some(0),
            "--rounds and --requests must be at least 1"
        );
        ensure!(options.wrap.is_some() || !options.floor, "--floor needs --wrap");
        if options.peer.is_some() && options.backend_port == 0 {
            options.backend_port = PEER_BACKEND_PORT;
        }
        Ok(options)
    }
}

impl Peer {
    fn new(url: &str, id: &str) -> Result<Self> {
        let rest = url.strip_prefix("http://").context("the peer's URL must begin with http://")?;
        let (host, path) = rest.split_once('/').unwrap_or((rest, ""));
        let address = host.replace("localhost", "127.0.0.1").parse::<SocketAddr>().ok();
        let address = address.filter(|address| address.ip().is_loopback());
        let address = address.context("the peer's URL must name a loopback address and a port")?;
        let process = Process::parse(id)?;
        process.cpu_time().with_context(|| format!("can't watch process {id}"))?;
        Ok(Self { endpoint: Endpoint { address, path: format!("/{path}"), http2: false }, process })
    }
}
