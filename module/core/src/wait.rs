//! Waiting, for futures that their host polls whole after every event.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};

use crate::host::{Exchange, Failure, Host, Millis, Outgoing};

pub(crate) fn sleep(host: &impl Host, time: Millis) -> impl Future<Output = ()> {
    let deadline = host.now() + time;
    poll_fn(move |_| poll_deadline(host, deadline))
}

fn poll_deadline(host: &impl Host, deadline: Millis) -> Poll<()> {
    if host.now() >= deadline {
        return Poll::Ready(());
    }
    host.wake_at(deadline);
    Poll::Pending
}

/// The output of whichever ends first. The other is left unfinished.
pub(crate) fn race<T>(
    mut first: Pin<&mut impl Future<Output = T>>,
    mut second: Pin<&mut impl Future<Output = T>>,
) -> impl Future<Output = T> {
    poll_fn(move |context| match first.as_mut().poll(context) {
        Poll::Pending => second.as_mut().poll(context),
        ready => ready,
    })
}

/// `None` if `work` takes longer than `time`. It comes pinned, since a future that is moved into another takes
/// its room three times over.
pub(crate) fn within<T>(
    host: &impl Host,
    time: Millis,
    mut work: Pin<&mut impl Future<Output = T>>,
) -> impl Future<Output = Option<T>> {
    let deadline = host.now() + time;
    poll_fn(move |context| match work.as_mut().poll(context) {
        Poll::Pending => poll_deadline(host, deadline).map(|()| None),
        done => done.map(Some),
    })
}

/// Runs the futures side by side, and returns their outputs in order.
pub(crate) async fn all<F: Future>(futures: impl IntoIterator<Item = F>) -> Vec<F::Output> {
    let mut running: Vec<_> = futures.into_iter().map(|future| (Some(Box::pin(future)), None)).collect();
    poll_fn(|context| {
        // One that ends may have done what an earlier one waits for.
        let mut progressed = true;
        while std::mem::take(&mut progressed) {
            for (future, output) in &mut running {
                if let Some(Poll::Ready(value)) = future.as_mut().map(|future| future.as_mut().poll(context))
                {
                    (*future, *output, progressed) = (None, Some(value), true);
                }
            }
        }
        if running.iter().all(|(future, _)| future.is_none()) { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
    running.into_iter().filter_map(|(_, output)| output).collect()
}

/// Gives up one turn.
pub fn pause() -> impl Future<Output = ()> {
    let mut paused = false;
    poll_fn(move |_| if std::mem::replace(&mut paused, true) { Poll::Ready(()) } else { Poll::Pending })
}

/// Runs a future that is pending only to [`pause`].
pub fn finish<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(output) = poll_once(future.as_mut()) {
            return output;
        }
    }
}

pub fn poll_once<T>(future: Pin<&mut (impl Future<Output = T> + ?Sized)>) -> Poll<T> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

pub(crate) fn status(exchange: &mut impl Exchange) -> impl Future<Output = Result<u16, Failure>> {
    poll_fn(|_| exchange.poll_status())
}

/// How long a response may take to end after its answer, for its connection to be used again.
const LINGER: Millis = 20;

/// Passes over the rest of a response, if its end comes soon.
pub(crate) async fn end(host: &impl Host, exchange: &mut impl Exchange) {
    let rest = async { while let Ok(Some(_)) = poll_fn(|_| exchange.poll_body()).await {} };
    within(host, LINGER, pin!(rest)).await;
}

/// The most that is read of a service's answer, or of a backend's HTTP error.
const MAX_SHORT_BODY: usize = 64 * 1024;

pub(crate) async fn short_body(exchange: &mut impl Exchange) -> Result<Vec<u8>, Failure> {
    let mut body = Vec::new();
    while let Some(part) = poll_fn(|_| exchange.poll_body()).await? {
        if body.is_empty() {
            body = part;
        } else {
            body.extend_from_slice(&part);
        }
        if body.len() > MAX_SHORT_BODY {
            return Err(Failure::TooLarge);
        }
    }
    Ok(body)
}

/// A service's status and whole body.
pub(crate) async fn fetch(
    host: &impl Host,
    time: Millis,
    request: &Outgoing<'_>,
) -> Result<(u16, Vec<u8>), Failure> {
    let mut exchange = host.send(request);
    let answer = async { Ok((status(&mut exchange).await?, short_body(&mut exchange).await?)) };
    within(host, time, pin!(answer)).await.unwrap_or(Err(Failure::TimedOut))
}
