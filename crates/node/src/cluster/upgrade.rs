//! Raises the cluster's feature level once every node knows a higher one, and refuses what needs it until then.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use weirgate_api::{Error, Reason};
use weirgate_journal::FeatureLevel;

use super::Cluster;
use crate::error::Result;
use crate::members::{Member, Roster};

/// The upgrade waits up to this long for a node of a lower level that was found dead. That node may only have been cut
/// off for a moment, and raising the level would shut it out.
const WAIT_FOR_THE_DEAD: Duration = Duration::from_secs(30);
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// Returns the names of those `members` that do not know `level`.
fn names_below(members: &[Arc<Member>], level: FeatureLevel) -> Vec<&str> {
    members.iter().filter(|member| member.feature_level() < level).map(|member| member.name.as_str()).collect()
}

fn is_all_upgraded(roster: &Roster) -> bool {
    names_below(&roster.alive, FeatureLevel::LATEST).is_empty()
}

impl Cluster {
    /// Runs until the cluster is at this node's level. The node must have joined, so that it knows who is alive.
    pub(super) async fn finish_upgrade(self: Arc<Self>) {
        let mut roster = self.catalog.watch_roster();
        while self.catalog.level() < FeatureLevel::LATEST {
            let _ = roster.wait_for(|now| is_all_upgraded(now)).await;
            let is_settled =
                |now: &Arc<Roster>| !is_all_upgraded(now) || names_below(&now.dead, FeatureLevel::LATEST).is_empty();
            let _ = timeout(WAIT_FOR_THE_DEAD, roster.wait_for(is_settled)).await;
            if let Err(error) = self.raise_level_if_all_upgraded().await {
                tracing::warn!("the upgrade cannot be finished yet: {error}");
                sleep(RETRY_AFTER).await;
            }
        }
    }

    async fn raise_level_if_all_upgraded(&self) -> Result<()> {
        self.catalog.sync().await?;
        let roster = self.catalog.roster();
        if is_all_upgraded(&roster) {
            self.catalog.raise_level(FeatureLevel::LATEST).await?;
            tracing::info!(
                "every node is upgraded, so the cluster now runs at feature level {}",
                FeatureLevel::LATEST.0
            );
        }
        Ok(())
    }

    /// Fails, and names the nodes to upgrade, unless the cluster runs at `level`. `what` is the thing that needs it.
    pub fn require_level(&self, level: FeatureLevel, what: &str) -> Result<()> {
        let roster = self.catalog.roster();
        if roster.level >= level {
            return Ok(());
        }
        let next_step = match names_below(&roster.alive, level)[..] {
            [] => "the last earlier node has only just gone, so try again in half a minute".into(),
            ref names => format!("upgrade {}", names.join(", ")),
        };
        Err(Error::new(Reason::UpgradeNeeded, format!("{what} needs every node to run this release; {next_step}")))
    }
}
