//! Makes, describes, changes and deletes streams.

use std::ops::RangeInclusive;
use std::sync::Arc;

use futures::StreamExt;
use weirgate_api::{Error, Partition, Reason, Retention, Stream, StreamSettings, limits, text};
use weirgate_log::{Log, StreamInfo, StreamLayout, Usage};

use super::AT_ONCE;
use crate::catalog::Editor;
use crate::{Core, JOURNAL, Result, from_log};

const DEFAULT_LAYOUT: StreamLayout = StreamLayout::new(1, 64 << 20);
const FILE_SIZES: RangeInclusive<u64> = 4 << 10..=1 << 30;
const LEAST_MAX_SIZE: u64 = 1 << 10;

/// `layout` with what is given.
fn change(layout: StreamLayout, partitions: Option<u32>, given: StreamSettings) -> Result<StreamLayout> {
    if partitions.is_some_and(|count| !(1..=limits::PARTITIONS).contains(&count)) {
        return Err(Error::invalid(format!("a stream has from 1 to {} partitions", limits::PARTITIONS)));
    }
    if given.file_size.is_some_and(|size| !FILE_SIZES.contains(&size)) {
        let (least, most) = (text::size(*FILE_SIZES.start()), text::size(*FILE_SIZES.end()));
        return Err(Error::invalid(format!("the file size must be from {least} to {most}")));
    }
    if (1..LEAST_MAX_SIZE).contains(&given.max_size()) {
        return Err(Error::invalid("the size limit must be at least 1KiB; give it with its unit, as in 10GiB"));
    }
    Retention::try_from(given.retention)
        .map_err(|_| Error::invalid("the server does not know that retention; upgrade it"))?;
    Ok(StreamLayout {
        partitions: partitions.unwrap_or(layout.partitions),
        file_size: given.file_size.unwrap_or(layout.file_size),
        max_age: given.max_age_ms.or(layout.max_age).filter(|age| *age > 0),
        max_size: given.max_size.or(layout.max_size).filter(|size| *size > 0),
        ..layout
    })
}

/// The stream, and whether this call made it.
pub async fn find_or_create(log: &dyn Log, name: &str) -> Result<(StreamInfo, bool)> {
    limits::check_stream_name(name)?;
    if let Ok(stream) = log.stream(name).await {
        return Ok((stream, false));
    }
    match log.create_stream(name, DEFAULT_LAYOUT).await.map_err(from_log) {
        Err(error) if error.reason() == Reason::StreamExists => Ok((log.stream(name).await.map_err(from_log)?, false)),
        made => Ok((made?, true)),
    }
}

pub fn check_same(stream: &StreamInfo, id: &str) -> Result<()> {
    if stream.id.to_string() == id {
        return Ok(());
    }
    let message = format!("stream {} was deleted and made again while it was read; start again", stream.name);
    Err(Error::new(Reason::NoSuchStream, message))
}

impl Core {
    pub(crate) async fn user_streams(&self) -> Result<Vec<StreamInfo>> {
        let mut streams = self.log().streams().await.map_err(from_log)?;
        streams.retain(|stream| &*stream.name != JOURNAL);
        Ok(streams)
    }

    /// All of them, if `name` is empty.
    pub(crate) async fn streams_named(&self, name: &str) -> Result<Vec<StreamInfo>> {
        if name.is_empty() { self.user_streams().await } else { Ok(vec![self.stream(name).await?]) }
    }

    pub(super) async fn describe(&self, stream: &StreamInfo) -> Stream {
        let describe = async |index| {
            let usage = self.log().usage(&stream.partition(index)).await;
            let error = usage.as_ref().err().map(ToString::to_string).unwrap_or_default();
            let Usage { bounds, bytes, .. } = usage.unwrap_or_default();
            Partition { partition: index, start: bounds.start, end: bounds.end, error, bytes, held_by: None }
        };
        let StreamLayout { partitions, file_size, max_age, max_size, .. } = stream.layout;
        let retention = if self.catalog.follows_interest(stream.id) { Retention::Interest } else { Retention::Limits };
        Stream {
            stream: stream.name.to_string(),
            id: stream.id.to_string(),
            partitions: futures::stream::iter(0..partitions).map(describe).buffered(AT_ONCE).collect().await,
            settings: Some(StreamSettings {
                file_size: Some(file_size),
                retention: retention.into(),
                max_age_ms: max_age,
                max_size,
            }),
        }
    }

    pub(super) async fn describe_with_holders(&self, stream: &StreamInfo) -> Stream {
        let (info, inputs) = (stream.clone(), (0..stream.layout.partitions).map(|index| (index, ())));
        let asking = self
            .shards
            .ask_owners(stream.id, inputs, move |owner, now, index, ()| owner.earliest_consumer(now, &info, index));
        // A shard that is failing must not hide the stream.
        let (holders, mut described) = (asking.await.unwrap_or_default(), self.describe(stream).await);
        described.partitions.iter_mut().zip(holders).for_each(|(partition, holder)| partition.held_by = holder);
        described
    }

    pub(super) async fn create(
        self: Arc<Self>,
        name: String,
        partitions: Option<u32>,
        given: StreamSettings,
    ) -> Result<Stream> {
        limits::check_stream_name(&name)?;
        let (layout, mut editor) = (change(DEFAULT_LAYOUT, partitions, given)?, self.catalog.edit().await?);
        let stream = self.log().create_stream(&name, layout).await.map_err(from_log)?;
        set_retention(&mut editor, &stream, given).await?;
        drop(editor);
        Ok(self.describe(&stream).await)
    }

    pub(super) async fn alter(
        self: Arc<Self>,
        name: String,
        partitions: Option<u32>,
        given: StreamSettings,
    ) -> Result<Stream> {
        let mut editor = self.catalog.edit().await?;
        let layout = change(self.stream(&name).await?.layout, partitions, given)?;
        let stream = self.log().alter_stream(&name, layout).await.map_err(from_log)?;
        for group in self.catalog.groups_of(stream.id) {
            self.shards.reconcile(&group, &stream).await;
        }
        set_retention(&mut editor, &stream, given).await?;
        drop(editor);
        self.spread_cursors(&stream).await?;
        self.resources.retention.ask_for_all(&stream);
        Ok(self.describe_with_holders(&stream).await)
    }

    /// Its groups go first, so that a crash between leaves none without its stream.
    pub(super) async fn delete_stream(self: Arc<Self>, name: String) -> Result<()> {
        let mut editor = self.catalog.edit().await?;
        let stream = self.stream(&name).await?;
        editor.set_interest(stream.id, false).await?;
        for group in self.catalog.groups_of(stream.id) {
            self.remove_group(&mut editor, &stream, &group).await?;
        }
        self.log().delete_stream(&name).await.map_err(from_log)?;
        self.spread_to.lock().remove(&stream.id);
        // A shard that misses this forgets the stream at its next claim.
        let _ = self.shards.ask_all(move |owner, _| owner.partitions.forget_streams(|id| id == stream.id)).await;
        Ok(())
    }
}

async fn set_retention(editor: &mut Editor<'_>, stream: &StreamInfo, given: StreamSettings) -> Result<()> {
    match given.retention() {
        Retention::Unspecified => Ok(()),
        retention => editor.set_interest(stream.id, retention == Retention::Interest).await,
    }
}
