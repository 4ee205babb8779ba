//! Adds weirgate's own functions to DataFusion's, and fixes `to_char` and `regexp_replace`.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{AsArray, StringViewArray};
use datafusion::arrow::datatypes::DataType::{self, Utf8View};
use datafusion::arrow::datatypes::TimeUnit;
use datafusion::common::{Result, ScalarValue, exec_err};
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDF, Signature, Volatility, create_udf};
use md5::{Digest, Md5};
use regex::{Captures, Regex};
use weirgate_api::text::cut;
use weirgate_formats::json::{JsonValue, each_part};
use weirgate_table::json_rows::sql_type_name;

use crate::budget::texts;
use crate::wrapping::{Wrapper, wrap};

/// An error quotes at most this much of a pattern.
const MAX_QUOTED_BYTES: usize = 60;

/// Wraps `to_char` and `regexp_replace` in `functions`, and adds `json_text`, `md5` and `sha256`.
pub fn amend(functions: &mut Vec<Arc<ScalarUDF>>) {
    wrap(functions, &["to_char"], PatternCheck(Signature::any(2, Volatility::Immutable)));
    wrap(functions, &["regexp_replace"], DollarsAsText);
    let sha256 = |bytes: &[u8]| ring::digest::digest(&ring::digest::SHA256, bytes).as_ref().to_vec();
    let added =
        [json_text(), hash_function("md5", |bytes| Md5::digest(bytes).to_vec()), hash_function("sha256", sha256)];
    functions.extend(added.map(Arc::new));
}

/// Builds a function that returns the hash of a text, in hexadecimal.
fn hash_function(name: &str, hash: fn(&[u8]) -> Vec<u8>) -> ScalarUDF {
    let in_hexadecimal = move |text: &str| {
        let digits = hash(text.as_bytes()).into_iter().flat_map(|byte| [byte >> 4, byte & 0xf]);
        String::from_iter(digits.filter_map(|digit| char::from_digit(digit.into(), 16)))
    };
    let apply = move |arguments: &[ColumnarValue]| {
        let texts = ColumnarValue::values_to_arrays(arguments)?;
        let hashes = texts[0].as_string_view().iter().map(|text| text.map(in_hexadecimal));
        Ok(ColumnarValue::Array(Arc::new(StringViewArray::from_iter(hashes))))
    };
    create_udf(name, vec![Utf8View], Utf8View, Volatility::Immutable, Arc::new(apply))
}

/// Wraps `to_char` to check its arguments. It takes the patterns of `strftime`, and would otherwise copy a pattern such
/// as `YYYY-MM-DD` to its result unchanged.
///
/// The signature replaces `to_char`'s own, which would cast a time to nanoseconds. Those end in the year 2262.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct PatternCheck(Signature);

impl Wrapper for PatternCheck {
    fn signature(&self) -> Option<&Signature> {
        Some(&self.0)
    }

    fn call(&self, to_char: &ScalarUDF, mut call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let kind = call.args[0].data_type();
        if kind.is_string() || kind.is_null() {
            call.args[0] = call.args[0].cast_to(&DataType::Timestamp(TimeUnit::Microsecond, None), None)?;
        } else if !kind.is_temporal() || matches!(kind, DataType::Interval(_)) {
            return exec_err!("to_char takes a date or a time, not {}; cast that to TEXT", sql_type_name(&kind));
        }
        call.args[1] = call.args[1].cast_to(&DataType::Utf8, None)?;
        for pattern in ColumnarValue::values_to_arrays(&call.args[1..])?[0].as_string::<i32>().iter().flatten() {
            let shown = cut(pattern, MAX_QUOTED_BYTES);
            match kind {
                DataType::Duration(_) if ["pretty", "ISO8601"].contains(&pattern) => {}
                DataType::Duration(_) => {
                    return exec_err!("for an interval, to_char takes 'pretty' or 'ISO8601', not '{shown}'");
                }
                _ if pattern.contains('%') => {}
                _ => return exec_err!("to_char takes a pattern such as '%Y-%m-%d %H:%M:%S', not '{shown}'"),
            }
        }
        to_char.invoke_with_args(call)
    }
}

/// Wraps `regexp_replace`, which takes any `$` in a replacement for the name of a group, and writes nothing if there is
/// no such group. With this wrapper, `$1` and `${name}` refer to groups only if the pattern has some. `$$` and any
/// other `$` are a dollar sign.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct DollarsAsText;

