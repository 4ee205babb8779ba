//! Lists the offsets of partitions, and deletes their old records. It also converts the lists of partitions that these
//! calls and the calls about groups take and return.

use std::ptr::null;
use std::time::Duration;

use rdkafka::bindings::rd_kafka_admin_op_t::*;
use rdkafka::bindings::*;

use super::{Call, discard_error};
use crate::ffi::Client;
use crate::ffi::fault::{ClientResult, Code, Fault, read_code};
use crate::ffi::handle::Owned;
use crate::ffi::strings::{from_c_string, to_c_string};

/// Names one partition in a request, together with an offset.
#[derive(Clone, Copy)]
pub struct PartitionOffset<'a> {
    pub topic: &'a str,
    pub partition: u32,
    /// Depending on the call, this is an offset, a timestamp, or one of the constants of this type.
    pub offset: i64,
}

impl PartitionOffset<'_> {
    /// This value asks [`Client::list_offsets`] for a partition's start.
    pub const START: i64 = -2;
    /// This value asks [`Client::list_offsets`] for a partition's end.
    pub const END: i64 = -1;
    /// This is librdkafka's value for no offset, for a request that only names the partition.
    pub const UNSET: i64 = -1001;
}

/// Holds a call's answer for one partition. One partition can fail while the others succeed.
pub struct PartitionAnswer {
    pub topic: String,
    pub partition: u32,
    pub offset: ClientResult<i64>,
}

/// Says whether a partition's end includes the records that an open transaction holds back.
#[derive(Clone, Copy)]
pub enum Isolation {
    /// The end is where the first open transaction begins, if there is one.
    ReadCommitted,
    /// The end is that of all that is written.
    ReadUncommitted,
}

/// Copies `offsets` into a list of librdkafka's.
pub(super) fn partition_list(offsets: &[PartitionOffset<'_>]) -> Owned<rd_kafka_topic_partition_list_t> {
    // SAFETY: the list copies each name, and returns the element that it has added.
    unsafe {
        let list = rd_kafka_topic_partition_list_new(offsets.len() as i32);
        let list = Owned::new(list, rd_kafka_topic_partition_list_destroy);
        for wanted in offsets {
            let topic = to_c_string(wanted.topic);
            let element = rd_kafka_topic_partition_list_add(list.ptr, topic.as_ptr(), wanted.partition as i32);
            (*element).offset = wanted.offset;
        }
        list
    }
}

/// Copies one element of a list of partitions.
///
/// # Safety
/// `element` must be live.
unsafe fn read_answer(element: *const rd_kafka_topic_partition_t) -> PartitionAnswer {
    // SAFETY: the caller promises that the element is live.
    unsafe {
        PartitionAnswer {
            topic: from_c_string((*element).topic),
            partition: (*element).partition as u32,
            offset: Fault::check(read_code(&raw const (*element).err), null()).map(|()| (*element).offset),
        }
    }
}

/// Copies a list of partitions. A null pointer counts as an empty list.
///
/// # Safety
/// `list` must be null or live.
pub(super) unsafe fn read_answers(list: *const rd_kafka_topic_partition_list_t) -> Vec<PartitionAnswer> {
    // SAFETY: the caller promises that the list is null or live, and only elements that it counts are read.
    unsafe {
        let count = list.as_ref().map_or(0, |list| list.cnt as usize);
        (0..count).map(|index| read_answer((*list).elems.add(index))).collect()
    }
}

/// Fails with the fault of the first partition that has one.
pub(super) fn check_answers(answers: Vec<PartitionAnswer>) -> ClientResult<()> {
    for answer in answers {
        answer.offset?;
    }
    Ok(())
}

impl Client {
    /// Deletes a partition's records before the given offset.
    pub async fn delete_records(&self, before: PartitionOffset<'_>) -> ClientResult<()> {
        // SAFETY: the call's arguments are live, and the request outlives the call, which copies it.
        let send = |call: Call| unsafe {
            let list = partition_list(&[before]);
            let mut request = Owned::new(rd_kafka_DeleteRecords_new(list.ptr), rd_kafka_DeleteRecords_destroy);
            rd_kafka_DeleteRecords(call.client, &mut request.ptr, 1, call.options, call.queue);
        };
        let event = self.call_to_change(before.topic, RD_KAFKA_ADMIN_OP_DELETERECORDS, send).await?;
        // SAFETY: the event is live, and answers this kind of call.
        let new_starts = unsafe { read_answers(rd_kafka_DeleteRecords_result_offsets(event.raw.ptr)) };
        check_answers(new_starts)
    }

    /// Asks the partitions' leaders for one offset each. Each of `queries` holds a timestamp,
    /// [`PartitionOffset::START`] or [`PartitionOffset::END`].
    ///
    /// The answer to a timestamp is the offset of the first record that is at least that late, or -1 if there is none.
    pub async fn list_offsets(
        &self,
        queries: &[PartitionOffset<'_>],
        isolation: Isolation,
        timeout: Duration,
    ) -> ClientResult<Vec<PartitionAnswer>> {
        let level = match isolation {
            Isolation::ReadCommitted => rd_kafka_IsolationLevel_t::RD_KAFKA_ISOLATION_LEVEL_READ_COMMITTED,
            Isolation::ReadUncommitted => rd_kafka_IsolationLevel_t::RD_KAFKA_ISOLATION_LEVEL_READ_UNCOMMITTED,
        };
        // SAFETY: the call's arguments are live, and the list outlives the call, which copies it.
        let send = |call: Call| unsafe {
            discard_error(rd_kafka_AdminOptions_set_isolation_level(call.options, level));
            let list = partition_list(queries);
            rd_kafka_ListOffsets(call.client, list.ptr, call.options, call.queue);
        };
        let event = self.call(RD_KAFKA_ADMIN_OP_LISTOFFSETS, timeout, send).await?;
        // SAFETY: the event is live, and answers this kind of call.
        let results = unsafe { event.results(rd_kafka_ListOffsets_result_infos) };
        let mut answers = Vec::with_capacity(results.len());
        for result in results {
            // SAFETY: the result lives as long as the event.
            let mut answer = unsafe { read_answer(rd_kafka_ListOffsetsResultInfo_topic_partition(result)) };
            // If a partition's leader did not answer, librdkafka reports no error, and leaves an offset below -1.
            if matches!(answer.offset, Ok(..-1)) {
                answer.offset = Err(Fault::of(Code::RD_KAFKA_RESP_ERR__TIMED_OUT));
            }
            answers.push(answer);
        }
        Ok(answers)
    }
}
