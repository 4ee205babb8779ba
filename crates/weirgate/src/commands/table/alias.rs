//! `table alias`.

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

fn target(text: &str) -> Result<AliasTarget, Error> {
    let Some((table, percent)) = text.split_once('=') else {
        return Ok(AliasTarget { table: text.into(), percent: None });
    };
    match percent.trim_end_matches('%').parse() {
        Ok(percent @ 0..=100) => Ok(AliasTarget { table: table.into(), percent: Some(percent) }),
        _ => Err(Error::invalid("a percent is a whole number from 0 to 100")),
    }
}

fn describe(alias: &Alias) -> String {
    let targets = alias.targets.iter().map(|target| format!("{}% to {}", target.percent(), target.table));
    format!("queries of {} go {}", alias.name, Vec::from_iter(targets).join(", "))
}

/// Beside a list of tables, or beside one that an alias may hide.
pub async fn mention(client: &Client, only: Option<&str>) -> anyhow::Result<()> {
    let aliases = call!(client.tables().list_aliases(ListAliasesRequest {}))?.aliases;
    for alias in aliases.iter().filter(|alias| only.is_none_or(|name| alias.name.eq_ignore_ascii_case(name))) {
        tracing::info!("{}", describe(alias));
    }
    Ok(())
}

pub async fn run(
    Args { name, tables: targets, delete, force }: Args,
    client: &Client,
    format: Format,
) -> anyhow::Result<()> {
    let aliases = match name {
        Some(name) if delete => {
            call!(client.tables().delete_alias(DeleteAliasRequest { name: name.clone() }))?;
            return Ok(format.print([json!({"alias": name, "deleted": true})], || format!("deleted alias {name}"))?);
        }
        Some(name) if !targets.is_empty() => {
            let alias = call!(client.tables().set_alias(Alias { name, targets, force, ..Alias::default() }))?;
            if !alias.warning.is_empty() {
                tracing::warn!("{}; a query must suit each of them", printable(alias.warning.as_bytes()));
            }
            vec![alias]
        }
        name => {
            let mut aliases = call!(client.tables().list_aliases(ListAliasesRequest {}))?.aliases;
            aliases.retain(|alias| name.as_ref().is_none_or(|name| alias.name.eq_ignore_ascii_case(name)));
            if let Some(name) = name.filter(|_| aliases.is_empty()) {
                let message = format!("there is no alias named {name}; to make one, name its tables after it");
                return Err(Error::new(Reason::NoSuchTable, message).into());
            }
            aliases
        }
    };
    let lines = || {
        aliases
            .iter()
            .map(describe)
            .reduce(|all, one| all + "\n" + &one)
            .unwrap_or_else(|| "there are no aliases".into())
    };
    Ok(format.print(aliases.iter().map(json::alias), lines)?)
}
