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

pub use self::broker::Broker;
pub use self::cluster::Cluster;
pub use self::http::Http;
pub use self::peers::{JetStream, Peer};
pub use self::race::{Done, Race, Scores, Sides};
pub use self::server::Server;

/// Linux gives all of 127.0.0.0/8 to loopback, so fixed ports are free there.
fn unused_host() -> String {
    format!("127.{}.{}.{}", fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255))
}
