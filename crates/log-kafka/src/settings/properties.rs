//! Parses a Java properties file, and the `sasl.jaas.config` that may be in one. The settings files of librdkafka and
//! kcat have the same format.

const BYTE_ORDER_MARK: char = '\u{feff}';

/// Returns the line number, the name and the value of each setting in `text`. Lines are counted from 1.
pub fn parse(text: &str) -> Vec<(usize, String, String)> {
    let mut entries = Vec::new();
    let mut lines = text.trim_start_matches(BYTE_ORDER_MARK).lines().map(str::trim_start).zip(1..);
    while let Some((line, number)) = lines.next() {
        if line.is_empty() || line.starts_with(['#', '!']) {
            continue;
        }
        // Java's clients do not have these two settings, so they come from a file for kcat. That takes a backslash as
        // an ordinary character.
        let is_literal = line.starts_with("sasl.password") || line.starts_with("sasl.username");
        let mut line = line.to_owned();
        while !is_literal && goes_on_in_next_line(&line) {
            line.pop();
            line += lines.next().map_or("", |(next, _)| next);
        }
        let name_end = line.find(['=', ':', ' ', '\t']).unwrap_or(line.len());
        let (name, rest) = line.split_at(name_end);
        let value = rest.trim_start().strip_prefix(['=', ':']).unwrap_or(rest).trim();
        let value = if is_literal { value.to_owned() } else { unescape(value) };
        entries.push((number, name.into(), value));
    }
    entries
}

/// Returns true if `line` ends in a backslash that is not itself escaped by another.
fn goes_on_in_next_line(line: &str) -> bool {
    let trailing_backslashes = line.len() - line.trim_end_matches('\\').len();
    trailing_backslashes % 2 == 1
}

/// Replaces Java's backslash escapes. Each `\u` escape is one unit of UTF-16, so a character may take two.
fn unescape(text: &str) -> String {
    let mut units = Vec::new();
    let mut characters = text.chars();
    while let Some(mut character) = characters.next() {
        if character == '\\' {
            character = match characters.next() {
                Some('n') => '\n',
                Some('t') => '\t',
                Some('r') => '\r',
                Some('f') => '\x0c',
                Some('u') => {
                    let hex_digits: String = characters.by_ref().take(4).collect();
                    units.extend(u16::from_str_radix(&hex_digits, 16));
                    continue;
                }
                Some(other) => other,
                None => break,
            };
        }
        units.extend_from_slice(character.encode_utf16(&mut [0; 2]));
    }
    String::from_utf16_lossy(&units)
}

/// Parses a `sasl.jaas.config`, which has the form `MODULE required name="value" ...;`.
///
/// Returns the login module, and the name and value of each option. Returns `None` if the text does not have that form.
pub fn jaas(text: &str) -> Option<(String, Vec<(String, String)>)> {
    let words = jaas_words(text)?;
    let [module, _required, option_words @ ..] = words.as_slice() else { return None };
    let (options, []) = option_words.as_chunks::<2>() else { return None };
    Some((module.clone(), options.iter().map(|[name, value]| (name.clone(), value.clone())).collect()))
}

/// Splits a `sasl.jaas.config` into words, and removes their quotes. Returns `None` if a quote is never closed.
fn jaas_words(text: &str) -> Option<Vec<String>> {
    let mut words = Vec::new();
    let mut characters = text.chars().peekable();
    let is_separator = |character: &char| character.is_whitespace() || ['=', ';'].contains(character);
    while let Some(first) = characters.find(|character| !is_separator(character)) {
        let mut word = String::new();
        if first == '"' || first == '\'' {
            loop {
                match characters.next()? {
                    '\\' => word.push(characters.next()?),
                    last if last == first => break,
                    other => word.push(other),
                }
            }
        } else {
            word.push(first);
            while let Some(next) = characters.next_if(|next| !is_separator(next)) {
                word.push(next);
            }
        }
        words.push(word);
    }
    Some(words)
}

#[test]
fn java_s_spellings() {
    let entries = parse("# a\r\n\r\na = 1 \r\nb:x\\\n   y\\u00e9\\\\\nc\n");
    assert_eq!(
        entries,
        [(3, "a", "1"), (4, "b", "xyé\\"), (6, "c", "")].map(|(line, name, value)| (line, name.into(), value.into()))
    );
    assert_eq!(parse("sasl.password=a\\n\\\nb=c")[0].2, "a\\n\\");
    let options = [("username", "me"), ("password", r#"a "b";="#)].map(|(name, value)| (name.into(), value.into()));
    assert_eq!(
        jaas(r#"a.Module required username='me' password = "a \"b\";=";"#),
        Some(("a.Module".into(), options.into()))
    );
    assert_eq!(jaas(r#"a.Module required password="open"#), None);
}

#[test]
fn a_character_may_be_written_as_two_escapes() {
    assert_eq!(unescape(r"\u00e9\uD83D\uDE00\f😀"), "é😀\x0c😀");
}
