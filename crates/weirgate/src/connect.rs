//! Connects a command to a node: a server, the process that holds a data folder, or a node inside this process.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use futures::FutureExt;
use tokio::net::UnixStream;
use tokio::sync::Mutex;
use weirgate_api::{Error, Reason};
use weirgate_client::{Client, internal};
use weirgate_log_embedded::Embedded;
use weirgate_log_kafka::GivenSettings;
use weirgate_node::{Config, LocalReader, Node};
use weirgate_registry::Registry;

use crate::flags::{Target, env_var};
use crate::{folder, registry};

/// Commands call this address by default. It has no scheme, so that it means TLS if `--tls-ca` is given.
const DEFAULT_SERVER: &str = "127.0.0.1:7420";
/// A command keeps trying for this long while the process that holds its data folder is starting or stopping.
const HOLDER_WAIT: Duration = Duration::from_secs(10);
const HOLDER_RETRY_PAUSE: Duration = Duration::from_millis(10);
/// The user is warned once the process that holds the data folder has left a connection unanswered for this long.
const SLOW_HOLDER_WARNING_AFTER: Duration = Duration::from_secs(2);

/// Says what a command does if `--data` names a path that is not a data folder.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnMissingFolder {
    Create,
    Fail,
}

/// Holds a command's client, and any node that this process runs for it. Call [`Self::close`] to stop that node.
pub struct Connection {
    pub client: Client,
    /// This is set if the client connects through the folder of `--data`.
    data_folder: Option<Arc<DataFolder>>,
    /// This is set if the command has started a node itself. The node runs for as long as the command does.
    own_node: Option<Node>,
}

/// Connects a client to the node of a data folder. This process runs that node if no other process does.
struct DataFolder {
    path: PathBuf,
    /// The node uses this registry if it runs in this process.
    registry: Option<Arc<Registry>>,
    ownership: Mutex<Ownership>,
}

/// Says whether this process holds a data folder's lock.
enum Ownership {
    /// This process has not taken the lock. It tries to, each time that the client dials.
    NotHeld,
    /// This process holds the lock, and runs this node on the folder.
    Held(Node),
    /// The connection has been closed, so the lock must not be taken again.
    Closed,
}

impl Connection {
    /// Prepares a client for the server or the data folder that `target` names. It connects at its first call.
    ///
    /// `given` has the settings of `-F` and `-X`, if the command has any. Only those of a schema registry are used.
    pub fn open(
        target: Target,
        given: Option<&GivenSettings>,
        on_missing_folder: OnMissingFolder,
    ) -> anyhow::Result<Self> {
        let Some(folder) = &target.data else {
            if target.schema_registry.is_some() || given.is_some() {
                let advice = "give it to `weirgate serve`, and leave it out here";
                return Err(Error::invalid(format!("a server has its own schema registry; {advice}")).into());
            }
            return Self::to_server(&target);
        };
        if target.server.is_some() {
            return Err(Error::invalid("give --server or --data, not both").into());
        }
        if on_missing_folder == OnMissingFolder::Fail && !Embedded::is_at(folder) {
            let advice = "check the path; `weirgate produce` and `weirgate stream create` make one";
            anyhow::bail!("{} is not a data folder; {advice}", folder.display());
        }
        Ok(Self::to_folder(folder, registry::open(&target, given)?))
    }

    fn to_server(target: &Target) -> anyhow::Result<Self> {
        let server = flag_or_env_var(target.server.as_deref(), "WEIRGATE_SERVER");
        let token = flag_or_env_var(target.token.as_deref(), "WEIRGATE_TOKEN").unwrap_or_default();
        let mut builder = Client::builder(server.as_deref().unwrap_or(DEFAULT_SERVER)).token(token.trim());
        if let Some(file) = target.tls_ca_file() {
            builder = builder.tls_ca(file);
        }
        Ok(Self { client: builder.build()?, data_folder: None, own_node: None })
    }

    fn to_folder(path: &Path, registry: Option<Arc<Registry>>) -> Self {
        let data_folder =
            Arc::new(DataFolder { path: path.into(), registry, ownership: Mutex::new(Ownership::NotHeld) });
        let folder_to_dial = data_folder.clone();
        let client = Client::with_dial(Arc::new(move || folder_to_dial.clone().dial().boxed()));
        Self { client, data_folder: Some(data_folder), own_node: None }
    }

