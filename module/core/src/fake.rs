//! A host in memory, with a clock of its own and a seeded schedule, for tests and fuzzing.

#[cfg(test)]
mod strategies;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::fmt;
use std::pin::Pin;
use std::rc::Rc;
use std::task::Poll;

#[cfg(test)]
pub(crate) use self::strategies::{any_json, seeded};
use crate::config::Location;
use crate::headers::Headers;
use crate::host::*;
use crate::table::Table;
use crate::{Caller, Router, Visit, wait};

/// A request as a backend or a service saw it.
#[derive(Clone, Debug)]
pub struct Seen {
    pub method: HttpMethod,
    pub location: String,
    pub headers: Headers,
    pub body: String,
}

/// A peer's response.
#[derive(Clone, Debug)]
pub struct Script {
    pub status: Result<u16, Failure>,
    /// With names in lower case.
    pub headers: Vec<(&'static str, Vec<u8>)>,
    pub body: VecDeque<u8>,
    /// Pending for a stream that stays open.
    pub end: Poll<Result<(), Failure>>,
    /// The end comes no sooner.
    pub ends_at: Millis,
}

impl Script {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self {
            status: Ok(status),
            headers: Vec::new(),
            body: body.into().into(),
            end: Poll::Ready(Ok(())),
            ends_at: 0,
        }
    }

    pub fn with_header(mut self, name: &'static str, value: impl Into<Vec<u8>>) -> Self {
        self.headers.push((name, value.into()));
        self
    }
}

/// What a client got.
#[derive(Clone, Debug, Default)]
pub struct Response {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
    pub is_whole: bool,
    pub is_aborted: bool,
}

type Job = Pin<Box<dyn Future<Output = ()>>>;
type Peers = Box<dyn Fn(&World, &Seen) -> Script>;

/// One node, and all its peers.
pub struct World {
    pub now: Cell<Millis>,
    chance: Cell<u64>,
    tables: [RefCell<Vec<u64>>; 2],
    peers: Peers,
    jobs: RefCell<Vec<Job>>,
    pub seen: RefCell<Vec<Seen>>,
    pub log: RefCell<String>,
}

impl World {
    pub fn new(seed: u64, peers: impl Fn(&World, &Seen) -> Script + 'static) -> Rc<Self> {
        let tables = [4, 1].map(|pages| vec![0; pages * Table::PAGE_WORDS].into());
        let (now, jobs, seen, log) = Default::default();
        Rc::new(Self { now, chance: seed.into(), tables, peers: Box::new(peers), jobs, seen, log })
    }

    /// A number below `bound`, from a linear congruential generator.
    pub fn roll(&self, bound: usize) -> usize {
        self.chance.update(|state| state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
        (self.chance.get() >> 33) as usize % bound
    }

    pub fn spawn(&self, job: impl Future<Output = ()> + 'static) {
        self.jobs.borrow_mut().push(Box::pin(job));
    }

    /// Polls the jobs in a random order, with time passing, until all have ended.
    pub fn run(&self) {
        while let Some(mut job) = self.next_job() {
            if wait::poll_once(job.as_mut()).is_pending() {
                self.jobs.borrow_mut().push(job);
            }
            self.now.update(|now| now + 1);
        }
    }

    fn next_job(&self) -> Option<Job> {
        let mut jobs = self.jobs.borrow_mut();
        let index = (!jobs.is_empty()).then(|| self.roll(jobs.len()))?;
        Some(jobs.swap_remove(index))
    }

    /// A client's request. Its header names are in lower case.
    pub async fn serve(
        self: &Rc<Self>,
        router: &Rc<Router>,
        method: HttpMethod,
        user: &str,
        headers: &[(&str, &str)],
        body: &[u8],
    ) -> Response {
        let headers = headers.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        let host = Fake { world: self.clone(), headers, response: RefCell::default() };
        let visit = Visit::admit(router.clone(), method, body, self.now.get());
        let user = user.as_bytes();
        visit.serve(&host, Caller { user, username: user, internal_token: user, ..Caller::default() }).await;
        visit.conclude(&host);
        host.response.take()
    }
}

struct Fake {
    world: Rc<World>,
    headers: Vec<(String, String)>,
    response: RefCell<Response>,
}

impl Node for Fake {
    fn now(&self) -> Millis {
        self.world.now.get()
    }

