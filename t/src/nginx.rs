//! Real nginx with the module, in a temporary folder.

mod config;
mod log;
mod process;
mod steering;
mod usage;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;
use std::{fs, thread};

use rustix::process::{Signal, kill_process};
use tempfile::TempDir;

pub use self::config::Config;
use self::log::Declared;
use self::process::Process;
use crate::wait::patience;
use crate::{Client, Port, eventually, stretched};

/// The root of this checkout.
pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("t/ is inside the repository")
}

/// A running nginx. Dropping it stops it, and fails the test on a crash, on a sanitizer's report, and on any
/// line from `warn` up that was not declared with [`expect_log`](Self::expect_log) or
/// [`allow_log`](Self::allow_log).
pub struct Nginx {
    process: Mutex<Process>,
    config: Mutex<Config>,
    declared: Mutex<Declared>,
    port: Port,
    prefix: TempDir,
}

impl Nginx {
    pub async fn start(config: Config) -> Self {
        let (prefix, port) = (new_prefix(), Port::reserve());
        config.write(prefix.path(), port.address());
        let nginx = Self {
            process: Mutex::new(Process::spawn(prefix.path(), &config)),
            config: Mutex::new(config),
            declared: Mutex::default(),
            port,
            prefix,
        };
        nginx.wait_for_workers(0).await;
        nginx
    }

    /// Runs `nginx -t`, and returns what it printed: as `Ok` if it accepts the config.
    pub fn check(config: &Config) -> Result<String, String> {
        let (prefix, port) = (new_prefix(), Port::reserve());
        config.write(prefix.path(), port.address());
        let output = process::command(prefix.path(), config).arg("-t").output().expect("running nginx -t");
        let text = String::from_utf8_lossy(&output.stderr).into_owned();
        assert!(!text.contains("dlopen()"), "nginx can't load the module: {text}");
        assert!(text.lines().all(|line| line.starts_with("nginx: ")), "foreign output from nginx -t: {text}");
        match output.status.code() {
            Some(0) => Ok(text),
            Some(1) => Err(text),
            _ => panic!("nginx -t ended with {}: {text}", output.status),
        }
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address())
    }

    /// A client of `path`, with no credential and no session yet.
    pub fn client_at(&self, path: &str) -> Client {
        Client::new(self.url(path))
    }

    /// Where a path relative to nginx.conf is.
    pub fn path(&self, relative: &str) -> PathBuf {
        self.prefix.path().join(relative)
    }

    /// Overwrites a file in place.
    pub fn write(&self, relative: &str, content: impl AsRef<[u8]>) {
        config::write_file(&self.path(relative), content.as_ref());
    }

    /// A file's text: empty if it doesn't exist yet.
    pub fn read(&self, relative: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(relative)).unwrap_or_default()).into_owned()
    }

    /// Reloads, and returns once only new workers accept connections.
    pub async fn reload(&self) {
        let (old, started) = (self.workers(), self.started_workers().len());
        self.process.lock().unwrap().signal(Signal::HUP);
        self.wait_for_workers(started).await;
        for pid in old {
            self.wait_for_log(&format!(" {pid}#*: gracefully shutting down")).await;
        }
    }

    pub async fn reload_with(&self, config: Config) {
        config.write(self.prefix.path(), self.address());
        *self.config.lock().unwrap() = config;
        self.reload().await;
    }

    /// Stops and starts nginx on the same port, which empties its shared memory.
    pub async fn restart(&self) {
        let started = self.started_workers().len();
        assert!(self.stop(), "nginx did not stop");
        *self.process.lock().unwrap() = Process::spawn(self.prefix.path(), &self.config.lock().unwrap());
        self.wait_for_workers(started).await;
    }

    /// The process ids of the workers that accept connections.
    pub fn workers(&self) -> Vec<u32> {
        let killed = &self.declared.lock().unwrap().killed_workers;
        let newest_first = self.started_workers().into_iter().rev();
        let count = self.config.lock().unwrap().worker_count();
        newest_first.filter(|pid| !killed.contains(pid)).take(count).collect()
    }

    /// Kills one of the [`workers`](Self::workers) outright, and waits for its replacement.
    pub async fn kill_worker(&self, pid: u32) {
        let started = self.started_workers();
        assert!(started.contains(&pid), "{pid} is not a worker of this nginx");
        self.declared.lock().unwrap().killed_workers.push(pid);
        kill_process(process::pid(pid), Signal::KILL).expect("killing a worker");
        eventually("a new worker", async || self.started_workers().len() > started.len()).await;
    }

    /// The error log so far, from level `info` up.
    pub fn log(&self) -> String {
        self.read("error.log")
    }

    /// The lines that contain `pattern`, in which `*` stands for any text.
    pub fn log_lines(&self, pattern: &str) -> Vec<String> {
        self.log().lines().filter(|line| log::matches(pattern, line)).map(str::to_owned).collect()
    }

    /// Declares lines that must be in the log by the end of the test.
    pub fn expect_log(&self, pattern: &str) {
        self.declared.lock().unwrap().required.push(pattern.to_owned());
    }

    /// Declares lines that may be in the log.
    pub fn allow_log(&self, pattern: &str) {
        self.declared.lock().unwrap().allowed.push(pattern.to_owned());
    }

    /// Declares a line, and waits for it.
    pub async fn wait_for_log(&self, pattern: &str) {
        self.expect_log(pattern);
        eventually(&format!("the log line {pattern:?}"), async || !self.log_lines(pattern).is_empty()).await;
    }

    /// Ends nginx, and says whether it obeyed.
    fn stop(&self) -> bool {
        let mut process = self.process.lock().unwrap();
        // Only a graceful exit makes workers log the connections that they leaked.
        if process.exits_on(Signal::QUIT, stretched(Duration::from_millis(300))) {
            return true;
        }
        // A request is still under way. Once it is cut short, older nginx reports that as a leak too.
        self.allow_log("[alert]*open socket * left in connection");
        self.allow_log("[alert]*: aborting");
        process.exits_on(Signal::TERM, patience())
    }

    fn started_workers(&self) -> Vec<u32> {
        let pid = |line: &str| line.split_once(": start worker process ")?.1.parse().ok();
        self.log().lines().filter_map(pid).collect()
    }

    async fn wait_for_workers(&self, started_before: usize) {
        let wanted = started_before + self.config.lock().unwrap().worker_count();
        eventually("nginx to start its workers", async || {
            assert!(!self.process.lock().unwrap().has_exited(), "nginx exited: {}", self.read("output.log"));
            self.started_workers().len() >= wanted
        })
        .await;
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        let stopped = !self.process.is_poisoned() && self.stop();
        let log = self.log();
        if thread::panicking() {
            let lines: Vec<_> = log.lines().filter(|line| !line.contains("[notice]")).collect();
            eprintln!("error.log:\n{}", lines[lines.len().saturating_sub(40)..].join("\n"));
            return;
        }
        let mut complaints = self.declared.lock().unwrap().complaints(&log);
        // What nginx itself prints is in its log too.
        let output = self.read("output.log");
        complaints.extend(output.lines().filter(|line| !line.starts_with("nginx: [")).map(str::to_owned));
        complaints.truncate(100);
        assert!(complaints.is_empty(), "the error log is not as declared:\n{}", complaints.join("\n"));
        assert!(stopped, "nginx did not stop");
    }
}

fn new_prefix() -> TempDir {
    TempDir::with_prefix("mcp-router-").expect("a temporary folder")
}
