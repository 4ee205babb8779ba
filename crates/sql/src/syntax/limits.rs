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

const SQL_BYTES: usize = 128 << 10;
/// The parser nests list types with no limit of its own.
const BRACKETS: usize = 1024;
/// The parser may read the arguments of `position` twice, and nothing can stop it meanwhile.
const POSITION_DEPTH: usize = 4;
/// Planning takes time and stack for each.
const DEPTH: usize = 256;
const RELATIONS: usize = 128;
const COLUMNS: usize = 2000;
/// A `WITH` query is planned again wherever it is named. This is the most tables that all those copies may read.
const EXPANDED_RELATIONS: usize = 512;
const WINDOWS: usize = 256;
/// Lists and structs that the query makes one inside another. Each of its parts may nest those of another.
const NESTING: usize = 128;
/// A struct of structs multiplies their fields, and planning visits each. This bounds the factor for a whole query.
const STRUCT_GROWTH: usize = 10_000;
/// The planner copies some operands, with no checkpoint. This bounds the text of all the copies.
const COPIED_BYTES: usize = 1 << 20;
/// It copies each operand of `ANY` or `ALL` with a list up to so many times.
const COPIES_FOR_A_LIST: usize = 6;

pub fn check_text(sql: &str) -> Result<()> {
    if sql.len() > SQL_BYTES {
        let (size, limit) = (text::count(sql.len() as u64, "byte"), text::size(SQL_BYTES as u64));
        let advice = "shorten it, or put a long list of values in a table and join with that";
        return Err(Error::new(Reason::TooLarge, format!("the query has {size}, and may have {limit}; {advice}")));
    }
    if sql.matches('[').count() > BRACKETS {
        return Err(Error::new(Reason::TooLarge, format!("the query has more than {BRACKETS} of `[`; shorten it")));
    }
    if depth_of_position(sql) > POSITION_DEPTH {
        return Err(Error::invalid(format!("the query has position more than {POSITION_DEPTH} deep; use strpos")));
    }
    Ok(())
}

/// Gives the most calls of `position` that are one inside another.
fn depth_of_position(sql: &str) -> usize {
    // The parser says what is wrong with a text that has no tokens.
    let tokens = Tokenizer::new(&GenericDialect, sql).tokenize().unwrap_or_default();
    let mut depth_in_parentheses = vec![0];
    let (mut deepest, mut follows_position) = (0, false);
    for token in tokens.iter().filter(|token| !matches!(token, Token::Whitespace(_))) {
        match token {
            Token::LParen => {
                let depth = depth_in_parentheses.last().unwrap_or(&0) + usize::from(follows_position);
                depth_in_parentheses.push(depth);
                deepest = deepest.max(depth);
            }
            Token::RParen => _ = depth_in_parentheses.pop(),
            _ => {}
        }
        follows_position = matches!(token, Token::Word(word) if word.keyword == Keyword::POSITION);
    }
    deepest
}

pub fn check(query: &Statement) -> Flow {
    query.visit(&mut Counter::default())
}

#[derive(Default)]
struct Counter {
    depth: usize,
    relations: usize,
    /// The expanded relations so far, of each query that is being visited.
    expanded: Vec<usize>,
    /// The name of each `WITH` query, by its address; and its expanded relations, by its name in small letters.
    names: HashMap<*const Query, String>,
    expanded_by_name: HashMap<String, usize>,
    /// For each query or expression that is being visited: the most that a part of it adds to a value's type.
    growths: Vec<Growth>,
    /// That of all the queries so far together, as each may read another's columns.
    total_growth: Growth,
    windows: usize,
    /// For each expression that is being visited: how often the planner will copy it.
    copies: Vec<usize>,
    copied_bytes: usize,
}

/// How much larger than those of its columns the type of a value can be.
#[derive(Clone, Copy)]
struct Growth {
    /// What its fields are multiplied by.
    fields: usize,
    levels: usize,
}

impl Default for Growth {
    fn default() -> Self {
        Self { fields: 1, levels: 0 }
    }
}

impl Growth {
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

    fn then(self, next: Self) -> Self {
        Self { fields: self.fields.saturating_mul(next.fields.max(1)), levels: self.levels + next.levels }
    }

    fn or(self, other: Self) -> Self {
        Self { fields: self.fields.max(other.fields), levels: self.levels.max(other.levels) }
    }
}

