//! The one way to turn a position into offsets, for every kind of consumer.

use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt};
use weirgate_api::{Error, Position, Reason, text};
use weirgate_log::{Bounds, PartitionId, StreamInfo};

use crate::clock::time_of_day;
use crate::{Core, Result, from_log};

#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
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

/// For a consumer that is being made. `kind` is its command.
pub fn check_first(stream: &StreamInfo, position: &str, kind: &str) -> Result<()> {
    match (position.parse(), stream.layout.partitions) {
        (Ok(Position::Offset(_)), 2..) => Err(Error::invalid(format!(
            "an offset belongs to one partition; make the {kind}, then move it with `weirgate {kind} seek --partition`"
        ))),
        _ => Ok(()),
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

impl Core {
    pub(crate) async fn resolve(&self, stream: &StreamInfo, only: Option<u32>, position: &str) -> Result<Vec<Place>> {
        let places = self.resolve_unchecked(stream, only, position).await?;
        places.iter().try_for_each(|place| place.check(&stream.partition(place.partition), 0)).map(|()| places)
    }

    pub(crate) async fn resolve_unchecked(
        &self,
        stream: &StreamInfo,
        only: Option<u32>,
        position: &str,
    ) -> Result<Vec<Place>> {
        let (position, now) = (&position.parse()?, time_of_day());
        let committed = &match position {
            Position::Offset(_) => require_partition(stream, only, "an offset").map(|()| BTreeMap::new())?,
            Position::KafkaGroup(name) => self.offsets_to_take_over(stream, name).await?,
            _ => BTreeMap::new(),
        };
        let place = |index| async move {
            let partition = stream.partition(index);
            let bounds @ Bounds { start, end } = self.log().bounds(&partition).await?;
            let offset = match *position {
                Position::Start => start,
                Position::BeforeEnd(count) => end.saturating_sub(count).max(start),
                Position::Time(time) => self.log().offset_at(&partition, time).await?.min(end),
                Position::Ago(age) => {
                    self.log().offset_at(&partition, now.saturating_sub_unsigned(text::millis(age))).await?.min(end)
                }
                Position::Offset(offset) => offset,
                // One that is before the start stays so, for the loss to be told.
                Position::KafkaGroup(_) => committed.get(&index).map_or(start, |offset| end.min(*offset)),
            };
            Ok(Place { partition: index, offset, bounds, is_exact: matches!(position, Position::Offset(_)) })
        };
        futures::stream::iter(partitions(stream, only)?)
            .map(place)
            .buffered(self.at_once())
            .try_collect()
            .await
            .map_err(from_log)
    }

    async fn offsets_to_take_over(&self, stream: &StreamInfo, group: &str) -> Result<BTreeMap<u32, u64>> {
        let shared = self.log().shared().ok_or_else(|| Error::invalid("kafka-group: is a position only on Kafka"))?;
        if shared.has_members(group).await.map_err(from_log)? {
            let message = format!(
                "Kafka group {group} still has members, so its offsets may move; stop its consumers, and wait for them to leave"
            );
            return Err(Error::new(Reason::Stuck, message));
        }
        let offsets = shared.offsets_of(group, stream).await.map_err(from_log)?;
        if offsets.is_empty() {
            let message = format!(
                "Kafka group {group} has no offsets in topic {}; check its name, or give start or end",
                stream.name
            );
            return Err(Error::new(Reason::NoSuchGroup, message));
        }
        Ok(offsets)
    }

    /// How many partitions are asked about together. On a shared log they share calls, and else they take threads.
    pub(crate) fn at_once(&self) -> usize {
        if self.is_shared() { 4096 } else { super::AT_ONCE }
    }
}
