//! Models a reader for the transcripts. It follows the protocol exactly, and gives verdicts only when it is told to.

use weirgate_api::{Claim, Confirm, Grant, Report, Verdicts, seat_request};
use weirgate_dispatch::{Credit, Link};
use weirgate_ids::Offset;

/// A reader's message about one of its seats, on its way to the dispatcher.
pub struct Request {
    pub link: Link,
    pub seat: u64,
    pub message: seat_request::Message,
}

#[derive(Default)]
pub struct Reader {
    pub link: Option<Link>,
    pub credit: Credit,
    pub seat: u64,
    /// The sequence number of the last batch of verdicts.
    sequence: u64,
    /// The records that the reader was granted, and whose verdicts are not confirmed.
    pub claims: Vec<Claim>,
    /// The batches of verdicts that are not confirmed, oldest first.
    unconfirmed: Vec<Verdicts>,
}

impl Reader {
    /// Returns true if the reader has neither records nor unconfirmed verdicts.
    pub fn is_idle(&self) -> bool {
        self.claims.is_empty() && self.unconfirmed.is_empty()
    }

    /// Numbers a batch of verdicts, keeps it until it is confirmed, and returns it. `settled` has the records that the
    /// batch gives verdicts on.
    pub fn add_batch(&mut self, verdicts: Verdicts, settled: &[Offset]) -> Verdicts {
        self.sequence += 1;
        let batch = Verdicts { sequence: self.sequence, ..verdicts };
        for claim in &mut self.claims {
            if claim.settled_in == 0 && settled.contains(&claim.offset) {
                claim.settled_in = batch.sequence;
            }
        }
        self.unconfirmed.push(batch.clone());
        batch
    }

    /// Returns the answer to a `Recall`. If the seat is a new one, the reader first forgets all about its last.
    pub fn report(&mut self, seat: u64, epoch: u64) -> Report {
        if self.seat != seat {
            *self = Self { seat, link: self.link, credit: self.credit, ..Self::default() };
        }
        // A report always ends with a new batch, whose confirmation starts the lease.
        self.add_batch(Verdicts::default(), &[]);
        Report { epoch, batches: self.unconfirmed.clone(), claims: self.claims.clone() }
    }

    /// Forgets the batches and records that `confirm` covers. Returns the acks among them that were not refused.
    pub fn handle_confirm(&mut self, confirm: &Confirm) -> Vec<Offset> {
        self.claims.retain(|claim| claim.settled_in == 0 || claim.settled_in > confirm.sequence);
        let confirmed = self.unconfirmed.extract_if(.., |batch| batch.sequence <= confirm.sequence);
        confirmed.flat_map(|batch| batch.acks).filter(|offset| !confirm.refused.contains(offset)).collect()
    }

    pub fn handle_grant(&mut self, grant: &Grant) {
        for (record, key_id) in grant.records.iter().zip(&grant.key_ids) {
            self.claims.push(Claim { offset: record.offset, key_id: *key_id, settled_in: 0 });
        }
    }
}
