//! Made-up records, the same in every run.

use bytes::Bytes;
use weirgate_client::{Client, NewRecord};

pub const KEYS: usize = 10_000;
const VALUE: &[u8] = &[b'x'; 100];

pub fn record(key: Bytes) -> NewRecord {
    NewRecord::new(VALUE).key(key)
}

/// Key number k comes in proportion to 1 / k^`exponent`, so 0 is even.
pub fn records(count: u64, exponent: f64) -> impl Iterator<Item = NewRecord> {
    let keys: Vec<Bytes> = (0..KEYS).map(|number| format!("key-{number:04}").into()).collect();
    let mut total = 0.0;
    let add = |rank| {
        total += (rank as f64).powf(-exponent);
        total
    };
    let bounds: Vec<f64> = (1..=KEYS).map(add).collect();
    let mut random = fastrand::Rng::with_seed(1);
    (0..count).map(move |_| {
        let point = random.f64() * total;
        record(keys[bounds.partition_point(|bound| *bound < point)].clone())
    })
}

pub async fn fill(client: &Client, stream: &str, records: impl Iterator<Item = NewRecord>) -> anyhow::Result<()> {
    client.create_stream(stream, 1).await?;
    Ok(client.produce(stream, records).await.map(drop)?)
}

pub fn key_number(key: Option<&[u8]>) -> Option<usize> {
    str::from_utf8(key?.strip_prefix(b"key-")?).ok()?.parse().ok()
}

pub const ORDER_COLUMNS: &str =
    "id BIGINT, customer TEXT, product BIGINT, quantity BIGINT, price DOUBLE, status TEXT, placed TIMESTAMP";

/// JSON of about 135 bytes. There are 100,000 customers and 1,000 products, and ten orders a second.
pub fn order(id: u64) -> String {
    let (mut random, seconds) = (fastrand::Rng::with_seed(id.wrapping_mul(0x9e37_79b9_7f4a_7c15)), id / 10);
    let (customer, product, quantity, cents) =
        (random.u32(..100_000), random.u32(..1000), random.u8(1..10), random.u32(100..50_000));
    let status = ["placed", "paid", "shipped", "returned"][random.usize(..4)];
    let placed = format!(
        "2026-01-{:02}T{:02}:{:02}:{:02}Z",
        1 + seconds / 86_400 % 31,
        seconds / 3600 % 24,
        seconds / 60 % 60,
        seconds % 60
    );
    let price = f64::from(cents) / 100.0;
    format!(
        r#"{{"id":{id},"customer":"c-{customer:05}","product":{product},"quantity":{quantity},"price":{price},"status":"{status}","placed":"{placed}"}}"#
    )
}
