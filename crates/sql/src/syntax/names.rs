//! Rewrites a query's names: their letter case, and what `*` stands for.

use std::ops::ControlFlow;

use datafusion::common::DataFusionError;
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::*;
use foldhash::{HashMap, HashSet};
use weirgate_table::{Column, HIDDEN, Type};

use super::query_in;
use crate::{Source, catalog};

type Flow<B = ()> = ControlFlow<B>;

/// Whether a table's name is that of a function which the query calls.
pub fn is_called(statement: &mut Statement, name: &str) -> bool {
    struct Call<'a>(&'a str);
    impl VisitorMut for Call<'_> {
        type Break = ();

        fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> Flow {
            match factor {
                TableFactor::Table { name, args: Some(_), .. } | TableFactor::Function { name, .. }
                    if last_of(name) == self.0 =>
                {
                    Flow::Break(())
                }
                _ => Flow::Continue(()),
            }
        }
    }
    query_in(statement).is_some_and(|query| VisitMut::visit(query, &mut Call(name)).is_break())
}

/// Gives the columns of a join that keeps its left side's key.
pub(super) fn using(join: &Join) -> &[ObjectName] {
    use JoinOperator::*;
    match &join.join_operator {
        Join(JoinConstraint::Using(names)) | Inner(JoinConstraint::Using(names)) => names,
        Left(JoinConstraint::Using(names)) | LeftOuter(JoinConstraint::Using(names)) => names,
        _ => &[],
    }
}

pub(super) fn last_of(name: &ObjectName) -> &str {
    name.0.last().and_then(ObjectNamePart::as_ident).map_or("", |ident| &ident.value)
}

/// The names that exist, by their small letters; and what the query mentions.
#[derive(Default)]
struct Known {
    spellings: HashMap<String, HashSet<String>>,
    mentioned: HashSet<String>,
    /// Those of WITH, which hide tables of the same name.
    own_tables: HashSet<String>,
}

impl Known {
    fn add(&mut self, name: &str) {
        self.spellings.entry(name.to_lowercase()).or_default().insert(name.into());
    }

    fn add_type(&mut self, kind: &Type) {
        match kind {
            Type::List(item) => self.add_type(item),
            Type::Struct(columns) => self.add_columns(columns),
            _ => {}
        }
    }

    fn add_columns(&mut self, columns: &[Column]) {
        columns.iter().for_each(|column| _ = (self.add(&column.name), self.add_type(&column.kind)));
    }

    fn add_alias(&mut self, alias: &TableAlias) {
        alias.columns.iter().map(|column| &column.name).chain([&alias.name]).for_each(|name| self.add(&name.value));
    }
}

impl VisitorMut for Known {
    type Break = ();

    fn pre_visit_query(&mut self, query: &mut Query) -> Flow {
        for own in query.with.iter().flat_map(|with| &with.cte_tables) {
            self.add_alias(&own.alias);
            self.own_tables.insert(own.alias.name.value.clone());
        }
        Flow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> Flow {
        for item in &select.projection {
            if let SelectItem::ExprWithAlias { alias, .. } = item {
                self.add(&alias.value);
            }
        }
        Flow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> Flow {
        alias_of(factor).into_iter().for_each(|alias| self.add_alias(alias));
        Flow::Continue(())
    }

    fn pre_visit_ident(&mut self, ident: &mut Ident) -> Flow {
        self.mentioned.insert(ident.value.to_lowercase());
        Flow::Continue(())
    }
}

fn alias_of(factor: &TableFactor) -> Option<&TableAlias> {
    match factor {
        TableFactor::Table { alias, .. } | TableFactor::Derived { alias, .. } | TableFactor::UNNEST { alias, .. } => {
            alias.as_ref()
        }
        _ => None,
    }
}

struct Rewriter<'a> {
    known: Known,
    hidden: &'a [&'static str],
}

impl Rewriter<'_> {
    /// A name with no quotes may be in any letter case, where that leaves no doubt.
    fn respell(&self, ident: &mut Ident) {
        let only = self
            .known
            .spellings
            .get(&ident.value.to_lowercase())
            .filter(|all| all.len() == 1 && ident.quote_style.is_none());
        only.into_iter().flatten().for_each(|spelling| ident.value.clone_from(spelling));
    }

    /// The name that a relation goes by, and the hidden columns that it has.
    fn relation(&self, factor: &TableFactor) -> (Option<Ident>, Vec<ObjectName>) {
        let table = match factor {
            TableFactor::Table { name, args: None, .. } => Some(last_of(name)),
            _ => None,
        };
        let hidden = self.hidden.iter().filter(|_| table.is_some_and(|table| !self.known.own_tables.contains(table)));
        let name = alias_of(factor).map(|alias| &*alias.name.value).or(table).map(Ident::new);
        (name, hidden.map(|name| Ident::new(*name).into()).collect())
    }
}

