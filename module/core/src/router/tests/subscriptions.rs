//! How long a subscription waits for the client's stream, by the world's own clock.

use std::cell::Cell;
use std::rc::Rc;
use std::task::Poll;

use serde_json::{Value, json};

use super::{Client, healthy, only_message, router};
use crate::fake::{Script, Seen, World};
use crate::host::{HttpMethod, Millis};
use crate::wait;

/// Stateless backends, which have to be told of a subscription by the client's stream.
fn stateless(world: &World, seen: &Seen) -> Script {
    let message: Value = serde_json::from_str(&seen.body).unwrap();
    let result = match message["method"].as_str() {
        None => return healthy(world, seen),
        Some("initialize") => return Script::new(400, ""),
        Some("server/discover") => {
            json!({ "supportedVersions": ["2026-07-28"], "capabilities": { "resources": {} } })
        }
        Some("subscriptions/listen") => {
            let events = "data: {\"method\":\"notifications/subscriptions/acknowledged\"}\n\n";
            let script = Script::new(200, events).with_header("content-type", "text/event-stream");
            return Script { end: Poll::Pending, ..script };
        }
        Some(_) => {
            let resource = |page| json!({ "name": "page", "uri": format!("note:{}/{page}", seen.location) });
            json!({ "resources": (0..8).map(resource).collect::<Value>(), "resourceTemplates": [] })
        }
    };
    Script::new(200, json!({ "id": message["id"], "result": result }).to_string())
}

/// The time that a client with an idle stream spends on `subscribe`.
fn time_to(subscribe: impl AsyncFnOnce(&Client) + 'static) -> Millis {
    let (world, spent) = (World::new(1, stateless), Rc::new(Cell::new(0)));
    world.spawn({
        let (world, spent) = (world.clone(), spent.clone());
        async move {
            let client = Client::connect(&world, &router(0), "alice", true).await;
            let listener = client.clone();
            world.spawn(async move { _ = listener.send(HttpMethod::Get, &[], "").await });
            while world.now.get() < 10_000 {
                wait::pause().await;
            }
            client.request("resources/list", json!({})).await;
            let began = world.now.get();
            subscribe(&client).await;
            spent.set(world.now.get() - began);
            assert!(world.seen.borrow().iter().any(|seen| seen.body.matches("note:/a/").count() == 8));
            client.send(HttpMethod::Delete, &[], "").await;
        }
    });
    world.run();
    spent.get()
}

async fn subscribe(client: &Client, page: usize) {
    let response = client.request("resources/subscribe", json!({ "uri": format!("note:/a/{page}") })).await;
    assert!(only_message(&response).contains(r#""result":{}"#), "{response:?}");
}

#[test]
fn subscriptions_in_a_row_wait_for_one_idle_tick_of_the_stream() {
    let spent = time_to(async |client| {
        for page in 0..8 {
            subscribe(client, page).await;
        }
    });
    assert!(spent < 2000, "{spent}");
}

#[test]
fn subscriptions_made_together_are_answered_together() {
    let spent = time_to(async |client| _ = wait::all((0..8).map(|page| subscribe(client, page))).await);
    assert!(spent < 1500, "{spent}");
}
