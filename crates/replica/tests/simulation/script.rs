//! What happens to the replicas in one run: records, faults and commands, and then a time without faults.

use std::collections::BTreeMap;

use weirgate_api::{Error, Reason};
use weirgate_ids::NodeId;
use weirgate_manifest::{Change, Origin, Segment, StoredFile};
use weirgate_replica::{Event, Host, Request, SeekTarget, unused_files};

use crate::simulation::{Life, Simulation};
use crate::world::{Millis, World};

const NODES: usize = 3;
const TICK: Millis = 250;
const TICKS_WITH_FAULTS: u32 = 160;
/// Without faults, the replicas get this long to finish. What was very late before may take a part of it.
const TICKS_TO_FINISH: u32 = 600;
/// All that was late has come after this long.
const LATEST: Millis = 45_000;

/// These are the rarer kinds of fault. A run has only some of them, so that they do not hide each other.
struct Hazards {
    replicas: usize,
    trims_too_soon: bool,
    rewinds: bool,
    destroys_files: bool,
    seeks: bool,
}

/// Runs one seed, and gives how often each kind of thing happened.
pub fn run(seed: u64, tells_story: bool) -> BTreeMap<&'static str, u64> {
    let mut simulation = Simulation::new(World::new(seed, tells_story));
    let random = &mut simulation.world.random;
    let hazards = Hazards {
        replicas: random.usize(1..=NODES),
        trims_too_soon: random.u32(..3) == 0,
        rewinds: random.u32(..8) == 0,
        destroys_files: random.u32(..4) == 0,
        seeks: random.bool(),
    };
    for _ in 0..NODES {
        simulation.add_node(&hazards);
    }
    for _ in 0..TICKS_WITH_FAULTS {
        if simulation.world.random.u32(..3) == 0 {
            simulation.append();
        }
        simulation.strike_nodes(&hazards);
        simulation.strike_log_and_store(&hazards);
        simulation.give_commands(&hazards);
        simulation.tick();
    }
    simulation.end_faults();
    simulation.finish();
    simulation.world.counts
}

impl Simulation {
    /// Has each replica report the revision that it knows, and lets time pass.
    fn tick(&mut self) {
        let known = self.nodes.values().filter_map(|node| node.machine.status().manifest);
        let highest = known.map(|manifest| manifest.revision).max().unwrap_or(0);
        for life in self.lives() {
            if self.nodes[&life].machine.status().manifest.is_some_and(|own| own.revision < highest) {
                self.send(life, Event::HeardOfRevision(highest));
            }
        }
        self.run_for(TICK);
    }

    fn append(&mut self) {
        self.world.log.end += self.world.random.u64(1..25);
        self.world.note("the log grows to", self.world.log.end);
        self.announce_end();
    }

    fn announce_end(&mut self) {
        for life in self.lives() {
            self.send(life, Event::Readable);
        }
    }

    fn any_life(&mut self) -> Life {
        let lives = self.lives();
        lives[self.world.random.usize(..lives.len())]
    }

    fn add_node(&mut self, hazards: &Hazards) {
        let id = self.next_number();
        self.world.catalog.alive.push(NodeId(id));
        self.place(hazards.replicas);
        self.start(NodeId(id));
    }

    fn place(&mut self, replicas: usize) {
        let catalog = &mut self.world.catalog;
        catalog.placed = catalog.alive.iter().copied().take(replicas).collect();
        self.publish_catalog();
    }

    fn strike_nodes(&mut self, hazards: &Hazards) {
        let life = self.any_life();
        if self.world.fault(100, "memory is short") || !self.node(life).host.has_room {
            self.node(life).host.has_room ^= true;
        }
        if self.world.fault(80, "the partition moves") {
            self.world.random.shuffle(&mut self.world.catalog.alive);
            self.place(hazards.replicas);
        }
        if self.world.fault(50, "a node crashes") {
            let id = self.end(life);
            let replicas = hazards.replicas;
            let noticed_at = self.world.now + self.world.random.u64(..5000);
            self.at(noticed_at, move |simulation| {
                simulation.world.catalog.alive.retain(|node| *node != id);
                simulation.place(replicas);
            });
            self.add_node(hazards);
        }
    }

    fn strike_log_and_store(&mut self, hazards: &Hazards) {
        let world = &mut self.world;
        if world.fault(120, "the store goes down") {
            world.store_is_down_until = world.now + world.random.u64(..12_000);
        }
        if hazards.trims_too_soon && world.fault(25, "retention trims the log") {
            world.log.start = world.random.u64(world.log.start..=world.log.end);
            world.has_trimmed_too_soon = true;
        }
        if hazards.destroys_files && world.fault(20, "the store loses a file") {
            let names = Vec::from_iter(world.manifest.files().map(|file| file.name.clone()));
            if let Some(name) = world.random.choice(names) {
                world.store.remove(&name);
                world.destroyed.insert(name);
            }
        }
        if hazards.rewinds && world.fault(80, "the log goes back") {
            world.log.end = world.log.end.saturating_sub(world.random.u64(..20)).max(world.log.start);
            self.announce_end();
        }
    }

