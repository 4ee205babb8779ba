//! Keeps a scan from skipping rows by the statistics of doubles.
//!
//! Parquet leaves NaN out of a column's least and greatest value. NaN is greater than any number, so a group of rows that
//! `x > 100` seems to rule out may still have a row that passes.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::datasource::physical_plan::{FileScanConfigBuilder, FileSource, ParquetSource};
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{conjunction, split_conjunction};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::{ExecutionPlan, PhysicalExpr};

use super::operands::has_part;

type Plan = Arc<dyn ExecutionPlan>;

/// This rule takes the conditions on doubles out of what a scan skips by. The filters above the scan still apply them.
#[derive(Debug)]
pub struct NoSkippingByDoubles;

fn reads_doubles(condition: &Arc<dyn PhysicalExpr>, schema: &Schema) -> bool {
    let is_of_doubles =
        |name| schema.field_with_name(name).is_ok_and(|field| has_part(field.data_type(), DataType::is_floating));
    collect_columns(condition).iter().any(|column| is_of_doubles(column.name()))
}

/// Gives `None` unless the operator is a scan of files that has such a condition.
fn without_conditions_on_doubles(operator: &Plan) -> Option<Plan> {
    let scan = operator.downcast_ref::<DataSourceExec>()?;
    let (config, source) = scan.downcast_to_file_source::<ParquetSource>()?;
    let predicate = source.filter().filter(|predicate| reads_doubles(predicate, config.file_schema()))?;
    let others = split_conjunction(&predicate).into_iter().filter(|part| !reads_doubles(part, config.file_schema()));
    let source = Arc::new(source.with_predicate(conjunction(others.cloned())));
    let config = FileScanConfigBuilder::from(config.clone()).with_source(source).build();
    Some(Arc::new(scan.clone().with_data_source(Arc::new(config))))
}

impl PhysicalOptimizerRule for NoSkippingByDoubles {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        let rewrite =
            |operator| Ok(without_conditions_on_doubles(&operator).map_or(Transformed::no(operator), Transformed::yes));
        plan.transform_up(rewrite).data()
    }

    fn name(&self) -> &str {
        "no_skipping_by_doubles"
    }

    fn schema_check(&self) -> bool {
        true
    }
}
