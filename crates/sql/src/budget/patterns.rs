//! Bounds the time that `LIKE`, `SIMILAR TO` and regular expressions take.
//!
//! `pattern_costs` says in advance the most that one search can take. If a match can be of any length, finding all
//! matches can take that long again for each match, though few patterns really do. Where that could be too long, the
//! matches are found twice. The first time is a trial, which can be stopped. If the trial was quick, DataFusion then
//! does the real work.

use std::sync::Arc;
use std::time::{Duration, Instant};

use datafusion::arrow::array::{BooleanArray, RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::{Result, exec_datafusion_err};
use datafusion::logical_expr::simplify::{ExprSimplifyResult, SimplifyContext};
use datafusion::logical_expr::{
    BinaryExpr, ColumnarValue, Expr, Like, Operator, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    Volatility,
};
use datafusion::physical_expr::expressions::{self, Column, Literal};
use datafusion::physical_plan::PhysicalExpr;
use regex::Regex;
use rustix::time::{ClockId, clock_gettime};

use super::metering::{check, check_running};
use super::pattern_costs::{PatternCost, Syntax};
use super::sizes::{integers, text_lengths, texts};
use super::slices::{MAX_ROW_OPS, call_in_slices, too_slow};
use super::stand_ins::with_stand_in;
use crate::wrapping::{Wrapper, wrap};

/// A constant pattern within these limits takes about as long as reading the text.
const QUICK_PATTERN_BYTES: usize = 256;
const QUICK_LIKE_UNDERSCORES: usize = 8;
/// A trial may use this much processor time to find all matches in one slice.
const MAX_TRIAL_TIME: Duration = Duration::from_secs(1);
/// The functions whose second argument is a regular expression, each with the index of its flags argument.
const REGEX_FUNCTIONS: [(&str, usize); 5] =
    [("regexp_like", 2), ("regexp_match", 2), ("regexp_replace", 3), ("regexp_count", 3), ("regexp_instr", 4)];

/// Returns each row's pattern, with its flags written into it as in `(?i)`. If the pattern and the flags are constants,
/// the list has only one entry.
fn patterns_of(call: &ScalarFunctionArgs, flags: Option<&ColumnarValue>) -> Result<Vec<Option<String>>> {
    let varies = [Some(&call.args[1]), flags].iter().any(|argument| matches!(argument, Some(ColumnarValue::Array(_))));
    let rows = if varies { call.number_rows } else { 1 };
    let flags = flags.map(|flags| texts(flags, rows)).transpose()?;
    let with_flags = |(row, pattern): (usize, Option<&str>)| {
        let letters = flags.as_ref().map_or(String::new(), |flags| flags.value(row).replace('g', ""));
        Some(if letters.is_empty() { pattern?.into() } else { format!("(?{letters}){}", pattern?) })
    };
    Ok(texts(&call.args[1], rows)?.iter().enumerate().map(with_flags).collect())
}

/// A function that returns the most ops that a pattern takes on a text of a given length in bytes.
type TextOps = fn(&PatternCost, usize) -> usize;

/// Returns the most ops that each row takes, including those of compiling wherever the pattern changes. Fails unless
/// there is room to compile each pattern.
fn row_ops(
    call: &ScalarFunctionArgs,
    patterns: &[Option<String>],
    syntax: Syntax,
    text_ops: TextOps,
) -> Result<Vec<usize>> {
    match patterns {
        [_] => measure_rows(call, patterns, syntax, text_ops),
        // Reading many patterns can take long.
        _ => with_stand_in(|| measure_rows(call, patterns, syntax, text_ops))?,
    }
}

/// Does the work of [`row_ops`] on this thread.
fn measure_rows(
    call: &ScalarFunctionArgs,
    patterns: &[Option<String>],
    syntax: Syntax,
    text_ops: TextOps,
) -> Result<Vec<usize>> {
    // Each entry starts as the length of its row's text, and is replaced below with the row's ops.
    let mut ops = text_lengths(&call.args[0], call.number_rows)?;
    let mut first_row = 0;
    let mut compile_bytes = 0;
    for same in patterns.chunk_by(PartialEq::eq) {
        check(0)?;
        let cost = PatternCost::of(same[0].as_deref().unwrap_or(""), syntax)?;
        compile_bytes = cost.compile_bytes().max(compile_bytes);
        let rows = if patterns.len() == 1 { ops.len() } else { same.len() };
        for length in &mut ops[first_row..first_row + rows] {
            *length = text_ops(&cost, *length);
        }
        if patterns.len() > 1 {
            ops[first_row] = ops[first_row].saturating_add(cost.compile_ops);
        }
        first_row += rows;
    }
    check(compile_bytes)?;
    Ok(ops)
}

/// Caches the regular expression that was compiled last.
#[derive(Default)]
struct LastRegex(Option<Regex>);

impl LastRegex {
    fn get(&mut self, pattern: &str) -> Result<&Regex> {
        let regex = match self.0.take().filter(|last| last.as_str() == pattern) {
            Some(last) => last,
            None => Regex::new(pattern).map_err(|error| exec_datafusion_err!("{error}"))?,
        };
        Ok(self.0.insert(regex))
    }
}

/// Returns, for each row, whether its text matches its pattern. `flags` returns the flags argument of a call or of a
/// slice of it. DataFusion's own function is not used, because it would compile the pattern again for each slice.
fn match_regex(
    call: ScalarFunctionArgs,
    flags: impl Fn(&ScalarFunctionArgs) -> Option<ColumnarValue>,
) -> Result<ColumnarValue> {
    let patterns = patterns_of(&call, flags(&call).as_ref())?;
    let ops = row_ops(&call, &patterns, Syntax::Regex, PatternCost::search_ops)?;
    let mut last = LastRegex::default();
    call_in_slices("matching a pattern", call, &ops, |slice| {
        let texts = texts(&slice.args[0], slice.number_rows)?;
        let patterns = patterns_of(&slice, flags(&slice).as_ref())?;
        let is_match = |(text, pattern): (Option<&str>, &Option<String>)| match text.zip(pattern.as_deref()) {
            Some((text, pattern)) => Ok(Some(last.get(pattern)?.is_match(text))),
            None => Ok(None),
        };
        let matches = texts.iter().zip(patterns.iter().cycle()).map(is_match).collect::<Result<BooleanArray>>()?;
        Ok(ColumnarValue::Array(Arc::new(matches)))
    })
}

fn processor_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// Runs the trial: finds all matches in a slice, with a checkpoint at each. Fails if that takes too long.
fn try_finding_all(name: &str, slice: &ScalarFunctionArgs, patterns: &[Option<String>]) -> Result<()> {
    let began = Instant::now();
    let processor_time_before = processor_time();
    // The third argument of `regexp_count` and `regexp_instr` is the character to start at, counted from 1.
    let starts = if name == "regexp_replace" { None } else { slice.args.get(2) };
    let starts = starts.map(|starts| integers(starts, slice.number_rows)).transpose()?;
    let mut last = LastRegex::default();
    let texts = texts(&slice.args[0], slice.number_rows)?;
    for (row, (text, pattern)) in texts.iter().zip(patterns.iter().cycle()).enumerate() {
        let Some((text, pattern)) = text.zip(pattern.as_deref()) else { continue };
        let mut rest = text.chars();
        let skipped = starts.as_ref().map_or(0, |starts| starts.value(row).max(1) as usize - 1);
        if skipped > 0 {
            rest.nth(skipped - 1);
        }
        for _ in last.get(pattern)?.find_iter(rest.as_str()) {
            check_running()?;
            // The wall clock is cheaper to read, so it is asked first.
            if began.elapsed() > MAX_TRIAL_TIME && processor_time() - processor_time_before > MAX_TRIAL_TIME {
                return Err(too_slow(name));
            }
        }
    }
    Ok(())
}

/// Wraps one of [`REGEX_FUNCTIONS`], and calls it in slices if it could be slow.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct BoundedRegex {
    /// The index of the function's flags argument.
    flags_at: usize,
}

