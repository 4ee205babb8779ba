use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use crate::Error;

/// The last record written to each of some partitions: `STREAM@ID:PARTITION:OFFSET`, joined by commas.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mark(BTreeMap<(String, u32), u64>);

impl Mark {
    pub fn add(&mut self, stream: &str, id: impl fmt::Display, partition: u32, offset: u64) {
        self.raise((format!("{stream}@{id}"), partition), offset);
    }

    pub fn merge(&mut self, other: Self) {
        other.0.into_iter().for_each(|(place, offset)| self.raise(place, offset));
    }

    /// Each stream's name, its id if that was given, a partition and an offset.
    pub fn places(&self) -> impl Iterator<Item = (&str, Option<&str>, u32, u64)> {
        self.0.iter().map(|((stream, partition), offset)| match stream.split_once('@') {
            Some((name, id)) => (name, Some(id), *partition, *offset),
            None => (stream.as_str(), None, *partition, *offset),
        })
    }

    fn raise(&mut self, place: (String, u32), offset: u64) {
        let kept = self.0.entry(place).or_default();
        *kept = offset.max(*kept);
    }
}

impl fmt::Display for Mark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().enumerate().try_for_each(|(index, ((stream, partition), offset))| {
            write!(f, "{}{stream}:{partition}:{offset}", if index == 0 { "" } else { "," })
        })
    }
}

impl FromStr for Mark {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = |part: &str| {
            let (rest, offset) = part.rsplit_once(':')?;
            let (stream, partition) = rest.rsplit_once(':')?;
            Some(((stream.to_owned(), partition.parse().ok()?), offset.parse().ok()?))
        };
        let advice = "give one from `produce` or from an answer, or STREAM:PARTITION:OFFSET";
        text.split_terminator(',').try_fold(Self::default(), |mut mark, part| {
            let (place, offset) = parse(part).ok_or_else(|| Error::invalid(format!("that is not a mark; {advice}")))?;
            mark.raise(place, offset);
            Ok(mark)
        })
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
