//! Works out which nodes are alive, and which of them should own each shard. It does no I/O and reads no clock.
//!
//! Both answers follow from the order of the heartbeats in the catalog alone, so all nodes agree on them. Safety never
//! depends on them: if two nodes both think that they own a shard, the shard's journal fences one of them off.

use std::collections::VecDeque;
use std::sync::Arc;

use prost::Message;
use weirgate_ids::{NodeId, Offset};
use weirgate_journal::FeatureLevel;
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// A node is dead once another node has written this many heartbeats since the first node's last one.
pub const MISSED_BEATS: usize = 4;
/// A dead node stays in the roster until the oldest node that is alive has written this many more heartbeats.
const DEAD_LISTED_FOR_BEATS: u32 = 600;
const MAX_DEAD_LISTED: usize = 64;

/// A heartbeat says which stage of its life the node is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum Stage {
    /// The node is still checking that it can reach the others, and gets no shards yet.
    Joining = 0,
    /// The node gets its share of the shards.
    Live = 1,
    /// This is the node's last heartbeat. It leaves the roster at once, and is not listed as dead.
    Farewell = 2,
}

/// A member is one run of one node. This message is stored as the node's heartbeat, so its tags must never be reused.
#[derive(Clone, PartialEq, Message)]
pub struct Member {
    /// The node draws a new id each time that it starts. Read it through [`Self::id`].
    #[prost(fixed64, tag = "1")]
    pub stored_id: u64,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, tag = "3")]
    pub address: String,
    #[prost(enumeration = "Stage", tag = "4")]
    pub stage: i32,
    /// This is a hash of the node's machine and the port that it has bound, or 0 if those are unknown.
    #[prost(fixed64, tag = "5")]
    pub socket: u64,
    /// This is true if replicas of tables may be placed on the node.
    #[prost(bool, tag = "6")]
    pub has_store: bool,
    /// This is the highest feature level that the node knows. Release 0.1.0 leaves it out, so read it through
    /// [`Self::feature_level`].
    #[prost(uint32, optional, tag = "7")]
    pub level: Option<u32>,
}

impl Member {
    pub fn id(&self) -> NodeId {
        NodeId(self.stored_id)
    }

    pub fn feature_level(&self) -> FeatureLevel {
        self.level.map_or(FeatureLevel::FIRST, |level| FeatureLevel(level.try_into().unwrap_or(u8::MAX)))
    }

    /// Returns true if this node has bound the same port on the same machine as `earlier`, which must then have died.
    fn has_taken_socket_of(&self, earlier: &Self) -> bool {
        self.id() != earlier.id() && self.socket != 0 && self.socket == earlier.socket
    }
}

/// An assignment says which node should own a shard.
#[derive(Clone, PartialEq)]
pub struct ShardAssignment {
    pub member: Arc<Member>,
    /// A term is one unbroken spell in which the shard is assigned to `member`, and this number names it.
    ///
    /// The shard gets a new term whenever its owner changes, and whenever the feature level rises. So a node that lost
    /// a shard and got it back between two looks at the roster still knows that it must claim the shard again. Each
    /// node numbers the terms for itself, so they cannot be compared between nodes.
    pub term: u64,
}

/// The roster lists the cluster's nodes and the owner of each shard, as of one position in the catalog.
#[derive(Default)]
pub struct Roster {
    /// These nodes are joining or live. They are in the order of their first heartbeats.
    pub alive: Vec<Arc<Member>>,
    /// These nodes have died lately.
    pub dead: Vec<Arc<Member>>,
    /// There is one entry for each shard. It is `None` while no node is live.
    pub owners: Vec<Option<ShardAssignment>>,
    /// The cluster runs at this feature level.
    pub level: FeatureLevel,
}

impl Roster {
    /// Returns the node with this id, if it is alive.
    pub fn find_alive(&self, node: NodeId) -> Option<&Arc<Member>> {
        self.alive.iter().find(|member| member.id() == node)
    }

    pub fn is_alive(&self, node: NodeId) -> bool {
        self.find_alive(node).is_some()
    }

