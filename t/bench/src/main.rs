//! Measures the module beside its floor, which is nginx proxying the same bytes without understanding them.
//!
//! [`rows`] says what is measured. For each row, [`contest`] starts an [`nginx`] per contender, and the
//! [`driver`] loads them in turns. The driver and the [`mock`]s share one thread on one CPU, so that the
//! worker under test has another to itself. [`memory`] has the figures that aren't CPU.

mod contender;
mod contest;
mod driver;
mod inputs;
mod job;
mod memory;
mod mock;
mod nginx;
mod options;
mod process;
mod report;
mod rows;
mod wire;

use std::process::ExitCode;

use anyhow::{Result, anyhow, bail, ensure};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::LocalSet;

use crate::contender::Contender;
use crate::memory::Gauge;
use crate::mock::Mocks;
use crate::nginx::{Binary, Router};
use crate::options::{Options, USAGE};
use crate::process::Cpus;
use crate::report::Report;
use crate::rows::Row;

/// What all rows share.
struct Bench {
    options: Options,
    nginx: Binary,
    mocks: Mocks,
    cpus: Cpus,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    LocalSet::new().run_until(run_until_stopped()).await.map_or_else(
        |error| {
            eprintln!("bench: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// A signal drops the run, which stops each nginx and removes its folder.
async fn run_until_stopped() -> Result<()> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    tokio::select! {
        outcome = run(Options::parse()?) => outcome,
        _ = interrupt.recv() => Err(anyhow!("interrupted")),
        _ = terminate.recv() => Err(anyhow!("terminated")),
    }
}

async fn run(options: Options) -> Result<()> {
    let (rows, gauges) = select(&options.only)?;
    if options.help {
        print!("{USAGE}");
        return Ok(());
    }
    if options.list {
        names(&rows, &gauges).for_each(|name| println!("{name}"));
        return Ok(());
    }
    let bench = Bench {
        nginx: Binary::inspect(&options.nginx)?,
        mocks: Mocks::start(options.backend_port)?,
        cpus: Cpus::claim()?,
        options,
    };
    match (&bench.options.wrap, &rows[..]) {
        (None, _) => compare(&bench, &rows, &gauges).await,
        (Some(_), [row]) => profile(&bench, row).await,
        (Some(_), _) => bail!("--wrap needs --only with one row of the speed table"),
    }
}

fn select(patterns: &[String]) -> Result<(Vec<Row>, Vec<Gauge>)> {
    let (mut rows, mut gauges) = (rows::all(), memory::all());
    let mut chosen = Vec::new();
    for pattern in patterns {
        let mut matches: Vec<_> = names(&rows, &gauges).filter(|name| name.contains(pattern)).collect();
        ensure!(!matches.is_empty(), "no row matches {pattern:?}; --list names them");
        if matches.contains(&pattern.as_str()) {
            matches = vec![pattern];
        }
        chosen.extend(matches.into_iter().map(str::to_owned));
    }
    let wanted = |name: &str| patterns.is_empty() || chosen.iter().any(|choice| choice == name);
    rows.retain(|row| wanted(&row.name));
    gauges.retain(|gauge| wanted(gauge.name));
    Ok((rows, gauges))
}

fn names<'a>(rows: &'a [Row], gauges: &'a [Gauge]) -> impl Iterator<Item = &'a str> {
    rows.iter().map(|row| row.name.as_str()).chain(gauges.iter().map(|gauge| gauge.name))
}

async fn compare(bench: &Bench, rows: &[Row], gauges: &[Gauge]) -> Result<()> {
    let Bench { options: Options { rounds, seed, .. }, nginx, cpus, .. } = bench;
    let machine = format!("{} CPUs ({})", cpus.count(), process::cpu_model());
    println!("nginx {} on {machine}, the median of {rounds} rounds, seed {seed}.", nginx.version);

    let mut report = Report::default();
    if !rows.is_empty() {
        report.begin_speed();
    }
    for row in rows {
        report.speed(row, &contest::hold(bench, row).await);
    }
    if !gauges.is_empty() {
        report.begin_memory();
    }
    for gauge in gauges {
        report.memory(gauge, gauge.read(bench).await);
    }
    report.end();
    ensure!(!report.failed, "some rows failed");
    Ok(())
}

/// Runs one contender under the tool of `--wrap`, which reports when nginx exits.
async fn profile(bench: &Bench, row: &Row) -> Result<()> {
    let router = if bench.options.floor { Router::Floor } else { Router::Module };
    let requests = bench.options.requests.unwrap_or(1000);
    let round = Contender::in_nginx(bench, router, row.job).await?.round(bench, requests).await?;
    println!(
        "{}: {} checked requests made {} exchanges, after {} sessions were opened and used once. Seed {}.",
        row.name,
        round.latencies.len(),
        round.exchanges,
        row.job.sessions,
        bench.options.seed
    );
    Ok(())
}
