//! Waiting for things to happen, instead of sleeping and hoping.

use std::env;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{sleep, timeout};

pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// `duration`, or a multiple of it where a wrapper such as valgrind slows nginx down.
pub fn stretched(duration: Duration) -> Duration {
    let wrapped = env::var("NGINX_WRAPPER").is_ok_and(|words| !words.trim().is_empty());
    if wrapped { duration * 10 } else { duration }
}

/// How long the rig waits for anything. Only a failing test spends it.
pub(crate) fn patience() -> Duration {
    stretched(Duration::from_secs(20))
}

/// Awaits `future`, and fails the test if it hangs.
pub async fn in_time<T>(what: &str, future: impl Future<Output = T>) -> T {
    timeout(patience(), future).await.unwrap_or_else(|_| panic!("timed out waiting for {what}"))
}

/// Polls `condition` until it holds, and fails the test if it never does.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    in_time(what, async {
        while !condition().await {
            sleep(POLL_INTERVAL).await;
        }
    })
    .await
}

/// Holds back a scripted reply until the test lets it go. Once open, it stays open.
#[derive(Clone, Default)]
pub struct Gate(watch::Sender<bool>);

impl Gate {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn open(&self) {
        self.0.send_replace(true);
    }

    pub fn opened(&self) -> impl Future<Output = ()> + Send + use<> {
        let gate = self.0.clone();
        async move {
            gate.subscribe().wait_for(|open| *open).await.expect("this future holds a sender");
        }
    }
}
