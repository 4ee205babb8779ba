//! The gRPC services of the public API.

use tonic::{Request, Streaming};
use weirgate_api::*;

use super::{Grpc, Reply, ReplyStream, messages, reply, reply_stream};
use crate::access::Caller;
use crate::error::Result;

/// Splits a request into its caller and its message. It fails if the guard has given the request no caller, so a route
/// that has missed the guard is closed to all.
fn open<T>(request: Request<T>) -> Result<(Caller, T)> {
    let (_, mut extensions, message) = request.into_parts();
    let unguarded = || Error::new(Reason::Unauthenticated, "the call has not passed the guard");
    Ok((extensions.remove().ok_or_else(unguarded)?, message))
}

#[tonic::async_trait]
impl streams_server::Streams for Grpc {
    async fn create_stream(&self, request: Request<CreateStreamRequest>) -> Reply<Stream> {
        let (caller, request) = open(request)?;
        reply(self.services.streams.create(&caller, request).await)
    }

    async fn list_streams(&self, request: Request<ListStreamsRequest>) -> Reply<ListStreamsResponse> {
        let (caller, _) = open(request)?;
        reply(self.services.streams.list(&caller).await)
    }

    async fn get_stream(&self, request: Request<StreamName>) -> Reply<Stream> {
        let (caller, request) = open(request)?;
        reply(self.services.streams.get(&caller, request).await)
    }

    async fn update_stream(&self, request: Request<UpdateStreamRequest>) -> Reply<Stream> {
        let (caller, request) = open(request)?;
        reply(self.services.streams.update(&caller, request).await)
    }

    async fn grow_stream(&self, request: Request<GrowStreamRequest>) -> Reply<Stream> {
        let (caller, request) = open(request)?;
        reply(self.services.streams.grow(&caller, request).await)
    }

    async fn delete_stream(&self, request: Request<StreamName>) -> Reply<DeleteStreamResponse> {
        let (caller, request) = open(request)?;
        reply(self.services.streams.delete(&caller, request).await)
    }

    async fn produce(&self, request: Request<ProduceRequest>) -> Reply<ProduceResponse> {
        let (caller, request) = open(request)?;
        reply(self.services.streams.produce(&caller, request).await)
    }

    async fn truncate_stream(&self, request: Request<TruncateRequest>) -> Reply<TruncateResponse> {
        let (caller, request) = open(request)?;
        reply(self.services.retention.truncate_stream(&caller, request).await)
    }

    type GetLagStream = ReplyStream<GetLagResponse>;

    async fn get_lag(&self, request: Request<GetLagRequest>) -> Reply<Self::GetLagStream> {
        let (caller, request) = open(request)?;
        reply_stream(self.services.lag.report(&caller, request).await)
    }

    type SubscribeStream = ReplyStream<SubscribeResponse>;

    async fn subscribe(&self, request: Request<SubscribeRequest>) -> Reply<Self::SubscribeStream> {
        let (caller, request) = open(request)?;
        reply_stream(self.services.streams.subscribe(&caller, request).await)
    }
}

#[tonic::async_trait]
impl groups_server::Groups for Grpc {
    async fn create_group(&self, request: Request<CreateGroupRequest>) -> Reply<Group> {
        let (caller, request) = open(request)?;
        reply(self.services.groups.create(&caller, request).await)
    }

    async fn update_group(&self, request: Request<UpdateGroupRequest>) -> Reply<Group> {
        let (caller, request) = open(request)?;
        reply(self.services.groups.update(&caller, request).await)
    }

    async fn list_groups(&self, request: Request<ListGroupsRequest>) -> Reply<ListGroupsResponse> {
        let (caller, request) = open(request)?;
        reply(self.services.groups.list(&caller, request).await)
    }

    async fn get_group(&self, request: Request<GetGroupRequest>) -> Reply<Group> {
        let (caller, request) = open(request)?;
        reply(self.services.groups.get(&caller, request).await)
    }

