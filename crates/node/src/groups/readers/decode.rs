//! Decodes the records of a reader's grants, at the node that the reader is connected to.

use weirgate_api::seat_response::Message;
use weirgate_api::{Grant, Join, NO_KEY_ID, Note, SeatResponse};

use crate::decoding::RecordDecoder;
use crate::error::Result;
use crate::node_log::NodeLog;

/// Records can be many times larger as JSON. So a grant is split, between two runs, once it has this many bytes.
const SPLIT_AT_BYTES: usize = 4 << 20;

/// Says what is done to a reader's grants before they are sent.
pub enum GrantDecoder {
    Nothing,
    /// The records stay as they are, and keys that have a registry's frame are also given as text.
    KeyTexts(RecordDecoder),
    Records(RecordDecoder),
}

/// Decodes a grant whose schemas are loaded. Returns one or more grants that together have its records.
fn decode_grant(decoder: &mut RecordDecoder, grant: &Grant) -> Vec<Grant> {
    let mut parts = Vec::new();
    let mut part = Grant::default();
    let mut notes = grant.notes.iter().peekable();
    for (index, (record, key_id)) in grant.records.iter().zip(&grant.key_ids).enumerate() {
        let begins_run = *key_id == NO_KEY_ID || part.key_ids.last() != Some(key_id);
        if begins_run && part.records.bytes() >= SPLIT_AT_BYTES {
            part.more = true;
            parts.push(std::mem::take(&mut part));
        }
        if let Some(note) = notes.next_if(|note| note.index as usize == index) {
            part.rest.notes.push(Note { index: part.records.len() as u32, ..*note });
        }
        part.key_ids.push(*key_id);
        decoder.decode(&record, &mut part.records, &mut part.rest.decode_errors);
    }
    part.more = grant.more;
    parts.push(part);

    // The reader returns the credit of each part as it finishes that part's records.
    let bytes_per_record = grant.bytes / grant.records.len().max(1) as u64;
    for part in &mut parts {
        part.bytes = bytes_per_record * part.records.len() as u64;
    }
    parts[0].bytes += grant.bytes - bytes_per_record * grant.records.len() as u64;
    parts
}

impl GrantDecoder {
    pub fn new(join: &Join, log: &NodeLog) -> Result<Self> {
        let registry = log.registry.clone();
        Ok(match &join.decoding {
            Some(decoding) => Self::Records(RecordDecoder::new(decoding, registry)?),
            None if join.wants_key_texts && registry.is_some() => Self::KeyTexts(RecordDecoder::for_keys(registry)),
            None => Self::Nothing,
        })
    }

    pub fn decodes_records(&self) -> bool {
        matches!(self, Self::Records(_))
    }

    /// Returns the messages to send in place of `seats`, as one list for each response. It fails if a schema cannot be
    /// had for now.
    pub async fn apply(&mut self, mut seats: Vec<SeatResponse>) -> Result<Vec<Vec<SeatResponse>>> {
        match self {
            Self::Nothing => {}
            Self::KeyTexts(decoder) => {
                for seat in &mut seats {
                    if let Some(Message::Grant(grant)) = &mut seat.message {
                        grant.rest.key_texts = decoder.key_texts(&grant.records).await;
                    }
                }
            }
            Self::Records(decoder) => return decode_all(decoder, seats).await,
        }
        Ok(vec![seats])
    }
}

async fn decode_all(decoder: &mut RecordDecoder, seats: Vec<SeatResponse>) -> Result<Vec<Vec<SeatResponse>>> {
    let mut responses = Vec::new();
    let mut response = Vec::new();
    let mut bytes = 0;
    for seat in seats {
        let Some(Message::Grant(grant)) = &seat.message else {
            response.push(seat);
            continue;
        };
        decoder.load_for(&grant.records).await?;
        for part in decode_grant(decoder, grant) {
            if bytes >= SPLIT_AT_BYTES {
                responses.push(std::mem::take(&mut response));
                bytes = 0;
            }
            bytes += part.records.bytes();
            response.push(SeatResponse { message: Some(Message::Grant(part)), ..seat });
        }
    }
    responses.push(response);
    Ok(responses)
}
