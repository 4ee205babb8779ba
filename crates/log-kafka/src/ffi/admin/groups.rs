//! Lists, describes and deletes Kafka's consumer groups, and reads and sets their committed offsets.
//!
//! A call about one group goes to the group's coordinator. Make it through `Coordinators::ask`, which times it out.

use std::time::Duration;

use rdkafka::bindings::rd_kafka_admin_op_t::*;
use rdkafka::bindings::*;

use super::offsets::{PartitionAnswer, PartitionOffset, check_answers, partition_list, read_answers};
use super::{Call, ResultsGetter, Right, TIMEOUT, copy_array};
use crate::ffi::Client;
use crate::ffi::fault::{ClientResult, Code, Fault};
use crate::ffi::handle::Owned;
use crate::ffi::queue::Event;
use crate::ffi::strings::{from_c_string, to_c_string};

/// A call to a group's coordinator gets this long, so that librdkafka never times it out. librdkafka can free such a
/// call twice once it has timed out: see `coordinators`.
const COORDINATOR_TIMEOUT: Duration = Duration::from_secs(3600);

/// Describes a consumer group. The default value stands for a group that does not exist.
#[derive(Default)]
pub struct GroupDescription {
    pub member_count: usize,
    /// The group's members are reading these partitions.
    pub assigned: Vec<AssignedPartition>,
    /// The ACLs give this client these rights on the group.
    pub rights: Vec<Right>,
}

pub struct AssignedPartition {
    pub topic: String,
    pub partition: u32,
}

/// Reads the answer to a call about one group. Fails if the group as a whole has an error, and otherwise returns the
/// answer for each partition that the call named.
///
/// # Safety
/// `get` must be for this kind of event.
unsafe fn read_group_result(
    event: &Event,
    get: ResultsGetter<rd_kafka_group_result_t>,
) -> ClientResult<Vec<PartitionAnswer>> {
    // SAFETY: the caller promises that `get` is for this kind of event, and the result lives as long as the event.
    unsafe {
        let Some(group) = event.results(get).pop() else { return Ok(Vec::new()) };
        Fault::check_error(rd_kafka_group_result_error(group))?;
        Ok(read_answers(rd_kafka_group_result_partitions(group)))
    }
}

/// Copies librdkafka's description of a group, or fails with the error in it.
///
/// # Safety
/// `group` must be live.
unsafe fn read_description(group: *const rd_kafka_ConsumerGroupDescription_t) -> ClientResult<GroupDescription> {
    // SAFETY: the caller promises that the description is live, and it owns its members and their assignments.
    unsafe {
        Fault::check_error(rd_kafka_ConsumerGroupDescription_error(group))?;
        let rights = copy_array(|len| rd_kafka_ConsumerGroupDescription_authorized_operations(group, len));
        let member_count = rd_kafka_ConsumerGroupDescription_member_count(group);
        let mut assigned = Vec::new();
        for index in 0..member_count {
            let member = rd_kafka_ConsumerGroupDescription_member(group, index);
            let partitions = rd_kafka_MemberAssignment_partitions(rd_kafka_MemberDescription_assignment(member));
            for PartitionAnswer { topic, partition, .. } in read_answers(partitions) {
                assigned.push(AssignedPartition { topic, partition });
            }
        }
        Ok(GroupDescription { member_count, assigned, rights })
    }
}

impl Client {
    /// Returns the names of the plain consumer groups. Every broker is asked, and the call fails if any of them does.
    pub async fn list_consumer_groups(&self) -> ClientResult<Vec<String>> {
        // SAFETY: the call's arguments are live.
        let send = |call: Call| unsafe { rd_kafka_ListConsumerGroups(call.client, call.options, call.queue) };
        let event = self.call(RD_KAFKA_ADMIN_OP_LISTCONSUMERGROUPS, TIMEOUT, send).await?;
        // SAFETY: the event is live, and answers this kind of call.
        unsafe {
            for error in event.results(rd_kafka_ListConsumerGroups_result_errors) {
                Fault::check_error(error)?;
            }
            let groups = event.results(rd_kafka_ListConsumerGroups_result_valid).into_iter();
            Ok(groups.map(|group| from_c_string(rd_kafka_ConsumerGroupListing_group_id(group))).collect())
        }
    }

