//! Serves every gRPC call as JSON, at `POST /weirgate.v1.SERVICE/METHOD`. A stream has one JSON object on each line.
//!
//! It translates messages by the API's descriptors and then calls the gRPC service, so no call needs code here.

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
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::{Status, Streaming};
use weirgate_api::{DESCRIPTORS, Error, Reason, limits, text};

use super::{error_json, too_large, whole_body};
use crate::access::Caller;
use crate::error::Result;

/// An error quotes at most this much of an unknown path.
const MAX_QUOTED_PATH_BYTES: usize = 200;
/// Towards the limit on a request's parts, each JSON object counts as this many. A message that is parsed by its
/// descriptor takes several times the memory of one that is decoded into its own type.
const PARTS_PER_OBJECT: usize = 5;

static DESCRIPTOR_POOL: LazyLock<DescriptorPool> =
    LazyLock::new(|| DescriptorPool::decode(DESCRIPTORS).expect("they are built in"));

/// A stream of gRPC requests has no way to carry an error. So a bad line ends the stream, and leaves its error here.
type BadLine = Arc<Mutex<Option<Error>>>;

/// Finds the gRPC method that a request asks for, and returns it with the path to call. Returns `None` unless the
/// request is a `POST` to the path of a method.
fn method_of(request: &Request) -> Option<(MethodDescriptor, PathAndQuery)> {
    if request.method() != Method::POST {
        return None;
    }
    let path = request.uri().path();
    let (service, method) = path.strip_prefix('/')?.split_once('/')?;
    let method = DESCRIPTOR_POOL.get_service_by_name(service)?.methods().find(|known| known.name() == method)?;
    Some((method, path.parse().ok()?))
}

fn no_such_call(request: &Request) -> Error {
    let asked = format!("{} {}", request.method(), text::cut(request.uri().path(), MAX_QUOTED_PATH_BYTES));
    let message = format!("there is no {asked}; calls look like POST /weirgate.v1.Streams/ListStreams");
    Error::new(Reason::NoSuchCall, message)
}

/// Answers a JSON request by making the same call on the gRPC routes `grpc`, in this process and for the same caller.
pub async fn call(grpc: axum::Router, request: Request) -> Result<Response> {
    let Some((method, path)) = method_of(&request) else { return Err(no_such_call(&request)) };
    let caller = request.extensions().get::<Caller>().cloned();
    let bad_line: BadLine = Arc::new(Mutex::new(None));
    let requests = if method.is_client_streaming() {
        parse_lines(request.into_body(), method.input(), bad_line.clone())
    } else {
        let body = whole_body(request.into_body()).await?;
        let message = parse_message(&body, method.input())?;
        futures::stream::iter([message]).boxed()
    };

    let mut client = tonic::client::Grpc::new(grpc).max_decoding_message_size(usize::MAX);
    let mut request = tonic::Request::new(requests);
    if let Some(caller) = caller {
        request.extensions_mut().insert(caller);
    }
    let called = client.streaming(request, path, DynamicCodec { response_type: method.output() }).await;
    // If a bad line has made the call fail, that line's error says more than the call's own.
    let mut responses = called.map_err(|status| bad_line.lock().take().unwrap_or_else(|| status.into()))?.into_inner();

    if method.is_server_streaming() {
        return Ok(streaming_response(responses, bad_line));
    }
    let response = responses.message().await?.ok_or_else(crate::error::interrupted)?;
    Ok(([(header::CONTENT_TYPE, "application/json")], to_line(&response)).into_response())
}

/// Sends each message as a line of JSON. The HTTP status has gone out by then, so an error becomes a line too.
fn streaming_response(responses: Streaming<DynamicMessage>, bad_line: BadLine) -> Response {
    let lines = responses.map(|response| match response {
        Ok(message) => to_line(&message),
        Err(status) => error_line(status.into()),
    });
    let last_line = futures::stream::once(async move { bad_line.lock().take().map(error_line).unwrap_or_default() });
    let body = Body::from_stream(lines.chain(last_line).map(Ok::<_, Error>));
    ([(header::CONTENT_TYPE, "application/x-ndjson")], body).into_response()
}

/// Estimates the number of parts in some JSON, for the limit that keeps a request from taking too much memory.
fn count_parts(json: &[u8]) -> usize {
    let parts_of = |byte: &u8| match *byte {
        b'{' => PARTS_PER_OBJECT,
        b',' => 1,
        _ => 0,
    };
    json.iter().map(parts_of).sum()
}

/// Parses JSON as a message of the type `descriptor`. Blank input stands for a message with no fields set.
fn parse_message(json: &[u8], descriptor: MessageDescriptor) -> Result<DynamicMessage> {
    limits::check_parts(count_parts(json))?;
    let json: &[u8] = if json.trim_ascii().is_empty() { b"{}" } else { json };
    let refuse = |error: serde_json::Error| {
        let fields: Vec<_> = descriptor.fields().map(|field| field.name().to_owned()).collect();
        Error::invalid(format!(
            "that is not a {} ({error}); its fields are {}, and bytes are base64",
            descriptor.name(),
            fields.join(", ")
        ))
    };
    let mut input = serde_json::Deserializer::from_slice(json);
    let message = DynamicMessage::deserialize(descriptor.clone(), &mut input).map_err(refuse)?;
    // Nothing but white space may follow the message.
    input.end().map_err(refuse)?;
    Ok(message)
}

/// Parses each line of `body` as one message. It stops at the first bad line, and puts the error into `bad_line`.
fn parse_lines(body: Body, descriptor: MessageDescriptor, bad_line: BadLine) -> BoxStream<'static, DynamicMessage> {
    let mut input = StreamReader::new(body.into_data_stream().map_err(std::io::Error::other));
    Box::pin(async_stream::stream! {
        let mut line = Vec::new();
        // The loop ends when the body ends, or can no longer be read.
        while let Ok(len @ 1..) = (&mut input).take(limits::MESSAGE_BYTES as u64).read_until(b'\n', &mut line).await {
            let is_too_long = len == limits::MESSAGE_BYTES;
            let parsed = if is_too_long { Err(too_large()) } else { parse_message(&line, descriptor.clone()) };
            match parsed {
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

/// Writes a message as one line of JSON, with every field present and named as it is in the `.proto` file.
fn to_line(message: &DynamicMessage) -> Vec<u8> {
    let options =
        SerializeOptions::new().use_proto_field_name(true).stringify_64_bit_integers(false).skip_default_fields(false);
    let mut line = Vec::new();
    let _ = message.serialize_with_options(&mut serde_json::Serializer::new(&mut line), &options);
    line.push(b'\n');
    line
}

fn error_line(error: Error) -> Vec<u8> {
    format!("{}\n", error_json(&error)).into_bytes()
}

/// This gRPC codec encodes a request of any type, and decodes each response as one given type.
#[derive(Clone)]
struct DynamicCodec {
    response_type: MessageDescriptor,
}

impl Codec for DynamicCodec {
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

impl Encoder for DynamicCodec {
    type Item = DynamicMessage;
    type Error = Status;

    fn encode(&mut self, message: DynamicMessage, out: &mut EncodeBuf<'_>) -> Result<(), Status> {
        message.encode(out).map_err(|error| Status::internal(error.to_string()))
    }
}

impl Decoder for DynamicCodec {
    type Item = DynamicMessage;
    type Error = Status;

    fn decode(&mut self, input: &mut DecodeBuf<'_>) -> Result<Option<DynamicMessage>, Status> {
        DynamicMessage::decode(self.response_type.clone(), input)
            .map(Some)
            .map_err(|error| Status::internal(error.to_string()))
    }
}
