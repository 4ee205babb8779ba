//! Estimates how far a query's expressions *expand* when the optimizer replaces each column with the expression that
//! computes it.
//!
//! The optimizer does that to the conditions and sort keys that it pushes down towards the tables. If each of a chain
//! of `WITH` queries names a column of the one before twice, their size then doubles at each link. Size is counted in
//! *parts*: columns, constants, operators and calls. The estimate errs on the high side, which costs a query only its
//! pushdown.

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, Result, plan_err};
use datafusion::logical_expr::{Expr, LogicalPlan, Operator};
use foldhash::HashMap;

/// The most parts that one expression may expand to, counting each of its columns as one part.
const MAX_EXPRESSION_PARTS: usize = 100_000;
/// The most levels that one expression may have once its columns are written out.
const MAX_EXPANDED_DEPTH: usize = 300;
/// The most parts that all of a query's conditions may have. If they would have more only once they are pushed down,
/// they stay where they are.
const MAX_CONDITION_PARTS: usize = 200_000;
/// Sort keys, and the arguments of an aggregate such as `max` with no `GROUP BY`, are pushed down only to skip rows. If
/// they would expand to more parts than this, they stay where they are.
const MAX_KEY_PARTS: usize = 20_000;

/// The size of an expression once its columns are written out.
#[derive(Clone, Copy)]
struct Expansion {
    parts: usize,
    depth: usize,
    /// The number of places in which the expression names a column, before those are written out.
    columns: usize,
}

const ONE_PART: Expansion = Expansion { parts: 1, depth: 1, columns: 1 };

/// The expansion of each computed column, by the column's name.
type ColumnExpansions = HashMap<String, Expansion>;

fn expansion_of(column: &Column, columns: &ColumnExpansions) -> Expansion {
    columns.get(&column.name).copied().unwrap_or(ONE_PART)
}

/// Returns true if the optimizer writes an expression's operands out twice.
fn is_doubling(expr: &Expr) -> bool {
    match expr {
        Expr::ScalarFunction(call) => ["coalesce", "nvl"].contains(&call.name()),
        other => matches!(other, Expr::Between(_) | Expr::SetComparison(_)),
    }
}

/// Returns the size that `expr` would have if each column in it had the size that `of_column` returns.
fn expand(expr: &Expr, of_column: &dyn Fn(&Column) -> Expansion) -> Result<Expansion> {
    if let Expr::Column(column) | Expr::OuterReferenceColumn(_, column) = expr {
        return Ok(Expansion { columns: 1, ..of_column(column) });
    }
    let mut parts = 0usize;
    let mut depth = 0;
    let mut columns = 0usize;
    expr.apply_children(|child| {
        let child = expand(child, of_column)?;
        parts = parts.saturating_add(child.parts);
        depth = child.depth.max(depth);
        columns = columns.saturating_add(child.columns);
        Ok(TreeNodeRecursion::Continue)
    })?;
    let copies = if is_doubling(expr) { 2 } else { 1 };
    Ok(Expansion {
        parts: parts.saturating_mul(copies).saturating_add(1),
        depth: if matches!(expr, Expr::Alias(_)) { depth } else { depth + 1 },
        columns: columns.saturating_mul(copies),
    })
}

/// Describes what a condition on a plan's output would be pushed down through.
#[derive(Default)]
struct PushdownPath {
    columns: ColumnExpansions,
    /// The number of copies that the condition may get: one for each branch of a union, and for each side of a join.
    branches: usize,
}

/// The size of some expressions that are pushed down, added up over all their copies.
#[derive(Default)]
struct PushedSize {
    parts: usize,
    /// The number of places in which the expressions name a column.
    columns: usize,
}

impl PushedSize {
    fn add(&mut self, expanded: Expansion, copies: usize) {
        self.parts = self.parts.saturating_add(expanded.parts.saturating_mul(copies));
        self.columns += expanded.columns * copies;
    }

    /// Returns the most parts that the expressions can have, if each of their columns may be replaced by an expression
    /// of `linked_parts`.
    fn most_parts(&self, linked_parts: usize) -> usize {
        self.parts.saturating_add(self.columns.saturating_mul(linked_parts.saturating_sub(1)))
    }
}

/// Adds up how far a query's conditions and sort keys would expand, while it visits the operators of the plan.
#[derive(Default)]
pub struct ExpansionSurvey {
    /// The parts of all conditions where they are written, counting each of their columns as one part.
    written_condition_parts: usize,
    conditions: PushedSize,
    keys: PushedSize,
    /// The parts of the largest column that a join links to another. The optimizer may copy a condition from one linked
    /// column to the other.
    linked_parts: usize,
}

/// Returns the columns that a condition says are equal to other columns, and by which the optimizer may join.
fn equated_columns(condition: &Expr) -> Result<Vec<&Column>> {
    let mut columns = Vec::new();
    condition.apply(|part| {
        let is_link = match part {
            Expr::BinaryExpr(binary) if matches!(binary.op, Operator::Eq | Operator::IsNotDistinctFrom) => {
                binary.left.any_column_refs() && binary.right.any_column_refs()
            }
            other => matches!(other, Expr::InSubquery(_)),
        };
        if is_link {
            columns.extend(part.column_refs());
        }
        Ok(if is_link { TreeNodeRecursion::Jump } else { TreeNodeRecursion::Continue })
    })?;
    Ok(columns)
}

