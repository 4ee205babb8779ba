//! Makes, changes and deletes groups. The catalog is written first. Shards then follow it, at once or at their next
//! claim.

use std::sync::Arc;

use weirgate_api::{
    CreateGroupRequest, DeleteGroupResponse, Error, Group, GroupName, GroupSettings, Order, Reason, UpdateGroupRequest,
    limits,
};
use weirgate_journal::FeatureLevel;
use weirgate_log::{Freshness, StreamInfo};
use weirgate_wording::Named;

use super::found::{FoundGroup, find_orphan};
use super::requests::{Admit, FlushMirror};
use super::{Groups, settings};
use crate::access::{Caller, Operation};
use crate::catalog::{EditError, EditResult, GroupChange, GroupDef, GroupKey, run_edit};
use crate::decoding::choose_key_comparison;
use crate::error::{Result, from_log};
use crate::node_log::position::{self, ResolvedPosition};
use crate::shard::each;

const MAX_GROUPS: usize = 100_000;

/// Returns a new group, with the settings of `def`, that starts at these positions.
fn starting_at(positions: &[ResolvedPosition], def: GroupDef) -> GroupDef {
    GroupDef {
        stored_id: fastrand::u64(1..),
        starts: positions.iter().map(|position| position.offset).collect(),
        ..def
    }
}

impl Groups {
    pub async fn create(self: &Arc<Self>, caller: &Caller, request: CreateGroupRequest) -> Result<Group> {
        caller.authorize(Operation::CreateGroup, &request)?;
        let caller = caller.clone();
        run_edit("create a group", self, |groups| groups.try_create(caller, request)).await
    }

    async fn try_create(self: Arc<Self>, caller: Caller, request: CreateGroupRequest) -> EditResult<Group> {
        let CreateGroupRequest { stream, group: name, settings, from, or_update } = request;
        let given = settings.unwrap_or_default();
        let editing = self.catalog.editing.lock().await;
        let created = match self.find(&stream, &name).await {
            Ok(found) if or_update => {
                self.update_for_reader(&caller, &found, given).await?;
                false
            }
            Ok(_) => {
                let message =
                    format!("stream {stream} already has a group named {name}; change it with `weirgate group set`");
                return Err(Error::new(Reason::GroupExists, message).into());
            }
            Err(error) if error.reason() == Reason::NoSuchGroup => {
                // A topic that other programs use may have a long history, and neither end of it is a safe guess.
                if or_update && from.is_empty() && self.log.capabilities.has_other_clients {
                    let message = format!(
                        "group {name} is new, so say where in {stream} it starts: --from start, --from end, or --from kafka-group:NAME"
                    );
                    return Err(Error::invalid(message).into());
                }
                self.add(&stream, &name, given, &from).await?;
                true
            }
            Err(error) => return Err(error.into()),
        };
        drop(editing);
        Ok(Group { created, ..self.summary(&stream, &name, Freshness::Exact).await? })
    }

    /// Applies the settings that a reader starts with to a group that exists. A reader may change less than an admin.
    async fn update_for_reader(&self, caller: &Caller, found: &FoundGroup, given: GroupSettings) -> EditResult<()> {
        let name = &found.key.name;
        let order = found.def.resolved_settings().order;
        if given.order() != Order::Unspecified && given.order() != order {
            let message = format!(
                "group {name} has the order {}; change that with `weirgate group set {} {name} --order {}`",
                order.name(),
                found.stream.name,
                given.order().name()
            );
            return Err(Error::new(Reason::OrderDiffers, message).into());
        }
        if let Some(change) = settings::change_that_can_lose_records(&found.def, &given, name) {
            caller.check_may_risk_records(change)?;
        }
        self.change(found, given, None).await
    }

    /// Makes a new group that starts at the position `from`.
    async fn add(&self, stream: &str, name: &str, given: GroupSettings, from: &str) -> EditResult<()> {
        limits::check_group_name(name)?;
        if self.catalog.group_count() >= MAX_GROUPS {
            let message = format!("there are already {MAX_GROUPS} groups; delete some");
            return Err(Error::new(Reason::LimitReached, message).into());
        }
        let stream = self.log.fresh_stream(stream).await?;
        position::check_start(&stream, from, "group")?;
        let mut positions = self.log.resolve(&stream, None, from).await?;
        let mut def = starting_at(&positions, GroupDef { stream: stream.name.to_string(), ..GroupDef::default() });
        settings::apply(&mut def, given, name, self.mirror.is_on())?;
        self.check_kafka_group(&stream, name, &def, from).await?;
        if self.catalog.level() >= FeatureLevel::SECOND {
            def.set_key_comparison(choose_key_comparison(&self.log, &stream, &positions).await?);
        }
        let key = GroupKey { stream_id: stream.id, name: name.into() };
        self.put(&[GroupChange { key: &key, old: None, new: Some(&def) }]).await?;

        // A truncation may have passed an exact offset before the group was there to stop it.
        let Some(exact) = positions.pop().filter(|position| position.is_exact) else { return Ok(()) };
        if let Err(error) = self.router.call_one(&stream, exact.partition, Admit, exact).await {
            if error.reason() == Reason::OffsetOutOfRange {
                self.remove(&key, &def).await?;
            }
            return Err(error.into());
        }
        Ok(())
    }

