//! What is wrong with a set-up is named, with the command that fixes it.

use std::collections::BTreeSet;

use serde_json::json;

use super::*;

/// Runs the commands that `text` gives an admin, and says how many there were.
fn fix(site: &Site, text: &str) -> usize {
    let commands: Vec<_> =
        text.lines().filter_map(|line| Some(format!("kafka-{}", line.split_once(": kafka-")?.1))).collect();
    shell(site, &commands.join("\n")).ok();
    commands.len()
}

#[test]
#[ignore = "needs Kafka"]
fn a_broker_that_is_not_there_is_named() {
    let (site, nowhere) = (Site::without_server(), own_host() + ":9092");
    site.run(&format!("serve --listen 127.0.0.1:0 --kafka {nowhere}"))
        .exits(1, &format!("cannot reach Kafka at {nowhere}"))
        .exits(1, "check the address");
    site.run(&format!("serve --kafka {nowhere} --listen 0.0.0.0:0")).exits(2, "add --insecure");
    site.run(&format!("work s --kafka {nowhere} --listen 0.0.0.0:0 -- cat")).exits(2, "add --insecure");
}

#[test]
#[ignore = "needs Kafka"]
fn a_state_topic_that_could_lose_records_is_refused() {
    let site = Site::beside(Kafka::shared());
    let settings =
        [("cleanup.policy", "compact"), ("retention.bytes", "1000000000"), ("unclean.leader.election.enable", "true")];
    site.kafka().create("__weirgate", 3, &settings);
    let [serve, doctor] = ["serve", "doctor"].map(|command| format!("{command} {} --listen 127.0.0.1:0", site.flags));
    site.run(&serve)
        .exits(1, "with cleanup.policy=compact,retention.ms=604800000,retention.bytes=1000000000,")
        .exits(1, "unclean.leader.election.enable=true Kafka could drop some");
    assert_eq!(fix(&site, &site.run(&doctor).exits(1, "1 thing to fix").stdout), 1);
    assert!(site.run(&doctor).ok().stdout.contains("one replica of topic __weirgate is enough for a write"));
    assert_eq!(site.serving().json("nodes")["shards"], 2);
}

#[test]
#[ignore = "needs Kafka"]
fn the_state_is_written_with_idempotence_whatever_is_asked() {
    let mut site = Site::beside(Kafka::shared());
    site.flags += " -X acks=0 -X enable.idempotence=false -X debug=eos";
    site.start_server();
    // Only an idempotent producer asks for an id, and librdkafka allows one only with acks=all.
    let log = site.server().stderr();
    assert!(log.contains("acks is not used") && log.contains("Acquired PID"), "{log}");
}

/// As `topic NAME RIGHT`, from the manual's table.
fn least_rights() -> BTreeSet<String> {
    let page = std::fs::read_to_string(project_root().join("docs/kafka.md")).unwrap();
    let rows = page.split_once("## Rights").unwrap().1.lines().skip_while(|line| !line.starts_with("|---")).skip(1);
    let rights = |row: &str| {
        let cells: Vec<_> = row.split(" | ").map(|cell| cell.replace(['|', '`'], "")).collect();
        Vec::from_iter(cells[1].split(", ").map(|right| format!("{} {right}", cells[0].trim()).to_lowercase()))
    };
    rows.take_while(|line| line.starts_with('|')).flat_map(rights).collect()
}

fn granted(listing: &str) -> BTreeSet<String> {
    let field = |text: &str, name: &str| text.split_once(name).unwrap().1.split(',').next().unwrap().to_lowercase();
    let rights = |part: &str| {
        let rights = part
            .lines()
            .skip(1)
            .filter(|line| line.contains("User:app"))
            .map(|line| field(line, "operation=").replace('_', ""));
        Vec::from_iter(rights.map(|right| format!("{} {} {right}", field(part, "resourceType="), field(part, "name="))))
    };
    listing.split("Current ACLs").skip(1).flat_map(rights).collect()
}

