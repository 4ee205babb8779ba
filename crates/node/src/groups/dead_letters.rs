//! A dead letter is its record, with these headers after the record's own:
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
use weirgate_dispatch::{Burial, Buried, Letter};
use weirgate_log::{PartitionId, StreamInfo};
use weirgate_record::{Chunk, ChunkBuilder};

use super::lookup::record_at;
use crate::catalog::GroupDef;
use crate::shard::Resources;
use crate::streams::{appending, find_or_create};
use crate::{Result, from_log};

const NAMES: [&str; 5] =
    ["weirgate-origin", "weirgate-group", "weirgate-group-id", "weirgate-attempts", "weirgate-error"];
const OWN_TIMESTAMP: &str = "weirgate-timestamp";
/// One errand stops at about this size, and leaves the rest for the next.
const ERRAND_BYTES: usize = 1 << 20;

/// The partition and offset that a dead letter of this group came from. `None` for any other record.
pub fn origin(letter: &Record, group_id: u64) -> Option<(u32, u64)> {
    let added = letter.headers.last_chunk::<5>().filter(|added| added.iter().map(|header| &header.name).eq(NAMES))?;
    let text = |index: usize| str::from_utf8(added[index].value.as_deref()?).ok();
    let mut place =
        text(0).filter(|_| text(2).and_then(|id| u64::from_str_radix(id, 16).ok()) == Some(group_id))?.rsplit(':');
    let offset = place.next()?.parse().ok()?;
    Some((place.next()?.parse().ok()?, offset))
}

/// A record as it first was, read from its dead letter if it has one. `None` if it is gone.
pub async fn original(
    resources: &Resources,
    source: &PartitionId,
    group_id: u64,
    offset: u64,
    letter: Option<&Letter>,
) -> Result<Option<Record>> {
    let Some(letter) = letter else { return record_at(resources, source, offset).await.map_err(from_log) };
    let found = match resources.log.stream(&letter.stream).await {
        Err(weirgate_log::Error::NoSuchStream(_)) => None,
        stream => record_at(resources, &stream.map_err(from_log)?.partition(letter.partition), letter.offset)
            .await
            .map_err(from_log)?,
    };
    // The stream may have been made again, with other records at these offsets.
    Ok(found.filter(|found| origin(found, group_id) == Some((source.index, offset))).map(|mut record| {
        record.headers.truncate(record.headers.len() - NAMES.len());
        let own_timestamp = |header: &Header| {
            str::from_utf8(header.value.as_deref()?).ok()?.parse().ok().filter(|_| header.name == OWN_TIMESTAMP)
        };
        if let Some(timestamp) = record.headers.last().and_then(own_timestamp) {
            record.timestamp = Some(timestamp);
            record.headers.pop();
        }
        Record { offset, ..record }
    }))
}

pub async fn bury(
    resources: &Resources,
    source: &PartitionId,
    group: &str,
    def: &GroupDef,
    burials: Vec<Burial>,
) -> Result<Buried> {
    let (mut buried, mut letters, mut bytes) = (Buried::default(), Vec::new(), 0);
    for Burial { offset, attempts, error, letter } in burials {
        let Some(mut record) = original(resources, source, def.id, offset, letter.as_ref()).await? else {
            buried.gone.push(offset);
            continue;
        };
        let origin = format!("{}:{}:{offset}", source.stream, source.index);
        let values = [origin, group.into(), format!("{:016x}", def.id), attempts.to_string(), error];
        record.headers.extend(
            NAMES.into_iter().zip(values).map(|(name, value)| Header { name: name.into(), value: Some(value.into()) }),
        );
        bytes += record.size();
        letters.push(record);
        if bytes >= ERRAND_BYTES {
            break;
        }
    }
    if !letters.is_empty() {
        let (stream, _) = find_or_create(&*resources.log, def.dead_letter_stream()).await?;
        write(resources, &stream, letters, &mut buried).await?;
    }
    Ok(buried)
}

/// Writes letters, each of which has its record's offset, and notes in `buried` what became of them.
async fn write(
    resources: &Resources,
    stream: &StreamInfo,
    mut letters: Vec<Record>,
    buried: &mut Buried,
) -> Result<()> {
    let mut fault = None;
    while !letters.is_empty() {
        let appended = appending::append_around_refusals(resources, stream, None, &Records::from_iter(&letters)).await;
        let mut unsettled: Vec<_> = std::mem::take(&mut letters).into_iter().map(Some).collect();
        for failure in appended.failures {
            let cause = failure.error.split_landed().1;
            for letter in failure.records.iter().filter_map(|index| unsettled[*index].take()) {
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
        buried.written.extend(unsettled.into_iter().flatten().map(|letter| letter.offset));
    }
    // Those that landed must be known to have, or they would be written again. The rest are asked for again.
    match fault.filter(|_| buried.written.is_empty()) {
        Some(error) => Err(from_log(error)),
        None => Ok(()),
    }
}

/// Moves a letter's timestamp into a header, so that it gets the time when it is written.
fn without_own_timestamp(mut letter: Record) -> Record {
    let value = letter.timestamp.take().map(|timestamp| timestamp.to_string().into());
    letter.headers.insert(letter.headers.len() - NAMES.len(), Header { name: OWN_TIMESTAMP.into(), value });
    letter
}

/// Each redriven record, in a chunk of its own; or `None` if its letter is gone.
pub async fn fetch(
    resources: &Resources,
    source: &PartitionId,
    group_id: u64,
    letters: Vec<(u64, Letter)>,
) -> Result<Vec<(u64, Option<Chunk>)>> {
    let (mut found, mut bytes) = (Vec::new(), 0);
    for (offset, letter) in letters {
        let mut builder = ChunkBuilder::default();
        if let Some(record) = original(resources, source, group_id, offset, Some(&letter)).await? {
            appending::push(&mut builder, Records::from_iter([&record]).get(0), 0);
        }
        bytes += builder.size();
        found.push((offset, builder.finish()));
        if bytes >= ERRAND_BYTES {
            break;
        }
    }
    Ok(found)
}
