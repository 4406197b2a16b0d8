//! One client that sends request after request, and knows the right answer to each.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use mcp_router_tests::{Client, Registry, Response};
use serde_json::{Value, json};

use crate::peers::{UNSTORED, UNVALIDATED};
use crate::world::{BACKENDS, USERS, Way, World, credential};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Connections {
    Fresh,
    /// Over HTTP/2 in some lanes.
    Kept,
}

pub(crate) struct Lane {
    world: Arc<World>,
    number: usize,
    user: String,
    way: Way,
    is_stateless: bool,
    client: Client,
    random: u64,
    calls: u64,
    faults: usize,
}

impl Lane {
    pub(crate) async fn new(world: Arc<World>, number: usize) -> Self {
        // Each user has lanes of both eras, and through both ways in.
        let (user, round) = (format!("user{}", number % USERS), number / USERS);
        let way = if round == 0 { Way::Registry } else { Way::Directives };
        let is_stateless = (number + round) % 2 == 1;
        let client = world.client(&user, way);
        let client = if is_stateless { client.stateless() } else { client.connect().await };
        Self { world, number, user, way, is_stateless, client, random: number as u64, calls: 0, faults: 0 }
    }

    pub(crate) fn faults(&self) -> usize {
        self.faults
    }

    /// Sends requests until all lanes together have used up `left`.
    pub(crate) async fn run(mut self, connections: Connections, left: Arc<AtomicUsize>) -> Self {
        let before = self.client.clone();
        if connections == Connections::Kept {
            self.client = self.kept();
        }
        let take = |left: usize| left.checked_sub(1);
        while left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take).is_ok() {
            self.request().await;
        }
        self.world.backends.iter().for_each(|backend| backend.assert_no_breach());
        // This closes the connections that were kept.
        self.client = if self.is_stateless { before } else { before.with_session(self.client.session_id()) };
        self
    }

    fn kept(&self) -> Client {
        if !self.number.is_multiple_of(3) {
            return self.client.with_connections(reqwest::Client::builder());
        }
        let (old, new) = (self.world.gateway.address().to_string(), self.world.http2.address().to_string());
        self.client.at(self.client.url().replace(&old, &new)).over_http2()
    }

    /// Knuth's generator: the same sequence in every run.
    fn below(&mut self, bound: usize) -> usize {
        self.random = self.random.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.random >> 33) as usize % bound
    }

    async fn request(&mut self) {
        match (self.below(1000), self.way) {
            (0..20, _) => self.meet_a_failing_backend().await,
            (20..25, _) => self.leave_mid_call().await,
            (25..35, _) => self.be_refused().await,
            (35..65, Way::Registry) => self.meet_a_failing_service().await,
            (65..67, Way::Directives) => self.listen().await,
            (70..75, _) if !self.is_stateless => self.change_session().await,
            // Stateless lanes of one user would share the session, and lose it twice in a row.
            (75..76, _) if !self.is_stateless => self.call("forget", 0).await,
            (80..130, _) => self.list().await,
            (130..135, _) => self.call("answer", 100_000).await,
            (135..300, _) => self.call("stream", 100).await,
            _ => self.call("answer", 10).await,
        }
    }

    fn params(&mut self, then: &str, padding: usize) -> Value {
        self.calls += 1;
        let arguments =
            json!({"lane": self.number, "call": self.calls, "then": then, "padding": "x".repeat(padding)});
        json!({"name": BACKENDS[self.below(2)], "arguments": arguments, "_meta": {"progressToken": self.calls}})
    }

    async fn send(&self, method: &str, params: Value) -> Response {
        let message = self.client.message(method, params);
        let response = self.client.send(&message).await;
        assert_eq!(response.answer()["id"], message["id"]);
        response
    }

    async fn call(&mut self, then: &str, padding: usize) {
        let params = self.params(then, padding);
        let response = self.send("tools/call", params.clone()).await;
        let result = response.result();
        assert!(result["got"] == params["arguments"], "{response:?}");
        assert_eq!(result["credential"], credential(&self.user, self.way));
        if then == "stream" {
            assert_eq!(response.messages()[0]["params"]["progressToken"], self.calls);
        }
    }

    async fn list(&self) {
        let descriptions = self.send("tools/list", json!({})).await.listed("tools", "description");
        assert_eq!(descriptions, [credential(&self.user, self.way), credential(&self.user, self.way)]);
    }

    async fn change_session(&mut self) {
        let status = self.client.delete().await.status;
        assert_eq!(status, if matches!(self.way, Way::Registry) { 405 } else { 200 });
        self.client = self.client.without_header("Mcp-Session-Id").connect().await;
    }

    async fn listen(&self) {
        let filter = json!({"notifications": {"toolsListChanged": true}});
        let stream = match self.is_stateless {
            true => self.client.begin("subscriptions/listen", filter).await,
            false => self.client.get().await,
        };
        assert!(stream.status == 200 && stream.is_event_stream());
    }

    async fn be_refused(&mut self) {
        match self.below(3) {
            0 => self.client.post(r#"{"id":1,"method":"tools/ca"#).await.assert_error(400, -32700),
            1 => self.client.post("[]").await.assert_refused(400),
            _ => self.client.run(&format!("unknown{}", self.calls)).await.assert_error(200, -32602),
        };
    }

    async fn leave_mid_call(&mut self) {
        self.faults += 1;
        let params = self.params("dawdle", 0);
        let mut stream = self.client.begin("tools/call", params).await;
        assert_eq!(stream.next_message().await["params"]["progressToken"], self.calls);
    }

    async fn meet_a_failing_backend(&mut self) {
        self.faults += 1;
        let params = self.params("fail", 0);
        self.send("tools/call", params).await.assert_error(200, -32603);
    }

    async fn meet_a_failing_service(&mut self) {
        self.faults += 1;
        let (choice, gateway) = (self.below(3), &self.world.gateway);
        let response = match choice {
            0 => gateway.client(UNSTORED).initialize().await,
            1 => {
                gateway.client(&self.user).at(gateway.endpoint("unvendable")).stateless().run("session").await
            }
            _ => {
                let response = self.client.with_token(&Registry::token(UNVALIDATED)).list_tools().await;
                // A 200 that names nobody is the router's to refuse, and all else auth_request's.
                return assert!([401, 403, 500].contains(&response.status), "{response:?}");
            }
        };
        response.assert_error(503, -32603);
    }
}
