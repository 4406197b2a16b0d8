//! Client sessions, and the backend sessions behind them.
//!
//! Both live in the shared table. Where a store is configured it has the last word, and the table is its cache.

mod channel;
mod client;
mod conversation;
mod handshake;
mod hints;
mod link;
mod profile;
mod rejection;
mod search;
mod store;

use std::rc::Rc;

pub(crate) use self::channel::{Access, Channel, Post, Sent};
pub(crate) use self::client::Session;
pub(crate) use self::conversation::{Conversation, Received, own_request};
pub(crate) use self::hints::ConnectionHints;
pub(crate) use self::link::{Link, LinkSlot};
pub(crate) use self::profile::{Profile, Subscription};
pub(crate) use self::rejection::RpcError;
use crate::Router;
use crate::config::Settings;
use crate::host::{Host, Millis};
use crate::protocol::Error;
use crate::table::{Class, Key, KeyBuilder, Terms};

/// One user at one router. Every record's key includes both, so nobody can reach another's.
pub(crate) struct Account<'a, H> {
    pub(crate) host: &'a H,
    pub(crate) router: &'a Rc<Router>,
    pub(crate) user: &'a str,
}

impl<H> Clone for Account<'_, H> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<H> Copy for Account<'_, H> {}

impl<'a, H: Host> Account<'a, H> {
    pub(crate) fn settings(self) -> &'a Settings {
        &self.router.settings
    }

    pub(crate) fn key(self, kind: &str) -> KeyBuilder {
        Key::of(self.host, kind).and(&self.router.id).and(self.user)
    }

    pub(crate) fn terms(self, class: Class, lifetime: Millis) -> Terms {
        Terms { class, owner: Key::of(self.host, "owner").and(self.user).finish().as_owner(), lifetime }
    }

    /// Logs an error that the request outlives.
    pub(crate) fn report(self, doing: &str, error: &Error) {
        self.host.log(error.log_level(), format_args!("{doing}: {error}"));
    }

    /// Runs `job` for this account, apart from the request.
    pub(crate) fn detach(self, job: impl AsyncFnOnce(Account<'_, H>) + 'static) {
        let (router, user) = (self.router.clone(), self.user.to_owned());
        self.host.detach(async move |host| job(Account { host, router: &router, user: &user }).await);
    }
}
