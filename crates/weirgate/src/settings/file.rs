//! Reads a TOML file whose keys are the names of flags.
//!
//! Each key and its value are turned into command-line arguments, so that clap checks them as it would check the flag.

use std::path::Path;

use clap::ArgAction;
use clap::error::{ContextKind, ErrorKind};
use toml::Spanned;
use toml::de::{DeTable, DeValue};
use weirgate_api::{Error, text};

/// An error quotes an unknown key only up to this length, unless there is advice for that key. A longer key may be a
/// secret that was put in the wrong place.
const MAX_QUOTED_KEY_BYTES: usize = 15;
/// A known name is suggested for an unknown one only if their Jaro similarity, from 0 to 1, is above this.
const SUGGESTION_SIMILARITY: f64 = 0.75;

/// Says what is wrong in a TOML file, and where.
#[derive(Debug)]
pub struct FileError {
    /// The error is this many bytes from the start of the file's text.
    pub at_byte: usize,
    pub message: String,
}

impl FileError {
    pub fn new(at_byte: usize, message: impl Into<String>) -> Self {
        Self { at_byte, message: message.into() }
    }
}

/// Pairs one key of a TOML table with the command-line arguments that say the same as the key and its value.
pub struct Setting {
    pub key: String,
    pub args: Vec<String>,
}

/// Reads a file of keys or settings. It refuses a huge or endless file, which the user must have named by mistake.
pub fn read_small(path: &Path) -> Result<Vec<u8>, Error> {
    weirgate_client::internal::read_small(path).map_err(|error| unreadable(path, error))
}

fn unreadable(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::invalid(format!("cannot read {}: {cause}", path.display()))
}

