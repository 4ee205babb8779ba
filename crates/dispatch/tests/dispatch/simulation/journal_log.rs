//! Models the journal's partition. An append lands only when the simulation says so, and may land twice, land without
//! an answer, or never land.

use std::sync::{Arc, Weak};
use std::task::{Context, Poll};

use futures::channel::oneshot;
use parking_lot::Mutex;
use weirgate_ids::Offset;
use weirgate_log::*;
use weirgate_record::Chunk;

use super::{Checker, World};

/// One read returns at most this many records.
const RECORDS_PER_READ: usize = 30;

/// One writer's handle to the journal's partition.
#[derive(Clone, Default)]
pub struct JournalLog {
    shared: Arc<Mutex<SharedPartition>>,
    /// Identifies the writer. One writer's appends land in order, but those of different writers may mix.
    writer: u64,
}

#[derive(Default)]
struct SharedPartition {
    /// Every record that has landed, by offset, including those before `start`.
    landed: Vec<Chunk>,
    start: Offset,
    /// How many trims have not yet been noted as events.
    unnoted_trims: u64,
    pending: Vec<PendingAppend>,
}

/// An append that has been sent, and has not landed yet.
struct PendingAppend {
    writer: u64,
    chunk: Chunk,
    reply: oneshot::Sender<Result<Offset>>,
}

pub fn partition() -> PartitionId {
    PartitionId { stream: "journal".into(), stream_id: StreamId(0), index: 0 }
}

impl JournalLog {
    /// Returns a handle to the same partition for another writer.
    pub fn for_writer(&self, writer: u64) -> Self {
        Self { shared: self.shared.clone(), writer }
    }
}

/// Lands a random number of the pending appends, each time the oldest of some writer.
pub fn land_some(world: &mut World) {
    let shared = world.journal.shared.clone();
    let mut shared = shared.lock();
    for _ in 0..std::mem::take(&mut shared.unnoted_trims) {
        world.note("journal trimmed");
    }
    while !shared.pending.is_empty() && !world.one_in(3) {
        let writer = shared.pending[world.random.usize(..shared.pending.len())].writer;
        let oldest = shared.pending.iter().position(|append| append.writer == writer).unwrap();
        let append = shared.pending.remove(oldest);
        land(world, &mut shared, append);
    }
}

/// Adds an append's record to the partition and answers its writer, unless a fault strikes.
fn land(world: &mut World, shared: &mut SharedPartition, append: PendingAppend) {
    let (copies, is_answered) = if world.fault(300, "append lost") {
        (0, false)
    } else if world.fault(300, "append unanswered") {
        (1, false)
    } else if world.fault(100, "append doubled") {
        (2, true)
    } else {
        (1, true)
    };
    for _ in 0..copies {
        let offset = shared.landed.len() as u64;
        shared.landed.push(append.chunk.placed_at(offset));
        Checker::handle_landed(world, offset, append.chunk.records().next().unwrap().body.value().unwrap());
    }
    let answer = if is_answered { Ok(shared.landed.len() as u64 - 1) } else { Err(Error::Closed) };
    // The writer may have crashed, and then no one waits for the answer.
    let _ = append.reply.send(answer);
}

/// Returns `Pending` once, so that the rest of the world moves before the caller goes on.
async fn pause() {
    let mut has_paused = false;
    let poll = |_: &mut Context<'_>| {
        if has_paused {
            return Poll::Ready(());
        }
        has_paused = true;
        Poll::Pending
    };
    std::future::poll_fn(poll).await
}

#[async_trait::async_trait]
impl Log for JournalLog {
    fn append(&self, _: &PartitionId, mut chunks: Vec<Chunk>) -> Appending {
        let (reply, landed) = oneshot::channel();
        self.shared.lock().pending.push(PendingAppend { writer: self.writer, chunk: chunks.remove(0), reply });
        Box::pin(async { landed.await.unwrap() })
    }

    async fn read(&self, _: &PartitionId, from: Offset, _: usize) -> Result<Fetch> {
        pause().await;
        let shared = self.shared.lock();
        if from < shared.start {
            return Err(Error::Trimmed { partition: partition(), start: shared.start });
        }
        let chunks: Vec<_> = shared.landed.iter().skip(from as usize).take(RECORDS_PER_READ).cloned().collect();
        Ok(Fetch { next: from + chunks.len() as u64, chunks })
    }

    async fn bounds(&self, _: &PartitionId) -> Result<Bounds> {
        let shared = self.shared.lock();
        Ok(Bounds { start: shared.start, end: shared.landed.len() as u64 })
    }

    async fn trim(&self, _: &PartitionId, start: Offset) -> Result<()> {
        pause().await;
        let mut shared = self.shared.lock();
        shared.start = shared.start.max(start);
        shared.unnoted_trims += 1;
        Ok(())
    }

    async fn create_stream(&self, _: &str, _: StreamLayout) -> Result<StreamInfo> {
        unreachable!("a journal only appends, reads and trims")
    }
    async fn stream(&self, _: &str) -> Result<StreamInfo> {
        unreachable!()
    }
    async fn streams(&self) -> Result<Vec<StreamInfo>> {
        unreachable!()
    }
    async fn alter_stream(&self, _: &str, _: StreamLayout) -> Result<StreamInfo> {
        unreachable!()
    }
    async fn delete_stream(&self, _: &str) -> Result<()> {
        unreachable!()
    }
    async fn usage(&self, _: &PartitionId, _: weirgate_log::Freshness) -> Result<weirgate_log::Usage> {
        unreachable!()
    }
    async fn offset_at(&self, _: &PartitionId, _: i64) -> Result<Offset> {
        unreachable!()
    }
    fn watch(&self, _: &PartitionId, _: Weak<dyn Watcher>) -> Result<()> {
        unreachable!()
    }
}
