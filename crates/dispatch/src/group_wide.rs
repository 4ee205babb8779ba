//! Holds what the dispatchers of one group on one node share: their streak of failures, and their allowance of retries.
//!
//! By sharing the streak, many small partitions see an outage as soon as one large partition would. By sharing the
//! allowance, one partition's retries give way to another's untried records.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::Millis;

/// An outage begins when this many different records fail their first attempt, with no success between.
pub const OUTAGE_FAILURES: u32 = 3;
/// How many times an outage may continue after a success has ended it.
///
/// The success may have been a late reply, or one of few records that work, and then the records of the outage go on
/// failing. So their failures can begin the outage again, this many times. After that they are taken for bad records.
const MAX_OUTAGE_CONTINUATIONS: u32 = 4;
/// In an outage, the group tries one failed record early this often, as a probe.
pub const PROBE_INTERVAL_MS: Millis = 1000;
/// While untried records wait, it takes this many acks to earn one retry that goes before them.
pub const ACKS_PER_RETRY: u64 = 16;
/// How many retries a group may send before untried records when it starts, with no acks yet.
const INITIAL_RETRIES: u64 = 4;
/// The most retries that a group can earn and save for later.
const MAX_SAVED_RETRIES: u64 = 1024;

/// The state that a group's dispatchers on one node share. It is not stored.
pub struct GroupWide {
    state: Mutex<GroupWideState>,
}

/// The group's failures since its last success.
#[derive(Clone, Copy, Default)]
pub struct Streak {
    /// Grows each time that a streak ends, so that a dispatcher can tell that there was a success elsewhere.
    pub number: u64,
    /// How many different records have used up their first attempt.
    failed_records: u32,
    /// Whether one of those records had already failed in an earlier outage, which this streak would then continue.
    continues_outage: bool,
    /// When the streak became an outage, if it has.
    pub outage_since: Option<Millis>,
}

struct GroupWideState {
    streak: Streak,
    /// How many more times the records of the last outage may begin it again.
    continuations_left: u32,
    /// Partitions take turns to probe. This is the time of the last turn that was handed out.
    last_probe_turn: Millis,
    /// The acks that have not yet been spent on retries, at [`ACKS_PER_RETRY`] each.
    saved_acks: u64,
    /// The number of live [`UntriedGuard`]s.
    partitions_with_untried: usize,
}

impl GroupWideState {
    fn start_new_streak(&mut self) {
        self.streak = Streak { number: self.streak.number + 1, ..Streak::default() };
        self.last_probe_turn = 0;
    }
}

impl Default for GroupWide {
    fn default() -> Self {
        let state = GroupWideState {
            streak: Streak::default(),
            continuations_left: 0,
            last_probe_turn: 0,
            saved_acks: INITIAL_RETRIES * ACKS_PER_RETRY,
            partitions_with_untried: 0,
        };
        Self { state: Mutex::new(state) }
    }
}

impl GroupWide {
    pub(crate) fn streak(&self) -> Streak {
        self.state.lock().streak
    }

    /// Counts one or more acks. They end the streak, and any outage with it, and they earn retries.
    pub(crate) fn count_acks(&self, acks: u64) {
        let mut state = self.state.lock();
        state.start_new_streak();
        state.saved_acks = (state.saved_acks + acks).min(MAX_SAVED_RETRIES * ACKS_PER_RETRY);
    }

    /// Ends the streak with no success, as a drain does. The records of its outage cannot begin that outage again.
    pub(crate) fn abandon_streak(&self) {
        let mut state = self.state.lock();
        state.start_new_streak();
        state.continuations_left = 0;
    }

    /// Returns true if the records of the last outage may begin it again. See [`MAX_OUTAGE_CONTINUATIONS`].
    pub(crate) fn may_continue_outage(&self) -> bool {
        self.state.lock().continuations_left > 0
    }

    /// Adds a record that has failed its first attempt to the streak, which may make the streak an outage.
    ///
    /// `has_failed_before` says that the record had earlier failures, all of which were in an outage.
    pub(crate) fn count_first_failure(&self, now: Millis, has_failed_before: bool) {
        let mut state = self.state.lock();
        state.streak.failed_records = state.streak.failed_records.saturating_add(1);
        state.streak.continues_outage |= has_failed_before;
        if state.streak.failed_records >= OUTAGE_FAILURES && state.streak.outage_since.is_none() {
            state.streak.outage_since = Some(now);
            if state.streak.continues_outage {
                state.continuations_left = state.continuations_left.saturating_sub(1);
            } else {
                state.continuations_left = MAX_OUTAGE_CONTINUATIONS;
            }
        }
    }

    /// Goes on with an outage that an earlier owner had seen.
    pub(crate) fn inherit_outage(&self, now: Millis) {
        let mut state = self.state.lock();
        state.streak.outage_since.get_or_insert(now);
        state.continuations_left = MAX_OUTAGE_CONTINUATIONS;
    }

    /// Reserves the group's next turn to probe for the caller, and returns the time of that turn.
    pub(crate) fn take_probe_turn(&self, now: Millis) -> Millis {
        let mut state = self.state.lock();
        state.last_probe_turn = state.last_probe_turn.max(now) + PROBE_INTERVAL_MS;
        state.last_probe_turn
    }

    /// Returns true if some partition has untried records that wait for a reader.
    pub(crate) fn has_untried(&self) -> bool {
        self.state.lock().partitions_with_untried > 0
    }

    /// Spends saved acks on up to `wanted` retries that go before untried records. Returns how many retries may go.
    pub(crate) fn spend_on_retries(&self, wanted: u64) -> u64 {
        let mut state = self.state.lock();
        let retries = wanted.min(state.saved_acks / ACKS_PER_RETRY);
        state.saved_acks -= retries * ACKS_PER_RETRY;
        retries
    }
}

/// Makes [`GroupWide::has_untried`] true for as long as it lives. A partition keeps one while it has untried records.
pub(crate) struct UntriedGuard {
    group_wide: Arc<GroupWide>,
}

impl UntriedGuard {
    pub fn new(group_wide: &Arc<GroupWide>) -> Self {
        group_wide.state.lock().partitions_with_untried += 1;
        Self { group_wide: group_wide.clone() }
    }
}

impl Drop for UntriedGuard {
    fn drop(&mut self) {
        self.group_wide.state.lock().partitions_with_untried -= 1;
    }
}
