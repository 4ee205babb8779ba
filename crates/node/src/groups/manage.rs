//! Makes, changes and deletes groups. The catalog is written first; shards then follow it, at once or at their next claim.

use std::sync::Arc;

use weirgate_api::text::Named;
use weirgate_api::{CreateGroupRequest, Error, Group, GroupName, GroupSettings, Order, Reason, limits};
use weirgate_log::StreamInfo;

use super::{Found, settings};
use crate::catalog::{Editor, GroupDef, GroupKey};
use crate::streams::position;
use crate::{Core, Result};

const MAX_GROUPS: usize = 100_000;

impl Core {
    pub(super) async fn create_group(self: Arc<Self>, request: CreateGroupRequest) -> Result<Group> {
        let CreateGroupRequest { stream: stream_name, group: name, settings, from, or_update } = request;
        let given = settings.unwrap_or_default();
        let mut editor = self.catalog.edit().await?;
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
            Ok(found) => self.change_group(&mut editor, &found, given, None).await.map(|()| false)?,
            Err(error) if error.reason() == Reason::NoSuchGroup => {
                self.add_group(&mut editor, &stream_name, &name, given, &from).await.map(|()| true)?
            }
            Err(error) => return Err(error),
        };
        drop(editor);
        Ok(Group { created, ..self.group_status(&stream_name, &name, 0).await? })
    }

    async fn add_group(
        &self,
        editor: &mut Editor<'_>,
        stream: &str,
        name: &str,
        given: GroupSettings,
        from: &str,
    ) -> Result<()> {
        limits::check_group_name(name)?;
        if self.catalog.group_count() >= MAX_GROUPS {
            return Err(Error::new(
                Reason::LimitReached,
                format!("there are already {MAX_GROUPS} groups; delete some"),
            ));
        }
        let stream = self.stream(stream).await?;
        if let (Ok(weirgate_api::Position::Offset(_)), 2..) = (from.parse(), stream.layout.partitions) {
            let message = "an offset belongs to one partition; make the group, then move it with `weirgate group seek --partition`";
            return Err(Error::invalid(message));
        }
        let mut places = position::resolve(self.log(), &stream, None, from).await?;
        let starts = places.iter().map(|place| place.offset).collect();
        let mut def = GroupDef { id: fastrand::u64(1..), starts, ..GroupDef::default() };
        settings::apply(&mut def, given, &stream.name, name)?;
        let key = GroupKey { stream_id: stream.id, name: name.into() };
        self.put_group(editor, &stream, &key, Some(def)).await?;
        // A truncation may have passed the offset before the group was there to stop it.
        let Some(place) = places.pop().filter(|place| place.is_exact) else { return Ok(()) };
        let partition = stream.partition(place.partition);
        match self
            .shards
            .ask_owner((stream.id, place.partition), move |owner, _| owner.admit(&partition, &place))
            .await?
        {
            Ok(_) => Ok(()),
            Err(error) => self.remove_group(editor, &stream, &key).await.and(Err(error)),
        }
    }

    pub(super) async fn update_group(
        self: Arc<Self>,
        stream: String,
        name: String,
        given: GroupSettings,
        paused: Option<bool>,
    ) -> Result<Group> {
        let mut editor = self.catalog.edit().await?;
        self.change_group(&mut editor, &self.find_group(&stream, &name).await?, given, paused).await?;
        drop(editor);
        self.group_status(&stream, &name, 0).await
    }

    async fn change_group(
        &self,
        editor: &mut Editor<'_>,
        found: &Found,
        given: GroupSettings,
        paused: Option<bool>,
    ) -> Result<()> {
        let mut def = GroupDef { paused: paused.unwrap_or(found.def.paused), ..GroupDef::clone(&found.def) };
        settings::apply(&mut def, given, &found.stream.name, &found.key.name)?;
        if def == *found.def { Ok(()) } else { self.put_group(editor, &found.stream, &found.key, Some(def)).await }
    }

    pub(super) async fn delete_group(self: Arc<Self>, name: GroupName) -> Result<()> {
        let mut editor = self.catalog.edit().await?;
        let Found { stream, key, .. } = self.find_group(&name.stream, &name.group).await?;
        self.remove_group(&mut editor, &stream, &key).await
    }

    pub(crate) async fn remove_group(
        &self,
        editor: &mut Editor<'_>,
        stream: &StreamInfo,
        key: &GroupKey,
    ) -> Result<()> {
        self.put_group(editor, stream, key, None).await?;
        self.readers.dismiss(key);
        Ok(())
    }

    async fn put_group(
        &self,
        editor: &mut Editor<'_>,
        stream: &StreamInfo,
        key: &GroupKey,
        def: Option<GroupDef>,
    ) -> Result<()> {
        editor.put(key, def).await?;
        self.shards.reconcile(key, stream).await;
        Ok(())
    }
}
