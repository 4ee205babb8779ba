//! Tests the dispatcher from outside: with transcripts of commands and their effects, and with a seeded simulation.

mod simulation;
mod stream;
mod transcript;
