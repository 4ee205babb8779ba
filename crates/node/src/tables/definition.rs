//! What a table's definition in the catalog means: its settings and their defaults, its schema, and its partitions.

use weirgate_api::{Envelope, Error, OnLoss, OnReject, TableSettings, text};
use weirgate_formats::columns::{Column, parse_stored_columns, write_columns};
use weirgate_log::{StreamInfo, StreamLayout};
use weirgate_table::recast::is_held_alike;
use weirgate_table::{ColumnRules, KeyForm, NullMarkers, Schema, Source, Upsert};

use crate::catalog::{TableDecoding, TableDef};
use crate::decoding;
use crate::error::Result;
use crate::node_log::position::ResolvedPosition;

const DEFAULT_SEGMENT_ROWS: u64 = 1_000_000;
const DEFAULT_SEGMENT_BYTES: u64 = 64 << 20;
const DEFAULT_SEGMENT_AGE_MS: u64 = 600_000;
const MIN_SEGMENT_BYTES: u64 = 1 << 10;
pub const MAX_SEGMENT_BYTES: u64 = 128 << 20;
const MAX_REPLICAS: u32 = 16;
/// These are null in every column of a table that was made below feature level 2.
const FIRST_NULL_MARKERS: [&str; 6] = ["NA", "N/A", "n/a", "#N/A", "NULL", "\\N"];

impl TableDecoding {
    /// Returns the decoding for a table that has read only plain JSON so far. Its keys stay as they are.
    pub fn after_plain_json() -> Self {
        Self { are_keys_framed: Some(false), ..Self::default() }
    }
}

impl TableDef {
    /// Returns a new table, with this one's name, columns and settings, that starts at these positions of `stream`.
    pub fn starting_at(self, stream: &StreamInfo, positions: &[ResolvedPosition]) -> Self {
        let stream_id_bytes = stream.id.0.to_be_bytes().into();
        let starts = positions.iter().map(|position| position.offset).collect();
        Self { stored_id: fastrand::u64(..), stream_id_bytes, starts, is_copy: false, ..self }
    }

    /// Returns the table's settings, with the defaults filled in.
    pub fn in_effect(&self) -> TableSettings {
        let given = &self.settings;
        TableSettings {
            segment_rows: given.segment_rows.or(Some(DEFAULT_SEGMENT_ROWS)),
            segment_bytes: given.segment_bytes.or(Some(DEFAULT_SEGMENT_BYTES)),
            segment_age_ms: given.segment_age_ms.or(Some(DEFAULT_SEGMENT_AGE_MS)),
            max_age_ms: given.max_age_ms,
            staleness: given.staleness.clone().or(Some("0s".into())),
            // A new table is stored with `Stop`, so one that does not say was made when the default was to go on.
            on_loss: if given.on_loss() == OnLoss::Stop { OnLoss::Stop } else { OnLoss::Continue }.into(),
            replicas: Some(self.replicas()),
            on_reject: if given.on_reject() == OnReject::Stop { OnReject::Stop } else { OnReject::Continue }.into(),
            evolve: Some(given.evolve()),
        }
    }

    /// Returns the cells that are null in every column, or none if the table has the usual markers.
    pub fn null_markers(&self) -> Vec<String> {
        match &self.nulls {
            Some(nulls) => nulls.markers.clone(),
            None => FIRST_NULL_MARKERS.map(String::from).into(),
        }
    }

    pub fn nulls(&self) -> NullMarkers {
        let markers = self.null_markers();
        if markers.is_empty() { NullMarkers::Usual } else { NullMarkers::Chosen(markers) }
    }

    pub fn replicas(&self) -> u32 {
        self.settings.replicas.unwrap_or(1)
    }

    pub fn partitions(&self) -> u32 {
        self.starts.len() as u32
    }

    /// Describes the table's stream well enough to find its shards by, even if the stream is gone.
    pub fn stream_info(&self) -> StreamInfo {
        StreamInfo {
            name: self.stream.as_str().into(),
            id: self.stream_id(),
            layout: StreamLayout::new(self.partitions(), 0),
        }
    }

    pub fn envelope(&self) -> Envelope {
        match self.decoding.as_ref().map(|decoding| decoding.chosen.envelope()) {
            None | Some(Envelope::Unspecified) => Envelope::None,
            Some(envelope) => envelope,
        }
    }

    pub fn uses_registry(&self) -> bool {
        self.decoding.as_ref().is_some_and(|decoding| decoding.uses_registry)
    }

