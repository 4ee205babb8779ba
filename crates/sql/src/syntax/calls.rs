//! Refuses a call with a clause that its kind of function does not have, which DataFusion would silently ignore. For
//! functions that only other dialects have, it says what to write instead.

use std::ops::ControlFlow::{Break, Continue};

use datafusion::execution::SessionState;
use datafusion::sql::sqlparser::ast::{
    DuplicateTreatment, Expr, Function, FunctionArgumentClause, FunctionArguments, Statement, visit_expressions,
};

use super::Flow;
use super::names::last_of;

/// Only these functions obey `IGNORE NULLS`.
const SKIPPING_NULLS: [&str; 6] = ["lag", "lead", "first_value", "last_value", "nth_value", "array_agg"];
/// Each pair has the names of everyday functions of other dialects, and what to write here instead.
const FROM_OTHER_DIALECTS: [(&[&str], &str); 10] = [
    (&["year", "quarter", "month", "week", "day", "hour", "minute", "second"], "extract(year FROM t), with that part"),
    (&["date"], "t::DATE"),
    (&["age", "datediff", "date_diff", "timestampdiff"], "a - b, and extract(epoch FROM a - b) for seconds"),
    (&["dateadd", "date_add", "date_sub"], "t + INTERVAL '1 day'"),
    (&["last_day"], "(date_trunc('month', t) + INTERVAL '1 month')::DATE - 1"),
    (&["strftime"], "to_char(t, '%Y-%m-%d')"),
    (&["strptime"], "to_timestamp(text, '%d/%m/%Y %H:%M')"),
    (&["if", "iif"], "CASE WHEN ... THEN ... ELSE ... END"),
    (&["group_concat", "listagg"], "string_agg(text, ',')"),
    (&["mode"], "GROUP BY x ORDER BY count(*) DESC LIMIT 1"),
];

/// Checks every call of a function in a query.
pub fn check(query: &Statement, session: &SessionState) -> Flow {
    visit_expressions(query, |expr| match expr {
        Expr::Function(call) => check_call(call, session),
        _ => Continue(()),
    })
}

fn check_call(call: &Function, session: &SessionState) -> Flow {
    // The pattern names every field. If a later parser adds one, this fails to build until someone decides how to treat
    // it.
    let Function { name, parameters, args, within_group, filter, null_treatment, over, uses_odbc_syntax: _ } = call;
    let name = last_of(name).to_lowercase();
    if *parameters != FunctionArguments::None {
        return Break("there is no call with two lists of arguments".into());
    }
    // Higher-order functions take a lambda, which this dialect cannot write.
    if session.higher_order_functions().contains_key(&name) {
        return Break(format!("there is no function {name}; unnest the list, and gather it again with array_agg"));
    }
    let (is_distinct, inner_clauses) = match args {
        FunctionArguments::List(list) => {
            (list.duplicate_treatment == Some(DuplicateTreatment::Distinct), &list.clauses[..])
        }
        _ => (false, &[][..]),
    };
    let treats_nulls = null_treatment.is_some()
        || inner_clauses.iter().any(|clause| matches!(clause, FunctionArgumentClause::IgnoreOrRespectNulls(_)));
    if treats_nulls && !SKIPPING_NULLS.contains(&&*name) {
        return Break(format!("{name} takes no IGNORE NULLS or RESPECT NULLS; leave that out"));
    }
    let is_window_function = session.window_functions().contains_key(&name);
    let is_aggregate = session.aggregate_functions().contains_key(&name) && !(is_window_function && over.is_some());
    let is_known = is_window_function || session.scalar_functions().contains_key(&name) || name == "unnest";
    if let Some((_, instead)) = FROM_OTHER_DIALECTS.iter().find(|(names, _)| names.contains(&&*name)) {
        return Break(format!("there is no function {name}; write {instead}"));
    }
    // An aggregate may have any of the clauses below, and DataFusion itself reports an unknown function.
    if is_aggregate || !is_known {
        return Continue(());
    }
    let clauses = [
        (is_distinct, "DISTINCT"),
        (inner_clauses.iter().any(|clause| matches!(clause, FunctionArgumentClause::OrderBy(_))), "ORDER BY"),
        (filter.is_some(), "FILTER"),
        (!within_group.is_empty(), "WITHIN GROUP"),
        (over.is_some() && !is_window_function, "OVER"),
    ];
    match clauses.into_iter().find(|(is_present, _)| *is_present) {
        Some((_, clause)) => Break(format!("{name} takes no {clause} here; that goes with an aggregate, such as sum")),
        None => Continue(()),
    }
}
