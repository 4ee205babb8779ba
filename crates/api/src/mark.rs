//! Builds, prints and parses marks. A write returns a mark, and a query can demand that its answer covers one.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use crate::Error;

/// The offset of the last record that was written to each of some partitions.
///
/// As text, a mark is a list of `STREAM@ID:PARTITION:OFFSET`, joined by commas. A user may leave out the `@ID`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mark {
    last_offsets: BTreeMap<MarkedPartition, u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct MarkedPartition {
    /// The stream as the mark's text has it: `STREAM@ID`, or only `STREAM`.
    stream: String,
    partition: u32,
}

impl Mark {
    /// Makes the mark cover `offset` in one partition of the stream that has this name and id.
    pub fn add(&mut self, stream: &str, id: impl fmt::Display, partition: u32, offset: u64) {
        self.raise(MarkedPartition { stream: format!("{stream}@{id}"), partition }, offset);
    }

    /// Makes the mark also cover everything that `other` covers.
    pub fn merge(&mut self, other: Self) {
        for (marked, offset) in other.last_offsets {
            self.raise(marked, offset);
        }
    }

    /// Returns an item for each marked partition: the stream's name, the stream's id if the mark has it, the
    /// partition's number and the last offset.
    pub fn places(&self) -> impl Iterator<Item = (&str, Option<&str>, u32, u64)> {
        self.last_offsets.iter().map(|(MarkedPartition { stream, partition }, offset)| match stream.split_once('@') {
            Some((name, id)) => (name, Some(id), *partition, *offset),
            None => (stream.as_str(), None, *partition, *offset),
        })
    }

    /// Sets a partition's last offset, unless the mark has a greater one already.
    fn raise(&mut self, marked: MarkedPartition, offset: u64) {
        let last_offset = self.last_offsets.entry(marked).or_default();
        *last_offset = offset.max(*last_offset);
    }
}

impl fmt::Display for Mark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (MarkedPartition { stream, partition }, offset)) in self.last_offsets.iter().enumerate() {
            let separator = if index == 0 { "" } else { "," };
            write!(f, "{separator}{stream}:{partition}:{offset}")?;
        }
        Ok(())
    }
}

/// Parses one `STREAM:PARTITION:OFFSET` into the partition and its offset. Returns `None` if the text is malformed.
fn parse_part(part: &str) -> Option<(MarkedPartition, u64)> {
    let (rest, offset) = part.rsplit_once(':')?;
    let (stream, partition) = rest.rsplit_once(':')?;
    let marked = MarkedPartition { stream: stream.to_owned(), partition: partition.parse().ok()? };
    Some((marked, offset.parse().ok()?))
}

impl FromStr for Mark {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut mark = Self::default();
        for part in text.split_terminator(',') {
            let Some((marked, offset)) = parse_part(part) else {
                let advice = "give one from `produce` or from an answer, or STREAM:PARTITION:OFFSET";
                return Err(Error::invalid(format!("that is not a mark; {advice}")));
            };
            mark.raise(marked, offset);
        }
        Ok(mark)
    }
}

#[test]
fn merging_keeps_the_latest_of_each_partition() {
    let mut mark: Mark = "s@1f:0:7,s@1f:2:3".parse().unwrap();
    mark.merge("s@1f:0:5,s@1f:1:9,s@1f:1:8".parse().unwrap());
    mark.add("s", "1f", 2, 4);
    assert_eq!(mark.to_string(), "s@1f:0:7,s@1f:1:9,s@1f:2:4");
    assert!("s:0".parse::<Mark>().is_err());
}
