//! Catches panics in the client's background tasks.
//!
//! The client runs in the user's process, so a panic in one of its tasks must fail a call, and never end that process.

use weirgate_api::{Error, Reason};
use weirgate_tasks::catch_panic;

use crate::Result;

/// Runs `work`, and turns a panic in it into an error that names the task.
pub async fn fail_on_panic(name: &'static str, work: impl Future<Output = Result<()>>) -> Result<()> {
    match catch_panic(name, work).await {
        Ok(result) => result,
        Err(_) => {
            Err(Error::new(Reason::Unknown, format!("the client's task \"{name}\" panicked; please report that")))
        }
    }
}
