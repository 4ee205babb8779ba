//! Bounds the time that `LIKE`, `SIMILAR TO` and regular expressions take.
//!
//! The most that one search can take is known in advance, from `pattern_costs`. If a match can be of any length, finding
//! all matches can take that once for each match, though few patterns do. So where that could be too long, the search is
//! made twice: first as a trial, which can be stopped, and then by DataFusion, if the trial was quick.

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

use super::account::{check, check_running};
use super::pattern_costs::{PatternCost, Syntax};
use super::sizes::{integers, text_lengths, texts};
use super::slices::{ROW_STEPS, call_in_slices, too_slow};
use super::stand_ins::with_stand_in;
use crate::wrapping::{Wrapper, wrap};

/// A constant pattern within these limits takes about as long as reading the text.
const QUICK_PATTERN_BYTES: usize = 256;
const QUICK_LIKE_UNDERSCORES: usize = 8;
/// Finding all matches in one slice may take the processor this long.
const TRIAL_TIME: Duration = Duration::from_secs(1);
/// These are the functions that take a regular expression second, each with the place of its flags.
const FUNCTIONS: [(&str, usize); 5] =
    [("regexp_like", 2), ("regexp_match", 2), ("regexp_replace", 3), ("regexp_count", 3), ("regexp_instr", 4)];

/// Gives each row's pattern, with its flags inside it, or only one if those are constants.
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

/// This gives the most steps that a pattern takes on a text of so many bytes.
type TextSteps = fn(&PatternCost, usize) -> usize;

/// Gives the most steps that each row takes, with those of compiling where the pattern changes.
/// It fails unless there is room to compile each pattern.
fn row_steps(
    call: &ScalarFunctionArgs,
    patterns: &[Option<String>],
    syntax: Syntax,
    text_steps: TextSteps,
) -> Result<Vec<usize>> {
    match patterns {
        [_] => measure_rows(call, patterns, syntax, text_steps),
        // Reading many patterns can take long.
        _ => with_stand_in(|| measure_rows(call, patterns, syntax, text_steps))?,
    }
}

fn measure_rows(
    call: &ScalarFunctionArgs,
    patterns: &[Option<String>],
    syntax: Syntax,
    text_steps: TextSteps,
) -> Result<Vec<usize>> {
    let mut steps = text_lengths(&call.args[0], call.number_rows)?;
    let mut first_row = 0;
    let mut compile_bytes = 0;
    for same in patterns.chunk_by(PartialEq::eq) {
        check(0)?;
        let cost = PatternCost::of(same[0].as_deref().unwrap_or(""), syntax)?;
        compile_bytes = cost.compile_bytes().max(compile_bytes);
        let rows = if patterns.len() == 1 { steps.len() } else { same.len() };
        for length in &mut steps[first_row..first_row + rows] {
            *length = text_steps(&cost, *length);
        }
        if patterns.len() > 1 {
            steps[first_row] = steps[first_row].saturating_add(cost.compile_steps);
        }
        first_row += rows;
    }
    check(compile_bytes)?;
    Ok(steps)
}

/// This keeps the regular expression that was compiled last.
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