    fn give_commands(&mut self, hazards: &Hazards) {
        let life = self.any_life();
        if self.world.fault(if self.world.catalog.settings.is_paused { 8 } else { 150 }, "a pause or a resume") {
            self.world.catalog.settings.is_paused ^= true;
            self.publish_catalog();
        }
        if self.world.fault(20, "a seal is asked for") {
            self.seal(life);
        }
        if self.world.fault(40, "a refresh is asked for") {
            self.refresh(life);
        }
        if self.world.fault(60, "a repair is asked for") {
            self.request(life, Request::Repair, |_, _| {});
        }
        if hazards.seeks && self.world.fault(25, "a seek is asked for") {
            let to = self.world.random.u64(self.world.log.start..=self.world.log.end);
            self.seek(life, to);
        }
        if !self.callers.is_empty() && self.world.fault(20, "a caller leaves") {
            let (life, id) = *self.callers.keys().next().expect("there is a caller");
            self.callers.remove(&(life, id));
            self.deliver(life, Event::Cancel(id));
        }
        if self.world.fault(3, "a command finds the store stalled") {
            self.send(life, Event::StoreStalled(Error::new(Reason::StorageFailed, "the store has stalled")));
        }
        if self.world.fault(15, "a sweep begins") {
            self.sweep();
        }
    }

    /// Says whether a life has lasted, with the same rows of the partition, since they were of this generation.
    fn still_holds(&self, life: Life, generation: u64) -> bool {
        self.nodes.get(&life).is_some_and(|node| node.is_placed() && node.host.position().is_some())
            && self.world.manifest.generation == generation
    }

    fn seal(&mut self, life: Life) {
        let host = &self.node(life).host;
        let Some(position) = host.position() else { return };
        let generation = host.applied_manifest().generation;
        self.request(life, Request::Seal { until: u64::MAX }, move |simulation, result| {
            if result.is_ok() && simulation.still_holds(life, generation) {
                assert!(simulation.world.manifest.position >= position, "a seal returns before its rows are stored");
            }
        });
    }

    fn refresh(&mut self, life: Life) {
        let version = self.world.manifest.version();
        self.request(life, Request::Refresh, move |simulation, result| {
            if result.is_ok() && simulation.still_holds(life, version.generation) {
                let revision = simulation.node(life).host.applied_manifest().revision;
                assert!(revision >= version.revision, "a refresh returns before the rows are in line");
            }
        });
    }

    /// Does as the command does: it checks, seals, seeks, and then has the catalog count the seek even if it failed.
    fn seek(&mut self, life: Life, to: u64) {
        let manifest = &self.world.manifest;
        let host = &self.nodes[&life].host;
        let read_until = host.position().filter(|_| host.applied_manifest().generation == manifest.generation);
        let from = read_until.unwrap_or(0).max(manifest.position);
        let generation = manifest.generation;
        let target = SeekTarget { id: self.next_number(), to, log_start: self.world.log.start, from, generation };
        self.request(life, Request::Seal { until: from.min(to) }, move |simulation, sealed| {
            if sealed.is_err() {
                return;
            }
            simulation.request(life, Request::Seek(target), move |simulation, result| {
                let world = &mut simulation.world;
                assert!(result.is_err() || world.manifest.generation > generation, "a seek returns before it is taken");
                if result.is_err_and(|error| error.reason() == Reason::StorageFailed) {
                    world.note("a seek is given up", target.id);
                    world.seeks_given_up.insert(target.id);
                }
                world.catalog.settings.seeks += 1;
                world.generation_at_seek.push(world.manifest.generation);
                simulation.check_manifest();
                simulation.publish_catalog();
            });
        });
    }

    /// Lists the store, then reads the manifest, and then deletes what that can never have.
    fn sweep(&mut self) {
        let listed = self.world.store.clone();
        if self.world.fault(5, "a sweep gives up on offers") {
            self.world.propose(self.world.manifest.version(), &Change::Bar);
        }
        self.later(move |simulation| {
            let mut before = simulation.world.manifest.clone();
            for name in listed.into_iter().filter(|name| Origin::of(name).is_some()) {
                let file = StoredFile { name, ..Default::default() };
                before.segments.push(Segment { file: Some(file), ..Default::default() });
            }
            let unused = unused_files(&before, None, &simulation.world.manifest);
            if !unused.is_empty() {
                simulation.world.note("a sweep deletes a file", &unused);
                simulation.later(move |simulation| simulation.delete(&unused));
            }
        });
    }

    /// Ends the faults, and does what only an operator can: lets the table go on, and restores what cannot be rebuilt.
    fn end_faults(&mut self) {
        let world = &mut self.world;
        world.note("the faults end", ());
        world.has_faults = false;
        world.catalog.settings.is_paused = false;
        world.catalog.settings.stops_at_loss = false;
        world.catalog.settings.max_age = None;
        let is_beyond_repair = |name: &&String| {
            Origin::of(name)
                .is_some_and(|file| file.offsets.start < world.log.start || file.offsets.end > world.log.end)
        };
        let restored = Vec::from_iter(world.destroyed.iter().filter(is_beyond_repair).cloned());
        world.store.extend(restored);
        for node in self.nodes.values_mut() {
            node.host.has_room = true;
        }
        self.publish_catalog();
    }

    /// All replicas must now come to serve all the log, and then do nothing more.
    fn finish(&mut self) {
        self.run_for(LATEST);
        // No replica hears of a change that landed after its call had failed, until one has something to store.
        self.append();
        for _ in 0..TICKS_TO_FINISH {
            let placed = self.nodes.iter().find(|(_, node)| node.is_placed()).map(|(life, _)| *life);
            if let Some(end) = self.world.manifest.went_back_to.filter(|_| self.callers.is_empty()) {
                let to = end.clamp(self.world.log.start, self.world.log.end);
                self.seek(placed.expect("the partition is placed somewhere"), to);
            }
            self.tick();
            if self.world.manifest.went_back_to.is_none() && self.unfinished_work().is_none() && self.is_idle() {
                return;
            }
        }
        panic!("the replicas do not finish: {}", self.unfinished_work().unwrap_or_else(|| "they never rest".into()));
    }

    fn is_idle(&mut self) -> bool {
        let actions = self.actions;
        self.run_for(LATEST);
        self.actions == actions
    }
}
