//! Every fault, at every step of every journey: one answer, at most one run, and the next request works.

use std::time::Duration;

use futures_util::future::join_all;
use mcp_router_tests::{Reply, stretched};

use super::journey::{Journey, Peer, Stage, Step};
use super::{MEGABYTE, forever, idle_descriptors, until_descriptors_are_back};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Refused,
    Reset,
    Silent,
    SilentAfterItsHead,
    OneByteAtATime,
    CutInItsHead,
    CutInItsBody,
    NotHttp,
    GarbageBody,
    EndlessHead,
    EndlessBody,
    EndlessComments,
}

impl Fault {
    fn spoil(self, reply: Reply) -> Reply {
        let json = || Reply::chunked(200).header("Content-Type", "application/json");
        let cut = |reply: Reply, length: fn(usize) -> usize| {
            Reply::later(async move {
                let mut bytes = reply.into_bytes().await;
                bytes.truncate(length(bytes.len()));
                Reply::raw().send(bytes).close()
            })
        };
        match self {
            Self::Refused => unreachable!("a refused request has no reply"),
            Self::Reset => Reply::raw().reset(),
            Self::Silent => Reply::raw().hang(),
            Self::SilentAfterItsHead => json().hang(),
            Self::OneByteAtATime => reply.trickle(),
            Self::CutInItsHead => cut(reply, |_| 30),
            Self::CutInItsBody => cut(reply, |length| length - 12),
            Self::NotHttp => Reply::raw().send(&b"\x16\x03\x01\x00\xff\r\n\r\n{\"\x00"[..]).close(),
            Self::GarbageBody => json().chunk(&b"{\"\xff\x00\": ]]\r\n\r\n"[..]),
            Self::EndlessHead => Reply::raw().send("HTTP/1.1 200 OK\r\nX-Long: ").chunks(forever("x")),
            Self::EndlessBody => json().chunk(r#"{"padding":""#).chunks(forever("x")),
            Self::EndlessComments => Reply::events().chunks(forever(": still here\n\n")),
        }
    }

    fn directives(self) -> String {
        // The healthy exchanges have the same limit, also on a busy machine.
        let wait = stretched(Duration::from_secs(1)).as_secs().max(3);
        match self {
            // A connection that is kept would not be refused.
            Self::Refused => "mcp_keepalive_timeout 0;".into(),
            Self::Silent | Self::SilentAfterItsHead => {
                format!(
                    "mcp_keepalive_timeout 300ms; mcp_subrequest_timeout {wait}s; proxy_read_timeout {wait}s;"
                )
            }
            _ => "mcp_keepalive_timeout 300ms; mcp_max_message_size 128k;".into(),
        }
    }
}

async fn inject_everywhere(fault: Fault) {
    // The stages are dropped together at the end, because stopping nginx blocks the thread that all mocks share.
    let stages = join_all(Journey::ALL.map(async |journey| {
        let stage = Stage::start(journey, &fault.directives(), false).await;
        let idle = idle_descriptors(&stage.gateway).await;
        stage.gateway.cap_memory(32 * MEGABYTE);
        let steps = stage.steps().await;
        for at in 0..steps.len() {
            eprintln!("{journey:?}, step {at}: {:?}", steps[at]);
            inject(&stage, fault, &steps, at).await;
        }
        until_descriptors_are_back(&stage.gateway, idle, &format!("{journey:?}")).await;
        stage
    }));
    stages.await.iter().for_each(Stage::assert_no_credential_was_kept);
}

async fn inject(stage: &Stage, fault: Fault, steps: &[Step], at: usize) {
    let (attempt, step) = (stage.prepare().await, &steps[at]);
    let refuse = stage.mock(step.peer).refusal_switch();
    if (fault, at) == (Fault::Refused, 0) {
        refuse();
    }
    stage.tamper(move |number, _, _, reply| match fault {
        Fault::Refused if number + 1 == at => {
            refuse();
            reply
        }
        _ if fault != Fault::Refused && number == at => fault.spoil(reply),
        _ => reply,
    });

    let response = attempt.run().await;

    let is_the_work = ["tools/call", "tools/list"].contains(&step.method.as_str());
    let runs = stage.backend.count("tools/call");
    assert!(runs <= 1, "{step:?}: the call ran {runs} times");
    if fault == Fault::OneByteAtATime {
        attempt.assert_success(&response);
    } else if step.peer == Peer::Validate && at == 0 && response.status == 500 {
        // This page is auth_request's own, and comes before the router's turn.
        assert_eq!(stage.backend.requests().len(), 0, "{step:?}");
    } else if attempt.has_failed(&response) {
        // A 404 would make the client give up a session that is alive.
        assert!(response.status != 404 && (runs == 0 || is_the_work), "{step:?}: {response:?}");
    } else {
        // The router can do without some steps, and repeat others.
        assert_ne!(step.method, "tools/call", "a spoiled reply passed for whole: {response:?}");
        attempt.assert_success(&response);
    }

    stage.behave();
    if step.peer == Peer::Validate {
        // Garbage can be a 200 without an internal token, which is for the vend to refuse.
        let violations = stage.gateway.registry.take_violations();
        assert!(violations.iter().all(|what| what.starts_with("no valid internal token")), "{violations:?}");
    }
    if fault == Fault::Refused {
        stage.mock(step.peer).stop().await;
        stage.mock(step.peer).resume();
    }
    attempt.assert_success(&attempt.run().await);
}

macro_rules! tests {
    ($($name:ident: $fault:ident,)+) => {
        $(#[tokio::test]
        async fn $name() {
            inject_everywhere(Fault::$fault).await;
        })+
    };
}

tests! {
    a_peer_refuses_the_connection: Refused,
    a_peer_resets_the_connection: Reset,
    a_peer_is_silent: Silent,
    a_peer_is_silent_after_its_head: SilentAfterItsHead,
    a_peer_sends_one_byte_at_a_time: OneByteAtATime,
    a_peer_dies_in_its_head: CutInItsHead,
    a_peer_dies_in_its_body: CutInItsBody,
    a_peer_does_not_speak_http: NotHttp,
    a_peer_sends_a_body_of_garbage: GarbageBody,
    a_peer_never_ends_its_head: EndlessHead,
    a_peer_never_ends_its_body: EndlessBody,
    a_peer_sends_comments_for_ever: EndlessComments,
}

#[tokio::test]
async fn the_journeys_pass_every_peer_and_the_whole_handshake() {
    let mut seen = Vec::new();
    for journey in [Journey::ColdCall, Journey::StatelessCall] {
        let steps = Stage::start(journey, "", false).await.steps().await;
        seen.extend(steps.into_iter().map(|step| format!("{:?} {}", step.peer, step.method)));
    }
    let handshake = ["Backend server/discover", "Backend initialize", "Backend notifications/initialized"];
    for step in
        ["Validate GET", "Vend POST", "Store GET", "Store PUT", "Backend tools/call"].iter().chain(&handshake)
    {
        assert!(seen.iter().any(|seen| seen == step), "no {step} in {seen:?}");
    }
}
