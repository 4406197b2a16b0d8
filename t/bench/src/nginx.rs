//! One nginx, in a temporary folder of its own.

mod config;
mod lua;
pub(crate) mod mapping;

use std::fs;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::Bench;
use crate::driver::Endpoint;
use crate::inputs::Inputs;
use crate::job::Job;
use crate::process::Process;

/// What serves the endpoint.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Router {
    /// `proxy_pass`, which understands nothing of what it carries.
    Floor,
    Module,
    Lua,
    /// The Lua router without its largest cost, which is decoding the mapping for each request.
    LuaKeepingMapping,
}

/// The nginx program, and what `nginx -V` says about it.
pub(crate) struct Binary {
    path: PathBuf,
    pub(crate) version: String,
    modules: PathBuf,
}

impl Binary {
    pub(crate) fn inspect(path: &Path) -> Result<Self> {
        let output =
            Command::new(path).arg("-V").output().with_context(|| format!("can't run {}", path.display()))?;
        let text = String::from_utf8_lossy(&output.stderr);
        let after = |prefix| text.split_whitespace().find_map(|word| word.strip_prefix(prefix));
        Ok(Self {
            path: path.to_owned(),
            version: after("nginx/").context("nginx -V gives no version")?.to_owned(),
            modules: after("--modules-path=").unwrap_or("/usr/lib/nginx/modules").into(),
        })
    }

    fn has_http2_directive(&self) -> bool {
        self.version.split('.').map(|part| part.parse().unwrap_or(0)).ge([1, 25, 1])
    }
}

pub(crate) struct Nginx {
    child: Child,
    address: SocketAddr,
    pub(crate) workers: Vec<Process>,
    folder: TempDir,
}

impl Nginx {
    /// Starts nginx for `job`. Under `--wrap` it is a single process.
    pub(crate) async fn start(bench: &Bench, router: Router, job: &Job, inputs: &Inputs) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("mcp-router-bench-").tempdir()?;
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        config::Site { bench, router, job, inputs, address, folder: folder.path() }.write()?;

        let mut command = Command::new("sh");
        let wrap = bench.options.wrap.as_deref();
        command.arg("-c").arg(format!(r#"exec {} "$@""#, wrap.unwrap_or_default())).arg("sh");
        command.arg(&bench.nginx.path).arg("-p").arg(folder.path()).args([
            "-c",
            "nginx.conf",
            "-e",
            "error.log",
        ]);
        command.env("SECRET_KEY", &inputs.token_padding[..64]).stdin(Stdio::null());
        if wrap.is_none() {
            // The error log has all that nginx would say here.
            command.stderr(Stdio::null());
        }

        let mut nginx = Self { child: command.spawn()?, address, workers: Vec::new(), folder };
        let deadline = Instant::now() + Duration::from_secs(60);
        while wrap.map_or(job.workers, |_| 1) > nginx.workers.len() {
            if let Some(status) = nginx.child.try_wait()? {
                bail!("nginx didn't start: {}", nginx.complaint().unwrap_or(status.to_string()));
            }
            ensure!(Instant::now() < deadline, "nginx didn't start in time");
            tokio::time::sleep(Duration::from_millis(10)).await;
            if let Some(master) = nginx.master() {
                nginx.workers = if wrap.is_some() { vec![master] } else { master.children()? };
            }
        }
        bench.cpus.seat(&nginx.workers)?;
        Ok(nginx)
    }

    pub(crate) fn endpoint(&self, path: &str) -> Endpoint {
        Endpoint { address: self.address, path: path.to_owned(), http2: false }
    }

    pub(crate) fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// The first line of the error log.
    pub(crate) fn complaint(&self) -> Option<String> {
        fs::read_to_string(self.folder().join("error.log")).ok()?.lines().next().map(str::to_owned)
    }

    /// nginx writes its id once it listens. Under a tool, that may not be our child's.
    fn master(&self) -> Option<Process> {
        Process::parse(&fs::read_to_string(self.folder().join("nginx.pid")).ok()?).ok()
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            let id = self.master().map_or(Pid::from_child(&self.child), |master| master.0);
            let _ = kill_process(id, Signal::TERM);
            // A wrapping tool writes its report now.
            let _ = self.child.wait();
        }
    }
}
