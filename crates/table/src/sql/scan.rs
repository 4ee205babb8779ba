//! A snapshot as a table of DataFusion's. Its optimiser takes filters and projections down into the files.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::stats::Precision;
use datafusion::common::{Column, DataFusionError, Result, Statistics, TableReference};
use datafusion::datasource::file_format::FileFormat;
use datafusion::datasource::file_format::parquet::ParquetFormat;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfigBuilder, ParquetSource};
use datafusion::datasource::{ViewTable, provider_as_source};
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::logical_expr::{Expr, LogicalPlanBuilder, TableProviderFilterPushDown, TableType};
use datafusion::object_store::path::Path;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::union::UnionExec;

use crate::rows::ranges::{Ranges, Test};
use crate::schema::SHOWN;
use crate::store::Held;
use crate::{Snapshot, StoredFile};

#[derive(Debug)]
struct Stored {
    schema: SchemaRef,
    files: Vec<(Arc<Held>, StoredFile, u64)>,
    batches: Vec<(RecordBatch, Ranges)>,
}

/// The table's own columns, and those of `hidden`. In an upsert table, a query's filters see only the rows that are shown.
pub fn view(name: &str, snapshot: &Snapshot, hidden: &[&str]) -> Result<Arc<dyn TableProvider>> {
    let (table, column) = (&snapshot.schema, |name: &str| Expr::Column(Column::new_unqualified(name)));
    let shown = table.is_upsert.then(|| Arc::new(Field::new(SHOWN, DataType::Boolean, false)));
    let schema = Arc::new(Schema::new(Vec::from_iter(table.arrow.fields().iter().cloned().chain(shown))));
    let batches = snapshot.batches.iter().map(|(batch, shown, ranges)| {
        let shown = shown.clone().map(|shown| Arc::new(shown) as ArrayRef);
        RecordBatch::try_new(schema.clone(), batch.columns().iter().cloned().chain(shown).collect())
            .map(|batch| (batch, ranges.clone()))
    });
    let stored = Stored { batches: batches.collect::<Result<_, _>>()?, schema, files: snapshot.files.clone() };
    let mut plan = LogicalPlanBuilder::scan(TableReference::bare(name), provider_as_source(Arc::new(stored)), None)?;
    if table.is_upsert {
        plan = plan.filter(column(SHOWN))?;
    }
    let names = table.columns.iter().map(|column| &*column.name).chain(hidden.iter().copied());
    Ok(Arc::new(ViewTable::new(plan.project(names.map(column))?.build()?, None)))
}

/// In up to `count` lists, each of neighbours.
fn shared_out<T: Clone>(all: &[T], count: usize) -> Vec<Vec<T>> {
    all.chunks(all.len().div_ceil(count).max(1)).map(<[T]>::to_vec).collect()
}

impl Stored {
    async fn scan_files(
        &self,
        session: &dyn Session,
        projection: Option<Vec<usize>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let reads_columns = projection.as_ref().is_none_or(|columns| !columns.is_empty());
        for (held, stored, _) in self.files.iter().filter(|(held, ..)| reads_columns && !held.is_checked()) {
            let (held, stored) = (held.clone(), stored.clone());
            let checked = tokio::task::spawn_blocking(move || held.check(&stored)).await.map_err(crate::unexpected);
            checked.flatten().map_err(|error| DataFusionError::External(error.into()))?;
        }
        let describe = |(held, stored, _): &(Arc<Held>, StoredFile, u64)| {
            let mut file = PartitionedFile::new("", stored.bytes);
            file.object_meta.location = Path::from_filesystem_path(&held.path)
                .map_err(|error| DataFusionError::External(crate::store::damaged(&held.path, error).into()))?;
            Ok(file)
        };
        let files = self.files.iter().map(describe).collect::<Result<Vec<_>>>()?;
        let rows = self.files.iter().map(|(.., rows)| *rows as usize).sum();
        let scan = FileScanConfigBuilder::new(
            ObjectStoreUrl::local_filesystem(),
            Arc::new(ParquetSource::new(self.schema.clone())),
        )
        .with_file_groups(
            shared_out(&files, session.config().target_partitions()).into_iter().map(FileGroup::new).collect(),
        )
        .with_statistics(Statistics::new_unknown(&self.schema).with_num_rows(Precision::Exact(rows)))
        .with_projection_indices(projection)?;
        ParquetFormat::new()
            .with_options(session.default_table_options().parquet)
            .create_physical_plan(session, scan.build())
            .await
    }
}

#[async_trait]
impl TableProvider for Stored {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&[usize]>,
        filters: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let (projection, mut sources) = (projection.map(<[_]>::to_vec), Vec::new());
        if !self.files.is_empty() {
            sources.push(self.scan_files(session, projection.clone()).await?);
        }
        let tests: Vec<_> = filters.iter().filter_map(|filter| Test::of(filter, &self.schema)).collect();
        let kept = self.batches.iter().filter(|(batch, ranges)| tests.iter().all(|test| ranges.may_pass(batch, test)));
        let batches: Vec<_> = kept.map(|(batch, _)| batch.clone()).collect();
        if !batches.is_empty() || sources.is_empty() {
            // In one list, DataFusion shares them out if there are enough to be worth it.
            sources.push(MemorySourceConfig::try_new_exec(&[batches], self.schema.clone(), projection)?);
        }
        UnionExec::try_new(sources)
    }
}
