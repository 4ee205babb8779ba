//! A file's name says what it was written for, and so whether the journal could still come to take it.
//!
//! ```text
//! pPARTITION-START-END-gGENERATION-RANDOM.KIND              a segment that was cut
//! pPARTITION-START-END-gGENERATION-rREWRITES-RANDOM.KIND    one in place of others, by a merge or a seek
//! ```

use std::ops::Range;

use crate::Manifest;

/// This is what a file was written for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    pub partition: u32,
    pub offsets: Range<u64>,
    pub generation: u64,
    pub rewrites: Option<u64>,
}

impl Origin {
    /// Names a file. `random` keeps apart the files of two writers.
    pub fn name(&self, kind: &str, random: u64) -> String {
        let Self { partition, offsets: Range { start, end }, generation, rewrites } = self;
        let rewrites = rewrites.map_or(String::new(), |count| format!("-r{count}"));
        format!("p{partition}-{start}-{end}-g{generation}{rewrites}-{random:016x}.{kind}")
    }

    /// `None` unless it is a segment's file, or what a crash left of one.
    pub fn of(name: &str) -> Option<Self> {
        let name = name.split_once('#').map_or(name, |(whole, _)| whole);
        let stem = name.strip_suffix(".parquet").or(name.strip_suffix(".rejects"))?;
        let [partition, start, end, generation, ref rest @ .., _] = stem.split('-').collect::<Vec<_>>()[..] else {
            return None;
        };
        Some(Self {
            partition: partition.strip_prefix('p')?.parse().ok()?,
            offsets: start.parse().ok()?..end.parse().ok()?,
            generation: generation.strip_prefix('g')?.parse().ok()?,
            rewrites: match rest {
                [] => None,
                [count] => Some(count.strip_prefix('r')?.parse().ok()?),
                _ => return None,
            },
        })
    }

    /// Whether no manifest after this one can take the file, unless this one has it.
    pub fn is_barred_by(&self, manifest: &Manifest) -> bool {
        let is_past = self.rewrites.map_or(self.offsets.start < manifest.position, |count| count < manifest.rewrites);
        self.generation < manifest.generation || self.generation == manifest.generation && is_past
    }
}

#[test]
fn names_are_pinned() {
    let origin = |rewrites| Origin { partition: 1, offsets: 2..3, generation: 4, rewrites };
    assert_eq!(Origin::of("p1-2-3-g4-0f.parquet"), Some(origin(None)));
    assert_eq!(Origin::of("p1-2-3-g4-r5-0f.rejects#1"), Some(origin(Some(5))));
    assert_eq!(
        [Origin::of(&origin(Some(5)).name("parquet", 15)), Origin::of("notes.parquet")],
        [Some(origin(Some(5))), None]
    );
}
