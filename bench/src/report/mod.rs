//! Gathers the benchmarks' results, prints them as they come, and saves them as Markdown with a chart.

mod chart;

use std::fmt::Write;
use std::path::Path;

use anyhow::Result;

pub use self::chart::Bar;
use self::chart::Panel;
use crate::Options;
use crate::rig::Scores;
pub use crate::samples::{Samples, format_number, percentiles};

/// The bound that the median of a figure should meet.
#[derive(Clone, Copy)]
pub enum Aim {
    AtLeast(f64),
    AtMost(f64),
}

#[derive(Default)]
pub struct Report {
    /// A description of the machine, the build and the options.
    setup: String,
    /// The Markdown rows of the summary, each of which compares a figure with its aim.
    summary_rows: String,
    /// The Markdown of the benchmarks' own tables.
    sections: String,
    panels: Vec<Panel>,
    /// The number of rows in all of `sections`.
    row_count: usize,
}

/// Returns what follows the colon in the first line of `file` that starts with `name`, or else "unknown".
fn read_field(file: &str, name: &str) -> Result<String> {
    let text = std::fs::read_to_string(file)?;
    let line = text.lines().find(|line| line.starts_with(name)).and_then(|line| line.split_once(':'));
    Ok(line.map_or("unknown", |(_, value)| value.trim()).into())
}

/// Formats the median of some CPU times, which are in seconds, as microseconds.
fn format_cpu_time(seconds: &Samples) -> String {
    let median = seconds.median();
    if median == 0.0 { "none".into() } else { format_number(1e6 * median) + " µs" }
}

impl Report {
    /// Starts a report, and prints a description of the machine and the options.
    pub fn new(options: &Options) -> Result<Self> {
        let setup = format!(
            "{} cores of {}, with {} of memory. A {} build, with --shrink {} --runs {}.\n\
             A figure is the median of its runs, and ± is how far from that the furthest run was.",
            std::thread::available_parallelism()?,
            read_field("/proc/cpuinfo", "model name")?,
            read_field("/proc/meminfo", "MemTotal")?,
            if cfg!(debug_assertions) { "test" } else { "release" },
            options.shrink,
            options.runs,
        );
        println!("{setup}");
        Ok(Self { setup, ..Self::default() })
    }

    /// Prints a line of Markdown, and keeps it for the saved report.
    fn add_line(&mut self, line: &str) {
        println!("{line}");
        self.sections.push_str(line);
        self.sections.push('\n');
    }

    /// Starts a table. Its first column is text, and the rest are figures.
    pub fn start_table(&mut self, title: &str, columns: &[&str]) {
        let headings = columns.join(" | ");
        let right_aligned = "--:|".repeat(columns.len() - 1);
        self.add_line(&format!("\n## {title}\n\n| {headings} |\n|---|{right_aligned}"));
    }

    /// Adds a row to the table that was started last.
    pub fn add_row<const N: usize>(&mut self, name: &str, cells: [String; N]) {
        self.row_count += 1;
        self.add_line(&format!("| {name} | {} |", cells.join(" | ")));
    }

    /// Adds a group of bars to the chart. `scale` says what they measure, and whether more or less is better.
    pub fn add_panel(&mut self, title: &str, scale: &str, bars: Vec<Bar>) {
        self.panels.push(Panel { title: title.into(), scale: scale.into(), bars });
    }

    /// Adds the scores of a race, as a table and as bars. `unit` names one piece of the work, such as "record".
    pub fn add_race(&mut self, title: &str, unit: &str, scores: &Scores) {
        let rate_heading = format!("{unit}s a second");
        let cpu_heading = format!("CPU a {unit}: servers");
        self.start_table(title, &["", &rate_heading, &cpu_heading, "client", "what is promised"]);
        let mut bars = Vec::new();
        for score in &scores.all {
            let server_cpu = format_cpu_time(&score.server_cpu_seconds);
            let client_cpu = format_cpu_time(&score.client_cpu_seconds);
            self.add_row(&score.name, [score.rate.show(""), server_cpu, client_cpu, score.promise.into()]);
            bars.push(Bar { name: score.name.clone(), samples: score.rate.clone() });
        }
        self.add_panel(title, &format!("{rate_heading}; more is better"), bars);
    }

    /// Adds a row to the summary that says whether a figure met its aim.
    ///
    /// `measured` is `None`, and no row is added, if the options left out a system that the figure compares.
    pub fn add_aim(&mut self, work: &str, measured: impl Into<Option<Samples>>, unit: &str, aim: Aim) {
        let Some(measured) = measured.into() else { return };
        let (comparison, bound, is_met) = match aim {
            Aim::AtLeast(bound) => ("at least", bound, measured.median() >= bound),
            Aim::AtMost(bound) => ("at most", bound, measured.median() <= bound),
        };
        let outcome = if is_met { "met" } else { "**missed**" };
        let figure = measured.show(unit);
        let _ = writeln!(self.summary_rows, "| {work} | {figure} | {comparison} {bound}{unit} | {outcome} |");
    }

    pub fn has_figures(&self) -> bool {
        self.row_count > 0
    }

    /// Returns the Markdown table of all aims, and whether each was met.
    pub fn summary(&self) -> String {
        format!("| work | measured | aim | |\n|---|--:|--:|---|\n{}", self.summary_rows)
    }

    /// Writes the results so far to `results.md` and `chart.svg` in `folder`.
    pub fn save(&self, folder: &Path) -> Result<()> {
        let Self { setup, sections, .. } = self;
        let page = format!("# Results\n\n{setup}\n\n{}\n![A chart of the tables below](chart.svg)\n", self.summary());
        std::fs::create_dir_all(folder)?;
        std::fs::write(folder.join("results.md"), page + sections)?;
        std::fs::write(folder.join("chart.svg"), chart::draw(&self.panels))?;
        Ok(())
    }
}
