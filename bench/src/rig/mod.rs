//! Starts the processes that the benchmarks measure, and has the tools that measure them.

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

pub use self::broker::{Broker, Writer};
pub use self::cluster::Cluster;
pub use self::http::Http;
pub use self::peers::{JetStream, Peer, TimedAnswer};
pub use self::race::{Race, Scores, Sides, Timing};
pub use self::server::Server;

/// Returns a random loopback address. Linux gives all of 127.0.0.0/8 to loopback, so fixed ports are free on it.
fn unused_host() -> String {
    format!("127.{}.{}.{}", fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255))
}
