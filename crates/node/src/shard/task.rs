//! Keeps a shard owned for as long as it falls to this node. After any failed commit it drops its memory, claims
//! again and replays.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio_util::task::TaskTracker;
use weirgate_api::{Error, Reason};
use weirgate_dispatch::Link;

use super::owner::{Ending, Home, Owner};
use super::{Command, Handle, MAILBOX, ReaderLink};
use crate::cluster::Roster;
use crate::error::interrupted;

const CLAIM_AGAIN_AFTER: Duration = Duration::from_secs(1);
/// Being fenced mostly means that the shard is another's now, which the catalog is about to say.
const CLAIM_AGAIN_AFTER_FENCE: Duration = Duration::from_millis(100);
/// Commands wait this long for a claim. After that they are refused, so that a full mailbox holds up no other shard.
const CLAIM_WAIT: Duration = Duration::from_secs(1);

pub enum Standing {
    Elsewhere,
    Claiming,
    Owned,
    Failed(Error),
}

struct Keeper {
    home: Home,
    commands: mpsc::Receiver<Command>,
    roster: watch::Receiver<Arc<Roster>>,
    standing: watch::Sender<Standing>,
    /// Readers whose credit and messages were lost with the memory, so that they must start afresh.
    stale_links: BTreeMap<Link, Arc<ReaderLink>>,
    /// Readers that attached while the shard seemed to be elsewhere. A reader's call restarts when a shard moves. If
    /// the call saw this one move here before this task did, no move is left to restart it, so this task must.
    /// They are apart from `stale_links`, which are closed at any change of the roster, even one that moves no shard.
    early_links: BTreeMap<Link, Arc<ReaderLink>>,
}

pub fn start(home: Home, tasks: &TaskTracker) -> Handle {
    let ((mailbox, commands), (standing, watched)) = (mpsc::channel(MAILBOX), watch::channel(Standing::Elsewhere));
    let roster = home.catalog.roster.subscribe();
    let keeper =
        Keeper { roster, home, commands, standing, stale_links: BTreeMap::new(), early_links: BTreeMap::new() };
    tasks.spawn(keeper.run());
    Handle { mailbox, standing: watched }
}

impl Keeper {
    async fn run(mut self) {
        let (node, shard) = (self.home.node, self.home.index);
        loop {
            let Some(term) = self.roster.borrow_and_update().term_of(node, shard) else {
                self.standing.send_replace(Standing::Elsewhere);
                self.close_stale_links();
                let moved = Error::new(Reason::Unavailable, format!("shard {} is moving to another node", shard + 1));
                match self.refuse(&moved, Duration::MAX).await {
                    true => continue,
                    false => return,
                }
            };
            self.stale_links.append(&mut self.early_links);
            let error = match self.own(term).await {
                Ok(Ending::Stopped) => return,
                Ok(Ending::Moved) => continue,
                Err(error) => error,
            };
            let was_fenced = error == interrupted();
            if !was_fenced
                && !matches!(self.standing.send_replace(Standing::Failed(error.clone())), Standing::Failed(_))
            {
                tracing::error!("shard {} cannot record progress, and tries again: {error}", shard + 1);
            }
            let refusal = if error.is_transient() { Error::new(Reason::Unavailable, error.to_string()) } else { error };
            if !self.refuse(&refusal, if was_fenced { CLAIM_AGAIN_AFTER_FENCE } else { CLAIM_AGAIN_AFTER }).await {
                return;
            }
            let _ = self.home.catalog.sync().await;
        }
    }

