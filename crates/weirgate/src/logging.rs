//! Sets up the log on standard error: which events it has, and how each is written.

use std::fmt::{self, Debug};
use std::io::Write;
use std::str::FromStr;
use std::time::UNIX_EPOCH;

use console::style;
use serde_json::{Map, Value, json};
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level};
use tracing_subscriber::field::MakeExt;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::{Writer, debug_fn};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Layer, Registry};
use weirgate_api::text;
use weirgate_node::SLOW_QUERY_LOG;
use weirgate_pool::WORKER_LOG;
use weirgate_wording::escape_for_terminal;

use crate::terminal::above_bars;

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

/// Says who reads the log. An operator's lines of text have a time and a level, and a user's are plain messages.
#[derive(Clone, Copy, PartialEq)]
pub enum Audience {
    /// Someone has typed a command, and waits for it to end.
    User,
    /// The process runs until it is stopped, and its log is read later.
    Operator,
}

/// Holds the value of `--log-level`: one level for weirgate and its workers, and a level for each target that it names.
///
/// A library's events are left out unless the filter names the library, because they can contain tokens and records.
#[derive(Clone)]
pub struct LogFilter {
    level: LevelFilter,
    /// These come from the `target=level` items of the list.
    target_levels: Vec<(String, LevelFilter)>,
}

impl FromStr for LogFilter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse_level = |level: &str| {
            let advice = "give off, error, warn, info or debug, or a list such as warn,worker=info";
            level.trim().parse().map_err(|_| format!("{level:?} is not a level; {advice}"))
        };
        let mut filter = Self { level: LevelFilter::INFO, target_levels: Vec::new() };
        for item in text.split(',').filter(|item| !item.trim().is_empty()) {
            match item.split_once('=') {
                Some((target, level)) => filter.target_levels.push((target.trim().to_owned(), parse_level(level)?)),
                None => filter.level = parse_level(item)?,
            }
        }
        Ok(filter)
    }
}

impl LogFilter {
    /// Converts this to the filter that `tracing_subscriber` takes.
    fn targets(&self, audience: Audience) -> Targets {
        // A user who waits for a query knows that it is slow.
        let slow_queries = if audience == Audience::Operator { self.level } else { LevelFilter::OFF };
        Targets::new()
            .with_target("weirgate", self.level)
            .with_target(WORKER_LOG, self.level)
            .with_target(SLOW_QUERY_LOG, slow_queries)
            .with_targets(self.target_levels.clone())
    }
}

/// Installs the log for the whole process. Call it once.
pub fn start(format: LogFormat, filter: &LogFilter, audience: Audience) {
    let fields = debug_fn(write_field).delimited(" ");
    let lines = tracing_subscriber::fmt::layer().fmt_fields(fields).with_writer(|| StandardError);
    let lines = match (format, audience) {
        (LogFormat::Json, _) => lines.event_format(JsonLine).boxed(),
        (LogFormat::Text, Audience::User) => lines.event_format(PlainLine).boxed(),
        (LogFormat::Text, Audience::Operator) => lines.with_target(false).boxed(),
    };
    tracing_subscriber::registry().with(lines.with_filter(filter.targets(audience))).init();
}

/// Writes an event's message, or another field as `name=value`. Characters that could control a terminal are escaped.
fn write_field(writer: &mut Writer<'_>, field: &Field, value: &dyn Debug) -> fmt::Result {
    let value = escape_for_terminal(&format!("{value:?}"));
    match field.name() {
        "message" => writer.write_str(&value),
        name => write!(writer, "{name}={value}"),
    }
}

/// Writes the log's lines to standard error, above any progress bars.
struct StandardError;

impl Write for StandardError {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        above_bars(|| {
            // A log that cannot be written must not stop the work, and there is nowhere to report the error.
            let _ = std::io::stderr().write_all(line);
        });
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// Formats an event as a command's message: with no time, and with its level only if it is a warning or an error.
struct PlainLine;

impl<N: for<'a> FormatFields<'a> + 'static> FormatEvent<Registry, N> for PlainLine {
    fn format_event(
        &self,
        context: &FmtContext<'_, Registry, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        match *event.metadata().level() {
            Level::ERROR => write!(writer, "{} ", style("error:").for_stderr().red().bold())?,
            Level::WARN => write!(writer, "{} ", style("warning:").for_stderr().yellow().bold())?,
            _ => {}
        }
        context.format_fields(writer.by_ref(), event)?;
        writeln!(writer)
    }
}

/// Formats an event as the JSON object that the manual shows. `tracing_subscriber`'s own JSON has other field names.
struct JsonLine;

/// Collects the fields of one event, including its message.
#[derive(Default)]
struct JsonFields(Map<String, Value>);

impl tracing::field::Visit for JsonFields {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.insert(field.name().into(), value.into());
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.0.insert(field.name().into(), value.into());
    }
}

impl<N: for<'a> FormatFields<'a> + 'static> FormatEvent<Registry, N> for JsonLine {
    fn format_event(&self, _: &FmtContext<'_, Registry, N>, mut writer: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        let mut fields = JsonFields::default();
        event.record(&mut fields);
        let JsonFields(mut fields) = fields;
        let mut line = json!({
            "time": time_with_milliseconds(),
            "level": event.metadata().level().as_str().to_lowercase(),
            "source": if event.metadata().target() == WORKER_LOG { "worker" } else { "weirgate" },
            "message": fields.remove("message").unwrap_or_else(|| "".into()),
        });
        if !fields.is_empty() {
            line["fields"] = fields.into();
        }
        writeln!(writer, "{}", escape_for_terminal(&line.to_string()))
    }
}

/// Returns the current time, such as `2026-01-31T09:00:00.250Z`. It always has three decimals, so lines sort as text.
fn time_with_milliseconds() -> Option<String> {
    let now_ms = text::millis(UNIX_EPOCH.elapsed().unwrap_or_default()) as i64;
    let fraction_ms = now_ms % 1000;
    let whole_seconds = text::time(now_ms - fraction_ms)?;
    Some(whole_seconds.replace('Z', &format!(".{fraction_ms:03}Z")))
}
