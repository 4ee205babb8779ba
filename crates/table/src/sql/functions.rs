//! Changes to DataFusion's functions.

use std::sync::Arc;

use datafusion::arrow::array::{AsArray, StringViewArray};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::DataType::{self, Int64, Utf8View};
use datafusion::arrow::datatypes::Int64Type;
use datafusion::common::{DataFusionError, Result};
use datafusion::logical_expr::{
    ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility, create_udf,
};

use crate::decode::json::{Value, each_part};

/// These make a list of any length from one number, outside the count of a query's memory.
const UNBOUNDED: [&str; 4] = ["range", "generate_series", "array_repeat", "array_resize"];
/// These do the same for text, and may make this much at one call.
const PADDING: [&str; 3] = ["repeat", "lpad", "rpad"];
const PADDED_BYTES: u64 = 64 << 20;

pub fn amend(functions: &mut Vec<Arc<ScalarUDF>>) {
    functions.retain(|function| !UNBOUNDED.contains(&function.name()));
    for function in functions.iter_mut().filter(|function| PADDING.contains(&function.name())) {
        *function = Arc::new(Bounded(function.clone()).into());
    }
    functions.push(json_text().into());
}

/// A function of some text and a count.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Bounded(Arc<ScalarUDF>);

impl ScalarUDFImpl for Bounded {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        self.0.return_type(arguments)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let arrays = ColumnarValue::values_to_arrays(&call.args[..2])?;
        let (texts, counts) = (cast(&arrays[0], &Utf8View)?, cast(&arrays[1], &Int64)?);
        let size = |(text, count): (Option<&str>, Option<i64>)| {
            (count.unwrap_or(0).max(0) as u64).saturating_mul(if self.name() == "repeat" {
                text.map_or(0, str::len) as u64
            } else {
                1
            })
        };
        if texts.as_string_view().iter().zip(counts.as_primitive::<Int64Type>()).map(size).fold(0, u64::saturating_add)
            > PADDED_BYTES
        {
            return Err(DataFusionError::Execution(format!(
                "{} would make too much text; give it a smaller count",
                self.name()
            )));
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
