//! Turns librdkafka's error codes and error objects into Rust's results.

use std::ffi::{c_char, c_int};

pub use rdkafka::bindings::rd_kafka_resp_err_t as Code;
use rdkafka::bindings::{rd_kafka_err2str, rd_kafka_error_string, rd_kafka_error_t};

use super::strings::from_c_string;

// This returns a plain number, because a broker can send a code that the bindings' enum lacks.
unsafe extern "C" {
    fn rd_kafka_error_code(error: *const rd_kafka_error_t) -> c_int;
}

/// This is the number of the code that means success.
pub const NO_ERROR: c_int = 0;

/// A fault is an error as librdkafka reports it. `Cluster::explain` turns one into an error for the user.
#[derive(Clone, Debug)]
pub struct Fault {
    /// A code below -1 is librdkafka's own, and has two underscores after `ERR` in its name. A broker sends the others.
    pub code: Code,
    pub text: String,
}

/// This is the result of a call on a librdkafka client.
pub type ClientResult<T> = Result<T, Fault>;

/// Reads a struct's error code as a plain number, because a broker can send a code that the bindings' enum lacks.
///
/// # Safety
/// `field` must be live.
pub unsafe fn read_code(field: *const Code) -> c_int {
    // SAFETY: the caller promises that the field is live. The enum is an `i32`.
    unsafe { field.cast::<c_int>().read() }
}

impl Fault {
    /// Makes a fault that has librdkafka's usual text for `code`.
    pub fn of(code: Code) -> Self {
        // SAFETY: `rd_kafka_err2str` returns a static string for any code.
        let text = unsafe { from_c_string(rd_kafka_err2str(code)) };
        Self { code, text }
    }

    /// Fails unless the error code `number` means success. The fault's text is `detail`, unless that is null.
    ///
    /// # Safety
    /// `detail` must be null or a C string.
    pub(super) unsafe fn check(number: c_int, detail: *const c_char) -> ClientResult<()> {
        match Code::try_from(number) {
            Ok(Code::RD_KAFKA_RESP_ERR_NO_ERROR) => Ok(()),
            Ok(code) if detail.is_null() => Err(Self::of(code)),
            Ok(code) => {
                // SAFETY: the caller promises that `detail` is a C string.
                let text = unsafe { from_c_string(detail) };
                Err(Self { code, text })
            }
            Err(_) => Err(Self { code: Code::RD_KAFKA_RESP_ERR_UNKNOWN, text: format!("error code {number}") }),
        }
    }

    /// Fails if an error object holds an error. A null pointer means success. This does not destroy the object.
    ///
    /// # Safety
    /// `error` must be null or live.
    pub(super) unsafe fn check_error(error: *const rd_kafka_error_t) -> ClientResult<()> {
        if error.is_null() {
            return Ok(());
        }
        // SAFETY: the caller promises that the error is live.
        unsafe { Self::check(rd_kafka_error_code(error), rd_kafka_error_string(error)) }
    }
}
