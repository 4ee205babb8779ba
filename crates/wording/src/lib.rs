//! This crate formats what the commands and the plain HTTP routes print: the names of enum values, JSON for scripts,
//! and text that is safe for a terminal. It is separate from `weirgate-api` because the client library needs none of
//! it.

pub mod json;
mod names;
mod terminal;

pub use names::Named;
pub use terminal::{escape_for_terminal, for_stdout};
