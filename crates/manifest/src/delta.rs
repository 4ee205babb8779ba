//! Brings a copy of a manifest up to date, without storing or sending the segments that have not changed.

use std::ops::Range;

use prost::Message;
use serde::{Deserialize, Serialize};
use weirgate_ids::Offset;

use crate::{Manifest, ManifestVersion};

/// A manifest with only those of its segments that start in `from..until`.
///
/// Applying it to a copy replaces the copy's segments that start in that range, and all the copy's other fields.
#[derive(Clone, PartialEq, Message, Serialize, Deserialize)]
pub struct ManifestDelta {
    #[prost(message, required, tag = "1")]
    #[serde(rename = "ledger")]
    manifest: Manifest,
    #[prost(uint64, tag = "2")]
    from: u64,
    #[prost(uint64, tag = "3")]
    until: u64,
}

impl Manifest {
    /// Returns the delta that updates a copy of the manifest from the version `known` to this one.
    pub fn since(&self, known: ManifestVersion) -> ManifestDelta {
        let has_only_grown = known.generation == self.generation && known.rewrites == self.rewrites;
        self.delta(if has_only_grown { known.position..Offset::MAX } else { Self::ALL })
    }

    /// Returns a delta with the segments that start in `offsets`.
    pub fn delta(&self, offsets: Range<Offset>) -> ManifestDelta {
        let manifest = Self { segments: self.segments[self.within(&offsets)].to_vec(), ..*self };
        ManifestDelta { manifest, from: offsets.start, until: offsets.end }
    }

    /// Updates this copy of the manifest with a delta.
    pub fn apply(&mut self, ManifestDelta { manifest, from, until }: ManifestDelta) {
        let replaced_indexes = self.within(&(from..until));
        let mut segments = std::mem::take(&mut self.segments);
        segments.splice(replaced_indexes, manifest.segments);
        *self = Self { segments, ..manifest };
    }
}
