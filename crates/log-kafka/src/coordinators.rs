//! Calls about consumer groups. They have a client of their own, for three faults of librdkafka's:
//!
//! - It never asks again for a group's coordinator while the old one is up. Only a new client finds one that has moved.
//! - It crashes when a broker declines to give a group's offsets, unless the client is a consumer with a group's name.
//! - It frees a call twice if the call times out and its coordinator then comes up. So calls are timed here, and a client
//!   with one that is unanswered is destroyed.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::bindings::rd_kafka_resp_err_t::*;

use super::cluster::{CALLS, Cluster, retry};
use super::native::{Client, Fault};

const TIMEOUT: Duration = Duration::from_secs(5);

pub struct Coordinators {
    cluster: Arc<Cluster>,
    client: Mutex<Option<Arc<Client>>>,
}

/// Gives up the client when it is dropped, unless that has been taken out.
struct Doubt<'a>(&'a Coordinators, Option<Arc<Client>>);

impl Drop for Doubt<'_> {
    fn drop(&mut self) {
        self.0.client.lock().take_if(|current| self.1.as_ref().is_some_and(|doubted| Arc::ptr_eq(current, doubted)));
    }
}

impl Coordinators {
    pub fn new(cluster: Arc<Cluster>) -> Self {
        Self { cluster, client: Mutex::default() }
    }

    /// The client never joins the group whose name it has. It only looks for its coordinator, which the call does too.
    fn client(&self, group: &str) -> Result<Arc<Client>, Fault> {
        let mut current = self.client.lock();
        if let Some(client) = &*current {
            return Ok(client.clone());
        }
        let made =
            self.cluster.client(true, &[CALLS, &[("group.id", group), ("enable.auto.commit", "false")]].concat());
        let made = made.map_err(|error| Fault { code: RD_KAFKA_RESP_ERR__FAIL, text: error.to_string() })?;
        Ok(current.insert(made.into()).clone())
    }

    /// As [`retry`].
    pub async fn ask<T, F>(&self, group: &str, call: impl Fn(Arc<Client>) -> F) -> Result<T, Fault>
    where
        F: Future<Output = Result<T, Fault>>,
    {
        retry(|| async {
            let client = self.client(group)?;
            let mut doubt = Doubt(self, Some(client.clone()));
            let answer = tokio::time::timeout(TIMEOUT, call(client)).await;
            let answer = answer.map_err(|_| Fault::of(RD_KAFKA_RESP_ERR__TIMED_OUT))?;
            match answer.as_ref().map_err(|fault| fault.code) {
                // One that is denied its own group would ask twice a second for ever.
                Err(RD_KAFKA_RESP_ERR_NOT_COORDINATOR | RD_KAFKA_RESP_ERR_GROUP_AUTHORIZATION_FAILED) => {}
                _ => doubt.1 = None,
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

    let _deadline = weirgate_deadline::Deadline::after(Duration::from_secs(30));
    let mock = MockCluster::new(2).unwrap();
    mock.create_topic("t", 1, 1).unwrap();
    mock.coordinator(MockCoordinator::Group("g".into()), 2).unwrap();
    let settings = super::Settings::read(Some(&mock.bootstrap_servers()), &[""; 0], &[]).unwrap();
    let unused = || Client::new(false, std::iter::empty()).unwrap();
    let coordinators = Coordinators::new(Cluster { settings, quick: unused(), admin: unused() }.into());
    let clients = Mutex::new(Vec::new());
    let offsets = |client: Arc<Client>| {
        clients.lock().push(client.clone());
        if clients.lock().len() == 2 {
            mock.broker_up(2).unwrap();
            mock.request_errors(RDKafkaApiKey::OffsetFetch, &[RD_KAFKA_RESP_ERR_NOT_COORDINATOR; 2]);
        }
        async move { client.group_offsets("g", &[("t", 0, -1001)]).await }
    };
    mock.broker_down(2).unwrap();
    for _ in 0..2 {
        assert_eq!(coordinators.ask("g", offsets).await.unwrap().len(), 1);
    }
    let [unanswered, declined, .., new, kept] = &clients.lock().clone()[..] else { panic!("too few calls") };
    assert!(!Arc::ptr_eq(unanswered, declined) && !Arc::ptr_eq(declined, new) && Arc::ptr_eq(new, kept));
}
