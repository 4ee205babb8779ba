//! The journal's partition. An append lands when the simulation says: late, twice, unanswered or never.

use std::sync::{Arc, Weak};

use futures::channel::oneshot;
use parking_lot::Mutex;
use weirgate_log::*;
use weirgate_record::Chunk;

use super::World;

#[derive(Clone, Default)]
pub struct JournalLog {
    shared: Arc<Mutex<Shared>>,
    /// Appends through one handle land in order.
    writer: u64,
}

#[derive(Default)]
struct Shared {
    landed: Vec<Chunk>,
    start: u64,
    trims: u64,
    on_their_way: Vec<(u64, Chunk, oneshot::Sender<Result<u64>>)>,
}

pub fn partition() -> PartitionId {
    PartitionId { stream: "journal".into(), stream_id: StreamId(0), index: 0 }
}

impl JournalLog {
    pub fn for_writer(&self, writer: u64) -> Self {
        Self { shared: self.shared.clone(), writer }
    }
}

pub fn land_some(world: &mut World) {
    let shared = world.journal.shared.clone();
    let mut shared = shared.lock();
    (0..std::mem::take(&mut shared.trims)).for_each(|_| world.note("journal trimmed", format_args!("")));
    while !shared.on_their_way.is_empty() && world.random.u32(..3) > 0 {
        let writer = shared.on_their_way[world.random.usize(..shared.on_their_way.len())].0;
        let first = shared.on_their_way.iter().position(|(other, ..)| *other == writer).unwrap();
        let (_, chunk, reply) = shared.on_their_way.remove(first);
        let (copies, is_answered) = match () {
            () if world.fault(300, "append lost") => (0, false),
            () if world.fault(300, "append unanswered") => (1, false),
            () if world.fault(100, "append doubled") => (2, true),
            () => (1, true),
        };
        for _ in 0..copies {
            let offset = shared.landed.len() as u64;
            shared.landed.push(chunk.placed_at(offset));
            super::Checker::landed(world, offset, chunk.records().next().unwrap().body.value().unwrap());
        }
        let _ = reply.send(if is_answered { Ok(shared.landed.len() as u64 - 1) } else { Err(Error::Closed) });
    }
}

/// Lets the rest of the world move before the caller goes on.
async fn pause() {
    let mut has_paused = false;
    let poll = |_: &mut std::task::Context<'_>| {
        if std::mem::replace(&mut has_paused, true) { ().into() } else { std::task::Poll::Pending }
    };
    std::future::poll_fn(poll).await
}

#[async_trait::async_trait]
impl Log for JournalLog {
    fn append(&self, _: &PartitionId, mut chunks: Vec<Chunk>) -> Appending {
        let (reply, landed) = oneshot::channel();
        self.shared.lock().on_their_way.push((self.writer, chunks.remove(0), reply));
        Box::pin(async { landed.await.unwrap() })
    }

    async fn read(&self, _: &PartitionId, from: u64, _: usize) -> Result<Fetch> {
        pause().await;
        let shared = self.shared.lock();
        if from < shared.start {
            return Err(Error::Trimmed { partition: partition(), start: shared.start });
        }
        let chunks: Vec<_> = shared.landed.iter().skip(from as usize).take(30).cloned().collect();
        Ok(Fetch { next: from + chunks.len() as u64, chunks })
    }

    async fn bounds(&self, _: &PartitionId) -> Result<Bounds> {
        let shared = self.shared.lock();
        Ok(Bounds { start: shared.start, end: shared.landed.len() as u64 })
    }

    async fn trim(&self, _: &PartitionId, start: u64) -> Result<()> {
        pause().await;
        let mut shared = self.shared.lock();
        (shared.start, shared.trims) = (shared.start.max(start), shared.trims + 1);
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
    async fn offset_at(&self, _: &PartitionId, _: i64) -> Result<u64> {
        unreachable!()
    }
    fn watch(&self, _: &PartitionId, _: Weak<dyn Watcher>) -> Result<()> {
        unreachable!()
    }
}
