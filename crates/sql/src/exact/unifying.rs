//! Brings values that are compared, or that share a column, to a type that holds them all.
//!
//! DataFusion would make a double and a decimal both `DECIMAL(30,15)`, and a date and a timestamp both nanoseconds,
//! which end in the year 2262.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DECIMAL128_MAX_PRECISION, DECIMAL256_MAX_PRECISION, DataType};
use datafusion::common::{DFSchema, Result, ScalarValue, plan_err};
use datafusion::logical_expr::expr::{InSubquery, SetComparison};
use datafusion::logical_expr::type_coercion::binary::type_union_coercion;
use datafusion::logical_expr::{
    Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, Operator, Projection, SortExpr, Subquery, Values, lit,
};
use weirgate_table::json_rows::sql_type_name;

use super::decimals::decimal;
use super::operands::{Operand, Purpose};
use super::{bytes, intervals, times, uuids};

/// These functions return one of their arguments, or a list of them.
const CHOOSING: [&str; 8] = ["coalesce", "nvl", "nvl2", "nullif", "greatest", "least", "nanvl", "make_array"];
/// The type that DataFusion takes for a double when it meets a decimal has at least this many places.
const PLACES_OF_A_DOUBLE: i8 = 15;
/// The type that DataFusion takes for such a double has at least this many digits in all.
const DIGITS_OF_A_DOUBLE: u8 = 30;
/// The most digits that an integer can have.
const INTEGER_DIGITS: i8 = 20;

/// Returns the type of a list's items, at any depth, or the type itself.
fn item_type(kind: &DataType) -> &DataType {
    match kind {
        DataType::List(item) => item_type(item.data_type()),
        other => other,
    }
}

fn with_items_as_doubles(kind: &DataType) -> DataType {
    match kind {
        DataType::List(item) => DataType::new_list(with_items_as_doubles(item.data_type()), true),
        _ => DataType::Float64,
    }
}

/// The most digits that an exact number can have.
struct Digits {
    /// The digits before the point.
    whole: i8,
    /// The digits after the point.
    places: i8,
}

/// Returns `None` unless `kind` is an integer or a decimal of up to 38 digits.
fn digits(kind: &DataType) -> Option<Digits> {
    match kind {
        DataType::Decimal128(precision, scale) => Some(Digits { whole: *precision as i8 - scale, places: *scale }),
        integer if integer.is_integer() => Some(Digits { whole: INTEGER_DIGITS, places: 0 }),
        _ => None,
    }
}

