//! `sum` and `avg` of exact numbers. DataFusion's `sum` wraps, and its `avg` and `median` cut a decimal's digits off.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Decimal128Array, Int64Array, ListArray, UInt64Array,
};
use datafusion::arrow::buffer::{NullBuffer, OffsetBuffer};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{
    DECIMAL128_MAX_PRECISION, DataType, Decimal128Type, DecimalType, Field, FieldRef, Int64Type, UInt64Type,
};
use datafusion::common::{DFSchema, Result, ScalarValue, plan_err};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::{AggregateOrderSensitivity, format_state_name};
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, ColumnarValue, EmitTo, Expr, ExprSchemable, GroupsAccumulator,
    ReversedUDAF, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility, WindowFunctionDefinition,
};
use foldhash::HashMap;

use super::arithmetic::{overflow, quotient_type};
use super::decimals::rounded_quotient;
use super::operands::Operand;

/// The type that carries a total, of any scale, between the stages of an aggregate. Its digits are not checked.
const TOTAL_TYPE: DataType = DataType::Decimal128(DECIMAL128_MAX_PRECISION, 0);
/// A sum has so many more digits than its values, as DataFusion's has.
const ADDED_DIGITS: u8 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Kind {
    Sum,
    Average,
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Exact {
    kind: Kind,
    signature: Signature,
}

fn function(kind: Kind) -> Arc<AggregateUDF> {
    Arc::new(Exact { kind, signature: Signature::any(1, Volatility::Immutable) }.into())
}

static SUM: LazyLock<Arc<AggregateUDF>> = LazyLock::new(|| function(Kind::Sum));
static AVERAGE: LazyLock<Arc<AggregateUDF>> = LazyLock::new(|| function(Kind::Average));

pub fn functions() -> impl Iterator<Item = Arc<AggregateUDF>> {
    [SUM.clone(), AVERAGE.clone()].into_iter()
}

/// Gives the function and the arguments of an aggregate, as such or as a window function.
pub fn aggregate_in(expr: &mut Expr) -> Option<(&mut Arc<AggregateUDF>, &mut Vec<Expr>)> {
    match expr {
        Expr::AggregateFunction(call) => Some((&mut call.func, &mut call.params.args)),
        Expr::WindowFunction(window) => match &mut window.fun {
            WindowFunctionDefinition::AggregateUDF(function) => Some((function, &mut window.params.args)),
            WindowFunctionDefinition::WindowUDF(_) => None,
        },
        _ => None,
    }
}

/// Replaces an aggregate with one that is exact for its argument.
pub fn make_checked(mut expr: Expr, schema: &DFSchema) -> Result<Expr> {
    let Some((function, arguments)) = aggregate_in(&mut expr) else { return Ok(expr) };
    let Some(first) = arguments.first_mut() else { return Ok(expr) };
    let mut value = Operand::new(first, schema)?;
    match (function.name(), value.kind.clone()) {
        ("sum", DataType::Int64 | DataType::Duration(_) | DataType::Decimal128(..)) => *function = SUM.clone(),
        ("sum", DataType::UInt64) => {
            value.cast(&DataType::Int64)?;
            *function = SUM.clone();
        }
        ("avg", DataType::Duration(_) | DataType::Decimal128(..)) => *function = AVERAGE.clone(),
        ("sum" | "avg", DataType::Decimal256(..)) => return plan_err!("sum and avg take decimals of up to 38 digits"),
        // The middle of two values needs one more place.
        ("median", DataType::Decimal128(digits @ ..37, places)) => {
            value.cast(&DataType::Decimal128(digits + 1, places + 1))?
        }
        ("median", DataType::Decimal128(digits, places)) => {
            value.cast(&DataType::Decimal256(digits + 1, places + 1))?
        }
        _ => {}
    }
    Ok(expr)
}

/// Calls `visit` with the row and the value of each row that is not null and passes the filter.
#[inline]
fn each_value(values: &ArrayRef, filter: Option<&BooleanArray>, mut visit: impl FnMut(usize, i128)) -> Result<()> {
    fn each<T: Copy + Into<i128>>(values: &[T], counted: Option<NullBuffer>, visit: &mut impl FnMut(usize, i128)) {
        match counted {
            None => values.iter().enumerate().for_each(|(row, value)| visit(row, (*value).into())),
            Some(counted) => counted.valid_indices().for_each(|row| visit(row, values[row].into())),
        }
    }
    let passed =
        filter.and_then(|filter| NullBuffer::union(Some(&NullBuffer::new(filter.values().clone())), filter.nulls()));
    let counted = NullBuffer::union(values.nulls(), passed.as_ref()).filter(|counted| counted.null_count() > 0);
    match values.as_primitive_opt::<Decimal128Type>() {
        Some(decimals) => each(decimals.values(), counted, &mut visit),
        None => each(cast(values, &DataType::Int64)?.as_primitive::<Int64Type>().values(), counted, &mut visit),
    }
    Ok(())
}

/// The totals and counts of some groups.
#[derive(Debug)]
struct Totals {
    kind: Kind,
    /// The places that an average has beyond those of its values.
    added_places: u32,
    result_type: DataType,
    totals: Vec<i128>,
    counts: Vec<u64>,
}

impl Totals {
    fn new(kind: Kind, value_type: &DataType, result_type: &DataType) -> Self {
        let added_places = match (value_type, result_type) {
            (DataType::Decimal128(_, places), DataType::Decimal128(_, result_places)) => {
                (result_places - places) as u32
            }
            _ => 0,
        };
        Self { kind, added_places, result_type: result_type.clone(), totals: Vec::new(), counts: Vec::new() }
    }

    fn check(&self, has_overflowed: bool) -> Result<()> {
        if has_overflowed { Err(overflow("a sum", &self.result_type)) } else { Ok(()) }
    }

    fn make_room(&mut self, groups: usize) {
        self.totals.resize(groups, 0);
        self.counts.resize(groups, 0);
    }

    fn results(&self, totals: &[i128], counts: &[u64]) -> Result<ArrayRef> {
        let nulls = Some(NullBuffer::from_iter(counts.iter().map(|count| *count > 0)));
        let too_large = || overflow("a sum", &self.result_type);
        let values = totals.iter().zip(counts).map(|(total, count)| match self.kind {
            Kind::Sum => Some(*total),
            Kind::Average => rounded_quotient(*total, self.added_places, i128::from(*count).max(1)),
        });
        let DataType::Decimal128(digits, _) = self.result_type else {
            let wholes = values.map(|value| i64::try_from(value?).ok()).collect::<Option<Vec<_>>>();
            return Ok(cast(&Int64Array::new(wholes.ok_or_else(too_large)?.into(), nulls), &self.result_type)?);
        };
        let fits = |value: &i128| Decimal128Type::is_valid_decimal_precision(*value, digits);
        let values = values.map(|value| value.filter(fits)).collect::<Option<Vec<_>>>().ok_or_else(too_large)?;
        Ok(Arc::new(Decimal128Array::new(values.into(), nulls).with_data_type(self.result_type.clone())))
    }
}

fn as_state(totals: Vec<i128>, counts: Vec<u64>) -> Vec<ArrayRef> {
    vec![Arc::new(Decimal128Array::from(totals).with_data_type(TOTAL_TYPE)), Arc::new(UInt64Array::from(counts))]
}

/// Adds to a total without a branch. It is true if that overflowed.
#[inline(always)]
fn add_to(total: &mut i128, value: i128) -> bool {
    let (sum, has_overflowed) = total.overflowing_add(value);
    *total = sum;
    has_overflowed
}

impl GroupsAccumulator for Totals {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        all_groups: usize,
    ) -> Result<()> {
        self.make_room(all_groups);
        let (totals, counts) = (&mut self.totals[..], &mut self.counts[..]);
        let mut has_overflowed = false;
        each_value(&values[0], filter, |row, value| {
            has_overflowed |= add_to(&mut totals[groups[row]], value);
            counts[groups[row]] += 1;
        })?;
        self.check(has_overflowed)
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], all_groups: usize) -> Result<()> {
        self.make_room(all_groups);
        let counts = states[1].as_primitive::<UInt64Type>().values();
        let mut has_overflowed = false;
        each_value(&states[0], None, |row, total| {
            has_overflowed |= add_to(&mut self.totals[groups[row]], total);
            self.counts[groups[row]] += counts[row];
        })?;
        self.check(has_overflowed)
    }

    fn evaluate(&mut self, emit: EmitTo) -> Result<ArrayRef> {
        let totals = emit.take_needed(&mut self.totals);
        let counts = emit.take_needed(&mut self.counts);
        self.results(&totals, &counts)
    }

    fn state(&mut self, emit: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(as_state(emit.take_needed(&mut self.totals), emit.take_needed(&mut self.counts)))
    }

    fn convert_to_state(&self, values: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        let (mut totals, mut counts) = (vec![0; values[0].len()], vec![0; values[0].len()]);
        each_value(&values[0], filter, |row, value| {
            totals[row] = value;
            counts[row] = 1;
        })?;
        Ok(as_state(totals, counts))
    }

    fn size(&self) -> usize {
        self.totals.capacity() * size_of::<i128>() + self.counts.capacity() * size_of::<u64>()
    }
}

