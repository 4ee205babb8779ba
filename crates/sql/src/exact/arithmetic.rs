//! Replaces arithmetic with functions that return the true value or an error, where DataFusion's operators would wrap
//! or cut digits off.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{ArrayRef, AsArray, Datum, Decimal128Array, Int64Array};
use datafusion::arrow::compute::kernels::numeric;
use datafusion::arrow::compute::try_binary;
use datafusion::arrow::datatypes::{DECIMAL128_MAX_PRECISION, DataType, Decimal128Type, DecimalType, Int64Type};
use datafusion::arrow::error::ArrowError;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DFSchema, DataFusionError, Result, ScalarValue, exec_datafusion_err, plan_err};
use datafusion::logical_expr::binary::BinaryTypeCoercer;
use datafusion::logical_expr::{
    BinaryExpr, ColumnarValue, Expr, ExprSchemable, Operator, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    Volatility, lit,
};
use datafusion::physical_expr_common::datum::apply;
use weirgate_table::json_rows::sql_type_name;

use super::decimals::{decimal, rounded_quotient};
use super::doubles;
use super::operands::{Operand, has_part};
use crate::budget::check_running;

/// A quotient of decimals has this many places, or fewer if its whole part needs the digits.
const QUOTIENT_PLACES: i8 = 16;
const MIN_QUOTIENT_PLACES: i8 = 6;
/// A product of literals that would have more places than this is a double, since few digits would be left before the
/// point.
const MAX_LITERAL_PRODUCT_PLACES: i8 = 20;
/// A decimal of this many digits holds any integer.
const INTEGER_DIGITS: u8 = 20;
/// These functions return a double, which may be NaN, whatever numbers they are given.
const APPROXIMATE: [&str; 25] = [
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "cos", "cosh", "cot", "degrees", "exp", "ln",
    "log", "log10", "log2", "power", "radians", "sin", "sinh", "sqrt", "tan", "tanh", "signum",
];
pub const CHECKED_DIVIDE: &str = "checked_divide";
const OPERATORS: [(Operator, &str); 6] = [
    (Operator::Plus, "checked_add"),
    (Operator::Minus, "checked_subtract"),
    (Operator::Multiply, "checked_multiply"),
    (Operator::Divide, CHECKED_DIVIDE),
    (Operator::BitwiseShiftLeft, "checked_shift_left"),
    (Operator::BitwiseShiftRight, "checked_shift_right"),
];

/// Each of [`OPERATORS`], with the function that takes its place.
static CHECKED: LazyLock<Vec<(Operator, Arc<ScalarUDF>)>> = LazyLock::new(|| {
    let signature = Signature::variadic_any(Volatility::Immutable);
    let function = |operator, name| Arc::new(CheckedOperator { operator, name, signature: signature.clone() }.into());
    OPERATORS.into_iter().map(|(operator, name)| (operator, function(operator, name))).collect()
});

pub fn functions() -> impl Iterator<Item = Arc<ScalarUDF>> {
    CHECKED.iter().map(|(_, function)| function.clone())
}

/// Returns the error for a value, described by `what`, that does not fit the type `kind`.
pub fn overflow(what: &str, kind: &DataType) -> DataFusionError {
    let advice = match kind {
        DataType::Int64 => "cast a value to DECIMAL(38,0) first",
        _ => "round a value to fewer places, or cast it to DOUBLE",
    };
    exec_datafusion_err!("{what} does not fit {}; {advice}", sql_type_name(kind))
}

/// Returns the type of a quotient that can have `whole_digits` before the point. It keeps at least the `places` of its
/// dividend.
pub fn quotient_type(whole_digits: i8, places: i8) -> DataType {
    let room = DECIMAL128_MAX_PRECISION as i8 - whole_digits;
    let places = room.clamp(MIN_QUOTIENT_PLACES, QUOTIENT_PLACES).max(places);
    DataType::Decimal128((whole_digits + places).min(DECIMAL128_MAX_PRECISION as i8) as u8, places)
}

/// Says whether an expression takes part in arithmetic on decimals that come from columns or casts, such as money. That
/// arithmetic must stay exact. A literal such as `2.0` does not count as such a decimal.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum DecimalContext {
    /// The expression has nothing to do with such decimals, like `n / 2.0` alone.
    #[default]
    Unrelated,
    /// The expression is inside arithmetic that has such decimals, like `n / 2.0` in `price * (1 - n / 2.0)`.
    InDecimalArithmetic,
    /// The expression is itself arithmetic that has such decimals.
    DecimalArithmetic,
}

