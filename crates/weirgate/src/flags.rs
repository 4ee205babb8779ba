//! The flags that several commands share, and the parsers of their values.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum};
use weirgate_api::text;
use weirgate_wording::Named;

/// Commands that weirgate runs for itself. They may change in any release.
pub const GUARD: &str = "__guard";

pub const DEMO_WORKER: &str = "__demo-worker";

pub const POSITIONS: &str = "start, end, end-N, an offset, @2026-01-31T09:00:00Z, @-2h or kafka-group:NAME";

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
}

impl Target {
    pub fn authority(&self) -> Option<PathBuf> {
        self.tls_ca.clone().or_else(|| variable("WEIRGATE_TLS_CA").map(Into::into))
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
    Csv,
}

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

pub fn named<T: Named + Send + Sync>() -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(T::NAMES.iter().map(|(_, name)| name))
        .try_map(|name| T::from_name(&name).ok_or("unknown value"))
}

pub fn positive_duration(text: &str) -> Result<Duration, weirgate_api::Error> {
    Some(text::parse_duration(text)?)
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| weirgate_api::Error::invalid("it must be more than 0"))
}

/// Gives 0 for `unlimited`, as the API has it.
pub fn duration_limit(text: &str) -> Result<u64, weirgate_api::Error> {
    if text == "unlimited" { Ok(0) } else { positive_duration(text).map(|duration| text::millis(duration).max(1)) }
}

pub fn staleness(text: &str) -> Result<String, weirgate_api::Error> {
    text::parse_staleness(text).map(|_| text.into())
}

pub fn position(text: &str) -> Result<String, weirgate_api::Error> {
    text.parse::<weirgate_api::Position>().map(|_| text.into())
}

/// Gives an environment variable. An empty one counts as unset.
pub fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}
