//! Kafka's admin calls. librdkafka copies a request before it returns, and a result lives as long as its event.

use std::collections::BTreeMap;
use std::ptr::{null, null_mut};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rdkafka::bindings::rd_kafka_admin_op_t::*;
use rdkafka::bindings::*;

use super::{Client, Code, Event, Fault, Outcome, Owned, Queue, c_text, number, text};
use super::{rd_kafka_ConfigResource_error, rd_kafka_topic_result_error};

const TIMEOUT: Duration = Duration::from_secs(10);
/// For calls to a group's coordinator, which librdkafka must never time out: see `coordinators`.
const LONGEST: Duration = Duration::from_secs(3600);

pub use rdkafka::bindings::rd_kafka_AclOperation_t as Right;

#[derive(Clone, Debug)]
pub struct Topic {
    pub id: u128,
    /// For each partition; -1 if it has none.
    pub leaders: Vec<i32>,
    /// The fewest that any partition has.
    pub replicas: usize,
    pub rights: Vec<Right>,
}

#[derive(Default)]
pub struct Group {
    pub members: usize,
    /// The topics and partitions that its members are reading.
    pub assigned: Vec<(String, u32)>,
    pub rights: Vec<Right>,
}

/// A topic, a partition, and an offset or what stands for one.
pub type Entry<'a> = (&'a str, u32, i64);
type Offsets = Vec<(String, u32, Outcome<i64>)>;

/// The client, the options and the queue that a call is made with.
struct Call(*mut rd_kafka_t, *mut rd_kafka_AdminOptions_t, *mut rd_kafka_queue_t);

/// # Safety
/// `get` must give an array, and its length through its argument.
unsafe fn array<T: Copy>(get: impl FnOnce(*mut usize) -> *const T) -> Vec<T> {
    let mut len = 0;
    let start = get(&mut len);
    // SAFETY: as the caller promises.
    if start.is_null() { Vec::new() } else { unsafe { std::slice::from_raw_parts(start, len) }.to_vec() }
}

