//! Describes, creates, changes and deletes topics.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rdkafka::bindings::rd_kafka_admin_op_t::*;
use rdkafka::bindings::*;

use super::{Call, REASON_BYTES, ResultsGetter, Right, copy_array, discard_error};
use crate::ffi::fault::{ClientResult, Fault};
use crate::ffi::handle::Owned;
use crate::ffi::queue::Event;
use crate::ffi::strings::{from_c_string, to_c_string};
use crate::ffi::{Client, NO_BROKER};

// These return plain numbers, because a broker can send a code that the bindings' enum lacks.
unsafe extern "C" {
    fn rd_kafka_topic_result_error(result: *const rd_kafka_topic_result_t) -> c_int;
    fn rd_kafka_ConfigResource_error(resource: *const rd_kafka_ConfigResource_t) -> c_int;
}

/// librdkafka would return null for a request with more partitions than this.
const MAX_PARTITIONS: u32 = 100_000;
/// A new topic is never given more replicas than this.
const MAX_REPLICAS: u32 = 9;

/// Holds what Kafka says of a topic, apart from its settings.
#[derive(Clone, Debug)]
pub struct TopicMetadata {
    /// Kafka's id for the topic is 0 if the brokers are too old to give topics ids.
    pub id: u128,
    /// This has the broker that leads each partition, in order, or [`NO_BROKER`] where a partition has no leader.
    pub leaders: Vec<i32>,
    /// Every partition has at least this many replicas.
    pub fewest_replicas: usize,
    /// The ACLs give this client these rights on the topic.
    pub rights: Vec<Right>,
}

/// Says whether a topic is really to be created.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CreateMode {
    Create,
    /// Kafka only checks that it would accept the request.
    ValidateOnly,
}

/// Copies librdkafka's description of a topic, or fails with the error in it.
///
/// # Safety
/// `topic` must be live.
unsafe fn read_metadata(topic: *const rd_kafka_TopicDescription_t) -> ClientResult<TopicMetadata> {
    // SAFETY: the caller promises that the description is live, and it owns its id, its partitions and their nodes.
    unsafe {
        Fault::check_error(rd_kafka_TopicDescription_error(topic))?;
        let uuid = rd_kafka_TopicDescription_topic_id(topic);
        let high_bits = u128::from(rd_kafka_Uuid_most_significant_bits(uuid) as u64);
        let low_bits = u128::from(rd_kafka_Uuid_least_significant_bits(uuid) as u64);
        let id = (high_bits << 64) | low_bits;

        let partitions = copy_array(|len| rd_kafka_TopicDescription_partitions(topic, len).cast_const());
        let mut leader_by_index = BTreeMap::new();
        let mut replica_counts = Vec::new();
        for partition in partitions {
            let leader = rd_kafka_TopicPartitionInfo_leader(partition);
            let leader_id = if leader.is_null() { NO_BROKER } else { rd_kafka_Node_id(leader) };
            leader_by_index.insert(rd_kafka_TopicPartitionInfo_partition(partition), leader_id);
            let replicas = copy_array(|len| rd_kafka_TopicPartitionInfo_replicas(partition, len).cast_const());
            replica_counts.push(replicas.len());
        }
        Ok(TopicMetadata {
            id,
            leaders: leader_by_index.into_values().collect(),
            fewest_replicas: replica_counts.into_iter().min().unwrap_or(0),
            rights: copy_array(|len| rd_kafka_TopicDescription_authorized_operations(topic, len)),
        })
    }
}

/// Makes the object that names a topic in a call about settings.
fn topic_resource(name: &str) -> Owned<rd_kafka_ConfigResource_t> {
    let name = to_c_string(name);
    // SAFETY: the call copies the name. It returns null for an empty name, which callers do not pass.
    let topic = unsafe { rd_kafka_ConfigResource_new(rd_kafka_ResourceType_t::RD_KAFKA_RESOURCE_TOPIC, name.as_ptr()) };
    Owned::new(topic, rd_kafka_ConfigResource_destroy)
}

/// Fails if one topic's part of the answer to a call about settings has an error.
///
/// # Safety
/// `topic` must be live.
unsafe fn check_resource(topic: *const rd_kafka_ConfigResource_t) -> ClientResult<()> {
    // SAFETY: the caller promises that the resource is live.
    unsafe { Fault::check(rd_kafka_ConfigResource_error(topic), rd_kafka_ConfigResource_error_string(topic)) }
}

