//! What DataFusion lacks for JSON columns.

use std::sync::Arc;

use datafusion::arrow::array::{AsArray, StringViewArray};
use datafusion::arrow::datatypes::DataType::Utf8View;
use datafusion::logical_expr::{ColumnarValue, ScalarUDF, Volatility, create_udf};

use crate::decode::json::{Value, each_part};

/// `json_text(json, 'items.0.name')`: a string's text, the JSON of any other value, or null if there is none.
pub fn json_text() -> ScalarUDF {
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
