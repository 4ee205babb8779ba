//! Rewrites a query's names. It corrects their letter case, and keeps hidden and repeated columns out of each `*`.

use std::ops::ControlFlow;

use datafusion::common::DataFusionError;
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::*;
use foldhash::{HashMap, HashSet};
use weirgate_table::{Column, HIDDEN_COLUMNS, Type};

use super::query_in;
use crate::{Source, catalog};

type Flow<B = ()> = ControlFlow<B>;

/// Returns true if the query calls a table function that has this name, such as `generate_series`.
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

/// Returns the `USING` columns of an inner or left join, which takes them from its left side. For any other join the
/// list is empty.
pub(super) fn using_columns(join: &Join) -> &[ObjectName] {
    use JoinOperator::*;
    match &join.join_operator {
        Join(JoinConstraint::Using(names)) | Inner(JoinConstraint::Using(names)) => names,
        Left(JoinConstraint::Using(names)) | LeftOuter(JoinConstraint::Using(names)) => names,
        _ => &[],
    }
}

/// Returns the last part of a dotted name, such as `orders` of `public.orders`.
pub(super) fn last_of(name: &ObjectName) -> &str {
    name.0.last().and_then(ObjectNamePart::as_ident).map_or("", |ident| &ident.value)
}

/// The names that a query can refer to, and those that it mentions. Visiting the query adds the names that it defines.
#[derive(Default)]
struct KnownNames {
    /// All spellings of each name that exists, by the name in lowercase.
    spellings: HashMap<String, HashSet<String>>,
    /// The names that a map has, in lowercase.
    maps: HashSet<String>,
    /// The names that anything but a map has, in lowercase.
    others: HashSet<String>,
    /// Every identifier in the query, in lowercase.
    mentioned: HashSet<String>,
    /// The names of the `WITH` queries, which hide tables of the same name.
    with_tables: HashSet<String>,
}

impl KnownNames {
    fn add_spelling(&mut self, name: &str) {
        self.spellings.entry(name.to_lowercase()).or_default().insert(name.into());
    }

    fn add(&mut self, name: &str) {
        self.add_spelling(name);
        self.others.insert(name.to_lowercase());
    }

    /// Returns true if this name can only be that of a map.
    fn is_map(&self, name: &str) -> bool {
        let name = name.to_lowercase();
        self.maps.contains(&name) && !self.others.contains(&name)
    }

    fn add_type(&mut self, kind: &Type) {
        match kind {
            Type::List(item) | Type::Map(item) => self.add_type(item),
            Type::Struct(columns) => self.add_columns(columns),
            _ => {}
        }
    }

    fn add_columns(&mut self, columns: &[Column]) {
        for column in columns {
            if matches!(column.kind, Type::Map(_)) {
                self.add_spelling(&column.name);
                self.maps.insert(column.name.to_lowercase());
            } else {
                self.add(&column.name);
            }
            self.add_type(&column.kind);
        }
    }

    fn add_alias(&mut self, alias: &TableAlias) {
        for column in &alias.columns {
            self.add(&column.name.value);
        }
        self.add(&alias.name.value);
    }
}

impl VisitorMut for KnownNames {
    type Break = ();

    fn pre_visit_query(&mut self, query: &mut Query) -> Flow {
        for own in query.with.iter().flat_map(|with| &with.cte_tables) {
            self.add_alias(&own.alias);
            self.with_tables.insert(own.alias.name.value.clone());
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
        if let Some(alias) = alias_of(factor) {
            self.add_alias(alias);
        }
        Flow::Continue(())
    }

    fn pre_visit_ident(&mut self, ident: &mut Ident) -> Flow {
        self.mentioned.insert(ident.value.to_lowercase());
        Flow::Continue(())
    }
}

fn as_name(expr: &mut Expr) -> Option<&mut Ident> {
    if let Expr::Identifier(name) = expr { Some(name) } else { None }
}

fn alias_of(factor: &TableFactor) -> Option<&TableAlias> {
    match factor {
        TableFactor::Table { alias, .. } | TableFactor::Derived { alias, .. } | TableFactor::UNNEST { alias, .. } => {
            alias.as_ref()
        }
        _ => None,
    }
}

/// One part of a `FROM`, such as a table or a subquery.
struct Relation<'a> {
    /// Its alias, or else the table's name. It is `None` for a subquery or a function that has no alias.
    name: Option<Ident>,
    /// The hidden columns that it has, which `*` must leave out.
    hidden: Vec<ObjectName>,
    /// The `USING` columns that it shares with the relations before it, which `*` must have only once.
    shared: &'a [ObjectName],
}

