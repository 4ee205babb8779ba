//! Lists of records stay as they are on the wire. A struct for each record would cost more than all else that is done
//! with it, on both sides of a call.

use std::fmt;
use std::ops::{Deref, DerefMut};

use bytes::{Buf, BufMut};
use prost::encoding::{
    DecodeContext, WireType, check_wire_type, decode_varint, encode_varint, encoded_len_varint, skip_field,
};
use prost::{DecodeError, Message, Name};

use crate::Record;

/// The fields of a `Record`, and of a `Header`.
const OFFSET: u32 = 1;
const TIMESTAMP: u32 = 2;
const KEY: u32 = 3;
const VALUE: u32 = 4;
const HEADER: u32 = 5;
const HEADER_NAME: u32 = 1;
const HEADER_VALUE: u32 = 2;

type Header<'a> = (&'a str, Option<&'a [u8]>);

/// `repeated Record`.
#[derive(Clone, Default, PartialEq)]
pub struct Records {
    /// Valid `Record` messages, end to end.
    wire: Vec<u8>,
    places: Vec<Place>,
}

#[derive(Clone, Copy, PartialEq)]
struct Place {
    offset: u64,
    end: usize,
}

#[derive(Clone, Copy, Default)]
pub struct RecordView<'a> {
    pub offset: u64,
    pub timestamp: Option<i64>,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    /// The message from its first header on.
    from_headers: &'a [u8],
}

enum Field<'a> {
    Number(u64),
    Bytes(&'a [u8]),
    Other,
}

/// Prost's is not inlined, and most numbers here have one byte.
#[inline(always)]
fn take_number(rest: &mut &[u8]) -> Option<u64> {
    match **rest {
        [byte @ ..0x80, ref after @ ..] => {
            *rest = after;
            Some(byte.into())
        }
        _ => decode_varint(rest).ok(),
    }
}

/// `None` if the message is malformed, or has ended.
#[inline(always)]
fn take_field<'a>(rest: &mut &'a [u8]) -> Option<(u32, Field<'a>)> {
    let key = u32::try_from(take_number(rest)?).ok().filter(|key| key >> 3 > 0)?;
    let field = match WireType::try_from(u64::from(key & 7)).ok()? {
        WireType::Varint => Field::Number(take_number(rest)?),
        WireType::LengthDelimited => {
            let len = take_number(rest)?.try_into().ok()?;
            Field::Bytes(rest.split_off(..len)?)
        }
        other => skip_field(other, key >> 3, rest, DecodeContext::default()).map(|()| Field::Other).ok()?,
    };
    Some((key >> 3, field))
}

fn parse_header(mut rest: &[u8]) -> Option<Header<'_>> {
    let mut header = Header::default();
    while !rest.is_empty() {
        match take_field(&mut rest)? {
            (HEADER_NAME, Field::Bytes(name)) => header.0 = str::from_utf8(name).ok()?,
            (HEADER_VALUE, Field::Bytes(value)) => header.1 = Some(value),
            (HEADER_NAME | HEADER_VALUE, _) => return None,
            _ => {}
        }
    }
    Some(header)
}

impl<'a> RecordView<'a> {
    /// `None` if it is malformed.
    #[inline]
    fn parse(mut rest: &'a [u8]) -> Option<Self> {
        let mut record = Self::default();
        while let from_here @ [_, ..] = rest {
            match take_field(&mut rest)? {
                (OFFSET, Field::Number(offset)) => record.offset = offset,
                (TIMESTAMP, Field::Number(timestamp)) => record.timestamp = Some(timestamp as i64),
                (KEY, Field::Bytes(key)) => record.key = Some(key),
                (VALUE, Field::Bytes(value)) => record.value = Some(value),
                (HEADER, Field::Bytes(header)) => {
                    parse_header(header)?;
                    if record.from_headers.is_empty() {
                        record.from_headers = from_here;
                    }
                }
                (OFFSET..=HEADER, _) => return None,
                _ => {}
            }
        }
        Some(record)
    }

    #[inline]
    pub fn headers(&self) -> impl Iterator<Item = Header<'a>> + Clone + use<'a> {
        let mut rest = self.from_headers;
        let fields = std::iter::from_fn(move || if rest.is_empty() { None } else { take_field(&mut rest) });
        fields.filter_map(|field| if let (HEADER, Field::Bytes(header)) = field { parse_header(header) } else { None })
    }

    /// As [`Record::size`].
    #[inline]
    pub fn size(&self) -> usize {
        size(self.key, self.value, self.headers())
    }
}

#[inline]
fn size<'a>(key: Option<&[u8]>, value: Option<&[u8]>, headers: impl Iterator<Item = Header<'a>>) -> usize {
    let len = |bytes: Option<&[u8]>| bytes.map_or(0, <[u8]>::len);
    len(key) + len(value) + headers.map(|(name, value)| 8 + name.len() + len(value)).sum::<usize>()
}

