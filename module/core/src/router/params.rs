//! The arguments that a tool wants mirrored in `Mcp-Param-*` headers. Only its schema says which.

use std::rc::Rc;

use super::client;
use super::context::Context;
use super::lists::{self, Keep};
use super::resolve::Target;
use crate::catalog::Catalog;
use crate::catalog::listing::{Contents, Kind};
use crate::host::Host;
use crate::protocol::mirror::Param;
use crate::protocol::request::Request;
use crate::protocol::{Error, Fault};

fn in_listing(listing: &Contents, target: &Target<'_>) -> Option<Vec<Param>> {
    listing.item(&target.name).map(|item| item.params.clone().unwrap_or_default())
}

fn as_last_listed(target: &Target<'_>) -> Option<Vec<Param>> {
    in_listing(&*target.source.latest(Kind::Tools)?, target)
}

async fn as_listed_for_caller<H: Host>(
    cx: &Context<'_, H>,
    catalog: &Rc<Catalog>,
    target: &Target<'_>,
    keep: Keep,
) -> Vec<Param> {
    let source = catalog.sources.iter().position(|source| std::ptr::eq(source, target.source));
    let (view, _) = lists::view(cx, catalog, Kind::Tools, source.as_slice(), keep).await;
    view.listings().find_map(|(_, listing)| in_listing(listing, target)).unwrap_or_default()
}

/// What a stateless backend needs of a session client, which sends no such headers.
pub(super) async fn wanted<H: Host>(
    cx: &Context<'_, H>,
    catalog: &Rc<Catalog>,
    target: &Target<'_>,
) -> Vec<Param> {
    match as_last_listed(target) {
        Some(params) => params,
        None => Box::pin(as_listed_for_caller(cx, catalog, target, Keep::All)).await,
    }
}

/// Holds a stateless client's headers against its arguments: something in front of us may have acted on them.
pub(super) async fn check<H: Host>(
    cx: &Context<'_, H>,
    catalog: &Rc<Catalog>,
    request: &Request<'_>,
    target: &Target<'_>,
) -> Result<(), Error> {
    let arguments = request.params.get("arguments").unwrap_or("{}");
    let differs =
        |param: &Param| !param.matches(arguments, client::header(cx.host, &param.header).as_deref());
    if !as_last_listed(target).iter().flatten().any(differs) {
        return Ok(());
    }
    // The last list may be old, or another caller's.
    match Box::pin(as_listed_for_caller(cx, catalog, target, Keep::Current)).await.into_iter().find(differs) {
        Some(param) => Err(Fault::HeaderMismatch
            .because(format!("the header {} does not match the arguments", param.header))),
        None => Ok(()),
    }
}
