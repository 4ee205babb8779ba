//! Parses the inputs on a thread of its own, while earlier records are being written.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use tokio::sync::mpsc::{self, Receiver, Sender};
use weirgate_api::Record;
use weirgate_input::{Options, Records};

/// So many batches may wait, each of about this size.
const WAITING_BATCHES: usize = 16;
const BATCH_BYTES: usize = 128 << 10;
const RECORD_OVERHEAD: usize = 32;
/// A file of up to this size is read twice, so that a fault in it is found before any of it is written.
const CHECKED_BYTES: u64 = 16 << 20;

pub struct Input {
    path: PathBuf,
    /// Unknown for a pipe.
    pub size: Option<u64>,
}

impl Input {
    /// A missing file is found before anything is written.
    pub fn check_all(mut paths: Vec<PathBuf>) -> anyhow::Result<Vec<Self>> {
        paths.extend(paths.is_empty().then(|| "-".into()));
        let check = |path: PathBuf| {
            let metadata = (path != Path::new("-")).then(|| path.metadata()).transpose();
            let metadata = metadata.with_context(|| format!("cannot read {}", path.display()))?;
            ensure!(
                !metadata.as_ref().is_some_and(|metadata| metadata.is_dir()),
                "{} is a folder; name the files in it",
                path.display()
            );
            Ok(Self { path, size: metadata.filter(|metadata| metadata.is_file()).map(|metadata| metadata.len()) })
        };
        paths.into_iter().map(check).collect()
    }

    pub fn is_stdin(&self) -> bool {
        self.path == Path::new("-")
    }

    fn options(&self, given: &Options) -> Options {
        Options {
            extension: self.path.extension().map(|extension| extension.to_string_lossy().into()),
            ..given.clone()
        }
    }

    fn check_content(&self, options: &Options) -> anyhow::Result<()> {
        if self.size.is_some_and(|size| size <= CHECKED_BYTES) {
            Records::new(File::open(&self.path)?, self.options(options))?.try_for_each(|item| item.map(drop))?;
        }
        Ok(())
    }

    fn name(&self) -> String {
        if self.is_stdin() { "standard input".into() } else { self.path.display().to_string() }
    }
}

#[derive(Default)]
pub struct Batch {
    pub records: Vec<Record>,
    pub bytes: usize,
    pub input_bytes: u64,
    /// Names the line of its last record.
    pub reached: String,
    /// What ended the input after these records.
    pub error: Option<anyhow::Error>,
}

impl Batch {
    pub fn append(&mut self, mut next: Self) {
        if !next.records.is_empty() {
            self.reached = next.reached;
        }
        self.records.append(&mut next.records);
        self.bytes += next.bytes;
        self.input_bytes += next.input_bytes;
        self.error = next.error;
    }
}

struct Gatherer {
    batches: Sender<Batch>,
    batch: Batch,
    name: String,
    line: u64,
}

impl Gatherer {
    fn send(&mut self) -> io::Result<()> {
        let batch =
            Batch { reached: format!("line {} of {}", self.line, self.name), ..std::mem::take(&mut self.batch) };
        self.batches.blocking_send(batch).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

/// Sends what is parsed before each read, since a pipe may have nothing more for a long time.
struct Eager<'a>(Box<dyn Read>, &'a RefCell<Gatherer>);

impl Read for Eager<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut gatherer = self.1.borrow_mut();
        if !gatherer.batch.records.is_empty() {
            gatherer.send()?;
        }
        self.0.read(buffer).inspect(|len| gatherer.batch.input_bytes += *len as u64)
    }
}

pub fn start(inputs: Vec<Input>, options: Options) -> io::Result<Receiver<Batch>> {
    let (batches, receiver) = mpsc::channel(WAITING_BATCHES);
    weirgate_tasks::spawn_thread("parse input", move || {
        let check = |input: &Input| input.check_content(&options).map_err(|error| anyhow!("{}: {error}", input.name()));
        if let Err(error) = inputs.iter().try_for_each(check) {
            let _ = batches.blocking_send(Batch { error: Some(error), ..Batch::default() });
            return;
        }
        for input in inputs {
            let gatherer = RefCell::new(Gatherer {
                batches: batches.clone(),
                batch: Batch::default(),
                name: input.name(),
                line: 0,
            });
            let error = parse(&input, &options, &gatherer).err().map(|error| anyhow!("{}: {error}", input.name()));
            let (mut gatherer, has_failed) = (gatherer.into_inner(), error.is_some());
            gatherer.batch.error = error;
            if gatherer.send().is_err() || has_failed {
                return;
            }
        }
    })?;
    Ok(receiver)
}

fn parse(input: &Input, options: &Options, gatherer: &RefCell<Gatherer>) -> anyhow::Result<()> {
    let file: Box<dyn Read> = if input.is_stdin() { Box::new(io::stdin()) } else { Box::new(File::open(&input.path)?) };
    let mut records = Records::new(Eager(file, gatherer), input.options(options))?;
    loop {
        let item = records.next();
        records.take_notes().iter().for_each(|note| tracing::info!("{}: {note}", input.name()));
        let Some(item) = item else { return Ok(()) };
        let ((line, record), mut gatherer) = (item?, gatherer.borrow_mut());
        gatherer.batch.bytes += record.size() + RECORD_OVERHEAD;
        gatherer.batch.records.push(record);
        gatherer.line = line;
        if gatherer.batch.bytes >= BATCH_BYTES {
            gatherer.send()?;
        }
    }
}