impl Record {
    fn header_views(&self) -> impl Iterator<Item = Header<'_>> {
        self.headers.iter().map(|header| (header.name.as_str(), header.value.as_deref()))
    }

    /// The bytes that count against [`crate::limits::RECORD_BYTES`]: its content, and 8 for each header.
    #[inline]
    pub fn size(&self) -> usize {
        size(self.key.as_deref(), self.value.as_deref(), self.header_views())
    }
}

/// For a tag under 16, whose key is one byte.
#[inline]
fn put_head(out: &mut Vec<u8>, tag: u32, wire_type: WireType, mut number: u64) {
    out.push((tag << 3) as u8 | wire_type as u8);
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

#[inline]
fn put_bytes(out: &mut Vec<u8>, tag: u32, bytes: Option<&[u8]>) {
    if let Some(bytes) = bytes {
        put_head(out, tag, WireType::LengthDelimited, bytes.len() as u64);
        out.extend_from_slice(bytes);
    }
}

#[inline]
fn field_len(content: usize) -> usize {
    1 + encoded_len_varint(content as u64) + content
}

impl Records {
    #[inline]
    pub fn len(&self) -> usize {
        self.places.len()
    }

    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    /// About what they take in a message.
    pub fn bytes(&self) -> usize {
        self.wire.len() + 3 * self.len()
    }

    /// Makes room for about so many more bytes.
    pub fn reserve(&mut self, bytes: usize) {
        self.wire.reserve(bytes);
    }

    #[inline]
    pub fn offset(&self, index: usize) -> u64 {
        self.places[index].offset
    }

    #[inline]
    pub fn offsets(&self, indexes: std::ops::Range<usize>) -> impl Iterator<Item = u64> {
        self.places[indexes].iter().map(|place| place.offset)
    }

    #[inline]
    fn message(&self, index: usize) -> &[u8] {
        &self.wire[index.checked_sub(1).map_or(0, |before| self.places[before].end)..self.places[index].end]
    }

    #[inline]
    pub fn get(&self, index: usize) -> RecordView<'_> {
        RecordView::parse(self.message(index)).unwrap_or_default()
    }

    pub fn iter(&self) -> impl Iterator<Item = RecordView<'_>> {
        (0..self.len()).map(|index| self.get(index))
    }

    #[inline]
    pub fn push<'a>(
        &mut self,
        (offset, timestamp): (u64, Option<i64>),
        [key, value]: [Option<&[u8]>; 2],
        headers: impl Iterator<Item = (impl AsRef<str>, Option<&'a [u8]>)>,
    ) {
        let wire = &mut self.wire;
        if offset > 0 {
            put_head(wire, OFFSET, WireType::Varint, offset);
        }
        if let Some(timestamp) = timestamp {
            put_head(wire, TIMESTAMP, WireType::Varint, timestamp as u64);
        }
        put_bytes(wire, KEY, key);
        put_bytes(wire, VALUE, value);
        for (name, value) in headers {
            let name = name.as_ref().as_bytes();
            let len = field_len(name.len()) + value.map_or(0, |value| field_len(value.len()));
            put_head(wire, HEADER, WireType::LengthDelimited, len as u64);
            put_bytes(wire, HEADER_NAME, Some(name));
            put_bytes(wire, HEADER_VALUE, value);
        }
        self.places.push(Place { offset, end: wire.len() });
    }

    #[inline]
    pub fn add(&mut self, record: &Record) {
        let fields = [record.key.as_deref(), record.value.as_deref()];
        self.push((record.offset, record.timestamp), fields, record.header_views());
    }

    #[inline]
    fn merge(&mut self, input: &mut impl Buf) -> Result<(), DecodeError> {
        let (len, start) = (decode_varint(input)?, self.wire.len());
        let len = usize::try_from(len).ok().filter(|len| *len <= input.remaining()).ok_or_else(malformed)?;
        if self.wire.capacity() - start < len {
            // What is left may be other lists', so it is no size to trust. Large steps keep the copying small.
            self.wire.reserve_exact(input.remaining().min(8 * (start + len)));
        }
        // Messages are decoded from one piece of memory.
        let message = input.chunk().get(..len).ok_or_else(malformed)?;
        let offset = RecordView::parse(message).ok_or_else(malformed)?.offset;
        self.wire.extend_from_slice(message);
        input.advance(len);
        self.places.push(Place { offset, end: self.wire.len() });
        Ok(())
    }
}

/// Prost makes errors only of its own, and this is the one for input that ends too soon.
#[cold]
fn malformed() -> DecodeError {
    decode_varint(&mut &[][..]).expect_err("nothing is no number")
}

impl<'a> FromIterator<&'a Record> for Records {
    fn from_iter<T: IntoIterator<Item = &'a Record>>(given: T) -> Self {
        let mut records = Self::default();
        given.into_iter().for_each(|record| records.add(record));
        records
    }
}

