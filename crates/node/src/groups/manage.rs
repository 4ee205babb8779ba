//! Makes, changes and deletes groups. The catalog is written first; shards then follow it, at once or at their next claim.

use std::sync::Arc;

use weirgate_api::{CreateGroupRequest, Error, Group, GroupName, GroupSettings, Order, Reason, limits};
use weirgate_log::{Freshness, StreamInfo};
use weirgate_wording::Named;

use super::questions::FlushMirror;
use super::{Found, settings};
use crate::access::Caller;
use crate::catalog::{GroupDef, GroupKey};
use crate::cluster::each;
use crate::retention::questions::Admit;
use crate::streams::position::Place;
use crate::{Core, Result, from_log};

const MAX_GROUPS: usize = 100_000;

impl Core {
    pub(super) async fn create_group(self: Arc<Self>, request: CreateGroupRequest, caller: Caller) -> Result<Group> {
        let CreateGroupRequest { stream: stream_name, group: name, settings, from, or_update } = request;
        let given = settings.unwrap_or_default();
        let editing = self.catalog.editing.lock().await;
        let created = match self.find_group(&stream_name, &name).await {
            Ok(_) if !or_update => {
                let message = format!(
                    "stream {stream_name} already has a group named {name}; change it with `weirgate group set`"
                );
                return Err(Error::new(Reason::GroupExists, message));
            }
            Ok(found) if given.order() != Order::Unspecified && given.order() != found.def.resolved().order => {
                let (order, wanted) = (found.def.resolved().order.name(), given.order().name());
                let message = format!(
                    "group {name} has the order {order}; change that with `weirgate group set {stream_name} {name} --order {wanted}`"
                );
                return Err(Error::new(Reason::OrderDiffers, message));
            }
            Ok(found) => {
                if let Some(change) = settings::change_that_can_lose_records(&found.def, &given, &name) {
                    caller.check_may_risk_records(change)?;
                }
                self.change_group(&found, given, None).await?;
                false
            }
            Err(error) if error.reason() == Reason::NoSuchGroup && or_update && from.is_empty() && self.is_shared() => {
                let message = format!(
                    "group {name} is new, so say where in {stream_name} it starts: --from start, --from end, or --from kafka-group:NAME"
                );
                return Err(Error::invalid(message));
            }
            Err(error) if error.reason() == Reason::NoSuchGroup => {
                self.add_group(&stream_name, &name, given, &from).await.map(|()| true)?
            }
            Err(error) => return Err(error),
        };
        drop(editing);
        Ok(Group { created, ..self.group_status(&stream_name, &name, 0, Freshness::Exact).await? })
    }

    async fn add_group(&self, stream: &str, name: &str, given: GroupSettings, from: &str) -> Result<()> {
        limits::check_group_name(name)?;
        if self.catalog.group_count() >= MAX_GROUPS {
            return Err(Error::new(
                Reason::LimitReached,
                format!("there are already {MAX_GROUPS} groups; delete some"),
            ));
        }
        let stream = self.fresh_stream(stream).await?;
        crate::streams::position::check_first(&stream, from, "group")?;
        let mut places = self.resolve(&stream, None, from).await?;
        let mut def = begun_at(&places, GroupDef { stream: stream.name.to_string(), ..GroupDef::default() });
        settings::apply(&mut def, given, name, self.is_shared())?;
        self.check_mirror(&stream, name, &def, from).await?;
        let key = GroupKey { stream_id: stream.id, name: name.into() };
        self.put_groups(&[(&key, None, Some(&def))]).await?;
        // A truncation may have passed the offset before the group was there to stop it.
        let Some(place) = places.pop().filter(|place| place.is_exact) else { return Ok(()) };
        match self.ask_one(&stream, place.partition, Admit, place).await {
            Err(error) if error.reason() == Reason::OffsetOutOfRange => {
                self.remove_group(&key, &def).await.and(Err(error))
            }
            admitted => admitted.map(drop),
        }
    }

