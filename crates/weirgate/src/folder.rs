//! Whoever holds a data folder serves it on a socket there, so that other commands can use it too.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::io::Interest;
use tokio::net::{UnixListener, UnixStream};
use weirgate_api::{Error, Reason};
use weirgate_log_embedded::Embedded;
use weirgate_node::{Config, Node, from_log};

const SOCKET: &str = "node.sock";
const GREETING_WAIT: Duration = Duration::from_secs(10);

/// A socket's path may have only about 100 bytes, so the folder is reached through a descriptor of it.
fn socket_in(folder: &Path) -> io::Result<(File, PathBuf)> {
    let folder = File::open(folder)?;
    let path = format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd()).into();
    Ok((folder, path))
}

/// Fails with [`Reason::Unavailable`] if another process holds the folder.
pub async fn hold(folder: &Path, config: Config) -> Result<Node, Error> {
    let log = Embedded::open(folder).map_err(from_log)?;
    let node = Node::open(Arc::new(log), Config { folder: Some(folder.into()), ..config }).await?.join().await?;
    let listen = || {
        let (_folder, path) = socket_in(folder)?;
        let _ = fs::remove_file(&path);
        UnixListener::bind(path)
    };
    let cannot_listen = |error| {
        format!("cannot make the socket {}: {error}; use a folder on a local disk", folder.join(SOCKET).display())
    };
    node.serve_unix(listen().map_err(|error| Error::new(Reason::StorageFailed, cannot_listen(error)))?);
    Ok(node)
}

pub async fn connect(folder: &Path) -> io::Result<UnixStream> {
    let (_folder, path) = socket_in(folder)?;
    let stream = UnixStream::connect(path).await?;
    // A holder that is stopping may never accept it, and a call sent meanwhile would be in doubt.
    let greeting = tokio::time::timeout(GREETING_WAIT, stream.ready(Interest::READABLE)).await??;
    if greeting.is_read_closed() { Err(io::ErrorKind::ConnectionReset.into()) } else { Ok(stream) }
}