impl DecimalContext {
    /// Returns the context of `expr`, given the context `outer` of the expression around it.
    pub fn of(expr: &Expr, outer: Self, schema: &DFSchema) -> Result<Self> {
        use Expr::{Cast, Column, OuterReferenceColumn, ScalarSubquery, TryCast};
        let is_decimal_input = |part: &Expr| match part {
            Column(_) | OuterReferenceColumn(..) | ScalarSubquery(_) | Cast(_) | TryCast(_) => {
                Ok(has_part(&part.get_type(schema)?, DataType::is_decimal))
            }
            _ => Ok(false),
        };
        let is_arithmetic = matches!(expr, Expr::BinaryExpr(binary) if binary.op.is_numerical_operators());
        if is_arithmetic && expr.exists(is_decimal_input)? {
            return Ok(Self::DecimalArithmetic);
        }
        Ok(match outer {
            Self::Unrelated => Self::Unrelated,
            Self::InDecimalArithmetic | Self::DecimalArithmetic => Self::InDecimalArithmetic,
        })
    }
}

fn places_of(kind: &DataType) -> i8 {
    match kind {
        DataType::Decimal128(_, places) => *places,
        _ => 0,
    }
}

/// Returns one divided by a constant, if that has only a few places, as it has for 100 or 2.5.
fn exact_reciprocal(constant: &ScalarValue) -> Option<ScalarValue> {
    let (digits, places) = match *constant {
        ScalarValue::Int64(Some(whole)) => (i128::from(whole), 0),
        ScalarValue::Decimal128(Some(digits), _, places) => (digits, places),
        _ => return None,
    };
    let scaled_one = 10i128.checked_pow(u32::try_from(places + MIN_QUOTIENT_PLACES).ok()?)?;
    let is_exact = scaled_one.checked_rem(digits)? == 0;
    if !is_exact {
        return None;
    }
    decimal(&format!("{}e-{MIN_QUOTIENT_PLACES}", scaled_one / digits))
}

fn widen_integer(operand: &mut Operand<'_>) -> Result<()> {
    if operand.kind.is_integer() { operand.cast(&DataType::Int64) } else { Ok(()) }
}

/// Refuses a bitwise operator on a decimal or a double. DataFusion would cut the fraction off, and so make `1.05 ^ 2`
/// into 3.
fn refuse_fractions_as_bits(BinaryExpr { left, op, right }: &BinaryExpr, schema: &DFSchema) -> Result<()> {
    use Operator::{BitwiseAnd, BitwiseOr, BitwiseShiftLeft, BitwiseShiftRight, BitwiseXor};
    if !matches!(op, BitwiseAnd | BitwiseOr | BitwiseXor | BitwiseShiftLeft | BitwiseShiftRight) {
        return Ok(());
    }
    if [left.get_type(schema)?, right.get_type(schema)?].iter().any(|kind| kind.is_decimal() || kind.is_floating()) {
        return plan_err!("^, &, |, << and >> work on the bits of integers; for a power, write power(x, 2)");
    }
    Ok(())
}

/// Returns true for the operators whose operands and results this module looks after.
fn is_arithmetic_operator(operator: Operator) -> bool {
    operator == Operator::Modulo || checked_function(operator).is_some()
}

/// Does the work of [`choose_types`] for a binary operator. Where a division of decimals can stay exact as a
/// multiplication, as `price / 100` can, it is rewritten as one.
fn choose_operand_types(binary: &mut BinaryExpr, schema: &DFSchema, context: DecimalContext) -> Result<()> {
    let BinaryExpr { left, op, right } = binary;
    let reciprocal = if *op == Operator::Divide { right.as_literal().and_then(exact_reciprocal) } else { None };
    let mut both = [Operand::new(left, schema)?, Operand::new(right, schema)?];
    if both.iter().any(|operand| operand.kind.is_temporal()) {
        return Ok(());
    }
    for operand in &mut both {
        widen_integer(operand)?;
    }
    let has_decimal = both.iter().any(|operand| operand.kind.is_decimal());
    let places: i8 = both.iter().map(|operand| places_of(&operand.kind)).sum();
    let is_long_product = *op == Operator::Multiply && places > MAX_LITERAL_PRODUCT_PLACES;
    let is_approximate = *op == Operator::Divide || is_long_product;
    let dividend_has_few_places = matches!(both[0].kind, DataType::Int64 | DataType::Decimal128(_, ..=QUOTIENT_PLACES));
    let can_stay_exact = has_decimal && dividend_has_few_places && context != DecimalContext::Unrelated;
    if can_stay_exact && let Some(factor) = reciprocal {
        *op = Operator::Multiply;
        **right = lit(factor);
    } else if has_decimal && is_approximate && context != DecimalContext::DecimalArithmetic {
        for operand in &mut both {
            operand.cast(&DataType::Float64)?;
        }
    }
    Ok(())
}

