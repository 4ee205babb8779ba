//! How a feature asks something of the shard that has a partition's consumers.

use serde::Serialize;
use serde::de::DeserializeOwned;
use weirgate_dispatch::Millis;
use weirgate_log::{Freshness, PartitionId, StreamInfo, Usage};

use super::owner::Owner;
use crate::error::Result;
use crate::partition_key::PartitionKey;

/// This is a request that a shard's owner handles, for one partition at a time, on the shard's own task.
///
/// The response is worked out at once, and is sent when a later commit is durable. So no caller sees a state that a
/// crash could take back.
///
/// The feature that defines a request registers it with [`ShardRouter::register`](super::ShardRouter::register).
/// Between nodes it travels as JSON, so a field is never renamed, and a new one needs a default.
pub trait ShardRequest: Serialize + DeserializeOwned + Send + Sync + 'static {
    /// This names the request between nodes.
    const KIND: &'static str;
    /// Whether it is safe to send the request again when the first try is in doubt.
    const IS_REPEATABLE: bool = true;
    /// Whether the owner's node must first read the catalog to its present end.
    const NEEDS_CATALOG: bool = false;
    /// Whether the response waits for the owner to mirror its floors to Kafka. A request that moves a floor back needs
    /// this, because a later owner would not lower the Kafka group's offset.
    const WAITS_FOR_MIRROR: bool = false;
    /// Whether its stream may have been deleted, so that the owner's node must not take it for a live one.
    const OUTLIVES_STREAM: bool = false;

    /// This is the part of the request that differs from one partition to the next.
    type Input: Serialize + DeserializeOwned + Clone + Send + Sync;
    type Response: Serialize + DeserializeOwned + Send;

    /// Says how fresh [`ShardContext::usage`] must be, if the request needs it at all.
    fn needs_usage(&self) -> Option<Freshness> {
        None
    }

    /// Handles the request for one partition. It must not block, since the whole shard waits for it.
    fn handle(&self, context: ShardContext<'_>, input: Self::Input) -> Result<Self::Response>;
}

/// This is what a [`ShardRequest`] works with, for one partition.
pub struct ShardContext<'a> {
    pub owner: &'a mut Owner,
    pub now: Millis,
    pub stream: &'a StreamInfo,
    pub partition: &'a PartitionId,
    /// The partition's bounds and size. They are all zero unless [`ShardRequest::needs_usage`] asks for them.
    pub usage: Result<Usage>,
}

impl ShardContext<'_> {
    pub fn key(&self) -> PartitionKey {
        PartitionKey::of(self.partition)
    }
}

/// Returns the inputs of a request that is the same for each of these partitions.
pub fn each(partitions: impl IntoIterator<Item = u32>) -> impl Iterator<Item = (u32, ())> {
    partitions.into_iter().map(|index| (index, ()))
}
