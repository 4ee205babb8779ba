//! A dead letter is kept until it is redriven, or else its loss is counted.

use serde_json::json;

use crate::harness::*;

/// Group `g` has rejected all of its 100 records.
fn site_with_letters() -> Site {
    let site = Site::with_server();
    site.produce((0..100).map(|number| format!("k{number}")));
    site.work("s --group g --drain", &worker("verdict=reject")).wait().exits(3, "100 new dead letters");
    site
}

#[test]
fn letters_that_are_not_redriven_hold_truncation_back() {
    let site = site_with_letters();
    let start = || site.json("stream show s.g.dead")["partitions"][0]["start"].take();
    site.run("consume s.g.dead --cursor reader --drain").ok();
    assert!(site.run("stream truncate s.g.dead").ok().stdout.contains("dead-letters"));
    assert_eq!(start(), 0);
    assert_eq!(site.json("group redrive s g")["records"], 100);
    site.work("s --group g --drain", &worker(":")).wait().exits(0, "finished 100 records");
    site.run("stream truncate s.g.dead").ok();
    assert_eq!(start(), 100);
}

#[test]
fn letters_that_are_removed_anyway_are_counted_as_lost() {
    let site = site_with_letters();
    site.run("stream delete s.g.dead --yes").ok();
    site.wait_for_status("the loss", |status| fields(status, "dead lost") == json!([0, 100]));
}

#[test]
fn letters_that_expire_are_counted_as_lost() {
    let site = site_with_letters();
    site.run("stream set s.g.dead --max-age 1s").ok();
    site.wait_for_status("the loss", |status| fields(status, "dead lost") == json!([0, 100]));
}

#[test]
fn a_redriven_letter_behind_a_held_key_shows_as_waiting() {
    let site = Site::with_server();
    site.produce(["a", "a"]);
    site.work("s --group g --drain", &worker("[ $offset = 0 ] && verdict=reject || verdict=hold")).wait().exits(3, "");
    site.run("group redrive s g").ok();
    assert_eq!(fields(&site.status(), "held dead redriven"), json!([1, 0, 1]));
    assert!(site.run("group show s g").ok().stdout.contains("1 record not finished yet"));
}

#[test]
fn skip_can_drop_a_record_with_no_letter() {
    let site = Site::with_server();
    site.produce(["a"]);
    site.work("s --group g --drain", &worker("verdict=hold")).wait().exits(3, "");
    site.run("group skip s g --key a --drop").ok();
    assert_eq!(fields(&site.status(), "lag dead dropped"), json!([0, 0, 1]));
}

#[test]
fn the_manual_s_guard_takes_a_redriven_record_and_no_repeat() {
    let site = Site::with_server();
    site.feed(
        "produce s --key-field account",
        [10, 20, 30].map(|amount| format!("{{\"account\":\"a\",\"amount\":{amount}}}\n")).concat(),
    )
    .ok();
    let example = project_root().join("examples/apply_once.py");
    let run = |prelude: &str| {
        site.work("s --group g --workers 1 --drain", &format!("{prelude} python3 {}", example.display())).wait()
    };
    // The worker never sees the second record, which is rejected for it.
    let reject = r#"exec 3>&1; while read -r line; do case $line in
        *'"offset":1,'*) id=${line#*:}; echo "{\"reject\":${id%%,*}}" >&3;; *) printf '%s\n' "$line";; esac; done |"#;
    run(reject).exits(3, "1 new dead letter");
    site.run("group redrive s g").ok();
    run("").ok();
    site.run("group seek s g --to start").ok();
    run("").exits(0, "finished 3 records");
    let query =
        "import sqlite3; print(*sqlite3.connect('accounts.db').execute('SELECT balance FROM accounts').fetchone())";
    let balance = Process::start(std::process::Command::new("python3").args(["-c", query]).current_dir(site.path("")));
    assert_eq!(balance.wait().ok().stdout, "60\n");
}

#[test]
fn another_group_s_letters_hide_no_loss() {
    let mut site = Site::with_server();
    site.produce(["a", "b"]);
    let reject_all =
        |group| site.work(&format!("s --group {group} --dead-letter shared --drain"), &worker("verdict=reject")).wait();
    reject_all("g").exits(3, "2 new dead letters");
    site.run("stream delete shared --yes").ok();
    reject_all("h").exits(3, "2 new dead letters");
    site.restart_server();
    site.wait_for_status("the loss", |status| fields(status, "dead lost") == json!([0, 2]));
}
