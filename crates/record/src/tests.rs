//! Pins the bytes of a chunk, and checks that records survive encoding and that junk causes no panic.

use proptest::prelude::*;

use super::*;

#[test]
fn bytes_are_as_drawn() {
    let mut builder = ChunkBuilder::default();
    builder.push(1000, Some(b"k"), Some(b"v1"), [(&b"a"[..], None)]);
    builder.push(999, None, Some(b""), []);
    let chunk = builder.finish().unwrap().placed_at(7);
    #[rustfmt::skip]
    let expected: &[u8] = &[
        0, 0, 0, 0, 0, 0, 0, 7,  0, 0, 0, 69,  0, 0, 0, 0,  2,  0x48, 0xe8, 0x6a, 0x8b,  0, 0,  0, 0, 0, 1,
        0, 0, 0, 0, 0, 0, 3, 232,  0, 0, 0, 0, 0, 0, 3, 232,
        255, 255, 255, 255, 255, 255, 255, 255,  255, 255,  255, 255, 255, 255,  0, 0, 0, 2,
        24, 0, 0, 0,  2, b'k',  4, b'v', b'1',  2,  2, b'a', 1,
        12, 0, 1, 2,  1,  0,  0,
    ];
    assert_eq!(chunk.bytes(), expected);
}

/// A field is a record's key, its value or a header's value, any of which may be null.
type Field = Option<Vec<u8>>;

fn field() -> impl Strategy<Value = Field> {
    proptest::option::of(proptest::collection::vec(any::<u8>(), 0..200))
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default()
    })]

    #[test]
    fn records_come_back_as_pushed(
        records in proptest::collection::vec(
            (any::<i64>(), field(), field(), proptest::collection::vec((".{0,9}", field()), 0..4)), 1..20)
    ) {
        let mut builder = ChunkBuilder::default();
        for (time, key, value, headers) in &records {
            let headers = headers.iter().map(|(name, value)| (name.as_bytes(), value.as_deref()));
            builder.push(*time, key.as_deref(), value.as_deref(), headers);
        }
        let chunk = builder.finish().unwrap();
        prop_assert!(Header::of_intact_chunk(chunk.bytes()).is_some());
        let own = |field: Option<&[u8]>| field.map(<[u8]>::to_vec);
        let back: Vec<_> = chunk.records().map(|RecordRef { timestamp, body, .. }| {
            let headers = body.headers()
                .map(|(name, value)| (String::from_utf8(name.to_vec()).unwrap(), own(value)));
            (timestamp, own(body.key()), own(body.value()), headers.collect::<Vec<_>>())
        }).collect();
        prop_assert_eq!(back, records);
    }

    #[test]
    fn junk_records_never_panic(junk in proptest::collection::vec(any::<u8>(), HEADER_LEN..400)) {
        let size = junk.len();
        for record in Chunk::checked(junk.into()).records() {
            let parts = record.body.key().into_iter().chain(record.body.value());
            let names = record.body.headers().map(|(name, _)| name);
            prop_assert!(parts.chain(names).map(<[u8]>::len).sum::<usize>() < size);
        }
    }
}
