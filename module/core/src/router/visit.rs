//! One HTTP request, from its body to its outcome.

use std::borrow::Cow;
use std::rc::Rc;

use super::client::ClientHeaders;
use super::context::Context;
use super::reply::Reply;
use super::report::Report;
use super::{Caller, Router, Variable, call, cancel, lifecycle, listen, lists, questions, resolve};
use crate::catalog::Catalog;
use crate::catalog::listing::Kind;
use crate::config::Backend;
use crate::host::{Host, HttpMethod, Millis, Node};
use crate::metrics;
use crate::protocol::request::{Message, Request, Unreadable};
use crate::protocol::{Era, Error, Fault, Outcome, auth_body};
use crate::session::Account;

pub struct Visit<'a> {
    router: Rc<Router>,
    /// The same for authorising and for serving, even if the mapping changes in between.
    catalog: Option<Rc<Catalog>>,
    method: HttpMethod,
    /// None unless the method is POST.
    message: Option<Result<Message<'a>, Unreadable<'a>>>,
    /// The brokered backend that the access check is asked to mint a token for.
    expected: Option<Rc<Backend>>,
    started: Millis,
    report: Report,
}

impl<'a> Visit<'a> {
    /// Parses and routes a request that has not been authorised yet.
    pub fn admit(router: Rc<Router>, method: HttpMethod, body: &'a [u8], started: Millis) -> Self {
        let catalog = router.catalog();
        let message = (method == HttpMethod::Post).then(|| Message::parse(body));
        let expected = match (&message, &catalog) {
            (Some(Ok(message)), Some(catalog)) if router.settings.vend.is_some() => {
                resolve::expected(catalog, message)
            }
            _ => None,
        };
        Self { router, catalog, method, message, expected, started, report: Report::default() }
    }

