//! Turns failures of the transport into errors that say whether the call may have been carried out.
//!
//! [`Reason::Unavailable`] promises that the call was not carried out, so it can safely be made again.
//! [`Reason::Interrupted`] means that the client cannot know.

use http::{StatusCode, Uri};
use tonic::Status;

use crate::{Error, Reason};

/// Converts a failed call's status to an error, whose reason tells a call that never reached a server from one that may
/// have been carried out.
pub fn explain(status: Status) -> Error {
    for cause in std::iter::successors(std::error::Error::source(&status), |cause| cause.source()) {
        // This crate's own errors, such as a failure to connect, come back wrapped in the transport's errors.
        if let Some(error) = cause.downcast_ref::<Error>() {
            return error.clone();
        }
        let h2_error = cause.downcast_ref::<h2::Error>();
        if h2_error.is_some_and(is_other_protocol) {
            let advice = "if it has TLS, write https://; otherwise check the address, and any proxy's route for gRPC";
            return Error::new(
                Reason::Unavailable,
                format!("what answered is not weirgate, or not in plain HTTP/2; {advice}"),
            );
        }
        let was_never_sent = cause.downcast_ref::<hyper::Error>().is_some_and(hyper::Error::is_canceled);
        if was_never_sent || h2_error.is_some_and(was_refused) {
            let advice =
                "check that it is running. One that always does so is not weirgate, or is a proxy without HTTP/2";
            return Error::new(Reason::Unavailable, format!("the server closed the connection; {advice}"));
        }
    }
    status.into()
}

/// Returns true if the other end does not speak HTTP/2. The first bytes of any other protocol are read as the header of
/// a frame that is too large.
fn is_other_protocol(error: &h2::Error) -> bool {
    error.is_library() && error.reason() == Some(h2::Reason::FRAME_SIZE_ERROR)
}

/// Returns true if the server has said, with `GOAWAY` or `REFUSED_STREAM`, that it did not process the call.
fn was_refused(error: &h2::Error) -> bool {
    error.is_remote() && (error.is_go_away() || error.reason() == Some(h2::Reason::REFUSED_STREAM))
}

/// Returns the error for a response that is not gRPC, and so came from a proxy or another web server at `origin`.
pub fn not_weirgate(origin: &Uri, status: StatusCode) -> Error {
    let reason = match status.as_u16() {
        401 => Reason::Unauthenticated,
        403 => Reason::PermissionDenied,
        413 => Reason::TooLarge,
        300..500 => Reason::Unavailable,
        // With any other status, a proxy may have passed the call on before it failed.
        _ => Reason::Interrupted,
    };
    let server = origin.authority().map_or("", |authority| authority.as_str());
    let advice = "check the address, and any proxy's route for gRPC";
    Error::new(reason, format!("what answered at {server} is not weirgate: it said HTTP {status}; {advice}"))
}

/// Returns the error for a streaming call that the server ended while more responses were expected.
pub fn ended_early() -> Error {
    Error::new(Reason::Interrupted, "the server ended the call")
}
