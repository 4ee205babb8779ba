//! Encodes and decodes the API's messages that hold a list of records, without decoding the records themselves.

use std::ops::{Deref, DerefMut};

use bytes::{Buf, BufMut};
use prost::encoding::{DecodeContext, WireType, check_wire_type, encode_varint};
use prost::{DecodeError, Message, Name};

use super::Records;
use super::wire::{field_len, one_byte_key};
use crate::Record;

/// The longest prefix that a record can have: a one-byte field key, and a varint of ten bytes for its length.
const MAX_PREFIX_BYTES: usize = 11;

/// A message whose field number `TAG` is a list of records.
///
/// `build.rs` generates `T` from the message's other fields, which can be reached directly through `Deref`.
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
        const { assert!(TAG < 16, "the field's key must fit in one byte") };
        for index in 0..self.records.len() {
            let message = self.records.message(index);
            // The key and the length are gathered first, so that they take only one write to `out`.
            let mut prefix = [0u8; MAX_PREFIX_BYTES];
            prefix[0] = one_byte_key(TAG, WireType::LengthDelimited);
            encode_varint(message.len() as u64, &mut &mut prefix[1..]);
            let prefix_len = field_len(message.len()) - message.len();
            out.put_slice(&prefix[..prefix_len]);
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
        self.records.push_from_wire(input)
    }

    fn encoded_len(&self) -> usize {
        let mut total = self.rest.encoded_len();
        let mut start = 0;
        for entry in &self.records.entries {
            total += field_len(entry.encoded_end - start);
            start = entry.encoded_end;
        }
        total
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
    use crate::records::wire::put_bytes;
    use crate::{ProduceRequest, RecordView};

    /// The struct that prost would generate for a `ProduceRequest`, to compare against.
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
        fn accepts_and_refuses_what_prost_does(record in record(), changes in vec((0..24usize, 0..48u8), 0..3)) {
            let mut message = record.encode_to_vec();
            for (at, byte) in changes {
                message.insert(at.min(message.len()), byte);
            }
            let mut wire = Vec::new();
            put_bytes(&mut wire, 2, Some(&message));
            let ours = ProduceRequest::decode(&*wire).map(|request| request.records.iter().map(owned).collect());
            prop_assert_eq!(ours.ok(), Plain::decode(&*wire).map(|plain| plain.records).ok());
        }
    }
}
