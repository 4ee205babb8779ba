//! Runs a small HTTP or HTTPS server on loopback, which answers as a test tells it to.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

/// A server that is told to answer with this status never answers.
pub const SILENCE: u16 = 0;

/// This gives the status and the body for a path. The body of a redirect is also its location.
type Answers = dyn Fn(&str) -> (u16, String) + Send + Sync;

#[derive(Clone)]
pub struct Mock {
    pub url: String,
    /// These are the heads of the requests so far.
    requests: Arc<Mutex<Vec<String>>>,
    answers: Arc<Answers>,
}

impl Mock {
    pub async fn start(answers: impl Fn(&str) -> (u16, String) + Send + Sync + 'static) -> Self {
        Self::start_with(None, answers).await
    }

    pub async fn start_with(
        tls: Option<TlsAcceptor>,
        answers: impl Fn(&str) -> (u16, String) + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("{}://{}", if tls.is_some() { "https" } else { "http" }, listener.local_addr().unwrap());
        let mock = Self { url, requests: Arc::default(), answers: Arc::new(answers) };
        let server = mock.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let (server, tls) = (server.clone(), tls.clone());
                tokio::spawn(async move {
                    match tls {
                        Some(tls) => server.answer(tls.accept(stream).await?).await,
                        None => server.answer(stream).await,
                    }
                });
            }
        });
        mock
    }

    async fn answer(&self, stream: impl AsyncRead + AsyncWrite + Unpin) -> std::io::Result<()> {
        let mut stream = BufReader::new(stream);
        let mut head = String::new();
        while stream.read_line(&mut head).await? > "\r\n".len() {}
        self.requests.lock().push(head.clone());
        let (status, body) = (self.answers)(path_of(&head));
        if status == SILENCE {
            std::future::pending::<()>().await;
        }
        let location = if status == 307 { format!("location: {body}\r\n") } else { String::new() };
        let headers = format!("{location}connection: close\r\ncontent-length: {}\r\n", body.len());
        stream.write_all(format!("HTTP/1.1 {status} X\r\n{headers}\r\n{body}").as_bytes()).await?;
        stream.shutdown().await
    }

    pub fn paths(&self) -> Vec<String> {
        self.requests.lock().iter().map(|head| path_of(head).into()).collect()
    }

    pub fn last_request(&self) -> String {
        self.requests.lock().last().unwrap().clone()
    }
}

fn path_of(head: &str) -> &str {
    head.split(' ').nth(1).unwrap_or_default()
}
