//! Reads a Java properties file, which librdkafka's and kcat's files also are.

/// Each line's number, name and value.
pub fn parse(text: &str) -> Vec<(usize, String, String)> {
    let (mut entries, mut lines) =
        (Vec::new(), text.trim_start_matches('\u{feff}').lines().map(str::trim_start).zip(1..));
    while let Some((line, number)) = lines.next() {
        if line.is_empty() || line.starts_with(['#', '!']) {
            continue;
        }
        // Java has no such settings, and kcat takes a backslash as it is.
        let (is_literal, mut line) =
            (line.starts_with("sasl.password") || line.starts_with("sasl.username"), line.to_owned());
        while !is_literal && (line.len() - line.trim_end_matches('\\').len()) % 2 == 1 {
            line.pop();
            line += lines.next().map_or("", |(next, _)| next);
        }
        let (name, rest) = line.split_at(line.find(['=', ':', ' ', '\t']).unwrap_or(line.len()));
        let value = rest.trim_start().strip_prefix(['=', ':']).unwrap_or(rest).trim();
        entries.push((number, name.into(), if is_literal { value.into() } else { unescape(value) }));
    }
    entries
}

fn unescape(text: &str) -> String {
    let (mut plain, mut characters) = (String::new(), text.chars());
    while let Some(character) = characters.next() {
        plain.extend(match (character == '\\').then(|| characters.next()) {
            None => Some(character),
            Some(Some('n')) => Some('\n'),
            Some(Some('t')) => Some('\t'),
            Some(Some('r')) => Some('\r'),
            Some(Some('u')) => {
                u32::from_str_radix(&characters.by_ref().take(4).collect::<String>(), 16).ok().and_then(char::from_u32)
            }
            Some(other) => other,
        });
    }
    plain
}

/// The login module of a `sasl.jaas.config`, and its options.
pub fn jaas(text: &str) -> Option<(String, Vec<(String, String)>)> {
    let (mut words, mut characters) = (Vec::new(), text.chars().peekable());
    let is_between = |character: &char| character.is_whitespace() || ['=', ';'].contains(character);
    while let Some(first) = characters.find(|character| !is_between(character)) {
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
            word.extend(
                std::iter::once(first).chain(std::iter::from_fn(|| characters.next_if(|next| !is_between(next)))),
            );
        }
        words.push(word);
    }
    let (options, []) = words.get(2..)?.as_chunks::<2>() else { return None };
    Some((words[0].clone(), options.iter().map(|[name, value]| (name.clone(), value.clone())).collect()))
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
