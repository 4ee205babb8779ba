//! Refuses a query that is too long, too deep or too wide to plan.

use std::fmt::Display;
use std::ops::ControlFlow::{Break, Continue};

use datafusion::sql::sqlparser::ast::{
    Expr, Function, FunctionArguments, GroupByExpr, OrderBy, OrderByKind, Query, Select, SelectItem, SetExpr,
    Statement, TableFactor, Visit, Visitor, visit_expressions,
};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use foldhash::{HashMap, HashSet};
use weirgate_api::{Error, Reason, text};

use super::Flow;
use crate::Result;

const MAX_SQL_BYTES: usize = 128 << 10;
/// The most `[` that a query may have. The parser nests list types with no limit of its own.
const MAX_BRACKETS: usize = 1024;
/// The deepest that calls of `position` may nest. The parser may read their arguments twice at each level, and nothing
/// can stop it meanwhile.
const MAX_POSITION_DEPTH: usize = 4;
/// The deepest that an expression may be. Planning takes time and stack for each level, and also for each relation and
/// column, which the next two constants limit.
const MAX_DEPTH: usize = 256;
const MAX_RELATIONS: usize = 128;
const MAX_COLUMNS: usize = 2000;
/// The most relations that a query may read once each `WITH` query is written out. The planner plans a `WITH` query
/// again wherever it is named.
const MAX_EXPANDED_RELATIONS: usize = 512;
const MAX_WINDOWS: usize = 256;
/// The most levels of lists and structs that a query may build one inside another. The levels of all its subqueries are
/// added up, since each may nest the values of another.
const MAX_NESTING: usize = 128;
/// A struct of structs multiplies their fields, and planning visits each. This bounds the factor for a whole query.
const MAX_STRUCT_GROWTH: usize = 10_000;
/// The planner copies some operands, with no checkpoint. This bounds the text of all the copies.
const MAX_COPIED_BYTES: usize = 1 << 20;
/// The planner copies each operand of `ANY` or `ALL` with a list up to this many times.
const COPIES_FOR_A_LIST: usize = 6;
/// The planner copies each argument of `map` this many times.
const COPIES_FOR_A_MAP: usize = 2;

/// Checks the limits that protect the parser itself. Call it before parsing.
pub fn check_text(sql: &str) -> Result<()> {
    if sql.len() > MAX_SQL_BYTES {
        let size = text::count(sql.len() as u64, "byte");
        let limit = text::size(MAX_SQL_BYTES as u64);
        let advice = "shorten it, or put a long list of values in a table and join with that";
        return Err(Error::new(Reason::TooLarge, format!("the query has {size}, and may have {limit}; {advice}")));
    }
    if sql.matches('[').count() > MAX_BRACKETS {
        return Err(Error::new(Reason::TooLarge, format!("the query has more than {MAX_BRACKETS} of `[`; shorten it")));
    }
    if depth_of_position(sql) > MAX_POSITION_DEPTH {
        return Err(Error::invalid(format!(
            "the query nests position more than {MAX_POSITION_DEPTH} deep; use strpos"
        )));
    }
    Ok(())
}

/// Returns the most calls of `position` that are one inside another.
fn depth_of_position(sql: &str) -> usize {
    // A text that cannot be split into tokens passes here, and the parser then says what is wrong with it.
    let tokens = Tokenizer::new(&GenericDialect, sql).tokenize().unwrap_or_default();
    let mut depth_in_parentheses = vec![0];
    let mut deepest = 0;
    let mut follows_position = false;
    for token in tokens.iter().filter(|token| !matches!(token, Token::Whitespace(_))) {
        match token {
            Token::LParen => {
                let outer_depth = depth_in_parentheses.last().copied().unwrap_or(0);
                let depth = if follows_position { outer_depth + 1 } else { outer_depth };
                depth_in_parentheses.push(depth);
                deepest = deepest.max(depth);
            }
            Token::RParen => {
                depth_in_parentheses.pop();
            }
            _ => {}
        }
        follows_position = matches!(token, Token::Word(word) if word.keyword == Keyword::POSITION);
    }
    deepest
}

/// Checks the limits that protect the planner.
pub fn check(query: &Statement) -> Flow {
    query.visit(&mut SizeCounter::default())
}

/// Measures a query while it is visited, and stops the visit at the first limit that it exceeds.
#[derive(Default)]
struct SizeCounter {
    /// The depth of the expression that is being visited.
    depth: usize,
    relations: usize,
    /// Has an entry for each query that is being visited, outermost first: the number of relations that it reads so
    /// far, once each `WITH` query is written out where it is used.
    expanded: Vec<usize>,
    /// The lowercase name of each `WITH` query whose visit has not ended, by the query's address.
    names: HashMap<*const Query, String>,
    /// The final entry in `expanded` of each `WITH` query, by its lowercase name.
    expanded_by_name: HashMap<String, usize>,
    /// Has an entry for each query or expression that is being visited: the most that any part of it grows a type.
    growths: Vec<TypeGrowth>,
    /// The combined growth of all queries so far. It is combined because each query may read another's columns.
    total_growth: TypeGrowth,
    windows: usize,
    /// Has an entry for each expression that is being visited: how often the planner will copy its operands.
    copies: Vec<usize>,
    copied_bytes: usize,
}

