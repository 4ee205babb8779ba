//! Says which streams and tables each request needs a right on.
//!
//! A call that lists things is not refused. It leaves out those that the caller has no right on.

use weirgate_api::*;

use super::caller::Caller;
use super::operation::Operation;
use super::tokens::Role;
use crate::error::Result;

/// A request implements this trait if it names streams or tables.
pub trait Scope {
    /// Fails unless `caller` has a right on all that the request names.
    fn check_names(&self, caller: &Caller) -> Result<()>;
}

impl Caller {
    /// Fails unless the caller has the role for `operation`. It does not check the names in any request.
    pub fn check_operation(&self, operation: Operation) -> Result<()> {
        operation.need().check(self)
    }

    /// Fails unless the caller may ask for `operation` with this request. Every service calls it before it acts.
    pub fn authorize(&self, operation: Operation, request: &impl Scope) -> Result<()> {
        self.check_operation(operation)?;
        request.check_names(self)
    }
}

/// Implements [`Scope`] for requests that have one name, in the given field, with the given check of [`Caller`].
macro_rules! scoped_by {
    ($field:ident, $check:ident: $($request:ty),*) => {$(
        impl Scope for $request {
            fn check_names(&self, caller: &Caller) -> Result<()> {
                caller.$check(&self.$field)
            }
        }
    )*};
}

scoped_by! { stream, check_stream:
    StreamName, CreateStreamRequest, UpdateStreamRequest, GrowStreamRequest, ProduceRequest, TruncateRequest, GroupName,
    SelectRecords, RedriveRequest, SeekGroupRequest, CursorName, SetCursorRequest, ListCursorsRequest,
    QueryEarliestCursorRequest, SeekCursorRequest
}
scoped_by! { stream, check_stream_if_named: GetLagRequest, ListGroupsRequest }
scoped_by! { table, check_table: TableName, UpdateTableRequest, SeekTableRequest }
scoped_by! { name, check_table: DeleteAliasRequest }

impl Scope for CreateGroupRequest {
    fn check_names(&self, caller: &Caller) -> Result<()> {
        check_group(caller, &self.stream, &self.group, self.settings.as_ref())
    }
}

impl Scope for UpdateGroupRequest {
    fn check_names(&self, caller: &Caller) -> Result<()> {
        check_group(caller, &self.stream, &self.group, self.settings.as_ref())
    }
}

impl Scope for GetGroupRequest {
    fn check_names(&self, caller: &Caller) -> Result<()> {
        // A request for a drain can end the group's outage, so it is more than reading.
        if self.for_drain {
            caller.check_role(Role::Work)?;
        }
        caller.check_stream(&self.stream)
    }
}

impl Scope for SubscribeRequest {
    fn check_names(&self, caller: &Caller) -> Result<()> {
        // A cursor holds retention back, so making one is more than reading.
        if !self.cursor.is_empty() {
            caller.check_role(Role::Work)?;
        }
        caller.check_stream(&self.stream)
    }
}

impl Scope for CreateTableRequest {
    fn check_names(&self, caller: &Caller) -> Result<()> {
        caller.check_table(&self.table)?;
        if !self.from_table.is_empty() {
            caller.check_table(&self.from_table)?;
        }
        caller.check_stream(&self.stream)
    }
}

impl Scope for Alias {
    fn check_names(&self, caller: &Caller) -> Result<()> {
        caller.check_table(&self.name)?;
        self.targets.iter().try_for_each(|target| caller.check_table(&target.table))
    }
}

/// Checks the right on a group's stream, and the rights for the two settings that make a group write somewhere else:
/// its stream for dead letters, and the Kafka group that it is mirrored to.
fn check_group(caller: &Caller, stream: &str, group: &str, settings: Option<&GroupSettings>) -> Result<()> {
    caller.check_stream(stream)?;
    let Some(settings) = settings else { return Ok(()) };
    if let Some(dead_letter) = &settings.dead_letter
        && *dead_letter != super::names::default_dead_letter(stream, group)
    {
        caller.check_role(Role::Write)?;
        caller.check_stream(dead_letter)?;
    }
    if settings.kafka_group.is_some() {
        caller.check_role(Role::Admin)?;
    }
    Ok(())
}
