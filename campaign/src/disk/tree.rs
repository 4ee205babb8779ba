//! Files and folders in memory. A name is durable only once its own folder is synced.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::time::SystemTime;

use fastrand::Rng;
use fuser::{Errno, FileType, INodeNo};

use super::file::File;

type Names = BTreeMap<OsString, INodeNo>;
/// Names that come or go together.
type Change = Vec<(OsString, Option<INodeNo>)>;

pub struct Node {
    pub kind: FileType,
    pub modified: SystemTime,
    pub file: File,
    pub names: Names,
    durable_names: Names,
    unsynced: Vec<Change>,
}

fn apply(change: &Change, names: &mut Names) {
    for (name, node) in change {
        match node {
            Some(node) => names.insert(name.clone(), *node),
            None => names.remove(name),
        };
    }
}

impl Node {
    fn new(kind: FileType) -> Self {
        let (names, durable_names, unsynced) = Default::default();
        Self { kind, modified: SystemTime::now(), file: File::default(), names, durable_names, unsynced }
    }

    fn change(&mut self, change: Change) {
        apply(&change, &mut self.names);
        self.unsynced.push(change);
    }

    pub fn sync(&mut self) {
        self.file.sync();
        self.unsynced.drain(..).for_each(|change| apply(&change, &mut self.durable_names));
    }

    fn lose_power(&mut self, random: &mut Rng) {
        self.file.lose_power(random);
        self.unsynced.retain(|_| random.bool());
        self.sync();
        self.names.clone_from(&self.durable_names);
    }
}

pub struct Tree {
    nodes: HashMap<INodeNo, Node>,
    last: u64,
}

impl Default for Tree {
    fn default() -> Self {
        Self { nodes: [(INodeNo::ROOT, Node::new(FileType::Directory))].into(), last: INodeNo::ROOT.0 }
    }
}

impl Tree {
    pub fn node(&mut self, id: INodeNo) -> Result<&mut Node, Errno> {
        self.nodes.get_mut(&id).ok_or(Errno::ENOENT)
    }

    pub fn find(&mut self, folder: INodeNo, name: &OsStr) -> Result<INodeNo, Errno> {
        self.node(folder)?.names.get(name).copied().ok_or(Errno::ENOENT)
    }

    /// Whether it, or a folder above it, has a name that starts with `start`.
    pub fn is_under(&self, id: INodeNo, start: &str) -> bool {
        let mut names = self.nodes.iter().flat_map(|(folder, node)| node.names.iter().map(move |name| (folder, name)));
        names.find(|(_, (_, named))| **named == id).is_some_and(|(folder, (name, _))| {
            name.to_string_lossy().starts_with(start) || self.is_under(*folder, start)
        })
    }

    pub fn make(&mut self, folder: INodeNo, name: &OsStr, kind: FileType) -> Result<INodeNo, Errno> {
        self.last += 1;
        let id = INodeNo(self.last);
        self.node(folder)?.change(vec![(name.into(), Some(id))]);
        self.nodes.insert(id, Node::new(kind));
        Ok(id)
    }

    pub fn link(&mut self, id: INodeNo, folder: INodeNo, name: &OsStr) -> Result<(), Errno> {
        self.node(folder).map(|folder| folder.change(vec![(name.into(), Some(id))]))
    }

    /// Gives the length of what had the name.
    pub fn remove(&mut self, folder: INodeNo, name: &OsStr) -> Result<usize, Errno> {
        let id = self.find(folder, name)?;
        if !self.node(id)?.names.is_empty() {
            return Err(Errno::ENOTEMPTY);
        }
        self.node(folder)?.change(vec![(name.into(), None)]);
        Ok(self.node(id)?.file.len())
    }

    pub fn rename(&mut self, from: (INodeNo, &OsStr), to: (INodeNo, &OsStr)) -> Result<(), Errno> {
        let id = self.find(from.0, from.1)?;
        let mut change = vec![(from.1.into(), None), (to.1.into(), Some(id))];
        if from.0 != to.0 {
            self.node(to.0)?.change(change.split_off(1));
        }
        self.node(from.0).map(|folder| folder.change(change))
    }

    /// Each change that was not synced is kept or lost by itself. What then has no name is gone.
    pub fn lose_power(&mut self, random: &mut Rng) {
        let (mut before, mut reached) = (std::mem::take(&mut self.nodes), vec![INodeNo::ROOT]);
        while let Some(id) = reached.pop() {
            if let Some(mut node) = before.remove(&id) {
                node.lose_power(random);
                reached.extend(node.names.values());
                self.nodes.insert(id, node);
            }
        }
    }
}

#[test]
fn a_name_is_safe_only_once_its_folder_is_synced() {
    let outcome = |seed, syncs_folder: bool| {
        let (mut tree, root) = (Tree::default(), INodeNo::ROOT);
        let file = tree.make(root, "draft".as_ref(), FileType::RegularFile).unwrap();
        tree.node(file).unwrap().sync();
        tree.rename((root, "draft".as_ref()), (root, "final".as_ref())).unwrap();
        tree.make(root, "later".as_ref(), FileType::RegularFile).unwrap();
        if syncs_folder {
            tree.node(root).unwrap().sync();
        }
        tree.lose_power(&mut Rng::with_seed(seed));
        tree.node(root).unwrap().names.keys().map(|name| name.to_str().unwrap()).collect::<Vec<_>>().join(" ")
    };
    let outcomes = |syncs| (0..100).map(|seed| outcome(seed, syncs)).collect::<std::collections::BTreeSet<_>>();
    assert_eq!(outcomes(false), ["", "draft", "final", "later", "draft later", "final later"].map(String::from).into());
    assert_eq!(outcomes(true), ["final later".into()].into());
}
