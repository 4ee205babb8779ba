//! Refuses the clauses that DataFusion would silently ignore, or would answer wrongly.
//!
//! The parser reads many dialects, and the planner looks only at the parts that it knows. So the patterns here name
//! every field. If a later parser adds one, this file fails to build until someone decides how to treat it.

use std::ops::ControlFlow::{Break, Continue};

use datafusion::sql::sqlparser::ast::*;
use foldhash::HashSet;

use super::Flow;
use super::labels::column_name;

pub fn check(query: &Statement) -> Flow {
    Visit::visit(query, &mut ClauseChecker)
}

/// Refuses the first of `clauses` that the query has. Each pair says whether the query has the clause, and has the
/// words that follow "there is no" in the message.
fn refuse_any<const N: usize>(clauses: [(bool, &str); N]) -> Flow {
    match clauses.iter().find(|(is_present, _)| *is_present) {
        Some((_, clause)) => Break(format!("there is no {clause}")),
        None => Continue(()),
    }
}

struct ClauseChecker;

/// Says where in a `FROM` a list of joins is written.
#[derive(Clone, Copy, PartialEq)]
enum JoinNesting {
    TopLevel,
    InBrackets,
}

/// Refuses `NATURAL` joins, and `USING` in a right or full join or in brackets. DataFusion takes a shared column from
/// one fixed side of a join, even for a row that only the other side has.
fn check_joins(from: &TableWithJoins, nesting: JoinNesting) -> Flow {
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
            _ if nesting == JoinNesting::InBrackets && !super::names::using_columns(join).is_empty() => {
                return Break("a join in brackets needs ON, not USING".into());
            }
            _ => {}
        }
    }
    Continue(())
}

fn check_star(options: &WildcardAdditionalOptions) -> Flow {
    let WildcardAdditionalOptions {
        opt_ilike,
        opt_rename,
        opt_alias,
        wildcard_token: _,
        opt_exclude: _,
        opt_except: _,
        opt_replace: _,
    } = options;
    refuse_any([
        (opt_ilike.is_some(), "* ILIKE; name the columns"),
        (opt_rename.is_some() || opt_alias.is_some(), "way to rename *; name the columns, with AS"),
    ])
}

fn check_alias(alias: &Option<TableAlias>) -> Flow {
    let Some(TableAlias { columns, at, name: _, explicit: _ }) = alias else { return Continue(()) };
    refuse_any([
        (at.is_some(), "AT in an alias; number the rows with row_number()"),
        (columns.iter().any(|column| column.data_type.is_some()), "type in an alias; cast the column"),
    ])
}

/// Refuses `INTERSECT ALL` and `EXCEPT ALL`.
fn check_set_operations(body: &SetExpr) -> Flow {
    let SetExpr::SetOperation { op, set_quantifier, left, right } = body else { return Continue(()) };
    if *set_quantifier == SetQuantifier::All && *op != SetOperator::Union {
        return Break(format!("there is no {op} ALL; leave out ALL, or count the rows with GROUP BY"));
    }
    check_set_operations(left)?;
    check_set_operations(right)
}

/// Returns the name of the column that `expr` casts, or `None` if it is not a cast of a column.
fn column_cast_by(expr: &Expr) -> Option<&str> {
    match expr {
        Expr::Nested(inner) => column_cast_by(inner),
        Expr::Cast { expr: inner, .. } => column_name(inner).or_else(|| column_cast_by(inner)),
        _ => None,
    }
}

/// Refuses a grouped and ordered query that casts a column `x` and also gives the name `x` to another result.
/// DataFusion names a group key `x::DATE` as it does `x`, and would sort by that key in place of the other result.
fn check_order_of_groups(query: &Query) -> Flow {
    let (Some(select), Some(_)) = (query.body.as_select(), &query.order_by) else { return Continue(()) };
    if matches!(&select.group_by, GroupByExpr::Expressions(keys, _) if keys.is_empty()) {
        return Continue(());
    }
    let mut cast_columns = HashSet::default();
    let mut names_of_others = Vec::new();
    for item in &select.projection {
        let (SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. }) = item else { continue };
        let cast_column = column_cast_by(expr);
        if let Some(column) = cast_column {
            cast_columns.insert(column.to_lowercase());
        }
        if let SelectItem::ExprWithAlias { alias, .. } = item
            && !cast_column.is_some_and(|column| column.eq_ignore_ascii_case(&alias.value))
        {
            names_of_others.push(&alias.value);
        }
    }
    match names_of_others.into_iter().find(|name| cast_columns.contains(&name.to_lowercase())) {
        Some(name) => {
            Break(format!("{name} is both a column that is cast and a name given with AS; give another name"))
        }
        None => Continue(()),
    }
}

// These are messages for `refuse_any`, for clauses that several kinds of table can have.
const SAMPLE: &str = "TABLESAMPLE; use WHERE random() < 0.1, or a LIMIT";
const ORDINALITY: &str = "WITH ORDINALITY; number the rows with row_number()";

impl Visitor for ClauseChecker {
    type Break = String;

