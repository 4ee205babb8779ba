//! Turns DataFusion's errors into one sentence in weirgate's terms.

use std::sync::LazyLock;

use datafusion::common::DataFusionError;
use datafusion::sql::sqlparser::parser::ParserError;
use regex::Regex;
use weirgate_api::{Error, text};

const MAX_MESSAGE_BYTES: usize = 600;
/// Types that are nested deeper than this keep Arrow's names.
const MAX_RENAMED_DEPTH: usize = 4;
const JSON_ADVICE: &str =
    "for part of a JSON column, use json_text(column, 'a.b'), and for a field of a struct, column.field";
const SUBQUERY_ADVICE: &str = "this subquery refers to the outer query in a way that cannot be run; compare with = and use \
                        aggregates alone, or join and pick a row with QUALIFY row_number() OVER (...) = 1";

/// Each pair has a pattern for DataFusion's message about a common mistake, and the message to show instead. The first
/// pattern that matches is used. `$1` is its first group.
const REWORDINGS: &[(&str, &str)] = &[
    (r"^No field named __correlated", SUBQUERY_ADVICE),
    (
        r"^No field named (.*?)\.( Did you mean .*?\?)?(?:\s|$)",
        "there is no column $1.$2 DESCRIBE lists a table's columns, and text goes in single quotes",
    ),
    (r"^Field (.*?) not found in struct", "the struct has no field $1; `weirgate table show` lists its fields"),
    (r"is not Struct|Cannot access field|Operator ->|Operator #>", JSON_ADVICE),
    (
        r"OuterReferenceColumn",
        "a function in FROM cannot use another table's columns; to list an array's items, put unnest(column) after SELECT",
    ),
    (
        r"logical expression (ScalarSubquery|Exists|InSubquery|SetComparison)|[Cc]orrelated|[Ii]nvalid \(non-executable\) plan",
        SUBQUERY_ADVICE,
    ),
    (
        r"representable i64 range|[Tt]imestamp.* out of range|nanosecond.*[Oo]verflow|Overflow converting|represented as nanoseconds",
        "a time is out of range; to_timestamp, date_bin and series reach only from 1677 to 2262, so use to_timestamp_millis for milliseconds, a cast for text, or date_trunc",
    ),
    (r"single SQL statement", "give one statement; `weirgate sql` takes several on its standard input"),
    (
        r"No function matches the given name and argument types '(\w+)\((.*?)\)'\.",
        "$1 cannot take ($2); check its arguments, or cast them",
    ),
    (
        r"call to '(\w+)' function: coercion from (.*?) to the signature",
        "$1 cannot take ($2); check its arguments, or cast them",
    ),
    (
        r"Function '(\w+)' (?:requires|expects) .*?but received \w+ \(DataType: (.*?)\)\.",
        "$1 cannot take $2; cast it, as in CAST(x AS DOUBLE)",
    ),
    (
        r"operation Decimal128\(.*?\) \* Decimal128",
        "a product of decimals would have more than 38 places; round its factors, as in round(x, 8), or cast one to DOUBLE",
    ),
    (
        r"(?:Interval|Duration)\(\w+\) [*/] | [*/] (?:Interval|Duration)\(",
        "an interval cannot be multiplied or divided; work with its seconds, from extract(epoch FROM interval)",
    ),
    (
        r"(?:Cannot coerce arithmetic expression|Cannot infer common \w+ type for .*?operation|Cannot get result type for \w+ operation) (.*?)(?: to valid types|:|$)",
        "there is no operation $1; cast one side",
    ),
    (
        r"Cannot cast string ('.*') to value of U?Int\d+ type",
        "$1 is text that is no integer; TRY_CAST(text AS DOUBLE) takes fractions, and gives null for what is no number",
    ),
    (r"single expression required", "a subquery must begin with SELECT; write IN (SELECT * FROM (VALUES (1), (2)))"),
    (r"COUNT DISTINCT with multiple", "to count pairs, write count(DISTINCT (a, b))"),
    (r"common type to coerce (.*?) and .* in I?LIKE", "LIKE takes text, not $1; cast it, as in x::TEXT"),
    (r"Cannot automatically convert Struct", "a struct is not text; for one of its fields, write column.field"),
    (r"Cannot cast string ('.*') to value of (.*) type", "$1 is not $2; TRY_CAST gives null for such a value"),
    (
        r"Error parsing timestamp from ('.*') using format ('.*'):",
        "$1 does not fit the pattern $2; a pattern is such as '%d/%m/%Y %H:%M:%S'",
    ),
    (r"(?s)regex parse error:.*\nerror: ([^\n]*)", "a regular expression cannot be read: $1"),
    (r"Format error$", "to_char's pattern has a % that it does not know, or that this value has no part for"),
    (
        r"only support Literal types for field at idx",
        "the offset and default of lag, lead and nth_value must be constants; for another default, use coalesce",
    ),
    (
        r"^Schema contains duplicate qualified field name",
        "a table is named twice; give each a name of its own, with AS",
    ),
    (r"Divide by zero", "division by zero; nullif(divisor, 0) gives null instead"),
    (
        r#"must be in GROUP BY or an aggregate function: .*?column "(.*?)" must appear"#,
        "column $1 must be in GROUP BY, or inside an aggregate such as max",
    ),
    (r"^Invalid function ('.*?')\.(?:\s(Did you mean .*))?", "there is no function $1. $2"),
    (
        r"`retract_batch` is not implemented: (\w+)",
        "this form of $1 takes only a frame that starts at UNBOUNDED PRECEDING",
    ),
    (
        r"^Schema contains .*field name (\S+) which would be ambiguous",
        "$1 is both a column and a name given with AS; give another name",
    ),
    (r"Projections require unique expression names", "two columns have the same name; rename one with AS"),
    (r"Unsupported ast node in sqltorel: (\w+)", "this kind of expression ($1) is not supported"),
];

