//! Adds up integers, durations and decimals in 128 bits, for the exact `sum` and `avg` of `sums`. An overflow is an
//! error.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Decimal128Array, Int64Array, ListArray, UInt64Array,
};
use datafusion::arrow::buffer::{NullBuffer, OffsetBuffer};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{
    DECIMAL128_MAX_PRECISION, DataType, Decimal128Type, DecimalType, Field, Int64Type, UInt64Type,
};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::{Accumulator, EmitTo, GroupsAccumulator};
use foldhash::HashMap;

use super::arithmetic::overflow;
use super::decimals::rounded_quotient;

/// The type that carries a total, of any scale, between the stages of an aggregate. Its digits are not checked.
pub const TOTAL_TYPE: DataType = DataType::Decimal128(DECIMAL128_MAX_PRECISION, 0);

/// Says what is made of a total and a count at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Aggregation {
    Sum,
    Average,
}

/// Calls `visit` with the row and the value of each row that is not null and passes the filter.
#[inline]
fn each_value(values: &ArrayRef, filter: Option<&BooleanArray>, mut visit: impl FnMut(usize, i128)) -> Result<()> {
    fn each<T: Copy + Into<i128>>(values: &[T], counted: Option<NullBuffer>, visit: &mut impl FnMut(usize, i128)) {
        match counted {
            None => {
                for (row, value) in values.iter().enumerate() {
                    visit(row, (*value).into());
                }
            }
            Some(counted) => {
                for row in counted.valid_indices() {
                    visit(row, values[row].into());
                }
            }
        }
    }
    // A row passes if its filter is true and not null. `counted` is `None` if every row counts.
    let passed =
        filter.and_then(|filter| NullBuffer::union(Some(&NullBuffer::new(filter.values().clone())), filter.nulls()));
    let counted = NullBuffer::union(values.nulls(), passed.as_ref()).filter(|counted| counted.null_count() > 0);
    match values.as_primitive_opt::<Decimal128Type>() {
        Some(decimals) => each(decimals.values(), counted, &mut visit),
        None => each(cast(values, &DataType::Int64)?.as_primitive::<Int64Type>().values(), counted, &mut visit),
    }
    Ok(())
}

/// Accumulates a total and a count for each of many groups. Both lists are indexed by the group's number.
#[derive(Debug)]
pub struct GroupTotals {
    aggregation: Aggregation,
    /// The places that an average has beyond those of its values.
    added_places: u32,
    result_type: DataType,
    totals: Vec<i128>,
    counts: Vec<u64>,
}

impl GroupTotals {
    pub fn new(aggregation: Aggregation, value_type: &DataType, result_type: &DataType) -> Self {
        let added_places = match (value_type, result_type) {
            (DataType::Decimal128(_, places), DataType::Decimal128(_, result_places)) => {
                (result_places - places) as u32
            }
            _ => 0,
        };
        Self { aggregation, added_places, result_type: result_type.clone(), totals: Vec::new(), counts: Vec::new() }
    }

    fn check(&self, has_overflowed: bool) -> Result<()> {
        if has_overflowed { Err(overflow("a sum", &self.result_type)) } else { Ok(()) }
    }

    /// Extends the lists with empty groups, up to `groups` in all.
    pub fn make_room(&mut self, groups: usize) {
        self.totals.resize(groups, 0);
        self.counts.resize(groups, 0);
    }

    /// Returns the sum or the average of each group, or null for a group with no values. Fails if one does not fit the
    /// result type.
    fn results(&self, totals: &[i128], counts: &[u64]) -> Result<ArrayRef> {
        let nulls = Some(NullBuffer::from_iter(counts.iter().map(|count| *count > 0)));
        let too_large = || overflow("a sum", &self.result_type);
        let values = totals.iter().zip(counts).map(|(total, count)| match self.aggregation {
            Aggregation::Sum => Some(*total),
            Aggregation::Average => rounded_quotient(*total, self.added_places, i128::from(*count).max(1)),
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

/// Returns totals and counts as the two columns that pass between the stages of an aggregate.
fn as_state(totals: Vec<i128>, counts: Vec<u64>) -> Vec<ArrayRef> {
    vec![Arc::new(Decimal128Array::from(totals).with_data_type(TOTAL_TYPE)), Arc::new(UInt64Array::from(counts))]
}

/// Adds to a total without a branch. Returns true if that overflowed.
#[inline(always)]
fn add_to(total: &mut i128, value: i128) -> bool {
    let (sum, has_overflowed) = total.overflowing_add(value);
    *total = sum;
    has_overflowed
}

impl GroupsAccumulator for GroupTotals {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        all_groups: usize,
    ) -> Result<()> {
        self.make_room(all_groups);
        let totals = &mut self.totals[..];
        let counts = &mut self.counts[..];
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
        let mut totals = vec![0; values[0].len()];
        let mut counts = vec![0; values[0].len()];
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

/// Accumulates the total of one group, or of a window's frame.
#[derive(Debug)]
pub struct SingleTotal {
    /// This has exactly one group.
    totals: GroupTotals,
    /// With `DISTINCT`, this counts how often each value is present. A value is in the total once, however often that
    /// is.
    seen: Option<HashMap<i128, u64>>,
}

impl SingleTotal {
    /// Takes `totals` with no groups yet.
    pub fn new(mut totals: GroupTotals, is_distinct: bool) -> Self {
        totals.make_room(1);
        Self { totals, seen: is_distinct.then(HashMap::default) }
    }

    /// Adds `values` if `sign` is 1, and takes them out again if it is -1.
    fn change(&mut self, values: &ArrayRef, sign: i64) -> Result<()> {
        let mut total = 0;
        let mut count = 0;
        let mut has_overflowed = false;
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
        has_overflowed |= has_change_overflowed;
        has_overflowed |= add_to(&mut self.totals.totals[0], change);
        self.totals.counts[0] = self.totals.counts[0].saturating_add_signed(count * sign);
        self.totals.check(has_overflowed)
    }
}

impl Accumulator for SingleTotal {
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
            Some(_) => {
                for values in states[0].as_list::<i32>().iter().flatten() {
                    self.change(&values, 1)?;
                }
                Ok(())
            }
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
