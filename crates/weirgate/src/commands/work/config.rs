//! Reads a config file. Each key becomes a flag, and is checked as one.

use std::io::Read;
use std::path::Path;

use clap::error::{ContextKind, ErrorKind};
use toml::Spanned;
use toml::de::{DeTable, DeValue};
use weirgate_api::{Error, text};
use weirgate_pool::MAX_PIPELINES;

use super::flags::{PipelineFlags, PoolFlags};

const MAX_BYTES: u64 = 1 << 20;

/// A byte of the file, and what is wrong there.
type Mistake = (usize, String);

pub fn read(path: &Path) -> Result<(PoolFlags, Vec<PipelineFlags>), Error> {
    let refuse = |cause: &dyn std::fmt::Display| Error::invalid(format!("cannot read {}: {cause}", path.display()));
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| refuse(&error))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(refuse(&"a config file may have 1MiB"));
    }
    // A byte-order mark overrides the encoding.
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed || text.contains('\0') {
        return Err(refuse(&"it is not UTF-8 text; save it as that"));
    }
    parse(&text).map_err(|(at, cause)| {
        let line = 1 + text::cut(&text, at).matches('\n').count();
        Error::invalid(format!("{}, line {line}: {}", path.display(), text::printable(cause.as_bytes())))
    })
}

fn parse(text: &str) -> Result<(PoolFlags, Vec<PipelineFlags>), Mistake> {
    let not_toml = |error: toml::de::Error| {
        (error.span().map_or(0, |span| span.start), format!("this is not TOML: {}", error.message()))
    };
    let (mut pool, mut pipelines) = (PoolFlags::default(), Vec::<PipelineFlags>::new());
    for (key, value) in DeTable::parse(text).map_err(not_toml)?.get_ref() {
        match (&**key.get_ref(), value.get_ref()) {
            ("pool", _) => pool = flags::<PoolFlags, PipelineFlags>(value, ["[pool]", "[[pipeline]]"])?,
            ("pipeline", DeValue::Array(tables)) => {
                for table in tables.iter() {
                    let pipeline = flags::<PipelineFlags, PoolFlags>(table, ["[[pipeline]]", "[pool]"])?;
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
                let advice = suggest(name, ["pool", "pipeline"].map(String::from))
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

fn parser<T: clap::Args>() -> clap::Command {
    T::augment_args(clap::Command::new("config").no_binary_name(true).disable_help_flag(true))
}

fn keys_of<T: clap::Args>() -> Vec<String> {
    parser::<T>().get_arguments().map(|flag| flag.get_long().unwrap_or(flag.get_id().as_str()).into()).collect()
}

fn suggest(name: &str, known: impl IntoIterator<Item = String>) -> Option<String> {
    let likeness = |known: &String| strsim::jaro(&name.to_lowercase(), known);
    let best = known.into_iter().max_by(|one, other| likeness(one).total_cmp(&likeness(other)))?;
    (likeness(&best) > 0.75).then(|| format!("did you mean `{best}`?"))
}

/// `names` are those of this table, and of the one that has `Other`'s keys.
fn flags<T: clap::Args, Other: clap::Args>(
    table: &Spanned<DeValue<'_>>,
    [name, other]: [&str; 2],
) -> Result<T, Mistake> {
    let start = table.span().start;
    let DeValue::Table(table) = table.get_ref() else {
        return Err((start, format!("write it as {name}, with its keys below")));
    };
    let (known, mut all) = (keys_of::<T>(), Vec::new());
    for (key, value) in table {
        let (at, key) = (key.span().start, &**key.get_ref());
        if !known.iter().any(|known| known == key) {
            let advice = keys_of::<Other>().iter().any(|known| known == key).then(|| format!("move it to {other}"));
            let advice = advice
                .or_else(|| suggest(key, known.clone()))
                .unwrap_or_else(|| format!("its keys are {}", known.join(", ")));
            return Err((at, format!("{name} has no key `{key}`; {advice}")));
        }
        let words = words(key, value.get_ref()).map_err(|advice| (at, format!("`{key}` {advice}")))?;
        if let Err(error) = parser::<T>().try_get_matches_from(&words)
            && error.kind() != ErrorKind::MissingRequiredArgument
        {
            return Err((at, format!("`{key}` cannot have that value: {}", cause(&error))));
        }
        all.push(words);
    }
    all.sort_by_key(|words| words.first().is_some_and(|first| first == "--"));
    let parsed = parser::<T>().try_get_matches_from(all.concat()).and_then(|matches| T::from_arg_matches(&matches));
    parsed.map_err(|_| (start, format!("this {name} needs a `stream`")))
}

fn words(key: &str, value: &DeValue<'_>) -> Result<Vec<String>, &'static str> {
    let scalar = |value: &DeValue<'_>| match value {
        DeValue::String(text) => Some(text.to_string()),
        DeValue::Integer(number) => Some(i64::from_str_radix(number.as_str(), number.radix()).ok()?.to_string()),
        DeValue::Float(number) => Some(number.as_str().into()),
        _ => None,
    };
    match (key, value) {
        ("command", _) => {
            let words = value.as_array().and_then(|words| words.iter().map(|word| scalar(word.get_ref())).collect());
            let words: Vec<_> = words.ok_or(r#"must be a list, such as ["python3", "worker.py"]"#)?;
            Ok([vec!["--".into()], words].concat())
        }
        ("each" | "insecure", _) => {
            Ok(Vec::from_iter(value.as_bool().ok_or("must be true or false")?.then(|| format!("--{key}"))))
        }
        _ => Ok(vec![format!("--{key}={}", scalar(value).ok_or("must be a string or a number")?)]),
    }
}

fn cause(error: &clap::Error) -> String {
    let choices = error.get(ContextKind::ValidValue).map(|choices| format!("give one of {choices}"));
    std::error::Error::source(error).map(ToString::to_string).or(choices).unwrap_or_else(|| error.kind().to_string())
}

#[test]
fn mistakes_are_named() {
    let good =
        "[pool]\ncommand = ['a', '-b']\nworkers = 1_6\nmin-share = 0\n[[pipeline]]\nstream = 's'\npriority = -1\n";
    let (pool, pipelines) = parse(good).unwrap();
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
        let (at, cause) = parse(&format!("{good}{more}")).err().unwrap();
        assert!(at >= good.len() && cause.contains(expected), "{more}: {at} {cause}");
    }
}
