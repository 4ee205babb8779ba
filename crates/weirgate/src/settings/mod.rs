//! Fills in a server's settings. A flag wins over a `WEIRGATE_` environment variable, which wins over the config file.
//!
//! Each setting is defined once, as a flag. Variables and config keys are turned into the command-line arguments that
//! would say the same, and clap parses those.

pub mod access;
pub mod file;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::parser::ValueSource;
use clap::{ArgAction, ArgMatches};
use toml::de::DeValue;
use weirgate_api::Error;

use self::file::Setting;
use crate::flags::env_var;

/// A variable whose name is at most this many edits away from a setting's variable is taken for a misspelling of it.
const MAX_MISSPELLING_EDITS: usize = 2;

/// Returns the environment variable for a setting, such as `WEIRGATE_TLS_CERT` for the key `tls-cert`.
fn variable_name(key: &str) -> String {
    format!("WEIRGATE_{}", key.to_uppercase().replace('-', "_"))
}

/// Returns the arguments to add to a command line for those `Flags` that it does not give, and that an environment
/// variable or the config file does. `given` is the parsed command line.
pub fn args_from_environment_and_file<Flags: clap::Args>(given: &ArgMatches) -> Result<Vec<OsString>, Error> {
    let file_settings = read_config_file::<Flags>(given)?;
    let mut args = Vec::new();
    for flag in file::parser::<Flags>().get_arguments() {
        let source = given.value_source(flag.get_id().as_str());
        let is_on_command_line = source.is_some_and(|source| source != ValueSource::DefaultValue);
        if is_on_command_line {
            continue;
        }
        let key = file::key_of(flag);
        let variable = variable_name(key);
        if let Some(value) = env_var(&variable) {
            let arg = arg_from_variable::<Flags>(flag, value)
                .map_err(|cause| Error::invalid(format!("{variable} cannot have that value: {cause}")))?;
            if let Some(arg) = arg {
                args.push(arg);
            }
        } else if let Some(setting) = file_settings.iter().find(|setting| setting.key == key) {
            args.extend(setting.args.iter().map(OsString::from));
        }
    }
    Ok(args)
}

/// Returns the settings in the file that `--config` or `WEIRGATE_CONFIG` names, or none if neither names a file.
fn read_config_file<Flags: clap::Args>(given: &ArgMatches) -> Result<Vec<Setting>, Error> {
    let path = given.get_one::<PathBuf>("config").cloned().or_else(|| env_var("WEIRGATE_CONFIG").map(PathBuf::from));
    let Some(path) = path else { return Ok(Vec::new()) };
    let settings =
        file::read(&path, |root| file::to_settings::<Flags>(root, "a server's config file", advice_for_unknown_key))?;
    if settings.iter().any(|setting| setting.key == "config") {
        return Err(Error::invalid("one config file cannot name another; take its key `config` out"));
    }
    Ok(settings)
}

/// Returns advice for a key that a server's config file cannot have, if the key is one of the common mistakes.
fn advice_for_unknown_key(key: &str, value: &DeValue<'_>) -> Option<String> {
    match (key, value) {
        ("pool" | "pipeline", _) => Some("that is for `weirgate work --config`, in a file of its own".into()),
        ("token", _) => Some("tokens have a file of their own, which the key `tokens` names".into()),
        (_, DeValue::Table(_)) => Some("keys go at the top, under no [heading]".into()),
        _ => None,
    }
}

/// Returns the argument that gives `flag` the `value` of its environment variable. Returns `None` for a switch that
/// the variable turns off, because leaving the switch out says the same.
fn arg_from_variable<Flags: clap::Args>(flag: &clap::Arg, value: OsString) -> Result<Option<OsString>, String> {
    let mut arg = OsString::from(format!("--{}", file::key_of(flag)));
    if matches!(flag.get_action(), ArgAction::SetTrue) {
        match value.to_str() {
            Some("true" | "1") => {}
            Some("false" | "0") => return Ok(None),
            _ => return Err("give true or false".into()),
        }
    } else {
        arg.push("=");
        arg.push(value);
    }
    file::check_args::<Flags>(&[&arg])?;
    Ok(Some(arg))
}

/// Warns of each environment variable whose name is close to that of a setting.
///
/// Such a variable is not an error, because other programs may set `WEIRGATE_` variables, as Kubernetes does.
pub fn warn_of_misspelt_variables<Flags: clap::Args>() {
    let known: Vec<String> = file::keys_of::<Flags>().iter().map(|key| variable_name(key)).collect();
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    for name in names {
        // `WEIRGATE_TOKEN` is a client's variable, though it is only one edit away from a server's `WEIRGATE_TOKENS`.
        if known.contains(&name) || name == "WEIRGATE_TOKEN" {
            continue;
        }
        let meant = known.iter().find(|known| strsim::damerau_levenshtein(known, &name) <= MAX_MISSPELLING_EDITS);
        if let Some(meant) = meant {
            tracing::warn!("{name} is not a setting; did you mean {meant}?");
        }
    }
}
