//! The requests that are sent to a group's dispatchers.

use serde::{Deserialize, Serialize};
use weirgate_api::{Error, Reason, Seek};
use weirgate_dispatch::{Dispatcher, Intervention, Redrive, Selection, Status, Verb};
use weirgate_ids::{Offset, ReaderId};
use weirgate_log::Freshness;

use crate::catalog::GroupKey;
use crate::error::Result;
use crate::node_log::position::ResolvedPosition;
use crate::shard::{ShardContext, ShardRequest, ShardRouter};

pub fn register(router: &ShardRouter) {
    router.register::<GroupStatus>();
    router.register::<Select>();
    router.register::<Intervene>();
    router.register::<NeededLetters>();
    router.register::<DeadPage>();
    router.register::<LoseLetters>();
    router.register::<SeekGroup>();
    router.register::<Admit>();
    router.register::<StartRedrive>();
    router.register::<HasSeat>();
    router.register::<FlushMirror>();
}

fn deleted() -> Error {
    Error::new(Reason::NoSuchGroup, "the group has just been deleted")
}

fn dispatcher<'a>(context: ShardContext<'a>, group: &GroupKey) -> Result<&'a mut Dispatcher> {
    context.owner.dispatcher(group, context.partition.index).ok_or_else(deleted)
}

/// This asks how a group stands in a partition.
#[derive(Serialize, Deserialize)]
pub struct GroupStatus {
    pub group: GroupKey,
    pub top_keys: usize,
    pub freshness: Freshness,
    /// Whether to end an outage first, for a drain.
    #[serde(default)]
    pub ends_outage: bool,
}

impl ShardRequest for GroupStatus {
    const KIND: &'static str = "group-status";
    type Input = ();
    /// The status comes with the number of readers.
    type Response = (Status, u32);

    fn needs_usage(&self) -> Option<Freshness> {
        Some(self.freshness)
    }

    fn handle(&self, context: ShardContext<'_>, (): ()) -> Result<Self::Response> {
        // The dispatcher says what is wrong with a partition that is damaged. One that is out of reach has no known
        // end.
        let usage = match context.usage {
            Err(error) if error.is_transient() => return Err(error),
            usage => usage.unwrap_or_default(),
        };
        if self.ends_outage
            && let Some(dispatcher) = context.owner.dispatcher(&self.group, context.partition.index)
        {
            dispatcher.end_outage(context.now);
        }
        context
            .owner
            .group_status(context.now, &self.group, context.partition.index, usage, self.top_keys)
            .ok_or_else(deleted)
    }
}

/// This finds the failed records that an operator means. It responds with the partition and their offsets.
#[derive(Serialize, Deserialize)]
pub struct Select(pub GroupKey, pub Selection);

impl ShardRequest for Select {
    const KIND: &'static str = "select";
    type Input = ();
    type Response = (u32, Vec<Offset>);

    fn handle(&self, context: ShardContext<'_>, (): ()) -> Result<Self::Response> {
        let Self(group, selection) = self;
        let partition = context.partition.index;
        Ok((partition, dispatcher(context, group)?.select(selection)))
    }
}

/// This retries, skips or drops the records at some offsets. It responds with the partition and what was done.
#[derive(Serialize, Deserialize)]
pub struct Intervene(pub GroupKey, pub Verb);

impl ShardRequest for Intervene {
    const KIND: &'static str = "intervene";
    const IS_REPEATABLE: bool = false;
    type Input = Vec<Offset>;
    type Response = (u32, Intervention);

    /// The bounds must be exact, so that a record which retention has just removed is known to be gone.
    fn needs_usage(&self) -> Option<Freshness> {
        Some(Freshness::Exact)
    }

    fn handle(&self, context: ShardContext<'_>, offsets: Vec<Offset>) -> Result<Self::Response> {
        let Self(group, verb) = self;
        let partition = context.partition.index;
        let usage = context.usage.clone().unwrap_or_default();
        let dispatcher = dispatcher(context, group)?;
        dispatcher.handle_bounds(usage.bounds);
        Ok((partition, dispatcher.intervene(*verb, offsets)))
    }
}

/// This asks which of some records have dead letters that must be kept.
#[derive(Serialize, Deserialize)]
pub struct NeededLetters(pub GroupKey);

