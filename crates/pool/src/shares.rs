//! Chooses the pipeline that gets the next free place: by priority, then by worker time for its weight.
//! No I/O and no clock. Times are in seconds.

/// What a task is taken to cost until one has been timed.
const FIRST_GUESS: f64 = 0.01;
/// A lower priority goes first once it is owed this much.
const LEAST_OWED: f64 = 0.01;
/// A pipeline that has had nothing to run may make up for this much of each worker's time, and no more.
const SLACK: f64 = 0.1;

pub struct Shares {
    shares: Vec<Share>,
    /// From the most urgent.
    levels: Vec<Level>,
    min_share: f64,
    slack: f64,
    window: f64,
}

struct Share {
    level: usize,
    weight: f64,
    used: f64,
    mean: f64,
    /// The tasks that workers have, and the sum of the times when those were sent.
    running: f64,
    sent_sum: f64,
}

#[derive(Default)]
struct Level {
    members: Vec<usize>,
    /// The time, for its weight, that every waiting pipeline has at some point had.
    pace: f64,
    owed: f64,
    is_waiting: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Turn {
    pub pipeline: usize,
    /// Whether it went before a more urgent one, as its `min-share`.
    is_owed: bool,
}

impl Shares {
    /// `pipelines` are each a priority and a weight.
    pub fn new(pipelines: &[(i32, u32)], min_share: f64, workers: usize, window: usize) -> Self {
        let priorities: std::collections::BTreeSet<_> = pipelines.iter().map(|(priority, _)| *priority).collect();
        let mut levels: Vec<_> = priorities.iter().map(|_| Level::default()).collect();
        let share = |(index, &(priority, weight)): (usize, &(i32, u32))| {
            let level = priorities.range(..priority).count();
            levels[level].members.push(index);
            Share { level, weight: weight.into(), used: 0.0, mean: FIRST_GUESS, running: 0.0, sent_sum: 0.0 }
        };
        let shares = pipelines.iter().enumerate().map(share).collect();
        Self { shares, levels, min_share, slack: SLACK * workers as f64, window: window as f64 }
    }

    /// What a pipeline's running tasks have taken so far. So slow ones count before they end.
    fn unbilled(&self, now: f64, pipeline: usize) -> f64 {
        let share = &self.shares[pipeline];
        (share.running * now - share.sent_sum) / self.window
    }

    pub fn choose(&mut self, now: f64, is_waiting: impl Fn(usize) -> bool) -> Option<Turn> {
        for level in &mut self.levels {
            level.is_waiting = level.members.iter().any(|member| is_waiting(*member));
        }
        let mut waiting = (0..self.levels.len()).filter(|level| self.levels[*level].is_waiting);
        let most_urgent = waiting.next()?;
        let owed = waiting.find(|level| {
            let Level { members, owed, .. } = &self.levels[*level];
            let to_come = |share: &Share| share.running * share.mean / 2.0;
            let spoken_for = members.iter().map(|member| self.unbilled(now, *member) + to_come(&self.shares[*member]));
            owed - spoken_for.sum::<f64>() >= LEAST_OWED
        });
        let level = owed.unwrap_or(most_urgent);
        let Level { members, pace, .. } = &self.levels[level];
        // Each running task counts for some time to come, or one pipeline would get every place that is free at once.
        let to_come = members.iter().map(|member| self.shares[*member].mean / 2.0).fold(0.0, f64::max);
        let (mut least_spent, mut best) = (f64::MAX, None);
        for &pipeline in members.iter().filter(|member| is_waiting(**member)) {
            let (unbilled, share) = (self.unbilled(now, pipeline), &mut self.shares[pipeline]);
            share.used = share.used.max(pace * share.weight - self.slack - unbilled);
            let spent = (share.used + unbilled) / share.weight;
            let score = spent + share.running * to_come / share.weight;
            least_spent = least_spent.min(spent);
            best = best.filter(|(lowest, _)| *lowest <= score).or(Some((score, pipeline)));
        }
        self.levels[level].pace = least_spent.max(*pace);
        best.map(|(_, pipeline)| Turn { pipeline, is_owed: owed.is_some() })
    }

