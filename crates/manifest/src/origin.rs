//! Builds and parses the names of segments' files.
//!
//! A name says which state of the manifest the file was written for. That shows whether a later manifest could still
//! accept the file, and so whether an unused file is safe to delete.
//!
//! ```text
//! pPARTITION-START-END-gGENERATION-RANDOM.KIND              a segment that was cut
//! pPARTITION-START-END-gGENERATION-rREWRITES-RANDOM.KIND    one in place of others, by a merge or a seek
//! ```

use std::ops::Range;

use weirgate_ids::Offset;

use crate::Manifest;

/// The segment and the state of the manifest that a file was written for, as the file's name records them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    pub partition: u32,
    pub offsets: Range<Offset>,
    pub generation: u64,
    /// For a segment that replaces others, this is the [`Manifest::rewrites`] on which it is based. It is `None` for a
    /// segment that was cut.
    pub rewrites: Option<u64>,
}

impl Origin {
    /// Returns the name for a file with the extension `kind`. `random` keeps apart the files of two writers.
    pub fn name(&self, kind: &str, random: u64) -> String {
        let Self { partition, offsets: Range { start, end }, generation, rewrites } = self;
        let rewrites = rewrites.map_or(String::new(), |count| format!("-r{count}"));
        format!("p{partition}-{start}-{end}-g{generation}{rewrites}-{random:016x}.{kind}")
    }

    /// Parses a file's name. Returns `None` unless the file is a segment's, or is a partial upload of one that a crash
    /// left behind.
    pub fn of(name: &str) -> Option<Self> {
        // A partial upload has the file's final name, followed by `#` and a number.
        let name = name.split_once('#').map_or(name, |(final_name, _)| final_name);
        let stem = name.strip_suffix(".parquet").or(name.strip_suffix(".rejects"))?;
        let parts: Vec<&str> = stem.split('-').collect();
        let [partition, start, end, generation, ref optional_parts @ .., _random] = parts[..] else { return None };
        Some(Self {
            partition: partition.strip_prefix('p')?.parse().ok()?,
            offsets: start.parse().ok()?..end.parse().ok()?,
            generation: generation.strip_prefix('g')?.parse().ok()?,
            rewrites: match optional_parts {
                [] => None,
                [count] => Some(count.strip_prefix('r')?.parse().ok()?),
                _ => return None,
            },
        })
    }

    /// Returns true if no manifest after `manifest` can accept the file. The file is then safe to delete, unless
    /// `manifest` itself has it.
    pub fn is_barred_by(&self, manifest: &Manifest) -> bool {
        if self.generation != manifest.generation {
            return self.generation < manifest.generation;
        }
        match self.rewrites {
            // A segment that was cut is accepted only while the manifest's position is at its start.
            None => self.offsets.start < manifest.position,
            // A replacement is accepted only until the next rewrite.
            Some(rewrites) => rewrites < manifest.rewrites,
        }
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
