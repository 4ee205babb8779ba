//! Crashes nodes at the moments that are most likely to lose data, with or without a loss of power.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::timeout;

use super::Round;
use crate::disk::{Disk, DiskCall, Trap};
use crate::world::{Host, Node};

/// A crash waits this long for the call to the disk that it is aimed at. After that it happens anyway.
const TRAP_WAIT: Duration = Duration::from_millis(1500);
/// Before some losses of power, syncs stall under one of these prefixes: all files, or only those of the journal.
const STALLED_PREFIXES: [&str; 2] = ["", "__weirgate"];
/// Those syncs stall for a time in this range before the power goes.
const STALL_MS: Range<u64> = 100..900;

#[derive(Clone, Copy, PartialEq)]
pub enum Crash {
    /// The node is killed, and its disk keeps all that was written.
    Kill,
    /// The node is killed, and its disk loses a random part of what was not synced.
    PowerLoss,
}

/// The hosts and disks that one crash affects.
struct Victims {
    hosts: Vec<Arc<Host>>,
    disks: Vec<Arc<Disk>>,
}

impl Round<'_> {
    /// Kills a node, usually just as it makes some kind of call to a disk. A loss of power may take the whole site
    /// down with it. Returns the names of the hosts that were killed, and the moment at which they were.
    pub(super) async fn crash(&mut self, node: &Node, crash: Crash) -> String {
        let victims = self.pick_victims(node, crash);
        let call = *self.pick(&DiskCall::CHANGES);
        let disk = self.pick(&victims.disks);
        let moment = if crash == Crash::PowerLoss && self.one_in(3) {
            self.stall_syncs(&victims.disks).await
        } else {
            kill_at_call(&victims.hosts, disk, call).await
        };
        disk.change_faults(|faults| faults.trap = None);
        kill_all(&victims.hosts);
        if crash == Crash::PowerLoss {
            self.cycle_power(&victims).await;
        }
        self.maybe_restart(&victims.hosts).await;
        let names: Vec<_> = victims.hosts.iter().map(|host| host.name.as_str()).collect();
        format!("{}, {moment}", names.join(", "))
    }

    /// Chooses between `node` alone and the whole site: every node, the store, and half of the time the pools too.
    fn pick_victims(&mut self, node: &Node, crash: Crash) -> Victims {
        let world = self.world;
        let hits_whole_site = crash == Crash::PowerLoss && (world.nodes.len() == 1 || self.one_in(3));
        if !hits_whole_site {
            return Victims { hosts: vec![node.host.clone()], disks: vec![node.disk.clone()] };
        }
        let mut hosts: Vec<_> = world.nodes.iter().map(|node| node.host.clone()).collect();
        if self.random.bool() {
            hosts.extend(world.pools.iter().cloned());
        }
        Victims { hosts, disks: world.disks().cloned().collect() }
    }

    /// Stalls the disks' syncs and waits for a while. Returns a description of that moment, for the history.
    ///
    /// Work goes on meanwhile, so more and more of it is not confirmed. If only the journal's syncs stall, new records
    /// keep arriving too.
    async fn stall_syncs(&mut self, disks: &[Arc<Disk>]) -> String {
        let prefix = *self.pick(&STALLED_PREFIXES);
        for disk in disks {
            disk.change_faults(|faults| faults.stalls_syncs_under = Some(prefix));
        }
        self.pause(STALL_MS).await;
        format!("after stalled syncs of {prefix}*")
    }

    /// Switches the victims' disks off, waits until their killed programs have ended, and switches the disks on.
    async fn cycle_power(&self, victims: &Victims) {
        for disk in &victims.disks {
            disk.switch_off();
        }
        // A process cannot end while it waits for a disk, so the stalls must end, including those of the store.
        for disk in victims.disks.iter().chain([&self.world.store]) {
            disk.change_faults(|faults| {
                faults.stalls_all = false;
                faults.stalls_syncs_under = None;
            });
        }
        for host in &victims.hosts {
            host.wait_until(|host| host.incarnation().is_none()).await;
        }
        for disk in &victims.disks {
            disk.switch_on();
        }
    }
}

/// Sets a trap that kills `hosts` at the disk's next call of this kind, and waits up to [`TRAP_WAIT`] for that call.
/// Returns a description of the moment at which the wait ended, for the history.
async fn kill_at_call(hosts: &[Arc<Host>], disk: &Disk, call: DiskCall) -> String {
    let (sender, receiver) = oneshot::channel::<()>();
    let hosts = hosts.to_vec();
    let action = move || {
        kill_all(&hosts);
        // Dropping the sender wakes the receiver.
        drop(sender);
    };
    disk.change_faults(|faults| faults.trap = Some(Trap { call, action: Box::new(action) }));
    let was_called = timeout(TRAP_WAIT, receiver).await.is_ok();
    if was_called { format!("at a {call:?} on {}", disk.path.display()) } else { "at rest".into() }
}

fn kill_all(hosts: &[Arc<Host>]) {
    for host in hosts {
        host.kill_and_keep_down();
    }
}
