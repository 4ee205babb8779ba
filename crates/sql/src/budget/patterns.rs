//! Bounds the time that `LIKE`, `SIMILAR TO` and regular expressions take.
//!
//! One search can take as many steps as the size of its pattern times the length of its text. Finding all matches can
//! take that once for each match, which is rare and cannot be told in advance, so that is tried where it can be stopped.

use std::sync::Arc;
use std::time::{Duration, Instant};

use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::{Result, exec_err};
use datafusion::logical_expr::simplify::{ExprSimplifyResult, SimplifyContext};
use datafusion::logical_expr::{
    BinaryExpr, ColumnarValue, Expr, Like, Operator, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    Volatility,
};
use datafusion::physical_expr::expressions::{self, Column, Literal};
use datafusion::physical_plan::PhysicalExpr;
use regex::Regex;
use regex_syntax::hir::{Hir, HirKind};
use rustix::time::{ClockId, clock_gettime};
use weirgate_api::text;

use super::account::check;
use super::sizes::{text_lengths, texts};
use super::slices::{ROW_STEPS, SLICE_STEPS, call_in_slices, too_slow};
use crate::wrapping::{Wrapper, wrap};

const PATTERN_BYTES: usize = 16 << 10;
/// One part of a pattern can take so many steps for each byte of a text.
const STEPS_FOR_A_PART: usize = 2;
/// Compiling takes up to so many steps for a regular expression, and for a byte of a pattern of `LIKE`.
const REGEX_COMPILE_STEPS: usize = SLICE_STEPS / 64;
const LIKE_COMPILE_STEPS: usize = 5000;
/// A constant pattern of `LIKE` within these limits takes about as long as reading the text.
const QUICK_LIKE_BYTES: usize = 256;
const QUICK_LIKE_UNDERSCORES: usize = 8;
/// Finding all matches in one slice may take the processor this long.
const TRIAL_TIME: Duration = Duration::from_secs(1);
/// These are the functions that take a regular expression second, each with the place of its flags.
const FUNCTIONS: [(&str, usize); 5] =
    [("regexp_like", 2), ("regexp_match", 2), ("regexp_replace", 3), ("regexp_count", 3), ("regexp_instr", 4)];

/// Counts the characters and classes of a regular expression, with its repetitions written out.
fn parts_of(regex: &Hir) -> usize {
    let own = match regex.kind() {
        HirKind::Literal(literal) => literal.0.len(),
        HirKind::Repetition(repeated) => {
            let copies = repeated.max.unwrap_or(repeated.min).max(1);
            return parts_of(&repeated.sub).saturating_mul(copies as usize);
        }
        _ => 1,
    };
    regex.kind().subs().iter().map(parts_of).fold(own, usize::saturating_add)
}

/// Gives each row's pattern, with its flags inside it, or only one if those are constants.
fn patterns_of(call: &ScalarFunctionArgs, flags_at: Option<usize>) -> Result<Vec<String>> {
    let flags = flags_at.and_then(|at| call.args.get(at));
    let varies = [Some(&call.args[1]), flags].iter().any(|argument| matches!(argument, Some(ColumnarValue::Array(_))));
    let rows = if varies { call.number_rows } else { 1 };
    let patterns = texts(&call.args[1], rows)?;
    if patterns.iter().flatten().any(|pattern| pattern.len() > PATTERN_BYTES) {
        let limit = text::size(PATTERN_BYTES as u64);
        return exec_err!("a pattern may have {limit}; to find a longer text as it is, use contains or strpos");
    }
    let flags = flags.map(|flags| texts(flags, rows)).transpose()?;
    let with_flags = |(row, pattern): (usize, Option<&str>)| {
        let mut letters = flags.as_ref().map_or(String::new(), |flags| flags.value(row).replace('g', ""));
        if !letters.is_empty() {
            letters = format!("(?{letters})");
        }
        letters + pattern.unwrap_or("")
    };
    Ok(patterns.iter().enumerate().map(with_flags).collect())
}

/// The language of a pattern.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Syntax {
    Like,
    SimilarTo,
    Regex,
}

