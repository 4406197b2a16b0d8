//! Asks the backends for their lists, side by side and as the caller, and keeps the merged view.

use std::pin::pin;
use std::rc::Rc;

use super::context::Context;
use super::{access, log_hourly};
use crate::catalog::listing::{Contents, Kind, Listing};
use crate::catalog::view::{Fetched, View};
use crate::catalog::{Catalog, Source};
use crate::host::{Failure, Host, LogLevel, Millis};
use crate::protocol::error::code;
use crate::protocol::request::Request;
use crate::protocol::{Era, Error, Fault};
use crate::session::Channel;
use crate::table::{Class, Key};
use crate::{metrics, wait};

const MAX_PAGES: usize = 100;

/// Which of a kept view's parts will do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Keep {
    /// Also its failures, and lists past their `ttlMs`: enough to route a name that is in it.
    All,
    /// What can be shown as current.
    Current,
    Nothing,
}

pub(super) async fn serve<H: Host>(
    cx: &Context<'_, H>,
    request: &Request<'_>,
    kind: Kind,
) -> Result<(), Error> {
    let catalog = cx.catalog()?;
    if request.params.get("cursor").is_some_and(|cursor| cursor != r#""""#) {
        return Err(
            Fault::InvalidParams.because("the cursor is not valid: this server's lists have one page")
        );
    }
    let (view, _) = view(cx, catalog, kind, &catalog.visible_sources(kind, cx.scopes()), Keep::Current).await;
    let start = match cx.era {
        Era::Session => "{".into(),
        Era::Stateless => {
            let offered = || view.listings().map(|(_, listing)| listing).filter(|listing| listing.supported);
            let is_whole = view.failures().next().is_none();
            let stale_at =
                offered().map(|listing| listing.stale_at().unwrap_or(0)).min().filter(|_| is_whole);
            let ttl = stale_at.unwrap_or(0).saturating_sub(cx.host.now());
            let is_personal = catalog.has_scopes()
                || !cx.settings().forwarding.is_empty()
                || catalog.backends().any(|backend| backend.is_personal());
            let is_public = stale_at.is_some() && !is_personal && offered().all(|listing| listing.public);
            format!(
                r#"{{"resultType":"complete","ttlMs":{ttl},"cacheScope":"{}","#,
                if is_public { "public" } else { "private" }
            )
        }
    };
    cx.reply.shared_result(&start, view.rendered());
    Ok(())
}

/// Makes every worker fetch this user's lists anew.
pub(super) fn invalidate<H: Host>(cx: &Context<'_, H>) {
    // By the time that this expires, so have the views from before it.
    let (key, terms) =
        (epoch_key(cx), cx.account.terms(Class::Mark, cx.settings().list_cache + cx.settings().list_timeout));
    let epoch = cx.host.random();
    cx.host.table(|table| table.put(key, &epoch, terms));
}

fn epoch_key<H: Host>(cx: &Context<'_, H>) -> Key {
    cx.account.key("list epoch").finish()
}

/// The caller's view over `sources`, and whether it was fetched for this request.
pub(super) async fn view<H: Host>(
    cx: &Context<'_, H>,
    catalog: &Rc<Catalog>,
    kind: Kind,
    sources: &[usize],
    keep: Keep,
) -> (Rc<View>, bool) {
    let (settings, router) = (cx.settings(), cx.account.router);
    let key = view_key(cx, catalog, kind, sources);
    if let Some((_, view)) = cx.fetched_views.borrow().iter().find(|(fetched, _)| *fetched == key) {
        return (view.clone(), true);
    }
    let kept = router.worker.views.borrow_mut().get(key, cx.host.now()).filter(|_| keep != Keep::Nothing);
    let current = |source: usize| {
        let listing = kept.as_ref()?.listing(source)?;
        let stale_at =
            listing.stale_at().unwrap_or(Millis::MAX).min(listing.fetched_at + settings.list_cache);
        (cx.host.now() < stale_at).then_some(listing)
    };
    let hit =
        kept.clone().filter(|_| keep == Keep::All || sources.iter().all(|&source| current(source).is_some()));
    metrics::LIST_CACHE.count(cx.host, [&router.id, if hit.is_some() { "hit" } else { "miss" }]);
    if let Some(view) = hit {
        return (view, false);
    }

    let answers = wait::all(sources.iter().map(async |&source| match current(source) {
        Some(listing) => Ok(listing.clone()),
        None => fetch(cx, &catalog.sources[source], kind).await,
    }));
    let mut fetched = vec![None; catalog.sources.len()];
    for (&source, answer) in sources.iter().zip(answers.await) {
        fetched[source] = Some(answer);
    }
    let warn = |warning: String| log_hourly(cx.host, LogLevel::Warn, &warning);
    let view = Rc::new(View::new(catalog.clone(), kind, cx.era, cx.scopes(), fetched, warn));
    router.worker.views.borrow_mut().put(key, view.clone(), cx.host.now(), settings.list_cache);
    cx.fetched_views.borrow_mut().push((key, view.clone()));
    (view, true)
}

