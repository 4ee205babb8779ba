//! The least that an HTTP client can be, so that it takes little of the cores that it shares with the server.

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

pub struct Http(TcpStream, Vec<u8>);

impl Http {
    pub async fn connect(address: &str) -> Result<Self> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        Ok(Self(stream, Vec::with_capacity(4096)))
    }

    /// Gives the body of a response that has a length, and the status 200.
    pub async fn call(&mut self, method_and_path: &str, body: &str) -> Result<&str> {
        let Self(stream, response) = self;
        stream
            .write_all(
                format!(
                    "{method_and_path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {}\r\n\r\n{body}",
                    body.len()
                )
                .as_bytes(),
            )
            .await?;
        response.clear();
        let start = loop {
            ensure!(stream.read_buf(response).await? > 0, "the server hung up");
            if let Some((head, body)) = str::from_utf8(response)?.split_once("\r\n\r\n") {
                let mut headers = head.lines().filter_map(|line| line.split_once(": "));
                let length = headers.find(|(name, _)| name.eq_ignore_ascii_case("content-length"));
                if body.len() == length.context("the response has no length")?.1.parse::<usize>()? {
                    ensure!(head.starts_with("HTTP/1.1 200"), "{body}");
                    break head.len() + 4;
                }
            }
        };
        Ok(str::from_utf8(&response[start..])?)
    }

    /// A list of values for each row.
    pub async fn sql(&mut self, request: serde_json::Value) -> Result<Vec<Vec<serde_json::Value>>> {
        let answer: serde_json::Value = serde_json::from_str(self.call("POST /v1/sql", &request.to_string()).await?)?;
        let rows = answer["rows"].as_array().into_iter().flatten().filter_map(|row| row.as_object());
        Ok(rows.map(|row| row.values().cloned().collect()).collect())
    }
}
