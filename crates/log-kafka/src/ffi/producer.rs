//! Sends records, and sums up librdkafka's report on each of them into one [`Delivery`] for the caller.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::bindings::rd_kafka_vtype_t::*;
use rdkafka::bindings::*;
use tokio::sync::oneshot;
use weirgate_ids::Offset;
use weirgate_record::RecordRef;

use super::Client;
use super::fault::{ClientResult, Code, Fault, read_code};
use super::handle::{Handle, Owned};
use super::queue::{Event, Queue};
use super::strings::to_c_string;

// This returns a plain number, because a broker can send a code that the bindings' enum lacks.
unsafe extern "C" {
    fn rd_kafka_fatal_error(client: *mut rd_kafka_t, why: *mut c_char, size: usize) -> c_int;
}

/// A producer that has failed has its queued records purged this often. See [`next_event`].
const PURGE_EVERY: Duration = Duration::from_millis(100);

/// `rd_kafka_produceva` takes a record as a list of fields, each of which has a type and one of these values.
type FieldValue = rd_kafka_vu_s__bindgen_ty_1;

/// Says what became of some records that were sent to one partition.
#[derive(Clone, Debug, Default)]
pub struct Delivery {
    /// This many of the first records are known to be in the partition.
    pub landed: u64,
    /// The last of the records that `landed` counts has this offset.
    pub last_offset: Option<Offset>,
    /// This is true if any of the records is in the partition, or may be.
    pub may_have_landed: bool,
    /// The first record that `landed` does not count failed for this reason. It is `None` if none failed.
    pub fault: Option<Fault>,
}

impl Delivery {
    /// Combines this delivery, which must have no fault, with that of the records that were sent after it.
    pub fn followed_by(self, later: Self) -> Self {
        Self {
            landed: self.landed + later.landed,
            last_offset: later.last_offset.or(self.last_offset),
            may_have_landed: self.may_have_landed || later.may_have_landed,
            fault: later.fault,
        }
    }

    /// Adds the report on one record. `offset` is negative if the broker gave none.
    fn add_report(&mut self, result: ClientResult<()>, offset: i64) {
        if let Err(fault) = result {
            self.fail(fault);
            return;
        }
        let Ok(offset) = u64::try_from(offset) else {
            // The record was sent again, and the broker recognised it as a duplicate but did not say where it is.
            self.fail(Fault::of(Code::RD_KAFKA_RESP_ERR_DUPLICATE_SEQUENCE_NUMBER));
            return;
        };
        // Only the records before the first fault are counted.
        if self.fault.is_none() {
            self.landed += 1;
            self.last_offset = Some(offset);
        }
    }

    /// Notes that a record has failed. The first fault is kept, unless that only says that the producer has stopped.
    fn fail(&mut self, fault: Fault) {
        let only_says_stopped = |fault: &Fault| {
            matches!(
                fault.code,
                Code::RD_KAFKA_RESP_ERR__FATAL
                    | Code::RD_KAFKA_RESP_ERR__PURGE_QUEUE
                    | Code::RD_KAFKA_RESP_ERR__PURGE_INFLIGHT
            )
        };
        if self.fault.as_ref().is_none_or(only_says_stopped) {
            self.fault = Some(fault);
        }
    }
}

/// Collects the reports on the records of one call of [`Client::send`].
///
/// Each record that librdkafka has queued holds a reference to the tracker. So the tracker is dropped when the last
/// record has been reported, and it then sends its [`Delivery`] to the caller.
struct DeliveryTracker {
    delivery: Mutex<Delivery>,
    /// If librdkafka refused to queue a record, this says why. The records after that one were not tried.
    queueing_fault: Mutex<Option<Fault>>,
    answer: Option<oneshot::Sender<Delivery>>,
    /// This keeps the client alive, with the task that handles its reports, until every record has been reported.
    _client: Arc<Client>,
}

impl Drop for DeliveryTracker {
    fn drop(&mut self) {
        let mut delivery = std::mem::take(self.delivery.get_mut());
        // A fault of a queued record takes precedence, because that record came earlier.
        if delivery.fault.is_none() {
            delivery.fault = self.queueing_fault.get_mut().take();
        }
        if let Some(answer) = self.answer.take() {
            let _ = answer.send(delivery);
        }
    }
}

fn field(field_type: rd_kafka_vtype_t, value: FieldValue) -> rd_kafka_vu_t {
    rd_kafka_vu_t { vtype: field_type, u: value }
}

/// Makes the field for a key or a value, where `None` is null. The field points to `bytes`, and does not copy them.
fn bytes_field(field_type: rd_kafka_vtype_t, bytes: Option<&[u8]>) -> rd_kafka_vu_t {
    let (ptr, size) = bytes.map_or((null_mut(), 0), |bytes| (bytes.as_ptr().cast_mut().cast(), bytes.len()));
    field(field_type, FieldValue { mem: rd_kafka_vu_s__bindgen_ty_1__bindgen_ty_1 { ptr, size } })
}

