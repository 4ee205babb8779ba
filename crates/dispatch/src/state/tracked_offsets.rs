//! Provides a set of offsets that remembers what has changed since the last commit.

use std::ops::{Deref, RangeBounds};

use weirgate_ids::Offset;

use super::format::SetChange;
use crate::offsets::Offsets;

/// A set of offsets with its uncommitted changes. It dereferences to the whole set, for reading only.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TrackedOffsets {
    all: Offsets,
    /// The offsets that the next change adds.
    added: Offsets,
    /// The offsets that the next change removes.
    removed: Offsets,
}

impl Deref for TrackedOffsets {
    type Target = Offsets;

    fn deref(&self) -> &Offsets {
        &self.all
    }
}

impl TrackedOffsets {
    pub fn add(&mut self, offsets: &Offsets) {
        self.all |= offsets;
        self.added |= offsets;
        self.removed -= offsets;
    }

    pub fn remove(&mut self, offsets: &Offsets) {
        if !self.all.is_empty() {
            let present = offsets & &self.all;
            self.all -= &present;
            self.added -= &present;
            self.removed |= present;
        }
    }

    /// Removes a range without recording that in the next change. So either replay must remove the same range by
    /// itself, or the next change must be a whole one.
    pub fn remove_untracked(&mut self, range: impl RangeBounds<Offset> + Clone) {
        self.all.remove_range(range.clone());
        self.added.remove_range(range);
    }

    /// Makes the next change hold the whole set.
    pub fn begin_snapshot(&mut self) {
        self.added = self.all.clone();
    }

    pub fn is_changed(&self) -> bool {
        !self.added.is_empty() || !self.removed.is_empty()
    }

    /// Takes what has changed since the last call, or the whole set if `is_whole`. Returns `None` if that is nothing.
    pub fn take_change(&mut self, is_whole: bool) -> Option<SetChange> {
        let mut added = std::mem::take(&mut self.added);
        let mut removed = std::mem::take(&mut self.removed);
        let change = if is_whole {
            SetChange { added: encode(&mut self.all), removed: Vec::new() }
        } else {
            SetChange { added: encode(&mut added), removed: encode(&mut removed) }
        };
        (change != SetChange::default()).then_some(change)
    }

    /// Replays a change from the journal, without recording it as a new one.
    pub fn apply(&mut self, change: Option<SetChange>) -> Result<(), String> {
        if let Some(SetChange { added, removed }) = change {
            self.all -= decode(&removed)?;
            self.all |= &decode(&added)?;
        }
        Ok(())
    }
}

/// Serializes a set, or returns no bytes for an empty one. It takes `&mut` because it first compresses the set.
fn encode(offsets: &mut Offsets) -> Vec<u8> {
    let mut bytes = Vec::new();
    if !offsets.is_empty() {
        offsets.optimize();
        offsets.serialize_into(&mut bytes).expect("writing to memory cannot fail");
    }
    bytes
}

fn decode(bytes: &[u8]) -> Result<Offsets, String> {
    if bytes.is_empty() {
        Ok(Offsets::new())
    } else {
        Offsets::deserialize_from(bytes).map_err(|error| error.to_string())
    }
}
