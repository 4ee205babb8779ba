//! Reads queries from a person, with history, or from a pipe.

use std::io::{IsTerminal, Read};
use std::path::PathBuf;

use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use weirgate_api::{Error, ListTablesRequest, QueryRequest, TableName, limits};
use weirgate_client::Client;

use super::ask;
use super::printing::Style;
use crate::commands::call;
use crate::commands::table::describe;
use crate::flags::Format;

const HELP: &str =
    r"End a query with ; and stop one with Ctrl-C. \d lists the tables, \d NAME shows one, and \q or Ctrl-D leaves.";

/// Takes the text up to the first `;` that is in no string, name or comment. Gives nothing for one that is blank.
fn take_query(text: &mut String) -> Option<Option<String>> {
    let (mut rest, mut is_blank) = (text.as_str(), true);
    while !rest.starts_with(';') {
        let quotes = [("--", "\n"), ("/*", "*/"), ("'", "'"), ("\"", "\"")];
        let quote = quotes.into_iter().find(|(opening, _)| rest.starts_with(opening));
        is_blank &= rest.starts_with(char::is_whitespace) || quote.is_some_and(|(opening, _)| opening.len() == 2);
        rest = match quote {
            Some((opening, closing)) => rest[opening.len()..].split_once(closing)?.1,
            None => &rest[rest.chars().next()?.len_utf8()..],
        };
    }
    let query: String = text.drain(..=text.len() - rest.len()).collect();
    Some((!is_blank).then(|| query.trim().into()))
}

fn history_file() -> Option<PathBuf> {
    let state = std::env::var_os("XDG_STATE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    let folder = state?.join("weirgate");
    std::fs::create_dir_all(&folder).ok().map(|()| folder.join("sql-history"))
}

pub async fn run(client: &Client, request: QueryRequest, style: Style) -> anyhow::Result<()> {
    let (mut text, ask) =
        (String::new(), async |sql| ask(client, QueryRequest { sql, ..request.clone() }, style).await);
    if !std::io::stdin().is_terminal() {
        let len = std::io::stdin().take(limits::MESSAGE_BYTES as u64).read_to_string(&mut text)?;
        anyhow::ensure!(
            len < limits::MESSAGE_BYTES,
            Error::invalid("standard input has over 16MiB of SQL; give it in parts")
        );
        text += "\n;";
        while let Some(query) = take_query(&mut text) {
            futures::future::OptionFuture::from(query.map(&ask)).await.transpose()?;
        }
        anyhow::ensure!(
            text.trim().is_empty(),
            Error::invalid("the last query has a quote or a comment that is never closed")
        );
        return Ok(());
    }
    let (mut editor, history) = (DefaultEditor::new()?, history_file());
    history.iter().for_each(|file| _ = editor.load_history(file));
    tracing::info!("{HELP}");
    loop {
        let prompt = if text.trim().is_empty() { "sql> " } else { "  -> " };
        let line = match tokio::task::block_in_place(|| editor.readline(prompt)) {
            Err(ReadlineError::Eof) => return Ok(()),
            Err(ReadlineError::Interrupted) => {
                text.clear();
                continue;
            }
            line => line?,
        };
        let words: Vec<_> = line.trim_end_matches([';', ' ']).split_whitespace().collect();
        match words[..] {
            [r"\q" | "exit" | "quit"] => return Ok(()),
            [first, ..] if first.starts_with('\\') || words == ["help"] => report(command(client, &words).await),
            _ => text += &(line + "\n"),
        }
        while let Some(query) = take_query(&mut text) {
            let Some(query) = query else { continue };
            editor.add_history_entry(&query)?;
            history.iter().for_each(|file| _ = editor.append_history(file));
            tokio::select! {
                result = ask(query) => report(result),
                _ = tokio::signal::ctrl_c() => tracing::info!("stopped"),
            }
        }
    }
}

fn report(result: anyhow::Result<()>) {
    result.unwrap_or_else(|error| tracing::error!("{error:#}"));
}

async fn command(client: &Client, words: &[&str]) -> anyhow::Result<()> {
    let text = match words {
        [r"\d"] => describe::list(&call!(client.tables().list_tables(ListTablesRequest {}))?.tables),
        [r"\d", table] => describe::table(&call!(client.tables().get_table(TableName { table: table.to_string() }))?),
        _ => HELP.into(),
    };
    Ok(Format::Text.print([], || text)?)
}

#[test]
fn a_query_ends_at_a_bare_semicolon() {
    let mut text = String::from("SELECT ';', \"a;\" -- b;\n/* ; */ é; /* c */ ; SELECT 'open;");
    assert_eq!(take_query(&mut text), Some(Some("SELECT ';', \"a;\" -- b;\n/* ; */ é;".into())));
    assert_eq!([take_query(&mut text), take_query(&mut text)], [Some(None), None]);
    assert_eq!(text, " SELECT 'open;");
}
