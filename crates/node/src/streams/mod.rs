//! The `Streams` service.

mod partitioner;
pub mod position;
pub mod produce;
mod subscribe;

use std::sync::Arc;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tonic::{Request, Response, Status};
use weirgate_api::streams_server::Streams;
use weirgate_api::*;
use weirgate_log::{Bounds, Log, StreamInfo, StreamLayout};

use crate::{Core, JOURNAL, Result, from_log};

const DEFAULT_FILE_SIZE: u64 = 64 << 20;
const FILE_SIZES: std::ops::RangeInclusive<u64> = 4 << 10..=1 << 30;
/// How many partitions are asked for their bounds at once.
const AT_ONCE: usize = 8;

pub struct Service(pub Arc<Core>);

pub type Answer<T> = Result<Response<T>, Status>;

fn check_layout(partitions: Option<u32>, file_size: Option<u64>) -> Result<()> {
    if partitions.is_some_and(|count| !(1..=limits::PARTITIONS).contains(&count)) {
        return Err(Error::invalid(format!("a stream has from 1 to {} partitions", limits::PARTITIONS)));
    }
    if file_size.is_some_and(|size| !FILE_SIZES.contains(&size)) {
        let (least, most) = (text::size(*FILE_SIZES.start()), text::size(*FILE_SIZES.end()));
        return Err(Error::invalid(format!("the file size must be from {least} to {most}")));
    }
    Ok(())
}

async fn create(log: &dyn Log, name: &str, partitions: Option<u32>, file_size: Option<u64>) -> Result<StreamInfo> {
    limits::check_stream_name(name)?;
    check_layout(partitions, file_size)?;
    let layout = StreamLayout {
        partitions: partitions.unwrap_or(1),
        file_size: file_size.unwrap_or(DEFAULT_FILE_SIZE),
        uses_reserve: false,
    };
    log.create_stream(name, layout).await.map_err(from_log)
}

/// The stream, and whether this call made it.
pub async fn find_or_create(log: &dyn Log, name: &str) -> Result<(StreamInfo, bool)> {
    limits::check_stream_name(name)?;
    if let Ok(stream) = log.stream(name).await {
        return Ok((stream, false));
    }
    match create(log, name, None, None).await {
        Err(error) if error.reason() == Reason::StreamExists => Ok((log.stream(name).await.map_err(from_log)?, false)),
        made => Ok((made?, true)),
    }
}

impl Core {
    pub(crate) async fn user_streams(&self) -> Result<Vec<StreamInfo>> {
        let mut streams = self.log().streams().await.map_err(from_log)?;
        streams.retain(|stream| &*stream.name != JOURNAL);
        Ok(streams)
    }

    async fn describe(&self, stream: &StreamInfo) -> Stream {
        let describe = async |index| {
            let bounds = self.log().bounds(&stream.partition(index)).await;
            let error = bounds.as_ref().err().map(ToString::to_string).unwrap_or_default();
            let Bounds { start, end } = bounds.unwrap_or_default();
            Partition { partition: index, start, end, error }
        };
        Stream {
            stream: stream.name.to_string(),
            id: stream.id.to_string(),
            partitions: futures::stream::iter(0..stream.layout.partitions)
                .map(describe)
                .buffered(AT_ONCE)
                .collect()
                .await,
            settings: Some(StreamSettings { file_size: Some(stream.layout.file_size) }),
        }
    }

    async fn alter(self: Arc<Self>, name: String, partitions: Option<u32>, file_size: Option<u64>) -> Result<Stream> {
        check_layout(partitions, file_size)?;
        let editor = self.catalog.edit().await?;
        self.stream(&name).await?;
        let stream = self.log().alter_stream(&name, partitions, file_size).await.map_err(from_log)?;
        for group in self.catalog.groups_of(stream.id) {
            self.shards.reconcile(&group, &stream).await;
        }
        drop(editor);
        Ok(self.describe(&stream).await)
    }

    /// Its groups go first, so that a crash between leaves none without its stream.
    async fn delete_stream(self: Arc<Self>, name: String) -> Result<()> {
        let mut editor = self.catalog.edit().await?;
        let stream = self.stream(&name).await?;
        for group in self.catalog.groups_of(stream.id) {
            self.remove_group(&mut editor, &stream, &group).await?;
        }
        self.log().delete_stream(&name).await.map_err(from_log)
    }
}

#[tonic::async_trait]
impl Streams for Service {
    async fn create_stream(&self, request: Request<CreateStreamRequest>) -> Answer<Stream> {
        let CreateStreamRequest { stream, partitions, settings } = request.into_inner();
        let stream = create(self.0.log(), &stream, partitions, settings.unwrap_or_default().file_size).await?;
        Ok(self.0.describe(&stream).await.into())
    }

    async fn list_streams(&self, _: Request<ListStreamsRequest>) -> Answer<ListStreamsResponse> {
        let mut streams = Vec::new();
        for stream in self.0.user_streams().await? {
            streams.push(self.0.describe(&stream).await);
        }
        Ok(ListStreamsResponse { streams }.into())
    }

    async fn get_stream(&self, request: Request<StreamName>) -> Answer<Stream> {
        Ok(self.0.describe(&self.0.stream(&request.get_ref().stream).await?).await.into())
    }

    async fn update_stream(&self, request: Request<UpdateStreamRequest>) -> Answer<Stream> {
        let UpdateStreamRequest { stream, settings } = request.into_inner();
        Ok(self.0.uninterrupted(|core| core.alter(stream, None, settings.unwrap_or_default().file_size)).await?.into())
    }

    async fn grow_stream(&self, request: Request<GrowStreamRequest>) -> Answer<Stream> {
        let GrowStreamRequest { stream, partitions } = request.into_inner();
        Ok(self.0.uninterrupted(|core| core.alter(stream, Some(partitions), None)).await?.into())
    }

    async fn delete_stream(&self, request: Request<StreamName>) -> Answer<DeleteStreamResponse> {
        self.0.uninterrupted(|core| core.delete_stream(request.into_inner().stream)).await?;
        Ok(DeleteStreamResponse {}.into())
    }

    async fn produce(&self, request: Request<ProduceRequest>) -> Answer<ProduceResponse> {
        Ok(produce::produce(&self.0, request.into_inner()).await?.into())
    }

    type SubscribeStream = BoxStream<'static, Result<SubscribeResponse, Status>>;

    async fn subscribe(&self, request: Request<SubscribeRequest>) -> Answer<Self::SubscribeStream> {
        Ok(subscribe::start(self.0.clone(), request.into_inner()).await?.map_err(Status::from).boxed().into())
    }
}
