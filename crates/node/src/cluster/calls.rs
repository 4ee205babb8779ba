//! What all calls between nodes share: the envelope that says whom a call is for, and the greeting of a node that
//! joins.

use std::time::Duration;

use futures::future::join_all;
use tokio::time::timeout;
use weirgate_api::{Error, Reason};
use weirgate_ids::NodeId;
use weirgate_peers::{AskRequest, Envelope, Greeting};

use super::Cluster;
use crate::error::{Result, interrupted};
use crate::members::Member;
use crate::peer_client::PeerClient;

/// A node that is greeted gets this long to call back. The node that greets it waits three times as long.
const CALL_BACK_TIMEOUT: Duration = Duration::from_millis(900);
/// A change of the catalog waits this long for the other nodes to have seen it.
const ANNOUNCE_TIMEOUT: Duration = Duration::from_secs(1);

fn no_answer(address: &str) -> Error {
    Error::new(Reason::Unavailable, format!("{address} does not answer in time"))
}

impl Cluster {
    pub fn client_of(&self, peer: &Member) -> PeerClient {
        self.peers.get(&peer.address, &self.catalog.roster())
    }

    /// Makes the envelope of a call that the other node may answer only once it has read the catalog as far as this
    /// one.
    pub fn envelope(&self, to: NodeId) -> Envelope {
        Envelope { to: to.0, catalog: self.catalog.position() }
    }

    /// Makes an envelope that asks the other node to have read only the catalog's content, and not the heartbeats
    /// since. So a node that cannot read the log can still answer.
    pub fn envelope_without_heartbeats(&self, to: NodeId) -> Envelope {
        Envelope { to: to.0, catalog: self.catalog.position_of_content() }
    }

    /// Checks that a call is meant for this node, and reads the catalog as far as its caller had.
    pub async fn open_envelope(&self, envelope: Option<Envelope>) -> Result<()> {
        let Some(envelope) = envelope.filter(|envelope| NodeId(envelope.to) == self.me.id()) else {
            return Err(Error::new(Reason::Unavailable, "another node has that address"));
        };
        // The call has not begun, so it can be made again whatever went wrong.
        self.catalog.read_to(envelope.catalog).await.map_err(|error| Error::new(Reason::Unavailable, error.to_string()))
    }

    /// Waits for a call on `peer`, unless it is found dead first. A node that is frozen may never answer.
    pub async fn unless_dead<T>(&self, peer: &Member, call: impl Future<Output = Result<T>>) -> Result<T> {
        let mut roster = self.catalog.watch_roster();
        tokio::select! {
            result = call => result,
            _ = roster.wait_for(|roster| !roster.is_alive(peer.id())) => Err(interrupted()),
        }
    }

    /// Makes a call that only has `peer` catch up with the catalog.
    async fn ping(&self, peer: &Member) -> Result<()> {
        let request = AskRequest { envelope: Some(self.envelope(peer.id())), ..AskRequest::default() };
        self.client_of(peer).ask(request).await?;
        Ok(())
    }

    /// Checks that this node can call `peer`, and that `peer` can call back.
    pub(super) async fn greet(&self, peer: &Member) -> Result<()> {
        let greeting = Greeting {
            envelope: Some(self.envelope(peer.id())),
            from: self.me.id().0,
            address: self.me.address.clone(),
        };
        let greeted = timeout(3 * CALL_BACK_TIMEOUT, self.client_of(peer).greet(greeting)).await;
        greeted.unwrap_or_else(|_| Err(no_answer(&peer.address)))
    }

    /// Answers another node's greeting, by calling it back.
    pub async fn answer_greeting(&self, Greeting { envelope, from, address }: Greeting) -> Result<()> {
        self.open_envelope(envelope).await?;
        // Only an address that is in the journal is ever called.
        let roster = self.catalog.roster();
        let Some(caller) = roster.find_alive(NodeId(from)).filter(|member| member.address == address) else {
            return Err(Error::new(Reason::Unavailable, "it has not seen this node's heartbeat"));
        };
        let called_back =
            timeout(CALL_BACK_TIMEOUT, self.ping(caller)).await.unwrap_or_else(|_| Err(no_answer(&address)));
        called_back.map_err(|error| Error::new(Reason::Unavailable, format!("it cannot call back: {error}")))
    }

    /// Has the other nodes read the catalog as far as this one has, so that a later call to any of them finds the
    /// latest change. Call it after every change of the catalog.
    pub async fn announce_catalog_change(&self) {
        if !self.can_have_peers() {
            // Such a node has no task that takes the catalog's snapshots. If this fails, the next change tries again.
            let _ = self.catalog.snapshot_if_due().await;
            return;
        }
        let roster = self.catalog.roster();
        let others = roster.alive.iter().filter(|member| member.id() != self.me.id());
        // A node that does not answer reads the change from the log by itself.
        let _ = timeout(ANNOUNCE_TIMEOUT, join_all(others.map(|other| self.ping(other)))).await;
    }
}