    pub fn owner(&self, shard: usize) -> Option<&ShardAssignment> {
        self.owners.get(shard)?.as_ref()
    }

    pub fn is_owner(&self, node: NodeId, shard: usize) -> bool {
        self.term_of(node, shard).is_some()
    }

    /// Returns the shard's present [term](ShardAssignment::term) if `node` owns the shard, and `None` if it does not.
    pub fn term_of(&self, node: NodeId, shard: usize) -> Option<u64> {
        self.owner(shard).filter(|owner| owner.member.id() == node).map(|owner| owner.term)
    }
}

struct AliveNode {
    /// This is the node's latest heartbeat.
    member: Arc<Member>,
    /// These are the offsets of the node's last heartbeats, oldest first. There are at most [`MISSED_BEATS`].
    beat_offsets: VecDeque<Offset>,
}

impl AliveNode {
    fn note_heartbeat(&mut self, offset: Offset, member: Arc<Member>) {
        self.member = member;
        self.beat_offsets.push_back(offset);
        if self.beat_offsets.len() > MISSED_BEATS {
            self.beat_offsets.pop_front();
        }
    }

    /// Returns the offset of the first of the node's last [`MISSED_BEATS`] heartbeats, if it has written that many.
    /// Any node that has written no heartbeat since that offset is dead.
    fn silence_cutoff(&self) -> Option<Offset> {
        if self.beat_offsets.len() < MISSED_BEATS {
            return None;
        }
        self.beat_offsets.front().copied()
    }

    fn is_silent_since(&self, offset: Offset) -> bool {
        self.beat_offsets.back().is_none_or(|last| *last < offset)
    }
}

struct DeadNode {
    member: Arc<Member>,
    /// The oldest node that is alive has written this many heartbeats since this node was found dead.
    age_in_beats: u32,
}

/// A candidate is a live node, with the number of shards that [`Members::assign_shards`] has given it so far.
struct Candidate<'a> {
    member: &'a Arc<Member>,
    shard_count: usize,
}

/// This state machine takes in the catalog's heartbeats in order, and produces a [`Roster`] after each change.
#[derive(Default)]
pub struct Members {
    /// These are in the order of their first heartbeats.
    alive: Vec<AliveNode>,
    /// These are in the order in which they were found dead.
    dead: VecDeque<DeadNode>,
    owners: Vec<Option<ShardAssignment>>,
    /// All shards draw their terms from this one counter.
    last_term: u64,
    level: FeatureLevel,
    /// This is true if the roster has changed since [`Self::take_roster`] last returned one.
    has_changed: bool,
}

impl Members {
    pub fn set_shards(&mut self, shards: u32) {
        if self.owners.len() != shards as usize {
            self.owners.resize(shards as usize, None);
            self.assign_shards();
        }
    }

    /// Moves to `level`, if that is higher than the present one. The nodes that do not know the level leave the roster,
    /// and every shard gets a new term, so that its owner claims it again at that level.
    pub fn raise_level(&mut self, level: FeatureLevel) {
        if level > self.level {
            self.level = level;
            self.alive.retain(|node| node.member.feature_level() >= level);
            self.owners.fill(None);
            self.assign_shards();
        }
    }

    /// Takes in the encoded heartbeat at `offset` of the catalog. It ignores a heartbeat that cannot be decoded, or
    /// whose node is below the cluster's feature level.
    pub fn handle_heartbeat(&mut self, offset: Offset, heartbeat: &[u8]) {
        if let Ok(member) = Member::decode(heartbeat)
            && member.feature_level() >= self.level
        {
            self.admit(offset, member);
        }
    }

