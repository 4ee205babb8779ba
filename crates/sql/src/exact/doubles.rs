//! Brings doubles to a *canonical* form, with only one zero and one NaN. Arrow sorts and matches doubles by their bits.
//! So -0.0 would differ from 0.0, and a NaN with a minus sign, which processors produce, would sort first.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::{DataType, Float64Type};
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprSchemable, LogicalPlan, ScalarUDF, SortExpr, Volatility, create_udf,
};

/// The function that returns the canonical form of each double. It copies an array only if a value may need to change.
static CANONICAL_DOUBLE: LazyLock<Arc<ScalarUDF>> = LazyLock::new(|| {
    let make_canonical = |arguments: &[ColumnarValue]| {
        let values = ColumnarValue::values_to_arrays(arguments)?.swap_remove(0);
        let doubles = values.as_primitive::<Float64Type>();
        let needs_change = |value: &f64| value.is_nan() | (value.to_bits() == (-0.0f64).to_bits());
        // A fold has no branch, so it is much quicker than `any`.
        if !doubles.values().iter().fold(false, |found, value| found | needs_change(value)) {
            return Ok(arguments[0].clone());
        }
        // Adding 0.0 turns -0.0 into 0.0, and changes no other number.
        let canonical = doubles.unary::<_, Float64Type>(|value| if value.is_nan() { f64::NAN } else { value + 0.0 });
        Ok(ColumnarValue::Array(Arc::new(canonical)))
    };
    let double = DataType::Float64;
    Arc::new(create_udf(
        "canonical_double",
        vec![double.clone()],
        double,
        Volatility::Immutable,
        Arc::new(make_canonical),
    ))
});

pub fn functions() -> impl Iterator<Item = Arc<ScalarUDF>> {
    std::iter::once(CANONICAL_DOUBLE.clone())
}

/// Returns an expression for the canonical form of a double.
pub fn canonical(double: Expr) -> Expr {
    CANONICAL_DOUBLE.call(vec![without_canonical(double)])
}

/// Returns true if `function` is the one that [`canonical`] calls.
pub fn is_canonical_function(function: &ScalarUDF) -> bool {
    *function == **CANONICAL_DOUBLE
}

/// Undoes [`canonical`], which only the last step of a calculation needs.
pub fn without_canonical(expr: Expr) -> Expr {
    match expr {
        Expr::ScalarFunction(mut call) if is_canonical_function(&call.func) => call.args.swap_remove(0),
        other => other,
    }
}

/// Wraps each of `keys` that is a double in [`canonical`].
fn make_canonical<'a>(keys: impl IntoIterator<Item = &'a mut Expr>, schema: &DFSchema) -> Result<()> {
    for key in keys {
        if key.get_type(schema)? == DataType::Float64 {
            *key = canonical(std::mem::take(key));
        }
    }
    Ok(())
}

/// Makes all keys of an order canonical but the last. Two zeros must tie in the earlier keys, so that the next key
/// decides. In the last key they may come either way round, so it is left bare, which is quicker.
fn make_ties_canonical(order: &mut [SortExpr], schema: &DFSchema) -> Result<()> {
    make_canonical(order.iter_mut().rev().skip(1).map(|key| &mut key.expr), schema)
}

/// Makes canonical the doubles that an expression sorts or matches. DataFusion's comparisons and groups do so
/// themselves.
pub fn make_keys_canonical(expr: &mut Expr, schema: &DFSchema) -> Result<()> {
    match expr {
        Expr::ScalarFunction(call) if call.name() == "nullif" => make_canonical(&mut call.args, schema),
        Expr::Case(case) if case.expr.is_some() => {
            let tests = case.when_then_expr.iter_mut().map(|(test, _)| test).chain(&mut case.expr);
            make_canonical(tests.map(|test| &mut **test), schema)
        }
        // With `DISTINCT`, the keys of the order must equal the arguments, so all of both are made canonical.
        Expr::AggregateFunction(call) if call.params.distinct => {
            let order = call.params.order_by.iter_mut().map(|key| &mut key.expr);
            make_canonical(order.chain(&mut call.params.args), schema)
        }
        Expr::AggregateFunction(call) => make_ties_canonical(&mut call.params.order_by, schema),
        Expr::WindowFunction(window) => {
            if window.params.distinct {
                make_canonical(&mut window.params.args, schema)?;
            }
            let order = window.params.order_by.iter_mut().map(|key| &mut key.expr);
            make_canonical(order.chain(&mut window.params.partition_by), schema)
        }
        _ => Ok(()),
    }
}

pub fn make_sort_keys_canonical(plan: &mut LogicalPlan, schema: &DFSchema) -> Result<()> {
    match plan {
        LogicalPlan::Sort(sort) => make_ties_canonical(&mut sort.expr, schema),
        _ => Ok(()),
    }
}
