//! A backend's stream that a balancer cuts again and again, by the world's own clock.

use std::cell::RefCell;
use std::rc::Rc;

use super::{Client, header, healthy, router};
use crate::fake::{Script, World};
use crate::host::{Failure, HttpMethod, Millis};
use crate::wait;

const LASTING: Millis = 15_000;

fn stream(world: &World, events: &str, lasting: Millis) -> Script {
    let script = Script::new(200, events).with_header("content-type", "text/event-stream");
    Script { ends_at: world.now.get() + lasting, ..script }
}

/// The time and the `Last-Event-ID` of each GET, which `replies` answer in turn.
fn gets(replies: Vec<fn(&World) -> Script>) -> Vec<(Millis, String)> {
    let (gets, count) = (Rc::new(RefCell::new(Vec::new())), replies.len());
    let world = World::new(1, {
        let gets = gets.clone();
        move |world, seen| match (seen.method, &*seen.location) {
            (HttpMethod::Get, "/a") => {
                gets.borrow_mut().push((world.now.get(), header(seen, "Last-Event-ID")));
                replies.get(gets.borrow().len() - 1).map_or(Script::new(405, ""), |reply| reply(world))
            }
            (HttpMethod::Get | HttpMethod::Delete, _) => Script::new(405, ""),
            _ => healthy(world, seen),
        }
    });
    world.spawn({
        let (world, gets) = (world.clone(), gets.clone());
        async move {
            let client = Client::connect(&world, &router(0), "alice", true).await;
            let listener = client.clone();
            world.spawn(async move { _ = listener.send(HttpMethod::Get, &[], "").await });
            while gets.borrow().len() <= count {
                assert!(world.now.get() < 1_000_000, "{gets:?}");
                wait::pause().await;
            }
            client.send(HttpMethod::Delete, &[], "").await;
        }
    });
    world.run();
    gets.take()[..=count].into()
}

#[test]
fn a_stream_that_worked_is_opened_again_after_the_shortest_pause() {
    let gets = gets(vec![|world| stream(world, "", LASTING); 5]);

    assert!(gets.windows(2).all(|pair| pair[1].0 - pair[0].0 < LASTING + 1500), "{gets:?}");
}

#[test]
fn a_backend_that_fails_slowly_is_asked_less_and_less_often() {
    let gets = gets(vec![|world| Script { status: Ok(503), ..stream(world, "", 10_000) }; 4]);

    assert!(gets[4].0 - gets[3].0 > 10_000 + 8000, "{gets:?}");
}

#[test]
fn an_event_id_is_kept_until_the_backend_turns_it_down() {
    let gets = gets(vec![
        |world| stream(world, "id: first\ndata:\n\n", 0),
        |world| stream(world, "", LASTING),
        |_| Script::new(409, ""),
        |_| Script { status: Err(Failure::Unreachable), ..Script::new(0, "") },
        |_| Script::new(503, ""),
        |_| Script::new(400, ""),
        |world| stream(world, "id: second\ndata:\n\n", 0),
        |world| stream(world, "", 0),
    ]);

    let ids: Vec<_> = gets.iter().map(|(_, id)| &**id).collect();
    assert_eq!(ids, ["", "first", "first", "first", "first", "first", "", "second", ""]);
}
