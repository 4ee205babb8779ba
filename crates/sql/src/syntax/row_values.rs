//! Writes out comparisons of rows, such as `(a, b) IN ((1, 2), (3, 4))`, as comparisons of their values.
//!
//! DataFusion compares rows as structs, in which one null equals another.

use std::ops::ControlFlow::{self, Break, Continue};

use datafusion::sql::sqlparser::ast::BinaryOperator::{self, And, Eq, Gt, GtEq, Lt, LtEq, NotEq, Or};
use datafusion::sql::sqlparser::ast::{Expr, Statement, UnaryOperator, VisitMut, VisitorMut};

use super::Flow;

/// The most text that writing out a query's row comparisons may repeat.
const MAX_REPEATED_BYTES: usize = 1 << 20;
const MAX_ROW_VALUES: usize = 32;

pub fn expand(query: &mut Statement) -> Flow {
    query.visit(&mut Expander { repeated_bytes: 0 })
}

/// Rewrites each row comparison that it visits.
struct Expander {
    repeated_bytes: usize,
}

/// Returns the values of a row such as `(a, b)`, or `None` for any other expression.
fn values_of(expr: &Expr) -> Option<&[Expr]> {
    match expr {
        Expr::Tuple(values) => Some(values),
        Expr::Nested(inner) => values_of(inner),
        _ => None,
    }
}

fn binary(left: Expr, op: BinaryOperator, right: Expr) -> Expr {
    Expr::BinaryOp { left: Box::new(left), op, right: Box::new(right) }
}

fn not_if(is_negated: bool, expr: Expr) -> Expr {
    if is_negated { Expr::UnaryOp { op: UnaryOperator::Not, expr: Box::new(expr) } } else { expr }
}

/// Joins one or more conditions with `op`. The tree is balanced, so that a long list does not make a deep expression.
fn join(mut conditions: Vec<Expr>, op: &BinaryOperator) -> Expr {
    if conditions.len() == 1 {
        return conditions.remove(0);
    }
    let second_half = conditions.split_off(conditions.len() / 2);
    binary(join(conditions, op), op.clone(), join(second_half, op))
}

impl Expander {
    /// Pairs each value of the row `left` with the value at the same position in `right`. Nested rows are flattened.
    fn pairs(&mut self, left: &Expr, right: &Expr) -> ControlFlow<String, Vec<(Expr, Expr)>> {
        let (Some(left), Some(right)) = (values_of(left), values_of(right)) else {
            return Break("a row of values can be compared only with another, as in (a, b) = (1, 2)".into());
        };
        if left.len() != right.len() || !(1..=MAX_ROW_VALUES).contains(&left.len()) {
            return Break(format!("rows that are compared need the same number of values, up to {MAX_ROW_VALUES}"));
        }
        self.repeated_bytes += left.iter().chain(right).map(|value| value.to_string().len()).sum::<usize>();
        if self.repeated_bytes > MAX_REPEATED_BYTES {
            return Break("the query compares too many rows of values; join to VALUES instead".into());
        }
        let mut pairs = Vec::new();
        for (left, right) in left.iter().zip(right) {
            match values_of(left).or(values_of(right)) {
                Some(_) => pairs.extend(self.pairs(left, right)?),
                None => pairs.push((left.clone(), right.clone())),
            }
        }
        Continue(pairs)
    }

    /// Writes out `left op right`, where both sides are rows.
    fn compare(&mut self, left: &Expr, op: &BinaryOperator, right: &Expr) -> ControlFlow<String, Expr> {
        let mut pairs = self.pairs(left, right)?;
        let strictly = match op {
            Lt | LtEq => Lt,
            Gt | GtEq => Gt,
            _ => {
                let equalities = pairs.into_iter().map(|(left, right)| binary(left, Eq, right));
                return Continue(not_if(*op == NotEq, join(equalities.collect(), &And)));
            }
        };
        // The first pair that differs decides: `(a, b) <= (x, y)` is `a < x OR (a = x AND b <= y)`.
        let (last_left, last_right) = pairs.remove(pairs.len() - 1);
        let mut comparison = binary(last_left, op.clone(), last_right);
        for (left, right) in pairs.into_iter().rev() {
            let decides = binary(left.clone(), strictly.clone(), right.clone());
            comparison = binary(decides, Or, binary(binary(left, Eq, right), And, comparison));
        }
        Continue(comparison)
    }
}

impl VisitorMut for Expander {
    type Break = String;

    fn post_visit_expr(&mut self, expr: &mut Expr) -> Flow {
        let is_row = |expr: &Expr| values_of(expr).is_some();
        let for_all = |row: &Expr, test: fn(Box<Expr>) -> Expr| {
            join(values_of(row).into_iter().flatten().map(|value| test(Box::new(value.clone()))).collect(), &And)
        };
        *expr = match &*expr {
            Expr::BinaryOp { left, op: op @ (Eq | NotEq | Lt | LtEq | Gt | GtEq), right }
                if is_row(left) || is_row(right) =>
            {
                self.compare(left, op, right)?
            }
            Expr::InList { expr: row, list, negated } if is_row(row) && !list.is_empty() => {
                let mut matches = Vec::new();
                for candidate in list {
                    matches.push(self.compare(row, &Eq, candidate)?);
                }
                not_if(*negated, join(matches, &Or))
            }
            Expr::Between { expr: row, negated, low, high } if is_row(row) => {
                not_if(*negated, binary(self.compare(row, &GtEq, low)?, And, self.compare(row, &LtEq, high)?))
            }
            Expr::IsDistinctFrom(left, right) | Expr::IsNotDistinctFrom(left, right) if is_row(left) => {
                let same = self.pairs(left, right)?.into_iter();
                let same = same.map(|(left, right)| Expr::IsNotDistinctFrom(Box::new(left), Box::new(right)));
                not_if(matches!(expr, Expr::IsDistinctFrom(..)), join(same.collect(), &And))
            }
            Expr::IsNull(row) if values_of(row).is_some_and(|values| !values.is_empty()) => for_all(row, Expr::IsNull),
            Expr::IsNotNull(row) if values_of(row).is_some_and(|values| !values.is_empty()) => {
                for_all(row, Expr::IsNotNull)
            }
            Expr::Case { operand: Some(row), .. } | Expr::AnyOp { left: row, .. } | Expr::AllOp { left: row, .. }
                if is_row(row) =>
            {
                return Break(
                    "a row of values can be used with =, <, IN and BETWEEN, but not with CASE, ANY or ALL".into(),
                );
            }
            _ => return Continue(()),
        };
        Continue(())
    }
}
