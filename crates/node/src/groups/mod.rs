//! The `Groups` service.

pub mod dead_letters;
mod kept_letters;
mod lookup;
mod manage;
mod operate;
pub mod questions;
mod session;
mod settings;
mod status;

use std::sync::Arc;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tonic::{Request, Status, Streaming};
use weirgate_api::groups_server::Groups;
use weirgate_api::*;
use weirgate_dispatch::Verb;
use weirgate_log::{Freshness, StreamInfo};

pub use self::kept_letters::Audits;
pub use self::session::{Readers, serve_relay};
use self::status::Detail;
use crate::access::{admit, admit_with_caller};
use crate::catalog::{GroupDef, GroupKey};
use crate::error::{no_such_group, replaced};
use crate::streams::Answer;
use crate::{Core, Result};

pub struct Service(pub Arc<Core>);

/// A group as it was when it was looked up.
#[derive(Clone)]
struct Found {
    stream: StreamInfo,
    key: GroupKey,
    def: Arc<GroupDef>,
}

impl Core {
    async fn find_group(&self, stream: &str, group: &str) -> Result<Found> {
        limits::check_group_name(group)?;
        let stream = self.stream(stream).await?;
        let key = GroupKey { stream_id: stream.id, name: group.into() };
        if self.catalog.group(&key).is_none() {
            self.catalog.sync().await?;
        }
        match self.catalog.group(&key) {
            Some(def) => Ok(Found { stream, key, def }),
            None if self.orphan(&stream.name, group).is_some() => Err(replaced(&stream.name, group)),
            None => Err(no_such_group(&stream.name, group)),
        }
    }

    /// A group of some stream that had this name, which another program may have deleted.
    fn orphan(&self, stream: &str, group: &str) -> Option<(GroupKey, Arc<GroupDef>)> {
        self.is_shared()
            .then(|| self.catalog.groups_where(|key, def| &*key.name == group && def.stream == stream).pop())?
    }
}

impl Service {
    async fn set_paused(&self, GroupName { stream, group }: GroupName, paused: bool) -> Answer<Group> {
        Ok(self
            .0
            .uninterrupted(|core| core.update_group(stream, group, GroupSettings::default(), Some(paused)))
            .await?
            .into())
    }
}

#[tonic::async_trait]
impl Groups for Service {
    async fn create_group(&self, request: Request<CreateGroupRequest>) -> Answer<Group> {
        let (request, caller) = admit_with_caller(request)?;
        Ok(self.0.uninterrupted(|core| core.create_group(request, caller)).await?.into())
    }

    async fn update_group(&self, request: Request<UpdateGroupRequest>) -> Answer<Group> {
        let UpdateGroupRequest { stream, group, settings } = admit(request)?;
        Ok(self
            .0
            .uninterrupted(|core| core.update_group(stream, group, settings.unwrap_or_default(), None))
            .await?
            .into())
    }

    async fn list_groups(&self, request: Request<ListGroupsRequest>) -> Answer<ListGroupsResponse> {
        let (request, caller) = admit_with_caller(request)?;
        Ok(ListGroupsResponse { groups: self.0.list_groups(&request.stream, &caller).await? }.into())
    }

    async fn get_group(&self, request: Request<GetGroupRequest>) -> Answer<Group> {
        let GetGroupRequest { stream, group, top_keys, for_drain } = admit(request)?;
        let detail = Detail { top_keys, freshness: Freshness::Flowing, for_drain };
        Ok(self.0.status_of(&self.0.find_group(&stream, &group).await?, detail).await?.into())
    }

    async fn pause_group(&self, request: Request<GroupName>) -> Answer<Group> {
        self.set_paused(admit(request)?, true).await
    }

    async fn resume_group(&self, request: Request<GroupName>) -> Answer<Group> {
        self.set_paused(admit(request)?, false).await
    }

    async fn delete_group(&self, request: Request<GroupName>) -> Answer<DeleteGroupResponse> {
        let request = admit(request)?;
        self.0.uninterrupted(|core| core.delete_group(request)).await?;
        Ok(DeleteGroupResponse {}.into())
    }

    async fn retry_records(&self, request: Request<SelectRecords>) -> Answer<RecordCount> {
        Ok(RecordCount { records: self.0.intervene(Verb::Retry, admit(request)?).await? }.into())
    }

    async fn skip_records(&self, request: Request<SelectRecords>) -> Answer<RecordCount> {
        let request = admit(request)?;
        let verb = if request.drop { Verb::Drop } else { Verb::Skip };
        Ok(RecordCount { records: self.0.intervene(verb, request).await? }.into())
    }

    async fn redrive(&self, request: Request<RedriveRequest>) -> Answer<RecordCount> {
        Ok(RecordCount { records: self.0.redrive(admit(request)?).await? }.into())
    }

    async fn seek_group(&self, request: Request<SeekGroupRequest>) -> Answer<SeekGroupResponse> {
        let request = admit(request)?;
        Ok(SeekGroupResponse { partitions: self.0.uninterrupted(|core| core.seek(request)).await? }.into())
    }

    type ReadStream = BoxStream<'static, Result<ReadResponse, Status>>;

    async fn read(&self, request: Request<Streaming<ReadRequest>>) -> Answer<Self::ReadStream> {
        let (requests, caller) = admit_with_caller(request)?;
        Ok(session::start(self.0.clone(), requests, caller).await?.map_err(Status::from).boxed().into())
    }
}
