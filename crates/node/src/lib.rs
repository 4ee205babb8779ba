//! Runs shards and serves the API. Start at [`Node`].
//!
//! Invariant: a reply about a consumer is worked out first, and sent once a later commit has counted.

mod access;
mod catalog;
mod clock;
mod cluster;
mod cursors;
mod error;
pub mod fuzzing;
mod groups;
mod http;
mod lag;
mod local_readers;
pub mod metrics;
mod mirror;
mod needs;
mod retention;
mod shard;
mod streams;
mod tables;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use futures::StreamExt;
use parking_lot::Mutex;
use tokio::net::{TcpListener, UnixListener, UnixStream};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use weirgate_api::{Error, Reason};
use weirgate_client::Client;
use weirgate_journal::FeatureLevel;
use weirgate_log::{Log, StreamId, StreamInfo, StreamLayout};
pub use weirgate_sql::CountingAllocator;
pub use weirgate_table::{Location, Store};

pub use self::access::{Access, Keys, Names, Role, Secret, Tls, Token, Tokens};
use self::catalog::Catalog;
pub use self::error::from_log;
use self::http::connections::{self, Accepted};
pub use self::http::serve_only;
pub use self::local_readers::LocalReader;
pub use self::needs::{GroupNeeds, Needs, needs_of_cluster};
use self::shard::{Resources, Shards};
pub use self::streams::DEFAULT_LAYOUT;

type Result<T, E = Error> = std::result::Result<T, E>;

const JOURNAL_FILE_SIZE: u64 = 256 << 10;
/// For one node, and for a log that many can share.
const DEFAULT_SHARDS: [u32; 2] = [8, 16];
pub const MAX_SHARDS: u32 = 256;
/// How long a stop waits for calls that are under way; and how long of that its shards wait to be handed over.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
const HANDOVER_WAIT: Duration = Duration::from_millis(200);
/// How long a start waits for retention, so that a short command does not see records that are past a limit.
const FIRST_RETENTION_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub struct Config {
    /// Counts only when the journal is first made.
    pub shards: Option<u32>,
    /// The folder where [`LocalReader`]s leave their marks.
    pub folder: Option<PathBuf>,
    pub cluster: Option<String>,
    pub name: Option<String>,
    /// The address that it listens on, and the one that other nodes are to use if that differs.
    pub bound: Option<SocketAddr>,
    pub advertise: Option<String>,
    /// Where tables' files are, if that is not in [`Self::folder`]; and the folder that has this node's copies of them.
    pub store: Option<Location>,
    pub data: PathBuf,
    /// What all queries together may take of memory, and of disk when they spill.
    pub query_memory: Option<u64>,
    pub query_spill: Option<u64>,
    /// What the rows that tables have not stored yet may take together.
    pub table_memory: Option<u64>,
    pub access: Arc<Access>,
}

impl Config {
    pub fn cluster(&self) -> &str {
        self.cluster.as_deref().unwrap_or("weirgate")
    }

    /// The stream that holds the cluster's state, as it would be made. Its partition 0 is the catalog.
    pub fn journal(&self, log: &dyn Log) -> (String, StreamLayout) {
        let shards = self.shards.unwrap_or(DEFAULT_SHARDS[usize::from(log.shared().is_some())]).clamp(1, MAX_SHARDS);
        (
            format!("__{}", self.cluster()),
            StreamLayout { uses_reserve: true, ..StreamLayout::new(1 + shards, JOURNAL_FILE_SIZE) },
        )
    }
}

/// A running server.
pub struct Node {
    core: Arc<Core>,
    servers: TaskTracker,
    retention: TaskTracker,
}

