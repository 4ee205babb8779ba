//! Implements `weirgate doctor`, which checks everything that a node would need, and changes nothing.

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
use weirgate_node::{Config, DEFAULT_LAYOUT, GroupNeeds, Location, Needs, Store, needs_of_cluster};

use super::serve;
use crate::flags::{Format, Target, position};
use crate::hosting::NodeFlags;
use crate::{Exit, listen, registry};

const EXAMPLES: &str = "\
It takes the flags of `serve`, and changes nothing. A port or folder that is in use is only a warning,
so that you can check a node that is running. On Kafka it also checks every group that exists.
The exit status is 1 if anything failed.

Examples:
  weirgate doctor --data /var/lib/weirgate
  weirgate doctor --kafka kafka-1:9093 -F client.properties orders payments --group billing";

/// Check the topics, settings and rights that a node needs, and print a fix for each problem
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

/// Prints the result of each check as soon as it is known, and counts the failures.
struct Report {
    format: Format,
    failures: u64,
}

impl Report {
    fn pass(&self, check: &str, detail: impl Display) {
        self.print("ok", check, &detail.to_string());
    }

    fn warn(&self, check: &str, detail: impl Display) {
        self.print("warning", check, &detail.to_string());
    }

    /// Prints a failed check. Each line of `detail` counts as one failure.
    fn fail(&mut self, check: &str, detail: impl Display) {
        let detail = detail.to_string();
        self.failures += detail.lines().count() as u64;
        self.print("failed", check, &detail);
    }

    /// Prints a pass with the detail `if_ok`, or a failure with the error. Returns the result's value if it has one.
    fn record<T>(&mut self, check: &str, result: Result<T, impl Display>, if_ok: impl Display) -> Option<T> {
        match result {
            Ok(value) => {
                self.pass(check, if_ok);
                Some(value)
            }
            Err(error) => {
                self.fail(check, error);
                None
            }
        }
    }

    /// Prints one line of the report for each line of `detail`.
    fn print(&self, status: &str, check: &str, detail: &str) {
        for line in detail.lines() {
            let object = json!({"check": check, "status": status, "detail": line});
            let _ = self.format.print([object], || format!("{status:<8}{check}: {line}"));
        }
    }
}

pub async fn run(args: Args, target: Target, format: Format) -> anyhow::Result<Exit> {
    let data = args.serve.check(&target)?;
    for stream in &args.streams {
        limits::check_stream_name(stream)?;
    }
    limits::check_group_name(&args.group)?;

    let mut report = Report { format, failures: 0 };
    let node = &args.serve.node;
    if node.access.has_keys() {
        let keys = node.access.read_keys(target.tls_ca_file().as_deref(), node.is_on_kafka());
        report.record("access", keys, "its files can be used");
    }
    check_address(&mut report, &args.serve).await;
    if node.is_on_kafka() {
        check_kafka(&mut report, &args).await;
    } else {
        check_data_folder(&mut report, &data);
    }
    check_registry(&mut report, node, &target).await;
    if let Some(location) = node.config().store {
        check_store(&mut report, &location).await;
    }
    if node.is_on_kafka() && node.has_store() {
        let check = format!("folder {}", data.display());
        report.record(&check, check_may_write_in(&data, "--data"), "it can take copies of tables' files");
    }

    if report.failures > 0 {
        tracing::error!("{} to fix", count(report.failures, "thing"));
        return Ok(Exit::Failed);
    }
    Ok(Exit::Done)
}

/// Checks that a server may listen on the address of `--listen`, and that the address is free.
async fn check_address(report: &mut Report, serve: &serve::Args) {
    let addresses = match listen::resolve(&serve.listen, serve.insecure, &serve.node.access).await {
        Ok(addresses) => addresses,
        Err(error) => {
            report.fail("address", error);
            return;
        }
    };
    match listen::bind(&serve.listen, &addresses).await {
        Ok(_) => report.pass("address", format!("{} is free", serve.listen)),
        // This is only a warning, because the node that the user asks about may itself be listening there.
        Err(error) => report.warn("address", error),
    }
}

