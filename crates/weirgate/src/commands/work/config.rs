//! Reads the config file of `work --config`, which has a `[pool]` table and one or more `[[pipeline]]` tables.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use toml::Spanned;
use toml::de::{DeTable, DeValue};
use weirgate_api::Error;
use weirgate_pool::MAX_PIPELINES;

use super::flags::{PipelineFlags, PoolFlags};
use crate::settings::file::{self, FileError};

/// Holds the settings of a pool and of its pipelines, as flags.
pub struct PoolConfig {
    pub pool: PoolFlags,
    pub pipelines: Vec<PipelineFlags>,
}

/// Remembers what a pool's config file said when the pool started.
///
/// A pool does not take up changes in the file at SIGHUP. It compares the file with this copy, to tell the user so.
pub struct ConfigAtStart {
    path: PathBuf,
    /// This maps the name of each setting, such as `pool.workers`, to its value as text.
    settings: BTreeMap<String, String>,
}

/// Reads the config file at `path`. Returns its settings, and a copy of them for noticing later changes to the file.
pub fn read(path: &Path) -> Result<(PoolConfig, ConfigAtStart), Error> {
    file::read(path, |root| {
        let config = parse_config(root)?;
        let at_start = ConfigAtStart { path: path.into(), settings: settings_by_name(root) };
        Ok((config, at_start))
    })
}

impl ConfigAtStart {
    /// Reads the file again, and logs an error that names each setting which has changed since the pool started.
    pub fn report_ignored_changes(&self) {
        let current = match file::read(&self.path, |root| Ok(settings_by_name(root))) {
            Ok(current) => current,
            Err(error) => {
                tracing::error!("{error}. The pool keeps the settings that it started with");
                return;
            }
        };
        let names: BTreeSet<&String> = self.settings.keys().chain(current.keys()).collect();
        let changed: Vec<String> =
            names.into_iter().filter(|name| self.settings.get(*name) != current.get(*name)).cloned().collect();
        if !changed.is_empty() {
            let path = self.path.display();
            let changed = changed.join(", ");
            tracing::error!(
                "these changes to {path} are not applied, and take a restart: {changed}. The pool keeps the settings that it started with"
            );
        }
    }
}

/// Returns every value in the file as text, under a name such as `pool.workers` or `pipeline[2].stream`.
fn settings_by_name(root: &DeTable<'_>) -> BTreeMap<String, String> {
    let mut settings = BTreeMap::new();
    for (key, value) in root {
        flatten(key.get_ref().to_string(), value.get_ref(), &mut settings);
    }
    settings
}

/// Adds `value` to `settings` under `name`. A table or a list adds each of its items, and lists count from 1.
fn flatten(name: String, value: &DeValue<'_>, settings: &mut BTreeMap<String, String>) {
    match value {
        DeValue::Table(table) => {
            for (key, item) in table {
                flatten(format!("{name}.{}", key.get_ref()), item.get_ref(), settings);
            }
        }
        DeValue::Array(list) => {
            for (index, item) in list.iter().enumerate() {
                flatten(format!("{name}[{}]", index + 1), item.get_ref(), settings);
            }
        }
        scalar => {
            settings.insert(name, format!("{scalar:?}"));
        }
    }
}

/// Returns a function that gives advice on an unknown key: to move it to `other_table`, if it is a key of `Other`.
fn advise_moving_to<Other: clap::Args>(other_table: &str) -> impl Fn(&str, &DeValue<'_>) -> Option<String> {
    move |key, _| {
        let belongs_there = file::keys_of::<Other>().iter().any(|known| known == key);
        belongs_there.then(|| format!("move it to {other_table}"))
    }
}

/// Converts the root table of a config file.
fn parse_config(root: &DeTable<'_>) -> Result<PoolConfig, FileError> {
    let mut pool = PoolFlags::default();
    let mut pipelines: Vec<PipelineFlags> = Vec::new();
    for (key, value) in root {
        let at_byte = key.span().start;
        let key: &str = key.get_ref();
        match (key, value.get_ref()) {
            ("pool", _) => pool = file::to_flags(value, "[pool]", advise_moving_to::<PipelineFlags>("[[pipeline]]"))?,
            ("pipeline", DeValue::Array(tables)) => {
                for table in tables.iter() {
                    let pipeline = parse_pipeline(table, &pipelines)?;
                    pipelines.push(pipeline);
                }
            }
            ("pipeline", _) => return Err(FileError::new(at_byte, "write [[pipeline]], with two pairs of brackets")),
            _ => {
                let advice = file::suggest(key, ["pool", "pipeline"].map(String::from))
                    .unwrap_or("keys go under [pool] or [[pipeline]]".into());
                return Err(FileError::new(at_byte, format!("`{key}` is not known here; {advice}")));
            }
        }
    }
    if !(1..=MAX_PIPELINES).contains(&pipelines.len()) {
        let message = format!("the file must have from 1 to {MAX_PIPELINES} [[pipeline]] tables, each with a `stream`");
        return Err(FileError::new(0, message));
    }
    Ok(PoolConfig { pool, pipelines })
}

/// Converts one `[[pipeline]]` table. It is refused if one of the `earlier` pipelines has the same stream and group.
fn parse_pipeline(table: &Spanned<DeValue<'_>>, earlier: &[PipelineFlags]) -> Result<PipelineFlags, FileError> {
    let pipeline: PipelineFlags = file::to_flags(table, "[[pipeline]]", advise_moving_to::<PoolFlags>("[pool]"))?;
    let is_duplicate = earlier.iter().any(|other| other.stream == pipeline.stream && other.group() == pipeline.group());
    if is_duplicate {
        let message = "an earlier pipeline has this stream and group; give each its own group";
        return Err(FileError::new(table.span().start, message));
    }
    Ok(pipeline)
}

#[test]
fn mistakes_are_named() {
    let good =
        "[pool]\ncommand = ['a', '-b']\nworkers = 1_6\nmin-share = 0\n[[pipeline]]\nstream = 's'\npriority = -1\n";
    let PoolConfig { pool, pipelines } = file::parse(good, parse_config).unwrap();
    assert_eq!(
        (pool.command.len(), pool.workers, pool.min_share, pipelines[0].priority),
        (2, Some(16), Some(0.0), Some(-1))
    );
    for (more, expected) in [
        ("max_workers = 2", "did you mean `max-workers`?"),
        ("window = 2", "move it to [pool]"),
        ("timeout = 30", "give a unit"),
        ("order = 'keys'", "give one of key, partition, none"),
        ("weight = 0", "`weight` cannot have that value: give a whole number"),
        ("weight = [1]", "must be a string or a number"),
        ("order = key", "this is not TOML"),
        ("[[pipeline]]\nstream = 's'", "give each its own group"),
        ("[[pipeline]]\ngroup = 'g'", "needs a `stream`"),
        ("[[pipelines]]", "did you mean `pipeline`?"),
    ] {
        let FileError { at_byte, message } = file::parse(&format!("{good}{more}"), parse_config).err().unwrap();
        assert!(at_byte >= good.len() && message.contains(expected), "{more}: {at_byte} {message}");
    }
}
