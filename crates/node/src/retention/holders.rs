//! Finds the consumers that hold a stream's truncation back from outside its shards: other programs' Kafka groups, and
//! groups whose dead letters the stream has.

use std::collections::{BTreeMap, BTreeSet};

use weirgate_api::{Consumer, ConsumerKind};
use weirgate_journal::FeatureLevel;
use weirgate_log::StreamInfo;

use super::Retention;
use super::requests::{EarliestConsumer, holder};
use crate::error::{Result, from_log};
use crate::shard::each;

/// This has the earliest consumer of each partition that has any.
pub type Holders = BTreeMap<u32, Consumer>;

fn keep_earlier(holders: &mut Holders, partition: u32, consumer: Consumer) {
    if holders.get(&partition).is_none_or(|known| consumer.position < known.position) {
        holders.insert(partition, consumer);
    }
}

impl Retention {
    /// Names the consumer that holds back each of a stream's partitions, as far as that can be found out now.
    ///
    /// A shard that is failing, or a right that is missing, leaves a holder out, so that the stream can still be shown.
    pub async fn holders(&self, stream: &StreamInfo) -> Vec<Option<Consumer>> {
        let in_shards = self.router.call_each(stream, EarliestConsumer, each(0..stream.layout.partitions)).await;
        let mut outside = Holders::new();
        if self.catalog.follows_interest(stream.id) {
            outside = self.earliest_kafka_groups(stream).await.unwrap_or_default();
        }
        let _ = self.add_needed_letters(stream, &mut outside).await;
        in_shards
            .into_iter()
            .map(|(index, in_shard)| holder(in_shard.unwrap_or_default(), outside.remove(&index)))
            .collect()
    }

    /// Finds the earliest of other programs' Kafka groups in each partition. It leaves out the mirrors of this
    /// cluster's own groups.
    pub(super) async fn earliest_kafka_groups(&self, stream: &StreamInfo) -> Result<Holders> {
        let mut earliest = Holders::new();
        let Some(kafka) = self.log.engine.shared() else { return Ok(earliest) };
        let own_groups = self.catalog.groups_where(|key, _| key.stream_id == stream.id);
        let mirrors: BTreeSet<_> =
            own_groups.iter().filter_map(|(key, def)| self.mirror.kafka_group_of(key, def)).collect();
        for (name, offsets) in kafka.all_offsets(stream).await.map_err(from_log)? {
            if mirrors.contains(&name) {
                continue;
            }
            for (partition, position) in offsets {
                let consumer = Consumer { kind: ConsumerKind::KafkaGroup.into(), name: name.clone(), position };
                keep_earlier(&mut earliest, partition, consumer);
            }
        }
        Ok(earliest)
    }

    /// Lowers each of `holders` to the first dead letter in its partition that a group still needs.
    pub(super) async fn add_needed_letters(&self, stream: &StreamInfo, holders: &mut Holders) -> Result<()> {
        if self.catalog.groups_with_letters_in(&stream.name).is_empty() {
            return Ok(());
        }
        self.cluster.require_level(FeatureLevel::SECOND, "truncating a stream of dead letters")?;
        let consumers = self.router.call(stream, EarliestConsumer, each(0..stream.layout.partitions)).await?;
        for (partition, consumer) in stream.partitions().zip(consumers) {
            let bounds = self.log.engine.bounds(&partition).await.map_err(from_log)?;
            let end = consumer.as_ref().map_or(bounds.end, |consumer| consumer.position.min(bounds.end));
            let letter = self.groups.first_needed_letter(&partition, bounds.start..end).await?;
            // The consumer may move on before the truncation, past letters that were not looked at. So the consumer
            // holds the truncation back at its present position too.
            if let Some(holder) = letter.or(consumer) {
                keep_earlier(holders, partition.index, holder);
            }
        }
        Ok(())
    }
}
