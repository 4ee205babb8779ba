//! Finds the schemas that a table's records name: among those that are kept with the table, or else in the registry.

use std::sync::Arc;
use std::time::Instant;

use weirgate_api::{Error, Reason};
use weirgate_formats::keys::TypedKey;
use weirgate_formats::{Format, KnownSchemas, Schema, SchemaId, Side};
use weirgate_record::RecordRef;
use weirgate_table::blocking;

use super::Replica;
use crate::catalog::TableDef;
use crate::decoding::{self, NO_REGISTRY, SchemaOrRefusal};
use crate::error::Result;

impl Replica {
    fn known_schemas(&self) -> Option<&KnownSchemas> {
        Some(&self.rows.source.decoding.as_ref()?.known)
    }

    /// Returns the ids in `records` whose schemas the table needs, and has not asked for lately.
    pub(super) fn missing_schemas<'a>(&self, records: impl Iterator<Item = RecordRef<'a>>) -> Vec<SchemaId> {
        let Some(known) = self.known_schemas() else { return Vec::new() };
        known.expire(Instant::now());
        known.missing_in(records, &self.rows.source.sides())
    }

    pub(super) async fn load_schemas(&self, ids: Vec<SchemaId>) -> Result<()> {
        let Some(known) = self.known_schemas() else { return Ok(()) };
        decoding::load_schemas(known, ids, |id| self.find_schema(id)).await
    }

    /// Loads the schema that a record waits for, and then as many of the `later` ones as it can.
    pub(super) async fn load_needed_schema(&self, needed: SchemaId, mut later: Vec<SchemaId>) -> Result<()> {
        self.load_schemas(vec![needed]).await?;
        later.retain(|id| *id != needed);
        // One that cannot be had holds the partition up only when its own record is reached.
        let _ = self.load_schemas(later).await;
        Ok(())
    }

    /// Takes note of the formats that `def` says have been read, since the rows may have come with no record decoded.
    pub(super) fn note_formats(&self, def: &TableDef) {
        if let Some(known) = self.known_schemas()
            && def.decoding.as_ref().is_some_and(|decoding| decoding.uses_protobuf)
        {
            known.note_protobuf();
        }
    }

    /// Forgets the ids that the registry did not have, so that they are asked for again.
    pub(super) fn forget_refused_schemas(&self) {
        if let Some(known) = self.known_schemas() {
            known.forget_refusals();
        }
        if let Some(registry) = &self.context.log.registry {
            registry.forget_refusals();
        }
    }

    /// Loads the schemas of those keys of a lookup that are given as they are in the log.
    pub async fn load_schemas_of_keys(&self, keys: &[impl AsRef<[u8]>]) -> Result<()> {
        let Some(known) = self.known_schemas().filter(|_| self.rows.source.sides().contains(&Side::Key)) else {
            return Ok(());
        };
        let id_in = |key: &_| SchemaId::of(Side::Key, TypedKey::new(AsRef::as_ref(key)).bytes(), None);
        let ids = Vec::from_iter(keys.iter().filter_map(id_in));
        known.expire(Instant::now());
        self.load_schemas(known.missing(ids)).await
    }

    /// Finds one schema. An error means that the record must wait.
    async fn find_schema(&self, id: SchemaId) -> Result<SchemaOrRefusal> {
        let uses_registry = self.def().uses_registry();
        if uses_registry && let Some(source) = self.rows.folder.kept_schema(id).await? {
            return blocking(|| Ok(Schema::compile(source).map(Arc::new))).await;
        }
        let Some(registry) = &self.context.log.registry else {
            if uses_registry {
                return Err(Error::new(
                    Reason::Unavailable,
                    format!("a record has the schema id {id}, and {NO_REGISTRY}"),
                ));
            }
            return Ok(Err(NO_REGISTRY.into()));
        };
        let fetched = registry.fetch(id).await?;
        if let Ok(schema) = &fetched {
            // A schema that is kept is not fetched again, so its use is noted first.
            self.note_use_of_registry(schema.source.format).await?;
            self.rows.folder.keep_schema(id, &schema.source).await?;
        }
        Ok(fetched)
    }

    async fn note_use_of_registry(&self, format: Format) -> Result<()> {
        self.amend_def(move |def| {
            if let Some(decoding) = &mut def.decoding {
                decoding.uses_registry = true;
                decoding.uses_protobuf |= format == Format::Protobuf;
            }
            Ok(())
        })
        .await
    }
}
