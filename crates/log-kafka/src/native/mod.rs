//! Safe handles on librdkafka. Its Rust wrapper lacks topic ids, end offsets in bulk and other groups' offsets, and
//! costs too much for each record, so this goes through its bindings. Nothing here needs a thread: queues wake tasks.
#![allow(unsafe_code, reason = "FFI")]

mod admin;
mod feed;
mod producer;

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::bindings::rd_kafka_resp_err_t as Code;
use rdkafka::bindings::*;
use tokio::sync::{Notify, watch};
use tokio_util::task::AbortOnDropHandle;

pub use self::admin::{Group, Right, Topic};
pub use self::feed::Feed;
pub use self::producer::Delivery;

// A broker can send a code that the bindings' enum lacks, so these give it as a number.
unsafe extern "C" {
    fn rd_kafka_error_code(error: *const rd_kafka_error_t) -> c_int;
    fn rd_kafka_event_error(event: *mut rd_kafka_event_t) -> c_int;
    fn rd_kafka_topic_result_error(result: *const rd_kafka_topic_result_t) -> c_int;
    fn rd_kafka_ConfigResource_error(resource: *const rd_kafka_ConfigResource_t) -> c_int;
    fn rd_kafka_fatal_error(client: *mut rd_kafka_t, why: *mut c_char, size: usize) -> c_int;
    fn rd_kafka_metadata(
        client: *mut rd_kafka_t,
        all_topics: c_int,
        only: *mut rd_kafka_topic_t,
        found: *mut *const rd_kafka_metadata_t,
        timeout: c_int,
    ) -> c_int;
    fn rd_kafka_list_groups(
        client: *mut rd_kafka_t,
        only: *const c_char,
        found: *mut *const rd_kafka_group_list,
        timeout: c_int,
    ) -> c_int;
}

/// The same, for a field.
///
/// # Safety
/// `field` must be live.
unsafe fn number(field: *const Code) -> c_int {
    // SAFETY: as the caller promises. The enum is an `i32`.
    unsafe { field.cast::<c_int>().read() }
}

/// An error as librdkafka gives it.
#[derive(Clone, Debug)]
pub struct Fault {
    pub code: Code,
    pub text: String,
}

pub type Outcome<T> = Result<T, Fault>;

impl Fault {
    pub fn of(code: Code) -> Self {
        // SAFETY: it gives a static string for any code.
        Self { code, text: unsafe { text(rd_kafka_err2str(code)) } }
    }

    /// # Safety
    /// `detail` must be null or a C string.
    unsafe fn check(number: c_int, detail: *const c_char) -> Outcome<()> {
        match Code::try_from(number) {
            Ok(Code::RD_KAFKA_RESP_ERR_NO_ERROR) => Ok(()),
            Ok(code) if detail.is_null() => Err(Self::of(code)),
            // SAFETY: as the caller promises.
            Ok(code) => Err(Self { code, text: unsafe { text(detail) } }),
            Err(_) => Err(Self { code: Code::RD_KAFKA_RESP_ERR_UNKNOWN, text: format!("error code {number}") }),
        }
    }

    /// # Safety
    /// `error` must be null or live.
    unsafe fn check_error(error: *const rd_kafka_error_t) -> Outcome<()> {
        if error.is_null() {
            return Ok(());
        }
        // SAFETY: as the caller promises.
        unsafe { Self::check(rd_kafka_error_code(error), rd_kafka_error_string(error)) }
    }
}

/// # Safety
/// `text` must be null or a C string.
unsafe fn text(text: *const c_char) -> String {
    // SAFETY: as the caller promises.
    if text.is_null() { String::new() } else { unsafe { CStr::from_ptr(text) }.to_string_lossy().into() }
}

fn c_text(text: &str) -> CString {
    CString::new(text.replace('\0', "")).unwrap_or_default()
}

/// Something of librdkafka's, and how to destroy it.
struct Owned<T>(*mut T, unsafe extern "C" fn(*mut T));

// SAFETY: librdkafka's handles may be used and destroyed on any thread.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: those that are shared here lock for themselves.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if !self.0.is_null() {
            // SAFETY: it is owned, and was paired with its destructor when it was made.
            unsafe { self.1(self.0) }
        }
    }
}

struct Settings(Owned<rd_kafka_conf_t>);

impl Settings {
    fn new() -> Self {
        // SAFETY: it takes nothing.
        Self(Owned(unsafe { rd_kafka_conf_new() }, rd_kafka_conf_destroy))
    }

