//! Checks a client's settings, and creates the client with the callbacks that write to weirgate's log.

use std::ffi::{c_char, c_int, c_void};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::bindings::*;

use super::handle::{Handle, Owned};
use super::strings::{from_c_string, to_c_string};

/// librdkafka gets a buffer of this size in which to say why it refuses something.
const REASON_BYTES: usize = 512;
/// This is syslog's level for debugging. librdkafka logs at it only if the user gives `-X debug=...`.
const DEBUG_LEVEL: c_int = 7;
/// The process warns of a broker's quota at most this often.
const THROTTLE_WARNING_INTERVAL: Duration = Duration::from_secs(30);

/// librdkafka has two kinds of client. Both can make admin calls.
#[derive(Clone, Copy)]
pub enum ClientKind {
    Consumer,
    Producer,
}

/// Says why librdkafka refuses a setting.
#[derive(Debug)]
pub enum SettingError {
    /// librdkafka has no setting of that name.
    Unknown,
    /// The value is not valid. The text is librdkafka's reason, which may quote the value and so reveal a secret.
    Invalid(String),
}

/// Fails if librdkafka would refuse a setting. This creates no client.
pub fn check_setting(name: &str, value: &str) -> Result<(), SettingError> {
    Config::new().set(name, value)
}

/// Collects the settings of a client that has yet to be created.
pub struct Config {
    raw: Owned<rd_kafka_conf_t>,
}

impl Config {
    pub fn new() -> Self {
        // SAFETY: the call takes no arguments.
        let raw = unsafe { rd_kafka_conf_new() };
        Self { raw: Owned::new(raw, rd_kafka_conf_destroy) }
    }

    pub fn set(&self, name: &str, value: &str) -> Result<(), SettingError> {
        let name = to_c_string(name);
        let value = to_c_string(value);
        let mut why = [0; REASON_BYTES];
        // SAFETY: the strings outlive the call, and `why` has the length given.
        match unsafe { rd_kafka_conf_set(self.raw.ptr, name.as_ptr(), value.as_ptr(), why.as_mut_ptr(), why.len()) } {
            rd_kafka_conf_res_t::RD_KAFKA_CONF_OK => Ok(()),
            rd_kafka_conf_res_t::RD_KAFKA_CONF_UNKNOWN => Err(SettingError::Unknown),
            rd_kafka_conf_res_t::RD_KAFKA_CONF_INVALID => {
                // SAFETY: librdkafka has written a C string to `why`.
                let reason = unsafe { from_c_string(why.as_ptr()) };
                Err(SettingError::Invalid(reason))
            }
        }
    }

    /// Creates a client, which will put its delivery reports and errors on its main queue.
    ///
    /// The error is librdkafka's reason for refusing the settings.
    pub fn into_client(mut self, kind: ClientKind) -> Result<Handle, String> {
        let kind = match kind {
            ClientKind::Consumer => rd_kafka_type_t::RD_KAFKA_CONSUMER,
            ClientKind::Producer => rd_kafka_type_t::RD_KAFKA_PRODUCER,
        };
        let mut why = [0; REASON_BYTES];
        // SAFETY: the settings are live, and `why` has the length given.
        let client = unsafe {
            rd_kafka_conf_set_log_cb(self.raw.ptr, Some(log_debug_line));
            rd_kafka_conf_set_throttle_cb(self.raw.ptr, Some(warn_of_throttling));
            rd_kafka_conf_set_events(self.raw.ptr, RD_KAFKA_EVENT_DR | RD_KAFKA_EVENT_ERROR);
            rd_kafka_new(kind, self.raw.ptr, why.as_mut_ptr(), why.len())
        };
        if client.is_null() {
            // SAFETY: librdkafka has written a C string to `why`.
            return Err(unsafe { from_c_string(why.as_ptr()) });
        }
        // The settings pass to the client only if one is created. They must then not be destroyed here.
        self.raw.ptr = std::ptr::null_mut();
        Ok(Handle::new(Owned::new(client, rd_kafka_destroy)))
    }
}

/// Logs librdkafka's debugging lines. Its other lines are dropped, because what matters in them also comes as an error.
unsafe extern "C" fn log_debug_line(
    _client: *const rd_kafka_t,
    level: c_int,
    _facility: *const c_char,
    line: *const c_char,
) {
    if level == DEBUG_LEVEL {
        // SAFETY: librdkafka passes a C string.
        tracing::info!("kafka: {}", unsafe { from_c_string(line) });
    }
}

/// Warns that a broker is delaying a client because of a quota, unless there has been such a warning recently.
unsafe extern "C" fn warn_of_throttling(
    client: *mut rd_kafka_t,
    broker: *const c_char,
    _broker_id: i32,
    delay_ms: c_int,
    _opaque: *mut c_void,
) {
    static WARNED_AT: Mutex<Option<Instant>> = Mutex::new(None);
    let mut warned_at = WARNED_AT.lock();
    if delay_ms > 0 && warned_at.is_none_or(|time| time.elapsed() > THROTTLE_WARNING_INTERVAL) {
        *warned_at = Some(Instant::now());
        // SAFETY: librdkafka passes a live client.
        let name = unsafe { from_c_string(rd_kafka_name(client)) };
        // SAFETY: librdkafka passes a C string.
        let broker = unsafe { from_c_string(broker) };
        // A client's name is its `client.id`, followed by `#`, its kind and a number.
        let id = name.split('#').next().unwrap_or_default();
        tracing::warn!(
            "broker {broker} delays client.id {id} by {delay_ms} ms, for a quota; an admin can raise it with kafka-configs.sh"
        );
    }
}
