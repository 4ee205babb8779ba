//! What a replica can see of the node that it runs on.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weirgate_ids::{NodeId, Offset};
use weirgate_manifest::Manifest;

/// This is the present moment, on both of a node's clocks.
#[derive(Clone, Copy)]
pub struct Now {
    pub instant: Instant,
    /// Milliseconds since 1970. Segments' ages go by this clock, which can jump.
    pub time_of_day: i64,
}

/// This is a node's part in one partition of a table.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Role {
    #[default]
    Absent,
    /// The partition is no longer placed on this node, which serves it until those that it is placed on do.
    Leaving,
    Follower,
    /// The node also merges segments, and drops those that are too old.
    Lead,
}

/// These are the settings that a replica goes by. Any of them can change between two steps.
#[derive(Clone, Copy, Default)]
pub struct Settings {
    pub role: Role,
    pub is_paused: bool,
    /// The number of the table's seeks that the catalog has counted.
    pub seeks: u64,
    /// Whether it stops when the log has lost records that it has not read. Otherwise it counts them and goes on.
    pub stops_at_loss: bool,
    /// Whether it stops before a record that does not fit. Otherwise it keeps that record as a reject and goes on.
    pub stops_at_reject: bool,
    /// Rows are stored once the oldest of them has waited this long, or their records take so many bytes in the log.
    pub seal_after: Duration,
    pub seal_at_log_bytes: Option<u64>,
    /// Segments that were sealed longer ago than this are dropped.
    pub max_age: Option<Duration>,
    /// Whether every node of the cluster understands a mark of damage in a manifest.
    pub can_mark_damage: bool,
    /// The node is stopping, so it begins no merge.
    pub is_stopping: bool,
    /// The table's replica on this node has ended, and another takes its place. Only seeks are still carried out.
    pub has_ended: bool,
}

/// These are the rows that have been read since the last segment was given an end.
#[derive(Clone, Copy)]
pub struct OpenRun {
    pub start: Offset,
    pub end: Offset,
    /// What their records take in the log.
    pub log_bytes: u64,
    /// When the first of them was read.
    pub since: Instant,
}

/// This is one partition's rows, and the node around them. Each call works on memory, and returns at once.
pub trait Host {
    fn settings(&self) -> Settings;

    fn is_alive(&self, node: NodeId) -> bool;

    /// Says whether another node may have a replica of this partition.
    fn may_another_hold(&self) -> bool;

    /// Returns the end that the log has last announced.
    fn known_end(&self) -> Option<Offset>;

    /// Says whether the node has memory for more rows. If it has none, this call also asks for some rows to be stored,
    /// which will make room.
    fn find_room(&self) -> bool;

    /// Returns the next offset to read, or `None` until the rows have been loaded.
    fn position(&self) -> Option<Offset>;

    /// Returns the manifest that the rows were last brought in line with.
    fn applied_manifest(&self) -> Arc<Manifest>;

    fn open_run(&self) -> Option<OpenRun>;

    /// Returns the end of the first run of rows that is closed and not yet stored.
    fn first_closed_end(&self) -> Option<Offset>;

    /// Says whether retention took any offsets before `end`, and after the stored ones, before this replica read them.
    fn has_lost_before(&self, end: Offset) -> bool;

    /// Returns the offsets of some segments that are worth merging. They were sealed within `longest_span` of each
    /// other.
    fn next_to_merge(&self, longest_span: Option<Duration>) -> Option<Range<Offset>>;

    /// Says whether this node has found any of a manifest's files to be damaged.
    fn knows_of_damage(&self, manifest: &Manifest) -> bool;

    /// Closes the open run, if it starts before `offset`.
    fn close_run_before(&self, offset: Offset);

    /// Moves the position to `start`, and counts the offsets before that as lost.
    fn lose_until(&self, start: Offset);

    /// Drops all the partition's rows.
    fn release(&self);
}
