//! What is asked of a group's dispatchers.

use serde::{Deserialize, Serialize};
use weirgate_api::{Error, Reason, Seek};
use weirgate_dispatch::{Dispatcher, Intervention, Letter, Selection, Status, Verb};
use weirgate_log::Freshness;

use crate::Result;
use crate::catalog::GroupKey;
use crate::cluster::{At, Question};
use crate::streams::position::Place;

fn deleted() -> Error {
    Error::new(Reason::NoSuchGroup, "the group has just been deleted")
}

fn dispatcher<'a>(at: At<'a>, group: &GroupKey) -> Result<&'a mut Dispatcher> {
    at.owner.dispatcher(group, at.partition.index).ok_or_else(deleted)
}

#[derive(Serialize, Deserialize)]
pub struct GroupStatus {
    pub group: GroupKey,
    pub top_keys: usize,
    pub freshness: Freshness,
    /// Whether to end an outage first, for a drain.
    #[serde(default)]
    pub ends_outage: bool,
}

impl Question for GroupStatus {
    const KIND: &'static str = "group-status";
    type Input = ();
    /// With the number of readers.
    type Answer = (Status, u32);

    fn needs(&self) -> Option<Freshness> {
        Some(self.freshness)
    }

    fn answer(&self, at: At<'_>, (): ()) -> Result<Self::Answer> {
        // The dispatcher says what is wrong with a partition that is damaged. One that is out of reach has no known end.
        let usage = at.usage.or_else(|error| if error.is_transient() { Err(error) } else { Ok(Default::default()) })?;
        if let Some(dispatcher) = at.owner.dispatcher(&self.group, at.partition.index).filter(|_| self.ends_outage) {
            dispatcher.end_outage(at.now);
        }
        at.owner.group_status(at.now, &self.group, at.partition.index, usage, self.top_keys).ok_or_else(deleted)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Select(pub GroupKey, pub Selection);

impl Question for Select {
    const KIND: &'static str = "select";
    type Input = ();
    type Answer = (u32, Vec<u64>);

    fn answer(&self, at: At<'_>, (): ()) -> Result<Self::Answer> {
        Ok((at.partition.index, dispatcher(at, &self.0)?.select(&self.1)))
    }
}

#[derive(Serialize, Deserialize)]
pub struct Intervene(pub GroupKey, pub Verb);

impl Question for Intervene {
    const KIND: &'static str = "intervene";
    const IS_REPEATABLE: bool = false;
    type Input = Vec<u64>;
    type Answer = (u32, Intervention);

    /// So that a record which retention has just removed is known to be gone.
    fn needs(&self) -> Option<Freshness> {
        Some(Freshness::Exact)
    }

    fn answer(&self, at: At<'_>, offsets: Vec<u64>) -> Result<Self::Answer> {
        let (partition, usage) = (at.partition.index, at.usage.clone().unwrap_or_default());
        let dispatcher = dispatcher(at, &self.0)?;
        dispatcher.handle_bounds(usage.bounds);
        Ok((partition, dispatcher.intervene(self.1, offsets)))
    }
}

/// Gives those of the records whose dead letters must be kept.
#[derive(Serialize, Deserialize)]
pub struct NeededLetters(pub GroupKey);

impl Question for NeededLetters {
    const KIND: &'static str = "needed-letters";
    type Input = Vec<u64>;
    type Answer = Vec<u64>;

    fn answer(&self, at: At<'_>, offsets: Vec<u64>) -> Result<Vec<u64>> {
        Ok(dispatcher(at, &self.0)?.needed_letters(offsets))
    }
}

/// Gives the next records, from an offset on, whose dead letters have not been redriven.
#[derive(Serialize, Deserialize)]
pub struct DeadPage {
    pub group: GroupKey,
    pub most: usize,
}

impl Question for DeadPage {
    const KIND: &'static str = "dead-page";
    type Input = u64;
    type Answer = Vec<u64>;

    fn answer(&self, at: At<'_>, from: u64) -> Result<Vec<u64>> {
        Ok(dispatcher(at, &self.group)?.dead_from(from, self.most))
    }
}

/// Says that these records' dead letters are gone, and gives how many were still needed.
#[derive(Serialize, Deserialize)]
pub struct LoseLetters(pub GroupKey);

impl Question for LoseLetters {
    const KIND: &'static str = "lose-letters";
    type Input = Vec<u64>;
    type Answer = u64;

    fn answer(&self, at: At<'_>, offsets: Vec<u64>) -> Result<u64> {
        Ok(dispatcher(at, &self.0)?.lose_letters(offsets))
    }
}

#[derive(Serialize, Deserialize)]
pub struct SeekGroup {
    pub group: GroupKey,
    pub dry_run: bool,
}

impl Question for SeekGroup {
    const KIND: &'static str = "seek-group";
    const WAITS_FOR_MIRROR: bool = true;
    const IS_REPEATABLE: bool = false;
    type Input = Place;
    type Answer = Seek;

    fn answer(&self, at: At<'_>, place: Place) -> Result<Seek> {
        at.owner.seek_group(at.now, &self.group, at.partition, place, self.dry_run)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Redrive {
    pub group: GroupKey,
    pub limit: usize,
    pub dry_run: bool,
}

impl Question for Redrive {
    const KIND: &'static str = "redrive";
    const IS_REPEATABLE: bool = false;
    type Input = Vec<(u64, Letter)>;
    type Answer = Vec<u64>;

    fn answer(&self, at: At<'_>, letters: Self::Input) -> Result<Vec<u64>> {
        dispatcher(at, &self.group)?.redrive(letters, self.limit, self.dry_run)
    }
}

/// Of a reader.
#[derive(Serialize, Deserialize)]
pub struct HasSeat(pub GroupKey, pub u64);

impl Question for HasSeat {
    const KIND: &'static str = "has-seat";
    type Input = ();
    type Answer = bool;

    fn answer(&self, at: At<'_>, (): ()) -> Result<bool> {
        Ok(dispatcher(at, &self.0).is_ok_and(|dispatcher| dispatcher.has_seat_of(self.1)))
    }
}

/// Returns once the owner has tried to mirror all its floors.
#[derive(Serialize, Deserialize)]
pub struct FlushMirror;

impl Question for FlushMirror {
    const KIND: &'static str = "flush-mirror";
    const WAITS_FOR_MIRROR: bool = true;
    type Input = ();
    type Answer = ();

    fn answer(&self, _: At<'_>, (): ()) -> Result<()> {
        Ok(())
    }
}
