//! This crate words what the commands and the plain HTTP routes print. The client library needs none of it.

pub mod json;
mod names;
mod terminal;

pub use names::Named;
pub use terminal::{defused, for_stdout};
