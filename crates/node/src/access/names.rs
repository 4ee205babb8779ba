//! Matches the names of streams and tables against those that a token has its roles on.

use std::str::FromStr;

/// Returns the stream that a group's dead letters go to, unless its settings name another.
pub fn default_dead_letter(stream: &str, group: &str) -> String {
    format!("{stream}.{group}.dead")
}

/// This pattern matches some names of streams or of tables.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Names {
    Exact(String),
    /// This matches every name that begins with the text. A user writes it with a `*` at the end.
    Prefix(String),
}

impl Names {
    pub const ALL: Self = Self::Prefix(String::new());

    pub fn is_all(&self) -> bool {
        *self == Self::ALL
    }

    /// Returns true if the pattern matches this stream.
    ///
    /// An exact name also matches the default streams for its groups' dead letters, which are called `NAME.GROUP.dead`.
    pub fn has_stream(&self, stream: &str) -> bool {
        let source_of_letters = || stream.strip_suffix(".dead")?.rsplit_once('.').map(|(source, _)| source);
        match self {
            Self::Exact(name) => name == stream || source_of_letters() == Some(name),
            Self::Prefix(start) => stream.starts_with(start),
        }
    }

    /// Returns true if the pattern matches this table. Letter case does not matter in a table's name.
    pub fn has_table(&self, table: &str) -> bool {
        match self {
            Self::Exact(name) => name.eq_ignore_ascii_case(table),
            Self::Prefix(start) => table.get(..start.len()).is_some_and(|own| own.eq_ignore_ascii_case(start)),
        }
    }
}

impl FromStr for Names {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let name = text.strip_suffix('*').unwrap_or(text);
        // An empty text stands for every name, as `*` does.
        let is_prefix = text.ends_with('*') || text.is_empty();
        if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte)) {
            return Err(r#"give whole names, or beginnings with * after them, as in "orders*"; "*" is every name"#);
        }
        Ok(if is_prefix { Self::Prefix(name.into()) } else { Self::Exact(name.into()) })
    }
}

#[test]
fn a_name_is_exact_with_its_dead_letters_and_a_star_makes_a_prefix() {
    let streams =
        ["orders", "orders.billing.dead", "ordersecret", "orders.eu", "orders.eu.billing.dead", "orders.dead"];
    let covered = |names: &str| streams.map(|stream| u8::from(names.parse::<Names>().unwrap().has_stream(stream)));
    assert_eq!(covered("orders"), [1, 1, 0, 0, 0, 0]);
    assert_eq!(covered("orders.*"), [0, 1, 0, 1, 1, 1]);
    assert_eq!([covered("orders*"), covered("*"), covered("")], [[1; 6]; 3]);
    assert!("or*ders".parse::<Names>().is_err());
}