/// Rewrites the names and the `*`s of the query that it visits.
struct NameRewriter<'a> {
    known: KnownNames,
    /// The hidden columns that the query mentions. Every table gets these.
    hidden: &'a [&'static str],
}

impl NameRewriter<'_> {
    /// Corrects the letter case of a name that has no quotes, if only one known name differs from it just by case.
    fn respell(&self, ident: &mut Ident) {
        if ident.quote_style.is_none()
            && let Some(spellings) = self.known.spellings.get(&ident.value.to_lowercase())
            && spellings.len() == 1
            && let Some(spelling) = spellings.iter().next()
        {
            ident.value.clone_from(spelling);
        }
    }

    /// Puts quotes on each step of a path that follows a map, as `env` does in `tags.env`. That is a key, which must
    /// keep its letter case even if a column is named `Env`. A step that is not a name is `None`.
    fn quote_keys<'i>(&self, path: impl IntoIterator<Item = Option<&'i mut Ident>>) {
        let mut follows_map = false;
        for step in path {
            let is_map = !follows_map && step.as_ref().is_some_and(|name| self.known.is_map(&name.value));
            if follows_map && let Some(key) = step {
                key.quote_style = Some('"');
            }
            follows_map = is_map;
        }
    }

    fn relation<'s>(&self, factor: &TableFactor, shared: &'s [ObjectName]) -> Relation<'s> {
        let table = match factor {
            TableFactor::Table { name, args: None, .. } => Some(last_of(name)),
            _ => None,
        };
        let is_real_table = table.is_some_and(|table| !self.known.with_tables.contains(table));
        let hidden: Vec<ObjectName> =
            if is_real_table { self.hidden.iter().map(|name| Ident::new(*name).into()).collect() } else { Vec::new() };
        let name = alias_of(factor).map(|alias| &*alias.name.value).or(table).map(Ident::new);
        Relation { name, hidden, shared }
    }

    /// Returns all the parts of a `FROM`, in the order written.
    fn relations_in<'s>(&self, from: &'s [TableWithJoins]) -> Vec<Relation<'s>> {
        let mut relations = Vec::new();
        for tables in from {
            relations.push(self.relation(&tables.relation, &[]));
            for join in &tables.joins {
                relations.push(self.relation(&join.relation, using_columns(join)));
            }
        }
        relations
    }
}

/// Returns the options of a `*` with the columns `more` added to its `EXCLUDE` list. An `EXCEPT` list moves there too.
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
        let is_listed = names.iter().any(|listed| last_of(listed) == last_of(name));
        if !is_listed {
            names.push(name.clone());
        }
    }
    WildcardAdditionalOptions {
        opt_exclude: (!names.is_empty()).then_some(ExcludeSelectItem::Multiple(names)),
        ..options
    }
}

/// Builds the item `relation.*`.
fn all_columns_of(relation: ObjectName, options: WildcardAdditionalOptions) -> SelectItem {
    SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(relation), options)
}