/// Tells which texts match. DataFusion would compile the pattern again for each slice.
fn match_regex(
    call: ScalarFunctionArgs,
    flags: impl Fn(&ScalarFunctionArgs) -> Option<ColumnarValue>,
) -> Result<ColumnarValue> {
    let patterns = patterns_of(&call, flags(&call).as_ref())?;
    let steps = row_steps(&call, &patterns, Syntax::Regex, PatternCost::search_steps)?;
    let mut last = LastRegex::default();
    call_in_slices("matching a pattern", call, &steps, |slice| {
        let (texts, patterns) =
            (texts(&slice.args[0], slice.number_rows)?, patterns_of(&slice, flags(&slice).as_ref())?);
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

/// Fails if finding all matches in a slice takes too long. It has a checkpoint at each match.
fn try_finding_all(name: &str, slice: &ScalarFunctionArgs, patterns: &[Option<String>]) -> Result<()> {
    let (began, processor_time_before) = (Instant::now(), processor_time());
    let starts = slice.args.get(2).filter(|_| name != "regexp_replace");
    let starts = starts.map(|starts| integers(starts, slice.number_rows)).transpose()?;
    let mut last = LastRegex::default();
    for (row, (text, pattern)) in
        texts(&slice.args[0], slice.number_rows)?.iter().zip(patterns.iter().cycle()).enumerate()
    {
        let Some((text, pattern)) = text.zip(pattern.as_deref()) else { continue };
        let mut rest = text.chars();
        let skipped = starts.as_ref().map_or(0, |starts| starts.value(row).max(1) as usize - 1);
        rest.by_ref().take(skipped).for_each(drop);
        for _ in last.get(pattern)?.find_iter(rest.as_str()) {
            check_running()?;
            if began.elapsed() > TRIAL_TIME && processor_time() - processor_time_before > TRIAL_TIME {
                return Err(too_slow(name));
            }
        }
    }
    Ok(())
}

/// This wraps one of [`FUNCTIONS`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct BoundedRegex {
    flags_at: usize,
}

pub fn bound_regex_functions(functions: &mut [Arc<ScalarUDF>]) {
    for (name, flags_at) in FUNCTIONS {
        wrap(functions, &[name], BoundedRegex { flags_at });
    }
}

impl BoundedRegex {
    /// Whether the call finds all matches, and that could take too long for this slice.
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
        let steps = row_steps(slice, patterns, Syntax::Regex, PatternCost::find_all_steps)?;
        Ok(steps.into_iter().fold(0, usize::saturating_add) > ROW_STEPS)
    }
}

impl Wrapper for BoundedRegex {
    fn call(&self, function: &ScalarUDF, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        if function.name() == "regexp_like" {
            return match_regex(call, |slice| slice.args.get(self.flags_at).cloned());
        }
        let patterns = patterns_of(&call, call.args.get(self.flags_at))?;
        let steps = row_steps(&call, &patterns, Syntax::Regex, PatternCost::search_steps)?;
        call_in_slices(function.name(), call, &steps, |slice| {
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

/// This is an operator such as `LIKE` as a function of a text and a pattern, so that it can be called in slices.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Matching {
    name: &'static str,
    syntax: Syntax,
    ignores_case: bool,
    signature: Signature,
}

/// These are the name of each such function, its syntax, and whether it ignores letter case.
const OPERATORS: [(&str, Syntax, bool); 5] = [
    ("matches_like", Syntax::Like, false),
    ("matches_ilike", Syntax::Like, true),
    ("matches_similar", Syntax::SimilarTo, false),
    ("matches_regex", Syntax::Regex, false),
    ("matches_iregex", Syntax::Regex, true),
];

fn function_for((name, syntax, ignores_case): (&'static str, Syntax, bool)) -> Arc<ScalarUDF> {
    Arc::new(Matching { name, syntax, ignores_case, signature: Signature::any(2, Volatility::Immutable) }.into())
}

pub fn functions() -> impl Iterator<Item = Arc<ScalarUDF>> {
    OPERATORS.into_iter().map(function_for)
}

fn is_quick_like(pattern: &Expr) -> bool {
    let Some(constant) = pattern.as_literal() else { return false };
    let pattern = constant.try_as_str().flatten().unwrap_or("");
    pattern.len() <= QUICK_PATTERN_BYTES && pattern.matches('_').count() <= QUICK_LIKE_UNDERSCORES
}

/// Whether a regular expression is a constant of words and anchors. DataFusion makes it `=` or `LIKE`, to skip rows by.
fn is_quick_regex(pattern: &Expr) -> bool {
    let is_simple = |mark: char| mark.is_alphanumeric() || " -_/@^$".contains(mark);
    let pattern = pattern.as_literal().and_then(|constant| constant.try_as_str()?);
    pattern.is_some_and(|pattern| pattern.len() <= QUICK_PATTERN_BYTES && pattern.chars().all(is_simple))
}

/// Replaces an operator that matches a pattern, and whose operands have their final types, with a bounded function.
pub fn bound_operator(expr: Expr) -> Expr {
    use Operator::{RegexIMatch, RegexMatch, RegexNotIMatch, RegexNotMatch};
    let (kind, is_negated, text, pattern) = match &expr {
        // DataFusion refuses any other escape.
        Expr::Like(like) if like.escape_char.is_none_or(|escape| escape == '\\') && !is_quick_like(&like.pattern) => {
            ((Syntax::Like, like.case_insensitive), like.negated, &like.expr, &like.pattern)
        }
        Expr::SimilarTo(like) if like.escape_char.is_none() => {
            ((Syntax::SimilarTo, like.case_insensitive), like.negated, &like.expr, &like.pattern)
        }
        Expr::BinaryExpr(BinaryExpr {
            left,
            op: op @ (RegexMatch | RegexIMatch | RegexNotMatch | RegexNotIMatch),
            right,
        }) if !is_quick_regex(right) => {
            let ignores_case = matches!(op, RegexIMatch | RegexNotIMatch);
            ((Syntax::Regex, ignores_case), matches!(op, RegexNotMatch | RegexNotIMatch), left, right)
        }
        _ => return expr,
    };
    let operator = OPERATORS.into_iter().find(|(_, syntax, ignores_case)| (*syntax, *ignores_case) == kind);
    let Some(operator) = operator else { return expr };
    let call = function_for(operator).call(vec![Expr::clone(text), Expr::clone(pattern)]);
    if is_negated { !call } else { call }
}

impl Matching {
    /// Runs DataFusion's own `LIKE` or `SIMILAR TO`.
    fn evaluate(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let (mut fields, mut columns) = (Vec::new(), Vec::new());
        let [text, pattern] = [&call.args[0], &call.args[1]].map(|argument| -> Arc<dyn PhysicalExpr> {
            match argument {
                ColumnarValue::Scalar(constant) => Arc::new(Literal::new(constant.clone())),
                ColumnarValue::Array(array) => {
                    fields.push(Field::new("", array.data_type().clone(), true));
                    columns.push(array.clone());
                    Arc::new(Column::new("", columns.len() - 1))
                }
            }
        });
        let schema = Arc::new(Schema::new(fields));
        let operator = match self.syntax {
            Syntax::Like => expressions::like(false, self.ignores_case, text, pattern, &schema)?,
            _ => expressions::similar_to(false, self.ignores_case, text, pattern)?,
        };
        let rows = RecordBatchOptions::new().with_row_count(Some(call.number_rows));
        operator.evaluate(&RecordBatch::try_new_with_options(schema, columns, &rows)?)
    }
}

impl ScalarUDFImpl for Matching {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Boolean)
    }

    /// A pattern such as `$1 || '%'` is a constant by now. As an operator, it lets a scan skip rows.
    fn simplify(&self, arguments: Vec<Expr>, _: &SimplifyContext) -> Result<ExprSimplifyResult> {
        Ok(match &arguments[..] {
            [text, pattern] if self.syntax == Syntax::Like && is_quick_like(pattern) => {
                let like = Like::new(false, text.clone().into(), pattern.clone().into(), None, self.ignores_case);
                ExprSimplifyResult::Simplified(Expr::Like(like))
            }
            _ => ExprSimplifyResult::Original(arguments),
        })
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        if self.syntax == Syntax::Regex {
            return match_regex(call, |_| self.ignores_case.then(|| ColumnarValue::Scalar("i".into())));
        }
        let steps = row_steps(&call, &patterns_of(&call, None)?, self.syntax, PatternCost::search_steps)?;
        call_in_slices("matching a pattern", call, &steps, |slice| self.evaluate(slice))
    }
}
