//! Runs shards and serves the API. Start at [`Node`].
//!
//! Invariant: a reply about a consumer is worked out first, and sent once a later commit has counted.

mod catalog;
mod clock;
mod cursors;
mod error;
mod groups;
mod http;
mod lag;
mod local_readers;
mod retention;
mod shard;
mod streams;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::net::{TcpListener, UnixListener};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use weirgate_api::{Error, Reason};
use weirgate_log::{Log, StreamId, StreamInfo, StreamLayout};

use self::catalog::Catalog;
pub use self::error::from_log;
pub use self::local_readers::LocalReader;
use self::shard::{Resources, Shards};

type Result<T, E = Error> = std::result::Result<T, E>;

const JOURNAL: &str = "__weirgate";
const JOURNAL_FILE_SIZE: u64 = 256 << 10;
const DEFAULT_SHARDS: u32 = 8;
pub const MAX_SHARDS: u32 = 256;
/// How long a stop waits for calls that are under way.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a start waits for retention, so that a short command does not see records that are past a limit.
const FIRST_RETENTION_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default)]
pub struct Config {
    /// Counts only when the journal is first made.
    pub shards: Option<u32>,
    /// The folder where [`LocalReader`]s leave their marks.
    pub folder: Option<PathBuf>,
}

/// A running server.
pub struct Node {
    core: Arc<Core>,
    servers: TaskTracker,
    retention: tokio::task::JoinHandle<()>,
}

/// What every call works with.
struct Core {
    resources: Arc<Resources>,
    catalog: Arc<Catalog>,
    shards: Shards,
    readers: groups::Readers,
    folder: Option<PathBuf>,
    /// The number of partitions that each stream had when its cursors were last spread.
    spread_to: Mutex<HashMap<StreamId, u32>>,
    stopping: CancellationToken,
    stopped_serving: CancellationToken,
}

impl Core {
    fn log(&self) -> &dyn Log {
        &*self.resources.log
    }

    async fn stream(&self, name: &str) -> Result<StreamInfo> {
        weirgate_api::limits::check_stream_name(name)?;
        self.log().stream(name).await.map_err(from_log)
    }

    /// Runs a change of several steps to its end, even if its caller leaves.
    async fn uninterrupted<T: Send + 'static, F>(self: &Arc<Self>, change: impl FnOnce(Arc<Self>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        tokio::spawn(change(self.clone())).await.unwrap_or_else(|_| Err(error::interrupted()))
    }
}

impl Node {
    /// Returns once every shard is claimed and replayed.
    pub async fn start(log: Arc<dyn Log>, config: Config) -> Result<Self> {
        let journal = open_journal(&*log, config.shards).await?;
        let catalog = Arc::new(Catalog::open(log.clone(), &journal).await?);
        let count = catalog.shards();
        if config.shards.is_some_and(|shards| shards != count) {
            return Err(Error::invalid(format!(
                "this data has {count} shards, and that cannot change; leave out --shards"
            )));
        }
        let resources = Arc::new(Resources::new(log));
        let shards = Shards::start(&resources, &catalog, &journal).await?;
        let core = Arc::new(Core {
            resources,
            catalog,
            shards,
            readers: groups::Readers::default(),
            folder: config.folder,
            spread_to: Mutex::default(),
            stopping: CancellationToken::new(),
            stopped_serving: CancellationToken::new(),
        });
        local_readers::watch_all(&core);
        let (first_pass_done, first_pass) = tokio::sync::oneshot::channel();
        let retention = tokio::spawn(retention::run(core.clone(), first_pass_done));
        let _ = tokio::time::timeout(FIRST_RETENTION_WAIT, first_pass).await;
        Ok(Self { core, servers: TaskTracker::new(), retention })
    }

    pub fn serve_tcp(&self, listener: TcpListener) {
        let accept = async move |listener: &TcpListener| {
            let (connection, _) = listener.accept().await?;
            connection.set_nodelay(true).map(|()| connection)
        };
        self.servers.spawn(http::serve(
            self.core.clone(),
            true,
            async_stream::stream! {
                loop { yield accept(&listener).await }
            },
        ));
    }

    /// HTTP/2 only. The server then speaks first, and once it has, a stop loses none of the connection's calls.
    pub fn serve_unix(&self, listener: UnixListener) {
        self.servers.spawn(http::serve(
            self.core.clone(),
            false,
            async_stream::stream! {
                loop { yield listener.accept().await.map(|(connection, _)| connection) }
            },
        ));
    }

    /// Checks the end of every partition now, rather than at first use, so that damage is reported at once.
    pub fn check_partitions(&self) {
        let core = self.core.clone();
        self.servers.spawn(self.core.stopping.clone().run_until_cancelled_owned(async move {
            for stream in core.log().streams().await.unwrap_or_default() {
                for partition in stream.partitions() {
                    if let Err(error) = core.log().bounds(&partition).await {
                        tracing::error!("{error}");
                    }
                }
            }
        }));
    }

    /// Finishes the calls that are under way, and makes all that was accepted durable.
    pub async fn stop(self) {
        self.core.stopping.cancel();
        self.servers.close();
        let _ = tokio::time::timeout(STOP_TIMEOUT, self.servers.wait()).await;
        self.core.stopped_serving.cancel();
        let _ = tokio::time::timeout(STOP_TIMEOUT, self.retention).await;
        self.core.shards.stop().await;
        self.core.log().close().await;
    }
}

async fn open_journal(log: &dyn Log, shards: Option<u32>) -> Result<StreamInfo> {
    // Partition 0 is the catalog.
    let partitions = 1 + shards.unwrap_or(DEFAULT_SHARDS).clamp(1, MAX_SHARDS);
    match log
        .create_stream(JOURNAL, StreamLayout { uses_reserve: true, ..StreamLayout::new(partitions, JOURNAL_FILE_SIZE) })
        .await
    {
        Err(weirgate_log::Error::StreamExists(_)) => log.stream(JOURNAL).await,
        other => other,
    }
    .map_err(from_log)
}

fn stopping() -> Error {
    Error::new(Reason::Unavailable, "the server is stopping")
}
