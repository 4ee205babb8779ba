//! The steps that every change of a manifest goes through: upload its files, propose it, and delete the files that the
//! answer shows to be needless.

use std::collections::HashSet;
use std::sync::Arc;

use weirgate_api::Error;
use weirgate_manifest::{Change, Manifest, Origin, Segment};

use super::{PartitionReplica, Purpose, Turn, Work};
use crate::Result;
use crate::host::Now;
use crate::messages::{Action, Offer, Upload};

/// Names the files that can be deleted once `after` is known: those that were in `before` or were `offered`, and that
/// no manifest from `after` on can have.
///
/// It is not enough that `after` lacks a file, because the file's offer may still be on its way, and be taken later.
pub fn unused_files(before: &Manifest, offered: Option<&Segment>, after: &Manifest) -> Vec<String> {
    let used: HashSet<_> = after.files().map(|file| &file.name).collect();
    let is_unused =
        |name: &&String| !used.contains(name) && Origin::of(name).is_some_and(|file| file.is_barred_by(after));
    let candidates = before.files().chain(offered.into_iter().flat_map(Segment::files));
    candidates.map(|file| &file.name).filter(is_unused).cloned().collect()
}

impl PartitionReplica {
    /// Uploads a segment, which is then proposed on the grounds of `base`.
    pub(super) fn upload(&mut self, base: &Arc<Manifest>, purpose: Purpose, upload: Upload) -> Turn {
        self.has_offer = false;
        self.begin(Work::Uploading { base: base.clone(), purpose }, Action::Upload(upload))
    }

    pub(super) fn handle_uploaded(&mut self, now: Now, result: Result<Offer>) {
        let Work::Uploading { base, purpose } = self.take_work() else { return };
        let Offer { segment, covered_until } = match result {
            Ok(offer) => offer,
            Err(error) if matches!(purpose, Purpose::Store) => {
                return self.fail(now, Error::new(error.reason(), format!("a segment cannot be stored: {error}")));
            }
            Err(error) => return self.fail_for(now, purpose, error),
        };
        let change = match purpose {
            Purpose::Seek(id) => {
                // Its caller may have been told meanwhile that the seek has failed. Garbage collection deletes the
                // files.
                let Some(target) = self.requests.seek_target(id) else { return };
                Change::Seek { id: target.id, to: target.to, last: Some(segment) }
            }
            Purpose::Store => Change::Store(segment),
            _ => Change::Replace { segment, covered_until },
        };
        self.has_offer = !matches!(purpose, Purpose::Seek(_));
        self.propose(&base, purpose, change);
    }

    pub(super) fn propose(&mut self, base: &Arc<Manifest>, purpose: Purpose, change: Change) -> Turn {
        let offered = change.offered_segment().cloned();
        self.begin(
            Work::Proposing { base: base.clone(), offered, purpose },
            Action::Propose { base: base.clone(), change },
        )
    }

    /// Takes in the answer to a proposal. The next step follows from the manifest as it now is, whoever has changed it.
    pub(super) fn handle_proposed(&mut self, now: Now, result: Result<Arc<Manifest>>) {
        let Work::Proposing { base, offered, purpose } = self.take_work() else { return };
        let manifest = match result {
            Ok(manifest) => manifest,
            Err(error) => {
                self.fetcher.doubt();
                return self.fail_for(now, purpose, error);
            }
        };
        match purpose {
            Purpose::Store => self.failure = None,
            // Its caller does not wait for the deletes, which a stalled store could hold up.
            Purpose::Seek(id) if self.requests.seek_target(id).is_some_and(|target| target.id == manifest.seek) => {
                self.reply(id, Ok(()))
            }
            _ => {}
        }
        if !matches!(purpose, Purpose::Cut) {
            let unused = unused_files(&base, offered.as_ref(), &manifest);
            if !unused.is_empty() {
                self.begin(Work::Deleting, Action::Delete(unused));
            }
        }
        self.learn_manifest(now, manifest);
    }

    fn fail_for(&mut self, now: Now, purpose: Purpose, error: Error) {
        match purpose {
            Purpose::Cut | Purpose::Store | Purpose::Expire => self.fail(now, error),
            // A merge that fails holds up no sealing. It is tried again when the segments have changed.
            Purpose::Merge => {
                self.may_merge = false;
                self.merge_failure = Some(error);
            }
            Purpose::Repair => self.fail_repair(now, error),
            Purpose::Seek(id) if self.requests.seek_target(id).is_some() => self.reply(id, Err(error)),
            // Its caller has left, or has been answered already.
            Purpose::Seek(_) => {}
        }
    }
}
