//! Writes records to a stream.

use std::sync::LazyLock;

use prometheus::{IntCounter, register_int_counter};
use weirgate_api::{Error, ProduceRequest, ProduceResponse, Reason, Unwritten, limits, text};
use weirgate_log::StreamInfo;

use super::Streams;
use crate::access::{Caller, Operation};
use crate::error::{Result, from_log};
use crate::node_log::{AppendFailure, Appended, position};

static PRODUCED_RECORDS: LazyLock<IntCounter> =
    LazyLock::new(|| counter("weirgate_produced_records_total", "Records written through this node."));
static PRODUCED_BYTES: LazyLock<IntCounter> = LazyLock::new(|| {
    counter("weirgate_produced_bytes_total", "Bytes of the keys, values and headers written through this node.")
});

fn counter(name: &str, help: &str) -> IntCounter {
    register_int_counter!(name, help).expect("the name is valid, and is registered once")
}

/// Makes the counters of writes show in the metrics, even before the first write.
pub fn register_metrics() {
    LazyLock::force(&PRODUCED_RECORDS);
    LazyLock::force(&PRODUCED_BYTES);
}

impl Streams {
    pub async fn produce(&self, caller: &Caller, request: ProduceRequest) -> Result<ProduceResponse> {
        caller.authorize(Operation::Produce, &request)?;
        self.check_right_on_letter_sources(caller, &request.stream)?;
        let mut bytes = 0;
        for record in request.records.iter() {
            limits::check_record_size(record.size())?;
            bytes += record.size();
        }
        let (stream, created) = self.stream_to_write_to(&request).await?;
        position::partitions(&stream, request.partition)?;
        self.log.check_reachable(&stream.name).await?;

        let records = &request.records;
        let appending = async {
            if request.partial {
                Ok(self.log.append_around_refusals(&stream, request.partition, records).await)
            } else {
                Ok(self.log.append(&stream, request.partition, records, 0..records.len()).await)
            }
        };
        let appended = self.log.contact.unless_cut_off(Reason::Interrupted, appending).await?;
        // Where nothing at all can be written, such as for want of a right, even a partial write fails with that
        // reason.
        if !request.partial || is_whole_stream_refused(&appended) {
            check_all_landed(&appended)?;
        }
        PRODUCED_RECORDS.inc_by(appended.landed);
        let unwritten_indexes = appended.failures.iter().flat_map(|failure| &failure.records);
        let unwritten_bytes: usize = unwritten_indexes.map(|index| records.get(*index).size()).sum();
        PRODUCED_BYTES.inc_by(bytes.saturating_sub(unwritten_bytes) as u64);
        let unwritten = appended.failures.into_iter().map(describe_failure).collect();
        Ok(ProduceResponse { records: appended.landed, mark: appended.mark.to_string(), created, unwritten })
    }

    /// Fails if `stream` holds the dead letters of a group whose own stream the caller has no right on.
    ///
    /// A redrive runs what is in a stream of dead letters, so writing there is as strong as writing to the group's
    /// stream.
    fn check_right_on_letter_sources(&self, caller: &Caller, stream: &str) -> Result<()> {
        if caller.check_all_streams().is_ok() {
            return Ok(());
        }
        let groups = self.catalog.groups_with_letters_in(stream);
        groups.iter().try_for_each(|(_, def)| caller.check_may_write_dead_letters(stream, &def.stream))
    }

    /// Finds or makes the stream, and returns it with true if this write made it. A write never makes a topic on a log
    /// that other programs use.
    async fn stream_to_write_to(&self, request: &ProduceRequest) -> Result<(StreamInfo, bool)> {
        let fits_a_new_stream = request.partition.unwrap_or(0) == 0;
        if request.create && fits_a_new_stream && !self.log.capabilities.has_other_clients {
            let (stream, created) = self.log.find_or_create(&request.stream).await?;
            self.catalog.note_stream(&stream);
            return Ok((stream, created));
        }
        match self.log.stream(&request.stream).await {
            Ok(stream) => Ok((stream, false)),
            Err(error) if error.reason() == Reason::NoSuchStream => {
                Err(Error::new(Reason::NoSuchStream, format!("{error}, and `weirgate stream create` makes one")))
            }
            Err(error) => Err(error),
        }
    }
}

fn is_whole_stream_refused(appended: &Appended) -> bool {
    let is_about_the_stream =
        |failure: &AppendFailure| failure.error.wrote_nothing() && !failure.error.is_about_a_record();
    appended.landed == 0 && appended.failures.iter().all(is_about_the_stream)
}

fn describe_failure(failure: AppendFailure) -> Unwritten {
    Unwritten {
        refused: failure.is_refused,
        error: failure.error.to_string(),
        records: failure.records.into_iter().map(|index| index as u32).collect(),
    }
}

/// Fails unless every record landed. The error says whether the rest may have been written all the same.
fn check_all_landed(Appended { landed, failures, .. }: &Appended) -> Result<()> {
    let in_doubt = failures.iter().find(|failure| !failure.error.wrote_nothing());
    let Some(AppendFailure { error, .. }) = in_doubt.or(failures.first()) else { return Ok(()) };
    if *landed == 0 && in_doubt.is_none() {
        return Err(from_log(error.clone()));
    }
    let count = text::count(*landed, "record");
    let partitions = Vec::from_iter(failures.iter().map(|failure| failure.partition));
    let rest = if in_doubt.is_none() || error.is_about_a_record() { "were not" } else { "may have been" };
    let message =
        format!("{error}. Of this batch, {count} were written; the rest, for the partitions {partitions:?}, {rest}");
    Err(Error::new(Reason::PartlyWritten, message))
}