/// Casts numbers where DataFusion's common type would round them or change their meaning. Decimals that meet a double
/// become doubles, and decimals that are compared become wider if 38 digits cannot hold them all.
fn unify_numbers(operands: &mut [Operand<'_>], purpose: Purpose) -> Result<()> {
    // A count such as `rank()` is unsigned. Beside another integer it would become a decimal, which divides
    // differently.
    if purpose == Purpose::Result && operands.iter().any(|operand| operand.kind.is_signed_integer()) {
        for operand in operands.iter_mut() {
            // A constant is unsigned only if it is too large for a BIGINT.
            if operand.kind == DataType::UInt64 && operand.expr.as_literal().is_none() {
                operand.cast(&DataType::Int64)?;
            }
        }
    }
    if !operands.iter().any(|operand| item_type(&operand.kind).is_decimal()) {
        return Ok(());
    }
    for operand in operands.iter_mut() {
        // A number in quotes becomes a decimal of its own. DataFusion would round it to the places of the decimal
        // beside it.
        if let Some(exact) = operand.text_literal().and_then(|text| decimal(text.trim())) {
            operand.replace(|_| lit(exact))?;
        }
    }
    let is_inexact =
        |kind: &DataType| item_type(kind).is_floating() || (purpose == Purpose::Comparison && kind.is_string());
    if operands.iter().any(|operand| is_inexact(&operand.kind)) {
        for operand in operands.iter_mut().filter(|operand| item_type(&operand.kind).is_decimal()) {
            operand.cast(&with_items_as_doubles(&operand.kind))?;
        }
        return Ok(());
    }
    let all_digits = || operands.iter().filter_map(|operand| digits(&operand.kind));
    let whole = all_digits().map(|digits| digits.whole).max().unwrap_or(0);
    let places = all_digits().map(|digits| digits.places).max().unwrap_or(0);
    if purpose == Purpose::Comparison && whole + places > DECIMAL128_MAX_PRECISION as i8 {
        let wide = DataType::Decimal256(DECIMAL256_MAX_PRECISION, places);
        for operand in operands {
            operand.cast(&wide)?;
        }
    }
    Ok(())
}

/// Casts operands that need one type, where DataFusion's choice would lose something. Fails if they cannot have one.
fn unify(mut operands: Vec<Operand<'_>>, purpose: Purpose) -> Result<()> {
    let has_date = operands.iter().any(|operand| operand.kind == DataType::Date32);
    if has_date && operands.iter().any(|operand| operand.kind.is_numeric()) {
        return plan_err!("a date and a number have no type in common; a date goes in quotes, as in '2026-01-31'");
    }
    unify_numbers(&mut operands, purpose)?;
    times::unify(&mut operands, purpose)?;
    uuids::unify(&mut operands, purpose)?;
    bytes::unify(&mut operands)?;
    match purpose {
        // Bare intervals have been replaced with their lengths by now, so any that remain are in lists or structs.
        Purpose::Comparison => {
            operands.iter().try_for_each(|operand| intervals::refuse_type("a comparison", &operand.kind))
        }
        Purpose::Result => Ok(()),
    }
}

/// Casts each key of an order or a partition to a type that sorts as its values compare.
fn unify_keys<'a>(keys: impl IntoIterator<Item = &'a mut Expr>, schema: &'a DFSchema) -> Result<()> {
    keys.into_iter().try_for_each(|key| unify_all([key], schema, Purpose::Comparison))
}

fn keys_of(order: &mut [SortExpr]) -> impl Iterator<Item = &mut Expr> {
    order.iter_mut().map(|key| &mut key.expr)
}

fn unify_all<'a>(exprs: impl IntoIterator<Item = &'a mut Expr>, schema: &'a DFSchema, purpose: Purpose) -> Result<()> {
    unify(exprs.into_iter().map(|expr| Operand::new(expr, schema)).collect::<Result<_>>()?, purpose)
}

fn columns_of(plan: &LogicalPlan) -> Vec<Expr> {
    plan.schema().columns().into_iter().map(Expr::Column).collect()
}

/// Returns `plan` with `columns` in place of its own, under the same names.
fn with_columns(plan: &Arc<LogicalPlan>, columns: Vec<Expr>) -> Result<Arc<LogicalPlan>> {
    if columns == columns_of(plan) {
        return Ok(plan.clone());
    }
    let named = columns.into_iter().zip(plan.schema().iter());
    let named = named.map(|(expr, (table, field))| expr.alias_qualified(table.cloned(), field.name()));
    Ok(Arc::new(LogicalPlan::Projection(Projection::try_new(named.collect(), plan.clone())?)))
}

/// Unifies a value with the column of the subquery that it is compared with, or a row of values with its columns.
fn unify_with_subquery(value: &mut Expr, subquery: &mut Subquery, schema: &DFSchema) -> Result<()> {
    let mut columns = columns_of(&subquery.subquery);
    let values = match value {
        Expr::ScalarFunction(row) if columns.len() > 1 => row.args.iter_mut().collect(),
        value => vec![value],
    };
    for (value, column) in values.into_iter().zip(&mut columns) {
        let pair = vec![Operand::new(value, schema)?, Operand::new(column, subquery.subquery.schema())?];
        unify(pair, Purpose::Comparison)?;
    }
    subquery.subquery = with_columns(&subquery.subquery, columns)?;
    Ok(())
}