    fn table_secret(&self) -> [u8; 16] {
        [7; 16]
    }

    fn table<R>(&self, access: impl FnOnce(&mut Table<'_>) -> R) -> R {
        access(&mut Table::new(&mut self.world.tables[0].borrow_mut(), self.now()))
    }

    fn keeps_metrics(&self) -> bool {
        true
    }

    fn metrics<R>(&self, access: impl FnOnce(&mut Table<'_>) -> R) -> R {
        access(&mut Table::new(&mut self.world.tables[1].borrow_mut(), self.now()))
    }

    fn log(&self, _: LogLevel, message: fmt::Arguments<'_>) {
        self.world.log.borrow_mut().push_str(&format!("{message}\n"));
    }
}

impl Host for Fake {
    type Exchange = Playback;

    fn client_headers(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.headers.iter().map(|(name, value)| (name.as_bytes(), value.as_bytes()))
    }

    fn send(&self, request: &Outgoing<'_>) -> Playback {
        let mut headers = request.offered.clone();
        headers.extend(request.imposed);
        let body = String::from_utf8(request.body.concat()).expect("the router sends text");
        let seen = Seen {
            method: request.method,
            location: [&request.location.name, request.path].concat(),
            headers,
            body,
        };
        let script = (self.world.peers)(&self.world, &seen);
        self.world.seen.borrow_mut().push(seen);
        Playback { world: self.world.clone(), script }
    }

    fn reauthorize(&self, issuer: &Location, _: &str) -> Playback {
        self.send(&Outgoing::to_service(HttpMethod::Get, issuer, Headers::NONE))
    }

    fn respond(&self, head: &ResponseHead<'_>) {
        let mut response = self.response.borrow_mut();
        assert_eq!(response.status, 0, "a second head");
        response.status = head.status;
        response.headers = head.headers.iter().map(|&(name, value)| (name, value.into())).collect();
    }

    fn write(&self, chunk: Chunk, flush: Flush) {
        let mut response = self.response.borrow_mut();
        assert!(response.status != 0 && !response.is_whole, "a body before its head, or after its end");
        response.body.extend_from_slice(&chunk);
        response.is_whole = flush == Flush::Last;
    }

    fn poll_drained(&self) -> Poll<()> {
        if self.world.roll(4) == 0 { Poll::Pending } else { Poll::Ready(()) }
    }

    fn abort(&self) {
        self.response.borrow_mut().is_aborted = true;
    }

    fn outlive_client(&self) {}

    fn client_left(&self) -> bool {
        false
    }

    fn detach(&self, job: impl AsyncFnOnce(&Self) + 'static) {
        let host = Self { world: self.world.clone(), headers: Vec::new(), response: RefCell::default() };
        self.world.spawn(async move { job(&host).await });
    }

    fn exiting(&self) -> bool {
        false
    }

    /// Every job is polled again and again.
    fn wake_at(&self, _: Millis) {}

    fn unix_seconds(&self) -> u64 {
        self.now() / 1000
    }

    fn random(&self) -> [u8; 16] {
        std::array::from_fn(|_| self.world.roll(256) as u8)
    }
}

/// Plays a script in pieces of random size, with random pauses.
struct Playback {
    world: Rc<World>,
    script: Script,
}

impl Exchange for Playback {
    fn poll_status(&mut self) -> Poll<Result<u16, Failure>> {
        if self.world.roll(2) == 0 { Poll::Pending } else { Poll::Ready(self.script.status) }
    }

    fn headers(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.script.headers.iter().map(|(name, value)| (name.as_bytes(), &value[..]))
    }

    fn replica(&self) -> &str {
        "127.0.0.1:1"
    }

    fn connection(&self) -> u64 {
        1
    }

    fn poll_body(&mut self) -> Poll<Result<Option<Vec<u8>>, Failure>> {
        let left = self.script.body.len();
        match self.world.roll(left.max(1) + 1) {
            0 => Poll::Pending,
            _ if left == 0 && self.world.now.get() < self.script.ends_at => Poll::Pending,
            _ if left == 0 => self.script.end.map_ok(|()| None),
            size => Poll::Ready(Ok(Some(self.script.body.drain(..size).collect()))),
        }
    }
}
