//! This crate fetches schemas from a registry that has Confluent's API. Start at [`Registry`].
//!
//! It keeps two kinds of failure apart. If the registry says that it has no such schema, records with that id are
//! rejects. If the registry cannot be asked, or something else answers in its place, the caller waits.
//!
//! No message from this crate quotes a secret, or the text of a failed answer, which might repeat one.

mod cache;
mod client;
mod failure;
mod settings;
mod source;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use weirgate_api::{Error, Reason};
use weirgate_formats::{Schema, SchemaId, SchemaSource};

use self::cache::Cache;
use self::client::Client;
pub use self::settings::{Login, RegistrySettings};
use self::source::NoSource;

/// At most this many schemas are fetched at once. Each makes one request at a time.
const MAX_FETCHES: usize = 8;
/// After a failure, fetches fail with the same error for this long, and make no request.
const FAIL_FAST_PERIOD: Duration = Duration::from_secs(1);

/// This is the result of [`Registry::fetch`].
type Fetched = Result<Result<Arc<Schema>, String>, Error>;

/// This is a client of one registry, which may have several URLs. A node shares one among all its tasks.
pub struct Registry {
    client: Client,
    cache: Cache,
    fetches: Semaphore,
    last_failure: Mutex<Option<(Instant, Error)>>,
}

impl Registry {
    /// Checks the settings and prepares a client. It makes no request.
    pub fn new(settings: RegistrySettings) -> Result<Self, Error> {
        Ok(Self {
            client: Client::new(&settings)?,
            cache: Cache::default(),
            fetches: Semaphore::new(MAX_FETCHES),
            last_failure: Mutex::default(),
        })
    }

    /// Returns the schema that has this id. It is cancel-safe.
    ///
    /// The outer error has [`Reason::Unavailable`], and the caller should wait and try again. The inner error means
    /// that records with this id are rejects. Its text completes the sentence "the value has the schema id N, and".
    pub async fn fetch(&self, id: SchemaId) -> Result<Result<Arc<Schema>, String>, Error> {
        self.cache.get_or_fetch(id, self.fetch_anew(id)).await
    }

    /// Forgets the ids that have had no usable schema, so that the registry is asked for them again at once.
    pub fn forget_refusals(&self) {
        self.cache.forget_refusals();
    }

    /// Asks the registry for its types of schema, which proves the URL, the certificates and the login.
    pub async fn check(&self) -> Result<(), Error> {
        self.client.check().await
    }

    /// Returns the registry's URLs, without their credentials.
    pub fn address(&self) -> String {
        self.client.address()
    }

    async fn fetch_anew(&self, id: SchemaId) -> Fetched {
        self.fail_fast()?;
        let _permit = self.fetches.acquire().await;
        // A fetch that was ahead in the queue may have failed meanwhile.
        self.fail_fast()?;
        match source::fetch(&self.client, id).await {
            Ok(source) => compile(source).await,
            Err(NoSource::Refused(reason)) => Ok(Err(reason)),
            Err(NoSource::Unavailable(error)) => {
                *self.last_failure.lock() = Some((Instant::now(), error.clone()));
                Err(error)
            }
        }
    }

    fn fail_fast(&self) -> Result<(), Error> {
        match &*self.last_failure.lock() {
            Some((failed_at, error)) if failed_at.elapsed() < FAIL_FAST_PERIOD => Err(error.clone()),
            _ => Ok(()),
        }
    }
}

/// Compiles a schema on a thread that may block.
async fn compile(source: SchemaSource) -> Fetched {
    const TASK: &str = "compile a schema";
    let format = source.format;
    let work = move || {
        let compiled = weirgate_tasks::catch_blocking_panic(TASK, || Schema::compile(source));
        compiled.unwrap_or_else(|panicked| Err(panicked.to_string()))
    };
    let compiled = weirgate_tasks::spawn_blocking(TASK, work)
        .await
        .map_err(|_| Error::new(Reason::Unavailable, "the node is stopping; try again when it has started"))?;
    Ok(compiled.map(Arc::new).map_err(|cause| format!("that {format} schema cannot be used: {cause}")))
}
