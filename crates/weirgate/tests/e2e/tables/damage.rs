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