#[test]
#[ignore = "needs Kafka"]
fn the_least_rights_are_enough_over_sasl_and_tls() {
    let mut site = Site::beside(Kafka::start("--secure"));
    for file in ["admin.properties", "client.properties", "ca.pem"] {
        std::fs::copy(site.kafka().folder().join(file), site.path(file)).unwrap();
    }
    let admin = format!("--bootstrap-server {} --command-config admin.properties", site.kafka().address);
    let produce = format!(
        "kafka-topics.sh {admin} --create --topic orders; seq 3 | kafka-console-producer.sh {admin} --topic orders"
    );
    shell(&site, &produce).ok();
    let bare = format!("serve {} --listen 127.0.0.1:0", site.flags);
    site.flags += " -F client.properties";
    let serve = format!("serve {} --listen 127.0.0.1:0", site.flags);
    let refusals = [
        site.run(&format!("{serve} -X sasl.password=wrong-secret -X debug=all"))
            .exits(1, r#"refused the login of "app""#),
        site.run(&format!("{bare} -X security.protocol=SSL")).exits(1, "ssl.ca.location"),
        site.run(&bare).exits(1, "security.protocol"),
        site.run(&serve).exits(1, "topic __weirgate"),
    ];
    assert!(refusals.iter().all(|refusal| !refusal.stderr.contains("-secret")));

    let doctor = format!("doctor {} --listen 127.0.0.1:0 orders --group billing", site.flags);
    assert_eq!(fix(&site, &site.run(&doctor).exits(1, "to fix").stdout), 10);
    site.run(&doctor).ok();
    assert_eq!(granted(&shell(&site, &format!("kafka-acls.sh {admin} --list")).ok().stdout), least_rights());

    site.start_server();
    site.work("orders --group billing --drain", &worker("[ $offset != 1 ] || verdict=reject"))
        .wait()
        .exits(3, "1 new dead letter");
    site.run("group redrive orders billing").ok();
    site.run("cursor set orders c 1").ok();
    site.run("consume private --drain").exits(1, "do not allow Describe on topic private");
    site.feed("produce orders", "x").exits(1, "do not allow Write on topic orders");
    let log = site.server().stderr();
    assert_eq!(log.matches(" WARN ").count(), 1, "only that of one replica: {log}");

    site.flags = format!("--kafka {} -X security.protocol=SASL_SSL -X ssl.ca.location=ca.pem", site.kafka().address);
    site.flags += " -X sasl.mechanism=PLAIN -X sasl.username=app -X sasl.password=app-secret -X debug=all";
    site.restart_server();
    site.work("orders --group billing --drain", &worker(":")).wait().exits(0, "finished 1 record");
    assert_eq!(fields(&site.json("group show orders billing"), "lag dead"), json!([0, 0]));
    let offsets = format!("kafka-consumer-groups.sh {admin} --describe --group weirgate.orders.billing | tr -s ' '");
    wait_until("the mirror", || shell(&site, &offsets).stdout.contains("orders 0 3 3 0"));
    assert!(!site.server().stderr().contains("-secret"));
}

#[test]
#[ignore = "needs Kafka"]
fn a_clock_that_is_set_back_stops_no_write() {
    let mut site = Site::beside(Kafka::shared());
    site.kafka().create("s", 1, &[]);
    // It reads a time an hour ahead of the kernel's, so each wait is as if the clock were set back just as it began.
    with_wait_limit(std::time::Duration::from_secs(30), || {
        start_server_hours_ahead(&mut site, 1);
        site.fill("s", 1);
    });
    assert_eq!(site.kafka().ends("s", 0..1), [1]);
}

#[test]
#[ignore = "needs Kafka"]
fn an_old_truststore_works_and_one_with_no_root_is_named() {
    let site = Site::beside(Kafka::start("--secure"));
    std::fs::copy(site.kafka().folder().join("ca.pem"), site.path("ca.pem")).unwrap();
    let stores =
        "keytool -J-Dkeystore.pkcs12.legacy -importcert -keystore rc2.p12 -storepass secret -file ca.pem -noprompt
        new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
        $new -subj /CN=root -keyout root.key -out root.pem
        $new -subj /CN=middle -keyout middle.key -out middle.pem -CA root.pem -CAkey root.key
        keytool -importcert -keystore middle.jks -storetype JKS -storepass secret -file middle.pem -noprompt";
    shell(&site, stores).ok();
    let login =
        "-X security.protocol=SASL_SSL -X sasl.mechanism=PLAIN -X sasl.username=app -X sasl.password=app-secret";
    let doctor = |store| {
        let trust = format!("-X ssl.truststore.location={store} -X ssl.truststore.password=secret");
        site.run(&format!("doctor {} --listen 127.0.0.1:0 {login} {trust}", site.flags)).stdout
    };
    assert!(doctor("rc2.p12").contains("ok      brokers"), "{}", doctor("rc2.p12"));
    assert!(doctor("middle.jks").contains("the truststore has no root certificate"), "{}", doctor("middle.jks"));
}

#[test]
#[ignore = "needs Kafka"]
fn a_state_topic_that_was_made_while_a_broker_was_down_is_named() {
    let mut site = Site::beside(Kafka::start("--brokers 3"));
    site.kafka().kill_broker(3);
    let brokers = || {
        let client: rdkafka::consumer::BaseConsumer = site.kafka().client(&[]);
        rdkafka::consumer::Consumer::fetch_metadata(&client, None, TIMEOUT).map(|known| known.brokers().len())
    };
    wait_until("the others to notice", || brokers() == Ok(2));
    site.start_server();
    let warning = "has only 2 of the 3 replicas";
    assert!(site.server().stderr().contains(warning));
    assert!(site.run(&format!("doctor {} --listen 127.0.0.1:0", site.flags)).stdout.contains(warning));
}

#[test]
#[ignore = "needs Kafka"]
fn a_pool_that_is_its_own_node_answers_no_client_unless_it_listens() {
    let site = Site::beside(Kafka::shared());
    site.kafka().create("s", 1, &[]);
    site.kafka().write(0, 0..1);
    let start = |more: &str| {
        let mut command = std::process::Command::new(BINARY);
        let line = format!("work s {} --from start {more} --each -- true", site.flags);
        Process::start(command.args(line.split_whitespace()).current_dir(site.path("")))
    };
    let call = |line: &str, pool: &mut Process| {
        let mut command = std::process::Command::new(BINARY);
        Process::start(command.args(line.split(' ')).args(["--server", &pool.address()])).wait()
    };
    let mut closed = start("");
    for line in ["consume s --drain", "stream list", "group create s g --from end"] {
        call(line, &mut closed).exits(1, "--listen");
    }
    assert_eq!(call("consume s --drain", &mut start("--listen 127.0.0.1:0")).ok().stdout, "0\n");
}