/// Reads a small file of text.
pub fn read_text(path: &Path) -> Result<String, Error> {
    let bytes = read_small(path)?;
    // `decode` obeys a byte-order mark, so it also reads a file that was saved as UTF-16 with one.
    let (content, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed || content.contains('\0') {
        return Err(unreadable(path, "it is not UTF-8 text; save it as that"));
    }
    Ok(content.into())
}

/// Reads the TOML file at `path`, and passes its root table to `convert`. An error names the file and the line.
pub fn read<T>(path: &Path, convert: impl FnOnce(&DeTable<'_>) -> Result<T, FileError>) -> Result<T, Error> {
    let content = read_text(path)?;
    parse(&content, convert).map_err(|FileError { at_byte, message }| {
        let line = 1 + text::cut(&content, at_byte).matches('\n').count();
        Error::invalid(format!("{}, line {line}: {}", path.display(), text::printable(message.as_bytes())))
    })
}

/// Parses `content` as TOML, and passes its root table to `convert`.
pub fn parse<T>(content: &str, convert: impl FnOnce(&DeTable<'_>) -> Result<T, FileError>) -> Result<T, FileError> {
    let root = DeTable::parse(content).map_err(|error| {
        let at_byte = error.span().map_or(0, |span| span.start);
        FileError::new(at_byte, format!("this is not TOML: {}", error.message()))
    })?;
    convert(root.get_ref())
}

/// Returns a clap command that has only the flags of `T`.
pub fn parser<T: clap::Args>() -> clap::Command {
    T::augment_args(clap::Command::new("config").no_binary_name(true).disable_help_flag(true))
}

/// Returns the key that stands for `flag` in a file: its long name, or its id if it is a positional argument.
pub fn key_of(flag: &clap::Arg) -> &str {
    flag.get_long().unwrap_or(flag.get_id().as_str())
}

pub fn keys_of<T: clap::Args>() -> Vec<String> {
    parser::<T>().get_arguments().map(|flag| key_of(flag).into()).collect()
}

/// Returns a "did you mean" for the name in `known` that is most like `name`, or `None` if no name is close.
pub fn suggest(name: &str, known: impl IntoIterator<Item = String>) -> Option<String> {
    let similarity = |known: &String| strsim::jaro(&name.to_lowercase(), &known.to_lowercase());
    let best = known.into_iter().max_by(|one, other| similarity(one).total_cmp(&similarity(other)))?;
    (similarity(&best) > SUGGESTION_SIMILARITY).then(|| format!("did you mean `{best}`?"))
}

/// Checks each key of `table` against the flags of `T`, and returns the keys with their command-line arguments.
///
/// Errors call the table `table_name`. For a key that is no flag of `T`, `advise` may return advice for the error.
pub fn to_settings<T: clap::Args>(
    table: &DeTable<'_>,
    table_name: &str,
    advise: impl Fn(&str, &DeValue<'_>) -> Option<String>,
) -> Result<Vec<Setting>, FileError> {
    let flags = parser::<T>();
    let mut settings = Vec::new();
    for (key, value) in table {
        let at_byte = key.span().start;
        let key: &str = key.get_ref();
        let value = value.get_ref();
        let Some(flag) = flags.get_arguments().find(|flag| key_of(flag) == key) else {
            return Err(FileError::new(at_byte, unknown_key_message::<T>(table_name, key, advise(key, value))));
        };
        let args = to_args(flag, value).map_err(|advice| FileError::new(at_byte, format!("`{key}` {advice}")))?;
        check_args::<T>(&args)
            .map_err(|cause| FileError::new(at_byte, format!("`{key}` cannot have that value: {cause}")))?;
        settings.push(Setting { key: key.into(), args });
    }
    Ok(settings)
}

/// Returns the error for a key that is no flag of `T`. Without `advice`, it suggests a similar key or lists all keys.
fn unknown_key_message<T: clap::Args>(table_name: &str, key: &str, advice: Option<String>) -> String {
    let advice = advice.or_else(|| suggest(key, keys_of::<T>()));
    let may_quote_key = advice.is_some() || key.len() <= MAX_QUOTED_KEY_BYTES;
    let which = if may_quote_key { format!("key `{key}`") } else { "such key".to_owned() };
    let advice = advice.unwrap_or_else(|| format!("its keys are {}", keys_of::<T>().join(", ")));
    format!("{table_name} has no {which}; {advice}")
}

/// Parses a TOML table into the flags `T`. `table_name` and `advise` are as for [`to_settings`].
pub fn to_flags<T: clap::Args>(
    table: &Spanned<DeValue<'_>>,
    table_name: &str,
    advise: impl Fn(&str, &DeValue<'_>) -> Option<String>,
) -> Result<T, FileError> {
    let at_byte = table.span().start;
    let DeValue::Table(table) = table.get_ref() else {
        return Err(FileError::new(at_byte, format!("write it as {table_name}, with its keys below")));
    };
    let mut settings = to_settings::<T>(table, table_name, advise)?;
    // A setting that starts with `--` alone goes last, because clap takes all that follows as that setting's values.
    settings.sort_by_key(|setting| setting.args.first().is_some_and(|first| first == "--"));
    let args = settings.into_iter().flat_map(|setting| setting.args);
    let parsed = parser::<T>().try_get_matches_from(args).and_then(|matches| T::from_arg_matches(&matches));
    // Each key has been checked by itself, so an error here means that a required key is missing.
    parsed.map_err(|_| FileError::new(at_byte, format!("this {table_name} needs a {}", required_keys::<T>())))
}

/// Returns the required keys of `T`, quoted and joined with "and".
fn required_keys<T: clap::Args>() -> String {
    let flags = parser::<T>();
    let required = flags.get_arguments().filter(|flag| flag.is_required_set());
    let keys: Vec<String> = required.map(|flag| format!("`{}`", key_of(flag))).collect();
    keys.join(" and ")
}

/// Checks the arguments of one setting against the flags of `T`. Other flags that `T` requires may be missing.
///
/// The error is not clap's own message, because that quotes the arguments, which may be secret.
pub fn check_args<T: clap::Args>(args: &[impl AsRef<std::ffi::OsStr>]) -> Result<(), String> {
    let Err(error) = parser::<T>().try_get_matches_from(args.iter().map(AsRef::as_ref)) else { return Ok(()) };
    if error.kind() == ErrorKind::MissingRequiredArgument {
        return Ok(());
    }
    if let Some(cause) = std::error::Error::source(&error) {
        return Err(cause.to_string());
    }
    let choices = error.get(ContextKind::ValidValue).map(ToString::to_string).unwrap_or_default();
    if choices.is_empty() { Err(error.kind().to_string()) } else { Err(format!("give one of {choices}")) }
}

/// Returns the command-line arguments that give `flag` this TOML `value`. An error says what the value must be.
fn to_args(flag: &clap::Arg, value: &DeValue<'_>) -> Result<Vec<String>, &'static str> {
    // A flag that is marked `last` takes the arguments after `--`, as a worker's command does.
    if flag.is_last_set() {
        let mut args = list_to_text(value).ok_or(r#"must be a list, such as ["python3", "worker.py"]"#)?;
        args.insert(0, "--".into());
        return Ok(args);
    }
    let key = key_of(flag);
    let values = match flag.get_action() {
        ArgAction::SetTrue => {
            let is_on = value.as_bool().ok_or("must be true or false")?;
            return Ok(if is_on { vec![format!("--{key}")] } else { Vec::new() });
        }
        // A flag that may be repeated takes a list, or a single value.
        ArgAction::Append => match scalar_to_text(value) {
            Some(single) => vec![single],
            None => list_to_text(value).ok_or(r#"must be a list, such as ["a", "b"]"#)?,
        },
        _ => vec![scalar_to_text(value).ok_or("must be a string or a number")?],
    };
    if values.iter().any(|value| value.starts_with("~/")) {
        return Err("must have a whole path, since only a shell knows ~");
    }
    Ok(values.iter().map(|value| format!("--{key}={value}")).collect())
}

/// Returns a string or a number as it would be typed on a command line. Returns `None` for any other value.
fn scalar_to_text(value: &DeValue<'_>) -> Option<String> {
    match value {
        DeValue::String(text) => Some(text.to_string()),
        DeValue::Integer(number) => Some(i64::from_str_radix(number.as_str(), number.radix()).ok()?.to_string()),
        DeValue::Float(number) => Some(number.as_str().into()),
        _ => None,
    }
}

/// Returns the items of a list of strings and numbers as text. Returns `None` for any other value.
fn list_to_text(value: &DeValue<'_>) -> Option<Vec<String>> {
    value.as_array()?.iter().map(|item| scalar_to_text(item.get_ref())).collect()
}