fn is_comparison(operator: Operator) -> bool {
    use Operator::*;
    matches!(operator, Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom)
}

/// Unifies the value of `lag` or `lead` with its default.
fn unify_with_default(value: &mut Expr, default: &mut Expr, schema: &DFSchema) -> Result<()> {
    unify_all([&mut *value, &mut *default], schema, Purpose::Result)?;
    // DataFusion would cast the default to the type of the value, and so make 1.5 into 1.
    let mut value = Operand::new(value, schema)?;
    let default_type = default.get_type(schema)?;
    if let Some(common) = type_union_coercion(&value.kind, &default_type)
        && value.kind.is_numeric()
        && default_type.is_numeric()
    {
        value.cast(&common)?;
    }
    Ok(())
}

/// Casts the operands of one expression.
pub fn unify_operands(expr: &mut Expr, schema: &DFSchema) -> Result<()> {
    use Purpose::Comparison;
    match expr {
        Expr::BinaryExpr(both) if is_comparison(both.op) => {
            unify_all([&mut *both.left, &mut *both.right], schema, Comparison)
        }
        Expr::Between(between) => {
            unify_all([&mut *between.expr, &mut between.low, &mut between.high], schema, Comparison)
        }
        Expr::InList(among) => unify_all(among.list.iter_mut().chain([&mut *among.expr]), schema, Comparison),
        Expr::InSubquery(InSubquery { expr, subquery, .. })
        | Expr::SetComparison(SetComparison { expr, subquery, .. }) => unify_with_subquery(expr, subquery, schema),
        Expr::Case(case) => {
            if let Some(subject) = &mut case.expr {
                let tests = case.when_then_expr.iter_mut().map(|(test, _)| &mut **test);
                unify_all(tests.chain([&mut **subject]), schema, Comparison)?;
            }
            let results = case.when_then_expr.iter_mut().map(|(_, result)| result).chain(&mut case.else_expr);
            unify_all(results.map(|result| &mut **result), schema, Purpose::Result)
        }
        Expr::ScalarFunction(call) if CHOOSING.contains(&call.name()) => {
            // The first argument of `nvl2` is only tested for null, and is never the result.
            let tested_arguments = if call.name() == "nvl2" { 1 } else { 0 };
            unify_all(call.args.iter_mut().skip(tested_arguments), schema, Purpose::Result)
        }
        Expr::ScalarFunction(call) if call.name().starts_with("array_") => {
            let operands =
                call.args.iter_mut().map(|argument| Operand::new(argument, schema)).collect::<Result<Vec<_>>>()?;
            let mut operands = Vec::from_iter(operands.into_iter().filter(|operand| !operand.kind.is_string()));
            unify_numbers(&mut operands, Purpose::Result)?;
            times::unify(&mut operands, Purpose::Result)
        }
        Expr::AggregateFunction(call) => unify_keys(keys_of(&mut call.params.order_by), schema),
        Expr::WindowFunction(window) => {
            unify_keys(keys_of(&mut window.params.order_by).chain(&mut window.params.partition_by), schema)?;
            if !["lag", "lead"].contains(&window.fun.name()) {
                return Ok(());
            }
            let [value, _, default] = &mut window.params.args[..] else { return Ok(()) };
            unify_with_default(value, default, schema)
        }
        _ => Ok(()),
    }
}

