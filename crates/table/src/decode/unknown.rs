//! Counts the fields of records that match no column, so that `weirgate table show` can name them.

use std::collections::BTreeMap;

use weirgate_api::text::cut;

/// Once this many names have counts, any further name is counted under [`OTHER_NAMES`].
const MAX_NAMES: usize = 32;
const OTHER_NAMES: &str = "...";
/// A longer name is cut to this length.
const MAX_NAME_BYTES: usize = 100;

/// How often each field that is not a column has appeared.
#[derive(Clone, Default)]
pub struct UnknownFields {
    pub counts: BTreeMap<String, u64>,
}

impl UnknownFields {
    /// The count of records in which no field is a column is kept under this name.
    pub const ALL_FIELDS: &str = "(every field)";

    pub fn add(&mut self, name: &str, count: u64) {
        let name = cut(name, MAX_NAME_BYTES);
        let gets_own_count =
            self.counts.len() < MAX_NAMES || self.counts.contains_key(name) || name == Self::ALL_FIELDS;
        let name = if gets_own_count { name } else { OTHER_NAMES };
        if let Some(total) = self.counts.get_mut(name) {
            *total += count;
        } else {
            self.counts.insert(name.into(), count);
        }
    }

    pub fn add_all(&mut self, counts: &BTreeMap<String, u64>) {
        for (name, count) in counts {
            self.add(name, *count);
        }
    }
}
