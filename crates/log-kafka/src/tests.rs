//! Runs the conformance suite on the first broker that `WEIRGATE_TEST_KAFKA` names. Each check begins by deleting all
//! the topics on that broker, except the internal ones.

use tokio::sync::{Mutex, MutexGuard};
use weirgate_log::Log;
use weirgate_log_conformance::*;

use super::{Kafka, Settings};

/// Each check holds this lock, because the checks use the same topic names on the one broker.
static BROKER: Mutex<()> = Mutex::const_new(());

struct Broker {
    log: Kafka,
    exclusive_use: MutexGuard<'static, ()>,
}

async fn connect() -> Kafka {
    let brokers = std::env::var("WEIRGATE_TEST_KAFKA").expect("dev/test-kafka runs these tests");
    Kafka::connect(Settings::read(brokers.split(' ').next(), &[""; 0], &[]).unwrap(), true).await.unwrap()
}

impl Rig for Broker {
    async fn start() -> Self {
        let exclusive_use = BROKER.lock().await;
        let log = connect().await;
        for stream in log.streams().await.unwrap().iter().filter(|stream| !stream.name.starts_with("__")) {
            log.delete_stream(&stream.name).await.unwrap();
        }
        Self { log, exclusive_use }
    }

    fn log(&self) -> &dyn Log {
        &self.log
    }

    async fn restart(self) -> Self {
        Self { log: connect().await, exclusive_use: self.exclusive_use }
    }
}

conformance_suite!(
    #[ignore = "needs Kafka"]
    conformance,
    Broker
);
