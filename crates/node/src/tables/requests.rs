//! The request that a replica sends to the shard that has its table's manifest in a partition.

use serde::{Deserialize, Serialize};
use weirgate_ids::TableId;
use weirgate_manifest::ManifestDelta;

use crate::error::Result;
use crate::shard::{ManifestProposal, ShardContext, ShardRequest, ShardRouter};

pub fn register(router: &ShardRouter) {
    router.register::<ChangeManifest>();
}

/// This proposes a change to a manifest, or none. It responds with what the replica lacks of the manifest afterwards,
/// whether or not the change was taken.
#[derive(Serialize, Deserialize)]
pub struct ChangeManifest {
    /// The table's id.
    pub id: TableId,
    /// The version of the columns that the replica reads records into.
    pub columns: u32,
}

impl ShardRequest for ChangeManifest {
    const KIND: &'static str = "consult-table";
    const OUTLIVES_STREAM: bool = true;
    type Input = ManifestProposal;
    type Response = ManifestDelta;

    fn handle(&self, context: ShardContext<'_>, proposal: ManifestProposal) -> Result<ManifestDelta> {
        context.owner.change_manifest(self.id, self.columns, context.partition, proposal)
    }
}

#[test]
fn its_bytes_between_nodes_are_pinned() {
    let proposal =
        r#"{"start":1,"basis":{"generation":2,"position":3,"revision":4,"rewrites":5},"change":{"Expire":6}}"#;
    assert_eq!(serde_json::to_string(&serde_json::from_str::<ManifestProposal>(proposal).unwrap()).unwrap(), proposal);

    let mut manifest = weirgate_manifest::Manifest::default();
    manifest.apply(serde_json::from_str(r#"{"ledger":{"position":7},"from":0,"until":9}"#).unwrap());
    assert_eq!(manifest.position, 7);
}
