//! Makes, describes, changes and deletes streams.

use std::ops::RangeInclusive;
use std::sync::Arc;

use futures::StreamExt;
use weirgate_api::{
    CreateStreamRequest, DeleteStreamResponse, Error, GrowStreamRequest, ListStreamsResponse, Partition, Reason,
    Retention, Stream, StreamName, StreamSettings, UpdateStreamRequest, limits, text,
};
use weirgate_log::{Freshness, StreamInfo, StreamLayout, Usage};

use super::Streams;
use crate::access::{Caller, Operation};
use crate::catalog::{EditResult, run_edit};
use crate::error::{Result, from_log};
use crate::node_log::DEFAULT_LAYOUT;
use crate::tasks;

const FILE_SIZES: RangeInclusive<u64> = 4 << 10..=1 << 30;
const LEAST_MAX_SIZE: u64 = 1 << 10;
const STREAMS_DESCRIBED_AT_ONCE: usize = 8;

/// Checks the settings that are given, and returns `layout` with them.
fn with_settings(layout: StreamLayout, partitions: Option<u32>, given: StreamSettings) -> Result<StreamLayout> {
    if partitions.is_some_and(|count| !(1..=limits::PARTITIONS).contains(&count)) {
        return Err(Error::invalid(format!("a stream has from 1 to {} partitions", limits::PARTITIONS)));
    }
    if given.file_size.is_some_and(|size| !FILE_SIZES.contains(&size)) {
        let least = text::size(*FILE_SIZES.start());
        let most = text::size(*FILE_SIZES.end());
        return Err(Error::invalid(format!("the file size must be from {least} to {most}")));
    }
    if (1..LEAST_MAX_SIZE).contains(&given.max_size()) {
        return Err(Error::invalid("the size limit must be at least 1KiB; give it with its unit, as in 10GiB"));
    }
    if Retention::try_from(given.retention).is_err() {
        return Err(Error::invalid("the server does not know that retention; upgrade it"));
    }
    Ok(StreamLayout {
        partitions: partitions.unwrap_or(layout.partitions),
        file_size: given.file_size.unwrap_or(layout.file_size),
        // A limit of 0 removes the limit.
        max_age: given.max_age_ms.or(layout.max_age).filter(|age| *age > 0),
        max_size: given.max_size.or(layout.max_size).filter(|size| *size > 0),
        ..layout
    })
}

fn describe_partition(partition: u32, usage: Result<Usage>) -> Partition {
    match usage {
        Ok(Usage { bounds, bytes, .. }) => {
            Partition { partition, start: bounds.start, end: bounds.end, bytes, ..Partition::default() }
        }
        Err(error) => Partition { partition, error: error.to_string(), ..Partition::default() },
    }
}

impl Streams {
    pub async fn list(&self, caller: &Caller) -> Result<ListStreamsResponse> {
        caller.check_operation(Operation::ListStreams)?;
        let mut streams = self.log.user_streams().await?;
        streams.retain(|stream| caller.check_stream(&stream.name).is_ok());
        let describe = |stream| async move { self.describe(&stream).await };
        let streams = futures::stream::iter(streams).map(describe).buffered(STREAMS_DESCRIBED_AT_ONCE).collect().await;
        Ok(ListStreamsResponse { streams })
    }

    pub async fn get(&self, caller: &Caller, name: StreamName) -> Result<Stream> {
        caller.authorize(Operation::GetStream, &name)?;
        let stream = self.log.stream(&name.stream).await?;
        Ok(self.describe_with_holders(caller, &stream).await)
    }

    async fn describe(&self, stream: &StreamInfo) -> Stream {
        let StreamLayout { partitions, file_size, max_age, max_size, .. } = stream.layout;
        let usages = self.log.usages(stream, (0..partitions).collect(), Freshness::Reaching(u64::MAX)).await;
        let retention = if self.catalog.follows_interest(stream.id) { Retention::Interest } else { Retention::Limits };
        Stream {
            stream: stream.name.to_string(),
            id: stream.id.to_string(),
            partitions: (0..).zip(usages).map(|(index, usage)| describe_partition(index, usage)).collect(),
            settings: Some(StreamSettings {
                file_size: Some(file_size),
                retention: retention.into(),
                max_age_ms: max_age,
                max_size,
            }),
        }
    }

    /// Describes a stream, with the consumer that holds back each partition's truncation.
    async fn describe_with_holders(&self, caller: &Caller, stream: &StreamInfo) -> Stream {
        let holders = self.retention.holders(stream).await;
        let mut described = self.describe(stream).await;
        for (partition, holder) in described.partitions.iter_mut().zip(holders) {
            partition.held_by = holder;
            caller.hide_name(&mut partition.held_by);
        }
        described
    }

    pub async fn create(self: &Arc<Self>, caller: &Caller, request: CreateStreamRequest) -> Result<Stream> {
        caller.authorize(Operation::CreateStream, &request)?;
        let stream = tasks::spawn_for_call("create a stream", self.clone().create_in_log(request)).await??;
        Ok(self.describe(&stream).await)
    }