    /// Checks a Kafka group that the user names as a mirror. The mirror overwrites its offsets, so any that it has must
    /// be where this group began.
    async fn check_kafka_group(&self, stream: &StreamInfo, name: &str, def: &GroupDef, from: &str) -> Result<()> {
        let Some(kafka) = self.log.engine.shared() else { return Ok(()) };
        let Some(kafka_group) = &def.settings.kafka_group else { return Ok(()) };
        if let Some((key, _)) = self.mirror.group_mirrored_to(stream.id, kafka_group) {
            if *key.name == *name {
                return Ok(());
            }
            let message = format!("group {} is mirrored to Kafka group {kafka_group} already; name another", key.name);
            return Err(Error::invalid(message));
        }
        if from.strip_prefix("kafka-group:") == Some(kafka_group) {
            return Ok(());
        }
        let committed = kafka.offsets_of(kafka_group, stream).await.map_err(from_log)?;
        if committed.iter().all(|(index, offset)| def.starts.get(*index as usize) == Some(offset)) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "Kafka group {kafka_group} has offsets of its own in topic {}, which a mirror would overwrite; \
             start from them with --from kafka-group:{kafka_group}, or name another with --kafka-group",
            stream.name
        )))
    }

    /// Starts a group of a deleted stream anew, with its settings, in the stream that has taken the name.
    pub(super) async fn adopt(
        &self,
        stream: &StreamInfo,
        name: &str,
        positions: &[ResolvedPosition],
    ) -> EditResult<()> {
        let (old_key, old) = find_orphan(&self.catalog, &self.log, &stream.name, name).ok_or(EditError::Conflict)?;
        let new_key = GroupKey { stream_id: stream.id, name: name.into() };
        let new = starting_at(positions, GroupDef::clone(&old));
        let delete_old = GroupChange { key: &old_key, old: Some(&old), new: None };
        let add_new = GroupChange { key: &new_key, old: None, new: Some(&new) };
        self.put(&[delete_old, add_new]).await
    }

    pub async fn update(self: &Arc<Self>, caller: &Caller, request: UpdateGroupRequest) -> Result<Group> {
        caller.authorize(Operation::UpdateGroup, &request)?;
        let name = GroupName { stream: request.stream, group: request.group };
        let given = request.settings.unwrap_or_default();
        run_edit("update a group", self, |groups| groups.try_update(name, given, None)).await
    }

    pub async fn pause(self: &Arc<Self>, caller: &Caller, name: GroupName) -> Result<Group> {
        caller.authorize(Operation::PauseGroup, &name)?;
        run_edit("pause a group", self, |groups| groups.try_update(name, GroupSettings::default(), Some(true))).await
    }

    pub async fn resume(self: &Arc<Self>, caller: &Caller, name: GroupName) -> Result<Group> {
        caller.authorize(Operation::ResumeGroup, &name)?;
        run_edit("resume a group", self, |groups| groups.try_update(name, GroupSettings::default(), Some(false))).await
    }

    async fn try_update(
        self: Arc<Self>,
        name: GroupName,
        given: GroupSettings,
        paused: Option<bool>,
    ) -> EditResult<Group> {
        let found = self.find(&name.stream, &name.group).await?;
        self.change(&found, given, paused).await?;
        if paused == Some(true) {
            self.wait_for_pause(&found).await?;
        }
        Ok(self.summary(&name.stream, &name.group, Freshness::Flowing).await?)
    }

    /// Merges the `given` settings into a group, and pauses or resumes it unless `paused` is `None`.
    async fn change(&self, found: &FoundGroup, given: GroupSettings, paused: Option<bool>) -> EditResult<()> {
        let mut def = GroupDef { paused: paused.unwrap_or(found.def.paused), ..GroupDef::clone(&found.def) };
        settings::apply(&mut def, given, &found.key.name, self.mirror.is_on())?;
        if def.settings.kafka_group != found.def.settings.kafka_group {
            self.check_kafka_group(&found.stream, &found.key.name, &def, "").await?;
        }
        if def != *found.def {
            return self.put(&[GroupChange { key: &found.key, old: Some(&found.def), new: Some(&def) }]).await;
        }
        // There seems to be nothing to change, but this node may not have read another's change yet.
        self.catalog.sync().await?;
        if self.catalog.group(&found.key).as_deref() == Some(&def) { Ok(()) } else { Err(EditError::Conflict) }
    }

    pub async fn delete(self: &Arc<Self>, caller: &Caller, name: GroupName) -> Result<DeleteGroupResponse> {
        caller.authorize(Operation::DeleteGroup, &name)?;
        run_edit("delete a group", self, |groups| groups.try_delete(name)).await?;
        Ok(DeleteGroupResponse {})
    }

    async fn try_delete(self: Arc<Self>, name: GroupName) -> EditResult<()> {
        match self.find(&name.stream, &name.group).await {
            Ok(FoundGroup { key, def, stream }) => {
                // A Kafka group that the user named is kept, and a consumer may go on from it. So it gets the last
                // floors.
                if def.settings.kafka_group.is_some() {
                    self.router.call(&stream, FlushMirror, each(0..stream.layout.partitions)).await?;
                }
                self.remove(&key, &def).await
            }
            Err(error) if matches!(error.reason(), Reason::NoSuchStream | Reason::StreamReplaced) => {
                let (key, def) = find_orphan(&self.catalog, &self.log, &name.stream, &name.group).ok_or(error)?;
                self.remove(&key, &def).await
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Deletes the groups of every stream that has had this name.
    pub async fn remove_all_of(&self, stream: &str) -> EditResult<()> {
        for (key, def) in self.catalog.groups_where(|_, def| def.stream == stream) {
            self.remove(&key, &def).await?;
        }
        Ok(())
    }

    async fn remove(&self, key: &GroupKey, def: &GroupDef) -> EditResult<()> {
        self.put(&[GroupChange { key, old: Some(def), new: None }]).await?;
        self.mirror.delete_kafka_group(key, def).await;
        Ok(())
    }

    async fn put(&self, changes: &[GroupChange<'_>]) -> EditResult<()> {
        self.catalog.put_groups(changes).await?;
        self.cluster.announce_catalog_change().await;
        Ok(())
    }
}
