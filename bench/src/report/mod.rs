//! Gathers what the benchmarks find, prints it as it comes, and writes it as Markdown with a chart.

mod chart;

use std::fmt::Write;
use std::path::Path;

use anyhow::Result;

use self::chart::Panel;
use crate::Options;
use crate::rig::Scores;
pub use crate::samples::{Samples, number, percentiles};

#[derive(Clone, Copy)]
pub enum Aim {
    AtLeast(f64),
    AtMost(f64),
}

#[derive(Default)]
pub struct Report {
    setting: String,
    targets: String,
    sections: String,
    panels: Vec<Panel>,
    rows: usize,
}

/// What follows the colon, in the first line of `file` that starts with `name`.
fn fact(file: &str, name: &str) -> Result<String> {
    let text = std::fs::read_to_string(file)?;
    let line = text.lines().find(|line| line.starts_with(name)).and_then(|line| line.split_once(':'));
    Ok(line.map_or("unknown", |(_, value)| value.trim()).into())
}

impl Report {
    pub fn new(options: &Options) -> Result<Self> {
        let setting = format!(
            "{} cores of {}, with {} of memory. A {} build, with --shrink {} --runs {}.\n\
             A figure is the median of its runs, and ± is how far from that the furthest run was.",
            std::thread::available_parallelism()?,
            fact("/proc/cpuinfo", "model name")?,
            fact("/proc/meminfo", "MemTotal")?,
            if cfg!(debug_assertions) { "test" } else { "release" },
            options.shrink,
            options.runs,
        );
        println!("{setting}");
        Ok(Self { setting, ..Self::default() })
    }

    fn say(&mut self, line: String) {
        println!("{line}");
        self.sections += &(line + "\n");
    }

    /// Starts a table. Its first column is text, and the rest are figures.
    pub fn table(&mut self, title: &str, columns: &[&str]) {
        self.say(format!("\n## {title}\n\n| {} |\n|---|{}", columns.join(" | "), "--:|".repeat(columns.len() - 1)));
    }

    pub fn row<const N: usize>(&mut self, name: &str, cells: [String; N]) {
        self.rows += 1;
        self.say(format!("| {name} | {} |", cells.join(" | ")));
    }

    /// Adds bars to the chart. `scale` says what they measure, and which way is better.
    pub fn panel(&mut self, title: &str, scale: &str, bars: impl IntoIterator<Item = (String, Samples)>) {
        self.panels.push(Panel { title: title.into(), scale: scale.into(), bars: bars.into_iter().collect() });
    }

    /// A table and bars. `unit` names one piece of the work.
    pub fn race(&mut self, title: &str, unit: &str, scores: &Scores) {
        let (rate, cpu) = (format!("{unit}s a second"), format!("CPU a {unit}: servers"));
        self.table(title, &["", &rate, &cpu, "client", "what is promised"]);
        for score in &scores.0 {
            let [servers, client] = score.cpu.each_ref().map(|seconds| match seconds.median() {
                0.0 => "none".into(),
                seconds => number(1e6 * seconds) + " µs",
            });
            self.row(&score.name, [score.rate.show(""), servers, client, score.promise.into()]);
        }
        let bars = scores.0.iter().map(|score| (score.name.clone(), score.rate.clone()));
        self.panel(title, &format!("{rate}; more is better"), bars);
    }

    /// `measured` is `None` if some side of it was left out.
    pub fn target(&mut self, work: &str, measured: impl Into<Option<Samples>>, unit: &str, aim: Aim) {
        let Some(measured) = measured.into() else { return };
        let (side, bound, is_met) = match aim {
            Aim::AtLeast(bound) => ("at least", bound, measured.median() >= bound),
            Aim::AtMost(bound) => ("at most", bound, measured.median() <= bound),
        };
        let verdict = if is_met { "met" } else { "**missed**" };
        let _ = writeln!(self.targets, "| {work} | {} | {side} {bound}{unit} | {verdict} |", measured.show(unit));
    }

    pub fn has_figures(&self) -> bool {
        self.rows > 0
    }

    pub fn summary(&self) -> String {
        format!("| work | measured | aim | |\n|---|--:|--:|---|\n{}", self.targets)
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        let Self { setting, sections, .. } = self;
        let page = format!("# Results\n\n{setting}\n\n{}\n![A chart of the tables below](chart.svg)\n", self.summary());
        std::fs::create_dir_all(folder)?;
        std::fs::write(folder.join("results.md"), page + sections)?;
        Ok(std::fs::write(folder.join("chart.svg"), chart::draw(&self.panels))?)
    }
}
