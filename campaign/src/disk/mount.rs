//! The calls of FUSE, on a [`Shared`] disk.

use std::ffi::OsStr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fuser::{
    BsdFileFlags, Errno, FallocateFlags, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo,
    LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory, ReplyEmpty,
    ReplyEntry, ReplyWrite, Request, TimeOrNow, WriteFlags,
};

use super::{Call, Shared, State};

/// The kernel keeps no name or size, so it shows none that a loss of power took.
const NO_CACHE: &Duration = &Duration::ZERO;

type Result<T> = std::result::Result<T, Errno>;

pub struct Mount(pub Arc<Shared>);

impl Mount {
    fn with<T>(&self, call: Call, act: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        act(&mut *self.0.admit(call)?)
    }

    fn make(&self, folder: INodeNo, name: &OsStr, kind: FileType) -> Result<FileAttr> {
        self.with(Call::Make, |state| state.tree.make(folder, name, kind).and_then(|id| state.describe(id)))
    }

    fn remove(&self, folder: INodeNo, name: &OsStr) -> Result<()> {
        self.with(Call::Remove, |state| state.tree.remove(folder, name).map(|bytes| state.give_room(bytes)))
    }

    fn sync(&self, call: Call, id: INodeNo) -> Result<()> {
        self.0.wait_to_sync(id);
        self.with(call, |State { tree, troubles, random, .. }| {
            if troubles.fails_syncs && random.bool() {
                tree.node(id)?.file.fail_to_sync(random);
                return Err(Errno::EIO);
            }
            tree.node(id).map(|node| node.sync())
        })
    }
}

impl State {
    fn describe(&mut self, ino: INodeNo) -> Result<FileAttr> {
        let node = self.tree.node(ino)?;
        let (size, kind, time) = (node.file.len() as u64, node.kind, node.modified);
        let (atime, mtime, ctime, crtime, blocks) = (time, time, time, time, size.div_ceil(512));
        let (perm, nlink, uid, gid, rdev, blksize, flags) = (0o755, 1, 0, 0, 0, 4096, 0);
        Ok(FileAttr {
            ino,
            size,
            blocks,
            atime,
            mtime,
            ctime,
            crtime,
            kind,
            perm,
            nlink,
            uid,
            gid,
            rdev,
            blksize,
            flags,
        })
    }

    /// Writes what there is room for. Where writes fail, some are cut short first.
    fn write(&mut self, id: INodeNo, at: usize, bytes: &[u8]) -> Result<usize> {
        let wanted = if self.troubles.fails_writes { self.random.usize(1..=bytes.len()) } else { bytes.len() };
        let growth = (at + wanted).saturating_sub(self.tree.node(id)?.file.len());
        let len = wanted.saturating_sub(growth - self.take_room(growth));
        if len == 0 {
            return Err(Errno::ENOSPC);
        }
        let node = self.tree.node(id)?;
        node.file.write(at, &bytes[..len]);
        node.modified = SystemTime::now();
        Ok(len)
    }

    /// A file that cannot grow so far keeps the room that there was.
    fn resize(&mut self, id: INodeNo, len: usize) -> Result<()> {
        let old = self.tree.node(id)?.file.len();
        self.give_room(old.saturating_sub(len));
        let new = old.min(len) + self.take_room(len.saturating_sub(old));
        self.tree.node(id)?.file.resize(new);
        if new == len { Ok(()) } else { Err(Errno::ENOSPC) }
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

// One parameter a line would hide the few that matter.
#[rustfmt::skip]
impl Filesystem for Mount {
    fn lookup(&self, _: &Request, folder: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let find = |state: &mut State| state.tree.find(folder, name).and_then(|id| state.describe(id));
        answer_entry(reply, self.with(Call::Read, find));
    }

    fn getattr(&self, _: &Request, id: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        answer_attributes(reply, self.with(Call::Read, |state| state.describe(id)));
    }

    fn setattr(
        &self, _: &Request, id: INodeNo, _: Option<u32>, _: Option<u32>, _: Option<u32>, size: Option<u64>,
        _: Option<TimeOrNow>, modified: Option<TimeOrNow>, _: Option<SystemTime>, _: Option<FileHandle>,
        _: Option<SystemTime>, _: Option<SystemTime>, _: Option<SystemTime>, _: Option<BsdFileFlags>, _: bool,
        reply: ReplyAttr,
    ) {
        answer_attributes(reply, self.with(Call::Write, |state| {
            size.map_or(Ok(()), |size| state.resize(id, size as usize))?;
            if let Some(TimeOrNow::SpecificTime(time)) = modified {
                state.tree.node(id)?.modified = time;
            }
            state.describe(id)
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
        let link = |state: &mut State| state.tree.link(id, folder, name).and_then(|()| state.describe(id));
        answer_entry(reply, self.with(Call::Make, link));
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
        answer(reply, self.with(Call::Rename, |state| state.tree.rename((folder, name), (new_folder, new_name))));
    }

    fn read(
        &self, _: &Request, id: INodeNo, _: FileHandle, at: u64, len: u32, _: OpenFlags, _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        match self.with(Call::Read, |state| Ok(state.tree.node(id)?.file.read(at as usize, len as usize).to_vec())) {
            Ok(bytes) => reply.data(&bytes),
            Err(error) => reply.error(error),
        }
    }

    fn write(
        &self, _: &Request, id: INodeNo, _: FileHandle, at: u64, bytes: &[u8], _: WriteFlags, _: OpenFlags,
        _: Option<LockOwner>, reply: ReplyWrite,
    ) {
        match self.with(Call::Write, |state| state.write(id, at as usize, bytes)) {
            Ok(len) => reply.written(len as u32),
            Err(error) => reply.error(error),
        }
    }

    fn fallocate(&self, _: &Request, id: INodeNo, _: FileHandle, at: u64, len: u64, mode: i32, reply: ReplyEmpty) {
        let (at, len) = (at as usize, len as usize);
        answer(reply, self.with(Call::Write, |state| {
            let file = &mut state.tree.node(id)?.file;
            let end = file.len().max(at + len);
            if FallocateFlags::from_bits_retain(mode).contains(FallocateFlags::FALLOC_FL_PUNCH_HOLE) {
                file.write(at.min(file.len()), &vec![0; file.read(at, len).len()]);
                return Ok(());
            }
            state.resize(id, end)
        }));
    }

    fn fsync(&self, _: &Request, id: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        answer(reply, self.sync(Call::Sync, id));
    }

    fn fsyncdir(&self, _: &Request, id: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        answer(reply, self.sync(Call::SyncFolder, id));
    }

    /// In the order of their ids, so that a listing goes on in the right place though names come and go.
    fn readdir(&self, _: &Request, folder: INodeNo, _: FileHandle, after: u64, mut reply: ReplyDirectory) {
        let listed = self.with(Call::Read, |state| {
            let mut names: Vec<_> = state.tree.node(folder)?.names.clone().into_iter().collect();
            names.sort_by_key(|(_, id)| id.0);
            for (name, id) in names.into_iter().filter(|(_, id)| id.0 > after) {
                if reply.add(id, id.0, state.tree.node(id)?.kind, name) {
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
