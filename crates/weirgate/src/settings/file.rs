//! Reads a TOML file whose keys are flags' names, and checks each key as its flag.

use std::path::Path;

use clap::ArgAction;
use clap::error::{ContextKind, ErrorKind};
use toml::Spanned;
use toml::de::{DeTable, DeValue};
use weirgate_api::{Error, text};

/// A longer key may be a secret that was put in the wrong place.
const KEY_BYTES_QUOTED: usize = 15;

/// A byte of the file, and what is wrong there.
pub type Mistake = (usize, String);

pub fn read_small(path: &Path) -> Result<Vec<u8>, Error> {
    weirgate_client::internal::read_small(path).map_err(|error| unreadable(path, error))
}

fn unreadable(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::invalid(format!("cannot read {}: {cause}", path.display()))
}

pub fn read<T>(path: &Path, take: impl FnOnce(&DeTable<'_>) -> Result<T, Mistake>) -> Result<T, Error> {
    let bytes = read_small(path)?;
    // A byte-order mark overrides the encoding.
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed || text.contains('\0') {
        return Err(unreadable(path, "it is not UTF-8 text; save it as that"));
    }
    parse(&text, take).map_err(|(at, cause)| {
        let line = 1 + text::cut(&text, at).matches('\n').count();
        Error::invalid(format!("{}, line {line}: {}", path.display(), text::printable(cause.as_bytes())))
    })
}

pub fn parse<T>(text: &str, take: impl FnOnce(&DeTable<'_>) -> Result<T, Mistake>) -> Result<T, Mistake> {
    let not_toml = |error: toml::de::Error| {
        (error.span().map_or(0, |span| span.start), format!("this is not TOML: {}", error.message()))
    };
    take(DeTable::parse(text).map_err(not_toml)?.get_ref())
}

pub fn parser<T: clap::Args>() -> clap::Command {
    T::augment_args(clap::Command::new("config").no_binary_name(true).disable_help_flag(true))
}

pub fn key_of(flag: &clap::Arg) -> &str {
    flag.get_long().unwrap_or(flag.get_id().as_str())
}

pub fn keys_of<T: clap::Args>() -> Vec<String> {
    parser::<T>().get_arguments().map(|flag| key_of(flag).into()).collect()
}

pub fn suggest(name: &str, known: impl IntoIterator<Item = String>) -> Option<String> {
    let likeness = |known: &String| strsim::jaro(&name.to_lowercase(), &known.to_lowercase());
    let best = known.into_iter().max_by(|one, other| likeness(one).total_cmp(&likeness(other)))?;
    (likeness(&best) > 0.75).then(|| format!("did you mean `{best}`?"))
}

/// Each key of the table `name`, with the words of a command line that say the same. `advise` is for other keys.
pub fn words_by_key<T: clap::Args>(
    table: &DeTable<'_>,
    name: &str,
    advise: impl Fn(&str, &DeValue<'_>) -> Option<String>,
) -> Result<Vec<(String, Vec<String>)>, Mistake> {
    let (flags, mut all) = (parser::<T>(), Vec::new());
    for (key, value) in table {
        let (at, key, value) = (key.span().start, &**key.get_ref(), value.get_ref());
        let Some(flag) = flags.get_arguments().find(|flag| key_of(flag) == key) else {
            let advice = advise(key, value).or_else(|| suggest(key, keys_of::<T>()));
            let which =
                if advice.is_some() || key.len() <= KEY_BYTES_QUOTED { &format!("key `{key}`") } else { "such key" };
            let advice = advice.unwrap_or_else(|| format!("its keys are {}", keys_of::<T>().join(", ")));
            return Err((at, format!("{name} has no {which}; {advice}")));
        };
        let words = words(flag, value).map_err(|advice| (at, format!("`{key}` {advice}")))?;
        check::<T>(&words).map_err(|cause| (at, format!("`{key}` cannot have that value: {cause}")))?;
        all.push((key.into(), words));
    }
    Ok(all)
}

/// The same, as the flags themselves.
pub fn flags<T: clap::Args>(
    table: &Spanned<DeValue<'_>>,
    name: &str,
    advise: impl Fn(&str, &DeValue<'_>) -> Option<String>,
) -> Result<T, Mistake> {
    let start = table.span().start;
    let DeValue::Table(table) = table.get_ref() else {
        return Err((start, format!("write it as {name}, with its keys below")));
    };
    let mut all: Vec<_> = words_by_key::<T>(table, name, advise)?.into_iter().map(|(_, words)| words).collect();
    all.sort_by_key(|words| words.first().is_some_and(|first| first == "--"));
    let parsed = parser::<T>().try_get_matches_from(all.concat()).and_then(|matches| T::from_arg_matches(&matches));
    parsed.map_err(|_| {
        let flags = parser::<T>();
        let required =
            flags.get_arguments().filter(|flag| flag.is_required_set()).map(|flag| format!("`{}`", key_of(flag)));
        (start, format!("this {name} needs a {}", Vec::from_iter(required).join(" and ")))
    })
}

/// The error does not quote the words.
pub fn check<T: clap::Args>(words: &[impl AsRef<std::ffi::OsStr>]) -> Result<(), String> {
    let Err(error) = parser::<T>().try_get_matches_from(words.iter().map(AsRef::as_ref)) else { return Ok(()) };
    let choices = error.get(ContextKind::ValidValue).map(ToString::to_string).filter(|choices| !choices.is_empty());
    let cause =
        std::error::Error::source(&error).map(ToString::to_string).or(choices.map(|all| format!("give one of {all}")));
    match error.kind() {
        ErrorKind::MissingRequiredArgument => Ok(()),
        kind => Err(cause.unwrap_or_else(|| kind.to_string())),
    }
}

fn words(flag: &clap::Arg, value: &DeValue<'_>) -> Result<Vec<String>, &'static str> {
    let scalar = |value: &DeValue<'_>| match value {
        DeValue::String(text) => Some(text.to_string()),
        DeValue::Integer(number) => Some(i64::from_str_radix(number.as_str(), number.radix()).ok()?.to_string()),
        DeValue::Float(number) => Some(number.as_str().into()),
        _ => None,
    };
    let (key, list) =
        (key_of(flag), || value.as_array()?.iter().map(|item| scalar(item.get_ref())).collect::<Option<Vec<_>>>());
    let values = match flag.get_action() {
        _ if flag.is_last_set() => {
            return Ok(
                [vec!["--".into()], list().ok_or(r#"must be a list, such as ["python3", "worker.py"]"#)?].concat()
            );
        }
        ArgAction::SetTrue => {
            return Ok(Vec::from_iter(value.as_bool().ok_or("must be true or false")?.then(|| format!("--{key}"))));
        }
        ArgAction::Append => {
            list().or_else(|| Some(vec![scalar(value)?])).ok_or(r#"must be a list, such as ["a", "b"]"#)?
        }
        _ => vec![scalar(value).ok_or("must be a string or a number")?],
    };
    if values.iter().any(|value| value.starts_with("~/")) {
        return Err("must have a whole path, since only a shell knows ~");
    }
    Ok(values.iter().map(|value| format!("--{key}={value}")).collect())
}
