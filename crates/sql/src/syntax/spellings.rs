//! Respells what DataFusion would misread or not know, in words that it reads rightly.

use std::ops::ControlFlow::{Break, Continue};

use datafusion::sql::sqlparser::ast::*;

use super::Flow;

/// The most digits that a decimal has.
const DECIMAL_DIGITS: usize = 38;

pub fn rewrite(query: &mut Statement) -> Flow {
    VisitMut::visit(query, &mut Respeller)
}

struct Respeller;

fn digits_of(expr: &Expr) -> Option<&str> {
    match expr {
        Expr::Value(ValueWithSpan { value: Value::Number(digits, _), .. }) => Some(digits),
        _ => None,
    }
}

fn typed(data_type: DataType, digits: &str) -> Expr {
    let value = Value::SingleQuotedString(digits.replace('_', "")).with_empty_span();
    Expr::TypedString(TypedString { data_type, value, uses_odbc_syntax: false })
}

fn double(digits: &str) -> Expr {
    typed(DataType::Double(ExactNumberInfo::None), digits)
}

/// A number with an exponent, or with more digits than a decimal has, is a double. An integer beyond 64 bits is a
/// decimal. Any other is left to DataFusion, which makes one with a point a decimal.
fn number(digits: &str) -> Option<Expr> {
    if digits.contains(['e', 'E']) || digits.bytes().filter(u8::is_ascii_digit).count() > DECIMAL_DIGITS {
        return Some(double(digits));
    }
    let is_only_unsigned = digits.parse::<i64>().is_err() && digits.parse::<u64>().is_ok_and(|value| value != 1 << 63);
    is_only_unsigned.then(|| typed(DataType::Decimal(ExactNumberInfo::PrecisionAndScale(20, 0)), digits))
}

fn make_fractions_doubles(part: &mut impl VisitMut) {
    let _ = visit_expressions_mut(part, |expr| {
        if let Some(fraction) = digits_of(expr).filter(|digits| digits.contains('.')) {
            *expr = double(fraction);
        }
        Flow::Continue(())
    });
}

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

/// DataFusion gives the columns of `VALUES` their types at once, and would try to make a double fit a decimal.
fn unify_values(body: &mut SetExpr) {
    match body {
        SetExpr::SetOperation { left, right, .. } => [left, right].into_iter().for_each(|side| unify_values(side)),
        SetExpr::Values(Values { rows, .. }) => {
            for column in 0..rows.first().map_or(0, |row| row.len()) {
                if rows.iter().filter_map(|row| row.get(column)).any(is_double) {
                    rows.iter_mut().filter_map(|row| row.get_mut(column)).for_each(make_fractions_doubles);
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
            *limit = quantity.or_else(|| Some(Expr::value(Value::Number("1".into(), false))));
            Continue(())
        }
        _ => Break("give LIMIT or FETCH, not both".into()),
    }
}

fn length_of(kind: &DataType) -> Option<u64> {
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

/// DataFusion's `ANY` of a list is false where a null makes it unknown. Its `IN` and `ALL` are right.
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
            // The first part fixes the types of the columns. As a decimal, `1.0` would round all later values to one place.
            if let SetExpr::SetOperation { left: first_part, .. } = &mut *named.query.body {
                make_fractions_doubles(first_part);
            }
        }
        unify_values(&mut query.body);
        fetch_as_limit(query)
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> Flow {
        if let Some(respelt) = digits_of(expr).and_then(number).or_else(|| without_any(expr)) {
            *expr = respelt;
        }
        // A cast to `VARCHAR(n)` keeps the first n characters.
        if let Expr::Cast { data_type, .. } = expr
            && let Some(length) = length_of(data_type)
        {
            let [from, count] =
                [1, length].map(|number| Some(Box::new(Expr::value(Value::Number(number.to_string(), false)))));
            let text = Box::new(expr.clone());
            *expr = Expr::Substring {
                expr: text,
                substring_from: from,
                substring_for: count,
                special: false,
                shorthand: false,
            };
        }
        Continue(())
    }
}
