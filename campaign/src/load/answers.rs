//! Queries and lookups, under every kind of bound.

use std::time::Duration;

use serde::Deserialize;
use weirgate_client::{Error, Freshness};

use super::{Load, positions};
use crate::history::STREAM;
use crate::history::{Answer, Bound, Event, KEYS, Micros, PARTITIONS, Rows, now};
use crate::worker::Payment;

const WAIT: Duration = Duration::from_secs(3);

#[derive(Deserialize)]
struct Total {
    place: usize,
    rows: u64,
    ids: u64,
}

#[derive(Deserialize)]
struct Latest {
    account: u64,
    id: u64,
}

fn ask(bound: Bound) -> weirgate_client::Bound {
    let asked = weirgate_client::Bound::default().wait(WAIT);
    match bound {
        Bound::StalenessMs(ms) => asked.staleness(Duration::from_millis(ms)),
        Bound::MaxLag(offsets) => asked.max_lag(offsets),
        Bound::Any => asked.any_staleness(),
        Bound::After(mark) => {
            let place =
                |(partition, next): (usize, &u64)| Some(format!("{STREAM}:{partition}:{}", next.checked_sub(1)?));
            asked.any_staleness().after(mark.iter().enumerate().filter_map(place).collect::<Vec<_>>().join(","))
        }
    }
}

impl Load {
    pub(super) fn some_bound(&self) -> Bound {
        match self.draw(0..6) {
            0 | 1 => Bound::StalenessMs(0),
            2 => Bound::StalenessMs(self.draw(1..1500)),
            3 => Bound::MaxLag(self.draw(0..20)),
            4 => Bound::After(self.state.lock().written),
            _ => Bound::Any,
        }
    }

    pub async fn query(&self, node: usize, of_upserts: bool, bound: Bound) -> Result<(), Error> {
        let (client, began) = (&self.clients[node], now());
        if of_upserts {
            let answer = client.sql::<Latest>("SELECT account, id FROM latest", &[], ask(bound)).await?;
            let mut rows: Vec<_> = answer.rows.iter().map(|row| (row.account, Some(row.id))).collect();
            let missing = (0..KEYS).filter(|key| answer.rows.iter().all(|row| row.account != *key));
            rows.extend(missing.map(|key| (key, None)));
            return self.note(began, bound, answer.freshness, Rows::Latest(rows));
        }
        let query = "SELECT _partition AS place, count(*) AS rows, sum(id) AS ids FROM every GROUP BY 1";
        let (answer, mut totals) = (client.sql::<Total>(query, &[], ask(bound)).await?, [(0, 0); PARTITIONS]);
        answer.rows.iter().for_each(|total| totals[total.place] = (total.rows, total.ids));
        self.note(began, bound, answer.freshness, Rows::Totals(totals))
    }

    pub(super) async fn look_up(&self, node: usize, bound: Bound) -> Result<(), Error> {
        let (key, began) = (self.draw(0..KEYS), now());
        let answer = self.clients[node].lookup::<Payment>("latest", [key.to_string()], ask(bound)).await?;
        let mut rows = Vec::from_iter(answer.rows.iter().map(|row| (key, row.as_ref().map(|row| row.id))));
        rows.extend(rows.is_empty().then_some((key, None)));
        self.note(began, bound, answer.freshness, Rows::Latest(rows))
    }

    fn note(&self, began: Micros, bound: Bound, said: Freshness, rows: Rows) -> Result<(), Error> {
        let (staleness_ms, mark) = (said.staleness.map(|time| time.as_millis() as u64), positions(&said.mark)?);
        self.history.note(began, Event::Answer(Answer { bound, staleness_ms, mark, rows }));
        Ok(())
    }
}
