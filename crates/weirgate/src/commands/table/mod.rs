mod alias;
mod create;
pub mod describe;

use std::io::Write;
use std::time::Duration;

use serde_json::json;
use weirgate_api::json::{BytesAs, write_record_fields};
use weirgate_api::text::{count, millis, parse_size};
use weirgate_api::*;
use weirgate_client::Client;
use weirgate_wording::json;

use super::{call, group};
use crate::Exit;
use crate::connect::Connection;
use crate::flags::{Format, SeekFlags, duration_limit, named, positive_duration, staleness};
use crate::terminal::confirm;

const EXAMPLES: &str = "\
Examples:
  weirgate table create orders
  weirgate table create latest --stream orders --upsert --columns \"customer TEXT, total DECIMAL(12,2)\"
  weirgate table show orders
  weirgate table rejects orders
  weirgate table set orders --add-columns \"coupon TEXT\"
  weirgate table set orders --replicas 2
  weirgate table seek orders --to start --dry-run
  weirgate table alias orders orders orders_v2=10";

const TYPES: &str = "\
The types are BOOLEAN, INTEGER, BIGINT, DOUBLE, DECIMAL(p,s), TEXT, JSON, DATE, TIMESTAMP, STRUCT(name TYPE, ...) and TYPE[].
A number in a TIMESTAMP is milliseconds since 1970; in TIMESTAMP(0), (6) and (9), seconds, microseconds and nanoseconds.
A DATE or TIMESTAMP that is not written as in ISO 8601 takes a pattern of strftime, as in: day DATE FORMAT '%d/%m/%Y'";

#[derive(clap::Args)]
#[command(next_help_heading = "Table settings")]
pub struct Settings {
    /// How many nodes hold each partition, if there are so many; at most 16 [default: 1]
    #[arg(long, value_name = "N")]
    replicas: Option<u32>,
    /// Seal a partition's segment at this many records [default: 1000000]
    #[arg(long, value_name = "N")]
    segment_rows: Option<u64>,
    /// Seal it when it takes this much memory [default: 64MiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    segment_size: Option<u64>,
    /// Seal it at this age [default: 10m]
    #[arg(long, value_name = "D", value_parser = positive_duration)]
    segment_age: Option<Duration>,
    /// Drop a segment this long after it was sealed; not with --upsert [default: unlimited]
    #[arg(long, value_name = "D|unlimited", value_parser = duration_limit)]
    max_age: Option<u64>,
    /// For queries that give no bound of their own [default: 0s]
    #[arg(long, value_name = "D|low|medium|high|any", value_parser = staleness)]
    staleness: Option<String>,
    /// What to do if the log removes records before they are read [default: stop]
    #[arg(long, value_name = "WHAT", value_parser = named::<OnLoss>())]
    on_loss: Option<OnLoss>,
    /// What to do at a record that does not fit [default: continue]
    #[arg(long, value_name = "WHAT", value_parser = named::<OnReject>())]
    on_reject: Option<OnReject>,
}

impl From<Settings> for TableSettings {
    fn from(given: Settings) -> Self {
        Self {
            segment_rows: given.segment_rows,
            segment_bytes: given.segment_size,
            segment_age_ms: given.segment_age.map(millis),
            max_age_ms: given.max_age,
            staleness: given.staleness,
            replicas: given.replicas,
            on_loss: given.on_loss.unwrap_or_default().into(),
            on_reject: given.on_reject.unwrap_or_default().into(),
        }
    }
}

/// Make and look after tables, which turn a stream of JSON into rows for `sql` and `get`
#[derive(clap::Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Command {
    /// Make a table, which follows its stream from then on
    #[command(after_help = TYPES)]
    Create(create::Args),
    /// Change a table's settings, or add columns
    #[command(after_help = TYPES)]
    Set {
        table: String,
        /// "name TYPE, ...". They are null in the rows that it has; a seek back fills them in
        #[arg(long, value_name = "COLUMNS")]
        add_columns: Option<String>,
        #[command(flatten)]
        settings: Settings,
    },
    /// List the tables
    List,
    /// Show a table's columns, rows, rejects and lag
    Show {
        table: String,
    },
    /// List its segments, with their Parquet files and how each replica came by them
    Segments {
        table: String,
        /// Give up those that are damaged and cannot be rebuilt. Their offsets count as lost
        #[arg(long)]
        drop_damaged: bool,
    },
    /// List where each partition is held, and how far behind it is there
    Replicas {
        table: String,
    },
    Alias(alias::Args),
    /// Print the records that did not fit, and why
    Rejects {
        table: String,
        /// Mark them all as dealt with, so that answers are complete again
        #[arg(long)]
        dismiss: bool,
    },
    /// Store all that it has read, now
    Seal {
        table: String,
    },
    /// Stop reading the stream. Queries then need a --staleness that allows for it
    Pause {
        table: String,
    },
    /// Go on reading
    Resume {
        table: String,
    },
    /// Go forward to skip records, or back to drop their rows and read them again
    Seek {
        table: String,
        #[command(flatten)]
        flags: SeekFlags,
    },
    /// Delete a table and its files. The stream is left as it is
    Delete {
        table: String,
        /// Do not ask
        #[arg(long)]
        yes: bool,
    },
}

