//! What the dispatchers of one group on one node share. So many small partitions see an outage as soon as one large
//! one would, and one partition's retries give way to another's untried records.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::Millis;

/// An outage begins when this many different records fail their first attempt, with no success between.
pub const OUTAGE_FAILURES: u32 = 3;
/// A success may be late, or one of few that work, and then the records of its outage go on failing. So their failures
/// can begin the outage again, this many times. After that they are taken for bad records.
const MOST_RELAPSES: u32 = 4;
/// In an outage, the group sends one probe this often.
pub const PROBE_EVERY: Millis = 1000;
/// While untried records wait, one retry goes before them for this many acks.
pub const ACKS_FOR_A_RETRY: u64 = 16;
/// How many such retries a group starts with, and can save up.
const FIRST_RETRIES: u64 = 4;
const MOST_SAVED_RETRIES: u64 = 1024;

pub struct GroupWide(Mutex<State>);

/// A streak is the failures since the group's last success.
#[derive(Clone, Copy, Default)]
pub struct Streak {
    /// It grows with each success.
    pub number: u64,
    /// The different records that have used up their first attempt, and whether one of those had failed before.
    failures: u32,
    is_relapse: bool,
    pub outage_since: Option<Millis>,
}

struct State {
    streak: Streak,
    /// How many more outages may begin with no new record failing.
    relapses_left: u32,
    /// Partitions take turns to probe. This is the last turn that was given out.
    last_turn: Millis,
    saved_acks: u64,
    partitions_with_untried: usize,
}

impl Default for GroupWide {
    fn default() -> Self {
        let saved_acks = FIRST_RETRIES * ACKS_FOR_A_RETRY;
        Self(Mutex::new(State {
            streak: Streak::default(),
            relapses_left: 0,
            last_turn: 0,
            saved_acks,
            partitions_with_untried: 0,
        }))
    }
}

impl GroupWide {
    pub(crate) fn streak(&self) -> Streak {
        self.0.lock().streak
    }

    /// Ends the streak, and any outage with it. `acks` may be 0, when a drain ends an outage.
    pub(crate) fn end_streak(&self, acks: u64) {
        let mut state = self.0.lock();
        state.streak = Streak { number: state.streak.number + 1, ..Streak::default() };
        state.last_turn = 0;
        if acks == 0 {
            state.relapses_left = 0;
        }
        state.saved_acks = (state.saved_acks + acks).min(MOST_SAVED_RETRIES * ACKS_FOR_A_RETRY);
    }

    pub(crate) fn may_relapse(&self) -> bool {
        self.0.lock().relapses_left > 0
    }

    /// With `has_failed_before`, the record's earlier failures were all in an outage.
    pub(crate) fn count_first_failure(&self, now: Millis, has_failed_before: bool) {
        let State { streak, relapses_left, .. } = &mut *self.0.lock();
        streak.failures = streak.failures.saturating_add(1);
        streak.is_relapse |= has_failed_before;
        if streak.failures >= OUTAGE_FAILURES && streak.outage_since.is_none() {
            streak.outage_since = Some(now);
            *relapses_left = if streak.is_relapse { relapses_left.saturating_sub(1) } else { MOST_RELAPSES };
        }
    }

    /// Goes on with an outage that an earlier owner had seen.
    pub(crate) fn resume_outage(&self, now: Millis) {
        let mut state = self.0.lock();
        state.streak.outage_since.get_or_insert(now);
        state.relapses_left = MOST_RELAPSES;
    }

    /// Gives the time at which the caller may next probe.
    pub(crate) fn take_probe_turn(&self, now: Millis) -> Millis {
        let mut state = self.0.lock();
        state.last_turn = state.last_turn.max(now) + PROBE_EVERY;
        state.last_turn
    }

    /// Whether some partition has untried records that wait for a reader.
    pub(crate) fn has_untried(&self) -> bool {
        self.0.lock().partitions_with_untried > 0
    }

    /// Gives how many retries, up to `wanted`, may go before untried records.
    pub(crate) fn spend_on_retries(&self, wanted: u64) -> u64 {
        let mut state = self.0.lock();
        let retries = wanted.min(state.saved_acks / ACKS_FOR_A_RETRY);
        state.saved_acks -= retries * ACKS_FOR_A_RETRY;
        retries
    }
}

/// For as long as this lives, its partition counts as one that has untried records.
pub(crate) struct HasUntried(Arc<GroupWide>);

impl HasUntried {
    pub fn new(group: &Arc<GroupWide>) -> Self {
        group.0.lock().partitions_with_untried += 1;
        Self(group.clone())
    }
}

impl Drop for HasUntried {
    fn drop(&mut self) {
        self.0.0.lock().partitions_with_untried -= 1;
    }
}