/// Casts the operands of arithmetic: integers to `BIGINT`, and decimals to doubles where the result cannot be exact.
pub fn choose_types(expr: &mut Expr, schema: &DFSchema, context: DecimalContext) -> Result<()> {
    if let Expr::BinaryExpr(binary) = expr {
        refuse_fractions_as_bits(binary, schema)?;
    }
    match expr {
        Expr::Negative(value) => widen_integer(&mut Operand::new(value, schema)?),
        Expr::BinaryExpr(binary) if is_arithmetic_operator(binary.op) => choose_operand_types(binary, schema, context),
        Expr::ScalarFunction(call) if APPROXIMATE.contains(&call.name()) => {
            for argument in &mut call.args {
                let mut operand = Operand::new(argument, schema)?;
                if operand.kind.is_numeric() {
                    operand.cast(&DataType::Float64)?;
                }
            }
            Ok(())
        }
        Expr::ScalarFunction(call) if ["floor", "ceil", "trunc"].contains(&call.name()) && !call.args.is_empty() => {
            // DataFusion would pass an integer through a double.
            let has_places = call.args.len() > 1;
            let mut value = Operand::new(&mut call.args[0], schema)?;
            if !value.kind.is_integer() {
                return Ok(());
            }
            if has_places {
                value.cast(&DataType::Decimal128(INTEGER_DIGITS, 0))?;
            } else {
                // An integer is already whole, so it takes the place of the call.
                *expr = call.args.swap_remove(0);
            }
            Ok(())
        }
        _ => Ok(()),
    }
}

/// Returns the function that takes the place of `operator`, if there is one.
fn checked_function(operator: Operator) -> Option<&'static ScalarUDF> {
    CHECKED.iter().find(|(known, _)| *known == operator).map(|(_, function)| &**function)
}

/// Returns the arguments of `left` if it is already a checked call of the same operator, and otherwise `left` alone. So
/// a chain such as `a + b + c` becomes one call. Planning time grows with the cube of the depth of nested calls.
fn operands_so_far(left: Expr, operator: Operator) -> Vec<Expr> {
    match left {
        Expr::ScalarFunction(call)
            if kernel_of(operator).is_some() && checked_function(operator) == Some(&*call.func) =>
        {
            call.args
        }
        other => vec![other],
    }
}

/// Replaces an operator, whose operands have their final types, with a function that checks it.
pub fn make_checked(expr: Expr, schema: &DFSchema) -> Result<Expr> {
    let is_arithmetic = match &expr {
        Expr::BinaryExpr(binary) => is_arithmetic_operator(binary.op),
        Expr::ScalarFunction(call) => APPROXIMATE.contains(&call.name()),
        other => matches!(other, Expr::Negative(_)),
    };
    if !is_arithmetic {
        return Ok(expr);
    }
    Ok(match (expr.get_type(schema)?, expr) {
        (DataType::Float64, Expr::BinaryExpr(BinaryExpr { left, op, right })) => {
            let [left, right] = [left, right].map(|operand| Box::new(doubles::without_canonical(*operand)));
            doubles::canonical(Expr::BinaryExpr(BinaryExpr::new(left, op, right)))
        }
        (DataType::Float64, expr) => doubles::canonical(expr),
        (DataType::Int64, Expr::Negative(value)) => make_checked(lit(0i64) - *value, schema)?,
        (kind, Expr::BinaryExpr(BinaryExpr { left, op, right })) => {
            // A division of integers has DataFusion's own check.
            let needs_check = match kind {
                DataType::Int64 => op != Operator::Divide && left.get_type(schema)? == kind,
                DataType::Decimal128(..) => true,
                DataType::Decimal256(..) => return plan_err!("arithmetic takes decimals of up to 38 digits"),
                _ => false,
            };
            match checked_function(op) {
                Some(function) if needs_check => {
                    function.call(operands_so_far(*left, op).into_iter().chain([*right]).collect())
                }
                _ => Expr::BinaryExpr(BinaryExpr::new(left, op, right)),
            }
        }
        (_, expr) => expr,
    })
}

/// An operator on integers or on decimals, as a function that fails on overflow. One that has a [`Kernel`] takes any
/// number of arguments, and combines them from left to right.
#[derive(Debug, PartialEq, Eq, Hash)]
struct CheckedOperator {
    operator: Operator,
    name: &'static str,
    signature: Signature,
}

fn too_large() -> ArrowError {
    ArrowError::ArithmeticOverflow(String::new())
}

fn divide(dividends: &Decimal128Array, divisors: &Decimal128Array, kind: &DataType) -> Result<ArrayRef, ArrowError> {
    let shift = (places_of(kind) - dividends.scale() + divisors.scale()) as u32;
    let quotients: Decimal128Array = try_binary(dividends, divisors, |dividend, divisor| match divisor {
        0 => Err(ArrowError::DivideByZero),
        _ => rounded_quotient(dividend, shift, divisor).ok_or_else(too_large),
    })?;
    Ok(Arc::new(quotients.with_data_type(kind.clone())))
}

