//! Finds the backend behind the name of a tool, a prompt or a resource.

use std::borrow::Cow;
use std::rc::Rc;

use serde_json::json;
use smallvec::SmallVec;

use super::context::{Context, missing_scopes};
use super::lists::{self, Keep};
use super::questions;
use crate::catalog::listing::Kind;
use crate::catalog::view::{Entry, Lookup, View, filter_admits};
use crate::catalog::{Catalog, Claim, Source};
use crate::config::Backend;
use crate::host::Host;
use crate::protocol::request::Message;
use crate::protocol::{Error, Fault};

pub(super) struct Target<'a> {
    pub(super) source: &'a Source,
    /// The backend's own name or URI.
    pub(super) name: Cow<'a, str>,
    /// The client's name starts with the source's label.
    pub(super) qualified: bool,
    pub(super) version: Option<&'a str>,
}

impl<'a> Target<'a> {
    fn claimed(catalog: &'a Catalog, claim: Claim<'a>) -> Self {
        Self {
            source: &catalog.sources[claim.source],
            name: claim.original.into(),
            qualified: claim.qualified,
            version: None,
        }
    }
}

/// The brokered backend that a message will most likely go to, as far as that is known before it is authorised.
/// A wrong guess costs one more request to the token issuer.
pub(super) fn expected(catalog: &Catalog, message: &Message<'_>) -> Option<Rc<Backend>> {
    let source = match message {
        Message::Answer(answer) => catalog.source_at(&questions::backend_of(answer.id)?)?,
        Message::Request(request) => match (&*request.method, &catalog.sources[..]) {
            ("tools/call", _) => {
                let name = request.name.as_deref()?;
                let declared = catalog.tool(name).map(|(_, source)| *source);
                let listed = || catalog.claims(Kind::Tools, name).find(|claim| is_listed(catalog, claim));
                &catalog.sources[declared.or_else(|| Some(listed()?.source))?]
            }
            ("prompts/get" | "resources/read" | "completion/complete", [only]) => only,
            _ => return None,
        },
    };
    source.backend().ok().filter(|backend| backend.egress.is_some()).cloned()
}

fn is_listed(catalog: &Catalog, claim: &Claim<'_>) -> bool {
    let latest = catalog.sources[claim.source].latest(Kind::Tools);
    latest.is_some_and(|list| list.item(claim.original).is_some_and(|item| list.can_offer(item)))
}

pub(super) async fn tool<'a, H: Host>(
    cx: &Context<'_, H>,
    catalog: &'a Rc<Catalog>,
    name: &'a str,
) -> Result<Target<'a>, Error> {
    if let Some((tool, source)) = catalog.tool(name) {
        cx.report.tool_is_known.set(true);
        cx.require(&tool.scopes, "the tool", name)?;
        let version = tool.version.as_deref();
        return Ok(Target {
            source: &catalog.sources[*source],
            name: (&*tool.original).into(),
            qualified: false,
            version,
        });
    }
    let claims = permitted_claims(cx, catalog, Kind::Tools, name)?;
    // Any caller's list shows that the name is no invention. Only this caller's can choose between backends.
    let has_one_source = claims.iter().all(|claim| claim.source == claims[0].source);
    let mut listed = claims.iter().filter(|claim| has_one_source && is_listed(catalog, claim));
    let target = match (listed.next(), listed.next()) {
        (Some(claim), None) => Target::claimed(catalog, *claim),
        _ => Box::pin(search(cx, catalog, Kind::Tools, name, &claims)).await?,
    };
    cx.report.tool_is_known.set(true);
    Ok(target)
}

/// A prompt, a resource, or for a completion a template.
pub(super) async fn item<'a, H: Host>(
    cx: &Context<'_, H>,
    catalog: &'a Rc<Catalog>,
    kind: Kind,
    name: &'a str,
) -> Result<Target<'a>, Error> {
    let claims = permitted_claims(cx, catalog, kind, name)?;
    match claims[..] {
        // With no rival and no filter to apply, the backend knows best what it has.
        [claim] if !(claim.qualified || kind.is_named_by_uri() && claim.import.is_filtered()) => {
            Ok(Target::claimed(catalog, claim))
        }
        _ => Box::pin(search(cx, catalog, kind, name, &claims)).await,
    }
}

fn permitted_claims<'a, H: Host>(
    cx: &Context<'_, H>,
    catalog: &'a Catalog,
    kind: Kind,
    name: &'a str,
) -> Result<SmallVec<[Claim<'a>; 2]>, Error> {
    let claims = catalog.claims(kind, name);
    let permitted: SmallVec<_> =
        claims.clone().filter(|claim| cx.scopes().grant(&claim.import.scopes)).collect();
    if !permitted.is_empty() {
        Ok(permitted)
    } else if claims.count() > 0 {
        Err(missing_scopes(&format!("the {}", kind.noun()), name))
    } else {
        Err(not_found(kind, name, ""))
    }
}