/// Checks that the embedded log's data folder opens, or that it can be created if it does not exist.
fn check_data_folder(report: &mut Report, data: &Path) {
    let check = &format!("folder {}", data.display());
    if !Embedded::is_at(data) {
        report.record(check, check_may_write_in(data, "--data"), "it can be made");
        return;
    }
    match Embedded::open(data) {
        Ok(_) => report.pass(check, "it opens; its logs are not checked until `weirgate serve` starts"),
        Err(error @ Error::Locked { .. }) => report.warn(check, error),
        Err(error) => report.fail(check, error),
    }
}

/// Checks the schema registry's settings, and that it accepts them. It prints no result if there is no registry.
async fn check_registry(report: &mut Report, flags: &NodeFlags, target: &Target) {
    let check = "schema registry";
    // `check_kafka` has already reported settings that cannot be read.
    let Ok(given) = flags.given_settings() else { return };
    match registry::open_with(target, given, |warning| report.warn(check, warning)) {
        Ok(None) => {}
        Ok(Some(registry)) => {
            report.record(check, registry.check().await, format!("{} answers", registry.address()));
        }
        Err(error) => report.fail(check, error),
    }
}

/// Checks that tables' files can be kept at `location`.
async fn check_store(report: &mut Report, location: &Location) {
    if let Location::Folder(path) = location {
        let check = format!("store {}", path.display());
        report.record(&check, check_may_write_in(path, "--store"), "it can be written");
    } else {
        let check = format!("store {location}");
        report.record(&check, Store::try_out(location).await, "files can be written, read, listed and deleted");
    }
}

/// Checks that this process may write in `folder`, or in its nearest ancestor if `folder` does not exist yet. The error
/// tells the user to change `flag`.
fn check_may_write_in(folder: &Path, flag: &str) -> Result<(), String> {
    let nearest = folder.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
    let explain = |error| format!("cannot write in {} ({error}); name another folder with {flag}", nearest.display());
    access(nearest.join("."), Access::WRITE_OK | Access::EXEC_OK).map_err(explain)
}

/// Checks the brokers, the journal's topic, and the rights that the cluster's groups and the user's new ones need.
async fn check_kafka(report: &mut Report, args: &Args) {
    let flags = &args.serve.node;
    let Some(kafka) = connect_to_kafka(report, flags).await else { return };
    let config = flags.config();
    let existing_groups = check_journal(report, &kafka, &config).await;

    // If a group that the user names exists already, it is checked with its real settings and not with the defaults.
    let mut groups = groups_named_by_user(args, &config);
    groups.retain(|new| !existing_groups.iter().any(|old| old.stream == new.stream && old.name == new.name));
    groups.extend(existing_groups);
    check_groups(report, &kafka, flags, &groups).await;

    if let Some(old_group) = args.from.as_ref().and_then(|from| from.strip_prefix("kafka-group:")) {
        check_takeover(report, &kafka, old_group, &args.streams).await;
    }
    if flags.manage_topics {
        report.record("truncation", kafka.check_may_list_groups().await, "other programs' groups can be seen");
    }
}

/// Reads the Kafka client's settings, and connects to the brokers. Returns `None` after it has reported a failure.
async fn connect_to_kafka(report: &mut Report, flags: &NodeFlags) -> Option<Arc<Kafka>> {
    let settings = report.record("settings", flags.kafka_settings(), "they can be read")?;
    for warning in &settings.warnings {
        report.warn("settings", warning);
    }
    let if_ok = format!("{} answers", settings.brokers());
    let kafka = report.record("brokers", Kafka::connect(settings, flags.manage_topics).await, if_ok)?;
    Some(Arc::new(kafka))
}

/// Returns what the group of `--group` would need on each of the streams on the command line.
fn groups_named_by_user(args: &Args, config: &Config) -> Vec<GroupNeeds> {
    let mut groups = Vec::new();
    for stream in &args.streams {
        let mut group = GroupNeeds::by_default(config, stream, &args.group);
        if let Some(kafka_group) = &args.kafka_group {
            group.kafka_group.clone_from(kafka_group);
        }
        groups.push(group);
    }
    groups
}

