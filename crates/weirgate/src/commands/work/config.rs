//! The config file of a pool.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use toml::de::{DeTable, DeValue};
use weirgate_api::Error;
use weirgate_pool::MAX_PIPELINES;

use super::flags::{PipelineFlags, PoolFlags};
use crate::settings::file::{self, Mistake};

pub fn read(path: &Path) -> Result<((PoolFlags, Vec<PipelineFlags>), AsStarted), Error> {
    file::read(path, |all| Ok((take(all)?, AsStarted { path: path.into(), settings: settings_by_name(all) })))
}

/// This is what a pool's file said when the pool started. A SIGHUP does not apply changes to it, so it names them.
pub struct AsStarted {
    path: PathBuf,
    settings: BTreeMap<String, String>,
}

impl AsStarted {
    pub fn refuse_changes(&self) {
        let now = match file::read(&self.path, |all| Ok(settings_by_name(all))) {
            Ok(now) => now,
            Err(error) => return tracing::error!("{error}. The pool keeps the settings that it started with"),
        };
        let names = BTreeSet::from_iter(self.settings.keys().chain(now.keys()));
        let changed =
            Vec::from_iter(names.into_iter().filter(|name| self.settings.get(*name) != now.get(*name)).cloned());
        if !changed.is_empty() {
            let (path, changed) = (self.path.display(), changed.join(", "));
            tracing::error!(
                "these changes to {path} are not applied, and take a restart: {changed}. The pool keeps the settings that it started with"
            );
        }
    }
}

/// Names each setting as `pool.workers` or `pipeline[2].stream`.
fn settings_by_name(all: &DeTable<'_>) -> BTreeMap<String, String> {
    let mut settings = BTreeMap::new();
    all.iter().for_each(|(key, value)| flatten(key.get_ref().to_string(), value.get_ref(), &mut settings));
    settings
}

fn flatten(name: String, value: &DeValue<'_>, settings: &mut BTreeMap<String, String>) {
    match value {
        DeValue::Table(table) => {
            table
                .iter()
                .for_each(|(key, value)| flatten(format!("{name}.{}", key.get_ref()), value.get_ref(), settings));
        }
        DeValue::Array(list) => {
            (1..)
                .zip(list.iter())
                .for_each(|(number, value)| flatten(format!("{name}[{number}]"), value.get_ref(), settings));
        }
        plain => _ = settings.insert(name, format!("{plain:?}")),
    }
}

fn move_to<Other: clap::Args>(other: &str) -> impl Fn(&str, &DeValue<'_>) -> Option<String> {
    move |key, _| file::keys_of::<Other>().iter().any(|known| known == key).then(|| format!("move it to {other}"))
}

fn take(all: &DeTable<'_>) -> Result<(PoolFlags, Vec<PipelineFlags>), Mistake> {
    let (mut pool, mut pipelines) = (PoolFlags::default(), Vec::<PipelineFlags>::new());
    for (key, value) in all {
        match (&**key.get_ref(), value.get_ref()) {
            ("pool", _) => pool = file::flags(value, "[pool]", move_to::<PipelineFlags>("[[pipeline]]"))?,
            ("pipeline", DeValue::Array(tables)) => {
                for table in tables.iter() {
                    let pipeline: PipelineFlags = file::flags(table, "[[pipeline]]", move_to::<PoolFlags>("[pool]"))?;
                    if pipelines
                        .iter()
                        .any(|other| (&other.stream, other.group()) == (&pipeline.stream, pipeline.group()))
                    {
                        return Err((
                            table.span().start,
                            "an earlier pipeline has this stream and group; give each its own group".into(),
                        ));
                    }
                    pipelines.push(pipeline);
                }
            }
            ("pipeline", _) => return Err((key.span().start, "write [[pipeline]], with two pairs of brackets".into())),
            (name, _) => {
                let advice = file::suggest(name, ["pool", "pipeline"].map(String::from))
                    .unwrap_or("keys go under [pool] or [[pipeline]]".into());
                return Err((key.span().start, format!("`{name}` is not known here; {advice}")));
            }
        }
    }
    match pipelines.len() {
        1..=MAX_PIPELINES => Ok((pool, pipelines)),
        _ => {
            Err((0, format!("the file must have from 1 to {MAX_PIPELINES} [[pipeline]] tables, each with a `stream`")))
        }
    }
}

#[test]
fn mistakes_are_named() {
    let good =
        "[pool]\ncommand = ['a', '-b']\nworkers = 1_6\nmin-share = 0\n[[pipeline]]\nstream = 's'\npriority = -1\n";
    let (pool, pipelines) = file::parse(good, take).unwrap();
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
        let (at, cause) = file::parse(&format!("{good}{more}"), take).err().unwrap();
        assert!(at >= good.len() && cause.contains(expected), "{more}: {at} {cause}");
    }
}
