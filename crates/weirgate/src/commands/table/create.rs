//! Implements `weirgate table create`, which creates a table and warns of what did not fit its columns.

use weirgate_api::text::{count, printable};
use weirgate_api::{CreateTableRequest, Error};
use weirgate_wording::json;

use super::{Settings, check_server_is_new, describe, warn_of_too_few_nodes};
use crate::commands::call;
use crate::connect::Connection;
use crate::decoding::DecodingFlags;
use crate::flags::{Format, POSITIONS, position};

#[derive(clap::Args)]
pub struct Args {
    table: String,
    /// The stream that it reads [default: the one of its name]
    #[arg(long)]
    stream: Option<String>,
    /// "name TYPE, ..." [default: those of the records' schemas, or inferred from a sample of the stream]
    #[arg(long)]
    columns: Option<String>,
    #[arg(long, value_name = "POS", value_parser = position, help = format!("Where it starts: {POSITIONS} [default: start]"))]
    from: Option<String>,
    /// Start with this table's rows, and read on from where they end. What is not given is as in that table
    #[arg(long, value_name = "OLD", conflicts_with = "from")]
    from_table: Option<String>,
    /// Show only the latest row of each key; a null value deletes
    #[arg(long)]
    upsert: bool,
    /// The columns that are the key [default: the record's key]
    #[arg(long, value_name = "COL,...", value_delimiter = ',')]
    primary_key: Vec<String>,
    /// The integer, date or timestamp that says which row is the latest [default: the order of the records]
    #[arg(long, value_name = "COL", requires = "upsert")]
    version_column: Option<String>,
    /// The cells of CSV that are null, in any column; '' for none but empty ones [default: NA, NULL and the like, but not in text]
    #[arg(long = "null", value_name = "TEXT,...", value_delimiter = ',', allow_hyphen_values = true)]
    null_markers: Vec<String>,
    #[command(flatten)]
    decoding: DecodingFlags,
    #[command(flatten)]
    settings: Settings,
}

impl TryFrom<Args> for CreateTableRequest {
    type Error = Error;

    fn try_from(args: Args) -> Result<Self, Error> {
        // The node knows which stream the old table reads.
        let default_stream = if args.from_table.is_some() { String::new() } else { args.table.clone() };
        Ok(Self {
            stream: args.stream.unwrap_or(default_stream),
            table: args.table,
            columns: args.columns.unwrap_or_default(),
            from: args.from.unwrap_or_default(),
            upsert: args.upsert,
            primary_key: args.primary_key.iter().map(|name| name.trim().into()).collect(),
            version_column: args.version_column.unwrap_or_default(),
            settings: Some(args.settings.into()),
            null_markers: args.null_markers,
            decoding: args.decoding.load()?,
            from_table: args.from_table.unwrap_or_default(),
        })
    }
}

pub async fn run(args: Args, connection: &Connection, format: Format) -> anyhow::Result<()> {
    let client = &connection.client;
    let suffix = connection.hint_suffix();
    let request = CreateTableRequest::try_from(args)?;
    let needs_new_server = request.decoding.is_some() || !request.from_table.is_empty();
    let table = call!(client.tables().create_table(request))?;
    if needs_new_server {
        check_server_is_new(&table, "has made the table without --schema, --envelope or --from-table")?;
    }
    for note in &table.notes {
        tracing::warn!("{}", printable(note.as_bytes()));
    }
    if table.rejects > 0 {
        let rejects = count(table.rejects, "record");
        let name = &table.table;
        tracing::warn!("{rejects} did not fit; `weirgate table rejects {name}{suffix}` says why");
    }
    if let Some(warning) = describe::unknown_fields(&table) {
        tracing::warn!("{warning}");
    }
    warn_of_too_few_nodes(client, &table).await;
    format.print([json::table(&table)], || describe::created(&table, &suffix))?;
    Ok(())
}
