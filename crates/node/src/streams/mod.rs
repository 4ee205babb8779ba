//! The `Streams` service.

pub mod appending;
mod manage;
mod partitioner;
pub mod position;
pub mod produce;
pub mod subscribe;

use std::sync::Arc;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tonic::{Request, Response, Status};
use weirgate_api::streams_server::Streams;
use weirgate_api::*;

pub use self::manage::DEFAULT_LAYOUT;
pub use self::manage::{check_same, find_or_create};
use crate::access::{Caller, admit, admit_with_caller};
use crate::retention::questions::Reach;
use crate::{Core, Result, lag};

/// How many partitions are worked on at once.
pub const AT_ONCE: usize = 8;

pub struct Service(pub Arc<Core>);

pub type Answer<T> = Result<Response<T>, Status>;

fn as_seen_by(caller: &Caller, mut stream: Stream) -> Stream {
    stream.partitions.iter_mut().for_each(|partition| caller.hide_name(&mut partition.held_by));
    stream
}

#[tonic::async_trait]
impl Streams for Service {
    async fn create_stream(&self, request: Request<CreateStreamRequest>) -> Answer<Stream> {
        let CreateStreamRequest { stream, partitions, settings } = admit(request)?;
        Ok(self.0.uninterrupted(|core| core.create(stream, partitions, settings.unwrap_or_default())).await?.into())
    }

    async fn list_streams(&self, request: Request<ListStreamsRequest>) -> Answer<ListStreamsResponse> {
        let (_, caller) = admit_with_caller(request)?;
        let describe = |stream| async move { self.0.describe(&stream).await };
        let streams = futures::stream::iter(self.0.streams_named("", &caller).await?)
            .map(describe)
            .buffered(AT_ONCE)
            .collect()
            .await;
        Ok(ListStreamsResponse { streams }.into())
    }

    async fn get_stream(&self, request: Request<StreamName>) -> Answer<Stream> {
        let (StreamName { stream }, caller) = admit_with_caller(request)?;
        Ok(as_seen_by(&caller, self.0.describe_with_holders(&self.0.stream(&stream).await?).await).into())
    }

    async fn update_stream(&self, request: Request<UpdateStreamRequest>) -> Answer<Stream> {
        let (UpdateStreamRequest { stream, settings }, caller) = admit_with_caller(request)?;
        let stream = self.0.uninterrupted(|core| core.alter(stream, None, settings.unwrap_or_default())).await?;
        Ok(as_seen_by(&caller, stream).into())
    }

    async fn grow_stream(&self, request: Request<GrowStreamRequest>) -> Answer<Stream> {
        let (GrowStreamRequest { stream, partitions }, caller) = admit_with_caller(request)?;
        let grow = |core: Arc<Core>| core.alter(stream, Some(partitions), StreamSettings::default());
        Ok(as_seen_by(&caller, self.0.uninterrupted(grow).await?).into())
    }

    async fn delete_stream(&self, request: Request<StreamName>) -> Answer<DeleteStreamResponse> {
        let (StreamName { stream }, caller) = admit_with_caller(request)?;
        self.0.uninterrupted(|core| core.delete_stream(stream, caller)).await?;
        Ok(DeleteStreamResponse {}.into())
    }

    async fn produce(&self, request: Request<ProduceRequest>) -> Answer<ProduceResponse> {
        let (request, caller) = admit_with_caller(request)?;
        Ok(produce::produce(&self.0, request, &caller).await?.into())
    }

    async fn truncate_stream(&self, request: Request<TruncateRequest>) -> Answer<TruncateResponse> {
        let (request, caller) = admit_with_caller(request)?;
        Ok(self
            .0
            .uninterrupted(|core| core.truncate_on_request(request, Reach::EarliestConsumer, caller))
            .await?
            .into())
    }

    type GetLagStream = BoxStream<'static, Result<GetLagResponse, Status>>;

    async fn get_lag(&self, request: Request<GetLagRequest>) -> Answer<Self::GetLagStream> {
        let (request, caller) = admit_with_caller(request)?;
        Ok(lag::report(self.0.clone(), &request.stream, caller).await?.map_err(Status::from).boxed().into())
    }

    type SubscribeStream = BoxStream<'static, Result<SubscribeResponse, Status>>;

    async fn subscribe(&self, request: Request<SubscribeRequest>) -> Answer<Self::SubscribeStream> {
        Ok(subscribe::start(self.0.clone(), admit(request)?).await?.map_err(Status::from).boxed().into())
    }
}
