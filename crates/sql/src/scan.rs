//! Presents a table to DataFusion, and plans the scan of a snapshot. DataFusion's optimizer then pushes filters and
//! projections down into the files.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::compute::filter_record_batch;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::metadata::FieldMetadata;
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{Column, Result, ScalarValue, Statistics, TableReference};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::physical_plan::parquet::CachedParquetFileReaderFactory;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfigBuilder, ParquetSource};
use datafusion::datasource::source::DataSourceExec;
use datafusion::datasource::{ViewTable, provider_as_source};
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{
    BinaryExpr, Expr, LogicalPlanBuilder, Operator, TableProviderFilterPushDown, TableType,
};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use datafusion::physical_plan::union::UnionExec;
use weirgate_table::{RangeFilter, SHOWN, Snapshot, Type};

use crate::errors::external;
use crate::files::{self, CheckedFiles};
use crate::fragment::Selection;
use crate::gather::GatherExec;
use crate::{Source, older_files};

/// A table with all the columns of [`scanned_schema`]. A query sees it only through [`view`].
struct ScannedTable {
    schema: SchemaRef,
    source: Source,
}

/// Returns all the columns that a scan can read: the table's own, the extra ones such as `_offset`, and in an upsert
/// table the one that says whether a row is shown.
pub fn scanned_schema(table: &weirgate_table::Schema) -> SchemaRef {
    let shown = table.is_upsert().then(|| Arc::new(Field::new(SHOWN, DataType::Boolean, false)));
    Arc::new(Schema::new(Vec::from_iter(table.arrow.fields().iter().cloned().chain(shown))))
}

/// Returns a table as a query sees it: with its own columns, and those named in `hidden`. In an upsert table, the
/// query's filters see only the rows that are shown.
pub fn view(name: &str, source: &Source, hidden: &[&str]) -> Result<Arc<dyn TableProvider>> {
    let table = source.schema();
    let column = |name: &str| Expr::Column(Column::new_unqualified(name));
    let provider = Arc::new(ScannedTable { schema: scanned_schema(table), source: source.clone() });
    let mut plan = LogicalPlanBuilder::scan(TableReference::bare(name), provider_as_source(provider), None)?;
    if table.is_upsert() {
        plan = plan.filter(column(SHOWN))?;
    }
    let own_columns = table.columns.iter().zip(table.arrow.fields()).map(|(own, field)| match own.kind {
        Type::Null => untyped_null(name, field),
        _ => column(&own.name),
    });
    let columns = own_columns.chain(hidden.iter().copied().map(column));
    Ok(Arc::new(ViewTable::new(plan.project(columns)?.build()?, None)))
}

/// Builds what a query sees of a column that has been null so far. It is held as text, but may yet become any type. So
/// it is shown as SQL's `NULL`, which every operator takes.
fn untyped_null(table: &str, field: &Field) -> Expr {
    let null = Expr::Literal(ScalarValue::Null, Some(FieldMetadata::from(field)));
    null.alias_qualified(Some(TableReference::bare(table)), field.name())
}