    /// Applies a heartbeat of `member` at `offset`: it marks that node as alive, finds the nodes that have died, and
    /// assigns the shards again if the roster has changed.
    pub fn admit(&mut self, offset: Offset, member: Member) {
        let member = Arc::new(member);
        let alive_count_before = self.alive.len();
        let dead_count_before = self.dead.len();

        let known_index = self.alive.iter().position(|node| node.member.id() == member.id());
        let is_new_or_changed = known_index.is_none_or(|index| self.alive[index].member != member);
        if known_index.is_none() {
            self.alive.push(AliveNode { member: member.clone(), beat_offsets: VecDeque::new() });
        }
        let index = known_index.unwrap_or(alive_count_before);
        self.alive[index].note_heartbeat(offset, member.clone());

        let silence_cutoff = self.alive[index].silence_cutoff();
        self.mark_dead_nodes(&member, silence_cutoff);
        self.alive.retain(|node| node.member.stage() != Stage::Farewell);
        // There is no clock, so the heartbeats of the oldest node measure how long the dead have been listed.
        if index == 0 {
            for node in &mut self.dead {
                node.age_in_beats += 1;
            }
        }
        self.prune_dead_nodes(&member);

        if is_new_or_changed || self.alive.len() != alive_count_before || self.dead.len() != dead_count_before {
            self.assign_shards();
        }
    }

    /// Moves from `alive` to `dead` each node that the latest heartbeat, which is `sender`'s, shows to have died.
    fn mark_dead_nodes(&mut self, sender: &Member, silence_cutoff: Option<Offset>) {
        let has_died = |node: &mut AliveNode| {
            let is_silent = silence_cutoff.is_some_and(|cutoff| node.is_silent_since(cutoff));
            is_silent || sender.has_taken_socket_of(&node.member)
        };
        for node in self.alive.extract_if(.., has_died) {
            self.dead.push_back(DeadNode { member: node.member, age_in_beats: 0 });
        }
    }

    /// Stops listing the dead nodes that are too old or too many, and any whose name `sender` has now.
    fn prune_dead_nodes(&mut self, sender: &Member) {
        self.dead.retain(|node| node.member.name != sender.name && node.age_in_beats < DEAD_LISTED_FOR_BEATS);
        while self.dead.len() > MAX_DEAD_LISTED {
            self.dead.pop_front();
        }
    }

    /// Shares all the shards evenly among the live nodes, by rendezvous hashing, so that most keep their owners.
    ///
    /// Each shard goes to the node whose name hashes highest with it, of the nodes that do not have their share yet.
    fn assign_shards(&mut self) {
        let live = self.alive.iter().filter(|node| node.member.stage() == Stage::Live);
        let mut candidates: Vec<_> = live.map(|node| Candidate { member: &node.member, shard_count: 0 }).collect();
        let node_count = candidates.len().max(1);
        let base_share = self.owners.len() / node_count;
        // The shards may not divide evenly, so this many nodes can still get one more than `base_share`.
        let mut extra_shards = self.owners.len() % node_count;

        for (shard, assignment) in self.owners.iter_mut().enumerate() {
            let largest_share = if extra_shards > 0 { base_share + 1 } else { base_share };
            let with_room = candidates.iter_mut().filter(|candidate| candidate.shard_count < largest_share);
            let mut owner = None;
            if let Some(chosen) = with_room.max_by_key(|candidate| rank_for_shard(candidate.member, shard)) {
                if chosen.shard_count == base_share {
                    extra_shards -= 1;
                }
                chosen.shard_count += 1;
                owner = Some(Arc::clone(chosen.member));
            }
            let old_id = assignment.as_ref().map(|old| old.member.id());
            let new_id = owner.as_ref().map(|member| member.id());
            if new_id != old_id {
                self.last_term += 1;
                *assignment = owner.map(|member| ShardAssignment { member, term: self.last_term });
            }
        }
        self.has_changed = true;
    }

    /// Returns the present roster, or `None` if nothing has changed since the last call.
    pub fn take_roster(&mut self) -> Option<Roster> {
        if !self.has_changed {
            return None;
        }
        self.has_changed = false;
        Some(Roster {
            alive: self.alive.iter().map(|node| node.member.clone()).collect(),
            dead: self.dead.iter().map(|node| node.member.clone()).collect(),
            owners: self.owners.clone(),
            level: self.level,
        })
    }
}

