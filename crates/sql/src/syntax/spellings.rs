//! Rewrites syntax that DataFusion would misread or does not know, into an equivalent that it reads correctly.

use std::ops::ControlFlow::{Break, Continue};

use datafusion::sql::sqlparser::ast::*;

use super::Flow;

/// The most digits that a decimal has.
const MAX_DECIMAL_DIGITS: usize = 38;
/// The most digits that an unsigned 64-bit integer has.
const U64_DIGITS: u64 = 20;

pub fn rewrite(query: &mut Statement) -> Flow {
    VisitMut::visit(query, &mut Respeller)
}

struct Respeller;

/// Returns the text of a number literal, or `None` for any other expression.
fn digits_of(expr: &Expr) -> Option<&str> {
    match expr {
        Expr::Value(ValueWithSpan { value: Value::Number(digits, _), .. }) => Some(digits),
        _ => None,
    }
}

/// Builds a literal of the form `DOUBLE '1.5'`.
fn typed(data_type: DataType, digits: &str) -> Expr {
    let value = Value::SingleQuotedString(digits.replace('_', "")).with_empty_span();
    Expr::TypedString(TypedString { data_type, value, uses_odbc_syntax: false })
}

fn integer(value: u64) -> Expr {
    Expr::value(Value::Number(value.to_string(), false))
}

fn double(digits: &str) -> Expr {
    typed(DataType::Double(ExactNumberInfo::None), digits)
}

/// Returns a typed literal for a number that needs one. A number with an exponent, or with more digits than a decimal
/// has, is a double. An integer that fits 64 bits only if unsigned is a decimal. Returns `None` for any other number,
/// which is left to DataFusion. That makes a number with a point a decimal.
fn typed_number(digits: &str) -> Option<Expr> {
    let has_exponent = digits.contains(['e', 'E']);
    if has_exponent || digits.bytes().filter(u8::is_ascii_digit).count() > MAX_DECIMAL_DIGITS {
        return Some(double(digits));
    }
    // 2^63 is left alone, because after a minus sign it is the least `BIGINT`.
    let is_only_unsigned =
        digits.parse::<i64>().is_err() && digits.parse::<u64>().is_ok_and(|value| value != i64::MIN.unsigned_abs());
    is_only_unsigned.then(|| typed(DataType::Decimal(ExactNumberInfo::PrecisionAndScale(U64_DIGITS, 0)), digits))
}

/// Turns each number literal in `part` that has a point into a double.
fn make_fractions_doubles(part: &mut impl VisitMut) {
    let _ = visit_expressions_mut(part, |expr| {
        if let Some(fraction) = digits_of(expr).filter(|digits| digits.contains('.')) {
            *expr = double(fraction);
        }
        Flow::Continue(())
    });
}

/// Returns true if `expr` is written as a double: as a cast to one, a typed literal, or a number with an exponent.
fn is_double(expr: &Expr) -> bool {
    match expr {
        Expr::UnaryOp { expr, .. } | Expr::Nested(expr) => is_double(expr),
        Expr::Cast { data_type, .. } | Expr::TypedString(TypedString { data_type, .. }) => {
            matches!(
                data_type,
                DataType::Double(_)
                    | DataType::DoublePrecision
                    | DataType::Float(_)
                    | DataType::Float8
                    | DataType::Real
            )
        }
        other => digits_of(other).is_some_and(|digits| digits.contains(['e', 'E'])),
    }
}

/// In each column of a `VALUES` that has a double, makes the fractions doubles too. DataFusion gives the columns their
/// types while it builds the plan, and would try to make the double fit a decimal.
fn unify_values(body: &mut SetExpr) {
    match body {
        SetExpr::SetOperation { left, right, .. } => {
            unify_values(left);
            unify_values(right);
        }
        SetExpr::Values(Values { rows, .. }) => {
            for column in 0..rows.first().map_or(0, |row| row.len()) {
                if rows.iter().filter_map(|row| row.get(column)).any(is_double) {
                    for cell in rows.iter_mut().filter_map(|row| row.get_mut(column)) {
                        make_fractions_doubles(cell);
                    }
                }
            }
        }
        _ => {}
    }
}

