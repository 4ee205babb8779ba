//! What `fuzz/` calls. It panics if a rule is broken.

use crate::handlers::protocol::{Heard, Line, outputs, parse};

/// Hears a line from a long-lived worker.
pub fn reply(line: &[u8]) {
    let hear = |line: &[u8]| parse(line, |id| id < 1000);
    let Ok(Line::Reply(Heard { id, output, .. })) = hear(line) else { return };
    // The short way for a plain ack must agree with the long one. It also takes ids such as 007, which are not JSON.
    if serde_json::from_slice::<serde_json::Value>(line).is_ok() {
        assert!(matches!(hear(&[b" ", line].concat()), Ok(Line::Reply(heard)) if heard.id == id));
    }
    for batch in [None, Some(2)] {
        let all = output.as_deref().and_then(|json| outputs(json, batch, true).ok()).unwrap_or_default();
        assert!(all.iter().all(|output| output.of.is_none() || output.of < batch));
    }
}
