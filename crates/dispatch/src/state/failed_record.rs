//! Defines what is kept in memory of an unfinished record that has failed, and converts it to and from its stored form.

use prost::Message;
use weirgate_journal::FeatureLevel;

use super::format::{EarlyTry, StoredFailedRecord, Wait};
use super::tracked_map::Stored;
use crate::{KeyId, Millis};

/// An unfinished record that has failed. There can be millions, so this is smaller than a [`StoredFailedRecord`].
#[derive(Clone, Debug, PartialEq)]
pub struct FailedRecord {
    /// The record's key, or `NO_KEY_ID` if the record is unordered.
    pub key: KeyId,
    /// The number of failures that count against the group's limit on attempts.
    pub attempts: u32,
    /// The number of all failures, including those in outages, which use up no attempt.
    pub failures: u32,
    pub wait: Wait,
    pub failed_at: Millis,
    /// How long after `failed_at` the record is retried automatically. It has meaning only if `is_timed`.
    pub delay_ms: u32,
    /// Whether the record is retried automatically. This and `delay_ms` take less room than an `Option` would.
    pub is_timed: bool,
    pub early_try: EarlyTry,
    /// The error of the last failure. It is empty if the budget for errors had no room for it.
    pub error: Box<str>,
    /// Whether the record may run again. A released record no longer blocks its key.
    pub released: bool,
}

impl FailedRecord {
    /// Returns when the record is next retried automatically, or `None` if it never is.
    pub fn due_at(&self) -> Option<Millis> {
        self.is_timed.then(|| self.failed_at.saturating_add(self.delay_ms.into()))
    }

    /// Returns the record changed so that it blocks its key and waits for `wait`. With a delay, it is retried
    /// automatically that long after its failure.
    pub fn waiting_for(self, wait: Wait, delay: Option<Millis>) -> Self {
        let delay_ms = delay.unwrap_or(0).try_into().unwrap_or(u32::MAX);
        Self { wait, delay_ms, is_timed: delay.is_some(), released: false, ..self }
    }
}

impl Stored for FailedRecord {
    fn to_bytes(&self, level: FeatureLevel) -> Vec<u8> {
        let mut stored = StoredFailedRecord {
            key: self.key,
            attempts: self.attempts,
            wait: self.wait.into(),
            due_at: self.due_at(),
            failed_at: self.failed_at,
            error: self.error.to_string(),
            released: self.released,
            ..StoredFailedRecord::default()
        };
        if level >= FeatureLevel::SECOND {
            stored.free_failures = self.failures - self.attempts;
            stored.set_early_try(self.early_try);
        }
        stored.encode_to_vec()
    }

    fn from_bytes(bytes: &[u8]) -> Result<Self, prost::DecodeError> {
        let stored = StoredFailedRecord::decode(bytes)?;
        let delay_ms = stored.due_at.unwrap_or(0).saturating_sub(stored.failed_at);
        Ok(Self {
            key: stored.key,
            attempts: stored.attempts,
            failures: stored.attempts.saturating_add(stored.free_failures),
            wait: stored.wait(),
            failed_at: stored.failed_at,
            delay_ms: delay_ms.try_into().unwrap_or(u32::MAX),
            is_timed: stored.due_at.is_some(),
            early_try: stored.early_try(),
            released: stored.released,
            error: stored.error.into(),
        })
    }
}
