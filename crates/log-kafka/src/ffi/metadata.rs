//! Asks for metadata and for the list of all groups. librdkafka has only blocking calls for these, so each runs on a
//! thread that may block.

use std::ffi::{CString, c_char, c_int};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::time::Duration;

use rdkafka::bindings::{
    rd_kafka_group_list, rd_kafka_group_list_destroy, rd_kafka_metadata_destroy, rd_kafka_metadata_t, rd_kafka_t,
    rd_kafka_topic_destroy, rd_kafka_topic_new, rd_kafka_topic_t,
};

use super::Client;
use super::fault::{ClientResult, Code, Fault};
use super::handle::{Handle, Owned};
use super::strings::{from_c_string, to_c_string};

// These return plain numbers, because a broker can send a code that the bindings' enum lacks.
unsafe extern "C" {
    fn rd_kafka_metadata(
        client: *mut rd_kafka_t,
        all_topics: c_int,
        only: *mut rd_kafka_topic_t,
        found: *mut *const rd_kafka_metadata_t,
        timeout_ms: c_int,
    ) -> c_int;
    fn rd_kafka_list_groups(
        client: *mut rd_kafka_t,
        only: *const c_char,
        found: *mut *const rd_kafka_group_list,
        timeout_ms: c_int,
    ) -> c_int;
}

/// Names one group that [`Client::list_groups_of_any_kind`] has found.
pub struct ListedGroup {
    pub name: String,
    /// This is true if the group uses Kafka's classic group protocol. The call reports any other group, such as a share
    /// group, as dead.
    pub is_classic: bool,
}

impl Client {
    /// Makes the client learn again which brokers there are, and which of them lead the partitions of `topic`.
    ///
    /// Returns the names of the topics in the answer. If `topic` is `None`, those are all the cluster's topics.
    pub async fn refresh_metadata(&self, topic: Option<&str>, timeout: Duration) -> ClientResult<Vec<String>> {
        let handle = self.handle.clone();
        let answering_broker = self.answering_broker.clone();
        let topic = topic.map(to_c_string);
        blocking(move || fetch_metadata(&handle, topic, timeout, &answering_broker)).await
    }

    /// Lists all groups, including those that are not plain consumer groups, such as those of Kafka Streams.
    ///
    /// The list can lack the groups of a broker that fails.
    pub async fn list_groups_of_any_kind(&self, timeout: Duration) -> ClientResult<Vec<ListedGroup>> {
        let handle = self.handle.clone();
        blocking(move || fetch_groups(&handle, timeout)).await
    }
}

/// Does the blocking work of [`Client::refresh_metadata`], and notes in `answering_broker` which broker answered.
fn fetch_metadata(
    client: &Handle,
    topic: Option<CString>,
    timeout: Duration,
    answering_broker: &AtomicI32,
) -> ClientResult<Vec<String>> {
    // SAFETY: the client outlives the topic and the metadata, and the metadata is read before it is destroyed.
    unsafe {
        let only_topic = match topic {
            Some(name) => rd_kafka_topic_new(client.get(), name.as_ptr(), null_mut()),
            None => null_mut(),
        };
        let only_topic = Owned::new(only_topic, rd_kafka_topic_destroy);
        let all_topics = c_int::from(only_topic.ptr.is_null());
        let mut found: *const rd_kafka_metadata_t = null();
        let code =
            rd_kafka_metadata(client.get(), all_topics, only_topic.ptr, &mut found, timeout.as_millis() as c_int);
        Fault::check(code, null())?;

        let topics = (0..(*found).topic_cnt as usize).map(|index| (*found).topics.add(index));
        let names = topics.map(|topic| from_c_string((*topic).topic)).collect();
        answering_broker.store((*found).orig_broker_id, Relaxed);
        rd_kafka_metadata_destroy(found);
        Ok(names)
    }
}

/// Does the blocking work of [`Client::list_groups_of_any_kind`].
fn fetch_groups(client: &Handle, timeout: Duration) -> ClientResult<Vec<ListedGroup>> {
    // SAFETY: the client outlives the list, which is read before it is destroyed.
    unsafe {
        let mut found: *const rd_kafka_group_list = null();
        let code = rd_kafka_list_groups(client.get(), null(), &mut found, timeout.as_millis() as c_int);
        // A call that fails can still return part of the list, which must be destroyed too.
        let mut groups = Vec::new();
        if !found.is_null() {
            for index in 0..(*found).group_cnt as usize {
                let group = (*found).groups.add(index);
                let name = from_c_string((*group).group);
                let is_classic = from_c_string((*group).state) != "Dead";
                groups.push(ListedGroup { name, is_classic });
            }
            rd_kafka_group_list_destroy(found);
        }
        Fault::check(code, null())?;
        Ok(groups)
    }
}

/// Runs `call` on a thread that may block. Fails as if the client had been destroyed if the runtime shuts down first.
async fn blocking<T: Send + 'static>(call: impl FnOnce() -> ClientResult<T> + Send + 'static) -> ClientResult<T> {
    weirgate_tasks::spawn_blocking("call librdkafka", call)
        .await
        .unwrap_or(Err(Fault::of(Code::RD_KAFKA_RESP_ERR__DESTROY)))
}
