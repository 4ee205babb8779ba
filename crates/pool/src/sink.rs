//! Writes the outputs that workers return, to a stream or to standard output.
//!
//! A task's acks are held back until its outputs are written, so a crash can repeat an output but never lose one.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io::Write;
use std::time::{Duration, Instant};

use bytes::Bytes;
use weirgate_api::{Header, ProduceRequest, Reason, Unwritten, limits, rest};
use weirgate_client::{Client, Record, Verdict};

use crate::Error;
use crate::handlers::{Content, Output};
use crate::task::Task;

/// A pipeline starts no task while this much of its output waits for the next write.
const MAX_WAITING_BYTES: usize = 32 << 20;
/// The size check leaves this much room in each record for the `weirgate-origin` header.
const ORIGIN_HEADER_BYTES: usize = 320;
/// A write that has taken longer than this is no longer expected to end soon.
const USUAL_WRITE_TIME: Duration = Duration::from_millis(100);
/// The pause before outputs are sent again, after a failure that may pass.
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// Outputs are sent in requests of about this size.
const REQUEST_BYTES: usize = 1 << 20;
/// No topic is expected to refuse an output of this size or less for being too large.
const SURELY_FITS_BYTES: usize = 16 << 10;

/// The verdicts for those outputs of one task that the stream will never accept.
#[derive(Default)]
pub struct Refusals {
    /// This is set if the stream refused an output that stands for the whole task.
    pub of_whole_task: Option<Verdict>,
    /// The verdicts for single records, by each record's index in the task.
    pub of_records: BTreeMap<usize, Verdict>,
}

/// The result of a write: the refusals, by each task's index in the write. A task with no entry was written in full.
pub type WriteResult = Result<BTreeMap<usize, Refusals>, Error>;

/// One output that has not been written yet.
struct PendingOutput {
    /// The index of the output's task among the tasks of its write.
    task: usize,
    /// Where the output's record is in the task, or `None` if the output stands for the whole task.
    position: Option<RecordPosition>,
    /// The record to write. Standard output gets only its value.
    record: weirgate_api::Record,
}

/// Locates a record in its task.
#[derive(Clone, Copy)]
struct RecordPosition {
    /// The record's index in [`Task::records`].
    index: usize,
    /// The record's run, as [`Task::runs`] numbers it.
    run: usize,
}

/// Predicts that the sink will soon release some tasks. Their acks let the server grant more records.
#[derive(Clone, Copy)]
pub struct ImminentAcks {
    pub tasks: usize,
    /// The prediction no longer holds after this time.
    pub expected_until: Instant,
}

/// Holds one pipeline's tasks while their outputs are written.
///
/// One write is under way at a time. The next write takes all the outputs that have been added meanwhile.
#[derive(Default)]
pub struct Sink {
    /// The tasks whose outputs wait for the next write.
    waiting_tasks: Vec<Task>,
    waiting_outputs: Vec<PendingOutput>,
    waiting_bytes: usize,
    /// The tasks whose outputs are in the write that is under way.
    writing_tasks: Vec<Task>,
    write_started_at: Option<Instant>,
}

/// Returns an error if an output would be too large for a record, once it has a key and the origin header.
pub fn check_output_sizes(task: &Task, outputs: &[Output]) -> Result<(), weirgate_client::Error> {
    let longest_key_bytes = task.records().filter_map(Record::key).map(<[u8]>::len).max().unwrap_or(0);
    for output in outputs {
        let bytes = match &output.content {
            Content::Value(value) => value.len() + longest_key_bytes,
            Content::Record(record) => record.size(),
        };
        limits::check_record_size(bytes + ORIGIN_HEADER_BYTES)?;
    }
    Ok(())
}

/// Returns the verdict for a record whose output can never be written.
pub fn cannot_write(cause: impl std::fmt::Display) -> Verdict {
    Verdict::crash(format_args!("the output cannot be written: {cause}"))
}

impl Sink {
    /// Queues a task's outputs for the next write, and holds the task until that write has ended.
    pub fn add(&mut self, task: Task, outputs: Vec<Output>) {
        let records: Vec<&Record> = task.records().collect();
        let runs: Vec<usize> = task.runs().collect();
        for Output { record_index, content } in outputs {
            // The origin of an output of the whole task is the task's last record.
            let source = match record_index {
                Some(index) => records.get(index),
                None => records.last(),
            };
            let Some(&source) = source else { continue };
            let has_key = record_index.is_some() || records.iter().all(|record| record.key() == source.key());
            let key = if has_key { source.key() } else { None };
            let record = to_record(content, key, source);
            self.waiting_bytes += record.size();
            self.waiting_outputs.push(PendingOutput {
                task: self.waiting_tasks.len(),
                position: record_index.map(|index| RecordPosition { index, run: runs[index] }),
                record,
            });
        }
        self.waiting_tasks.push(task);
    }

