//! One life of a replica on one node, and the [`Host`] that its state machine sees.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use weirgate_ids::NodeId;
use weirgate_manifest::{Manifest, Segment};
use weirgate_replica::{Host, OpenRun, PartitionReplica, Role, Settings};

use crate::rows::Rows;
use crate::world::{Catalog, Millis};

pub struct Node {
    pub id: NodeId,
    pub machine: PartitionReplica,
    pub host: ModelHost,
    /// When it is to be advanced again, if nothing happens before that.
    pub wakes_at: Option<Millis>,
    /// What waits for the action that uses it: the end of a read, an uploaded segment, and gathered files.
    pub read_until: Option<u64>,
    pub uploaded: Option<Segment>,
    pub gathered: Vec<String>,
}

pub struct ModelHost {
    id: NodeId,
    pub catalog: Catalog,
    pub has_room: bool,
    pub rows: RefCell<Rows>,
    /// Whether something is under way that needs the rows' position to stand still.
    pub is_position_held: bool,
    /// The generation in which a read has found the log to end before the position.
    pub saw_rewind_in: RefCell<Option<u64>>,
    /// What the state machine has done to the rows, for the story.
    pub deeds: RefCell<Vec<&'static str>>,
}

impl Node {
    pub fn new(id: NodeId, is_upsert: bool, catalog: Catalog) -> Self {
        let host = ModelHost {
            id,
            catalog,
            has_room: true,
            rows: RefCell::default(),
            is_position_held: false,
            saw_rewind_in: RefCell::default(),
            deeds: RefCell::default(),
        };
        let machine = PartitionReplica::new("t".into(), 0, id, is_upsert, 1);
        Self { id, machine, host, wakes_at: None, read_until: None, uploaded: None, gathered: Vec::new() }
    }

    pub fn is_placed(&self) -> bool {
        self.host.settings().role != Role::Absent
    }

    /// Says whether a query could read its rows now.
    pub fn is_serving(&self) -> bool {
        let has_taken_up_seeks = self.machine.status().seeks_applied >= self.host.catalog.settings.seeks;
        self.is_placed() && self.host.position().is_some() && has_taken_up_seeks
    }
}

impl ModelHost {
    pub fn hold_position(&mut self, what: &str) {
        assert!(!self.is_position_held, "{what} while something else moves the position");
        self.is_position_held = true;
    }
}

impl Host for ModelHost {
    fn settings(&self) -> Settings {
        let role = match self.catalog.placed.iter().position(|node| *node == self.id) {
            Some(0) => Role::Lead,
            Some(_) => Role::Follower,
            None => Role::Absent,
        };
        Settings { role, ..self.catalog.settings }
    }

    fn is_alive(&self, node: NodeId) -> bool {
        self.catalog.alive.contains(&node)
    }

    fn may_another_hold(&self) -> bool {
        self.catalog.placed.len() > 1
    }

    fn known_end(&self) -> Option<u64> {
        None
    }

    fn find_room(&self) -> bool {
        self.has_room
    }

    fn position(&self) -> Option<u64> {
        self.rows.borrow().position
    }

    fn applied_manifest(&self) -> Arc<Manifest> {
        self.rows.borrow().manifest.clone()
    }

    fn open_run(&self) -> Option<OpenRun> {
        self.rows.borrow().open_run()
    }

    fn first_closed_end(&self) -> Option<u64> {
        self.rows.borrow().first_closed_end()
    }

    fn has_lost_before(&self, end: u64) -> bool {
        self.rows.borrow().has_lost_before(end)
    }

    fn next_to_merge(&self, _: Option<Duration>) -> Option<Range<u64>> {
        self.rows.borrow().next_to_merge()
    }

    fn knows_of_damage(&self, manifest: &Manifest) -> bool {
        manifest.segments.iter().any(|segment| self.rows.borrow().is_damaged(segment))
    }

    fn close_run_before(&self, offset: u64) {
        self.rows.borrow_mut().close_run_before(offset);
    }

    fn lose_until(&self, start: u64) {
        assert!(!self.is_position_held, "a loss is counted while something else moves the position");
        assert!(!self.catalog.settings.stops_at_loss, "a table that stops at a loss goes on");
        self.rows.borrow_mut().lose_until(start);
        self.deeds.borrow_mut().push("a replica counts a loss");
    }

    fn release(&self) {
        assert!(!self.is_position_held, "rows are dropped while they are being added to");
        let rows = self.rows.take();
        self.rows.borrow_mut().damaged = rows.damaged;
        self.saw_rewind_in.take();
        self.deeds.borrow_mut().push("a replica lets its rows go");
    }
}
