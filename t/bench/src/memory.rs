//! What the module holds, and the longest that it keeps a worker from other requests.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio::time::{sleep, timeout};

use crate::Bench;
use crate::contender::Contender;
use crate::contest::median;
use crate::driver::Lane;
use crate::job::{CALL, Era, Framing, Job, KB, MB, Setup, Watching};
use crate::nginx::{Nginx, Router, mapping};

const SESSIONS: usize = 50_000;
const STREAMS: usize = 400;

pub(crate) struct Gauge {
    pub(crate) name: &'static str,
    pub(crate) what: &'static str,
    pub(crate) unit: &'static str,
    pub(crate) limit: f64,
    probe: Probe,
}

#[derive(Clone, Copy)]
enum Probe {
    Session,
    Stream(Era),
    Reply(Framing),
    Reload,
}

pub(crate) fn all() -> Vec<Gauge> {
    let gauge = |name, what, probe| {
        let (limit, unit) = match probe {
            Probe::Session => (1024.0, "B"),
            Probe::Stream(_) => (64.0, "KB"),
            // Constant memory: the buffers of one request, and what the allocator keeps around them.
            Probe::Reply(_) => (1024.0, "KB"),
            Probe::Reload => (10.0, "ms"),
        };
        Gauge { name, what, unit, limit, probe }
    };
    vec![
        gauge("memory-session", "Shared memory per session, of 50,000", Probe::Session),
        gauge("memory-stream", "Heap per idle GET stream", Probe::Stream(Era::Session)),
        gauge("memory-listen", "Heap per idle subscriptions/listen", Probe::Stream(Era::Stateless)),
        gauge("memory-reply-json", "Worker growth for a 50 MB JSON reply", Probe::Reply(Framing::Json)),
        gauge("memory-reply-events", "Worker growth for a 50 MB event", Probe::Reply(Framing::Events)),
        gauge("mapping-reload", "Longest stall while 5,000 tools reload", Probe::Reload),
    ]
}

impl Gauge {
    pub(crate) async fn read(&self, bench: &Bench) -> Result<f64> {
        match self.probe {
            Probe::Session => bytes_per_session(bench).await,
            Probe::Stream(era) => Ok(bytes_per_stream(bench, era).await? / KB as f64),
            Probe::Reply(framing) => Ok(growth_for_reply(bench, framing).await? as f64 / KB as f64),
            Probe::Reload => Ok(stall_for_reload(bench).await? * 1e3),
        }
    }
}

/// Each session has one backend session, and all must fit in the default zone.
async fn bytes_per_session(bench: &Bench) -> Result<f64> {
    let job = Job { sessions: SESSIONS, watching: Watching::Everything, ..CALL };
    let contender = Contender::in_nginx(bench, Router::Module, job).await?;
    let mut metrics = Lane::connect(&nginx_of(&contender)?.endpoint("/metrics")).await?;
    let held = metric(&mut metrics, "mcp_sessions").await?;
    let evicted = metric(&mut metrics, "mcp_zone_evictions_total").await?;
    ensure!(
        held == SESSIONS as f64 && evicted == 0.0,
        "the zone holds {held} sessions, and evicted {evicted} records"
    );
    Ok(metric(&mut metrics, "mcp_zone_used_bytes").await? / held)
}

/// A stream includes nginx's own memory for the request, and the stream to its backend.
async fn bytes_per_stream(bench: &Bench, era: Era) -> Result<f64> {
    let job = Job { sessions: STREAMS, client_era: era, backend_era: era, setup: Setup::Mapping, ..CALL };
    let contender = Contender::in_nginx(bench, Router::Module, job).await?;
    let worker = contender.workers[0];
    let before = worker.heap()?;
    let _streams = contender.driver.listen().await?;
    sleep(Duration::from_millis(500)).await;
    ensure!(contender.backend.streams() > 0, "no stream reached the backend");
    Ok(worker.heap()?.saturating_sub(before) as f64 / STREAMS as f64)
}

/// The client is slow to begin reading, which tempts a gateway to take the whole reply from the backend.
async fn growth_for_reply(bench: &Bench, framing: Framing) -> Result<usize> {
    // Warmed with small replies: after a large one, the allocator might have the room already.
    let small = Job { sessions: 1, framing, ..CALL };
    let mut contender = Contender::in_nginx(bench, Router::Module, small).await?;
    contender.change_job(bench, Job { reply_bytes: 50 * MB, ..small });
    let worker = contender.workers[0];
    worker.forget_peak()?;
    let before = worker.peak()?;
    contender.driver.run_stalled(Duration::from_millis(500)).await?;
    Ok(worker.peak()?.saturating_sub(before))
}

/// The most seconds that a page waited for one turn of the event loop, in the median of several reloads.
async fn stall_for_reload(bench: &Bench) -> Result<f64> {
    const LOADS: &str = "mcp_mapping_loads_total";
    let job = Job { items: 5000, watching: Watching::Everything, ..CALL };
    let mut contender = Contender::in_nginx(bench, Router::Module, job).await?;
    let mut metrics = Lane::connect(&nginx_of(&contender)?.endpoint("/metrics")).await?;
    let mut page = Lane::connect(&nginx_of(&contender)?.endpoint("/alive")).await?;
    let mut stalls = Vec::new();
    for revision in 1..=bench.options.rounds {
        let loads = metric(&mut metrics, LOADS).await?;
        mapping::write(nginx_of(&contender)?.folder(), &contender.inputs, revision)?;
        let loaded = Cell::new(false);
        let call_until_loaded = async {
            while metric(&mut metrics, LOADS).await? == loads {
                contender.driver.run(1).await?;
                sleep(Duration::from_millis(20)).await;
            }
            // The first call on the new table, and dropping the old one, belong to the reload.
            contender.driver.run(1).await?;
            sleep(Duration::from_millis(20)).await;
            loaded.set(true);
            anyhow::Ok(())
        };
        let watch = async {
            let mut longest = Duration::ZERO;
            while !loaded.get() {
                let start = Instant::now();
                page.get().await?;
                longest = longest.max(start.elapsed());
            }
            Ok(longest)
        };
        let both = async { tokio::try_join!(call_until_loaded, watch) };
        let ((), longest) =
            timeout(Duration::from_secs(10), both).await.context("the mapping was not reloaded")??;
        stalls.push(longest.as_secs_f64());
    }
    Ok(median(stalls))
}

/// The sum of a metric over its labels.
async fn metric(metrics: &mut Lane, name: &str) -> Result<f64> {
    let page = metrics.get().await?;
    ensure!(page.status() == "200", "the metrics have status {}", page.status());
    let samples =
        str::from_utf8(&page.body)?.lines().filter(|line| line.split([' ', '{']).next() == Some(name));
    samples.map(|line| Ok(line.rsplit(' ').next().unwrap_or_default().parse::<f64>()?)).sum()
}

fn nginx_of(contender: &Contender) -> Result<&Nginx> {
    contender.nginx.as_ref().context("not our own nginx")
}