/// Each pair has a pattern, and the text to put in place of every match. Most turn Arrow's name of a type into the name
/// that a table uses. The last two remove DataFusion's prefixes and details.
const REPLACEMENTS: &[(&str, &str)] = &[
    (r"\b(?:U?Int64|Float64|Boolean|Utf8)\(([^()]*)\)", "$1"),
    (r"Timestamp\([^)]*\)", "TIMESTAMP"),
    (r"\bDecimal(?:32|64|128|256)\((\d+), ?(-?\d+)\)", "DECIMAL($1,$2)"),
    (r"\bDecimal(?:32|64|128|256)\b", "DECIMAL"),
    (r"\b(?:Interval|Duration)\([^)]*\)", "INTERVAL"),
    (r"\bTime(?:32|64)\([^)]*\)", "TIME"),
    (r"\b(?:Utf8View|LargeUtf8|Utf8)\b", "TEXT"),
    (r"\bU?Int64(?:Array)?\b", "BIGINT"),
    (r"\bU?Int(?:8|16|32)(?:Array)?\b", "INTEGER"),
    (r"\bFloat(?:16|32|64)\b", "DOUBLE"),
    (r"\bDate(?:32|64)\b", "DATE"),
    (r"\bBoolean\b", "BOOLEAN"),
    (r"\b(?:BinaryView|Binary)\b", "BYTES"),
    (r"\bStruct\((?:[^()]|\(\d+,\d+\))*\)", "STRUCT"),
    (r"\bList\((?:non-null )?(\w+(?:\(\d+,\d+\))?(?:\[\])*)(?:, [^()]*)?\)", "$1[]"),
    (
        r"^(?:(?:Cast|Compute|Parser|Invalid argument|Arrow|Execution|Schema|Internal) error: |Error during planning: |Arithmetic overflow: )+",
        "",
    ),
    // What follows is a dump of a plan, a list of signatures, or one of DataFusion's settings.
    (r"(?s)\n.*|\s\w+ \{ .*|\. [^.]*datafusion\..*", ""),
];

fn compiled(rules: &[(&str, &'static str)]) -> Vec<(Regex, &'static str)> {
    rules.iter().map(|(pattern, text)| (Regex::new(pattern).expect("the patterns are constant"), *text)).collect()
}

/// Rewrites one of DataFusion's messages by [`REWORDINGS`] and then by [`REPLACEMENTS`].
fn reword(message: &str) -> String {
    static COMPILED_REWORDINGS: LazyLock<Vec<(Regex, &str)>> = LazyLock::new(|| compiled(REWORDINGS));
    static COMPILED_REPLACEMENTS: LazyLock<Vec<(Regex, &str)>> = LazyLock::new(|| compiled(REPLACEMENTS));
    let reworded = COMPILED_REWORDINGS.iter().find_map(|(pattern, template)| {
        let mut sentence = String::new();
        pattern.captures(message)?.expand(template, &mut sentence);
        Some(sentence)
    });
    let mut sentence = reworded.unwrap_or_else(|| message.into());
    // Each pass renames the innermost lists and structs.
    for _ in 0..MAX_RENAMED_DEPTH {
        for (pattern, replacement) in COMPILED_REPLACEMENTS.iter() {
            sentence = pattern.replace_all(&sentence, *replacement).into_owned();
        }
    }
    text::cut(&sentence, MAX_MESSAGE_BYTES).trim_end_matches(['.', ' ']).into()
}

/// Wraps one of weirgate's errors so that it can pass through DataFusion. [`explain`] unwraps it again.
pub fn external(error: Error) -> DataFusionError {
    DataFusionError::External(error.into())
}

/// Turns one of DataFusion's errors into the error that the user sees.
pub fn explain(error: DataFusionError) -> Error {
    match error.find_root() {
        DataFusionError::External(cause) if let Some(own) = cause.downcast_ref::<Error>() => own.clone(),
        DataFusionError::SQL(cause, _) if **cause == ParserError::RecursionLimitExceeded => {
            Error::invalid("the query has parentheses, calls or subqueries about 50 deep; take some apart with WITH")
        }
        DataFusionError::SQL(cause, _) => {
            Error::invalid(cause.to_string().replace("sql parser error", "the query cannot be read"))
        }
        DataFusionError::Internal(cause) => Error::invalid(format!(
            "the query cannot be run as it is written ({}); try another form of it",
            reword(cause)
        )),
        root => Error::invalid(reword(&root.message())),
    }
}

#[test]
fn nested_types_are_named_as_in_a_table() {
    let types = [
        "List(non-null Int64, field: 'element')",
        "List(List(Decimal128(12, 2)))",
        r#"List(Struct("a": List(Utf8), "b": Decimal128(5, 1)))"#,
    ];
    assert_eq!(types.map(reword), ["BIGINT[]", "DECIMAL(12,2)[][]", "STRUCT[]"]);
}
