//! Defines the settings of `work` as flags. The keys of its config file are these same flags, so each is defined once.

use std::ffi::OsString;
use std::sync::Arc;
use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use weirgate_api::json::BytesAs;
use weirgate_api::{CreateGroupRequest, Error, limits, text};
use weirgate_pool::{Handler, MAX_BATCH, MAX_WINDOW, MAX_WORKERS, Pipeline, Settings, Url};

use crate::commands::group::GroupFlags;
use crate::decoding::DecodeFlags;
use crate::flags::{GUARD, POSITIONS, named, position, positive_duration};

// Help texts and error messages repeat these limits and defaults, so change them together.
const LARGEST_MIN_SHARE: f64 = 0.9;
const MAX_WEIGHT: u32 = 1_000_000;
const MIN_WORKER_MEMORY_BYTES: u64 = 1 << 20;
const DEFAULT_MIN_SHARE: f64 = 0.05;
const DEFAULT_GRACE: Duration = Duration::from_secs(25);
const DEFAULT_PRIORITY: i32 = 10;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

/// Returns a parser of whole numbers from 1 to `most`.
fn up_to(most: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most as u64)
}

/// Parses the value of `--min-share`.
fn share(text: &str) -> Result<f64, &'static str> {
    let share = text.parse::<f64>().ok().filter(|share| (0.0..=LARGEST_MIN_SHARE).contains(share));
    share.ok_or("give a fraction from 0 to 0.9, such as 0.05")
}

/// Parses a pipeline's `weight`.
fn weight(text: &str) -> Result<u32, &'static str> {
    let weight = text.parse::<u32>().ok().filter(|weight| (1..=MAX_WEIGHT).contains(weight));
    weight.ok_or("give a whole number from 1 to 1,000,000")
}

/// Parses the value of `--max-memory` into bytes.
fn memory(text: &str) -> Result<u64, Error> {
    let bytes = text::parse_size(text)?;
    if bytes < MIN_WORKER_MEMORY_BYTES {
        return Err(Error::invalid("it must be at least 1MiB; give it with its unit, as in 256MiB"));
    }
    Ok(bytes)
}

// These flags apply to the whole pool. In a config file, they are the keys under `[pool]`.
#[derive(clap::Args, Default)]
#[command(next_help_heading = "Pool settings")]
pub struct PoolFlags {
    /// How many run at once [default: the number of cores]
    #[arg(long, value_name = "N", value_parser = up_to(MAX_WORKERS))]
    pub workers: Option<usize>,

    /// Run the command once for each record
    #[arg(long)]
    pub each: bool,

    /// POST each record here, in place of a command: 2xx acks, 422 rejects, and all else retries
    #[arg(long)]
    pub url: Option<Url>,

    /// How many lines a worker may have unanswered; it may answer in any order [default: 1]
    #[arg(long, value_name = "N", value_parser = up_to(MAX_WINDOW))]
    pub window: Option<usize>,

    /// How keys and values are written; `auto` uses base64 only for what is not UTF-8 [default: auto]
    #[arg(long, value_parser = named::<BytesAs>())]
    pub bytes: Option<BytesAs>,

    /// Replace a worker after this many records
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub max_records: Option<u64>,

    /// Replace a worker that, with its children, has more than this in memory after a reply
    #[arg(long, value_name = "SIZE", value_parser = memory)]
    pub max_memory: Option<u64>,

    /// How long running records get to finish after SIGTERM or Ctrl-C [default: 25s]
    #[arg(long, value_name = "D", value_parser = text::parse_duration)]
    pub grace: Option<Duration>,

    /// With --config: the part of the workers' time that waiting lower priorities get [default: 0.05]
    #[arg(long, value_name = "FRACTION", value_parser = share)]
    pub min_share: Option<f64>,

    /// Serve /healthz, /readyz, /status and /metrics here; with --kafka, all of a node's calls too
    #[arg(long, value_name = "HOST:PORT")]
    pub listen: Option<String>,

    /// Let --listen be an address beyond this machine, with no --tokens. With --kafka, whoever can reach it can do all that a client can
    #[arg(long)]
    pub insecure: bool,

    #[command(flatten)]
    pub tasks: TaskFlags,

