//! Defines feature levels, which let a cluster be upgraded one node at a time.

/// A feature level says what a node may store, send to other nodes and demand of them.
///
/// A cluster runs at the level of the node with the earliest release. Each journal record bears the level that it was
/// written at as its format version. So a node of a lower level refuses the record, rather than reading it and dropping
/// the parts that it does not know.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FeatureLevel(pub u8);

impl FeatureLevel {
    /// The level of release 0.1.0.
    pub const FIRST: Self = Self(1);
    /// The level of the release after 0.1.0. ARCHITECTURE.md lists what needs it.
    pub const SECOND: Self = Self(2);
    /// The highest level that this build knows.
    pub const LATEST: Self = Self::SECOND;
}

impl Default for FeatureLevel {
    fn default() -> Self {
        Self::FIRST
    }
}
