//! Standard error: logs, progress bars and questions, kept from writing over each other.

use std::io::{IsTerminal, Write};
use std::sync::LazyLock;
use std::time::{Duration, UNIX_EPOCH};

use console::style;
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::json;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Layer, registry};
use weirgate_api::text;
use weirgate_wording::defused;

/// Draws nothing unless standard error is a terminal.
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

impl<S: Subscriber> Layer<S> for LogFormat {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let (about, mut message) = (event.metadata(), String::new());
        event.record(&mut |_: &tracing::field::Field, value: &dyn std::fmt::Debug| message += &format!("{value:?}"));
        let line = match (self, *about.level()) {
            (Self::Json, level) => {
                // Of one width, so that lines sort as text.
                let now = text::millis(UNIX_EPOCH.elapsed().unwrap_or_default()) as i64;
                let time =
                    text::time(now - now % 1000).map(|second| second.replace('Z', &format!(".{:03}Z", now % 1000)));
                let source = if about.target() == weirgate_pool::WORKER_LOG { "worker" } else { "weirgate" };
                let level = level.as_str().to_lowercase();
                defused(&json!({"time": time, "level": level, "source": source, "message": message}).to_string())
            }
            (_, Level::ERROR) => format!("{} {}", style("error:").for_stderr().red().bold(), defused(&message)),
            (_, Level::WARN) => format!("{} {}", style("warning:").for_stderr().yellow().bold(), defused(&message)),
            _ => defused(&message),
        };
        above_bars(|| _ = std::io::stderr().write_all((line + "\n").as_bytes()));
    }
}

pub fn start_logging(format: LogFormat) {
    let ours = Targets::new().with_targets([("weirgate", Level::INFO), (weirgate_pool::WORKER_LOG, Level::INFO)]);
    registry().with(format.with_filter(ours)).init();
}

pub fn above_bars(write: impl FnOnce()) {
    BARS.suspend(write);
}

/// A bar in indicatif's `template`, which goes away when it is dropped.
pub fn bar(template: &str) -> ProgressBar {
    let style =
        ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ");
    let bar = BARS.add(ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear));
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(200));
    }
    bar
}

pub fn records_bar(total: Option<u64>) -> ProgressBar {
    match total {
        Some(total) => {
            let bar = bar("[{bar:30}] {human_pos}/{human_len} records, {eta} left {wide_msg}");
            bar.set_length(total);
            bar
        }
        None => bar("{spinner} {human_pos} records {wide_msg}"),
    }
}

/// Asks before something is deleted, unless `--yes` was given.
pub fn confirm(yes: bool, what: &str) -> anyhow::Result<()> {
    if yes {
        return Ok(());
    }
    if !std::io::stdin().is_terminal() {
        return Err(weirgate_api::Error::invalid(format!("this would delete {what}; add --yes to do that")).into());
    }
    write!(std::io::stderr(), "Delete {what}? [y/N] ")?;
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    anyhow::ensure!(["y", "yes"].contains(&&*answer.trim().to_lowercase()), "nothing was deleted");
    Ok(())
}
