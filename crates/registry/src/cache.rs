//! Remembers fetched schemas, and lets callers that want the same id at the same time share one fetch.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use weirgate_formats::SchemaId;

use crate::Fetched;

/// The cache is emptied when it has this many ids. It fills again with those that are in use.
const MAX_CACHED_IDS: usize = 1000;
/// The cache is also emptied when the texts of its schemas are this large together.
const MAX_CACHED_BYTES: usize = 64 << 20;
/// An id that has no usable schema is asked for again after this long, since one may have been registered.
const REFUSAL_LIFETIME: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Cache {
    /// A cell is empty while its fetch runs.
    cells: Mutex<HashMap<SchemaId, Arc<OnceCell<Entry>>>>,
}

struct Entry {
    fetched: Fetched,
    fetched_at: Instant,
}

impl Entry {
    /// Returns true if a new caller may be given this entry. A failure is only for those who waited for it.
    fn is_current(&self) -> bool {
        match &self.fetched {
            Ok(Ok(_)) => true,
            Ok(Err(_)) => self.fetched_at.elapsed() < REFUSAL_LIFETIME,
            Err(_) => false,
        }
    }

    fn text_bytes(&self) -> usize {
        let Ok(Ok(schema)) = &self.fetched else { return 0 };
        schema.source.text.len() + schema.source.references.iter().map(|file| file.text.len()).sum::<usize>()
    }
}

impl Cache {
    /// Returns what is known of `id`, or else the result of `fetch`, which runs only if no other caller's is running.
    pub async fn get_or_fetch(&self, id: SchemaId, fetch: impl Future<Output = Fetched>) -> Fetched {
        let cell = self.cell_of(id);
        let entry = cell.get_or_init(|| async { Entry { fetched: fetch.await, fetched_at: Instant::now() } }).await;
        entry.fetched.clone()
    }

    pub fn forget_refusals(&self) {
        let is_refusal = |entry: &Entry| matches!(entry.fetched, Ok(Err(_)));
        self.cells.lock().retain(|_, cell| !cell.get().is_some_and(is_refusal));
    }

    fn cell_of(&self, id: SchemaId) -> Arc<OnceCell<Entry>> {
        let mut cells = self.cells.lock();
        if let Some(cell) = cells.get(&id).filter(|cell| cell.get().is_none_or(Entry::is_current)) {
            return cell.clone();
        }
        let is_awaited = |cell: &Arc<OnceCell<Entry>>| !cell.initialized() && Arc::strong_count(cell) > 1;
        cells.retain(|_, cell| is_awaited(cell) || cell.get().is_some_and(Entry::is_current));
        let bytes: usize = cells.values().filter_map(|cell| cell.get()).map(Entry::text_bytes).sum();
        if cells.len() >= MAX_CACHED_IDS || bytes >= MAX_CACHED_BYTES {
            cells.retain(|_, cell| is_awaited(cell));
        }
        let cell = Arc::new(OnceCell::new());
        cells.insert(id, cell.clone());
        cell
    }
}

#[tokio::test]
async fn the_cache_is_bounded() {
    let cache = Cache::default();
    for id in 0..=MAX_CACHED_IDS as u32 {
        assert!(cache.get_or_fetch(SchemaId::Number(id), async { Ok(Err("unknown".into())) }).await.is_ok());
    }
    assert!(cache.cells.lock().len() <= MAX_CACHED_IDS);
}
