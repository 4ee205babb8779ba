//! Tells from a pattern alone how many steps it can take to compile, and to search a text with.

use std::sync::LazyLock;

use datafusion::common::{Result, exec_err};
use regex::Regex;
use regex_syntax::hir::{Class, Hir, HirKind, Look};
use weirgate_api::text;

const PATTERN_BYTES: usize = 16 << 10;
/// Finding the other letter case of a class takes up to ten milliseconds.
const CLASSES_IN_ANY_CASE: usize = 64;
/// A search can take so many steps for each part of a pattern, at each byte of a text.
const SEARCH_STEPS: usize = 2;
/// Starting a search, and handling its match, takes so many steps.
const MATCH_STEPS: usize = 50;
/// Compiling takes so many steps for each byte or range of characters in a pattern, and for one of any size.
const COMPILE_STEPS: usize = 300;
const LEAST_COMPILE_STEPS: usize = 10_000;
/// Compiling takes about a byte for each step, until the regex library gives up at its own limit.
const MOST_COMPILE_BYTES: usize = 48 << 20;
/// A letter of `ILIKE` is a class of several bytes.
const RANGES_FOR_A_BYTE_OF_LIKE: usize = 16;

/// This is the language of a pattern.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Syntax {
    Like,
    SimilarTo,
    Regex,
}

/// This is the most that one pattern can cost.
#[derive(Clone, Copy)]
pub struct PatternCost {
    pub compile_steps: usize,
    steps_a_byte: usize,
    /// No match has more bytes than this.
    longest_match: usize,
    /// Whether a match can start only where the text does.
    is_anchored: bool,
}

/// Adds up `own` over a regular expression, with its repetitions written out. `own` gives `None` to have the parts added.
fn total(regex: &Hir, own: &impl Fn(&HirKind) -> Option<usize>) -> usize {
    let of_parts = || regex.kind().subs().iter().map(|part| total(part, own)).fold(1, usize::saturating_add);
    match regex.kind() {
        HirKind::Repetition(repeated) => {
            let copies = repeated.max.unwrap_or(repeated.min).max(1);
            total(&repeated.sub, own).saturating_mul(copies as usize)
        }
        kind => own(kind).unwrap_or_else(of_parts),
    }
}

/// Gives how many places of a pattern a search can be at, at once.
fn search_parts(kind: &HirKind) -> Option<usize> {
    let length = |kind: &HirKind| if let HirKind::Literal(word) = kind { Some(word.0.len()) } else { None };
    match kind {
        // A choice of words becomes a tree of their letters.
        HirKind::Alternation(words) => words.iter().try_fold(0, |most, word| Some(length(word.kind())?.max(most))),
        other => length(other),
    }
}

fn compiled_ranges(kind: &HirKind) -> Option<usize> {
    match kind {
        HirKind::Literal(word) => Some(word.0.len()),
        HirKind::Class(Class::Unicode(class)) => Some(class.ranges().len()),
        _ => None,
    }
}

fn check_classes(regex: &str) -> Result<()> {
    static IGNORING_CASE: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\(\?[a-zA-Z]*i").expect("it is constant"));
    let classes: usize = ["[", r"\p", r"\P"].iter().map(|start| regex.matches(start).count()).sum();
    if classes > CLASSES_IN_ANY_CASE && IGNORING_CASE.is_match(regex) {
        return exec_err!("a pattern that ignores letter case may have {CLASSES_IN_ANY_CASE} classes; use lower(text)");
    }
    Ok(())
}

impl PatternCost {
    /// Fails if the pattern is too large to be measured.
    pub fn of(pattern: &str, syntax: Syntax) -> Result<Self> {
        if pattern.len() > PATTERN_BYTES {
            let limit = text::size(PATTERN_BYTES as u64);
            return exec_err!("a pattern may have {limit}; to find a longer text as it is, use contains or strpos");
        }
        let regex = match syntax {
            Syntax::Like => return Ok(Self::new(pattern.len(), pattern.len() * RANGES_FOR_A_BYTE_OF_LIKE)),
            Syntax::SimilarTo => pattern.replace('%', ".*"),
            Syntax::Regex => pattern.into(),
        };
        check_classes(&regex)?;
        // One that cannot be read is refused when it is compiled.
        let regex = regex_syntax::parse(&regex).unwrap_or_else(|_| Hir::empty());
        Ok(Self {
            longest_match: regex.properties().maximum_len().unwrap_or(usize::MAX),
            is_anchored: syntax == Syntax::Regex && regex.properties().look_set_prefix().contains(Look::Start),
            ..Self::new(total(&regex, &search_parts), total(&regex, &compiled_ranges))
        })
    }

    /// Gives the cost of a pattern whose matches can start anywhere, and be of any length.
    fn new(search_parts: usize, compiled_ranges: usize) -> Self {
        Self {
            compile_steps: compiled_ranges.saturating_mul(COMPILE_STEPS).saturating_add(LEAST_COMPILE_STEPS),
            steps_a_byte: search_parts.saturating_mul(SEARCH_STEPS),
            longest_match: usize::MAX,
            is_anchored: false,
        }
    }

    pub fn compile_bytes(&self) -> usize {
        self.compile_steps.min(MOST_COMPILE_BYTES)
    }

    /// Gives the most steps that it takes to find the first match in a text.
    pub fn search_steps(&self, text_bytes: usize) -> usize {
        let bytes_read = if self.is_anchored { text_bytes.min(self.longest_match) } else { text_bytes };
        bytes_read.saturating_mul(self.steps_a_byte)
    }

    /// Gives the most steps that it takes to find all matches in a text. There can be a match at each byte, and its
    /// search can read on for the length of the longest match, to rule that one out.
    pub fn find_all_steps(&self, text_bytes: usize) -> usize {
        let bytes_a_match = self.longest_match.min(text_bytes / 2);
        let steps_a_match = bytes_a_match.saturating_mul(self.steps_a_byte).saturating_add(MATCH_STEPS);
        text_bytes.saturating_mul(steps_a_match).saturating_add(self.search_steps(text_bytes))
    }
}

#[test]
fn finding_all_matches_is_quadratic_only_if_a_match_can_be_of_any_length() {
    let steps = |regex, text_bytes| PatternCost::of(regex, Syntax::Regex).unwrap().find_all_steps(text_bytes);
    for regex in ["a", r"\s", "[,;]", "one|two"] {
        assert_eq!(steps(regex, 1_000_000), 1000 * steps(regex, 1000));
        assert!(steps(regex, 1_000_000) < super::slices::ROW_STEPS, "{regex}");
    }
    assert!(steps(".*[^A-Z]|[A-Z]", 200_000) > super::slices::ROW_STEPS);
}

#[test]
fn a_pattern_costs_what_it_can_match_at_once() {
    let steps = |regex| PatternCost::of(regex, Syntax::Regex).unwrap().search_steps(1000) / SEARCH_STEPS;
    assert_eq!(["abc", "(?:ab){50}", "one|two|seven", "^a{5}"].map(steps), [3000, 100_000, 5000, 35]);
    assert!(PatternCost::of(&format!("(?i){}", r"\p{Any}".repeat(100)), Syntax::Regex).is_err());
}