    async fn create_in_log(self: Arc<Self>, request: CreateStreamRequest) -> Result<StreamInfo> {
        let given = request.settings.unwrap_or_default();
        limits::check_stream_name(&request.stream)?;
        let layout = with_settings(DEFAULT_LAYOUT, request.partitions, given)?;
        let _editing = self.catalog.editing.lock().await;
        // This is checked first, so that a refusal leaves no stream behind.
        if given.retention() == Retention::Interest
            && let Some(kafka) = self.log.engine.shared()
        {
            kafka.check_may_change(&request.stream).map_err(from_log)?;
        }
        let stream = self.log.engine.create_stream(&request.stream, layout).await.map_err(from_log)?;
        self.catalog.note_stream(&stream);
        self.set_retention(&stream, given.retention()).await?;
        Ok(stream)
    }

    pub async fn update(self: &Arc<Self>, caller: &Caller, request: UpdateStreamRequest) -> Result<Stream> {
        caller.authorize(Operation::UpdateStream, &request)?;
        let alter = self.clone().alter(request.stream, None, request.settings.unwrap_or_default());
        let stream = tasks::spawn_for_call("update a stream", alter).await??;
        Ok(self.describe_with_holders(caller, &stream).await)
    }

    pub async fn grow(self: &Arc<Self>, caller: &Caller, request: GrowStreamRequest) -> Result<Stream> {
        caller.authorize(Operation::GrowStream, &request)?;
        let alter = self.clone().alter(request.stream, Some(request.partitions), StreamSettings::default());
        let stream = tasks::spawn_for_call("grow a stream", alter).await??;
        Ok(self.describe_with_holders(caller, &stream).await)
    }

    async fn alter(
        self: Arc<Self>,
        name: String,
        partitions: Option<u32>,
        given: StreamSettings,
    ) -> Result<StreamInfo> {
        let editing = self.catalog.editing.lock().await;
        let mut stream = self.log.fresh_stream(&name).await?;
        let layout = with_settings(stream.layout, partitions, given)?;
        // The catalog has the choice of retention, and the log has every other setting.
        let only_retention = StreamSettings { retention: given.retention, ..StreamSettings::default() };
        if partitions.is_some() || given != only_retention {
            stream = self.log.engine.alter_stream(&name, layout).await.map_err(from_log)?;
            self.catalog.note_stream(&stream);
        }
        self.set_retention(&stream, given.retention()).await?;
        drop(editing);
        self.cursors.extend_to_new_partitions(&stream).await?;
        if stream.layout.has_limits() && !self.log.capabilities.applies_limits {
            self.retention_queue.push_stream(&stream);
        }
        Ok(stream)
    }

    async fn set_retention(&self, stream: &StreamInfo, retention: Retention) -> Result<()> {
        if retention == Retention::Unspecified {
            return Ok(());
        }
        let follows_interest = retention == Retention::Interest;
        if follows_interest && let Some(kafka) = self.log.engine.shared() {
            kafka.check_may_trim(stream).await.map_err(from_log)?;
        }
        self.catalog.sync().await?;
        self.catalog.set_interest(stream, follows_interest).await?;
        self.cluster.announce_catalog_change().await;
        Ok(())
    }

    pub async fn delete(self: &Arc<Self>, caller: &Caller, name: StreamName) -> Result<DeleteStreamResponse> {
        caller.authorize(Operation::DeleteStream, &name)?;
        let caller = caller.clone();
        run_edit("delete a stream", self, |streams| streams.try_delete(caller, name.stream)).await?;
        Ok(DeleteStreamResponse {})
    }

    async fn try_delete(self: Arc<Self>, caller: Caller, name: String) -> EditResult<()> {
        let _editing = self.catalog.editing.lock().await;
        let stream = self.log.fresh_stream(&name).await?;
        self.check_no_table_reads(&caller, &stream)?;
        // A remote log may refuse, and the groups must then stay. From a local log the stream goes last, so that a
        // crash leaves no group without its stream.
        let stream_goes_first = self.log.capabilities.is_remote;
        if stream_goes_first {
            self.log.engine.delete_stream(&name).await.map_err(from_log)?;
        }
        self.set_retention(&stream, Retention::Limits).await?;
        self.groups.remove_all_of(&name).await?;
        if !stream_goes_first {
            self.log.engine.delete_stream(&name).await.map_err(from_log)?;
        }
        self.retention.forget_stream(&stream).await;
        Ok(())
    }

    fn check_no_table_reads(&self, caller: &Caller, stream: &StreamInfo) -> Result<()> {
        let tables = self.catalog.tables_where(|def| def.stream_id() == stream.id);
        let Some(table) = tables.first().map(|def| &def.name) else { return Ok(()) };
        let stream = &stream.name;
        let message = if caller.check_table(table).is_ok() {
            format!("table {table} reads stream {stream}; first delete it, with `weirgate table delete {table}`")
        } else {
            format!("a table that this token has no right on reads stream {stream}; have it deleted first")
        };
        Err(Error::new(Reason::StreamInUse, message))
    }
}
