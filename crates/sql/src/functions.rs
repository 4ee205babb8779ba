//! Changes to DataFusion's functions.

use std::sync::Arc;

use datafusion::arrow::array::{AsArray, StringViewArray};
use datafusion::arrow::datatypes::DataType::{self, Int64, Utf8View};
use datafusion::arrow::datatypes::{FieldRef, Int64Type};
use datafusion::common::{DataFusionError, Result, ScalarValue};
use datafusion::logical_expr::{
    ColumnarValue, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility, create_udf,
};
use weirgate_table::json::{Value, each_part};

/// These make a list of any length from one number, outside the count of a query's memory.
const UNBOUNDED: [&str; 4] = ["range", "generate_series", "array_repeat", "array_resize"];
/// These do the same for text, and may add this much at one call.
const MULTIPLYING: [&str; 6] = ["repeat", "lpad", "rpad", "replace", "regexp_replace", "array_to_string"];
const ADDED_BYTES: u64 = 64 << 20;

pub fn amend(functions: &mut Vec<Arc<ScalarUDF>>) {
    functions.retain(|function| !UNBOUNDED.contains(&function.name()));
    for function in functions.iter_mut().filter(|function| MULTIPLYING.contains(&function.name())) {
        *function = Arc::new(Bounded(function.clone()).into());
    }
    functions.push(json_text().into());
}

/// One of [`MULTIPLYING`].
#[derive(Debug, PartialEq, Eq, Hash)]
struct Bounded(Arc<ScalarUDF>);

fn texts(value: &ColumnarValue, rows: usize) -> Result<StringViewArray> {
    Ok(value.cast_to(&Utf8View, None)?.to_array(rows)?.as_string_view().clone())
}

fn bytes_in(texts: &StringViewArray) -> u64 {
    texts.iter().flatten().map(|text| text.len() as u64).sum()
}

impl Bounded {
    fn added_by_count(&self, call: &ScalarFunctionArgs) -> Result<u64> {
        let counts = call.args[1].cast_to(&Int64, None)?.to_array(call.number_rows)?;
        let added = |(text, count): (Option<&str>, Option<i64>)| {
            let unit = if self.name() == "repeat" { text.map_or(0, str::len) } else { 1 };
            (count.unwrap_or(0).max(0) as u64).saturating_mul(unit as u64)
        };
        let texts = texts(&call.args[0], call.number_rows)?;
        Ok(texts.iter().zip(counts.as_primitive::<Int64Type>()).map(added).fold(0, u64::saturating_add))
    }

    fn added_by_joining(call: &ScalarFunctionArgs) -> Result<u64> {
        let mut values = call.args[0].to_array(call.number_rows)?.to_data();
        while let Some(inner) = values.child_data().first() {
            values = inner.clone();
        }
        let longest = |between| Ok(texts(between, call.number_rows)?.iter().flatten().map(str::len).max().unwrap_or(0));
        let each = call.args[1..].iter().map(longest).sum::<Result<usize>>()?;
        Ok((values.len() as u64).saturating_mul(each as u64))
    }

    fn added_by_replacing(&self, call: &ScalarFunctionArgs) -> Result<u64> {
        let rows = call.number_rows;
        let replacements = texts(&call.args[2], if let ColumnarValue::Array(_) = call.args[2] { rows } else { 1 })?;
        let most = |of: fn(&str) -> usize| replacements.iter().flatten().map(of).max().unwrap_or(0) as u64;
        let (longest, bytes) = (most(str::len), bytes_in(&texts(&call.args[0], rows)?));
        if (bytes + rows as u64).saturating_mul(longest) <= ADDED_BYTES {
            return Ok(0);
        }
        let bytes_with = |replacement: &str| {
            let mut trial = call.clone();
            trial.args[2] = ColumnarValue::Scalar(ScalarValue::from(replacement).cast_to(&call.args[2].data_type())?);
            texts(&self.0.invoke_with_args(trial)?, rows).map(|made| bytes_in(&made))
        };
        let (unmatched, references) = (bytes_with("")?, most(|text| text.matches(['\\', '$']).count()));
        let (matches, matched) = (bytes_with("x")?.saturating_sub(unmatched), bytes.saturating_sub(unmatched));
        let made = matches.saturating_mul(longest).saturating_add(matched.saturating_mul(references));
        Ok(made.saturating_sub(matched))
    }
}

impl ScalarUDFImpl for Bounded {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn aliases(&self) -> &[String] {
        self.0.aliases()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn coerce_types(&self, arguments: &[DataType]) -> Result<Vec<DataType>> {
        self.0.coerce_types(arguments)
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        self.0.return_type(arguments)
    }

    fn return_field_from_args(&self, arguments: ReturnFieldArgs) -> Result<FieldRef> {
        self.0.return_field_from_args(arguments)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let (added, advice) = match self.name() {
            "replace" | "regexp_replace" => (self.added_by_replacing(&call)?, "a shorter replacement"),
            "array_to_string" => (Self::added_by_joining(&call)?, "a shorter separator"),
            _ => (self.added_by_count(&call)?, "a smaller count"),
        };
        if added > ADDED_BYTES {
            let message = format!("{} would make too much text; give it {advice}", self.name());
            return Err(DataFusionError::Execution(message));
        }
        self.0.invoke_with_args(call)
    }
}

/// `json_text(json, 'items.0.name')`: a string's text, the JSON of any other value, or null if there is none.
fn json_text() -> ScalarUDF {
    let apply = |arguments: &[ColumnarValue]| {
        let arrays = ColumnarValue::values_to_arrays(arguments)?;
        let pairs = arrays[0].as_string_view().iter().zip(arrays[1].as_string_view());
        Ok(ColumnarValue::Array(Arc::new(pairs.map(|(json, path)| find(json?, path?)).collect::<StringViewArray>())))
    };
    create_udf("json_text", vec![Utf8View, Utf8View], Utf8View, Volatility::Immutable, Arc::new(apply))
}

fn find(json: &str, path: &str) -> Option<String> {
    let mut raw = serde_json::from_str::<&serde_json::value::RawValue>(json).ok()?.get();
    for step in path.split_terminator('.') {
        let (mut found, mut index) = (None, raw.starts_with('[').then_some(0));
        let look = |name: &str, part| {
            if index.map_or(name == step, |index| step.parse() == Ok(index)) {
                found = Some(part);
            }
            index = index.map(|index: usize| index + 1);
            Ok(())
        };
        each_part(raw, look).ok()?;
        raw = found?;
    }
    match Value::of(raw).ok()? {
        Value::Null => None,
        Value::Text(text) => Some(text.into()),
        _ => Some(raw.into()),
    }
}
