//! A file that is lost or has changed gives no wrong answer, and is rebuilt where it can be.

use std::fs;

use super::*;

const SUM: &str = r#"{"sql":"SELECT sum(n) AS n FROM t"}"#;

fn site_with_a_file(flags: &str) -> Site {
    let site = site_with_table(1, flags, "n BIGINT");
    write_numbers(&site, "", 0..100);
    site.run("table seal t").ok();
    site
}

/// Starts the server again with none of its copies, which would hide what is wrong in the store.
fn restart_without_copies(site: &mut Site) {
    site.kill_server();
    let _ = fs::remove_dir_all(site.path("weirgate-data"));
    site.start_server();
}

fn wait_for_the_right_sum(site: &Site) {
    wait_until("a rebuild", || match site.http("POST /v1/sql", SUM) {
        (200, body) if body.contains("freshness") => {
            assert!(body.contains(r#"{"n":4950}"#), "{body}");
            true
        }
        (_, body) => {
            assert!(body.contains("DAMAGED"), "{body}");
            false
        }
    });
}

#[test]
fn a_bit_that_flips_after_the_first_read_gives_no_wrong_sum() {
    if is_on_kafka() {
        return;
    }
    let site = site_with_a_file("");
    let file = || PathBuf::from(listed(&site, "segments", "file")[0][0].as_str().unwrap());
    for step in 0..40 {
        wait_for_the_right_sum(&site);
        let path = file();
        let mut bytes = fs::read(&path).unwrap();
        let place = bytes.len() * step / 40;
        bytes[place] ^= 4;
        fs::write(&path, bytes).unwrap();
    }
    wait_for_the_right_sum(&site);
}

#[test]
fn a_file_that_is_lost_or_changed_is_rebuilt_from_the_stream() {
    for (flags, is_lost) in [("", true), ("", false), ("--upsert", true), ("--upsert", false)] {
        let mut site = site_with_a_file(flags);
        let file = files(&site).remove(0);
        if is_lost {
            fs::remove_file(&file).unwrap();
        } else {
            fs::write(&file, vec![7; fs::metadata(&file).unwrap().len() as usize]).unwrap();
        }
        restart_without_copies(&mut site);
        wait_for_the_right_sum(&site);
        assert_eq!(fields(&site.json("lag s"), "status damaged lost"), json!(["ok", 0, 0]));
    }
}

#[test]
fn truncation_first_has_a_lost_file_rebuilt() {
    let mut site = site_with_a_file("");
    fs::remove_file(files(&site).remove(0)).unwrap();
    assert_eq!(site.json("stream truncate s")["start"], 100);
    restart_without_copies(&mut site);
    assert_eq!(tally(&site), tally_of(0..100));
}

#[test]
fn a_file_that_cannot_be_rebuilt_shows_and_holds_truncation_back_until_it_is_restored_or_given_up() {
    for flags in ["", "--upsert"] {
        let mut site = site_with_a_file(flags);
        let file = files(&site).remove(0);
        site.run("stream truncate s").ok();
        write_numbers(&site, "", 100..110);
        site.run("table seal t").ok();
        let lose_it = |site: &mut Site| {
            fs::rename(&file, site.path("backup")).unwrap();
            restart_without_copies(site);
            let lag = wait_for("the damage", || Some(site.json("lag s")).filter(|lag| lag["damaged"] == 100));
            assert!(lag["status"] == "stopped" && lag["reason"].as_str().unwrap().contains("--drop-damaged"), "{lag}");
            site.sql("SELECT sum(n) FROM t", "").exits(1, file.file_name().unwrap().to_str().unwrap());
        };
        lose_it(&mut site);
        assert_eq!(site.json("stream truncate s")["start"], 100);
        fs::rename(site.path("backup"), &file).unwrap();
        assert_eq!(site.json("stream truncate s")["start"], 110);
        wait_until("it to be well", || site.json("lag s")["status"] == "ok");
        assert_eq!(tally(&site), tally_of(0..110));

        lose_it(&mut site);
        // An upsert table is not even loaded meanwhile.
        assert!(flags == "--upsert" || listed(&site, "segments", "state") == json!([["damaged"], ["online"]]));
        site.run("table segments t --drop-damaged").ok();
        assert_eq!(listed(&site, "segments", "state lost"), json!([["online", 100], ["online", 0]]));
        assert_eq!(
            (tally(&site), fields(&freshness(&site), "complete missing")),
            (tally_of(100..110), json!([false, 100]))
        );
        assert_eq!(fields(&site.json("lag s"), "status damaged lost"), json!(["ok", 0, 100]));
    }
}

fn remove_files(site: &Site, extension: &str) {
    files(site)
        .iter()
        .filter(|file| file.extension().unwrap() == extension)
        .for_each(|file| fs::remove_file(file).unwrap());
}

#[test]
fn a_rebuild_turns_no_row_into_a_reject() {
    let mut site = site_with_table(1, "", "n BIGINT");
    site.feed("produce s", r#"[{"n":1,"c":"text"},{"n":"x"}]"#).ok();
    site.run("table rejects t --dismiss").ok();
    Process::start(site.command("table set t --add-columns").arg("c BIGINT")).wait().ok();
    remove_files(&site, "parquet");
    restart_without_copies(&mut site);
    let lag = wait_for("the damage", || Some(site.json("lag s")).filter(|lag| lag["damaged"] == 2));
    assert!(lag["reason"].as_str().unwrap().contains("table seek t --partition 0 --to 0"), "{lag}");
}

#[test]
fn an_upsert_table_is_rebuilt_after_a_merge_and_from_its_memory() {
    let mut site = site_with_table(1, "--upsert --segment-rows 500", "n BIGINT");
    write_numbers(&site, "", 0..5000);
    site.run("table seal t").ok();
    wait_until("a merge", || files(&site).len() == 3);
    remove_files(&site, "parquet");
    restart_without_copies(&mut site);
    wait_until("a rebuild", || site.sql("SELECT 1 FROM t LIMIT 1", "").code == Some(0));
    assert_eq!(tally(&site), tally_of(4000..5000));

    site.run("stream truncate s").ok();
    remove_files(&site, "parquet");
    site.run("stream truncate s").ok();
    restart_without_copies(&mut site);
    assert_eq!(tally(&site), tally_of(4000..5000));
}

#[test]
fn a_lost_file_of_rejects_costs_no_row() {
    for is_dismissed in [true, false] {
        let mut site = site_with_table(1, "", "n BIGINT");
        site.feed("produce s", r#"[{"n":0},{"n":"x"}]"#).ok();
        site.run(if is_dismissed { "table rejects t --dismiss" } else { "table seal t" }).ok();
        site.run("stream truncate s").ok();
        remove_files(&site, "rejects");
        restart_without_copies(&mut site);
        site.run("table segments t --drop-damaged").ok();
        assert_eq!((tally(&site), freshness(&site)["complete"].take()), (tally_of(0..1), json!(is_dismissed)));
    }
}
