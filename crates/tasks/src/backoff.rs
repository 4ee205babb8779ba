//! The pauses between the tries of something that keeps failing.

use std::time::Duration;

/// This is a series of pauses, each twice as long as the one before, up to a limit.
///
/// Only [`Self::wait`] and [`Self::wait_with_jitter`] use a clock, so a state machine can use the rest.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    pauses_taken: u32,
}

impl Backoff {
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, pauses_taken: 0 }
    }

    /// Returns the length of the pause that follows so many earlier ones.
    pub fn pause_after(&self, earlier_pauses: u32) -> Duration {
        self.first.saturating_mul(2u32.saturating_pow(earlier_pauses)).min(self.longest)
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
}
