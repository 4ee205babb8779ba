//! Lists a partition's rejects, for `weirgate table rejects`. They are read on demand, one segment at a time.

use std::sync::Arc;

use weirgate_ids::Offset;
use weirgate_manifest::{Manifest, StoredFile};

use super::Rows;
use crate::store::{FileHandle, Folder, formats};
use crate::{Reject, Result, blocking};

/// A group of one partition's rejects: either those of one stored segment, or those that are not stored yet.
pub struct Rejects {
    source: RejectSource,
}

enum RejectSource {
    InMemory(Vec<Reject>),
    Stored {
        folder: Folder,
        file: StoredFile,
        /// This keeps the local file from being deleted before it is read.
        held: Arc<FileHandle>,
        /// The file's rejects before this offset are left out.
        dismissed_until: Offset,
    },
}

impl Rejects {
    /// Makes a group of rejects that are already in memory.
    pub fn of(rejects: Vec<Reject>) -> Self {
        Self { source: RejectSource::InMemory(rejects) }
    }

    /// Returns the rejects in offset order, without those that have been dismissed. It may download their file.
    pub async fn read(self) -> Result<Vec<Reject>> {
        match self.source {
            RejectSource::InMemory(rejects) => Ok(rejects),
            RejectSource::Stored { folder, file, held: _held, dismissed_until } => {
                folder.check(&file).await?;
                let mut rejects = blocking(move || formats::read_rejects(&folder, &file)).await?;
                rejects.retain(|reject| reject.offset >= dismissed_until);
                Ok(rejects)
            }
        }
    }
}

impl Rows {
    /// Returns the rejects of a partition that have not been dismissed, as groups in offset order.
    pub fn rejects(&self, partition: u32) -> Vec<Rejects> {
        self.read_partition(partition, |rows| {
            let mut groups = Vec::new();
            for segment in &rows.manifest.segments {
                if segment.dismissed < segment.rejects
                    && let Some(file) = &segment.reject_file
                {
                    let source = RejectSource::Stored {
                        folder: self.folder.clone(),
                        file: file.clone(),
                        held: rows.files[&file.name].clone(),
                        dismissed_until: rows.manifest.dismissed_until,
                    };
                    groups.push(Rejects { source });
                }
            }
            groups.push(Rejects::of(rows.unsealed.rejects_in(&Manifest::ALL).to_vec()));
            groups
        })
    }
}
