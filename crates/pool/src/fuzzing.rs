//! The entry points through which `fuzz/` reaches this crate's private parsers. Each panics if a rule is broken.

use crate::handlers::protocol::{
    Destination, OutputJson, ParsedReply, WorkerLine, parse_line, parse_outputs, parse_records,
};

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
        let outputs = match &output_json {
            OutputJson::Values(json) => parse_outputs(json, batch_len, Destination::Stdout),
            OutputJson::Records(json) => parse_records(json, batch_len, Destination::Stdout),
        };
        let mut indexes = outputs.unwrap_or_default().into_iter().filter_map(|output| output.record_index);
        assert!(indexes.all(|index| index < batch_len.unwrap_or(1)));
    }
}
