//! Tries what a node would need, and changes nothing.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{Access, access};
use serde_json::json;
use weirgate_api::limits;
use weirgate_api::text::count;
use weirgate_log::{Error, Log, SharedLog, StreamLayout};
use weirgate_log_embedded::Embedded;
use weirgate_log_kafka::Kafka;
use weirgate_node::{DEFAULT_LAYOUT, GroupNeeds, Location, Needs, Store, needs_of_cluster};

use super::serve;
use crate::flags::{Format, Target, position};
use crate::{Exit, listen};

const EXAMPLES: &str = "\
It takes the flags of `serve`, and changes nothing. On Kafka it also checks every group that exists.
The exit status is 1 if anything failed.

Examples:
  weirgate doctor --data /var/lib/weirgate
  weirgate doctor --kafka kafka-1:9093 -F client.properties orders payments --group billing";

/// Say what a node would lack: topics, settings and rights, with the commands that mend each
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[group(skip)]
pub struct Args {
    /// On Kafka, topics that a group is to read
    #[arg(value_name = "STREAM")]
    streams: Vec<String>,

    /// That group's name
    #[arg(long, default_value = "default", requires = "streams")]
    group: String,

    /// Where it is to start. For kafka-group:NAME, that Kafka group is checked
    #[arg(long, value_name = "POS", value_parser = position, requires = "streams")]
    from: Option<String>,

    /// The Kafka group that it is to be mirrored to [default: CLUSTER.STREAM.GROUP]
    #[arg(long, value_name = "NAME", requires = "streams")]
    kafka_group: Option<String>,

    #[command(flatten)]
    serve: serve::Args,
}

struct Report {
    format: Format,
    failures: u64,
}

impl Report {
    fn say(&mut self, status: &str, check: &str, detail: impl Display) {
        for detail in detail.to_string().lines() {
            self.failures += u64::from(status == "failed");
            let object = json!({"check": check, "status": status, "detail": detail});
            let _ = self.format.print([object], || format!("{status:<8}{check}: {detail}"));
        }
    }

    fn judge<T>(&mut self, check: &str, result: Result<T, impl Display>, if_ok: impl Display) -> Option<T> {
        result.inspect(|_| self.say("ok", check, if_ok)).inspect_err(|error| self.say("failed", check, error)).ok()
    }
}

pub async fn run(args: Args, target: Target, format: Format) -> anyhow::Result<Exit> {
    let (data, mut report) = (args.serve.check(&target)?, Report { format, failures: 0 });
    args.streams.iter().try_for_each(|stream| limits::check_stream_name(stream))?;
    limits::check_group_name(&args.group)?;
    let serve::Args { listen, insecure, node, .. } = &args.serve;
    if node.access.has_keys() {
        report.judge(
            "access",
            node.access.read(target.authority().as_deref(), node.is_on_kafka()),
            "its files can be used",
        );
    }
    match listen::resolve(listen, *insecure, &node.access).await {
        Err(error) => report.say("failed", "address", error),
        Ok(addresses) => match listen::bind(listen, &addresses).await {
            Ok(_) => report.say("ok", "address", format!("{listen} is free")),
            // It may be the very node that is asked about.
            Err(error) => report.say("warning", "address", error),
        },
    }
    if node.is_on_kafka() {
        check_kafka(&mut report, &args).await;
    } else {
        check_folder(&mut report, &data);
    }
    match node.config().store {
        Some(Location::Folder(path)) => {
            report.judge(&format!("store {}", path.display()), may_write_in(&path, "--store"), "it can be written");
        }
        Some(s3) => {
            _ = report.judge(
                &format!("store {s3}"),
                Store::try_out(&s3).await,
                "files can be written, read, listed and deleted",
            )
        }
        None => {}
    }
    if node.is_on_kafka() && node.has_store() {
        report.judge(
            &format!("folder {}", data.display()),
            may_write_in(&data, "--data"),
            "it can take copies of tables' files",
        );
    }
    if report.failures > 0 {
        tracing::error!("{} to mend", count(report.failures, "thing"));
    }
    Ok(if report.failures == 0 { Exit::Done } else { Exit::Failed })
}

fn check_folder(report: &mut Report, data: &Path) {
    let check = &format!("folder {}", data.display());
    if Embedded::is_at(data) {
        return match Embedded::open(data) {
            Err(held @ Error::Locked { .. }) => report.say("warning", check, held),
            opened => {
                drop(report.judge(check, opened, "it opens; its logs are not checked until `weirgate serve` starts"))
            }
        };
    }
    report.judge(check, may_write_in(data, "--data"), "it can be made");
}

fn may_write_in(folder: &Path, flag: &str) -> Result<(), String> {
    let nearest = folder.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
    let explain = |error| format!("cannot write in {} ({error}); name another folder with {flag}", nearest.display());
    access(nearest.join("."), Access::WRITE_OK | Access::EXEC_OK).map_err(explain)
}

