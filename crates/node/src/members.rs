//! Who is alive, and who should own each shard. Both follow from the order of heartbeats alone, so all nodes agree.
//! Safety never depends on them. No I/O and no clock.

use std::collections::VecDeque;
use std::sync::Arc;

use prost::Message;
use weirgate_ids::NodeId;
use weirgate_journal::FeatureLevel;
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// A node is dead once another has written this many heartbeats since its last.
pub const MISSED_BEATS: usize = 4;
/// The dead are listed until another node has written this many more, and only so many of them.
const DEAD_FOR_BEATS: u32 = 600;
const DEAD_KEPT: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum Stage {
    /// It earns no shards yet.
    Joining = 0,
    Live = 1,
    Farewell = 2,
}

/// One run of one node. This is stored, as its heartbeat, so its tags must never be reused.
#[derive(Clone, PartialEq, Message)]
pub struct Member {
    #[prost(fixed64, tag = "1")]
    pub stored_id: u64,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, tag = "3")]
    pub address: String,
    #[prost(enumeration = "Stage", tag = "4")]
    pub stage: i32,
    /// Stands for its machine and the port that it has bound. An earlier node with the same must have died. 0 if unknown.
    #[prost(fixed64, tag = "5")]
    pub socket: u64,
    /// Whether replicas of tables may be placed on it.
    #[prost(bool, tag = "6")]
    pub has_store: bool,
    /// The highest feature level that it knows. Release 0.1.0 writes none.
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
}

/// A shard's owner. The term changes whenever the owner does, even if that is soon undone; and with the feature level.
#[derive(Clone, PartialEq)]
pub struct Tenure {
    pub member: Arc<Member>,
    pub term: u64,
}

#[derive(Default)]
pub struct Roster {
    /// In the order in which they first wrote.
    pub alive: Vec<Arc<Member>>,
    pub dead: Vec<Arc<Member>>,
    pub owners: Vec<Option<Tenure>>,
    /// The level that the cluster runs at.
    pub level: FeatureLevel,
}

impl Roster {
    /// Gives the node with this id, if it is alive.
    pub fn find_alive(&self, node: NodeId) -> Option<&Arc<Member>> {
        self.alive.iter().find(|member| member.id() == node)
    }

    pub fn is_alive(&self, node: NodeId) -> bool {
        self.find_alive(node).is_some()
    }

    pub fn owner(&self, shard: usize) -> Option<&Tenure> {
        self.owners.get(shard)?.as_ref()
    }

    /// `None` unless `node` is the shard's owner.
    pub fn term_of(&self, node: NodeId, shard: usize) -> Option<u64> {
        self.owner(shard).filter(|tenure| tenure.member.id() == node).map(|tenure| tenure.term)
    }
}

#[derive(Default)]
pub struct Members {
    /// Each with the offsets of its last few heartbeats.
    alive: Vec<(Arc<Member>, VecDeque<u64>)>,
    dead: VecDeque<(Arc<Member>, u32)>,
    owners: Vec<Option<Tenure>>,
    terms: u64,
    level: FeatureLevel,
    has_changed: bool,
}

impl Members {
    pub fn set_shards(&mut self, shards: u32) {
        if self.owners.len() != shards as usize {
            self.owners.resize(shards as usize, None);
            self.share_out();
        }
    }

    /// Takes up a higher level. Nodes that do not know it are out, and every shard is claimed anew.
    pub fn raise_level(&mut self, level: FeatureLevel) {
        if level > self.level {
            self.level = level;
            self.alive.retain(|(member, _)| member.feature_level() >= level);
            self.owners.fill(None);
            self.share_out();
        }
    }

    pub fn hear(&mut self, offset: u64, heartbeat: &[u8]) {
        if let Ok(member) = Member::decode(heartbeat)
            && member.feature_level() >= self.level
        {
            self.admit(offset, member);
        }
    }

