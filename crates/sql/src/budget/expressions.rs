//! Puts checkpoints into the expressions of a logical plan, where one operator could take much memory or time.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{DFSchema, Result, ScalarValue, exec_err, internal_err};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{
    Cast, ColumnarValue, Expr, ExprSchemable, LogicalPlan, Operator, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF,
    ScalarUDFImpl, Signature, TryCast, Volatility, lit,
};

use super::metering::{bytes_of_planning, check, check_row_bytes_within, check_running};
use super::sizes::{bytes_of_value, is_unbounded};
use super::windows;

/// Most functions make no more than this many times the bytes of their arguments. The module `functions` bounds the
/// others.
const FUNCTION_GROWTH: usize = 3;
/// These functions return one of their arguments, or a part of one, and so need no checkpoint.
const SELECTING: [&str; 8] =
    ["get_field", "coalesce", "nvl", "nvl2", "nullif", "substr", "arrow_cast", CHECKPOINT_NAME];
/// In a chain of `||`, each operand has a checkpoint, but only one intermediate result in this many. More checkpoints
/// would make the chain slow to plan.
const LINKS_PER_CHECKPOINT: usize = 8;
/// Once planning would hold more than this, only constants of up to [`SMALL_CONSTANT_BYTES`] are folded. The planner
/// copies and prints constants many times, with no checkpoint.
const MAX_PLANNING_BYTES: usize = 16 << 20;
const SMALL_CONSTANT_BYTES: usize = 64 << 10;
/// DataFusion compares each pair of values in a filter's `IN` list whenever it rebuilds the filter. It does not look
/// into a checkpoint, so a list with more values than this gets one.
const MAX_BARE_LIST_VALUES: usize = 500;
const CHECKPOINT_NAME: &str = "checkpoint";

/// The function `checkpoint(value, n)`. It returns `value`, once it has checked that there is room for `n` times its
/// size.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Checkpoint(Signature);

static CHECKPOINT: LazyLock<Arc<ScalarUDF>> =
    LazyLock::new(|| Arc::new(Checkpoint(Signature::any(2, Volatility::Immutable)).into()));

pub(super) fn checkpoint_function() -> Arc<ScalarUDF> {
    CHECKPOINT.clone()
}

impl ScalarUDFImpl for Checkpoint {
    fn name(&self) -> &str {
        CHECKPOINT_NAME
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        Ok(arguments[0].clone())
    }

    fn return_field_from_args(&self, arguments: ReturnFieldArgs) -> Result<FieldRef> {
        check_running()?;
        Ok(arguments.arg_fields[0].clone())
    }

    fn invoke_with_args(&self, mut call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let ColumnarValue::Scalar(ScalarValue::UInt64(Some(growth))) = call.args[1] else {
            return internal_err!("a checkpoint needs a constant");
        };
        let value = call.args.swap_remove(0);
        check_step(bytes_of_value(&value, call.number_rows).saturating_mul(growth as usize), call.number_rows)?;
        Ok(value)
    }
}

/// Fails unless there is room for a step that makes `bytes` in all from `rows` rows.
pub fn check_step(bytes: usize, rows: usize) -> Result<()> {
    let is_too_large_to_fold = bytes > SMALL_CONSTANT_BYTES
        && bytes_of_planning().is_some_and(|held| held.saturating_add(bytes) > MAX_PLANNING_BYTES);
    if is_too_large_to_fold {
        // After this error, the optimizer leaves the call to be made when the query runs.
        return exec_err!("a constant is too large to be worked out in advance");
    }
    if rows > 1 {
        check_row_bytes_within(bytes / rows, bytes)?;
    }
    check(bytes)
}

/// Counts the `||` at the end of a chain that have no checkpoint between them.
fn unchecked_links(expr: &Expr) -> usize {
    match expr {
        Expr::BinaryExpr(binary) if binary.op == Operator::StringConcat => 1 + unchecked_links(&binary.left),
        _ => 0,
    }
}

