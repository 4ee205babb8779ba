//! Keeps a replica's knowledge of its manifest up to date.
//!
//! A fetch never waits for other work. So a replica whose upload has stalled still finds out that a seek has left its
//! partition alone, and goes on serving.

use std::sync::Arc;

use weirgate_api::Error;
use weirgate_manifest::{Change, Manifest};

use super::{Failure, PartitionReplica, RETRY_AFTER, Step};
use crate::Result;
use crate::host::{Host, Now};
use crate::messages::Action;

/// Fetches are numbered from 1, as they begin. One that began after some moment shows all that was true at that moment.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct FetchNumber(u64);

#[derive(Default)]
pub struct Fetcher {
    /// The manifest with the highest revision that the replica has been told.
    latest: Option<Arc<Manifest>>,
    /// The table's count of seeks when the last successful fetch began. `latest` shows all those seeks.
    pub seeks_shown: u64,
    last_begun: FetchNumber,
    last_succeeded: FetchNumber,
    /// The count of seeks when the fetch that is under way began.
    in_flight: Option<u64>,
    /// It goes on fetching until this fetch, or a later one, has succeeded.
    wanted: FetchNumber,
    /// No work begins until this fetch has succeeded, because `latest` is in doubt.
    required: FetchNumber,
    /// The highest revision that another replica has reported since the last fetch began.
    heard_revision: u64,
    /// A change that the next fetch is to propose, with the manifest that it rests on.
    change: Option<(Arc<Manifest>, Change)>,
    failure: Option<Failure>,
}

impl Fetcher {
    pub fn latest(&self) -> Option<&Arc<Manifest>> {
        self.latest.as_ref()
    }

    /// Returns the manifest, unless it is in doubt or may lack one of the table's first `seeks` seeks.
    pub fn current(&self, seeks: u64) -> Option<Arc<Manifest>> {
        self.latest.clone().filter(|_| self.has_done(self.required) && self.seeks_shown >= seeks)
    }

    pub fn has_done(&self, fetch: FetchNumber) -> bool {
        self.last_succeeded >= fetch
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref().map(|failure| &failure.error)
    }

    /// Asks for a fetch that begins after now, and returns its number.
    pub fn next_fetch(&mut self) -> FetchNumber {
        self.want_newer();
        self.wanted
    }

    pub fn want_newer(&mut self) {
        self.wanted = FetchNumber(self.last_begun.0 + 1);
    }

    /// Holds all work back until a new fetch has succeeded.
    pub fn doubt(&mut self) {
        self.required = self.next_fetch();
    }

    pub fn hear_of(&mut self, revision: u64) {
        self.heard_revision = self.heard_revision.max(revision);
    }

    /// Has the next fetch propose a change, and returns that fetch's number. If the fetch fails, the change is dropped.
    pub fn propose(&mut self, base: Arc<Manifest>, change: Change) -> FetchNumber {
        self.change = Some((base, change));
        self.next_fetch()
    }

    /// Ends the pause after a failure, for a caller who waits.
    pub fn retry_now(&mut self, now: Now) {
        if let Some(failure) = &mut self.failure {
            failure.retry_at = now.instant;
        }
    }

    /// Forgets the manifest of a partition that has left this node.
    pub fn forget(&mut self) {
        self.latest = None;
        self.change = None;
        self.failure = None;
        self.doubt();
    }

    fn is_due(&self, seeks: u64) -> bool {
        let is_outdated = self.latest.as_ref().is_none_or(|latest| latest.revision < self.heard_revision);
        self.in_flight.is_none() && (is_outdated || self.seeks_shown < seeks || !self.has_done(self.wanted))
    }
}

impl PartitionReplica {
    pub(super) fn fetch_if_due(&mut self, step: &Step<'_, impl Host>) {
        if !self.fetcher.is_due(step.settings.seeks) {
            return;
        }
        if let Some(Failure { retry_at, .. }) = self.fetcher.failure
            && !self.has_come(step.now, retry_at)
        {
            return;
        }
        let fetcher = &mut self.fetcher;
        fetcher.last_begun.0 += 1;
        fetcher.wanted = fetcher.last_begun;
        fetcher.in_flight = Some(step.settings.seeks);
        fetcher.heard_revision = 0;
        self.actions.push_back(match fetcher.change.take() {
            Some((base, change)) => Action::FetchManifest { base, change: Some(change) },
            None => Action::FetchManifest { base: fetcher.latest.clone().unwrap_or_default(), change: None },
        });
    }

    pub(super) fn handle_fetched(&mut self, now: Now, result: Result<Arc<Manifest>>) {
        let Some(seeks) = self.fetcher.in_flight.take() else { return };
        match result {
            Ok(manifest) => {
                self.fetcher.last_succeeded = self.fetcher.last_begun;
                self.fetcher.seeks_shown = seeks;
                self.fetcher.failure = None;
                self.learn_manifest(now, manifest);
            }
            Err(error) => {
                self.fail_waiting_requests(&error);
                self.fail_requests_that_need_a_manifest(&error);
                self.ingest.note_manifest_failure(&error);
                self.fetcher.failure = Some(Failure { error, retry_at: now.instant + RETRY_AFTER });
            }
        }
    }

    /// Takes in a manifest, from whichever answer. Answers can come out of order, so an older one changes nothing.
    pub(super) fn learn_manifest(&mut self, now: Now, manifest: Arc<Manifest>) {
        if self.fetcher.latest.as_ref().is_none_or(|latest| latest.revision < manifest.revision) {
            self.fetcher.latest = Some(manifest);
            self.look_for_damage_again(now);
        }
    }
}
