//! Looks up and changes the catalog's groups.

use std::sync::Arc;

use weirgate_log::StreamId;

use super::content::Content;
use super::definitions::{GroupDef, GroupKey};
use super::edit::{EditError, EditResult};
use super::{Catalog, CommitKind, stored};

/// This is a change of one group. `None` stands for no group, so a change can also make or delete a group.
pub struct GroupChange<'a> {
    pub key: &'a GroupKey,
    /// The change is refused unless the catalog still has this definition.
    pub old: Option<&'a GroupDef>,
    pub new: Option<&'a GroupDef>,
}

impl Catalog {
    /// Makes all these changes in one commit. If any of the groups has changed meanwhile, it makes none of them, and
    /// fails with [`EditError::Conflict`].
    pub async fn put_groups(&self, changes: &[GroupChange<'_>]) -> EditResult<()> {
        let make_payload = |content: &Content| -> EditResult<Option<Vec<u8>>> {
            for change in changes {
                let present = content.groups.get(change.key).map(Arc::as_ref);
                if present != change.old {
                    return Err(EditError::Conflict);
                }
            }
            Ok(Some(stored::change_of_groups(changes.iter().map(|change| (change.key, change.new)))))
        };
        self.commit(CommitKind::Change, make_payload).await?;
        Ok(())
    }

    pub fn group(&self, key: &GroupKey) -> Option<Arc<GroupDef>> {
        self.content.read().groups.get(key).cloned()
    }

    pub fn group_count(&self) -> usize {
        self.content.read().groups.len()
    }

    /// Lists a stream's groups in order of name.
    pub fn groups_of(&self, stream_id: StreamId) -> Vec<GroupKey> {
        let content = self.content.read();
        let lowest_key = GroupKey { stream_id, name: "".into() };
        let keys = content.groups.range(lowest_key..).map(|(key, _)| key);
        keys.take_while(|key| key.stream_id == stream_id).cloned().collect()
    }

    /// Lists the groups that write their dead letters to `stream`, or did so earlier.
    pub fn groups_with_letters_in(&self, stream: &str) -> Vec<(GroupKey, Arc<GroupDef>)> {
        self.groups_where(|_, def| def.dead_letter_streams.iter().any(|name| name == stream))
    }

    /// Lists the groups for which `is_wanted` returns true. The catalog is locked while `is_wanted` runs.
    pub fn groups_where(&self, is_wanted: impl Fn(&GroupKey, &GroupDef) -> bool) -> Vec<(GroupKey, Arc<GroupDef>)> {
        let content = self.content.read();
        content
            .groups
            .iter()
            .filter(|(key, def)| is_wanted(key, def))
            .map(|(key, def)| (key.clone(), def.clone()))
            .collect()
    }
}
