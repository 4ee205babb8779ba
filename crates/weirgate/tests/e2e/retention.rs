//! Truncation, and retention by interest, age and size.

use serde_json::json;
use weirgate_api::{CreateGroupRequest, GetGroupRequest, TruncateRequest};
use weirgate_client::{NewRecord, Reason};

use crate::harness::*;

fn kilobytes(site: &Site, records: usize) {
    site.feed("produce s --input lines", ("x".repeat(999) + "\n").repeat(records)).ok();
}

#[test]
fn interest_ends() {
    let (deleted, expires) = (("", "cursor delete s b"), ("--ttl 1h", "cursor set s b 100 --ttl 300ms"));
    for ((flags, ending), restarts) in [(deleted, false), (deleted, true), (expires, false), (expires, true)] {
        let mut site = Site::with_server();
        site.run("stream create s --retention interest").ok();
        kilobytes(&site, 1000);
        site.run(&format!("cursor set s b 100 {flags}")).ok();
        site.run("cursor set s a 1000").ok();
        wait_until("the first hundred to go", || site.partition()["start"] == 100);
        assert!(site.run("stream show s").ok().stdout.contains("cursor b, at 100"));
        assert_eq!(site.run("consume s --drain").ok().stdout.lines().count(), 900);
        site.run(ending).ok();
        if restarts {
            site.restart_server();
        }
        wait_until("the space to be freed", || site.bytes_on_disk("s") < 40_000);
        wait_until("the start to move", || fields(&site.partition(), "start end") == json!([1000, 1000]));
    }
}

#[test]
fn a_group_or_a_table_holds_a_partition_that_is_added() {
    for (making, name) in [("group create s g --from end", "g"), ("table create t --stream s --from end", "t")] {
        let site = Site::with_server();
        crate::tables::write_numbers(&site, "", 0..10);
        site.run(making).ok();
        site.run("stream grow s --partitions 2").ok();
        crate::tables::write_numbers(&site, "--partition 1", 10..20);
        site.run("cursor set s quick 10 --partition 1").ok();
        let cut = site.json("stream truncate s --partition 1");
        assert!(cut["start"] == 0 && cut["held_by"]["name"] == name, "{cut}");
    }
}

#[test]
fn a_group_holds_the_start_at_its_floor_with_no_server() {
    let site = Site::without_server();
    site.run("stream create s --retention interest").ok();
    kilobytes(&site, 1000);
    assert_eq!(site.partition()["start"], 0, "with no consumer, all is kept");
    site.work("s --group g --drain", &worker("[ $offset != 800 ] || verdict=hold")).wait().exits(3, "1 key held");
    assert!(site.bytes_on_disk("s") < 320_000, "{} bytes", site.bytes_on_disk("s"));
    assert_eq!(
        fields(&site.partition(), "start held_by"),
        json!([800, {"kind": "group", "name": "g", "position": 800}])
    );
    site.run("group seek s g --to 799").exits(1, "give one from 800 to 1000");
}

#[test]
fn size_wins_over_interest_and_the_loss_is_told() {
    let site = Site::embedded();
    site.run("stream create s --retention interest --max-size 1MiB").ok();
    site.run("group create s g").ok();
    site.run("group create s strict --on-loss stop").ok();
    kilobytes(&site, 1000);
    let lag = site.json("lag s");
    assert!(
        lag["at_risk"].as_u64() > Some(100) && lag["reason"].as_str().unwrap().contains("will soon remove"),
        "{lag}"
    );
    kilobytes(&site, 4000);
    wait_until("the space to be freed", || {
        site.partition()["bytes"].as_u64() <= Some(1 << 20) && site.bytes_on_disk("s") < 1_200_000
    });
    let start = site.partition()["start"].as_u64().unwrap();
    assert!((3950..4050).contains(&start), "{start}");
    let lags: Vec<_> =
        site.run("lag s --format json").json_lines().iter().map(|lag| fields(lag, "position status lost")).collect();
    assert_eq!(lags, [json!([start, "no-readers", start]), json!([0, "stopped", start])]);
    site.work("s --group g --drain", &worker(":")).wait().exits(0, "retention has overtaken group g");
    site.run("group seek s strict --to start").ok();
    assert_eq!(site.json("group show s strict")["lost"], start);
}