    /// The worker, with its arguments
    #[arg(last = true, help_heading = "Arguments")]
    pub command: Vec<OsString>,
}

/// These may be set for the pool, and again for a pipeline.
#[derive(clap::Args, Clone, Copy, Default)]
pub struct TaskFlags {
    /// A worker that takes longer over a record or batch is killed, and the attempt fails [default: 5m]
    #[arg(long, value_name = "D", value_parser = positive_duration)]
    timeout: Option<Duration>,

    /// Send up to this many records in a line, as {"id":17,"records":[...]}, for one reply
    #[arg(long, value_name = "N", value_parser = up_to(MAX_BATCH))]
    batch: Option<usize>,

    /// How long to wait for a batch to fill [default: 0s]
    #[arg(long, value_name = "D", value_parser = text::parse_duration)]
    batch_wait: Option<Duration>,
}

#[derive(clap::Args, Default)]
pub struct SourceFlags {
    /// It is made if it is missing. Every `work` of one group shares its records [default: default]
    #[arg(long)]
    pub group: Option<String>,

    #[arg(long, value_name = "POS", value_parser = position)]
    #[arg(help = format!("Where a new group starts: {POSITIONS} [default: start; on Kafka it must be given]"))]
    pub from: Option<String>,

    /// Write the workers' output to this stream, durably before each ack; it is made if it is missing
    #[arg(long, value_name = "STREAM")]
    output: Option<String>,

    #[command(flatten)]
    decode: DecodeFlags,

    #[command(flatten)]
    settings: GroupFlags,
}

// These are the keys of one `[[pipeline]]` in a config file. Without a file, `work` fills in the first three fields
// from its command line.
#[derive(clap::Args, Default)]
pub struct PipelineFlags {
    #[arg(long)]
    pub stream: String,
    #[command(flatten)]
    pub source: SourceFlags,
    #[command(flatten)]
    pub tasks: TaskFlags,
    #[arg(long)]
    pub priority: Option<i32>,
    #[arg(long, value_parser = weight)]
    pub weight: Option<u32>,
    #[arg(long, value_parser = up_to(MAX_WORKERS))]
    pub max_workers: Option<usize>,
}

impl TaskFlags {
    /// Returns these flags, with each one that was not given taken from `other`.
    fn or(self, other: Self) -> Self {
        Self {
            timeout: self.timeout.or(other.timeout),
            batch: self.batch.or(other.batch),
            batch_wait: self.batch_wait.or(other.batch_wait),
        }
    }
}

impl PoolFlags {
    /// Returns these flags, with each one that was not given taken from `other`.
    ///
    /// A URL or a command here replaces both the URL and the command of `other`. A URL also overrides its `each`.
    pub fn or(self, other: Self) -> Self {
        let has_handler = self.url.is_some() || !self.command.is_empty();
        let inherits_each = other.each && self.url.is_none();
        Self {
            workers: self.workers.or(other.workers),
            each: self.each || inherits_each,
            url: if has_handler { self.url } else { other.url },
            command: if has_handler { self.command } else { other.command },
            window: self.window.or(other.window),
            bytes: self.bytes.or(other.bytes),
            max_records: self.max_records.or(other.max_records),
            max_memory: self.max_memory.or(other.max_memory),
            grace: self.grace.or(other.grace),
            min_share: self.min_share.or(other.min_share),
            listen: self.listen.or(other.listen),
            insecure: self.insecure || other.insecure,
            tasks: self.tasks.or(other.tasks),
        }
    }

    /// Returns what does the work, or an error if the flags name no such thing or contradict each other.
    fn handler(&self) -> Result<Handler, Error> {
        let has_command = !self.command.is_empty();
        match &self.url {
            Some(_) if has_command => Err(Error::invalid("give a URL or a command, not both")),
            Some(_) if self.each => Err(Error::invalid("--each is for a command; leave it out with --url")),
            Some(url) => {
                self.refuse_flags_of_long_lived_workers()?;
                Ok(Handler::Url(url.clone()))
            }
            None if !has_command => Err(Error::invalid(
                "say what does the work: a command after `--`, or --url; in a config file, `command` or `url` under [pool]",
            )),
            None if self.each => {
                self.refuse_flags_of_long_lived_workers()?;
                Ok(Handler::Each(self.command.clone()))
            }
            None => Ok(Handler::LongLived(self.command.clone())),
        }
    }