    fn request(&self) -> Option<&Request<'a>> {
        match &self.message {
            Some(Ok(Message::Request(request))) => Some(request),
            _ => None,
        }
    }

    /// The value of `X-Body`, which the access check decides on.
    pub fn auth_body(&self) -> Cow<'static, str> {
        self.request().map_or(auth_body::PING.into(), |request| auth_body::of(request).into())
    }

    /// The URL that the access check's internal token should be bound to.
    pub fn upstream_url(&self) -> Option<&str> {
        Some(&self.expected.as_ref()?.egress.as_ref()?.upstream_url)
    }

    /// Gives a request that has passed the access checks exactly one answer.
    pub async fn serve(&self, host: &impl Host, caller: Caller<'_>) {
        // This stands if the client leaves and the future is dropped.
        self.report.outcome.set(Some(Outcome::Cancelled));
        let headers = ClientHeaders::read(host);
        let era = headers.era(self.request());
        self.report.era.set(Some(era));
        let id = match &self.message {
            Some(Ok(Message::Request(Request { id, .. })) | Err(Unreadable { id, .. })) => *id,
            _ => None,
        };
        let reply = Reply::new(host, &self.report, id, era, headers.accept);
        let served = match caller.verify(&self.router.id, &self.router.settings, &headers) {
            Ok(user) => {
                let account = Account { host, router: &self.router, user };
                let mut cx =
                    Context::new(account, caller, &headers, &reply, self.catalog.as_ref(), self.started);
                cx.expect_token_for(self.expected.as_deref());
                self.dispatch(&mut cx).await
            }
            Err(error) => Err(error),
        };
        if let Err(error) = served {
            host.log(error.log_level(), format_args!("{error}"));
            reply.fail(&error, lifecycle::allowed_methods(&self.router.settings));
        }
    }

    /// Whatever is not the common case is boxed, which keeps each request's future small.
    async fn dispatch<H: Host>(&self, cx: &mut Context<'_, H>) -> Result<(), Error> {
        let (settings, named_session) = (cx.settings(), cx.headers.session.is_some());
        let request = match (&self.message, self.method) {
            (Some(Ok(Message::Request(request))), _) => request,
            (Some(Ok(Message::Answer(answer))), _) => return Box::pin(questions::deliver(cx, answer)).await,
            (Some(Err(unreadable)), _) => return Err(unreadable.error.clone()),
            (None, HttpMethod::Get) if named_session && settings.listen => {
                return Box::pin(listen::get(cx)).await;
            }
            (None, HttpMethod::Delete) if named_session && settings.store.is_none() => {
                return Box::pin(lifecycle::delete(cx)).await;
            }
            (None, _) => {
                return Err(Fault::HttpMethod.because("this endpoint takes JSON-RPC messages by POST"));
            }
        };
        let method = &*request.method;
        match (cx.era, request.id, method) {
            (Era::Stateless, None, _) => return cx.reply.accept(202),
            (Era::Stateless, ..) => cx.headers.check_stateless(request)?,
            (Era::Session, Some(_), "initialize") => {
                return Box::pin(lifecycle::initialize(cx, request)).await;
            }
            (Era::Session, None, _) | (Era::Session, _, "ping") if !named_session => {}
            (Era::Session, ..) => cx.resume_session().await?,
        }
        match (cx.era, method) {
            _ if request.id.is_none() => Box::pin(notify(cx, request)).await,
            (_, "tools/call" | "prompts/get" | "resources/read" | "completion/complete") => {
                call::route(cx, request).await
            }
            (Era::Session, "ping") => cx.reply.result("{}"),
            (Era::Session, "logging/setLevel") => Box::pin(lifecycle::set_level(cx, request)).await,
            (Era::Session, "resources/subscribe" | "resources/unsubscribe") if settings.listen => {
                Box::pin(listen::subscribe(cx, request)).await
            }
            (Era::Stateless, "server/discover") => lifecycle::discover(cx),
            (Era::Stateless, "subscriptions/listen") if settings.listen => {
                Box::pin(listen::listen(cx, request)).await
            }
            _ => match Kind::listed_by(method) {
                Some(kind) => Box::pin(lists::serve(cx, request, kind)).await,
                None => Err(Fault::UnknownMethod.because(format!("the method {method} is not supported"))),
            },
        }
    }

    fn tool(&self) -> Option<&str> {
        self.request().filter(|request| request.method == "tools/call")?.name.as_deref()
    }

    /// Counts the request, once it is over.
    pub fn conclude(&self, node: &impl Node) {
        let backend = self.report.backend.borrow();
        let backend = backend.as_ref().map_or("", |backend| &backend.location.name);
        let tool = self.tool().filter(|_| self.report.tool_is_known.get()).unwrap_or("");
        let labels = [&self.router.id, backend, tool, self.report.outcome().name()];
        metrics::REQUESTS.observe(node, labels, node.now().saturating_sub(self.started));
    }

    /// Shows `read` a variable's value, if it has one. The value is safe in a header.
    pub fn variable<R>(&self, variable: Variable, now: Millis, read: impl FnOnce(&str) -> R) -> Option<R> {
        let report = &self.report;
        Some(match variable {
            Variable::Server => read(&self.router.id),
            Variable::Method => read(&without_controls(&self.request()?.method)),
            Variable::Tool => read(&without_controls(self.tool()?)),
            Variable::Backend => read(&report.backend.borrow().as_ref()?.location.name),
            Variable::Outcome => read(report.outcome().name()),
            Variable::Era => read(report.era.get()?.name()),
            Variable::BackendEra => read(report.backend_era.get()?.name()),
            Variable::Replica => {
                read(str::from_utf8(&report.replica.borrow()).ok().filter(|name| !name.is_empty())?)
            }
            Variable::VendTime => read(&report.vend.read(now)?),
            Variable::BackendTime => read(&report.backend_wait.read(now)?),
        })
    }
}

/// Passes a session client's notification to the backends that it concerns.
async fn notify<H: Host>(cx: &Context<'_, H>, notification: &Request<'_>) -> Result<(), Error> {
    if let (Some(_), Ok(catalog)) = (&cx.session, cx.catalog()) {
        match &*notification.method {
            "notifications/cancelled" => cancel::relay(cx, catalog, notification).await,
            "notifications/progress" => questions::relay_progress(cx, catalog, notification).await,
            "notifications/roots/list_changed" => {
                lifecycle::announce(cx, catalog, &notification.method).await
            }
            _ => {}
        }
    }
    cx.reply.accept(202)
}

fn without_controls(text: &str) -> Cow<'_, str> {
    if !text.bytes().any(|byte| byte.is_ascii_control()) {
        return text.into();
    }
    let encode = |letter: char| {
        if letter.is_ascii_control() { format!("%{:02X}", letter as u8) } else { letter.into() }
    };
    text.chars().map(encode).collect::<String>().into()
}
