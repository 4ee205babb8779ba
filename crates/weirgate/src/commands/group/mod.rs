//! Implements `weirgate group`, which creates, shows, changes and deletes groups, and deals with their failed records.

pub mod describe;
mod flags;

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use anyhow::ensure;
use bytes::Bytes;
use serde_json::json;
use weirgate_api::select_records::Selection;
use weirgate_api::text::count;
use weirgate_api::*;
use weirgate_client::Client;
use weirgate_wording::json;

pub use self::flags::GroupFlags;
use super::call;
use crate::Exit;
use crate::flags::{Format, POSITIONS, SeekFlags, position};
use crate::terminal::confirm_deletion;

const EXAMPLES: &str = "\
Examples:
  weirgate group show orders billing                   what is held, and why
  weirgate group retry orders billing --key c-7        run its held record now
  weirgate group skip orders billing --key c-7         make it a dead letter, and go on
  weirgate group redrive orders billing                run the dead letters again
  weirgate group seek orders billing --to @-2h --dry-run
  weirgate group set orders billing --attempts unlimited";

#[derive(clap::Args)]
pub struct Name {
    stream: String,
    group: String,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("which").required(true))]
pub struct Select {
    #[command(flatten)]
    name: Name,
    /// The record that this key waits for
    #[arg(long, group = "which")]
    key: Option<OsString>,
    /// The record at this offset; give --partition if there are several
    #[arg(long, value_name = "N", group = "which")]
    offset: Option<u64>,
    /// Every held or delayed record
    #[arg(long, group = "which")]
    all: bool,
    /// Only in this partition
    #[arg(long, value_name = "P")]
    partition: Option<u32>,
}

/// Inspect and steer the groups that share a stream
#[derive(clap::Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Command {
    /// Make a group. `work` also makes one that is missing
    Create {
        #[command(flatten)]
        name: Name,
        #[arg(long, value_name = "POS", value_parser = position, help = format!("{POSITIONS} [default: start]"))]
        from: Option<String>,
        #[command(flatten)]
        settings: GroupFlags,
    },
    /// Change the settings that are given. A new order also frees all held and delayed records
    Set {
        #[command(flatten)]
        name: Name,
        #[command(flatten)]
        settings: GroupFlags,
    },
    /// List the groups of a stream, or of all streams
    List { stream: Option<String> },
    /// Show a group's lag, and the keys that wait
    Show {
        #[command(flatten)]
        name: Name,
        /// How many keys to list
        #[arg(long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..=1000))]
        keys: u32,
    },
    /// Start no more records; those that are running finish
    Pause(Name),
    /// Hand out records again
    Resume(Name),
    /// Delete a group and its position; its dead letters stay
    Delete {
        #[command(flatten)]
        name: Name,
        /// Do not ask
        #[arg(long)]
        yes: bool,
    },
    /// Run held or delayed records now
    Retry(Select),
    /// Make held or delayed records dead letters, so that their keys go on
    Skip {
        #[command(flatten)]
        select: Select,
        /// Drop them for good, with no dead letter. It is for a record that the stream of dead letters refuses
        #[arg(long)]
        drop: bool,
    },
    /// Give dead letters back to the group, each once
    Redrive {
        #[command(flatten)]
        name: Name,
        /// Only those with this key
        #[arg(long)]
        key: Option<OsString>,
        /// At most this many, oldest first
        #[arg(long, value_name = "N")]
        count: Option<u64>,
        /// Only count them
        #[arg(long)]
        dry_run: bool,
    },
    /// Move the group: records before the position count as finished, and the rest run
    Seek {
        #[command(flatten)]
        name: Name,
        #[command(flatten)]
        flags: SeekFlags,
    },
}

fn key_bytes(key: Option<OsString>) -> Option<Bytes> {
    key.map(|key| key.into_vec().into())
}

impl Select {
    fn into_request(self) -> SelectRecords {
        // Clap has checked that exactly one of `--key`, `--offset` and `--all` was given.
        let selection = if let Some(key) = key_bytes(self.key) {
            Selection::Key(key)
        } else if let Some(offset) = self.offset {
            Selection::Offset(offset)
        } else {
            Selection::All(self.all)
        };
        SelectRecords {
            stream: self.name.stream,
            group: self.name.group,
            partition: self.partition,
            selection: Some(selection),
            drop: false,
        }
    }
}

pub async fn run(command: Command, client: &Client, format: Format) -> anyhow::Result<Exit> {
    match command {
        Command::Create { name, from, settings } => create(client, format, name, from, settings).await?,
        Command::Set { name, settings } => set(client, format, name, settings).await?,
        Command::List { stream } => list(client, format, stream).await?,
        Command::Show { name, keys } => show(client, format, name, keys).await?,
        Command::Pause(name) => pause(client, format, name).await?,
        Command::Resume(name) => resume(client, format, name).await?,
        Command::Delete { name, yes } => delete(client, format, name, yes).await?,
        Command::Retry(select) => retry(client, format, select.into_request()).await?,
        Command::Skip { select, drop } => skip(client, format, SelectRecords { drop, ..select.into_request() }).await?,
        Command::Redrive { name, key, count, dry_run } => redrive(client, format, name, key, count, dry_run).await?,
        Command::Seek { name, flags } => seek(client, format, name, flags).await?,
    }
    Ok(Exit::Done)
}

