//! Keeps the requests that callers wait for, and answers each when it has been carried out or cannot be.

use weirgate_api::{Error, Reason};
use weirgate_ids::Offset;
use weirgate_manifest::Manifest;

use super::fetcher::FetchNumber;
use super::{PartitionReplica, Purpose, Step, Work, reloading};
use crate::Result;
use crate::host::{Host, Now};
use crate::messages::{Action, Request, RequestId, SeekTarget};

#[derive(Default)]
pub struct Requests {
    waiting: Vec<(RequestId, Wait)>,
    /// These are in the order in which they came.
    pub seeks: Vec<PendingSeek>,
}

/// This is what a request waits for.
#[derive(Clone, Copy)]
enum Wait {
    /// A seal waits for any `Take` that is under way, and only then fixes how far it goes.
    SealToBegin { until: Offset },
    /// All before this offset is stored.
    Stored { until: Offset },
    /// This fetch is done, and the rows are in line with the manifest.
    Synced(FetchNumber),
    /// The position is past this offset.
    PositionPast(Offset),
    /// No repair is due.
    Repaired,
}

pub struct PendingSeek {
    pub id: RequestId,
    pub target: SeekTarget,
    /// The seek is judged by a manifest that is at least as new as this fetch.
    pub fetch: FetchNumber,
    pub tries: u32,
}

impl Requests {
    pub fn remove(&mut self, id: RequestId) {
        self.waiting.retain(|(other, _)| *other != id);
        self.seeks.retain(|seek| seek.id != id);
    }

    pub fn seek_target(&self, id: RequestId) -> Option<SeekTarget> {
        self.seeks.iter().find(|seek| seek.id == id).map(|seek| seek.target)
    }
}

impl PartitionReplica {
    pub(super) fn add_request(&mut self, now: Now, id: RequestId, request: Request) {
        // A caller does not wait out the pause after a failure. It gets a new try, and that try's error.
        self.fetcher.retry_now(now);
        if let Some(failure) = &mut self.failure {
            failure.retry_at = now.instant;
        }
        let wait = match request {
            Request::Seal { until } => Wait::SealToBegin { until },
            Request::Refresh => Wait::Synced(self.fetcher.next_fetch()),
            Request::ReadPast(offset) => {
                self.ingest.read_past(offset);
                Wait::PositionPast(offset)
            }
            Request::Repair => {
                self.repair_now(now);
                Wait::Repaired
            }
            Request::Seek(target) => {
                self.requests.seeks.push(PendingSeek { id, target, fetch: self.fetcher.next_fetch(), tries: 0 });
                return;
            }
        };
        self.requests.waiting.push((id, wait));
    }

    pub(super) fn reply(&mut self, id: RequestId, result: Result<()>) {
        self.requests.remove(id);
        self.actions.push_back(Action::Reply(id, result));
    }

    /// Sends one reply to every request for which `is_chosen` is true. Seeks are kept apart, and get none from this.
    fn reply_where(&mut self, result: Result<(), &Error>, is_chosen: impl Fn(&Self, Wait) -> bool) {
        let chosen = self.requests.waiting.iter().filter(|(_, wait)| is_chosen(self, *wait));
        for id in Vec::from_iter(chosen.map(|(id, _)| *id)) {
            self.reply(id, result.map_err(Error::clone));
        }
    }

    /// A seek that has been proposed may yet be taken, so it is left to the answer to its proposal.
    pub(super) fn fail_unproposed_seeks(&mut self, error: &Error) {
        for id in Vec::from_iter(self.requests.seeks.iter().map(|seek| seek.id)) {
            if !matches!(self.work, Work::Proposing { purpose: Purpose::Seek(proposed), .. } if proposed == id) {
                self.reply(id, Err(error.clone()));
            }
        }
    }

    /// Answers the requests that need no I/O of their own, and fixes the offset up to which each new seal goes.
    pub(super) fn settle_requests(&mut self, step: &Step<'_, impl Host>) {
        if self.requests.waiting.is_empty() {
            return;
        }
        if step.settings.has_ended {
            return self.reply_where(Err(&reloading()), |_, _| true);
        }
        let position = step.host.position();
        self.reply_where(Ok(()), |_, wait| matches!(wait, Wait::PositionPast(offset) if position > Some(offset)));
        if self.ingest.is_taking() {
            return;
        }
        let stored = step.host.applied_manifest().position;
        let mut done = Vec::new();
        for (id, wait) in &mut self.requests.waiting {
            if let Wait::SealToBegin { until } = *wait {
                let until = until.min(position.unwrap_or(0));
                *wait = Wait::Stored { until };
                if until <= stored {
                    done.push(*id);
                }
            }
        }
        for id in done {
            self.reply(id, Ok(()));
        }
    }

    /// Answers the refreshes whose fetch is done. The rows must be in line with the manifest.
    pub(super) fn answer_refreshes(&mut self) {
        self.reply_where(
            Ok(()),
            |replica, wait| matches!(wait, Wait::Synced(fetch) if replica.fetcher.has_done(fetch)),
        );
    }

    pub(super) fn answer_repairs(&mut self) {
        self.reply_where(Ok(()), |_, wait| matches!(wait, Wait::Repaired));
    }

    /// Answers the seals whose rows are stored, and has the rows of the others stored next.
    pub(super) fn answer_seals(&mut self, step: &Step<'_, impl Host>, manifest: &Manifest) {
        if self.requests.waiting.is_empty() {
            return;
        }
        // A seek may have moved the position back since the seal began.
        let position = step.host.position().unwrap_or(0);
        let is_stored = |until: Offset| manifest.position >= until.min(position);
        self.reply_where(Ok(()), |_, wait| matches!(wait, Wait::Stored { until } if is_stored(until)));
        for (_, wait) in &self.requests.waiting {
            if let Wait::Stored { until } = wait {
                step.host.close_run_before(*until);
            }
        }
    }

    /// Fails those who wait for rows to be loaded or stored.
    pub(super) fn fail_waiting_requests(&mut self, error: &Error) {
        self.reply_where(Err(error), |_, wait| matches!(wait, Wait::Stored { .. } | Wait::Synced(_)));
    }

    pub(super) fn fail_repair_requests(&mut self, error: &Error) {
        self.reply_where(Err(error), |_, wait| matches!(wait, Wait::Repaired));
    }

    /// Fails those who wait for a fetch that has failed.
    pub(super) fn fail_requests_that_need_a_manifest(&mut self, error: &Error) {
        self.fail_repair_requests(error);
        let unbegun = self.requests.seeks.iter().filter(|seek| !self.fetcher.has_done(seek.fetch));
        for id in Vec::from_iter(unbegun.map(|seek| seek.id)) {
            self.reply(id, Err(error.clone()));
        }
    }

    /// The partition has left this node. There is nothing here to seal or refresh, and the rest is for another node.
    pub(super) fn answer_all_for_absence(&mut self) {
        self.reply_where(Ok(()), |_, wait| !matches!(wait, Wait::PositionPast(_)));
        let moving = self.moving_between_nodes();
        self.reply_where(Err(&moving), |_, _| true);
        self.fail_unproposed_seeks(&moving);
    }

    pub(super) fn moving_between_nodes(&self) -> Error {
        Error::new(Reason::Unavailable, format!("table {} is moving between nodes; try again", self.table))
    }
}