/// The total of one group, or of a window's frame.
#[derive(Debug)]
struct Total {
    /// It has one group.
    totals: Totals,
    /// With `DISTINCT`, this is how often each value has come. Only its first time counts.
    seen: Option<HashMap<i128, u64>>,
}

impl Total {
    /// Adds values, or with a `sign` of -1 takes them out again.
    fn change(&mut self, values: &ArrayRef, sign: i64) -> Result<()> {
        let (mut total, mut count, mut has_overflowed) = (0, 0, false);
        let mut add = |value| {
            has_overflowed |= add_to(&mut total, value);
            count += 1;
        };
        match &mut self.seen {
            None => each_value(values, None, |_, value| add(value))?,
            Some(seen) => each_value(values, None, |_, value| {
                let before = seen.remove(&value).unwrap_or(0);
                let after = before.saturating_add_signed(sign);
                if after > 0 {
                    seen.insert(value, after);
                }
                if before == 0 || after == 0 {
                    add(value);
                }
            })?,
        }
        let (change, has_change_overflowed) = total.overflowing_mul(sign.into());
        has_overflowed |= has_change_overflowed | add_to(&mut self.totals.totals[0], change);
        self.totals.counts[0] = self.totals.counts[0].saturating_add_signed(count * sign);
        self.totals.check(has_overflowed)
    }
}