/// Copies one topic's settings, or fails with the error that came in their place.
///
/// # Safety
/// `topic` must be live.
unsafe fn read_settings(topic: *const rd_kafka_ConfigResource_t) -> ClientResult<BTreeMap<String, String>> {
    // SAFETY: the caller promises that the resource is live, and it owns its entries.
    unsafe {
        check_resource(topic)?;
        let mut settings = BTreeMap::new();
        let entries = copy_array(|len| rd_kafka_ConfigResource_configs(topic, len).cast_const());
        for entry in entries {
            let name = from_c_string(rd_kafka_ConfigEntry_name(entry));
            let value = from_c_string(rd_kafka_ConfigEntry_value(entry));
            settings.insert(name, value);
        }
        Ok(settings)
    }
}

/// Fails if the result for any topic in `event` has an error.
///
/// # Safety
/// `get` must be for this kind of event.
unsafe fn check_topic_results(event: &Event, get: ResultsGetter<rd_kafka_topic_result_t>) -> ClientResult<()> {
    // SAFETY: the caller promises that `get` is for this kind of event, and the results live as long as the event.
    unsafe {
        for result in event.results(get) {
            Fault::check(rd_kafka_topic_result_error(result), rd_kafka_topic_result_error_string(result))?;
        }
    }
    Ok(())
}

impl Client {
    /// Finds a broker that answers, unless one is known already, by asking for the metadata of the first of `topics`.
    async fn find_answering_broker(&self, topics: &[&str], timeout: Duration) -> ClientResult<()> {
        let Some(&topic) = topics.first() else { return Ok(()) };
        if self.answering_broker.load(Relaxed) < 0 {
            self.refresh_metadata(Some(topic), timeout).await?;
        }
        Ok(())
    }

    /// Returns the metadata of each named topic, or that topic's own fault, by name.
    pub async fn describe_topics(
        &self,
        names: &[&str],
        timeout: Duration,
    ) -> ClientResult<BTreeMap<String, ClientResult<TopicMetadata>>> {
        self.find_answering_broker(names, timeout).await?;
        // SAFETY: the call's arguments are live, and the names and the request outlive the call, which copies them.
        let send = |call: Call| unsafe {
            call.include_rights();
            let names = Vec::from_iter(names.iter().map(|name| to_c_string(name)));
            let mut pointers = Vec::from_iter(names.iter().map(|name| name.as_ptr()));
            let request = rd_kafka_TopicCollection_of_topic_names(pointers.as_mut_ptr(), pointers.len());
            let request = Owned::new(request, rd_kafka_TopicCollection_destroy);
            rd_kafka_DescribeTopics(call.client, request.ptr, call.options, call.queue);
        };
        let event = self.call(RD_KAFKA_ADMIN_OP_DESCRIBETOPICS, timeout, send).await?;
        // SAFETY: the event is live, and answers this kind of call.
        unsafe {
            let topics = event.results(rd_kafka_DescribeTopics_result_topics).into_iter();
            Ok(topics
                .map(|topic| (from_c_string(rd_kafka_TopicDescription_name(topic)), read_metadata(topic)))
                .collect())
        }
    }

    /// Returns the settings of each named topic, or that topic's own fault, by name.
    pub async fn topic_settings(
        &self,
        names: &[&str],
        timeout: Duration,
    ) -> ClientResult<BTreeMap<String, ClientResult<BTreeMap<String, String>>>> {
        self.find_answering_broker(names, timeout).await?;
        // SAFETY: the call's arguments are live, and the resources outlive the call, which copies them.
        let send = |call: Call| unsafe {
            let topics = Vec::from_iter(names.iter().map(|name| topic_resource(name)));
            let mut pointers = Vec::from_iter(topics.iter().map(|topic| topic.ptr));
            rd_kafka_DescribeConfigs(call.client, pointers.as_mut_ptr(), pointers.len(), call.options, call.queue);
        };
        let event = self.call(RD_KAFKA_ADMIN_OP_DESCRIBECONFIGS, timeout, send).await?;
        // SAFETY: the event is live, and answers this kind of call.
        unsafe {
            let topics = event.results(rd_kafka_DescribeConfigs_result_resources).into_iter();
            Ok(topics.map(|topic| (from_c_string(rd_kafka_ConfigResource_name(topic)), read_settings(topic))).collect())
        }
    }