/// Makes the field for one header. The field points to `name` and `value`, and does not copy them.
fn header_field(name: &CStr, value: Option<&[u8]>) -> rd_kafka_vu_t {
    let (val, size) = value.map_or((null(), 0), |value| (value.as_ptr().cast::<c_void>(), value.len() as isize));
    let header = rd_kafka_vu_s__bindgen_ty_1__bindgen_ty_2 { name: name.as_ptr(), val, size };
    field(RD_KAFKA_VTYPE_HEADER, FieldValue { header })
}

impl Client {
    /// Gives `records` to librdkafka, which has copied and queued them when this returns. It stops at the first record
    /// that cannot be queued.
    ///
    /// The receiver gets the [`Delivery`] once every queued record has been written or has failed.
    pub fn send<'a>(
        self: &Arc<Self>,
        topic: &str,
        partition: u32,
        records: impl Iterator<Item = RecordRef<'a>>,
    ) -> oneshot::Receiver<Delivery> {
        let (answer, delivered) = oneshot::channel();
        let topic = to_c_string(topic);
        let tracker = Arc::new(DeliveryTracker {
            delivery: Mutex::default(),
            queueing_fault: Mutex::default(),
            answer: Some(answer),
            _client: self.clone(),
        });
        // These two buffers are used again for each record.
        let mut fields = Vec::new();
        let mut header_names = Vec::new();
        for record in records {
            let tracker_ref = Arc::into_raw(tracker.clone());
            header_names.clear();
            header_names.extend(record.body.headers().map(|(name, _)| to_c_string(&String::from_utf8_lossy(name))));
            fields.clear();
            fields.extend([
                field(RD_KAFKA_VTYPE_TOPIC, FieldValue { cstr: topic.as_ptr() }),
                field(RD_KAFKA_VTYPE_PARTITION, FieldValue { i32_: partition as i32 }),
                field(RD_KAFKA_VTYPE_MSGFLAGS, FieldValue { i: RD_KAFKA_MSG_F_COPY }),
                field(RD_KAFKA_VTYPE_TIMESTAMP, FieldValue { i64_: record.timestamp }),
                field(RD_KAFKA_VTYPE_OPAQUE, FieldValue { ptr: tracker_ref.cast_mut().cast() }),
                bytes_field(RD_KAFKA_VTYPE_KEY, record.body.key()),
                bytes_field(RD_KAFKA_VTYPE_VALUE, record.body.value()),
            ]);
            for (name, (_, value)) in header_names.iter().zip(record.body.headers()) {
                fields.push(header_field(name, value));
            }
            // SAFETY: all that the fields point to outlives the call, which copies it. `tracker_ref` is turned back
            // into an `Arc` exactly once: here if the record is refused, and otherwise in `handle_delivery_report`.
            unsafe {
                let error = rd_kafka_produceva(self.handle.get(), fields.as_ptr(), fields.len());
                let error = Owned::new(error, rd_kafka_error_destroy);
                if let Err(fault) = Fault::check_error(error.ptr) {
                    let taken_back = Arc::from_raw(tracker_ref);
                    *taken_back.queueing_fault.lock() = Some(fault);
                    break;
                }
            }
        }
        delivered
    }

    /// Returns true if the producer has stopped for good, because it can no longer keep its records in order.
    pub fn has_failed(&self) -> bool {
        has_fatal_error(&self.handle)
    }
}

fn has_fatal_error(client: &Handle) -> bool {
    // SAFETY: the client is live, and no text is asked for.
    unsafe { rd_kafka_fatal_error(client.get(), null_mut(), 0) != 0 }
}

/// Waits for the next event on a client's main queue.
///
/// A producer that has failed puts the batches that were in flight back in its queue, and would keep them there until
/// they time out. So this keeps purging such a producer while it waits, which has those records reported as failed.
pub(super) async fn next_event(main_queue: &Queue) -> Event {
    while has_fatal_error(&main_queue.client) {
        // SAFETY: the client is live.
        unsafe { rd_kafka_purge(main_queue.client.get(), RD_KAFKA_PURGE_F_QUEUE | RD_KAFKA_PURGE_F_NON_BLOCKING) };
        if let Ok(event) = tokio::time::timeout(PURGE_EVERY, main_queue.next_event()).await {
            return event;
        }
    }
    main_queue.next_event().await
}

/// Adds the report on each record in `event` to that record's tracker. Returns false, and does nothing, if the event is
/// not a delivery report.
pub(super) fn handle_delivery_report(event: &Event) -> bool {
    // SAFETY: the event is live, and owns its messages. Each message carries the reference to its tracker that
    // `Client::send` gave it.
    unsafe {
        if rd_kafka_event_type(event.raw.ptr) != RD_KAFKA_EVENT_DR {
            return false;
        }
        while let Some(message) = rd_kafka_event_message_next(event.raw.ptr).as_ref() {
            let tracker = Arc::from_raw(message._private.cast::<DeliveryTracker>());
            let mut delivery = tracker.delivery.lock();
            if rd_kafka_message_status(message) != rd_kafka_msg_status_t::RD_KAFKA_MSG_STATUS_NOT_PERSISTED {
                delivery.may_have_landed = true;
            }
            let result = Fault::check(read_code(&raw const message.err), null());
            delivery.add_report(result, message.offset);
        }
        true
    }
}
