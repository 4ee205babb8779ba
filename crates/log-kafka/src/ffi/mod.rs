//! Wraps librdkafka in safe types. This is the only code that calls it. Start at [`Client`].
//!
//! It uses the raw bindings, because the `rdkafka` crate's own wrapper lacks topic ids, end offsets in bulk and other
//! groups' offsets, and costs too much for each record. No thread has to poll a client: its queues wake tasks.
//!
//! A broker can send an error code that the bindings' enum lacks, and such a value would be undefined behaviour. So the
//! functions that can return a broker's code are declared again where they are used, to return a plain `c_int`.
#![allow(unsafe_code, reason = "FFI")]

mod admin;
mod config;
mod fault;
mod feed;
mod handle;
mod metadata;
mod producer;
mod queue;
mod strings;

use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use rdkafka::bindings::rd_kafka_queue_get_main;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

pub use self::admin::{CreateMode, GroupDescription, Isolation, PartitionOffset, Right, TopicMetadata};
use self::config::Config;
pub use self::config::{ClientKind, SettingError, check_setting};
use self::fault::Code;
pub use self::fault::{ClientResult, Fault};
pub use self::feed::{Feed, Watermarks};
use self::handle::Handle;
pub use self::producer::Delivery;
use self::queue::Queue;

/// This value stands in for a broker's id where there is no such broker.
pub const NO_BROKER: i32 = -1;

/// A `Client` is one instance of librdkafka, with its own threads and its own connections to the brokers.
pub struct Client {
    handle: Arc<Handle>,
    /// This holds the last error that the client reported by itself, such as a connection or a login that failed.
    pub last_fault: watch::Receiver<Option<Fault>>,
    /// This holds the id of a broker that has answered, if there has been no error since. Otherwise it is negative.
    answering_broker: Arc<AtomicI32>,
    /// This task runs [`handle_events`], and is stopped when the client is dropped.
    _events: AbortOnDropHandle<()>,
}

impl Client {
    /// Creates a client from the name and value of each of its settings. Of two with one name, the later wins.
    ///
    /// The error says which setting librdkafka cannot use.
    pub fn new<'a>(kind: ClientKind, settings: impl Iterator<Item = (&'a str, &'a str)>) -> Result<Self, String> {
        let config = Config::new();
        for (name, value) in settings {
            config.set(name, value).map_err(|_| format!("{name} cannot have that value"))?;
        }
        let handle = Arc::new(config.into_client(kind)?);
        // SAFETY: the client is live and new, so nothing else owns its main queue or is woken by it.
        let main_queue = unsafe { Queue::new(&handle, rd_kafka_queue_get_main(handle.get())) };

        let (fault_sender, last_fault) = watch::channel(None);
        let answering_broker = Arc::new(AtomicI32::new(NO_BROKER));
        let events = handle_events(main_queue, fault_sender, answering_broker.clone());
        let events = weirgate_tasks::spawn("take a Kafka client's events", events);
        Ok(Self { handle, last_fault, answering_broker, _events: AbortOnDropHandle::new(events) })
    }
}

/// Handles the events on a client's main queue, which are delivery reports and errors, until the task is aborted.
async fn handle_events(main_queue: Queue, last_fault: watch::Sender<Option<Fault>>, answering_broker: Arc<AtomicI32>) {
    loop {
        let event = producer::next_event(&main_queue).await;
        let result = event.result();
        let was_delivery_report = producer::handle_delivery_report(&event);
        // "All brokers are down" only sums up earlier errors, which say more, so it must not replace them.
        if !was_delivery_report
            && let Err(fault) = result
            && fault.code != Code::RD_KAFKA_RESP_ERR__ALL_BROKERS_DOWN
        {
            answering_broker.store(NO_BROKER, Relaxed);
            last_fault.send_replace(Some(fault));
        }
        tokio::task::coop::consume_budget().await;
    }
}
