//! Holds back the acks of tasks that gave output, until that is written.

use std::io::Write;
use std::time::{Duration, Instant};

use bytes::Bytes;
use weirgate_api::{Reason, limits};
use weirgate_client::{Client, NewRecord, Record};

use crate::Error;
use crate::handlers::Output;
use crate::task::Task;

/// A pipeline starts nothing while this much of its output is unwritten.
const UNWRITTEN_BYTES: usize = 32 << 20;
const ORIGIN_BYTES: usize = 320;
/// A write that has taken longer than this is not about to end.
const USUAL_WRITE: Duration = Duration::from_millis(100);
const RETRY_AFTER: Duration = Duration::from_millis(250);

struct Item {
    source: Record,
    has_key: bool,
    value: Bytes,
}

#[derive(Default)]
pub struct Sink {
    waiting: Vec<Task>,
    items: Vec<Item>,
    waiting_bytes: usize,
    /// One write is under way at a time, and takes all that waited.
    writing: Vec<Task>,
    began_at: Option<Instant>,
}

/// Whether each output would fit in a record, with its source's key.
pub fn check(task: &Task, outputs: &[Output]) -> Result<(), weirgate_client::Error> {
    let key_bytes = task.records().filter_map(Record::key).map(<[u8]>::len).max().unwrap_or(0);
    outputs.iter().try_for_each(|output| limits::check_record_size(output.value.len() + key_bytes + ORIGIN_BYTES))
}

impl Sink {
    pub fn add(&mut self, task: Task, outputs: Vec<Output>) {
        let records: Vec<_> = task.records().collect();
        for Output { of, value } in outputs {
            let Some(source) = of.map_or(records.last(), |index| records.get(index)) else { continue };
            let has_key = of.is_some() || records.iter().all(|record| record.key() == source.key());
            self.waiting_bytes += value.len();
            self.items.push(Item { source: Record::clone(source), has_key, value });
        }
        self.waiting.push(task);
    }

    pub fn is_full(&self) -> bool {
        self.waiting_bytes >= UNWRITTEN_BYTES
    }

    /// How many tasks will soon be acked, and so make room for others; and until when that is likely.
    pub fn ending_soon(&self, now: Instant) -> Option<(usize, Instant)> {
        let until = self.began_at.unwrap_or(now) + USUAL_WRITE;
        (!self.is_idle() && now < until).then_some((self.waiting.len() + self.writing.len(), until))
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.writing.is_empty()
    }

    /// The next write, if one is due. Call [`Self::written`] when it has ended.
    pub fn start(
        &mut self,
        client: &Client,
        stream: &Option<String>,
    ) -> Option<impl Future<Output = Result<(), Error>> + use<>> {
        if self.waiting.is_empty() || !self.writing.is_empty() {
            return None;
        }
        (self.writing, self.waiting_bytes) = (std::mem::take(&mut self.waiting), 0);
        self.began_at = Some(Instant::now());
        let (client, stream, items) = (client.clone(), stream.clone(), std::mem::take(&mut self.items));
        Some(async move {
            match stream {
                Some(stream) => produce(&client, &stream, &items).await,
                None => print(items).await,
            }
        })
    }

    pub fn written(&mut self) -> Vec<Task> {
        self.began_at = None;
        std::mem::take(&mut self.writing)
    }
}

async fn produce(client: &Client, stream: &str, items: &[Item]) -> Result<(), Error> {
    let record = |Item { source, has_key, value }: &Item| {
        let origin = format!("{}:{}:{}", source.stream(), source.partition(), source.offset());
        let record = NewRecord::new(value.clone()).header("weirgate-origin", origin);
        source.key().filter(|_| *has_key).map(Bytes::copy_from_slice).into_iter().fold(record, NewRecord::key)
    };
    let (records, mut has_warned): (Vec<_>, _) = (items.iter().map(record).collect(), false);
    while let Err(error) = client.produce(stream, records.clone()).await {
        if !error.is_transient() && !matches!(error.reason(), Reason::DiskFull | Reason::PartlyWritten) {
            return Err(error.into());
        }
        if !std::mem::replace(&mut has_warned, true) {
            tracing::warn!("output cannot be written to {stream}, so its records wait: {error}");
        }
        tokio::time::sleep(RETRY_AFTER).await;
    }
    Ok(())
}

async fn print(items: Vec<Item>) -> Result<(), Error> {
    let write = move || {
        let mut out = std::io::BufWriter::new(std::io::stdout().lock());
        items.iter().try_for_each(|item| out.write_all(&weirgate_wording::for_stdout(&item.value)))?;
        out.flush()
    };
    tokio::task::spawn_blocking(write).await.unwrap_or_else(|error| Err(error.into())).map_err(Error::Output)
}
