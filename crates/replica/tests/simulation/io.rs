//! Carries out the state machines' actions, slowly and with faults.

use std::ops::Range;
use std::sync::Arc;

use weirgate_api::{CopySource, Error, Reason};
use weirgate_manifest::{Change, Manifest, Origin, Segment};
use weirgate_replica::{Action, Event, Gathered, Host, Offer, ReadOutcome, Repaired, TakeOutcome, Upload};

use crate::simulation::{Life, Result, Simulation, unavailable};

const LONGEST_READ: u64 = 30;

fn damaged() -> Error {
    Error::new(Reason::Damaged, "a file is missing")
}

fn rewrite_of(manifest: &Manifest, offsets: Range<u64>) -> Origin {
    Origin { partition: 0, offsets, generation: manifest.generation, rewrites: Some(manifest.rewrites) }
}

impl Simulation {
    pub fn carry_out(&mut self, life: Life, action: Action) {
        match action {
            Action::Read { from } => self.later_in(life, move |simulation| simulation.read(life, from)),
            Action::Take { from, .. } => self.take(life, from),
            Action::FetchManifest { base, change } => self.ask_shard(life, base, change, Event::Fetched),
            Action::Propose { base, change } => self.ask_shard(life, base, Some(change), Event::Proposed),
            Action::Gather { manifest, read, own_source } => {
                let uploaded = self.node(life).uploaded.take();
                self.later_in(life, move |simulation| {
                    let result = simulation.gather(life, &manifest, read, own_source, uploaded);
                    simulation.deliver(life, Event::Gathered(result));
                });
            }
            Action::Apply { manifest } => self.apply(life, manifest),
            Action::Upload(upload) => self.later_in(life, move |simulation| {
                let segment = simulation.draft(life, upload);
                simulation.put(life, segment, move |simulation, result| {
                    simulation.node(life).uploaded = result.as_ref().ok().map(|offer| offer.segment.clone());
                    simulation.deliver(life, Event::Uploaded(result));
                });
            }),
            Action::Delete(names) => {
                self.world.note("a replica deletes", (life, &names));
                self.later(move |simulation| simulation.delete(&names));
                self.send(life, Event::Deleted);
            }
            Action::Repair { manifest, beyond_repair } => {
                self.later_in(life, move |simulation| simulation.repair(life, &manifest, &beyond_repair))
            }
            Action::Reply(id, result) => {
                let caller =
                    self.callers.remove(&(life, id)).expect("a request is answered twice, or after it was cancelled");
                self.at(self.world.now, move |simulation| caller(simulation, result));
            }
            Action::Reload => self.at(self.world.now, move |simulation| {
                if simulation.nodes.contains_key(&life) {
                    simulation.world.note("an upsert table is loaded again", life);
                    let id = simulation.end(life);
                    simulation.start(id);
                }
            }),
        }
    }

    fn read(&mut self, life: Life, from: u64) {
        let generation = self.node(life).host.applied_manifest().generation;
        let Range { start, end } = self.world.log;
        let read_until = end.min(from + self.world.random.u64(1..=LONGEST_READ));
        let outcome = match () {
            () if self.world.fault(60, "a read fails") => ReadOutcome::Failed("the log is away".into()),
            () if from < start => ReadOutcome::Trimmed { start },
            () if from > end => ReadOutcome::PastEnd { end },
            () if from == end => ReadOutcome::AtEnd,
            () => ReadOutcome::Records,
        };
        self.later_in(life, move |simulation| {
            let node = simulation.node(life);
            node.read_until = matches!(outcome, ReadOutcome::Records).then_some(read_until);
            let is_of_these_rows = node.host.position() == Some(from) && !node.host.is_position_held;
            if matches!(outcome, ReadOutcome::PastEnd { .. }) && is_of_these_rows {
                node.host.saw_rewind_in.replace(Some(generation));
            }
            simulation.deliver(life, Event::Read(outcome));
        });
    }

