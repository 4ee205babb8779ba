//! Reads a partition's records into the rows, and decides what to do when the log cannot give them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use weirgate_api::Error;
use weirgate_ids::Offset;
use weirgate_manifest::{Change, Manifest};

use super::fetcher::FetchNumber;
use super::{PartitionReplica, RETRY_AFTER, Step, Work};
use crate::host::{Host, Now};
use crate::messages::{Action, ReadOutcome, TakeOutcome};

/// Another table may free the memory that this one waits for, and nothing says when it has.
const LOOK_FOR_ROOM_EVERY: Duration = Duration::from_millis(100);

/// This says why a replica does not read on.
#[derive(Clone, Debug, PartialEq)]
pub enum ReadProblem {
    /// It waits for rows to be stored, which frees memory.
    NoRoom,
    /// It tries again soon.
    Failed(String),
    /// Retention has removed this many offsets that it had not read. This variant and those below need an operator.
    Lost {
        offsets: u64,
    },
    MayHideDeletes,
    WentBack {
        end: Offset,
    },
    StreamDeleted,
    Rejected {
        offset: Offset,
        reason: String,
    },
}

#[derive(Default)]
pub struct Ingest {
    state: State,
    /// Whether anything has happened, since the last read began, that calls for another.
    is_woken: bool,
    /// Rejects before this offset do not stop it, because they are being dismissed.
    dismissing_until: Offset,
    /// The end to which it has seen the log go back. It remembers that until the manifest does, because once the log
    /// has grown again nothing else would show that those offsets are of other records.
    saw_log_end_at: Option<Offset>,
    /// The start of the open run when it last looked.
    open_run_start: Option<Offset>,
    pub has_tried_the_log: bool,
    pub trouble: Option<ReadProblem>,
}

#[derive(Clone, Copy, Default)]
enum State {
    /// It reads as soon as it can.
    #[default]
    Ready,
    /// A read is under way. `from` is `None` if the rows that it was for have been dropped.
    Reading {
        from: Option<Offset>,
    },
    /// The driver has the records of a read.
    HasRecords {
        from: Offset,
    },
    Taking,
    /// Retention has removed the offsets `from..start`. Whether they are lost depends on what has been stored, which
    /// this fetch of the manifest will show.
    Overtaken {
        from: Offset,
        start: Offset,
        fetch: FetchNumber,
    },
    /// The log ended at `end` when it was read at `from`.
    PastEnd {
        from: Offset,
        end: Offset,
    },
    /// This fetch is to put into the manifest that the log has gone back.
    ReportingRewind(FetchNumber),
    /// It waits to be woken, or until this time if there is one.
    Waiting(Option<Instant>),
    /// It waits until this time, whatever happens.
    BackingOff(Instant),
}

impl Ingest {
    pub fn wake(&mut self) {
        self.is_woken = true;
    }

    /// Says whether the rows are being added to. Nothing else may move their position meanwhile.
    pub fn is_taking(&self) -> bool {
        matches!(self.state, State::Taking)
    }

    pub fn read_past(&mut self, offset: Offset) {
        self.dismissing_until = self.dismissing_until.max(offset + 1);
        self.wake();
    }

    pub fn drop_records(&mut self) {
        if let State::HasRecords { .. } = self.state {
            self.state = State::Ready;
        }
    }

    /// Starts afresh, for rows that have been dropped. It must not be taking records.
    pub fn forget_rows(&mut self) {
        let state = if let State::Reading { .. } = self.state { State::Reading { from: None } } else { State::Ready };
        *self = Self { state, ..Self::default() };
    }

    pub fn note_manifest_failure(&mut self, error: &Error) {
        if let State::Overtaken { .. } | State::ReportingRewind(_) = self.state {
            self.trouble = Some(ReadProblem::Failed(error.to_string()));
        }
    }

    /// Stops for a cause that an operator must deal with. It still looks now and then whether the cause is gone.
    fn stop(&mut self, now: Now, trouble: ReadProblem) {
        self.trouble = Some(trouble);
        self.state = State::Waiting(Some(now.instant + RETRY_AFTER));
    }

    fn back_off(&mut self, now: Now, cause: String) {
        self.trouble = Some(ReadProblem::Failed(cause));
        self.state = State::BackingOff(now.instant + RETRY_AFTER);
    }

    fn go_on(&mut self, state: State) {
        self.trouble = None;
        self.state = state;
    }
}

impl PartitionReplica {
    pub(super) fn handle_read(&mut self, now: Now, outcome: ReadOutcome) {
        let ingest = &mut self.ingest;
        let State::Reading { from: Some(from) } = ingest.state else {
            ingest.state = State::Ready;
            return;
        };
        ingest.has_tried_the_log |= matches!(outcome, ReadOutcome::Records | ReadOutcome::AtEnd);
        match outcome {
            ReadOutcome::Records => ingest.state = State::HasRecords { from },
            ReadOutcome::AtEnd => ingest.go_on(State::Waiting(None)),
            ReadOutcome::Trimmed { start } => {
                ingest.state = State::Overtaken { from, start, fetch: self.fetcher.next_fetch() }
            }
            ReadOutcome::PastEnd { end } => ingest.state = State::PastEnd { from, end },
            ReadOutcome::StreamDeleted => ingest.stop(now, ReadProblem::StreamDeleted),
            ReadOutcome::Failed(cause) => ingest.back_off(now, cause),
        }
    }

