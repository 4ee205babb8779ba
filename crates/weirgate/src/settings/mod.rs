//! A server's settings come from its flags; else from `WEIRGATE_` variables; else from its config file.

pub mod access;
pub mod file;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::parser::ValueSource;
use clap::{ArgAction, ArgMatches};
use toml::de::DeValue;
use weirgate_api::Error;

use crate::flags::variable;

pub fn variable_of(key: &str) -> String {
    format!("WEIRGATE_{}", key.to_uppercase().replace('-', "_"))
}

/// The words to add to a command line, for the settings that it does not give.
pub fn not_given<Flags: clap::Args>(given: &ArgMatches) -> Result<Vec<OsString>, Error> {
    let advise = |key: &str, value: &DeValue<'_>| match (key, value) {
        ("pool" | "pipeline", _) => Some("that is for `weirgate work --config`, in a file of its own".into()),
        ("token", _) => Some("tokens have a file of their own, which the key `tokens` names".into()),
        (_, DeValue::Table(_)) => Some("keys go at the top, under no [heading]".into()),
        _ => None,
    };
    let path = given.get_one::<PathBuf>("config").cloned().or_else(|| variable("WEIRGATE_CONFIG").map(PathBuf::from));
    let read =
        |path: PathBuf| file::read(&path, |all| file::words_by_key::<Flags>(all, "a server's config file", advise));
    let (in_file, mut words) = (path.map(read).transpose()?.unwrap_or_default(), Vec::new());
    if in_file.iter().any(|(key, _)| key == "config") {
        return Err(Error::invalid("one config file cannot name another; take its key `config` out"));
    }
    for flag in file::parser::<Flags>().get_arguments() {
        let (key, name) = (file::key_of(flag), variable_of(file::key_of(flag)));
        match variable(&name) {
            _ if given
                .value_source(flag.get_id().as_str())
                .is_some_and(|source| source != ValueSource::DefaultValue) => {}
            Some(value) => words.extend(
                word_of::<Flags>(flag, value)
                    .map_err(|cause| Error::invalid(format!("{name} cannot have that value: {cause}")))?,
            ),
            None => words
                .extend(in_file.iter().filter(|(known, _)| known == key).flat_map(|(_, words)| words).map(Into::into)),
        }
    }
    Ok(words)
}

fn word_of<Flags: clap::Args>(flag: &clap::Arg, value: OsString) -> Result<Option<OsString>, String> {
    let mut word = OsString::from(format!("--{}", file::key_of(flag)));
    match (flag.get_action(), value.to_str()) {
        (ArgAction::SetTrue, Some("true" | "1")) => {}
        (ArgAction::SetTrue, Some("false" | "0")) => return Ok(None),
        (ArgAction::SetTrue, _) => return Err("give true or false".into()),
        _ => word.extend(["=".into(), value]),
    }
    file::check::<Flags>(&[&word]).map(|()| Some(word))
}

/// Only a warning, since other programs may set such variables, as Kubernetes does.
pub fn warn_of_misspelt_variables<Flags: clap::Args>() {
    let known = Vec::from_iter(file::keys_of::<Flags>().iter().map(|key| variable_of(key)));
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    for name in names.filter(|name| !known.contains(name) && name != "WEIRGATE_TOKEN") {
        if let Some(meant) = known.iter().find(|known| strsim::damerau_levenshtein(known, &name) <= 2) {
            tracing::warn!("{name} is no setting; did you mean {meant}?");
        }
    }
}
