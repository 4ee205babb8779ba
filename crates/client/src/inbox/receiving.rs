//! Applies the server's messages to the inbox.

use std::sync::Arc;

use weirgate_api::seat_response::Message;
use weirgate_api::{Grant, NO_KEY_ID, SeatResponse, rest};
use weirgate_ids::{Epoch, SeatId};

use super::seat::{Seat, SeatState};
use super::span::Span;
use super::{Inbox, Millis, SeatKey, WaitingSpan};
use crate::record::RecordBatch;

impl Inbox {
    /// Tells the inbox that a new call has begun. The server then has no credit, and must recall each seat.
    pub fn handle_connected(&mut self) {
        self.pace.note_reconnected();
        for seat in self.seats.values_mut() {
            if seat.state != SeatState::Ended {
                seat.state = SeatState::AwaitingRecall { has_asked: false };
            }
        }
    }

    /// Applies one message from the server. A message from an earlier owner of the partition is dropped.
    pub fn handle_response(&mut self, now: Millis, response: SeatResponse) {
        let SeatResponse { partition, seat, epoch, message: Some(message) } = response else { return };
        let key = SeatKey { partition, id: SeatId(seat) };
        let epoch = Epoch(epoch);
        if let Message::Grant(grant) = message {
            self.handle_grant(now, key, epoch, grant);
            return;
        }
        let is_end = matches!(message, Message::Ended(_));
        let state_if_new = if is_end { SeatState::Ended } else { SeatState::AwaitingRecall { has_asked: false } };
        let seat = self.seats.entry(key).or_insert_with(|| Seat::new(now, state_if_new));
        if epoch < seat.epoch || seat.state == SeatState::Ended {
            return;
        }
        match message {
            Message::Recall(recall) => seat.handle_recall(epoch, recall.applied),
            Message::Confirm(confirm) => {
                if !confirm.refused.is_empty() {
                    tracing::warn!(
                        "the server refused verdicts on offsets {:?} of partition {partition}",
                        confirm.refused
                    );
                }
                seat.handle_confirm(&confirm);
            }
            Message::Ended(_) | Message::GiveBack(_) => {
                if is_end {
                    seat.state = SeatState::Ended;
                }
                // Handlers see the withdrawal in the spans that they have taken. The waiting spans go back from here.
                seat.withdraw_grants_through(self.grants_received);
                self.give_back(|span, _| span.seat_key() == key);
            }
            // A grant has been handled above.
            Message::Grant(_) => {}
        }
    }

    /// Queues a grant's records, unless the grant is out of date. Even a grant that is dropped uses credit.
    fn handle_grant(&mut self, now: Millis, key: SeatKey, epoch: Epoch, grant: Grant) {
        let Grant { records, rest: rest::Grant { mut key_ids, notes, bytes, more, decode_errors, key_texts } } = grant;
        key_ids.resize(records.len(), NO_KEY_ID);
        // A seat that the reader does not know starts as ended, so the reader holds nothing for it, and leaves it.
        let seat = self.seats.entry(key).or_insert_with(|| Seat::new(now, SeatState::Ended));
        self.grants_received += 1;

        // Retried records have old offsets, but must not go before the untried records that are here already.
        let has_retries = notes.iter().any(|note| note.attempt > 1);
        let min_rank = if has_retries { seat.highest_offset } else { 0 };
        seat.highest_offset = records.offsets(0..records.len()).fold(seat.highest_offset, u64::max);
        let bytes_per_record = bytes / records.len().max(1) as u64;
        let batch = Arc::new(RecordBatch {
            stream: self.stream.clone(),
            partition: key.partition,
            seat: key.id,
            grant_number: self.grants_received,
            credit_bytes_per_record: bytes_per_record.min(u32::MAX.into()) as i64,
            permission: seat.permission.clone(),
            min_rank,
            records,
            decode_errors,
            key_texts,
            key_ids,
            notes,
        });
        let span = Span { range: 0..batch.records.len(), batch: batch.clone() };
        let runs = span.run_count();
        self.pace.note_grant(runs, span.range.len(), bytes);
        self.expectation.note_grant(now, runs, more);

        let is_seated = matches!(seat.state, SeatState::Recalled | SeatState::Active);
        if seat.epoch != epoch || !is_seated || span.range.is_empty() {
            return;
        }
        seat.hold(batch.clone());
        self.held_runs += runs;
        self.enqueue_grant(now, &batch, span);
        if self.is_closing {
            self.give_back_all();
        }
    }

    /// Queues `span`, which covers all of `batch`. The records that must run alone go to the solo queue.
    fn enqueue_grant(&mut self, now: Millis, batch: &RecordBatch, mut span: Span) {
        for note in batch.notes.iter().filter(|note| note.alone) {
            let index = note.index as usize;
            if span.range.contains(&index) {
                let before_solo = span.split_before(index);
                self.enqueue(now, before_solo);
                let solo = span.split_run();
                self.solo_queue.push_back(WaitingSpan { span: solo, since: now });
            }
        }
        self.enqueue(now, span);
    }
}
