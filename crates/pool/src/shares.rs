//! Chooses the pipeline that gets the next free worker.
//!
//! The most urgent priority that has work goes first, except that less urgent ones get `min_share` of the workers' time
//! between them. Among pipelines of one priority, the one that has used the least time for its weight goes first.
//!
//! This module does no I/O and reads no clock. All its times and durations are in seconds.

use std::collections::BTreeSet;

/// A pipeline's mean task time starts at this guess.
const FIRST_GUESS_SECONDS: f64 = 0.01;
/// Each finished task moves its pipeline's mean task time by the difference divided by this number.
const MEAN_SMOOTHING: f64 = 8.0;
/// A less urgent priority goes before a more urgent one once it is owed this much of the workers' time.
const MIN_OWED_SECONDS: f64 = 0.01;
/// A pipeline that has had nothing to run may catch up by this much of each worker's time, and no more.
const CATCH_UP_SECONDS_PER_WORKER: f64 = 0.1;

/// The settings that decide one pipeline's share of the workers.
#[derive(Clone, Copy)]
pub struct ShareSettings {
    /// A lower number is more urgent.
    pub priority: i32,
    pub weight: u32,
}

/// Tracks how much of the workers' time each pipeline has used, in order to choose whose turn is next.
pub struct Shares {
    /// There is one share for each pipeline, in the order of the settings.
    shares: Vec<Share>,
    /// There is one level for each distinct priority, with the most urgent first.
    levels: Vec<PriorityLevel>,
    /// The fraction of the workers' time that the less urgent waiting levels get between them.
    min_share: f64,
    /// A pipeline's used time may fall this far behind the others of its level while it has nothing to run.
    catch_up_seconds: f64,
    /// The number of tasks that one worker may have at once.
    window: f64,
}

/// One pipeline's use of the workers.
struct Share {
    /// The index of the pipeline's priority in [`Shares::levels`].
    level: usize,
    weight: f64,
    /// The workers' time that the pipeline's finished tasks took. It is raised if the pipeline falls too far behind.
    used_seconds: f64,
    /// A moving average of the time that one task takes.
    mean_task_seconds: f64,
    running_tasks: f64,
    /// The sum of the times at which the running tasks were sent. It yields their total age without a list of them.
    sum_of_send_times: f64,
}

/// The pipelines that have the same priority.
#[derive(Default)]
struct PriorityLevel {
    pipelines: Vec<usize>,
    /// The used time per unit of weight that all the level's waiting pipelines have reached at some point. It never
    /// falls, and an idle pipeline is pulled up towards it, so that idle time cannot be saved for later.
    virtual_time: f64,
    /// The workers' time that the level has earned through `min_share`, and has not yet used.
    owed_seconds: f64,
    /// Whether any of the level's pipelines wanted a worker at the last choice.
    is_waiting: bool,
}

/// A pipeline's right to start one task. Pass it to [`Shares::start`] and [`Shares::finish`] with that task.
#[derive(Clone, Copy, Debug)]
pub struct Turn {
    pub pipeline: usize,
    /// Whether the pipeline went before a more urgent one, because its level was owed time through `min_share`.
    is_owed: bool,
}

impl Shares {
    pub fn new(pipelines: &[ShareSettings], min_share: f64, workers: usize, window: usize) -> Self {
        let priorities: BTreeSet<i32> = pipelines.iter().map(|settings| settings.priority).collect();
        let mut levels: Vec<_> = priorities.iter().map(|_| PriorityLevel::default()).collect();
        let mut shares = Vec::with_capacity(pipelines.len());
        for (pipeline, settings) in pipelines.iter().enumerate() {
            let level = priorities.range(..settings.priority).count();
            levels[level].pipelines.push(pipeline);
            shares.push(Share {
                level,
                weight: settings.weight.into(),
                used_seconds: 0.0,
                mean_task_seconds: FIRST_GUESS_SECONDS,
                running_tasks: 0.0,
                sum_of_send_times: 0.0,
            });
        }
        let catch_up_seconds = CATCH_UP_SECONDS_PER_WORKER * workers as f64;
        Self { shares, levels, min_share, catch_up_seconds, window: window as f64 }
    }

    /// Returns the workers' time that a pipeline's running tasks have taken so far, so that slow tasks count before
    /// they end. A worker's time is divided among the tasks of its window.
    fn running_seconds(&self, now: f64, pipeline: usize) -> f64 {
        let share = &self.shares[pipeline];
        (share.running_tasks * now - share.sum_of_send_times) / self.window
    }

