//! Keeps DataFusion's optimizer rules away from the plans that they would change wrongly.

use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::common::{NullEquality, Result};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::optimizer::{ApplyOrder, Optimizer, OptimizerConfig, OptimizerRule};

use crate::budget::check_running;

type Rule = Arc<dyn OptimizerRule + Send + Sync>;
type Test = fn(&LogicalPlan) -> bool;

/// The name of each such rule, and a test for the plans that it gets wrong.
const EXCEPTIONS: [(&str, Test); 2] =
    [("push_down_filter", filters_a_total_by_no_column), ("extract_equijoin_predicate", matches_null_keys)];

/// A condition that names no column would go below the aggregate, which gives its total even for no rows.
fn filters_a_total_by_no_column(plan: &LogicalPlan) -> bool {
    let LogicalPlan::Filter(filter) = plan else { return false };
    let mut conditions = split_conjunction(&filter.predicate);
    let mut input = &*filter.input;
    // The rule merges filters first.
    while let LogicalPlan::Filter(inner) = input {
        conditions.extend(split_conjunction(&inner.predicate));
        input = &inner.input;
    }
    let LogicalPlan::Aggregate(aggregate) = input else { return false };
    let has_total = aggregate.group_expr.iter().all(|group| matches!(group, Expr::GroupingSet(_)));
    has_total && conditions.iter().any(|condition| !condition.any_column_refs())
}

/// An `=` would become one more key of this join, and so be true of two nulls.
fn matches_null_keys(plan: &LogicalPlan) -> bool {
    matches!(plan, LogicalPlan::Join(join) if join.null_equality == NullEquality::NullEqualsNull)
}

/// Gives DataFusion's rules, each with its exception, and with a checkpoint.
pub fn rules() -> Vec<Rule> {
    let with_exception = |rule: Rule| -> Rule {
        let is_exception = EXCEPTIONS.iter().find(|(name, _)| *name == rule.name()).map(|(_, test)| *test);
        Arc::new(WithException { rule, is_exception })
    };
    Optimizer::new().rules.into_iter().map(with_exception).collect()
}

#[derive(Debug)]
struct WithException {
    rule: Rule,
    is_exception: Option<Test>,
}

impl OptimizerRule for WithException {
    fn name(&self) -> &str {
        self.rule.name()
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        self.rule.apply_order()
    }

    fn rewrite(&self, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        check_running()?;
        if self.is_exception.is_some_and(|test| test(&plan)) {
            Ok(Transformed::no(plan))
        } else {
            self.rule.rewrite(plan, config)
        }
    }
}
