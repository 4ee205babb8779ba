//! The promises. Those of safety are checked after every step, and those of progress once the faults have ended.

use weirgate_replica::Host;

use crate::simulation::{Life, Simulation};

impl Simulation {
    /// The manifest accounts for each offset once, and its files are in the store with the right rows.
    pub fn check_manifest(&self) {
        let world = &self.world;
        assert!(!world.seeks_given_up.contains(&world.manifest.seek), "a seek that was given up is taken");
        let segments = &world.manifest.segments;
        let next_starts = segments.iter().skip(1).map(|next| next.start).chain([world.manifest.position]);
        for (segment, next_start) in segments.iter().zip(next_starts) {
            assert_eq!(segment.end, next_start, "the segments have a gap or an overlap");
            for file in segment.files() {
                let is_there = world.store.contains(&file.name) || world.destroyed.contains(&file.name);
                assert!(is_there, "a file of the manifest has been deleted: {}", file.name);
            }
            let rows = world.content_of(segment);
            let is_within = |row: &u64| (segment.start..segment.end).contains(row);
            assert!(rows.is_sorted_by(|a, b| a < b) && rows.iter().all(is_within), "a segment has a wrong row");
            assert!(segment.lost == 0 || world.has_trimmed_too_soon, "a segment lacks records that the log kept");
        }
    }

    /// A replica that serves has nothing from before a seek that it knows of, and can read all its files.
    pub fn check_served_rows(&self, life: Life) {
        let node = &self.nodes[&life];
        if !node.is_serving() {
            return;
        }
        let rows = node.host.rows.borrow();
        let generation = self.world.generation_at_seek[node.host.catalog.settings.seeks as usize];
        assert!(rows.manifest.generation >= generation, "life {life} serves rows from before a seek");
        for file in rows.manifest.files() {
            let can_read = rows.copies.contains(&file.name) || self.world.destroyed.contains(&file.name);
            assert!(can_read, "life {life} serves a segment whose file it lacks: {}", file.name);
        }
    }

    /// Says what is still to do before every replica serves all the log, stored and without a failure.
    pub fn unfinished_work(&self) -> Option<String> {
        let manifest = &self.world.manifest;
        if manifest.position != self.world.log.end || manifest.damaged_from.is_some() {
            return Some(format!("the log has {:?}, and the manifest is {manifest:?}", self.world.log));
        }
        if !self.callers.is_empty() {
            return Some(format!("these requests have no reply: {:?}", self.callers.keys()));
        }
        for (life, node) in &self.nodes {
            let status = node.machine.status();
            let applied = node.host.applied_manifest();
            let is_done = match node.is_placed() {
                true => node.is_serving() && *applied == *manifest && !node.host.knows_of_damage(&applied),
                false => node.host.position().is_none(),
            };
            if !is_done || status.failure.is_some() || status.read_problem.is_some() {
                let troubles = (status.failure, status.read_problem);
                return Some(format!("life {life} is at {:?} with {troubles:?}", applied.version()));
            }
        }
        None
    }
}
