//! Estimates how far a query's expressions *expand* when the optimizer puts the expression of each column in its place.
//!
//! It does that to the conditions and sort keys that it pushes down towards the tables. A chain of `WITH` queries, each of
//! which names a column of the one before twice, then doubles them at each step. Their size is counted in *parts*:
//! columns, constants, operators and calls. The estimate errs on the high side, which costs a query only its pushdown.

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, Result, plan_err};
use datafusion::logical_expr::{Expr, LogicalPlan, Operator};
use foldhash::HashMap;

/// The most parts that one expression may expand to, counting each of its columns as one part.
const EXPANDED_PARTS: usize = 100_000;
/// The most levels that it may have with its columns written out.
const EXPANDED_DEPTH: usize = 300;
/// The most parts that all of a query's conditions may have. If they would have more only once they are pushed down, they
/// stay where they are.
const CONDITION_PARTS: usize = 200_000;
/// Sort keys, and the arguments of a total such as `max`, are pushed down only to skip rows. If they would expand to more
/// parts than this, they stay where they are.
const KEY_PARTS: usize = 20_000;

/// This is the size of an expanded expression.
#[derive(Clone, Copy)]
struct Expansion {
    parts: usize,
    depth: usize,
    /// It names a column in so many places, before those are written out.
    columns: usize,
}

const ONE_PART: Expansion = Expansion { parts: 1, depth: 1, columns: 1 };

/// This has the expansion of each column, by its name.
type Columns = HashMap<String, Expansion>;

fn expansion_of(column: &Column, columns: &Columns) -> Expansion {
    columns.get(&column.name).copied().unwrap_or(ONE_PART)
}

/// Tells whether the optimizer writes an expression's operands out twice.
fn is_doubling(expr: &Expr) -> bool {
    match expr {
        Expr::ScalarFunction(call) => ["coalesce", "nvl"].contains(&call.name()),
        other => matches!(other, Expr::Between(_) | Expr::SetComparison(_)),
    }
}

/// Gives the size of `expr` if each column in it had the size that `of_column` gives.
fn expand(expr: &Expr, of_column: &dyn Fn(&Column) -> Expansion) -> Result<Expansion> {
    if let Expr::Column(column) | Expr::OuterReferenceColumn(_, column) = expr {
        return Ok(Expansion { columns: 1, ..of_column(column) });
    }
    let (mut parts, mut depth, mut columns) = (0usize, 0, 0usize);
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
        depth: depth + usize::from(!matches!(expr, Expr::Alias(_))),
        columns: columns.saturating_mul(copies),
    })
}

/// This is what a condition on a plan's output would be pushed down through.
#[derive(Default)]
struct Below {
    columns: Columns,
    /// The condition may be copied so many times: to each branch of a union, and to each side of a join.
    branches: usize,
}

/// This is the size of some expressions that are pushed down, over all their copies.
#[derive(Default)]
struct Pushed {
    parts: usize,
    /// They name a column so many times.
    columns: usize,
}

impl Pushed {
    fn add(&mut self, expanded: Expansion, copies: usize) {
        self.parts = self.parts.saturating_add(expanded.parts.saturating_mul(copies));
        self.columns += expanded.columns * copies;
    }

    /// Gives the most parts that they can have if any of their columns may be replaced by one of `linked_parts`.
    fn most_parts(&self, linked_parts: usize) -> usize {
        self.parts.saturating_add(self.columns.saturating_mul(linked_parts.saturating_sub(1)))
    }
}

/// This has what is known of a query from the operators that have been visited.
#[derive(Default)]
pub struct Survey {
    /// The parts of all conditions where they are written, counting each of their columns as one part.
    written_condition_parts: usize,
    conditions: Pushed,
    keys: Pushed,
    /// The parts of the largest column that a join links to another. The optimizer may copy a condition from one to the other.
    linked_parts: usize,
}

/// Gives the columns that a condition says are equal to other columns, and by which the optimizer may join.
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

impl Survey {
    fn visit(&mut self, plan: &LogicalPlan) -> Result<Below> {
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
        let mut columns = Columns::default();
        for (field, expr) in plan.schema().fields().iter().zip(outputs) {
            let expansion = expand(expr, &|column| expansion_of(column, &below.columns))?;
            columns.insert(field.name().clone(), expansion);
        }
        Ok(Below { columns, branches: below.branches })
    }

    fn visit_inputs(&mut self, plan: &LogicalPlan) -> Result<Below> {
        let is_union = matches!(plan, LogicalPlan::Union(_));
        let mut all = Below::default();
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

    /// A subquery becomes a join, which links its output and the outer columns that it names.
    fn visit_subquery(&mut self, plan: &LogicalPlan, outer: &mut Below) -> Result<()> {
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

    fn visit_expression(&mut self, expr: &Expr, operator: &LogicalPlan, below: &Below) -> Result<()> {
        let written_parts = expand(expr, &|_| ONE_PART)?.parts;
        if written_parts > EXPANDED_PARTS {
            return plan_err!("an expression of the query expands to more than {EXPANDED_PARTS} parts; simplify it");
        }
        let expanded = expand(expr, &|column| expansion_of(column, &below.columns))?;
        // The optimizer also merges projections where that repeats nothing, so any expression may get this deep.
        if expanded.depth > EXPANDED_DEPTH {
            return plan_err!("an expression of the query expands to more than {EXPANDED_DEPTH} deep; simplify it");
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
            LogicalPlan::Aggregate(total) if total.group_expr.is_empty() => self.keys.add(expanded, below.branches),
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
        if self.written_condition_parts > CONDITION_PARTS {
            return plan_err!(
                "the query's conditions have more than {CONDITION_PARTS} parts, once each WITH query is written out \
                 where it is used; write a long list as IN (SELECT * FROM (VALUES (1), (2), ...))"
            );
        }
        Ok(())
    }

    /// Tells whether the conditions would expand too far to be pushed down.
    pub fn has_large_conditions(&self) -> bool {
        self.conditions.most_parts(self.linked_parts) > CONDITION_PARTS
    }

    /// Tells whether the sort keys, or the arguments of totals, would expand too far to be pushed down.
    pub fn has_large_keys(&self) -> bool {
        self.keys.most_parts(self.linked_parts) > KEY_PARTS
    }
}
