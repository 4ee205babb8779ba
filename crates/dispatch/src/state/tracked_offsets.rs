//! A set of offsets that remembers what changed since the last commit.

use std::ops::Deref;

use super::format::SetChange;
use crate::offsets::Offsets;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TrackedOffsets {
    all: Offsets,
    added: Offsets,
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

    /// Not recorded as a change: whoever replays must do the same.
    pub fn forget(&mut self, range: impl std::ops::RangeBounds<u64> + Clone) {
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

    pub fn take_change(&mut self, whole: bool) -> Option<SetChange> {
        let (mut added, mut removed) = (std::mem::take(&mut self.added), std::mem::take(&mut self.removed));
        let change = match whole {
            true => SetChange { added: encode(&mut self.all), removed: Vec::new() },
            false => SetChange { added: encode(&mut added), removed: encode(&mut removed) },
        };
        (change != SetChange::default()).then_some(change)
    }

    pub fn apply(&mut self, change: Option<SetChange>) -> Result<(), String> {
        if let Some(SetChange { added, removed }) = change {
            self.all -= decode(&removed)?;
            self.all |= &decode(&added)?;
        }
        Ok(())
    }
}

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