    fn set(&self, name: &str, value: &str) -> Result<(), Refusal> {
        let (name, value, mut why) = (c_text(name), c_text(value), [0; 512]);
        // SAFETY: the strings outlive the call, and `why` has the length given.
        match unsafe { rd_kafka_conf_set(self.0.0, name.as_ptr(), value.as_ptr(), why.as_mut_ptr(), why.len()) } {
            rd_kafka_conf_res_t::RD_KAFKA_CONF_OK => Ok(()),
            rd_kafka_conf_res_t::RD_KAFKA_CONF_UNKNOWN => Err(Refusal::Unknown),
            // SAFETY: it has written a C string.
            rd_kafka_conf_res_t::RD_KAFKA_CONF_INVALID => Err(Refusal::Invalid(unsafe { text(why.as_ptr()) })),
        }
    }
}

#[derive(Debug)]
pub enum Refusal {
    Unknown,
    /// This may quote the value.
    Invalid(String),
}

pub fn check_setting(name: &str, value: &str) -> Result<(), Refusal> {
    Settings::new().set(name, value)
}

/// All that belongs to a client holds this, since the client must be destroyed last.
struct Handle(Option<Owned<rd_kafka_t>>);

impl Handle {
    fn get(&self) -> *mut rd_kafka_t {
        self.0.as_ref().map_or(std::ptr::null_mut(), |client| client.0)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // It waits for the client's threads.
        let client = self.0.take();
        let _ = weirgate_tasks::spawn_thread("close a Kafka client", move || drop(client));
    }
}

pub struct Client {
    handle: Arc<Handle>,
    /// What last went wrong with a connection.
    pub trouble: watch::Receiver<Option<Fault>>,
    /// A broker that answered, with no trouble since; or negative.
    answering: Arc<AtomicI32>,
    _events: AbortOnDropHandle<()>,
}

unsafe extern "C" fn log(_: *const rd_kafka_t, level: c_int, _: *const c_char, line: *const c_char) {
    // What matters also comes as an error. Level 7 comes only with `-X debug=...`.
    if level == 7 {
        // SAFETY: librdkafka passes a C string.
        tracing::info!("kafka: {}", unsafe { text(line) });
    }
}

/// Says that a broker holds this client to a quota, at most twice a minute.
unsafe extern "C" fn throttled(client: *mut rd_kafka_t, broker: *const c_char, _: i32, delay: c_int, _: *mut c_void) {
    static SAID_AT: Mutex<Option<Instant>> = Mutex::new(None);
    let mut said_at = SAID_AT.lock();
    if delay > 0 && said_at.is_none_or(|time| time.elapsed() > Duration::from_secs(30)) {
        *said_at = Some(Instant::now());
        // SAFETY: librdkafka passes a live client and a C string.
        let (name, broker) = unsafe { (text(rd_kafka_name(client)), text(broker)) };
        let id = name.split('#').next().unwrap_or_default();
        tracing::warn!(
            "broker {broker} delays client.id {id} by {delay} ms, for a quota; an admin can raise it with kafka-configs.sh"
        );
    }
}