/// Chooses the type of each column of a `VALUES` again. DataFusion has already given each column a type, and each cell
/// a cast to it, before this rule runs. So the casts of doubles to decimals, and the types of nulls, are taken off
/// first.
fn retype_values(values: Values) -> Result<LogicalPlan> {
    let no_columns = DFSchema::empty();
    let mut rows = values.values;
    for (at, field) in values.schema.fields().iter().enumerate() {
        let may_have_doubles =
            matches!(field.data_type(), DataType::Decimal128(DIGITS_OF_A_DOUBLE.., PLACES_OF_A_DOUBLE..));
        for cell in rows.iter_mut().map(|row| &mut row[at]) {
            match cell {
                Expr::ScalarFunction(call) if may_have_doubles && super::casts::is_exact_cast(call) => {
                    *cell = call.args.swap_remove(0)
                }
                Expr::Literal(value, _) if value.is_null() => *value = ScalarValue::Null,
                _ => {}
            }
        }
        unify_all(rows.iter_mut().map(|row| &mut row[at]), &no_columns, Purpose::Result)?;
        let has_only_nulls = rows.iter().all(|row| row[at].as_literal().is_some_and(ScalarValue::is_null));
        if has_only_nulls {
            rows[0][at] = lit(ScalarValue::try_new_null(field.data_type())?);
        }
    }
    LogicalPlanBuilder::values(rows)?.build()
}

/// Returns true if a cast could drop a fraction, or a time of day.
fn would_be_cut(from: &DataType, to: &DataType) -> bool {
    match (from, to) {
        (DataType::Timestamp(..), DataType::Date32) => true,
        (DataType::Timestamp(from, _), DataType::Timestamp(to, _)) => from > to,
        _ => match (digits(from), digits(to)) {
            (Some(from_digits), Some(to_digits)) => from_digits.places > to_digits.places,
            (_, to_digits) => from.is_floating() && to_digits.is_some(),
        },
    }
}

/// Casts the columns of one part of a recursive query back to the types of `planned_schema`. Fails if that could cut a
/// value.
fn with_planned_types(part: &Arc<LogicalPlan>, planned_schema: &DFSchema) -> Result<Arc<LogicalPlan>> {
    for (found, planned) in part.schema().fields().iter().zip(planned_schema.fields()) {
        if would_be_cut(found.data_type(), planned.data_type()) {
            let name = planned.name();
            let kind = sql_type_name(found.data_type());
            return plan_err!(
                "column {name} of the recursive query ends up as {kind}; cast it to one type in both parts"
            );
        }
    }
    let planned = columns_of(part).into_iter().zip(planned_schema.fields());
    let columns = planned.map(|(column, field)| column.cast_to(field.data_type(), part.schema()));
    with_columns(part, columns.collect::<Result<_>>()?)
}

/// Casts the columns that one operator brings together, and the keys that it compares.
pub fn unify_columns(mut plan: LogicalPlan, schema: &DFSchema) -> Result<LogicalPlan> {
    match &mut plan {
        LogicalPlan::Values(values) => return retype_values(values.clone()),
        LogicalPlan::Join(join) => {
            for (left, right) in &mut join.on {
                let pair = vec![Operand::new(left, join.left.schema())?, Operand::new(right, join.right.schema())?];
                unify(pair, Purpose::Comparison)?;
            }
        }
        LogicalPlan::Union(union) => {
            let mut columns = Vec::from_iter(union.inputs.iter().map(|input| columns_of(input)));
            for at in 0..union.schema.fields().len() {
                let of_inputs = columns.iter_mut().zip(&union.inputs);
                let operands = of_inputs.map(|(columns, input)| Operand::new(&mut columns[at], input.schema()));
                unify(operands.collect::<Result<_>>()?, Purpose::Result)?;
            }
            let inputs = union.inputs.iter().zip(columns).map(|(input, columns)| with_columns(input, columns));
            union.inputs = inputs.collect::<Result<_>>()?;
            uuids::update_marks(union)?;
        }
        LogicalPlan::Sort(sort) => unify_keys(keys_of(&mut sort.expr), schema)?,
        // The recursive part reads the rows so far with the types that they were planned with, so both parts keep
        // those.
        LogicalPlan::RecursiveQuery(query) => {
            for part in [&mut query.static_term, &mut query.recursive_term] {
                *part = with_planned_types(part, &query.schema)?;
            }
        }
        _ => {}
    }
    Ok(plan)
}