async fn check_kafka(report: &mut Report, args: &Args) -> Option<()> {
    let Args { streams, group, from, kafka_group, serve: serve::Args { node: flags, .. } } = args;
    let settings = report.judge("settings", flags.kafka_settings(), "they can be read")?;
    settings.warnings.iter().for_each(|warning| report.say("warning", "settings", warning));
    let answers = format!("{} answers", settings.brokers());
    let kafka = Arc::new(report.judge("brokers", Kafka::connect(settings, flags.manage_topics).await, answers)?);

    let config = flags.config();
    let mut groups: Vec<_> = streams.iter().map(|stream| GroupNeeds::by_default(&config, stream, group)).collect();
    kafka_group.iter().for_each(|name| groups.iter_mut().for_each(|group| group.kafka_group.clone_from(name)));
    let (journal, layout) = config.journal(&*kafka);
    if check_topic(report, &kafka, &journal, &Kafka::JOURNAL_RIGHTS, Some(layout)).await {
        let check = &format!("state in {journal}");
        match kafka.check_journal(&journal).await {
            Ok(warnings) if !warnings.is_empty() => report.say("warning", check, warnings.join("\n")),
            verdict => drop(report.judge(check, verdict, "the topic's settings keep it safe")),
        }
        let needs = report.judge(check, needs_of_cluster(kafka.clone(), &config).await, "it can be read");
        if let Some(Needs { groups: existing, store }) = needs {
            groups.retain(|new| !existing.iter().any(|old| (&old.stream, &old.name) == (&new.stream, &new.name)));
            groups.extend(existing);
            store.and_then(|checked| report.judge("store", checked, "this cluster may use it"));
        }
    }

    let each = |name: fn(&GroupNeeds) -> &str| groups.iter().map(name).collect::<BTreeSet<_>>();
    let rights: &[_] = if flags.manage_topics { &["Read", "Delete", "Alter", "AlterConfigs"] } else { &["Read"] };
    for topic in each(|group| &group.stream) {
        check_topic(report, &kafka, topic, rights, None).await;
    }
    for topic in each(|group| &group.dead_letters) {
        check_topic(report, &kafka, topic, &["Read", "Write"], Some(DEFAULT_LAYOUT)).await;
    }
    for mirror in each(|group| &group.kafka_group) {
        report.judge(
            &format!("Kafka group {mirror}"),
            kafka.check_may_commit(mirror).await,
            "progress can be mirrored to it",
        );
    }
    if let Some(old) = from.as_ref().and_then(|from| from.strip_prefix("kafka-group:")) {
        check_takeover(report, &kafka, old, streams).await;
    }
    if flags.manage_topics {
        report.judge("truncation", kafka.check_may_list_groups().await, "other programs' groups can be seen");
    }
    Some(())
}

async fn check_takeover(report: &mut Report, kafka: &Kafka, group: &str, topics: &[String]) -> Option<()> {
    let check = &format!("starting from Kafka group {group}");
    if report.judge(check, kafka.has_members(group).await, "it can be described")? {
        report.say("warning", check, "it has members, which must stop first");
    }
    for topic in topics {
        let offsets =
            kafka.offsets_of(group, &kafka.stream(topic).await.ok()?).await.map_err(|error| error.to_string());
        let none = || format!("it has no offsets in topic {topic}; check its name");
        report.judge(
            check,
            offsets.and_then(|offsets| offsets.into_values().next().ok_or_else(none)),
            format!("it has offsets in topic {topic}"),
        );
    }
    Some(())
}

/// `layout` is for a topic that weirgate would make. True if it exists, with all the rights.
async fn check_topic(
    report: &mut Report,
    kafka: &Kafka,
    topic: &str,
    rights: &[&'static str],
    layout: Option<StreamLayout>,
) -> bool {
    let (check, missing) = (&format!("topic {topic}"), kafka.missing_rights(topic, rights).await);
    // Kafka does not say whether a topic exists to one who has no right on it.
    let may_be_absent = matches!(kafka.stream(topic).await, Err(Error::NoSuchStream(_) | Error::Denied(_)));
    if let Some(layout) = layout.filter(|_| may_be_absent) {
        report.judge(check, kafka.check_may_create(topic, layout).await, "it will be made when it is needed");
    }
    match missing {
        Ok(missing) if missing.is_empty() => {
            report.say("ok", check, format!("it allows {}", rights.join(", ")));
            return true;
        }
        Ok(missing) => missing.iter().for_each(|error| report.say("failed", check, error)),
        Err(Error::NoSuchStream(_)) if layout.is_some() => {}
        Err(Error::NoSuchStream(_)) => report.say("failed", check, "it does not exist; check its name"),
        Err(error) => report.say("failed", check, error),
    }
    false
}
