//! This crate runs shards and serves the API. Start at [`Node`], which puts the services together.
//!
//! The modules are in layers, and one imports only from its own layer and those below. No two import each other.
//! `dev/check_imports.py` holds them to that, by the headings and the order below.

// Layer: wiring
pub mod fuzzing;
mod needs;
mod node;

// Layer: transports
mod grpc;
mod http;
mod services;

// Layer: features
mod cursors;
mod groups;
mod lag;
mod lag_entry;
mod metrics;
mod readiness;
mod retention;
mod streams;
mod tables;

// Layer: shards and membership
mod cluster;
mod mirror;
mod peer_client;
mod shard;

// Layer: the journal and the log
mod catalog;
mod dead_letters;
mod decoding;
mod members;
mod node_log;
mod retention_queue;

// Layer: basics
mod access;
mod clock;
mod config;
mod error;
mod meter;
mod partition_key;
mod tasks;

pub use weirgate_sql::CountingAllocator;
pub use weirgate_table::{Location, Store};

pub use self::access::{Access, Keys, Names, Role, Secret, Tls, Token, Tokens};
pub use self::config::{Config, MAX_SHARDS};
pub use self::error::from_log;
pub use self::groups::LocalReader;
pub use self::http::{metrics_of_process, serve_only};
pub use self::metrics::Families;
pub use self::needs::{GroupNeeds, Needs, needs_of_cluster};
pub use self::node::Node;
pub use self::node_log::DEFAULT_LAYOUT;
pub use self::tables::SLOW_QUERY_LOG;
