//! Runs `weirgate sql` when it is given no query: as an interactive shell with history, or on SQL from a pipe.

use std::io::{IsTerminal, Read};
use std::path::PathBuf;

use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use weirgate_api::{Error, ListTablesRequest, QueryRequest, TableName, limits};
use weirgate_client::Client;

use super::printing::Style;
use super::run_query;
use crate::commands::call;
use crate::commands::table::describe;
use crate::flags::Format;

const HELP: &str =
    r"End a query with ; and stop one with Ctrl-C. \d lists the tables, \d NAME shows one, and \q or Ctrl-D leaves.";

/// Lists the pairs of delimiters that open and close a comment.
const COMMENT_DELIMITERS: [(&str, &str); 2] = [("--", "\n"), ("/*", "*/")];

/// Holds the input up to one `;`.
#[derive(Debug, PartialEq)]
enum Statement {
    /// The input had a query. This is its text, trimmed, with the `;`.
    Query(String),
    /// The input had only white space and comments.
    Blank,
}

/// Removes the first statement from `input`, and returns it. A statement ends at the first `;` that is not inside a
/// string, a quoted name or a comment. If there is no such `;` yet, this returns `None` and leaves `input` as it is.
fn take_statement(input: &mut String) -> Option<Statement> {
    let mut rest = input.as_str();
    let mut is_blank = true;
    while !rest.starts_with(';') {
        let comment = COMMENT_DELIMITERS.into_iter().find(|(opening, _)| rest.starts_with(opening));
        if let Some((opening, closing)) = comment {
            let (_comment, after) = rest[opening.len()..].split_once(closing)?;
            rest = after;
            continue;
        }
        let character = rest.chars().next()?;
        rest = &rest[character.len_utf8()..];
        if !character.is_whitespace() {
            is_blank = false;
        }
        if matches!(character, '\'' | '"') {
            let (_quoted, after) = rest.split_once(character)?;
            rest = after;
        }
    }
    let semicolon = input.len() - rest.len();
    let statement: String = input.drain(..=semicolon).collect();
    Some(if is_blank { Statement::Blank } else { Statement::Query(statement.trim().into()) })
}

/// Returns the path of the shell's history, after creating its folder. Returns `None` if there can be no such folder.
fn history_file() -> Option<PathBuf> {
    let state_folder = match std::env::var_os("XDG_STATE_HOME") {
        Some(folder) => PathBuf::from(folder),
        None => std::env::home_dir()?.join(".local/state"),
    };
    let folder = state_folder.join("weirgate");
    std::fs::create_dir_all(&folder).ok()?;
    Some(folder.join("sql-history"))
}

/// Runs the queries that come on standard input. Each is sent as a copy of `template` with its own SQL.
pub async fn run(client: &Client, template: QueryRequest, style: Style) -> anyhow::Result<()> {
    if std::io::stdin().is_terminal() {
        run_interactively(client, &template, style).await
    } else {
        run_script(client, &template, style).await
    }
}

/// Reads all of standard input, and runs its queries in order until one fails.
async fn run_script(client: &Client, template: &QueryRequest, style: Style) -> anyhow::Result<()> {
    let mut input = String::new();
    let input_bytes = std::io::stdin().take(limits::MESSAGE_BYTES as u64).read_to_string(&mut input)?;
    if input_bytes >= limits::MESSAGE_BYTES {
        return Err(Error::invalid("standard input has over 16MiB of SQL; give it in parts").into());
    }
    // The last query need not have a `;` of its own. The newline ends any `--` comment before the one that is added.
    input += "\n;";
    while let Some(statement) = take_statement(&mut input) {
        if let Statement::Query(sql) = statement {
            run_query(client, QueryRequest { sql, ..template.clone() }, style).await?;
        }
    }
    if !input.trim().is_empty() {
        return Err(Error::invalid("the last query has a quote or a comment that is never closed").into());
    }
    Ok(())
}

/// Prompts for queries and commands until the user leaves. An error in one of them is logged, and the shell goes on.
async fn run_interactively(client: &Client, template: &QueryRequest, style: Style) -> anyhow::Result<()> {
    let mut editor = DefaultEditor::new()?;
    let history = history_file();
    if let Some(file) = &history {
        let _ = editor.load_history(file);
    }
    tracing::info!("{HELP}");
    // This holds what has been typed since the last complete statement.
    let mut input = String::new();
    loop {
        let prompt = if input.trim().is_empty() { "sql> " } else { "  -> " };
        let line = match tokio::task::block_in_place(|| editor.readline(prompt)) {
            Ok(line) => line,
            Err(ReadlineError::Eof) => return Ok(()),
            Err(ReadlineError::Interrupted) => {
                input.clear();
                continue;
            }
            Err(error) => return Err(error.into()),
        };
        let words: Vec<_> = line.trim_end_matches([';', ' ']).split_whitespace().collect();
        match words[..] {
            [r"\q" | "exit" | "quit"] => return Ok(()),
            [first, ..] if first.starts_with('\\') || words == ["help"] => {
                log_if_error(run_shell_command(client, &words).await);
            }
            _ => {
                input.push_str(&line);
                input.push('\n');
            }
        }
        while let Some(statement) = take_statement(&mut input) {
            let Statement::Query(sql) = statement else { continue };
            editor.add_history_entry(&sql)?;
            if let Some(file) = &history {
                let _ = editor.append_history(file);
            }
            let request = QueryRequest { sql, ..template.clone() };
            tokio::select! {
                result = run_query(client, request, style) => log_if_error(result),
                _ = tokio::signal::ctrl_c() => tracing::info!("stopped"),
            }
        }
    }
}

fn log_if_error(result: anyhow::Result<()>) {
    if let Err(error) = result {
        tracing::error!("{error:#}");
    }
}

/// Runs `\d` or `\d NAME`. Any other command prints the help.
async fn run_shell_command(client: &Client, words: &[&str]) -> anyhow::Result<()> {
    let text = match words {
        [r"\d"] => {
            let tables = call!(client.tables().list_tables(ListTablesRequest {}))?.tables;
            describe::list(&tables)
        }
        [r"\d", name] => {
            let table = call!(client.tables().get_table(TableName { table: name.to_string() }))?;
            describe::table(&table)
        }
        _ => HELP.into(),
    };
    Format::Text.print([], || text)?;
    Ok(())
}

#[test]
fn a_query_ends_at_a_bare_semicolon() {
    let mut input = String::from("SELECT ';', \"a;\" -- b;\n/* ; */ é; /* c */ ; SELECT 'open;");
    assert_eq!(take_statement(&mut input), Some(Statement::Query("SELECT ';', \"a;\" -- b;\n/* ; */ é;".into())));
    assert_eq!(take_statement(&mut input), Some(Statement::Blank));
    assert_eq!(take_statement(&mut input), None);
    assert_eq!(input, " SELECT 'open;");
}
