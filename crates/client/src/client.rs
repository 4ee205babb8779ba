//! Defines the [`Client`], with its builder, its calls that write, and its rules for trying a call again.

use std::iter::Peekable;
use std::path::PathBuf;

use tonic::{Response, Status};
use weirgate_api::cursors_client::CursorsClient;
use weirgate_api::groups_client::GroupsClient;
use weirgate_api::nodes_client::NodesClient;
use weirgate_api::streams_client::StreamsClient;
use weirgate_api::tables_client::TablesClient;
use weirgate_api::{CreateStreamRequest, Mark, ProduceRequest, limits, rest};

use crate::channel::{Calls, Channel, explain};
use crate::dial::{Dial, RETRY_BACKOFF};
use crate::security::{Bearer, Trust};
use crate::{Error, NewRecord, Reason, Result};

/// A failed call is made again at most this many times, which is enough to cover a change of server.
const MAX_RETRIES: u32 = 4;
/// Records are sent in requests of about this size.
const REQUEST_BYTES: usize = 1 << 20;
/// Each record counts as this many bytes more than its content. That keeps a request of empty records within the
/// server's limit on their number.
const RECORD_OVERHEAD_BYTES: usize = 16;
/// This many requests are built before any is sent. So an invalid record in one of the first of them means that nothing
/// at all is written.
const REQUESTS_BUILT_AHEAD: usize = 16;

/// A handle to a weirgate server, or to several nodes of one cluster.
///
/// Create one with [`Client::new`], or with [`Client::builder`] if the server needs a token or TLS. The client connects
/// when it is first used, and again whenever its connection is lost.
///
/// Cloning a `Client` is cheap, and the clones share their connections. So create one, and clone it for each task.
#[derive(Clone)]
pub struct Client {
    channel: Calls,
}

/// Configures a [`Client`] for a server that needs a token or TLS.
///
/// Created by [`Client::builder`].
#[must_use]
pub struct ClientBuilder {
    servers: String,
    token: String,
    tls_ca: Option<PathBuf>,
}

impl ClientBuilder {
    /// Sets the token that is sent with every call, which is the secret of one of the server's tokens.
    ///
    /// By default, or if `token` is empty, no token is sent.
    pub fn token(self, token: impl Into<String>) -> Self {
        Self { token: token.into(), ..self }
    }

    /// Trusts the certificate authorities in this PEM file, in place of the system's.
    ///
    /// Every server must then have TLS. An address with no scheme is taken as `https://`, and `http://` is an error.
    pub fn tls_ca(self, file: impl Into<PathBuf>) -> Self {
        Self { tls_ca: Some(file.into()), ..self }
    }

    /// Creates the client. It does not connect until it is first used.
    ///
    /// # Errors
    ///
    /// Fails with [`Reason::InvalidArgument`] if:
    ///
    /// - an address is malformed, or only some of the addresses have TLS;
    /// - the [`tls_ca`](Self::tls_ca) file cannot be read or has no certificate, or an address is `http://` despite it;
    /// - the token has a space, or any other character that is not printable ASCII.
    ///
    /// # Panics
    ///
    /// Panics if it is called outside a Tokio runtime.
    pub fn build(self) -> Result<Client> {
        let trust = self.tls_ca.as_deref().map(Trust::only).transpose()?;
        let channel = Channel::to_servers(&self.servers, trust)?;
        let bearer = Bearer::new(&self.token)?;
        Ok(Client { channel: bearer.on(channel) })
    }
}

/// Describes the records that [`Client::produce`] wrote.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Produced {
    /// The number of records that were written.
    pub records: u64,
    /// A *mark*, which names the last record that was written to each partition.
    ///
    /// Pass it to [`Bound::after`](crate::Bound::after) to make sure that a query's answer includes these records.
    pub mark: String,
}

impl Client {
    /// Creates a client for the server at a URL such as `http://127.0.0.1:7420`.
    ///
    /// `servers` may also be a comma-separated list of a cluster's nodes. The client then uses one node at a time, and
    /// moves to another if that node fails. The port is 7420 by default. An `https://` server's certificate is checked
    /// against the system's authorities.
    ///
    /// The client does not connect until it is first used, so this succeeds even if no server is running.
    ///
    /// # Errors
    ///
    /// Fails with [`Reason::InvalidArgument`] if an address is malformed, or if only some of the addresses have TLS.
    ///
    /// # Panics
    ///
    /// Panics if it is called outside a Tokio runtime.
    pub fn new(servers: &str) -> Result<Self> {
        Self::builder(servers).build()
    }

    /// Returns a builder for a client that has a token, or its own certificate authority for TLS.
    ///
    /// `servers` is as in [`Client::new`].
    pub fn builder(servers: &str) -> ClientBuilder {
        ClientBuilder { servers: servers.into(), token: String::new(), tls_ca: None }
    }

    /// Creates a stream that has the given number of partitions.
    ///
    /// # Errors
    ///
    /// Fails with [`Reason::StreamExists`] if there is already a stream of that name.
    pub async fn create_stream(&self, stream: &str, partitions: u32) -> Result<()> {
        let request = CreateStreamRequest { stream: stream.into(), partitions: Some(partitions), settings: None };
        self.call(request, |request| async { self.streams().create_stream(request).await }).await?;
        Ok(())
    }

