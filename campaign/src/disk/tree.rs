//! The files and folders of a simulated disk. A name is durable only once the folder that holds it has been synced.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::time::SystemTime;

use fastrand::Rng;
use fuser::{Errno, FileType, INodeNo};

use super::file::File;

/// The entries of a folder.
type Names = BTreeMap<OsString, INodeNo>;

/// An edit to one name in a folder.
enum NameEdit {
    Add(OsString, INodeNo),
    Remove(OsString),
}

/// Edits to one folder that a loss of power keeps or loses together.
type AtomicChange = Vec<NameEdit>;

/// A file, a folder or a socket.
pub struct Inode {
    pub kind: FileType,
    pub modified: SystemTime,
    /// The contents of a file. They are empty for a folder.
    pub file: File,
    /// The entries of a folder, as programs see them. They are empty for a file.
    pub names: Names,
    /// The entries of a folder, as of its last sync.
    durable_names: Names,
    /// The changes to `names` since the last sync, oldest first.
    unsynced: Vec<AtomicChange>,
}

fn apply(change: &[NameEdit], names: &mut Names) {
    for edit in change {
        match edit {
            NameEdit::Add(name, id) => {
                names.insert(name.clone(), *id);
            }
            NameEdit::Remove(name) => {
                names.remove(name);
            }
        }
    }
}

impl Inode {
    fn new(kind: FileType) -> Self {
        Self {
            kind,
            modified: SystemTime::now(),
            file: File::default(),
            names: Names::new(),
            durable_names: Names::new(),
            unsynced: Vec::new(),
        }
    }

    /// Changes this folder's entries. Programs see the change at once, but it is not durable until the next sync.
    fn change(&mut self, change: AtomicChange) {
        apply(&change, &mut self.names);
        self.unsynced.push(change);
    }

    pub fn sync(&mut self) {
        self.file.sync();
        for change in self.unsynced.drain(..) {
            apply(&change, &mut self.durable_names);
        }
    }

    /// Keeps a random part of what was not synced, and loses the rest.
    fn lose_power(&mut self, random: &mut Rng) {
        self.file.lose_power(random);
        self.unsynced.retain(|_| random.bool());
        self.sync();
        self.names.clone_from(&self.durable_names);
    }
}

/// All the inodes of a disk.
pub struct Tree {
    inodes: HashMap<INodeNo, Inode>,
    /// The highest inode number that has been used. Numbers are never used again.
    last_number: u64,
}

impl Default for Tree {
    fn default() -> Self {
        Self { inodes: [(INodeNo::ROOT, Inode::new(FileType::Directory))].into(), last_number: INodeNo::ROOT.0 }
    }
}

impl Tree {
    pub fn inode(&mut self, id: INodeNo) -> Result<&mut Inode, Errno> {
        self.inodes.get_mut(&id).ok_or(Errno::ENOENT)
    }

    pub fn find(&mut self, folder: INodeNo, name: &OsStr) -> Result<INodeNo, Errno> {
        self.inode(folder)?.names.get(name).copied().ok_or(Errno::ENOENT)
    }

    /// Returns true if the inode, or a folder above it, has a name that starts with `prefix`.
    pub fn is_under(&self, id: INodeNo, prefix: &str) -> bool {
        let Some((folder, name)) = self.folder_and_name_of(id) else { return false };
        name.to_string_lossy().starts_with(prefix) || self.is_under(folder, prefix)
    }

    /// Returns a folder that holds the inode, and its name there. The root and removed inodes have neither.
    fn folder_and_name_of(&self, id: INodeNo) -> Option<(INodeNo, &OsStr)> {
        for (folder, inode) in &self.inodes {
            if let Some((name, _)) = inode.names.iter().find(|(_, named)| **named == id) {
                return Some((*folder, name.as_os_str()));
            }
        }
        None
    }

    /// Creates an empty inode with this name in `folder`, and returns its number.
    pub fn make(&mut self, folder: INodeNo, name: &OsStr, kind: FileType) -> Result<INodeNo, Errno> {
        self.last_number += 1;
        let id = INodeNo(self.last_number);
        self.link(id, folder, name)?;
        self.inodes.insert(id, Inode::new(kind));
        Ok(id)
    }

    /// Gives the inode `id` this name in `folder`.
    pub fn link(&mut self, id: INodeNo, folder: INodeNo, name: &OsStr) -> Result<(), Errno> {
        self.inode(folder)?.change(vec![NameEdit::Add(name.into(), id)]);
        Ok(())
    }

    /// Removes the name of a file or of an empty folder. Returns the length in bytes of what had that name.
    pub fn remove(&mut self, folder: INodeNo, name: &OsStr) -> Result<usize, Errno> {
        let id = self.find(folder, name)?;
        if !self.inode(id)?.names.is_empty() {
            return Err(Errno::ENOTEMPTY);
        }
        self.inode(folder)?.change(vec![NameEdit::Remove(name.into())]);
        Ok(self.inode(id)?.file.len())
    }

    /// Renames an inode. This is atomic within one folder. Between two, a loss of power may keep either half alone.
    pub fn rename(
        &mut self,
        old_folder: INodeNo,
        old_name: &OsStr,
        new_folder: INodeNo,
        new_name: &OsStr,
    ) -> Result<(), Errno> {
        let id = self.find(old_folder, old_name)?;
        let remove_old = NameEdit::Remove(old_name.into());
        let add_new = NameEdit::Add(new_name.into(), id);
        if old_folder == new_folder {
            self.inode(old_folder)?.change(vec![remove_old, add_new]);
        } else {
            self.inode(new_folder)?.change(vec![add_new]);
            self.inode(old_folder)?.change(vec![remove_old]);
        }
        Ok(())
    }

    /// Keeps or loses each unsynced change independently of the others. An inode that then has no name is gone.
    pub fn lose_power(&mut self, random: &mut Rng) {
        let mut unvisited = std::mem::take(&mut self.inodes);
        let mut reachable = vec![INodeNo::ROOT];
        while let Some(id) = reachable.pop() {
            if let Some(mut inode) = unvisited.remove(&id) {
                inode.lose_power(random);
                reachable.extend(inode.names.values());
                self.inodes.insert(id, inode);
            }
        }
    }
}

#[test]
fn a_name_is_safe_only_once_its_folder_is_synced() {
    let outcome = |seed, syncs_folder: bool| {
        let mut tree = Tree::default();
        let root = INodeNo::ROOT;
        let file = tree.make(root, "draft".as_ref(), FileType::RegularFile).unwrap();
        tree.inode(file).unwrap().sync();
        tree.rename(root, "draft".as_ref(), root, "final".as_ref()).unwrap();
        tree.make(root, "later".as_ref(), FileType::RegularFile).unwrap();
        if syncs_folder {
            tree.inode(root).unwrap().sync();
        }
        tree.lose_power(&mut Rng::with_seed(seed));
        tree.inode(root).unwrap().names.keys().map(|name| name.to_str().unwrap()).collect::<Vec<_>>().join(" ")
    };
    let outcomes = |syncs| (0..100).map(|seed| outcome(seed, syncs)).collect::<std::collections::BTreeSet<_>>();
    assert_eq!(outcomes(false), ["", "draft", "final", "later", "draft later", "final later"].map(String::from).into());
    assert_eq!(outcomes(true), ["final later".into()].into());
}
