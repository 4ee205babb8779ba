//! Estimates, from a pattern alone, how much work it can take to compile it and to search a text with it. Work is
//! counted in the *ops* of `slices`.

use std::sync::LazyLock;

use datafusion::common::{Result, exec_err};
use regex::Regex;
use regex_syntax::hir::{Class, Hir, HirKind, Look};
use weirgate_api::text;

const MAX_PATTERN_BYTES: usize = 16 << 10;
/// The most character classes that a pattern may have if it ignores letter case. Finding the other case of one class
/// takes up to ten milliseconds.
const MAX_CASELESS_CLASSES: usize = 64;
/// A search can take this many ops for each part of a pattern, at each byte of a text.
const SEARCH_OPS: usize = 2;
/// Starting a search, and handling its match, takes this many ops.
const MATCH_OPS: usize = 50;
/// Compiling takes this many ops for each byte or range of characters in a pattern.
const COMPILE_OPS: usize = 300;
/// Compiling takes this many more ops, whatever the pattern's size.
const BASE_COMPILE_OPS: usize = 10_000;
/// Compiling takes about a byte of memory for each op, up to this much. Then the regex library gives up at its own
/// limit.
const MAX_COMPILE_BYTES: usize = 48 << 20;
/// Each byte of a `LIKE` pattern counts as this many ranges, because `ILIKE` compiles a letter to a class of several
/// bytes.
const RANGES_PER_LIKE_BYTE: usize = 16;

/// The language that a pattern is written in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Syntax {
    Like,
    SimilarTo,
    Regex,
}

/// The most work that compiling one pattern, and searching with it, can take.
#[derive(Clone, Copy)]
pub struct PatternCost {
    pub compile_ops: usize,
    ops_per_byte: usize,
    /// No match has more bytes than this.
    longest_match: usize,
    /// True if a match can start only at the start of the text.
    is_anchored: bool,
}

/// Adds up a measure over a regular expression, with its repetitions written out. `own` returns the measure of one
/// node, or `None` to use the sum over the node's parts.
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

/// Returns how many positions of a node a search can be at simultaneously, if the node is a word or a choice of words.
fn search_parts(kind: &HirKind) -> Option<usize> {
    let length = |kind: &HirKind| if let HirKind::Literal(word) = kind { Some(word.0.len()) } else { None };
    match kind {
        // A choice of words becomes a tree of their letters.
        HirKind::Alternation(words) => words.iter().try_fold(0, |most, word| Some(length(word.kind())?.max(most))),
        other => length(other),
    }
}

/// Returns how many bytes or ranges of characters a node compiles to, if it is a word or a class.
fn compiled_ranges(kind: &HirKind) -> Option<usize> {
    match kind {
        HirKind::Literal(word) => Some(word.0.len()),
        HirKind::Class(Class::Unicode(class)) => Some(class.ranges().len()),
        _ => None,
    }
}

/// Fails if a pattern that ignores letter case has too many classes.
fn check_classes(regex: &str) -> Result<()> {
    static IGNORING_CASE: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\(\?[a-zA-Z]*i").expect("it is constant"));
    let classes: usize = ["[", r"\p", r"\P"].iter().map(|start| regex.matches(start).count()).sum();
    if classes > MAX_CASELESS_CLASSES && IGNORING_CASE.is_match(regex) {
        return exec_err!(
            "a pattern that ignores letter case may have {MAX_CASELESS_CLASSES} classes; use lower(text)"
        );
    }
    Ok(())
}

impl PatternCost {
    /// Measures a pattern. Fails if it is too large to be measured.
    pub fn of(pattern: &str, syntax: Syntax) -> Result<Self> {
        if pattern.len() > MAX_PATTERN_BYTES {
            let limit = text::size(MAX_PATTERN_BYTES as u64);
            return exec_err!("a pattern may have {limit}; to find a longer text as it is, use contains or strpos");
        }
        let regex = match syntax {
            Syntax::Like => return Ok(Self::new(pattern.len(), pattern.len() * RANGES_PER_LIKE_BYTE)),
            Syntax::SimilarTo => pattern.replace('%', ".*"),
            Syntax::Regex => pattern.into(),
        };
        check_classes(&regex)?;
        // A pattern that cannot be parsed costs nothing here, and is refused when it is compiled.
        let regex = regex_syntax::parse(&regex).unwrap_or_else(|_| Hir::empty());
        Ok(Self {
            longest_match: regex.properties().maximum_len().unwrap_or(usize::MAX),
            is_anchored: syntax == Syntax::Regex && regex.properties().look_set_prefix().contains(Look::Start),
            ..Self::new(total(&regex, &search_parts), total(&regex, &compiled_ranges))
        })
    }

    /// Returns the cost of a pattern whose matches can start anywhere, and be of any length.
    fn new(search_parts: usize, compiled_ranges: usize) -> Self {
        Self {
            compile_ops: compiled_ranges.saturating_mul(COMPILE_OPS).saturating_add(BASE_COMPILE_OPS),
            ops_per_byte: search_parts.saturating_mul(SEARCH_OPS),
            longest_match: usize::MAX,
            is_anchored: false,
        }
    }

    pub fn compile_bytes(&self) -> usize {
        self.compile_ops.min(MAX_COMPILE_BYTES)
    }

    /// Returns the most ops that it takes to find the first match in a text.
    pub fn search_ops(&self, text_bytes: usize) -> usize {
        let bytes_read = if self.is_anchored { text_bytes.min(self.longest_match) } else { text_bytes };
        bytes_read.saturating_mul(self.ops_per_byte)
    }

    /// Returns the most ops that it takes to find all matches in a text. There can be a match at each byte, and its
    /// search can read on for the length of the longest match, to rule that one out.
    pub fn find_all_ops(&self, text_bytes: usize) -> usize {
        let bytes_per_match = self.longest_match.min(text_bytes / 2);
        let ops_per_match = bytes_per_match.saturating_mul(self.ops_per_byte).saturating_add(MATCH_OPS);
        text_bytes.saturating_mul(ops_per_match).saturating_add(self.search_ops(text_bytes))
    }
}

#[test]
fn finding_all_matches_is_quadratic_only_if_a_match_can_be_of_any_length() {
    let ops = |regex, text_bytes| PatternCost::of(regex, Syntax::Regex).unwrap().find_all_ops(text_bytes);
    for regex in ["a", r"\s", "[,;]", "one|two"] {
        assert_eq!(ops(regex, 1_000_000), 1000 * ops(regex, 1000));
        assert!(ops(regex, 1_000_000) < super::slices::MAX_ROW_OPS, "{regex}");
    }
    assert!(ops(".*[^A-Z]|[A-Z]", 200_000) > super::slices::MAX_ROW_OPS);
}

#[test]
fn a_pattern_costs_what_it_can_match_at_once() {
    let ops = |regex| PatternCost::of(regex, Syntax::Regex).unwrap().search_ops(1000) / SEARCH_OPS;
    assert_eq!(["abc", "(?:ab){50}", "one|two|seven", "^a{5}"].map(ops), [3000, 100_000, 5000, 35]);
    assert!(PatternCost::of(&format!("(?i){}", r"\p{Any}".repeat(100)), Syntax::Regex).is_err());
}
