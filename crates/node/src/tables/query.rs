//! Answers queries and lookups, from replicas here and on other nodes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::future::try_join_all;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tonic::Streaming;
use weirgate_api::{Error, LookupRequest, LookupResponse, QueryRequest, QueryResponse, Reason};
use weirgate_freshness::NodeId;
use weirgate_journal::FeatureLevel;
use weirgate_peers::{Fragment, ReadResult, ReplicaRead};
use weirgate_sql::{Inputs, ListedTable, Pinned, Query, Share, Source};

use super::room::{QUERIES, Responses};
use super::routing::{Answered, Leanings};
use super::wishes::Wishes;
use crate::access::{Caller, Scope};
use crate::catalog::TableDef;
use crate::{Core, Result};

const TIMEOUT: Duration = Duration::from_secs(300);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(3600);
const KEYS_AT_ONCE: usize = 1000;
/// A query is begun again if a node fails it.
const TRIES: usize = 4;

/// The nodes whose shares of a query have failed in a way that another replica's might not.
type Failed = Arc<Mutex<Vec<NodeId>>>;

enum Pin {
    Here(Arc<Pinned>),
    /// It lasts as long as its call.
    There {
        _call: Box<Mutex<Streaming<ReadResult>>>,
    },
}

struct PinnedShare {
    core: Arc<Core>,
    node: NodeId,
    name: String,
    served: ReadResult,
    pin: Pin,
    failed: Failed,
}

fn is_its_own(error: &Error) -> bool {
    error.is_transient() || matches!(error.reason(), Reason::Damaged | Reason::StorageFailed)
}

impl Share for PinnedShare {
    fn node(&self) -> &str {
        &self.name
    }

    fn rows(&self) -> u64 {
        self.served.rows
    }

    fn run(&self, plan: Bytes) -> BoxStream<'static, Result<Bytes>> {
        let (core, node, pin, failed) = (self.core.clone(), self.node, self.served.pin, self.failed.clone());
        let pieces = match &self.pin {
            Pin::Here(pinned) => futures::stream::iter([pinned.run(&plan)]).try_flatten().boxed(),
            Pin::There { .. } => Box::pin(async_stream::try_stream! {
                let mut pieces = core.on_peer(node, async move |mut peer| peer.run(Fragment { pin, plan }).await).await?;
                while let Some(piece) = core.next_from(node, &mut pieces).await? {
                    yield piece.arrow;
                }
            }),
        };
        pieces.inspect_err(move |error| failed.lock().extend(is_its_own(error).then_some(node))).boxed()
    }
}

impl Core {
    /// The first response has the columns and the freshness.
    pub(crate) async fn query(self: &Arc<Self>, request: QueryRequest, caller: &Caller) -> Result<Responses> {
        let time =
            Some(request.timeout_ms.map_or(TIMEOUT, Duration::from_millis)).filter(|time| *time <= LONGEST_TIMEOUT);
        let time = time.ok_or_else(|| Error::invalid("a query's timeout may be at most 1h"))?;
        let busy = || {
            Error::new(Reason::LimitReached, format!("this node has {QUERIES} queries under way; send fewer at once"))
        };
        let admitted = self.tables.query_room.queries.clone().try_acquire_owned().map_err(|_| busy())?;
        let (mut wishes, failed, mut spent) = (Wishes::new(request.bound.clone())?, Failed::default(), Duration::ZERO);
        self.wait_to_join().await;
        let (mut tries, mut last_error) = (1, None::<Error>);
        loop {
            let (query, avoided) = (Query::parse(request.sql.clone(), time).await?, failed.lock().clone());
            let pinned = self.pin_tables((&query.tables, caller), &wishes, &avoided, wishes.wait + time).await;
            let (places, answers) = pinned.map_err(|error| last_error.take().unwrap_or(error))?;
            let (freshness, began) = (wishes.describe(self, &answers), Instant::now());
            let drawn = self.describe_draws(&query.tables, &places, &answers);
            let sources =
                answers.into_iter().map(|answered| self.source(answered, &failed)).collect::<Result<Vec<_>>>()?;
            let is_spread = sources.iter().any(|source| matches!(source, Source::Spread(..)));
            let tables = query.tables.iter().cloned().zip(places.iter().map(|at| sources[*at].clone())).collect();
            drop(sources);
            let inputs = Inputs {
                tables,
                params: request.params.clone(),
                catalog: query.reads_catalog.then(|| self.listed_tables(caller)).transpose()?,
                has_earlier_nodes: self.catalog.level() < FeatureLevel::SECOND,
            };
            let responses =
                self.until_stopped(query.run(inputs, &self.tables.query_budget, time.saturating_sub(spent))?);
            let error = match self.tables.query_room.hold_back(responses, is_spread).await {
                Err(error) => error,
                Ok(responses) => {
                    let mut freshness = Some(freshness);
                    let finish = move |response| {
                        let _until_it_ends = &admitted;
                        QueryResponse { freshness: freshness.take(), ..response }
                    };
                    return Ok(responses.map_ok(finish).boxed());
                }
            };
            // No share has failed, so it was a table that is read here.
            let mut failed = failed.lock();
            if failed.len() == avoided.len() && is_its_own(&error) && !avoided.contains(&self.me.id) && self.is_shared()
            {
                failed.push(self.me.id);
            }
            if tries == TRIES || failed.len() == avoided.len() || self.stopping.is_cancelled() {
                return Err(if drawn.is_empty() {
                    error
                } else {
                    Error::new(error.reason(), format!("{error}{drawn}"))
                });
            }
            (tries, spent, last_error) =
                (tries + 1, spent + began.elapsed(), Some(error).filter(|error| !error.is_transient()));
            wishes.wait_again();
        }
    }