    /// Connects to a node that runs in this process. Closing the connection stops the node.
    pub fn to_own_node(node: Node) -> Self {
        Self { client: node.client(), data_folder: None, own_node: Some(node) }
    }

    /// Creates a reader's lock file in the data folder. Returns `None` if the connection is not to a data folder.
    ///
    /// The lock shows the node when the reader has died, so the next reader need not wait for its lease to run out.
    pub fn create_reader_lock(&self) -> anyhow::Result<Option<LocalReader>> {
        let Some(data_folder) = &self.data_folder else { return Ok(None) };
        let lock = LocalReader::new(&data_folder.path).context("cannot write in the data folder")?;
        Ok(Some(lock))
    }

    /// Returns true if the node runs in this process, and so cannot be restarted unless this process ends.
    pub async fn is_node_in_this_process(&self) -> bool {
        match &self.data_folder {
            Some(data_folder) => matches!(*data_folder.ownership.lock().await, Ownership::Held(_)),
            None => self.own_node.is_some(),
        }
    }

    /// Returns the text to append to a command that a message suggests, so that the command reaches the same data.
    pub fn hint_suffix(&self) -> String {
        if let Some(data_folder) = &self.data_folder {
            format!(" --data {}", data_folder.path.display())
        } else if self.own_node.is_some() {
            " (it needs a node, such as `weirgate serve --kafka`)".into()
        } else {
            String::new()
        }
    }

    /// Drops the client, and stops the node if it runs in this process.
    pub async fn close(self) {
        drop(self.client);
        if let Some(node) = self.own_node {
            node.stop().await;
        }
        if let Some(data_folder) = self.data_folder {
            let mut ownership = data_folder.ownership.lock().await;
            if let Ownership::Held(node) = std::mem::replace(&mut *ownership, Ownership::Closed) {
                node.stop().await;
            }
        }
    }
}

/// Returns the flag's value if it was given, and otherwise that of the environment variable `name`.
fn flag_or_env_var(flag: Option<&str>, name: &str) -> Option<String> {
    match flag {
        Some(value) => Some(value.to_owned()),
        None => env_var(name).map(|value| value.to_string_lossy().into_owned()),
    }
}

impl DataFolder {
    /// Connects to the folder's socket, after starting a node on the folder if no process holds it.
    ///
    /// The client dials again whenever its connection breaks. So when the holder exits, a command that was using the
    /// holder's node takes the folder over and carries on.
    async fn dial(self: Arc<Self>) -> Result<Box<dyn internal::Connection>, Error> {
        let mut ownership = self.ownership.lock().await;
        let started = Instant::now();
        loop {
            let mut hold_error = None;
            if matches!(*ownership, Ownership::NotHeld) {
                let config = Config { registry: self.registry.clone(), ..Config::default() };
                match folder::hold(&self.path, config).await {
                    Ok(node) => *ownership = Ownership::Held(node),
                    Err(error) => hold_error = Some(error),
                }
            }
            let connected = if hold_error.is_some() {
                self.connect_to_other_process().await
            } else {
                folder::connect(&self.path).await
            };
            match (hold_error, connected) {
                // `Unavailable` only means that another process holds the folder. Any other error is final.
                (Some(error), _) if error.reason() != Reason::Unavailable => return Err(error),
                (_, Ok(stream)) => return Ok(Box::new(stream)),
                (Some(_), Err(_)) if started.elapsed() < HOLDER_WAIT => tokio::time::sleep(HOLDER_RETRY_PAUSE).await,
                (Some(error), Err(_)) => return Err(error),
                (None, Err(error)) => {
                    let message = format!("cannot reach the weirgate that holds {} ({error})", self.path.display());
                    return Err(Error::new(Reason::Unavailable, message));
                }
            }
        }
    }

    /// Connects to the process that holds the folder, and warns the user if that process is slow to answer.
    async fn connect_to_other_process(&self) -> io::Result<UnixStream> {
        let warn_if_slow = async {
            tokio::time::sleep(SLOW_HOLDER_WARNING_AFTER).await;
            tracing::warn!(
                "waiting for the process in {}, which holds the folder and may be suspended",
                self.path.join("lock").display()
            );
            std::future::pending().await
        };
        tokio::select! {
            connected = folder::connect(&self.path) => connected,
            never = warn_if_slow => never,
        }
    }
}