    async fn pause_group(&self, request: Request<GroupName>) -> Reply<Group> {
        let (caller, request) = open(request)?;
        reply(self.services.groups.pause(&caller, request).await)
    }

    async fn resume_group(&self, request: Request<GroupName>) -> Reply<Group> {
        let (caller, request) = open(request)?;
        reply(self.services.groups.resume(&caller, request).await)
    }

    async fn delete_group(&self, request: Request<GroupName>) -> Reply<DeleteGroupResponse> {
        let (caller, request) = open(request)?;
        reply(self.services.groups.delete(&caller, request).await)
    }

    async fn retry_records(&self, request: Request<SelectRecords>) -> Reply<RecordCount> {
        let (caller, request) = open(request)?;
        reply(self.services.groups.retry(&caller, request).await)
    }

    async fn skip_records(&self, request: Request<SelectRecords>) -> Reply<RecordCount> {
        let (caller, request) = open(request)?;
        reply(self.services.groups.skip(&caller, request).await)
    }

    async fn redrive(&self, request: Request<RedriveRequest>) -> Reply<RecordCount> {
        let (caller, request) = open(request)?;
        reply(self.services.groups.redrive(&caller, request).await)
    }

    async fn seek_group(&self, request: Request<SeekGroupRequest>) -> Reply<SeekGroupResponse> {
        let (caller, request) = open(request)?;
        reply(self.services.groups.seek(&caller, request).await)
    }

    type ReadStream = ReplyStream<ReadResponse>;

    async fn read(&self, request: Request<Streaming<ReadRequest>>) -> Reply<Self::ReadStream> {
        let (caller, requests) = open(request)?;
        reply_stream(self.services.readers.read(&caller, messages(requests)).await)
    }
}

#[tonic::async_trait]
impl cursors_server::Cursors for Grpc {
    async fn set_cursor(&self, request: Request<SetCursorRequest>) -> Reply<Cursor> {
        let (caller, request) = open(request)?;
        reply(self.services.cursors.set(&caller, request).await)
    }

    async fn get_cursor(&self, request: Request<CursorName>) -> Reply<Cursor> {
        let (caller, request) = open(request)?;
        reply(self.services.cursors.get(&caller, request).await)
    }

    async fn list_cursors(&self, request: Request<ListCursorsRequest>) -> Reply<ListCursorsResponse> {
        let (caller, request) = open(request)?;
        reply(self.services.cursors.list(&caller, request).await)
    }

    async fn delete_cursor(&self, request: Request<CursorName>) -> Reply<DeleteCursorResponse> {
        let (caller, request) = open(request)?;
        reply(self.services.cursors.delete(&caller, request).await)
    }

    async fn query_earliest_cursor(&self, request: Request<QueryEarliestCursorRequest>) -> Reply<Cursor> {
        let (caller, request) = open(request)?;
        reply(self.services.cursors.query_earliest(&caller, request).await)
    }

    async fn truncate_from_earliest_cursor(&self, request: Request<TruncateRequest>) -> Reply<TruncateResponse> {
        let (caller, request) = open(request)?;
        reply(self.services.retention.truncate_from_earliest_cursor(&caller, request).await)
    }

    async fn seek_cursor(&self, request: Request<SeekCursorRequest>) -> Reply<SeekCursorResponse> {
        let (caller, request) = open(request)?;
        reply(self.services.cursors.seek(&caller, request).await)
    }
}

#[tonic::async_trait]
impl tables_server::Tables for Grpc {
    async fn create_table(&self, request: Request<CreateTableRequest>) -> Reply<Table> {
        let (caller, request) = open(request)?;
        reply(self.services.tables.create(&caller, request).await)
    }

    async fn update_table(&self, request: Request<UpdateTableRequest>) -> Reply<Table> {
        let (caller, request) = open(request)?;
        reply(self.services.tables.update(&caller, request).await)
    }

