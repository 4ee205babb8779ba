//! Real PostgreSQL, Debezium and a schema registry, each for one test alone.

use std::fs;
use std::process::{Command, Stdio};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::*;

/// One of the scripts in `dev`, which stops its servers when it is dropped.
pub struct Script(Process);

/// PostgreSQL, and Kafka Connect with Debezium.
pub struct Database {
    pub host: String,
    _script: Script,
}

impl Script {
    pub fn start(name: &str, arguments: &[&str]) -> Self {
        let mut command = Command::new(project_root().join("dev").join(name));
        Self(Process::start(command.args(arguments).stdin(Stdio::null())))
    }

    /// Waits for the line that the script prints once it is ready.
    pub fn wait_until_ready(&mut self) -> String {
        wait_for("a partner to start", || {
            assert!(!self.0.has_ended(), "a partner failed to start");
            self.0.stdout().strip_suffix('\n').map(String::from)
        })
    }
}

impl Drop for Script {
    fn drop(&mut self) {
        if !self.0.has_ended() {
            self.0.signal(Signal::TERM);
            let _ = self.0.child.wait();
        }
    }
}

/// Returns the settings that make a connector write Avro. `registry` is what `dev/registry` has printed.
pub fn avro_settings(registry: &str) -> Value {
    let url = registry.replace("ccompat/v6", "registry/v2");
    let settings = [
        ("", "io.apicurio.registry.utils.converter.AvroConverter"),
        (".apicurio.registry.url", &url),
        (".apicurio.registry.auto-register", "true"),
        (".apicurio.registry.as-confluent", "true"),
        (".apicurio.registry.use-id", "contentId"),
        (".apicurio.registry.headers.enabled", "false"),
    ];
    let of_side = |side| settings.map(|(name, value)| (format!("{side}.converter{name}"), value));
    ["key", "value"].into_iter().flat_map(of_side).collect()
}

impl Database {
    pub fn start(kafka: &Kafka) -> Self {
        let host = own_host();
        let mut script = Script::start("debezium", &["--host", &host, &kafka.address]);
        script.wait_until_ready();
        Self { host, _script: script }
    }

    /// Runs statements in a schema, and returns the rows that they print.
    #[track_caller]
    pub fn run(&self, schema: &str, statements: &str) -> String {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, format!("SET search_path = {schema}, public;\n{statements}")).unwrap();
        let mut psql = Command::new("psql");
        psql.args(["-XqAt", "-v", "ON_ERROR_STOP=1", "-h", &self.host, "-p", "5433", "-U", "postgres", "-f"]);
        Process::start(psql.arg(file.path()).env("PGCLIENTENCODING", "UTF8")).wait().ok().stdout
    }

    /// Makes a connector for the tables of one schema, whose topics begin with `db_` and its name.
    pub fn connect(&self, schema: &str, mut settings: Value) {
        let needed = json!({
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            "database.hostname": self.host,
            "database.port": "5433",
            "database.user": "postgres",
            "database.dbname": "postgres",
            "plugin.name": "pgoutput",
            "topic.prefix": format!("db_{schema}"),
            "slot.name": schema,
            "publication.name": schema,
            "schema.include.list": schema,
        });
        settings.as_object_mut().unwrap().extend(needed.as_object().unwrap().clone());
        let mut curl = Command::new("curl");
        curl.args(["-sS", "--fail-with-body", "--noproxy", "*", "-X", "PUT", "-H", "content-type: application/json"]);
        curl.arg(format!("http://{}:8083/connectors/{schema}/config", self.host));
        Process::start(curl.args(["-d", &settings.to_string()])).wait().ok();
    }
}