    /// Returns true if so much output waits that the pipeline must start no more tasks.
    pub fn is_full(&self) -> bool {
        self.waiting_bytes >= MAX_WAITING_BYTES
    }

    /// Returns the tasks that are likely to be acked soon, or `None` if there are none or the present write is slow.
    pub fn imminent_acks(&self, now: Instant) -> Option<ImminentAcks> {
        let expected_until = self.write_started_at.unwrap_or(now) + USUAL_WRITE_TIME;
        if self.is_idle() || now >= expected_until {
            return None;
        }
        Some(ImminentAcks { tasks: self.waiting_tasks.len() + self.writing_tasks.len(), expected_until })
    }

    pub fn is_idle(&self) -> bool {
        self.waiting_tasks.is_empty() && self.writing_tasks.is_empty()
    }

    /// Returns a future that writes the waiting outputs to `stream`, or to standard output if there is no stream.
    /// Call [`Self::finish_write`] when that future has completed.
    ///
    /// Returns `None` if no output waits, or if a write is already under way.
    pub fn start_write(
        &mut self,
        client: &Client,
        stream: &Option<String>,
    ) -> Option<impl Future<Output = WriteResult> + use<>> {
        if self.waiting_tasks.is_empty() || !self.writing_tasks.is_empty() {
            return None;
        }
        self.writing_tasks = std::mem::take(&mut self.waiting_tasks);
        self.waiting_bytes = 0;
        self.write_started_at = Some(Instant::now());
        let client = client.clone();
        let stream = stream.clone();
        let outputs = std::mem::take(&mut self.waiting_outputs);
        Some(async move {
            match stream {
                Some(stream) => write_to_stream(&client, &stream, outputs).await,
                None => write_to_stdout(outputs).await.map(|()| BTreeMap::new()),
            }
        })
    }

    /// Ends the present write, and returns its tasks in the order by which its [`WriteResult`] numbers them.
    pub fn finish_write(&mut self) -> Vec<Task> {
        self.write_started_at = None;
        std::mem::take(&mut self.writing_tasks)
    }
}

/// Returns the record that is written for an output. `key` is used only if the worker gave no more than a value.
///
/// The origin header comes last, after any header of that name that the worker has copied from its own record.
fn to_record(content: Content, key: Option<&[u8]>, source: &Record) -> weirgate_api::Record {
    let mut record = match content {
        Content::Record(record) => record,
        Content::Value(value) => {
            weirgate_api::Record { key: key.map(Bytes::copy_from_slice), value: Some(value), ..Default::default() }
        }
    };
    let origin = format!("{}:{}:{}", source.stream(), source.partition(), source.offset());
    record.headers.push(Header { name: "weirgate-origin".into(), value: Some(origin.into()) });
    record
}

impl PendingOutput {
    /// Returns the output's task and its run in that task, or `None` if the output stands for the whole task.
    ///
    /// If an output is refused, the later outputs of its run must not be written. Their records run again too, and
    /// make them again.
    fn run(&self) -> Option<(usize, usize)> {
        self.position.map(|position| (self.task, position.run))
    }

    /// Returns true if some topics would refuse this output, for its size, its lack of a key or its timestamp.
    fn may_be_refused(&self) -> bool {
        let has_odd_timestamp = self.record.timestamp.is_some_and(|timestamp| timestamp <= 0);
        self.record.size() > SURELY_FITS_BYTES || self.record.key.is_none() || has_odd_timestamp
    }
}