    /// Chooses among the pipelines for which `is_waiting` returns true. Returns `None` if there is no such pipeline.
    pub fn choose(&mut self, now: f64, is_waiting: impl Fn(usize) -> bool) -> Option<Turn> {
        for level in &mut self.levels {
            level.is_waiting = level.pipelines.iter().any(|pipeline| is_waiting(*pipeline));
        }
        let mut waiting_levels = (0..self.levels.len()).filter(|level| self.levels[*level].is_waiting);
        let most_urgent_level = waiting_levels.next()?;
        let owed_level = waiting_levels.find(|level| self.is_owed_a_turn(now, *level));
        let pipeline = self.choose_in_level(now, owed_level.unwrap_or(most_urgent_level), is_waiting)?;
        Some(Turn { pipeline, is_owed: owed_level.is_some() })
    }

    /// Returns true if a level is owed enough time for a turn, beyond what its running tasks are likely to use.
    fn is_owed_a_turn(&self, now: f64, level: usize) -> bool {
        let likely_use = |pipeline: &usize| {
            let share = &self.shares[*pipeline];
            // On average, a running task has half of its time still to go.
            let seconds_to_come = share.running_tasks * share.mean_task_seconds / 2.0;
            self.running_seconds(now, *pipeline) + seconds_to_come
        };
        let level = &self.levels[level];
        let reserved_seconds: f64 = level.pipelines.iter().map(likely_use).sum();
        level.owed_seconds - reserved_seconds >= MIN_OWED_SECONDS
    }

    /// Returns the level's waiting pipeline that has used the least time for its weight, and advances the level's
    /// virtual time. The earlier pipeline wins a tie.
    fn choose_in_level(&mut self, now: f64, level: usize, is_waiting: impl Fn(usize) -> bool) -> Option<usize> {
        let pipelines = &self.levels[level].pipelines;
        let virtual_time = self.levels[level].virtual_time;
        // Each running task counts for some time that is still to come. Otherwise a task that has just started would
        // cost nothing, and one pipeline would get all the workers that are free at the same moment.
        let seconds_to_come =
            pipelines.iter().map(|pipeline| self.shares[*pipeline].mean_task_seconds / 2.0).fold(0.0, f64::max);
        let mut least_used_per_weight = f64::MAX;
        let mut best_score = f64::MAX;
        let mut best_pipeline = None;
        for &pipeline in pipelines.iter().filter(|pipeline| is_waiting(**pipeline)) {
            let running_seconds = self.running_seconds(now, pipeline);
            let share = &mut self.shares[pipeline];
            // A pipeline that has been idle must not save up more time than it is allowed to catch up.
            let min_used_seconds = virtual_time * share.weight - self.catch_up_seconds - running_seconds;
            share.used_seconds = share.used_seconds.max(min_used_seconds);

            let used_per_weight = (share.used_seconds + running_seconds) / share.weight;
            least_used_per_weight = least_used_per_weight.min(used_per_weight);
            let score = used_per_weight + share.running_tasks * seconds_to_come / share.weight;
            let is_beaten = best_pipeline.is_some() && best_score <= score;
            if !is_beaten {
                best_score = score;
                best_pipeline = Some(pipeline);
            }
        }
        self.levels[level].virtual_time = least_used_per_weight.max(virtual_time);
        best_pipeline
    }

    /// Records that the turn's task was sent to a worker at `sent_at`.
    pub fn start(&mut self, turn: Turn, sent_at: f64) {
        let share = &mut self.shares[turn.pipeline];
        share.running_tasks += 1.0;
        share.sum_of_send_times += sent_at;
    }

    /// Records that the task which was sent at `sent_at` has ended, after it used `took_seconds` of a worker's time.
    pub fn finish(&mut self, turn: Turn, sent_at: f64, took_seconds: f64) {
        let share = &mut self.shares[turn.pipeline];
        share.running_tasks -= 1.0;
        if share.running_tasks == 0.0 {
            // Starting again from exactly zero keeps rounding errors from adding up.
            share.sum_of_send_times = 0.0;
        } else {
            share.sum_of_send_times -= sent_at;
        }
        share.used_seconds += took_seconds;
        share.mean_task_seconds += (took_seconds - share.mean_task_seconds) / MEAN_SMOOTHING;
        let level = share.level;
        if turn.is_owed {
            self.levels[level].owed_seconds -= took_seconds;
        } else {
            self.credit_less_urgent_levels(level, took_seconds);
        }
    }

