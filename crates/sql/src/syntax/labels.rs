//! Names each result column that has no `AS`, after its expression as the user wrote it. DataFusion's own names would
//! show its internal types.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{Expr, Ident, Select, SelectItem, Statement, VisitMut, VisitorMut};
use foldhash::HashSet;
use weirgate_api::text::cut;

const MAX_LABEL_BYTES: usize = 200;

/// Adds an `AS` to each result column that needs one, in the query and all its subqueries.
pub fn add(query: &mut Statement) {
    let _ = query.visit(&mut Labeller);
}

struct Labeller;

/// Returns the name that DataFusion will take from an expression that is only a column.
pub fn column_name(expr: &Expr) -> Option<&str> {
    match expr {
        Expr::Identifier(name) => Some(&name.value),
        Expr::CompoundIdentifier(path) => path.last().map(|name| &*name.value),
        Expr::Nested(inner) => column_name(inner),
        _ => None,
    }
}

/// Returns the first of `label`, `label_2`, `label_3` and so on that is not in `taken`, and adds it there.
fn take_unused_name(label: &str, taken: &mut HashSet<String>) -> String {
    let mut name = label.to_owned();
    let mut number = 1;
    while taken.contains(&name) {
        number += 1;
        name = format!("{label}_{number}");
    }
    taken.insert(name.clone());
    name
}

impl VisitorMut for Labeller {
    type Break = ();

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<()> {
        let given_name = |item: &SelectItem| match item {
            SelectItem::ExprWithAlias { alias, .. } => Some(alias.value.clone()),
            SelectItem::UnnamedExpr(expr) => column_name(expr).map(String::from),
            _ => None,
        };
        let mut taken = HashSet::from_iter(select.projection.iter().filter_map(given_name));
        let mut columns_seen = HashSet::default();
        for item in &mut select.projection {
            let SelectItem::UnnamedExpr(expr) = item else { continue };
            let written = expr.to_string();
            let label = match column_name(expr) {
                Some(name) => {
                    // A column keeps its own name, unless it comes twice, which DataFusion would refuse.
                    let is_first_use = columns_seen.insert(written.clone());
                    if is_first_use {
                        continue;
                    }
                    name
                }
                None => cut(&written, MAX_LABEL_BYTES),
            };
            let label = take_unused_name(label, &mut taken);
            *item = SelectItem::ExprWithAlias { expr: expr.clone(), alias: Ident::with_quote('"', label) };
        }
        ControlFlow::Continue(())
    }
}
