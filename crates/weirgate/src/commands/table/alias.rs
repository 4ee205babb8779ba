//! Implements `weirgate table alias`, which sets, lists and deletes the names that queries can use for tables.

use serde_json::json;
use weirgate_api::text::printable;
use weirgate_api::{Alias, AliasTarget, DeleteAliasRequest, Error, ListAliasesRequest, Reason};
use weirgate_client::Client;
use weirgate_wording::json;

use crate::commands::call;
use crate::flags::Format;

const EXAMPLES: &str = "\
Each query or lookup of NAME goes to one of its tables, and says which. A table that is not fresh enough gets none.
NAME may be that of a table, so that its clients need no change.

Examples:
  weirgate table alias orders orders orders_v2=10       try the new table on a tenth of the queries
  weirgate table alias orders orders=0 orders_v2        all of them, unless it falls behind
  weirgate table alias orders orders_v2                 the old table can now be deleted
  weirgate table alias                                  list the aliases";

/// Send a name's queries to one table, or share them among several
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    name: Option<String>,
    /// Those with no percent share what is left
    #[arg(value_name = "TABLE[=PERCENT]", value_parser = target)]
    tables: Vec<AliasTarget>,
    /// Delete the alias. Its tables stay
    #[arg(long, requires = "name", conflicts_with = "tables")]
    delete: bool,
    /// Set it even if one table lacks older records that another has
    #[arg(long, requires = "tables")]
    force: bool,
}

/// Parses `TABLE` or `TABLE=PERCENT`.
fn target(text: &str) -> Result<AliasTarget, Error> {
    let Some((table, percent)) = text.split_once('=') else {
        return Ok(AliasTarget { table: text.into(), percent: None });
    };
    match percent.trim_end_matches('%').parse() {
        Ok(percent @ 0..=100) => Ok(AliasTarget { table: table.into(), percent: Some(percent) }),
        _ => Err(Error::invalid("a percent is a whole number from 0 to 100")),
    }
}

pub async fn run(args: Args, client: &Client, format: Format) -> anyhow::Result<()> {
    let Args { name, tables: targets, delete: should_delete, force } = args;
    match name {
        Some(name) if should_delete => delete(client, format, name).await,
        Some(name) if !targets.is_empty() => {
            set(client, format, Alias { name, targets, force, ..Alias::default() }).await
        }
        name => list(client, format, name.as_deref()).await,
    }
}

async fn delete(client: &Client, format: Format, name: String) -> anyhow::Result<()> {
    call!(client.tables().delete_alias(DeleteAliasRequest { name: name.clone() }))?;
    format.print([json!({"alias": name, "deleted": true})], || format!("deleted alias {name}"))?;
    Ok(())
}

async fn set(client: &Client, format: Format, alias: Alias) -> anyhow::Result<()> {
    let alias = call!(client.tables().set_alias(alias))?;
    if !alias.warning.is_empty() {
        tracing::warn!("{}; a query must suit each of them", printable(alias.warning.as_bytes()));
    }
    print_aliases(format, &[alias])
}

/// Prints all aliases, or only the one called `name`, which must then exist.
async fn list(client: &Client, format: Format, name: Option<&str>) -> anyhow::Result<()> {
    let aliases = fetch_aliases(client, name).await?;
    if let Some(name) = name
        && aliases.is_empty()
    {
        let message = format!("there is no alias named {name}; to make one, name its tables after it");
        return Err(Error::new(Reason::NoSuchTable, message).into());
    }
    print_aliases(format, &aliases)
}

/// Logs all aliases, or only the one called `name`. `table list` and `table show` call this, because an alias hides the
/// table of the same name from queries.
pub async fn log_aliases(client: &Client, name: Option<&str>) -> anyhow::Result<()> {
    for alias in fetch_aliases(client, name).await? {
        tracing::info!("{}", describe(&alias));
    }
    Ok(())
}

/// Returns all aliases, or only the one called `name`, whatever its letter case.
async fn fetch_aliases(client: &Client, name: Option<&str>) -> anyhow::Result<Vec<Alias>> {
    let mut aliases = call!(client.tables().list_aliases(ListAliasesRequest {}))?.aliases;
    if let Some(name) = name {
        aliases.retain(|alias| alias.name.eq_ignore_ascii_case(name));
    }
    Ok(aliases)
}

fn print_aliases(format: Format, aliases: &[Alias]) -> anyhow::Result<()> {
    format.print(aliases.iter().map(json::alias), || {
        let lines: Vec<String> = aliases.iter().map(describe).collect();
        if lines.is_empty() { "there are no aliases".into() } else { lines.join("\n") }
    })?;
    Ok(())
}

fn describe(alias: &Alias) -> String {
    let targets: Vec<String> =
        alias.targets.iter().map(|target| format!("{}% to {}", target.percent(), target.table)).collect();
    format!("queries of {} go {}", alias.name, targets.join(", "))
}
