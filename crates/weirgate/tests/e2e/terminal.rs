//! What a record or a worker says cannot steer the terminal of whoever looks at it.

use std::process::{Command, Stdio};

use serde_json::json;

use crate::harness::*;

const HOSTILE: &str = "<b>\u{1b}]0;title\u{7}\u{1b}[31337m\u{9b}31337m\u{202e}";

#[test]
fn escapes_stay_text_in_a_terminal() {
    if !machine_can("script -V && jq -V") {
        return;
    }
    let site = Site::embedded();
    let record =
        |value: String| json!({"key": HOSTILE, "value": value, "headers": [[HOSTILE, HOSTILE]]}).to_string() + "\n";
    site.feed("produce s --input records", record(json!({HOSTILE: HOSTILE}).to_string()) + &record(HOSTILE.into()))
        .ok();
    site.write("hostile", HOSTILE);
    for line in [
        "work s --group g --drain -- jq -c --unbuffered '{hold: .id, error: .key}'",
        "work s --group h --drain --each -- sh -c 'cat; cat hostile >&2'",
        "work s --group i --drain --attempts 1 --each -- sh -c 'cat hostile >&2; exit 1'",
        "group show s g",
        "group show s g --format json",
        "consume s --drain",
        "consume s --drain --format json",
        "table create t --stream s --upsert",
        "table show t",
        "table rejects t",
        "table rejects t --format json",
        "sql 'SELECT *, _key FROM t'",
        "sql 'SELECT *, _key FROM t' --format csv",
        "sql 'SELECT *, _key FROM t' --format json",
        "sql 'SELECT CAST(_key AS INTEGER) FROM t'",
        "sql 'DESCRIBE t'",
        "get t \"$(cat hostile)\"",
        "produce s hostile --input jsonl",
    ] {
        let mut script = Command::new("script");
        script.args(["-qec", &format!("weirgate {line}"), "/dev/null"]).current_dir(site.path("")).stdin(Stdio::null());
        script.env("PATH", path_with_weirgate()).env("WEIRGATE_SERVER", site.address.as_ref().unwrap());
        let shown = Process::start(&mut script).wait().stdout;
        assert!(shown.contains("31337m") || line.starts_with("produce"), "{line} shows nothing of it: {shown}");
        assert!(
            !["\u{1b}]", "\u{1b}[31337", "\u{7}", "\u{9b}", "\u{202e}"].iter().any(|escape| shown.contains(escape)),
            "{line}: {shown:?}"
        );
    }
    assert!(site.run("consume s --drain").ok().stdout.contains(HOSTILE), "a pipe gets the very bytes");
}
