//! Runs edits, which are changes that read the catalog, work something out, and write it back.

use std::sync::Arc;

use weirgate_api::Error;

use crate::error::Result;
use crate::tasks;

pub type EditResult<T> = Result<T, EditError>;

/// This says why a change of the catalog was not made.
#[derive(Debug)]
pub enum EditError {
    /// Another call changed the same thing meanwhile, so the whole change must be worked out again.
    Conflict,
    Failed(Error),
}

impl From<Error> for EditError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// Runs `edit` on `service`, and begins it again from the start after each [`EditError::Conflict`].
///
/// Each try runs in a task of its own, called `name`, so that it finishes all its steps even if the caller leaves.
pub async fn run_edit<S, T, F>(
    name: &'static str,
    service: &Arc<S>,
    edit: impl FnOnce(Arc<S>) -> F + Clone,
) -> Result<T>
where
    T: Send + 'static,
    F: Future<Output = EditResult<T>> + Send + 'static,
{
    loop {
        let attempt = edit.clone()(service.clone());
        match tasks::spawn_for_call(name, attempt).await? {
            Ok(output) => return Ok(output),
            Err(EditError::Failed(error)) => return Err(error),
            Err(EditError::Conflict) => {}
        }
    }
}
