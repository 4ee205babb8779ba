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

/// A call that was not carried out is made again this often, which covers a change of server.
const TRIES: u32 = 4;
/// Records are sent in requests of about this size.
const REQUEST_BYTES: usize = 1 << 20;
/// What a record counts for beyond its content. It keeps the number of empty ones in a request within the limit.
const RECORD_ROOM: usize = 16;
/// This many requests are built before the first is sent, so that a bad record among them means that nothing is written.
const REQUESTS_AHEAD: usize = 16;

/// A connection to weirgate. Clones share it.
#[derive(Clone)]
pub struct Client {
    channel: Calls,
}

/// Says how to reach a server that has TLS or tokens.
#[must_use]
pub struct ClientBuilder {
    servers: String,
    token: String,
    tls_ca: Option<PathBuf>,
}

impl ClientBuilder {
    /// The secret of one of the server's tokens.
    pub fn token(self, token: impl Into<String>) -> Self {
        Self { token: token.into(), ..self }
    }

    /// Trusts the authorities in this PEM file, in place of the system's. An address with no scheme then means TLS.
    pub fn tls_ca(self, file: impl Into<PathBuf>) -> Self {
        Self { tls_ca: Some(file.into()), ..self }
    }

    /// As [`Client::new`].
    pub fn build(self) -> Result<Client> {
        let channel = Channel::to_servers(&self.servers, self.tls_ca.as_deref().map(Trust::only).transpose()?)?;
        Ok(Client { channel: Bearer::new(&self.token)?.on(channel) })
    }
}

/// What [`Client::produce`] wrote.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Produced {
    /// How many records.
    pub records: u64,
    /// Names the last record written to each partition.
    pub mark: String,
}

impl Client {
    /// Takes a URL such as `http://127.0.0.1:7420`, or a comma-separated list to fail over among.
    /// It connects when first used, and must be made inside a Tokio runtime.
    pub fn new(servers: &str) -> Result<Self> {
        Self::builder(servers).build()
    }

    /// The same, with a token or an authority for TLS.
    pub fn builder(servers: &str) -> ClientBuilder {
        ClientBuilder { servers: servers.into(), token: String::new(), tls_ca: None }
    }

    /// Makes a stream. It fails with [`Reason::StreamExists`] if there is one of that name.
    pub async fn create_stream(&self, stream: &str, partitions: u32) -> Result<()> {
        let request = CreateStreamRequest { stream: stream.into(), partitions: Some(partitions), settings: None };
        self.call(request, |request| async { self.streams().create_stream(request).await }).await.map(drop)
    }

    /// Writes records in order, and returns once all are durable. On the embedded log, a missing stream is made.
    ///
    /// They are sent about a megabyte at a time. If some were written before a failure, the error's reason is
    /// [`Reason::PartlyWritten`], and [`Error::written`] counts them. Part of the request that failed may be written too.
    pub async fn produce(&self, stream: &str, records: impl IntoIterator<Item = NewRecord>) -> Result<Produced> {
        let (mut records, mut count, mut mark) = (records.into_iter().peekable(), 0, Mark::default());
        let write_all = async {
            while records.peek().is_some() {
                let requests =
                    std::iter::from_fn(|| records.peek().is_some().then(|| fill_request(stream, &mut records)));
                let requests = requests.take(REQUESTS_AHEAD).collect::<Result<Vec<_>>>()?;
                for request in requests {
                    let response =
                        self.call(request, |request| async { self.streams().produce(request).await }).await?;
                    count += response.records;
                    mark.merge(response.mark.parse()?);
                }
            }
            Ok::<_, Error>(())
        };
        match write_all.await {
            Ok(()) => Ok(Produced { records: count, mark: mark.to_string() }),
            Err(error) if count > 0 => Err(error.after_writing(count)),
            Err(error) => Err(error),
        }
    }
}

fn fill_request(stream: &str, records: &mut Peekable<impl Iterator<Item = NewRecord>>) -> Result<ProduceRequest> {
    let mut request =
        ProduceRequest::from(rest::ProduceRequest { stream: stream.into(), create: true, ..Default::default() });
    while let Some(NewRecord(record)) =
        records.next_if(|_| request.records.bytes() + RECORD_ROOM * request.records.len() < REQUEST_BYTES)
    {
        limits::check_record_size(record.size())?;
        if request.records.is_empty() {
            let likely_bytes = (records.size_hint().0 + 1).saturating_mul(record.size() + RECORD_ROOM);
            request.records.reserve(likely_bytes.min(REQUEST_BYTES));
        }
        request.records.add(&record);
    }
    Ok(request)
}

/// Runs something that is safe to repeat, and again if its connection breaks.
pub async fn repeating<T, F: Future<Output = Result<T>>>(mut run: impl FnMut() -> F) -> Result<T> {
    let mut backoff = RETRY_BACKOFF;
    let mut interruption = None;
    loop {
        let error = match run().await {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        match (error.reason(), interruption) {
            (Reason::Interrupted, _) if backoff.pauses_taken() < TRIES => interruption = Some(error),
            // `Unavailable` would promise that no try was carried out. Its message is still what names the cause.
            (Reason::Unavailable, Some(interruption)) => {
                return Err(Error::new(Reason::Interrupted, format!("{interruption}. On trying again: {error}")));
            }
            _ => return Err(error),
        }
        backoff.wait_with_jitter().await;
    }
}

#[doc(hidden)]
impl Client {
    pub fn with_dial(dial: Dial) -> Self {
        Self { channel: Bearer::default().on(Channel::to_one(http::Uri::from_static("http://localhost"), dial, false)) }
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

    /// Makes a call that is safe to repeat, and makes it again even if it may have been carried out.
    pub async fn call_safely<R: Clone, T, F>(&self, request: R, call: impl Fn(R) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        repeating(|| self.call(request.clone(), &call)).await
    }

    /// Makes a call, and makes it again only if it is known not to have been carried out.
    pub async fn call<R: Clone, T, F>(&self, request: R, call: impl Fn(R) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let mut backoff = RETRY_BACKOFF;
        loop {
            match call(request.clone()).await.map_err(explain) {
                Err(error) if error.reason() == Reason::Unavailable && backoff.pauses_taken() < TRIES => {
                    backoff.wait_with_jitter().await
                }
                result => return result.map(Response::into_inner),
            }
        }
    }
}