impl fmt::Debug for Records {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

impl fmt::Debug for RecordView<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = |bytes: Option<&[u8]>| bytes.map(|bytes| bytes.escape_ascii().to_string());
        let headers = Vec::from_iter(self.headers().map(|(name, value)| (name, text(value))));
        let mut fields = f.debug_struct("Record");
        fields.field("offset", &self.offset).field("timestamp", &self.timestamp);
        fields.field("key", &text(self.key)).field("value", &text(self.value)).field("headers", &headers).finish()
    }
}

/// A message whose field number `TAG` is a list of records. `build.rs` generates `T` from its other fields.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct WithRecords<T, const TAG: u32> {
    pub records: Records,
    pub rest: T,
}

impl<T, const TAG: u32> Deref for WithRecords<T, TAG> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.rest
    }
}

impl<T, const TAG: u32> DerefMut for WithRecords<T, TAG> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.rest
    }
}

impl<T, const TAG: u32> From<T> for WithRecords<T, TAG> {
    fn from(rest: T) -> Self {
        Self { records: Records::default(), rest }
    }
}

impl<T: Message, const TAG: u32> Message for WithRecords<T, TAG> {
    fn encode_raw(&self, out: &mut impl BufMut) {
        const { assert!(TAG < 16) };
        for message in (0..self.records.len()).map(|index| self.records.message(index)) {
            let mut head = [(TAG << 3) as u8 | WireType::LengthDelimited as u8; 11];
            encode_varint(message.len() as u64, &mut &mut head[1..]);
            out.put_slice(&head[..field_len(message.len()) - message.len()]);
            out.put_slice(message);
        }
        self.rest.encode_raw(out);
    }

    fn merge_field(
        &mut self,
        tag: u32,
        wire_type: WireType,
        input: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        if tag != TAG {
            return self.rest.merge_field(tag, wire_type, input, context);
        }
        check_wire_type(WireType::LengthDelimited, wire_type)?;
        self.records.merge(input)
    }

    fn encoded_len(&self) -> usize {
        let add = |(start, total), place: &Place| (place.end, total + field_len(place.end - start));
        self.records.places.iter().fold((0, self.rest.encoded_len()), add).1
    }

    fn clear(&mut self) {
        self.records = Records::default();
        self.rest.clear();
    }
}

impl<T: Name, const TAG: u32> Name for WithRecords<T, TAG> {
    const NAME: &'static str = T::NAME;
    const PACKAGE: &'static str = Record::PACKAGE;
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::option;
    use proptest::prelude::*;

    use super::*;
    use crate::ProduceRequest;

    /// What Prost would generate.
    #[derive(Clone, PartialEq, Message)]
    struct Plain {
        #[prost(string, tag = "1")]
        stream: String,
        #[prost(message, repeated, tag = "2")]
        records: Vec<Record>,
    }

    fn owned(view: RecordView<'_>) -> Record {
        let own = |bytes: Option<&[u8]>| bytes.map(bytes::Bytes::copy_from_slice);
        let headers =
            view.headers().map(|(name, value)| crate::Header { name: name.into(), value: own(value) }).collect();
        Record { offset: view.offset, timestamp: view.timestamp, key: own(view.key), value: own(view.value), headers }
    }

    fn record() -> impl Strategy<Value = Record> {
        let bytes = || option::of(vec(any::<u8>(), 0..200).prop_map(bytes::Bytes::from));
        let headers = vec((".{0,4}", bytes()).prop_map(|(name, value)| crate::Header { name, value }), 0..3);
        (prop_oneof![Just(0), any::<u64>()], option::of(any::<i64>()), bytes(), bytes(), headers)
            .prop_map(|(offset, timestamp, key, value, headers)| Record { offset, timestamp, key, value, headers })
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default()
        })]

        #[test]
        fn prost_reads_what_is_written(records in vec(record(), 0..5)) {
            let mut request = ProduceRequest { records: records.iter().collect(), ..Default::default() };
            request.stream = "s".into();
            let wire = request.encode_to_vec();
            prop_assert_eq!(wire.len(), request.encoded_len());
            prop_assert!(request.records.iter().map(|view| view.size()).eq(records.iter().map(Record::size)));
            prop_assert_eq!(Plain::decode(&*wire).unwrap(), Plain { stream: "s".into(), records });
        }

        #[test]
        fn it_takes_and_refuses_what_prost_does(record in record(), changes in vec((0..24usize, 0..48u8), 0..3)) {
            let mut message = record.encode_to_vec();
            changes.into_iter().for_each(|(at, byte)| message.insert(at.min(message.len()), byte));
            let mut wire = Vec::new();
            put_bytes(&mut wire, 2, Some(&message));
            let ours = ProduceRequest::decode(&*wire).map(|request| request.records.iter().map(owned).collect());
            prop_assert_eq!(ours.ok(), Plain::decode(&*wire).map(|plain| plain.records).ok());
        }
    }
}