    async fn own(&mut self, term: u64) -> crate::Result<Ending> {
        let (node, shard) = (self.home.node, self.home.index);
        self.standing.send_if_modified(|now| {
            !matches!(now, Standing::Failed(_))
                && !matches!(std::mem::replace(now, Standing::Claiming), Standing::Claiming)
        });
        let mut roster = self.roster.clone();
        let mut moved =
            std::pin::pin!(async move { _ = roster.wait_for(|now| now.term_of(node, shard) != Some(term)).await });
        let claim = Owner::claim(self.home.clone());
        let refuse_until_stopped = async {
            tokio::time::sleep(CLAIM_WAIT).await;
            let slow = Error::new(Reason::Unavailable, format!("shard {} is still being claimed", shard + 1));
            while self.refuse(&slow, CLAIM_WAIT).await {}
        };
        let mut owner = tokio::select! {
            owner = claim => owner?,
            () = refuse_until_stopped => return Ok(Ending::Stopped),
            () = &mut moved => return Ok(Ending::Moved),
        };
        if let Standing::Failed(_) = self.standing.send_replace(Standing::Owned) {
            tracing::info!("shard {} records progress again", shard + 1);
        }
        self.close_stale_links();
        let ending = owner.run(&mut self.commands, moved).await;
        self.stale_links = owner.into_links().map(|link| (link.id, link)).collect();
        ending
    }

    fn close_stale_links(&mut self) {
        for link in std::mem::take(&mut self.stale_links).into_values() {
            link.close(Error::new(Reason::Unavailable, "a shard was claimed or has moved"));
        }
    }

    fn is_elsewhere(&self) -> bool {
        matches!(*self.standing.borrow(), Standing::Elsewhere)
    }

    /// Answers every question with `error`, until the time is up or the roster changes. It drops what readers send, and
    /// keeps those that attach, to restart them later. It returns false if the shard is to stop.
    async fn refuse(&mut self, error: &Error, time: Duration) -> bool {
        let mut time_is_up = std::pin::pin!(tokio::time::sleep(time));
        loop {
            let command = tokio::select! {
                biased;
                _ = self.roster.changed() => return true,
                () = &mut time_is_up => return true,
                command = self.commands.recv() => command,
            };
            match command {
                None | Some(Command::Stop) => return false,
                Some(Command::Ask(question)) => question(Err(error.clone()), 0)(),
                Some(Command::Attach(link)) if self.is_elsewhere() => _ = self.early_links.insert(link.id, link),
                Some(Command::Attach(link)) => _ = self.stale_links.insert(link.id, link),
                Some(Command::Detach(gone)) => {
                    self.stale_links.remove(&gone.id);
                    self.early_links.remove(&gone.id);
                }
                Some(_) => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use weirgate_deadline::Deadline;
    use weirgate_log::{Log, StreamLayout};
    use weirgate_log_embedded::Embedded;

    use super::*;
    use crate::catalog::{Catalog, GroupKey};
    use crate::cluster::{Member, Stage};
    use crate::shard::{Resources, Shards};

    #[tokio::test]
    async fn a_reader_that_attached_before_the_shard_came_starts_afresh() {
        const NODE: u64 = 7;
        let _deadline = Deadline::after(Duration::from_secs(20));
        let folder = tempfile::tempdir().unwrap();
        let log = Arc::new(Embedded::open(folder.path()).unwrap());
        let journal = log.create_stream("journal", StreamLayout::new(2, 1 << 20)).await.unwrap();
        let catalog = Arc::new(Catalog::read(log.clone(), &journal).await.unwrap());
        catalog.begin(1).await.unwrap();
        let shards = Shards::start(&Arc::new(Resources::new(log, "cluster")), &catalog, &journal, NODE);

        let group = GroupKey { stream_id: journal.id, name: "g".into() };
        let (link, _outgoing) = ReaderLink::new(Link { reader: 1, connection: 1 }, group, 1);
        let link = Arc::new(link);
        shards.attach(&link).await;
        // Commands are handled in order, so this answer also shows that the task has seen the reader.
        assert!(shards.ask(0, |_, _| ()).await.is_err(), "no node owns the shard yet");

        let member = Member { id: NODE, stage: Stage::Live.into(), ..Member::default() };
        catalog.change_members(|members| members.admit(0, member));
        assert_eq!(link.closed().await.reason(), Reason::Unavailable);
    }
}
