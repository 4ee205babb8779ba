//! Decides which proposed changes a manifest accepts, and applies them.
//!
//! Replicas propose changes concurrently, each based on the version of the manifest that it last saw. A change is
//! accepted only if the parts of that version on which it depends are still current.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use weirgate_ids::Offset;

use crate::{Manifest, ManifestVersion, Segment};

/// The range of changed segments, for a change that touches only the manifest's other fields.
const NO_SEGMENTS: Range<Offset> = 0..0;

/// A change to a manifest that a replica proposes.
///
/// A replica may propose the same change twice, if the first reply is lost. The second time the change is refused, or
/// does no harm.
#[derive(Clone, Serialize, Deserialize)]
pub enum Change {
    /// Sets where the next segment ends and which node writes it. This also takes a segment over from a failed writer.
    Cut { end: Offset, writer: Option<u64> },
    /// Stores the segment that has been cut. The first offer that fits the cut is accepted, whichever node wrote it.
    Store(Segment),
    /// Stores a merged or rebuilt segment in place of the segments that cover the same offsets.
    Replace { segment: Segment, covered_until: Offset },
    /// Drops the segments that end at or before this offset.
    Expire(Offset),
    /// Moves the position to `to`, and drops the segments that end after it.
    ///
    /// `last` becomes the last segment. It is the range that a seek forward skips, or what a seek back leaves of the
    /// segment that `to` is in.
    Seek { id: u64, to: Offset, last: Option<Segment> },
    /// Records that the log has gone back behind the table, and now ends at this offset.
    WentBack(Offset),
    /// Changes nothing but the counters. That voids every merge and seek that is under way, so that their files can be
    /// deleted.
    Bar,
    /// Dismisses the rejects of the segments that end at or before this offset. This needs feature level 2.
    Dismiss(Offset),
    /// Records where the first damaged segment starts, or that no segment is damaged. This needs feature level 2.
    Damaged(Option<Offset>),
}

impl Change {
    /// Returns the segment that the change would add to the manifest.
    pub fn offered_segment(&self) -> Option<&Segment> {
        match self {
            Self::Store(segment) | Self::Replace { segment, .. } => Some(segment),
            Self::Seek { last, .. } => last.as_ref(),
            _ => None,
        }
    }

    /// Returns true if the change counts toward [`Manifest::rewrites`]. Only a cut and a store do not, because they
    /// only work toward appending a segment.
    fn is_rewrite(&self) -> bool {
        !matches!(self, Self::Cut { .. } | Self::Store(_))
    }
}

impl Manifest {
    /// Applies a change that a replica has proposed, based on the version `known`.
    ///
    /// Returns the offsets whose segments have changed, which may be an empty range. Returns `None`, and leaves the
    /// manifest as it was, if the change is refused.
    pub fn change(&mut self, known: ManifestVersion, change: &Change) -> Option<Range<Offset>> {
        if !self.accepts(known, change) {
            return None;
        }
        let changed_offsets = match change {
            Change::Cut { end, writer } => {
                self.cut = Some(*end);
                self.writer = *writer;
                NO_SEGMENTS
            }
            Change::Store(segment) => self.append_segment(segment),
            Change::Replace { segment, covered_until } => self.replace_segments(segment, *covered_until),
            Change::Expire(until) => {
                self.segments.retain(|segment| segment.end > *until);
                0..*until
            }
            Change::Seek { id, to, last } => self.seek_to(*id, *to, last.as_ref()),
            Change::WentBack(end) => {
                self.went_back_to = Some(*end);
                NO_SEGMENTS
            }
            Change::Bar => NO_SEGMENTS,
            Change::Dismiss(until) => self.dismiss_rejects(*until),
            Change::Damaged(start) => {
                self.damaged_from = *start;
                NO_SEGMENTS
            }
        };
        self.revision += 1;
        if change.is_rewrite() {
            self.rewrites += 1;
        }
        Some(changed_offsets)
    }

