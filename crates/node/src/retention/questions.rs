//! What truncation asks of a partition's shard.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use weirgate_api::{Consumer, Truncation};
use weirgate_log::{Bounds, Freshness};

use crate::Result;
use crate::cluster::{At, Question};
use crate::streams::position::Place;

#[derive(Serialize, Deserialize)]
pub struct Earliest;

impl Question for Earliest {
    const KIND: &'static str = "earliest";
    type Input = ();
    type Answer = Option<Consumer>;

    fn answer(&self, at: At<'_>, (): ()) -> Result<Self::Answer> {
        Ok(at.owner.earliest_consumer(at.now, at.place()))
    }
}

/// How far a truncation goes, beyond what is past a limit.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reach {
    Limits,
    EarliestConsumer,
    /// The same, but only where there is a cursor.
    EarliestCursor,
}

#[derive(Serialize, Deserialize)]
pub struct Truncate {
    pub reach: Reach,
    pub dry_run: bool,
}

impl Question for Truncate {
    const KIND: &'static str = "truncate";
    /// A partition that was added must not be truncated under a group that its owner has not heard of.
    const NEEDS_CATALOG: bool = true;
    /// The earliest of other programs' groups, and of dead letters that are needed.
    type Input = Option<Consumer>;
    /// With the time until more is too old.
    type Answer = (Truncation, Option<Duration>);

    fn needs(&self) -> Option<Freshness> {
        Some(Freshness::Exact)
    }

    fn answer(&self, at: At<'_>, outsider: Self::Input) -> Result<Self::Answer> {
        let (place, usage) = (at.place(), at.usage?);
        let own = at.owner.earliest_consumer(at.now, place);
        let held_by = own.map(|own| outsider.filter(|outsider| outsider.position < own.position).unwrap_or(own));
        let finished = match self.reach {
            Reach::Limits => None,
            Reach::EarliestCursor if at.owner.partitions.earliest(place).is_none() => None,
            _ => held_by.as_ref().map(|consumer| consumer.position.min(usage.bounds.end)),
        };
        let before = at.owner.partitions.start(place).max(usage.bounds.start);
        let start = before.max(usage.expired_before).max(finished.unwrap_or(0));
        if start > before && !self.dry_run {
            at.owner.move_start(place, Bounds { start, end: usage.bounds.end });
        }
        Ok((Truncation { partition: place.1, start, removed: start - before, held_by }, usage.next_expiry))
    }
}

/// Fails if a truncation has passed an offset that was given as such.
#[derive(Serialize, Deserialize)]
pub struct Admit;

impl Question for Admit {
    const KIND: &'static str = "admit";
    type Input = Place;
    type Answer = u64;

    fn answer(&self, at: At<'_>, place: Place) -> Result<u64> {
        at.owner.admit(at.partition, &place)
    }
}

#[derive(Serialize, Deserialize)]
pub enum Forget {
    /// The log has gone backwards, and its offsets will be used again.
    Start,
    /// All that the shard has of the stream, which is gone.
    Stream,
}

impl Question for Forget {
    const KIND: &'static str = "forget";
    const OUTLIVES_STREAM: bool = true;
    type Input = ();
    type Answer = ();

    fn answer(&self, at: At<'_>, (): ()) -> Result<()> {
        let place = at.place();
        match self {
            Self::Start => at.owner.partitions.set_start(place, 0),
            Self::Stream => at.owner.partitions.forget_streams(|stream| stream == place.0),
        }
        Ok(())
    }
}
