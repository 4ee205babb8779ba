//! Refuses a query that writes, that is too deep to plan, or that DataFusion would answer wrongly.

use std::ops::ControlFlow::{self, Break, Continue};

use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{self, *};
use weirgate_api::{Error, Reason, text};

use crate::Result;

const SQL_BYTES: usize = 128 << 10;
/// Planning takes time and stack for each.
const DEPTH: usize = 256;
const RELATIONS: usize = 128;
/// The parser nests list types with no limit of its own.
const BRACKETS: usize = 1024;

type Flow = ControlFlow<String>;

pub fn check_text(sql: &str) -> Result<()> {
    if sql.len() > SQL_BYTES || sql.matches('[').count() > BRACKETS {
        let limit = text::size(SQL_BYTES as u64);
        return Err(Error::new(
            Reason::TooLarge,
            format!("a query may have {limit}, and {BRACKETS} of `[`; shorten it"),
        ));
    }
    Ok(())
}

/// `None` unless it only reads.
pub fn inner(statement: &mut Statement) -> Option<&mut ast::Statement> {
    match statement {
        Statement::Explain(explain) => inner(&mut explain.statement),
        Statement::Statement(inner) => Some(&mut **inner)
            .filter(|inner| matches!(inner, ast::Statement::Query(_) | ast::Statement::ExplainTable { .. })),
        _ => None,
    }
}

pub fn check(statement: &mut Statement) -> Result<()> {
    let advice = "Rows come from `weirgate produce`; `weirgate table create` makes a table, and `weirgate table list` lists them";
    let query = inner(statement)
        .ok_or_else(|| Error::invalid(format!("SQL here only reads: SELECT, EXPLAIN and DESCRIBE. {advice}")))?;
    Visit::visit(query, &mut Checker::default()).break_value().map_or(Ok(()), |refusal| Err(Error::invalid(refusal)))
}

/// The columns of a join that keeps its left side's key.
pub fn using(join: &Join) -> &[ObjectName] {
    use JoinOperator::*;
    match &join.join_operator {
        Join(JoinConstraint::Using(names)) | Inner(JoinConstraint::Using(names)) => names,
        Left(JoinConstraint::Using(names)) | LeftOuter(JoinConstraint::Using(names)) => names,
        _ => &[],
    }
}

#[derive(Default)]
struct Checker {
    depth: usize,
    relations: usize,
}

impl Checker {
    fn add_relations(&mut self, count: usize) -> Flow {
        self.relations += count;
        if self.relations > RELATIONS {
            Break(format!("the query has more than {RELATIONS} tables and SELECTs; simplify it"))
        } else {
            Continue(())
        }
    }
}

/// DataFusion takes a shared column from one side, whichever has the row.
fn check_joins(from: &TableWithJoins, is_nested: bool) -> Flow {
    use JoinConstraint::{Natural, Using};
    use JoinOperator::*;
    for join in &from.joins {
        match &join.join_operator {
            Right(Using(_) | Natural) | RightOuter(Using(_) | Natural) | FullOuter(Using(_) | Natural) => {
                return Break("a RIGHT or FULL JOIN needs ON a.k = b.k, and coalesce(a.k, b.k) for its key".into());
            }
            Join(Natural) | Inner(Natural) | Left(Natural) | LeftOuter(Natural) => {
                return Break("there is no NATURAL JOIN; name the columns, with USING or ON".into());
            }
            _ if is_nested && !using(join).is_empty() => return Break("a join in brackets needs ON, not USING".into()),
            _ => {}
        }
    }
    Continue(())
}

impl Visitor for Checker {
    type Break = String;

    fn pre_visit_expr(&mut self, _: &Expr) -> Flow {
        self.depth += 1;
        if self.depth > DEPTH {
            Break(format!("the query has an expression more than {DEPTH} deep; simplify it"))
        } else {
            Continue(())
        }
    }

    fn post_visit_expr(&mut self, _: &Expr) -> Flow {
        self.depth -= 1;
        Continue(())
    }

    fn pre_visit_query(&mut self, query: &Query) -> Flow {
        let mut parts = vec![&*query.body];
        while let Some(part) = parts.pop() {
            match part {
                SetExpr::SetOperation { op, set_quantifier: SetQuantifier::All, .. } if *op != SetOperator::Union => {
                    return Break(format!("there is no {op} ALL; leave out ALL, or count the rows with GROUP BY"));
                }
                SetExpr::SetOperation { left, right, .. } => parts.extend([&**left, &**right]),
                _ => self.add_relations(1)?,
            }
        }
        self.add_relations(query.pipe_operators.len())
    }

    fn pre_visit_select(&mut self, select: &Select) -> Flow {
        select.from.iter().try_for_each(|from| check_joins(from, false))
    }

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> Flow {
        if let TableFactor::NestedJoin { table_with_joins, .. } = factor {
            check_joins(table_with_joins, true)?;
        }
        self.add_relations(1)
    }
}
