//! One report for every kind of consumer: how far behind it is in each partition, and why. Start at [`LagReporter`].

mod status;

use std::sync::Arc;

use foldhash::HashMap;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt};
use weirgate_api::{ConsumerKind, GetLagRequest, GetLagResponse, Group, Lag, LagStatus, Table};
use weirgate_ids::Offset;
use weirgate_log::{Freshness, StreamInfo};

use crate::access::{Caller, Operation};
use crate::catalog::{Catalog, TableDef};
use crate::cursors::{CursorKey, Cursors, ListedCursor, PAGE_SIZE};
use crate::error::{Result, stream_replaced};
use crate::groups::Groups;
use crate::lag_entry;
use crate::node_log::NodeLog;
use crate::partition_key::PartitionKey;
use crate::tables::Tables;

/// Each age costs a read, so one report finds those of only so many different positions.
const POSITIONS_DATED: usize = 4096;
const ENTRIES_IN_A_RESPONSE: usize = 1000;
const TABLES_AT_ONCE: usize = 16;

/// This is the service that walks over a stream's consumers, for `weirgate lag` and for the metrics.
pub struct LagReporter {
    pub catalog: Arc<Catalog>,
    pub log: Arc<NodeLog>,
    pub groups: Arc<Groups>,
    pub cursors: Arc<Cursors>,
    pub tables: Arc<Tables>,
}

/// This is how one group or table stands.
pub struct ConsumerReport {
    /// Its entry for each partition.
    pub lags: Vec<Lag>,
    pub details: Details,
}

/// This is what is known of a consumer besides its lag.
pub enum Details {
    Group(Box<Group>),
    Table(Box<Table>),
    /// It is a group of an earlier stream that had the same name.
    Orphan,
    /// It could not be asked, in some partition at least.
    Unknown,
}

/// These are the ages of records that one report has looked up.
#[derive(Default)]
struct Ages {
    /// An age is `None` if its record could not be read.
    ms_by_position: HashMap<(PartitionKey, Offset), Option<u64>>,
}

impl LagReporter {
    pub async fn report(
        self: &Arc<Self>,
        caller: &Caller,
        request: GetLagRequest,
    ) -> Result<impl Stream<Item = Result<GetLagResponse>> + use<>> {
        caller.authorize(Operation::GetLag, &request)?;
        let streams = self.log.one_or_all_streams(&request.stream).await?;
        let reporter = self.clone();
        let caller = caller.clone();
        Ok(async_stream::try_stream! {
            let mut ages = Ages::default();
            for stream in &streams {
                for await lags in reporter.entries_of(stream, &caller) {
                    let mut lags = lags?;
                    ages.fill_in(&reporter.log, stream, &mut lags).await;
                    yield GetLagResponse { lags };
                }
            }
        })
    }

