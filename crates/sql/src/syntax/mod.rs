//! Parses a query, and checks and rewrites its syntax tree before DataFusion plans it. Start at [`parse`].

mod calls;
mod clauses;
mod labels;
mod limits;
pub mod names;
mod row_values;
mod spellings;

use std::ops::ControlFlow;

use datafusion::common::config::Dialect;
use datafusion::execution::SessionState;
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast;
use weirgate_api::Error;

use crate::Result;
use crate::budget::check_room_in_process;
use crate::errors::explain;

/// A long query is parsed on a separate stack of this size. A chain of operators becomes a tree as deep as the chain is
/// long, and dropping that tree takes stack for each level.
const DEEP_STACK_BYTES: usize = 64 << 20;
/// A query that is no longer than this cannot be too deep for a thread's own stack.
const MAX_SHALLOW_QUERY_BYTES: usize = 4 << 10;

/// The result of a check. `Break` refuses the query, and has the message for the user.
type Flow = ControlFlow<String>;

/// Returns the query in a statement, or `None` if the statement does more than read.
fn query_in(statement: &mut Statement) -> Option<&mut ast::Statement> {
    match statement {
        Statement::Explain(explain) => query_in(&mut explain.statement),
        Statement::Statement(inner) => Some(&mut **inner).filter(|inner| matches!(inner, ast::Statement::Query(_))),
        _ => None,
    }
}

/// A statement that is ready to be planned.
#[derive(Clone)]
pub struct Parsed {
    pub statement: Statement,
    /// True if the answer is to be a list of the statement's columns, and not its rows.
    pub is_described: bool,
}

/// The query that a `SHOW` or a `DESCRIBE` of a table stands for.
struct EquivalentQuery {
    sql: String,
    /// True if the answer is to be a list of this query's columns, and not its rows.
    is_described: bool,
}

/// Returns `None` unless the statement is `SHOW TABLES`, `SHOW COLUMNS` or a `DESCRIBE` of a table.
fn equivalent_query(statement: &Statement) -> Option<EquivalentQuery> {
    use ast::DescribeAlias::{Desc, Describe};
    let Statement::Statement(statement) = statement else { return None };
    match &**statement {
        ast::Statement::ShowTables { .. } if statement.to_string() == "SHOW TABLES" => {
            let sql = "SELECT table_name, table_type, stream FROM information_schema.tables ORDER BY 1".into();
            Some(EquivalentQuery { sql, is_described: false })
        }
        ast::Statement::ShowColumns { show_options, .. } if show_options.filter_position.is_none() => {
            let table_name = show_options.show_in.as_ref()?.parent_name.as_ref()?;
            Some(EquivalentQuery { sql: format!("SELECT * FROM {table_name}"), is_described: true })
        }
        ast::Statement::ExplainTable { describe_alias: Desc | Describe, table_name, .. } => {
            Some(EquivalentQuery { sql: format!("SELECT * FROM {table_name}"), is_described: true })
        }
        _ => None,
    }
}

/// Takes the query out of `DESCRIBE SELECT ...`. Any other statement is returned as it is.
fn without_describe(statement: Statement) -> Parsed {
    use ast::DescribeAlias::{Desc, Describe};
    let Statement::Statement(inner) = statement else { return Parsed { statement, is_described: false } };
    match *inner {
        ast::Statement::Explain { describe_alias: Desc | Describe, statement, .. } => {
            Parsed { statement: Statement::Statement(statement), is_described: true }
        }
        other => Parsed { statement: Statement::Statement(Box::new(other)), is_described: false },
    }
}

fn check_and_rewrite(query: &mut ast::Statement, session: &SessionState) -> Flow {
    limits::check(query)?;
    calls::check(query, session)?;
    clauses::check(query)?;
    labels::add(query);
    row_values::expand(query)?;
    spellings::rewrite(query)
}

/// Parses one statement. Fails if it does more than read, is too large to plan, or would be answered wrongly.
pub fn parse(sql: &str, session: &SessionState) -> Result<Parsed> {
    limits::check_text(sql)?;
    let read = || {
        let statement = session.sql_to_statement(sql, &Dialect::Generic).map_err(explain)?;
        if let Some(EquivalentQuery { sql: query, is_described }) = equivalent_query(&statement) {
            return Ok(Parsed { is_described, ..parse(&query, session)? });
        }
        let mut parsed = without_describe(statement);
        let only_reads = "SQL here only reads: SELECT, EXPLAIN, DESCRIBE and SHOW TABLES. Rows come from `weirgate produce`, \
                          and `weirgate table create` makes a table";
        let query = query_in(&mut parsed.statement).ok_or_else(|| Error::invalid(only_reads))?;
        match check_and_rewrite(query, session) {
            Flow::Break(refusal) => Err(Error::invalid(refusal)),
            Flow::Continue(()) => Ok(parsed),
        }
    };
    if sql.len() <= MAX_SHALLOW_QUERY_BYTES {
        return read();
    }
    check_room_in_process(DEEP_STACK_BYTES)?;
    stacker::grow(DEEP_STACK_BYTES, read)
}
