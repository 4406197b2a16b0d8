//! The tables, as Markdown that also lines up in a terminal. Lines are printed as they are measured.

use std::time::Duration;

use anyhow::Result;

use crate::contest::{Figures, Role};
use crate::memory::Gauge;
use crate::nginx::Router;
use crate::rows::Row;

/// Titles and widths. A negative width aligns to the left.
type Columns<const N: usize> = [(&'static str, isize); N];

const SPEED: Columns<10> = [
    ("Row", -28),
    ("Contender", -20),
    ("CPU µs", 8),
    ("x floor", 7),
    ("±", 5),
    ("req/s", 6),
    ("p50 ms", 6),
    ("p99 ms", 6),
    ("Exch.", 5),
    ("The module's target", -42),
];
const MEMORY: Columns<4> = [("Row", -25), ("What", -40), ("Measured", 10), ("Target", -24)];

#[derive(Default)]
pub(crate) struct Report {
    /// Each miss, with the factor by which it missed.
    misses: Vec<(f64, String)>,
    notes: Vec<String>,
    /// The floor or the module gave a wrong reply. A rival's is only noted.
    pub(crate) failed: bool,
}

impl Report {
    pub(crate) fn begin_speed(&self) {
        println!("\nCPU is run time per request. Ratios are taken per round, and ± spans their middle half.");
        println!("Exch. counts what /validate, the vend, the store and the backends answered per request.");
        heading(&SPEED);
    }

    pub(crate) fn begin_memory(&self) {
        heading(&MEMORY);
    }

    pub(crate) fn speed(&mut self, row: &Row, results: &[(Role, Result<Figures>)]) {
        let figures_of = |router| {
            let (_, figures) = results.iter().find(|(role, _)| *role == Role::Nginx(router))?;
            figures.as_ref().ok()
        };
        let (floor, ours) = (figures_of(Router::Floor), figures_of(Router::Module));
        for (index, (role, figures)) in results.iter().enumerate() {
            let mut cells: [String; 10] = Default::default();
            let label = label(row, *role);
            match figures {
                Ok(figures) => {
                    let target =
                        floor.zip(ours).map(|(floor, ours)| self.target(row, *role, floor, ours, figures));
                    cells[2..].clone_from_slice(&[
                        format!("{:.1}", figures.cpu()),
                        floor.map_or(String::new(), |floor| format!("{:.2}", figures.times(floor))),
                        floor.map_or(String::new(), |floor| format!("{:.2}", figures.spread(floor))),
                        format!("{:.0}", figures.per_second),
                        milliseconds(figures.p50),
                        milliseconds(figures.p99),
                        format!("{:.1}", figures.exchanges),
                        target.unwrap_or_default(),
                    ]);
                    if let Some(line) = &figures.complaint {
                        self.notes.push(format!("{}, {label}: nginx logged: {line}", row.name));
                    }
                }
                Err(error) => {
                    cells[2] = "failed".to_owned();
                    self.failed |=
                        matches!(role, Role::Nginx(Router::Floor | Router::Module) | Role::Baseline);
                    self.notes.push(format!("{}, {label}: {error:#}", row.name));
                }
            }
            if index == 0 {
                cells[0].clone_from(&row.name);
            }
            cells[1] = label;
            line(&SPEED, cells);
        }
    }

    pub(crate) fn memory(&mut self, gauge: &Gauge, reading: Result<f64>) {
        let Gauge { name, what, unit, limit, .. } = gauge;
        let (measured, target) = match reading {
            Ok(value) => {
                let measured = format!("{value:.1} {unit}");
                let target = format!("at most {limit} {unit}");
                let verdict = self.judge(value / limit, format!("{name}: {measured}, {target}"));
                (measured, format!("{target}: {verdict}"))
            }
            Err(error) => {
                self.failed = true;
                self.notes.push(format!("{name}: {error:#}"));
                ("failed".to_owned(), String::new())
            }
        };
        line(&MEMORY, [name.to_string(), what.to_string(), measured, target]);
    }

    pub(crate) fn end(&mut self) {
        self.misses.sort_by(|a, b| b.0.total_cmp(&a.0));
        list("Missed targets, the worst first", self.misses.iter().map(|(_, text)| text));
        list("Failures and log lines", self.notes.iter());
    }

    /// The module's target against the contender in `role`, whose figures are `theirs`.
    fn target(&mut self, row: &Row, role: Role, floor: &Figures, ours: &Figures, theirs: &Figures) -> String {
        let at_most =
            |ratio: f64, what, limit| (ratio / limit, format!("{ratio:.2}x {what}, at most {limit}x"));
        let lead = theirs.times(ours);
        let (excess, text) = match (role, &row.baseline, row.lead) {
            (Role::Nginx(Router::Floor), ..) => return String::new(),
            (Role::Nginx(Router::Module), ..) => at_most(ours.times(floor), "floor", row.limit),
            (Role::Baseline, Some(baseline), _) => {
                at_most(ours.times(theirs), baseline.label, baseline.limit)
            }
            (Role::Nginx(Router::Lua), _, Some(least)) => {
                (least / lead, format!("lead {lead:.1}x, at least {least}x"))
            }
            _ => return format!("lead {lead:.1}x"),
        };
        format!("{text}: {}", self.judge(excess, format!("{}: {text}", row.name)))
    }

    fn judge(&mut self, excess: f64, miss: String) -> &'static str {
        if excess <= 1.0 {
            return "met";
        }
        self.misses.push((excess, miss));
        "MISSED"
    }
}

fn label(row: &Row, role: Role) -> String {
    match role {
        Role::Nginx(Router::Floor) => "floor".to_owned(),
        Role::Nginx(Router::Module) => "module".to_owned(),
        Role::Nginx(Router::Lua) => "Lua".to_owned(),
        Role::Nginx(Router::LuaKeepingMapping) => "Lua, mapping kept".to_owned(),
        Role::Baseline => format!("module, {}", row.baseline.as_ref().map_or("", |baseline| baseline.label)),
        Role::Peer => "peer".to_owned(),
    }
}

fn milliseconds(time: Duration) -> String {
    let value = time.as_secs_f64() * 1e3;
    format!("{value:.*}", if value < 100.0 { 2 } else { 0 })
}

fn heading<const N: usize>(columns: &Columns<N>) {
    println!();
    line(columns, columns.map(|(title, _)| title.to_owned()));
    line(
        columns,
        columns.map(|(_, width)| "-".repeat(width.unsigned_abs() - 1) + if width < 0 { "-" } else { ":" }),
    );
}

fn line<const N: usize>(columns: &Columns<N>, cells: [String; N]) {
    for ((_, width), cell) in columns.iter().zip(cells) {
        let size = width.unsigned_abs();
        if *width < 0 { print!("| {cell:<size$} ") } else { print!("| {cell:>size$} ") }
    }
    println!("|");
}

fn list<'a>(title: &str, items: impl ExactSizeIterator<Item = &'a String>) {
    if items.len() > 0 {
        println!("\n{title}:\n");
        items.for_each(|item| println!("- {item}"));
    }
}