    pub fn admit(&mut self, offset: u64, member: Member) {
        let (member, counts) = (Arc::new(member), (self.alive.len(), self.dead.len()));
        let at = self.alive.iter().position(|(known, _)| known.id() == member.id()).unwrap_or(self.alive.len());
        let is_new = self.alive.get(at).is_none_or(|(known, _)| *known != member);
        self.alive.extend((at == self.alive.len()).then(|| (member.clone(), VecDeque::new())));
        let (known, beats) = &mut self.alive[at];
        *known = member.clone();
        beats.push_back(offset);
        beats.drain(..beats.len().saturating_sub(MISSED_BEATS));

        let since = beats.front().copied().filter(|_| beats.len() == MISSED_BEATS);
        let has_died = |(other, beats): &mut (Arc<Member>, VecDeque<u64>)| {
            beats.back().copied() < since
                || other.id() != member.id() && other.socket == member.socket && member.socket != 0
        };
        self.dead.extend(self.alive.extract_if(.., has_died).map(|(other, _)| (other, 0)));
        self.alive.retain(|(other, _)| other.stage() != Stage::Farewell);
        self.dead.iter_mut().filter(|_| at == 0).for_each(|(_, age)| *age += 1);
        self.dead.retain(|(other, age)| other.name != member.name && *age < DEAD_FOR_BEATS);
        self.dead.drain(..self.dead.len().saturating_sub(DEAD_KEPT));
        if is_new || counts != (self.alive.len(), self.dead.len()) {
            self.share_out();
        }
    }

    /// Each shard goes to the live node that hashes highest with it, of those that do not have their share yet.
    fn share_out(&mut self) {
        let mut live: Vec<_> = self
            .alive
            .iter()
            .filter(|(member, _)| member.stage() == Stage::Live)
            .map(|(member, _)| (member, 0))
            .collect();
        let (least, mut spare) = (self.owners.len() / live.len().max(1), self.owners.len() % live.len().max(1));
        for (shard, tenure) in self.owners.iter_mut().enumerate() {
            let free = live.iter_mut().filter(|(_, owned)| *owned < least + usize::from(spare > 0));
            let owner = free
                .max_by_key(|(member, _)| (xxh3_64_with_seed(member.name.as_bytes(), shard as u64), member.id()))
                .map(|(member, owned)| {
                    (spare, *owned) = (spare - usize::from(*owned == least), *owned + 1);
                    Arc::clone(member)
                });
            if owner.as_ref().map(|member| member.id()) != tenure.as_ref().map(|tenure| tenure.member.id()) {
                self.terms += 1;
                *tenure = owner.map(|member| Tenure { member, term: self.terms });
            }
        }
        self.has_changed = true;
    }

    /// `None` if nothing has changed since the last.
    pub fn take_roster(&mut self) -> Option<Roster> {
        std::mem::take(&mut self.has_changed).then(|| Roster {
            alive: self.alive.iter().map(|(member, _)| member.clone()).collect(),
            dead: self.dead.iter().map(|(member, _)| member.clone()).collect(),
            owners: self.owners.clone(),
            level: self.level,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is a heartbeat: a small one live, a capital joining, and one before `!` a farewell.
    /// Gives how many of 16 shards each live node has, and who is dead.
    fn after(heartbeats: &str) -> (String, Roster) {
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
            members.hear(
                offset as u64,
                &Member { stored_id: name.into(), name: name.into(), stage: stage.into(), ..Member::default() }
                    .encode_to_vec(),
            );
        }
        let roster = members.take_roster().unwrap();
        let mut owned: Vec<_> = roster
            .alive
            .iter()
            .map(|member| (0..16).filter_map(|shard| roster.term_of(member.id(), shard)).count())
            .collect();
        owned.sort_unstable();
        (format!("{owned:?} {}", roster.dead.iter().map(|member| &*member.name).collect::<String>()), roster)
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
            assert_eq!(after(heartbeats).0, expected, "{heartbeats}");
        }
    }

    #[test]
    fn a_node_that_comes_back_has_a_new_term() {
        let ((_, before), (_, after)) = (after("ab"), after("ab aaaa b"));
        let shard = (0..16).find(|shard| before.term_of(NodeId('b'.into()), *shard).is_some()).unwrap();
        assert!(after.term_of(NodeId('b'.into()), shard) > before.term_of(NodeId('b'.into()), shard));
    }

    #[test]
    fn a_node_below_the_cluster_s_level_owns_nothing() {
        let heartbeat =
            |id, level| Member { stored_id: id, level, stage: Stage::Live.into(), ..Member::default() }.encode_to_vec();
        let mut members = Members::default();
        members.set_shards(2);
        members.hear(0, &heartbeat(1, None));
        members.hear(1, &heartbeat(2, Some(2)));
        let before = members.take_roster().unwrap();
        members.raise_level(FeatureLevel::SECOND);
        members.hear(2, &heartbeat(1, None));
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
