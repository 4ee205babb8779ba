//! Both ends of the calls between nodes.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use futures::future::join_all;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tokio::time::timeout;
use tonic::{Request, Status, Streaming};
use weirgate_api::{Error, Reason};
use weirgate_client::internal::{self as dial, Calls, Channel};
use weirgate_peers::peers_client::PeersClient;
use weirgate_peers::{AskRequest, AskResponse, Envelope, Greeting, RelayRequest, RelayResponse, peers_server};

use super::{Member, Question};
use crate::streams::Answer;
use crate::{Core, Result, cursors, groups, retention, tables};

const GREETING_TIMEOUT: Duration = Duration::from_millis(900);
/// A change of the catalog waits this long for the other nodes to have seen it.
const SPREAD_TIMEOUT: Duration = Duration::from_secs(1);

/// By address. Each connection is made when it is first used.
#[derive(Default)]
pub struct Connections(Mutex<HashMap<String, [Channel; 2]>>);

pub struct Channels {
    calls: Calls,
    /// Rows are read only as fast as a query's client takes them.
    pub tables: Calls,
}

pub fn explain(address: &str, status: Status) -> Error {
    match dial::explain(status) {
        error if error.to_string().starts_with("cannot reach a server") => {
            Error::new(Reason::Unavailable, format!("nothing answers at {address}"))
        }
        // It is not the client's token that is at fault.
        error if error.reason() == Reason::Unauthenticated || error.to_string().contains("lacks the role node") => {
            let message =
                format!("{address} refuses this node's token; all nodes need the same one, with the role node");
            Error::new(Reason::Unavailable, message)
        }
        error => error,
    }
}

impl Core {
    pub(crate) fn peer(&self, address: &str) -> PeersClient<Calls> {
        PeersClient::new(self.channels_to(address).calls)
            .max_decoding_message_size(weirgate_api::limits::RESPONSE_BYTES)
    }

    pub(crate) fn channels_to(&self, address: &str) -> Channels {
        let mut connections = self.connections.0.lock();
        if !connections.contains_key(address) {
            connections
                .retain(|known, _| self.catalog.roster.borrow().alive.iter().any(|member| member.address == *known));
            connections
                .insert(address.into(), [false, true].map(|is_patient| self.access.channel_to(address, is_patient)));
        }
        let [calls, tables] = connections[address].clone().map(|channel| self.access.bearer().on(channel));
        Channels { calls, tables }
    }

    pub(crate) fn envelope(&self, to: u64) -> Option<Envelope> {
        Some(Envelope { to, catalog: self.catalog.position() })
    }

    pub(crate) async fn open(&self, envelope: Option<Envelope>) -> Result<()> {
        match envelope {
            Some(Envelope { to, catalog }) if to == self.me.id => {
                // The call has not begun, so it can be made again.
                self.catalog.follow(catalog).await.map_err(|error| Error::new(Reason::Unavailable, error.to_string()))
            }
            _ => Err(Error::new(Reason::Unavailable, "another node has that address")),
        }
    }

    pub(super) async fn ask_peer(&self, peer: &Member, kind: &str, json: Vec<u8>) -> Result<Bytes> {
        let asking = AskRequest { envelope: self.envelope(peer.id), kind: kind.into(), json: json.into() };
        Ok(self
            .peer(&peer.address)
            .ask(asking)
            .await
            .map_err(|status| explain(&peer.address, status))?
            .into_inner()
            .json)
    }

    /// A peer that is frozen may never answer.
    pub(crate) async fn unless_dead<T>(&self, peer: &Member, call: impl Future<Output = T>) -> Result<T> {
        let mut roster = self.catalog.roster.subscribe();
        tokio::select! {
            answer = call => Ok(answer),
            _ = roster.wait_for(|now| now.alive.iter().all(|member| member.id != peer.id)) => Err(crate::error::interrupted()),
        }
    }

    pub(super) async fn greet(&self, peer: &Member) -> Result<()> {
        let greeting =
            Greeting { envelope: self.envelope(peer.id), from: self.me.id, address: self.me.address.clone() };
        let answer = timeout(3 * GREETING_TIMEOUT, self.peer(&peer.address).greet(greeting))
            .await
            .map_err(|_| silence(&peer.address))?;
        answer.map(drop).map_err(|status| explain(&peer.address, status))
    }

    /// So that a call to any node, after this one, finds the change.
    pub(crate) async fn spread_catalog(&self) {
        if !self.is_shared() {
            return self.catalog.tidy().await.unwrap_or(());
        }
        let roster = self.catalog.roster.borrow().clone();
        let others = roster.alive.iter().filter(|member| member.id != self.me.id);
        let _ = timeout(SPREAD_TIMEOUT, join_all(others.map(|other| self.ask_peer(other, "", Vec::new())))).await;
    }
}

fn silence(address: &str) -> Error {
    Error::new(Reason::Unavailable, format!("{address} does not answer in time"))
}

pub struct Service(pub Arc<Core>);

#[tonic::async_trait]
impl peers_server::Peers for Service {
    async fn ask(&self, request: Request<AskRequest>) -> Answer<AskResponse> {
        let AskRequest { envelope, kind, json } = request.into_inner();
        self.0.open(envelope).await?;
        macro_rules! answer {
            ($($question:ty),*) => {
                match &*kind {
                    "" => Vec::new(),
                    $(<$question>::KIND => self.0.answer_peer::<$question>(&json).await?,)*
                    _ => return Err(Error::new(Reason::NoSuchCall, "a node does not know this call; upgrade it").into()),
                }
            };
        }
        use {cursors::questions::*, groups::questions::*, retention::questions::*, tables::questions::*};
        let json = answer!(
            GroupStatus,
            Select,
            Intervene,
            SeekGroup,
            Redrive,
            NeededLetters,
            DeadPage,
            LoseLetters,
            HasSeat,
            FlushMirror,
            SetCursor,
            PutCursor,
            OfCursor,
            CursorPage,
            Unspread,
            Spread,
            Earliest,
            Truncate,
            Admit,
            Forget,
            Consult
        );
        Ok(AskResponse { json: json.into() }.into())
    }

    async fn greet(&self, request: Request<Greeting>) -> Answer<AskResponse> {
        let Greeting { envelope, from, address } = request.into_inner();
        self.0.open(envelope).await?;
        // Only an address that is in the journal is ever called.
        let caller = self
            .0
            .catalog
            .roster
            .borrow()
            .alive
            .iter()
            .find(|member| member.id == from && member.address == address)
            .cloned();
        let caller = caller.ok_or_else(|| Error::new(Reason::Unavailable, "it has not seen this node's heartbeat"))?;
        let back = timeout(GREETING_TIMEOUT, self.0.ask_peer(&caller, "", Vec::new()))
            .await
            .unwrap_or_else(|_| Err(silence(&address)));
        back.map_err(|error| Error::new(Reason::Unavailable, format!("it cannot call back: {error}")))?;
        Ok(AskResponse::default().into())
    }

    type RelayStream = BoxStream<'static, Result<RelayResponse, Status>>;

    async fn relay(&self, request: Request<Streaming<RelayRequest>>) -> Answer<Self::RelayStream> {
        Ok(groups::serve_relay(self.0.clone(), request.into_inner()).await?.map_err(Status::from).boxed().into())
    }
}
