//! Tests of the built binary, with real servers, workers, signals and disks.

mod api;
mod commands;
mod crashes;
mod docs;
mod groups;
mod harness;
mod scenarios;
mod storage;
mod workers;