fn leave_out(mut options: WildcardAdditionalOptions, more: &[ObjectName]) -> WildcardAdditionalOptions {
    let mut names = match options.opt_exclude.take() {
        None => Vec::new(),
        Some(ExcludeSelectItem::Single(name)) => vec![name],
        Some(ExcludeSelectItem::Multiple(names)) => names,
    };
    if let Some(except) = options.opt_except.take() {
        names.extend(std::iter::once(except.first_element).chain(except.additional_elements).map(ObjectName::from));
    }
    for name in more {
        names.extend(names.iter().all(|known| last_of(known) != last_of(name)).then(|| name.clone()));
    }
    WildcardAdditionalOptions {
        opt_exclude: (!names.is_empty()).then_some(ExcludeSelectItem::Multiple(names)),
        ..options
    }
}

/// Gives the columns of a `USING` the name of their left table, outside subqueries. In a `WHERE`, DataFusion would call
/// them ambiguous.
struct Qualifier<'a> {
    table: Ident,
    shared: &'a [ObjectName],
    depth: usize,
}

impl VisitorMut for Qualifier<'_> {
    type Break = ();

    fn pre_visit_query(&mut self, _: &mut Query) -> Flow {
        self.depth += 1;
        Flow::Continue(())
    }

    fn post_visit_query(&mut self, _: &mut Query) -> Flow {
        self.depth -= 1;
        Flow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> Flow {
        if let Expr::Identifier(column) = expr
            && self.depth == 0
            && self.shared.iter().any(|shared| last_of(shared) == column.value)
        {
            *expr = Expr::CompoundIdentifier(vec![self.table.clone(), column.clone()]);
        }
        Flow::Continue(())
    }
}

impl VisitorMut for Rewriter<'_> {
    type Break = ();

    fn pre_visit_ident(&mut self, ident: &mut Ident) -> Flow {
        self.respell(ident);
        Flow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> Flow {
        // DataFusion takes `items[1].name` only with the name as a string.
        if let Expr::CompoundFieldAccess { access_chain, .. } = expr {
            for step in access_chain.iter_mut().skip_while(|step| matches!(step, AccessExpr::Dot(_))) {
                if let AccessExpr::Dot(Expr::Identifier(field)) = step {
                    *step = AccessExpr::Dot(Expr::value(Value::SingleQuotedString(field.value.clone())));
                }
            }
        }
        Flow::Continue(())
    }

    fn post_visit_select(&mut self, select: &mut Select) -> Flow {
        // Each with the columns that it shares with the one before, which `*` has only once.
        let mut relations = Vec::new();
        for from in &select.from {
            relations.push((self.relation(&from.relation), &[][..]));
            relations.extend(from.joins.iter().map(|join| (self.relation(&join.relation), using(join))));
        }
        if let ([((Some(table), _), _), (_, shared), ..], [_]) = (&relations[..], &select.from[..]) {
            let _ = VisitMut::visit(&mut select.selection, &mut Qualifier { table: table.clone(), shared, depth: 0 });
        }
        let is_plain = relations.iter().all(|((_, hidden), shared)| hidden.is_empty() && shared.is_empty());
        let mut items = std::mem::take(&mut select.projection);
        // As in `FROM orders LIMIT 5`.
        items.extend(items.is_empty().then(|| SelectItem::Wildcard(Default::default())));
        let all_of = |name: ObjectName, options| {
            SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(name), options)
        };
        for item in items {
            match (item, &relations[..]) {
                (item, _) if is_plain => select.projection.push(item),
                (SelectItem::Wildcard(options), [((_, hidden), _)]) => {
                    select.projection.push(SelectItem::Wildcard(leave_out(options, hidden)))
                }
                (SelectItem::Wildcard(options), _) => {
                    for ((name, hidden), shared) in &relations {
                        let Some(name) = name.clone() else { return Flow::Break(()) };
                        select
                            .projection
                            .push(all_of(name.into(), leave_out(leave_out(options.clone(), hidden), shared)));
                    }
                }
                (SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(name), options), _) => {
                    let found = relations
                        .iter()
                        .find(|((known, _), _)| known.as_ref().is_some_and(|known| known.value == last_of(&name)));
                    select
                        .projection
                        .push(all_of(name, leave_out(options, found.map_or(&[], |((_, hidden), _)| hidden))));
                }
                (item, _) => select.projection.push(item),
            }
        }
        Flow::Continue(())
    }
}

/// Gives the hidden columns that its tables must have.
pub fn rewrite(
    statement: &mut Statement,
    tables: &[(String, Source)],
    reads_catalog: bool,
) -> Result<Vec<&'static str>, DataFusionError> {
    let (Some(query), mut known) = (query_in(statement), Known::default()) else { return Ok(Vec::new()) };
    HIDDEN.iter().for_each(|name| known.add(name));
    catalog::names().filter(|_| reads_catalog).for_each(|name| known.add(name));
    tables.iter().for_each(|(name, source)| _ = (known.add(name), known.add_columns(&source.schema().columns)));
    let _ = VisitMut::visit(query, &mut known);
    let hidden: Vec<_> = HIDDEN.into_iter().filter(|name| known.mentioned.contains(*name)).collect();
    match VisitMut::visit(query, &mut Rewriter { known, hidden: &hidden }) {
        Flow::Break(()) => Err(DataFusionError::Plan("for this `*`, give each part of FROM a name, with AS".into())),
        Flow::Continue(()) => Ok(hidden),
    }
}
