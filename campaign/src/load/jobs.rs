//! Jobs, and an operator who pauses, seeks, retries and redrives their group. A second group is drained again and again.

use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use tokio::time::{sleep, timeout};
use weirgate_api::select_records::Selection;
use weirgate_api::{GetGroupRequest, Group, GroupName, RedriveRequest, SeekGroupRequest, SelectRecords};
use weirgate_client::internal::explain;
use weirgate_client::{Error, NewRecord, Record};

use super::{Load, PATIENCE};
use crate::history::{Event, Job, key_of, now};
use crate::worker::Payment;
use crate::world::{JOB_GROUP, JOBS, OUTPUTS};

const STEP_EVERY: Duration = Duration::from_millis(150);
/// How long the group stays paused after a seek, to see that nothing starts.
const STILL_FOR: Duration = Duration::from_millis(300);

#[derive(Default)]
pub struct Desk {
    /// Whether a call that failed may still take effect. A late resume would end a pause unseen.
    has_call_in_doubt: bool,
}

fn name() -> GroupName {
    GroupName { stream: JOBS.into(), group: JOB_GROUP.into() }
}

impl Load {
    fn note_job(&self, job: Job) {
        self.history.note(now(), Event::Job(job));
    }

    pub(super) async fn queue_and_steer_jobs(self: Arc<Self>) {
        loop {
            sleep(STEP_EVERY).await;
            let mut desk = self.desk.lock().await;
            let step = async {
                match self.draw(0..12) {
                    0 if !desk.has_call_in_doubt => self.pause_and_seek().await,
                    1 => self.release().await,
                    _ => self.queue_jobs().await,
                }
            };
            let result = timeout(PATIENCE, step).await.map(|result| result.map_err(|error| self.weigh(&error)));
            desk.has_call_in_doubt |= result != Ok(Ok(()));
        }
    }

    async fn queue_jobs(&self) -> Result<(), Error> {
        let ids = self.take_ids(self.draw(1..6));
        let record = |id| NewRecord::new(format!(r#"{{"id":{id}}}"#)).key(key_of(id).to_string());
        self.roaming.produce(JOBS, ids.clone().map(record)).await?;
        self.note_job(Job::Queued(ids));
        Ok(())
    }

    async fn job_status(&self) -> Result<Group, Error> {
        let request = GetGroupRequest { stream: JOBS.into(), group: JOB_GROUP.into(), ..Default::default() };
        Ok(self.roaming.groups().get_group(request).await.map_err(explain)?.into_inner())
    }

    /// The seeks go only back, so that every job must still finish.
    async fn pause_and_seek(&self) -> Result<(), Error> {
        let mut groups = self.roaming.groups();
        groups.pause_group(name()).await.map_err(explain)?;
        for partition in self.job_status().await?.partitions {
            let to = partition.floor.saturating_sub(self.draw(0..4)).to_string();
            let GroupName { stream, group } = name();
            let request = SeekGroupRequest { stream, group, to, partition: Some(partition.partition), dry_run: false };
            groups.seek_group(request).await.map_err(explain)?;
        }
        let began = now();
        sleep(STILL_FOR).await;
        self.history.note(began, Event::Job(Job::Stilled));
        groups.resume_group(name()).await.map_err(explain).map(drop)
    }

    /// Lets all go on that waits for an operator.
    async fn release(&self) -> Result<(), Error> {
        let (mut groups, GroupName { stream, group }) = (self.roaming.groups(), name());
        groups.resume_group(name()).await.map_err(explain)?;
        let all = SelectRecords {
            stream: stream.clone(),
            group: group.clone(),
            selection: Some(Selection::All(true)),
            ..Default::default()
        };
        groups.retry_records(all).await.map_err(explain)?;
        groups.redrive(RedriveRequest { stream, group, ..Default::default() }).await.map_err(explain).map(drop)
    }

    /// Holds new jobs back until the group has finished all that it has, and then reads their outputs.
    pub async fn settle_jobs(&self) -> anyhow::Result<()> {
        let mut desk = self.desk.lock().await;
        let began = now();
        for tries in 0.. {
            self.release().await?;
            let left = self.job_status().await?.progress.unwrap_or_default();
            if left.lag + left.dead + left.redriven == 0 {
                break;
            }
            ensure!(tries < 50, "it has left {left:?}");
            sleep(Duration::from_millis(50)).await;
        }
        let mut outputs = self.roaming.subscribe(OUTPUTS).cursor("audit").drain().start().await?;
        while let Some(records) = outputs.next().await? {
            let id = |record: &Record| str::from_utf8(record.value()?).ok()?.parse().ok();
            self.note_job(Job::Outputs(records.iter().filter_map(id).collect()));
        }
        self.history.note(began, Event::Job(Job::Settled));
        desk.has_call_in_doubt = false;
        Ok(())
    }

    pub(super) async fn drain_jobs(self: Arc<Self>) {
        loop {
            sleep(Duration::from_secs(1)).await;
            let (load, began) = (self.clone(), now());
            let note = move |record: Record| {
                let job = serde_json::from_slice(record.value().unwrap_or_default());
                load.note_job(Job::RanInDrain(job.map_or(0, |Payment { id }| id)));
                std::future::ready(())
            };
            let group = self.roaming.group(JOBS, "drained").from("start").lease(Duration::from_secs(4));
            match group.drain(4, note).await {
                Ok(_) => self.history.note(began, Event::Job(Job::Drained)),
                Err(error) => self.weigh(&error),
            }
        }
    }
}
