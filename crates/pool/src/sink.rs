//! Holds back the acks of tasks that gave output, until that is written.

use std::collections::{BTreeMap, VecDeque};
use std::io::Write;
use std::time::{Duration, Instant};

use bytes::Bytes;
use weirgate_api::{Header, ProduceRequest, Reason, Unwritten, limits, rest};
use weirgate_client::{Client, Record, Verdict};

use crate::Error;
use crate::handlers::Output;
use crate::task::Task;

/// A pipeline starts nothing while this much of its output is unwritten.
const UNWRITTEN_BYTES: usize = 32 << 20;
const ORIGIN_BYTES: usize = 320;
/// A write that has taken longer than this is not about to end.
const USUAL_WRITE: Duration = Duration::from_millis(100);
const RETRY_AFTER: Duration = Duration::from_millis(250);

/// Outputs are sent in requests of about this size.
const REQUEST_BYTES: usize = 1 << 20;
/// No topic is expected to refuse an output of this size.
const SURELY_FITS: usize = 16 << 10;

/// These are the outputs of one task that the stream will never take.
#[derive(Default)]
pub struct Refusals {
    /// Of an output for a whole batch.
    pub of_all: Option<Verdict>,
    /// By the record's place in the task.
    pub of_records: BTreeMap<usize, Verdict>,
}

/// A write gives the refusals by their task's place in the write.
pub type Written = Result<BTreeMap<usize, Refusals>, Error>;

struct Item {
    task: usize,
    /// The place of its record in the task, and that record's run; `None` if it is for the whole task.
    of: Option<(usize, usize)>,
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
        let (records, runs) = (Vec::from_iter(task.records()), Vec::from_iter(task.runs()));
        for Output { of, value } in outputs {
            let Some(source) = of.map_or(records.last(), |index| records.get(index)) else { continue };
            let has_key = of.is_some() || records.iter().all(|record| record.key() == source.key());
            self.waiting_bytes += value.len();
            let of = of.map(|place| (place, runs[place]));
            self.items.push(Item { task: self.waiting.len(), of, source: Record::clone(source), has_key, value });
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
    pub fn start(&mut self, client: &Client, stream: &Option<String>) -> Option<impl Future<Output = Written> + use<>> {
        if self.waiting.is_empty() || !self.writing.is_empty() {
            return None;
        }
        (self.writing, self.waiting_bytes) = (std::mem::take(&mut self.waiting), 0);
        self.began_at = Some(Instant::now());
        let (client, stream, items) = (client.clone(), stream.clone(), std::mem::take(&mut self.items));
        Some(async move {
            match stream {
                Some(stream) => produce(&client, &stream, items).await,
                None => print(items).await.map(|()| BTreeMap::new()),
            }
        })
    }

    pub fn written(&mut self) -> Vec<Task> {
        self.began_at = None;
        std::mem::take(&mut self.writing)
    }
}

impl Item {
    fn to_record(&self) -> weirgate_api::Record {
        let Self { source, has_key, value, .. } = self;
        let origin = format!("{}:{}:{}", source.stream(), source.partition(), source.offset());
        weirgate_api::Record {
            key: source.key().filter(|_| *has_key).map(Bytes::copy_from_slice),
            value: Some(value.clone()),
            headers: vec![Header { name: "weirgate-origin".into(), value: Some(origin.into()) }],
            ..Default::default()
        }
    }

    /// Whether it comes after `other` in one run, and so will be made again if that fails.
    fn is_behind(&self, other: &Self) -> bool {
        self.task == other.task && self.of.zip(other.of).is_some_and(|(own, other)| own.1 == other.1 && own.0 > other.0)
    }
}

/// Writes each item once, or finds that the stream refuses it. It waits out faults that may pass.
async fn produce(client: &Client, stream: &str, items: Vec<Item>) -> Written {
    let (mut unwritten, mut refusals, mut has_warned) = (VecDeque::from(items), BTreeMap::<_, Refusals>::new(), false);
    while !unwritten.is_empty() {
        let rest = rest::ProduceRequest { stream: stream.into(), create: true, partial: true, partition: None };
        let (mut request, mut sent) = (ProduceRequest::from(rest), Vec::new());
        while let Some(item) = unwritten.pop_front_if(|_| request.records.bytes() < REQUEST_BYTES) {
            request.records.add(&item.to_record());
            // What is behind it must not land if it is refused, and the server knows that only of the same key.
            let may_be_refused = item.value.len() > SURELY_FITS || item.source.key().is_none();
            let is_last = may_be_refused
                && unwritten
                    .front()
                    .is_some_and(|next| next.is_behind(&item) && next.source.key() != item.source.key());
            sent.push(item);
            if is_last {
                break;
            }
        }
        let failures = match client.call(request, |request| async { client.streams().produce(request).await }).await {
            Ok(response) => response.unwritten,
            Err(error) if error.may_pass() || error.reason() == Reason::PartlyWritten => {
                vec![Unwritten { records: (0..sent.len() as u32).collect(), error: error.to_string(), refused: false }]
            }
            Err(error) => return Err(error.into()),
        };
        let by_place =
            failures.iter().flat_map(|failure| failure.records.iter().map(move |place| (*place as usize, failure)));
        let by_place = BTreeMap::from_iter(by_place);
        for (place, item) in sent.into_iter().enumerate().rev() {
            match by_place.get(&place) {
                None => {}
                Some(Unwritten { refused: false, .. }) => unwritten.push_front(item),
                Some(Unwritten { error, .. }) => {
                    unwritten.retain(|later| !later.is_behind(&item));
                    let (verdict, of_task) = (cannot_write(error), refusals.entry(item.task).or_default());
                    match item.of {
                        Some((place, _)) => _ = of_task.of_records.insert(place, verdict),
                        None => of_task.of_all = Some(verdict),
                    }
                }
            }
        }
        if let Some(failure) = failures.first().filter(|_| failures.iter().all(|failure| !failure.refused)) {
            if !std::mem::replace(&mut has_warned, true) {
                tracing::warn!("output cannot be written to {stream}, so its records wait: {}", failure.error);
            }
            tokio::time::sleep(RETRY_AFTER).await;
        }
    }
    Ok(refusals)
}

pub fn cannot_write(cause: impl std::fmt::Display) -> Verdict {
    Verdict::crash(format_args!("the output cannot be written: {cause}"))
}

async fn print(items: Vec<Item>) -> Result<(), Error> {
    let write = move || {
        let mut out = std::io::BufWriter::new(std::io::stdout().lock());
        items.iter().try_for_each(|item| out.write_all(&weirgate_wording::for_stdout(&item.value)))?;
        out.flush()
    };
    weirgate_tasks::spawn_blocking("print outputs", write)
        .await
        .unwrap_or_else(|error| Err(error.into()))
        .map_err(Error::Output)
}
