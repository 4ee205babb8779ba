//! Models the log and the nodes: where replicas are placed, how they read and probe, and which faults they meet.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;
use weirgate_ids::{NodeId, Offset, TableId};

use super::QueryCounts;
use crate::{End, PartitionProgress, Probe, Proofs, Reports, is_replaced, place};

pub const TABLE: TableId = TableId(7);
pub const TICK_MS: u64 = 50;
/// Nodes find a new partition this long after it is made.
pub const PARTITION_DISCOVERY_TICKS: usize = 10;
/// As in a real cluster, a node counts as alive for this long after its last heartbeat.
const ALIVE_TICKS: usize = 80;
/// A replica reads at most this many offsets of a partition in one tick.
const OFFSETS_READ_PER_TICK: u64 = 60;

#[derive(Clone, Copy, PartialEq)]
pub enum StreamGrowth {
    FixedPartitions,
    MayGainPartitions,
}

/// A partition that a node has loaded, and so can serve.
#[derive(Clone, Copy)]
struct LoadedPartition {
    position: Offset,
    /// The last end that the node has seen, and when it saw that end.
    end: Offset,
    end_seen_at: Instant,
}

/// A simulated node. Its index in [`World::nodes`] is also its id. Each `_until` field is the tick when a fault ends.
#[derive(Default)]
pub struct Node {
    name: String,
    pub is_dead: bool,
    /// A leaving node has nothing placed on it, and stops once others have taken over its partitions.
    pub is_leaving: bool,
    pub frozen_until: usize,
    pub no_log_until: usize,
    no_peers_until: usize,
    last_heartbeat_tick: usize,
    /// The partitions that the node holds. A value is `None` while its partition is loading.
    partitions: BTreeMap<u32, Option<LoadedPartition>>,
    /// The tick at which the probe that is under way began.
    pub probing_since: Option<usize>,
    pub proofs: Proofs,
    pub reports: Reports,
}

impl Node {
    /// Returns the node's position in a partition, or `None` if it has not loaded that partition.
    pub fn position(&self, partition: u32) -> Option<Offset> {
        let loaded = self.partitions.get(&partition)?.as_ref()?;
        Some(loaded.position)
    }

    fn counts_as_alive(&self, tick: usize) -> bool {
        self.last_heartbeat_tick + ALIVE_TICKS > tick
    }

    fn progress_reports(&self) -> Vec<PartitionProgress> {
        let report = |(partition, loaded): (&u32, &Option<LoadedPartition>)| PartitionProgress {
            partition: *partition,
            position: loaded.map(|loaded| loaded.position),
            end: loaded.map(|loaded| (loaded.end, loaded.end_seen_at)),
            ..PartitionProgress::default()
        };
        self.partitions.iter().map(report).collect()
    }
}

/// The whole simulated cluster, with one table of one stream.
pub struct World {
    pub seed: u64,
    pub random: Rng,
    /// The time of tick 0.
    pub start: Instant,
    /// The log's history: `log[tick][partition]` is that partition's end at that tick.
    pub log: Vec<Vec<Offset>>,
    pub nodes: Vec<Node>,
    replicas: u32,
    /// Whether the table is held whole, as an upsert table is.
    pub is_whole: bool,
    pub query_counts: QueryCounts,
}

pub fn ticks_to_duration(ticks: usize) -> Duration {
    Duration::from_millis(TICK_MS * ticks as u64)
}

impl World {
    /// Creates a world with an empty log and no nodes.
    pub fn new(seed: u64, replicas: u32) -> Self {
        let mut random = Rng::with_seed(seed);
        let partition_count = random.usize(1..5);
        let is_whole = random.bool();
        Self {
            seed,
            random,
            start: Instant::now(),
            log: vec![vec![0; partition_count]],
            nodes: Vec::new(),
            replicas,
            is_whole,
            query_counts: QueryCounts::default(),
        }
    }

    pub fn tick(&self) -> usize {
        self.log.len() - 1
    }

    pub fn time_of(&self, tick: usize) -> Instant {
        self.start + ticks_to_duration(tick)
    }

    pub fn now(&self) -> Instant {
        self.time_of(self.tick())
    }

    /// Returns the number of partitions that the nodes have found so far.
    pub fn known_partitions(&self) -> u32 {
        self.log[self.tick().saturating_sub(PARTITION_DISCOVERY_TICKS)].len() as u32
    }

    pub fn is_running(&self, node: usize) -> bool {
        !self.nodes[node].is_dead && self.nodes[node].frozen_until <= self.tick()
    }

    fn can_reach_log(&self, node: usize) -> bool {
        self.is_running(node) && self.nodes[node].no_log_until <= self.tick()
    }

    /// Returns true if the node `to` is running, and messages from the node `from` get through to it.
    pub fn can_reach(&self, from: usize, to: usize) -> bool {
        let has_peers = |node: usize| self.nodes[node].no_peers_until <= self.tick();
        self.is_running(to) && (from == to || (has_peers(from) && has_peers(to)))
    }

    /// Returns the nodes on which a partition is placed now.
    pub fn placed_on(&self, partition: u32) -> Vec<NodeId> {
        let is_host = |(_, node): &(NodeId, &Node)| node.counts_as_alive(self.tick()) && !node.is_leaving;
        let hosts: Vec<_> =
            (0..).map(NodeId).zip(&self.nodes).filter(is_host).map(|(id, node)| (id, &*node.name)).collect();
        let slice = if self.is_whole { 0 } else { partition };
        place(TABLE, slice, self.replicas, &hosts)
    }