/// Makes `FETCH FIRST n ROWS ONLY` a `LIMIT`.
fn fetch_as_limit(query: &mut Query) -> Flow {
    let Some(Fetch { with_ties, percent, quantity }) = query.fetch.take() else { return Continue(()) };
    if with_ties || percent {
        return Break("there is no FETCH with PERCENT or TIES; filter on rank() with QUALIFY".into());
    }
    let no_limit = LimitClause::LimitOffset { limit: None, offset: None, limit_by: Vec::new() };
    match query.limit_clause.get_or_insert(no_limit) {
        LimitClause::LimitOffset { limit: limit @ None, .. } => {
            *limit = quantity.or_else(|| Some(integer(1)));
            Continue(())
        }
        _ => Break("give LIMIT or FETCH, not both".into()),
    }
}

/// Returns the `n` of a type such as `VARCHAR(n)`.
fn declared_length(kind: &DataType) -> Option<u64> {
    use DataType::{Char, CharVarying, CharacterVarying, Nvarchar, Varchar};
    match kind {
        Varchar(length) | Nvarchar(length) | CharVarying(length) | CharacterVarying(length) | Char(length) => {
            match length {
                Some(CharacterLength::IntegerLength { length, .. }) => Some(*length),
                _ => None,
            }
        }
        _ => None,
    }
}

/// Rewrites a comparison with `ANY` of a list as an `IN` or a negated `ALL`, and returns `None` for any other
/// expression. DataFusion's `ANY` is false where a null should make it unknown, but its `IN` and `ALL` are right.
fn without_any(expr: &Expr) -> Option<Expr> {
    use BinaryOperator::{Eq, Gt, GtEq, Lt, LtEq, NotEq};
    let Expr::AnyOp { left, compare_op, right, .. } = expr else { return None };
    let opposite = match (compare_op, &**right) {
        (_, Expr::Subquery(_)) => return None,
        (Eq, Expr::Array(list)) if !list.elem.is_empty() => {
            return Some(Expr::InList { expr: left.clone(), list: list.elem.clone(), negated: false });
        }
        (Eq, _) => NotEq,
        (NotEq, _) => Eq,
        (Lt, _) => GtEq,
        (LtEq, _) => Gt,
        (Gt, _) => LtEq,
        (GtEq, _) => Lt,
        _ => return None,
    };
    let all = Expr::AllOp { left: left.clone(), compare_op: opposite, right: right.clone() };
    Some(Expr::UnaryOp { op: UnaryOperator::Not, expr: Box::new(all) })
}

impl VisitorMut for Respeller {
    type Break = String;

    fn pre_visit_query(&mut self, query: &mut Query) -> Flow {
        for named in query.with.iter_mut().filter(|with| with.recursive).flat_map(|with| &mut with.cte_tables) {
            // The first part fixes the types of the columns. As a decimal, `1.0` would round all later values to one
            // place.
            if let SetExpr::SetOperation { left: first_part, .. } = &mut *named.query.body {
                make_fractions_doubles(first_part);
            }
        }
        unify_values(&mut query.body);
        fetch_as_limit(query)
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> Flow {
        if let Some(respelt) = digits_of(expr).and_then(typed_number).or_else(|| without_any(expr)) {
            *expr = respelt;
        }
        // A cast to `VARCHAR(n)` keeps the first n characters.
        if let Expr::Cast { data_type, .. } = expr
            && let Some(length) = declared_length(data_type)
        {
            *expr = Expr::Substring {
                expr: Box::new(expr.clone()),
                substring_from: Some(Box::new(integer(1))),
                substring_for: Some(Box::new(integer(length))),
                special: false,
                shorthand: false,
            };
        }
        Continue(())
    }
}
