//! The conformance suite, on the broker that `WEIRGATE_TEST_KAFKA` names first. Each check deletes all its topics.

use tokio::sync::{Mutex, MutexGuard};
use weirgate_log::Log;
use weirgate_log_conformance::*;

use super::{Kafka, Settings};

static BROKER: Mutex<()> = Mutex::const_new(());

struct Broker {
    log: Kafka,
    turn: MutexGuard<'static, ()>,
}

async fn connect() -> Kafka {
    let brokers = std::env::var("WEIRGATE_TEST_KAFKA").expect("dev/test-kafka runs these tests");
    Kafka::connect(Settings::read(brokers.split(' ').next(), &[""; 0], &[]).unwrap(), true).await.unwrap()
}

impl Rig for Broker {
    async fn start() -> Self {
        let (turn, log) = (BROKER.lock().await, connect().await);
        for stream in log.streams().await.unwrap().iter().filter(|stream| !stream.name.starts_with("__")) {
            log.delete_stream(&stream.name).await.unwrap();
        }
        Self { log, turn }
    }

    fn log(&self) -> &dyn Log {
        &self.log
    }

    async fn restart(self) -> Self {
        Self { log: connect().await, turn: self.turn }
    }
}

conformance_suite!(
    #[ignore = "needs Kafka"]
    conformance,
    Broker
);
