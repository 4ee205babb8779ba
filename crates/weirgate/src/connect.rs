//! Reaches a server, or a data folder through whoever holds it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use futures::FutureExt;
use tokio::sync::Mutex;
use weirgate_api::{Error, Reason};
use weirgate_client::internal;
use weirgate_client::{Client, ClientBuilder};
use weirgate_node::{Config, LocalReader, Node};

use crate::flags::Target;
use crate::folder;

/// It has no scheme, so that an authority for TLS is not ignored.
const DEFAULT_SERVER: &str = "127.0.0.1:7420";
/// How long the folder's holder may take to start or stop.
const HOLDER_WAIT: Duration = Duration::from_secs(10);
const SLOW_HOLDER: Duration = Duration::from_secs(2);

pub struct Connection {
    pub client: Client,
    local: Option<Arc<Local>>,
    /// A node that runs for as long as the command.
    own: Option<Node>,
}

struct Local {
    folder: PathBuf,
    holding: Mutex<Holding>,
}

enum Holding {
    No,
    Yes(Node),
    Closed,
}

impl Connection {
    pub fn open(target: Target, makes_folder: bool) -> anyhow::Result<Self> {
        match target {
            Target { server: Some(_), data: Some(_), .. } => {
                Err(Error::invalid("give --server or --data, not both").into())
            }
            Target { data: Some(folder), .. } => {
                let advice = "check the path; `weirgate produce` and `weirgate stream create` make one";
                anyhow::ensure!(
                    makes_folder || weirgate_log_embedded::Embedded::is_at(&folder),
                    "{} is not a data folder; {advice}",
                    folder.display()
                );
                Ok(Self::to_folder(&folder))
            }
            Target { ref server, ref token, .. } => {
                let or_variable = |flag: &Option<String>, name| {
                    flag.clone().or_else(|| crate::flags::variable(name).map(|value| value.to_string_lossy().into()))
                };
                let client =
                    Client::builder(or_variable(server, "WEIRGATE_SERVER").as_deref().unwrap_or(DEFAULT_SERVER))
                        .token(or_variable(token, "WEIRGATE_TOKEN").unwrap_or_default().trim());
                let client = target.authority().into_iter().fold(client, ClientBuilder::tls_ca).build()?;
                Ok(Self { client, local: None, own: None })
            }
        }
    }

    pub fn to_folder(folder: &Path) -> Self {
        let local = Arc::new(Local { folder: folder.into(), holding: Mutex::new(Holding::No) });
        let dialled = local.clone();
        Self {
            client: Client::with_dial(Arc::new(move || dialled.clone().dial().boxed())),
            local: Some(local),
            own: None,
        }
    }

    pub fn to_own(node: Node) -> Self {
        Self { client: node.client(), local: None, own: Some(node) }
    }

    /// In a data folder a reader leaves a mark, which spares its successor the wait for its lease.
    pub fn mark(&self) -> anyhow::Result<Option<LocalReader>> {
        self.local
            .as_ref()
            .map(|local| LocalReader::new(&local.folder))
            .transpose()
            .context("cannot write in the data folder")
    }

    /// Whether the node is in this process, so that only this process's end would restart it.
    pub async fn is_to_itself(&self) -> bool {
        match &self.local {
            Some(local) => matches!(*local.holding.lock().await, Holding::Yes(_)),
            None => self.own.is_some(),
        }
    }

    /// What to add to a command that is suggested to the user.
    pub fn flags(&self) -> String {
        match (&self.local, &self.own) {
            (Some(local), _) => format!(" --data {}", local.folder.display()),
            (_, Some(_)) => " (it needs a node, such as `weirgate serve --kafka`)".into(),
            _ => String::new(),
        }
    }

    pub async fn close(self) {
        drop(self.client);
        if let Some(node) = self.own {
            node.stop().await;
        }
        if let Some(local) = self.local
            && let Holding::Yes(node) = std::mem::replace(&mut *local.holding.lock().await, Holding::Closed)
        {
            node.stop().await;
        }
    }
}

impl Local {
    /// Takes the folder if it is free. So when its holder exits, a command that was using it carries on.
    async fn dial(self: Arc<Self>) -> Result<Box<dyn internal::Connection>, Error> {
        let (mut holding, started) = (self.holding.lock().await, Instant::now());
        loop {
            let refusal = match *holding {
                Holding::No => {
                    folder::hold(&self.folder, Config::default()).await.map(|node| *holding = Holding::Yes(node)).err()
                }
                Holding::Yes(_) | Holding::Closed => None,
            };
            let connecting = folder::connect(&self.folder);
            let warning = async {
                tokio::time::sleep(SLOW_HOLDER).await;
                refusal.iter().for_each(|_| {
                    tracing::warn!(
                        "waiting for the process in {}, which holds the folder and may be suspended",
                        self.folder.join("lock").display()
                    )
                });
                std::future::pending().await
            };
            let connected = tokio::select! { connected = connecting => connected, never = warning => never };
            match (refusal, connected) {
                (Some(error), _) if error.reason() != Reason::Unavailable => return Err(error),
                (_, Ok(stream)) => return Ok(Box::new(stream)),
                (Some(_), Err(_)) if started.elapsed() < HOLDER_WAIT => {
                    tokio::time::sleep(Duration::from_millis(10)).await
                }
                (refusal, Err(error)) => {
                    let message = format!("cannot reach the weirgate that holds {} ({error})", self.folder.display());
                    return Err(refusal.unwrap_or_else(|| Error::new(Reason::Unavailable, message)));
                }
            }
        }
    }
}