/// Gives the parts that a query's `UNION`s and the like combine, or its only one. They can be too many for recursion.
fn parts_of(query: &Query) -> Vec<&SetExpr> {
    let (mut unseen, mut parts) = (vec![&*query.body], Vec::new());
    while let Some(part) = unseen.pop() {
        match part {
            SetExpr::SetOperation { left, right, .. } => unseen.extend([&**left, &**right]),
            part => parts.push(part),
        }
    }
    parts
}

/// Gives how often the planner copies the operands of an expression.
fn copies_of_operands(expr: &Expr) -> usize {
    match expr {
        Expr::AnyOp { right, .. } | Expr::AllOp { right, .. } if !matches!(**right, Expr::Subquery(_)) => {
            COPIES_FOR_A_LIST
        }
        Expr::Function(call) if super::names::last_of(&call.name).eq_ignore_ascii_case("map") => 2,
        _ => 1,
    }
}

/// Gives the most text that the planner copies to where `clauses` refer to one of `named`, by its name or its place.
fn referred_bytes(named: &[impl Display], clauses: &impl Visit, refers: impl Fn(&Expr) -> bool) -> usize {
    let mut references = 0;
    let _ = visit_expressions(clauses, |expr| {
        references += usize::from(refers(expr));
        Flow::Continue(())
    });
    let longest = || named.iter().map(|item| item.to_string().len()).max().unwrap_or(0);
    if references == 0 { 0 } else { references * longest() }
}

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
    let places = Vec::from_iter(keys.filter(|key| matches!(key, Expr::Value(_))).cloned());
    let columns = &select.projection;
    referred_bytes(columns, &places, |_| true)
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

fn within(count: usize, limit: usize, what: &str) -> Flow {
    if count > limit { Break(format!("the query has more than {limit} {what}; simplify it")) } else { Continue(()) }
}

impl Counter {
    fn add_copied(&mut self, bytes: usize) -> Flow {
        self.copied_bytes = self.copied_bytes.saturating_add(bytes);
        within(self.copied_bytes, COPIED_BYTES, "bytes once its names, ANY and ALL are written out")
    }

    fn add_relations(&mut self, count: usize) -> Flow {
        self.relations += count;
        within(self.relations, RELATIONS, "tables and SELECTs")
    }

    fn add_expanded(&mut self, count: usize) -> Flow {
        let Some(expanded) = self.expanded.last_mut() else { return Continue(()) };
        *expanded += count;
        within(*expanded, EXPANDED_RELATIONS, "tables once each WITH query is written out where it is used")
    }
}

impl Visitor for Counter {
    type Break = String;

    fn pre_visit_expr(&mut self, expr: &Expr) -> Flow {
        self.depth += 1;
        let copies = self.copies.last().unwrap_or(&1).saturating_mul(copies_of_operands(expr));
        self.copies.push(copies);
        self.growths.push(Growth::default());
        if self.depth > DEPTH {
            return Break(format!("the query has an expression more than {DEPTH} deep; simplify it"));
        }
        Continue(())
    }

    fn post_visit_expr(&mut self, expr: &Expr) -> Flow {
        self.depth -= 1;
        let copies = self.copies.pop().unwrap_or(1);
        if copies_of_operands(expr) > 1 {
            self.add_copied(copies.saturating_mul(expr.to_string().len()))?;
        }
        let growth = self.growths.pop().unwrap_or_default().then(Growth::of(expr));
        if let Some(outer) = self.growths.last_mut() {
            *outer = growth.or(*outer);
        }
        self.windows += usize::from(matches!(expr, Expr::Function(Function { over: Some(_), .. })));
        within(self.windows, WINDOWS, "window functions")
    }

    fn pre_visit_query(&mut self, query: &Query) -> Flow {
        self.expanded.push(1);
        self.growths.push(Growth::default());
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
        within(self.total_growth.fields, STRUCT_GROWTH, "fields in structs of structs")?;
        within(self.total_growth.levels, NESTING, "levels of lists and structs")?;
        let expanded = self.expanded.pop().unwrap_or(0);
        let Some(name) = self.names.remove(&std::ptr::from_ref(query)) else { return self.add_expanded(expanded) };
        let known = self.expanded_by_name.entry(name).or_default();
        *known = expanded.max(*known);
        Continue(())
    }

    fn pre_visit_select(&mut self, select: &Select) -> Flow {
        within(select.projection.len(), COLUMNS, "columns")
    }

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> Flow {
        if let TableFactor::Table { name, .. } = factor {
            let name = super::names::last_of(name).to_lowercase();
            self.add_expanded(self.expanded_by_name.get(&name).copied().unwrap_or(1))?;
        }
        self.add_relations(1)
    }
}
