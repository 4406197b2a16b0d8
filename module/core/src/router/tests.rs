//! The whole pipeline on the host in memory, under random inputs, schedules and faults.

mod feeds;
mod subscriptions;

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::task::Poll;

use proptest::prelude::*;
use serde_json::{Value, json};

use crate::catalog::{Catalog, Import, Tool};
use crate::config::{Backend, Backends, Egress, Location, Settings, Vend};
use crate::fake::{Response, Script, Seen, World, any_json, seeded};
use crate::host::{Failure, HttpMethod};
use crate::protocol::meta;
use crate::{Router, ServiceKey};

const BACKENDS: [&str; 2] = ["a", "b"];

/// Imports two brokered backends as `a_*` and `b_*`, and has `alias` for `a`'s `tool`.
fn router(egress_cache: u64) -> Rc<Router> {
    let location = |name: &str| Location { name: format!("/{name}"), handle: 0 };
    let backends: Backends = BACKENDS
        .map(|name| {
            let egress = Egress {
                server_path: format!("/{name}"),
                upstream_url: format!("http://{name}"),
                cache: None,
            };
            let backend =
                Backend { location: location(name), egress: Some(egress), forwarding: Default::default() };
            (format!("/{name}"), Ok(Rc::new(backend)))
        })
        .into();
    let mut catalog = Catalog::default();
    catalog
        .add_tool(Tool { name: "alias".into(), original: "tool".into(), ..Tool::default() }, "/a", &backends)
        .unwrap();
    for name in BACKENDS {
        catalog
            .add_import(
                Import { prefix: format!("{name}_"), ..Import::default() },
                &format!("/{name}"),
                &backends,
            )
            .unwrap();
    }
    let vend = Vend { location: location("vend"), key: ServiceKey::derive(b"secret"), issuer: None };
    let settings = Settings { vend: Some(vend), egress_cache, session_retries: 2, ..Settings::default() };
    let router = Router::new("test".into(), settings, Rc::default());
    router.set_catalog(catalog);
    Rc::new(router)
}

fn header(seen: &Seen, name: &str) -> String {
    String::from_utf8(seen.headers.get(name).unwrap_or_default().into()).unwrap()
}

/// A vend, and session backends that name the credential that they got in all that they answer.
fn healthy(world: &World, seen: &Seen) -> Script {
    let message: Value = serde_json::from_str(&seen.body).unwrap();
    if seen.location == "/vend" {
        let token = format!(
            "key-of-{}-for-{}",
            header(seen, "X-Internal-Token"),
            message["server_path"].as_str().unwrap()
        );
        return Script::new(200, json!({ "access_token": token, "pat_value_prefix": "" }).to_string());
    }
    let credential = header(seen, "Authorization");
    let result = match message["method"].as_str().unwrap() {
        "initialize" => json!({ "protocolVersion": "2025-11-25", "capabilities": {} }),
        "tools/list" => json!({ "tools": [{ "name": "run", "description": credential }] }),
        "tools/call" => json!({ "content": [{ "type": "text", "text": credential }] }),
        "server/discover" => return Script::new(400, "Bad Request: no session"),
        _ => return Script::new(202, ""),
    };
    let answer = json!({ "result": result, "jsonrpc": "2.0", "id": message["id"] });
    let script = match world.roll(2) {
        0 => Script::new(200, answer.to_string()),
        _ => Script::new(200, format!("data: {answer}\n\n")).with_header("content-type", "text/event-stream"),
    };
    script.with_header("mcp-session-id", format!("session-with-{credential}"))
}

#[derive(Clone)]
struct Client {
    world: Rc<World>,
    router: Rc<Router>,
    user: &'static str,
    session: Option<String>,
}

