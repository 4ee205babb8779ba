//! The names that each request needs a right on. Calls that list things leave out what their caller may not see.

use tonic::Request;
use weirgate_api::*;

use super::{Caller, Role};
use crate::Result;

pub trait Scope {
    fn check(&self, caller: &Caller) -> Result<()>;
}

pub fn admit<T: Scope>(request: Request<T>) -> Result<T> {
    admit_with_caller(request).map(|(message, _)| message)
}

pub fn admit_with_caller<T: Scope>(request: Request<T>) -> Result<(T, Caller)> {
    let (_, mut extensions, message) = request.into_parts();
    let unguarded = || Error::new(Reason::Unauthenticated, "the call has not passed the guard");
    let caller = extensions.remove::<Caller>().ok_or_else(unguarded)?;
    message.check(&caller).map(|()| (message, caller))
}

macro_rules! scopes {
    ($($($request:ty),* => |$it:pat_param, $caller:pat_param| $check:expr;)*) => {$($(
        impl Scope for $request {
            fn check(&self, $caller: &Caller) -> Result<()> {
                let $it = self;
                $check
            }
        }
    )*)*};
}

scopes! {
    StreamName, CreateStreamRequest, UpdateStreamRequest, GrowStreamRequest, ProduceRequest, TruncateRequest, GroupName,
    SelectRecords, RedriveRequest, SeekGroupRequest, CursorName, SetCursorRequest, ListCursorsRequest,
    QueryEarliestCursorRequest, SeekCursorRequest => |it, caller| caller.check_stream(&it.stream);
    GetLagRequest, ListGroupsRequest => |it, caller| if it.stream.is_empty() { Ok(()) } else { caller.check_stream(&it.stream) };
    CreateGroupRequest, UpdateGroupRequest => |it, caller| check_group(caller, (&it.stream, &it.group), &it.settings);
    GetGroupRequest => |it, caller| {
        caller.check_role(if it.for_drain { Role::Work } else { Role::Read })?;
        caller.check_stream(&it.stream)
    };
    // A cursor holds retention back.
    SubscribeRequest => |it, caller| {
        caller.check_role(if it.cursor.is_empty() { Role::Read } else { Role::Work })?;
        caller.check_stream(&it.stream)
    };
    TableName, UpdateTableRequest, SeekTableRequest => |it, caller| caller.check_table(&it.table);
    CreateTableRequest => |it, caller| caller.check_table(&it.table).and_then(|()| caller.check_stream(&it.stream));
    DeleteAliasRequest => |it, caller| caller.check_table(&it.name);
    Alias => |it, caller| {
        caller.check_table(&it.name)?;
        it.targets.iter().try_for_each(|target| caller.check_table(&target.table))
    };
    // These have no name until they have been parsed, read or answered.
    QueryRequest, LookupRequest, tonic::Streaming<ReadRequest>, ListStreamsRequest, ListTablesRequest, ListAliasesRequest => |_, _| Ok(());
}

/// Two settings make a group write elsewhere.
fn check_group(caller: &Caller, (stream, group): (&str, &str), settings: &Option<GroupSettings>) -> Result<()> {
    caller.check_stream(stream)?;
    let Some(GroupSettings { dead_letter, kafka_group, .. }) = settings else { return Ok(()) };
    if let Some(other) =
        dead_letter.as_ref().filter(|name| **name != crate::catalog::default_dead_letter(stream, group))
    {
        caller.check_role(Role::Write).and_then(|()| caller.check_stream(other))?;
    }
    kafka_group.iter().try_for_each(|_| caller.check_role(Role::Admin))
}
