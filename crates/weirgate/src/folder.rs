//! Lets several processes use one data folder.
//!
//! Only one process can hold the folder's lock. That process, the *holder*, runs a node and serves it on a Unix socket
//! in the folder. Other commands connect to the socket.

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
/// A new connection waits this long for the holder's first bytes.
const GREETING_WAIT: Duration = Duration::from_secs(10);

/// Opens `folder`, and returns it with a short path to its socket. The path is valid only while the `File` is open.
///
/// A socket's path may have only about 100 bytes, so this one goes through the folder's file descriptor.
fn short_socket_path(folder: &Path) -> io::Result<(File, PathBuf)> {
    let open_folder = File::open(folder)?;
    let path = format!("/proc/self/fd/{}/{SOCKET}", open_folder.as_raw_fd()).into();
    Ok((open_folder, path))
}

/// Takes the folder's lock, starts a node on the folder, and serves the node on the folder's socket.
///
/// Fails with [`Reason::Unavailable`] if another process holds the folder.
pub async fn hold(folder: &Path, config: Config) -> Result<Node, Error> {
    let log = Embedded::open(folder).map_err(from_log)?;
    let node = Node::open(Arc::new(log), Config { folder: Some(folder.into()), ..config }).await?;
    let node = node.join().await?;
    let listener = bind_socket(folder).map_err(|error| {
        let socket = folder.join(SOCKET);
        let message = format!("cannot make the socket {}: {error}; use a folder on a local disk", socket.display());
        Error::new(Reason::StorageFailed, message)
    })?;
    node.serve_unix(listener);
    Ok(node)
}

/// Creates the folder's socket, in place of any that an earlier holder has left.
fn bind_socket(folder: &Path) -> io::Result<UnixListener> {
    let (_open_folder, path) = short_socket_path(folder)?;
    let _ = fs::remove_file(&path);
    UnixListener::bind(path)
}

/// Connects to the folder's socket, and returns once the holder has accepted the connection.
pub async fn connect(folder: &Path) -> io::Result<UnixStream> {
    let (_open_folder, path) = short_socket_path(folder)?;
    let stream = UnixStream::connect(path).await?;
    // Wait for the holder to send something first. A holder that is stopping may never accept the connection, and the
    // client could not tell whether a call that it had already sent was carried out.
    let readiness = tokio::time::timeout(GREETING_WAIT, stream.ready(Interest::READABLE)).await??;
    if readiness.is_read_closed() {
        return Err(io::ErrorKind::ConnectionReset.into());
    }
    Ok(stream)
}
