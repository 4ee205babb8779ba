//! Finds key fields by name, and joins their values.

use bytes::Bytes;

/// The one of `names` that is `wanted`, or else the one that differs only in letter case and outer spaces.
pub fn find<'a>(names: impl Iterator<Item = &'a str> + Clone, wanted: &str) -> Result<Option<usize>, String> {
    if let Some(exact) = names.clone().position(|name| name == wanted) {
        return Ok(Some(exact));
    }
    let folded = wanted.trim().to_lowercase();
    let mut alike = names.enumerate().filter(|(_, name)| name.trim().to_lowercase() == folded);
    match (alike.next(), alike.next()) {
        (Some((_, one)), Some((_, other))) => {
            Err(format!("the key field {wanted:?} could be {one:?} or {other:?}; give it exactly"))
        }
        (found, _) => Ok(found.map(|(index, _)| index)),
    }
}

pub fn missing<'a>(names: impl Iterator<Item = &'a str>, wanted: &str) -> String {
    let names: Vec<_> = names.take(30).map(|name| weirgate_api::text::cut(name, 40)).collect();
    format!("there is no field {wanted:?} for --key-field; the fields are: {}", names.join(", "))
}

/// One value is the key as it is. Several are joined as in a CSV row, so that different values give different keys.
pub fn join(values: &[impl AsRef<str>]) -> Bytes {
    if let [only] = values {
        return only.as_ref().to_owned().into();
    }
    let quoted = values.iter().map(AsRef::as_ref).map(|value| match value.contains([',', '"']) {
        true => format!("\"{}\"", value.replace('"', "\"\"")),
        false => value.to_owned(),
    });
    quoted.collect::<Vec<_>>().join(",").into()
}