fn view_key<H: Host>(cx: &Context<'_, H>, catalog: &Catalog, kind: Kind, sources: &[usize]) -> Key {
    let epoch_key = epoch_key(cx);
    let epoch: [u8; 16] = cx.host.table(|table| table.get(epoch_key, None)).unwrap_or_default();
    // A backend can list different things in two sessions of one user.
    let session = cx.session.as_ref().map_or("", |session| &session.id);
    let key = cx.account.key(kind.method()).and(catalog.serial.to_ne_bytes()).and(epoch).and(session);
    let key = key.and(cx.caller.scopes).and(bytemuck::cast_slice::<usize, u8>(sources));
    access::fingerprint(cx, sources.iter().filter_map(|&source| catalog.sources[source].backend().ok()), key)
        .finish()
}

async fn fetch<H: Host>(cx: &Context<'_, H>, source: &Source, kind: Kind) -> Fetched {
    let fetched_at = cx.host.now();
    let pages = pin!(cx.with_channel(source, 0, async |channel| {
        cx.report.backend_wait.start(cx.host.now());
        match read_pages(channel, kind, source.latest(kind)).await {
            // Whatever a server answers to a list that it never declared, it has none.
            Err(_) if channel.link.lacks(kind.capability()) => Ok(Rc::default()),
            contents => contents,
        }
    }));
    let late = || Err(Error::of_backend(&source.location, Failure::TimedOut));
    let contents = wait::within(cx.host, cx.settings().list_timeout, pages).await.unwrap_or_else(late);
    cx.report.backend_wait.stop(cx.host.now());
    let contents = contents.inspect_err(|error| {
        cx.account.report(&format!("{} lacks {}", kind.method(), source.location), error)
    })?;
    source.set_latest(kind, Some(contents.clone()));
    Ok(Listing { contents, fetched_at })
}

/// Lists seldom change or differ between callers, so one with the bytes of the `latest` is not read again.
async fn read_pages<H: Host>(
    channel: &mut Channel<'_, H>,
    kind: Kind,
    mut latest: Option<Rc<Contents>>,
) -> Result<Rc<Contents>, Error> {
    let (mut contents, mut cursor) = (Contents::default(), None::<String>);
    let mut budget = channel.account().settings().max_message_size;
    for _ in 0..MAX_PAGES {
        let params = cursor.as_ref().map(|cursor| format!(r#"{{"cursor":{cursor}}}"#));
        let params = params.as_deref().unwrap_or("{}");
        // An empty cursor is a valid one, but some servers write it for "no more".
        let may_be_past_the_end = cursor.as_deref() == Some(r#""""#);
        let familiar = latest.as_ref().and_then(|latest| latest.only_page.clone());
        let result = match channel.ask(kind.method(), params, familiar.clone(), &mut budget).await? {
            Ok(result) => result,
            Err(error) if may_be_past_the_end || cursor.is_none() && error.code == code::METHOD_NOT_FOUND => {
                return Ok(contents.finish());
            }
            Err(error) => {
                return Err(channel.failed(format_args!(
                    "answered {} with error {}",
                    kind.method(),
                    error.code
                )));
            }
        };
        if let Some(latest) = latest.take().filter(|latest| latest.era == channel.link.era)
            && familiar.is_some_and(|familiar| Rc::ptr_eq(&familiar, &result))
        {
            return Ok(latest);
        }
        let before = contents.items.len();
        contents.era = channel.link.era;
        let next = contents.add_page(kind, &result).map_err(|why| channel.failed(why))?;
        let went_round = contents.items.len() == before && (may_be_past_the_end || next == cursor);
        if next.is_none() || went_round {
            contents.size = contents.size.max(result.len());
            contents.only_page = cursor.is_none().then_some(result);
            return Ok(contents.finish());
        }
        cursor = next;
    }
    Err(channel.failed(format_args!("has a list of more than {MAX_PAGES} pages")))
}
