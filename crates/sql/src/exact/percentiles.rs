//! Replaces `percentile_cont` with an exact one. DataFusion's cuts the position between two values off at six digits,
//! and so makes 9.1 into 9.099999.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{ArrayRef, AsArray, Float64Array};
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Float64Type};
use datafusion::common::utils::SingleRowListArrayBuilder;
use datafusion::common::{DFSchema, Result, ScalarValue, plan_err};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::format_state_name;
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, Expr, ExprSchemable, Signature, Volatility, lit,
};
use datafusion::physical_expr::expressions::Literal;

use super::doubles;
use super::sums::aggregate_in;
use crate::budget::check_running;

/// The aggregate `exact_percentile(value, fraction, is_descending)`. Its second and third arguments are constants.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Percentile(Signature);

static PERCENTILE: LazyLock<Arc<AggregateUDF>> =
    LazyLock::new(|| Arc::new(Percentile(Signature::any(3, Volatility::Immutable)).into()));

pub fn function() -> Arc<AggregateUDF> {
    PERCENTILE.clone()
}

/// Replaces `percentile_cont`, as an aggregate or as a window function.
pub fn make_exact(mut expr: Expr, schema: &DFSchema) -> Result<Expr> {
    let mut is_descending = false;
    if let Expr::AggregateFunction(call) = &mut expr
        && call.func.name() == "percentile_cont"
    {
        is_descending = call.params.order_by.iter().any(|key| !key.asc);
        call.params.order_by.clear();
    }
    if let Some((function, arguments)) = aggregate_in(&mut expr)
        && function.name() == "percentile_cont"
        && let Some(value) = arguments.first_mut()
    {
        *value = doubles::canonical(std::mem::take(value).cast_to(&DataType::Float64, schema)?);
        *function = PERCENTILE.clone();
        arguments.push(lit(is_descending));
    }
    Ok(expr)
}

impl AggregateUDFImpl for Percentile {
    fn name(&self) -> &str {
        "exact_percentile"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        match arguments[0] {
            DataType::Float64 => Ok(DataType::Float64),
            _ => plan_err!("{} is not for queries; use percentile_cont", self.name()),
        }
    }

    fn state_fields(&self, arguments: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        let values = DataType::new_list(DataType::Float64, true);
        Ok(vec![Arc::new(Field::new(format_state_name(arguments.name, "values"), values, true))])
    }

    fn accumulator(&self, arguments: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        let constant = |at: usize| arguments.exprs[at].downcast_ref::<Literal>().map(Literal::value);
        let Some(Ok(ScalarValue::Float64(Some(fraction @ 0.0..=1.0)))) =
            constant(1).map(|fraction| fraction.cast_to(&DataType::Float64))
        else {
            return plan_err!("percentile_cont takes a constant from 0 to 1, such as 0.95");
        };
        let is_descending = constant(2) == Some(&ScalarValue::from(true));
        Ok(Box::new(PercentileAccumulator {
            values: Vec::new(),
            fraction,
            is_descending,
            is_distinct: arguments.is_distinct,
        }))
    }
}

/// Keeps all the values of one group, or of a window's frame, in no order.
#[derive(Debug)]
struct PercentileAccumulator {
    values: Vec<f64>,
    fraction: f64,
    is_descending: bool,
    is_distinct: bool,
}

/// Returns the value that lies at `fraction` of the way through the sorted values, or `None` if there are no values. It
/// reorders `values`.
fn interpolate(values: &mut [f64], fraction: f64, is_descending: bool) -> Option<f64> {
    let order = |one: &f64, other: &f64| if is_descending { other.total_cmp(one) } else { one.total_cmp(other) };
    let position = fraction * values.len().checked_sub(1)? as f64;
    let (_, &mut before, rest) = values.select_nth_unstable_by(position as usize, order);
    let weight = position.fract();
    match rest.iter().copied().min_by(order) {
        Some(after) if weight > 0.0 && after != before => Some(before * (1.0 - weight) + after * weight),
        _ => Some(before),
    }
}

impl Accumulator for PercentileAccumulator {
    fn update_batch(&mut self, columns: &[ArrayRef]) -> Result<()> {
        self.values.extend(columns[0].as_primitive::<Float64Type>().iter().flatten());
        Ok(())
    }

    fn retract_batch(&mut self, columns: &[ArrayRef]) -> Result<()> {
        for leaving in columns[0].as_primitive::<Float64Type>().iter().flatten() {
            check_running()?;
            if let Some(at) = self.values.iter().position(|value| value.total_cmp(&leaving).is_eq()) {
                self.values.swap_remove(at);
            }
        }
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        for values in states[0].as_list::<i32>().iter().flatten() {
            self.update_batch(&[values])?;
        }
        Ok(())
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let values = Arc::new(Float64Array::from(std::mem::take(&mut self.values)));
        Ok(vec![SingleRowListArrayBuilder::new(values).build_list_scalar()])
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        if !self.is_distinct {
            return Ok(interpolate(&mut self.values, self.fraction, self.is_descending).into());
        }
        let mut distinct = self.values.clone();
        distinct.sort_unstable_by(f64::total_cmp);
        distinct.dedup_by_key(|value| value.to_bits());
        Ok(interpolate(&mut distinct, self.fraction, self.is_descending).into())
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.values.capacity() * size_of::<f64>()
    }
}
