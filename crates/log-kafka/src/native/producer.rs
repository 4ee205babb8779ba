//! Sends records, and gathers what became of them.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::bindings::rd_kafka_vtype_t::*;
use rdkafka::bindings::*;
use tokio::sync::oneshot;
use weirgate_record::RecordRef;

use super::{Client, Code, Event, Fault, Handle, Owned, Queue, c_text, number, rd_kafka_fatal_error};

const PURGE_EVERY: Duration = Duration::from_millis(100);

/// This is what became of some records for one partition.
#[derive(Clone, Debug, Default)]
pub struct Delivery {
    /// How many of the first records are known to have landed, and the offset of the last of those.
    pub landed: u64,
    pub last_offset: Option<u64>,
    /// Whether any has landed, or may have.
    pub may_have_landed: bool,
    /// Why the next record did not.
    pub fault: Option<Fault>,
}

impl Delivery {
    pub fn followed_by(self, later: Self) -> Self {
        Self {
            landed: self.landed + later.landed,
            last_offset: later.last_offset.or(self.last_offset),
            may_have_landed: self.may_have_landed || later.may_have_landed,
            fault: later.fault,
        }
    }

    /// Keeps the first fault, unless that only says that the client has stopped.
    fn fail(&mut self, fault: Fault) {
        use Code::*;
        let is_aftermath = |fault: &Fault| {
            matches!(
                fault.code,
                RD_KAFKA_RESP_ERR__FATAL | RD_KAFKA_RESP_ERR__PURGE_QUEUE | RD_KAFKA_RESP_ERR__PURGE_INFLIGHT
            )
        };
        if self.fault.as_ref().is_none_or(is_aftermath) {
            self.fault = Some(fault);
        }
    }
}

/// Each record on its way holds a reference, so this is dropped, and answers, when the last is accounted for.
struct Tally {
    delivery: Mutex<Delivery>,
    /// Why the records after those that were queued were not.
    unqueued: Mutex<Option<Fault>>,
    answer: Option<oneshot::Sender<Delivery>>,
    _client: Arc<Client>,
}

impl Drop for Tally {
    fn drop(&mut self) {
        let mut delivery = std::mem::take(self.delivery.get_mut());
        delivery.fault = delivery.fault.or(self.unqueued.get_mut().take());
        if let Some(answer) = self.answer.take() {
            let _ = answer.send(delivery);
        }
    }
}

fn field(vtype: rd_kafka_vtype_t, u: rd_kafka_vu_s__bindgen_ty_1) -> rd_kafka_vu_t {
    rd_kafka_vu_t { vtype, u }
}

fn bytes(vtype: rd_kafka_vtype_t, bytes: Option<&[u8]>) -> rd_kafka_vu_t {
    let (ptr, size) = bytes.map_or((std::ptr::null_mut(), 0), |bytes| (bytes.as_ptr().cast_mut().cast(), bytes.len()));
    field(vtype, rd_kafka_vu_s__bindgen_ty_1 { mem: rd_kafka_vu_s__bindgen_ty_1__bindgen_ty_1 { ptr, size } })
}

