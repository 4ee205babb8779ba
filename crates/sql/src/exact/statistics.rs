//! Amends the conditions on doubles that a scan skips rows by. The filters above the scan still apply the conditions
//! themselves.
//!
//! Parquet leaves NaN out of a column's least and greatest value. NaN is greater than any number, so a group of rows
//! that `x > 100` seems to rule out may still have a row that passes. A table's file has no statistics for a column of
//! doubles that has NaN. It has them for doubles in lists and structs, so no rows are skipped by those.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::datasource::physical_plan::{FileScanConfigBuilder, FileSource, ParquetSource};
use datafusion::datasource::source::DataSourceExec;
use datafusion::logical_expr::ColumnarValue;
use datafusion::physical_expr::expressions::DynamicFilterPhysicalExpr;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{ScalarFunctionExpr, conjunction, split_conjunction};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::{ExecutionPlan, PhysicalExpr};

use super::doubles::is_canonical_function;
use super::operands::has_part;

type Plan = Arc<dyn ExecutionPlan>;
type Condition = Arc<dyn PhysicalExpr>;

/// The physical optimizer rule that amends each scan's conditions on doubles.
#[derive(Debug)]
pub struct SkippingByDoubles;

/// Returns true if `condition` reads a column whose type passes `test`.
fn reads(condition: &Condition, schema: &Schema, test: fn(&DataType) -> bool) -> bool {
    let passes = |name| schema.field_with_name(name).is_ok_and(|field| test(field.data_type()));
    collect_columns(condition).iter().any(|column| passes(column.name()))
}

/// Returns the form of one condition that a scan may skip rows by, or `None` if it must skip none by it.
fn amend(condition: &Condition, schema: &Schema) -> Option<Condition> {
    if reads(condition, schema, |kind| kind.is_nested() && has_part(kind, DataType::is_floating)) {
        None
    } else if condition.is::<DynamicFilterPhysicalExpr>() {
        Some(Arc::new(OnBareColumns(condition.clone())))
    } else {
        Some(condition.clone())
    }
}

/// Returns the operator with its conditions amended, or `None` unless it is a scan of files that has a condition on
/// doubles.
fn amend_scan(operator: &Plan) -> Option<Plan> {
    let scan = operator.downcast_ref::<DataSourceExec>()?;
    let (config, source) = scan.downcast_to_file_source::<ParquetSource>()?;
    let schema = config.file_schema();
    let predicate =
        source.filter().filter(|predicate| reads(predicate, schema, |kind| has_part(kind, DataType::is_floating)))?;
    let amended = split_conjunction(&predicate).into_iter().filter_map(|part| amend(part, schema));
    let source = Arc::new(source.with_predicate(conjunction(amended)));
    let config = FileScanConfigBuilder::from(config.clone()).with_source(source).build();
    Some(Arc::new(scan.clone().with_data_source(Arc::new(config))))
}

impl PhysicalOptimizerRule for SkippingByDoubles {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        let rewrite = |operator| Ok(amend_scan(&operator).map_or(Transformed::no(operator), Transformed::yes));
        plan.transform_up(rewrite).data()
    }

    fn name(&self) -> &str {
        "skipping_by_doubles"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// Wraps the bound that a sort with a limit keeps tightening, to put bare columns in place of their canonical forms.
/// Both compare alike, but only a bare column has statistics.
#[derive(Debug, Eq)]
struct OnBareColumns(Condition);

impl PartialEq for OnBareColumns {
    fn eq(&self, other: &Self) -> bool {
        self.0.eq(&other.0)
    }
}

impl std::hash::Hash for OnBareColumns {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl fmt::Display for OnBareColumns {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl PhysicalExpr for OnBareColumns {
    /// Returns the bound on bare columns. DataFusion calls this when it is about to skip rows, and by then it has put
    /// the current bound in place of the child.
    fn snapshot(&self) -> Result<Option<Condition>> {
        let make_bare = |part: Condition| match part.downcast_ref::<ScalarFunctionExpr>() {
            Some(call) if is_canonical_function(call.fun()) => Ok(Transformed::yes(call.args()[0].clone())),
            _ => Ok(Transformed::no(part)),
        };
        self.0.clone().transform_up(make_bare).data().map(Some)
    }

    fn evaluate(&self, batch: &RecordBatch) -> Result<ColumnarValue> {
        self.0.evaluate(batch)
    }

    fn data_type(&self, schema: &Schema) -> Result<DataType> {
        self.0.data_type(schema)
    }

    fn nullable(&self, schema: &Schema) -> Result<bool> {
        self.0.nullable(schema)
    }

    fn children(&self) -> Vec<&Condition> {
        vec![&self.0]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Condition>) -> Result<Condition> {
        Ok(Arc::new(Self(children.swap_remove(0))))
    }

    fn fmt_sql(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt_sql(f)
    }
}
