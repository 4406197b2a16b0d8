//! What the workers take of the machine, as /proc tells it.

use std::{env, fs};

use rustix::process::{Resource, Rlimit, getrlimit, prlimit};

use super::{Nginx, process};

impl Nginx {
    /// Whether the workers' memory is their own doing. Valgrind and sanitizers hold freed memory back.
    pub fn memory_is_measurable(&self) -> bool {
        ["NGINX_WRAPPER", "ASAN_OPTIONS"].iter().all(|name| env::var(name).unwrap_or_default().is_empty())
    }

    /// The bytes that the workers have resident now, without the shared zone and the code.
    pub fn private_memory(&self) -> usize {
        self.workers().into_iter().map(|pid| status_bytes(pid, "RssAnon:")).sum()
    }

    /// The most bytes that any worker has had resident.
    pub fn peak_memory(&self) -> usize {
        self.workers().into_iter().map(|pid| status_bytes(pid, "VmHWM:")).max().expect("a worker")
    }

    /// Lets each worker grow by `bytes` at most. Past that its allocations fail, and so does the test.
    pub fn cap_memory(&self, bytes: usize) {
        for pid in self.workers().into_iter().filter(|_| self.memory_is_measurable()) {
            let limit = Some((status_bytes(pid, "VmSize:") + bytes) as u64);
            prlimit(Some(process::pid(pid)), Resource::As, Rlimit { current: limit, maximum: limit })
                .expect("limiting a worker's memory");
        }
    }

    /// Keeps the workers from opening anything until `work` is done.
    pub async fn without_descriptors(&self, work: impl Future) {
        let limit = |limit| {
            for pid in self.workers() {
                prlimit(Some(process::pid(pid)), Resource::Nofile, limit).expect("limiting a worker's files");
            }
        };
        let usual = getrlimit(Resource::Nofile);
        limit(Rlimit { current: Some(0), ..usual });
        work.await;
        limit(usual);
    }

    /// How many files and sockets the workers have open.
    pub fn descriptors(&self) -> usize {
        let count = |pid| fs::read_dir(format!("/proc/{pid}/fd")).expect("a live worker").count();
        self.workers().into_iter().map(count).sum()
    }
}

fn status_bytes(pid: u32, field: &str) -> usize {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).expect("a live worker");
    let kilobytes = status.split_once(field).and_then(|(_, rest)| rest.split_whitespace().next());
    1024 * kilobytes.and_then(|number| number.parse::<usize>().ok()).expect("a size in /proc")
}
