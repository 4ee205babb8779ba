//! The one way to turn a position into offsets, for every kind of consumer.

use weirgate_api::{Error, Position, Reason, text};
use weirgate_log::{Bounds, Log, PartitionId, StreamInfo};

use crate::clock::time_of_day;
use crate::{Result, from_log};

#[derive(Default)]
pub struct Place {
    pub partition: u32,
    pub offset: u64,
    pub bounds: Bounds,
    /// Whether it was given as this offset, so that no other will do.
    pub is_exact: bool,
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

pub fn require(position: &str) -> Result<()> {
    if position.is_empty() { Err(Error::invalid("say where to seek to, such as start or end")) } else { Ok(()) }
}

pub fn outside(partition: &PartitionId, offset: impl std::fmt::Display, Bounds { start, end }: Bounds) -> Error {
    let removed = if start > 0 { format!(", whose records before {start} were removed") } else { String::new() };
    Error::new(
        Reason::OffsetOutOfRange,
        format!("offset {offset} is outside {partition}{removed}; give one from {start} to {end}"),
    )
}

/// `what` means nothing without its partition.
pub fn require_partition(stream: &StreamInfo, only: Option<u32>, what: &str) -> Result<()> {
    if only.is_none() && stream.layout.partitions > 1 {
        let (name, count) = (&stream.name, stream.layout.partitions);
        return Err(Error::invalid(format!(
            "stream {name} has {count} partitions, so {what} needs a partition (--partition)"
        )));
    }
    Ok(())
}

impl Place {
    /// Refuses an offset that was given as such, and is outside its partition.
    pub fn check(&self, partition: &PartitionId, least: u64) -> Result<()> {
        let start = self.bounds.start.max(least);
        match self.is_exact && !(start..=self.bounds.end).contains(&self.offset) {
            true => Err(outside(partition, self.offset, Bounds { start, end: self.bounds.end.max(start) })),
            false => Ok(()),
        }
    }
}

pub async fn resolve(log: &dyn Log, stream: &StreamInfo, only: Option<u32>, position: &str) -> Result<Vec<Place>> {
    let places = resolve_unchecked(log, stream, only, position).await?;
    places.iter().try_for_each(|place| place.check(&stream.partition(place.partition), 0)).map(|()| places)
}

pub async fn resolve_unchecked(
    log: &dyn Log,
    stream: &StreamInfo,
    only: Option<u32>,
    position: &str,
) -> Result<Vec<Place>> {
    let position = position.parse()?;
    if let Position::Offset(_) = position {
        require_partition(stream, only, "an offset")?;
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
            Position::Offset(offset) => offset,
        };
        places.push(Place { partition: index, offset, bounds, is_exact: matches!(position, Position::Offset(_)) });
    }
    Ok(places)
}