    /// Raises the version of the manifest's columns to `columns`, and starts a new generation. Returns false, and
    /// changes nothing, if the manifest has that version or a later one already.
    pub fn widen(&mut self, columns: u32) -> bool {
        if columns <= self.columns {
            return false;
        }
        self.columns = columns;
        self.revision += 1;
        self.start_generation();
        true
    }

    /// Returns true if everything that `change` depends on is still as it was in the version `known`.
    fn accepts(&self, known: ManifestVersion, change: &Change) -> bool {
        if known.generation != self.generation {
            return false;
        }
        let has_only_grown = known.rewrites == self.rewrites;
        match change {
            Change::Cut { end, .. } => known == self.version() && *end > self.position,
            Change::Store(segment) => segment.start == self.position && Some(segment.end) == self.cut,
            Change::Replace { segment, .. } => has_only_grown && self.has_segments_spanning(segment),
            Change::Seek { .. } => has_only_grown && known.position == self.position,
            Change::WentBack(_) => self.went_back_to.is_none(),
            Change::Damaged(_) => has_only_grown,
            Change::Expire(_) | Change::Bar | Change::Dismiss(_) => true,
        }
    }

    /// Returns true if one or more stored segments together cover exactly the offsets of `replacement`.
    fn has_segments_spanning(&self, replacement: &Segment) -> bool {
        let stored = &self.segments[self.within(&(replacement.start..replacement.end))];
        let (Some(first), Some(last)) = (stored.first(), stored.last()) else { return false };
        first.start == replacement.start && last.end == replacement.end
    }

    /// Carries out [`Change::Store`], and returns the offsets whose segments have changed.
    fn append_segment(&mut self, segment: &Segment) -> Range<Offset> {
        self.position = segment.end;
        self.cut = None;
        self.writer = None;
        self.segments.push(segment.clone());
        segment.start..segment.end
    }

    /// Carries out [`Change::Replace`], and returns the offsets whose segments have changed.
    fn replace_segments(&mut self, replacement: &Segment, covered_until: Offset) -> Range<Offset> {
        let offsets = replacement.start..replacement.end;
        let indexes = self.within(&offsets);
        self.segments.splice(indexes, [replacement.clone()]);
        self.covered_until = self.covered_until.max(covered_until);
        offsets
    }

    /// Carries out [`Change::Seek`], and returns the offsets whose segments have changed.
    fn seek_to(&mut self, id: u64, to: Offset, last: Option<&Segment>) -> Range<Offset> {
        self.segments.retain(|segment| segment.end <= to);
        if let Some(last) = last {
            self.segments.push(last.clone());
        }
        self.seek = id;
        self.position = to;
        self.went_back_to = None;
        // The offsets from `to` on will be read anew, so whatever was recorded about them is forgotten.
        self.covered_until = self.covered_until.min(to);
        self.dismissed_until = self.dismissed_until.min(to);
        self.damaged_from = self.damaged_from.filter(|start| *start < to);
        self.start_generation();
        let changed_from = last.map_or(to, |last| last.start);
        changed_from..Offset::MAX
    }

    /// Carries out [`Change::Dismiss`], and returns the offsets whose segments may have changed.
    fn dismiss_rejects(&mut self, until: Offset) -> Range<Offset> {
        let first_undismissed = self.segments.iter().find(|segment| segment.dismissed < segment.rejects);
        let changed_from = first_undismissed.map_or(until, |segment| segment.start);
        for segment in self.segments.iter_mut().filter(|segment| segment.end <= until) {
            segment.dismissed = segment.rejects;
            self.dismissed_until = self.dismissed_until.max(segment.end);
        }
        changed_from..until
    }

    /// Voids everything that was read or written for the current generation, including the segment that has been cut.
    fn start_generation(&mut self) {
        self.generation += 1;
        self.cut = None;
        self.writer = None;
    }
}