impl Client {
    /// The error says which setting it cannot use.
    pub fn new<'a>(consumes: bool, given: impl Iterator<Item = (&'a str, &'a str)>) -> Result<Self, String> {
        let (mut settings, mut why) = (Settings::new(), [0; 512]);
        for (name, value) in given {
            settings.set(name, value).map_err(|_| format!("{name} cannot have that value"))?;
        }
        let kind = if consumes { rd_kafka_type_t::RD_KAFKA_CONSUMER } else { rd_kafka_type_t::RD_KAFKA_PRODUCER };
        // SAFETY: the settings are live, and pass to the client only if one is made.
        let queue = unsafe {
            rd_kafka_conf_set_log_cb(settings.0.0, Some(log));
            rd_kafka_conf_set_throttle_cb(settings.0.0, Some(throttled));
            rd_kafka_conf_set_events(settings.0.0, RD_KAFKA_EVENT_DR | RD_KAFKA_EVENT_ERROR);
            let client = rd_kafka_new(kind, settings.0.0, why.as_mut_ptr(), why.len());
            if client.is_null() {
                return Err(text(why.as_ptr()));
            }
            settings.0.0 = std::ptr::null_mut();
            Queue::new(&Arc::new(Handle(Some(Owned(client, rd_kafka_destroy)))), rd_kafka_queue_get_main(client))
        };
        let ((troubles, trouble), handle) = (watch::channel(None::<Fault>), queue.client.clone());
        let answering = Arc::new(AtomicI32::new(-1));
        let doubted = answering.clone();
        let events = weirgate_tasks::spawn("take a Kafka client's events", async move {
            loop {
                let event = producer::next_event(&queue).await;
                match event.outcome() {
                    _ if producer::report(&event) => {}
                    // This sums up others, which say more.
                    Err(Fault { code: Code::RD_KAFKA_RESP_ERR__ALL_BROKERS_DOWN, .. }) | Ok(()) => {}
                    Err(fault) => _ = (doubted.store(-1, Relaxed), troubles.send_replace(Some(fault))),
                }
                tokio::task::coop::consume_budget().await;
            }
        });
        Ok(Self { handle, trouble, answering, _events: AbortOnDropHandle::new(events) })
    }

    /// Makes it learn anew of the brokers, and of a topic's leaders. With `None`, gives every topic's name.
    pub async fn refresh(&self, topic: Option<&str>, timeout: Duration) -> Outcome<Vec<String>> {
        let (handle, answering, topic) = (self.handle.clone(), self.answering.clone(), topic.map(c_text));
        // SAFETY: the client outlives the topic and the metadata, which is read before it is destroyed.
        let ask = move || unsafe {
            let only = topic.map(|name| rd_kafka_topic_new(handle.get(), name.as_ptr(), std::ptr::null_mut()));
            let (only, mut found) = (Owned(only.unwrap_or_default(), rd_kafka_topic_destroy), std::ptr::null());
            let code = rd_kafka_metadata(
                handle.get(),
                only.0.is_null().into(),
                only.0,
                &mut found,
                timeout.as_millis() as c_int,
            );
            Fault::check(code, std::ptr::null())?;
            let names =
                (0..(*found).topic_cnt as usize).map(|index| text((*(*found).topics.add(index)).topic)).collect();
            answering.store((*found).orig_broker_id, Relaxed);
            rd_kafka_metadata_destroy(found);
            Ok(names)
        };
        blocking(ask).await
    }

    /// With those that are not plain consumer groups, such as Kafka Streams'. It can miss a broker that fails.
    /// Each comes with whether it speaks the classic protocol: this call takes any other, such as a share group, for dead.
    pub async fn list_groups_of_any_kind(&self, timeout: Duration) -> Outcome<Vec<(String, bool)>> {
        let handle = self.handle.clone();
        // SAFETY: the client outlives the list, which is read before it is destroyed.
        let ask = move || unsafe {
            let mut found = std::ptr::null();
            let code = rd_kafka_list_groups(handle.get(), std::ptr::null(), &mut found, timeout.as_millis() as c_int);
            let count = found.as_ref().map_or(0, |found| found.group_cnt as usize);
            let groups = (0..count).map(|index| (*found).groups.add(index));
            let names = groups.map(|group| (text((*group).group), text((*group).state) != "Dead")).collect();
            if !found.is_null() {
                rd_kafka_group_list_destroy(found);
            }
            Fault::check(code, std::ptr::null()).map(|()| names)
        };
        blocking(ask).await
    }
}

async fn blocking<T: Send + 'static>(call: impl FnOnce() -> Outcome<T> + Send + 'static) -> Outcome<T> {
    weirgate_tasks::spawn_blocking("call librdkafka", call)
        .await
        .unwrap_or(Err(Fault::of(Code::RD_KAFKA_RESP_ERR__DESTROY)))
}

struct Queue {
    raw: Owned<rd_kafka_queue_t>,
    filled: Arc<Notify>,
    client: Arc<Handle>,
}

unsafe extern "C" fn wake(_: *mut rd_kafka_t, filled: *mut c_void) {
    // SAFETY: the queue keeps this alive until it has turned the callback off, under the lock that this runs under.
    unsafe { &*filled.cast::<Notify>() }.notify_one();
}

impl Queue {
    /// # Safety
    /// `raw` must be a queue of this client that nothing else owns or is woken by.
    unsafe fn new(client: &Arc<Handle>, raw: *mut rd_kafka_queue_t) -> Self {
        let filled = Arc::new(Notify::new());
        // SAFETY: see `wake`.
        unsafe { rd_kafka_queue_cb_event_enable(raw, Some(wake), Arc::as_ptr(&filled).cast_mut().cast()) };
        Self { raw: Owned(raw, rd_kafka_queue_destroy), filled, client: client.clone() }
    }

    async fn event(&self) -> Event {
        loop {
            // SAFETY: the queue is live.
            let event = Owned(unsafe { rd_kafka_queue_poll(self.raw.0, 0) }, rd_kafka_event_destroy);
            if !event.0.is_null() {
                return Event { raw: event, _client: self.client.clone() };
            }
            // SAFETY: the same. A poll can take a step of librdkafka's own, and leave the rest.
            if unsafe { rd_kafka_queue_length(self.raw.0) } == 0 {
                self.filled.notified().await;
            }
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: the queue is live.
        unsafe { rd_kafka_queue_cb_event_enable(self.raw.0, None, std::ptr::null_mut()) };
    }
}

struct Event {
    raw: Owned<rd_kafka_event_t>,
    _client: Arc<Handle>,
}

impl Event {
    fn outcome(&self) -> Outcome<()> {
        // SAFETY: the event is live.
        unsafe {
            match rd_kafka_event_error(self.raw.0) {
                0 => Ok(()),
                code => Fault::check(code, rd_kafka_event_error_string(self.raw.0)),
            }
        }
    }
}
