//! Serves the calls of FUSE from a [`SharedDisk`].

use std::ffi::OsStr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fuser::{
    BsdFileFlags, Errno, FallocateFlags, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo,
    LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory, ReplyEmpty,
    ReplyEntry, ReplyWrite, Request, TimeOrNow, WriteFlags,
};

use super::{DiskCall, DiskState, SharedDisk};

/// Tells the kernel not to cache names or sizes, so that it never shows one that a loss of power has removed.
const NO_CACHE: &Duration = &Duration::ZERO;
/// `stat` counts a file's blocks in units of this size.
const STAT_BLOCK_BYTES: u64 = 512;

type Result<T> = std::result::Result<T, Errno>;

/// The file system that FUSE calls.
pub struct Mount {
    pub disk: Arc<SharedDisk>,
}

impl Mount {
    /// Runs `act` on the locked disk, unless one of the disk's faults fails the call first.
    fn serve<T>(&self, call: DiskCall, act: impl FnOnce(&mut DiskState) -> Result<T>) -> Result<T> {
        let mut state = self.disk.admit(call)?;
        act(&mut state)
    }

    fn make(&self, folder: INodeNo, name: &OsStr, kind: FileType) -> Result<FileAttr> {
        self.serve(DiskCall::Make, |state| {
            let id = state.tree.make(folder, name, kind)?;
            state.attributes(id)
        })
    }

    fn remove(&self, folder: INodeNo, name: &OsStr) -> Result<()> {
        self.serve(DiskCall::Remove, |state| {
            let freed_bytes = state.tree.remove(folder, name)?;
            state.release(freed_bytes);
            Ok(())
        })
    }

    fn sync(&self, call: DiskCall, id: INodeNo) -> Result<()> {
        self.disk.wait_while_sync_stalls(id);
        self.serve(call, |DiskState { tree, faults, random, .. }| {
            if faults.fails_syncs && random.bool() {
                tree.inode(id)?.file.fail_to_sync(random);
                return Err(Errno::EIO);
            }
            tree.inode(id)?.sync();
            Ok(())
        })
    }
}

impl DiskState {
    fn attributes(&mut self, id: INodeNo) -> Result<FileAttr> {
        let inode = self.tree.inode(id)?;
        let size = inode.file.len() as u64;
        Ok(FileAttr {
            ino: id,
            size,
            blocks: size.div_ceil(STAT_BLOCK_BYTES),
            atime: inode.modified,
            mtime: inode.modified,
            ctime: inode.modified,
            crtime: inode.modified,
            kind: inode.kind,
            perm: 0o755,
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev: 0,
            blksize: 4096,
            flags: 0,
        })
    }

    /// Writes as much of `bytes` as there is space for, and returns how much that was.
    /// While the disk fails writes, the write is first cut to a random length.
    fn write(&mut self, id: INodeNo, at: usize, bytes: &[u8]) -> Result<usize> {
        let wanted = if self.faults.fails_writes { self.random.usize(1..=bytes.len()) } else { bytes.len() };
        let growth = (at + wanted).saturating_sub(self.tree.inode(id)?.file.len());
        let allocated = self.allocate(growth);
        let shortfall = growth - allocated;
        let len = wanted.saturating_sub(shortfall);
        if len == 0 {
            return Err(Errno::ENOSPC);
        }
        let inode = self.tree.inode(id)?;
        inode.file.write(at, &bytes[..len]);
        inode.modified = SystemTime::now();
        Ok(len)
    }

    /// Sets a file's length. If there is too little space, the file grows by all that is free, and the call fails.
    fn resize(&mut self, id: INodeNo, len: usize) -> Result<()> {
        let old_len = self.tree.inode(id)?.file.len();
        self.release(old_len.saturating_sub(len));
        let allocated = self.allocate(len.saturating_sub(old_len));
        let new_len = old_len.min(len) + allocated;
        self.tree.inode(id)?.file.resize(new_len);
        if new_len == len { Ok(()) } else { Err(Errno::ENOSPC) }
    }

    /// Overwrites `len` bytes from position `at` with zeros. The file's length and the free space stay as they are.
    fn punch_hole(&mut self, id: INodeNo, at: usize, len: usize) -> Result<()> {
        let file = &mut self.tree.inode(id)?.file;
        let start = at.min(file.len());
        let zeros = vec![0; file.read(at, len).len()];
        file.write(start, &zeros);
        Ok(())
    }
}

fn answer(reply: ReplyEmpty, result: Result<()>) {
    match result {
        Ok(()) => reply.ok(),
        Err(error) => reply.error(error),
    }
}

fn answer_entry(reply: ReplyEntry, result: Result<FileAttr>) {
    match result {
        Ok(found) => reply.entry(NO_CACHE, &found, Generation(0)),
        Err(error) => reply.error(error),
    }
}

fn answer_attributes(reply: ReplyAttr, result: Result<FileAttr>) {
    match result {
        Ok(found) => reply.attr(NO_CACHE, &found),
        Err(error) => reply.error(error),
    }
}

// rustfmt would give each parameter a line, and the many unused ones would hide the few that matter.
#[rustfmt::skip]
impl Filesystem for Mount {
    fn lookup(&self, _: &Request, folder: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let find = |state: &mut DiskState| state.tree.find(folder, name).and_then(|id| state.attributes(id));
        answer_entry(reply, self.serve(DiskCall::Read, find));
    }