async fn create(
    client: &Client,
    format: Format,
    Name { stream, group }: Name,
    from: Option<String>,
    settings: GroupFlags,
) -> anyhow::Result<()> {
    let request = CreateGroupRequest {
        stream,
        group,
        settings: Some(settings.to_settings()),
        from: from.unwrap_or_default(),
        or_update: false,
    };
    let group = call!(client.groups().create_group(request))?;
    print_changed_group(format, &group, "made")
}

async fn set(client: &Client, format: Format, Name { stream, group }: Name, flags: GroupFlags) -> anyhow::Result<()> {
    let settings = flags.to_settings();
    if settings == GroupSettings::default() {
        return Err(Error::invalid("give a setting to change; `weirgate group set --help` lists them").into());
    }
    let request = UpdateGroupRequest { stream, group, settings: Some(settings) };
    let group = call!(client.groups().update_group(request))?;
    print_changed_group(format, &group, "changed")
}

async fn list(client: &Client, format: Format, stream: Option<String>) -> anyhow::Result<()> {
    let request = ListGroupsRequest { stream: stream.unwrap_or_default() };
    let groups = call!(client.groups().list_groups(request))?.groups;
    format.print(groups.iter().map(json::group), || describe::list(&groups))?;
    Ok(())
}

async fn show(client: &Client, format: Format, Name { stream, group }: Name, top_keys: u32) -> anyhow::Result<()> {
    let request = GetGroupRequest { stream, group, top_keys, for_drain: false };
    let group = call!(client.groups().get_group(request))?;
    format.print([json::group(&group)], || describe::status(&group))?;
    Ok(())
}

async fn pause(client: &Client, format: Format, Name { stream, group }: Name) -> anyhow::Result<()> {
    let group = call!(client.groups().pause_group(GroupName { stream, group }))?;
    print_changed_group(format, &group, "paused")
}

async fn resume(client: &Client, format: Format, Name { stream, group }: Name) -> anyhow::Result<()> {
    let group = call!(client.groups().resume_group(GroupName { stream, group }))?;
    print_changed_group(format, &group, "resumed")
}

async fn delete(client: &Client, format: Format, Name { stream, group }: Name, yes: bool) -> anyhow::Result<()> {
    // An error is ignored here, because a group whose status cannot be read can still be deleted.
    let request = GetGroupRequest { stream: stream.clone(), group: group.clone(), ..Default::default() };
    if let Ok(status) = call!(client.groups().get_group(request)) {
        for warning in describe::deletion_warnings(&status) {
            tracing::warn!("{warning}");
        }
    }
    confirm_deletion(yes, &format!("group {group} of stream {stream}, with its position"))?;
    call!(client.groups().delete_group(GroupName { stream: stream.clone(), group: group.clone() }))?;
    format.print([json!({"stream": stream, "group": group, "deleted": true})], || {
        format!("deleted group {group} of stream {stream}")
    })?;
    Ok(())
}

async fn retry(client: &Client, format: Format, request: SelectRecords) -> anyhow::Result<()> {
    let records = call!(client.groups().retry_records(request.clone()))?.records;
    check_that_selection_matched(&request, records)?;
    format.print([json!({"records": records})], || format!("released {} to run now", count(records, "record")))?;
    Ok(())
}

async fn skip(client: &Client, format: Format, request: SelectRecords) -> anyhow::Result<()> {
    let records = call!(client.groups().skip_records(request.clone()))?.records;
    check_that_selection_matched(&request, records)?;
    format.print([json!({"records": records})], || {
        if request.drop {
            format!("dropped {}", count(records, "record"))
        } else {
            format!("skipped {}; `weirgate group redrive` runs dead letters again", count(records, "record"))
        }
    })?;
    Ok(())
}

async fn redrive(
    client: &Client,
    format: Format,
    Name { stream, group }: Name,
    key: Option<OsString>,
    max_records: Option<u64>,
    dry_run: bool,
) -> anyhow::Result<()> {
    let request = RedriveRequest { stream, group, key: key_bytes(key), count: max_records, dry_run };
    let records = call!(client.groups().redrive(request))?.records;
    let verb = if dry_run { "would give" } else { "gave" };
    format.print([json!({"records": records})], || {
        format!("{verb} {} back to the group", count(records, "dead letter"))
    })?;
    Ok(())
}

async fn seek(client: &Client, format: Format, Name { stream, group }: Name, flags: SeekFlags) -> anyhow::Result<()> {
    let SeekFlags { to, partition, dry_run } = flags;
    let request = SeekGroupRequest { stream, group, to, partition, dry_run };
    let seeks = call!(client.groups().seek_group(request))?.partitions;
    format.print(seeks.iter().map(json::seek), || describe::seeks(&seeks, ">RUN AGAIN", dry_run))?;
    Ok(())
}

/// Prints a group with its settings after a change. `verb`, such as "paused", says what was done to the group.
fn print_changed_group(format: Format, group: &Group, verb: &str) -> anyhow::Result<()> {
    format.print([json::group(group)], || {
        format!("{verb} group {} of stream {}: {}", group.group, group.stream, describe::settings(group))
    })?;
    Ok(())
}

/// Fails if `request` named a key or an offset, and matched no record. `--all` may match none.
fn check_that_selection_matched(request: &SelectRecords, matched_records: u64) -> anyhow::Result<()> {
    let SelectRecords { stream, group, selection, .. } = request;
    let selects_all = matches!(selection, Some(Selection::All(_)));
    ensure!(
        matched_records > 0 || selects_all,
        "no such record is held or delayed; `weirgate group show {stream} {group}` lists those that are"
    );
    Ok(())
}
