//! Chooses the server that calls go to, and moves from a server that cannot serve to one that can.
//!
//! If there are several servers, the one in use is asked for its health once a second. Being able to connect is not
//! enough: a node that has lost Kafka still accepts connections, and the kernel accepts them for a node that is frozen.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::sleep;
use weirgate_tasks::catch_panic;

use super::server::{Health, Server};
use crate::{Error, Reason, Result};

const MAX_HEALTH_CHECK_RESTARTS: usize = 10;
const HEALTH_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A server has this long to say that it is healthy when the client is looking for a server to use.
const CANDIDATE_TIMEOUT: Duration = Duration::from_secs(1);
/// The server that is in use has this long to say that it is healthy, before the client looks for another.
const IN_USE_TIMEOUT: Duration = Duration::from_secs(3);
/// After the client has moved to another server, its calls to the old server have this long to end.
const HANG_UP_DELAY: Duration = Duration::from_secs(2);

/// All of a channel's servers, with the choice of the one that is in use.
pub struct Servers {
    all: Vec<Server>,
    choice: Mutex<Choice>,
    /// This lock is held while a server is being chosen, so that concurrent calls share one round of health checks.
    choosing: tokio::sync::Mutex<()>,
}

#[derive(Clone, Copy, Default)]
struct Choice {
    /// The index in [`Servers::all`] of the server that is in use.
    index: usize,
    /// This is false at the start, and after a call that did not reach a working server. The servers are then checked
    /// before the next call.
    is_trusted: bool,
}

impl Servers {
    pub fn new(all: Vec<Server>) -> Arc<Self> {
        Arc::new(Self { all, choice: Mutex::default(), choosing: Default::default() })
    }

    fn index_in_use(&self) -> usize {
        self.choice.lock().index
    }

    /// Returns the server that is in use, or `None` if the servers must be checked first. A lone server is never
    /// checked, since there is no other to choose.
    fn trusted_server(&self) -> Option<&Server> {
        let Choice { index, is_trusted } = *self.choice.lock();
        (is_trusted || self.all.len() == 1).then(|| &self.all[index])
    }

    /// Makes the next call check the servers' health before it is sent.
    pub fn doubt_choice(&self) {
        self.choice.lock().is_trusted = false;
    }

    /// Returns the server for the next call. Fails if the servers had to be checked, and none could be reached.
    pub async fn choose(self: &Arc<Self>) -> Result<&Server> {
        if let Some(server) = self.trusted_server() {
            return Ok(server);
        }
        let _choosing = self.choosing.lock().await;
        // Another call may have made the choice while this one waited for the lock.
        if let Some(server) = self.trusted_server() {
            return Ok(server);
        }
        let index = self.find_healthiest().await?;
        self.switch_to(index);
        Ok(&self.all[index])
    }

    /// Checks the servers in turn, beginning with the one in use, until one is serving. Returns the index of the
    /// healthiest, or an error that has each server's cause if none can be reached.
    async fn find_healthiest(&self) -> Result<usize> {
        let in_use = self.index_in_use();
        let mut best_index = in_use;
        let mut best_health = Health::Unreachable;
        let mut causes = Vec::new();
        for index in (in_use..self.all.len()).chain(0..in_use) {
            let health = match self.all[index].check_health(CANDIDATE_TIMEOUT).await {
                Ok(health) => health,
                Err(error) => {
                    causes.push(error.to_string());
                    Health::Unreachable
                }
            };
            // If the server in use is not serving, prefer any other that is equally healthy.
            let is_better = health < best_health || (health == best_health && best_index == in_use);
            if is_better {
                best_index = index;
                best_health = health;
            }
            if best_health == Health::Serving {
                break;
            }
        }
        if best_health == Health::Unreachable {
            return Err(Error::new(Reason::Unavailable, causes.join("\n")));
        }
        Ok(best_index)
    }

    /// Sends further calls to the server at `index`. If another server was in use, its connections are ended after a
    /// delay, so that long calls such as a reader's move too.
    fn switch_to(self: &Arc<Self>, index: usize) {
        let previous = std::mem::replace(&mut *self.choice.lock(), Choice { index, is_trusted: true });
        if previous.index == index {
            return;
        }
        let servers = Arc::downgrade(self);
        tokio::spawn(catch_panic("hang up on a server", async move {
            sleep(HANG_UP_DELAY).await;
            let Some(servers) = servers.upgrade() else { return };
            let is_in_use_again = servers.index_in_use() == previous.index;
            if !is_in_use_again {
                servers.all[previous.index].hang_up();
            }
        }));
    }

    /// Starts a task that keeps checking the server in use, and moves to another if that one is not serving.
    pub fn start_health_checks(self: &Arc<Self>) {
        let servers = Arc::downgrade(self);
        tokio::spawn(async move {
            // The checks keep no state of their own, so after a panic they simply start again. A runtime with no timers
            // would make them panic at once every time, so there is a limit.
            for _ in 0..MAX_HEALTH_CHECK_RESTARTS {
                if catch_panic("check the servers' health", Self::keep_checking(servers.clone())).await.is_ok() {
                    break;
                }
            }
        });
    }

    /// Takes a `Weak`, so that the checks do not keep the channel alive, and end when its last clone is dropped.
    async fn keep_checking(servers: Weak<Self>) {
        loop {
            sleep(HEALTH_CHECK_INTERVAL).await;
            let Some(servers) = servers.upgrade() else { return };
            let in_use = servers.index_in_use();
            if servers.all[in_use].is_serving(IN_USE_TIMEOUT).await {
                continue;
            }
            for index in (in_use + 1..servers.all.len()).chain(0..in_use) {
                if servers.all[index].is_serving(CANDIDATE_TIMEOUT).await {
                    servers.switch_to(index);
                    break;
                }
            }
        }
    }
}
