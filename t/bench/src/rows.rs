//! Every row of the table, with its targets.

use crate::job::{Ask, CALL, Egress, Era, Framing, Job, KB, Kind, MB, Setup, Shape, Watching};

pub(crate) struct Row {
    pub(crate) name: String,
    pub(crate) job: Job,
    /// The most CPU that the module may take, as a multiple of the floor's.
    pub(crate) limit: f64,
    /// The least that the Lua router should take, as a multiple of the module's.
    pub(crate) lead: Option<f64>,
    pub(crate) baseline: Option<Baseline>,
}

/// The module at another job, timed in the same rounds.
pub(crate) struct Baseline {
    pub(crate) label: &'static str,
    pub(crate) job: Job,
    /// The most CPU that the row's own job may take, as a multiple of this one's.
    pub(crate) limit: f64,
}

fn row(name: impl Into<String>, job: Job) -> Row {
    Row { name: name.into(), job, limit: 1.5, lead: None, baseline: None }
}

impl Row {
    fn headline(self, limit: f64, lead: f64) -> Self {
        Self { limit, lead: Some(lead), ..self }
    }

    fn against(self, label: &'static str, job: Job, limit: f64) -> Self {
        Self { baseline: Some(Baseline { label, job, limit }), ..self }
    }

    /// This row, and then the same with 8 KB of arguments and a reply of 256 KB.
    fn small_and_large(self) -> [Self; 2] {
        let job = Job { argument_bytes: 8 * KB, reply_bytes: 256 * KB, ..self.job };
        let large = row(format!("{}-large", self.name), job);
        [self, large]
    }
}

pub(crate) fn all() -> Vec<Row> {
    [headlines(), sizes(), paths(), handshakes(), lists(), scaling()].into_iter().flatten().collect()
}

fn headlines() -> Vec<Row> {
    vec![
        row("call-10-tools", CALL).headline(1.1, 5.0),
        row("call-200-tools", Job { items: 200, ..CALL }).headline(1.1, 30.0),
        row("call-500-tools", Job { items: 500, ..CALL }).headline(1.1, 30.0),
        row("call-8k-arguments", Job { argument_bytes: 8 * KB, ..CALL }).headline(1.4, 6.0),
        row("list-200-tools", list(Kind::Tools, 200)).headline(0.8, 22.0),
    ]
}

fn sizes() -> Vec<Row> {
    let events = Job { framing: Framing::Events, ..CALL };
    let mut rows = vec![row("reply-events-small", events)];
    for (size, reply_bytes) in [("32k", 32 * KB), ("1m", MB), ("10m", 10 * MB)] {
        rows.push(row(format!("reply-json-{size}"), Job { reply_bytes, ..CALL }));
        rows.push(row(format!("reply-events-{size}"), Job { reply_bytes, ..events }));
    }
    rows.extend([
        row("reply-structured-1m", Job { reply_bytes: MB, structured: true, ..CALL }),
        row("stream-10-events", Job { progress_events: 10, framing: Framing::Trickle, ..CALL }),
        row("stream-1000-events", Job { progress_events: 1000, framing: Framing::Trickle, ..CALL }),
        row("stream-1000-at-once", Job { progress_events: 1000, ..events }),
        row("request-1m", Job { argument_bytes: MB, ..CALL }),
        row("request-1m-in-memory", Job { argument_bytes: MB, body_in_memory: true, ..CALL }),
    ]);
    for (name, argument_shape) in [("escapes", Shape::Escapes), ("structured", Shape::Structure)] {
        let job = |argument_bytes| Job { argument_bytes, argument_shape, ..CALL };
        rows.extend([
            row(format!("request-{name}-8k"), job(8 * KB)),
            row(format!("request-{name}-1m"), job(MB)),
            row(format!("request-{name}-1m-memory"), Job { body_in_memory: true, ..job(MB) }),
        ]);
    }
    rows
}

fn paths() -> Vec<Row> {
    let brokered = Job { egress: Egress::Vended, ..CALL };
    let eras = |name, client_era, backend_era| {
        row(name, Job { client_era, backend_era, ..CALL }).against("session call", CALL, 1.1)
    };
    [
        row("brokered", brokered),
        row("brokered-cached", Job { egress: Egress::Cached, ..CALL }).against("no cache", brokered, 1.0),
        eras("stateless", Era::Stateless, Era::Stateless),
        eras("bridge-to-stateless", Era::Session, Era::Stateless),
        eras("bridge-to-session", Era::Stateless, Era::Session),
        row("pinned-headers", Job { replicas: 3, forwarded_headers: true, ..CALL }).against(
            "plain call",
            CALL,
            1.05,
        ),
        row("resource-read", Job { ask: Ask::ReadResource, ..CALL }),
        row("prompt-get", Job { ask: Ask::GetPrompt, ..CALL }),
        row("tls-backend", Job { backend_tls: true, ..CALL }),
        // Over HTTP/2, nginx would already put the large row's 8 KB into a file.
        row("http2-client", Job { http2: true, body_in_memory: true, ..CALL }),
        row("directive-tool", Job { setup: Setup::ToolDirectives, ..CALL }),
        row("directive-import", Job { setup: Setup::ImportDirectives, ..CALL }),
    ]
    .into_iter()
    .flat_map(Row::small_and_large)
    .collect()
}

fn handshakes() -> Vec<Row> {
    let mut rows = Vec::new();
    for (place, setup) in [("store", Setup::Registry), ("memory", Setup::Mapping)] {
        rows.push(row(format!("initialize-{place}"), Job { ask: Ask::Initialize, setup, ..CALL }));
        let first_call = row(format!("first-call-{place}"), Job { ask: Ask::FirstCall, setup, ..CALL });
        rows.extend(first_call.small_and_large());
    }
    rows
}

fn lists() -> Vec<Row> {
    let cold = |backends, items| Job { backends, list_cache: false, ..list(Kind::Tools, items) };
    vec![
        row("list-10-tools", list(Kind::Tools, 10)),
        row("list-10-resources", list(Kind::Resources, 10)),
        row("list-200-resources", list(Kind::Resources, 200)),
        row("list-10-prompts", list(Kind::Prompts, 10)),
        row("list-200-prompts", list(Kind::Prompts, 200)),
        row("cold-list-1x10", cold(1, 10)),
        row("cold-list-1x200", cold(1, 200)),
        row("cold-list-20x1", cold(20, 20)),
        row("cold-list-20x25", cold(20, 500)),
        row("changed-list-1x10", Job { lists_change: true, ..cold(1, 10) }),
        row("changed-list-1x200", Job { lists_change: true, ..cold(1, 200) }),
    ]
}

fn scaling() -> Vec<Row> {
    // Without the store, whose periodic confirmations would depend on how long the row runs.
    let sessions = |sessions| Job { sessions, setup: Setup::Mapping, ..CALL };
    let watching = |watching| Job { watching, ..CALL };
    vec![
        row("two-workers", Job { workers: 2, ..CALL }).against("one worker", CALL, 1.1),
        row("call-5000-tools", Job { items: 5000, ..CALL }).against("10 tools", CALL, 1.1),
        row("call-50000-sessions", sessions(50_000)).against("1 session", sessions(1), 1.1),
        row("metrics-and-variables", watching(Watching::Everything)).against(
            "neither",
            watching(Watching::AccessLog),
            1.03,
        ),
    ]
}

fn list(kind: Kind, items: usize) -> Job {
    Job { ask: Ask::List(kind), items, ..CALL }
}