    /// Returns how the table decodes records. The result knows no schema of a registry yet.
    pub fn source(&self) -> Result<Source> {
        let Some(stored) = &self.decoding else { return Ok(Source::default()) };
        let keys = match stored.are_keys_framed {
            None => KeyForm::Unknown,
            Some(true) => KeyForm::Framed,
            Some(false) => KeyForm::Bytes,
        };
        Ok(Source { decoding: Some(decoding::compile(&stored.chosen)?), keys })
    }

    pub fn schema(&self) -> Result<Schema> {
        let upsert = || Upsert {
            primary_key: self.primary_key.clone(),
            version_column: self.version_column.clone(),
            // Debezium's changes may have had their envelope taken off, and then look like any others of Connect's.
            follows_changes: self.envelope() != Envelope::None && self.version_column.is_none(),
        };
        let first_columns = self.first_columns.as_deref().map(parse_stored_columns).transpose()?;
        let rules = ColumnRules { nulls: self.nulls(), evolves: self.settings.evolve(), first_columns };
        Schema::new(parse_stored_columns(&self.columns)?, self.is_upsert.then(upsert), rules)
    }

    /// Returns true if a replica that was loaded with `other` reads records into the same columns, in the same way.
    pub fn has_columns_of(&self, other: &Self) -> bool {
        self.column_changes == other.column_changes && self.columns == other.columns
    }

    /// Gives the table other columns. Those that it has must come first among them, in the same order.
    pub fn change_columns(&mut self, new: &[Column]) -> Result<()> {
        let old = parse_stored_columns(&self.columns)?;
        if !new.starts_with(&old) {
            self.column_changes += 1;
        }
        let are_types_kept = old.iter().zip(new).all(|(old, new)| is_held_alike(&old.kind, &new.kind));
        if !are_types_kept && self.first_columns.is_none() {
            self.first_columns = Some(self.columns.clone());
        }
        self.columns = write_columns(new);
        Ok(())
    }

    /// Checks the settings that are given and takes them. The others stay as they are.
    pub fn apply_settings(&mut self, given: TableSettings) -> Result<()> {
        let refuse = |message: &str| Err(Error::invalid(message));
        match given {
            TableSettings { segment_rows: Some(0), .. } => return refuse("a segment must have at least one row"),
            TableSettings { segment_age_ms: Some(..10), .. } => return refuse("a segment's age must be at least 10ms"),
            TableSettings { segment_bytes: Some(bytes), .. }
                if !(MIN_SEGMENT_BYTES..=MAX_SEGMENT_BYTES).contains(&bytes) =>
            {
                return refuse(&format!("a segment's size must be from 1KiB to {}", text::size(MAX_SEGMENT_BYTES)));
            }
            TableSettings { replicas: Some(count), .. } if !(1..=MAX_REPLICAS).contains(&count) => {
                return refuse(&format!("a table may have from 1 to {MAX_REPLICAS} replicas"));
            }
            TableSettings { max_age_ms: Some(1..), .. } if self.is_upsert => {
                return refuse(
                    "an upsert table cannot have --max-age, since dropping a delete could bring its row back; delete keys with null values",
                );
            }
            _ => {}
        }
        given.staleness.as_deref().map(text::parse_staleness).transpose()?;
        let on_loss = OnLoss::try_from(given.on_loss)
            .map_err(|_| Error::invalid("the server does not know that on-loss; upgrade it"))?;
        let on_reject = OnReject::try_from(given.on_reject)
            .map_err(|_| Error::invalid("the server does not know that on-reject; upgrade it"))?;
        let old = std::mem::take(&mut self.settings);
        self.settings = TableSettings {
            segment_rows: given.segment_rows.or(old.segment_rows),
            segment_bytes: given.segment_bytes.or(old.segment_bytes),
            segment_age_ms: given.segment_age_ms.or(old.segment_age_ms),
            max_age_ms: given.max_age_ms.or(old.max_age_ms).filter(|age| *age > 0),
            staleness: given.staleness.or(old.staleness),
            replicas: given.replicas.or(old.replicas),
            on_loss: if on_loss == OnLoss::Unspecified { old.on_loss } else { given.on_loss },
            on_reject: if on_reject == OnReject::Unspecified { old.on_reject } else { given.on_reject },
            evolve: given.evolve.or(old.evolve),
        };
        Ok(())
    }
}
