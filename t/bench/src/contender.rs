//! A gateway that is running and warm, with the driver and the backend for its job.

use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Error, Result, anyhow};

use crate::Bench;
use crate::driver::{Driver, Endpoint};
use crate::inputs::{ALIAS_PREFIX, Inputs};
use crate::job::Job;
use crate::mock::Backend;
use crate::nginx::{Nginx, Router};
use crate::options::Peer;
use crate::process::Process;

/// Time for a worker to finish what it does after a reply, and to sleep, which updates its run time.
const SETTLE: Duration = Duration::from_millis(3);

pub(crate) struct Contender {
    pub(crate) driver: Driver,
    pub(crate) inputs: Rc<Inputs>,
    pub(crate) backend: Rc<Backend>,
    pub(crate) workers: Vec<Process>,
    /// Absent for a peer, which someone else runs.
    pub(crate) nginx: Option<Nginx>,
}

/// What one round of requests took.
pub(crate) struct Round {
    pub(crate) latencies: Vec<Duration>,
    pub(crate) cpu: Duration,
    pub(crate) elapsed: Duration,
    pub(crate) exchanges: usize,
}

impl Contender {
    pub(crate) async fn in_nginx(bench: &Bench, router: Router, job: Job) -> Result<Self> {
        let (served, prefix) =
            if router == Router::Floor { (job.unrouted(), "") } else { (job, ALIAS_PREFIX) };
        let (inputs, backend) = stage(bench, served);
        let nginx = Nginx::start(bench, router, &job, &inputs).await?;
        let endpoint = Endpoint { http2: job.http2, ..nginx.endpoint("/virtual/bench/mcp") };
        let driver = Driver::start(endpoint, inputs.clone(), Some(prefix)).await;
        let driver = driver.map_err(|error| explain(error, Some(&nginx)))?;
        Ok(Self { driver, inputs, backend, workers: nginx.workers.clone(), nginx: Some(nginx) })
    }

    pub(crate) async fn peer(bench: &Bench, peer: &Peer, job: Job) -> Result<Self> {
        let (inputs, backend) = stage(bench, job);
        let driver = Driver::start(peer.endpoint.clone(), inputs.clone(), None).await?;
        let workers = [vec![peer.process], peer.process.children()?].concat();
        Ok(Self { driver, inputs, backend, workers, nginx: None })
    }

    /// Goes on with the same gateway and sessions, and other requests or replies.
    pub(crate) fn change_job(&mut self, bench: &Bench, job: Job) {
        (self.inputs, self.backend) = stage(bench, job);
        self.driver.change_inputs(self.inputs.clone());
    }

    pub(crate) async fn round(&mut self, bench: &Bench, requests: usize) -> Result<Round> {
        self.measure(bench, requests).await.map_err(|error| explain(error, self.nginx.as_ref()))
    }

    async fn measure(&mut self, bench: &Bench, requests: usize) -> Result<Round> {
        bench.mocks.play(&self.backend);
        self.driver.prepare(requests).await?;
        let cpu = self.settled_cpu_time().await?;
        let (exchanges, start) = (bench.mocks.exchanges(), Instant::now());
        let latencies = self.driver.run(requests).await?;
        Ok(Round {
            latencies,
            elapsed: start.elapsed(),
            cpu: self.settled_cpu_time().await?.saturating_sub(cpu),
            exchanges: bench.mocks.exchanges() - exchanges,
        })
    }

    async fn settled_cpu_time(&self) -> Result<Duration> {
        tokio::time::sleep(SETTLE).await;
        self.workers.iter().map(|worker| worker.cpu_time()).sum()
    }
}

fn stage(bench: &Bench, job: Job) -> (Rc<Inputs>, Rc<Backend>) {
    let inputs = Rc::new(Inputs::new(job, bench.options.seed));
    let backend = Rc::new(Backend::new(inputs.clone()));
    bench.mocks.play(&backend);
    (inputs, backend)
}

fn explain(error: Error, nginx: Option<&Nginx>) -> Error {
    match nginx.and_then(Nginx::complaint) {
        Some(line) => anyhow!("{error:#}; nginx logged: {line}"),
        None => error,
    }
}
