//! Runs jobs in the order of their times, and takes events to the nodes' state machines.

use std::collections::BTreeMap;

use weirgate_api::{Error, Reason};
use weirgate_ids::NodeId;
use weirgate_replica::{Event, Request, RequestId};

use crate::node::Node;
use crate::world::{Millis, World};

/// This names one life of a replica. After a crash or a reload, what was under way in the old life comes to nothing.
pub type Life = u64;
pub type Result<T> = std::result::Result<T, Error>;
type Job = Box<dyn FnOnce(&mut Simulation)>;
type Caller = Box<dyn FnOnce(&mut Simulation, Result<()>)>;

/// A simulation that runs so many jobs with the clock standing still is in a loop.
const MAX_JOBS_AT_ONCE: u32 = 1000;

pub struct Simulation {
    pub world: World,
    pub nodes: BTreeMap<Life, Node>,
    pub callers: BTreeMap<(Life, RequestId), Caller>,
    /// How many actions the state machines have asked for.
    pub actions: u64,
    jobs: BTreeMap<(Millis, u64), Job>,
    last_number: u64,
}

pub fn unavailable(message: &str) -> Error {
    Error::new(Reason::Unavailable, message)
}

impl Simulation {
    pub fn new(world: World) -> Self {
        Self {
            world,
            nodes: BTreeMap::new(),
            callers: BTreeMap::new(),
            actions: 0,
            jobs: BTreeMap::new(),
            last_number: 0,
        }
    }

    /// Gives a number that nothing else has.
    pub fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    pub fn node(&mut self, life: Life) -> &mut Node {
        self.nodes.get_mut(&life).expect("the life has ended")
    }

    pub fn lives(&self) -> Vec<Life> {
        self.nodes.keys().copied().collect()
    }

    pub fn at(&mut self, time: Millis, job: impl FnOnce(&mut Self) + 'static) {
        let number = self.next_number();
        self.jobs.insert((time, number), Box::new(job));
    }

    /// Runs a job after a random delay, whatever has become of the node that caused it.
    pub fn later(&mut self, job: impl FnOnce(&mut Self) + 'static) {
        let time = self.world.now + self.world.delay();
        self.at(time, job);
    }

    /// Runs a job after a random delay, unless the life has ended by then.
    pub fn later_in(&mut self, life: Life, job: impl FnOnce(&mut Self) + 'static) {
        self.later(move |simulation| {
            if simulation.nodes.contains_key(&life) {
                job(simulation);
            }
        });
    }

    pub fn send(&mut self, life: Life, event: Event) {
        self.later_in(life, move |simulation| simulation.deliver(life, event));
    }

    pub fn run_for(&mut self, duration: Millis) {
        let end = self.world.now + duration;
        let mut jobs_at_once = 0;
        while let Some(next) = self.jobs.first_entry().filter(|next| next.key().0 <= end) {
            let ((time, _), job) = next.remove_entry();
            jobs_at_once = if time > self.world.now { 0 } else { jobs_at_once + 1 };
            assert!(jobs_at_once < MAX_JOBS_AT_ONCE, "a replica spins");
            self.world.now = self.world.now.max(time);
            job(self);
        }
        self.world.now = end;
    }

    pub fn deliver(&mut self, life: Life, event: Event) {
        let now = self.world.clock();
        self.node(life).machine.handle(now, event);
        self.advance(life);
    }

    fn advance(&mut self, life: Life) {
        let now = self.world.clock();
        let node = self.node(life);
        node.machine.advance(now, &node.host);
        let actions = Vec::from_iter(std::iter::from_fn(|| node.machine.poll_action()));
        for deed in node.host.deeds.take() {
            self.world.note(deed, life);
        }
        for action in actions {
            self.actions += 1;
            self.carry_out(life, action);
        }
        let node = self.node(life);
        node.read_until = None;
        if !node.machine.needs_uploaded_files() {
            node.uploaded = None;
        }
        if !node.machine.needs_gathered_files() {
            node.gathered.clear();
        }
        self.wake_at_deadline(life);
        self.check_served_rows(life);
    }

    fn wake_at_deadline(&mut self, life: Life) {
        let time = self.nodes[&life].machine.poll_deadline().map(|deadline| self.world.millis_at(deadline));
        let old_time = std::mem::replace(&mut self.node(life).wakes_at, time);
        let Some(time) = time.filter(|time| Some(*time) != old_time) else { return };
        self.at(time, move |simulation| {
            if let Some(node) = simulation.nodes.get_mut(&life).filter(|node| node.wakes_at == Some(time)) {
                node.wakes_at = None;
                simulation.advance(life);
            }
        });
    }

    /// Makes a request, and calls `then` with its reply.
    pub fn request(&mut self, life: Life, request: Request, then: impl FnOnce(&mut Self, Result<()>) + 'static) {
        if !self.nodes.contains_key(&life) {
            return then(self, Err(unavailable("the node has gone")));
        }
        let id = self.next_number();
        self.callers.insert((life, id), Box::new(then));
        self.deliver(life, Event::Request(id, request));
    }

    /// Begins a life, with no rows.
    pub fn start(&mut self, id: NodeId) {
        let life = self.next_number();
        self.world.note("a life begins", (life, id));
        self.nodes.insert(life, Node::new(id, self.world.is_upsert, self.world.catalog.clone()));
        self.advance(life);
    }

    /// Ends a life, and gives its node's id.
    pub fn end(&mut self, life: Life) -> NodeId {
        self.world.note("a life ends", life);
        let node = self.nodes.remove(&life).expect("the life has ended");
        for (_, caller) in Vec::from_iter(self.callers.extract_if(.., |(of, _), _| *of == life)) {
            caller(self, Err(unavailable("the node has gone")));
        }
        node.id
    }

    /// Has each node learn of a change to the catalog, in its own time.
    pub fn publish_catalog(&mut self) {
        for life in self.lives() {
            self.later_in(life, move |simulation| {
                let catalog = simulation.world.catalog.clone();
                let old = std::mem::replace(&mut simulation.node(life).host.catalog, catalog.clone());
                // A query may come before the state machine has heard.
                simulation.check_served_rows(life);
                if old.alive.iter().any(|node| !catalog.alive.contains(node)) {
                    simulation.deliver(life, Event::ManifestMayHaveChanged);
                }
                simulation.deliver(life, Event::HostChanged);
            });
        }
    }
}
