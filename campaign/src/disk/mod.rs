//! A simulated disk that can fill, fail, stall and lose power. It is kept in memory, and mounted through FUSE.

mod file;
mod mount;
mod tree;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use fastrand::Rng;
use fuser::{BackgroundSession, Errno, FileType, INodeNo};
use parking_lot::{Condvar, Mutex, MutexGuard};

use self::tree::Tree;

/// Each disk serves its calls on this many threads. It needs many, because a stalled call occupies one.
const FUSE_THREADS: usize = 32;

/// The kinds of call that a program can make to the disk.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DiskCall {
    /// The call reads contents, attributes or a folder's names.
    Read,
    /// The call creates a file, a folder, a socket or a link.
    Make,
    /// The call changes a file's contents, length or attributes.
    Write,
    Sync,
    Rename,
    SyncFolder,
    Remove,
}

impl DiskCall {
    /// The kinds of call that change the disk, which are all but `Read`.
    pub const CHANGES: [Self; 6] = [Self::Make, Self::Write, Self::Sync, Self::Rename, Self::SyncFolder, Self::Remove];

    fn is_sync(self) -> bool {
        matches!(self, Self::Sync | Self::SyncFolder)
    }
}

/// The faults that a disk has at present. The default is a healthy disk.
#[derive(Default)]
pub struct DiskFaults {
    /// The free space of a disk that is nearly full, or `None` if space is unlimited.
    pub free_bytes: Option<usize>,
    /// If set, half of the calls that are neither reads nor syncs fail, and the other writes may be cut short.
    pub fails_writes: bool,
    /// If set, half of the syncs fail.
    pub fails_syncs: bool,
    pub fails_all: bool,
    /// If set, a sync stalls if the name of its file, or of any folder above that, starts with this prefix.
    pub stalls_syncs_under: Option<&'static str>,
    pub stalls_all: bool,
    pub trap: Option<Trap>,
}

/// An action that runs in place of the next call of one kind. That call then fails.
pub struct Trap {
    pub call: DiskCall,
    pub action: Box<dyn FnOnce() + Send>,
}

struct DiskState {
    tree: Tree,
    faults: DiskFaults,
    /// True while the disk has no power.
    is_off: bool,
    random: Rng,
}

/// The part of a disk that the campaign shares with the threads that serve FUSE.
struct SharedDisk {
    state: Mutex<DiskState>,
    /// Wakes the stalled calls when the faults change or the power goes off.
    changed: Condvar,
}

/// A mounted disk, through which the campaign injects its faults.
pub struct Disk {
    pub path: PathBuf,
    shared: Arc<SharedDisk>,
    _mount: BackgroundSession,
}

impl Disk {
    /// Creates the folder `path`, and mounts an empty disk on it.
    pub fn mount(path: &Path, random: Rng) -> Result<Self> {
        let state = DiskState { tree: Tree::default(), faults: DiskFaults::default(), is_off: false, random };
        let shared = Arc::new(SharedDisk { state: state.into(), changed: Condvar::new() });
        let mut config = fuser::Config::default();
        config.n_threads = Some(FUSE_THREADS);
        std::fs::create_dir(path)?;
        let session = fuser::spawn_mount(mount::Mount { disk: shared.clone() }, path, &config)
            .context("cannot mount a disk; it needs /dev/fuse")?;
        Ok(Self { path: path.into(), shared, _mount: session })
    }

    /// Changes the disk's faults, and wakes the stalled calls so that they see the change.
    pub fn change_faults(&self, change: impl FnOnce(&mut DiskFaults)) {
        change(&mut self.shared.state.lock().faults);
        self.shared.changed.notify_all();
    }

    /// Cuts the disk's power. All calls fail from now on, including those that are stalled.
    pub fn switch_off(&self) {
        self.shared.state.lock().is_off = true;
        self.shared.changed.notify_all();
    }

    /// Restores the power, and loses a random part of what was not synced. Every process that used the disk must
    /// have ended before this is called.
    pub fn switch_on(&self) {
        let DiskState { tree, is_off, random, .. } = &mut *self.shared.state.lock();
        tree.lose_power(random);
        *is_off = false;
    }

    /// Copies the disk's contents, as programs see them, to the folder `to`, so that they can be examined later.
    pub fn save(&self, to: &Path) -> Result<()> {
        let mut state = self.shared.state.lock();
        let mut to_copy = vec![(INodeNo::ROOT, to.to_owned())];
        while let Some((id, path)) = to_copy.pop() {
            let Ok(inode) = state.tree.inode(id) else { continue };
            if inode.kind == FileType::Directory {
                std::fs::create_dir_all(&path)?;
                to_copy.extend(inode.names.iter().map(|(name, id)| (*id, path.join(name))));
            } else {
                std::fs::write(path, inode.file.read(0, inode.file.len()))?;
            }
        }
        Ok(())
    }
}

impl SharedDisk {
    /// Blocks for as long as syncs of this inode are stalled and the power is on.
    fn wait_while_sync_stalls(&self, id: INodeNo) {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| !state.is_off && state.stalls_sync_of(id));
    }

    /// Applies the disk's faults to a call, which may stall or fail. If the call may go on, returns the locked state.
    fn admit(&self, call: DiskCall) -> Result<MutexGuard<'_, DiskState>, Errno> {
        let mut state = self.state.lock();
        if let Some(Trap { action, .. }) = state.faults.trap.take_if(|trap| trap.call == call) {
            action();
            return Err(Errno::EIO);
        }
        self.changed.wait_while(&mut state, |state| !state.is_off && state.faults.stalls_all);
        if state.is_off || state.faults.fails_all {
            return Err(Errno::EIO);
        }
        let is_write = call != DiskCall::Read && !call.is_sync();
        if is_write && state.faults.fails_writes && state.random.bool() {
            return Err(Errno::EIO);
        }
        Ok(state)
    }
}

impl DiskState {
    fn stalls_sync_of(&self, id: INodeNo) -> bool {
        self.faults.stalls_syncs_under.is_some_and(|prefix| self.tree.is_under(id, prefix))
    }

    /// Takes up to `bytes` of the free space, and returns how many it took.
    fn allocate(&mut self, bytes: usize) -> usize {
        let Some(free_bytes) = &mut self.faults.free_bytes else { return bytes };
        let taken = bytes.min(*free_bytes);
        *free_bytes -= taken;
        taken
    }

    /// Adds `bytes` to the free space.
    fn release(&mut self, bytes: usize) {
        if let Some(free_bytes) = &mut self.faults.free_bytes {
            *free_bytes += bytes;
        }
    }
}