    /// A mirror overwrites a Kafka group's offsets. So one that has some must be where this group began.
    async fn check_mirror(&self, stream: &StreamInfo, name: &str, def: &GroupDef, from: &str) -> Result<()> {
        let (Some(shared), Some(mirror)) = (self.log().shared(), &def.settings.kafka_group) else { return Ok(()) };
        let has_it = |key: &GroupKey, other: &GroupDef| {
            key.stream_id == stream.id && other.kafka_group(&self.resources.cluster, &key.name) == *mirror
        };
        match self.catalog.groups_where(has_it).pop() {
            Some((key, _)) if *key.name == *name => return Ok(()),
            Some((key, _)) => {
                return Err(Error::invalid(format!(
                    "group {} is mirrored to Kafka group {mirror} already; name another",
                    key.name
                )));
            }
            None if from.strip_prefix("kafka-group:") == Some(mirror) => return Ok(()),
            None => {}
        }
        let there = shared.offsets_of(mirror, stream).await.map_err(from_log)?;
        if there.iter().all(|(index, offset)| def.starts.get(*index as usize) == Some(offset)) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "Kafka group {mirror} has offsets of its own in topic {}, which a mirror would overwrite; \
             start from them with --from kafka-group:{mirror}, or name another with --kafka-group",
            stream.name
        )))
    }

    /// Starts a group of a stream that was deleted anew, with its settings, in the one that has taken its name.
    pub(super) async fn adopt_group(&self, stream: &StreamInfo, name: &str, places: &[Place]) -> Result<()> {
        let Some((old_key, old)) = self.orphan(&stream.name, name) else { return Err(crate::catalog::conflict()) };
        let key = GroupKey { stream_id: stream.id, name: name.into() };
        self.put_groups(&[(&old_key, Some(&old), None), (&key, None, Some(&begun_at(places, GroupDef::clone(&old))))])
            .await
    }

    pub(super) async fn update_group(
        self: Arc<Self>,
        stream: String,
        name: String,
        given: GroupSettings,
        paused: Option<bool>,
    ) -> Result<Group> {
        let found = self.find_group(&stream, &name).await?;
        self.change_group(&found, given, paused).await?;
        if paused == Some(true) {
            self.wait_for_pause(&found).await?;
        }
        self.group_status(&stream, &name, 0, Freshness::Flowing).await
    }

    async fn change_group(&self, found: &Found, given: GroupSettings, paused: Option<bool>) -> Result<()> {
        let mut def = GroupDef { paused: paused.unwrap_or(found.def.paused), ..GroupDef::clone(&found.def) };
        settings::apply(&mut def, given, &found.key.name, self.is_shared())?;
        if def.settings.kafka_group != found.def.settings.kafka_group {
            self.check_mirror(&found.stream, &found.key.name, &def, "").await?;
        }
        if def != *found.def {
            return self.put_groups(&[(&found.key, Some(&found.def), Some(&def))]).await;
        }
        // It may only seem so already.
        self.catalog.sync().await?;
        if self.catalog.group(&found.key).as_deref() == Some(&def) { Ok(()) } else { Err(crate::catalog::conflict()) }
    }

    pub(super) async fn delete_group(self: Arc<Self>, name: GroupName) -> Result<()> {
        let (key, def) = match self.find_group(&name.stream, &name.group).await {
            Ok(Found { key, def, stream }) => {
                // A mirror that the user named is kept, and is the way back.
                let partitions = if def.settings.kafka_group.is_some() { stream.layout.partitions } else { 0 };
                self.ask(&stream, FlushMirror, each(0..partitions)).await.map(|_| (key, def))?
            }
            Err(error) if matches!(error.reason(), Reason::NoSuchStream | Reason::StreamReplaced) => {
                self.orphan(&name.stream, &name.group).ok_or(error)?
            }
            Err(error) => return Err(error),
        };
        self.remove_group(&key, &def).await
    }

    pub(crate) async fn remove_group(&self, key: &GroupKey, def: &GroupDef) -> Result<()> {
        self.put_groups(&[(key, Some(def), None)]).await?;
        // A mirror that the user named is theirs. This one would show a growing lag, and hold truncation back.
        if let Some(shared) = self.log().shared().filter(|_| def.settings.kafka_group.is_none()) {
            let (mirror, _no_write_under_way) =
                (def.kafka_group(&self.resources.cluster, &key.name), self.resources.mirror.writing.lock().await);
            if let Err(error) = shared.delete_group(&mirror).await {
                tracing::warn!("Kafka group {mirror} is left until its offsets expire: {error}");
            }
        }
        Ok(())
    }

    async fn put_groups(&self, groups: &[(&GroupKey, Option<&GroupDef>, Option<&GroupDef>)]) -> Result<()> {
        self.catalog.put(groups).await?;
        self.spread_catalog().await;
        Ok(())
    }
}

fn begun_at(places: &[Place], def: GroupDef) -> GroupDef {
    GroupDef { id: fastrand::u64(1..), starts: places.iter().map(|place| place.offset).collect(), ..def }
}
