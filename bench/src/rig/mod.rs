//! The processes that are measured, and the means to measure them.

mod broker;
mod cluster;
mod http;
mod peers;
pub mod process;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../../crates/weirgate/tests/e2e/harness/proxy.rs"]
mod proxy;
mod race;
mod server;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub use self::broker::Broker;
pub use self::cluster::Cluster;
pub use self::http::Http;
pub use self::peers::{JetStream, Peer};
pub use self::race::{Done, Race, Scores, Sides};
pub use self::server::Server;

/// A name for a stream, a group or a cluster that nothing has had yet.
pub fn unused_name() -> String {
    static USED: AtomicU64 = AtomicU64::new(0);
    format!("n{}", USED.fetch_add(1, Relaxed))
}

/// Linux gives all of 127.0.0.0/8 to loopback, so fixed ports are free there.
fn unused_host() -> String {
    format!("127.{}.{}.{}", fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255))
}