/// Returns a sort key that says how much `shard` prefers `member` as its owner. It is a hash of the node's name, which
/// a restart does not change, and then the node's id to break a tie.
fn rank_for_shard(member: &Member, shard: usize) -> (u64, NodeId) {
    (xxh3_64_with_seed(member.name.as_bytes(), shard as u64), member.id())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the roster of 16 shards after these heartbeats. Each letter is a heartbeat of the node of that name: a
    /// small letter is a live one, a capital is a joining one, and a letter before `!` is a farewell.
    fn roster_after(heartbeats: &str) -> Roster {
        let mut members = Members::default();
        members.set_shards(16);
        for (offset, letter) in heartbeats.char_indices().filter(|(_, letter)| letter.is_alphabetic()) {
            let stage = if letter.is_uppercase() {
                Stage::Joining
            } else if heartbeats[offset + 1..].starts_with('!') {
                Stage::Farewell
            } else {
                Stage::Live
            };
            let name = letter.to_ascii_lowercase();
            let member = Member { stored_id: name.into(), name: name.into(), stage: stage.into(), ..Member::default() };
            members.handle_heartbeat(offset as u64, &member.encode_to_vec());
        }
        members.take_roster().unwrap()
    }

    /// Prints how many shards each node that is alive owns, in rising order, and then the names of the dead.
    fn summary(roster: &Roster) -> String {
        let mut shard_counts: Vec<_> = roster
            .alive
            .iter()
            .map(|member| (0..16).filter(|shard| roster.is_owner(member.id(), *shard)).count())
            .collect();
        shard_counts.sort_unstable();
        let dead_names: String = roster.dead.iter().map(|member| &*member.name).collect();
        format!("{shard_counts:?} {dead_names}")
    }

    #[test]
    fn the_order_of_heartbeats_decides() {
        for (heartbeats, expected) in [
            ("abc", "[5, 5, 6] "),
            ("abC", "[0, 8, 8] "),
            ("abc ab ab ab", "[5, 5, 6] "),
            ("abc ab ab ab a", "[8, 8] c"),
            ("abc ab ab ab a c", "[5, 5, 6] "),
            ("abc b!", "[8, 8] "),
            ("ab CCCC", "[0] ab"),
        ] {
            assert_eq!(summary(&roster_after(heartbeats)), expected, "{heartbeats}");
        }
    }

    #[test]
    fn a_node_that_comes_back_has_a_new_term() {
        let before = roster_after("ab");
        let after = roster_after("ab aaaa b");
        let shard = (0..16).find(|shard| before.is_owner(NodeId('b'.into()), *shard)).unwrap();
        assert!(after.term_of(NodeId('b'.into()), shard) > before.term_of(NodeId('b'.into()), shard));
    }

    #[test]
    fn a_node_below_the_cluster_s_level_owns_nothing() {
        let heartbeat =
            |id, level| Member { stored_id: id, level, stage: Stage::Live.into(), ..Member::default() }.encode_to_vec();
        let mut members = Members::default();
        members.set_shards(2);
        members.handle_heartbeat(0, &heartbeat(1, None));
        members.handle_heartbeat(1, &heartbeat(2, Some(2)));
        let before = members.take_roster().unwrap();
        members.raise_level(FeatureLevel::SECOND);
        members.handle_heartbeat(2, &heartbeat(1, None));
        let after = members.take_roster().unwrap();
        assert_eq!((before.alive.len(), after.alive.len()), (2, 1));
        assert!((0..2).all(|shard| after.term_of(NodeId(2), shard) > before.term_of(NodeId(2), shard)));
    }

    #[test]
    fn stored_bytes_are_pinned() {
        let member = Member {
            stored_id: 1,
            name: "n".into(),
            address: "a".into(),
            stage: Stage::Farewell.into(),
            socket: 3,
            has_store: true,
            level: Some(2),
        };
        assert_eq!(
            member.encode_to_vec(),
            [9, 1, 0, 0, 0, 0, 0, 0, 0, 18, 1, b'n', 26, 1, b'a', 32, 2, 41, 3, 0, 0, 0, 0, 0, 0, 0, 48, 1, 56, 2]
        );
    }
}
