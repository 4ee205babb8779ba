//! Draws progress bars and asks questions on standard error, and keeps the log from writing over them.

use std::io::{IsTerminal, Write};
use std::sync::LazyLock;
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

const BAR_REDRAW_INTERVAL: Duration = Duration::from_millis(200);

/// Holds all the progress bars of the process. They are drawn only if standard error is a terminal.
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Hides the progress bars while `write` runs, so that what it prints appears above them.
pub fn above_bars(write: impl FnOnce()) {
    BARS.suspend(write);
}

/// Shows a progress bar that is laid out by an indicatif `template`. The bar disappears when it is dropped.
pub fn bar(template: &str) -> ProgressBar {
    let style =
        ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ");
    let bar = BARS.add(ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear));
    if !bar.is_hidden() {
        bar.enable_steady_tick(BAR_REDRAW_INTERVAL);
    }
    bar
}

/// Shows a bar that counts records up to `total`, or a spinner with a count if the total is unknown.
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

/// Asks the user whether to delete `what`, unless `--yes` was given. Returns an error if the user declines, or if there
/// is no terminal to ask on.
pub fn confirm_deletion(yes: bool, what: &str) -> anyhow::Result<()> {
    if yes {
        return Ok(());
    }
    if !std::io::stdin().is_terminal() {
        return Err(weirgate_api::Error::invalid(format!("this would delete {what}; add --yes to do that")).into());
    }
    write!(std::io::stderr(), "Delete {what}? [y/N] ")?;
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    let answer = answer.trim().to_lowercase();
    anyhow::ensure!(matches!(answer.as_str(), "y" | "yes"), "nothing was deleted");
    Ok(())
}