    /// Writes records to a stream in order, and returns once they are all durable.
    ///
    /// If the server uses its embedded log, a missing stream is created, with one partition. The records are sent about
    /// a megabyte at a time, so a large write is not atomic.
    ///
    /// # Errors
    ///
    /// If some records were written before a failure, the error's reason is [`Reason::PartlyWritten`], and
    /// [`Error::written`] returns how many. Some records of the request that failed may have been written too.
    ///
    /// Otherwise the reason is that of the failure itself, such as [`Reason::TooLarge`] for a record of over 4 MiB.
    /// After [`Reason::Interrupted`], the client cannot know whether the first request was written, and does not send
    /// it again.
    pub async fn produce(&self, stream: &str, records: impl IntoIterator<Item = NewRecord>) -> Result<Produced> {
        let mut records = records.into_iter().peekable();
        let mut written = 0;
        let mut mark = Mark::default();
        let write_all = async {
            while records.peek().is_some() {
                let requests = build_requests(stream, &mut records)?;
                for request in requests {
                    let response =
                        self.call(request, |request| async { self.streams().produce(request).await }).await?;
                    written += response.records;
                    mark.merge(response.mark.parse()?);
                }
            }
            Ok::<_, Error>(())
        };
        match write_all.await {
            Ok(()) => Ok(Produced { records: written, mark: mark.to_string() }),
            Err(error) if written > 0 => Err(error.after_writing(written)),
            Err(error) => Err(error),
        }
    }
}

/// Builds up to [`REQUESTS_BUILT_AHEAD`] requests from the next `records`. Fails if one of those is too large.
fn build_requests(
    stream: &str,
    records: &mut Peekable<impl Iterator<Item = NewRecord>>,
) -> Result<Vec<ProduceRequest>> {
    let mut requests = Vec::new();
    while requests.len() < REQUESTS_BUILT_AHEAD && records.peek().is_some() {
        requests.push(build_request(stream, records)?);
    }
    Ok(requests)
}

/// Builds one request of about [`REQUEST_BYTES`] from the next `records`. Fails if one of those is too large.
fn build_request(stream: &str, records: &mut Peekable<impl Iterator<Item = NewRecord>>) -> Result<ProduceRequest> {
    let mut request =
        ProduceRequest::from(rest::ProduceRequest { stream: stream.into(), create: true, ..Default::default() });
    let has_room = |request: &ProduceRequest| {
        request.records.bytes() + RECORD_OVERHEAD_BYTES * request.records.len() < REQUEST_BYTES
    };
    while let Some(NewRecord(record)) = records.next_if(|_| has_room(&request)) {
        limits::check_record_size(record.size())?;
        if request.records.is_empty() {
            // The buffer is sized on the guess that the remaining records are as large as the first.
            let likely_records = records.size_hint().0 + 1;
            let likely_bytes = likely_records.saturating_mul(record.size() + RECORD_OVERHEAD_BYTES);
            request.records.reserve(likely_bytes.min(REQUEST_BYTES));
        }
        request.records.add(&record);
    }
    Ok(request)
}

/// Calls `run`, and calls it again a few times if it fails with [`Reason::Interrupted`].
///
/// `run` must be safe to repeat, because an interrupted try may have been carried out.
pub async fn retry_if_interrupted<T, F: Future<Output = Result<T>>>(mut run: impl FnMut() -> F) -> Result<T> {
    let mut backoff = RETRY_BACKOFF;
    let mut interruption = None;
    loop {
        let error = match run().await {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        match (error.reason(), interruption) {
            (Reason::Interrupted, _) if backoff.pauses_taken() < MAX_RETRIES => interruption = Some(error),
            // `Unavailable` would promise that no try was carried out, but an earlier try was interrupted. So the
            // reason becomes `Interrupted`, and the message keeps the later error, which names the cause.
            (Reason::Unavailable, Some(interruption)) => {
                return Err(Error::new(Reason::Interrupted, format!("{interruption}. On trying again: {error}")));
            }
            _ => return Err(error),
        }
        backoff.wait_with_jitter().await;
    }
}

/// These methods give weirgate's own crates the raw gRPC services. They are not part of the public API.
#[doc(hidden)]
impl Client {
    /// Returns a client that has no token, and opens its connections with `dial`, for example to a Unix socket.
    pub fn with_dial(dial: Dial) -> Self {
        let is_patient = false;
        let channel = Channel::to_one(http::Uri::from_static("http://localhost"), dial, is_patient);
        Self { channel: Bearer::default().on(channel) }
    }

    pub fn streams(&self) -> StreamsClient<Calls> {
        StreamsClient::new(self.channel.clone()).max_decoding_message_size(limits::RESPONSE_BYTES)
    }

    pub fn groups(&self) -> GroupsClient<Calls> {
        GroupsClient::new(self.channel.clone()).max_decoding_message_size(limits::RESPONSE_BYTES)
    }

    pub fn cursors(&self) -> CursorsClient<Calls> {
        CursorsClient::new(self.channel.clone()).max_decoding_message_size(limits::RESPONSE_BYTES)
    }

    pub fn tables(&self) -> TablesClient<Calls> {
        TablesClient::new(self.channel.clone()).max_decoding_message_size(limits::RESPONSE_BYTES)
    }

    pub fn nodes(&self) -> NodesClient<Calls> {
        NodesClient::new(self.channel.clone())
    }

    /// Makes a call that is safe to repeat. If the connection fails, it tries again a few times, even if the call may
    /// have been carried out.
    pub async fn call_idempotent<R: Clone, T, F>(&self, request: R, call: impl Fn(R) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        retry_if_interrupted(|| self.call(request.clone(), &call)).await
    }

    /// Makes a call. It tries again a few times, but only if the call is known not to have been carried out.
    pub async fn call<R: Clone, T, F>(&self, request: R, call: impl Fn(R) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let mut backoff = RETRY_BACKOFF;
        loop {
            match call(request.clone()).await.map_err(explain) {
                Err(error) if error.reason() == Reason::Unavailable && backoff.pauses_taken() < MAX_RETRIES => {
                    backoff.wait_with_jitter().await;
                }
                result => return result.map(Response::into_inner),
            }
        }
    }
}
