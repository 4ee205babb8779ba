//! Finds key fields by name, and joins their values into a record's key. CSV and JSON share these rules.

use bytes::Bytes;

/// The error for a missing field lists at most this many of the fields that exist.
const MAX_NAMES_SHOWN: usize = 30;
/// Each name in that list is cut to this length.
const MAX_NAME_BYTES_SHOWN: usize = 40;

/// Returns the index of `wanted` among `names`, or `None` if no name matches.
///
/// An exact match is preferred. Otherwise a name matches if it differs only in letter case and surrounding spaces, and
/// it is an error if several names do.
pub fn find_field<'a>(names: impl Iterator<Item = &'a str> + Clone, wanted: &str) -> Result<Option<usize>, String> {
    if let Some(exact) = names.clone().position(|name| name == wanted) {
        return Ok(Some(exact));
    }
    let normalized = wanted.trim().to_lowercase();
    let mut similar = names.enumerate().filter(|(_, name)| name.trim().to_lowercase() == normalized);
    let Some((index, one)) = similar.next() else { return Ok(None) };
    if let Some((_, other)) = similar.next() {
        return Err(format!("the key field {wanted:?} could be {one:?} or {other:?}; give it exactly"));
    }
    Ok(Some(index))
}

/// Returns the error message for a key field that is not among `names`.
pub fn describe_missing_field<'a>(names: impl Iterator<Item = &'a str>, wanted: &str) -> String {
    let shown: Vec<_> =
        names.take(MAX_NAMES_SHOWN).map(|name| weirgate_api::text::cut(name, MAX_NAME_BYTES_SHOWN)).collect();
    format!("there is no field {wanted:?} for --key-field; the fields are: {}", shown.join(", "))
}

/// Builds a key from the values of the key fields.
///
/// A single value is the key as it is. Several are joined and quoted as in a CSV row, so that different lists of values
/// never make the same key.
pub fn join(values: &[impl AsRef<str>]) -> Bytes {
    if let [only] = values {
        return only.as_ref().to_owned().into();
    }
    let cells: Vec<String> = values.iter().map(|value| quote_if_needed(value.as_ref())).collect();
    cells.join(",").into()
}

fn quote_if_needed(value: &str) -> String {
    if value.contains([',', '"']) { format!("\"{}\"", value.replace('"', "\"\"")) } else { value.to_owned() }
}