#[test]
fn age_goes_by_the_server_s_clock_and_limits_can_be_lifted() {
    let site = Site::embedded();
    site.run("stream create s --max-age 1h").ok();
    site.produce_many([0, i64::MAX / 2].into_iter().map(|time| NewRecord::new("x").timestamp(time)));
    site.run("stream create quick --max-age 1s").ok();
    site.fill("quick", 1);
    wait_until("a later record to go", || site.json("stream show quick")["partitions"][0]["start"] == 1);
    assert_eq!(site.partition()["start"], 0);
    site.run("stream set s --max-age 500ms --max-size 1GiB").ok();
    wait_until("both to go", || site.partition()["start"] == 2);
    assert_eq!(fields(&site.json("stream set s --max-age unlimited"), "max_age_ms max_size"), json!([null, 1 << 30]));
}

#[test]
fn truncation_never_takes_what_an_accepted_consumer_needs() {
    let site = Site::with_server();
    site.fill("s", 10_000);
    let (mut accepted, mut refused, mut truncation_time) = (0, 0, std::time::Duration::ZERO);
    block_on(async {
        let client = site.client();
        for round in 0..600 {
            let (needed, name) = (10 * round, format!("c{round}"));
            client.cursor("s", "ahead").set(needed + 10).await.unwrap();
            // Either can be first, by a moment.
            let after = async |turns| {
                for _ in 0..turns {
                    tokio::task::yield_now().await
                }
            };
            let truncate = async {
                after(fastrand::u32(..300)).await;
                client
                    .streams()
                    .truncate_stream(TruncateRequest { stream: "s".into(), ..Default::default() })
                    .await
                    .unwrap();
            };
            let join = async {
                if is_on_kafka() {
                    tokio::time::sleep(truncation_time.mul_f64(fastrand::f64())).await;
                }
                after(fastrand::u32(..300)).await;
                let (stream, group) = ("s".to_owned(), name.clone());
                let from = if round % 3 == 1 { needed.to_string() } else { "start".into() };
                if round % 3 == 0 {
                    return client.cursor("s", &name).set(needed).await;
                }
                client.groups().create_group(CreateGroupRequest { stream, group, from, ..Default::default() }).await?;
                let group = client
                    .groups()
                    .get_group(GetGroupRequest { stream: "s".into(), group: name.clone(), ..Default::default() })
                    .await?;
                assert_eq!(group.get_ref().progress.unwrap().lost, 0);
                Ok(group.get_ref().partitions[0].floor)
            };
            match tokio::join!(truncate, join).1 {
                Ok(position) => {
                    accepted += 1;
                    assert!(position == needed || round % 3 == 2);
                    let read = async { client.subscribe("s").from(&position.to_string()).start().await?.next().await };
                    assert_eq!(read.await.unwrap().unwrap()[0].offset(), position, "round {round}");
                }
                Err(error) => {
                    refused += 1;
                    assert!(
                        matches!(error.reason(), Reason::InvalidCursorOffset | Reason::OffsetOutOfRange),
                        "{error}"
                    );
                }
            }
            client.cursor("s", &name).delete().await.unwrap();
            let _ = client.groups().delete_group(weirgate_api::GroupName { stream: "s".into(), group: name }).await;
            let began = std::time::Instant::now();
            client
                .streams()
                .truncate_stream(TruncateRequest { stream: "s".into(), ..Default::default() })
                .await
                .unwrap();
            truncation_time = began.elapsed();
        }
    });
    assert!(accepted > 200 && refused > 0, "{accepted} were accepted and {refused} refused, which is no race");
}
