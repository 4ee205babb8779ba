//! Replicas whose table's columns change while nodes are killed.

use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use super::*;

const PARTITIONS: u64 = 2;
const ROUNDS: u64 = 6;
const RECORDS_PER_ROUND: u64 = 100;
/// A new field comes once in this many records.
const RECORDS_PER_FIELD: u64 = 20;

/// Returns a record of which `n` and one field of `more` are `number`. From the third round on, `x` has a fraction.
fn record(number: u64) -> Value {
    let x = if number < 2 * RECORDS_PER_ROUND { json!(1) } else { json!(0.5) };
    json!({"n": number, "x": x, "more": {format!("f{}", number / RECORDS_PER_FIELD): number}})
}

#[test]
#[ignore = "needs Kafka"]
fn two_replicas_make_the_same_rows_though_nodes_are_killed_while_columns_change() {
    let cluster = Cluster::start(Kafka::shared(), 2, " --manage-topics --store store");
    let mut cluster = cluster.with_table(PARTITIONS as i32, "--replicas 2 --upsert --evolve true --segment-rows 30");
    cluster.settled(0, 4);
    let producer: BaseProducer = cluster.site.kafka().client(&[]);
    for round in 0..ROUNDS {
        for number in round * RECORDS_PER_ROUND..(round + 1) * RECORDS_PER_ROUND {
            let key = number.to_string();
            let value = record(number).to_string();
            let partition = (number % PARTITIONS) as i32;
            producer.send(BaseRecord::to("s").partition(partition).key(&key).payload(&value)).unwrap();
        }
        producer.flush(TIMEOUT).unwrap();
        if round == 2 || round == 4 {
            let victim = round as usize / 2 - 1;
            let for_first_record = format!("f{}", round * RECORDS_PER_ROUND / RECORDS_PER_FIELD);
            let has_begun = || cluster.site.run("table list --format json").stdout.contains(&for_first_record);
            wait_until("the columns to begin to change", has_begun);
            cluster.restart(victim);
        }
    }

    let count = ROUNDS * RECORDS_PER_ROUND;
    cluster.wait_for_nodes(2);
    cluster.settled(0, 4);
    cluster.all_have(2, 0..count);
    let new_fields = Vec::from_iter((0..count / RECORDS_PER_FIELD).map(|field| format!("more.f{field}"))).join(", ");
    let query = format!("SELECT count(*), sum(x) FROM t WHERE coalesce({new_fields}) = n");
    for survivor in 0..2 {
        cluster.settled(survivor, 4);
        assert!(!cluster.nodes[survivor].stderr().contains("rows differ"));
        cluster.nodes[1 - survivor].kill();
        cluster.wait_until_it_sees(survivor, 1);
        assert_eq!(cluster.site.rows_with(&query, &cluster.from(survivor)), json!([[count, 400.0]]));
        cluster.restart(1 - survivor);
    }
}
