//! Runs queries on real files with no node, both on one snapshot and through fragments.

mod changed_columns;
mod types;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tempfile::TempDir;
use weirgate_api::{CopySource, QueryResponse};
use weirgate_formats::columns::parse_stored_columns;
use weirgate_ids::TableId;
use weirgate_log::Fetch;
use weirgate_manifest::{Change, Manifest};
use weirgate_record::ChunkBuilder;
use weirgate_table::{ColumnRules, Folder, Limits, Location, Rows, Schema, Snapshot, Store, TakeRules};

use crate::{Budget, Inputs, JsonEncoder, Pinned, Query, Result, Share, Source};

const TIME_LIMIT: Duration = Duration::from_secs(60);
const BUDGET_BYTES: usize = 1 << 30;

/// The append table `t`, whose rows are all in files.
struct Table {
    snapshot: Arc<Snapshot>,
    budget: Arc<Budget>,
    _directory: TempDir,
}

impl Share for Pinned {
    fn node(&self) -> &str {
        "node-1"
    }

    fn rows(&self) -> u64 {
        self.snapshot.rows()
    }

    fn run(&self, fragment: Bytes) -> BoxStream<'static, Result<Bytes>> {
        futures::stream::iter([Pinned::run(self, &fragment)]).try_flatten().boxed()
    }
}

/// Makes a schema from columns as the catalog has them. `first` has the columns from before the first change, if any.
fn schema(columns: &str, first: Option<&str>) -> Arc<Schema> {
    let first_columns = first.map(|first| parse_stored_columns(first).unwrap());
    let rules = ColumnRules { first_columns, ..ColumnRules::default() };
    Arc::new(Schema::new(parse_stored_columns(columns).unwrap(), None, rules).unwrap())
}

/// Stores each line of `records` in one file of a new partition, and returns a snapshot of that partition.
async fn store_file(folder: &Folder, schema: Arc<Schema>, partition: u32, records: &str) -> Snapshot {
    let rows = Rows::new(schema, Default::default(), folder.clone(), Arc::default());
    let mut manifest = Manifest::default();
    rows.grow(partition as usize + 1);
    assert!(rows.follow(partition, manifest.clone().into(), Vec::new()).unwrap());

    let mut chunk = ChunkBuilder::default();
    for record in records.lines() {
        chunk.push(0, None, Some(record.trim().as_bytes()), []);
    }
    let end = records.lines().count() as u64;
    let fetch = Fetch { chunks: vec![chunk.finish().unwrap().placed_at(0)], next: end };
    let limits = Limits { records: 1000, bytes: 1 << 20 };
    let rules = TakeRules { limits, threads: 1, stops_at_reject: true, passed_until: 0, may_wait: false };
    assert!(rows.take(partition, &fetch, rules).unwrap().is_none(), "a record does not fit: {records}");

    let draft = rows.draft(partition, 0..end, 0).unwrap();
    rows.upload(&draft).await.unwrap();
    let segment = draft.segment.clone();
    for change in [Change::Cut { end, writer: None }, Change::Store(segment.clone())] {
        manifest.change(manifest.version(), &change).unwrap();
    }
    let arrival = rows.arrive_as_drafted(&segment, draft, CopySource::Kept).unwrap().unwrap();
    assert!(rows.follow(partition, manifest.into(), vec![arrival]).unwrap());
    rows.snapshot(&[partition]).unwrap()
}

impl Table {
    /// Makes a table with a file for each pair of a schema and records. The last schema is the table's.
    async fn with_files(files: Vec<(Arc<Schema>, &str)>) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let location = Location::folder(directory.path().join("store")).unwrap();
        let store = Store::new(&location, String::new(), directory.path().join("copies"), false).unwrap();
        store.claim().await.unwrap();
        let folder = store.folder("t", TableId(1)).await.unwrap();
        let mut snapshots = Vec::new();
        for (partition, (schema, records)) in (0..).zip(files) {
            snapshots.push(store_file(&folder, schema, partition, records).await);
        }
        let mut snapshot = snapshots.pop().unwrap();
        snapshot.files.extend(snapshots.into_iter().flat_map(|earlier| earlier.files));
        assert!(snapshot.batches.is_empty());
        let budget = Budget::new(BUDGET_BYTES, directory.path().join("spill"), 0);
        Self { snapshot: snapshot.into(), budget, _directory: directory }
    }

    /// Makes a table that has had each of these lists of columns in turn, and has stored a file under each.
    async fn with_history(history: &[(&str, &str)]) -> Self {
        let first = |index| (index > 0).then_some(history[0].0);
        let file = |(index, &(columns, records))| (schema(columns, first(index)), records);
        Self::with_files(history.iter().enumerate().map(file).collect()).await
    }

    /// Returns the table as another node sees it, whose schema for it is `schema`.
    fn seen_from_afar(&self, schema: Arc<Schema>) -> Source {
        let Snapshot { schema: own_schema, folder, files, extent, .. } = &*self.snapshot;
        let snapshot = Snapshot {
            schema: own_schema.clone(),
            folder: folder.clone(),
            files: files.clone(),
            batches: Vec::new(),
            extent: extent.clone(),
        };
        Source::Spread(schema, vec![Arc::new(Pinned::new(snapshot, self.budget.clone()))])
    }

    async fn run(&self, source: Source, sql: &str, params: &[&str]) -> Result<Vec<QueryResponse>> {
        let params = params.iter().map(ToString::to_string).collect();
        let inputs = Inputs { tables: vec![("t".into(), source)], params, ..Inputs::default() };
        let query = Query::parse(sql.into(), TIME_LIMIT).await?;
        query.run(inputs, JsonEncoder::default(), &self.budget, TIME_LIMIT)?.try_collect().await
    }

    async fn run_here(&self, sql: &str, params: &[&str]) -> Result<Vec<QueryResponse>> {
        self.run(Source::Here(self.snapshot.clone()), sql, params).await
    }

    /// Returns the types of a query's columns, with commas between them.
    async fn types(&self, sql: &str) -> String {
        let responses = self.run_here(sql, &[]).await.unwrap();
        Vec::from_iter(responses[0].columns.iter().map(|column| &*column.r#type)).join(", ")
    }

    /// Checks that each query has the given answer, as [`show`] writes it, on one node and across nodes.
    async fn check(&self, cases: &[(&str, &str)]) {
        let mut failures = Vec::new();
        for (sql, expected) in cases {
            let here = show(self.run_here(sql, &[]).await);
            let across = show(self.run(self.seen_from_afar(self.snapshot.schema.clone()), sql, &[]).await);
            if here != *expected || across != *expected {
                failures.push(format!("{sql}\n  expected {expected}\n  one node {here}\n  across   {across}"));
            }
        }
        assert!(failures.is_empty(), "{}", failures.join("\n"));
    }
}

/// Writes an answer's values as JSON, with a comma between columns and a space between rows. A failure is its message.
fn show(answer: Result<Vec<QueryResponse>>) -> String {
    let responses = match answer {
        Ok(responses) => responses,
        Err(error) => return error.to_string(),
    };
    let show_row = |line: &str| {
        let row: serde_json::Value = serde_json::from_str(line).unwrap();
        Vec::from_iter(responses[0].columns.iter().map(|column| row[&column.name].to_string())).join(",")
    };
    Vec::from_iter(responses.iter().flat_map(|response| response.rows.lines()).map(show_row)).join(" ")
}