/// Says how much larger the type of an expression can be than the types of the columns that it reads.
#[derive(Clone, Copy)]
struct TypeGrowth {
    /// The factor by which the number of fields is multiplied.
    fields: usize,
    /// The levels of lists and structs that are added.
    levels: usize,
}

impl Default for TypeGrowth {
    fn default() -> Self {
        Self { fields: 1, levels: 0 }
    }
}

impl TypeGrowth {
    /// Returns the growth that `expr` itself causes, without that of its operands.
    fn of(expr: &Expr) -> Self {
        let nesting = |fields| Self { fields, levels: 1 };
        match expr {
            Expr::Struct { values, .. } | Expr::Tuple(values) => nesting(values.len()),
            Expr::Dictionary(fields) => nesting(fields.len()),
            Expr::Map(_) => nesting(2),
            Expr::Array(_) => nesting(1),
            Expr::Function(Function { name, args: FunctionArguments::List(list), .. }) => {
                match &*super::names::last_of(name).to_lowercase() {
                    "named_struct" => nesting(list.args.len() / 2),
                    "struct" | "row" | "arrays_zip" | "list_zip" => nesting(list.args.len()),
                    "map" | "make_map" => nesting(2),
                    "make_array" | "make_list" | "array_repeat" | "list_repeat" | "array_agg" => nesting(1),
                    _ => Self::default(),
                }
            }
            _ => Self::default(),
        }
    }

    /// Returns the growth of applying `next` to a value that has already grown by `self`.
    fn then(self, next: Self) -> Self {
        Self { fields: self.fields.saturating_mul(next.fields.max(1)), levels: self.levels + next.levels }
    }

    /// Returns the greater of the two growths, in each measure.
    fn max(self, other: Self) -> Self {
        Self { fields: self.fields.max(other.fields), levels: self.levels.max(other.levels) }
    }
}

/// Returns the parts that a query's `UNION`s and other set operations combine, or its only part. It uses a loop, since
/// the parts can be too many for recursion.
fn parts_of(query: &Query) -> Vec<&SetExpr> {
    let mut unseen = vec![&*query.body];
    let mut parts = Vec::new();
    while let Some(part) = unseen.pop() {
        match part {
            SetExpr::SetOperation { left, right, .. } => unseen.extend([&**left, &**right]),
            part => parts.push(part),
        }
    }
    parts
}

/// Returns how often the planner copies the operands of an expression.
fn copies_of_operands(expr: &Expr) -> usize {
    match expr {
        Expr::AnyOp { right, .. } | Expr::AllOp { right, .. } if !matches!(**right, Expr::Subquery(_)) => {
            COPIES_FOR_A_LIST
        }
        Expr::Function(call) if super::names::last_of(&call.name).eq_ignore_ascii_case("map") => COPIES_FOR_A_MAP,
        _ => 1,
    }
}

/// Returns the most bytes of text that the planner copies into `clauses`. Each expression there that passes `refers` is
/// a reference to one of `named`, by name or by number, and is replaced with a copy of it.
fn referred_bytes(named: &[impl Display], clauses: &impl Visit, refers: impl Fn(&Expr) -> bool) -> usize {
    let mut references = 0;
    let _ = visit_expressions(clauses, |expr| {
        if refers(expr) {
            references += 1;
        }
        Flow::Continue(())
    });
    let longest = || named.iter().map(|item| item.to_string().len()).max().unwrap_or(0);
    if references == 0 { 0 } else { references * longest() }
}

/// Returns the most bytes of text that the planner copies because a clause refers to a result column or a named window.
fn bytes_of_columns_referred_to(query: &Query, select: &Select) -> usize {
    let aliases = HashSet::from_iter(select.projection.iter().filter_map(|item| match item {
        SelectItem::ExprWithAlias { alias, .. } => Some(alias.value.to_lowercase()),
        _ => None,
    }));
    let is_alias = |expr: &Expr| matches!(expr, Expr::Identifier(name) if aliases.contains(&name.value.to_lowercase()));
    let grouped = if let GroupByExpr::Expressions(keys, _) = &select.group_by { &keys[..] } else { &[] };
    let ordered = match &query.order_by {
        Some(OrderBy { kind: OrderByKind::Expressions(keys), .. }) => &keys[..],
        _ => &[],
    };
    let keys = grouped.iter().chain(ordered.iter().map(|key| &key.expr));
    let column_numbers = Vec::from_iter(keys.filter(|key| matches!(key, Expr::Value(_))).cloned());
    let columns = &select.projection;
    referred_bytes(columns, &column_numbers, |_| true)
        + referred_bytes(columns, &select.group_by, is_alias)
        + referred_bytes(columns, &query.order_by, is_alias)
        + referred_bytes(columns, &select.having, is_alias)
        + referred_bytes(columns, &select.qualify, is_alias)
        + referred_bytes(columns, &select.distinct, is_alias)
        + referred_bytes(
            &select.named_window,
            select,
            |expr| matches!(expr, Expr::Function(call) if call.over.is_some()),
        )
}

