//! Puts a node's services together, starts them, and stops them.

use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, StreamExt};
use tokio::net::{TcpListener, UnixListener, UnixStream};
use tokio::time::timeout;
use tokio_util::task::TaskTracker;
use weirgate_api::{Error, Reason};
use weirgate_client::Client;
use weirgate_log::{Log, StreamInfo};

use crate::access::Access;
use crate::catalog::Catalog;
use crate::cluster::{self, Cluster};
use crate::config::{Config, MAX_SHARDS};
use crate::cursors::Cursors;
use crate::error::{Result, from_log, stopping};
use crate::groups::{Groups, Readers};
use crate::http;
use crate::http::connections::{self, Accepted};
use crate::lag::LagReporter;
use crate::metrics::Metrics;
use crate::mirror::Mirror;
use crate::node_log::NodeLog;
use crate::readiness::Readiness;
use crate::retention::{Retention, RetentionHandle};
use crate::retention_queue::RetentionQueue;
use crate::services::Services;
use crate::shard::{ShardResources, ShardRouter, Shards};
use crate::streams::Streams;
use crate::tables::TableServices;
use crate::tasks::{self, Lifecycle};

/// A stop waits this long for calls that are under way.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
/// If other nodes can take over its shards, a node that stops waits only this long for calls before it hands them on.
const WAIT_BEFORE_HANDOVER: Duration = Duration::from_millis(200);

/// This is a running server.
pub struct Node {
    base: Base,
    services: Arc<Services>,
    access: Arc<Access>,
    servers: TaskTracker,
    /// This is `None` until the node has joined.
    retention: Option<RetentionHandle>,
}

/// These are the parts of a node that lie below its features.
struct Base {
    lifecycle: Lifecycle,
    catalog: Arc<Catalog>,
    retention_queue: Arc<RetentionQueue>,
    log: Arc<NodeLog>,
    cluster: Arc<Cluster>,
    mirror: Arc<Mirror>,
    shards: Arc<Shards>,
    router: Arc<ShardRouter>,
}

impl Base {
    fn start(engine: Arc<dyn Log>, catalog: Catalog, journal: &StreamInfo, config: &Config) -> Self {
        let me = cluster::this_node(config);
        let lifecycle = Lifecycle::default();
        let catalog = Arc::new(catalog);
        let retention_queue = Arc::new(RetentionQueue::default());
        let log = Arc::new(NodeLog::new(
            engine,
            catalog.clone(),
            retention_queue.clone(),
            config.registry.clone(),
            me.name.clone(),
        ));
        let mirror = Arc::new(Mirror::new(config.cluster(), me.id(), catalog.clone(), log.clone(), lifecycle.clone()));
        let resources = ShardResources::new(catalog.clone(), log.clone(), mirror.clone(), retention_queue.clone());
        let shards = Arc::new(Shards::start(resources, journal, me.id()));
        let cluster = Arc::new(Cluster::new(config, me, catalog.clone(), log.clone(), lifecycle.clone()));
        let router = ShardRouter::new(
            shards.clone(),
            catalog.clone(),
            cluster.clone(),
            log.clone(),
            mirror.clone(),
            lifecycle.clone(),
        );
        Self { lifecycle, catalog, retention_queue, log, cluster, mirror, shards, router: Arc::new(router) }
    }

