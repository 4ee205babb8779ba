//! Works on a query as it was written: what it may be, how it spells its names, and what `*` leaves out.

use std::ops::ControlFlow;

use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{self, *};
use foldhash::{HashMap, HashSet};
use weirgate_api::Error;

use crate::schema::{Column, HIDDEN, Type};
use crate::{Result, Snapshot};

/// Planning takes time and stack for each.
const DEPTH: usize = 256;
const RELATIONS: usize = 128;

type Flow<B = ()> = ControlFlow<B>;

/// `None` unless it only reads.
fn inner(statement: &mut Statement) -> Option<&mut ast::Statement> {
    match statement {
        Statement::Explain(explain) => inner(&mut explain.statement),
        Statement::Statement(inner) => Some(&mut **inner)
            .filter(|inner| matches!(inner, ast::Statement::Query(_) | ast::Statement::ExplainTable { .. })),
        _ => None,
    }
}

#[derive(Default)]
struct Size {
    depth: usize,
    relations: usize,
}

impl Size {
    fn add_relation(&mut self) -> Flow<String> {
        self.relations += 1;
        if self.relations > RELATIONS {
            Flow::Break(format!("more than {RELATIONS} tables and SELECTs"))
        } else {
            Flow::Continue(())
        }
    }
}

impl VisitorMut for Size {
    type Break = String;

    fn pre_visit_expr(&mut self, _: &mut Expr) -> Flow<String> {
        self.depth += 1;
        if self.depth > DEPTH {
            Flow::Break(format!("an expression more than {DEPTH} deep"))
        } else {
            Flow::Continue(())
        }
    }

    fn post_visit_expr(&mut self, _: &mut Expr) -> Flow<String> {
        self.depth -= 1;
        Flow::Continue(())
    }

    fn pre_visit_select(&mut self, _: &mut Select) -> Flow<String> {
        self.add_relation()
    }

    fn pre_visit_table_factor(&mut self, _: &mut TableFactor) -> Flow<String> {
        self.add_relation()
    }
}

pub fn check(statement: &mut Statement) -> Result<()> {
    let advice = "Rows come from `weirgate produce`, and `weirgate table` makes and lists tables";
    let query = inner(statement)
        .ok_or_else(|| Error::invalid(format!("SQL here only reads: SELECT, EXPLAIN and DESCRIBE. {advice}")))?;
    VisitMut::visit(query, &mut Size::default())
        .break_value()
        .map_or(Ok(()), |excess| Err(Error::invalid(format!("the query has {excess}; simplify it"))))
}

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
    inner(statement).is_some_and(|query| VisitMut::visit(query, &mut Call(name)).is_break())
}

fn last_of(name: &ObjectName) -> &str {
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

pub struct Rewritten {
    /// The hidden columns that its tables must have.
    pub hidden: Vec<&'static str>,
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

    fn leave_out(&self, options: &mut WildcardAdditionalOptions) {
        let mut names = match options.opt_exclude.take() {
            None => Vec::new(),
            Some(ExcludeSelectItem::Single(name)) => vec![name],
            Some(ExcludeSelectItem::Multiple(names)) => names,
        };
        let excepted = options
            .opt_except
            .take()
            .into_iter()
            .flat_map(|except| std::iter::once(except.first_element).chain(except.additional_elements));
        names.extend(excepted.map(ObjectName::from));
        names.retain(|name| !self.hidden.contains(&last_of(name)));
        names.extend(self.hidden.iter().map(|name| ObjectName::from(Ident::new(*name))));
        options.opt_exclude = Some(ExcludeSelectItem::Multiple(names));
    }

    /// The name that a relation goes by, and whether it is a table.
    fn relation(&self, factor: &TableFactor) -> (Option<Ident>, bool) {
        let table = match factor {
            TableFactor::Table { name, args: None, .. } => Some(last_of(name)),
            _ => None,
        };
        let name = alias_of(factor).map(|alias| &*alias.name.value).or(table).map(Ident::new);
        (name, table.is_some_and(|table| !self.known.own_tables.contains(table)))
    }
}

impl VisitorMut for Rewriter<'_> {
    type Break = ();

    fn pre_visit_ident(&mut self, ident: &mut Ident) -> Flow {
        self.respell(ident);
        Flow::Continue(())
    }

    fn post_visit_select(&mut self, select: &mut Select) -> Flow {
        let factors = select
            .from
            .iter()
            .flat_map(|from| std::iter::once(&from.relation).chain(from.joins.iter().map(|join| &join.relation)));
        let relations: Vec<_> = factors.map(|factor| self.relation(factor)).collect();
        if self.hidden.is_empty() || relations.iter().all(|(_, is_table)| !is_table) {
            return Flow::Continue(());
        }
        for item in std::mem::take(&mut select.projection) {
            match item {
                SelectItem::Wildcard(options)
                    if relations.len() > 1 && relations.iter().all(|(name, _)| name.is_some()) =>
                {
                    let of = |name: &Ident| {
                        SelectItem::QualifiedWildcard(
                            SelectItemQualifiedWildcardKind::ObjectName(name.clone().into()),
                            options.clone(),
                        )
                    };
                    select.projection.extend(relations.iter().flat_map(|(name, _)| name).map(of));
                }
                other => select.projection.push(other),
            }
        }
        for item in &mut select.projection {
            match item {
                SelectItem::Wildcard(options) => self.leave_out(options),
                SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(name), options)
                    if relations.contains(&(Some(Ident::new(last_of(name))), true)) =>
                {
                    self.leave_out(options)
                }
                _ => {}
            }
        }
        Flow::Continue(())
    }
}

pub fn rewrite(statement: &mut Statement, tables: &[(String, Snapshot)]) -> Rewritten {
    let (Some(query), mut known) = (inner(statement), Known::default()) else {
        return Rewritten { hidden: Vec::new() };
    };
    HIDDEN.iter().for_each(|name| known.add(name));
    tables.iter().for_each(|(name, snapshot)| _ = (known.add(name), known.add_columns(&snapshot.schema.columns)));
    let _ = VisitMut::visit(query, &mut known);
    let hidden: Vec<_> = HIDDEN.into_iter().filter(|name| known.mentioned.contains(*name)).collect();
    let _ = VisitMut::visit(query, &mut Rewriter { known, hidden: &hidden });
    Rewritten { hidden }
}
