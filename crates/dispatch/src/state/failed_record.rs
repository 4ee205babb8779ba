//! What is kept of an unfinished record that has failed. There can be millions, so it is smaller than its stored form.

use prost::Message;
use weirgate_journal::FeatureLevel;

use super::format::{EarlyTry, StoredFailedRecord, Wait};
use super::tracked_map::Stored;
use crate::Millis;

#[derive(Clone, Debug, PartialEq)]
pub struct FailedRecord {
    pub key: u64,
    /// The failures that count against the group's limit on attempts.
    pub attempts: u32,
    /// All its failures, with those in outages.
    pub failures: u32,
    pub wait: Wait,
    pub failed_at: Millis,
    /// How many milliseconds after that it is next tried unaided. It is set only if `is_timed`.
    pub delay: u32,
    pub is_timed: bool,
    pub early_try: EarlyTry,
    /// It is empty if it was not kept.
    pub error: Box<str>,
    /// It may run again, and no longer blocks its key.
    pub released: bool,
}

impl FailedRecord {
    /// When it is next tried unaided.
    pub fn due(&self) -> Option<Millis> {
        self.is_timed.then(|| self.failed_at.saturating_add(self.delay.into()))
    }

    /// Makes it block its key, and wait for `wait`. With a delay, it is tried that long after its failure.
    pub fn waiting(self, wait: Wait, delay: Option<Millis>) -> Self {
        let millis = delay.unwrap_or(0).try_into().unwrap_or(u32::MAX);
        Self { wait, delay: millis, is_timed: delay.is_some(), released: false, ..self }
    }
}

impl Stored for FailedRecord {
    fn to_bytes(&self, level: FeatureLevel) -> Vec<u8> {
        let mut stored = StoredFailedRecord {
            key: self.key,
            attempts: self.attempts,
            wait: self.wait.into(),
            due: self.due(),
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
        let delay = stored.due.unwrap_or(0).saturating_sub(stored.failed_at);
        Ok(Self {
            key: stored.key,
            attempts: stored.attempts,
            failures: stored.attempts.saturating_add(stored.free_failures),
            wait: stored.wait(),
            failed_at: stored.failed_at,
            delay: delay.try_into().unwrap_or(u32::MAX),
            is_timed: stored.due.is_some(),
            early_try: stored.early_try(),
            released: stored.released,
            error: stored.error.into(),
        })
    }
}