    pub fn add_node(&mut self) {
        let name = format!("n{}", self.random.u64(..));
        self.nodes.push(Node { name, last_heartbeat_tick: self.tick(), ..Node::default() });
    }

    /// Begins the next tick, in which each partition gains up to three records.
    pub fn advance_log(&mut self, growth: StreamGrowth) {
        let mut ends = self.log[self.tick()].clone();
        if growth == StreamGrowth::MayGainPartitions && self.random.u16(..400) == 0 {
            ends.push(0);
        }
        for end in &mut ends {
            *end += self.random.u64(..4);
        }
        self.log.push(ends);
    }

    /// Makes one random change to the cluster: to its membership, to one node's health, or to the number of replicas.
    pub fn inject_random_fault(&mut self) {
        let until = self.tick() + self.random.usize(10..150);
        let victim = self.random.usize(..self.nodes.len());
        match self.random.u8(..8) {
            0 | 1 => self.add_node(),
            2 => self.nodes[victim].is_leaving = true,
            3 => self.nodes[victim].is_dead = true,
            4 => self.nodes[victim].frozen_until = until,
            5 => self.nodes[victim].no_log_until = until,
            6 => self.nodes[victim].no_peers_until = until,
            _ => self.replicas = self.random.u32(1..4),
        }
    }

    /// Does one tick of a running node's own work.
    pub fn run_node(&mut self, index: usize) {
        // This is checked first, so a leaving node that stops below still finishes its tick.
        let can_reach_log = self.can_reach_log(index);
        self.follow_placement(index);
        if can_reach_log {
            self.nodes[index].last_heartbeat_tick = self.tick();
            self.read_partitions(index);
            self.maybe_finish_probe(index);
        }
    }

    /// Has a node take up the partitions that are placed on it, and give up those that other nodes have taken over.
    fn follow_placement(&mut self, index: usize) {
        let statuses = self.nodes[index].reports.statuses(TABLE, self.now());
        let mut replaced = Vec::new();
        for partition in 0..self.known_partitions() {
            let placed = self.placed_on(partition);
            let position = self.nodes[index].position(partition);
            let has_taken_over = |successor: &NodeId| is_replaced(&statuses, partition, position, *successor);
            if placed.contains(&NodeId(index as u64)) {
                self.nodes[index].partitions.entry(partition).or_default();
            } else if !placed.is_empty() && placed.iter().all(has_taken_over) {
                replaced.push(partition);
            }
        }
        let node = &mut self.nodes[index];
        // A table that is held whole is given up all at once.
        if !self.is_whole || node.partitions.keys().all(|partition| replaced.contains(partition)) {
            node.partitions.retain(|partition, _| !replaced.contains(partition));
        }
        if node.is_leaving && node.partitions.is_empty() {
            node.is_dead = true;
        }
    }

    /// Gives each of a node's partitions a chance to read on, or to finish loading at some position.
    fn read_partitions(&mut self, index: usize) {
        let tick = self.tick();
        let now = self.now();
        let node = &mut self.nodes[index];
        for (partition, held) in &mut node.partitions {
            let end = self.log[tick][*partition as usize];
            let new_position = match *held {
                Some(loaded) if self.random.u8(..4) > 0 => Some(end.min(loaded.position + OFFSETS_READ_PER_TICK)),
                None if self.random.u8(..10) == 0 => Some(self.random.u64(..=end)),
                _ => None,
            };
            if let Some(position) = new_position {
                *held = Some(LoadedPartition { position, end, end_seen_at: now });
            }
            node.proofs.handle_end(*partition, end);
        }
    }

    /// If a node began a probe in an earlier tick, gives it an even chance to get the log's reply now.
    fn maybe_finish_probe(&mut self, index: usize) {
        let tick = self.tick();
        let Some(began) = self.nodes[index].probing_since else { return };
        let is_answered = began < tick && self.random.bool();
        if !is_answered {
            return;
        }
        // The reply shows the log at any moment after the call. Its partition count may be older than its ends.
        let partitions = self.log[began + 1].len() as u32;
        let ends_tick = self.random.usize(began + 1..=tick);
        let end_of = |partition: &u32| {
            let offset = *self.log[ends_tick].get(*partition as usize)?;
            Some(End { partition: *partition, offset, uncommitted: 0 })
        };
        let ends = self.nodes[index].partitions.keys().filter_map(end_of).collect();
        let probe = Probe { noted_at: self.time_of(began), partitions, ends };
        let node = &mut self.nodes[index];
        node.probing_since = None;
        node.proofs.handle_probe(probe);
    }

    /// Delivers a node's report to about half of the nodes that it can reach. Once it counts as dead, all forget it.
    pub fn send_reports(&mut self, from: usize) {
        let sender = NodeId(from as u64);
        let partitions = self.nodes[from].progress_reports();
        let now = self.now();
        for to in 0..self.nodes.len() {
            if !self.nodes[from].counts_as_alive(self.tick()) {
                self.nodes[to].reports.forget(sender);
            } else if self.is_running(from) && self.can_reach(from, to) && self.random.bool() {
                self.nodes[to].reports.hear(sender, now, [(TABLE, partitions.clone())]);
            }
        }
    }
}