/// Looks in the caller's own lists: first as they are kept, and then as they are now.
async fn search<'a, H: Host>(
    cx: &Context<'_, H>,
    catalog: &'a Rc<Catalog>,
    kind: Kind,
    name: &'a str,
    claims: &[Claim<'a>],
) -> Result<Target<'a>, Error> {
    let mut sources: Vec<usize> = claims.iter().map(|claim| claim.source).collect();
    sources.sort_unstable();
    sources.dedup();
    let mut keep = Keep::All;
    loop {
        let (view, is_fresh) = lists::view(cx, catalog, kind, &sources, keep).await;
        if let Some(target) = conclude(catalog, kind, name, view.lookup(name))? {
            return Ok(target);
        }
        // A qualified name stays good after its rival has gone.
        let is_offered = |claim: &&Claim| {
            let item = view.listing(claim.source).and_then(|listing| listing.item(claim.original));
            item.is_some_and(|item| claim.import.admits(item.name()))
        };
        if let Some(claim) = claims.iter().filter(|claim| claim.qualified).find(is_offered) {
            return Ok(Target::claimed(catalog, *claim));
        }
        let target = match kind {
            Kind::Resources => {
                let (templates, _) = lists::view(cx, catalog, Kind::Templates, &sources, keep).await;
                unlisted_resource(catalog, name, claims, &view, &templates)?
            }
            // A completion can be for a plain resource too.
            Kind::Templates => {
                let (resources, _) = lists::view(cx, catalog, Kind::Resources, &sources, keep).await;
                conclude(catalog, kind, name, resources.lookup(name))?
                    .or_else(|| sole_provider(catalog, claims, [&view, &resources]))
            }
            Kind::Tools | Kind::Prompts => None,
        };
        if let Some(target) = target {
            return Ok(target);
        }
        if is_fresh {
            return Err(explain_absence(catalog, kind, name, &view));
        }
        keep = Keep::Nothing;
    }
}

fn conclude<'a>(
    catalog: &'a Catalog,
    kind: Kind,
    name: &'a str,
    lookup: Lookup<'_>,
) -> Result<Option<Target<'a>>, Error> {
    let target = |entry: &Entry| {
        let source = &catalog.sources[entry.source];
        let unqualified = source.unqualify(kind, name).filter(|_| entry.qualified);
        let name = if kind.is_named_by_uri() {
            unqualified.unwrap_or(name).into()
        } else {
            entry.item().key.to_string().into()
        };
        Target { source, name, qualified: unqualified.is_some(), version: None }
    };
    match lookup {
        Lookup::Found(entry) => Ok(Some(target(entry))),
        Lookup::Unknown => Ok(None),
        Lookup::Withheld => Err(not_found(kind, name, "")),
        Lookup::Ambiguous(names) => {
            Err(not_found(kind, name, &format!(": several backends have it, so use {}", names.join(" or "))))
        }
    }
}

fn unlisted_resource<'a>(
    catalog: &'a Catalog,
    uri: &'a str,
    claims: &[Claim<'a>],
    resources: &View,
    templates: &View,
) -> Result<Option<Target<'a>>, Error> {
    // A backend that is down keeps the URIs that it listed.
    let is_taken = resources.absent_lists().any(|list| list.item(uri).is_some());
    let expansion = if is_taken { Lookup::Unknown } else { templates.expansion_of(uri) };
    let Some(target) = conclude(catalog, Kind::Resources, uri, expansion)? else {
        return Ok(sole_provider(catalog, claims, [resources, templates]));
    };
    // A template that is offered must not open a way to what a filter withholds.
    let admits = |claim: &Claim| {
        let lists = resources.listing(claim.source).zip(templates.listing(claim.source));
        !claim.import.is_filtered()
            || lists.is_some_and(|(resources, templates)| {
                filter_admits(claim.import, resources, templates, &target.name)
            })
    };
    let is_admitted =
        claims.iter().filter(|claim| std::ptr::eq(&catalog.sources[claim.source], target.source)).any(admits);
    Ok(is_admitted.then_some(target))
}

/// A tool can link to a resource that no list has. Where one backend alone has resources, it must be that one's.
fn sole_provider<'a>(catalog: &'a Catalog, claims: &[Claim<'a>], views: [&View; 2]) -> Option<Target<'a>> {
    let may_provide = |claim: &&Claim| {
        views
            .iter()
            .any(|view| !matches!(&view.fetched[claim.source], Some(Ok(listing)) if !listing.supported))
    };
    let mut providers = claims.iter().filter(|claim| !claim.qualified).filter(may_provide);
    let claim = providers.next().filter(|claim| !claim.import.is_filtered() && providers.next().is_none())?;
    Some(Target::claimed(catalog, *claim))
}

fn explain_absence(catalog: &Catalog, kind: Kind, name: &str, view: &View) -> Error {
    let failures: Vec<_> = view.failures().collect();
    match failures[..] {
        [] => not_found(kind, name, ""),
        // The name could only be this backend's, so its failure is the answer. It may be a consent link.
        [(_, error)] if view.listings().next().is_none() => error.clone(),
        _ => {
            let locations: Vec<_> =
                failures.iter().map(|(source, _)| &*catalog.sources[*source].location).collect();
            not_found(kind, name, &format!(", though {} could not be asked", locations.join(" and ")))
        }
    }
}

fn not_found(kind: Kind, name: &str, remark: &str) -> Error {
    let message = format!("unknown {} {name}{remark}", kind.noun());
    if kind.is_named_by_uri() {
        Fault::UnknownResource.because(message).with_data(json!({ "uri": name }))
    } else {
        Fault::UnknownName.because(message)
    }
}
