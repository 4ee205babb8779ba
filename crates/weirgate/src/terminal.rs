//! Draws progress bars and asks questions on standard error, and keeps the log from writing over them.

use std::io::{IsTerminal, Write};
use std::sync::LazyLock;
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

/// Draws nothing unless standard error is a terminal.
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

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
