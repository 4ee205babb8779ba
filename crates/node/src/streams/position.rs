//! The one way to turn a position into offsets, for every kind of consumer.

use weirgate_api::{Error, Position, Reason, text};
use weirgate_log::{Bounds, Log, StreamInfo};

use crate::clock::time_of_day;
use crate::{Result, from_log};

pub struct Place {
    pub partition: u32,
    pub offset: u64,
    pub bounds: Bounds,
}

/// The given partition, or else all of them.
pub fn partitions(stream: &StreamInfo, only: Option<u32>) -> Result<std::ops::Range<u32>> {
    let count = stream.layout.partitions;
    match only {
        None => Ok(0..count),
        Some(index) if index < count => Ok(index..index + 1),
        Some(index) => {
            Err(from_log(weirgate_log::Error::NoSuchPartition { stream: stream.name.to_string(), index, count }))
        }
    }
}

/// An offset means nothing without its partition.
pub fn require_partition(stream: &StreamInfo, only: Option<u32>) -> Result<()> {
    if only.is_none() && stream.layout.partitions > 1 {
        let (name, count) = (&stream.name, stream.layout.partitions);
        return Err(Error::invalid(format!("stream {name} has {count} partitions, so an offset needs --partition")));
    }
    Ok(())
}

pub async fn resolve(log: &dyn Log, stream: &StreamInfo, only: Option<u32>, position: &str) -> Result<Vec<Place>> {
    let position = position.parse()?;
    if let Position::Offset(_) = position {
        require_partition(stream, only)?;
    }
    let (mut places, now) = (Vec::new(), time_of_day());
    for index in partitions(stream, only)? {
        let partition = stream.partition(index);
        let bounds = log.bounds(&partition).await.map_err(from_log)?;
        let Bounds { start, end } = bounds;
        let at_time =
            async |time| log.offset_at(&partition, time).await.map(|offset| offset.min(end)).map_err(from_log);
        let offset = match position {
            Position::Start => start,
            Position::BeforeEnd(count) => end.saturating_sub(count).max(start),
            Position::Time(time) => at_time(time).await?,
            Position::Ago(age) => at_time(now.saturating_sub_unsigned(text::millis(age))).await?,
            Position::Offset(offset) if (start..=end).contains(&offset) => offset,
            Position::Offset(offset) => {
                let message = format!("offset {offset} is outside {partition}; give one from {start} to {end}");
                return Err(Error::new(Reason::OffsetOutOfRange, message));
            }
        };
        places.push(Place { partition: index, offset, bounds });
    }
    Ok(places)
}
