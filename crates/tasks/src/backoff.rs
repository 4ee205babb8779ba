//! The pauses between the tries of something that keeps failing.

use std::time::Duration;

/// A pause stops growing after so many, which keeps the arithmetic finite.
const MAX_GROWTH_STEPS: u32 = 64;

/// This is a series of pauses, each longer than the one before, up to a limit. By default they double.
///
/// Only [`Self::wait`] and [`Self::wait_with_jitter`] use a clock, so a state machine can use the rest.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    growth: f64,
    pauses_taken: u32,
}

impl Backoff {
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, growth: 2.0, pauses_taken: 0 }
    }

    /// Makes each pause `growth` times the one before. A slow growth notices sooner that the wait is over.
    pub const fn growing_by(self, growth: f64) -> Self {
        Self { growth, ..self }
    }

    /// Returns the length of the pause that follows so many earlier ones.
    pub fn pause_after(&self, earlier_pauses: u32) -> Duration {
        let factor = self.growth.powi(earlier_pauses.min(MAX_GROWTH_STEPS) as i32);
        Duration::from_nanos((self.first.as_nanos() as f64 * factor) as u64).min(self.longest)
    }

    /// Returns the length of the next pause, and counts that pause as taken.
    pub fn next_pause(&mut self) -> Duration {
        let pause = self.pause_after(self.pauses_taken);
        self.pauses_taken = self.pauses_taken.saturating_add(1);
        pause
    }

    pub fn pauses_taken(&self) -> u32 {
        self.pauses_taken
    }

    /// Starts again from the first pause. Call it after a success.
    pub fn reset(&mut self) {
        self.pauses_taken = 0;
    }

    /// Sleeps for the next pause.
    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next_pause()).await;
    }

    /// Sleeps for between half and all of the next pause, so that callers who failed together do not retry together.
    pub async fn wait_with_jitter(&mut self) {
        let share = 0.5 + fastrand::f64() / 2.0;
        tokio::time::sleep(self.next_pause().mul_f64(share)).await;
    }
}

#[test]
fn pauses_double_up_to_the_limit_and_start_again_after_a_reset() {
    let mut backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(50));
    let pauses = [(); 5].map(|()| backoff.next_pause().as_millis());
    assert_eq!(pauses, [10, 20, 40, 50, 50]);
    assert_eq!(backoff.pause_after(u32::MAX).as_millis(), 50);
    backoff.reset();
    assert_eq!(backoff.next_pause().as_millis(), 10);
    assert_eq!(backoff.growing_by(1.5).pause_after(1).as_millis(), 15);
    assert_eq!(Backoff::new(Duration::ZERO, Duration::MAX).pause_after(u32::MAX), Duration::ZERO);
}
