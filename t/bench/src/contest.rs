//! Times the contenders of one row in interleaved rounds, so that a slow moment slows them all.

use std::time::Duration;

use anyhow::{Context, Result};

use crate::Bench;
use crate::contender::{Contender, Round};
use crate::nginx::{Nginx, Router};
use crate::rows::Row;

/// Short, so that the turns of one round meet the machine in the same state.
const ROUND: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Nginx(Router),
    /// The module at the row's other job.
    Baseline,
    Peer,
}

pub(crate) struct Figures {
    /// Microseconds of CPU per request, for each round.
    cpu_by_round: Vec<f64>,
    pub(crate) per_second: f64,
    pub(crate) p50: Duration,
    pub(crate) p99: Duration,
    /// Requests that the mocks answered for each of the client's.
    pub(crate) exchanges: f64,
    pub(crate) complaint: Option<String>,
}

struct Entrant {
    contender: Contender,
    requests: usize,
    rounds: Vec<Round>,
}

/// A contender that fails drops out, and the others go on.
pub(crate) async fn hold(bench: &Bench, row: &Row) -> Vec<(Role, Result<Figures>)> {
    let mut entrants = Vec::new();
    for role in roles(bench, row) {
        entrants.push((role, Entrant::warm_up(bench, row, role).await));
    }
    let count = entrants.len();
    for round in 0..bench.options.rounds {
        // Each round begins with another contender.
        for turn in round..round + count {
            let (_, slot) = &mut entrants[turn % count];
            let Ok(entrant) = slot else { continue };
            match entrant.contender.round(bench, entrant.requests).await {
                Ok(round) => entrant.rounds.push(round),
                Err(error) => *slot = Err(error),
            }
        }
    }
    entrants.into_iter().map(|(role, entrant)| (role, entrant.map(Entrant::figures))).collect()
}

fn roles(bench: &Bench, row: &Row) -> Vec<Role> {
    let mut roles = vec![Role::Nginx(Router::Floor), Role::Nginx(Router::Module)];
    if row.baseline.is_some() {
        roles.push(Role::Baseline);
    }
    if bench.options.lua.is_some() && row.job.suits_lua() {
        roles.extend([Role::Nginx(Router::Lua), Role::Nginx(Router::LuaKeepingMapping)]);
    }
    if bench.options.peer.is_some() && row.job.suits_peer() {
        roles.push(Role::Peer);
    }
    roles
}

impl Entrant {
    /// Warms a contender, and learns how many of its requests fill a round.
    async fn warm_up(bench: &Bench, row: &Row, role: Role) -> Result<Self> {
        let mut contender = match role {
            Role::Nginx(router) => Contender::in_nginx(bench, router, row.job).await?,
            Role::Baseline => {
                Contender::in_nginx(bench, Router::Module, row.baseline.as_ref().context("no baseline")?.job)
                    .await?
            }
            Role::Peer => {
                Contender::peer(bench, bench.options.peer.as_ref().context("no peer")?, row.job).await?
            }
        };
        let fewest = 2 * contender.inputs.job.concurrency();
        let mut requests = fewest;
        for goal in [ROUND / 2, ROUND] {
            let elapsed = contender.round(bench, requests).await?.elapsed;
            requests = fewest.max((requests as f64 * goal.div_duration_f64(elapsed)) as usize);
        }
        Ok(Self { contender, requests: bench.options.requests.unwrap_or(requests), rounds: Vec::new() })
    }

    fn figures(self) -> Figures {
        let requests = self.requests as f64;
        let rounds = || self.rounds.iter();
        let mut latencies: Vec<_> = self.rounds.iter().flat_map(|round| &round.latencies).copied().collect();
        latencies.sort();
        Figures {
            cpu_by_round: rounds().map(|round| round.cpu.as_secs_f64() * 1e6 / requests).collect(),
            per_second: median(rounds().map(|round| requests / round.elapsed.as_secs_f64())),
            p50: quantile(&latencies, 0.5),
            p99: quantile(&latencies, 0.99),
            exchanges: median(rounds().map(|round| round.exchanges as f64 / requests)),
            complaint: self.contender.nginx.as_ref().and_then(Nginx::complaint),
        }
    }
}

impl Figures {
    pub(crate) fn cpu(&self) -> f64 {
        median(self.cpu_by_round.iter().copied())
    }

    /// CPU as a multiple of `other`'s. It is compared round by round, because a virtual machine's speed
    /// changes in steps, and two medians can fall on different sides of one.
    pub(crate) fn times(&self, other: &Self) -> f64 {
        median(self.ratios(other))
    }

    /// Half the distance between the quartiles of the rounds' ratios.
    pub(crate) fn spread(&self, other: &Self) -> f64 {
        let ratios = sorted(self.ratios(other));
        (quantile(&ratios, 0.75) - quantile(&ratios, 0.25)) / 2.0
    }

    fn ratios(&self, other: &Self) -> impl Iterator<Item = f64> {
        self.cpu_by_round.iter().zip(&other.cpu_by_round).map(|(own, other)| own / other)
    }
}

pub(crate) fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    quantile(&sorted(values), 0.5)
}

fn sorted(values: impl IntoIterator<Item = f64>) -> Vec<f64> {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values
}

fn quantile<T: Copy>(sorted: &[T], part: f64) -> T {
    sorted[((sorted.len() - 1) as f64 * part).round() as usize]
}