    /// Makes the features. Each is handed the parts that it needs, which may include features that come before it.
    fn features(&self, journal: &StreamInfo, config: &Config) -> Result<Services> {
        let Self { lifecycle, catalog, retention_queue, log, cluster, mirror, shards, router } = self;
        let cursors = Arc::new(Cursors::new(log.clone(), router.clone()));
        let groups = Arc::new(Groups::new(
            catalog.clone(),
            log.clone(),
            cluster.clone(),
            router.clone(),
            mirror.clone(),
            lifecycle.clone(),
        ));
        let readers = Arc::new(Readers::new(
            catalog.clone(),
            log.clone(),
            cluster.clone(),
            shards.clone(),
            router.clone(),
            lifecycle.clone(),
            config.folder.clone(),
        ));
        let TableServices { tables, queries, replicas } = TableServices::new(
            config,
            journal.id,
            catalog.clone(),
            log.clone(),
            cluster.clone(),
            router.clone(),
            lifecycle.clone(),
        )?;
        let retention = Arc::new(Retention {
            catalog: catalog.clone(),
            log: log.clone(),
            cluster: cluster.clone(),
            router: router.clone(),
            mirror: mirror.clone(),
            cursors: cursors.clone(),
            groups: groups.clone(),
            tables: tables.clone(),
        });
        retention.register_requests();
        let streams = Arc::new(Streams {
            catalog: catalog.clone(),
            log: log.clone(),
            cluster: cluster.clone(),
            cursors: cursors.clone(),
            groups: groups.clone(),
            retention: retention.clone(),
            retention_queue: retention_queue.clone(),
            lifecycle: lifecycle.clone(),
        });
        let lag = Arc::new(LagReporter {
            catalog: catalog.clone(),
            log: log.clone(),
            groups: groups.clone(),
            cursors: cursors.clone(),
            tables: tables.clone(),
        });
        let readiness =
            Arc::new(Readiness { cluster: cluster.clone(), shards: shards.clone(), lifecycle: lifecycle.clone() });
        let metrics = Metrics::new(catalog.clone(), lag.clone(), readiness.clone());
        Ok(Services {
            streams,
            retention,
            cursors,
            groups,
            readers,
            tables,
            queries,
            lag,
            metrics,
            readiness,
            cluster: cluster.clone(),
            shard_router: router.clone(),
            replicas,
        })
    }
}

impl Node {
    /// Makes a node that owns no shards yet. Where there can be other nodes, it must be served before it joins, so that
    /// they can reach it.
    pub async fn open(log: Arc<dyn Log>, config: Config) -> Result<Self> {
        let journal = open_journal(&*log, &config).await?;
        let catalog = Catalog::read(log.clone(), &journal).await?;
        catalog.initialize(journal.layout.partitions.saturating_sub(1).min(MAX_SHARDS)).await?;
        let shards = catalog.shards();
        if config.shards.is_some_and(|given| given != shards) {
            let message = format!("{} has {shards} shards, and that cannot change; leave out --shards", journal.name);
            return Err(Error::invalid(message));
        }
        let base = Base::start(log, catalog, &journal, &config);
        let services = Arc::new(base.features(&journal, &config)?);
        Ok(Self { base, services, access: config.access, servers: TaskTracker::new(), retention: None })
    }

    /// Joins the cluster, and returns once the shards that fall to this node are claimed. If that fails, it stops the
    /// node before it returns the error.
    pub async fn join(mut self) -> Result<Self> {
        if let Err(error) = self.claim_shards().await {
            self.stop().await;
            return Err(error);
        }
        let Base { retention_queue, lifecycle, .. } = &self.base;
        self.services.readers.watch_all_local_readers();
        self.services.replicas.start();
        self.retention = Some(self.services.retention.start(retention_queue.clone(), lifecycle.clone()).await);
        Ok(self)
    }

    async fn claim_shards(&self) -> Result<()> {
        let Base { cluster, mirror, shards, .. } = &self.base;
        if cluster.can_have_peers() {
            self.services.replicas.check_store().await;
        }
        cluster.join().await?;
        if mirror.is_on() {
            mirror.start();
        }
        shards.wait_for_claims().await
    }

    /// Serves a port. A path of `extra_routes` takes precedence over the same path of the node.
    pub fn serve_tcp(&self, listener: TcpListener, extra_routes: axum::Router) {
        self.serve(Some(extra_routes), connections::of_tcp(listener, self.access.clone()));
    }

