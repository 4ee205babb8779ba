//! Defines the flags that several commands share, and the parsers of their values.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum};
use weirgate_api::text;
use weirgate_wording::Named;

// The next two are hidden commands, which weirgate runs as its own child processes. They may change in any release.

/// This command kills the process groups of a pool's workers if the pool's process dies.
pub const GUARD: &str = "__guard";
/// This command runs one worker of `weirgate demo`.
pub const DEMO_WORKER: &str = "__demo-worker";

/// This help text lists the ways to write a position in a stream.
pub const POSITIONS: &str = "start, end, end-N, an offset, @2026-01-31T09:00:00Z, @-2h or kafka-group:NAME";

// These flags say which server or data folder a command uses, and how it authenticates there.
#[derive(Args)]
#[command(next_help_heading = "Common options")]
pub struct Target {
    /// The server, or a comma-separated list to fail over among [env: WEIRGATE_SERVER] [default: http://127.0.0.1:7420]
    #[arg(long, global = true, value_name = "URL")]
    pub server: Option<String>,

    /// Use this data folder, with no server needed
    #[arg(long, global = true, value_name = "DIR")]
    pub data: Option<PathBuf>,

    /// For a server that has tokens. Others can see a command line, so prefer the variable [env: WEIRGATE_TOKEN]
    #[arg(long, global = true, allow_hyphen_values = true)]
    pub token: Option<String>,

    /// For https://, trust this authority, in PEM, in place of the system's [env: WEIRGATE_TLS_CA]
    #[arg(long, global = true, value_name = "FILE")]
    tls_ca: Option<PathBuf>,

    /// The schema registry, or a comma-separated list of its URLs, for a node that this command runs [env: WEIRGATE_SCHEMA_REGISTRY]
    // This is parsed later and not by clap, because clap's error would quote the value, which may have a password.
    #[arg(long, global = true, value_name = "URL")]
    pub schema_registry: Option<String>,
}

impl Target {
    /// Returns the file of the certificate authority to trust, from `--tls-ca` or else from its environment variable.
    pub fn tls_ca_file(&self) -> Option<PathBuf> {
        self.tls_ca.clone().or_else(|| env_var("WEIRGATE_TLS_CA").map(Into::into))
    }

    /// Returns the schema registry's URLs, from `--schema-registry` or else from its environment variable.
    pub fn registry_urls(&self) -> Option<String> {
        let from_variable = || env_var("WEIRGATE_SCHEMA_REGISTRY").map(|urls| urls.to_string_lossy().into_owned());
        self.schema_registry.clone().or_else(from_variable)
    }
}

// This is the value of `--format`. `Format::print`, which prints a result in it, is in `output.rs`.
#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
    Csv,
}

// `group seek` and `table seek` share these flags.
#[derive(clap::Args)]
pub struct SeekFlags {
    #[arg(long, value_name = "POS", value_parser = position, help = POSITIONS)]
    pub to: String,
    /// Only this partition
    #[arg(long, value_name = "P")]
    pub partition: Option<u32>,
    /// Only show what it would do
    #[arg(long)]
    pub dry_run: bool,
}

/// Returns a parser that accepts the names of `T`'s values, and lists them in `--help`.
pub fn named<T: Named + Send + Sync>() -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(T::NAMES.iter().map(|(_, name)| name))
        .try_map(|name| T::from_name(&name).ok_or("unknown value"))
}

/// Parses a duration, and refuses zero.
pub fn positive_duration(text: &str) -> Result<Duration, weirgate_api::Error> {
    let duration = text::parse_duration(text)?;
    if duration.is_zero() {
        return Err(weirgate_api::Error::invalid("it must be more than 0"));
    }
    Ok(duration)
}

/// Parses a time limit into milliseconds. Returns 0 for `unlimited`, which is how the API writes "no limit".
pub fn duration_limit(text: &str) -> Result<u64, weirgate_api::Error> {
    if text == "unlimited" {
        return Ok(0);
    }
    let limit_ms = text::millis(positive_duration(text)?);
    // A limit of less than a millisecond must not become 0, which would mean no limit.
    Ok(limit_ms.max(1))
}

/// Checks a bound on staleness, and returns it as text, which is how the API takes it.
pub fn staleness(text: &str) -> Result<String, weirgate_api::Error> {
    text::parse_staleness(text)?;
    Ok(text.into())
}

/// Checks a position in a stream, and returns it as text, which is how the API takes it.
pub fn position(text: &str) -> Result<String, weirgate_api::Error> {
    text.parse::<weirgate_api::Position>()?;
    Ok(text.into())
}

/// Returns the value of an environment variable, or `None` if it is unset or empty.
pub fn env_var(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}
