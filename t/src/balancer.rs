//! Load balancers that stand between nginx and a backend's replicas.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Mutex;

use crate::{Mock, Reply, Request};

/// How a [`balancer`] picks a replica.
#[derive(Clone, Copy, Debug)]
pub enum Balancing {
    /// It sets the cookie `replica`, and honours it.
    Cookie,
    /// As if at random for each connection, like a Kubernetes Service.
    PerConnection,
    /// In turn for each request, like ECS Service Connect.
    PerRequest,
}

/// A proxy in front of `replicas`. It passes over those that refuse a connection.
pub fn balancer<'a>(balancing: Balancing, replicas: impl IntoIterator<Item = &'a Mock>) -> Mock {
    let urls: Vec<_> = replicas.into_iter().map(Mock::url).collect();
    let http =
        reqwest::Client::builder().no_proxy().pool_max_idle_per_host(0).build().expect("an HTTP client");
    // A turn for each session, so that parallel sessions can't make one of them miss its replica for ever.
    let turns = Mutex::new(HashMap::<Option<String>, usize>::new());
    Mock::new(move |request| {
        let take_turn = |session: Option<&str>| {
            *turns
                .lock()
                .unwrap()
                .entry(session.map(str::to_owned))
                .and_modify(|turn| *turn += 1)
                .or_default()
        };
        let choice = match balancing {
            Balancing::Cookie => cookie(request).unwrap_or_else(|| take_turn(None)),
            Balancing::PerConnection => {
                BuildHasherDefault::<DefaultHasher>::default().hash_one(request.connection) as usize
                    % urls.len()
            }
            Balancing::PerRequest => take_turn(request.session()),
        };
        let (http, urls, request) = (http.clone(), urls.clone(), request.clone());
        Reply::later(async move {
            for replica in (choice..choice + urls.len()).map(|turn| turn % urls.len()) {
                let forwarded = http.request(request.method.parse().expect("a method"), &urls[replica]);
                let forwarded =
                    request.headers.iter().fold(forwarded, |all, (name, value)| all.header(name, value));
                let reply = match forwarded.body(request.body.clone()).send().await {
                    Ok(response) => relay(response).await,
                    Err(error) if error.is_connect() => continue,
                    Err(_) => return Reply::status(502),
                };
                return match balancing {
                    Balancing::Cookie if cookie(&request) != Some(replica) => {
                        reply.header("Set-Cookie", format!("replica={replica}; Path=/; HttpOnly"))
                    }
                    _ => reply,
                };
            }
            Reply::status(503)
        })
    })
}

fn cookie(request: &Request) -> Option<usize> {
    request.header("Cookie")?.split("; ").find_map(|pair| pair.strip_prefix("replica="))?.parse().ok()
}

/// In one piece: the router drops a connection whose reply ends long after its answer.
async fn relay(response: reqwest::Response) -> Reply {
    let mut reply = Reply::head(response.status().as_u16());
    for name in ["Content-Type", "Mcp-Session-Id"] {
        if let Some(value) = response.headers().get(name) {
            reply = reply.header(name, String::from_utf8_lossy(value.as_bytes()));
        }
    }
    match response.bytes().await {
        Ok(body) => reply.header("Content-Length", body.len()).send(body),
        Err(_) => Reply::status(502),
    }
}
