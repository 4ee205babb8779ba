//! A minimal HTTP client, which takes little time from the cores that it shares with the server.

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

/// The blank line between a response's headers and its body.
const END_OF_HEAD: &str = "\r\n\r\n";

/// One HTTP/1.1 connection, which makes one call at a time.
pub struct Http {
    stream: TcpStream,
    /// The bytes of the latest response. Every call reuses this buffer.
    response: Vec<u8>,
}

impl Http {
    pub async fn connect(address: &str) -> Result<Self> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        Ok(Self { stream, response: Vec::with_capacity(4096) })
    }

    /// Makes a call, and returns the body of its response. Fails unless that has a length and the status 200.
    pub async fn call(&mut self, method_and_path: &str, body: &str) -> Result<&str> {
        self.send_request(method_and_path, body).await?;
        self.response.clear();
        let body_start = loop {
            let bytes_read = self.stream.read_buf(&mut self.response).await?;
            ensure!(bytes_read > 0, "the server hung up");
            if let Some(start) = find_whole_body(&self.response)? {
                break start;
            }
        };
        Ok(str::from_utf8(&self.response[body_start..])?)
    }

    async fn send_request(&mut self, method_and_path: &str, body: &str) -> Result<()> {
        let length = body.len();
        let request =
            format!("{method_and_path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length}\r\n\r\n{body}");
        self.stream.write_all(request.as_bytes()).await?;
        Ok(())
    }

    /// Sends a request to the SQL route, and returns each row of the answer as a list of values.
    pub async fn sql(&mut self, request: serde_json::Value) -> Result<Vec<Vec<serde_json::Value>>> {
        let answer: serde_json::Value = serde_json::from_str(self.call("POST /v1/sql", &request.to_string()).await?)?;
        let rows = answer["rows"].as_array().into_iter().flatten().filter_map(|row| row.as_object());
        Ok(rows.map(|row| row.values().cloned().collect()).collect())
    }
}

/// Returns the index at which the body of a response starts, or `None` if the response has not all arrived yet.
/// Fails if the response has no length, or is whole and has a status other than 200.
fn find_whole_body(response: &[u8]) -> Result<Option<usize>> {
    let Some((head, body)) = str::from_utf8(response)?.split_once(END_OF_HEAD) else { return Ok(None) };
    let mut headers = head.lines().filter_map(|line| line.split_once(": "));
    let header = headers.find(|(name, _)| name.eq_ignore_ascii_case("content-length"));
    let (_, length) = header.context("the response has no length")?;
    if body.len() != length.parse::<usize>()? {
        return Ok(None);
    }
    ensure!(head.starts_with("HTTP/1.1 200"), "{body}");
    Ok(Some(head.len() + END_OF_HEAD.len()))
}
