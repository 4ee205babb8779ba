//! Injects faults. A round injects a few of them, so that they overlap, and then ends them all.
//!
//! Every choice is drawn from the round's seeded generator. To add, remove or reorder a draw changes which faults a
//! seed gives.

mod crash;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::task::JoinSet;
use tokio::time::sleep;

use self::crash::Crash;
use crate::disk::{Disk, DiskFaults};
use crate::history::{Event, Micros, now};
use crate::worker::{LINGER_FILE, OUTAGE_FILE};
use crate::world::{Host, Node, World, network};

/// A clock jumps, forwards or backwards, by half a minute, an hour or two days.
const CLOCK_JUMPS_SECONDS: [i64; 3] = [30, 3600, 2 * 86_400];
/// A disk that is made nearly full has less free space than this.
const FULL_DISK_FREE_BYTES: usize = 20_000;
/// A killed host that restarts during its round is first kept down for a time in this range.
const RESTART_DELAY_MS: Range<u64> = 0..400;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum FaultKind {
    KillWorker,
    FreezeWorker,
    KillPool,
    FreezePool,
    KillNode,
    FreezeNode,
    KillBroker,
    FreezeBroker,
    Cut,
    OneWayCut,
    Isolation,
    ClockJump,
    FullDisk,
    FailedWrites,
    FailedSyncs,
    StalledDisk,
    FailedStore,
    StalledStore,
    PowerLoss,
    RollingRestart,
    /// What the workers call is down
    Outage,
    /// One node of three is killed, frozen or cut off from Kafka, in a round of its own, and all must work without it
    LostNode,
}

impl FaultKind {
    /// Returns true if this fault is possible only on Kafka.
    pub fn needs_kafka(self) -> bool {
        matches!(self, Self::KillBroker | Self::FreezeBroker | Self::LostNode)
    }
}

/// The ways in which [`FaultKind::LostNode`] takes a node away.
#[derive(Clone, Copy)]
enum NodeLoss {
    Killed,
    Frozen,
    CutOffFromKafka,
}

/// One round of faults. It remembers what `heal` must undo.
pub struct Round<'a> {
    world: &'a World,
    random: Rng,
    frozen_pools: Vec<FrozenPool>,
    frozen_workers: Vec<Pid>,
    /// The nodes to restart when the round ends. After a failed sync, a partition of the embedded log takes no writes
    /// until its node is started again.
    to_restart: Vec<Arc<Host>>,
    rolling_restarts: JoinSet<()>,
    /// The index of the node that [`FaultKind::LostNode`] took away, if this round has that fault.
    pub lost_node: Option<usize>,
}

struct FrozenPool {
    incarnation: u64,
    since: Micros,
}

impl<'a> Round<'a> {
    /// Begins a round that has no faults yet. In half of all rounds, some records run until the round ends.
    pub fn begin(world: &'a World, mut random: Rng) -> Result<Self> {
        if random.bool() {
            std::fs::write(world.folder.join(LINGER_FILE), "")?;
        }
        Ok(Self {
            world,
            random,
            frozen_pools: Vec::new(),
            frozen_workers: Vec::new(),
            to_restart: Vec::new(),
            rolling_restarts: JoinSet::new(),
            lost_node: None,
        })
    }

