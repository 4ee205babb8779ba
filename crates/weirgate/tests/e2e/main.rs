//! Tests of the built binary, with real servers, workers, signals and disks.

mod api;
mod commands;
mod crashes;
mod cursors;
mod docs;
mod groups;
mod harness;
mod kafka;
mod lag;
mod pool;
mod retention;
mod scenarios;
mod storage;
mod supervision;
mod tables;
mod trial;
mod workers;