/// Returns the range that `filter` keeps a column within. Returns `None` unless the filter compares a column of
/// integers, dates or timestamps with a constant of the same type.
fn as_range(filter: &Expr, schema: &Schema) -> Option<RangeFilter> {
    let Expr::BinaryExpr(BinaryExpr { left, op, right }) = filter else { return None };
    let (Expr::Column(column), Expr::Literal(value, _)) = (&**left, &**right) else { return None };
    let (_, field) = schema.column_with_name(&column.name)?;
    let is_whole =
        matches!(field.data_type(), DataType::Int32 | DataType::Int64 | DataType::Date32 | DataType::Timestamp(..));
    if !is_whole || value.data_type() != *field.data_type() {
        return None;
    }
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

/// Splits `all` into at most `count` lists of neighbouring items.
fn split_evenly<T: Clone>(all: &[T], count: usize) -> Vec<Vec<T>> {
    all.chunks(all.len().div_ceil(count).max(1)).map(<[T]>::to_vec).collect()
}

/// Plans the scan of a snapshot's Parquet files.
async fn scan_files(
    snapshot: &Snapshot,
    schema: &SchemaRef,
    session: &dyn Session,
    projection: Option<Vec<usize>>,
) -> Result<Arc<dyn ExecutionPlan>> {
    // Check all files first, so that one which is known to be damaged fails the query before it has returned any row.
    for (held, file, _) in &snapshot.files {
        snapshot.folder.prepare(held, file).await.map_err(external)?;
    }
    let files = Vec::from_iter(snapshot.files.iter().map(|(_, file, _)| files::describe(file)));
    let rows = snapshot.files.iter().map(|(.., rows)| *rows as usize).sum();
    let footers = session.runtime_env().cache_manager.get_file_metadata_cache();
    let readers = CachedParquetFileReaderFactory::new(Arc::new(CheckedFiles::of(snapshot)), footers);
    let source = ParquetSource::new(schema.clone())
        .with_table_parquet_options(session.default_table_options().parquet)
        .with_parquet_file_reader_factory(Arc::new(readers));
    let scan = FileScanConfigBuilder::new(ObjectStoreUrl::local_filesystem(), Arc::new(source))
        .with_file_groups(
            split_evenly(&files, session.config().target_partitions()).into_iter().map(FileGroup::new).collect(),
        )
        .with_statistics(Statistics::new_unknown(schema).with_num_rows(Precision::Exact(rows)))
        .with_expr_adapter(older_files::adapters(&snapshot.schema))
        .with_projection_indices(projection)?;
    Ok(DataSourceExec::from_data_source(scan.build()))
}

/// Streams the rows that an upsert table shows, filtering each batch only when it is read.
#[derive(Debug)]
struct ShownRows {
    /// The last column of each batch says which of its rows are shown.
    batches: Vec<RecordBatch>,
    projection: Vec<usize>,
    projected: SchemaRef,
}

impl PartitionStream for ShownRows {
    fn schema(&self) -> &SchemaRef {
        &self.projected
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let projection = self.projection.clone();
        let shown = self.batches.clone().into_iter().map(move |batch| {
            let is_shown = batch.column(batch.num_columns() - 1).as_boolean();
            Ok(filter_record_batch(&batch.project(&projection)?, is_shown)?)
        });
        Box::pin(RecordBatchStreamAdapter::new(self.projected.clone(), futures::stream::iter(shown)))
    }
}

/// Plans the scan of a snapshot's files and of its batches in memory. The snapshot must outlive the plan.
pub async fn scan(
    snapshot: &Snapshot,
    schema: &SchemaRef,
    session: &dyn Session,
    projection: Option<Vec<usize>>,
    selection: &Selection,
) -> Result<Arc<dyn ExecutionPlan>> {
    let mut sources = Vec::new();
    if !snapshot.files.is_empty() {
        sources.push(scan_files(snapshot, schema, session, projection.clone()).await?);
    }
    let kept = snapshot
        .batches
        .iter()
        .filter(|(batch, _, ranges)| selection.range_filters.iter().all(|filter| ranges.may_pass(batch, filter)));
    let batches = kept.map(|(batch, shown, _)| {
        let shown = shown.clone().map(|shown| Arc::new(shown) as ArrayRef);
        RecordBatch::try_new(schema.clone(), batch.columns().iter().cloned().chain(shown).collect())
    });
    let batches = batches.collect::<Result<Vec<_>, _>>()?;
    if selection.only_shown && snapshot.schema.is_upsert() {
        let projection = projection.unwrap_or_else(|| (0..schema.fields().len()).collect());
        let projected = Arc::new(schema.project(&projection)?);
        let rows = Arc::new(ShownRows { batches, projection, projected: projected.clone() });
        sources.push(Arc::new(StreamingTableExec::try_new(projected, vec![rows], None, [], false, None)?));
    } else if !batches.is_empty() || sources.is_empty() {
        // The batches are one partition. DataFusion spreads them over more if there are enough to be worth it.
        sources.push(MemorySourceConfig::try_new_exec(&[batches], schema.clone(), projection)?);
    }
    UnionExec::try_new(sources)
}

/// Returns true if `filter` could fail on some row, because it has arithmetic, a function or a cast.
fn can_fail(filter: &Expr) -> bool {
    let can_part_fail = |part: &Expr| match part {
        Expr::BinaryExpr(binary) => binary.op.is_numerical_operators(),
        other => matches!(other, Expr::ScalarFunction(_) | Expr::Cast(_)),
    };
    filter.exists(|part| Ok(can_part_fail(part))).unwrap_or(true)
}

impl std::fmt::Debug for ScannedTable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.schema.fmt(f)
    }
}

#[async_trait]
impl TableProvider for ScannedTable {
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
        let selection = Selection {
            range_filters: filters.iter().filter_map(|filter| as_range(filter, &self.schema)).collect(),
            only_shown: filters.iter().any(can_fail),
        };
        match &self.source {
            Source::Here(snapshot) => {
                scan(snapshot, &self.schema, session, projection.map(<[_]>::to_vec), &selection).await
            }
            Source::Spread(_, shares) => {
                let schema =
                    projection.map_or(Ok(self.schema.clone()), |columns| self.schema.project(columns).map(Arc::new));
                Ok(Arc::new(GatherExec::of_rows(shares.clone(), schema?, selection)?))
            }
        }
    }
}