    /// Credits the waiting levels after `level` with equal parts of `min_share`, now that `level` has used some time.
    fn credit_less_urgent_levels(&mut self, level: usize, used_seconds: f64) {
        // This makes the owed time `min_share` of the used time and the owed time together.
        let owed_seconds = used_seconds * self.min_share / (1.0 - self.min_share);
        let less_urgent = &mut self.levels[level + 1..];
        let waiting_levels = less_urgent.iter().filter(|level| level.is_waiting).count();
        for level in less_urgent.iter_mut().filter(|level| level.is_waiting) {
            level.owed_seconds += owed_seconds / waiting_levels as f64;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A simulated pipeline, which has an endless backlog from `backlog_at` on.
    struct Load {
        settings: ShareSettings,
        mean_task_seconds: f64,
        backlog_at: f64,
    }

    struct SimulatedTask {
        turn: Turn,
        sent_at: f64,
        ends_at: f64,
    }

    /// Returns a pipeline that has its backlog from the start.
    fn load(priority: i32, weight: u32, mean_task_seconds: f64) -> Load {
        Load { settings: ShareSettings { priority, weight }, mean_task_seconds, backlog_at: 0.0 }
    }

    /// Simulates a pool, and returns each pipeline's percentage of the workers' time from second 100 to second 200.
    fn simulate(seed: u64, workers: usize, min_share: f64, loads: &[Load]) -> Vec<f64> {
        let settings: Vec<_> = loads.iter().map(|load| load.settings).collect();
        let mut shares = Shares::new(&settings, min_share, workers, 1);
        let mut random = fastrand::Rng::with_seed(seed);
        let mut now: f64 = 0.0;
        let mut running: Vec<SimulatedTask> = Vec::new();
        let mut percent = vec![0.0; loads.len()];
        while now < 200.0 {
            while running.len() < workers {
                let turn = shares.choose(now, |pipeline| loads[pipeline].backlog_at <= now).unwrap();
                let ends_at = now + loads[turn.pipeline].mean_task_seconds * (0.5 + random.f64());
                percent[turn.pipeline] += (ends_at.min(200.0) - now.max(100.0)).max(0.0) / workers as f64;
                shares.start(turn, now);
                running.push(SimulatedTask { turn, sent_at: now, ends_at });
            }
            running.sort_by(|one, other| other.ends_at.total_cmp(&one.ends_at));
            let SimulatedTask { turn, sent_at, ends_at } = running.pop().unwrap();
            shares.finish(turn, sent_at, ends_at - sent_at);
            now = ends_at;
        }
        percent
    }

    /// Asserts that each pipeline's percentage is `within` so many points of the `expected` one, for several seeds.
    #[track_caller]
    fn check(workers: usize, min_share: f64, loads: &[Load], expected: &[f64], within: f64) {
        for seed in 0..5 {
            let percent = simulate(seed, workers, min_share, loads);
            assert!(
                percent.iter().zip(expected).all(|(got, wanted)| (got - wanted).abs() <= within),
                "seed {seed}: {percent:?}"
            );
        }
    }

    #[test]
    fn weights_share_time_and_not_tasks() {
        for workers in [1, 16] {
            check(workers, 0.05, &[load(1, 3, 0.05), load(1, 1, 0.5)], &[75.0, 25.0], 1.0);
            check(workers, 0.05, &[load(1, 3, 0.5), load(1, 1, 0.05)], &[75.0, 25.0], 1.0);
        }
    }

    #[test]
    fn idle_time_is_not_banked() {
        let late = Load { backlog_at: 100.0, ..load(1, 1, 0.05) };
        check(4, 0.05, &[load(1, 1, 0.05), late], &[50.0, 50.0], 1.0);
    }

    #[test]
    fn tasks_that_never_end_do_not_take_every_worker() {
        check(16, 0.05, &[load(1, 3, 0.05), load(1, 1, 1e6)], &[75.0, 25.0], 7.0);
        check(16, 0.05, &[load(1, 1, 0.05), load(2, 1, 1e6)], &[95.0, 5.0], 8.0);
    }

    #[test]
    fn lower_priorities_share_the_min_share() {
        let loads = [load(1, 1, 0.05), load(2, 1, 0.2), load(3, 9, 0.02)];
        check(2, 0.1, &loads, &[90.0, 5.0, 5.0], 0.5);
        check(2, 0.0, &loads, &[100.0, 0.0, 0.0], 0.001);
    }
}
