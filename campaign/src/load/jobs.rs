//! Writes jobs, and acts as an operator who pauses, seeks, retries and redrives their group.
//!
//! A second group of the same stream is drained again and again.

use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use tokio::time::{sleep, timeout};
use weirgate_api::select_records::Selection;
use weirgate_api::{GetGroupRequest, Group, GroupName, RedriveRequest, SeekGroupRequest, SelectRecords};
use weirgate_client::internal::explain;
use weirgate_client::{Error, NewRecord, Record};

use super::{CALL_TIMEOUT, Load};
use crate::history::{Event, JobEvent, key_of, now};
use crate::worker::RecordValue;
use crate::world::{JOB_GROUP, JOB_STREAM, OUTPUT_STREAM};

const PAUSE_BETWEEN_STEPS: Duration = Duration::from_millis(150);
/// The group stays paused for this long after a seek, so that the checker can see that no job starts.
const PAUSE_AFTER_SEEK: Duration = Duration::from_millis(300);
/// While the group still has jobs, `settle_jobs` asks again this many times before it fails.
const SETTLE_RETRIES: u32 = 50;
const SETTLE_RETRY_DELAY: Duration = Duration::from_millis(50);
const PAUSE_BETWEEN_DRAINS: Duration = Duration::from_secs(1);
const DRAIN_LEASE: Duration = Duration::from_secs(4);
const DRAIN_CONCURRENCY: usize = 4;

/// What the simulated operator remembers between steps.
#[derive(Default)]
pub struct Operator {
    /// True if a call that failed may still take effect. The operator does not seek then, because a late resume could
    /// end the pause without its knowledge.
    has_call_in_doubt: bool,
}

fn group_name() -> GroupName {
    GroupName { stream: JOB_STREAM.into(), group: JOB_GROUP.into() }
}

/// Returns the id of the job whose output this record is, or `None` if its value is not a number.
fn output_id(record: &Record) -> Option<u64> {
    str::from_utf8(record.value()?).ok()?.parse().ok()
}

impl Load {
    fn note_job(&self, event: JobEvent) {
        self.history.note(now(), Event::Job(event));
    }

    /// Takes one random step as the operator after another, until the process ends.
    pub(super) async fn act_as_operator(self: Arc<Self>) {
        loop {
            sleep(PAUSE_BETWEEN_STEPS).await;
            let mut operator = self.operator.lock().await;
            let result = timeout(CALL_TIMEOUT, self.take_operator_step(&operator)).await;
            match result {
                Ok(Ok(())) => {}
                Ok(Err(error)) => {
                    self.check_error(&error);
                    operator.has_call_in_doubt = true;
                }
                Err(_timed_out) => operator.has_call_in_doubt = true,
            }
        }
    }

    /// Usually writes jobs, and now and then seeks their group or releases what waits in it.
    async fn take_operator_step(&self, operator: &Operator) -> Result<(), Error> {
        match self.draw(0..12) {
            0 if !operator.has_call_in_doubt => self.pause_and_seek().await,
            1 => self.release_jobs().await,
            _ => self.queue_jobs().await,
        }
    }

    async fn queue_jobs(&self) -> Result<(), Error> {
        let count = self.draw(1..6);
        let ids = self.take_ids(count);
        let record = |id| NewRecord::new(format!(r#"{{"id":{id}}}"#)).key(key_of(id).to_string());
        self.any_node.produce(JOB_STREAM, ids.clone().map(record)).await?;
        self.note_job(JobEvent::Queued(ids));
        Ok(())
    }

    async fn job_group_status(&self) -> Result<Group, Error> {
        let request = GetGroupRequest { stream: JOB_STREAM.into(), group: JOB_GROUP.into(), ..Default::default() };
        Ok(self.any_node.groups().get_group(request).await.map_err(explain)?.into_inner())
    }

    /// Pauses the group, seeks each of its partitions, waits for a while, and resumes the group.
    ///
    /// A seek goes to the floor or a little before it, and never forwards, so every job must still finish.
    async fn pause_and_seek(&self) -> Result<(), Error> {
        let mut groups = self.any_node.groups();
        groups.pause_group(group_name()).await.map_err(explain)?;
        for partition in self.job_group_status().await?.partitions {
            let to = partition.floor.saturating_sub(self.draw(0..4)).to_string();
            let GroupName { stream, group } = group_name();
            let request = SeekGroupRequest { stream, group, to, partition: Some(partition.partition), dry_run: false };
            groups.seek_group(request).await.map_err(explain)?;
        }
        let began = now();
        sleep(PAUSE_AFTER_SEEK).await;
        self.history.note(began, Event::Job(JobEvent::Stilled));
        groups.resume_group(group_name()).await.map_err(explain)?;
        Ok(())
    }

    /// Releases every job that waits for an operator: resumes the group, retries its records, and redrives the dead.
    async fn release_jobs(&self) -> Result<(), Error> {
        let mut groups = self.any_node.groups();
        groups.resume_group(group_name()).await.map_err(explain)?;
        let GroupName { stream, group } = group_name();
        let all = SelectRecords {
            stream: stream.clone(),
            group: group.clone(),
            selection: Some(Selection::All(true)),
            ..Default::default()
        };
        groups.retry_records(all).await.map_err(explain)?;
        groups.redrive(RedriveRequest { stream, group, ..Default::default() }).await.map_err(explain)?;
        Ok(())
    }

    /// Holds new jobs back until the group has finished all that it has, and then reads their outputs.
    pub async fn settle_jobs(&self) -> anyhow::Result<()> {
        let mut operator = self.operator.lock().await;
        let began = now();
        self.wait_until_no_job_is_left().await?;
        self.note_new_outputs().await?;
        self.history.note(began, Event::Job(JobEvent::Settled));
        operator.has_call_in_doubt = false;
        Ok(())
    }

    async fn wait_until_no_job_is_left(&self) -> anyhow::Result<()> {
        let mut retries = 0;
        loop {
            self.release_jobs().await?;
            let left = self.job_group_status().await?.progress.unwrap_or_default();
            if left.lag + left.dead + left.redriven == 0 {
                return Ok(());
            }
            ensure!(retries < SETTLE_RETRIES, "it has left {left:?}");
            retries += 1;
            sleep(SETTLE_RETRY_DELAY).await;
        }
    }

    /// Reads the outputs that were written since the last call, and notes them in the history.
    async fn note_new_outputs(&self) -> Result<(), Error> {
        let mut outputs = self.any_node.subscribe(OUTPUT_STREAM).cursor("audit").drain().start().await?;
        while let Some(records) = outputs.next().await? {
            self.note_job(JobEvent::Outputs(records.iter().filter_map(output_id).collect()));
        }
        Ok(())
    }

    /// Drains the jobs' second group again and again, until the process ends.
    pub(super) async fn drain_jobs(self: Arc<Self>) {
        loop {
            sleep(PAUSE_BETWEEN_DRAINS).await;
            let load = self.clone();
            let began = now();
            let handler = move |record: Record| {
                let job = serde_json::from_slice(record.value().unwrap_or_default());
                load.note_job(JobEvent::RanInDrain(job.map_or(0, |RecordValue { id }| id)));
                std::future::ready(())
            };
            let group = self.any_node.group(JOB_STREAM, "drained").from("start").lease(DRAIN_LEASE);
            match group.drain(DRAIN_CONCURRENCY, handler).await {
                Ok(_) => self.history.note(began, Event::Job(JobEvent::Drained)),
                Err(error) => self.check_error(&error),
            }
        }
    }
}
