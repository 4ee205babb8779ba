//! Writes dead letters, and reads them back. A dead letter is its record, with these headers after the record's own:
//!
//! ```text
//! weirgate-timestamp  only if the log refused the record's own timestamp: that timestamp
//! weirgate-origin     STREAM:PARTITION:OFFSET
//! weirgate-group      the group's name
//! weirgate-group-id   16 hex digits, which tell it from an earlier group of that name
//! weirgate-attempts   the number of attempts that failed
//! weirgate-error      the last error
//! ```

use weirgate_api::{Header, Record, Records};
use weirgate_dispatch::{DeadLetterResults, DeadLetterWrite, Redrive};
use weirgate_ids::{GroupId, Offset};
use weirgate_log::{PartitionId, StreamInfo};
use weirgate_record::{Chunk, ChunkBuilder};

use crate::catalog::GroupDef;
use crate::error::{Result, from_log};
use crate::node_log::{NodeLog, push_to_chunk};

/// Every dead letter ends with these headers, in this order.
const ADDED_HEADERS: [&str; 5] =
    ["weirgate-origin", "weirgate-group", "weirgate-group-id", "weirgate-attempts", "weirgate-error"];
const TIMESTAMP_HEADER: &str = "weirgate-timestamp";
/// One write or read of dead letters stops at about this size. The dispatcher then asks again for the rest.
const BYTES_AT_ONCE: usize = 1 << 20;

/// An origin says where, in its group's stream, the record is that a dead letter was made from.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Origin {
    pub partition: u32,
    pub offset: Offset,
}

/// Returns a header's value, unless it has none or the value is not UTF-8.
fn text_of(header: &Header) -> Option<&str> {
    str::from_utf8(header.value.as_deref()?).ok()
}

/// Reads from a dead letter's headers which record it was made from. Returns `None` if `letter` is not a dead letter of
/// the group with this id.
pub fn origin(letter: &Record, group_id: GroupId) -> Option<Origin> {
    let added = letter.headers.last_chunk::<5>()?;
    if !added.iter().map(|header| &header.name).eq(ADDED_HEADERS) {
        return None;
    }
    let [origin, _, group_id_header, ..] = added;
    if u64::from_str_radix(text_of(group_id_header)?, 16) != Ok(group_id.0) {
        return None;
    }
    // The origin is STREAM:PARTITION:OFFSET, so its last part comes first here.
    let mut parts = text_of(origin)?.rsplit(':');
    let offset = parts.next()?.parse().ok()?;
    let partition = parts.next()?.parse().ok()?;
    Some(Origin { partition, offset })
}

/// Reads the record at `offset` of `source` as it was first written, or returns `None` if the record is gone.
///
/// A record that has been redriven is read from the dead letter that `redrive` points to, and not from `source`.
pub async fn original(
    log: &NodeLog,
    source: &PartitionId,
    group_id: GroupId,
    offset: Offset,
    redrive: Option<&Redrive>,
) -> Result<Option<Record>> {
    let Some(redrive) = redrive else { return log.record_at(source, offset).await };
    let stream = match log.engine.stream(&redrive.stream).await {
        Ok(stream) => stream,
        Err(weirgate_log::Error::NoSuchStream(_)) => return Ok(None),
        Err(error) => return Err(from_log(error)),
    };
    let Some(mut record) = log.record_at(&stream.partition(redrive.partition), redrive.offset).await? else {
        return Ok(None);
    };
    // The stream may have been made again, with other records at these offsets.
    if origin(&record, group_id) != Some(Origin { partition: source.index, offset }) {
        return Ok(None);
    }
    remove_added_headers(&mut record);
    Ok(Some(Record { offset, ..record }))
}

/// Takes weirgate's headers off a dead letter, and restores the record's own timestamp if that was moved into a header.
fn remove_added_headers(letter: &mut Record) {
    letter.headers.truncate(letter.headers.len() - ADDED_HEADERS.len());
    if let Some(header) = letter.headers.last()
        && header.name == TIMESTAMP_HEADER
        && let Some(timestamp) = text_of(header).and_then(|text| text.parse().ok())
    {
        letter.timestamp = Some(timestamp);
        letter.headers.pop();
    }
}

