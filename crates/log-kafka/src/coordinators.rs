//! Makes the calls that go to a consumer group's coordinator. They have a client of their own, to work around three
//! bugs in librdkafka:
//!
//! - It never asks again for a group's coordinator while the old one is up. Only a new client finds one that has moved.
//! - It crashes when a broker declines to give a group's offsets, unless the client is a consumer with a group's name.
//! - It frees a call twice if the call times out and its coordinator then comes up. So calls are timed out here
//!   instead, and a client that has an unanswered call is destroyed.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::bindings::rd_kafka_resp_err_t::*;

use super::cluster::{ADMIN_CLIENT_SETTINGS, Cluster, retry};
use super::ffi::{Client, ClientKind, ClientResult, Fault};

/// Each try of a call gets this long.
const TIMEOUT: Duration = Duration::from_secs(5);

/// Holds the client for calls about consumer groups, and replaces it when need be.
pub struct Coordinators {
    cluster: Arc<Cluster>,
    /// This is `None` before the first call, and after the client has been discarded.
    client: Mutex<Option<Arc<Client>>>,
}

/// Discards a call's client when it is dropped, unless [`Self::keep_client`] has been called. As a guard, it also
/// covers a call that is cancelled before its answer comes.
struct DiscardGuard<'a> {
    coordinators: &'a Coordinators,
    client_to_discard: Option<Arc<Client>>,
}

impl DiscardGuard<'_> {
    fn keep_client(&mut self) {
        self.client_to_discard = None;
    }
}

impl Drop for DiscardGuard<'_> {
    fn drop(&mut self) {
        let Some(client_to_discard) = &self.client_to_discard else { return };
        let mut current = self.coordinators.client.lock();
        // Another call may have replaced the client already, and the new one must stay.
        if current.as_ref().is_some_and(|current| Arc::ptr_eq(current, client_to_discard)) {
            *current = None;
        }
    }
}

impl Coordinators {
    pub fn new(cluster: Arc<Cluster>) -> Self {
        Self { cluster, client: Mutex::default() }
    }

    /// Returns the current client, or creates one that has `group` as its `group.id`.
    ///
    /// The client never joins that group. It only looks for the group's coordinator, which the call has to do anyway.
    fn client(&self, group: &str) -> ClientResult<Arc<Client>> {
        let mut current = self.client.lock();
        if let Some(client) = &*current {
            return Ok(client.clone());
        }
        let settings = [ADMIN_CLIENT_SETTINGS, &[("group.id", group), ("enable.auto.commit", "false")]].concat();
        let client = self.cluster.new_client(ClientKind::Consumer, &settings);
        let client = client.map_err(|error| Fault { code: RD_KAFKA_RESP_ERR__FAIL, text: error.to_string() })?;
        let client = Arc::new(client);
        *current = Some(client.clone());
        Ok(client)
    }

    /// Makes a call about `group`, and repeats it as [`retry`] does. The call must be safe to repeat.
    ///
    /// A try that times out, or that reaches a broker which is no longer the coordinator, leads to a new client.
    pub async fn ask<T, F>(&self, group: &str, call: impl Fn(Arc<Client>) -> F) -> ClientResult<T>
    where
        F: Future<Output = ClientResult<T>>,
    {
        retry(|| async {
            let client = self.client(group)?;
            let mut guard = DiscardGuard { coordinators: self, client_to_discard: Some(client.clone()) };
            let answer = tokio::time::timeout(TIMEOUT, call(client)).await;
            let answer = answer.map_err(|_| Fault::of(RD_KAFKA_RESP_ERR__TIMED_OUT))?;
            match answer.as_ref().map_err(|fault| fault.code) {
                // Discard the client, because only a new one finds a coordinator that has moved.
                Err(RD_KAFKA_RESP_ERR_NOT_COORDINATOR) => {}
                // Discard it here too: a client that is denied its own group would ask again twice a second, for ever.
                Err(RD_KAFKA_RESP_ERR_GROUP_AUTHORIZATION_FAILED) => {}
                _ => guard.keep_client(),
            }
            answer
        })
        .await
    }
}

#[tokio::test]
async fn a_coordinator_that_has_moved_or_was_down_is_asked_by_a_new_client() {
    use rdkafka::mocking::{MockCluster, MockCoordinator};
    use rdkafka::types::RDKafkaApiKey;

    use super::ffi::PartitionOffset;

    let _deadline = weirgate_deadline::Deadline::after(Duration::from_secs(30));
    let mock = MockCluster::new(2).unwrap();
    mock.create_topic("t", 1, 1).unwrap();
    mock.coordinator(MockCoordinator::Group("g".into()), 2).unwrap();
    let settings = super::Settings::read(Some(&mock.bootstrap_servers()), &[""; 0], &[]).unwrap();
    let unused = || Client::new(ClientKind::Producer, std::iter::empty()).unwrap();
    let coordinators = Coordinators::new(Cluster { settings, quick: unused(), admin: unused() }.into());
    let clients = Mutex::new(Vec::new());
    let offsets = |client: Arc<Client>| {
        clients.lock().push(client.clone());
        if clients.lock().len() == 2 {
            mock.broker_up(2).unwrap();
            mock.request_errors(RDKafkaApiKey::OffsetFetch, &[RD_KAFKA_RESP_ERR_NOT_COORDINATOR; 2]);
        }
        let partition = PartitionOffset { topic: "t", partition: 0, offset: PartitionOffset::UNSET };
        async move { client.group_offsets("g", &[partition]).await }
    };
    mock.broker_down(2).unwrap();
    for _ in 0..2 {
        assert_eq!(coordinators.ask("g", offsets).await.unwrap().len(), 1);
    }
    let [unanswered, declined, .., new, kept] = &clients.lock().clone()[..] else { panic!("too few calls") };
    assert!(!Arc::ptr_eq(unanswered, declined) && !Arc::ptr_eq(declined, new) && Arc::ptr_eq(new, kept));
}