pub fn bound_regex_functions(functions: &mut [Arc<ScalarUDF>]) {
    for (name, flags_at) in REGEX_FUNCTIONS {
        wrap(functions, &[name], BoundedRegex { flags_at });
    }
}

impl BoundedRegex {
    /// Returns true if the call finds all matches, and that could take too long for this slice.
    fn needs_trial(&self, name: &str, slice: &ScalarFunctionArgs, patterns: &[Option<String>]) -> Result<bool> {
        let finds_all = match (name, slice.args.get(self.flags_at)) {
            ("regexp_count" | "regexp_instr", _) => true,
            ("regexp_replace", Some(flags)) => {
                texts(flags, slice.number_rows)?.iter().flatten().any(|flags| flags.contains('g'))
            }
            _ => false,
        };
        if !finds_all {
            return Ok(false);
        }
        let ops = row_ops(slice, patterns, Syntax::Regex, PatternCost::find_all_ops)?;
        Ok(ops.into_iter().fold(0, usize::saturating_add) > MAX_ROW_OPS)
    }
}

impl Wrapper for BoundedRegex {
    fn call(&self, function: &ScalarUDF, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        if function.name() == "regexp_like" {
            return match_regex(call, |slice| slice.args.get(self.flags_at).cloned());
        }
        let patterns = patterns_of(&call, call.args.get(self.flags_at))?;
        let ops = row_ops(&call, &patterns, Syntax::Regex, PatternCost::search_ops)?;
        call_in_slices(function.name(), call, &ops, |slice| {
            let patterns = patterns_of(&slice, slice.args.get(self.flags_at))?;
            if !self.needs_trial(function.name(), &slice, &patterns)? {
                return function.invoke_with_args(slice);
            }
            with_stand_in(|| {
                try_finding_all(function.name(), &slice, &patterns)?;
                function.invoke_with_args(slice)
            })?
        })
    }
}