    async fn list_tables(&self, request: Request<ListTablesRequest>) -> Reply<ListTablesResponse> {
        let (caller, _) = open(request)?;
        reply(self.services.tables.list(&caller).await)
    }

    async fn get_table(&self, request: Request<TableName>) -> Reply<Table> {
        let (caller, request) = open(request)?;
        reply(self.services.tables.get(&caller, request).await)
    }

    async fn delete_table(&self, request: Request<TableName>) -> Reply<DeleteTableResponse> {
        let (caller, request) = open(request)?;
        reply(self.services.tables.delete(&caller, request).await)
    }

    async fn pause_table(&self, request: Request<TableName>) -> Reply<Table> {
        let (caller, request) = open(request)?;
        reply(self.services.tables.pause(&caller, request).await)
    }

    async fn resume_table(&self, request: Request<TableName>) -> Reply<Table> {
        let (caller, request) = open(request)?;
        reply(self.services.tables.resume(&caller, request).await)
    }

    async fn seal_table(&self, request: Request<TableName>) -> Reply<Table> {
        let (caller, request) = open(request)?;
        reply(self.services.tables.seal(&caller, request).await)
    }

    async fn seek_table(&self, request: Request<SeekTableRequest>) -> Reply<SeekTableResponse> {
        let (caller, request) = open(request)?;
        reply(self.services.tables.seek(&caller, request).await)
    }

    async fn list_segments(&self, request: Request<TableName>) -> Reply<ListSegmentsResponse> {
        let (caller, request) = open(request)?;
        reply(self.services.tables.list_segments(&caller, request).await)
    }

    async fn list_replicas(&self, request: Request<TableName>) -> Reply<ListReplicasResponse> {
        let (caller, request) = open(request)?;
        reply(self.services.tables.list_replicas(&caller, request).await)
    }

    async fn set_alias(&self, request: Request<Alias>) -> Reply<Alias> {
        let (caller, request) = open(request)?;
        reply(self.services.tables.set_alias(&caller, request).await)
    }

    async fn list_aliases(&self, request: Request<ListAliasesRequest>) -> Reply<ListAliasesResponse> {
        let (caller, _) = open(request)?;
        reply(self.services.tables.list_aliases(&caller))
    }

    async fn delete_alias(&self, request: Request<DeleteAliasRequest>) -> Reply<DeleteAliasResponse> {
        let (caller, request) = open(request)?;
        reply(self.services.tables.delete_alias(&caller, request).await)
    }

    type ListRejectsStream = ReplyStream<ListRejectsResponse>;

    async fn list_rejects(&self, request: Request<TableName>) -> Reply<Self::ListRejectsStream> {
        let (caller, request) = open(request)?;
        reply_stream(self.services.tables.list_rejects(&caller, request).await)
    }

    async fn dismiss_rejects(&self, request: Request<TableName>) -> Reply<DismissRejectsResponse> {
        let (caller, request) = open(request)?;
        reply(self.services.tables.dismiss_rejects(&caller, request).await)
    }

    async fn drop_damaged_segments(&self, request: Request<TableName>) -> Reply<Table> {
        let (caller, request) = open(request)?;
        reply(self.services.tables.drop_damaged_segments(&caller, request).await)
    }

    type QueryStream = ReplyStream<QueryResponse>;

    async fn query(&self, request: Request<QueryRequest>) -> Reply<Self::QueryStream> {
        let (caller, request) = open(request)?;
        reply_stream(self.services.queries.query(&caller, request).await)
    }

    async fn lookup(&self, request: Request<LookupRequest>) -> Reply<LookupResponse> {
        let (caller, request) = open(request)?;
        let wants_columns = true;
        reply(self.services.queries.lookup(&caller, request, wants_columns).await)
    }
}

#[tonic::async_trait]
impl nodes_server::Nodes for Grpc {
    async fn list_nodes(&self, request: Request<ListNodesRequest>) -> Reply<ListNodesResponse> {
        let (caller, _) = open(request)?;
        reply(self.services.cluster.list_nodes(&caller).await)
    }
}
