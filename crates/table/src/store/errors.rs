//! Makes the errors for a disk or a store that has failed, and for a damaged file. Each says what the user can do.

use std::error::Error as StdError;
use std::fmt::Display;
use std::io;
use std::path::Path;

use weirgate_api::{Error, Reason, text};

/// An error quotes at most this much of its cause.
const MAX_CAUSE_BYTES: usize = 400;

pub fn is_disk_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

/// Makes the error for a disk or a store that failed. It reads "cannot `action` `what`", and goes on with the deepest
/// cause of `error` and what to check.
pub fn storage_error(action: &str, what: impl Display, error: &(dyn StdError + 'static)) -> Error {
    error_with_advice(action, what, error, "check the store")
}

/// Makes the error for a call to S3 that failed.
pub fn s3_error(action: &str, what: impl Display, error: &(dyn StdError + 'static)) -> Error {
    use object_store::Error::{PermissionDenied, Unauthenticated};

    // `object_store` has no variant for a listing or a deletion that S3 refused, so the general advice names the access
    // key's rights too.
    let advice = match error.downcast_ref() {
        Some(PermissionDenied { .. } | Unauthenticated { .. }) => {
            "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and their rights"
        }
        _ => "check the store, the access key's rights, and AWS_ENDPOINT_URL or AWS_REGION",
    };
    error_with_advice(action, what, error, advice)
}

/// Makes an error that ends with `advice`, unless the cause is a full disk, which has its own reason and advice.
fn error_with_advice(action: &str, what: impl Display, error: &(dyn StdError + 'static), advice: &str) -> Error {
    let mut cause = error;
    while let Some(source) = cause.source() {
        cause = source;
    }
    let is_full = cause.downcast_ref().is_some_and(is_disk_full);
    let reason = if is_full { Reason::DiskFull } else { Reason::StorageFailed };
    let advice = if is_full { "free some space" } else { advice };
    let one_line = cause.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
    let brief = summarize_s3_xml(&one_line).unwrap_or(one_line);
    Error::new(reason, format!("cannot {action} {what}: {}; {advice}", text::cut(&brief, MAX_CAUSE_BYTES)))
}

/// Replaces the XML in an error from S3 with its code and its message, which leaves out the long ids that follow them.
/// Returns `None` if `message` has no such XML.
fn summarize_s3_xml(message: &str) -> Option<String> {
    let code = xml_element(message, "Code")?;
    let explanation = xml_element(message, "Message").unwrap_or_default();
    let before_xml = message.split('<').next().unwrap_or_default().trim();
    Some(format!("{before_xml} {code} ({explanation})"))
}

/// Returns the text of the first element called `name`.
fn xml_element<'a>(xml: &'a str, name: &str) -> Option<&'a str> {
    let (_, after_tag) = xml.split_once(&format!("<{name}>"))?;
    let (content, _) = after_tag.split_once('<')?;
    Some(content)
}

/// Makes the cause of an error for a call to the store that took too long.
pub fn timed_out() -> io::Error {
    io::Error::other("it does not answer in time")
}

/// Makes the error for a table's file that is missing, or is not as it was written.
pub fn damaged(what: impl Display, cause: impl Display) -> Error {
    let advice =
        "The table rebuilds it if the stream still has its records, and otherwise `weirgate lag` says what to do";
    Error::new(Reason::Damaged, format!("{what} cannot be read: {cause}. {advice}"))
}

/// Makes the error for a table's file that could not be read. Only a missing file counts as damage, because a disk that
/// fails now may still have the file intact.
pub fn read_error(file: &Path, error: &io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::NotFound => damaged(file.display(), error),
        _ => storage_error("read", file.display(), error),
    }
}
