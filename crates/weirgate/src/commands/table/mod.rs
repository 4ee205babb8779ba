mod alias;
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
use crate::cli::{Format, POSITIONS, SeekFlags, duration_limit, named, position, positive_duration, staleness};
use crate::connect::Connection;
use crate::terminal::confirm;

const EXAMPLES: &str = "\
Examples:
  weirgate table create orders --stream orders
  weirgate table create latest --stream orders --upsert --columns \"customer TEXT, total DECIMAL(12,2)\"
  weirgate table show orders
  weirgate table rejects orders
  weirgate table set orders --add-columns \"coupon TEXT\"
  weirgate table set orders --replicas 2
  weirgate table seek orders --to start --dry-run
  weirgate table alias orders orders orders_v2=10";

const TYPES: &str = "\
The types are BOOLEAN, INTEGER, BIGINT, DOUBLE, DECIMAL(p,s), TEXT, JSON, DATE, TIMESTAMP, STRUCT(name TYPE, ...) and TYPE[].
A number in a TIMESTAMP is milliseconds since 1970; in TIMESTAMP(0), (6) and (9), seconds, microseconds and nanoseconds.";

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
    /// What to do if retention removes records before they are read [default: continue]
    #[arg(long, value_name = "WHAT", value_parser = named::<OnLoss>())]
    on_loss: Option<OnLoss>,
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
        }
    }
}

/// Make and look after tables, which turn a stream of JSON into rows for `sql` and `get`
#[derive(clap::Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Command {
    /// Make a table, which follows its stream from then on
    #[command(after_help = TYPES)]
    Create {
        table: String,
        #[arg(long)]
        stream: String,
        /// "name TYPE, ..." [default: inferred from a sample of the stream]
        #[arg(long)]
        columns: Option<String>,
        #[arg(long, value_name = "POS", value_parser = position, help = format!("Where it starts: {POSITIONS} [default: start]"))]
        from: Option<String>,
        /// Show only the latest row of each key; a null value deletes
        #[arg(long)]
        upsert: bool,
        /// The columns that are the key [default: the record's key]
        #[arg(long, value_name = "COL,...", value_delimiter = ',', requires = "upsert")]
        primary_key: Vec<String>,
        /// The integer, date or timestamp that says which row is the latest [default: the order of the records]
        #[arg(long, value_name = "COL", requires = "upsert")]
        version_column: Option<String>,
        #[command(flatten)]
        settings: Settings,
    },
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
    },
    /// List where each partition is held, and how far behind it is there
    Replicas {
        table: String,
    },
    Alias(alias::Args),
    /// Print the records that did not fit, and why
    Rejects {
        table: String,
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
    let (client, flags) = (&connection.client, connection.flags());
    let print = |table: Table, text: &dyn Fn(&Table) -> String| format.print([json::table(&table)], || text(&table));
    match command {
        Command::Create { table, stream, columns, from, upsert, primary_key, version_column, settings } => {
            let [columns, from, version_column] = [columns, from, version_column].map(Option::unwrap_or_default);
            let (primary_key, settings) =
                (primary_key.iter().map(|name| name.trim().into()).collect(), Some(settings.into()));
            let request =
                CreateTableRequest { table, stream, columns, from, upsert, primary_key, version_column, settings };
            let table = call!(client.tables().create_table(request))?;
            if table.rejects > 0 {
                tracing::warn!(
                    "{} did not fit; `weirgate table rejects {}{flags}` says why",
                    count(table.rejects, "record"),
                    table.table
                );
            }
            describe::unknown_fields(&table).inspect(|fields| tracing::warn!("{fields}"));
            warn_of_too_few_nodes(client, &table).await;
            print(table, &|table| describe::made(table, &flags))?;
        }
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
        Command::Segments { table } => {
            let segments = call!(client.tables().list_segments(TableName { table }))?.segments;
            format.print(segments.iter().map(json::segment), || describe::segments(&segments))?;
        }
        Command::Replicas { table } => {
            let replicas = call!(client.tables().list_replicas(TableName { table }))?.replicas;
            format.print(replicas.iter().map(json::replica), || describe::replicas(&replicas))?;
        }
        Command::Alias(args) => alias::run(args, client, format).await?,
        Command::Rejects { table } => {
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
            let SeekTableResponse { partitions: seeks, drops_all_rows } =
                call!(client.tables().seek_table(SeekTableRequest { table, to, partition, dry_run }))?;
            if drops_all_rows {
                let are = if dry_run { "would be" } else { "are" };
                tracing::warn!("its stream was deleted and made again, so all its rows {are} dropped");
            }
            format.print(seeks.iter().map(json::seek), || group::describe::seeks(&seeks, ">READ AGAIN", dry_run))?;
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
