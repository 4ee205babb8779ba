//! Defines the types that a query can name, and casts doubles to decimals by the digits that the user sees.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{AsArray, Decimal128Array};
use datafusion::arrow::datatypes::{DataType, Decimal128Type, DecimalType, Field, FieldRef, Float64Type, TimeUnit};
use datafusion::common::{DFSchema, Result, ScalarValue, exec_datafusion_err, plan_err};
use datafusion::logical_expr::expr::ScalarFunction;
use datafusion::logical_expr::planner::TypePlanner;
use datafusion::logical_expr::{
    Cast, ColumnarValue, Expr, ExprSchemable, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, TryCast,
    Volatility, lit,
};
use datafusion::sql::sqlparser::ast::{self, TimezoneInfo};
use weirgate_formats::cells::Number;
use weirgate_table::json_rows::sql_type_name;

use super::decimals::rounded_quotient;
use super::operands::OnFailure;
use super::uuids;

/// Marks the type of a cast that asks for nanoseconds. DataFusion also gives them to a `TIMESTAMP` with no precision.
const NANOSECONDS_MARK: &str = "weirgate.nanoseconds";

/// Makes the names of types mean in a query what they mean in a table. For example, `FLOAT` and `REAL` are doubles.
#[derive(Debug)]
pub struct TableTypes;

impl TypePlanner for TableTypes {
    fn plan_type_field(&self, named: &ast::DataType) -> Result<Option<FieldRef>> {
        let field = match named {
            ast::DataType::Float(_) | ast::DataType::Real => Field::new("", DataType::Float64, true),
            ast::DataType::Uuid => uuids::field(),
            ast::DataType::Timestamp(Some(9), zone) => {
                let zone = matches!(zone, TimezoneInfo::Tz | TimezoneInfo::WithTimeZone).then(|| "UTC".into());
                let mark = HashMap::from([(NANOSECONDS_MARK.to_owned(), String::new())]);
                Field::new("", DataType::Timestamp(TimeUnit::Nanosecond, zone), true).with_metadata(mark)
            }
            _ => return Ok(None),
        };
        Ok(Some(Arc::new(field)))
    }
}

/// Returns true if the target of a cast was written as `TIMESTAMP(9)`.
pub fn asks_for_nanoseconds(target: &Field) -> bool {
    target.metadata().contains_key(NANOSECONDS_MARK)
}

/// The function `to_decimal(double, null)`. It returns a decimal of the null's type, from the shortest digits that read
/// back as the double. Arrow multiplies by a power of ten instead, which makes 8.03 into 8.029999999999999.
#[derive(Debug, PartialEq, Eq, Hash)]
struct ToDecimal {
    on_failure: OnFailure,
    signature: Signature,
}

fn to_decimal_function(on_failure: OnFailure) -> Arc<ScalarUDF> {
    Arc::new(ToDecimal { on_failure, signature: Signature::any(2, Volatility::Immutable) }.into())
}

static TO_DECIMAL: LazyLock<Arc<ScalarUDF>> = LazyLock::new(|| to_decimal_function(OnFailure::Error));
static TRY_TO_DECIMAL: LazyLock<Arc<ScalarUDF>> = LazyLock::new(|| to_decimal_function(OnFailure::Null));

pub fn functions() -> impl Iterator<Item = Arc<ScalarUDF>> {
    [TO_DECIMAL.clone(), TRY_TO_DECIMAL.clone()].into_iter()
}

/// Returns true if `call` is what [`make_exact`] puts in place of a `CAST`.
pub fn is_exact_cast(call: &ScalarFunction) -> bool {
    call.func == *TO_DECIMAL
}

/// Replaces a cast of a double to a decimal with a call of [`ToDecimal`].
pub fn make_exact(expr: Expr, schema: &DFSchema) -> Result<Expr> {
    let (function, value, target) = match &expr {
        Expr::Cast(Cast { expr, field }) => (&TO_DECIMAL, expr, field.data_type()),
        Expr::TryCast(TryCast { expr, field }) => (&TRY_TO_DECIMAL, expr, field.data_type()),
        _ => return Ok(expr),
    };
    if !matches!(target, DataType::Decimal128(_, 0..)) || value.get_type(schema)? != DataType::Float64 {
        return Ok(expr);
    }
    Ok(function.call(vec![Expr::clone(value), lit(ScalarValue::try_new_null(target)?)]))
}

/// Returns `value` in units of the last of `places`, or `None` if it is not finite or needs more than `digits` digits.
fn to_decimal(value: f64, digits: u8, places: i8) -> Option<i128> {
    let number = Number::parse(&format!("{value:e}"))?;
    let scaled = match u32::try_from(-(number.exponent + i32::from(places))) {
        Ok(dropped) => 10i128.checked_pow(dropped).map_or(Some(0), |unit| rounded_quotient(number.digits, 0, unit))?,
        Err(_) => number.scaled(places as u8)?,
    };
    Decimal128Type::is_valid_decimal_precision(scaled, digits).then_some(scaled)
}

impl ScalarUDFImpl for ToDecimal {
    fn name(&self) -> &str {
        match self.on_failure {
            OnFailure::Error => "to_decimal",
            OnFailure::Null => "try_to_decimal",
        }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        match arguments {
            [DataType::Float64, target @ DataType::Decimal128(_, 0..)] => Ok(target.clone()),
            _ => plan_err!("to make a decimal, write CAST(value AS DECIMAL(12,2))"),
        }
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let target = call.return_type();
        let DataType::Decimal128(digits, places) = *target else { return plan_err!("{target} is no decimal") };
        let convert = |value: Option<f64>| {
            let Some(value) = value else { return Ok(None) };
            let decimal = to_decimal(value, digits, places);
            if decimal.is_none() && self.on_failure == OnFailure::Error {
                return Err(exec_datafusion_err!("{value:e} does not fit {}", sql_type_name(target)));
            }
            Ok(decimal)
        };
        let doubles = call.args[0].to_array(call.number_rows)?;
        let decimals =
            doubles.as_primitive::<Float64Type>().iter().map(convert).collect::<Result<Decimal128Array>>()?;
        Ok(ColumnarValue::Array(Arc::new(decimals.with_data_type(target.clone()))))
    }
}

#[test]
fn a_double_becomes_the_decimal_that_it_prints_as() {
    let converted = [(8.03, 15), (1.005, 2), (-2.5, 0), (1e-300, 2), (1e20, 10), (1e30, 10), (f64::NAN, 0)]
        .map(|(value, places)| to_decimal(value, 38, places));
    let expected = [Some(8_030_000_000_000_000), Some(101), Some(-3), Some(0), Some(10i128.pow(30)), None, None];
    assert_eq!(converted, expected);
}