impl ShardRequest for NeededLetters {
    const KIND: &'static str = "needed-letters";
    type Input = Vec<Offset>;
    type Response = Vec<Offset>;

    fn handle(&self, context: ShardContext<'_>, offsets: Vec<Offset>) -> Result<Vec<Offset>> {
        let Self(group) = self;
        Ok(dispatcher(context, group)?.needed_dead_letters(offsets))
    }
}

/// This lists the next records, from an offset on, whose dead letters have not been redriven.
#[derive(Serialize, Deserialize)]
pub struct DeadPage {
    pub group: GroupKey,
    pub most: usize,
}

impl ShardRequest for DeadPage {
    const KIND: &'static str = "dead-page";
    type Input = Offset;
    type Response = Vec<Offset>;

    fn handle(&self, context: ShardContext<'_>, from: Offset) -> Result<Vec<Offset>> {
        Ok(dispatcher(context, &self.group)?.dead_from(from, self.most))
    }
}

/// This says that some records' dead letters are gone. It responds with how many were still needed.
#[derive(Serialize, Deserialize)]
pub struct LoseLetters(pub GroupKey);

impl ShardRequest for LoseLetters {
    const KIND: &'static str = "lose-letters";
    type Input = Vec<Offset>;
    type Response = u64;

    fn handle(&self, context: ShardContext<'_>, offsets: Vec<Offset>) -> Result<u64> {
        let Self(group) = self;
        Ok(dispatcher(context, group)?.lose_dead_letters(offsets))
    }
}

/// This moves a group to a position.
#[derive(Serialize, Deserialize)]
pub struct SeekGroup {
    pub group: GroupKey,
    pub dry_run: bool,
}

impl ShardRequest for SeekGroup {
    const KIND: &'static str = "seek-group";
    const WAITS_FOR_MIRROR: bool = true;
    const IS_REPEATABLE: bool = false;
    type Input = ResolvedPosition;
    type Response = Seek;

    fn handle(&self, context: ShardContext<'_>, position: ResolvedPosition) -> Result<Seek> {
        context.owner.seek_group(context.now, &self.group, context.partition, position, self.dry_run)
    }
}

/// This fails if the user gave an exact offset, and a truncation has passed that offset since.
#[derive(Serialize, Deserialize)]
pub struct Admit;

impl ShardRequest for Admit {
    const KIND: &'static str = "admit";
    type Input = ResolvedPosition;
    type Response = Offset;

    fn handle(&self, context: ShardContext<'_>, position: ResolvedPosition) -> Result<Offset> {
        context.owner.admit(context.partition, &position)
    }
}

/// This has dead records run again, from their letters. It responds with the offsets of those that it took.
#[derive(Serialize, Deserialize)]
pub struct StartRedrive {
    pub group: GroupKey,
    pub limit: usize,
    pub dry_run: bool,
}

impl ShardRequest for StartRedrive {
    const KIND: &'static str = "redrive";
    const IS_REPEATABLE: bool = false;
    type Input = Vec<(Offset, Redrive)>;
    type Response = Vec<Offset>;

    fn handle(&self, context: ShardContext<'_>, redrives: Self::Input) -> Result<Vec<Offset>> {
        dispatcher(context, &self.group)?.redrive(redrives, self.limit, self.dry_run)
    }
}

/// This asks whether the reader with some id still has a seat.
#[derive(Serialize, Deserialize)]
pub struct HasSeat(pub GroupKey, pub ReaderId);

impl ShardRequest for HasSeat {
    const KIND: &'static str = "has-seat";
    type Input = ();
    type Response = bool;

    fn handle(&self, context: ShardContext<'_>, (): ()) -> Result<bool> {
        let Self(group, reader) = self;
        Ok(dispatcher(context, group).is_ok_and(|dispatcher| dispatcher.has_seat_of(*reader)))
    }
}

/// This does nothing in the shard, and responds once the owner has tried to mirror all its floors.
#[derive(Serialize, Deserialize)]
pub struct FlushMirror;

impl ShardRequest for FlushMirror {
    const KIND: &'static str = "flush-mirror";
    const WAITS_FOR_MIRROR: bool = true;
    type Input = ();
    type Response = ();

    fn handle(&self, _: ShardContext<'_>, (): ()) -> Result<()> {
        Ok(())
    }
}
