//! Implements `weirgate cursor`, which sets, shows, seeks and deletes cursors.

use futures::{StreamExt, TryStreamExt};
use serde_json::json;
use weirgate_api::text::{count, printable};
use weirgate_api::*;
use weirgate_client::Client;
use weirgate_wording::json;

use super::call;
use crate::Exit;
use crate::flags::{Format, POSITIONS, duration_limit, position};
use crate::output::{duration_rounded_up, table};

/// A command that makes one call for each partition has at most this many in flight.
const CALLS_AT_ONCE: usize = 64;

const EXAMPLES: &str = "\
A cursor is the next offset to read: after finishing offset 41, set it to 42.

Examples:
  weirgate cursor set orders audit 42
  weirgate cursor get orders audit
  weirgate cursor seek orders audit --to @-2h
  weirgate consume orders --cursor audit       reads from it, and moves it";

#[derive(clap::Args)]
pub struct Name {
    stream: String,
    id: String,
    /// Only this partition [default: all, except that `set` needs it if there are several]
    #[arg(long, value_name = "P")]
    partition: Option<u32>,
}

#[derive(clap::Args)]
pub struct Scope {
    stream: String,
    /// Only this partition
    #[arg(long, value_name = "P")]
    partition: Option<u32>,
}

#[derive(clap::Args)]
pub struct Ttl {
    /// Delete it once it has been neither set nor read from for this long [default: as it was; at first, unlimited]
    #[arg(long, value_name = "D|unlimited", value_parser = duration_limit)]
    ttl: Option<u64>,
}

/// Keep named positions, which only move forward
#[derive(clap::Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Command {
    /// Make a cursor or move it forward; a lower offset changes nothing
    #[command(allow_negative_numbers = true)]
    Set {
        #[command(flatten)]
        name: Name,
        /// The next offset to read
        offset: i64,
        #[command(flatten)]
        ttl: Ttl,
    },
    /// Show a cursor; its offset is -1 if there is none
    Get(Name),
    /// List a stream's cursors
    List(Scope),
    /// Show the cursor that is furthest behind
    Earliest(Scope),
    /// Delete a cursor, so that it no longer holds records back. Stop its reader first
    Delete {
        #[command(flatten)]
        name: Name,
        /// Not needed, since this command does not ask
        #[arg(long)]
        yes: bool,
    },
    /// Put a cursor anywhere, in every partition; it is made if it is missing. Stop its reader first
    Seek {
        #[command(flatten)]
        name: Name,
        #[arg(long, value_name = "POS", value_parser = position, help = POSITIONS)]
        to: String,
        #[command(flatten)]
        ttl: Ttl,
    },
}

pub async fn run(command: Command, client: &Client, format: Format) -> anyhow::Result<Exit> {
    match command {
        Command::Set { name, offset, ttl } => set(client, format, name, offset, ttl).await?,
        Command::Get(name) => get(client, format, name).await?,
        Command::List(scope) => list(client, format, scope).await?,
        Command::Earliest(scope) => earliest(client, format, scope).await?,
        Command::Delete { name, .. } => delete(client, format, name).await?,
        Command::Seek { name, to, ttl } => seek(client, format, name, to, ttl).await?,
    }
    Ok(Exit::Done)
}

async fn set(client: &Client, format: Format, name: Name, offset: i64, ttl: Ttl) -> anyhow::Result<()> {
    let Name { stream, id, partition } = name;
    let request = SetCursorRequest { stream, id, partition, offset, ttl_ms: ttl.ttl, ..Default::default() };
    let cursor = call!(client.cursors().set_cursor(request))?;
    if cursor.offset > offset {
        tracing::info!(
            "it stays at {}, since a set only moves it forward; `weirgate cursor seek` goes back",
            cursor.offset
        );
    }
    print_cursors(format, &[cursor])
}

async fn get(client: &Client, format: Format, Name { stream, id, partition }: Name) -> anyhow::Result<()> {
    let get_one = async |partition| {
        let request = CursorName { stream: stream.clone(), id: id.clone(), partition };
        call!(client.cursors().get_cursor(request))
    };
    let cursors = get_in_each_partition(client, &stream, partition, get_one).await?;
    print_cursors(format, &cursors)
}

/// Prints the cursors one page at a time, as the server returns them.
async fn list(client: &Client, format: Format, Scope { stream, partition }: Scope) -> anyhow::Result<()> {
    let mut request = ListCursorsRequest { stream, partition, ..ListCursorsRequest::default() };
    loop {
        let page = call!(client.cursors().list_cursors(request.clone()))?;
        print_cursors(format, &page.cursors)?;
        if page.next_page_token.is_empty() {
            return Ok(());
        }
        request.page_token = page.next_page_token;
    }
}

async fn earliest(client: &Client, format: Format, Scope { stream, partition }: Scope) -> anyhow::Result<()> {
    let get_one = async |partition| {
        let request = QueryEarliestCursorRequest { stream: stream.clone(), partition };
        call!(client.cursors().query_earliest_cursor(request))
    };
    let cursors = get_in_each_partition(client, &stream, partition, get_one).await?;
    print_cursors(format, &cursors)
}

async fn delete(client: &Client, format: Format, Name { stream, id, partition }: Name) -> anyhow::Result<()> {
    let request = CursorName { stream: stream.clone(), id: id.clone(), partition };
    let partitions = call!(client.cursors().delete_cursor(request))?.deleted;
    format.print([json!({"stream": stream, "id": id, "deleted": partitions > 0})], || match partitions {
        0 => format!("there was no cursor {id}"),
        _ => format!("deleted cursor {id} in {}", count(partitions.into(), "partition")),
    })?;
    Ok(())
}

async fn seek(client: &Client, format: Format, name: Name, to: String, ttl: Ttl) -> anyhow::Result<()> {
    let Name { stream, id, partition } = name;
    let request = SeekCursorRequest { stream, id, to, partition, ttl_ms: ttl.ttl };
    let cursors = call!(client.cursors().seek_cursor(request))?.cursors;
    print_cursors(format, &cursors)
}

/// Calls `get_one` for the partition `only`, or else for every partition of `stream`. Returns the cursors in order.
async fn get_in_each_partition(
    client: &Client,
    stream: &str,
    only: Option<u32>,
    get_one: impl AsyncFn(Option<u32>) -> Result<Cursor, Error>,
) -> Result<Vec<Cursor>, Error> {
    if only.is_some() {
        return Ok(vec![get_one(only).await?]);
    }
    let partitions = call!(client.streams().get_stream(StreamName { stream: stream.into() }))?.partitions;
    let calls = futures::stream::iter(partitions).map(|partition| get_one(Some(partition.partition)));
    calls.buffered(CALLS_AT_ONCE).try_collect().await
}

fn print_cursors(format: Format, cursors: &[Cursor]) -> anyhow::Result<()> {
    format.print(cursors.iter().map(json::cursor), || {
        table(["ID", ">PARTITION", ">OFFSET", ""], cursors.iter().map(cursor_row))
    })?;
    Ok(())
}

fn cursor_row(cursor: &Cursor) -> [String; 4] {
    // The API returns a missing cursor as one at offset -1.
    let note = if cursor.offset < 0 {
        "(there is none)".into()
    } else if let Some(expires_in_ms) = cursor.expires_in_ms {
        format!("expires in {}", duration_rounded_up(expires_in_ms))
    } else {
        String::new()
    };
    [printable(cursor.id.as_bytes()), cursor.partition.to_string(), cursor.offset.to_string(), note]
}