    /// Sets some of a topic's settings, and leaves the others as they are.
    pub async fn set_topic_settings(&self, name: &str, settings: &[(&str, String)]) -> ClientResult<()> {
        // SAFETY: the call's arguments are live, and each string and the resource outlive the calls that copy them.
        let send = |call: Call| unsafe {
            let mut topic = topic_resource(name);
            for (setting, value) in settings {
                let setting = to_c_string(setting);
                let value = to_c_string(value);
                let operation = rd_kafka_AlterConfigOpType_t::RD_KAFKA_ALTER_CONFIG_OP_TYPE_SET;
                let error = rd_kafka_ConfigResource_add_incremental_config(
                    topic.ptr,
                    setting.as_ptr(),
                    operation,
                    value.as_ptr(),
                );
                discard_error(error);
            }
            rd_kafka_IncrementalAlterConfigs(call.client, &mut topic.ptr, 1, call.options, call.queue);
        };
        let event = self.call_to_change(name, RD_KAFKA_ADMIN_OP_INCREMENTALALTERCONFIGS, send).await?;
        // SAFETY: the event is live, and answers this kind of call.
        unsafe {
            for topic in event.results(rd_kafka_IncrementalAlterConfigs_result_resources) {
                check_resource(topic)?;
            }
        }
        Ok(())
    }

    pub async fn create_topic(
        &self,
        name: &str,
        partitions: u32,
        replicas: u32,
        settings: &[(&str, String)],
        mode: CreateMode,
    ) -> ClientResult<()> {
        let partitions = partitions.clamp(1, MAX_PARTITIONS) as i32;
        let replicas = replicas.clamp(1, MAX_REPLICAS) as i32;
        let validate_only = c_int::from(mode == CreateMode::ValidateOnly);
        // SAFETY: the call's arguments are live, `why` has the length given, and each string and the request outlive
        // the calls that copy them.
        let send = |call: Call| unsafe {
            let name = to_c_string(name);
            let mut why = [0; REASON_BYTES];
            let request = rd_kafka_NewTopic_new(name.as_ptr(), partitions, replicas, why.as_mut_ptr(), why.len());
            let mut request = Owned::new(request, rd_kafka_NewTopic_destroy);
            for (setting, value) in settings {
                let setting = to_c_string(setting);
                let value = to_c_string(value);
                rd_kafka_NewTopic_set_config(request.ptr, setting.as_ptr(), value.as_ptr());
            }
            rd_kafka_AdminOptions_set_validate_only(call.options, validate_only, why.as_mut_ptr(), why.len());
            rd_kafka_CreateTopics(call.client, &mut request.ptr, 1, call.options, call.queue);
        };
        let event = self.call_to_change(name, RD_KAFKA_ADMIN_OP_CREATETOPICS, send).await?;
        // SAFETY: the event answers this kind of call.
        unsafe { check_topic_results(&event, rd_kafka_CreateTopics_result_topics) }
    }

    /// Adds partitions to a topic, so that it has `partitions` in all.
    pub async fn grow_topic(&self, name: &str, partitions: u32) -> ClientResult<()> {
        let partitions = partitions.clamp(1, MAX_PARTITIONS) as usize;
        // SAFETY: the call's arguments are live, and the request outlives the call, which copies it.
        let send = |call: Call| unsafe {
            let name = to_c_string(name);
            let request = rd_kafka_NewPartitions_new(name.as_ptr(), partitions, null_mut(), 0);
            let mut request = Owned::new(request, rd_kafka_NewPartitions_destroy);
            rd_kafka_CreatePartitions(call.client, &mut request.ptr, 1, call.options, call.queue);
        };
        let event = self.call_to_change(name, RD_KAFKA_ADMIN_OP_CREATEPARTITIONS, send).await?;
        // SAFETY: the event answers this kind of call.
        unsafe { check_topic_results(&event, rd_kafka_CreatePartitions_result_topics) }
    }

    pub async fn delete_topic(&self, name: &str) -> ClientResult<()> {
        // SAFETY: the call's arguments are live, and the request outlives the call, which copies it.
        let send = |call: Call| unsafe {
            let name = to_c_string(name);
            let mut request = Owned::new(rd_kafka_DeleteTopic_new(name.as_ptr()), rd_kafka_DeleteTopic_destroy);
            rd_kafka_DeleteTopics(call.client, &mut request.ptr, 1, call.options, call.queue);
        };
        let event = self.call_to_change(name, RD_KAFKA_ADMIN_OP_DELETETOPICS, send).await?;
        // SAFETY: the event answers this kind of call.
        unsafe { check_topic_results(&event, rd_kafka_DeleteTopics_result_topics) }
    }
}
