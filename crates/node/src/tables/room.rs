//! What the queries that come to this node may take together.

use std::sync::Arc;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tokio::sync::Semaphore;
use weirgate_api::QueryResponse;

use crate::Result;

/// Those that wait are counted too, since each keeps a snapshot.
pub const QUERIES: usize = 10_000;
/// Of one answer, and of all.
const HELD_BACK_BYTES: [usize; 2] = [32 << 20, 256 << 20];

pub type Responses = BoxStream<'static, Result<QueryResponse>>;

pub struct Room {
    pub queries: Arc<Semaphore>,
    held_back: Arc<Semaphore>,
}

impl Default for Room {
    fn default() -> Self {
        Self { queries: Semaphore::new(QUERIES).into(), held_back: Semaphore::new(HELD_BACK_BYTES[1]).into() }
    }
}

impl Room {
    /// Waits for the first response; and with `is_spread` for all that there is room for, so that the query can be
    /// begun again if a node fails meanwhile.
    pub async fn hold_back(&self, responses: Responses, is_spread: bool) -> Result<Responses> {
        let (mut responses, mut held, mut size) = (responses.fuse(), Vec::new(), 0);
        while let Some(response) = responses.try_next().await? {
            let bytes = size_of::<QueryResponse>() + response.rows.len();
            size += bytes;
            let room = (is_spread && size < HELD_BACK_BYTES[0])
                .then(|| self.held_back.clone().try_acquire_many_owned(bytes as u32).ok())
                .flatten();
            let is_full = room.is_none();
            held.push((response, room));
            if is_full {
                break;
            }
        }
        Ok(futures::stream::iter(held).map(|(response, _room)| Ok(response)).chain(responses).boxed())
    }
}
