//! Sends records, and gathers what became of them.

use std::ffi::c_void;
use std::sync::Arc;

use parking_lot::Mutex;
use rdkafka::bindings::rd_kafka_vtype_t::*;
use rdkafka::bindings::*;
use tokio::sync::oneshot;
use weirgate_record::Chunk;

use super::{Client, Code, Event, Fault, Owned, c_text, number, rd_kafka_fatal_error};

#[derive(Clone, Debug, Default)]
pub struct Delivery {
    /// Of the records that are known to have landed.
    pub last_offset: Option<u64>,
    pub may_have_landed: bool,
    pub fault: Option<Fault>,
}

/// Each record on its way holds a reference, so this is dropped, and answers, when the last is accounted for.
struct Tally {
    delivery: Mutex<Delivery>,
    answer: Option<oneshot::Sender<Delivery>>,
    _client: Arc<Client>,
}

impl Drop for Tally {
    fn drop(&mut self) {
        let _ = self.answer.take().map(|answer| answer.send(std::mem::take(self.delivery.get_mut())));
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
    pub fn send(self: &Arc<Self>, topic: &str, partition: u32, chunks: &[Chunk]) -> oneshot::Receiver<Delivery> {
        type Value = rd_kafka_vu_s__bindgen_ty_1;
        let ((answer, delivered), topic) = (oneshot::channel(), c_text(topic));
        let tally = Arc::new(Tally { delivery: Mutex::default(), answer: Some(answer), _client: self.clone() });
        let (mut fields, mut names) = (Vec::new(), Vec::new());
        for record in chunks.iter().flat_map(Chunk::records) {
            let reference = Arc::into_raw(tally.clone());
            names.clear();
            names.extend(record.body.headers().map(|(name, _)| c_text(&String::from_utf8_lossy(name))));
            fields.clear();
            fields.extend([
                field(RD_KAFKA_VTYPE_TOPIC, Value { cstr: topic.as_ptr() }),
                field(RD_KAFKA_VTYPE_PARTITION, Value { i32_: partition as i32 }),
                field(RD_KAFKA_VTYPE_MSGFLAGS, Value { i: RD_KAFKA_MSG_F_COPY }),
                field(RD_KAFKA_VTYPE_TIMESTAMP, Value { i64_: record.timestamp.max(0) }),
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
                    Arc::from_raw(reference).delivery.lock().fault.get_or_insert(fault);
                    break;
                }
            }
        }
        delivered
    }

    /// Whether it can send no more, since the order of its records is in doubt.
    pub fn has_failed(&self) -> bool {
        // SAFETY: the client is live, and no text is asked for.
        unsafe { rd_kafka_fatal_error(self.handle.get(), std::ptr::null_mut(), 0) != 0 }
    }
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
                (Ok(()), Ok(offset)) => delivery.last_offset = delivery.last_offset.max(Some(offset)),
                // A resend that the broker knew again has no offset.
                (Ok(()), _) => {
                    delivery.fault.get_or_insert(Fault::of(Code::RD_KAFKA_RESP_ERR_DUPLICATE_SEQUENCE_NUMBER));
                }
                (Err(fault), _) => _ = delivery.fault.get_or_insert(fault),
            }
        }
        true
    }
}
