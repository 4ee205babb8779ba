//! Bounds what the queries that come to this node may take together.

use std::sync::Arc;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use weirgate_api::{Error, QueryResponse, Reason};

use crate::error::Result;

/// Queries that wait for their turn are counted too, since each keeps a snapshot.
const MAX_QUERIES: usize = 10_000;
const HELD_BACK_BYTES_OF_ONE: usize = 32 << 20;
const HELD_BACK_BYTES_OF_ALL: usize = 256 << 20;

pub type Responses = BoxStream<'static, Result<QueryResponse>>;

/// This counts the queries that are under way, and the bytes of their answers that are held back.
pub struct QueryAdmission {
    queries: Arc<Semaphore>,
    held_back_bytes: Arc<Semaphore>,
}

impl Default for QueryAdmission {
    fn default() -> Self {
        Self {
            queries: Semaphore::new(MAX_QUERIES).into(),
            held_back_bytes: Semaphore::new(HELD_BACK_BYTES_OF_ALL).into(),
        }
    }
}

impl QueryAdmission {
    /// Takes one of the node's [`MAX_QUERIES`] places until the permit is dropped. Fails at once if none is free.
    pub fn admit(&self) -> Result<OwnedSemaphorePermit> {
        self.queries.clone().try_acquire_owned().map_err(|_| {
            Error::new(
                Reason::LimitReached,
                format!("this node has {MAX_QUERIES} queries under way; send fewer at once"),
            )
        })
    }

    /// Waits for the first response before any is sent, so that an early error fails the whole call.
    ///
    /// If the query `spans_nodes`, this holds back as many responses as there is room for. Until the first one is sent,
    /// the query can be begun again when a node fails.
    pub async fn hold_back(&self, responses: Responses, spans_nodes: bool) -> Result<Responses> {
        let mut responses = responses.fuse();
        let mut held = Vec::new();
        let mut held_bytes = 0;
        while let Some(response) = responses.try_next().await? {
            let bytes = size_of::<QueryResponse>() + response.rows.len();
            held_bytes += bytes;
            let mut room = None;
            if spans_nodes && held_bytes < HELD_BACK_BYTES_OF_ONE {
                room = self.held_back_bytes.clone().try_acquire_many_owned(bytes as u32).ok();
            }
            let is_full = room.is_none();
            held.push((response, room));
            if is_full {
                break;
            }
        }
        Ok(futures::stream::iter(held).map(|(response, _room)| Ok(response)).chain(responses).boxed())
    }
}
