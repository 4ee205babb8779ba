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
use crate::terminal::confirm;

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
    /// Move the group: all before the position is finished, and all from it on runs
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
        let selection = key_bytes(self.key)
            .map(Selection::Key)
            .or(self.offset.map(Selection::Offset))
            .or(Some(Selection::All(self.all)));
        SelectRecords {
            stream: self.name.stream,
            group: self.name.group,
            partition: self.partition,
            selection,
            drop: false,
        }
    }
}

pub async fn run(command: Command, client: &Client, format: Format) -> anyhow::Result<Exit> {
    let changed = |group: Group, done: &str| {
        format.print([json::group(&group)], || {
            format!("{done} group {} of stream {}: {}", group.group, group.stream, describe::settings(&group))
        })
    };
    match command {
        Command::Create { name: Name { stream, group }, from, settings } => {
            let request = CreateGroupRequest {
                stream,
                group,
                settings: Some(settings.to_settings()),
                from: from.unwrap_or_default(),
                or_update: false,
            };
            changed(call!(client.groups().create_group(request))?, "made")?;
        }
        Command::Set { name: Name { stream, group }, settings } => {
            let settings = Some(settings.to_settings()).filter(|settings| *settings != GroupSettings::default());
            ensure!(
                settings.is_some(),
                Error::invalid("give a setting to change; `weirgate group set --help` lists them")
            );
            changed(call!(client.groups().update_group(UpdateGroupRequest { stream, group, settings }))?, "changed")?;
        }
        Command::List { stream } => {
            let groups =
                call!(client.groups().list_groups(ListGroupsRequest { stream: stream.unwrap_or_default() }))?.groups;
            format.print(groups.iter().map(json::group), || describe::list(&groups))?;
        }
        Command::Show { name: Name { stream, group }, keys } => {
            let group =
                call!(client.groups().get_group(GetGroupRequest { stream, group, top_keys: keys, for_drain: false }))?;
            format.print([json::group(&group)], || describe::status(&group))?;
        }
        Command::Pause(Name { stream, group }) => {
            changed(call!(client.groups().pause_group(GroupName { stream, group }))?, "paused")?
        }
        Command::Resume(Name { stream, group }) => {
            changed(call!(client.groups().resume_group(GroupName { stream, group }))?, "resumed")?
        }
        Command::Delete { name: Name { stream, group }, yes } => {
            // One that cannot be described can still be deleted.
            let request = GetGroupRequest { stream: stream.clone(), group: group.clone(), ..Default::default() };
            call!(client.groups().get_group(request))
                .iter()
                .flat_map(describe::losses)
                .for_each(|loss| tracing::warn!("{loss}"));
            confirm(yes, &format!("group {group} of stream {stream}, with its position"))?;
            call!(client.groups().delete_group(GroupName { stream: stream.clone(), group: group.clone() }))?;
            format.print([json!({"stream": stream, "group": group, "deleted": true})], || {
                format!("deleted group {group} of stream {stream}")
            })?;
        }
        Command::Retry(select) => {
            let request = select.into_request();
            report(format, &request, call!(client.groups().retry_records(request.clone()))?, "released {} to run now")?;
        }
        Command::Skip { select, drop } => {
            let request = SelectRecords { drop, ..select.into_request() };
            let done = if drop { "dropped {}" } else { "skipped {}; `weirgate group redrive` runs dead letters again" };
            report(format, &request, call!(client.groups().skip_records(request.clone()))?, done)?;
        }
        Command::Redrive { name: Name { stream, group }, key, count: limit, dry_run } => {
            let records = call!(client.groups().redrive(RedriveRequest {
                stream,
                group,
                key: key_bytes(key),
                count: limit,
                dry_run
            }))?
            .records;
            let verb = if dry_run { "would give" } else { "gave" };
            format.print([json!({"records": records})], || {
                format!("{verb} {} back to the group", count(records, "dead letter"))
            })?;
        }
        Command::Seek { name: Name { stream, group }, flags: SeekFlags { to, partition, dry_run } } => {
            let seeks = call!(client.groups().seek_group(SeekGroupRequest { stream, group, to, partition, dry_run }))?
                .partitions;
            format.print(seeks.iter().map(json::seek), || describe::seeks(&seeks, ">RUN AGAIN", dry_run))?;
        }
    }
    Ok(Exit::Done)
}

fn report(
    format: Format,
    request: &SelectRecords,
    RecordCount { records }: RecordCount,
    text: &str,
) -> anyhow::Result<()> {
    let SelectRecords { stream, group, selection, .. } = request;
    let may_be_none = matches!(selection, Some(Selection::All(_)));
    ensure!(
        records > 0 || may_be_none,
        "no such record is held or delayed; `weirgate group show {stream} {group}` lists those that are"
    );
    Ok(format.print([json!({"records": records})], || text.replace("{}", &count(records, "record")))?)
}