/// An operator that matches a pattern, such as `LIKE`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct MatchOperator {
    /// The name of the function that takes its place in a plan.
    name: &'static str,
    syntax: Syntax,
    ignores_case: bool,
}

const OPERATORS: [MatchOperator; 5] = [
    MatchOperator { name: "matches_like", syntax: Syntax::Like, ignores_case: false },
    MatchOperator { name: "matches_ilike", syntax: Syntax::Like, ignores_case: true },
    MatchOperator { name: "matches_similar", syntax: Syntax::SimilarTo, ignores_case: false },
    MatchOperator { name: "matches_regex", syntax: Syntax::Regex, ignores_case: false },
    MatchOperator { name: "matches_iregex", syntax: Syntax::Regex, ignores_case: true },
];

/// A [`MatchOperator`] as a function of a text and a pattern, so that it can be called in slices.
#[derive(Debug, PartialEq, Eq, Hash)]
struct MatchFunction {
    operator: MatchOperator,
    signature: Signature,
}

fn function_for(operator: MatchOperator) -> Arc<ScalarUDF> {
    Arc::new(MatchFunction { operator, signature: Signature::any(2, Volatility::Immutable) }.into())
}

/// Returns the functions that [`bound_operator`] puts into plans.
pub fn functions() -> impl Iterator<Item = Arc<ScalarUDF>> {
    OPERATORS.into_iter().map(function_for)
}

/// Returns true if a `LIKE` pattern is a constant that needs no bound.
fn is_quick_like(pattern: &Expr) -> bool {
    let Some(constant) = pattern.as_literal() else { return false };
    let pattern = constant.try_as_str().flatten().unwrap_or("");
    pattern.len() <= QUICK_PATTERN_BYTES && pattern.matches('_').count() <= QUICK_LIKE_UNDERSCORES
}

/// Returns true if a regular expression is a short constant of only words and anchors. DataFusion rewrites such a match
/// as `=` or `LIKE`, by which a scan can skip rows.
fn is_quick_regex(pattern: &Expr) -> bool {
    let is_simple = |mark: char| mark.is_alphanumeric() || " -_/@^$".contains(mark);
    let pattern = pattern.as_literal().and_then(|constant| constant.try_as_str()?);
    pattern.is_some_and(|pattern| pattern.len() <= QUICK_PATTERN_BYTES && pattern.chars().all(is_simple))
}

/// An expression that matches a text against a pattern, and could be slow.
struct SlowMatch<'a> {
    syntax: Syntax,
    ignores_case: bool,
    is_negated: bool,
    text: &'a Expr,
    pattern: &'a Expr,
}