    fn getattr(&self, _: &Request, id: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        answer_attributes(reply, self.serve(DiskCall::Read, |state| state.attributes(id)));
    }

    fn setattr(
        &self, _: &Request, id: INodeNo, _: Option<u32>, _: Option<u32>, _: Option<u32>, size: Option<u64>,
        _: Option<TimeOrNow>, modified: Option<TimeOrNow>, _: Option<SystemTime>, _: Option<FileHandle>,
        _: Option<SystemTime>, _: Option<SystemTime>, _: Option<SystemTime>, _: Option<BsdFileFlags>, _: bool,
        reply: ReplyAttr,
    ) {
        answer_attributes(reply, self.serve(DiskCall::Write, |state| {
            if let Some(size) = size {
                state.resize(id, size as usize)?;
            }
            if let Some(TimeOrNow::SpecificTime(time)) = modified {
                state.tree.inode(id)?.modified = time;
            }
            state.attributes(id)
        }));
    }

    fn mknod(&self, _: &Request, folder: INodeNo, name: &OsStr, _: u32, _: u32, _: u32, _: Owner, reply: ReplyEntry) {
        answer_entry(reply, self.make(folder, name, FileType::Socket));
    }

    fn mkdir(&self, _: &Request, folder: INodeNo, name: &OsStr, _: u32, _: u32, _: Owner, reply: ReplyEntry) {
        answer_entry(reply, self.make(folder, name, FileType::Directory));
    }

    fn create(
        &self, _: &Request, folder: INodeNo, name: &OsStr, _: u32, _: u32, _: i32, _: bool, _: Owner,
        reply: ReplyCreate,
    ) {
        match self.make(folder, name, FileType::RegularFile) {
            Ok(made) => reply.created(NO_CACHE, &made, Generation(0), FileHandle(0), FopenFlags::empty()),
            Err(error) => reply.error(error),
        }
    }

    fn link(&self, _: &Request, id: INodeNo, folder: INodeNo, name: &OsStr, reply: ReplyEntry) {
        answer_entry(reply, self.serve(DiskCall::Make, |state| {
            state.tree.link(id, folder, name)?;
            state.attributes(id)
        }));
    }

    fn unlink(&self, _: &Request, folder: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        answer(reply, self.remove(folder, name));
    }

    fn rmdir(&self, _: &Request, folder: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        answer(reply, self.remove(folder, name));
    }

    fn rename(
        &self, _: &Request, folder: INodeNo, name: &OsStr, new_folder: INodeNo, new_name: &OsStr, _: RenameFlags,
        _: Option<Owner>, reply: ReplyEmpty,
    ) {
        answer(reply, self.serve(DiskCall::Rename, |state| state.tree.rename(folder, name, new_folder, new_name)));
    }

    fn read(
        &self, _: &Request, id: INodeNo, _: FileHandle, at: u64, len: u32, _: OpenFlags, _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let result = self.serve(DiskCall::Read, |state| {
            let file = &state.tree.inode(id)?.file;
            Ok(file.read(at as usize, len as usize).to_vec())
        });
        match result {
            Ok(bytes) => reply.data(&bytes),
            Err(error) => reply.error(error),
        }
    }

    fn write(
        &self, _: &Request, id: INodeNo, _: FileHandle, at: u64, bytes: &[u8], _: WriteFlags, _: OpenFlags,
        _: Option<LockOwner>, reply: ReplyWrite,
    ) {
        match self.serve(DiskCall::Write, |state| state.write(id, at as usize, bytes)) {
            Ok(len) => reply.written(len as u32),
            Err(error) => reply.error(error),
        }
    }

    fn fallocate(&self, _: &Request, id: INodeNo, _: FileHandle, at: u64, len: u64, mode: i32, reply: ReplyEmpty) {
        let at = at as usize;
        let len = len as usize;
        answer(reply, self.serve(DiskCall::Write, |state| {
            if FallocateFlags::from_bits_retain(mode).contains(FallocateFlags::FALLOC_FL_PUNCH_HOLE) {
                return state.punch_hole(id, at, len);
            }
            let old_len = state.tree.inode(id)?.file.len();
            state.resize(id, old_len.max(at + len))
        }));
    }

    fn fsync(&self, _: &Request, id: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        answer(reply, self.sync(DiskCall::Sync, id));
    }

    fn fsyncdir(&self, _: &Request, id: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        answer(reply, self.sync(DiskCall::SyncFolder, id));
    }

    /// Lists a folder in the order of its inodes' numbers. So a listing that takes several calls resumes in the right
    /// place, even if names are added or removed between the calls.
    fn readdir(&self, _: &Request, folder: INodeNo, _: FileHandle, after: u64, mut reply: ReplyDirectory) {
        let listed = self.serve(DiskCall::Read, |state| {
            let mut names: Vec<_> = state.tree.inode(folder)?.names.clone().into_iter().collect();
            names.sort_by_key(|(_, id)| id.0);
            for (name, id) in names.into_iter().filter(|(_, id)| id.0 > after) {
                let is_full = reply.add(id, id.0, state.tree.inode(id)?.kind, name);
                if is_full {
                    break;
                }
            }
            Ok(())
        });
        match listed {
            Ok(()) => reply.ok(),
            Err(error) => reply.error(error),
        }
    }
}