impl Accumulator for Total {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.change(&values[0], 1)
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.change(&values[0], -1)
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        match self.seen {
            None => self.totals.merge_batch(states, &vec![0; states[0].len()], 1),
            Some(_) => states[0].as_list::<i32>().iter().flatten().try_for_each(|values| self.change(&values, 1)),
        }
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let state = match &self.seen {
            None => as_state(self.totals.totals.clone(), self.totals.counts.clone()),
            Some(seen) => {
                let values = Decimal128Array::from_iter_values(seen.keys().copied()).with_data_type(TOTAL_TYPE);
                let item = Arc::new(Field::new_list_field(TOTAL_TYPE, true));
                let list = ListArray::try_new(item, OffsetBuffer::from_lengths([seen.len()]), Arc::new(values), None)?;
                vec![Arc::new(list) as ArrayRef]
            }
        };
        state.iter().map(|column| ScalarValue::try_from_array(column, 0)).collect()
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        ScalarValue::try_from_array(&self.totals.results(&self.totals.totals, &self.totals.counts)?, 0)
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.seen.as_ref().map_or(0, |seen| seen.capacity() * size_of::<(i128, u64)>())
    }
}

impl AggregateUDFImpl for Exact {
    fn name(&self) -> &str {
        match self.kind {
            Kind::Sum => "checked_sum",
            Kind::Average => "checked_avg",
        }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        match (self.kind, &arguments[0]) {
            (Kind::Sum, whole @ DataType::Int64) | (_, whole @ DataType::Duration(_)) => Ok(whole.clone()),
            (Kind::Sum, DataType::Decimal128(digits, places)) => {
                Ok(DataType::Decimal128((digits + ADDED_DIGITS).min(DECIMAL128_MAX_PRECISION), *places))
            }
            (Kind::Average, DataType::Decimal128(digits, places)) => Ok(quotient_type(*digits as i8 - places, *places)),
            _ => plan_err!("{} is not for queries; use sum or avg", self.name()),
        }
    }