fn partition_list(entries: &[Entry<'_>]) -> Owned<rd_kafka_topic_partition_list_t> {
    // SAFETY: the list copies each name, and gives the element that it added.
    unsafe {
        let list =
            Owned(rd_kafka_topic_partition_list_new(entries.len() as i32), rd_kafka_topic_partition_list_destroy);
        for (topic, partition, offset) in entries {
            (*rd_kafka_topic_partition_list_add(list.0, c_text(topic).as_ptr(), *partition as i32)).offset = *offset;
        }
        list
    }
}

/// # Safety
/// `element` must be live.
unsafe fn offset_of(element: *const rd_kafka_topic_partition_t) -> (String, u32, Outcome<i64>) {
    // SAFETY: as the caller promises.
    unsafe {
        (
            text((*element).topic),
            (*element).partition as u32,
            Fault::check(number(&raw const (*element).err), null()).map(|()| (*element).offset),
        )
    }
}

/// # Safety
/// `list` must be null or live.
unsafe fn offsets_in(list: *const rd_kafka_topic_partition_list_t) -> Offsets {
    // SAFETY: as the caller promises.
    unsafe {
        (0..list.as_ref().map_or(0, |list| list.cnt as usize))
            .map(|index| offset_of((*list).elems.add(index)))
            .collect()
    }
}

type Results<T> = unsafe extern "C" fn(*const rd_kafka_event_t, *mut usize) -> *mut *const T;

impl Event {
    /// # Safety
    /// `get` must be for this kind of event.
    unsafe fn results<T>(&self, get: Results<T>) -> Vec<*const T> {
        // SAFETY: as the caller promises.
        unsafe { array(|len| get(self.raw.0, len).cast_const()) }
    }

    /// # Safety
    /// As for [`Self::results`].
    unsafe fn topic_outcome(&self, get: Results<rd_kafka_topic_result_t>) -> Outcome<()> {
        // SAFETY: as the caller promises.
        unsafe {
            self.results(get).into_iter().try_for_each(|one| {
                Fault::check(rd_kafka_topic_result_error(one), rd_kafka_topic_result_error_string(one))
            })
        }
    }

    /// # Safety
    /// As for [`Self::results`].
    unsafe fn group_offsets(&self, get: Results<rd_kafka_group_result_t>) -> Outcome<Offsets> {
        // SAFETY: as the caller promises.
        unsafe {
            let Some(group) = self.results(get).pop() else { return Ok(Vec::new()) };
            Fault::check_error(rd_kafka_group_result_error(group))
                .map(|()| offsets_in(rd_kafka_group_result_partitions(group)))
        }
    }
}

impl Call {
    /// Sets an option that cannot be refused.
    fn with(self, set: impl FnOnce(*mut rd_kafka_AdminOptions_t) -> *mut rd_kafka_error_t) -> Self {
        drop(Owned(set(self.1), rd_kafka_error_destroy));
        self
    }

    fn with_rights(self) -> Self {
        // SAFETY: the options are live.
        self.with(|options| unsafe { rd_kafka_AdminOptions_set_include_authorized_operations(options, 1) })
    }
}

// In each call below, the first block builds a request that outlives the call, and the second reads that kind of result.
#[allow(clippy::undocumented_unsafe_blocks, reason = "all are safe for the one reason above")]
impl Client {
    async fn call(&self, kind: rd_kafka_admin_op_t, timeout: Duration, send: impl FnOnce(Call)) -> Outcome<Event> {
        // librdkafka would send these to the broker that it last heard called the controller, even once that has died.
        let is_for_any_broker = matches!(
            kind,
            RD_KAFKA_ADMIN_OP_DESCRIBECLUSTER | RD_KAFKA_ADMIN_OP_DESCRIBETOPICS | RD_KAFKA_ADMIN_OP_DESCRIBECONFIGS
        );
        let queue = unsafe {
            let (client, mut why) = (self.handle.get(), [0; 128]);
            let options = Owned(rd_kafka_AdminOptions_new(client, kind), rd_kafka_AdminOptions_destroy);
            rd_kafka_AdminOptions_set_request_timeout(
                options.0,
                timeout.as_millis() as i32,
                why.as_mut_ptr(),
                why.len(),
            );
            if is_for_any_broker && let broker @ 0.. = self.answering.load(Relaxed) {
                rd_kafka_AdminOptions_set_broker(options.0, broker, why.as_mut_ptr(), why.len());
            }
            let queue = Queue::new(&self.handle, rd_kafka_queue_new(client));
            send(Call(client, options.0, queue.raw.0));
            queue
        };
        let event = queue.event().await;
        event.outcome().map(|()| event).inspect_err(|_| self.answering.store(-1, Relaxed))
    }

    async fn find_a_broker(&self, topics: &[&str], timeout: Duration) -> Outcome<()> {
        match topics.first() {
            Some(topic) if self.answering.load(Relaxed) < 0 => self.refresh(Some(topic), timeout).await.map(drop),
            _ => Ok(()),
        }
    }

    /// For a call that only the controller, or a leader, can take.
    async fn change(&self, topic: &str, kind: rd_kafka_admin_op_t, send: impl FnOnce(Call)) -> Outcome<Event> {
        self.refresh(Some(topic), TIMEOUT).await?;
        self.call(kind, 3 * TIMEOUT, send).await
    }

    /// The number of brokers, and the rights on the cluster.
    pub async fn describe_cluster(&self) -> Outcome<(usize, Vec<Right>)> {
        let event = self.call(RD_KAFKA_ADMIN_OP_DESCRIBECLUSTER, TIMEOUT, |call| unsafe {
            let Call(client, options, queue) = call.with_rights();
            rd_kafka_DescribeCluster(client, options, queue);
        });
        let event = event.await?;
        unsafe {
            let rights = array(|len| rd_kafka_DescribeCluster_result_authorized_operations(event.raw.0, len));
            Ok((event.results(rd_kafka_DescribeCluster_result_nodes).len(), rights))
        }
    }

    pub async fn describe_topics(
        &self,
        names: &[&str],
        timeout: Duration,
    ) -> Outcome<BTreeMap<String, Outcome<Topic>>> {
        self.find_a_broker(names, timeout).await?;
        let event = self.call(RD_KAFKA_ADMIN_OP_DESCRIBETOPICS, timeout, |call| unsafe {
            let (Call(client, options, queue), names) =
                (call.with_rights(), Vec::from_iter(names.iter().map(|name| c_text(name))));
            let mut pointers: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
            let topics = rd_kafka_TopicCollection_of_topic_names(pointers.as_mut_ptr(), pointers.len());
            rd_kafka_DescribeTopics(client, Owned(topics, rd_kafka_TopicCollection_destroy).0, options, queue);
        });
        let event = event.await?;
        let describe = |topic| unsafe {
            Fault::check_error(rd_kafka_TopicDescription_error(topic))?;
            let (id, partitions) = (
                rd_kafka_TopicDescription_topic_id(topic),
                array(|len| rd_kafka_TopicDescription_partitions(topic, len).cast_const()),
            );
            let [high, low] = [rd_kafka_Uuid_most_significant_bits(id), rd_kafka_Uuid_least_significant_bits(id)]
                .map(|half| u128::from(half as u64));
            let leader = |partition| {
                rd_kafka_TopicPartitionInfo_leader(partition).as_ref().map_or(-1, |node| rd_kafka_Node_id(node))
            };
            let replicas_of = |one| array(|len| rd_kafka_TopicPartitionInfo_replicas(one, len).cast_const()).len();
            let replicas = partitions.iter().copied().map(replicas_of).min().unwrap_or(0);
            let leaders: BTreeMap<_, _> =
                partitions.into_iter().map(|one| (rd_kafka_TopicPartitionInfo_partition(one), leader(one))).collect();
            let rights = array(|len| rd_kafka_TopicDescription_authorized_operations(topic, len));
            Ok(Topic { id: high << 64 | low, leaders: leaders.into_values().collect(), replicas, rights })
        };
        let topics = unsafe { event.results(rd_kafka_DescribeTopics_result_topics) };
        Ok(topics
            .into_iter()
            .map(|topic| (unsafe { text(rd_kafka_TopicDescription_name(topic)) }, describe(topic)))
            .collect())
    }

    pub async fn topic_settings(
        &self,
        names: &[&str],
        timeout: Duration,
    ) -> Outcome<BTreeMap<String, Outcome<BTreeMap<String, String>>>> {
        self.find_a_broker(names, timeout).await?;
        let event = self.call(RD_KAFKA_ADMIN_OP_DESCRIBECONFIGS, timeout, |Call(client, options, queue)| unsafe {
            let topics: Vec<_> = names.iter().map(|name| topic_resource(name)).collect();
            rd_kafka_DescribeConfigs(
                client,
                Vec::from_iter(topics.iter().map(|topic| topic.0)).as_mut_ptr(),
                topics.len(),
                options,
                queue,
            );
        });
        let event = event.await?;
        let settings = |topic| unsafe {
            Fault::check(rd_kafka_ConfigResource_error(topic), rd_kafka_ConfigResource_error_string(topic))?;
            let entries = array(|len| rd_kafka_ConfigResource_configs(topic, len).cast_const()).into_iter();
            Ok(entries
                .map(|entry| (text(rd_kafka_ConfigEntry_name(entry)), text(rd_kafka_ConfigEntry_value(entry))))
                .collect())
        };
        let topics = unsafe { event.results(rd_kafka_DescribeConfigs_result_resources) };
        Ok(topics
            .into_iter()
            .map(|topic| (unsafe { text(rd_kafka_ConfigResource_name(topic)) }, settings(topic)))
            .collect())
    }

    pub async fn set_topic_settings(&self, name: &str, settings: &[(&str, String)]) -> Outcome<()> {
        let event =
            self.change(name, RD_KAFKA_ADMIN_OP_INCREMENTALALTERCONFIGS, |Call(client, options, queue)| unsafe {
                let (mut topic, set) =
                    (topic_resource(name), rd_kafka_AlterConfigOpType_t::RD_KAFKA_ALTER_CONFIG_OP_TYPE_SET);
                for (name, value) in settings {
                    let error = rd_kafka_ConfigResource_add_incremental_config(
                        topic.0,
                        c_text(name).as_ptr(),
                        set,
                        c_text(value).as_ptr(),
                    );
                    drop(Owned(error, rd_kafka_error_destroy));
                }
                rd_kafka_IncrementalAlterConfigs(client, &mut topic.0, 1, options, queue);
            });
        let event = event.await?;
        let check = |topic| unsafe {
            Fault::check(rd_kafka_ConfigResource_error(topic), rd_kafka_ConfigResource_error_string(topic))
        };
        unsafe { event.results(rd_kafka_IncrementalAlterConfigs_result_resources) }.into_iter().try_for_each(check)
    }

    pub async fn create_topic(
        &self,
        name: &str,
        [partitions, replicas]: [u32; 2],
        settings: &[(&str, String)],
        only_check: bool,
    ) -> Outcome<()> {
        let event = self.change(name, RD_KAFKA_ADMIN_OP_CREATETOPICS, |Call(client, options, queue)| unsafe {
            let (partitions, replicas, mut why) =
                (partitions.clamp(1, 100_000) as i32, replicas.clamp(1, 9) as i32, [0; 128]);
            let topic = rd_kafka_NewTopic_new(c_text(name).as_ptr(), partitions, replicas, why.as_mut_ptr(), why.len());
            let mut topic = Owned(topic, rd_kafka_NewTopic_destroy);
            settings.iter().for_each(|(name, value)| {
                _ = rd_kafka_NewTopic_set_config(topic.0, c_text(name).as_ptr(), c_text(value).as_ptr())
            });
            rd_kafka_AdminOptions_set_validate_only(options, only_check.into(), why.as_mut_ptr(), why.len());
            rd_kafka_CreateTopics(client, &mut topic.0, 1, options, queue);
        });
        unsafe { event.await?.topic_outcome(rd_kafka_CreateTopics_result_topics) }
    }

    pub async fn grow_topic(&self, name: &str, partitions: u32) -> Outcome<()> {
        let event = self.change(name, RD_KAFKA_ADMIN_OP_CREATEPARTITIONS, |Call(client, options, queue)| unsafe {
            let growth =
                rd_kafka_NewPartitions_new(c_text(name).as_ptr(), partitions.clamp(1, 100_000) as usize, null_mut(), 0);
            rd_kafka_CreatePartitions(client, &mut Owned(growth, rd_kafka_NewPartitions_destroy).0, 1, options, queue);
        });
        unsafe { event.await?.topic_outcome(rd_kafka_CreatePartitions_result_topics) }
    }

    pub async fn delete_topic(&self, name: &str) -> Outcome<()> {
        let event = self.change(name, RD_KAFKA_ADMIN_OP_DELETETOPICS, |Call(client, options, queue)| unsafe {
            let mut topic = Owned(rd_kafka_DeleteTopic_new(c_text(name).as_ptr()), rd_kafka_DeleteTopic_destroy);
            rd_kafka_DeleteTopics(client, &mut topic.0, 1, options, queue);
        });
        unsafe { event.await?.topic_outcome(rd_kafka_DeleteTopics_result_topics) }
    }

    pub async fn delete_records(&self, before: Entry<'_>) -> Outcome<()> {
        let event = self.change(before.0, RD_KAFKA_ADMIN_OP_DELETERECORDS, |Call(client, options, queue)| unsafe {
            let mut records =
                Owned(rd_kafka_DeleteRecords_new(partition_list(&[before]).0), rd_kafka_DeleteRecords_destroy);
            rd_kafka_DeleteRecords(client, &mut records.0, 1, options, queue);
        });
        let event = event.await?;
        unsafe { offsets_in(rd_kafka_DeleteRecords_result_offsets(event.raw.0)) }
            .into_iter()
            .try_for_each(|(.., start)| start.map(drop))
    }

    /// Each entry has a timestamp, -1 for the end, or -2 for the start.
    pub async fn list_offsets(&self, entries: &[Entry<'_>], committed: bool, timeout: Duration) -> Outcome<Offsets> {
        use rd_kafka_IsolationLevel_t::*;
        let level =
            if committed { RD_KAFKA_ISOLATION_LEVEL_READ_COMMITTED } else { RD_KAFKA_ISOLATION_LEVEL_READ_UNCOMMITTED };
        let event = self.call(RD_KAFKA_ADMIN_OP_LISTOFFSETS, timeout, |call| unsafe {
            let Call(client, options, queue) =
                call.with(|options| rd_kafka_AdminOptions_set_isolation_level(options, level));
            rd_kafka_ListOffsets(client, partition_list(entries).0, options, queue);
        });
        let event = event.await?;
        let infos = unsafe { event.results(rd_kafka_ListOffsets_result_infos) };
        let answer = |info| match unsafe { offset_of(rd_kafka_ListOffsetsResultInfo_topic_partition(info)) } {
            // A partition whose leader did not answer is left with no offset, and with no error.
            (topic, index, Ok(..-1)) => (topic, index, Err(Fault::of(Code::RD_KAFKA_RESP_ERR__TIMED_OUT))),
            answer => answer,
        };
        Ok(infos.into_iter().map(answer).collect())
    }

    pub async fn list_groups(&self) -> Outcome<Vec<String>> {
        let send = |Call(client, options, queue)| unsafe { rd_kafka_ListConsumerGroups(client, options, queue) };
        let event = self.call(RD_KAFKA_ADMIN_OP_LISTCONSUMERGROUPS, TIMEOUT, send).await?;
        unsafe {
            event
                .results(rd_kafka_ListConsumerGroups_result_errors)
                .into_iter()
                .try_for_each(|error| Fault::check_error(error))?;
            let groups = event.results(rd_kafka_ListConsumerGroups_result_valid).into_iter();
            Ok(groups.map(|group| text(rd_kafka_ConsumerGroupListing_group_id(group))).collect())
        }
    }

    pub async fn describe_group(&self, group: &str) -> Outcome<Group> {
        let event = self.call(RD_KAFKA_ADMIN_OP_DESCRIBECONSUMERGROUPS, LONGEST, |call| unsafe {
            let (Call(client, options, queue), name) = (call.with_rights(), c_text(group));
            rd_kafka_DescribeConsumerGroups(client, &mut name.as_ptr(), 1, options, queue);
        });
        let event = event.await?;
        unsafe {
            let group = event.results(rd_kafka_DescribeConsumerGroups_result_groups).pop();
            let group = group.ok_or_else(|| Fault::of(Code::RD_KAFKA_RESP_ERR_GROUP_ID_NOT_FOUND))?;
            Fault::check_error(rd_kafka_ConsumerGroupDescription_error(group))?;
            let rights = array(|len| rd_kafka_ConsumerGroupDescription_authorized_operations(group, len));
            let members = rd_kafka_ConsumerGroupDescription_member_count(group);
            let assigned_to = |index| {
                let assignment =
                    rd_kafka_MemberDescription_assignment(rd_kafka_ConsumerGroupDescription_member(group, index));
                offsets_in(rd_kafka_MemberAssignment_partitions(assignment))
            };
            let assigned = (0..members).flat_map(assigned_to).map(|(topic, index, _)| (topic, index)).collect();
            Ok(Group { members, assigned, rights })
        }
    }

    /// An offset is negative where the group has none.
    pub async fn group_offsets(&self, group: &str, partitions: &[Entry<'_>]) -> Outcome<Offsets> {
        let event =
            self.call(RD_KAFKA_ADMIN_OP_LISTCONSUMERGROUPOFFSETS, LONGEST, |Call(client, options, queue)| unsafe {
                let request =
                    rd_kafka_ListConsumerGroupOffsets_new(c_text(group).as_ptr(), partition_list(partitions).0);
                let mut request = Owned(request, rd_kafka_ListConsumerGroupOffsets_destroy);
                rd_kafka_ListConsumerGroupOffsets(client, &mut request.0, 1, options, queue);
            });
        unsafe { event.await?.group_offsets(rd_kafka_ListConsumerGroupOffsets_result_groups) }
    }

    pub async fn set_group_offsets(&self, group: &str, offsets: &[Entry<'_>]) -> Outcome<()> {
        let event =
            self.call(RD_KAFKA_ADMIN_OP_ALTERCONSUMERGROUPOFFSETS, LONGEST, |Call(client, options, queue)| unsafe {
                let request = rd_kafka_AlterConsumerGroupOffsets_new(c_text(group).as_ptr(), partition_list(offsets).0);
                let mut request = Owned(request, rd_kafka_AlterConsumerGroupOffsets_destroy);
                rd_kafka_AlterConsumerGroupOffsets(client, &mut request.0, 1, options, queue);
            });
        let offsets = unsafe { event.await?.group_offsets(rd_kafka_AlterConsumerGroupOffsets_result_groups) }?;
        offsets.into_iter().try_for_each(|(.., offset)| offset.map(drop))
    }

    pub async fn delete_group(&self, group: &str) -> Outcome<()> {
        let event = self.call(RD_KAFKA_ADMIN_OP_DELETEGROUPS, LONGEST, |Call(client, options, queue)| unsafe {
            let mut request = Owned(rd_kafka_DeleteGroup_new(c_text(group).as_ptr()), rd_kafka_DeleteGroup_destroy);
            rd_kafka_DeleteGroups(client, &mut request.0, 1, options, queue);
        });
        unsafe { event.await?.group_offsets(rd_kafka_DeleteGroups_result_groups) }.map(drop)
    }
}

fn topic_resource(name: &str) -> Owned<rd_kafka_ConfigResource_t> {
    // SAFETY: it copies the name. It gives null for an empty one, which callers do not pass.
    let topic =
        unsafe { rd_kafka_ConfigResource_new(rd_kafka_ResourceType_t::RD_KAFKA_RESOURCE_TOPIC, c_text(name).as_ptr()) };
    Owned(topic, rd_kafka_ConfigResource_destroy)
}