    fn pre_visit_query(&mut self, query: &Query) -> Flow {
        let Query {
            body,
            order_by,
            locks,
            for_clause,
            settings,
            format_clause,
            with,
            limit_clause: _,
            fetch: _,
            pipe_operators: _,
        } = query;
        for named in with.iter().flat_map(|with| &with.cte_tables) {
            check_alias(&Some(named.alias.clone()))?;
        }
        check_set_operations(body)?;
        check_order_of_groups(query)?;
        refuse_any([
            (order_by.as_ref().is_some_and(|order| order.interpolate.is_some()), "INTERPOLATE"),
            (!locks.is_empty(), "FOR UPDATE or FOR SHARE, since SQL here only reads"),
            (for_clause.is_some() || format_clause.is_some(), "clause for an answer's format; use --format"),
            (settings.is_some(), "SETTINGS"),
        ])
    }

    fn pre_visit_select(&mut self, select: &Select) -> Flow {
        let Select {
            projection,
            from,
            group_by,
            top,
            exclude,
            into,
            lateral_views,
            prewhere,
            connect_by,
            cluster_by,
            distribute_by,
            sort_by,
            value_table_mode,
            select_token: _,
            optimizer_hints: _,
            select_modifiers: _,
            distinct: _,
            top_before_distinct: _,
            selection: _,
            having: _,
            named_window: _,
            qualify: _,
            window_before_qualify: _,
            flavor: _,
        } = select;
        for tables in from {
            check_joins(tables, JoinNesting::TopLevel)?;
        }
        for item in projection {
            if let SelectItem::Wildcard(options) | SelectItem::QualifiedWildcard(_, options) = item {
                check_star(options)?;
            }
        }
        let (GroupByExpr::All(modifiers) | GroupByExpr::Expressions(_, modifiers)) = group_by;
        refuse_any([
            (top.is_some(), "TOP; use LIMIT"),
            (exclude.is_some(), "EXCLUDE there; write * EXCLUDE (column)"),
            (into.is_some(), "SELECT INTO, since SQL here only reads"),
            (!lateral_views.is_empty(), "LATERAL VIEW; put unnest(column) after SELECT"),
            (prewhere.is_some(), "PREWHERE; use WHERE"),
            (!connect_by.is_empty(), "CONNECT BY; use WITH RECURSIVE"),
            (!modifiers.is_empty(), "WITH after GROUP BY; write GROUP BY ROLLUP (a, b)"),
            (
                !(cluster_by.is_empty() && distribute_by.is_empty() && sort_by.is_empty()),
                "CLUSTER, DISTRIBUTE or SORT BY; use ORDER BY",
            ),
            (value_table_mode.is_some(), "SELECT AS STRUCT or AS VALUE"),
        ])
    }

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> Flow {
        match factor {
            TableFactor::Table {
                alias,
                args,
                with_hints,
                version,
                with_ordinality,
                partitions,
                json_path,
                sample,
                index_hints,
                name: _,
            } => {
                check_alias(alias)?;
                refuse_any([
                    (sample.is_some(), SAMPLE),
                    (*with_ordinality, ORDINALITY),
                    (version.is_some(), "way to read a table as of a time; filter on _timestamp"),
                    (!partitions.is_empty(), "PARTITION clause; filter on _partition"),
                    (json_path.is_some(), "path after a table's name"),
                    (!with_hints.is_empty() || !index_hints.is_empty(), "hint on a table; leave it out"),
                    (args.as_ref().is_some_and(|args| args.settings.is_some()), "SETTINGS"),
                ])
            }
            TableFactor::Derived { alias, sample, lateral: _, subquery: _ } => {
                check_alias(alias)?;
                refuse_any([(sample.is_some(), SAMPLE)])
            }
            TableFactor::Function { alias, with_ordinality, lateral: _, name: _, args: _ } => {
                check_alias(alias)?;
                refuse_any([(*with_ordinality, ORDINALITY)])
            }
            TableFactor::UNNEST { alias, with_offset, with_ordinality, array_exprs: _, with_offset_alias: _ } => {
                check_alias(alias)?;
                refuse_any([(*with_offset || *with_ordinality, ORDINALITY)])
            }
            TableFactor::NestedJoin { table_with_joins, alias } => {
                check_alias(alias)?;
                check_joins(table_with_joins, JoinNesting::InBrackets)
            }
            TableFactor::Pivot { .. } | TableFactor::Unpivot { .. } => {
                Break("there is no PIVOT or UNPIVOT; use sum(x) FILTER (WHERE ...) for each column".into())
            }
            _ => Break("FROM takes tables, subqueries, VALUES, unnest, range and generate_series".into()),
        }
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> Flow {
        match expr {
            Expr::Rollup(sets) | Expr::Cube(sets) | Expr::GroupingSets(sets) => refuse_any([(
                sets.iter().flatten().any(|key| matches!(key, Expr::Value(_))),
                "column number in ROLLUP, CUBE or GROUPING SETS; write the column",
            )]),
            Expr::Like { any: true, .. } | Expr::ILike { any: true, .. } => {
                Break("there is no LIKE ANY; join the tests with OR".into())
            }
            Expr::RLike { .. } => Break("there is no REGEXP or RLIKE; write text ~ 'pattern'".into()),
            Expr::Interval(interval)
                if matches!(*interval.value, Expr::Value(ValueWithSpan { value: Value::Placeholder(_), .. })) =>
            {
                Break("for a parameter such as '7 days', write $1::INTERVAL".into())
            }
            Expr::Collate { .. } => {
                Break("there is no COLLATE: text is in the order of its code points; try lower(text)".into())
            }
            _ => Continue(()),
        }
    }
}
