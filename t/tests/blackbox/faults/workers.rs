//! Workers that are reloaded or killed.

use std::cell::Cell;
use std::path::Path;

use futures_util::future::{join, join_all};
use http::Method;
use mcp_router_tests::{Backend, Gate, Mapping, Nginx, Reply, Site, Tool, eventually, in_time};
use serde_json::json;

use super::{MEGABYTE, assert_growth_below, echoing, plain, user};

async fn until_gone(workers: &[u32]) {
    let is_gone = |pid: &u32| !Path::new(&format!("/proc/{pid}")).exists();
    eventually("the old workers to exit", async || workers.iter().all(is_gone)).await;
}

#[tokio::test]
async fn reloads_under_load_lose_no_request_and_no_session() {
    let backend = Backend::stateful("a");
    let nginx = Nginx::start(plain(&backend, "mcp_tool count /_a;").workers(2)).await;
    let (calls, is_over) = (Cell::new(0), Cell::new(false));

    // The count lives in the backend's session, so it shows a call or a session that is lost or doubled.
    let load = join_all((0..6).map(async |number| {
        let client = user(&nginx, number);
        let client = if number % 2 == 0 { client.connect().await } else { client.stateless() };
        for count in (1..).take_while(|_| !is_over.get()) {
            assert_eq!(client.run("count").await.text(), format!("a:{count}"));
            calls.update(|calls| calls + 1);
        }
    }));
    let reloads = async {
        for _ in 0..5 {
            let (old, wanted) = (nginx.workers(), calls.get() + 20);
            eventually("more calls", async || calls.get() >= wanted).await;
            nginx.reload().await;
            until_gone(&old).await;
        }
        is_over.set(true);
    };
    join(load, reloads).await;

    assert_eq!(backend.runs().len(), calls.get());
}

#[tokio::test]
async fn a_call_in_flight_is_answered_by_its_old_worker() {
    let (backend, reloaded) = (echoing(), Gate::new());
    let gate = reloaded.clone();
    backend.intercept_method("initialize", move |request| request.initialized().after(&gate));
    let nginx = Nginx::start(plain(&backend, "")).await;
    let (client, old) = (user(&nginx, 0).connect().await, nginx.workers());

    let (response, ()) = join(client.run("echo"), async {
        backend.wait_for("initialize", 1).await;
        nginx.reload().await;
        reloaded.open();
    })
    .await;

    assert_eq!((response.text().as_str(), response.worker()), ("{}", old[0]));
    until_gone(&old).await;
}

#[tokio::test]
async fn open_streams_do_not_keep_an_old_worker() {
    let backend = echoing();
    backend.intercept(|request| (request.method == "GET").then(|| Reply::events().hang()));
    let nginx = Nginx::start(plain(&backend, "")).await;
    let (client, old) = (user(&nginx, 0).connect().await, nginx.workers());
    let filter = json!({"notifications": {"toolsListChanged": true}});
    let streams =
        [client.get().await, user(&nginx, 1).stateless().begin("subscriptions/listen", filter).await];

    nginx.reload().await;

    until_gone(&old).await;
    for stream in streams {
        let response = stream.finish().await;
        assert_eq!((response.status, response.aborted), (200, false));
    }
    assert_eq!(client.run("echo").await.text(), "{}");
}

#[tokio::test]
async fn reloads_do_not_grow_the_master() {
    let backend = echoing();
    let entry =
        |number| Tool::new(&format!("tool{number}"), "/a", "echo").with("description", "x".repeat(2000));
    let mapping = (0..250).map(entry).fold(Mapping::new(), Mapping::entry);
    let tools: String =
        (0..250).map(|n| format!("mcp_tool t{n} /_a description={};", "x".repeat(2000))).collect();
    let site = Site::new().backend("/a", &backend).mapping(mapping);
    let gateway =
        site.configure(|_| plain(&backend, &tools).env("SECRET_KEY", &"k".repeat(40))).start().await;
    // A new worker is a copy of the master.
    let memory_after = async |reloads| {
        for _ in 0..reloads {
            gateway.reload().await;
        }
        assert_eq!(gateway.session("alice").await.run("tool7").await.text(), "{}");
        gateway.private_memory()
    };

    let (before, after) = (memory_after(3).await, memory_after(8).await);

    assert_growth_below(&gateway, before, after, 2 * MEGABYTE);
}

#[tokio::test]
async fn a_worker_killed_while_it_holds_the_zones_lock_hangs_nobody() {
    const UNLOCKED: &str = "shared memory zone \"mcp_router\" was locked by";
    let backend = echoing();
    let nginx = Nginx::start(plain(&backend, "").workers(2)).await;
    nginx.expect_log(UNLOCKED);
    let client = user(&nginx, 0).connect().await;
    let (scraper, is_over) = (nginx.client_at("/metrics"), Cell::new(false));

    // A scrape walks the whole zone, and so spends much of its time under the lock.
    let load = join_all((0..8).map(async |_| {
        while !is_over.get() {
            _ = scraper.try_open(Method::GET, "").await;
        }
    }));
    let kills = in_time("a kill under the lock", async {
        while nginx.log_lines(UNLOCKED).is_empty() {
            let Ok(scrape) = scraper.try_open(Method::GET, "").await else { continue };
            // An answer can still come from a worker that was killed a moment ago.
            if nginx.workers().contains(&scrape.worker()) {
                nginx.kill_worker(scrape.worker()).await;
            }
        }
        is_over.set(true);
    });
    join(load, kills).await;

    for client in nginx.at_each_worker(&client) {
        assert_eq!(client.run("echo").await.text(), "{}");
    }
}

#[tokio::test]
async fn a_worker_killed_while_it_opens_a_backend_session_hangs_nobody() {
    let backend = echoing();
    backend.intercept_method("initialize", |_| Reply::raw().hang());
    let nginx = Nginx::start(plain(&backend, "mcp_subrequest_timeout 1h;")).await;
    let client = user(&nginx, 0).connect().await;
    let call = client.message("tools/call", json!({"name": "echo"})).to_string();

    let (lost, ()) = join(client.try_open(Method::POST, call), async {
        backend.wait_for("initialize", 1).await;
        nginx.kill_worker(nginx.workers()[0]).await;
    })
    .await;
    backend.behave();

    assert!(lost.is_err());
    for response in join_all((0..5).map(|_| client.run("echo"))).await {
        assert_eq!(response.text(), "{}");
    }
    assert_eq!((backend.count("initialize"), backend.count("tools/call")), (2, 5));
}
