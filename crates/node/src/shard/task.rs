//! Keeps a shard owned: after any failed commit it drops its memory, claims again and replays.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_util::task::TaskTracker;
use weirgate_api::{Error, Reason};

use super::owner::{Home, Owner};
use super::{Command, Handle, MAILBOX, ReaderLink};
use crate::Result;

const CLAIM_AGAIN_AFTER: Duration = Duration::from_secs(1);

pub async fn start(home: Home, tasks: &TaskTracker) -> Result<Handle> {
    // Spawned, so that shards replay side by side.
    let owner = tokio::spawn(Owner::claim(home.clone())).await.map_err(|_| crate::error::interrupted())??;
    let (mailbox, commands) = mpsc::channel(MAILBOX);
    let failure = Arc::new(Mutex::new(None));
    tasks.spawn(run(home, owner, commands, failure.clone()));
    Ok(Handle { mailbox, failure })
}

async fn run(home: Home, mut owner: Owner, mut commands: mpsc::Receiver<Command>, failure: Arc<Mutex<Option<Error>>>) {
    while let Err(mut error) = owner.run(&mut commands).await {
        tracing::error!("shard {} cannot record progress, and tries again: {error}", home.partition.index);
        let mut links = owner.into_links();
        owner = loop {
            *failure.lock() = Some(error.clone());
            if !refuse_for_a_while(&mut commands, &error, &mut links).await {
                return;
            }
            match Owner::claim(home.clone()).await {
                Ok(owner) => break owner,
                Err(next) => error = next,
            }
        };
        *failure.lock() = None;
        tracing::info!("shard {} records progress again", home.partition.index);
        // Their credit and their seats' messages were lost with the memory, so they must start afresh.
        links.iter().for_each(|link| link.close(Error::new(Reason::Unavailable, "a shard was claimed again")));
    }
}

/// False if the shard is to stop.
async fn refuse_for_a_while(
    commands: &mut mpsc::Receiver<Command>,
    error: &Error,
    links: &mut Vec<Arc<ReaderLink>>,
) -> bool {
    let until = tokio::time::Instant::now() + CLAIM_AGAIN_AFTER;
    while let Ok(command) = tokio::time::timeout_at(until, commands.recv()).await {
        match command {
            None | Some(Command::Stop) => return false,
            Some(Command::Ask(question)) => question(Err(error.clone()), 0)(),
            Some(Command::Attach(link)) => links.push(link),
            Some(Command::Detach(gone)) => links.retain(|link| link.id != gone.id),
            Some(Command::Reconcile(..) | Command::Requests(..) | Command::Credit(_)) => {}
        }
    }
    true
}