/// Adds `item` to `projection`. If it is a `*`, it first excludes the hidden columns and the repeats of shared ones.
///
/// A bare `*` over several relations becomes one `relation.*` for each. Returns `Break` if one of those has no name.
fn push_item(item: SelectItem, relations: &[Relation<'_>], projection: &mut Vec<SelectItem>) -> Flow {
    match item {
        SelectItem::Wildcard(options) if relations.len() == 1 => {
            projection.push(SelectItem::Wildcard(leave_out(options, &relations[0].hidden)));
        }
        SelectItem::Wildcard(options) => {
            for relation in relations {
                let Some(name) = relation.name.clone() else { return Flow::Break(()) };
                let without_hidden = leave_out(options.clone(), &relation.hidden);
                projection.push(all_columns_of(name.into(), leave_out(without_hidden, relation.shared)));
            }
        }
        SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(name), options) => {
            let named = relations
                .iter()
                .find(|relation| relation.name.as_ref().is_some_and(|known| known.value == last_of(&name)));
            let hidden: &[ObjectName] = match named {
                Some(relation) => &relation.hidden,
                None => &[],
            };
            projection.push(all_columns_of(name, leave_out(options, hidden)));
        }
        other => projection.push(other),
    }
    Flow::Continue(())
}

/// Puts the left table's name before each bare column of a `USING`, except in subqueries. In a `WHERE`, DataFusion
/// would call those columns ambiguous.
struct Qualifier<'a> {
    table: Ident,
    shared: &'a [ObjectName],
    /// The number of subqueries around the expression that is being visited.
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

impl VisitorMut for NameRewriter<'_> {
    type Break = ();

    fn pre_visit_ident(&mut self, ident: &mut Ident) -> Flow {
        self.respell(ident);
        Flow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> Flow {
        match expr {
            Expr::CompoundIdentifier(path) => self.quote_keys(path.iter_mut().map(Some)),
            Expr::CompoundFieldAccess { root, access_chain } => {
                let steps = access_chain.iter_mut().map(|step| match step {
                    AccessExpr::Dot(name) => as_name(name),
                    AccessExpr::Subscript(_) => None,
                });
                self.quote_keys(std::iter::once(as_name(root)).chain(steps));
            }
            _ => {}
        }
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
        let relations = self.relations_in(&select.from);
        if select.from.len() == 1
            && let [first, second, ..] = &relations[..]
            && let Some(table) = &first.name
        {
            let mut qualifier = Qualifier { table: table.clone(), shared: second.shared, depth: 0 };
            let _ = VisitMut::visit(&mut select.selection, &mut qualifier);
        }
        // A query with no `SELECT`, such as `FROM orders LIMIT 5`, selects `*`.
        if select.projection.is_empty() {
            select.projection.push(SelectItem::Wildcard(Default::default()));
        }
        let has_columns_to_leave_out =
            relations.iter().any(|relation| !relation.hidden.is_empty() || !relation.shared.is_empty());
        if has_columns_to_leave_out {
            for item in std::mem::take(&mut select.projection) {
                push_item(item, &relations, &mut select.projection)?;
            }
        }
        Flow::Continue(())
    }
}

/// Rewrites the names in `statement`. Returns the hidden columns, such as `_offset`, that it mentions, which its tables
/// must therefore have.
pub fn rewrite(
    statement: &mut Statement,
    tables: &[(String, Source)],
    reads_catalog: bool,
) -> Result<Vec<&'static str>, DataFusionError> {
    let Some(query) = query_in(statement) else { return Ok(Vec::new()) };
    let mut known = KnownNames::default();
    for name in HIDDEN_COLUMNS {
        known.add(name);
    }
    if reads_catalog {
        for name in catalog::names() {
            known.add(name);
        }
    }
    for (name, source) in tables {
        known.add(name);
        known.add_columns(&source.schema().columns);
    }
    let _ = VisitMut::visit(query, &mut known);
    let hidden: Vec<_> = HIDDEN_COLUMNS.into_iter().filter(|name| known.mentioned.contains(*name)).collect();
    match VisitMut::visit(query, &mut NameRewriter { known, hidden: &hidden }) {
        Flow::Break(()) => Err(DataFusionError::Plan("for this `*`, give each part of FROM a name, with AS".into())),
        Flow::Continue(()) => Ok(hidden),
    }
}
