//! A disk that can fill, fail, stall and lose power. It is in memory, and programs reach it through FUSE.

mod file;
mod mount;
mod tree;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use fastrand::Rng;
use fuser::{BackgroundSession, Errno, INodeNo};
use parking_lot::{Condvar, Mutex, MutexGuard};

use self::tree::Tree;

/// A call that is stalled keeps one.
const THREADS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    Read,
    Make,
    Write,
    Sync,
    Rename,
    SyncFolder,
    Remove,
}

impl Call {
    pub const CHANGES: [Self; 6] = [Self::Make, Self::Write, Self::Sync, Self::Rename, Self::SyncFolder, Self::Remove];

    fn is_sync(self) -> bool {
        matches!(self, Self::Sync | Self::SyncFolder)
    }
}

#[derive(Default)]
pub struct Troubles {
    /// The bytes that are left, if it is nearly full.
    pub room: Option<usize>,
    /// Half of them.
    pub fails_writes: bool,
    pub fails_syncs: bool,
    pub fails_all: bool,
    /// Of all that is in or under a name which starts so.
    pub stalls_syncs: Option<&'static str>,
    pub stalls_all: bool,
    /// Runs in place of the next such call.
    pub trap: Option<(Call, Box<dyn FnOnce() + Send>)>,
}

struct State {
    tree: Tree,
    troubles: Troubles,
    is_off: bool,
    random: Rng,
}

struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

pub struct Disk {
    pub path: PathBuf,
    shared: Arc<Shared>,
    _mount: BackgroundSession,
}

impl Disk {
    pub fn mount(path: &Path, random: Rng) -> Result<Self> {
        let state = State { tree: Tree::default(), troubles: Troubles::default(), is_off: false, random };
        let shared = Arc::new(Shared { state: state.into(), changed: Condvar::new() });
        let mut config = fuser::Config::default();
        config.n_threads = Some(THREADS);
        std::fs::create_dir(path)?;
        let mount = fuser::spawn_mount(mount::Mount(shared.clone()), path, &config);
        Ok(Self { path: path.into(), shared, _mount: mount.context("cannot mount a disk; it needs /dev/fuse")? })
    }

    pub fn troubles<T>(&self, change: impl FnOnce(&mut Troubles) -> T) -> T {
        let result = change(&mut self.shared.state.lock().troubles);
        self.shared.changed.notify_all();
        result
    }

    /// All calls fail from now on, those that are stalled too.
    pub fn switch_off(&self) {
        self.shared.state.lock().is_off = true;
        self.shared.changed.notify_all();
    }

    /// Whatever used it must be dead.
    pub fn switch_on(&self) {
        let State { tree, is_off, random, .. } = &mut *self.shared.state.lock();
        tree.lose_power(random);
        *is_off = false;
    }

    /// Copies what programs see, to be looked at after a run.
    pub fn save(&self, to: &Path) -> Result<()> {
        let (tree, mut left) = (&mut self.shared.state.lock().tree, vec![(INodeNo::ROOT, to.to_owned())]);
        while let Some((id, path)) = left.pop() {
            match tree.node(id) {
                Ok(node) if node.kind == fuser::FileType::Directory => {
                    std::fs::create_dir_all(&path)?;
                    left.extend(node.names.iter().map(|(name, id)| (*id, path.join(name))));
                }
                Ok(node) => std::fs::write(path, node.file.read(0, node.file.len()))?,
                Err(_) => {}
            }
        }
        Ok(())
    }
}

impl Shared {
    fn wait_to_sync(&self, id: INodeNo) {
        self.changed.wait_while(&mut self.state.lock(), |State { tree, troubles, is_off, .. }| {
            !*is_off && troubles.stalls_syncs.is_some_and(|name| tree.is_under(id, name))
        });
    }

    /// Lets a call through, unless a trouble stalls or fails it.
    fn admit(&self, call: Call) -> Result<MutexGuard<'_, State>, Errno> {
        let mut state = self.state.lock();
        if let Some((_, spring)) = state.troubles.trap.take_if(|(awaited, _)| *awaited == call) {
            spring();
            return Err(Errno::EIO);
        }
        self.changed.wait_while(&mut state, |State { troubles, is_off, .. }| !*is_off && troubles.stalls_all);
        let State { troubles, is_off, random, .. } = &mut *state;
        let is_write = call != Call::Read && !call.is_sync();
        let fails = *is_off || troubles.fails_all || troubles.fails_writes && is_write && random.bool();
        if fails { Err(Errno::EIO) } else { Ok(state) }
    }
}

impl State {
    /// Gives as many of `bytes` as there is room for.
    fn take_room(&mut self, bytes: usize) -> usize {
        let taken = self.troubles.room.map_or(bytes, |room| room.min(bytes));
        self.troubles.room.iter_mut().for_each(|room| *room -= taken);
        taken
    }

    fn give_room(&mut self, bytes: usize) {
        self.troubles.room.iter_mut().for_each(|room| *room += bytes);
    }
}
