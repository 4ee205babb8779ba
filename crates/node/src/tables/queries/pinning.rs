//! Pins a snapshot of each table that a query reads, on each node that gives a share of it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::future::try_join_all;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tokio::time::sleep;
use weirgate_api::{Error, Reason};
use weirgate_ids::NodeId;
use weirgate_peers::{Fragment, ReadResult, ReplicaRead};
use weirgate_sql::{Pinned, Share, Source};

use super::Queries;
use crate::access::Caller;
use crate::catalog::Catalog;
use crate::error::{Result, interrupted};
use crate::peer_client::Messages;
use crate::tables::consistency::ReadConsistency;
use crate::tables::peers::ReplicaPeers;
use crate::tables::router::{ReplicaRouter, RoutingHints, TableRead, TableShare};

/// Beyond its own wait, a query waits this long for all its nodes to have the same columns.
const SAME_COLUMNS_WAIT: Duration = Duration::from_secs(2);
const PIN_AGAIN_AFTER: Duration = Duration::from_millis(10);

/// This is a snapshot of one replica, which is kept for as long as this is.
pub enum Pin {
    Local(Arc<Pinned>),
    /// The other node keeps it while the call lasts. The lock is only there to let threads share this.
    Remote {
        _call: Mutex<Messages<ReadResult>>,
    },
}

/// These are the snapshots of all the tables of one query.
pub struct PinnedTables {
    /// Each name that the query uses, with the index of its table in `reads`. Two spellings of a name share one.
    names: Vec<(String, usize)>,
    pub reads: Vec<TableRead<Pin>>,
}

/// These are the nodes whose shares of a query have failed in a way that another replica's might not.
#[derive(Clone, Default)]
pub struct FailedNodes(Arc<Mutex<Vec<NodeId>>>);

impl FailedNodes {
    pub fn add(&self, node: NodeId) {
        self.0.lock().push(node);
    }

    pub fn list(&self) -> Vec<NodeId> {
        self.0.lock().clone()
    }
}

/// Returns true if an error is one that the same query might not meet on another replica.
pub fn is_one_replica_s_fault(error: &Error) -> bool {
    error.is_transient() || matches!(error.reason(), Reason::Damaged | Reason::StorageFailed)
}

impl Queries {
    /// Pins the tables with these names. Another node keeps a snapshot for at most `keep_for`.
    ///
    /// One plan cannot serve two versions of a table's columns, so it begins again if they have changed meanwhile.
    pub(super) async fn pin_tables(
        &self,
        caller: &Caller,
        names: &[String],
        consistency: &ReadConsistency,
        avoided: &[NodeId],
        keep_for: Duration,
    ) -> Result<PinnedTables> {
        let began = Instant::now();
        loop {
            let pinned = self.pin_once(caller, names, consistency, avoided, keep_for).await?;
            let Some(changed) = pinned.reads.iter().find(|read| has_other_columns(read)) else { return Ok(pinned) };
            if began.elapsed() > consistency.wait + SAME_COLUMNS_WAIT {
                let message = format!("the columns of table {} are changing; try again", changed.def.name);
                return Err(Error::new(Reason::Unavailable, message));
            }
            sleep(PIN_AGAIN_AFTER).await;
        }
    }

    async fn pin_once(
        &self,
        caller: &Caller,
        names: &[String],
        consistency: &ReadConsistency,
        avoided: &[NodeId],
        keep_for: Duration,
    ) -> Result<PinnedTables> {
        let mut indexed_names = Vec::<(String, usize)>::new();
        let mut candidates = Vec::new();
        for name in names {
            let index = match indexed_names.iter().find(|(earlier, _)| earlier.eq_ignore_ascii_case(name)) {
                Some((_, index)) => *index,
                None => {
                    candidates.push(self.candidates_for(caller, name, consistency).await?);
                    candidates.len() - 1
                }
            };
            indexed_names.push((name.clone(), index));
        }
        consistency.check_mark(candidates.iter().flatten())?;
        let hints = RoutingHints { prefers_this_node: false, avoided };
        let pin_on = |node, read| self.pin_on(node, read, keep_for);
        let reads = candidates.iter().map(|tables| self.read_one_of(tables, consistency, hints, &pin_on));
        Ok(PinnedTables { names: indexed_names, reads: try_join_all(reads).await? })
    }

