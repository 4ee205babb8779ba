//! Tests the crate through its public API, with inputs as people and their programs write them.

use std::io::Read;

use crate::*;

/// A tidy CSV file. The tests write the same data in many other forms.
const CLEAN: &str = "name,city,note\nZoë,Köln,\"a, \"\"b\"\"\"\nAl,€ town,007\n";
/// The key and the value of each record in [`CLEAN`], when `name` is the key field.
const CLEAN_RECORDS: [(&str, &str); 2] = [
    ("Zoë", r#"{"name":"Zoë","city":"Köln","note":"a, \"b\""}"#),
    ("Al", r#"{"name":"Al","city":"€ town","note":"007"}"#),
];

/// Returns options with these comma-separated key fields.
fn keyed(fields: &str) -> Options {
    Options { key_fields: fields.split_terminator(',').map(Into::into).collect(), ..Options::default() }
}

fn formatted(format: Format) -> Options {
    Options { format: Some(format), ..Options::default() }
}

/// A reader that returns one byte at a time, as a slow pipe might.
struct Trickle<'a>(&'a [u8]);

impl Read for Trickle<'_> {
    fn read(&mut self, out: &mut [u8]) -> std::io::Result<usize> {
        self.0.read(&mut out[..1])
    }
}

/// Returns each record's key and value, with `-` for a null, or else the text of the first error.
fn read(input: impl Read, options: Options) -> Result<Vec<(String, String)>, String> {
    let text = |bytes: Option<bytes::Bytes>| bytes.map_or("-".into(), |bytes| String::from_utf8_lossy(&bytes).into());
    let records = Records::new(input, options).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    Ok(records
        .map_err(|error| error.to_string())?
        .into_iter()
        .map(|(_, record)| (text(record.key), text(record.value)))
        .collect())
}

fn values(input: &str, options: Options) -> Vec<String> {
    read(input.as_bytes(), options).unwrap().into_iter().map(|(_, value)| value).collect()
}

fn keys(input: &str, fields: &str) -> Vec<String> {
    read(input.as_bytes(), keyed(fields)).unwrap().into_iter().map(|(key, _)| key).collect()
}

fn utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(to_bytes).collect()
}

/// Reads the whole input, and returns its notes as one string.
fn notes(input: &str, options: Options) -> String {
    let mut records = Records::new(input.as_bytes(), options).unwrap();
    for item in records.by_ref() {
        item.unwrap();
    }
    records.take_notes().join("; ")
}

fn csv() -> Options {
    formatted(Format::Csv)
}