/// Returns `replacement` with each `$` that cannot refer to a group of `pattern` written as `$$`.
fn escape_dollars(replacement: &str, pattern: &str) -> String {
    static DOLLAR: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\$(\$|\{\w+\}|[0-9]+)?").expect("it is constant"));
    let groups = 1..=pattern.matches('(').count();
    let escape = |found: &Captures| match &found[0][1..] {
        "" | "$" => "$$".to_owned(),
        name if name.starts_with('{') && !groups.is_empty() => format!("${name}"),
        number if number.parse().is_ok_and(|number| groups.contains(&number)) => format!("${{{number}}}"),
        text => format!("$${text}"),
    };
    DOLLAR.replace_all(replacement, escape).into()
}

impl Wrapper for DollarsAsText {
    fn call(&self, replace: &ScalarUDF, mut call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let are_constants = call.args[1..3].iter().all(|argument| matches!(argument, ColumnarValue::Scalar(_)));
        let rows = if are_constants { 1 } else { call.number_rows };
        let patterns = texts(&call.args[1], rows)?;
        let replacements = texts(&call.args[2], rows)?;
        let escape =
            |(replacement, pattern): (Option<&str>, Option<&str>)| Some(escape_dollars(replacement?, pattern?));
        let escaped = StringViewArray::from_iter(replacements.iter().zip(&patterns).map(escape));
        let escaped = if are_constants {
            ColumnarValue::Scalar(ScalarValue::try_from_array(&escaped, 0)?)
        } else {
            ColumnarValue::Array(Arc::new(escaped))
        };
        call.args[2] = escaped.cast_to(&call.args[2].data_type(), None)?;
        replace.invoke_with_args(call)
    }
}

/// Builds the function `json_text(json, 'items.0.name')`, which calls [`text_at`] for each row.
fn json_text() -> ScalarUDF {
    let apply = |arguments: &[ColumnarValue]| {
        let arrays = ColumnarValue::values_to_arrays(arguments)?;
        let pairs = arrays[0].as_string_view().iter().zip(arrays[1].as_string_view());
        Ok(ColumnarValue::Array(Arc::new(pairs.map(|(json, path)| text_at(json?, path?)).collect::<StringViewArray>())))
    };
    create_udf("json_text", vec![Utf8View, Utf8View], Utf8View, Volatility::Immutable, Arc::new(apply))
}

/// Returns the value at `path`: the text of a string, or the JSON of any other value. Returns `None` if the value is
/// null or missing, or if `json` is not JSON.
fn text_at(json: &str, path: &str) -> Option<String> {
    let mut raw = serde_json::from_str::<&serde_json::value::RawValue>(json).ok()?.get();
    let mut path = path;
    while !path.is_empty() {
        let step = follow_one_step(raw, path)?;
        raw = step.json;
        path = step.rest_of_path;
    }
    match JsonValue::of(raw).ok()? {
        JsonValue::Null => None,
        JsonValue::Text(text) => Some(text.into()),
        _ => Some(raw.into()),
    }
}

/// The member or item that the start of a path leads to.
#[derive(Clone, Copy)]
struct PathStep<'a, 'p> {
    json: &'a str,
    rest_of_path: &'p str,
}

/// Finds the member of an object, or the item of a list, that `path` starts with. A name that has dots is found only if
/// no shorter name matches, or if the path has it in double quotes.
fn follow_one_step<'a, 'p>(json: &'a str, path: &'p str) -> Option<PathStep<'a, 'p>> {
    let rest_after = |name: &str| {
        let after_quoted = || path.strip_prefix('"')?.strip_prefix(name)?.strip_prefix('"');
        let rest = after_quoted().or_else(|| path.strip_prefix(name))?;
        if rest.is_empty() { Some(rest) } else { rest.strip_prefix('.') }
    };
    let mut indexes = json.starts_with('[').then_some(0usize..);
    let mut found: Option<PathStep<'a, 'p>> = None;
    let look = |name: &str, part| {
        let rest = match indexes.as_mut().and_then(Iterator::next) {
            Some(index) => rest_after(&index.to_string()),
            None => rest_after(name),
        };
        // The shortest name leaves the longest rest of the path.
        if let Some(rest) = rest
            && found.is_none_or(|best| rest.len() >= best.rest_of_path.len())
        {
            found = Some(PathStep { json: part, rest_of_path: rest });
        }
        Ok(())
    };
    each_part(json, look).ok()?;
    found
}