impl Client {
    async fn connect(world: &Rc<World>, router: &Rc<Router>, user: &'static str, has_session: bool) -> Self {
        let mut client = Self { world: world.clone(), router: router.clone(), user, session: None };
        if has_session {
            let response =
                world.serve(router, HttpMethod::Post, user, &[], br#"{"id":0,"method":"initialize"}"#).await;
            client.session = Some(response.headers[0].1.clone());
        }
        client
    }

    async fn send(&self, method: HttpMethod, headers: &[(&str, &str)], body: &str) -> Response {
        let token = format!("Bearer gateway-token-of-{}", self.user);
        let mut all = vec![("authorization", &*token)];
        all.extend(self.session.iter().map(|id| ("mcp-session-id", &**id)).chain(headers.iter().copied()));
        self.world.serve(&self.router, method, self.user, &all, body.as_bytes()).await
    }

    async fn request(&self, method: &str, mut params: Value) -> Response {
        let name = params["name"].as_str().unwrap_or_default().to_owned();
        let mut headers = vec![];
        if self.session.is_none() {
            params["_meta"] = json!({ meta::VERSION: "2026-07-28", meta::CAPABILITIES: {} });
            headers =
                vec![("mcp-protocol-version", "2026-07-28"), ("mcp-method", method), ("mcp-name", &*name)];
        }
        self.send(
            HttpMethod::Post,
            &headers,
            &json!({ "id": 1, "method": method, "params": params }).to_string(),
        )
        .await
    }
}

/// The text of a response's one message.
fn only_message(response: &Response) -> String {
    assert!(response.is_whole, "{response:?}");
    let text = String::from_utf8(response.body.clone()).unwrap();
    text.strip_prefix("event: message\ndata: ").map_or(&*text, str::trim_end).into()
}

#[test]
fn a_malformed_id_of_a_backend_is_never_written_back() {
    let world = World::new(1, |world, seen| match seen.body.contains("tools/call") {
        true => Script::new(200, "data: {\"id\":0x1,\"method\":\"ping\"}\n\n"),
        false => healthy(world, seen),
    });
    let client = world.clone();
    world.spawn(async move {
        let response = Client::connect(&client, &router(0), "alice", false)
            .await
            .request("tools/call", json!({ "name": "alias" }))
            .await;
        assert!(only_message(&response).contains("malformed"));
    });
    world.run();
    assert!(world.seen.borrow().iter().all(|seen| !seen.body.contains("0x1")));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_rewritten_request_differs_only_in_its_name(
        argument in any_json(),
        extra in any_json(),
        id in prop::sample::select(vec!["7", "-0", "1.0", "1234567890123456789012", r#""\u0041""#, r#""é""#]),
        seed: u64,
    ) {
        let arguments = format!("{{ \"exact\": [1.0, 1e2, 1234567890123456789], \"any\": {argument:#} }}");
        let body = format!(r#"{{"params":{{"arguments":{arguments},"extra":{extra},"name":"alias"}},"method":"tools/call","id":{id}}}"#);
        let (world, router, response) = (World::new(seed, healthy), router(0), Rc::new(RefCell::default()));
        world.spawn({
            let (world, response, body) = (world.clone(), response.clone(), body.clone());
            async move { _ = response.replace(Client::connect(&world, &router, "alice", true).await.send(HttpMethod::Post, &[], &body).await) }
        });
        world.run();

        let sent = world.seen.borrow().last().unwrap().body.clone();
        prop_assert!(sent.contains(&arguments));
        let mut expected: Value = serde_json::from_str(&body).unwrap();
        expected["params"]["name"] = "tool".into();
        prop_assert_eq!(&serde_json::from_str::<Value>(&sent).unwrap()["params"], &expected["params"]);
        let start = format!(r#"{{"jsonrpc":"2.0","id":{id},"result":"#);
        prop_assert!(only_message(&response.borrow()).starts_with(&start));
    }

    #[test]
    fn no_credential_crosses_and_no_call_runs_twice(seed: u64, egress_cache in prop::sample::select(vec![0, 500])) {
        let runs = Rc::new(RefCell::new(HashMap::<String, usize>::new()));
        let world = World::new(seed, {
            let runs = runs.clone();
            move |world, seen| with_faults(world, seen, &mut runs.borrow_mut())
        });
        let (router, results) = (router(egress_cache), Rc::new(RefCell::new(0)));
        for (user, has_session) in [("alice", true), ("bob", true), ("alice", false), ("carol", false)] {
            let (router, results) = (router.clone(), results.clone());
            world.spawn({
                let world = world.clone();
                async move {
                    let client = Client::connect(&world, &router, user, has_session).await;
                    (0..6).for_each(|_| world.spawn(use_any_tool(client.clone(), results.clone())));
                }
            });
        }
        world.run();

        prop_assert!(*results.borrow() > 0);
        prop_assert!(runs.borrow().values().all(|count| *count == 1));
        prop_assert!(!world.log.borrow().contains("key-of-"));
        for seen in world.seen.borrow().iter().filter(|seen| seen.location != "/vend") {
            let (credential, session) = (header(seen, "Authorization"), header(seen, "Mcp-Session-Id"));
            prop_assert!(credential.starts_with("key-of-") && credential.ends_with(&seen.location), "{credential}");
            prop_assert!(session.is_empty() || session.ends_with(&credential), "{session} with {credential}");
            prop_assert!(!String::from_utf8_lossy(seen.headers.as_bytes()).contains("gateway-token"));
        }
    }
}

/// One exchange in five goes wrong: before the request ran, or after.
fn with_faults(world: &World, seen: &Seen, runs: &mut HashMap<String, usize>) -> Script {
    let fault = world.roll(35);
    match fault {
        0 => return Script { status: Err(Failure::Unreachable), ..Script::new(0, "") },
        1 | 2 if seen.headers.get("Mcp-Session-Id").is_some() => return Script::new(404, ""),
        _ => {}
    }
    if let Some(mark) =
        serde_json::from_str::<Value>(&seen.body).unwrap()["params"]["arguments"]["mark"].as_str()
    {
        *runs.entry(mark.into()).or_default() += 1;
    }
    let mut script = healthy(world, seen);
    match fault {
        3 => script.status = Err(Failure::Stale),
        4 => script.status = Ok(500),
        5 => script.status = Ok(401),
        6 => {
            script.body.truncate(world.roll(script.body.len() + 1));
            script.end = Poll::Ready(Err(Failure::Broken));
        }
        _ => {}
    }
    script
}

/// Lists or calls, and checks that the one answer has nobody else's credential in it.
async fn use_any_tool(client: Client, results: Rc<RefCell<usize>>) {
    let mark = format!("{}-{}", client.world.roll(1 << 30), client.world.roll(1 << 30));
    let response = match ["alias", "a_run", "b_run"].get(client.world.roll(4)) {
        Some(name) => {
            client.request("tools/call", json!({ "name": name, "arguments": { "mark": mark } })).await
        }
        None => client.request("tools/list", json!({})).await,
    };
    let text = only_message(&response);
    let answer: Value = serde_json::from_str(&text).unwrap();
    assert!(answer["id"] == 1 && answer.get("result").is_some() != answer.get("error").is_some(), "{text}");
    assert!(
        text.split("key-of-").skip(1).all(|rest| rest.starts_with(client.user)),
        "{} got {text}",
        client.user
    );
    *results.borrow_mut() += usize::from(text.contains("key-of-"));
}
