use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// After a second signal, the process has this long to end by itself.
const LAST_MOMENT: Duration = Duration::from_secs(2);

/// What SIGTERM and Ctrl-C ask for.
#[derive(Clone, Default)]
pub struct Signals {
    /// The first: finish what is under way.
    pub stop: CancellationToken,
    /// The second: do not wait for it.
    pub abort: CancellationToken,
}

impl Signals {
    pub fn listen() -> std::io::Result<Self> {
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let signals = Self::default();
        let tokens = [signals.stop.clone(), signals.abort.clone()];
        weirgate_tasks::spawn("listen for signals", async move {
            for token in tokens {
                tokio::select! {
                    _ = terminate.recv() => token.cancel(),
                    _ = interrupt.recv() => token.cancel(),
                }
            }
            tokio::time::sleep(LAST_MOMENT).await;
            std::process::exit(crate::Exit::Failed as i32);
        });
        Ok(signals)
    }
}
