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

    fn answer(&self, at: At<'_>, offsets: Vec<u64>) -> Result<Self::Answer> {
        Ok((at.partition.index, dispatcher(at, &self.0)?.intervene(self.1, offsets)))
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
