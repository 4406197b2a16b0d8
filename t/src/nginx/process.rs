//! An nginx master that can't outlive the test, however the test ends.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::process::{Pid, Signal, kill_process};

use super::Config;
use crate::wait::POLL_INTERVAL;

pub(super) struct Process {
    master: Child,
    /// Leads nginx's process group, and kills it when its input closes: even if the test itself is killed.
    watchdog: Child,
}

impl Process {
    pub(super) fn spawn(prefix: &Path, config: &Config) -> Self {
        let watchdog = Command::new("sh")
            .args(["-c", "read -r _; kill -KILL 0"])
            .stdin(Stdio::piped())
            .process_group(0)
            .spawn()
            .expect("starting sh");
        let output = File::options().create(true).append(true).open(prefix.join("output.log"));
        let output = output.expect("creating output.log");
        let master = command(prefix, config)
            .stdout(output.try_clone().expect("a second descriptor"))
            .stderr(output)
            .process_group(pid(watchdog.id()).as_raw_nonzero().get())
            .spawn()
            .expect("starting nginx: is it installed, or NGINX_BINARY set?");
        Self { master, watchdog }
    }

    pub(super) fn signal(&mut self, signal: Signal) {
        if !self.has_exited() {
            kill_process(pid(self.master.id()), signal).expect("signalling nginx");
        }
    }

    pub(super) fn has_exited(&mut self) -> bool {
        self.master.try_wait().expect("the state of nginx").is_some()
    }

    /// Sends `signal`, and says whether nginx was gone within `limit`.
    pub(super) fn exits_on(&mut self, signal: Signal, limit: Duration) -> bool {
        self.signal(signal);
        let deadline = Instant::now() + limit;
        while !self.has_exited() && Instant::now() < deadline {
            thread::sleep(POLL_INTERVAL);
        }
        self.has_exited()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Waiting closes the watchdog's input.
        let _ = self.watchdog.wait();
        let _ = self.master.wait();
    }
}

pub(super) fn command(prefix: &Path, config: &Config) -> Command {
    let wrapper = env::var("NGINX_WRAPPER").unwrap_or_default();
    let binary = env::var("NGINX_BINARY").unwrap_or_else(|_| "/usr/sbin/nginx".to_owned());
    let mut words = wrapper.split_whitespace().chain([binary.as_str()]);
    let mut command = Command::new(words.next().expect("at least the binary"));
    command.args(words).arg("-p").arg(prefix).args(["-c", "nginx.conf", "-e", "error.log"]);
    command.env_remove("SECRET_KEY").envs(&config.environment).current_dir(prefix).stdin(Stdio::null());
    command
}

pub(super) fn pid(id: u32) -> Pid {
    i32::try_from(id).ok().and_then(Pid::from_raw).expect("a process id")
}
