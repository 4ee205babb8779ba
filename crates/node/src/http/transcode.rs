//! Every gRPC call as JSON: `POST /weirgate.v1.SERVICE/METHOD`, with a JSON object a line where it streams.
//! It works from the API's descriptors and calls the gRPC service, so no call needs code here.

use std::sync::{Arc, LazyLock};

use axum::body::Body;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use http::uri::PathAndQuery;
use http::{Method, header};
use parking_lot::Mutex;
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor, MethodDescriptor, SerializeOptions};
use tokio::io::{AsyncBufReadExt, AsyncReadExt};
use tokio_util::io::StreamReader;
use tonic::Status;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use weirgate_api::{DESCRIPTORS, Error, Reason, limits, text};

use super::{error_json, too_large, whole_body};
use crate::access::Caller;
use crate::error::Result;

static POOL: LazyLock<DescriptorPool> =
    LazyLock::new(|| DescriptorPool::decode(DESCRIPTORS).expect("they are built in"));

fn method_of(request: &Request) -> Option<(MethodDescriptor, PathAndQuery)> {
    let path = request.uri().path();
    let (service, method) = path.strip_prefix('/').filter(|_| request.method() == Method::POST)?.split_once('/')?;
    let method = POOL.get_service_by_name(service)?.methods().find(|known| known.name() == method)?;
    Some((method, path.parse().ok()?))
}

pub async fn call(grpc: axum::Router, request: Request) -> Result<Response> {
    let Some((method, path)) = method_of(&request) else {
        let asked = format!("{} {}", request.method(), text::cut(request.uri().path(), 200));
        return Err(Error::new(
            Reason::NoSuchCall,
            format!("there is no {asked}; calls look like POST /weirgate.v1.Streams/ListStreams"),
        ));
    };
    // A request stream has no way to carry an error, so a bad line ends it and leaves its error here.
    let (bad_line, caller) = (Arc::new(Mutex::new(None)), request.extensions().get::<Caller>().cloned());
    let requests = match method.is_client_streaming() {
        true => lines(request.into_body(), method.input(), bad_line.clone()),
        false => futures::stream::iter([parse(&whole_body(request.into_body()).await?, method.input())?]).boxed(),
    };
    let mut client = tonic::client::Grpc::new(grpc).max_decoding_message_size(usize::MAX);
    let mut request = tonic::Request::new(requests);
    caller.into_iter().for_each(|caller| _ = request.extensions_mut().insert(caller));
    let called = client.streaming(request, path, Dynamic(method.output())).await;
    let mut responses = called.map_err(|status| bad_line.lock().take().unwrap_or_else(|| status.into()))?.into_inner();
    if !method.is_server_streaming() {
        let response = responses.message().await?.ok_or_else(crate::error::interrupted)?;
        return Ok(([(header::CONTENT_TYPE, "application/json")], to_line(&response)).into_response());
    }
    let error_line = |error: Error| format!("{}\n", error_json(&error)).into_bytes();
    let lines = responses
        .map(move |response| response.map_or_else(|status| error_line(status.into()), |response| to_line(&response)));
    let lines =
        lines.chain(futures::stream::once(async move { bad_line.lock().take().map(error_line).unwrap_or_default() }));
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines.map(Ok::<_, Error>))).into_response())
}

fn parse(json: &[u8], descriptor: MessageDescriptor) -> Result<DynamicMessage> {
    // An object that is parsed by descriptor takes several times the memory of a decoded one.
    limits::check_parts(json.iter().map(|byte| 5 * usize::from(*byte == b'{') + usize::from(*byte == b',')).sum())?;
    let mut input = serde_json::Deserializer::from_slice(if json.trim_ascii().is_empty() { b"{}" } else { json });
    let message =
        DynamicMessage::deserialize(descriptor.clone(), &mut input).and_then(|message| input.end().map(|()| message));
    message.map_err(|error| {
        let fields: Vec<_> = descriptor.fields().map(|field| field.name().to_owned()).collect();
        Error::invalid(format!(
            "that is not a {} ({error}); its fields are {}, and bytes are base64",
            descriptor.name(),
            fields.join(", ")
        ))
    })
}

fn lines(
    body: Body,
    descriptor: MessageDescriptor,
    bad_line: Arc<Mutex<Option<Error>>>,
) -> BoxStream<'static, DynamicMessage> {
    let mut input = StreamReader::new(body.into_data_stream().map_err(std::io::Error::other));
    Box::pin(async_stream::stream! {
        let mut line = Vec::new();
        while let Ok(len @ 1..) = (&mut input).take(limits::MESSAGE_BYTES as u64).read_until(b'\n', &mut line).await {
            match if len == limits::MESSAGE_BYTES { Err(too_large()) } else { parse(&line, descriptor.clone()) } {
                Ok(message) => yield message,
                Err(error) => {
                    *bad_line.lock() = Some(error);
                    break;
                }
            }
            line.clear();
        }
    })
}

fn to_line(message: &DynamicMessage) -> Vec<u8> {
    let options =
        SerializeOptions::new().use_proto_field_name(true).stringify_64_bit_integers(false).skip_default_fields(false);
    let mut line = Vec::new();
    let _ = message.serialize_with_options(&mut serde_json::Serializer::new(&mut line), &options);
    line.push(b'\n');
    line
}

/// Sends any message, and reads those of one type.
#[derive(Clone)]
struct Dynamic(MessageDescriptor);

impl Codec for Dynamic {
    type Encode = DynamicMessage;
    type Decode = DynamicMessage;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        self.clone()
    }

    fn decoder(&mut self) -> Self {
        self.clone()
    }
}

impl Encoder for Dynamic {
    type Item = DynamicMessage;
    type Error = Status;

    fn encode(&mut self, message: DynamicMessage, out: &mut EncodeBuf<'_>) -> Result<(), Status> {
        message.encode(out).map_err(|error| Status::internal(error.to_string()))
    }
}

impl Decoder for Dynamic {
    type Item = DynamicMessage;
    type Error = Status;

    fn decode(&mut self, input: &mut DecodeBuf<'_>) -> Result<Option<DynamicMessage>, Status> {
        DynamicMessage::decode(self.0.clone(), input).map(Some).map_err(|error| Status::internal(error.to_string()))
    }
}
