//! The load: a fixed number of lanes, each with one request in flight, and every reply checked.

mod check;
mod client;
mod lane;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::stream::{FuturesUnordered, TryStreamExt};
use tokio::time::timeout;

use self::client::{Client, Session};
pub(crate) use self::lane::{Endpoint, Lane};
use crate::inputs::Inputs;
use crate::job::Ask;

/// Long enough for a worker under valgrind on a busy machine.
const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) struct Driver {
    endpoint: Endpoint,
    client: Client,
    lanes: Vec<Lane>,
    sessions: Vec<Session>,
    /// Sessions take turns across rounds too, or a round would reach only the first of many.
    turn: usize,
}

impl Driver {
    /// Connects, opens the job's sessions and uses each once. A missing `prefix` is learnt from the list.
    pub(crate) async fn start(endpoint: Endpoint, inputs: Rc<Inputs>, prefix: Option<&str>) -> Result<Self> {
        let job = inputs.job;
        let lanes = Lane::connect_many(&endpoint, job.concurrency()).await?;
        let client = Client::new(inputs, prefix.unwrap_or_default());
        let mut driver = Self { endpoint, client, lanes, sessions: Vec::new(), turn: 0 };
        driver.open_sessions(job.sessions).await?;
        if prefix.is_none() {
            let learnt = driver.client.learn_prefix(&mut driver.lanes[0], &driver.sessions[0]);
            timeout(PATIENCE, learnt).await.context("no list in time")??;
        }
        driver.run(job.sessions).await?;
        Ok(driver)
    }

    pub(crate) fn change_inputs(&mut self, inputs: Rc<Inputs>) {
        self.client.change_inputs(inputs);
    }

    /// Does what the next `count` requests need and what isn't part of their cost.
    pub(crate) async fn prepare(&mut self, count: usize) -> Result<()> {
        if self.client.inputs.job.ask == Ask::FirstCall {
            self.open_sessions(count).await?;
        }
        Ok(())
    }

    /// Sends the job's request `count` times, and returns the latencies.
    pub(crate) async fn run(&mut self, count: usize) -> Result<Vec<Duration>> {
        let Self { client, lanes, sessions, turn, .. } = self;
        let first = std::mem::replace(turn, *turn + count);
        spread(lanes, count, async |lane, index| {
            client.ask(lane, &sessions[(first + index) % sessions.len()]).await
        })
        .await
    }

    /// Sends one request, whose reply has to wait for a client that doesn't read.
    pub(crate) async fn run_stalled(&mut self, stall: Duration) -> Result<()> {
        self.lanes[0].stall_once(stall);
        timeout(PATIENCE, self.client.ask(&mut self.lanes[0], &self.sessions[0]))
            .await
            .context("no reply in time")?
    }

    /// Opens a listening stream for each session. They last as long as the lanes that are returned.
    pub(crate) async fn listen(&self) -> Result<Vec<Lane>> {
        let mut lanes = Lane::connect_many(&self.endpoint, self.sessions.len()).await?;
        for (lane, session) in lanes.iter_mut().zip(&self.sessions) {
            timeout(PATIENCE, self.client.listen(lane, session)).await.context("no stream in time")??;
        }
        Ok(lanes)
    }

    async fn open_sessions(&mut self, count: usize) -> Result<()> {
        let opened = RefCell::new(Vec::with_capacity(count));
        spread(&mut self.lanes, count, async |lane, index| {
            let session = self.client.open(lane, index).await?;
            opened.borrow_mut().push(session);
            Ok(())
        })
        .await
        .context("opening a session")?;
        self.sessions = opened.into_inner();
        Ok(())
    }
}

/// Takes `count` steps, each on the next lane that is free, and times them.
async fn spread(
    lanes: &mut [Lane],
    count: usize,
    step: impl AsyncFn(&mut Lane, usize) -> Result<()>,
) -> Result<Vec<Duration>> {
    let begun = Cell::new(0);
    let work = async |lane: &mut Lane| {
        let mut latencies = Vec::new();
        while begun.get() < count {
            let index = begun.replace(begun.get() + 1);
            let start = Instant::now();
            timeout(PATIENCE, step(lane, index)).await.context("no reply in time")??;
            latencies.push(start.elapsed());
        }
        Ok(latencies)
    };
    lanes.iter_mut().map(&work).collect::<FuturesUnordered<_>>().try_concat().await
}