    fn take(&mut self, life: Life, from: u64) {
        let node = self.node(life);
        let until = node.read_until.take().expect("a take does not come right after its read");
        let generation = node.host.applied_manifest().generation;
        assert_ne!(*node.host.saw_rewind_in.borrow(), Some(generation), "a replica reads on after the log went back");
        assert!(!node.host.catalog.settings.is_paused, "a paused table reads on");
        node.host.hold_position("records are taken");
        self.later_in(life, move |simulation| {
            simulation.world.note("a replica takes", (life, from..until));
            let now = simulation.world.clock().instant;
            let host = &mut simulation.node(life).host;
            host.rows.get_mut().take(from..until, now);
            host.is_position_held = false;
            simulation.deliver(life, Event::Taken(TakeOutcome::Moved));
        });
    }

    fn land(&mut self, base: &Manifest, change: Option<&Change>) {
        if let Some(change) = change {
            self.world.propose(base.version(), change);
            self.check_manifest();
        }
    }

    fn ask_shard(
        &mut self,
        life: Life,
        base: Arc<Manifest>,
        change: Option<Change>,
        answer: fn(Result<Arc<Manifest>>) -> Event,
    ) {
        if self.world.fault(20, "a call to the shard fails") {
            self.send(life, answer(Err(unavailable("the shard is away"))));
            if change.is_some() && self.world.fault(2, "a change lands after its call has failed") {
                self.later(move |simulation| simulation.land(&base, change.as_ref()));
            }
            return;
        }
        self.later(move |simulation| {
            simulation.land(&base, change.as_ref());
            let mut manifest = Manifest::clone(&base);
            manifest.apply(simulation.world.manifest.since(base.version()));
            assert!(manifest == simulation.world.manifest, "a replica's base and the answer do not make the manifest");
            simulation.send(life, answer(Ok(Arc::new(manifest))));
            if change.is_some() && simulation.world.fault(15, "a change lands twice") {
                simulation.later(move |simulation| simulation.land(&base, change.as_ref()));
            }
        });
    }

    fn gather(
        &mut self,
        life: Life,
        manifest: &Manifest,
        read: Range<u64>,
        own_source: CopySource,
        uploaded: Option<Segment>,
    ) -> Result<Gathered> {
        let mut gathered = Gathered::All;
        let lacking = self.node(life).host.rows.borrow().missing_segments(manifest);
        for segment in lacking {
            let Some(file) = &segment.file else { continue };
            let is_read = read.start <= segment.start && segment.end <= read.end;
            let own_rows =
                is_read.then(|| self.node(life).host.rows.borrow().unsealed_rows(segment.start..segment.end));
            let source = match () {
                () if uploaded.as_ref() == Some(segment) => "a replica keeps what it has uploaded",
                () if own_rows.as_deref() != Some(self.world.content_of(segment)) => "a replica downloads",
                () if own_source == CopySource::CaughtUp => "a replica catches up",
                () => "a replica keeps its own rows",
            };
            self.world.note(source, (life, &file.name));
            if source == "a replica downloads" && !self.download(life, &file.name)? {
                gathered = Gathered::SomeDamaged;
                continue;
            }
            self.node(life).gathered.push(file.name.clone());
        }
        // An upsert table reads every row as it loads.
        if gathered == Gathered::SomeDamaged && self.world.is_upsert { Err(damaged()) } else { Ok(gathered) }
    }

    /// Says whether the store has the file, and has the node remember if it does not.
    fn download(&mut self, life: Life, name: &String) -> Result<bool> {
        if self.world.does_store_fail() {
            return Err(unavailable("the store is away"));
        }
        let is_there = self.world.store.contains(name);
        if is_there {
            self.node(life).host.rows.get_mut().damaged.remove(name);
        } else {
            self.world.note("a download finds its file gone", (life, name));
            if self.node(life).host.rows.get_mut().damaged.insert(name.clone()) {
                self.send(life, Event::HostChanged);
            }
        }
        Ok(is_there)
    }

    fn apply(&mut self, life: Life, manifest: Arc<Manifest>) {
        let node = self.node(life);
        let copies = std::mem::take(&mut node.gathered);
        let moves_position = node.host.position() < Some(manifest.position);
        if moves_position {
            node.host.hold_position("segments are applied");
        }
        self.later_in(life, move |simulation| {
            simulation.world.note("a replica applies", (life, manifest.version()));
            let host = &mut simulation.node(life).host;
            host.rows.get_mut().apply(manifest, copies);
            host.is_position_held &= !moves_position;
            simulation.deliver(life, Event::Applied(Ok(true)));
        });
    }