    /// Returns the entries of a stream's consumers that `caller` may see, a response's worth at a time.
    fn entries_of<'a>(&'a self, stream: &'a StreamInfo, caller: &'a Caller) -> BoxStream<'a, Result<Vec<Lag>>> {
        let lags = self.groups_and_tables(stream, caller).flat_map(|report| futures::stream::iter(report.lags));
        let of_groups_and_tables = lags.chunks(ENTRIES_IN_A_RESPONSE).map(Ok);
        if caller.check_stream(&stream.name).is_err() {
            return of_groups_and_tables.boxed();
        }
        of_groups_and_tables.chain(self.entries_of_cursors(stream)).boxed()
    }

    /// Reports on each of a stream's groups and tables that `caller` may see. It may see a table, and not the stream.
    pub fn groups_and_tables<'a>(&'a self, stream: &'a StreamInfo, caller: &Caller) -> BoxStream<'a, ConsumerReport> {
        let defs =
            self.catalog.tables_where(|def| *def.stream == *stream.name && caller.check_table(&def.name).is_ok());
        let glance = move |def: Arc<TableDef>| async move { report_on_table(self.tables.at_a_glance(&def).await) };
        let tables = futures::stream::iter(defs).map(glance).buffered(TABLES_AT_ONCE).boxed();
        if caller.check_stream(&stream.name).is_err() {
            return tables;
        }
        let groups = self.groups.statuses_in(stream).map(|(name, status)| report_on_group(stream, &name, status));
        futures::stream::iter(self.orphans_of(stream)).chain(groups).chain(tables).boxed()
    }

    /// Reports on the groups of earlier streams that had this one's name.
    fn orphans_of(&self, stream: &StreamInfo) -> Vec<ConsumerReport> {
        if !self.log.capabilities.has_other_clients {
            return Vec::new();
        }
        let report = |name: &str| {
            let error = stream_replaced(&stream.name, name);
            let lag = lag_entry::of_failure(&stream.name, ConsumerKind::Group, name, LagStatus::Stopped, &error);
            ConsumerReport { lags: lag_entry::in_each(0..stream.layout.partitions, lag), details: Details::Orphan }
        };
        let orphans = self.catalog.groups_where(|key, def| *def.stream == *stream.name && key.stream_id != stream.id);
        orphans.iter().map(|(key, _)| report(&key.name)).collect()
    }

    fn entries_of_cursors<'a>(&'a self, stream: &'a StreamInfo) -> impl Stream<Item = Result<Vec<Lag>>> + 'a {
        async_stream::try_stream! {
            let mut after = None::<CursorKey>;
            loop {
                let page = self.cursors.page(stream, 0..stream.layout.partitions, after, PAGE_SIZE).await?;
                for lags in self.entries_of_page(stream, &page).await.chunks(ENTRIES_IN_A_RESPONSE) {
                    yield lags.to_vec();
                }
                if page.len() < PAGE_SIZE {
                    break;
                }
                after = page.last().map(|last| last.key.clone());
            }
        }
    }

    async fn entries_of_page(&self, stream: &StreamInfo, page: &[ListedCursor]) -> Vec<Lag> {
        let mut partitions: Vec<_> = page.iter().map(|listed| listed.key.partition).collect();
        partitions.dedup();
        // The ends are asked for after the cursors were read, so that no cursor can be past its end by a race.
        let usages = self.log.usages(stream, partitions.clone(), Freshness::Flowing).await;
        let usages: HashMap<_, _> = partitions.into_iter().zip(usages).collect();
        page.iter().map(|listed| status::of_cursor(&stream.name, listed, &usages[&listed.key.partition])).collect()
    }
}

fn report_on_group(stream: &StreamInfo, name: &str, status: Result<Group>) -> ConsumerReport {
    match status {
        Ok(group) => {
            let lags = group.partitions.iter().map(|partition| status::of_group(&group, partition)).collect();
            ConsumerReport { lags, details: Details::Group(group.into()) }
        }
        Err(error) => {
            let lag = lag_entry::of_failure(&stream.name, ConsumerKind::Group, name, LagStatus::Unknown, &error);
            ConsumerReport { lags: lag_entry::in_each(0..stream.layout.partitions, lag), details: Details::Unknown }
        }
    }
}

fn report_on_table(mut table: Table) -> ConsumerReport {
    let lags = std::mem::take(&mut table.partitions);
    // If some partition's part is missing, the table's totals would seem to have fallen, so they are left out.
    let details = if lags.iter().all(Lag::is_known) { Details::Table(table.into()) } else { Details::Unknown };
    ConsumerReport { lags, details }
}

impl Ages {
    /// Sets the age of the oldest unfinished record in each entry whose consumer is behind.
    async fn fill_in(&mut self, log: &NodeLog, stream: &StreamInfo, lags: &mut [Lag]) {
        for lag in lags.iter_mut().filter(|lag| lag.lag > 0) {
            let position = lag.consumer.as_ref().map_or(0, |consumer| consumer.position);
            let key = (PartitionKey::new(stream.id, lag.partition), position);
            if self.ms_by_position.len() < POSITIONS_DATED && !self.ms_by_position.contains_key(&key) {
                let age_ms = log.age_at(&stream.partition(lag.partition), position).await;
                self.ms_by_position.insert(key, age_ms);
            }
            lag.oldest_age_ms = self.ms_by_position.get(&key).copied().flatten();
        }
    }
}