fn shift(values: &Int64Array, counts: &Int64Array, operator: Operator) -> Result<ArrayRef, ArrowError> {
    let shifted: Int64Array = try_binary(values, counts, |value, count| {
        let count = u32::try_from(count).map_err(|_| ArrowError::ComputeError("a shift cannot be negative".into()))?;
        match operator {
            Operator::BitwiseShiftRight => Ok(value >> count.min(i64::BITS - 1)),
            _ => i64::try_from(i128::from(value) << count.min(i64::BITS)).map_err(|_| too_large()),
        }
    })?;
    Ok(Arc::new(shifted))
}

/// One of Arrow's own functions for an operator, which fails on overflow.
type Kernel = fn(&dyn Datum, &dyn Datum) -> Result<ArrayRef, ArrowError>;

fn kernel_of(operator: Operator) -> Option<Kernel> {
    match operator {
        Operator::Plus => Some(numeric::add),
        Operator::Minus => Some(numeric::sub),
        Operator::Multiply => Some(numeric::mul),
        _ => None,
    }
}

impl CheckedOperator {
    fn compute(&self, left: ColumnarValue, right: &ColumnarValue, kind: &DataType) -> Result<ColumnarValue> {
        if let Some(kernel) = kernel_of(self.operator) {
            return apply(&left, right, kernel);
        }
        let arrays = ColumnarValue::values_to_arrays(&[left, right.clone()])?;
        Ok(ColumnarValue::Array(match self.operator {
            Operator::Divide => divide(arrays[0].as_primitive(), arrays[1].as_primitive(), kind)?,
            operator => shift(arrays[0].as_primitive::<Int64Type>(), arrays[1].as_primitive(), operator)?,
        }))
    }

    fn result_type(&self, left: DataType, right: &DataType) -> Result<DataType> {
        match (self.operator, &left, right) {
            (Operator::Divide, DataType::Decimal128(digits, places), DataType::Decimal128(_, divisor_places)) => {
                Ok(quotient_type(*digits as i8 - places + divisor_places, *places))
            }
            (operator, DataType::Decimal128(..), DataType::Decimal128(..)) if kernel_of(operator).is_some() => {
                BinaryTypeCoercer::new(&left, &operator, right).get_result_type()
            }
            (operator, DataType::Int64, DataType::Int64) if operator != Operator::Divide => Ok(DataType::Int64),
            _ => plan_err!("{} takes two integers or two decimals", self.operator),
        }
    }
}

/// Returns true if a decimal result has more than 38 digits. Arrow checks a decimal only against 128 bits, which hold a
/// little more than that.
fn exceeds_its_digits(result: &ColumnarValue) -> Result<bool> {
    if !matches!(result.data_type(), DataType::Decimal128(DECIMAL128_MAX_PRECISION, _)) {
        return Ok(false);
    }
    let values = ColumnarValue::values_to_arrays(std::slice::from_ref(result))?;
    let mut values = values[0].as_primitive::<Decimal128Type>().iter().flatten();
    Ok(values.any(|value| !Decimal128Type::is_valid_decimal_precision(value, DECIMAL128_MAX_PRECISION)))
}

impl ScalarUDFImpl for CheckedOperator {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn is_strict(&self) -> bool {
        true
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        check_running()?;
        match arguments {
            [first, rest @ ..] if rest.len() == 1 || kernel_of(self.operator).is_some() => {
                rest.iter().try_fold(first.clone(), |left, right| self.result_type(left, right))
            }
            _ => plan_err!("{} takes two values", self.operator),
        }
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let overflow = || overflow(&format!("a result of {}", self.operator), call.return_type());
        let step = |left, right| match self.compute(left, right, call.return_type()) {
            Err(DataFusionError::ArrowError(error, _)) if matches!(*error, ArrowError::ArithmeticOverflow(_)) => {
                Err(overflow())
            }
            Ok(result) if exceeds_its_digits(&result)? => Err(overflow()),
            other => other,
        };
        call.args[1..].iter().try_fold(call.args[0].clone(), step)
    }
}

#[test]
fn a_quotient_is_rounded_half_away_from_zero() {
    let cases = [(1, 2), (-1, 2), (1, -2), (-1, -2), (1, 3), (2, 3), (-2, 3), (0, -2)];
    let quotients = cases.map(|(dividend, divisor)| rounded_quotient(dividend, 0, divisor));
    assert_eq!(quotients, [1, -1, -1, 1, 0, 1, -1, 0].map(Some));
    assert_eq!([rounded_quotient(2, 4, 3), rounded_quotient(i128::MAX, 1, 1)], [Some(6667), None]);
}