impl Client {
    /// Queues the records before it returns. It stops at the first that cannot be queued.
    pub fn send<'a>(
        self: &Arc<Self>,
        topic: &str,
        partition: u32,
        records: impl Iterator<Item = RecordRef<'a>>,
    ) -> oneshot::Receiver<Delivery> {
        type Value = rd_kafka_vu_s__bindgen_ty_1;
        let ((answer, delivered), topic) = (oneshot::channel(), c_text(topic));
        let tally = Arc::new(Tally {
            delivery: Mutex::default(),
            unqueued: Mutex::default(),
            answer: Some(answer),
            _client: self.clone(),
        });
        let (mut fields, mut names) = (Vec::new(), Vec::new());
        for record in records {
            let reference = Arc::into_raw(tally.clone());
            names.clear();
            names.extend(record.body.headers().map(|(name, _)| c_text(&String::from_utf8_lossy(name))));
            fields.clear();
            fields.extend([
                field(RD_KAFKA_VTYPE_TOPIC, Value { cstr: topic.as_ptr() }),
                field(RD_KAFKA_VTYPE_PARTITION, Value { i32_: partition as i32 }),
                field(RD_KAFKA_VTYPE_MSGFLAGS, Value { i: RD_KAFKA_MSG_F_COPY }),
                field(RD_KAFKA_VTYPE_TIMESTAMP, Value { i64_: record.timestamp }),
                field(RD_KAFKA_VTYPE_OPAQUE, Value { ptr: reference.cast_mut().cast() }),
                bytes(RD_KAFKA_VTYPE_KEY, record.body.key()),
                bytes(RD_KAFKA_VTYPE_VALUE, record.body.value()),
            ]);
            fields.extend(names.iter().zip(record.body.headers()).map(|(name, (_, value))| {
                let (val, size) = value
                    .map_or((std::ptr::null(), 0), |value| (value.as_ptr().cast::<c_void>(), value.len() as isize));
                let header = rd_kafka_vu_s__bindgen_ty_1__bindgen_ty_2 { name: name.as_ptr(), val, size };
                field(RD_KAFKA_VTYPE_HEADER, Value { header })
            }));
            // SAFETY: all that the fields point to outlives the call, which copies it. The reference is taken back
            // once: here if the record is refused, and else by its report.
            unsafe {
                let error =
                    Owned(rd_kafka_produceva(self.handle.get(), fields.as_ptr(), fields.len()), rd_kafka_error_destroy);
                if let Err(fault) = Fault::check_error(error.0) {
                    *Arc::from_raw(reference).unqueued.lock() = Some(fault);
                    break;
                }
            }
        }
        delivered
    }

    /// Whether it can send no more, since the order of its records is in doubt.
    pub fn has_failed(&self) -> bool {
        has_failed(&self.handle)
    }
}

fn has_failed(client: &Handle) -> bool {
    // SAFETY: the client is live, and no text is asked for.
    unsafe { rd_kafka_fatal_error(client.get(), std::ptr::null_mut(), 0) != 0 }
}

/// A producer that has failed queues again the batches that were in flight, and would keep them until they time out.
/// So while this waits, it has them reported.
pub(super) async fn next_event(queue: &Queue) -> Event {
    while has_failed(&queue.client) {
        // SAFETY: the client is live.
        unsafe { rd_kafka_purge(queue.client.get(), RD_KAFKA_PURGE_F_QUEUE | RD_KAFKA_PURGE_F_NON_BLOCKING) };
        if let Ok(event) = tokio::time::timeout(PURGE_EVERY, queue.event()).await {
            return event;
        }
    }
    queue.event().await
}

/// False if the event is not a report of records.
pub(super) fn report(event: &Event) -> bool {
    // SAFETY: the event is live, and owns its messages. Each bears the reference that `send` gave it.
    unsafe {
        if rd_kafka_event_type(event.raw.0) != RD_KAFKA_EVENT_DR {
            return false;
        }
        while let Some(message) = rd_kafka_event_message_next(event.raw.0).as_ref() {
            let tally = Arc::from_raw(message._private.cast::<Tally>());
            let mut delivery = tally.delivery.lock();
            delivery.may_have_landed |=
                rd_kafka_message_status(message) != rd_kafka_msg_status_t::RD_KAFKA_MSG_STATUS_NOT_PERSISTED;
            match (Fault::check(number(&raw const message.err), std::ptr::null()), u64::try_from(message.offset)) {
                (Ok(()), Ok(_)) if delivery.fault.is_some() => {}
                (Ok(()), Ok(offset)) => {
                    delivery.landed += 1;
                    delivery.last_offset = Some(offset);
                }
                // A resend that the broker knew again has no offset.
                (Ok(()), _) => delivery.fail(Fault::of(Code::RD_KAFKA_RESP_ERR_DUPLICATE_SEQUENCE_NUMBER)),
                (Err(fault), _) => delivery.fail(fault),
            }
        }
        true
    }
}
