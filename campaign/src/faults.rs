//! The faults. A round inflicts a few, one upon another, and then ends them all.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::disk::{Call, Disk, Troubles};
use crate::history::{Event, Micros, now};
use crate::worker::{LINGER_FILE, OUTAGE_FILE};
use crate::world::{Host, Node, World, network};

/// A crash waits this long for the call to the disk that it is aimed at.
const TRAP_WAIT: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Kind {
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

pub struct Round<'a> {
    world: &'a World,
    random: Rng,
    frozen_pools: Vec<(u64, Micros)>,
    frozen_workers: Vec<Pid>,
    /// After a failed sync, a partition takes no writes until its node is started again.
    to_restart: Vec<Arc<Host>>,
    restarts: JoinSet<()>,
    pub lost_node: Option<usize>,
}

impl<'a> Round<'a> {
    pub fn begin(world: &'a World, mut random: Rng) -> Result<Self> {
        if random.bool() {
            std::fs::write(world.folder.join(LINGER_FILE), "")?;
        }
        let (frozen_pools, frozen_workers, to_restart, restarts) = Default::default();
        Ok(Self { world, random, frozen_pools, frozen_workers, to_restart, restarts, lost_node: None })
    }

    fn pick<T>(&mut self, all: &'a [T]) -> &'a T {
        &all[self.random.usize(..all.len())]
    }

    pub async fn pause(&mut self, millis: std::ops::Range<u64>) {
        sleep(Duration::from_millis(self.random.u64(millis))).await;
    }

    /// Gives whether there was anything to inflict it on.
    pub async fn inflict(&mut self, kind: Kind) -> Result<bool> {
        let (world, began) = (self.world, now());
        let (node, pool) = (self.pick(&world.nodes), self.pick(&world.pools));
        let disk = if self.random.u8(..4) == 0 { &world.store } else { &node.disk };
        let victim = match kind {
            Kind::KillWorker => self.signal_worker(pool, Signal::SIGKILL),
            Kind::FreezeWorker => self.signal_worker(pool, Signal::SIGSTOP),
            Kind::KillPool => self.kill(pool).await,
            Kind::FreezePool => pool.signal(Signal::SIGSTOP).map(|life| {
                self.frozen_pools.push((life, began));
                pool.name.clone()
            }),
            Kind::KillNode => Some(self.crash(node, false).await),
            Kind::FreezeNode => freeze(&node.host),
            Kind::KillBroker => {
                let broker = self.pick(&world.brokers);
                self.kill(broker).await
            }
            Kind::FreezeBroker => freeze(self.pick(&world.brokers).as_ref()),
            Kind::Cut | Kind::OneWayCut | Kind::Isolation => Some(self.cut(kind)?),
            Kind::ClockJump => {
                let host = if self.random.u8(..4) == 0 { pool } else { &node.host };
                let seconds = *self.pick(&[30, 3600, 2 * 86_400]) * self.pick(&[1, -1]);
                world.set_clock(host, seconds)?;
                Some(format!("{}, by {seconds}s", host.name))
            }
            Kind::FullDisk => trouble(disk, |troubles| troubles.room = Some(self.random.usize(..20_000))),
            Kind::FailedWrites => trouble(disk, |troubles| troubles.fails_writes = true),
            Kind::FailedSyncs => {
                let has_log = world.brokers.is_empty() && Arc::ptr_eq(disk, &node.disk);
                self.to_restart.extend(has_log.then(|| node.host.clone()));
                trouble(disk, |troubles| troubles.fails_syncs = true)
            }
            Kind::StalledDisk => trouble(&node.disk, |troubles| troubles.stalls_all = true),
            Kind::FailedStore => trouble(&world.store, |troubles| troubles.fails_all = true),
            Kind::StalledStore => trouble(&world.store, |troubles| troubles.stalls_all = true),
            Kind::PowerLoss => Some(self.crash(node, true).await),
            Kind::Outage => std::fs::write(world.folder.join(OUTAGE_FILE), "").map(|()| Some("all workers".into()))?,
            Kind::LostNode => Some(self.lose(node)?),
            Kind::RollingRestart => {
                self.restarts.spawn(restart_in_turn(world.hosts().skip(world.brokers.len()).cloned().collect()));
                Some("nodes and pools".into())
            }
        };
        Ok(victim.map(|victim| world.history.note(began, Event::Fault(format!("{kind:?}: {victim}")))).is_some())
    }

    fn lose(&mut self, node: &Node) -> Result<String> {
        self.lost_node = self.world.nodes.iter().position(|other| other.url == node.url);
        let how = *self.pick(&["killed", "frozen", "cut off"]);
        match how {
            "killed" => node.host.kill_and_keep_down(),
            "frozen" => drop(freeze(&node.host)),
            _ => self.world.brokers.iter().try_for_each(|broker| network::cut(&node.host.address, &broker.address))?,
        }
        Ok(format!("{}, {how}", node.host.name))
    }

    fn signal_worker(&mut self, pool: &Host, signal: Signal) -> Option<String> {
        let worker = self.random.fork().choice(pool.workers())?;
        self.frozen_workers.extend((signal == Signal::SIGSTOP).then_some(worker));
        kill(worker, signal).ok().map(|()| format!("{worker} of {}", pool.name))
    }

    async fn kill(&mut self, host: &Host) -> Option<String> {
        let was_running = host.life().is_some();
        host.kill_and_keep_down();
        self.may_restart(&[host]).await;
        was_running.then(|| host.name.clone())
    }

    /// Half come back amid the round's other faults, and half only after them.
    async fn may_restart(&mut self, hosts: &[&Host]) {
        if self.random.bool() {
            self.pause(0..400).await;
            hosts.iter().for_each(|host| host.let_start());
        }
    }

    fn cut(&mut self, kind: Kind) -> Result<String> {
        let (nodes, others): (Vec<_>, Vec<_>) = self.world.hosts().partition(|host| host.name.starts_with("node"));
        // Only pairs that talk to each other.
        let role = if self.random.bool() { nodes } else { others };
        let one = role[self.random.usize(..role.len())];
        let is_node = |host: &Host| host.name.starts_with("node");
        let is_broker = |host: &Host| host.name.starts_with("broker");
        let talk = |other: &&Arc<Host>| is_node(one) || is_node(other) || is_broker(one) && is_broker(other);
        let mut peers: Vec<_> = self.world.hosts().filter(|other| other.name != one.name).filter(talk).collect();
        self.random.shuffle(&mut peers);
        peers.truncate(if kind == Kind::Isolation { self.random.usize(1..=2 * peers.len()) } else { 1 });
        for other in &peers {
            network::cut(&one.address, &other.address)?;
            if kind != Kind::OneWayCut {
                network::cut(&other.address, &one.address)?;
            }
        }
        Ok(format!("{} from {}", one.name, peers.iter().map(|peer| &*peer.name).collect::<Vec<_>>().join(", ")))
    }

    /// Kills a node as it makes some kind of call to a disk. A loss of power may take the whole site with it.
    async fn crash(&mut self, node: &'a Node, loses_power: bool) -> String {
        let world = self.world;
        let takes_store = loses_power && (world.nodes.len() == 1 || self.random.u8(..3) == 0);
        let nodes = if takes_store { &world.nodes } else { std::slice::from_ref(node) };
        let disks: Vec<_> = nodes.iter().map(|node| &node.disk).chain(takes_store.then_some(&world.store)).collect();
        let mut hosts: Vec<_> = nodes.iter().map(|node| node.host.clone()).collect();
        if takes_store && self.random.bool() {
            hosts.extend(world.pools.iter().cloned());
        }
        let (call, disk) = (*self.pick(&Call::CHANGES), disks[self.random.usize(..disks.len())]);
        let ((sprung, trapped), doomed) = (oneshot::channel::<()>(), hosts.clone());
        let spring = move || {
            doomed.iter().for_each(|host| host.kill_and_keep_down());
            drop(sprung);
        };
        let moment = if loses_power && self.random.u8(..3) == 0 {
            // Work goes on meanwhile, with ever more that is not confirmed. If only the journal stalls, new records come too.
            let name = *self.pick(&["", "__weirgate"]);
            disks.iter().for_each(|disk| disk.troubles(|troubles| troubles.stalls_syncs = Some(name)));
            self.pause(100..900).await;
            format!("after stalled syncs of {name}*")
        } else {
            disk.troubles(|troubles| troubles.trap = Some((call, Box::new(spring))));
            timeout(TRAP_WAIT, trapped)
                .await
                .map_or("at rest".into(), |_| format!("at a {call:?} on {}", disk.path.display()))
        };
        disk.troubles(|troubles| troubles.trap = None);
        hosts.iter().for_each(|host| host.kill_and_keep_down());
        if loses_power {
            // A process cannot end while it waits for a disk.
            let stalls = |troubles: &mut Troubles| (troubles.stalls_all, troubles.stalls_syncs) = (false, None);
            disks.iter().for_each(|disk| disk.switch_off());
            disks.iter().copied().chain([&world.store]).for_each(|disk| disk.troubles(stalls));
            for host in &hosts {
                host.until(|host| host.life().is_none()).await;
            }
            disks.iter().for_each(|disk| disk.switch_on());
        }
        self.may_restart(&hosts.iter().map(|host| &**host).collect::<Vec<_>>()).await;
        format!("{}, {moment}", hosts.iter().map(|host| &*host.name).collect::<Vec<_>>().join(", "))
    }

    /// Returns once all have ended, and any rolling restart too.
    pub async fn heal(self) -> Result<()> {
        let world = self.world;
        let _ = [LINGER_FILE, OUTAGE_FILE].map(|file| std::fs::remove_file(world.folder.join(file)));
        network::mend_cuts()?;
        world.disks().for_each(|disk| disk.troubles(|troubles| *troubles = Troubles::default()));
        self.to_restart.iter().for_each(|host| host.kill_and_keep_down());
        for host in world.hosts() {
            world.set_clock(host, 0)?;
            host.signal(Signal::SIGCONT);
            host.let_start();
        }
        self.frozen_workers.iter().for_each(|worker| _ = kill(*worker, Signal::SIGCONT));
        self.frozen_pools.iter().for_each(|(pool, since)| world.history.note(*since, Event::Frozen(*pool)));
        world.history.note(now(), Event::Fault("Healed".into()));
        self.restarts.join_all().await;
        Ok(())
    }
}

fn freeze(host: &Host) -> Option<String> {
    host.signal(Signal::SIGSTOP).map(|_| host.name.clone())
}

fn trouble(disk: &Disk, change: impl FnOnce(&mut Troubles)) -> Option<String> {
    disk.troubles(change);
    Some(disk.path.display().to_string())
}

async fn restart_in_turn(hosts: Vec<Arc<Host>>) {
    for host in hosts {
        let old = host.signal(Signal::SIGTERM);
        host.until(|host| host.life() != old && host.has_started()).await;
    }
}
