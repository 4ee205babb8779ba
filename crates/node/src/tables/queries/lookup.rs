//! Looks rows up by their keys, in an upsert table.

use weirgate_api::{Error, LookupRequest, LookupResponse, Reason};
use weirgate_ids::NodeId;
use weirgate_peers::{ReadResult, ReplicaRead};

use super::Queries;
use crate::access::{Caller, Operation};
use crate::error::Result;
use crate::tables::consistency::ReadConsistency;
use crate::tables::router::RoutingHints;

const MAX_KEYS: usize = 1000;

impl Queries {
    /// Returns the row of each key. The response describes the table's columns only if the caller `wants_columns`.
    pub async fn lookup(&self, caller: &Caller, request: LookupRequest, wants_columns: bool) -> Result<LookupResponse> {
        caller.check_operation(Operation::Lookup)?;
        let LookupRequest { table, keys, bound } = request;
        let consistency = ReadConsistency::new(bound)?;
        self.cluster.wait_to_join().await;
        let candidates = self.candidates_for(caller, &table, &consistency).await?;
        if let Some(def) = candidates.iter().find(|def| !def.is_upsert) {
            return Err(Error::invalid(format!(
                "table {0} keeps every row, so it has no keys to look up; make one with --upsert, or use SQL such as: \
                 SELECT * FROM {0} WHERE _key = 'k'",
                def.name
            )));
        }
        if keys.len() > MAX_KEYS {
            return Err(Error::new(Reason::TooLarge, format!("a lookup may have {MAX_KEYS} keys; send them in parts")));
        }
        consistency.check_mark(candidates.iter())?;

        // Passing a lookup on to another node costs more than answering it.
        let hints = RoutingHints { prefers_this_node: true, avoided: &[] };
        let look_up_on = |node, read| self.look_up_on(node, ReplicaRead { keys: keys.clone(), wants_columns, ..read });
        let mut read = self.read_one_of(&candidates, &consistency, hints, &look_up_on).await?;
        let freshness = Some(self.describe_freshness(&consistency, std::slice::from_ref(&read)));
        // One replica has all of an upsert table.
        let result = read.shares.pop().map(|share| share.result).unwrap_or_default();
        Ok(LookupResponse { rows: result.found, columns: result.columns, freshness })
    }

    async fn look_up_on(&self, node: NodeId, read: ReplicaRead) -> Result<(ReadResult, ())> {
        let result = if node == self.cluster.me.id() {
            self.router.replicas.look_up(&read).await?
        } else {
            // This future is large, and would otherwise make that of every local lookup as large.
            Box::pin(self.router.peers.call(node, |peer| peer.lookup(read))).await?
        };
        Ok((result, ()))
    }
}
