//! Decodes keys or values, in whichever form they are written.

use std::sync::Arc;

use weirgate_api::text::cut;

use crate::connect::{self, ConnectSchema, Detail, Wrapper};
use crate::decoded::Decoded;
use crate::framing::{Frame, SchemaId, Side};
use crate::known::KnownSchemas;
use crate::schema::Schema;

/// A reader keeps this many schemas at hand, so that it seldom takes the lock of the [`KnownSchemas`].
const RECENT_SCHEMAS: usize = 16;
/// The cause of a failure is cut to about this length. It names each field on the way, and those can be many.
const MAX_CAUSE_BYTES: usize = 300;

/// Says what a stream's values are wrapped in.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Envelope {
    #[default]
    None,
    /// Kafka Connect wrote them. Its JSON has a schema with each key and value, unless that was turned off.
    Connect,
    /// They are Debezium's changes, which Kafka Connect wrote.
    Debezium,
}

/// Says how a stream's records are decoded.
#[derive(Clone, Default)]
pub struct Decoding {
    /// The schema of every value, if the user has given one.
    pub given: Option<Arc<Schema>>,
    pub envelope: Envelope,
    pub known: Arc<KnownSchemas>,
}

/// Says why a key or a value has not been decoded.
#[derive(Clone, Debug, PartialEq)]
pub enum Failure {
    /// It cannot be decoded, for this reason.
    Invalid(String),
    /// This schema must first be added to the [`KnownSchemas`].
    NeedsSchema(SchemaId),
}

impl<T: Into<String>> From<T> for Failure {
    fn from(reason: T) -> Self {
        Self::Invalid(reason.into())
    }
}

/// Decodes the keys or the values of one stream. Each thread needs its own.
pub struct Reader {
    decoding: Decoding,
    side: Side,
    detail: Detail,
    recent: Vec<(SchemaId, Arc<Schema>)>,
    last_connect_schema: Option<Arc<ConnectSchema>>,
}

impl Reader {
    pub fn new(decoding: &Decoding, side: Side) -> Self {
        let mut decoding = decoding.clone();
        if side == Side::Key {
            decoding.given = None;
        }
        Self { decoding, side, detail: Detail::All, recent: Vec::new(), last_connect_schema: None }
    }

    /// Makes a reader of values that may leave the `source` of a Debezium change untyped.
    pub fn of_rows(decoding: &Decoding) -> Self {
        let detail = if decoding.envelope == Envelope::Debezium { Detail::WithoutSource } else { Detail::All };
        Self { detail, ..Self::new(decoding, Side::Value) }
    }

    /// Decodes a key or a value. `header` is the record's schema header for that side.
    ///
    /// Returns `None` if the bytes have no frame or wrapper, and no schema was given. They are then what they are.
    #[inline]
    pub fn read<'a>(&'a mut self, bytes: &'a [u8], header: Option<&'a [u8]>) -> Result<Option<Decoded<'a>>, Failure> {
        let frame = Frame::of(self.side, bytes, header);
        if self.decoding.given.is_some() || frame.is_some() {
            self.read_by_schema(bytes, frame).map(Some)
        } else if self.decoding.envelope != Envelope::None && bytes.starts_with(b"{") {
            self.read_wrapped(bytes)
        } else {
            Ok(None)
        }
    }

    fn read_by_schema<'a>(&'a mut self, bytes: &'a [u8], frame: Option<Frame<'a>>) -> Result<Decoded<'a>, Failure> {
        let side = self.side;
        let Some(frame) = frame.filter(|_| self.decoding.given.is_none()) else {
            let schema = self.decoding.given.as_ref().ok_or("it has no schema")?;
            let explain =
                |cause| format!("the {side} is not {} of the given schema: {}", schema.source.format, brief(cause));
            return Ok(schema.read_given(bytes, frame).map_err(explain)?);
        };
        let schema = self.schema(frame.id)?;
        let explain =
            |cause| format!("the {side} is not {} of schema {}: {}", schema.source.format, frame.id, brief(cause));
        Ok(schema.read_framed(frame).map_err(explain)?)
    }

    #[inline]
    fn schema(&mut self, id: SchemaId) -> Result<&Schema, Failure> {
        if let Some(index) = self.recent.iter().position(|(recent, _)| *recent == id) {
            return Ok(&self.recent[index].1);
        }
        let known = self.decoding.known.get(id).ok_or(Failure::NeedsSchema(id))?;
        let schema = known.map_err(|reason| format!("the {} has the schema id {id}, and {reason}", self.side))?;
        self.recent.truncate(RECENT_SCHEMAS - 1);
        self.recent.insert(0, (id, schema));
        Ok(&self.recent[0].1)
    }

    /// Reads Kafka Connect's JSON. Returns `None` if it has no wrapper.
    fn read_wrapped<'a>(&'a mut self, bytes: &'a [u8]) -> Result<Option<Decoded<'a>>, Failure> {
        let side = self.side;
        let known = &self.decoding.known;
        let mut payload = self.last_connect_schema.as_ref().and_then(|schema| schema.payload_of(bytes));
        if payload.is_none() && connect::starts_like_wrapper(bytes) {
            self.last_connect_schema = known.connect_schema_of(bytes);
            payload = self.last_connect_schema.as_ref().and_then(|schema| schema.payload_of(bytes));
        }
        let payload = match payload {
            Some(payload) => payload,
            None => {
                let Some(wrapper) = Wrapper::of(bytes) else { return Ok(None) };
                if wrapper.schema == "null" {
                    return Ok(Some(Decoded::untyped(wrapper.payload)));
                }
                let explain = |cause| format!("the {side}'s schema cannot be read: {}", brief(cause));
                self.last_connect_schema = Some(known.connect_schema(wrapper.schema).map_err(explain)?);
                wrapper.payload
            }
        };
        let ConnectSchema { tree, root, .. } = self.last_connect_schema.as_deref().ok_or("it has no schema")?;
        let value =
            connect::read(tree, root, payload, self.detail).map_err(|cause| format!("the {side}: {}", brief(cause)))?;
        Ok(Some(Decoded::of_node(tree, root, value)))
    }
}

/// Shortens a cause that is too long, keeping its start and its end.
fn brief(cause: String) -> String {
    if cause.len() <= MAX_CAUSE_BYTES {
        return cause;
    }
    let end = &cause[cause.ceil_char_boundary(cause.len() - MAX_CAUSE_BYTES / 2)..];
    format!("{}...{end}", cut(&cause, MAX_CAUSE_BYTES / 4))
}
