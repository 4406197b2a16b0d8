//! A client's request as a series of steps, each of which is one request from nginx to a peer.
//!
//! The steps are learnt from an undisturbed run, so a step that the router gains is tested with no change here.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use mcp_router_tests::{Client, Gateway, Mapping, Mock, Reply, Request, Response, Row, Site, line};
use serde_json::json;

use super::{OLD_HTTP2_SPELLING, http2, tool};

/// Each attempt has a user and a virtual server of its own, so that it finds nothing cached.
const MAX_ATTEMPTS: usize = 16;

const CREDENTIAL: &str = "credential-of-";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Journey {
    Initialize,
    /// In a session that only the store knows, to a backend that has not met it.
    ColdCall,
    WarmCall,
    /// Of a client without sessions, to a backend that has them.
    StatelessCall,
    List,
}

impl Journey {
    pub(super) const ALL: [Self; 5] =
        [Self::Initialize, Self::ColdCall, Self::WarmCall, Self::StatelessCall, Self::List];
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Peer {
    Validate,
    Vend,
    Store,
    Backend,
}

impl Peer {
    const ALL: [Self; 4] = [Self::Validate, Self::Vend, Self::Store, Self::Backend];
}

#[derive(Clone, Debug)]
pub(super) struct Step {
    pub(super) peer: Peer,
    /// The JSON-RPC method, or else the HTTP method.
    pub(super) method: String,
}

/// The registry's config over one brokered backend, whose tool tells which credential it got.
pub(super) struct Stage {
    pub(super) gateway: Gateway,
    pub(super) backend: Mock,
    journey: Journey,
    is_http2: bool,
    attempts: AtomicUsize,
}

impl Stage {
    pub(super) async fn start(journey: Journey, directives: &str, is_http2: bool) -> Self {
        let backend = Mock::mcp(|request| {
            let credential = request.header("Authorization");
            Reply::events().event(request.answer(match request.rpc_method().as_str() {
                "tools/list" => json!({"tools": [tool("whoami")]}),
                _ => json!({"content": [{"type": "text", "text": credential}]}),
            }))
        });
        let site = Site::new().brokered("/a", &backend).http(directives);
        let site = (0..MAX_ATTEMPTS).fold(site, |site, number| {
            site.virtual_server(&format!("v{number}"), Some(Mapping::new().tool("whoami", "/a", "whoami")))
        });
        let gateway = if is_http2 { site.configure(http2) } else { site }.start().await;
        for pattern in [line::FAULT, line::REFUSAL, line::UPSTREAM, OLD_HTTP2_SPELLING] {
            gateway.allow_log(pattern);
        }
        gateway.allow_log("auth request unexpected status");
        Self { gateway, backend, journey, is_http2, attempts: AtomicUsize::new(0) }
    }

    pub(super) fn mock(&self, peer: Peer) -> &Mock {
        match peer {
            Peer::Validate => &self.gateway.registry.validate,
            Peer::Vend => &self.gateway.registry.vend,
            Peer::Store => &self.gateway.registry.store,
            Peer::Backend => &self.backend,
        }
    }

    pub(super) async fn steps(&self) -> Vec<Step> {
        let (attempt, steps) = (self.prepare().await, Arc::new(Mutex::new(Vec::new())));
        let seen = steps.clone();
        self.tamper(move |_, peer, request, reply| {
            let method = Some(request.rpc_method()).filter(|method| !method.is_empty());
            seen.lock().unwrap().push(Step { peer, method: method.unwrap_or(request.method.clone()) });
            reply
        });
        attempt.assert_success(&attempt.run().await);
        self.behave();
        steps.lock().unwrap().clone()
    }

    /// Passes every peer's replies through `change`, with the number of the step.
    pub(super) fn tamper(
        &self,
        change: impl Fn(usize, Peer, &Request, Reply) -> Reply + Send + Sync + 'static,
    ) {
        let shared = Arc::new((AtomicUsize::new(0), change));
        for peer in Peer::ALL {
            let shared = shared.clone();
            self.mock(peer).tamper(move |request, reply| {
                let (steps, change) = &*shared;
                change(steps.fetch_add(1, Ordering::Relaxed), peer, request, reply)
            });
        }
    }

    pub(super) fn behave(&self) {
        Peer::ALL.into_iter().for_each(|peer| self.mock(peer).behave());
    }

    /// Does whatever comes before the journey.
    pub(super) async fn prepare(&self) -> Attempt {
        let number = self.attempts.fetch_add(1, Ordering::Relaxed);
        assert!(number < MAX_ATTEMPTS, "a journey has more steps than there are virtual servers");
        let (user, server) = (format!("user{number}"), format!("v{number}"));
        let (registry, credential) = (&self.gateway.registry, format!("{CREDENTIAL}{user}"));
        registry.connect(&user, "/a", &credential);
        let client = self.gateway.client(&user).at(self.gateway.endpoint(&server));
        let client = if self.is_http2 { client.over_http2() } else { client };
        let client = match self.journey {
            Journey::Initialize => client,
            Journey::StatelessCall => client.stateless(),
            Journey::WarmCall | Journey::List => client.connect().await,
            Journey::ColdCall => {
                let (session, row) =
                    (format!("vs-{number:032x}"), Row::new(&user, &format!("/virtual/{server}"), ""));
                registry.edit_rows(|rows| _ = rows.insert(session.clone(), row));
                client.with_session(&session)
            }
        };
        if self.journey == Journey::WarmCall {
            client.run("whoami").await.result();
        }
        self.backend.take_requests();
        Attempt { journey: self.journey, client, credential }
    }

    pub(super) fn assert_no_credential_was_kept(&self) {
        assert!(!self.gateway.log().contains(CREDENTIAL), "a credential is in the log");
        assert!(!self.mock(Peer::Store).requests().iter().any(|request| request.contains(CREDENTIAL)));
    }
}

pub(super) struct Attempt {
    journey: Journey,
    client: Client,
    credential: String,
}

impl Attempt {
    pub(super) async fn run(&self) -> Response {
        match self.journey {
            Journey::Initialize => self.client.initialize().await,
            Journey::List => self.client.list_tools().await,
            _ => self.client.run("whoami").await,
        }
    }

    /// Whether the answer, of which there must be exactly one, reports a failure.
    #[track_caller]
    pub(super) fn has_failed(&self, response: &Response) -> bool {
        let answer = response.answer();
        answer["error"]["code"].is_i64() || answer["result"]["_meta"]["mcp-router/unavailable"].is_array()
    }

    #[track_caller]
    pub(super) fn assert_success(&self, response: &Response) {
        assert!(!self.has_failed(response), "{:?} failed: {response:?}", self.journey);
        match self.journey {
            Journey::Initialize => assert!(response.header("Mcp-Session-Id").is_some()),
            Journey::List => assert_eq!(response.listed("tools", "name"), ["whoami"]),
            _ => assert_eq!(response.text(), format!("Bearer {}", self.credential)),
        }
    }
}
