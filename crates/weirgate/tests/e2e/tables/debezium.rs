//! Debezium's changes that leave values out or truncate a table, as small records.

use super::*;

/// One change to a source table with the columns `id`, `shorts`, `hosts` and `readings`.
struct Change {
    op: &'static str,
    id: u32,
    after: Value,
    /// The header that a change of key has, with the other key.
    header: Option<(&'static str, u32)>,
}

fn change(op: &'static str, id: u32, mut after: Value) -> Change {
    if after.is_object() {
        after["id"] = id.into();
    }
    Change { op, id, after, header: None }
}

/// Returns an update whose lists are all null, as they are if they are large and have not changed.
fn update(id: u32) -> Change {
    change("u", id, json!({"shorts": null, "hosts": null, "readings": null}))
}

/// Returns the delete and the insert of an update that changes only the key.
fn change_of_key(old: u32, new: u32) -> [Change; 2] {
    let delete = Change { header: Some(("__debezium.newkey", new)), ..change("d", old, Value::Null) };
    let insert = Change { op: "c", header: Some(("__debezium.oldkey", old)), ..update(new) };
    [delete, insert]
}

fn write(site: &Site, partition: u32, changes: &[Change]) {
    let line = |change: &Change| {
        let value = json!({"op": change.op, "before": null, "after": change.after, "source": {"lsn": 500}});
        let key = (change.op != "t").then(|| json!({"id": change.id}).to_string());
        let headers = Vec::from_iter(change.header.map(|(name, id)| (name, json!({"id": id}).to_string())));
        format!("{}\n", json!({"key": key, "value": value.to_string(), "headers": headers}))
    };
    let lines = String::from_iter(changes.iter().map(line));
    site.feed(&format!("produce s --input records --partition {partition}"), lines).ok();
}

fn site_with_copy(partitions: u32) -> Site {
    let columns = "id INTEGER, shorts INTEGER[], hosts TEXT[], readings DOUBLE[]";
    site_with_table(partitions, "--envelope debezium --upsert --primary-key id", columns)
}

fn insert_large(id: u32) -> Change {
    change("c", id, json!({"readings": vec![1.5; 400]}))
}

/// Returns each row's key, and the lengths of its lists.
fn lengths(site: &Site) -> Value {
    site.rows("SELECT id, cardinality(shorts), cardinality(hosts), cardinality(readings) FROM t ORDER BY id")
}

fn rejected(site: &Site) -> Value {
    listed(site, "rejects", "partition offset")
}

#[test]
fn a_null_after_a_large_list_is_rejected_whatever_its_items_are() {
    let site = site_with_copy(1);
    let shorts = change("c", 1, json!({"shorts": vec![7; 2000]}));
    let hosts = change("c", 2, json!({"hosts": vec!["10.0.0.1"; 400]}));
    let small = change("c", 3, json!({"shorts": [7]}));
    write(&site, 0, &[shorts, hosts, small, update(1), update(2), update(3)]);
    assert_eq!(lengths(&site), json!([[1, 2000, null, null], [2, null, 400, null], [3, null, null, null]]));
    assert_eq!(rejected(&site), json!([[0, 3], [0, 4]]));
    site.run("get t 2").exits(1, "did not fit");
    assert!(site.run("table rejects t").ok().stdout.contains("hosts: this null may be a large array"));
}

#[test]
fn a_null_list_after_a_reject_is_rejected_but_not_in_a_key_s_first_record() {
    let mut site = site_with_copy(1);
    write(&site, 0, &[insert_large(1), update(1), update(1), update(2)]);
    site.run("table seal t").ok();
    write(&site, 0, &[update(1)]);
    at_every_stage(&mut site, |site| {
        assert_eq!(lengths(site), json!([[1, null, null, 400], [2, null, null, null]]));
        assert_eq!(rejected(site), json!([[0, 1], [0, 2], [0, 4]]));
    });
}

#[test]
fn a_null_list_is_rejected_if_its_old_key_s_row_was() {
    let mut site = site_with_copy(1);
    write(&site, 0, &[insert_large(1), update(1)]);
    write(&site, 0, &change_of_key(1, 2));
    at_every_stage(&mut site, |site| {
        assert_eq!(lengths(site), json!([]));
        assert_eq!(rejected(site), json!([[0, 1], [0, 3]]));
    });
}

#[test]
fn a_null_list_is_rejected_if_its_old_key_s_delete_has_not_come() {
    let site = site_with_copy(2);
    let [_, insert] = change_of_key(1, 2);
    write(&site, 0, &[insert_large(1)]);
    write(&site, 1, &[insert]);
    assert_eq!(site.rows_with("SELECT id FROM t", "--wait 1m"), json!([[1]]));
    assert_eq!(rejected(&site), json!([[1, 0]]));
}

#[test]
fn a_merge_keeps_an_old_key_s_values_for_an_insert_in_another_partition() {
    let mut site = site_with_copy(2);
    let [delete, mut insert] = change_of_key(1, 2);
    insert.after["hosts"] = json!(["__debezium_unavailable_value"]);
    write(&site, 0, &[change("c", 1, json!({"hosts": vec!["a"; 400]})), delete]);
    for _ in 0..8 {
        write(&site, 0, &[change("c", 1, json!({}))]);
        site.run("table seal t").ok();
    }
    wait_until("the segments to be merged", || listed(&site, "segments", "partition") == json!([[0]]));
    write(&site, 1, &[insert]);
    at_every_stage(&mut site, |site| {
        assert_eq!(lengths(site), json!([[1, null, null, null], [2, null, 400, null]]));
    });
}

#[test]
fn a_truncate_empties_a_table_of_one_partition_and_stops_one_of_several() {
    let changes = [insert_large(1), change("t", 0, Value::Null), insert_large(2)];
    let mut site = site_with_copy(1);
    write(&site, 0, &changes);
    at_every_stage(&mut site, |site| assert_eq!(lengths(site), json!([[2, null, null, 400]])));
    drop(site);

    let site = site_with_copy(2);
    write(&site, 0, &changes);
    wait_until("the table to stop", || {
        let answer = site.sql("SELECT id FROM t", "--wait 0s");
        assert_eq!(answer.code, Some(4), "{answer:?}");
        answer.stderr.contains("make the table again, from a new snapshot")
    });
}