/// Replaces `value` with `checkpoint(value, growth)`.
fn add_checkpoint(value: &mut Expr, growth: usize) {
    *value = CHECKPOINT.call(vec![std::mem::take(value), lit(growth as u64)]);
}

/// Returns true if `expr` can make text or lists of any size, or is a subquery that returns such a value.
fn makes_unbounded_values(expr: &Expr, schema: &DFSchema) -> Result<bool> {
    let is_candidate = match expr {
        Expr::ScalarFunction(call) => !SELECTING.contains(&call.name()),
        Expr::BinaryExpr(binary) => binary.op == Operator::StringConcat,
        Expr::Cast(Cast { expr: value, field }) | Expr::TryCast(TryCast { expr: value, field }) => {
            field.data_type().is_string() && value.get_type(schema)?.is_nested()
        }
        other => matches!(other, Expr::ScalarSubquery(_)),
    };
    Ok(is_candidate && is_unbounded(&expr.get_type(schema)?))
}

/// Adds checkpoints to the arguments of an expression that makes text or lists, and to a subquery that returns one.
///
/// It must run before constants are folded, which calls the functions too. Constants get no checkpoint, since many
/// functions need them bare; [`super::estimate_batch_size`] allows for them.
pub fn checkpoint_arguments(mut expr: Expr, schema: &DFSchema) -> Result<Expr> {
    if !makes_unbounded_values(&expr, schema)? {
        return Ok(expr);
    }
    let is_chain = matches!(expr, Expr::BinaryExpr(_));
    let arguments = match &mut expr {
        Expr::ScalarFunction(call) => call.args.iter_mut().collect(),
        Expr::BinaryExpr(binary) => vec![&mut *binary.left, &mut *binary.right],
        Expr::Cast(Cast { expr: value, .. }) | Expr::TryCast(TryCast { expr: value, .. }) => vec![&mut **value],
        subquery => vec![subquery],
    };
    let mut unbounded = Vec::new();
    for (index, argument) in arguments.into_iter().enumerate() {
        let is_link = is_chain && index == 0 && (1..LINKS_PER_CHECKPOINT).contains(&unchecked_links(argument));
        let is_exempt = is_link || argument.as_literal().is_some();
        if !is_exempt && is_unbounded(&argument.get_type(schema)?) {
            unbounded.push(argument);
        }
    }
    // Each argument is checked alone, so it must allow for the others being as large.
    let growth = FUNCTION_GROWTH * unbounded.len();
    for argument in unbounded {
        add_checkpoint(argument, growth);
    }
    Ok(expr)
}

fn checkpoint_long_list(mut expr: Expr) -> Result<Transformed<Expr>> {
    let is_long_list = matches!(&expr, Expr::InList(among) if among.list.len() > MAX_BARE_LIST_VALUES);
    if is_long_list {
        add_checkpoint(&mut expr, 0);
    }
    Ok(Transformed::new_transformed(expr, is_long_list))
}

/// Adds checkpoints to the conditions of joins, to long `IN` lists and to window functions. It runs on the optimized
/// plan, since they would hide those from the optimizer.
pub fn add_checkpoints(plan: LogicalPlan) -> Result<LogicalPlan> {
    let add = |plan: LogicalPlan| match plan {
        LogicalPlan::Join(mut join) => {
            if let Some(filter) = &mut join.filter {
                add_checkpoint(filter, 0);
            }
            Ok(Transformed::yes(LogicalPlan::Join(join)))
        }
        LogicalPlan::Filter(_) => plan.map_expressions(|condition| condition.transform_up(checkpoint_long_list)),
        LogicalPlan::Window(_) => {
            let schema = merge_schema(&plan.inputs());
            let names = NamePreserver::new(&plan);
            plan.map_expressions(|expr| {
                let name = names.save(&expr);
                let checked = expr.transform_up(|expr| windows::with_checkpoints(expr, &schema))?;
                Ok(checked.update_data(|expr| name.restore(expr)))
            })
        }
        other => Ok(Transformed::no(other)),
    };
    plan.transform_up_with_subqueries(add).data()
}