pub async fn run(command: Command, connection: &Connection, format: Format) -> anyhow::Result<Exit> {
    let client = &connection.client;
    let print = |table: Table, text: &dyn Fn(&Table) -> String| format.print([json::table(&table)], || text(&table));
    match command {
        Command::Create(args) => create::run(args, connection, format).await?,
        Command::Set { table, add_columns, settings } => {
            let settings = Some(settings.into()).filter(|settings| *settings != TableSettings::default());
            anyhow::ensure!(
                settings.is_some() || add_columns.is_some(),
                Error::invalid("give a setting to change; `weirgate table set --help` lists them")
            );
            let request = UpdateTableRequest { table, settings, add_columns: add_columns.unwrap_or_default() };
            let table = call!(client.tables().update_table(request))?;
            warn_of_too_few_nodes(client, &table).await;
            print(table, &describe::table)?;
        }
        Command::List => {
            let tables = call!(client.tables().list_tables(ListTablesRequest {}))?.tables;
            format.print(tables.iter().map(json::table), || describe::list(&tables))?;
            if format != Format::Json {
                alias::mention(client, None).await?;
            }
        }
        Command::Show { table } => {
            let table = call!(client.tables().get_table(TableName { table }))?;
            if format != Format::Json {
                alias::mention(client, Some(&table.table)).await?;
                warn_of_too_few_nodes(client, &table).await;
            }
            print(table, &describe::table)?
        }
        Command::Segments { table, drop_damaged } => {
            if drop_damaged {
                call!(client.tables().drop_damaged_segments(TableName { table: table.clone() }))?;
            }
            let segments = call!(client.tables().list_segments(TableName { table }))?.segments;
            format.print(segments.iter().map(json::segment), || describe::segments(&segments))?;
        }
        Command::Replicas { table } => {
            let replicas = call!(client.tables().list_replicas(TableName { table }))?.replicas;
            format.print(replicas.iter().map(json::replica), || describe::replicas(&replicas))?;
        }
        Command::Alias(args) => alias::run(args, client, format).await?,
        Command::Rejects { table, dismiss: true } => {
            let dismissed = call!(client.tables().dismiss_rejects(TableName { table: table.clone() }))?.dismissed;
            let says = || format!("dismissed {} of table {table}", count(dismissed, "reject"));
            format.print([json!({"table": table, "dismissed": dismissed})], says)?;
        }
        Command::Rejects { table, dismiss: false } => {
            print_rejects(call!(client.tables().list_rejects(TableName { table }))?, format).await?
        }
        Command::Seal { table } => {
            let says = |table: &Table| format!("table {} has {} stored", table.table, count(table.segments, "segment"));
            print(call!(client.tables().seal_table(TableName { table }))?, &says)?;
        }
        Command::Pause { table } => print(call!(client.tables().pause_table(TableName { table }))?, &|table| {
            format!("paused table {}", table.table)
        })?,
        Command::Resume { table } => print(call!(client.tables().resume_table(TableName { table }))?, &|table| {
            format!("resumed table {}", table.table)
        })?,
        Command::Seek { table, flags: SeekFlags { to, partition, dry_run } } => {
            let moved = call!(client.tables().seek_table(SeekTableRequest { table, to, partition, dry_run }))?;
            let are = if dry_run { "would be" } else { "are" };
            if moved.drops_all_rows {
                tracing::warn!("its stream was deleted and made again, so all its rows {are} dropped");
            }
            for OffsetRange { partition, start, end } in &moved.unskipped {
                let last = end - 1;
                tracing::warn!(
                    "offsets {start} to {last} of partition {partition}, which a seek had skipped, {are} read after all"
                );
            }
            let lines = moved.partitions.iter().map(|seek| json::table_seek(seek, &moved.unskipped));
            format.print(lines, || group::describe::seeks(&moved.partitions, ">READ AGAIN", dry_run))?;
        }
        Command::Delete { table, yes } => {
            confirm(yes, &format!("table {table}, with its rows and files"))?;
            call!(client.tables().delete_table(TableName { table: table.clone() }))?;
            format.print([json!({"table": table, "deleted": true})], || format!("deleted table {table}"))?;
        }
    }
    Ok(Exit::Done)
}

async fn warn_of_too_few_nodes(client: &Client, table: &Table) {
    let wanted = table.settings.as_ref().map_or(1, TableSettings::replicas) as usize;
    if wanted > 1
        && let Ok(listed) = call!(client.nodes().list_nodes(ListNodesRequest {}))
        && let hosts = listed.nodes.iter().filter(|node| node.has_store).count()
        && hosts < wanted
    {
        tracing::warn!("it has {} until more nodes have the store", count(hosts as u64, "replica"));
    }
}

async fn print_rejects(
    mut responses: impl futures::TryStream<Ok = ListRejectsResponse, Error: Into<Error>> + Unpin,
    format: Format,
) -> anyhow::Result<()> {
    let mut is_empty = true;
    while let Some(ListRejectsResponse { stream, rejects }) =
        futures::TryStreamExt::try_next(&mut responses).await.map_err(Into::into)?
    {
        let mut text = Vec::new();
        for Reject { partition, record, reason } in &rejects {
            let record = record.clone().unwrap_or_default();
            if format == Format::Json {
                text.push(b'{');
                write_record_fields(
                    &mut text,
                    &stream,
                    *partition,
                    weirgate_api::Records::from_iter([&record]).get(0),
                    BytesAs::Auto,
                );
                writeln!(text, r#","reason":{}}}"#, json!(reason))?;
            } else {
                text.extend(describe::reject(*partition, &record, reason).bytes());
            }
        }
        crate::output::write(&text)?;
        is_empty = false;
    }
    if is_empty {
        tracing::info!("there are no rejects");
    }
    Ok(())
}
