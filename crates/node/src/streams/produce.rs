//! The `Produce` call.

use weirgate_api::{Error, ProduceRequest, ProduceResponse, Reason, RecordView, Unwritten, limits, text};

use super::appending::{self, Appended};
use super::{find_or_create, position};
use crate::access::Caller;
use crate::{Core, Result, from_log};

pub async fn produce(core: &Core, request: ProduceRequest, caller: &Caller) -> Result<ProduceResponse> {
    check_may_feed_groups(core, &request.stream, caller)?;
    let size = |record: RecordView<'_>| limits::check_record_size(record.size()).map(|()| record.size());
    let bytes = request.records.iter().map(size).sum::<Result<usize>>()?;
    let (stream, created) = match request.create && !core.is_shared() && request.partition.unwrap_or(0) == 0 {
        true => {
            find_or_create(core.log(), &request.stream).await.inspect(|(stream, _)| _ = core.catalog.see(stream))?
        }
        false => (core.stream(&request.stream).await.map_err(advise)?, false),
    };
    position::partitions(&stream, request.partition)?;
    core.check_reaches_log(&stream.name).await?;
    let (resources, records) = (&core.resources, &request.records);
    let appending = async {
        match request.partial {
            true => Ok(appending::append_around_refusals(resources, &stream, request.partition, records).await),
            false => Ok(appending::append(resources, &stream, request.partition, records, 0..records.len()).await),
        }
    };
    let appended = core.unless_cut_off(Reason::Interrupted, appending).await?;
    // Where nothing can be written, such as for want of a right, the error keeps its reason.
    let is_about_the_stream =
        |failure: &appending::Failure| failure.error.wrote_nothing() && !failure.error.is_about_a_record();
    if !request.partial || appended.landed == 0 && appended.failures.iter().all(is_about_the_stream) {
        check_all_landed(&appended)?;
    }
    crate::metrics::count_produced(appended.landed as usize, bytes);
    let describe = |failure: appending::Failure| Unwritten {
        refused: failure.is_refused,
        error: failure.error.to_string(),
        records: failure.records.into_iter().map(|index| index as u32).collect(),
    };
    let unwritten = appended.failures.into_iter().map(describe).collect();
    Ok(ProduceResponse { records: appended.landed, mark: appended.mark.to_string(), created, unwritten })
}

/// A redrive runs what is in a stream of dead letters, so writing there is as strong as writing to the group's stream.
fn check_may_feed_groups(core: &Core, stream: &str, caller: &Caller) -> Result<()> {
    if caller.check_all_streams().is_ok() {
        return Ok(());
    }
    let groups = core.catalog.groups_with_letters_in(stream);
    groups.iter().try_for_each(|(_, def)| caller.check_may_feed(stream, &def.stream))
}

fn advise(error: Error) -> Error {
    match error.reason() {
        Reason::NoSuchStream => {
            Error::new(Reason::NoSuchStream, format!("{error}, and `weirgate stream create` makes one"))
        }
        _ => error,
    }
}

fn check_all_landed(Appended { landed, failures, .. }: &Appended) -> Result<()> {
    let in_doubt = failures.iter().find(|failure| !failure.error.wrote_nothing());
    let Some(error) = in_doubt.or(failures.first()).map(|failure| &failure.error) else { return Ok(()) };
    if *landed == 0 && in_doubt.is_none() {
        return Err(from_log(error.clone()));
    }
    let (count, partitions) = (text::count(*landed, "record"), Vec::from_iter(failures.iter().map(|it| it.partition)));
    let rest = if in_doubt.is_none() || error.is_about_a_record() { "were not" } else { "may have been" };
    let message =
        format!("{error}. Of this batch, {count} were written; the rest, for the partitions {partitions:?}, {rest}");
    Err(Error::new(Reason::PartlyWritten, message))
}