/// Checks the journal's topic, and that the cluster may use the store. Returns the groups that the cluster already has,
/// or none if its journal does not exist or cannot be read.
async fn check_journal(report: &mut Report, kafka: &Arc<Kafka>, config: &Config) -> Vec<GroupNeeds> {
    let (journal, layout) = config.journal(&**kafka);
    let is_usable = check_topic(report, kafka, &journal, &Kafka::JOURNAL_RIGHTS, Some(layout)).await;
    if !is_usable {
        return Vec::new();
    }
    let check = &format!("state in {journal}");
    match kafka.check_journal(&journal).await {
        Ok(warnings) if warnings.is_empty() => report.pass(check, "the topic's settings keep it safe"),
        Ok(warnings) => report.warn(check, warnings.join("\n")),
        Err(error) => report.fail(check, error),
    }
    let needs = needs_of_cluster(kafka.clone(), config).await;
    let Some(Needs { groups, store }) = report.record(check, needs, "it can be read") else { return Vec::new() };
    if let Some(store_result) = store {
        report.record("store", store_result, "this cluster may use it");
    }
    groups
}

/// Checks the rights on each topic that `groups` read, on their topics of dead letters, and on the Kafka groups that
/// their progress is mirrored to.
async fn check_groups(report: &mut Report, kafka: &Kafka, flags: &NodeFlags, groups: &[GroupNeeds]) {
    let rights: &[_] = if flags.manage_topics { &["Read", "Delete", "Alter", "AlterConfigs"] } else { &["Read"] };
    let topics: BTreeSet<&str> = groups.iter().map(|group| group.stream.as_str()).collect();
    for topic in topics {
        check_topic(report, kafka, topic, rights, None).await;
    }
    let dead_letter_topics: BTreeSet<&str> = groups.iter().map(|group| group.dead_letters.as_str()).collect();
    for topic in dead_letter_topics {
        check_topic(report, kafka, topic, &["Read", "Write"], Some(DEFAULT_LAYOUT)).await;
    }
    let mirrors: BTreeSet<&str> = groups.iter().map(|group| group.kafka_group.as_str()).collect();
    for mirror in mirrors {
        let check = format!("Kafka group {mirror}");
        report.record(&check, kafka.check_may_commit(mirror).await, "progress can be mirrored to it");
    }
}

/// Checks that a new group can start where the Kafka consumer group `group` has stopped in each of `topics`.
async fn check_takeover(report: &mut Report, kafka: &Kafka, group: &str, topics: &[String]) {
    let check = &format!("starting from Kafka group {group}");
    let Some(has_members) = report.record(check, kafka.has_members(group).await, "it can be described") else { return };
    if has_members {
        report.warn(check, "it has members, which must stop first");
    }
    for topic in topics {
        // `check_groups` has already reported a topic that cannot be found.
        let Ok(stream) = kafka.stream(topic).await else { continue };
        match kafka.offsets_of(group, &stream).await {
            Ok(offsets) if offsets.is_empty() => {
                report.fail(check, format!("it has no offsets in topic {topic}; check its name"));
            }
            Ok(_) => report.pass(check, format!("it has offsets in topic {topic}")),
            Err(error) => report.fail(check, error),
        }
    }
}

/// Checks that the node has `rights` on `topic`. Returns true if the topic exists and no right is missing.
///
/// Pass a `layout` for a topic that weirgate creates when it needs it. If such a topic is missing, the check is whether
/// the node may create it.
async fn check_topic(
    report: &mut Report,
    kafka: &Kafka,
    topic: &str,
    rights: &[&'static str],
    layout: Option<StreamLayout>,
) -> bool {
    let check = &format!("topic {topic}");
    let missing_rights = kafka.missing_rights(topic, rights).await;
    // A denial may also hide a missing topic: Kafka does not tell a client with no right on a topic whether it exists.
    let may_be_absent = matches!(kafka.stream(topic).await, Err(Error::NoSuchStream(_) | Error::Denied(_)));
    if may_be_absent && let Some(layout) = layout {
        report.record(check, kafka.check_may_create(topic, layout).await, "it will be made when it is needed");
    }
    match missing_rights {
        Ok(denials) if denials.is_empty() => {
            report.pass(check, format!("it allows {}", rights.join(", ")));
            return true;
        }
        Ok(denials) => {
            for denial in denials {
                report.fail(check, denial);
            }
        }
        Err(Error::NoSuchStream(_)) if layout.is_some() => {}
        Err(Error::NoSuchStream(_)) => report.fail(check, "it does not exist; check its name"),
        Err(error) => report.fail(check, error),
    }
    false
}
