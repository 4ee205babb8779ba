//! Defines the error that every call can return, and converts it to and from a gRPC status.

use std::collections::HashMap;
use std::fmt;

use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

/// The domain of the `ErrorInfo` detail in which a gRPC status carries the reason.
const DOMAIN: &str = "weirgate";
/// A status's message is cut to this length. The message and the details travel in HTTP headers, whose size peers
/// limit.
const MAX_STATUS_MESSAGE_BYTES: usize = 2000;

/// Defines [`Reason`] from lines of the form `Variant = "NAME_ON_THE_WIRE", GrpcCode, http_status;`.
macro_rules! reasons {
    ($($(#[$doc:meta])* $variant:ident = $name:literal, $code:ident, $http:literal;)*) => {
        /// Why a call failed. Its name is stable, so programs can act on it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Reason {
            $($(#[$doc])* $variant,)*
        }

        impl Reason {
            #[doc(hidden)]
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// Returns the name that is sent on the wire, such as `NO_SUCH_STREAM`.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            fn code(self) -> Code {
                match self { $(Self::$variant => Code::$code,)* }
            }

            #[doc(hidden)]
            pub fn http_status(self) -> u16 {
                match self { $(Self::$variant => $http,)* }
            }
        }
    };
}

reasons! {
    /// A name, setting, position or input cannot be used as given.
    InvalidArgument = "INVALID_ARGUMENT", InvalidArgument, 400;
    /// A record or request is over its limit.
    TooLarge = "TOO_LARGE", InvalidArgument, 413;
    /// No stream has that name.
    NoSuchStream = "NO_SUCH_STREAM", NotFound, 404;
    /// The stream has no partition of that number.
    NoSuchPartition = "NO_SUCH_PARTITION", NotFound, 404;
    /// The stream has no group of that name.
    NoSuchGroup = "NO_SUCH_GROUP", NotFound, 404;
    /// No table has that name.
    NoSuchTable = "NO_SUCH_TABLE", NotFound, 404;
    /// The table has no row with that key.
    NoSuchRow = "NO_SUCH_ROW", NotFound, 404;
    /// The newest record of that key did not fit its table, so the key's row is not known.
    Rejected = "REJECTED", FailedPrecondition, 409;
    /// The server has no such call or route.
    NoSuchCall = "NO_SUCH_CALL", Unimplemented, 404;
    /// A stream of that name exists.
    StreamExists = "STREAM_EXISTS", AlreadyExists, 409;
    /// A group of that name exists.
    GroupExists = "GROUP_EXISTS", AlreadyExists, 409;
    /// A table of that name exists.
    TableExists = "TABLE_EXISTS", AlreadyExists, 409;
    /// A table reads the stream, so it cannot be deleted.
    StreamInUse = "STREAM_IN_USE", FailedPrecondition, 409;
    /// An alias names the table, so it cannot be deleted.
    TableInUse = "TABLE_IN_USE", FailedPrecondition, 409;
    /// One of an alias's tables lacks offsets that another has.
    HistoriesDiffer = "HISTORIES_DIFFER", FailedPrecondition, 409;
    /// No node has the store that holds the tables' files.
    NoStore = "NO_STORE", FailedPrecondition, 409;
    /// A table did not become as fresh as was asked, in the time allowed.
    TooStale = "TOO_STALE", FailedPrecondition, 503;
    /// A query ran for longer than its timeout.
    TimedOut = "TIMED_OUT", DeadlineExceeded, 504;
    /// The group exists, with another order.
    OrderDiffers = "ORDER_DIFFERS", FailedPrecondition, 409;
    /// The stream was deleted and made again, so the group or table needs a seek.
    StreamReplaced = "STREAM_REPLACED", FailedPrecondition, 409;
    /// The server needs a token, and the call has none that it knows.
    Unauthenticated = "UNAUTHENTICATED", Unauthenticated, 401;
    /// The token lacks a right; or Kafka refused a login, or its ACLs do not allow what is needed.
    PermissionDenied = "PERMISSION_DENIED", PermissionDenied, 403;
    /// The server was not started with `--manage-topics`.
    NotManaged = "NOT_MANAGED", FailedPrecondition, 403;
    /// The offset is before the partition's start or after its end.
    OffsetOutOfRange = "OFFSET_OUT_OF_RANGE", OutOfRange, 400;
    /// A cursor cannot be put at that offset, which is outside its partition.
    InvalidCursorOffset = "INVALID_CURSOR_OFFSET", OutOfRange, 400;
    /// A drain cannot end without an operator.
    Stuck = "STUCK", FailedPrecondition, 409;
    /// A drain ended, and some of its records were not run: it was stopped, or retention removed them.
    Unfinished = "UNFINISHED", Aborted, 409;
    /// The cursor was moved back or deleted under its reader.
    CursorMoved = "CURSOR_MOVED", FailedPrecondition, 409;
    /// The call needs every node to run a later release than some do.
    UpgradeNeeded = "UPGRADE_NEEDED", FailedPrecondition, 409;
    /// There are as many of something as there may be, or a query needs more memory than it may have.
    LimitReached = "LIMIT_REACHED", ResourceExhausted, 429;
    /// The server's disk is full.
    DiskFull = "DISK_FULL", ResourceExhausted, 507;
    /// A write failed after some of its records were, or may have been, written.
    PartlyWritten = "PARTLY_WRITTEN", Internal, 500;
    /// Stored bytes cannot be read.
    Damaged = "DAMAGED", DataLoss, 500;
    /// The server's disk failed, or Kafka refused, in some other way.
    StorageFailed = "STORAGE_FAILED", Internal, 500;
    /// The call was not carried out, and can be made again.
    Unavailable = "UNAVAILABLE", Unavailable, 503;
    /// The call was interrupted, and may or may not have been carried out.
    Interrupted = "INTERRUPTED", Aborted, 503;
    /// Anything else, such as a reason that only a later version knows.
    Unknown = "UNKNOWN", Unknown, 500;
}

/// The error of a failed call. Its text says what went wrong and what to do next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    reason: Reason,
    message: String,
    outcome: Option<Box<PartialOutcome>>,
}

/// The part of its work that a call had done before it failed.
#[derive(Clone, Debug, PartialEq, Eq)]
enum PartialOutcome {
    /// A write had stored this many of its first records.
    Written(u64),
    /// A drain had ended with these records unfinished.
    Drained(Drained),
}

/// The counts of the records that a drain did not finish.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Drained {
    /// The number of keys that are held until an operator acts.
    pub held: u64,
    /// The number of dead letters that were written during the drain.
    pub dead_letters: u64,
    /// The number of records that were dropped during the drain, with no dead letter.
    pub dropped: u64,
    /// The number of offsets that retention removed during the drain, before they were finished.
    pub lost: u64,
}

