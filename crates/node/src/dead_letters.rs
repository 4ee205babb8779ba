//! Writes dead letters, and reads them back. A dead letter is its record, with these headers after the record's own:
//!
//! ```text
//! weirgate-timestamp  only if the log refused the record's own timestamp: that timestamp
//! weirgate-origin     STREAM:PARTITION:OFFSET
//! weirgate-group      the group's name
//! weirgate-group-id   16 hex digits, which tell it from an earlier group of that name
//! weirgate-attempts   how many failed
//! weirgate-error      the last error
//! ```

use weirgate_api::{Header, Record, Records};
use weirgate_dispatch::{DeadLetterResults, DeadLetterWrite, Redrive};
use weirgate_ids::GroupId;
use weirgate_log::{PartitionId, StreamInfo};
use weirgate_record::{Chunk, ChunkBuilder};

use crate::catalog::GroupDef;
use crate::error::{Result, from_log};
use crate::node_log::{NodeLog, push_to_chunk};

const NAMES: [&str; 5] =
    ["weirgate-origin", "weirgate-group", "weirgate-group-id", "weirgate-attempts", "weirgate-error"];
const OWN_TIMESTAMP: &str = "weirgate-timestamp";
/// One write or read of dead letters stops at about this size. The dispatcher then asks again for the rest.
const BYTES_AT_ONCE: usize = 1 << 20;

/// This is the record that a dead letter was made from.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Origin {
    pub partition: u32,
    pub offset: u64,
}

fn text_of(header: &Header) -> Option<&str> {
    str::from_utf8(header.value.as_deref()?).ok()
}

/// Says where a dead letter of this group came from. It gives `None` for any other record.
pub fn origin(letter: &Record, group_id: GroupId) -> Option<Origin> {
    let added = letter.headers.last_chunk::<5>()?;
    if !added.iter().map(|header| &header.name).eq(NAMES) {
        return None;
    }
    let [origin, _, written_by, ..] = added;
    if u64::from_str_radix(text_of(written_by)?, 16) != Ok(group_id.0) {
        return None;
    }
    let mut parts = text_of(origin)?.rsplit(':');
    let offset = parts.next()?.parse().ok()?;
    let partition = parts.next()?.parse().ok()?;
    Some(Origin { partition, offset })
}

/// Gives a record as it first was, or `None` if it is gone. It is read from its dead letter if it has one.
pub async fn original(
    log: &NodeLog,
    source: &PartitionId,
    group_id: GroupId,
    offset: u64,
    letter: Option<&Redrive>,
) -> Result<Option<Record>> {
    let Some(letter) = letter else { return log.record_at(source, offset).await };
    let stream = match log.engine.stream(&letter.stream).await {
        Ok(stream) => stream,
        Err(weirgate_log::Error::NoSuchStream(_)) => return Ok(None),
        Err(error) => return Err(from_log(error)),
    };
    let Some(mut record) = log.record_at(&stream.partition(letter.partition), letter.offset).await? else {
        return Ok(None);
    };
    // The stream may have been made again, with other records at these offsets.
    if origin(&record, group_id) != Some(Origin { partition: source.index, offset }) {
        return Ok(None);
    }
    record.headers.truncate(record.headers.len() - NAMES.len());
    if let Some(header) = record.headers.last()
        && header.name == OWN_TIMESTAMP
        && let Some(timestamp) = text_of(header).and_then(|text| text.parse().ok())
    {
        record.timestamp = Some(timestamp);
        record.headers.pop();
    }
    Ok(Some(Record { offset, ..record }))
}

/// Writes a dead letter for each of these records of `source`, and says what became of each.
pub async fn write(
    log: &NodeLog,
    source: &PartitionId,
    group: &str,
    def: &GroupDef,
    dead_letter_writes: Vec<DeadLetterWrite>,
) -> Result<DeadLetterResults> {
    let mut buried = DeadLetterResults::default();
    let mut letters = Vec::new();
    let mut bytes = 0;
    for DeadLetterWrite { offset, attempts, error, redrive: letter } in dead_letter_writes {
        let Some(mut record) = original(log, source, def.id(), offset, letter.as_ref()).await? else {
            buried.gone.push(offset);
            continue;
        };
        let origin = format!("{}:{}:{offset}", source.stream, source.index);
        let values = [origin, group.into(), format!("{:016x}", def.id().0), attempts.to_string(), error];
        for (name, value) in NAMES.into_iter().zip(values) {
            record.headers.push(Header { name: name.into(), value: Some(value.into()) });
        }
        bytes += record.size();
        letters.push(record);
        if bytes >= BYTES_AT_ONCE {
            break;
        }
    }
    if !letters.is_empty() {
        let (stream, _) = log.find_or_create(def.dead_letter_stream()).await?;
        append(log, &stream, letters, &mut buried).await?;
    }
    Ok(buried)
}

/// Appends letters, each of which has its record's offset, and notes in `buried` what became of them.
async fn append(
    log: &NodeLog,
    stream: &StreamInfo,
    mut letters: Vec<Record>,
    buried: &mut DeadLetterResults,
) -> Result<()> {
    let mut fault = None;
    while !letters.is_empty() {
        let appended = log.append_around_refusals(stream, None, &Records::from_iter(&letters)).await;
        let mut landed: Vec<_> = std::mem::take(&mut letters).into_iter().map(Some).collect();
        for failure in appended.failures {
            let (_, cause) = failure.error.split_landed();
            for letter in failure.records.iter().filter_map(|index| landed[*index].take()) {
                match cause {
                    // Kafka refuses a timestamp that is far from its own clock.
                    weirgate_log::Error::BadRecord(_) if failure.is_refused && letter.timestamp.is_some() => {
                        letters.push(without_own_timestamp(letter))
                    }
                    _ if failure.is_refused => buried.refused.push((letter.offset, cause.to_string())),
                    _ if cause.is_about_a_record() => {}
                    _ => fault = Some(cause.clone()),
                }
            }
        }
        buried.written.extend(landed.into_iter().flatten().map(|letter| letter.offset));
    }
    // The dispatcher must hear of those that landed, or it would have them written again. It asks again for the rest.
    match fault {
        Some(error) if buried.written.is_empty() => Err(from_log(error)),
        _ => Ok(()),
    }
}

/// Moves a letter's timestamp into a header, so that it gets the time when it is written.
fn without_own_timestamp(mut letter: Record) -> Record {
    let value = letter.timestamp.take().map(|timestamp| timestamp.to_string().into());
    letter.headers.insert(letter.headers.len() - NAMES.len(), Header { name: OWN_TIMESTAMP.into(), value });
    letter
}

/// Reads redriven records from their dead letters. Each comes in a chunk of its own, or as `None` if its letter is gone.
pub async fn fetch(
    log: &NodeLog,
    source: &PartitionId,
    group_id: GroupId,
    letters: Vec<(u64, Redrive)>,
) -> Result<Vec<(u64, Option<Chunk>)>> {
    let mut found = Vec::new();
    let mut bytes = 0;
    for (offset, letter) in letters {
        let mut builder = ChunkBuilder::default();
        if let Some(record) = original(log, source, group_id, offset, Some(&letter)).await? {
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