    /// Returns one of `choices` at random.
    fn pick<'c, T>(&mut self, choices: &'c [T]) -> &'c T {
        &choices[self.random.usize(..choices.len())]
    }

    /// Returns true with a chance of one in `times`.
    fn one_in(&mut self, times: u8) -> bool {
        self.random.u8(..times) == 0
    }

    /// Sleeps for a random time in this range.
    pub async fn pause(&mut self, range_ms: Range<u64>) {
        sleep(Duration::from_millis(self.random.u64(range_ms))).await;
    }

    /// Injects a fault, and notes it in the history. Returns false, and notes nothing, if its victim was not running.
    pub async fn inject(&mut self, kind: FaultKind) -> Result<bool> {
        let began = now();
        let Some(victim) = self.inject_on_random_victim(kind, began).await? else { return Ok(false) };
        self.world.history.note(began, Event::Fault(format!("{kind:?}: {victim}")));
        Ok(true)
    }

    /// Picks a victim and injects the fault. Returns a description of the victim, or `None` if it was not running.
    async fn inject_on_random_victim(&mut self, kind: FaultKind, began: Micros) -> Result<Option<String>> {
        let world = self.world;
        let node = self.pick(&world.nodes);
        let pool = self.pick(&world.pools);
        let disk = if self.one_in(4) { &world.store } else { &node.disk };
        let victim = match kind {
            FaultKind::KillWorker => self.signal_worker(pool, Signal::SIGKILL),
            FaultKind::FreezeWorker => self.signal_worker(pool, Signal::SIGSTOP),
            FaultKind::KillPool => self.kill(pool).await,
            FaultKind::FreezePool => self.freeze_pool(pool, began),
            FaultKind::KillNode => Some(self.crash(node, Crash::Kill).await),
            FaultKind::FreezeNode => freeze(&node.host),
            FaultKind::KillBroker => {
                let broker = self.pick(&world.brokers);
                self.kill(broker).await
            }
            FaultKind::FreezeBroker => {
                let broker = self.pick(&world.brokers);
                freeze(broker)
            }
            FaultKind::Cut | FaultKind::OneWayCut | FaultKind::Isolation => Some(self.cut_network(kind)?),
            FaultKind::ClockJump => {
                let host = if self.one_in(4) { pool } else { &node.host };
                Some(self.jump_clock(host)?)
            }
            FaultKind::FullDisk => {
                let free_bytes = self.random.usize(..FULL_DISK_FREE_BYTES);
                Some(break_disk(disk, |faults| faults.free_bytes = Some(free_bytes)))
            }
            FaultKind::FailedWrites => Some(break_disk(disk, |faults| faults.fails_writes = true)),
            FaultKind::FailedSyncs => {
                let holds_embedded_log = world.brokers.is_empty() && Arc::ptr_eq(disk, &node.disk);
                if holds_embedded_log {
                    self.to_restart.push(node.host.clone());
                }
                Some(break_disk(disk, |faults| faults.fails_syncs = true))
            }
            FaultKind::StalledDisk => Some(break_disk(&node.disk, |faults| faults.stalls_all = true)),
            FaultKind::FailedStore => Some(break_disk(&world.store, |faults| faults.fails_all = true)),
            FaultKind::StalledStore => Some(break_disk(&world.store, |faults| faults.stalls_all = true)),
            FaultKind::PowerLoss => Some(self.crash(node, Crash::PowerLoss).await),
            FaultKind::Outage => {
                std::fs::write(world.folder.join(OUTAGE_FILE), "")?;
                Some("all workers".into())
            }
            FaultKind::LostNode => Some(self.lose_node(node)?),
            FaultKind::RollingRestart => {
                let nodes_and_pools = world.hosts().skip(world.brokers.len()).cloned().collect();
                self.rolling_restarts.spawn(restart_in_turn(nodes_and_pools));
                Some("nodes and pools".into())
            }
        };
        Ok(victim)
    }

    /// Takes a node away until the round ends. Returns its name, and what was done to it.
    fn lose_node(&mut self, node: &Node) -> Result<String> {
        self.lost_node = self.world.nodes.iter().position(|other| other.url == node.url);
        let loss = *self.pick(&[NodeLoss::Killed, NodeLoss::Frozen, NodeLoss::CutOffFromKafka]);
        let how = match loss {
            NodeLoss::Killed => {
                node.host.kill_and_keep_down();
                "killed"
            }
            NodeLoss::Frozen => {
                node.host.signal(Signal::SIGSTOP);
                "frozen"
            }
            NodeLoss::CutOffFromKafka => {
                for broker in &self.world.brokers {
                    network::cut(&node.host.address, &broker.address)?;
                }
                "cut off"
            }
        };
        Ok(format!("{}, {how}", node.host.name))
    }

    /// Sends a signal to one of the pool's workers. Returns which one, or `None` if no worker got the signal.
    fn signal_worker(&mut self, pool: &Host, signal: Signal) -> Option<String> {
        // The number of workers depends on timing. Choosing with a fork always takes one draw from the round's
        // generator, so that the later draws do not depend on that number.
        let worker = self.random.fork().choice(pool.workers())?;
        if signal == Signal::SIGSTOP {
            self.frozen_workers.push(worker);
        }
        kill(worker, signal).ok()?;
        Some(format!("{worker} of {}", pool.name))
    }

    /// Freezes a pool, but not its workers. Returns its name, or `None` if it was not running.
    fn freeze_pool(&mut self, pool: &Host, since: Micros) -> Option<String> {
        let incarnation = pool.signal(Signal::SIGSTOP)?;
        self.frozen_pools.push(FrozenPool { incarnation, since });
        Some(pool.name.clone())
    }

    /// Kills a host's program. Returns the host's name, or `None` if the program was not running.
    async fn kill(&mut self, host: &Arc<Host>) -> Option<String> {
        let was_running = host.incarnation().is_some();
        host.kill_and_keep_down();
        self.maybe_restart(std::slice::from_ref(host)).await;
        was_running.then(|| host.name.clone())
    }

    /// Half of the time, lets killed hosts start again amid the round's other faults. Otherwise they stay down until
    /// the round ends.
    async fn maybe_restart(&mut self, hosts: &[Arc<Host>]) {
        if self.random.bool() {
            self.pause(RESTART_DELAY_MS).await;
            for host in hosts {
                host.allow_start();
            }
        }
    }

    /// Moves a host's time of day. Returns the host's name, and how far its clock now is from the true time.
    fn jump_clock(&mut self, host: &Host) -> Result<String> {
        let distance = *self.pick(&CLOCK_JUMPS_SECONDS);
        let direction: i64 = *self.pick(&[1, -1]);
        let seconds = distance * direction;
        self.world.set_clock(host, seconds)?;
        Ok(format!("{}, by {seconds}s", host.name))
    }

    /// Cuts a random host off from one of its peers, or for an isolation from any number. Returns their names.
    fn cut_network(&mut self, kind: FaultKind) -> Result<String> {
        let world = self.world;
        let (nodes, others): (Vec<_>, Vec<_>) = world.hosts().partition(|host| host.is_node());
        let candidates = if self.random.bool() { nodes } else { others };
        let victim = *self.pick(&candidates);
        let mut peers: Vec<_> =
            world.hosts().filter(|other| other.name != victim.name && talk_to_each_other(victim, other)).collect();
        self.random.shuffle(&mut peers);
        // The range is twice the number of peers, so that over half of all isolations cut off every peer.
        let peers_to_cut = if kind == FaultKind::Isolation { self.random.usize(1..=2 * peers.len()) } else { 1 };
        peers.truncate(peers_to_cut);
        for peer in &peers {
            network::cut(&victim.address, &peer.address)?;
            if kind != FaultKind::OneWayCut {
                network::cut(&peer.address, &victim.address)?;
            }
        }
        let peer_names: Vec<_> = peers.iter().map(|peer| peer.name.as_str()).collect();
        Ok(format!("{} from {}", victim.name, peer_names.join(", ")))
    }

    /// Ends all of the round's faults, and then waits until any rolling restart has finished.
    pub async fn heal(self) -> Result<()> {
        let world = self.world;
        for file in [LINGER_FILE, OUTAGE_FILE] {
            // The file is missing unless this round made it.
            let _ = std::fs::remove_file(world.folder.join(file));
        }
        network::remove_cuts()?;
        for disk in world.disks() {
            disk.change_faults(|faults| *faults = DiskFaults::default());
        }
        for host in &self.to_restart {
            host.kill_and_keep_down();
        }
        for host in world.hosts() {
            world.set_clock(host, 0)?;
            host.signal(Signal::SIGCONT);
            host.allow_start();
        }
        for worker in &self.frozen_workers {
            // The worker may have been killed since it was frozen.
            let _ = kill(*worker, Signal::SIGCONT);
        }
        for pool in &self.frozen_pools {
            world.history.note(pool.since, Event::Frozen(pool.incarnation));
        }
        world.history.note(now(), Event::Fault("Healed".into()));
        self.rolling_restarts.join_all().await;
        Ok(())
    }
}

/// Returns true if the two hosts exchange packets, since a cut between any others would have no effect.
fn talk_to_each_other(one: &Host, other: &Host) -> bool {
    let both_are_brokers = one.is_broker() && other.is_broker();
    one.is_node() || other.is_node() || both_are_brokers
}

/// Freezes a host's program. Returns the host's name, or `None` if the program was not running.
fn freeze(host: &Host) -> Option<String> {
    host.signal(Signal::SIGSTOP)?;
    Some(host.name.clone())
}

/// Adds a fault to a disk, and returns the disk's path.
fn break_disk(disk: &Disk, add_fault: impl FnOnce(&mut DiskFaults)) -> String {
    disk.change_faults(add_fault);
    disk.path.display().to_string()
}

/// Stops each host's program cleanly, and waits until it has started again before going on to the next.
async fn restart_in_turn(hosts: Vec<Arc<Host>>) {
    for host in hosts {
        let stopped = host.signal(Signal::SIGTERM);
        host.wait_until(|host| host.incarnation() != stopped && host.has_started()).await;
    }
}
