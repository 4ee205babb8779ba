//! Places keys as Kafka's Java client does, so that a stream can move between engines.

/// Records with no key stay with a partition for this many bytes, which keeps chunks large.
const STICKY_BYTES: usize = 16 << 10;

pub struct Partitioner {
    partitions: u32,
    sticky: u32,
    sticky_bytes: usize,
}

impl Partitioner {
    pub fn new(partitions: u32) -> Self {
        Self { partitions, sticky: fastrand::u32(..partitions), sticky_bytes: 0 }
    }

    pub fn place(&mut self, key: Option<&[u8]>, size: usize) -> u32 {
        match key {
            _ if self.partitions == 1 => 0,
            Some(key) => (murmur2(key) & 0x7fff_ffff) % self.partitions,
            None => {
                if self.sticky_bytes >= STICKY_BYTES {
                    (self.sticky, self.sticky_bytes) = ((self.sticky + 1) % self.partitions, 0);
                }
                self.sticky_bytes += size + 8;
                self.sticky
            }
        }
    }
}

/// 32-bit MurmurHash2, with Kafka's seed.
fn murmur2(bytes: &[u8]) -> u32 {
    let mix = |value: u32| value.wrapping_mul(0x5bd1_e995);
    let (words, tail) = bytes.as_chunks();
    let mut hash = words.iter().fold(0x9747_b28c ^ bytes.len() as u32, |hash, word| {
        let word = mix(u32::from_le_bytes(*word));
        mix(hash) ^ mix(word ^ (word >> 24))
    });
    if !tail.is_empty() {
        hash = mix(hash ^ tail.iter().rev().fold(0, |word, byte| word << 8 | u32::from(*byte)));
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
