//! Groups, beside the ways that Kafka and JetStream share work out.

pub mod failing_keys;
pub mod failover;
pub mod held_key;
pub mod latency;
pub mod no_op;
pub mod pool;
pub mod slow_handlers;
pub mod slow_worker;

/// Of handlers that do nothing.
pub const CONCURRENCY: usize = 64;