/// Writes each output to `stream`, or finds that the stream refuses it. Failures that may pass are retried for ever.
async fn write_to_stream(client: &Client, stream: &str, outputs: Vec<PendingOutput>) -> WriteResult {
    let mut unwritten = VecDeque::from(outputs);
    let mut refusals = BTreeMap::new();
    let mut has_warned = false;
    while !unwritten.is_empty() {
        let rest = rest::ProduceRequest { stream: stream.into(), create: true, partial: true, partition: None };
        let mut request = ProduceRequest::from(rest);
        let sent = fill_request(&mut request, &mut unwritten);
        let failures = send_request(client, request, sent.len()).await?;
        requeue_or_refuse(sent, &failures, &mut unwritten, &mut refusals);

        let has_refusal = failures.iter().any(|failure| failure.refused);
        if !has_refusal && let Some(failure) = failures.first() {
            if !has_warned {
                has_warned = true;
                tracing::warn!("output cannot be written to {stream}, so its records wait: {}", failure.error);
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }
    Ok(refusals)
}

/// Adds outputs from the front of `unwritten` to `request`, and returns those outputs in the same order.
///
/// After a refusal, the server leaves out only the later records that have the same key. So the request ends before an
/// output with another key, if an earlier output of its run may be refused.
fn fill_request(request: &mut ProduceRequest, unwritten: &mut VecDeque<PendingOutput>) -> Vec<PendingOutput> {
    let mut added = Vec::new();
    let mut doubtful_keys_by_run = HashMap::new();
    while request.records.bytes() < REQUEST_BYTES
        && let Some(output) = unwritten.pop_front()
    {
        if let Some(run) = output.run() {
            if doubtful_keys_by_run.get(&run).is_some_and(|key| *key != output.record.key) {
                unwritten.push_front(output);
                break;
            }
            if output.may_be_refused() {
                doubtful_keys_by_run.insert(run, output.record.key.clone());
            }
        }
        request.records.add(&output.record);
        added.push(output);
    }
    added
}

/// Sends a request of `record_count` records, and returns the failures of those that are not known to be written.
///
/// If the whole call fails in a way that may pass, or was only partly written, every record counts as unwritten. Any
/// other error is returned.
async fn send_request(client: &Client, request: ProduceRequest, record_count: usize) -> Result<Vec<Unwritten>, Error> {
    match client.call(request, |request| async { client.streams().produce(request).await }).await {
        Ok(response) => Ok(response.unwritten),
        Err(error) if error.may_pass() || error.reason() == Reason::PartlyWritten => {
            let records = (0..record_count as u32).collect();
            Ok(vec![Unwritten { records, error: error.to_string(), refused: false }])
        }
        Err(error) => Err(error.into()),
    }
}

/// Deals with the outputs in `sent` that failed. Those that can be sent again go back to the front of `unwritten`.
/// Those that the stream refused go into `refusals`, and the later outputs of their runs are dropped.
fn requeue_or_refuse(
    sent: Vec<PendingOutput>,
    failures: &[Unwritten],
    unwritten: &mut VecDeque<PendingOutput>,
    refusals: &mut BTreeMap<usize, Refusals>,
) {
    let mut failures_by_index = BTreeMap::new();
    for failure in failures {
        for &index in &failure.records {
            failures_by_index.insert(index as usize, failure);
        }
    }
    // Going backwards keeps the requeued outputs in order, and lets a refusal drop the later ones that were requeued.
    for (index, output) in sent.into_iter().enumerate().rev() {
        let Some(failure) = failures_by_index.get(&index) else { continue };
        if !failure.refused {
            unwritten.push_front(output);
            continue;
        }
        if let Some(run) = output.run() {
            unwritten.retain(|later| later.run() != Some(run));
        }
        let verdict = cannot_write(&failure.error);
        let task_refusals = refusals.entry(output.task).or_default();
        if let Some(position) = output.position {
            task_refusals.of_records.insert(position.index, verdict);
        } else {
            task_refusals.of_whole_task = Some(verdict);
        }
    }
}

async fn write_to_stdout(outputs: Vec<PendingOutput>) -> Result<(), Error> {
    let write = move || -> std::io::Result<()> {
        let mut stdout = std::io::BufWriter::new(std::io::stdout().lock());
        for output in &outputs {
            stdout.write_all(&weirgate_wording::for_stdout(output.record.value.as_deref().unwrap_or_default()))?;
        }
        stdout.flush()
    };
    match weirgate_tasks::spawn_blocking("print outputs", write).await {
        Ok(written) => written.map_err(Error::Output),
        Err(join_error) => Err(Error::Output(join_error.into())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns an output of the record at `index` in the only task. Each record is a run of its own.
    fn output(index: usize, key: &'static str, value_bytes: usize) -> PendingOutput {
        let value = Some(vec![0; value_bytes].into());
        let record = weirgate_api::Record { key: Some(key.into()), value, ..Default::default() };
        PendingOutput { task: 0, position: Some(RecordPosition { index, run: index }), record }
    }

    fn keys<'a>(outputs: impl IntoIterator<Item = &'a PendingOutput>) -> Vec<Bytes> {
        outputs.into_iter().filter_map(|output| output.record.key.clone()).collect()
    }

    #[test]
    fn nothing_of_a_run_is_written_after_its_refused_output() {
        let large = output(0, "large", SURELY_FITS_BYTES + 1);
        let mut unwritten = VecDeque::from([output(0, "a", 1), large, output(0, "b", 1), output(1, "c", 1)]);
        let sent = fill_request(&mut ProduceRequest::default(), &mut unwritten);
        assert_eq!(keys(&sent), ["a", "large"]);

        let failures = [Unwritten { records: vec![1], error: "too large".into(), refused: true }];
        let mut refusals = BTreeMap::new();
        requeue_or_refuse(sent, &failures, &mut unwritten, &mut refusals);
        assert_eq!(keys(&unwritten), ["c"]);
        assert_eq!(refusals[&0].of_records, BTreeMap::from([(0, cannot_write("too large"))]));
    }

    #[test]
    fn small_outputs_with_different_keys_share_a_request() {
        let mut unwritten = VecDeque::from([output(0, "a", 1), output(0, "b", 1), output(1, "c", 1)]);
        assert_eq!(keys(&fill_request(&mut ProduceRequest::default(), &mut unwritten)), ["a", "b", "c"]);
    }
}
