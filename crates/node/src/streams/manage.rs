//! Makes, describes, changes and deletes streams.

use std::ops::RangeInclusive;
use std::sync::Arc;

use weirgate_api::{Error, Partition, Reason, Retention, Stream, StreamSettings, limits, text};
use weirgate_log::{Freshness, Log, StreamInfo, StreamLayout, Usage};

use crate::access::Caller;
use crate::cluster::each;
use crate::retention::questions::Earliest;
use crate::{Core, Result, from_log};

pub const DEFAULT_LAYOUT: StreamLayout = StreamLayout::new(1, 64 << 20);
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
    match log.stream(name).await {
        Err(weirgate_log::Error::NoSuchStream(_)) => {}
        found => return Ok((found.map_err(from_log)?, false)),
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
        let mut streams =
            self.unless_cut_off(Reason::Unavailable, async { self.log().streams().await.map_err(from_log) }).await?;
        streams.retain(|stream| !stream.name.starts_with("__"));
        Ok(streams)
    }

    /// All that may have consumers, if `name` is empty.
    pub(crate) async fn streams_named(&self, name: &str, caller: &Caller) -> Result<Vec<StreamInfo>> {
        let mut streams = if name.is_empty() { self.user_streams().await? } else { vec![self.stream(name).await?] };
        streams.retain(|stream| caller.check_stream(&stream.name).is_ok());
        Ok(streams)
    }

    pub(super) async fn describe(&self, stream: &StreamInfo) -> Stream {
        let StreamLayout { partitions, file_size, max_age, max_size, .. } = stream.layout;
        let describe = |(index, usage): (u32, Result<Usage>)| {
            let error = usage.as_ref().err().map(ToString::to_string).unwrap_or_default();
            let Usage { bounds, bytes, .. } = usage.unwrap_or_default();
            Partition { partition: index, start: bounds.start, end: bounds.end, error, bytes, held_by: None }
        };
        let usages = self.usages(stream, (0..partitions).collect(), Freshness::Reaching(u64::MAX)).await;
        let retention = if self.catalog.follows_interest(stream.id) { Retention::Interest } else { Retention::Limits };
        Stream {
            stream: stream.name.to_string(),
            id: stream.id.to_string(),
            partitions: (0..).zip(usages).map(describe).collect(),
            settings: Some(StreamSettings {
                file_size: Some(file_size),
                retention: retention.into(),
                max_age_ms: max_age,
                max_size,
            }),
        }
    }

    /// A shard that is failing, or a right that is missing, does not hide the stream.
    pub(super) async fn describe_with_holders(&self, stream: &StreamInfo) -> Stream {
        let holders = self.ask_each(stream, Earliest, each(0..stream.layout.partitions)).await;
        let mut outsiders = match self.catalog.follows_interest(stream.id) {
            true => self.earliest_outsiders(stream).await.unwrap_or_default(),
            false => Default::default(),
        };
        let _ = self.add_needed_letters(stream, &mut outsiders).await;
        let mut described = self.describe(stream).await;
        for (partition, (index, holder)) in described.partitions.iter_mut().zip(holders) {
            partition.held_by = holder
                .unwrap_or_default()
                .map(|own| outsiders.remove(&index).filter(|other| other.position < own.position).unwrap_or(own));
        }
        described
    }

    pub(super) async fn create(
        self: Arc<Self>,
        name: String,
        partitions: Option<u32>,
        given: StreamSettings,
    ) -> Result<Stream> {
        limits::check_stream_name(&name)?;
        let (layout, editing) = (change(DEFAULT_LAYOUT, partitions, given)?, self.catalog.editing.lock().await);
        if given.retention() == Retention::Interest {
            self.check_may_change(&name)?;
        }
        let stream = self.log().create_stream(&name, layout).await.map_err(from_log)?;
        self.catalog.see(&stream);
        self.set_retention(&stream, given.retention()).await?;
        drop(editing);
        Ok(self.describe(&stream).await)
    }

    pub(super) async fn alter(
        self: Arc<Self>,
        name: String,
        partitions: Option<u32>,
        given: StreamSettings,
    ) -> Result<Stream> {
        let editing = self.catalog.editing.lock().await;
        let mut stream = self.fresh_stream(&name).await?;
        let layout = change(stream.layout, partitions, given)?;
        // Only the choice of retention is weirgate's own.
        if partitions.is_some() || given != (StreamSettings { retention: given.retention, ..StreamSettings::default() })
        {
            stream = self.log().alter_stream(&name, layout).await.map_err(from_log)?;
            self.catalog.see(&stream);
        }
        self.set_retention(&stream, given.retention()).await?;
        drop(editing);
        self.spread_cursors(&stream).await?;
        if stream.layout.has_limits() && !self.is_shared() {
            self.resources.retention.ask_for_all(&stream);
        }
        Ok(self.describe_with_holders(&stream).await)
    }

    fn check_may_change(&self, name: &str) -> Result<()> {
        self.log().shared().map_or(Ok(()), |shared| shared.check_may_change(name).map_err(from_log))
    }

    async fn set_retention(&self, stream: &StreamInfo, retention: Retention) -> Result<()> {
        match (retention, self.log().shared()) {
            (Retention::Unspecified, _) => return Ok(()),
            (Retention::Interest, Some(shared)) => shared.check_may_trim(stream).await.map_err(from_log)?,
            _ => {}
        }
        self.catalog.sync().await?;
        self.catalog.set_interest(stream, retention == Retention::Interest).await?;
        self.spread_catalog().await;
        Ok(())
    }

    pub(super) async fn delete_stream(self: Arc<Self>, name: String, caller: Caller) -> Result<()> {
        let _editing = self.catalog.editing.lock().await;
        let stream = self.fresh_stream(&name).await?;
        if let Some(def) = self.catalog.tables_where(|def| def.stream_id() == stream.id).first() {
            let message = match caller.check_table(&def.name) {
                Ok(()) => {
                    format!(
                        "table {0} reads stream {name}; first delete it, with `weirgate table delete {0}`",
                        def.name
                    )
                }
                Err(_) => format!("a table that this token has no right on reads stream {name}; have it deleted first"),
            };
            return Err(Error::new(Reason::StreamInUse, message));
        }
        // A shared log may refuse, and the groups must then stay. One's own goes last, so that a crash leaves no stray group.
        if self.is_shared() {
            self.log().delete_stream(&name).await.map_err(from_log)?;
        }
        self.set_retention(&stream, Retention::Limits).await?;
        for (key, def) in self.catalog.groups_where(|_, def| def.stream == name) {
            self.remove_group(&key, &def).await?;
        }
        if !self.is_shared() {
            self.log().delete_stream(&name).await.map_err(from_log)?;
        }
        self.forget_stream(&stream).await;
        Ok(())
    }
}