    pub(super) fn handle_taken(&mut self, now: Now, outcome: TakeOutcome) {
        match outcome {
            TakeOutcome::Moved => self.ingest.go_on(State::Ready),
            TakeOutcome::Rejected { offset, reason } => self.ingest.stop(now, ReadProblem::Rejected { offset, reason }),
            TakeOutcome::MayHideDeletes => self.ingest.stop(now, ReadProblem::MayHideDeletes),
            TakeOutcome::Failed(cause) => self.ingest.back_off(now, cause),
        }
    }

    /// Says whether a new run of rows has opened since the last call. In an upsert table, its rows replace stored ones.
    pub(super) fn has_new_open_run(&mut self, step: &Step<'_, impl Host>) -> bool {
        let start = step.host.open_run().map(|run| run.start);
        std::mem::replace(&mut self.ingest.open_run_start, start) != start
    }

    pub(super) fn advance_ingest(&mut self, step: &Step<'_, impl Host>) {
        let position = self.position_to_read_from(step);
        match self.ingest.state {
            State::HasRecords { from } | State::Overtaken { from, .. } | State::PastEnd { from, .. }
                if position != Some(from) =>
            {
                // A download has moved the position meanwhile, or is about to. So that read says nothing.
                self.ingest.state = State::Ready;
            }
            State::HasRecords { from } => self.take(step, from),
            State::Overtaken { from, start, fetch } if self.fetcher.has_done(fetch) => {
                self.face_loss(step, from, start)
            }
            State::PastEnd { end, .. } => {
                self.ingest.saw_log_end_at = Some(end);
                self.ingest.state = State::Ready;
            }
            State::ReportingRewind(fetch) if self.fetcher.has_done(fetch) => self.ingest.state = State::Ready,
            _ => {}
        }
        if self.is_time_to_read(step.now)
            && let Some(from) = self.position_to_read_from(step)
        {
            self.read(step, from);
        }
        if let State::Waiting(Some(time)) = self.ingest.state {
            // This is called only to set the deadline at which the wait ends.
            self.has_come(step.now, time);
        }
    }

    /// Returns the rows' position, unless they are not loaded, are void, or are being moved by a download.
    fn position_to_read_from(&self, step: &Step<'_, impl Host>) -> Option<Offset> {
        let is_being_moved = matches!(self.work, Work::Applying { moves_position: true, .. });
        if is_being_moved || step.settings.has_ended || !self.are_rows_of_latest_generation() {
            return None;
        }
        step.host.position()
    }

    fn is_time_to_read(&mut self, now: Now) -> bool {
        match self.ingest.state {
            State::Ready => true,
            State::Waiting(until) => self.ingest.is_woken || until.is_some_and(|time| time <= now.instant),
            State::BackingOff(until) => self.has_come(now, until),
            _ => false,
        }
    }

    fn read(&mut self, step: &Step<'_, impl Host>, from: Offset) {
        let Step { now, settings, host } = step;
        let marked_end = self.fetcher.latest().and_then(|manifest| manifest.went_back_to);
        let ingest = &mut self.ingest;
        ingest.is_woken = false;
        if settings.is_paused {
            // It will not try the log, and must still be able to take another replica's place.
            ingest.has_tried_the_log = true;
            ingest.go_on(State::Waiting(None));
        } else if let Some(end) = marked_end {
            ingest.stop(*now, ReadProblem::WentBack { end });
        } else if let Some(end) = ingest.saw_log_end_at {
            ingest.state = State::ReportingRewind(self.fetcher.propose(host.applied_manifest(), Change::WentBack(end)));
        } else if host.known_end().is_none_or(|end| from < end) && !host.find_room() {
            ingest.trouble = Some(ReadProblem::NoRoom);
            ingest.state = State::Waiting(Some(now.instant + LOOK_FOR_ROOM_EVERY));
        } else {
            ingest.state = State::Reading { from: Some(from) };
            self.actions.push_back(Action::Read { from });
        }
    }

    fn take(&mut self, step: &Step<'_, impl Host>, from: Offset) {
        if step.settings.is_paused {
            self.ingest.state = State::Ready;
            return;
        }
        // A reject that another replica has stored was passed there, so it cannot stop this one.
        let stored = self.fetcher.latest().map_or(0, |manifest| manifest.position);
        let passed_until = stored.max(self.ingest.dismissing_until);
        self.ingest.state = State::Taking;
        self.actions.push_back(Action::Take { from, stops_at_reject: step.settings.stops_at_reject, passed_until });
    }

    /// Decides what to do about the offsets `from..start`, which the log no longer has.
    fn face_loss(&mut self, step: &Step<'_, impl Host>, from: Offset, start: Offset) {
        let manifest = self.fetcher.latest().cloned().unwrap_or_default();
        if manifest.position > from {
            // Another replica has stored some of them. Applying its segments wakes this one.
            self.ingest.go_on(State::Waiting(None));
        } else if step.settings.is_paused {
            self.ingest.state = State::Ready;
        } else if step.settings.stops_at_loss {
            self.ask_others_to_store(step, manifest, start);
            self.ingest.stop(step.now, ReadProblem::Lost { offsets: start - from });
        } else {
            step.host.lose_until(start);
            self.ingest.go_on(State::Ready);
            // The lost offsets are a closed run, which is to be stored now.
            self.deadline = Some(step.now.instant);
        }
    }

    /// Proposes a segment with no writer. A replica that has read its records stores it, and this one can then go on.
    fn ask_others_to_store(&mut self, step: &Step<'_, impl Host>, manifest: Arc<Manifest>, end: Offset) {
        if manifest.cut.is_none() && step.host.may_another_hold() {
            self.fetcher.propose(manifest, Change::Cut { end, writer: None });
        }
    }
}