    pub fn start(&mut self, turn: Turn, sent: f64) {
        let share = &mut self.shares[turn.pipeline];
        (share.running, share.sent_sum) = (share.running + 1.0, share.sent_sum + sent);
    }

    /// `took` is the worker's time that went on it.
    pub fn finish(&mut self, turn: Turn, sent: f64, took: f64) {
        let share = &mut self.shares[turn.pipeline];
        share.running -= 1.0;
        share.sent_sum = if share.running == 0.0 { 0.0 } else { share.sent_sum - sent };
        share.used += took;
        share.mean += (took - share.mean) / 8.0;
        if turn.is_owed {
            self.levels[share.level].owed -= took;
            return;
        }
        let lower = &mut self.levels[share.level + 1..];
        let each = took * self.min_share
            / (1.0 - self.min_share)
            / lower.iter().filter(|level| level.is_waiting).count() as f64;
        lower.iter_mut().filter(|level| level.is_waiting).for_each(|level| level.owed += each);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs pipelines, each a priority, a weight, a task's mean time and when its backlog arrives.
    /// Gives each one's percentage of the workers' time from second 100 to second 200.
    fn split(seed: u64, workers: usize, min_share: f64, pipelines: &[(i32, u32, f64, f64)]) -> Vec<f64> {
        let mut shares =
            Shares::new(&pipelines.iter().map(|one| (one.0, one.1)).collect::<Vec<_>>(), min_share, workers, 1);
        let (mut random, mut now, mut running) = (fastrand::Rng::with_seed(seed), 0.0, Vec::<(f64, f64, Turn)>::new());
        let mut percent = vec![0.0; pipelines.len()];
        while now < 200.0 {
            while running.len() < workers {
                let turn = shares.choose(now, |index| pipelines[index].3 <= now).unwrap();
                let end = now + pipelines[turn.pipeline].2 * (0.5 + random.f64());
                percent[turn.pipeline] += (end.min(200.0) - now.max(100.0)).max(0.0) / workers as f64;
                shares.start(turn, now);
                running.push((end, now, turn));
            }
            running.sort_by(|one, other| other.0.total_cmp(&one.0));
            let (end, sent, turn) = running.pop().unwrap();
            shares.finish(turn, sent, end - sent);
            now = end;
        }
        percent
    }

    #[track_caller]
    fn check(workers: usize, min_share: f64, pipelines: &[(i32, u32, f64, f64)], expected: &[f64], within: f64) {
        for seed in 0..5 {
            let split = split(seed, workers, min_share, pipelines);
            assert!(
                split.iter().zip(expected).all(|(got, wanted)| (got - wanted).abs() <= within),
                "seed {seed}: {split:?}"
            );
        }
    }

    #[test]
    fn weights_share_time_and_not_tasks() {
        for workers in [1, 16] {
            check(workers, 0.05, &[(1, 3, 0.05, 0.0), (1, 1, 0.5, 0.0)], &[75.0, 25.0], 1.0);
            check(workers, 0.05, &[(1, 3, 0.5, 0.0), (1, 1, 0.05, 0.0)], &[75.0, 25.0], 1.0);
        }
    }

    #[test]
    fn idle_time_is_not_banked() {
        check(4, 0.05, &[(1, 1, 0.05, 0.0), (1, 1, 0.05, 100.0)], &[50.0, 50.0], 1.0);
    }

    #[test]
    fn tasks_that_never_end_do_not_take_every_worker() {
        check(16, 0.05, &[(1, 3, 0.05, 0.0), (1, 1, 1e6, 0.0)], &[75.0, 25.0], 7.0);
        check(16, 0.05, &[(1, 1, 0.05, 0.0), (2, 1, 1e6, 0.0)], &[95.0, 5.0], 8.0);
    }

    #[test]
    fn lower_priorities_share_the_min_share() {
        let pipelines = [(1, 1, 0.05, 0.0), (2, 1, 0.2, 0.0), (3, 9, 0.02, 0.0)];
        check(2, 0.1, &pipelines, &[90.0, 5.0, 5.0], 0.5);
        check(2, 0.0, &pipelines, &[100.0, 0.0, 0.0], 0.001);
    }
}
