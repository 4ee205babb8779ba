//! What goes into a replica, and what comes out.

use std::ops::Range;
use std::sync::Arc;

use weirgate_api::{CopySource, Error};
use weirgate_ids::Offset;
use weirgate_manifest::{Change, Manifest, Segment};

use crate::Result;

/// This is something that a replica wants done. Each kind of I/O is answered by exactly one [`Event`].
///
/// At most three are under way at once: a `Read` or a `Take`, a `FetchManifest`, and one of the others.
pub enum Action {
    /// Read the log, and keep the records for a `Take`. If that is not among the next actions, drop them.
    Read { from: Offset },
    /// Decode the records that were just read into the rows, whose position is `from`. With `stops_at_reject`, stop
    /// before a record that does not fit. No reject before `passed_until` stops it.
    Take { from: Offset, stops_at_reject: bool, passed_until: Offset },
    /// Get the manifest as it is now. `base` is an earlier one, on which `change` is proposed first if there is one.
    FetchManifest { base: Arc<Manifest>, change: Option<Change> },
    /// Propose a change on the grounds of `base`, and get the manifest as it is afterwards.
    Propose { base: Arc<Manifest>, change: Change },
    /// Get the files of the segments of `manifest` that the rows lack, and keep them for an `Apply`.
    ///
    /// A segment that lies within `read` can be made from the replica's own rows, and then has the source `own_source`.
    /// One that it has just uploaded needs no work. Any other is downloaded.
    Gather { manifest: Arc<Manifest>, read: Range<Offset>, own_source: CopySource },
    /// Put the segments that were gathered in the place of the rows and segments that they cover.
    Apply { manifest: Arc<Manifest> },
    /// Write a segment's files to the store.
    Upload(Upload),
    /// Delete these files from the store. Any that are left go in a later garbage collection.
    Delete(Vec<String>),
    /// Check the damaged files of `manifest` again, and rebuild one segment that is not among `beyond_repair`.
    Repair { manifest: Arc<Manifest>, beyond_repair: Vec<Segment> },
    /// Tell the caller of a request how it ended.
    Reply(RequestId, Result<()>),
    /// End the table's replica on this node, and load another. An upsert table cannot take rows back in any other way.
    Reload,
}

/// This says what an uploaded segment is made of.
#[derive(Clone)]
pub enum Upload {
    /// The rows that the replica has read at these offsets.
    Rows(Range<Offset>),
    /// The stored segments at these offsets, as one.
    Merged(Range<Offset>),
    /// The first offsets of one segment of `manifest`, which a seek cuts short.
    FirstPart { manifest: Arc<Manifest>, offsets: Range<Offset> },
}

/// This is something that has happened.
pub enum Event {
    /// A read may get further now, because the log has more records or memory has been freed.
    Readable,
    /// Something that the [`Host`](crate::Host) shows has changed, such as a setting or which nodes are alive.
    HostChanged,
    /// Another replica has reported that it knows this revision of the manifest.
    HeardOfRevision(u64),
    /// The manifest may have had a change that no report will tell of, as when a node dies.
    ManifestMayHaveChanged,
    /// Someone else on this node has been told the manifest.
    SawManifest(Arc<Manifest>),
    Request(RequestId, Request),
    /// A request's caller has left.
    Cancel(RequestId),
    /// The store takes no files, so seeks are to fail and not wait for it.
    StoreStalled(Error),

    Read(ReadOutcome),
    Taken(TakeOutcome),
    Fetched(Result<Arc<Manifest>>),
    /// After an error, the change may or may not have been taken.
    Proposed(Result<Arc<Manifest>>),
    Gathered(Result<Gathered>),
    /// `Ok(false)` means that an upsert table has served rows that the stored ones contradict, and must be reloaded.
    Applied(Result<bool>),
    Uploaded(Result<Offer>),
    Deleted,
    Repaired(Result<Repaired>),
}

pub enum ReadOutcome {
    Records,
    AtEnd,
    /// Retention has removed the offset, and the log now begins at `start`.
    Trimmed {
        start: Offset,
    },
    /// The log has gone back, and now ends before the offset.
    PastEnd {
        end: Offset,
    },
    StreamDeleted,
    Failed(String),
}

pub enum TakeOutcome {
    Moved,
    /// The very next record does not fit.
    Rejected {
        offset: Offset,
        reason: String,
    },
    /// Nothing was taken, because the records have a gap where compaction may have removed a delete.
    MayHideDeletes,
    Failed(String),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Gathered {
    All,
    /// The store lacks some of the files, or they have changed. The other segments can still be applied.
    SomeDamaged,
}

/// This is a segment whose files are in the store, and which the manifest does not have yet.
pub struct Offer {
    pub segment: Segment,
    /// See [`Manifest::covered_until`].
    pub covered_until: Offset,
}

pub enum Repaired {
    /// This segment can take the place of a damaged one.
    Rebuilt(Offer),
    /// No segment could be rebuilt, and these are still damaged. There may be none.
    StillDamaged(Vec<Segment>),
}

/// The driver gives each request a number that no other has.
pub type RequestId = u64;

/// This is something that a caller waits for. It gets exactly one [`Action::Reply`], unless it is cancelled.
#[derive(Clone, Copy)]
pub enum Request {
    /// Have the rows before this offset stored, by whichever replica. Only rows that have been read by now count.
    Seal {
        until: Offset,
    },
    /// Fetch the manifest, and bring the rows in line with it.
    Refresh,
    /// Read past the record at this offset, even if it does not fit.
    ReadPast(Offset),
    /// Rebuild all the damaged segments that can be rebuilt.
    Repair,
    Seek(SeekTarget),
}

/// This is a seek in one partition, which some replica has checked.
#[derive(Clone, Copy)]
pub struct SeekTarget {
    /// This tells the seek from any other, so that it can be asked for twice.
    pub id: u64,
    pub to: Offset,
    /// The first offset that the log has.
    pub log_start: Offset,
    /// The position and the generation that the check found. The seek holds for that generation only, and it keeps all
    /// the rows that are before both `from` and `to`.
    pub from: Offset,
    pub generation: u64,
}
