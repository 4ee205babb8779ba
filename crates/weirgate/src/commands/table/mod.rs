//! Implements `weirgate table`, which creates, shows, changes and deletes tables. Queries are in the module `sql`.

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
use crate::terminal::confirm_deletion;

const EXAMPLES: &str = "\
Examples:
  weirgate table create orders
  weirgate table create latest --stream orders --upsert --columns \"customer TEXT, total DECIMAL(12,2)\"
  weirgate table show orders
  weirgate table rejects orders
  weirgate table set orders --add-columns \"coupon TEXT\"
  weirgate table set orders --alter-columns \"zip TEXT\"
  weirgate table set orders --replicas 2
  weirgate table create orders_v2 --from-table orders --upsert
  weirgate table seek orders --to start --dry-run
  weirgate table alias orders orders orders_v2=10";

const TYPES: &str = "\
The types are BOOLEAN, INTEGER, BIGINT, DOUBLE, DECIMAL(p,s), TEXT, BYTES, UUID, JSON, DATE, TIME, TIMESTAMP,
STRUCT(name TYPE, ...), MAP(TEXT, TYPE) and TYPE[].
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
    /// Add and widen columns as the records need [default: true, unless --columns is given]
    #[arg(long, value_name = "true|false", hide_possible_values = true)]
    evolve: Option<bool>,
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
            evolve: given.evolve,
        }
    }
}

/// Make and look after tables, which turn a stream's records into rows for `sql` and `get`
#[derive(clap::Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Command {
    /// Make a table, which follows its stream from then on
    #[command(after_help = TYPES)]
    Create(create::Args),
    /// Change a table's settings or columns
    #[command(after_help = TYPES)]
    Set {
        table: String,
        /// "name TYPE, ...". They are null in the rows that it has; a seek back fills them in
        #[arg(long, value_name = "COLUMNS")]
        add_columns: Option<String>,
        /// "name TYPE, ...". No stored value may be lost. The rejects that then fit become rows
        #[arg(long, value_name = "COLUMNS")]
        alter_columns: Option<String>,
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
        /// Decode them again, as after their schema has been registered. Those that fit become rows
        #[arg(long, conflicts_with = "dismiss")]
        retry: bool,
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
    match command {
        Command::Create(args) => create::run(args, connection, format).await?,
        Command::Set { table, add_columns, alter_columns, settings } => {
            let request = UpdateTableRequest {
                table,
                settings: Some(settings.into()).filter(|settings| *settings != TableSettings::default()),
                add_columns: add_columns.unwrap_or_default(),
                alter_columns: alter_columns.unwrap_or_default(),
                retry_rejects: false,
            };
            set(client, format, request).await?
        }
        Command::List => list(client, format).await?,
        Command::Show { table } => show(client, format, table).await?,
        Command::Segments { table, drop_damaged } => list_segments(client, format, table, drop_damaged).await?,
        Command::Replicas { table } => list_replicas(client, format, table).await?,
        Command::Alias(args) => alias::run(args, client, format).await?,
        Command::Rejects { table, dismiss: true, .. } => dismiss_rejects(client, format, table).await?,
        Command::Rejects { table, retry: true, .. } => {
            set(client, format, UpdateTableRequest { table, retry_rejects: true, ..Default::default() }).await?
        }
        Command::Rejects { table, .. } => list_rejects(client, format, table).await?,
        Command::Seal { table } => seal(client, format, table).await?,
        Command::Pause { table } => pause(client, format, table).await?,
        Command::Resume { table } => resume(client, format, table).await?,
        Command::Seek { table, flags } => seek(client, format, table, flags).await?,
        Command::Delete { table, yes } => delete(client, format, table, yes).await?,
    }
    Ok(Exit::Done)
}

async fn set(client: &Client, format: Format, request: UpdateTableRequest) -> anyhow::Result<()> {
    let changes_nothing = request == UpdateTableRequest { table: request.table.clone(), ..Default::default() };
    if changes_nothing {
        return Err(Error::invalid("give a setting to change; `weirgate table set --help` lists them").into());
    }
    let sets_evolve = request.settings.as_ref().is_some_and(|settings| settings.evolve.is_some());
    let needs_new_server = sets_evolve || request.retry_rejects || !request.alter_columns.is_empty();
    let table = call!(client.tables().update_table(request))?;
    if needs_new_server {
        check_server_is_new(&table, "has ignored --alter-columns, --evolve and --retry")?;
    }
    warn_of_too_few_nodes(client, &table).await;
    print_table(format, &table, || describe::table(&table))
}

/// Fails if `table` comes from a server of release 0.1.0, which ignores the fields of a request that it does not know.
fn check_server_is_new(table: &Table, what_it_did: &str) -> Result<(), Error> {
    if table.envelope() == Envelope::Unspecified {
        let message = format!("the server is of an earlier release, and {what_it_did}; upgrade it");
        return Err(Error::new(Reason::UpgradeNeeded, message));
    }
    Ok(())
}

async fn list(client: &Client, format: Format) -> anyhow::Result<()> {
    let tables = call!(client.tables().list_tables(ListTablesRequest {}))?.tables;
    format.print(tables.iter().map(json::table), || describe::list(&tables))?;
    if format != Format::Json {
        alias::log_aliases(client, None).await?;
    }
    Ok(())
}

async fn show(client: &Client, format: Format, table: String) -> anyhow::Result<()> {
    let table = call!(client.tables().get_table(TableName { table }))?;
    if format != Format::Json {
        alias::log_aliases(client, Some(&table.table)).await?;
        warn_of_too_few_nodes(client, &table).await;
    }
    print_table(format, &table, || describe::table(&table))
}

