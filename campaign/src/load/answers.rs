//! Makes queries and lookups under every kind of bound, and notes their answers in the history.

use std::time::Duration;

use serde::Deserialize;
use weirgate_client::{Error, Freshness};

use super::{Load, Route, positions_after};
use crate::history::{Answer, Bound, Event, KEYS, Micros, PARTITIONS, Positions, Rows, STREAM, now};
use crate::worker::RecordValue;

/// A node may wait this long for a table to become as fresh as a call asks.
const FRESHNESS_WAIT: Duration = Duration::from_secs(3);

/// One of the two tables of the main stream.
#[derive(Clone, Copy)]
pub enum Table {
    /// The table `every` has a row for each payment.
    Append,
    /// The table `latest` has a row for the last payment of each account.
    Upsert,
}

/// A row of the query on the append table, which sums up one partition.
#[derive(Deserialize)]
struct TotalRow {
    /// The number of the partition.
    place: usize,
    rows: u64,
    /// The sum of the rows' ids.
    ids: u64,
}

/// A row of the query on the upsert table.
#[derive(Deserialize)]
struct LatestRow {
    account: u64,
    id: u64,
}

fn to_client_bound(bound: Bound) -> weirgate_client::Bound {
    let base = weirgate_client::Bound::default().wait(FRESHNESS_WAIT);
    match bound {
        Bound::StalenessMs(staleness_ms) => base.staleness(Duration::from_millis(staleness_ms)),
        Bound::MaxLag(offsets) => base.max_lag(offsets),
        Bound::Any => base.any_staleness(),
        Bound::After(positions) => base.any_staleness().after(mark_before(positions)),
    }
}

/// Returns the text of a mark, which has the last offset before each position. It leaves out partitions at 0.
fn mark_before(positions: Positions) -> String {
    let mut parts = Vec::new();
    for (partition, next) in positions.into_iter().enumerate() {
        if let Some(last) = next.checked_sub(1) {
            parts.push(format!("{STREAM}:{partition}:{last}"));
        }
    }
    parts.join(",")
}

impl Load {
    fn random_bound(&self) -> Bound {
        match self.draw(0..6) {
            0 | 1 => Bound::StalenessMs(0),
            2 => Bound::StalenessMs(self.draw(1..1500)),
            3 => Bound::MaxLag(self.draw(0..20)),
            4 => Bound::After(self.state.lock().written),
            _ => Bound::Any,
        }
    }

    /// Queries one of the two tables under a random bound.
    pub(super) async fn query_at_random(&self, route: Route) -> Result<(), Error> {
        let table = if self.one_in(3) { Table::Upsert } else { Table::Append };
        let bound = self.random_bound();
        self.query(route, table, bound).await
    }

    /// Queries the whole of a table, and notes the answer in the history.
    pub async fn query(&self, route: Route, table: Table, bound: Bound) -> Result<(), Error> {
        match table {
            Table::Append => self.query_totals(route, bound).await,
            Table::Upsert => self.query_latest(route, bound).await,
        }
    }

    async fn query_totals(&self, route: Route, bound: Bound) -> Result<(), Error> {
        let began = now();
        let query = "SELECT _partition AS place, count(*) AS rows, sum(id) AS ids FROM every GROUP BY 1";
        let answer = self.client(route).sql::<TotalRow>(query, &[], to_client_bound(bound)).await?;
        let mut totals = [(0, 0); PARTITIONS];
        for total in &answer.rows {
            totals[total.place] = (total.rows, total.ids);
        }
        self.note_answer(began, bound, answer.freshness, Rows::Totals(totals))
    }

    async fn query_latest(&self, route: Route, bound: Bound) -> Result<(), Error> {
        let began = now();
        let query = "SELECT account, id FROM latest";
        let answer = self.client(route).sql::<LatestRow>(query, &[], to_client_bound(bound)).await?;
        let mut rows: Vec<_> = answer.rows.iter().map(|row| (row.account, Some(row.id))).collect();
        // The keys that have no row are noted too, because the checker looks only at the keys that it is given.
        let missing_keys = (0..KEYS).filter(|key| answer.rows.iter().all(|row| row.account != *key));
        rows.extend(missing_keys.map(|key| (key, None)));
        self.note_answer(began, bound, answer.freshness, Rows::Latest(rows))
    }

    /// Looks a random key up in the upsert table under a random bound, and notes the answer in the history.
    pub(super) async fn look_up_at_random(&self, route: Route) -> Result<(), Error> {
        let bound = self.random_bound();
        let key = self.draw(0..KEYS);
        let began = now();
        let client = self.client(route);
        let answer = client.lookup::<RecordValue>("latest", [key.to_string()], to_client_bound(bound)).await?;
        let mut rows: Vec<_> = answer.rows.iter().map(|row| (key, row.as_ref().map(|row| row.id))).collect();
        if rows.is_empty() {
            rows.push((key, None));
        }
        self.note_answer(began, bound, answer.freshness, Rows::Latest(rows))
    }

    /// Notes an answer in the history, with the freshness that it claimed. Fails if its mark cannot be parsed.
    fn note_answer(&self, began: Micros, bound: Bound, claimed: Freshness, rows: Rows) -> Result<(), Error> {
        let staleness_ms = claimed.staleness.map(|staleness| staleness.as_millis() as u64);
        let mark = positions_after(&claimed.mark)?;
        self.history.note(began, Event::Answer(Answer { bound, staleness_ms, mark, rows }));
        Ok(())
    }
}
