//! Gives each double one form, which is called canonical. Arrow sorts and matches doubles by their bits, so -0.0 would differ from 0.0, and a NaN
//! with a minus sign, which processors make, would come first.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::{DataType, Float64Type};
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprSchemable, LogicalPlan, ScalarUDF, SortExpr, Volatility, create_udf,
};

static CANONICAL_DOUBLE: LazyLock<Arc<ScalarUDF>> = LazyLock::new(|| {
    let make_canonical = |arguments: &[ColumnarValue]| {
        let values = ColumnarValue::values_to_arrays(arguments)?.swap_remove(0);
        let doubles = values.as_primitive::<Float64Type>();
        let is_odd = |value: &f64| value.is_nan() | (value.to_bits() == (-0.0f64).to_bits());
        // A fold has no branch, so it is much quicker than `any`.
        if !doubles.values().iter().fold(false, |found, value| found | is_odd(value)) {
            return Ok(arguments[0].clone());
        }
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

/// Gives an expression for the canonical form of a double.
pub fn canonical(double: Expr) -> Expr {
    CANONICAL_DOUBLE.call(vec![as_calculated(double)])
}

pub fn is_canonical_form(function: &ScalarUDF) -> bool {
    *function == **CANONICAL_DOUBLE
}

/// Undoes [`canonical`], which only the last step of a calculation needs.
pub fn as_calculated(expr: Expr) -> Expr {
    match expr {
        Expr::ScalarFunction(mut call) if is_canonical_form(&call.func) => call.args.swap_remove(0),
        other => other,
    }
}

fn make_canonical<'a>(keys: impl IntoIterator<Item = &'a mut Expr>, schema: &DFSchema) -> Result<()> {
    for key in keys {
        if key.get_type(schema)? == DataType::Float64 {
            *key = canonical(std::mem::take(key));
        }
    }
    Ok(())
}

/// Zeros that differ in the last key of an order may come either way round, so that key is left bare, which is
/// quicker.
fn make_ties_canonical(order: &mut [SortExpr], schema: &DFSchema) -> Result<()> {
    make_canonical(order.iter_mut().rev().skip(1).map(|key| &mut key.expr), schema)
}

/// Makes canonical the doubles that an expression sorts or matches. DataFusion's comparisons and groups do so themselves.
pub fn make_keys_canonical(expr: &mut Expr, schema: &DFSchema) -> Result<()> {
    match expr {
        Expr::ScalarFunction(call) if call.name() == "nullif" => make_canonical(&mut call.args, schema),
        Expr::Case(case) if case.expr.is_some() => {
            let tests = case.when_then_expr.iter_mut().map(|(test, _)| test).chain(&mut case.expr);
            make_canonical(tests.map(|test| &mut **test), schema)
        }
        // With `DISTINCT`, an order must be of the very arguments.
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