    /// Lists the tables and aliases that `caller` may query. An alias has the columns of its first table.
    fn listed_tables(&self, caller: &Caller) -> Result<Vec<ListedTable>> {
        let listed = |name: &str, def: &TableDef, is_alias| {
            Ok(ListedTable {
                name: name.into(),
                is_alias,
                stream: def.stream.clone(),
                columns: def.schema()?.described(),
            })
        };
        let tables = self.catalog.tables_where(|def| caller.check_table(&def.name).is_ok());
        let unhidden = tables.iter().filter(|def| self.catalog.alias(&def.name).is_none());
        let mut all = unhidden.map(|def| listed(&def.name, def, false)).collect::<Result<Vec<_>>>()?;
        for alias in self.catalog.aliases().iter().filter(|alias| alias.check(caller).is_ok()) {
            if let Some(def) = alias.targets.first().and_then(|first| self.catalog.table(&first.table).ok()) {
                all.push(listed(&alias.name, &def, true)?);
            }
        }
        Ok(all)
    }

    /// For an error, which may be of only one of an alias's tables.
    fn describe_draws(&self, names: &[String], places: &[usize], answers: &[Answered<Pin>]) -> String {
        let aliases = names.iter().zip(places).filter(|(name, _)| self.catalog.alias(name).is_some());
        aliases.map(|(name, at)| format!(" (alias {name} chose table {})", answers[*at].def.name)).collect()
    }

    /// Gives each name's place among the answers. One that is spelt in two ways is still read once.
    async fn pin_tables(
        self: &Arc<Self>,
        (names, caller): (&[String], &Caller),
        wishes: &Wishes,
        avoided: &[NodeId],
        keep: Duration,
    ) -> Result<(Vec<usize>, Vec<Answered<Pin>>)> {
        let (mut places, mut all) = (Vec::new(), Vec::new());
        for (at, name) in names.iter().enumerate() {
            match names[..at].iter().position(|earlier| earlier.eq_ignore_ascii_case(name)) {
                Some(earlier) => places.push(places[earlier]),
                None => _ = (places.push(all.len()), all.push(self.choices(name, caller, wishes).await?)),
            }
        }
        wishes.check_mark(all.iter().flatten())?;
        let visit = |node, visit: ReplicaRead| async move {
            if node == self.me.id {
                return self.pin(&visit).await.map(|(served, pinned)| (served, Pin::Here(pinned)));
            }
            let visit = ReplicaRead { keep: keep.as_micros() as u64, ..visit };
            let mut call = self.on_peer(node, async move |mut peer| peer.pin(visit).await).await?;
            let served = self.next_from(node, &mut call).await?.ok_or_else(crate::error::interrupted)?;
            Ok((served, Pin::There { _call: Box::new(call.into()) }))
        };
        let leanings = Leanings { prefers_here: false, avoided };
        Ok((
            places,
            try_join_all(all.iter().map(|choices| self.route_to_one((choices, wishes), leanings, &visit))).await?,
        ))
    }

    fn source(self: &Arc<Self>, Answered { def, shares, .. }: Answered<Pin>, failed: &Failed) -> Result<Source> {
        if let [(.., Pin::Here(pinned))] = &shares[..] {
            return Ok(Source::Here(pinned.snapshot.clone()));
        }
        let share = |(node, served, pin)| -> Arc<dyn Share> {
            Arc::new(PinnedShare {
                core: self.clone(),
                node,
                name: self.name_of(node),
                served,
                pin,
                failed: failed.clone(),
            })
        };
        Ok(Source::Spread(def.schema()?.into(), shares.into_iter().map(share).collect()))
    }

    pub(crate) async fn lookup(
        self: &Arc<Self>,
        request: LookupRequest,
        caller: &Caller,
        wants_columns: bool,
    ) -> Result<LookupResponse> {
        let LookupRequest { table, keys, bound } = request;
        let wishes = Wishes::new(bound)?;
        self.wait_to_join().await;
        let choices = self.choices(&table, caller, &wishes).await?;
        if let Some(def) = choices.iter().find(|def| !def.is_upsert) {
            let message = format!(
                "table {0} keeps every row, so it has no keys to look up; make one with --upsert, or use SQL such as: SELECT * FROM {0} WHERE _key = 'k'",
                def.name
            );
            return Err(Error::invalid(message));
        }
        if keys.len() > KEYS_AT_ONCE {
            return Err(Error::new(
                Reason::TooLarge,
                format!("a lookup may have {KEYS_AT_ONCE} keys; send them in parts"),
            ));
        }
        wishes.check_mark(choices.iter())?;
        let visit = |node, visit| {
            let visit = ReplicaRead { keys: keys.clone(), wants_columns, ..visit };
            async move {
                let served = match node == self.me.id {
                    true => self.look_up(&visit).await,
                    false => Box::pin(self.on_peer(node, async move |mut peer| peer.lookup(visit).await)).await,
                };
                served.map(|served| (served, ()))
            }
        };
        // Passing a lookup on costs more than answering it.
        let mut answered =
            self.route_to_one((&choices, &wishes), Leanings { prefers_here: true, avoided: &[] }, &visit).await?;
        let freshness = Some(wishes.describe(self, std::slice::from_ref(&answered)));
        let ReadResult { found, columns, .. } = answered.shares.pop().map(|(_, served, ())| served).unwrap_or_default();
        Ok(LookupResponse { rows: found, columns, freshness })
    }
}