    async fn pin_on(&self, node: NodeId, read: ReplicaRead, keep_for: Duration) -> Result<(ReadResult, Pin)> {
        if node == self.cluster.me.id() {
            let (result, pinned) = self.router.replicas.pin(&read).await?;
            return Ok((result, Pin::Local(pinned)));
        }
        let peers = &self.router.peers;
        let read = ReplicaRead { keep: keep_for.as_micros() as u64, ..read };
        let mut call = peers.call(node, |peer| peer.pin(read)).await?;
        let result = peers.next_from(node, &mut call).await?.ok_or_else(interrupted)?;
        Ok((result, Pin::Remote { _call: call.into() }))
    }
}

/// Returns true if a share of a table has columns of other types than the definition that the query is planned by.
fn has_other_columns(read: &TableRead<Pin>) -> bool {
    let differs = |share: &TableShare<Pin>| share.result.column_changes != read.def.column_changes;
    whole_local_snapshot(read).is_none() && read.shares.iter().any(differs)
}

/// Returns a table's snapshot if all of it is on this node.
fn whole_local_snapshot(read: &TableRead<Pin>) -> Option<&Pinned> {
    match &read.shares[..] {
        [TableShare { taken: Pin::Local(pinned), .. }] => Some(pinned),
        _ => None,
    }
}

impl PinnedTables {
    pub fn spans_nodes(&self) -> bool {
        self.reads.iter().any(|read| whole_local_snapshot(read).is_none())
    }

    /// Says which table each alias chose. It is added to an error, which may hold for only one of an alias's tables.
    pub fn describe_aliases(&self, catalog: &Catalog) -> String {
        let aliases = self.names.iter().filter(|(name, _)| catalog.alias(name).is_some());
        aliases.map(|(name, index)| format!(" (alias {name} chose table {})", self.reads[*index].def.name)).collect()
    }

    /// Returns each name with the source that the SQL engine reads it from.
    pub fn into_sources(self, router: &ReplicaRouter, failed_nodes: &FailedNodes) -> Result<Vec<(String, Source)>> {
        let mut sources = Vec::new();
        for read in self.reads {
            sources.push(source_of(read, router, failed_nodes)?);
        }
        Ok(self.names.into_iter().map(|(name, index)| (name, sources[index].clone())).collect())
    }
}

fn source_of(read: TableRead<Pin>, router: &ReplicaRouter, failed_nodes: &FailedNodes) -> Result<Source> {
    if let Some(pinned) = whole_local_snapshot(&read) {
        return Ok(Source::Here(pinned.snapshot.clone()));
    }
    let pinned_share = |share: TableShare<Pin>| -> Arc<dyn Share> {
        let node_name = router.cluster.name_of(share.node);
        Arc::new(PinnedShare { share, node_name, peers: router.peers.clone(), failed_nodes: failed_nodes.clone() })
    };
    Ok(Source::Spread(read.def.schema()?.into(), read.shares.into_iter().map(pinned_share).collect()))
}

/// This is one node's share of a table, on which the SQL engine can run fragments of a query's plan.
struct PinnedShare {
    share: TableShare<Pin>,
    node_name: String,
    peers: Arc<ReplicaPeers>,
    failed_nodes: FailedNodes,
}

impl Share for PinnedShare {
    fn node(&self) -> &str {
        &self.node_name
    }

    fn rows(&self) -> u64 {
        self.share.result.rows
    }

    fn run(&self, plan: Bytes) -> BoxStream<'static, Result<Bytes>> {
        let node = self.share.node;
        let batches = match &self.share.taken {
            Pin::Local(pinned) => futures::stream::iter([pinned.run(&plan)]).try_flatten().boxed(),
            Pin::Remote { .. } => run_on_peer(self.peers.clone(), node, Fragment { pin: self.share.result.pin, plan }),
        };
        let failed_nodes = self.failed_nodes.clone();
        let note_failure = move |error: &Error| {
            if is_one_replica_s_fault(error) {
                failed_nodes.add(node);
            }
        };
        batches.inspect_err(note_failure).boxed()
    }
}

fn run_on_peer(peers: Arc<ReplicaPeers>, node: NodeId, fragment: Fragment) -> BoxStream<'static, Result<Bytes>> {
    Box::pin(async_stream::try_stream! {
        let mut batches = peers.call(node, |peer| peer.run_fragment(fragment)).await?;
        while let Some(batch) = peers.next_from(node, &mut batches).await? {
            yield batch.arrow;
        }
    })
}