impl<'a> SlowMatch<'a> {
    /// Returns `None` if `expr` matches no pattern, or can be left to DataFusion.
    fn of(expr: &'a Expr) -> Option<Self> {
        use Operator::{RegexIMatch, RegexMatch, RegexNotIMatch, RegexNotMatch};
        match expr {
            // DataFusion refuses any other escape character.
            Expr::Like(like)
                if like.escape_char.is_none_or(|escape| escape == '\\') && !is_quick_like(&like.pattern) =>
            {
                Some(Self::of_like(like, Syntax::Like))
            }
            Expr::SimilarTo(like) if like.escape_char.is_none() => Some(Self::of_like(like, Syntax::SimilarTo)),
            Expr::BinaryExpr(BinaryExpr {
                left,
                op: op @ (RegexMatch | RegexIMatch | RegexNotMatch | RegexNotIMatch),
                right,
            }) if !is_quick_regex(right) => Some(Self {
                syntax: Syntax::Regex,
                ignores_case: matches!(op, RegexIMatch | RegexNotIMatch),
                is_negated: matches!(op, RegexNotMatch | RegexNotIMatch),
                text: left,
                pattern: right,
            }),
            _ => None,
        }
    }

    fn of_like(like: &'a Like, syntax: Syntax) -> Self {
        Self {
            syntax,
            ignores_case: like.case_insensitive,
            is_negated: like.negated,
            text: &like.expr,
            pattern: &like.pattern,
        }
    }
}

/// Replaces an operator that matches a pattern with a bounded function. Its operands must have their final types.
pub fn bound_operator(expr: Expr) -> Expr {
    let Some(SlowMatch { syntax, ignores_case, is_negated, text, pattern }) = SlowMatch::of(&expr) else { return expr };
    let operator = OPERATORS.into_iter().find(|known| known.syntax == syntax && known.ignores_case == ignores_case);
    let Some(operator) = operator else { return expr };
    let call = function_for(operator).call(vec![text.clone(), pattern.clone()]);
    if is_negated { !call } else { call }
}

impl MatchFunction {
    /// Runs DataFusion's own `LIKE` or `SIMILAR TO`.
    fn evaluate(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let mut fields = Vec::new();
        let mut columns = Vec::new();
        // A constant becomes a literal. An array becomes a column of the batch that the operator is evaluated on.
        let mut add_operand = |argument: &ColumnarValue| -> Arc<dyn PhysicalExpr> {
            match argument {
                ColumnarValue::Scalar(constant) => Arc::new(Literal::new(constant.clone())),
                ColumnarValue::Array(array) => {
                    fields.push(Field::new("", array.data_type().clone(), true));
                    columns.push(array.clone());
                    Arc::new(Column::new("", columns.len() - 1))
                }
            }
        };
        let text = add_operand(&call.args[0]);
        let pattern = add_operand(&call.args[1]);
        let schema = Arc::new(Schema::new(fields));
        let operator = match self.operator.syntax {
            Syntax::Like => expressions::like(false, self.operator.ignores_case, text, pattern, &schema)?,
            _ => expressions::similar_to(false, self.operator.ignores_case, text, pattern)?,
        };
        let rows = RecordBatchOptions::new().with_row_count(Some(call.number_rows));
        operator.evaluate(&RecordBatch::try_new_with_options(schema, columns, &rows)?)
    }
}

impl ScalarUDFImpl for MatchFunction {
    fn name(&self) -> &str {
        self.operator.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Boolean)
    }

    /// Turns the call back into `LIKE` if its pattern has become a quick constant, as `$1 || '%'` does once it is
    /// folded. A scan can skip rows by the operator, but not by the function.
    fn simplify(&self, arguments: Vec<Expr>, _: &SimplifyContext) -> Result<ExprSimplifyResult> {
        Ok(match &arguments[..] {
            [text, pattern] if self.operator.syntax == Syntax::Like && is_quick_like(pattern) => {
                let like =
                    Like::new(false, text.clone().into(), pattern.clone().into(), None, self.operator.ignores_case);
                ExprSimplifyResult::Simplified(Expr::Like(like))
            }
            _ => ExprSimplifyResult::Original(arguments),
        })
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        if self.operator.syntax == Syntax::Regex {
            return match_regex(call, |_| self.operator.ignores_case.then(|| ColumnarValue::Scalar("i".into())));
        }
        let ops = row_ops(&call, &patterns_of(&call, None)?, self.operator.syntax, PatternCost::search_ops)?;
        call_in_slices("matching a pattern", call, &ops, |slice| self.evaluate(slice))
    }
}
