//! Makes Kafka's admin calls. This file has what they all share, and the call that describes the cluster.
//!
//! Each call has two steps. It builds a request and passes it to librdkafka, which copies the request before it
//! returns. It then waits for the event that answers the call, and reads the result, which lives as long as that event.

mod groups;
mod offsets;
mod topics;

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub use rdkafka::bindings::rd_kafka_AclOperation_t as Right;
use rdkafka::bindings::rd_kafka_admin_op_t::*;
use rdkafka::bindings::*;

pub use self::groups::GroupDescription;
pub use self::offsets::{Isolation, PartitionOffset};
pub use self::topics::{CreateMode, TopicMetadata};
use super::fault::ClientResult;
use super::handle::Owned;
use super::queue::{Event, Queue};
use super::{Client, NO_BROKER};

/// A call that only asks something gets this long, unless its caller chooses the timeout.
const TIMEOUT: Duration = Duration::from_secs(10);
/// A call that changes a topic gets this long.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(30);
/// librdkafka gets a buffer of this size in which to say why it refuses an option. The text is not read.
const REASON_BYTES: usize = 128;

pub struct ClusterDescription {
    /// This many brokers are up.
    pub broker_count: usize,
    /// The ACLs give this client these rights on the cluster.
    pub rights: Vec<Right>,
}

/// Holds the three arguments that every admin function of librdkafka takes. They are live while the request is sent.
struct Call {
    client: *mut rd_kafka_t,
    options: *mut rd_kafka_AdminOptions_t,
    /// librdkafka puts the call's answer on this queue.
    queue: *mut rd_kafka_queue_t,
}

impl Call {
    /// Asks for the answer to list the rights that this client has on whatever the call describes.
    fn include_rights(&self) {
        // SAFETY: the options are live.
        let error = unsafe { rd_kafka_AdminOptions_set_include_authorized_operations(self.options, 1) };
        discard_error(error);
    }
}

/// Destroys the error object, if there is one, from a call that is not expected to fail.
fn discard_error(error: *mut rd_kafka_error_t) {
    let _destroyed_on_return = Owned::new(error, rd_kafka_error_destroy);
}

/// Copies the array that `get` returns. A null pointer counts as an empty array.
///
/// # Safety
/// `get` must return null or an array, and must write the array's length to its argument.
unsafe fn copy_array<T: Copy>(get: impl FnOnce(*mut usize) -> *const T) -> Vec<T> {
    let mut len = 0;
    let start = get(&mut len);
    if start.is_null() {
        return Vec::new();
    }
    // SAFETY: the caller promises that the array has this length.
    let elements = unsafe { std::slice::from_raw_parts(start, len) };
    elements.to_vec()
}

/// This is the type of librdkafka's functions that return the array of results in one kind of event.
type ResultsGetter<T> = unsafe extern "C" fn(*const rd_kafka_event_t, *mut usize) -> *mut *const T;

impl Event {
    /// Returns pointers to the event's results, such as one for each topic. They are live for as long as the event is.
    ///
    /// # Safety
    /// `get` must be for this kind of event.
    unsafe fn results<T>(&self, get: ResultsGetter<T>) -> Vec<*const T> {
        // SAFETY: the event is live, and the caller promises that `get` is for its kind.
        unsafe { copy_array(|len| get(self.raw.ptr, len).cast_const()) }
    }
}

impl Client {
    /// Makes an admin call of the given kind, and returns the event that answers it.
    ///
    /// `send` must build the request, and pass it to librdkafka with the arguments in its [`Call`].
    async fn call(&self, kind: rd_kafka_admin_op_t, timeout: Duration, send: impl FnOnce(Call)) -> ClientResult<Event> {
        let queue = self.start_call(kind, timeout, send);
        let event = queue.next_event().await;
        if let Err(fault) = event.result() {
            self.answering_broker.store(NO_BROKER, Relaxed);
            return Err(fault);
        }
        Ok(event)
    }

    /// Sets a call's options and has `send` send it. Returns the queue on which the answer will come.
    fn start_call(&self, kind: rd_kafka_admin_op_t, timeout: Duration, send: impl FnOnce(Call)) -> Queue {
        // Any broker can answer these calls, but librdkafka would send them to the one that it last knew as the
        // controller, even after that has died. So they are sent to a broker that is known to answer.
        let is_for_any_broker = matches!(
            kind,
            RD_KAFKA_ADMIN_OP_DESCRIBECLUSTER | RD_KAFKA_ADMIN_OP_DESCRIBETOPICS | RD_KAFKA_ADMIN_OP_DESCRIBECONFIGS
        );
        let client = self.handle.get();
        let timeout_ms = timeout.as_millis() as i32;
        let mut why = [0; REASON_BYTES];
        // SAFETY: the client is live, the options outlive `send`, `why` has the length given, and the queue is new.
        unsafe {
            let options = Owned::new(rd_kafka_AdminOptions_new(client, kind), rd_kafka_AdminOptions_destroy);
            rd_kafka_AdminOptions_set_request_timeout(options.ptr, timeout_ms, why.as_mut_ptr(), why.len());
            let broker = self.answering_broker.load(Relaxed);
            if is_for_any_broker && broker >= 0 {
                rd_kafka_AdminOptions_set_broker(options.ptr, broker, why.as_mut_ptr(), why.len());
            }
            let queue = Queue::new(&self.handle, rd_kafka_queue_new(client));
            send(Call { client, options: options.ptr, queue: queue.raw.ptr });
            queue
        }
    }

    /// Makes a call that changes `topic`. Only the controller or a partition's leader can take such a call, so the
    /// client first learns again which brokers those are.
    async fn call_to_change(
        &self,
        topic: &str,
        kind: rd_kafka_admin_op_t,
        send: impl FnOnce(Call),
    ) -> ClientResult<Event> {
        self.refresh_metadata(Some(topic), TIMEOUT).await?;
        self.call(kind, CHANGE_TIMEOUT, send).await
    }

    pub async fn describe_cluster(&self) -> ClientResult<ClusterDescription> {
        let send = |call: Call| {
            call.include_rights();
            // SAFETY: the call's arguments are live.
            unsafe { rd_kafka_DescribeCluster(call.client, call.options, call.queue) };
        };
        let event = self.call(RD_KAFKA_ADMIN_OP_DESCRIBECLUSTER, TIMEOUT, send).await?;
        // SAFETY: the event is live, and answers this kind of call.
        unsafe {
            let rights = copy_array(|len| rd_kafka_DescribeCluster_result_authorized_operations(event.raw.ptr, len));
            let broker_count = event.results(rd_kafka_DescribeCluster_result_nodes).len();
            Ok(ClusterDescription { broker_count, rights })
        }
    }
}