impl ExpansionSurvey {
    /// Surveys `plan` and all that is below it. Returns what a condition on its output would be pushed down through.
    fn visit(&mut self, plan: &LogicalPlan) -> Result<PushdownPath> {
        let mut below = self.visit_inputs(plan)?;
        plan.apply_subqueries(|subquery| {
            self.visit_subquery(subquery, &mut below)?;
            Ok(TreeNodeRecursion::Continue)
        })?;
        plan.apply_expressions(|expr| {
            self.visit_expression(expr, plan, &below)?;
            Ok(TreeNodeRecursion::Continue)
        })?;
        let outputs = match plan {
            LogicalPlan::Projection(projection) => &projection.expr,
            LogicalPlan::Aggregate(aggregate) => &aggregate.group_expr,
            _ => return Ok(below),
        };
        let mut columns = ColumnExpansions::default();
        for (field, expr) in plan.schema().fields().iter().zip(outputs) {
            let expansion = expand(expr, &|column| expansion_of(column, &below.columns))?;
            columns.insert(field.name().clone(), expansion);
        }
        Ok(PushdownPath { columns, branches: below.branches })
    }

    /// Surveys the inputs of `plan`, and combines their columns. If two have one name, the larger size is kept.
    fn visit_inputs(&mut self, plan: &LogicalPlan) -> Result<PushdownPath> {
        let is_union = matches!(plan, LogicalPlan::Union(_));
        let mut all = PushdownPath::default();
        for input in plan.inputs() {
            let below = self.visit(input)?;
            // A union has its own name for the column at each position.
            let outer_fields = if is_union { plan.schema().fields() } else { input.schema().fields() };
            for (field, outer_field) in input.schema().fields().iter().zip(outer_fields) {
                let Some(&own) = below.columns.get(field.name()) else { continue };
                let known = all.columns.entry(outer_field.name().clone()).or_insert(own);
                *known = Expansion { parts: own.parts.max(known.parts), depth: own.depth.max(known.depth), ..own };
            }
            all.branches += below.branches;
        }
        all.branches = all.branches.max(1);
        Ok(all)
    }

    /// Surveys a subquery. It will become a join, which links its output and the outer columns that it names.
    fn visit_subquery(&mut self, plan: &LogicalPlan, outer: &mut PushdownPath) -> Result<()> {
        let inner = self.visit(plan)?;
        outer.branches += inner.branches;
        for output in inner.columns.values() {
            self.note_linked(*output);
        }
        let LogicalPlan::Subquery(subquery) = plan else { return Ok(()) };
        for reference in &subquery.outer_ref_columns {
            self.note_linked(expand(reference, &|column| expansion_of(column, &outer.columns))?);
        }
        Ok(())
    }

    /// Checks the size of one of `operator`'s expressions, and counts it if it may be pushed down.
    fn visit_expression(&mut self, expr: &Expr, operator: &LogicalPlan, below: &PushdownPath) -> Result<()> {
        let written_parts = expand(expr, &|_| ONE_PART)?.parts;
        if written_parts > MAX_EXPRESSION_PARTS {
            return plan_err!(
                "an expression of the query expands to more than {MAX_EXPRESSION_PARTS} parts; simplify it"
            );
        }
        let expanded = expand(expr, &|column| expansion_of(column, &below.columns))?;
        // The optimizer also merges projections where that repeats nothing, so any expression may get this deep.
        if expanded.depth > MAX_EXPANDED_DEPTH {
            return plan_err!("an expression of the query expands to more than {MAX_EXPANDED_DEPTH} deep; simplify it");
        }
        let linked = match operator {
            LogicalPlan::Filter(_) => equated_columns(expr)?,
            LogicalPlan::Join(_) => Vec::from_iter(expr.column_refs()),
            _ => Vec::new(),
        };
        for column in linked {
            self.note_linked(expansion_of(column, &below.columns));
        }
        match operator {
            LogicalPlan::Filter(_) | LogicalPlan::Join(_) => {
                self.written_condition_parts += written_parts;
                self.conditions.add(expanded, below.branches);
            }
            LogicalPlan::Sort(_) => self.keys.add(expanded, below.branches),
            LogicalPlan::Aggregate(aggregate) if aggregate.group_expr.is_empty() => {
                self.keys.add(expanded, below.branches)
            }
            _ => {}
        }
        Ok(())
    }

    fn note_linked(&mut self, column: Expansion) {
        self.linked_parts = column.parts.max(self.linked_parts);
    }

    /// Surveys a whole plan. It fails at the first expression that is too large or too deep by itself.
    pub fn of(plan: &LogicalPlan) -> Result<Self> {
        let mut survey = Self::default();
        survey.visit(plan)?;
        Ok(survey)
    }

    /// Fails if the conditions are too large even where they are written.
    pub fn check_condition_parts(&self) -> Result<()> {
        if self.written_condition_parts > MAX_CONDITION_PARTS {
            return plan_err!(
                "the query's conditions have more than {MAX_CONDITION_PARTS} parts, once each WITH query is written out \
                 where it is used; write a long list as IN (SELECT * FROM (VALUES (1), (2), ...))"
            );
        }
        Ok(())
    }

    /// Returns true if the conditions would expand too far to be pushed down.
    pub fn has_large_conditions(&self) -> bool {
        self.conditions.most_parts(self.linked_parts) > MAX_CONDITION_PARTS
    }

    /// Returns true if the sort keys, or the arguments of aggregates with no `GROUP BY`, would expand too far to be
    /// pushed down.
    pub fn has_large_keys(&self) -> bool {
        self.keys.most_parts(self.linked_parts) > MAX_KEY_PARTS
    }
}
