//! Chooses each record's partition. A key goes where Kafka's Java client would put it, so that a stream can move
//! between the embedded log and Kafka.

/// Records with no key keep going to one partition for this many bytes, which keeps chunks large.
const STICKY_BYTES: usize = 16 << 10;
/// Each record counts this much beyond its size towards [`STICKY_BYTES`], so that even empty records move on.
const RECORD_OVERHEAD_BYTES: usize = 8;
/// Kafka makes a hash positive by clearing its sign bit with this mask.
const WITHOUT_SIGN_BIT: u32 = 0x7fff_ffff;
const KAFKA_MURMUR_SEED: u32 = 0x9747_b28c;
const MURMUR_MULTIPLIER: u32 = 0x5bd1_e995;

/// A partitioner places the records of one write.
pub struct Partitioner {
    partition_count: u32,
    /// Records with no key go to this partition now. The first such partition is chosen at random.
    sticky_partition: u32,
    /// This many bytes have gone to `sticky_partition` since it was chosen.
    sticky_bytes: usize,
}

impl Partitioner {
    pub fn new(partition_count: u32) -> Self {
        Self { partition_count, sticky_partition: fastrand::u32(..partition_count), sticky_bytes: 0 }
    }

    /// Returns the partition for the next record, which has this key and this size.
    pub fn place(&mut self, key: Option<&[u8]>, size_bytes: usize) -> u32 {
        if self.partition_count == 1 {
            return 0;
        }
        if let Some(key) = key {
            return (murmur2(key) & WITHOUT_SIGN_BIT) % self.partition_count;
        }
        if self.sticky_bytes >= STICKY_BYTES {
            self.sticky_partition = (self.sticky_partition + 1) % self.partition_count;
            self.sticky_bytes = 0;
        }
        self.sticky_bytes += size_bytes + RECORD_OVERHEAD_BYTES;
        self.sticky_partition
    }
}

/// Computes the 32-bit MurmurHash2 of `bytes`, with Kafka's seed. The shifts are part of that algorithm.
fn murmur2(bytes: &[u8]) -> u32 {
    let mix = |value: u32| value.wrapping_mul(MURMUR_MULTIPLIER);
    let (words, tail) = bytes.as_chunks::<4>();
    let mut hash = KAFKA_MURMUR_SEED ^ bytes.len() as u32;
    for word in words {
        let word = mix(u32::from_le_bytes(*word));
        hash = mix(hash) ^ mix(word ^ (word >> 24));
    }
    if !tail.is_empty() {
        // The last one to three bytes are read as one little-endian number.
        let last_word = tail.iter().rev().fold(0_u32, |word, byte| (word << 8) | u32::from(*byte));
        hash = mix(hash ^ last_word);
    }
    hash = mix(hash ^ (hash >> 13));
    hash ^ (hash >> 15)
}

#[test]
fn keys_go_where_kafka_puts_them() {
    let placed = ["", "a", "ab", "abc", "c-7", "order-1234", "é€"]
        .map(|key| Partitioner::new(1000).place(Some(key.as_bytes()), 0));
    assert_eq!(placed, [681, 524, 434, 107, 257, 744, 889]);
}
