//! Reports what a pool has done once it has ended, and works out the exit status of `work`.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use weirgate_api::Group;
use weirgate_api::text::{self, count};
use weirgate_client::Drained;
use weirgate_pool::{Pipeline, Status};

use super::probes;
use crate::Exit;
use crate::commands::reading;
use crate::connect::Connection;
use crate::flags::Format;

/// Describes a run of a pool that has ended. Each of its lists is in the order of the pipelines.
pub struct Summary {
    pub pipelines: Vec<Arc<Pipeline>>,
    pub groups_at_start: Vec<Group>,
    pub status: Status,
    pub elapsed: Duration,
    pub is_drain: bool,
    /// This says what each group has left unfinished. It is `None` unless a drain has reached its end.
    pub drained: Option<Vec<Drained>>,
    /// This is set if the workers ran with `--each`.
    pub is_each: bool,
}

impl Summary {
    /// Logs the summary, also prints it if `format` is JSON, and returns the exit status.
    pub fn report(&self, connection: &Connection, format: Format) -> anyhow::Result<Exit> {
        self.log_totals();
        self.log_shares_of_worker_time();
        let exit = match &self.drained {
            Some(drained) => {
                self.print_json(format, drained)?;
                self.report_drains(connection, drained)
            }
            None => {
                let exit = reading::report_stop(self.is_drain);
                self.print_json(format, &[])?;
                exit
            }
        };
        Ok(exit)
    }

    fn acked_records(&self) -> u64 {
        self.status.pipelines.iter().map(|pipeline| pipeline.acked).sum()
    }

    fn failures(&self) -> u64 {
        self.status.pipelines.iter().map(|pipeline| pipeline.failed).sum()
    }

    fn log_totals(&self) {
        let with_failures = match self.failures() {
            0 => String::new(),
            failures => format!(", with {}", count(failures, "failure")),
        };
        tracing::info!(
            "finished {} in {}{with_failures}",
            count(self.acked_records(), "record"),
            text::duration(text::millis(self.elapsed))
        );
    }

    /// Logs how the workers' time was shared, if there were several pipelines and any work was done.
    fn log_shares_of_worker_time(&self) {
        let total_time: Duration = self.status.pipelines.iter().map(|pipeline| pipeline.worker_time).sum();
        if self.pipelines.len() <= 1 || total_time.is_zero() {
            return;
        }
        for (pipeline, status) in self.pipelines.iter().zip(&self.status.pipelines) {
            let stream = &pipeline.stream;
            let group = &pipeline.group;
            let records = count(status.acked, "record");
            let percent = 100.0 * status.worker_time.div_duration_f64(total_time);
            let longest_wait = text::duration(text::millis(status.longest_wait()));
            tracing::info!("  {stream} {group}: {records}, {percent:.0}% of worker time, longest wait {longest_wait}");
        }
    }

    /// Returns true if workers' output has gone to standard output, or could have. The summary must not be mixed in.
    fn workers_use_stdout(&self) -> bool {
        let lacks_an_output_stream = self.pipelines.iter().any(|pipeline| pipeline.output.is_none());
        self.status.has_printed || (self.is_each && lacks_an_output_stream)
    }

    /// Prints the summary as one object if `format` is JSON, unless standard output belongs to the workers.
    fn print_json(&self, format: Format, drained: &[Drained]) -> std::io::Result<()> {
        if self.workers_use_stdout() {
            return Ok(());
        }
        let held: u64 = drained.iter().map(|group| group.held).sum();
        let dead_letters: u64 = drained.iter().map(|group| group.dead_letters).sum();
        let object = json!({
            "acked": self.acked_records(),
            "failed": self.failures(),
            "held": held,
            "dead_letters": dead_letters,
            "pipelines": probes::pipelines_json(&self.status, &self.pipelines),
        });
        format.print([object], String::new)
    }

    /// Logs what each group's drain has left unfinished, and returns the worst of the groups' exit statuses.
    fn report_drains(&self, connection: &Connection, drained: &[Drained]) -> Exit {
        let mut exit = Exit::Done;
        for ((at_start, drained), status) in self.groups_at_start.iter().zip(drained).zip(&self.status.pipelines) {
            let had_nothing_to_do = at_start.progress.unwrap_or_default().lag == 0 && status.acked == 0;
            let group_exit = reading::report_drain(connection, at_start, *drained, had_nothing_to_do);
            if exit != Exit::Failed && group_exit != Exit::Done {
                exit = group_exit;
            }
        }
        exit
    }
}