    fn refuse_flags_of_long_lived_workers(&self) -> Result<(), Error> {
        if self.window.is_some_and(|window| window > 1) {
            return Err(Error::invalid("--window is for long-lived workers; with --each or --url, raise --workers"));
        }
        if self.max_records.is_some() || self.max_memory.is_some() {
            return Err(Error::invalid(
                "--max-records and --max-memory are for long-lived workers; leave them out with --each or --url",
            ));
        }
        Ok(())
    }

    /// Checks the flags of the pool and of its `pipelines`, and returns the pool's settings with defaults filled in.
    pub fn to_settings(&self, pipelines: &[PipelineFlags]) -> anyhow::Result<Settings> {
        Ok(Settings {
            handler: self.handler()?,
            pipelines: pipelines
                .iter()
                .map(|pipeline| pipeline.to_pipeline(self).map(Arc::new))
                .collect::<Result<_, _>>()?,
            workers: self.workers.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from)),
            window: self.window.unwrap_or(1),
            min_share: self.min_share.unwrap_or(DEFAULT_MIN_SHARE),
            bytes: self.bytes.unwrap_or_default(),
            max_records: self.max_records,
            max_memory: self.max_memory,
            grace: self.grace.unwrap_or(DEFAULT_GRACE),
            reader: fastrand::u64(1..),
            guard: vec![std::env::current_exe()?.into(), GUARD.into()],
            inherited: None,
        })
    }
}

impl PipelineFlags {
    pub fn group(&self) -> &str {
        self.source.group.as_deref().unwrap_or("default")
    }

    /// Returns the request that creates the pipeline's group, or updates its settings if it exists.
    pub fn to_request(&self) -> CreateGroupRequest {
        CreateGroupRequest {
            stream: self.stream.clone(),
            group: self.group().into(),
            settings: Some(self.source.settings.to_settings()),
            from: self.source.from.clone().unwrap_or_default(),
            or_update: true,
        }
    }

    /// Checks this pipeline's flags, and fills in those that were not given from `pool` and then from the defaults.
    fn to_pipeline(&self, pool: &PoolFlags) -> Result<Pipeline, Error> {
        let tasks = self.tasks.or(pool.tasks);
        let output = self.source.output.clone();
        limits::check_stream_name(&self.stream)?;
        limits::check_group_name(self.group())?;
        if let Some(output) = &output {
            limits::check_stream_name(output)?;
        }
        let invalid = |mistake: &str| Error::invalid(format!("stream {}: {mistake}", self.stream));
        if output.as_ref() == Some(&self.stream) {
            return Err(invalid("its output cannot go to its own stream, where it would be worked on for ever"));
        }
        if pool.each && tasks.batch.is_some() {
            return Err(invalid("--each runs one record at a time; leave out --batch"));
        }
        // Only the pipeline's own `batch-wait` is refused, because the pool's may be meant for other pipelines.
        if self.tasks.batch_wait.is_some() && tasks.batch.is_none() {
            return Err(invalid("--batch-wait needs --batch"));
        }
        Ok(Pipeline {
            stream: self.stream.clone(),
            group: self.group().into(),
            priority: self.priority.unwrap_or(DEFAULT_PRIORITY),
            weight: self.weight.unwrap_or(1),
            decoding: self.source.decode.load()?,
            max_workers: self.max_workers,
            timeout: tasks.timeout.unwrap_or(DEFAULT_TIMEOUT),
            batch: tasks.batch,
            batch_wait: tasks.batch_wait.unwrap_or_default(),
            output,
            has_backlog: false,
        })
    }
}

#[test]
fn a_pool_has_the_defaults_that_its_help_gives() {
    let pipelines = [PipelineFlags { stream: "s".into(), ..PipelineFlags::default() }];
    let pool = PoolFlags { command: vec!["cat".into()], ..PoolFlags::default() }.to_settings(&pipelines).unwrap();
    let Pipeline { group, timeout, priority, weight, .. } = &*pool.pipelines[0];
    assert_eq!((pool.window, pool.grace.as_secs(), pool.min_share), (1, 25, 0.05));
    assert_eq!((&**group, timeout.as_secs(), *priority, *weight), ("default", 300, 10, 1));
}
