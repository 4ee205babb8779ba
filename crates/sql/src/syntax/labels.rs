//! Names each column that the query does not, by its expression as it was written. DataFusion's own names show its types.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{Expr, Ident, Select, SelectItem, Statement, VisitMut, VisitorMut};
use foldhash::HashSet;
use weirgate_api::text::cut;

const LABEL_BYTES: usize = 200;

pub fn add(query: &mut Statement) {
    let _ = query.visit(&mut Labeller);
}

struct Labeller;

/// Gives the name that DataFusion will take from an expression that is only a column.
pub fn column_name(expr: &Expr) -> Option<&str> {
    match expr {
        Expr::Identifier(name) => Some(&name.value),
        Expr::CompoundIdentifier(path) => path.last().map(|name| &*name.value),
        Expr::Nested(inner) => column_name(inner),
        _ => None,
    }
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
            // A column keeps its own name, unless it comes twice, which DataFusion would refuse.
            let label = match column_name(expr) {
                Some(_) if columns_seen.insert(written.clone()) => continue,
                Some(name) => name,
                None => cut(&written, LABEL_BYTES),
            };
            let mut candidates =
                std::iter::once(label.to_owned()).chain((2..).map(|number| format!("{label}_{number}")));
            let label = candidates.find(|candidate| taken.insert(candidate.clone())).unwrap_or_default();
            *item = SelectItem::ExprWithAlias { expr: expr.clone(), alias: Ident::with_quote('"', label) };
        }
        ControlFlow::Continue(())
    }
}