    fn state_fields(&self, arguments: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        let field = |part, kind| Arc::new(Field::new(format_state_name(arguments.name, part), kind, true));
        Ok(match arguments.is_distinct {
            true => vec![field("values", DataType::new_list(TOTAL_TYPE, true))],
            false => vec![field("total", TOTAL_TYPE), field("count", DataType::UInt64)],
        })
    }

    fn accumulator(&self, arguments: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        let mut totals = Totals::new(self.kind, arguments.expr_fields[0].data_type(), arguments.return_type());
        totals.make_room(1);
        Ok(Box::new(Total { totals, seen: arguments.is_distinct.then(HashMap::default) }))
    }

    fn groups_accumulator_supported(&self, arguments: AccumulatorArgs) -> bool {
        !arguments.is_distinct
    }

    fn create_groups_accumulator(&self, arguments: AccumulatorArgs) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(Totals::new(self.kind, arguments.expr_fields[0].data_type(), arguments.return_type())))
    }

    fn reverse_expr(&self) -> ReversedUDAF {
        ReversedUDAF::Identical
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }
}

/// This is `array_sum` or `array_avg` of exact numbers, which DataFusion would add as doubles.
#[derive(Debug, PartialEq, Eq, Hash)]
struct OfList(Exact);

fn list_function(kind: Kind) -> Arc<ScalarUDF> {
    Arc::new(OfList(Exact { kind, signature: Signature::any(1, Volatility::Immutable) }).into())
}

pub fn list_functions() -> impl Iterator<Item = Arc<ScalarUDF>> {
    [Kind::Sum, Kind::Average].into_iter().map(list_function)
}

/// Replaces `array_sum` or `array_avg` with a function that gives what `sum` or `avg` of the items would.
pub fn make_list_totals_exact(expr: Expr, schema: &DFSchema) -> Result<Expr> {
    let Expr::ScalarFunction(call) = &expr else { return Ok(expr) };
    let (kind, list) = match (call.name(), &call.args[..]) {
        ("array_sum", [list]) => (Kind::Sum, list),
        ("array_avg", [list]) => (Kind::Average, list),
        _ => return Ok(expr),
    };
    let (DataType::List(item) | DataType::FixedSizeList(item, _)) = list.get_type(schema)? else { return Ok(expr) };
    let item_type = match item.data_type() {
        decimal @ DataType::Decimal128(..) => decimal.clone(),
        integer if integer.is_integer() && kind == Kind::Sum => DataType::Int64,
        _ => return Ok(expr),
    };
    let list = list.clone().cast_to(&DataType::new_list(item_type, true), schema)?;
    Ok(list_function(kind).call(vec![list]))
}

impl ScalarUDFImpl for OfList {
    fn name(&self) -> &str {
        match self.0.kind {
            Kind::Sum => "checked_array_sum",
            Kind::Average => "checked_array_avg",
        }
    }

    fn signature(&self) -> &Signature {
        &self.0.signature
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        match &arguments[0] {
            DataType::List(item) => self.0.return_type(std::slice::from_ref(item.data_type())),
            _ => plan_err!("{} is not for queries; use array_sum or array_avg", self.name()),
        }
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let lists = call.args[0].to_array(call.number_rows)?;
        let lists = lists.as_list::<i32>();
        let mut totals = Totals::new(self.0.kind, &lists.value_type(), call.return_type());
        totals.make_room(lists.len());
        for (row, items) in lists.iter().enumerate() {
            let Some(items) = items else { continue };
            let groups = vec![row; items.len()];
            totals.update_batch(&[items], &groups, None, lists.len())?;
        }
        totals.evaluate(EmitTo::All).map(ColumnarValue::Array)
    }
}
