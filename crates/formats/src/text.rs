//! Turns a record's key and value into JSON text, for `consume --decode`, workers and the console.

use weirgate_api::limits;

use crate::debezium::Change;
use crate::decoded::Decoded;
use crate::framing::{SchemaHeaders, Side};
use crate::json;
use crate::keys::{self, TypedKey};
use crate::reader::{Decoding, Envelope, Failure, Reader};
use crate::value::Value;

/// A decoded value may be this large.
const MAX_TEXT_BYTES: usize = 4 * limits::RECORD_BYTES;

/// A record's key and value, each as JSON text if it was decoded, and otherwise as it was.
pub struct RecordText<'a> {
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    /// This says why the value cannot be decoded, if it cannot.
    pub error: Option<String>,
}

/// Decodes the records of one stream. The schemas that they need must be among the known ones.
pub struct TextDecoder {
    keys: Reader,
    values: Reader,
    envelope: Envelope,
    key_text: Vec<u8>,
    value_text: Vec<u8>,
}

impl TextDecoder {
    pub fn new(decoding: &Decoding) -> Self {
        // Whatever the values are, nobody wants to see the schema in a key.
        let of_keys = Decoding { envelope: Envelope::Connect, ..decoding.clone() };
        Self {
            keys: Reader::new(&of_keys, Side::Key),
            values: Reader::new(decoding, Side::Value),
            envelope: decoding.envelope,
            key_text: Vec::new(),
            value_text: Vec::new(),
        }
    }

    /// Decodes a record. A key that cannot be decoded stays as it is, since many keys are bytes with no schema.
    pub fn decode<'a>(
        &'a mut self,
        key: Option<&'a [u8]>,
        value: Option<&'a [u8]>,
        headers: SchemaHeaders<'_>,
    ) -> RecordText<'a> {
        self.key_text.clear();
        self.value_text.clear();
        let mut error = None;
        let mut is_value_decoded = false;
        if let Some(value) = value {
            match self.write_value(value, headers.value) {
                Ok(is_decoded) => is_value_decoded = is_decoded,
                Err(Failure::Invalid(reason)) => error = Some(reason),
                Err(Failure::NeedsSchema(id)) => error = Some(format!("schema {id} has not been fetched")),
            }
        }
        let mut text = RecordText { key, value, error };
        if let Some(key) = key
            && let Ok(Some(decoded)) = self.keys.read(key, headers.key)
        {
            decoded.value.write_json(&mut self.key_text);
            text.key = Some(&self.key_text[..]).filter(|json| *json != b"null");
        }
        if is_value_decoded {
            text.value = Some(&self.value_text[..]).filter(|json| *json != b"null");
        }
        text
    }

    /// Writes a value to `value_text`. Returns false if it is text that needs no decoding.
    fn write_value(&mut self, bytes: &[u8], header: Option<&[u8]>) -> Result<bool, Failure> {
        let decoded = match self.values.read(bytes, header)? {
            Some(decoded) => decoded,
            None => {
                let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
                let text =
                    text.ok_or("the value is not text, and names no schema in a registry; give one with --schema")?;
                if self.envelope != Envelope::Debezium {
                    return Ok(false);
                }
                Decoded::untyped(text.trim_ascii())
            }
        };
        if matches!(decoded.value, Value::Untyped(text) if !json::is_valid(text)) {
            return Err("the value is not valid JSON".into());
        }
        if self.envelope == Envelope::Debezium && !decoded.value.is_null() {
            Change::open(decoded)?.write_json(&mut self.value_text);
        } else {
            decoded.value.write_json(&mut self.value_text);
        }
        if self.value_text.len() > MAX_TEXT_BYTES {
            return Err(
                format!("as JSON, the value is over {}", weirgate_api::text::size(MAX_TEXT_BYTES as u64)).into()
            );
        }
        Ok(true)
    }

    /// Returns a key in a form that a person can read and type again.
    pub fn typeable_key(&mut self, key: &[u8], header: Option<&[u8]>) -> String {
        match self.keys.read(key, header) {
            Ok(Some(decoded)) => keys::text_of(&decoded.value),
            _ => keys::typeable(key).into(),
        }
    }

    /// Returns true if `typed` names this key.
    #[inline]
    pub fn key_matches(&mut self, typed: &TypedKey, key: &[u8], header: Option<&[u8]>) -> bool {
        if key == typed.bytes() {
            return true;
        }
        match self.keys.read(key, header) {
            Ok(Some(decoded)) => typed.matches(&decoded.value),
            _ => typed.matches_bytes(key),
        }
    }

    /// Returns the bytes by which a key is compared with others: its text if it has a schema, and otherwise itself.
    #[inline]
    pub fn comparable_key<'a>(&'a mut self, key: &'a [u8], header: Option<&'a [u8]>) -> &'a [u8] {
        // A plain JSON key is not searched for a wrapper, which would slow every such group down.
        if key.starts_with(b"{") && header.is_none() && !crate::connect::starts_like_wrapper(key) {
            return key;
        }
        match self.keys.read(key, header) {
            Ok(Some(decoded)) => {
                self.key_text.clear();
                keys::write_text(&decoded.value, &mut self.key_text);
                &self.key_text
            }
            Ok(None) => key,
            Err(_) => keys::without_schema(key),
        }
    }
}
