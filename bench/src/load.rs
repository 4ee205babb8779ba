//! Made-up records, the same in every run.

use anyhow::Result;
use bytes::Bytes;
use weirgate_client::{Client, NewRecord};

use crate::unused_name;

pub const KEYS: usize = 10_000;
static FILLING: [u8; 1000] = [b'x'; 1000];

/// Its value has 100 bytes.
pub fn record(key: Bytes) -> NewRecord {
    NewRecord::new(&FILLING[..100]).key(key)
}

pub fn key(number: usize) -> Bytes {
    format!("key-{number:04}").into()
}

/// Values of so many bytes, spread evenly over so many keys.
pub fn sized(count: u64, keys: usize, bytes: usize) -> impl Iterator<Item = NewRecord> {
    let (keys, mut random) = (Vec::from_iter((0..keys).map(key)), fastrand::Rng::with_seed(1));
    (0..count).map(move |_| NewRecord::new(&FILLING[..bytes]).key(keys[random.usize(..keys.len())].clone()))
}

pub fn records(count: u64) -> impl Iterator<Item = NewRecord> {
    sized(count, KEYS, 100)
}

/// Key number k comes in proportion to 1 / k^`exponent`, so 0 is even.
pub fn zipf(count: u64, exponent: f64) -> impl Iterator<Item = NewRecord> {
    let keys = Vec::from_iter((0..KEYS).map(key));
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

/// Gives the name of a new stream of one partition, which has these records.
pub async fn stream(client: &Client, records: impl Iterator<Item = NewRecord>) -> Result<String> {
    let stream = unused_name();
    client.create_stream(&stream, 1).await?;
    client.produce(&stream, records).await?;
    Ok(stream)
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

pub fn keyed_order(id: u64) -> NewRecord {
    NewRecord::new(order(id)).key(format!("order-{id}"))
}