/// Writes a dead letter for each of these records of `source`, and returns what became of them. It makes the stream for
/// dead letters if that does not exist.
///
/// It stops after about [`BYTES_AT_ONCE`]. The dispatcher asks again for any record that the results do not name.
pub async fn write(
    log: &NodeLog,
    source: &PartitionId,
    group: &str,
    def: &GroupDef,
    dead_letter_writes: Vec<DeadLetterWrite>,
) -> Result<DeadLetterResults> {
    let mut results = DeadLetterResults::default();
    let mut letters = Vec::new();
    let mut bytes = 0;
    for DeadLetterWrite { offset, attempts, error, redrive } in dead_letter_writes {
        let Some(mut record) = original(log, source, def.id(), offset, redrive.as_ref()).await? else {
            results.gone.push(offset);
            continue;
        };
        let origin = format!("{}:{}:{offset}", source.stream, source.index);
        let values = [origin, group.into(), format!("{:016x}", def.id().0), attempts.to_string(), error];
        for (name, value) in ADDED_HEADERS.into_iter().zip(values) {
            record.headers.push(Header { name: name.into(), value: Some(value.into()) });
        }
        bytes += record.size();
        letters.push(record);
        if bytes >= BYTES_AT_ONCE {
            break;
        }
    }
    if !letters.is_empty() {
        let (stream, _created) = log.find_or_create(def.dead_letter_stream()).await?;
        append(log, &stream, letters, &mut results).await?;
    }
    Ok(results)
}

/// Appends dead letters to `stream`, and adds what became of them to `results`. The `offset` of each letter must be
/// that of its original record, because the results name the letters by it.
async fn append(
    log: &NodeLog,
    stream: &StreamInfo,
    mut letters: Vec<Record>,
    results: &mut DeadLetterResults,
) -> Result<()> {
    let mut log_failure = None;
    while !letters.is_empty() {
        let appended = log.append_around_refusals(stream, None, &Records::from_iter(&letters)).await;
        // Each letter that failed is taken out of this list, so those that are left have landed.
        let mut landed: Vec<_> = std::mem::take(&mut letters).into_iter().map(Some).collect();
        for failure in appended.failures {
            let (_, cause) = failure.error.split_landed();
            let is_bad_record = matches!(cause, weirgate_log::Error::BadRecord(_));
            for index in &failure.records {
                let Some(letter) = landed[*index].take() else { continue };
                if failure.is_refused && is_bad_record && letter.timestamp.is_some() {
                    // Kafka refuses a timestamp that is far from its own clock, so the letter is tried without it.
                    letters.push(without_own_timestamp(letter));
                } else if failure.is_refused {
                    results.refused.push((letter.offset, cause.to_string()));
                } else if !cause.is_about_a_record() {
                    log_failure = Some(cause.clone());
                }
                // Any other letter was only left out because an earlier one of its key was refused.
            }
        }
        results.written.extend(landed.into_iter().flatten().map(|letter| letter.offset));
    }
    // If any letters landed, this must succeed, or the dispatcher would have those written again. It asks again for the
    // rest by itself.
    match log_failure {
        Some(error) if results.written.is_empty() => Err(from_log(error)),
        _ => Ok(()),
    }
}

/// Moves a letter's timestamp into a header, so that the letter is stamped with the time when it is written.
fn without_own_timestamp(mut letter: Record) -> Record {
    let value = letter.timestamp.take().map(|timestamp| timestamp.to_string().into());
    letter.headers.insert(letter.headers.len() - ADDED_HEADERS.len(), Header { name: TIMESTAMP_HEADER.into(), value });
    letter
}

/// Reads redriven records from their dead letters, and stops after about [`BYTES_AT_ONCE`].
///
/// Returns each record's offset in `source`, with a chunk that holds only that record, or with `None` if its dead
/// letter is gone.
pub async fn fetch(
    log: &NodeLog,
    source: &PartitionId,
    group_id: GroupId,
    redrives: Vec<(Offset, Redrive)>,
) -> Result<Vec<(Offset, Option<Chunk>)>> {
    let mut found = Vec::new();
    let mut bytes = 0;
    for (offset, redrive) in redrives {
        let mut builder = ChunkBuilder::default();
        if let Some(record) = original(log, source, group_id, offset, Some(&redrive)).await? {
            push_to_chunk(&mut builder, Records::from_iter([&record]).get(0), 0);
        }
        bytes += builder.size();
        found.push((offset, builder.finish()));
        if bytes >= BYTES_AT_ONCE {
            break;
        }
    }
    Ok(found)
}
