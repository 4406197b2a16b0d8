//! What a session remembers of its client, and how that is kept in step with the store.

use serde::{Deserialize, Serialize};

use super::client::Record;
use super::store::{OUR_KEY, Store};
use super::{Account, Session};
use crate::Text;
use crate::host::Host;
use crate::protocol::{Error, Severity, Version};

const MAX_WRITES: usize = 3;

/// As JSON, a record in the store.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Profile {
    /// Unknown for a session that the Lua router opened.
    pub(crate) version: Option<Version>,
    /// JSON objects, as the client declared them.
    pub(crate) capabilities: Option<Text>,
    pub(crate) client_info: Option<Text>,
    pub(crate) log_level: Option<Severity>,
    pub(crate) subscriptions: Vec<Subscription>,
    /// Lets another node recognise the session's headers without being told them.
    pub(crate) header_digest: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Subscription {
    /// As the client knows it.
    pub(crate) uri: String,
    pub(crate) backend: String,
    pub(crate) backend_uri: String,
}

impl Session {
    /// The profile that this node has for it now, if it still has the session.
    pub(crate) fn current_profile(&self, host: &impl Host) -> Option<Profile> {
        host.table(|table| table.get::<Record>(self.key, None)).map(|record| record.profile)
    }

    /// Changes the profile, here and in the store.
    pub(crate) async fn update<H: Host>(
        &self,
        account: Account<'_, H>,
        change: impl FnOnce(&mut Profile),
    ) -> Result<Self, Error> {
        let store = Store::of(account);
        if let Some(store) = store.as_ref().filter(|_| !self.record.is_unstored) {
            self.fetch_profile(account, store).await?;
        }
        let session = self.edit(account, |record| {
            change(&mut record.profile);
            record.is_unstored = store.is_some();
        })?;
        if let Some(store) = store {
            self.store_profile(account, &store).await?;
        }
        Ok(session)
    }

    pub(super) async fn confirm_profile<H: Host>(
        &self,
        account: Account<'_, H>,
        store: &Store<'_, H>,
    ) -> Result<(), Error> {
        if self.record.is_unstored || !self.fetch_profile(account, store).await? {
            self.store_profile(account, store).await?;
        }
        Ok(())
    }

    /// Takes over what another node has changed, unless this one has changed something since. Returns false if the
    /// store lacks a profile that it should have.
    async fn fetch_profile<H: Host>(
        &self,
        account: Account<'_, H>,
        store: &Store<'_, H>,
    ) -> Result<bool, Error> {
        let Some(stored) = store.record::<Profile>(&self.id, OUR_KEY).await? else {
            return Ok(self.record.profile == Profile::default());
        };
        if stored != self.record.profile {
            _ = self.edit(account, |record| {
                if !record.is_unstored && record.profile == self.record.profile {
                    record.profile = stored;
                }
            });
        }
        Ok(true)
    }

    /// A write may land after that of a later change, and is then done again. The next confirmation does the rest.
    async fn store_profile<H: Host>(
        &self,
        account: Account<'_, H>,
        store: &Store<'_, H>,
    ) -> Result<(), Error> {
        for _ in 0..MAX_WRITES {
            let Some(profile) = self.current_profile(account.host) else { break };
            store.put(&self.id, OUR_KEY, &profile).await?;
            let session = self.edit(account, |record| record.is_unstored = record.profile != profile);
            if !session.is_ok_and(|session| session.record.is_unstored) {
                break;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Stored records must open in every later release: add to this test, and never change it.
    #[test]
    fn a_stored_profile_of_format_1_opens_whole() {
        let stored = r#"{"version":"2025-06-18","capabilities":"{\"roots\":{}}","client_info":"{\"name\":\"c\"}",
            "log_level":"warning","subscriptions":[{"uri":"a+x:1","backend":"/_a","backend_uri":"x:1"}],"header_digest":"00"}"#;
        let expected = Profile {
            version: Some(Version::Jun2025),
            capabilities: Some(r#"{"roots":{}}"#.into()),
            client_info: Some(r#"{"name":"c"}"#.into()),
            log_level: Some(Severity::Warning),
            subscriptions: vec![Subscription {
                uri: "a+x:1".into(),
                backend: "/_a".into(),
                backend_uri: "x:1".into(),
            }],
            header_digest: Some("00".into()),
        };
        assert_eq!(serde_json::from_str::<Profile>(stored).unwrap(), expected);
    }
}
