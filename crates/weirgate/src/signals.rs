//! Turns SIGTERM and Ctrl-C into requests to stop.

use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// After a second signal, the process has this long to end by itself before it is made to exit.
const FORCED_EXIT_AFTER: Duration = Duration::from_secs(2);

/// Tells a command that SIGTERM or Ctrl-C has asked it to stop.
#[derive(Clone, Default)]
pub struct Signals {
    /// The first signal cancels this token. The command should finish the work that is under way, and then end.
    pub stop: CancellationToken,
    /// The second signal cancels this token. The command should end without waiting for that work.
    pub abort: CancellationToken,
}

impl Signals {
    /// Starts to handle both signals. From then on, the first signal no longer ends the process by itself.
    pub fn listen() -> std::io::Result<Self> {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let signals = Self::default();
        let tokens = [signals.stop.clone(), signals.abort.clone()];
        weirgate_tasks::spawn("listen for signals", async move {
            for token in tokens {
                tokio::select! {
                    _ = terminate.recv() => token.cancel(),
                    _ = interrupt.recv() => token.cancel(),
                }
            }
            tokio::time::sleep(FORCED_EXIT_AFTER).await;
            std::process::exit(crate::Exit::Failed as i32);
        });
        Ok(signals)
    }
}
