//! Tests of the built binary, with real servers, workers, signals and disks.

mod access;
mod api;
mod commands;
mod crashes;
mod cursors;
mod dead_letters;
mod docs;
mod failures;
mod fixtures;
mod groups;
mod harness;
mod kafka;
mod lag;
mod limits;
mod metrics;
mod pool;
mod retention;
mod scenarios;
mod settings;
mod storage;
mod supervision;
mod tables;
mod terminal;
mod trial;
mod urls;
mod workers;
