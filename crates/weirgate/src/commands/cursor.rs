use futures::{StreamExt, TryStreamExt};
use serde_json::json;
use weirgate_api::text::{count, duration, printable};
use weirgate_api::*;
use weirgate_client::Client;
use weirgate_wording::json;

use super::call;
use crate::Exit;
use crate::flags::{Format, POSITIONS, duration_limit, position};
use crate::output::table;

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
    /// `set` needs it if there are several; the others otherwise act on all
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
        /// Never needed: it does not ask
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
    let print = |cursors: &[Cursor]| format.print(cursors.iter().map(json::cursor), || describe(cursors));
    match command {
        Command::Set { name: Name { stream, id, partition }, offset, ttl } => {
            let request = SetCursorRequest { stream, id, partition, offset, ttl_ms: ttl.ttl, ..Default::default() };
            let cursor = call!(client.cursors().set_cursor(request))?;
            if cursor.offset > offset {
                tracing::info!(
                    "it stays at {}, since a set only moves it forward; `weirgate cursor seek` goes back",
                    cursor.offset
                );
            }
            print(&[cursor])?;
        }
        Command::Get(Name { stream, id, partition }) => {
            let get = async |partition| {
                call!(client.cursors().get_cursor(CursorName { stream: stream.clone(), id: id.clone(), partition }))
            };
            print(&in_each(client, &stream, partition, get).await?)?;
        }
        Command::Earliest(Scope { stream, partition }) => {
            let get = async |partition| {
                call!(
                    client
                        .cursors()
                        .query_earliest_cursor(QueryEarliestCursorRequest { stream: stream.clone(), partition })
                )
            };
            print(&in_each(client, &stream, partition, get).await?)?;
        }
        Command::List(Scope { stream, partition }) => {
            let mut request = ListCursorsRequest { stream, partition, ..ListCursorsRequest::default() };
            loop {
                let page = call!(client.cursors().list_cursors(request.clone()))?;
                print(&page.cursors)?;
                request.page_token = page.next_page_token;
                if request.page_token.is_empty() {
                    break;
                }
            }
        }
        Command::Delete { name: Name { stream, id, partition }, .. } => {
            let request = CursorName { stream: stream.clone(), id: id.clone(), partition };
            let deleted = call!(client.cursors().delete_cursor(request))?.deleted;
            format.print([json!({"stream": stream, "id": id, "deleted": deleted > 0})], || match deleted {
                0 => format!("there was no cursor {id}"),
                _ => format!("deleted cursor {id} in {}", count(deleted.into(), "partition")),
            })?;
        }
        Command::Seek { name: Name { stream, id, partition }, to, ttl } => {
            let request = SeekCursorRequest { stream, id, to, partition, ttl_ms: ttl.ttl };
            print(&call!(client.cursors().seek_cursor(request))?.cursors)?;
        }
    }
    Ok(Exit::Done)
}

async fn in_each(
    client: &Client,
    stream: &str,
    only: Option<u32>,
    get: impl AsyncFn(Option<u32>) -> Result<Cursor, Error>,
) -> Result<Vec<Cursor>, Error> {
    if only.is_some() {
        return Ok(vec![get(only).await?]);
    }
    let partitions = call!(client.streams().get_stream(StreamName { stream: stream.into() }))?.partitions;
    futures::stream::iter(partitions).map(|one| get(Some(one.partition))).buffered(CALLS_AT_ONCE).try_collect().await
}

fn describe(cursors: &[Cursor]) -> String {
    let row = |cursor: &Cursor| {
        let note = match cursor.expires_in_ms {
            _ if cursor.offset < 0 => "(there is none)".into(),
            Some(left) => format!("expires in {}", duration(left.div_ceil(1000).saturating_mul(1000))),
            None => String::new(),
        };
        [printable(cursor.id.as_bytes()), cursor.partition.to_string(), cursor.offset.to_string(), note]
    };
    table(["ID", ">PARTITION", ">OFFSET", ""], cursors.iter().map(row))
}
