//! Parses the inputs of `produce` on a thread of their own, while earlier records are being written.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use tokio::sync::mpsc::{self, Receiver, Sender};
use weirgate_api::Record;
use weirgate_input::{Options, Records};

/// At most this many parsed batches wait to be written. After that, the parser blocks.
const WAITING_BATCHES: usize = 16;
/// A batch is sent on once its records have this many bytes.
const BATCH_BYTES: usize = 128 << 10;
/// Each record counts as this many bytes more than its size, so that a batch of tiny records is bounded too.
const RECORD_OVERHEAD_BYTES: usize = 32;
/// A file of up to this size is parsed twice, so that an error in it is found before any of it is written.
const MAX_PRECHECKED_BYTES: u64 = 16 << 20;
/// This path stands for standard input.
const STDIN_PATH: &str = "-";

/// Names one source of records: a file, or standard input.
pub struct Input {
    path: PathBuf,
    /// The size is known only for a regular file, and not for a pipe or standard input.
    pub size_bytes: Option<u64>,
}

impl Input {
    /// Returns an input for each of `paths`, or standard input if there are none. It checks that every file exists, so
    /// that a missing one is found before anything is written.
    pub fn check_all(mut paths: Vec<PathBuf>) -> anyhow::Result<Vec<Self>> {
        if paths.is_empty() {
            paths.push(STDIN_PATH.into());
        }
        paths.into_iter().map(Self::check).collect()
    }

    fn check(path: PathBuf) -> anyhow::Result<Self> {
        if path == Path::new(STDIN_PATH) {
            return Ok(Self { path, size_bytes: None });
        }
        let metadata = path.metadata().with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(!metadata.is_dir(), "{} is a folder; name the files in it", path.display());
        let size_bytes = metadata.is_file().then_some(metadata.len());
        Ok(Self { path, size_bytes })
    }

    pub fn is_stdin(&self) -> bool {
        self.path == Path::new(STDIN_PATH)
    }

    /// Returns the `given` options with this file's extension added, which helps the parser to work out the format.
    fn options(&self, given: &Options) -> Options {
        Options {
            extension: self.path.extension().map(|extension| extension.to_string_lossy().into()),
            ..given.clone()
        }
    }

    /// Parses a small file only to find its first error. Any other input passes unread.
    fn precheck(&self, options: &Options) -> anyhow::Result<()> {
        if self.size_bytes.is_some_and(|size_bytes| size_bytes <= MAX_PRECHECKED_BYTES) {
            for parsed in Records::new(File::open(&self.path)?, self.options(options))? {
                parsed?;
            }
        }
        Ok(())
    }

    /// Returns the input's name for messages.
    fn name(&self) -> String {
        if self.is_stdin() { "standard input".into() } else { self.path.display().to_string() }
    }

    /// Returns `error` with this input's name before its message.
    fn name_in_error(&self, error: anyhow::Error) -> anyhow::Error {
        anyhow!("{}: {error}", self.name())
    }
}

/// Carries consecutive records from the parser's thread to the writer.
#[derive(Default)]
pub struct Batch {
    pub records: Vec<Record>,
    /// This is the size of `records`, with [`RECORD_OVERHEAD_BYTES`] added for each.
    pub record_bytes: usize,
    /// This many bytes of input were read since the batch before. The progress bar counts them.
    pub input_bytes: u64,
    /// This says where in the input the last record is, such as "line 12 of orders.csv".
    pub last_line: String,
    /// If this is set, the input ended with this error after `records`, and no batch follows.
    pub error: Option<anyhow::Error>,
}

impl Batch {
    /// Merges the batch that follows into this one.
    pub fn append(&mut self, mut next: Self) {
        if !next.records.is_empty() {
            self.last_line = next.last_line;
        }
        self.records.append(&mut next.records);
        self.record_bytes += next.record_bytes;
        self.input_bytes += next.input_bytes;
        self.error = next.error;
    }
}

/// Gathers the records of one input into batches, and sends those to the writer.
struct Batcher {
    sender: Sender<Batch>,
    batch: Batch,
    input_name: String,
    /// The last record that was added starts on this line of the input.
    line: u64,
}

impl Batcher {
    /// Adds a record that starts on `line`, and sends the batch if it is then full.
    fn add_record(&mut self, line: u64, record: Record) -> io::Result<()> {
        self.batch.record_bytes += record.size() + RECORD_OVERHEAD_BYTES;
        self.batch.records.push(record);
        self.line = line;
        if self.batch.record_bytes >= BATCH_BYTES {
            self.send()?;
        }
        Ok(())
    }

    /// Sends the current batch, and starts an empty one. Blocks while the channel is full, and fails with `BrokenPipe`
    /// if the writer has stopped.
    fn send(&mut self) -> io::Result<()> {
        let mut batch = std::mem::take(&mut self.batch);
        batch.last_line = format!("line {} of {}", self.line, self.input_name);
        self.sender.blocking_send(batch).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

/// Reads from `source`, and before each read sends the records that have been parsed so far.
///
/// A read from a pipe may block for a long time, and those records should not wait for it.
struct FlushingReader<'a> {
    source: Box<dyn Read>,
    batcher: &'a RefCell<Batcher>,
}

impl Read for FlushingReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut batcher = self.batcher.borrow_mut();
        if !batcher.batch.records.is_empty() {
            batcher.send()?;
        }
        let read_bytes = self.source.read(buffer)?;
        batcher.batch.input_bytes += read_bytes as u64;
        Ok(read_bytes)
    }
}

/// Starts the thread that parses `inputs` in order, and returns the channel on which its batches arrive.
pub fn start(inputs: Vec<Input>, options: Options) -> io::Result<Receiver<Batch>> {
    let (sender, receiver) = mpsc::channel(WAITING_BATCHES);
    weirgate_tasks::spawn_thread("parse input", move || parse_all(&inputs, &options, &sender))?;
    Ok(receiver)
}

/// Checks the small files first, and then parses every input. The first error is sent in a batch, and ends the parsing.
fn parse_all(inputs: &[Input], options: &Options, sender: &Sender<Batch>) {
    for input in inputs {
        if let Err(error) = input.precheck(options) {
            let _ = sender.blocking_send(Batch { error: Some(input.name_in_error(error)), ..Batch::default() });
            return;
        }
    }
    for input in inputs {
        let batcher = Batcher { sender: sender.clone(), batch: Batch::default(), input_name: input.name(), line: 0 };
        let batcher = RefCell::new(batcher);
        let result = parse(input, options, &batcher);
        let has_failed = result.is_err();
        let mut batcher = batcher.into_inner();
        batcher.batch.error = result.err().map(|error| input.name_in_error(error));
        let has_writer_stopped = batcher.send().is_err();
        if has_failed || has_writer_stopped {
            return;
        }
    }
}

/// Parses one input into `batcher`, and logs what the parser guesses about it. The caller must send the last batch.
fn parse(input: &Input, options: &Options, batcher: &RefCell<Batcher>) -> anyhow::Result<()> {
    let source: Box<dyn Read> =
        if input.is_stdin() { Box::new(io::stdin()) } else { Box::new(File::open(&input.path)?) };
    let mut records = Records::new(FlushingReader { source, batcher }, input.options(options))?;
    loop {
        let next = records.next();
        for note in records.take_notes() {
            tracing::info!("{}: {note}", input.name());
        }
        let Some(parsed) = next else { return Ok(()) };
        let (line, record) = parsed?;
        batcher.borrow_mut().add_record(line, record)?;
    }
}