/// Returns the data of [`CLEAN`] as various programs would save it, each form with a name for failure messages.
fn spreadsheet_forms() -> Vec<(&'static str, Vec<u8>)> {
    let semicolons = "name;city;note\nZoë;Köln;\"a, \"\"b\"\"\"\nAl;€ town;007\n";
    vec![
        ("clean", CLEAN.into()),
        ("no last newline", CLEAN.trim_end().into()),
        ("semicolons", semicolons.into()),
        ("tabs", semicolons.replace(';', "\t").into()),
        ("stated delimiter", format!("sep=;\n{semicolons}").into()),
        ("byte-order mark", format!("\u{feff}{CLEAN}").into()),
        ("UTF-16LE", utf16(&format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")), u16::to_le_bytes)),
        ("UTF-16BE", utf16(&format!("\u{feff}{CLEAN}"), u16::to_be_bytes)),
        ("a space after every comma", "name, city, note\nZoë, Köln,\"a, \"\"b\"\"\"\nAl, € town, 007\n".into()),
        ("comments", format!("# people, by city, in May\n# second line\n{CLEAN}").into()),
        ("CRLF", CLEAN.replace('\n', "\r\n").into()),
        ("empty rows", format!("\n{}", CLEAN.replace('\n', "\n,,\n\n")).into()),
        ("title", format!("People, by city\nMay\n\n{CLEAN}").into()),
        ("padded title", format!("People;;\n;;\n{semicolons}").into()),
        ("empty last column", CLEAN.replace('\n', ",\n").into()),
        ("spaces in the header", CLEAN.replacen(",city,", " , city,", 1).into()),
    ]
}

#[test]
fn spreadsheet_forms_give_the_clean_records() {
    let expected = CLEAN_RECORDS.map(|(key, value)| (key.to_owned(), value.to_owned())).to_vec();
    for (name, bytes) in spreadsheet_forms() {
        assert_eq!(read(&*bytes, keyed("NAME")).as_ref(), Ok(&expected), "{name}");
        assert_eq!(read(Trickle(&bytes), keyed("name")).as_ref(), Ok(&expected), "{name}, slowly");
        let unkeyed = read(&*bytes, formatted(Format::Csv)).unwrap();
        assert!(
            unkeyed.iter().map(|(_, value)| value).eq(expected.iter().map(|(_, value)| value)),
            "{name}: {unkeyed:?}"
        );
    }
    assert_eq!(read(CLEAN.replace('\n', "\r").as_bytes(), keyed("name")), Ok(expected));
}

#[test]
fn json_forms_give_the_clean_records() {
    let expected = CLEAN_RECORDS.map(|(key, value)| (key.to_owned(), value.to_owned())).to_vec();
    let [one, two] = CLEAN_RECORDS.map(|(_, value)| value);
    let pretty = |value: &str| value.replace(r#"",""#, "\",\n  \"").replace(r#"":""#, r#"": ""#).replace('}', "\n}");
    for bytes in [
        format!("{one}\n{two}").into_bytes(),
        format!("\u{feff}\r\n{one}\r\n\r\n  {two} \r\n").into(),
        format!("[{one},{two}]\n").into(),
        format!("[\n{},\n{}\n]", pretty(one), pretty(two)).into(),
        format!("{}\n{}", pretty(one), pretty(two)).into(),
        utf16(&format!("\u{feff}[{one}, {two}]"), u16::to_le_bytes),
    ] {
        assert_eq!(read(&*bytes, keyed("Name")).as_ref(), Ok(&expected), "{}", String::from_utf8_lossy(&bytes));
        assert_eq!(read(Trickle(&bytes), keyed("Name")).as_ref(), Ok(&expected));
    }
}

#[test]
fn an_encoding_is_never_guessed() {
    let named = |label: &str| Options { encoding: Some(label.into()), ..csv() };
    let text = "id,город\n1,Москва\n";
    let expected = Ok(vec![("-".into(), r#"{"id":"1","город":"Москва"}"#.into())]);
    let cyrillic = encoding_rs::WINDOWS_1251.encode(text).0.into_owned();
    for (bytes, label) in [(cyrillic, "windows-1251"), (utf16(text, u16::to_le_bytes), "utf-16le")] {
        let error = read(&*bytes, csv()).unwrap_err();
        assert!(error.contains("--encoding"), "{error}");
        assert_eq!(read(&*bytes, named(label)), expected);
        assert_eq!(read(Trickle(&bytes), named(label)), expected);
    }
    assert_eq!(read(format!("\u{feff}{text}").as_bytes(), named("windows-1251")), expected);
}

#[test]
fn no_quote_is_dropped_silently() {
    let quoted = |quote| Options { quote: Some(quote), ..csv() };
    let tabs = "id\ttitle\n1\t\"Open\n2\tPlain\n3\tSingle 12\"\n";
    let error = read(tabs.as_bytes(), csv()).unwrap_err();
    assert!(error.starts_with("line 2: ") && error.contains("--quote none"), "{error}");
    assert_eq!(values(tabs, quoted(Quote::None))[0], r#"{"id":"1","title":"\"Open"}"#);
    assert_eq!([Quote::None, Quote::Double].map(|quote| values(tabs, quoted(quote)).len()), [3, 1]);
    assert!(notes(&tabs.replace('\t', ","), csv()).contains("quotes join line 2"));
    assert!(notes("id\ttitle\n1\t\"Heroes\"\n", csv()).contains("--quote none keeps them"));
    assert_eq!(values("a,b\n\"Open\" now,12\"\n", csv()), [r#"{"a":"\"Open\" now","b":"12\""}"#]);
    let error = read(&b"a,b\n1,\"Open\n2,12\" wide\n"[..], csv()).unwrap_err();
    assert!(error.starts_with("line 2: a quote that opens here is never closed"), "{error}");
}

#[test]
fn a_header_may_lack_its_first_name_and_is_told_from_a_comment() {
    let labelled = [r#"{"column_1":"north","units":"1"}"#, r#"{"column_1":"south","units":"2"}"#];
    assert_eq!(values(",units\nnorth,1\nsouth,2\n", csv()), labelled);
    for comment in ["# made by export, v2", "#made,today", "// a, b"] {
        assert_eq!(values(&format!("{comment}\nid,name\n1,Al\n"), csv()), [r#"{"id":"1","name":"Al"}"#], "{comment}");
    }
    assert_eq!(values("# names\nname\nAl\n", csv()), [r#"{"name":"Al"}"#]);
    assert_eq!(values("#,name\n1,Al\n", csv()), [r##"{"#":"1","name":"Al"}"##]);
    assert_eq!(notes("#id,name\n1,Al\n", csv()), "line 1 is taken as the header, though it could be a comment");
}

#[test]
fn spaces_after_commas_are_trimmed_and_line_ends_in_cells_are_kept() {
    assert_eq!(values("id, name\n1, Ann Lee\n", csv()), [r#"{"id":"1","name":"Ann Lee"}"#]);
    assert_eq!(values("id,name\n1,Ann\n2, Bo\n", csv())[1], r#"{"id":"2","name":" Bo"}"#);
    assert_eq!(values("id,note\r\n1,\"a\r\nb\nc\"\r\n", csv()), [r#"{"id":"1","note":"a\r\nb\nc"}"#]);
}

#[test]
fn json_as_python_and_javascript_write_it_gives_records() {
    assert_eq!(
        values("{\"a\":NaN}\n{\"a\":-Infinity}\n", Options::default()),
        [r#"{"a":"NaN"}"#, r#"{"a":"-Infinity"}"#]
    );
    assert_eq!(values("[\n{\n\"a\": NaN\n}\n]", Options::default()), [r#"{"a":"NaN"}"#]);
    assert_eq!(keys(r#"{"a":"cut \ud83d"}"#, "a"), ["cut \u{fffd}"]);
}

#[test]
fn a_total_row_is_named_and_can_be_left_out() {
    let with = |total_row| Options { total_row: Some(total_row), ..csv() };
    let rows = "item,city,price\npen,Oslo,1200.50\nink,Rome,2159.24\n";
    for total in
        ["Total,,3359.74", ",,3359.74", "Összesen,,\"3,359.74\"", "TOTAL:,all,3360", "Total (2 items),all,3359.74"]
    {
        let input = format!("{rows}{total}\n");
        let error = read(input.as_bytes(), csv()).unwrap_err();
        assert!(error.starts_with("line 4: ") && error.contains("--total-row skip"), "{error}");
        assert_eq!([TotalRow::Skip, TotalRow::Keep].map(|what| values(&input, with(what)).len()), [2, 3]);
    }
    let sections = "item;price\na;1,5\nb;2\nSubtotal;3,5\nc;4\nd;5\nSubtotal;9\nTotal;12,5\n";
    assert_eq!(values(sections, with(TotalRow::Skip)).len(), 4);
    let regions =
        "region,item,n\nEast,a,10.5\nEast,b,20\nEast Total,,30.5\nWest,a,5\nWest Total,,5\nGrand Total,,35.5\n";
    assert_eq!(values(regions, with(TotalRow::Skip)).len(), 3);
    for summary in ["item,n\nTotal,3\na,1\nb,2\n", "item,n\na,1\nb,2\nAverage,1.5\n"] {
        assert!(notes(summary, csv()).contains("remove it if it is a summary"), "{summary}");
    }
    for no_total in
        ["name,n\na,1\nb,2\nc,3\n", "id,name,note\n1,a,x\n2,b,y\n3,c,\n", "firm,n\nShell,1\nTotal,7\nEni,2\n"]
    {
        assert_eq!(values(no_total, csv()).len(), 3);
    }
}

#[test]
fn labelled_titles_are_left_out_however_they_are_padded() {
    let padded = "Account:,12345678,\nCurrency:,GBP,\n,,\nday,item,n\nMon,pen,1\n";
    assert_eq!(values(padded, csv()), [r#"{"day":"Mon","item":"pen","n":"1"}"#]);
    assert_eq!(values("Account:,12345678\n,\nitem,n\npen,1\n", csv()), [r#"{"item":"pen","n":"1"}"#]);
}

#[test]
fn values_keep_their_text() {
    assert_eq!(
        values("[9007199254740993, 1.50, \"a]\\\\\", [1, 2]]", Options::default()),
        ["9007199254740993", "1.50", r#""a]\\""#, "[1, 2]"]
    );
    assert_eq!(values("[1,2]\n[3]\n", Options::default()), ["[1,2]", "[3]"]);
    assert_eq!(values("[info] up, at last\n\n  down\r\n", Options::default()), ["[info] up, at last", "", "  down"]);
    assert_eq!(values("a;b\n1,5;\"x\ny\"\n", formatted(Format::Csv)), [r#"{"a":"1,5","b":"x\ny"}"#]);
    for delimiter in *b" eot\0" {
        let options = Options { delimiter: Some(delimiter), ..formatted(Format::Csv) };
        assert_eq!(values(&"a_b\nx_y\n".replace('_', &char::from(delimiter).to_string()), options).len(), 1);
    }
    assert_eq!(values("a\n1\n2\n", formatted(Format::Csv)), [r#"{"a":"1"}"#, r#"{"a":"2"}"#]);
    assert_eq!([values("", keyed("a")), values("a,b\n", keyed("a")), values("[]", keyed("a"))].concat(), [""; 0]);
}

#[test]
fn keys_are_alike_in_every_format() {
    assert_eq!(keys("name,year\nAmy,1975\n\"a,b\",\n", "name,year"), ["Amy,1975", "\"a,b\","]);
    assert_eq!(keys(r#"{"year":1975,"name":"Am\u0079"}"#, "name,year"), ["Amy,1975"]);
    assert_eq!(keys("{\"c\":{\"id\":7}}\n{\"c.id\":null}\n", "c.id"), ["7", "-"]);
    assert_eq!(keys(r#"{"ID":1,"id":2}"#, "id"), ["2"]);
}

#[test]
fn bad_input_names_its_line_and_cause() {
    let cases: [(&[u8], Options, &str); 24] = [
        (b"id,name\n1,Smith,John\n2,Doe,Jane\n", csv(), "line 2: it has more cells than line 1"),
        (b"id,,\n1,a,b\n2,c,d\n", csv(), "line 2: it has more cells than line 1"),
        (b"name\nSmith, John\nDoe, Jane\n", csv(), "line 2: it has more cells than line 1"),
        (b"{}", keyed(&"a.".repeat(15_000)), "a key may have 64 fields and levels"),
        (b"name\nAl\nBo\nx;y\n", csv(), "line 4: it could be a header with no rows"),
        (b"{\"a\":1}\n\n{\"a\":\n", keyed("a"), "line 3: it is not JSON"),
        (b"{\"a\":1}\n{\"b\":1}\n", keyed("a"), "line 2: there is no field \"a\" for --key-field; the fields are: b"),
        (b"{\"Ab\":1,\"aB\":2}", keyed("ab"), "could be \"Ab\" or \"aB\""),
        (b"{\"a\":{}}", keyed("a"), "is an object or a list"),
        (b"[{\"a\":1},\n{\"a\":2}", keyed("a"), "line 2: the array has no closing"),
        (b"[\n{\"a\":1 \n2}]", keyed("a"), "line 2: it is not JSON"),
        (b"a,b\r\n\r\n\"1\r\n\",2\r\n3\r\n", keyed("a"), "line 5: it has 1 cell and the header has 2"),
        (b"a,b\n1,2\n1,2,3\n", keyed("a"), "line 3: it has 3 cells"),
        (b"a,b\n1,2\n3,\"4\n5,6\n", keyed("a"), "line 3: a quote that opens here is never closed"),
        (b"a,b\n1,2\na,b\n", keyed("a"), "line 3: it repeats the header"),
        (b"a,a\n1,2\n", csv(), "two columns named \"a\""),
        (b"a,b\n1,2\n", keyed("c"), "line 1: there is no field \"c\""),
        (b"1,2\n3,4\n", csv(), "CSV needs a header"),
        (b"a,b;c\n1,2;3\n", csv(), "could be ',' or ';'"),
        (b"a,b\n1,2\n", Options::default(), "it could be CSV or plain lines"),
        (b"a,b\n\xc3\xa9,1\n\xe9,2\n", keyed("a"), "line 3: it is not UTF-8; name its encoding"),
        (b"ok\ncaf\xe9\n", Options::default(), "line 2: it is not UTF-8"),
        (b"PK\x03\x04rest", csv(), "a workbook"),
        (b"{\"key\":\"k\"}", formatted(Format::Records), "missing field `value`"),
    ];
    for (input, options, expected) in cases {
        let error = read(input, options).unwrap_err();
        assert!(error.contains(expected), "{error:?} should say {expected:?}");
    }
}

#[test]
fn an_endless_record_is_refused_without_being_read() {
    for (start, format) in [("", Format::Lines), ("[\"", Format::Json), ("a,b\n1,\"", Format::Csv)] {
        let error = read(start.as_bytes().chain(std::io::repeat(b'x')), formatted(format)).unwrap_err();
        assert!(error.contains("over the limit of 4MiB"), "{error}");
    }
}

#[test]
fn mangled_input_never_panics() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut samples: Vec<_> = spreadsheet_forms().into_iter().map(|(_, bytes)| bytes).collect();
    samples.push(b"[{\"name\":\"a\\\"\"},\n{\"name\":[1]}]".into());
    let mut accepted = 0;
    let mut refused = 0;
    for _ in 0..5000 {
        let mut bytes = random.choice(&samples).unwrap().clone();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..bytes.len());
            bytes[at] = *random.choice(b"\"\n\r,;[]{}\\\0\xff a").unwrap();
        }
        bytes.truncate(random.usize(..2 * bytes.len()));
        let (format, _) = *random.choice(Format::NAMES).unwrap();
        let is_format_given = random.bool();
        let key_fields = ["", "name"][random.usize(..2)];
        let options = Options { format: is_format_given.then_some(format), ..keyed(key_fields) };
        if read(&*bytes, options).is_ok() {
            accepted += 1;
        } else {
            refused += 1;
        }
    }
    assert!(accepted > 500 && refused > 500, "{accepted} were accepted, and {refused} refused");
}
