//! A long run of mixed requests with faults and reloads, in which every answer is checked. `scripts/soak` runs it.
//!
//! Reloads come first. A new worker would hide a leak, so the rest of the run stays on the same workers.

mod lane;
mod peers;
mod world;

use std::env;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use futures_util::future::{join, join_all};
use mcp_router_tests::{eventually, stretched};
use tokio::time::{sleep, timeout};

use self::lane::{Connections, Lane};
use self::world::World;

const LANES: usize = 24;

/// Caches and the allocator's free lists still move a little once they are warm.
const MAX_GROWTH: usize = 2 << 20;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "takes minutes: run scripts/soak"]
async fn mixed_requests_with_faults_and_reloads() {
    let requests = env::var("SOAK_REQUESTS").map_or(1_000_000, |count| count.parse().expect("a number"));
    let limit = stretched(Duration::from_secs(120) + Duration::from_millis(5) * requests as u32);
    timeout(limit, soak(requests)).await.expect("the soak to end in time");
}

async fn soak(requests: usize) {
    let (world, started) = (Arc::new(World::start().await), Instant::now());
    let mut lanes = join_all((0..LANES).map(|number| Lane::new(world.clone(), number))).await;
    let (mut reloads, mut samples) = (0, Vec::new());

    for tenth in 1..=10 {
        // A reload closes idle connections, and no client can tell that from a request that was lost.
        let connections = if tenth <= 2 { Connections::Fresh } else { Connections::Kept };
        let left = Arc::new(AtomicUsize::new(requests / 10));
        let load = join_all(lanes.into_iter().map(|lane| tokio::spawn(lane.run(connections, left.clone()))));
        let chores = async {
            while left.load(Ordering::Relaxed) > 0 {
                sleep(stretched(Duration::from_millis(500))).await;
                world.forget_recordings();
                if connections == Connections::Fresh {
                    world.gateway.reload().await;
                    reloads += 1;
                }
            }
        };
        let (ended, ()) = join(load, chores).await;
        lanes = ended.into_iter().map(|lane| lane.expect("a lane with right answers")).collect();

        eventually("every connection to close", async || world.is_idle().await).await;
        let (memory, descriptors) = (world.gateway.private_memory(), world.gateway.descriptors());
        let (done, seconds) = (tenth * (requests / 10), started.elapsed().as_secs());
        println!("{done:>9} requests {seconds:>5} s {:>7} KB {descriptors:>4} descriptors", memory / 1024);
        samples.push((memory, descriptors));
    }

    println!("{} faults, {reloads} reloads", lanes.iter().map(Lane::faults).sum::<usize>());
    let ((warm_memory, warm_descriptors), (memory, _)) = (samples[4], samples[9]);
    // A sample can catch a connection that is just closing, but a leak never goes away.
    eventually("descriptors to be flat", async || world.gateway.descriptors() <= warm_descriptors).await;
    assert!(memory < warm_memory + MAX_GROWTH || !world.gateway.memory_is_measurable(), "memory grew");
}