impl Syntax {
    fn parts_of(self, pattern: &str) -> usize {
        let parts_as_regex = |regex: &str| regex_syntax::parse(regex).map_or(1, |regex| parts_of(&regex));
        match self {
            Self::Like => pattern.len(),
            Self::SimilarTo => parts_as_regex(&pattern.replace('%', ".*")),
            // One that cannot be read is refused by the function itself.
            Self::Regex => parts_as_regex(pattern),
        }
    }

    /// Gives the most steps that one search of each row takes.
    fn row_steps(self, call: &ScalarFunctionArgs, patterns: &[String]) -> Result<Vec<usize>> {
        let mut costs = Vec::with_capacity(patterns.len());
        for same in patterns.chunk_by(PartialEq::eq) {
            check(0)?;
            let steps_a_byte = self.parts_of(&same[0]).saturating_mul(STEPS_FOR_A_PART);
            let compile_steps =
                if self == Self::Like { same[0].len() * LIKE_COMPILE_STEPS } else { REGEX_COMPILE_STEPS };
            costs.push((steps_a_byte, if patterns.len() > 1 { compile_steps } else { 0 }));
            costs.extend(std::iter::repeat_n((steps_a_byte, 0), same.len() - 1));
        }
        let lengths = text_lengths(&call.args[0], call.number_rows)?;
        let steps = |(length, (steps_a_byte, compile_steps)): (usize, &(usize, usize))| {
            length.saturating_mul(*steps_a_byte).saturating_add(*compile_steps)
        };
        Ok(lengths.into_iter().zip(costs.iter().cycle()).map(steps).collect())
    }
}

fn processor_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// Fails if finding all matches in a slice takes too long. It has a checkpoint at each match.
fn try_finding_all(name: &str, call: &ScalarFunctionArgs, patterns: &[String]) -> Result<()> {
    let (start, processor_time_before) = (Instant::now(), processor_time());
    let mut regexes = patterns.iter().map(|pattern| Regex::new(pattern).ok());
    let mut regex = None;
    for text in &texts(&call.args[0], call.number_rows)? {
        regex = regexes.next().unwrap_or(regex);
        let (Some(regex), Some(text)) = (&regex, text) else { continue };
        for _ in regex.find_iter(text) {
            check(0)?;
            if start.elapsed() > TRIAL_TIME && processor_time() - processor_time_before > TRIAL_TIME {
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
    /// Whether a slice could take too long if the rest of its text were searched again after each match.
    fn needs_trial(&self, name: &str, slice: &ScalarFunctionArgs, patterns: &[String]) -> Result<bool> {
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
        let searches = Syntax::Regex.row_steps(slice, patterns)?;
        let lengths = text_lengths(&slice.args[0], slice.number_rows)?;
        let most_steps = searches.into_iter().zip(lengths).map(|(steps, length)| steps.saturating_mul(length / 2));
        Ok(most_steps.fold(0, usize::saturating_add) > ROW_STEPS)
    }
}

impl Wrapper for BoundedRegex {
    fn call(&self, function: &ScalarUDF, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let row_steps = Syntax::Regex.row_steps(&call, &patterns_of(&call, Some(self.flags_at))?)?;
        call_in_slices(function.name(), call, &row_steps, |slice| {
            let patterns = patterns_of(&slice, Some(self.flags_at))?;
            if !self.needs_trial(function.name(), &slice, &patterns)? {
                return function.invoke_with_args(slice);
            }
            tokio::task::block_in_place(|| {
                try_finding_all(function.name(), &slice, &patterns)?;
                function.invoke_with_args(slice)
            })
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
    pattern.len() <= QUICK_LIKE_BYTES && pattern.matches('_').count() <= QUICK_LIKE_UNDERSCORES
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
        }) => {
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
    /// Runs DataFusion's own operator.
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
        let operator = match (self.syntax, self.ignores_case) {
            (Syntax::Like, ignores_case) => expressions::like(false, ignores_case, text, pattern, &schema)?,
            (Syntax::SimilarTo, ignores_case) => expressions::similar_to(false, ignores_case, text, pattern)?,
            (Syntax::Regex, false) => expressions::binary(text, Operator::RegexMatch, pattern, &schema)?,
            (Syntax::Regex, true) => expressions::binary(text, Operator::RegexIMatch, pattern, &schema)?,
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
        let row_steps = self.syntax.row_steps(&call, &patterns_of(&call, None)?)?;
        call_in_slices("matching a pattern", call, &row_steps, |slice| self.evaluate(slice))
    }
}