/// What every call works with.
struct Core {
    resources: Arc<Resources>,
    catalog: Arc<Catalog>,
    shards: Shards,
    readers: groups::Readers,
    letter_audits: groups::Audits,
    tables: tables::Host,
    folder: Option<PathBuf>,
    me: cluster::Member,
    access: Arc<Access>,
    last_scrape: metrics::LastScrape,
    connections: cluster::peers::Connections,
    last_beat: Mutex<Option<tokio::time::Instant>>,
    /// The number of partitions that each stream had when its cursors were last spread.
    spread_to: Mutex<HashMap<StreamId, u32>>,
    /// A stop goes through these in turn.
    stopping: CancellationToken,
    stopped_serving: CancellationToken,
    stopped: CancellationToken,
}

impl Core {
    fn log(&self) -> &dyn Log {
        &*self.resources.log
    }

    fn is_shared(&self) -> bool {
        self.log().shared().is_some()
    }

    /// Why it cannot serve, if it cannot.
    fn unreadiness(&self) -> Option<Error> {
        self.stopping
            .is_cancelled()
            .then(stopping)
            .or_else(|| self.check_heartbeat().err())
            .or_else(|| self.shards.failure())
    }

    /// On Kafka it may be a moment old.
    async fn stream(&self, name: &str) -> Result<StreamInfo> {
        weirgate_api::limits::check_stream_name(name)?;
        Ok(self.seen(self.log().stream(name).await.map_err(from_log)?))
    }

    /// For a call that chooses offsets or changes the stream. It must act on the topic that has the name now.
    async fn fresh_stream(&self, name: &str) -> Result<StreamInfo> {
        weirgate_api::limits::check_stream_name(name)?;
        Ok(self.seen(self.log().fresh_stream(name).await.map_err(from_log)?))
    }

    fn seen(&self, stream: StreamInfo) -> StreamInfo {
        if let Some(earlier) = self.catalog.see(&stream) {
            self.catalog.unsee(earlier.id);
            self.resources.retention.forget_later(earlier);
        }
        stream
    }

    /// Runs a change of several steps to its end, even if its caller leaves; and again, if another node's came between.
    async fn uninterrupted<T: Send + 'static, F>(
        self: &Arc<Self>,
        change: impl FnOnce(Arc<Self>) -> F + Clone,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        loop {
            match tokio::spawn(change.clone()(self.clone())).await.unwrap_or_else(|_| Err(error::interrupted())) {
                Err(error) if error == catalog::conflict() => {}
                result => return result,
            }
        }
    }

    /// For as long as the node's shards run.
    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.stopped.clone().run_until_cancelled_owned(task));
    }
}

impl Node {
    /// It owns no shards until it has joined. On a shared log it must be served before that, for the others to reach it.
    pub async fn open(log: Arc<dyn Log>, config: Config) -> Result<Self> {
        let journal = open_journal(&*log, &config).await?;
        let catalog = Arc::new(Catalog::read(log.clone(), &journal).await?);
        catalog.begin(journal.layout.partitions.saturating_sub(1).min(MAX_SHARDS)).await?;
        let count = catalog.shards();
        if config.shards.is_some_and(|shards| shards != count) {
            return Err(Error::invalid(format!(
                "{} has {count} shards, and that cannot change; leave out --shards",
                journal.name
            )));
        }
        let (resources, me) = (Arc::new(Resources::new(log, config.cluster())), cluster::this_node(&config));
        let tables = tables::Host::new(&config, journal.id, resources.log.shared().is_some())?;
        let core = Arc::new(Core {
            shards: Shards::start(&resources, &catalog, &journal, me.id),
            resources,
            catalog,
            readers: groups::Readers::default(),
            letter_audits: groups::Audits::default(),
            tables,
            folder: config.folder,
            me,
            access: config.access,
            last_scrape: Default::default(),
            connections: Default::default(),
            last_beat: Mutex::default(),
            spread_to: Mutex::default(),
            stopping: CancellationToken::new(),
            stopped_serving: CancellationToken::new(),
            stopped: CancellationToken::new(),
        });
        Ok(Self { core, servers: TaskTracker::new(), retention: TaskTracker::new() })
    }

