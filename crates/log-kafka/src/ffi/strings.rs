//! Converts between Rust's strings and C's.

use std::ffi::{CStr, CString, c_char};

/// Copies a C string, replacing any bytes that are not UTF-8. A null pointer becomes the empty string.
///
/// # Safety
/// `text` must be null or a C string.
pub unsafe fn from_c_string(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: the caller promises that a pointer which is not null is a C string.
    let text = unsafe { CStr::from_ptr(text) };
    text.to_string_lossy().into()
}

/// Copies `text` into a C string. Any NUL characters are left out, because a C string cannot hold them.
pub fn to_c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "")).unwrap_or_default()
}
