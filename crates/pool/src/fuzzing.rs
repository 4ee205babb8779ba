//! What `fuzz/` calls. It panics if a rule is broken.

use crate::handlers::protocol::{Heard, outputs, parse};

/// Hears a line from a long-lived worker.
pub fn reply(line: &[u8]) {
    let Ok(Some(Heard { id, output, .. })) = parse(line) else { return };
    // The short way for a plain ack must agree with the long one. It also takes ids such as 007, which are not JSON.
    if serde_json::from_slice::<serde_json::Value>(line).is_ok() {
        assert_eq!(parse(&[b" ", line].concat()).ok().flatten().map(|heard| heard.id), Some(id));
    }
    for batch in [None, Some(2)] {
        let all = output.and_then(|json| outputs(json, batch, true).ok()).unwrap_or_default();
        assert!(all.iter().all(|output| output.of.is_none() || output.of < batch));
    }
}