    /// Returns once the shards that fall to it are claimed and replayed. If it fails, it has stopped.
    pub async fn join(self) -> Result<Self> {
        let core = &self.core;
        let joined = async {
            if core.is_shared() {
                // So that its first heartbeat says whether it has the store. A failure is reported once it has joined.
                let _ = core.check_store().await;
                core.join().await?;
                core.spawn(mirror::run(core.clone()));
            } else {
                // The folder's lock takes the place of heartbeats.
                core.catalog.raise_level(FeatureLevel::LATEST).await?;
                core.user_streams().await?.iter().for_each(|stream| _ = core.catalog.see(stream));
                core.catalog.change_members(|members| members.admit(0, core.me.clone()));
            }
            core.shards.claimed(core.is_shared()).await
        };
        if let Err(error) = joined.await {
            self.stop().await;
            return Err(error);
        }
        local_readers::watch_all(core);
        core.start_tables();
        let (first_pass_done, first_pass) = tokio::sync::oneshot::channel();
        self.retention.spawn(retention::run(core.clone(), first_pass_done));
        let _ = timeout(FIRST_RETENTION_WAIT, first_pass).await;
        Ok(self)
    }

    /// `first` takes the paths that it has.
    pub fn serve_tcp(&self, listener: TcpListener, first: axum::Router) {
        let accepted = connections::of_tcp(listener, self.core.access.clone());
        self.servers.spawn(http::serve(self.core.clone(), Some(first), accepted));
    }

    /// HTTP/2 only. The server then speaks first, and once it has, a stop loses none of the connection's calls.
    pub fn serve_unix(&self, listener: UnixListener) {
        self.servers.spawn(http::serve(self.core.clone(), None, connections::of_unix(listener)));
    }

    /// For this process's own calls, which need no token.
    pub fn client(&self) -> Client {
        let (sender, receiver) = futures::channel::mpsc::unbounded();
        // The server would stop with its last connection.
        self.servers.spawn(http::serve(self.core.clone(), None, receiver.chain(futures::stream::pending())));
        Client::with_dial(Arc::new(move || {
            let pair = UnixStream::pair()
                .map_err(|error| Error::new(Reason::Unavailable, format!("cannot make a socket: {error}")));
            let connected = pair.and_then(|(near, far)| {
                sender.unbounded_send(Accepted::local(far)).map(|()| Box::new(near) as _).map_err(|_| stopping())
            });
            Box::pin(std::future::ready(connected))
        }))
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

    /// Finishes the calls that are under way, makes all that was accepted durable, and hands its shards over.
    pub async fn stop(self) {
        let Self { core, servers, retention } = self;
        core.hand_tables_over().await;
        core.stopping.cancel();
        let waits = if core.is_shared() { HANDOVER_WAIT } else { STOP_TIMEOUT };
        _ = (servers.close(), retention.close());
        let _ = timeout(waits, servers.wait()).await;
        core.stop_tables().await;
        core.stopped_serving.cancel();
        let _ = timeout(waits, retention.wait()).await;
        let _ = timeout(if core.is_shared() { STOP_TIMEOUT } else { Duration::MAX }, core.shards.stop()).await;
        core.stopped.cancel();
        if core.is_shared() {
            core.say_farewell().await;
            let _ = timeout(STOP_TIMEOUT, async { tokio::join!(mirror::flush(&core), servers.wait()) }).await;
        }
        core.log().close().await;
    }
}

async fn open_journal(log: &dyn Log, config: &Config) -> Result<StreamInfo> {
    use weirgate_log::Error::{NoSuchStream, StreamExists};
    let (name, layout) = config.journal(log);
    if let Err(NoSuchStream(_)) = log.stream(&name).await {
        log.create_stream(&name, layout)
            .await
            .map(drop)
            .or_else(|error| if let StreamExists(_) = error { Ok(()) } else { Err(from_log(error)) })?;
    }
    if let Some(shared) = log.shared() {
        for warning in shared.check_journal(&name).await.map_err(from_log)? {
            tracing::warn!("{warning}");
        }
    }
    log.stream(&name).await.map_err(from_log)
}

fn stopping() -> Error {
    Error::new(Reason::Unavailable, "the server is stopping")
}