async fn list_segments(client: &Client, format: Format, table: String, drop_damaged: bool) -> anyhow::Result<()> {
    if drop_damaged {
        call!(client.tables().drop_damaged_segments(TableName { table: table.clone() }))?;
    }
    let segments = call!(client.tables().list_segments(TableName { table }))?.segments;
    format.print(segments.iter().map(json::segment), || describe::segments(&segments))?;
    Ok(())
}

async fn list_replicas(client: &Client, format: Format, table: String) -> anyhow::Result<()> {
    let replicas = call!(client.tables().list_replicas(TableName { table }))?.replicas;
    format.print(replicas.iter().map(json::replica), || describe::replicas(&replicas))?;
    Ok(())
}

async fn dismiss_rejects(client: &Client, format: Format, table: String) -> anyhow::Result<()> {
    let dismissed = call!(client.tables().dismiss_rejects(TableName { table: table.clone() }))?.dismissed;
    format.print([json!({"table": table, "dismissed": dismissed})], || {
        format!("dismissed {} of table {table}", count(dismissed, "reject"))
    })?;
    Ok(())
}

/// Prints the table's rejects as the server streams them, so that they are never all in memory.
async fn list_rejects(client: &Client, format: Format, table: String) -> anyhow::Result<()> {
    let mut responses = call!(client.tables().list_rejects(TableName { table }))?;
    let mut has_rejects = false;
    while let Some(ListRejectsResponse { stream, rejects }) = responses.message().await.map_err(Error::from)? {
        let mut output = Vec::new();
        for reject in &rejects {
            append_reject(&mut output, format, &stream, reject)?;
        }
        crate::output::write(&output)?;
        has_rejects = true;
    }
    if !has_rejects {
        tracing::info!("there are no rejects");
    }
    Ok(())
}

/// Appends one reject of `stream`. In JSON it has the fields that `consume` prints for a record, and a `reason`.
fn append_reject(output: &mut Vec<u8>, format: Format, stream: &str, reject: &Reject) -> std::io::Result<()> {
    let record = reject.record.clone().unwrap_or_default();
    if format == Format::Json {
        // `write_record_fields` takes a view of an encoded record, so this one is encoded as a list of one.
        let encoded = Records::from_iter([&record]);
        output.push(b'{');
        write_record_fields(output, stream, reject.partition, encoded.get(0), BytesAs::Auto);
        writeln!(output, r#","reason":{}}}"#, json!(reject.reason))?;
    } else {
        output.extend_from_slice(describe::reject(reject.partition, &record, &reject.reason).as_bytes());
    }
    Ok(())
}

async fn seal(client: &Client, format: Format, table: String) -> anyhow::Result<()> {
    let table = call!(client.tables().seal_table(TableName { table }))?;
    print_table(format, &table, || format!("table {} has {} stored", table.table, count(table.segments, "segment")))
}

async fn pause(client: &Client, format: Format, table: String) -> anyhow::Result<()> {
    let table = call!(client.tables().pause_table(TableName { table }))?;
    print_table(format, &table, || format!("paused table {}", table.table))
}

async fn resume(client: &Client, format: Format, table: String) -> anyhow::Result<()> {
    let table = call!(client.tables().resume_table(TableName { table }))?;
    print_table(format, &table, || format!("resumed table {}", table.table))
}

async fn seek(client: &Client, format: Format, table: String, flags: SeekFlags) -> anyhow::Result<()> {
    let SeekFlags { to, partition, dry_run } = flags;
    let response = call!(client.tables().seek_table(SeekTableRequest { table, to, partition, dry_run }))?;
    let verb = if dry_run { "would be" } else { "are" };
    if response.drops_all_rows {
        tracing::warn!("its stream was deleted and made again, so all its rows {verb} dropped");
    }
    for OffsetRange { partition, start, end } in &response.unskipped {
        let last = end - 1;
        tracing::warn!(
            "offsets {start} to {last} of partition {partition}, which a seek had skipped, {verb} read after all"
        );
    }
    let objects = response.partitions.iter().map(|seek| json::table_seek(seek, &response.unskipped));
    format.print(objects, || group::describe::seeks(&response.partitions, ">READ AGAIN", dry_run))?;
    Ok(())
}

async fn delete(client: &Client, format: Format, table: String, yes: bool) -> anyhow::Result<()> {
    confirm_deletion(yes, &format!("table {table}, with its rows and files"))?;
    call!(client.tables().delete_table(TableName { table: table.clone() }))?;
    format.print([json!({"table": table, "deleted": true})], || format!("deleted table {table}"))?;
    Ok(())
}

/// Prints `table` as JSON, or else prints what `text` returns.
fn print_table(format: Format, table: &Table, text: impl FnOnce() -> String) -> anyhow::Result<()> {
    format.print([json::table(table)], text)?;
    Ok(())
}

/// Warns if the table is to have more replicas than there are nodes with the store. If the nodes cannot be listed,
/// there is no warning.
async fn warn_of_too_few_nodes(client: &Client, table: &Table) {
    let wanted_replicas = table.settings.as_ref().map_or(1, TableSettings::replicas) as usize;
    if wanted_replicas <= 1 {
        return;
    }
    let Ok(response) = call!(client.nodes().list_nodes(ListNodesRequest {})) else { return };
    let nodes_with_store = response.nodes.iter().filter(|node| node.has_store).count();
    if nodes_with_store < wanted_replicas {
        tracing::warn!("it has {} until more nodes have the store", count(nodes_with_store as u64, "replica"));
    }
}