impl Error {
    #[doc(hidden)]
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), outcome: None }
    }

    /// Turns this error into a [`Reason::PartlyWritten`], for a write that failed after its first `records` records.
    #[doc(hidden)]
    pub fn after_writing(self, records: u64) -> Self {
        let message = format!("the first {records} records were written, and then came {}: {self}", self.reason.name());
        Self { reason: Reason::PartlyWritten, message, outcome: Some(PartialOutcome::Written(records).into()) }
    }

    /// Creates a [`Reason::Unfinished`] error, which carries the counts of what a drain left.
    #[doc(hidden)]
    pub fn unfinished(message: impl Into<String>, drained: Drained) -> Self {
        Self {
            reason: Reason::Unfinished,
            message: message.into(),
            outcome: Some(PartialOutcome::Drained(drained).into()),
        }
    }

    /// For a [`Reason::PartlyWritten`] error, returns how many of the first records are known to be written. Some later
    /// records may be written too. Returns 0 if the error has no such count.
    pub fn written(&self) -> u64 {
        match self.outcome.as_deref() {
            Some(PartialOutcome::Written(records)) => *records,
            _ => 0,
        }
    }

    /// For a [`Reason::Unfinished`] error, returns what the drain left unfinished. Otherwise returns `None`.
    pub fn drained(&self) -> Option<Drained> {
        match self.outcome.as_deref() {
            Some(PartialOutcome::Drained(drained)) => Some(*drained),
            _ => None,
        }
    }

    /// Creates a [`Reason::InvalidArgument`] error.
    #[doc(hidden)]
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Reason::InvalidArgument, message)
    }

    /// Returns the kind of failure.
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// Returns true if the cause is a lost connection, or a server that is starting or stopping.
    pub fn is_transient(&self) -> bool {
        matches!(self.reason, Reason::Unavailable | Reason::Interrupted)
    }

    /// Returns true if the error may go away with time, because it is transient or is a fault of the server's storage.
    /// Readers keep retrying after such an error.
    pub fn may_pass(&self) -> bool {
        self.is_transient() || matches!(self.reason, Reason::DiskFull | Reason::StorageFailed)
    }
}

impl Reason {
    /// Returns the reason that has this name on the wire, or [`Reason::Unknown`] if none has.
    #[doc(hidden)]
    pub fn named(name: &str) -> Self {
        Self::ALL.iter().copied().find(|reason| reason.name() == name).unwrap_or(Self::Unknown)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

#[doc(hidden)]
impl From<Error> for Status {
    fn from(Error { reason, message, .. }: Error) -> Self {
        let details = ErrorDetails::with_error_info(reason.name(), DOMAIN, HashMap::new());
        let short_message = &message[..message.floor_char_boundary(MAX_STATUS_MESSAGE_BYTES)];
        Self::with_error_details(reason.code(), short_message, details)
    }
}

#[doc(hidden)]
impl From<Status> for Error {
    fn from(status: Status) -> Self {
        if let Some(info) = status.get_details_error_info() {
            return Self::new(Reason::named(&info.reason), status.message());
        }
        // A status with no details was made by the gRPC library, not by weirgate.
        match status.code() {
            Code::Unimplemented => Self::new(Reason::NoSuchCall, "the server does not know this call; upgrade it"),
            Code::OutOfRange => {
                let advice = "Send less in one call; or, if it is a record on Kafka that cannot be read, seek past it";
                Self::new(Reason::TooLarge, format!("a message is too large ({}). {advice}", status.message()))
            }
            _ => {
                // The innermost error says most about what broke. The first in the chain is the status itself.
                let chain = std::iter::successors(Some(&status as &dyn std::error::Error), |error| error.source());
                let cause = chain.skip(1).last().map_or(status.message().into(), ToString::to_string);
                Self::new(Reason::Interrupted, format!("the connection to the server broke ({cause})"))
            }
        }
    }
}
