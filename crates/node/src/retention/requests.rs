//! The requests that truncation sends to a partition's shard.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use weirgate_api::{Consumer, Truncation};
use weirgate_log::{Bounds, Freshness};

use crate::error::Result;
use crate::shard::{ShardContext, ShardRequest, ShardRouter};

pub fn register(router: &ShardRouter) {
    router.register::<EarliestConsumer>();
    router.register::<Truncate>();
    router.register::<Forget>();
}

/// Returns the consumer that holds a partition's truncation back: the shard's earliest, or else one outside it that is
/// further back. A partition that has no consumer in the shard is never truncated by interest, so nothing holds it.
pub fn holder(in_shard: Option<Consumer>, outside: Option<Consumer>) -> Option<Consumer> {
    let in_shard = in_shard?;
    Some(outside.filter(|outside| outside.position < in_shard.position).unwrap_or(in_shard))
}

/// This asks for the cursor, group or table that is furthest back in a partition.
#[derive(Serialize, Deserialize)]
pub struct EarliestConsumer;

impl ShardRequest for EarliestConsumer {
    const KIND: &'static str = "earliest";
    type Input = ();
    type Response = Option<Consumer>;

    fn handle(&self, context: ShardContext<'_>, (): ()) -> Result<Self::Response> {
        Ok(context.owner.earliest_consumer(context.now, context.key()))
    }
}

/// This says how far a truncation goes. Each kind also removes what is past the stream's limits of age and size.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reach {
    Limits,
    EarliestConsumer,
    /// This goes up to the earliest consumer too, but only in partitions that have a cursor.
    EarliestCursor,
}

/// This moves a partition's committed start as far as its consumers allow. The caller then trims the log.
#[derive(Serialize, Deserialize)]
pub struct Truncate {
    pub reach: Reach,
    pub dry_run: bool,
}

impl ShardRequest for Truncate {
    const KIND: &'static str = "truncate";
    /// A partition that was added must not be truncated under a group that its owner has not heard of.
    const NEEDS_CATALOG: bool = true;
    /// This is the earliest of the consumers that the shard does not know: other programs' groups, and dead letters.
    type Input = Option<Consumer>;
    /// The truncation comes with the time until more records are too old.
    type Response = (Truncation, Option<Duration>);

    fn needs_usage(&self) -> Option<Freshness> {
        Some(Freshness::Exact)
    }

    fn handle(&self, context: ShardContext<'_>, outside: Option<Consumer>) -> Result<Self::Response> {
        let key = context.key();
        let ShardContext { owner, now, usage, .. } = context;
        let usage = usage?;
        let held_by = holder(owner.earliest_consumer(now, key), outside);
        let follows_consumers = match self.reach {
            Reach::Limits => false,
            Reach::EarliestConsumer => true,
            Reach::EarliestCursor => owner.partitions.earliest(key).is_some(),
        };
        let old_start = owner.partitions.start(key).max(usage.bounds.start);
        let mut start = old_start.max(usage.expired_before);
        if follows_consumers && let Some(holder) = &held_by {
            start = start.max(holder.position.min(usage.bounds.end));
        }
        if start > old_start && !self.dry_run {
            owner.move_start(key, Bounds { start, end: usage.bounds.end });
        }
        Ok((Truncation { partition: key.index, start, removed: start - old_start, held_by }, usage.next_expiry))
    }
}

/// This has a shard drop state that is no longer valid.
#[derive(Serialize, Deserialize)]
pub enum Forget {
    /// It drops a partition's committed start. The log has gone backwards, and its offsets will be used again.
    Start,
    /// It drops the cursors and the starts of a stream that is gone.
    Stream,
}

impl ShardRequest for Forget {
    const KIND: &'static str = "forget";
    const OUTLIVES_STREAM: bool = true;
    type Input = ();
    type Response = ();

    fn handle(&self, context: ShardContext<'_>, (): ()) -> Result<()> {
        let key = context.key();
        match self {
            Self::Start => context.owner.partitions.set_start(key, 0),
            Self::Stream => context.owner.partitions.forget_streams(|stream| stream == key.stream_id),
        }
        Ok(())
    }
}