    fn draft(&mut self, life: Life, upload: Upload) -> Result<Segment> {
        let applied = self.node(life).host.applied_manifest();
        match upload {
            Upload::Rows(offsets) => {
                let content = self.node(life).host.rows.borrow().unsealed_rows(offsets.clone());
                let origin = Origin { partition: 0, offsets, generation: applied.generation, rewrites: None };
                Ok(self.world.make_segment(&origin, content, self.world.now as i64))
            }
            Upload::Merged(offsets) => self.rewrite(life, &applied, offsets),
            Upload::FirstPart { manifest, offsets } => self.rewrite(life, &manifest, offsets),
        }
    }

    /// Makes one segment of the stored rows at these offsets.
    fn rewrite(&mut self, life: Life, manifest: &Manifest, offsets: Range<u64>) -> Result<Segment> {
        let parts = &manifest.segments[manifest.within(&offsets)];
        for file in parts.iter().flat_map(Segment::files) {
            if !self.node(life).host.rows.get_mut().copies.contains(&file.name) && !self.download(life, &file.name)? {
                return Err(damaged());
            }
        }
        let last = parts.last().expect("no segment starts at the offsets of a rewrite");
        if last.is_skipped {
            return Ok(Segment { end: offsets.end, ..last.clone() });
        }
        let rows = parts.iter().flat_map(|part| self.world.content_of(part)).filter(|row| offsets.contains(row));
        let content = rows.copied().collect();
        Ok(self.world.make_segment(&rewrite_of(manifest, offsets), content, last.sealed_at))
    }

    /// Writes a segment's file to the store. A write that fails may land all the same.
    fn put(&mut self, life: Life, segment: Result<Segment>, then: impl FnOnce(&mut Self, Result<Offer>) + 'static) {
        self.later(move |simulation| {
            let result = segment.and_then(|segment| {
                let fails = simulation.world.does_store_fail();
                if !fails || simulation.world.random.bool() {
                    simulation.world.store.extend(segment.files().map(|file| file.name.clone()));
                }
                if fails { Err(unavailable("the store is away")) } else { Ok(Offer { segment, covered_until: 0 }) }
            });
            simulation.later_in(life, move |simulation| then(simulation, result));
        });
    }

    pub fn delete(&mut self, names: &[String]) {
        if !self.world.does_store_fail() {
            self.world.store.retain(|name| !names.contains(name));
            self.check_manifest();
        }
    }

    fn repair(&mut self, life: Life, manifest: &Manifest, beyond_repair: &[Segment]) {
        let damaged = match self.restore_copies(life, manifest) {
            Ok(damaged) => damaged,
            Err(error) => return self.deliver(life, Event::Repaired(Err(error))),
        };
        let log = &self.world.log;
        let can_rebuild = |segment: &&Segment| log.start <= segment.start && segment.end <= log.end;
        let Some(segment) = damaged.iter().filter(can_rebuild).find(|segment| !beyond_repair.contains(segment)) else {
            return self.deliver(life, Event::Repaired(Ok(Repaired::StillDamaged(damaged))));
        };
        self.world.note("a segment is rebuilt", (life, segment.start));
        let offsets = segment.start..segment.end;
        let rebuilt =
            self.world.make_segment(&rewrite_of(manifest, offsets.clone()), offsets.collect(), segment.sealed_at);
        self.put(life, Ok(rebuilt), move |simulation, result| {
            simulation.deliver(life, Event::Repaired(result.map(Repaired::Rebuilt)))
        });
    }

    /// Looks again at the files that are known or marked to be damaged, and gives the segments that still are.
    fn restore_copies(&mut self, life: Life, manifest: &Manifest) -> Result<Vec<Segment>> {
        let mut damaged = Vec::new();
        for segment in &manifest.segments {
            let rows = self.node(life).host.rows.get_mut();
            let is_suspect = rows.is_damaged(segment) || manifest.damaged_from == Some(segment.start);
            let Some(file) = segment.file.as_ref().filter(|_| is_suspect) else { continue };
            if rows.copies.contains(&file.name) {
                self.world.store.insert(file.name.clone());
            }
            if self.download(life, &file.name)? {
                self.node(life).host.rows.get_mut().copies.insert(file.name.clone());
            } else {
                damaged.push(segment.clone());
            }
        }
        Ok(damaged)
    }
}
