//! Reads a sample of a new table's stream, to find its envelope, its key and its columns.

use std::ops::Range;

use weirgate_api::{CreateTableRequest, Error};
use weirgate_formats::columns::{parse_columns, write_columns};
use weirgate_formats::{Decoding, Envelope, Side};
use weirgate_ids::Offset;
use weirgate_journal::FeatureLevel;
use weirgate_log::{Fetch, PartitionId, READ_BYTES, StreamInfo};
use weirgate_record::RecordRef;
use weirgate_table::{KeyForm, Survey, SurveyRequest, blocking, survey};

use super::Tables;
use crate::catalog::{TableDecoding, TableDef};
use crate::decoding;
use crate::error::{Result, from_log};
use crate::node_log::position::ResolvedPosition;

/// A sample is so many reads, spread over the partitions and over each one's offsets.
const SAMPLE_READS: usize = 32;
/// If the columns are declared, so many reads are enough to show how the records are encoded.
const SAMPLE_READS_IF_DECLARED: usize = 2;

/// This is what the making of a table has found out, which its response tells the user.
#[derive(Default)]
pub struct Findings {
    /// How many records its columns were found in.
    pub sampled: u64,
    pub notes: Vec<String>,
}

/// Holds some reads of a stream, each with the offset at which it began.
#[derive(Default)]
struct Sample(Vec<(Offset, Fetch)>);

impl Sample {
    fn records(&self) -> impl Iterator<Item = RecordRef<'_>> {
        self.0.iter().flat_map(|(from, fetch)| fetch.records(*from))
    }
}

/// Returns the error for a sample that has given no columns.
fn no_columns(stream: &str, only_failure: Option<String>) -> Error {
    Error::invalid(match only_failure {
        Some(failure) => format!("no columns can be found in stream {stream}: {failure}"),
        None => format!(
            "stream {stream} has no JSON objects to find columns in; write some first, give --columns \"id BIGINT, \
             name TEXT\", or give --schema FILE for Avro or Protobuf"
        ),
    })
}

/// Makes a table of Debezium's changes a copy of the database's table. One with no key can only be added to.
fn follow_changes(def: &mut TableDef, survey: &mut Survey) {
    if survey.is_keyless && def.primary_key.is_empty() && !def.is_upsert {
        let note = "these changes have no keys, so an update or a delete is rejected; give --primary-key if the rows \
                    have one";
        survey.notes.push(note.into());
        return;
    }
    def.is_upsert = true;
    if def.primary_key.is_empty() {
        def.primary_key = std::mem::take(&mut survey.key_columns);
    }
}

impl Tables {
    /// Completes a new table's definition with what `request` says of its records, and what a sample of them shows.
    pub(super) async fn define_by_sample(
        &self,
        def: &mut TableDef,
        request: &CreateTableRequest,
        stream: &StreamInfo,
        starts: &[ResolvedPosition],
    ) -> Result<Findings> {
        let mut chosen = request.decoding.clone().unwrap_or_default();
        let decoding = decoding::compile(&chosen)?;
        let envelope = decoding::envelope_of(&chosen)?;
        if decoding.given.is_some() || decoding.envelope != Envelope::None {
            self.cluster.require_level(FeatureLevel::SECOND, "--schema or --envelope")?;
        }
        let can_decode = self.catalog.level() >= FeatureLevel::SECOND;
        let declared = Some(request.columns.trim()).filter(|text| !text.is_empty()).map(parse_columns).transpose()?;
        if declared.is_none() && can_decode {
            def.settings.evolve.get_or_insert(true);
        }

        let reads = if declared.is_some() { SAMPLE_READS_IF_DECLARED } else { SAMPLE_READS };
        let sample = self.sample(stream, starts, reads).await?;
        let uses_registry = can_decode && self.load_schemas_of(&sample, &decoding).await?;
        let survey_request = SurveyRequest {
            decoding: can_decode.then_some(decoding),
            envelope,
            columns: declared,
            nulls: def.nulls(),
            evolves: def.settings.evolve(),
        };
        let mut survey = blocking(move || survey(survey_request, &Vec::from_iter(sample.records()))).await?;
        if survey.columns.is_empty() {
            let of_schema = chosen.schema_files.first().map(|file| format!("{} is no record with fields", file.name));
            return Err(no_columns(&stream.name, survey.only_failure.or(of_schema)));
        }

        def.columns = write_columns(&survey.columns);
        if can_decode {
            chosen.set_envelope(decoding::envelope_in_api(survey.source.envelope()));
            let are_keys_framed = match survey.source.keys {
                KeyForm::Unknown => None,
                KeyForm::Framed => Some(true),
                KeyForm::Bytes => Some(false),
            };
            def.decoding = Some(TableDecoding { chosen, are_keys_framed, uses_registry, uses_protobuf: false });
        }
        if survey.source.envelope() == Envelope::Debezium {
            follow_changes(def, &mut survey);
        }
        Ok(Findings { sampled: survey.records, notes: survey.notes })
    }

    /// Loads the schemas that a sample's records name. Returns true if the registry has any of them.
    async fn load_schemas_of(&self, sample: &Sample, decoding: &Decoding) -> Result<bool> {
        let fetch = |id| decoding::fetch_from(self.log.registry.as_deref(), id);
        let sides: &[Side] = if decoding.given.is_some() { &[Side::Key] } else { &[Side::Value, Side::Key] };
        let mut has_any = false;
        for side in sides {
            let ids = decoding.known.missing_in(sample.records(), &[*side]);
            decoding::load_schemas(&decoding.known, ids.clone(), &fetch).await?;
            has_any |= ids.iter().any(|id| matches!(decoding.known.get(*id), Some(Ok(_))));
        }
        Ok(has_any)
    }

    /// Samples what the table will read. If that is nothing yet, it samples all of the stream.
    async fn sample(&self, stream: &StreamInfo, starts: &[ResolvedPosition], reads: usize) -> Result<Sample> {
        let reads_nothing = starts.iter().all(|start| start.offset >= start.bounds.end);
        let mut spans = Vec::new();
        for ResolvedPosition { partition, offset, bounds, .. } in starts {
            let first = if reads_nothing { bounds.start } else { bounds.start.max(*offset) };
            if first < bounds.end && spans.len() < reads {
                spans.push((stream.partition(*partition), first..bounds.end));
            }
        }
        let reads_in_each = (reads / spans.len().max(1)) as u64;
        let mut sample = Sample::default();
        for (partition, offsets) in spans {
            self.sample_partition(&mut sample, &partition, offsets, reads_in_each).await?;
        }
        Ok(sample)
    }

    /// Adds to `sample` so many reads, spread evenly over `offsets`.
    async fn sample_partition(
        &self,
        sample: &mut Sample,
        partition: &PartitionId,
        offsets: Range<Offset>,
        reads: u64,
    ) -> Result<()> {
        let step = (offsets.end - offsets.start) / reads;
        let mut next = offsets.start;
        for read in 0..reads {
            let from = next.max(offsets.start + step * read);
            let fetch = match self.log.engine.read(partition, from.min(offsets.end), READ_BYTES).await {
                Err(weirgate_log::Error::Trimmed { .. }) => continue,
                fetch => fetch.map_err(from_log)?,
            };
            next = fetch.next;
            sample.0.push((from, fetch));
            if next >= offsets.end {
                break;
            }
        }
        Ok(())
    }
}
