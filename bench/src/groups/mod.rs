//! The benchmarks of groups. Some compare them with the ways in which Kafka and JetStream share out work.

pub mod failing_keys;
pub mod failover;
pub mod held_key;
pub mod latency;
pub mod no_op;
pub mod pool;
pub mod slow_handlers;
pub mod slow_worker;

/// A reader runs this many handlers at once, in the benchmarks whose handlers do nothing.
pub const CONCURRENCY: usize = 64;
