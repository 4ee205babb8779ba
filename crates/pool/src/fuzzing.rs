//! The entry points through which `fuzz/` reaches this crate's private parsers. Each panics if a rule is broken.

use crate::handlers::protocol::{Destination, ParsedReply, WorkerLine, parse_line, parse_outputs};

/// Parses `line` as if a long-lived worker had printed it, and then parses the reply's output, if there is one.
pub fn reply(line: &[u8]) {
    let parse = |line: &[u8]| parse_line(line, |id| id < 1000);
    let Ok(WorkerLine::Reply(ParsedReply { id, output_json, .. })) = parse(line) else { return };

    // The fast path for a plain ack must agree with the JSON parser, which a leading space forces. Only valid JSON is
    // compared, because the fast path also accepts ids such as 007.
    if serde_json::from_slice::<serde_json::Value>(line).is_ok() {
        assert!(matches!(parse(&[b" ", line].concat()), Ok(WorkerLine::Reply(reply)) if reply.id == id));
    }

    // An output for a single record must name a record that is in the batch.
    let Some(output_json) = output_json else { return };
    for batch_len in [None, Some(2)] {
        let outputs = parse_outputs(&output_json, batch_len, Destination::Stdout).unwrap_or_default();
        assert!(outputs.iter().all(|output| output.record_index.is_none() || output.record_index < batch_len));
    }
}
