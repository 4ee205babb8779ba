//! Looks up the rows of an upsert table by key. One lookup sees all the partitions as they were at one moment.

use weirgate_api::{Error, Reason, limits, text};

use super::index::{KeyHash, RowId};
use super::part::locate;
use super::unchanged::RowOf;
use super::{Extent, Rows, RowsState};
use crate::Result;
use crate::json_rows::write_rows;

/// An error quotes at most this much of a key.
const MAX_QUOTED_KEY_BYTES: usize = 200;

/// Makes the error for a lookup of a key whose newest record is a reject.
fn rejected_key_error(table: &str, key: &[u8], reject: RowId) -> Error {
    let RowId { partition, offset } = reject;
    let key = text::printable(key);
    let message = format!(
        "the newest record of key \"{}\", at offset {offset} of partition {partition}, did not fit table {table}, so \
         its row is not known; `weirgate table rejects {table}` says why",
        text::cut(&key, MAX_QUOTED_KEY_BYTES)
    );
    Error::new(Reason::Rejected, message)
}

impl RowsState {
    /// Returns the row that queries see for `key`, or `None` if the key is unknown or deleted.
    fn find_shown_row(&self, key: KeyHash) -> Option<RowOf> {
        self.index.winners(key).find_map(|winner| {
            let parts = &self.partitions[winner.partition].parts;
            let location = locate(parts, winner.offset);
            let part = &parts[location.part];
            part.shown.get_bit(location.row).then(|| RowOf { batch: part.batch.clone(), row: location.row })
        })
    }
}

impl Rows {
    /// Looks up keys in an upsert table. `table` is the table's name, for errors.
    ///
    /// Returns a JSON object for each key, or an empty string if the key has no row, and the extent of that answer.
    /// Returns `None` if `partitions` cannot be served, as [`Self::extent`] explains. Fails if the newest record of one
    /// of the keys was rejected.
    pub fn lookup(
        &self,
        table: &str,
        partitions: &[u32],
        given_keys: &[impl AsRef<[u8]>],
    ) -> Result<Option<(Vec<String>, Extent)>> {
        let mut hashes = self.hash_given_keys(given_keys)?;
        let state = self.state.read();
        for (hash, key) in hashes.iter_mut().zip(given_keys) {
            if !state.knows(*hash)
                && let Some(other) = self.hash_of_other_spelling(&state, key.as_ref())
            {
                *hash = other;
            }
        }
        let Some(extent) = state.extent(&self.schema, partitions) else { return Ok(None) };
        if extent.gaps.rejected > 0 {
            for (hash, key) in hashes.iter().zip(given_keys) {
                if let Some(reject) = state.unreplaced_reject(&self.schema, *hash) {
                    return Err(rejected_key_error(table, key.as_ref(), reject));
                }
            }
        }
        let found: Vec<_> = hashes.into_iter().map(|hash| state.find_shown_row(hash)).collect();
        drop(state);
        Ok(Some((self.write_found_rows(found)?, extent)))
    }

    /// Writes each row as a JSON object, and each `None` as an empty string. Fails if one answer cannot hold them.
    fn write_found_rows(&self, found: Vec<Option<RowOf>>) -> Result<Vec<String>> {
        let mut objects = Vec::with_capacity(found.len());
        let mut total_bytes = 0;
        for found_row in found {
            let Some(RowOf { batch, row }) = found_row else {
                objects.push(String::new());
                continue;
            };
            let mut object = write_rows(&self.json_names, &batch, &mut (row..row + 1))?;
            // `write_rows` ends each row with a line break.
            object.pop();
            total_bytes += object.len();
            if total_bytes > limits::ROWS_BYTES {
                return Err(Error::new(Reason::TooLarge, "those rows are too large for one answer; ask for fewer"));
            }
            objects.push(object);
        }
        Ok(objects)
    }
}