    /// Serves a socket, with HTTP/2 only. The server then speaks first, and once it has, a stop loses none of the
    /// connection's calls.
    pub fn serve_unix(&self, listener: UnixListener) {
        self.serve(None, connections::of_unix(listener));
    }

    fn serve(&self, extra_routes: Option<axum::Router>, connections: impl Stream<Item = Accepted> + Send + 'static) {
        let stopping = self.base.lifecycle.stopping.clone();
        let server = http::serve(self.services.clone(), self.access.clone(), extra_routes, connections, stopping);
        self.servers.spawn(tasks::essential("serve", server));
    }

    /// Returns a client for this process's own calls, which need no token.
    pub fn client(&self) -> Client {
        let (sender, connections) = futures::channel::mpsc::unbounded();
        // Without the endless tail, the server would stop when the client is dropped, and cut off its last calls.
        self.serve(None, connections.chain(futures::stream::pending()));
        let connect = move || {
            let (near, far) = UnixStream::pair()
                .map_err(|error| Error::new(Reason::Unavailable, format!("cannot make a socket: {error}")))?;
            sender.unbounded_send(Accepted::local(far)).map_err(|_| stopping())?;
            Ok(Box::new(near) as _)
        };
        Client::with_dial(Arc::new(move || Box::pin(std::future::ready(connect()))))
    }

    /// Checks the end of every partition now, rather than at its first use, so that damage is reported at once.
    pub fn check_partitions(&self) {
        let log = self.base.log.engine.clone();
        let check = async move {
            for stream in log.streams().await.unwrap_or_default() {
                for partition in stream.partitions() {
                    if let Err(error) = log.bounds(&partition).await {
                        tracing::error!("{error}");
                    }
                }
            }
        };
        let check = self.base.lifecycle.stopping.clone().run_until_cancelled_owned(check);
        self.servers.spawn(tasks::essential("check partitions", check));
    }

    /// Finishes the calls that are under way, makes all that was accepted durable, and hands the shards over.
    pub async fn stop(self) {
        let Self { base, services, servers, retention, .. } = self;
        let Base { lifecycle, log, cluster, mirror, shards, .. } = base;
        let can_hand_over = cluster.can_have_peers();
        let short_wait = if can_hand_over { WAIT_BEFORE_HANDOVER } else { STOP_TIMEOUT };
        services.replicas.hand_over().await;

        lifecycle.stopping.cancel();
        servers.close();
        let _ = timeout(short_wait, servers.wait()).await;
        services.replicas.stop().await;

        lifecycle.stopped_serving.cancel();
        if let Some(retention) = retention {
            let _ = timeout(short_wait, retention.wait_for_last_pass()).await;
        }
        // A remote log may be away for good, and a local one is always waited for.
        let commit_wait = if log.capabilities.is_remote { STOP_TIMEOUT } else { Duration::MAX };
        let _ = timeout(commit_wait, shards.stop()).await;

        lifecycle.stopped.cancel();
        if can_hand_over {
            cluster.say_farewell().await;
            let _ = timeout(STOP_TIMEOUT, async { tokio::join!(mirror.flush(), servers.wait()) }).await;
        }
        log.engine.close().await;
    }
}

/// Finds the stream that holds the cluster's state, and makes it if this is the cluster's first node.
async fn open_journal(log: &dyn Log, config: &Config) -> Result<StreamInfo> {
    use weirgate_log::Error::{NoSuchStream, StreamExists};
    let (name, layout) = config.journal(log);
    if let Err(NoSuchStream(_)) = log.stream(&name).await {
        match log.create_stream(&name, layout).await {
            Ok(_) | Err(StreamExists(_)) => {}
            Err(error) => return Err(from_log(error)),
        }
    }
    if let Some(kafka) = log.shared() {
        for warning in kafka.check_journal(&name).await.map_err(from_log)? {
            tracing::warn!("{warning}");
        }
    }
    log.stream(&name).await.map_err(from_log)
}