/// Refuses the query if `count` is over `limit`. `what` names the things that were counted.
fn check_limit(count: usize, limit: usize, what: &str) -> Flow {
    if count > limit { Break(format!("the query has more than {limit} {what}; simplify it")) } else { Continue(()) }
}

impl SizeCounter {
    fn add_copied(&mut self, bytes: usize) -> Flow {
        self.copied_bytes = self.copied_bytes.saturating_add(bytes);
        check_limit(self.copied_bytes, MAX_COPIED_BYTES, "bytes once its names, ANY and ALL are written out")
    }

    fn add_relations(&mut self, count: usize) -> Flow {
        self.relations += count;
        check_limit(self.relations, MAX_RELATIONS, "tables and SELECTs")
    }

    fn add_expanded(&mut self, count: usize) -> Flow {
        let Some(expanded) = self.expanded.last_mut() else { return Continue(()) };
        *expanded += count;
        check_limit(*expanded, MAX_EXPANDED_RELATIONS, "tables once each WITH query is written out where it is used")
    }
}

impl Visitor for SizeCounter {
    type Break = String;

    fn pre_visit_expr(&mut self, expr: &Expr) -> Flow {
        self.depth += 1;
        let copies = self.copies.last().unwrap_or(&1).saturating_mul(copies_of_operands(expr));
        self.copies.push(copies);
        self.growths.push(TypeGrowth::default());
        if self.depth > MAX_DEPTH {
            return Break(format!("the query has an expression more than {MAX_DEPTH} deep; simplify it"));
        }
        Continue(())
    }

    fn post_visit_expr(&mut self, expr: &Expr) -> Flow {
        self.depth -= 1;
        let copies = self.copies.pop().unwrap_or(1);
        if copies_of_operands(expr) > 1 {
            self.add_copied(copies.saturating_mul(expr.to_string().len()))?;
        }
        let growth = self.growths.pop().unwrap_or_default().then(TypeGrowth::of(expr));
        if let Some(outer) = self.growths.last_mut() {
            *outer = growth.max(*outer);
        }
        if matches!(expr, Expr::Function(Function { over: Some(_), .. })) {
            self.windows += 1;
        }
        check_limit(self.windows, MAX_WINDOWS, "window functions")
    }

    fn pre_visit_query(&mut self, query: &Query) -> Flow {
        self.expanded.push(1);
        self.growths.push(TypeGrowth::default());
        for named in query.with.iter().flat_map(|with| &with.cte_tables) {
            self.names.insert(&*named.query, named.alias.name.value.to_lowercase());
        }
        self.add_relations(parts_of(query).len() + query.pipe_operators.len())
    }

    fn post_visit_query(&mut self, query: &Query) -> Flow {
        for select in parts_of(query).into_iter().filter_map(SetExpr::as_select) {
            self.add_copied(bytes_of_columns_referred_to(query, select))?;
        }
        self.total_growth = self.total_growth.then(self.growths.pop().unwrap_or_default());
        check_limit(self.total_growth.fields, MAX_STRUCT_GROWTH, "fields in structs of structs")?;
        check_limit(self.total_growth.levels, MAX_NESTING, "levels of lists and structs")?;
        let expanded = self.expanded.pop().unwrap_or(0);
        // A plain subquery counts toward the query around it. A `WITH` query counts wherever it is named.
        let Some(name) = self.names.remove(&std::ptr::from_ref(query)) else { return self.add_expanded(expanded) };
        let known = self.expanded_by_name.entry(name).or_default();
        *known = expanded.max(*known);
        Continue(())
    }

    fn pre_visit_select(&mut self, select: &Select) -> Flow {
        check_limit(select.projection.len(), MAX_COLUMNS, "columns")
    }

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> Flow {
        if let TableFactor::Table { name, .. } = factor {
            let name = super::names::last_of(name).to_lowercase();
            self.add_expanded(self.expanded_by_name.get(&name).copied().unwrap_or(1))?;
        }
        self.add_relations(1)
    }
}
