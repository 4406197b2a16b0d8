//! What Linux tells about a process, and which CPU it runs on.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

#[derive(Clone, Copy)]
pub(crate) struct Process(pub(crate) Pid);

impl Process {
    pub(crate) fn parse(id: &str) -> Result<Self> {
        let positive = id.trim().parse().ok().filter(|id| *id > 0);
        positive.and_then(Pid::from_raw).map(Self).with_context(|| format!("{id:?} is not a process id"))
    }

    /// The time that all its threads have run, and no part of the time that they waited for a CPU.
    pub(crate) fn cpu_time(self) -> Result<Duration> {
        let mut total = Duration::ZERO;
        for thread in fs::read_dir(self.file("task")).context("the process is gone")? {
            // A thread may end while we look.
            let Ok(stat) = fs::read_to_string(thread?.path().join("schedstat")) else { continue };
            total += Duration::from_nanos(stat.split(' ').next().unwrap_or_default().parse()?);
        }
        Ok(total)
    }

    pub(crate) fn children(self) -> Result<Vec<Self>> {
        let processes =
            fs::read_dir("/proc")?.filter_map(|entry| Self::parse(entry.ok()?.file_name().to_str()?).ok());
        let own_id = self.0.as_raw_nonzero().get() as usize;
        Ok(processes.filter(|process| process.status("PPid").is_ok_and(|parent| parent == own_id)).collect())
    }

    /// Resident bytes that are neither files nor shared memory.
    pub(crate) fn heap(self) -> Result<usize> {
        Ok(self.status("RssAnon")? * 1024)
    }

    /// The most bytes that were resident since `forget_peak`.
    pub(crate) fn peak(self) -> Result<usize> {
        Ok(self.status("VmHWM")? * 1024)
    }

    pub(crate) fn forget_peak(self) -> Result<()> {
        Ok(fs::write(self.file("clear_refs"), "5")?)
    }

    fn status(self, field: &str) -> Result<usize> {
        let status = fs::read_to_string(self.file("status"))?;
        let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        Ok(value.with_context(|| format!("no {field} in /proc"))?.trim_end_matches("kB").trim().parse()?)
    }

    fn file(self, name: &str) -> String {
        format!("/proc/{}/{name}", self.0.as_raw_nonzero())
    }
}

/// The CPUs that we may use. The driver takes the first, and workers take them from the last.
pub(crate) struct Cpus(Vec<usize>);

impl Cpus {
    pub(crate) fn claim() -> Result<Self> {
        let allowed = sched_getaffinity(None)?;
        let cpus = Self((0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)).collect());
        pin(None, cpus.0[0])?;
        Ok(cpus)
    }

    pub(crate) fn count(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn seat(&self, workers: &[Process]) -> Result<()> {
        workers
            .iter()
            .zip(self.0.iter().rev().cycle())
            .try_for_each(|(worker, cpu)| pin(Some(worker.0), *cpu))
    }
}

fn pin(process: Option<Pid>, cpu: usize) -> Result<()> {
    let mut set = CpuSet::new();
    set.set(cpu);
    Ok(sched_setaffinity(process, &set)?)
}

pub(crate) fn cpu_model() -> String {
    let info = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    model.map_or(std::env::consts::ARCH, |(_, name)| name.trim()).to_owned()
}