    pub async fn describe_group(&self, group: &str) -> ClientResult<GroupDescription> {
        // SAFETY: the call's arguments are live, and the name outlives the call, which copies it.
        let send = |call: Call| unsafe {
            call.include_rights();
            let name = to_c_string(group);
            let mut names = [name.as_ptr()];
            rd_kafka_DescribeConsumerGroups(call.client, names.as_mut_ptr(), 1, call.options, call.queue);
        };
        let event = self.call(RD_KAFKA_ADMIN_OP_DESCRIBECONSUMERGROUPS, COORDINATOR_TIMEOUT, send).await?;
        // SAFETY: the event is live, and answers this kind of call.
        unsafe {
            let found = event.results(rd_kafka_DescribeConsumerGroups_result_groups).pop();
            let found = found.ok_or_else(|| Fault::of(Code::RD_KAFKA_RESP_ERR_GROUP_ID_NOT_FOUND))?;
            read_description(found)
        }
    }

    /// Returns a group's committed offset in each of `partitions`. The offset is negative where the group has none.
    pub async fn group_offsets(
        &self,
        group: &str,
        partitions: &[PartitionOffset<'_>],
    ) -> ClientResult<Vec<PartitionAnswer>> {
        // SAFETY: the call's arguments are live, and the request outlives the call, which copies it.
        let send = |call: Call| unsafe {
            let name = to_c_string(group);
            let list = partition_list(partitions);
            let request = rd_kafka_ListConsumerGroupOffsets_new(name.as_ptr(), list.ptr);
            let mut request = Owned::new(request, rd_kafka_ListConsumerGroupOffsets_destroy);
            rd_kafka_ListConsumerGroupOffsets(call.client, &mut request.ptr, 1, call.options, call.queue);
        };
        let event = self.call(RD_KAFKA_ADMIN_OP_LISTCONSUMERGROUPOFFSETS, COORDINATOR_TIMEOUT, send).await?;
        // SAFETY: the event answers this kind of call.
        unsafe { read_group_result(&event, rd_kafka_ListConsumerGroupOffsets_result_groups) }
    }

    /// Commits `offsets` for a group. Fails if any partition's offset is refused.
    pub async fn set_group_offsets(&self, group: &str, offsets: &[PartitionOffset<'_>]) -> ClientResult<()> {
        // SAFETY: the call's arguments are live, and the request outlives the call, which copies it.
        let send = |call: Call| unsafe {
            let name = to_c_string(group);
            let list = partition_list(offsets);
            let request = rd_kafka_AlterConsumerGroupOffsets_new(name.as_ptr(), list.ptr);
            let mut request = Owned::new(request, rd_kafka_AlterConsumerGroupOffsets_destroy);
            rd_kafka_AlterConsumerGroupOffsets(call.client, &mut request.ptr, 1, call.options, call.queue);
        };
        let event = self.call(RD_KAFKA_ADMIN_OP_ALTERCONSUMERGROUPOFFSETS, COORDINATOR_TIMEOUT, send).await?;
        // SAFETY: the event answers this kind of call.
        let answers = unsafe { read_group_result(&event, rd_kafka_AlterConsumerGroupOffsets_result_groups) }?;
        check_answers(answers)
    }

    pub async fn delete_group(&self, group: &str) -> ClientResult<()> {
        // SAFETY: the call's arguments are live, and the request outlives the call, which copies it.
        let send = |call: Call| unsafe {
            let name = to_c_string(group);
            let mut request = Owned::new(rd_kafka_DeleteGroup_new(name.as_ptr()), rd_kafka_DeleteGroup_destroy);
            rd_kafka_DeleteGroups(call.client, &mut request.ptr, 1, call.options, call.queue);
        };
        let event = self.call(RD_KAFKA_ADMIN_OP_DELETEGROUPS, COORDINATOR_TIMEOUT, send).await?;
        // SAFETY: the event answers this kind of call.
        let result = unsafe { read_group_result(&event, rd_kafka_DeleteGroups_result_groups) };
        result.map(drop)
    }
}
