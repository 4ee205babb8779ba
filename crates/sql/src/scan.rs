//! A table as DataFusion sees it, and the scan of a snapshot. Its optimiser takes filters and projections down into the files.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::stats::Precision;
use datafusion::common::{Column, Result, ScalarValue, Statistics, TableReference};
use datafusion::datasource::file_format::FileFormat;
use datafusion::datasource::file_format::parquet::ParquetFormat;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfigBuilder, ParquetSource};
use datafusion::datasource::{ViewTable, provider_as_source};
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::logical_expr::{
    BinaryExpr, Expr, LogicalPlanBuilder, Operator, TableProviderFilterPushDown, TableType,
};
use datafusion::object_store::path::Path;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::union::UnionExec;
use weirgate_manifest::StoredFile;
use weirgate_table::{Held, RangeFilter, SHOWN, Snapshot, read_error};

use super::gather::GatherExec;
use super::{Source, external};

struct Provider {
    schema: SchemaRef,
    source: Source,
}

/// With the extra columns, and in an upsert table whether each row is shown.
pub fn scanned_schema(table: &weirgate_table::Schema) -> SchemaRef {
    let shown = table.is_upsert().then(|| Arc::new(Field::new(SHOWN, DataType::Boolean, false)));
    Arc::new(Schema::new(Vec::from_iter(table.arrow.fields().iter().cloned().chain(shown))))
}

/// The table's own columns, and those of `hidden`. In an upsert table, a query's filters see only the rows that are shown.
pub fn view(name: &str, source: &Source, hidden: &[&str]) -> Result<Arc<dyn TableProvider>> {
    let (table, column) = (source.schema(), |name: &str| Expr::Column(Column::new_unqualified(name)));
    let provider = Arc::new(Provider { schema: scanned_schema(table), source: source.clone() });
    let mut plan = LogicalPlanBuilder::scan(TableReference::bare(name), provider_as_source(provider), None)?;
    if table.is_upsert() {
        plan = plan.filter(column(SHOWN))?;
    }
    let names = table.columns.iter().map(|column| &*column.name).chain(hidden.iter().copied());
    Ok(Arc::new(ViewTable::new(plan.project(names.map(column))?.build()?, None)))
}

/// Gives the range that `filter` keeps a column within, if it compares a column of whole numbers with a constant.
fn as_range(filter: &Expr, schema: &Schema) -> Option<RangeFilter> {
    let Expr::BinaryExpr(BinaryExpr { left, op, right }) = filter else { return None };
    let (Expr::Column(column), Expr::Literal(value, _)) = (&**left, &**right) else { return None };
    let (_, field) = schema.column_with_name(&column.name)?;
    let is_whole =
        matches!(field.data_type(), DataType::Int32 | DataType::Int64 | DataType::Date32 | DataType::Timestamp(..));
    let value = Some(value).filter(|value| is_whole && value.data_type() == *field.data_type())?;
    let Ok(ScalarValue::Int64(Some(value))) = value.cast_to(&DataType::Int64) else { return None };
    let (least, greatest) = match op {
        Operator::Eq => (value, value),
        Operator::Lt => (i64::MIN, value.saturating_sub(1)),
        Operator::LtEq => (i64::MIN, value),
        Operator::Gt => (value.saturating_add(1), i64::MAX),
        Operator::GtEq => (value, i64::MAX),
        _ => return None,
    };
    Some(RangeFilter { column: column.name.clone(), least, greatest })
}

/// In up to `count` lists, each of neighbours.
fn shared_out<T: Clone>(all: &[T], count: usize) -> Vec<Vec<T>> {
    all.chunks(all.len().div_ceil(count).max(1)).map(<[T]>::to_vec).collect()
}

async fn scan_files(
    snapshot: &Snapshot,
    schema: &SchemaRef,
    session: &dyn Session,
    projection: Option<Vec<usize>>,
) -> Result<Arc<dyn ExecutionPlan>> {
    let reads_columns = projection.as_ref().is_none_or(|columns| !columns.is_empty());
    for (_, stored, _) in &snapshot.files {
        let folder = &snapshot.folder;
        if reads_columns { folder.check(stored).await.map(drop) } else { folder.obtain(stored).await.map(drop) }
            .map_err(external)?;
    }
    let describe = |(held, stored, _): &(Arc<Held>, StoredFile, u64)| {
        let mut file = PartitionedFile::new("", stored.bytes);
        let path = held.path.canonicalize().map_err(|error| external(read_error(&held.path, &error)))?;
        file.object_meta.location = Path::from_absolute_path(path)?;
        Ok(file)
    };
    let files = snapshot.files.iter().map(describe).collect::<Result<Vec<_>>>()?;
    let rows = snapshot.files.iter().map(|(.., rows)| *rows as usize).sum();
    let scan =
        FileScanConfigBuilder::new(ObjectStoreUrl::local_filesystem(), Arc::new(ParquetSource::new(schema.clone())))
            .with_file_groups(
                shared_out(&files, session.config().target_partitions()).into_iter().map(FileGroup::new).collect(),
            )
            .with_statistics(Statistics::new_unknown(schema).with_num_rows(Precision::Exact(rows)))
            .with_projection_indices(projection)?;
    ParquetFormat::new()
        .with_options(session.default_table_options().parquet)
        .create_physical_plan(session, scan.build())
        .await
}

/// It may leave out rows that fail `range_filters`. The snapshot must outlive the plan, to keep its files.
pub async fn scan(
    snapshot: &Snapshot,
    schema: &SchemaRef,
    session: &dyn Session,
    projection: Option<Vec<usize>>,
    range_filters: &[RangeFilter],
) -> Result<Arc<dyn ExecutionPlan>> {
    let mut sources = Vec::new();
    if !snapshot.files.is_empty() {
        sources.push(scan_files(snapshot, schema, session, projection.clone()).await?);
    }
    let kept = snapshot
        .batches
        .iter()
        .filter(|(batch, _, ranges)| range_filters.iter().all(|filter| ranges.may_pass(batch, filter)));
    let batches = kept.map(|(batch, shown, _)| {
        let shown = shown.clone().map(|shown| Arc::new(shown) as ArrayRef);
        RecordBatch::try_new(schema.clone(), batch.columns().iter().cloned().chain(shown).collect())
    });
    let batches = batches.collect::<Result<Vec<_>, _>>()?;
    if !batches.is_empty() || sources.is_empty() {
        // In one list, DataFusion shares them out if there are enough to be worth it.
        sources.push(MemorySourceConfig::try_new_exec(&[batches], schema.clone(), projection)?);
    }
    UnionExec::try_new(sources)
}

impl std::fmt::Debug for Provider {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.schema.fmt(f)
    }
}

#[async_trait]
impl TableProvider for Provider {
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
        let range_filters: Vec<_> = filters.iter().filter_map(|filter| as_range(filter, &self.schema)).collect();
        match &self.source {
            Source::Here(snapshot) => {
                scan(snapshot, &self.schema, session, projection.map(<[_]>::to_vec), &range_filters).await
            }
            Source::Spread(_, shares) => {
                let schema =
                    projection.map_or(Ok(self.schema.clone()), |columns| self.schema.project(columns).map(Arc::new));
                Ok(Arc::new(GatherExec::of_rows(shares.clone(), schema?, range_filters)?))
            }
        }
    }
}
