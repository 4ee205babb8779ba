//! Generates the benchmarks' records, which are the same in every run.

use anyhow::Result;
use bytes::Bytes;
use weirgate_client::{Client, NewRecord};

use crate::unused_name;

/// Records are spread over this many keys, unless a benchmark says otherwise.
pub const KEYS: usize = 10_000;
/// A record's value has this size, unless a benchmark says otherwise.
pub const VALUE_BYTES: usize = 100;
/// Values are slices of this array, so that making one allocates nothing.
static FILLER: [u8; 1000] = [b'x'; 1000];

/// The columns of a table that holds the values which [`order`] makes.
pub const ORDER_COLUMNS: &str =
    "id BIGINT, customer TEXT, product BIGINT, quantity BIGINT, price DOUBLE, status TEXT, placed TIMESTAMP";
const CUSTOMERS: u32 = 100_000;
const PRODUCTS: u32 = 1000;
const ORDERS_A_SECOND: u64 = 10;
const SECONDS_IN_JANUARY: u64 = 31 * 86_400;
const STATUSES: [&str; 4] = ["placed", "paid", "shipped", "returned"];
/// An order's id is multiplied by this odd number to get its seed, so that neighbouring ids get very different seeds.
const SEED_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

/// Returns a record with this key, and a value of the usual size.
pub fn record(key: Bytes) -> NewRecord {
    NewRecord::new(&FILLER[..VALUE_BYTES]).key(key)
}

/// Returns the key with this number, such as `key-0042`.
pub fn key(number: usize) -> Bytes {
    format!("key-{number:04}").into()
}

/// Returns the number of a key that [`key`] made, or `None` for any other key.
pub fn key_number(key: Option<&[u8]>) -> Option<usize> {
    str::from_utf8(key?.strip_prefix(b"key-")?).ok()?.parse().ok()
}

/// Returns `count` records with values of this size, spread evenly at random over `key_count` keys.
pub fn sized_records(count: u64, key_count: usize, value_bytes: usize) -> impl Iterator<Item = NewRecord> {
    let keys: Vec<Bytes> = (0..key_count).map(key).collect();
    let mut random = fastrand::Rng::with_seed(1);
    (0..count).map(move |_| NewRecord::new(&FILLER[..value_bytes]).key(keys[random.usize(..keys.len())].clone()))
}

/// Returns `count` records of the usual size, spread evenly at random over the usual number of keys.
pub fn records(count: u64) -> impl Iterator<Item = NewRecord> {
    sized_records(count, KEYS, VALUE_BYTES)
}

/// Returns `count` records whose keys have a Zipf distribution.
///
/// The key of rank k is drawn in proportion to 1 / k^`exponent`, so an exponent of 0 spreads the records evenly.
pub fn zipf_records(count: u64, exponent: f64) -> impl Iterator<Item = NewRecord> {
    let keys: Vec<Bytes> = (0..KEYS).map(key).collect();
    let mut total_weight = 0.0;
    let mut cumulative_weights: Vec<f64> = Vec::with_capacity(KEYS);
    for rank in 1..=KEYS {
        total_weight += (rank as f64).powf(-exponent);
        cumulative_weights.push(total_weight);
    }
    let mut random = fastrand::Rng::with_seed(1);
    (0..count).map(move |_| {
        let point = random.f64() * total_weight;
        let index = cumulative_weights.partition_point(|weight| *weight < point);
        record(keys[index].clone())
    })
}

/// Creates a stream of one partition, writes `records` to it, and returns its name.
pub async fn create_stream(client: &Client, records: impl Iterator<Item = NewRecord>) -> Result<String> {
    let stream = unused_name();
    client.create_stream(&stream, 1).await?;
    client.produce(&stream, records).await?;
    Ok(stream)
}

/// Holds the fields of one order.
pub struct Order {
    pub id: u64,
    pub customer: String,
    pub product: u32,
    pub quantity: u8,
    pub price: f64,
    pub status: &'static str,
    /// It was placed this many seconds into January 2026.
    pub placed_second: u64,
}

impl Order {
    pub fn with_id(id: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(id.wrapping_mul(SEED_MULTIPLIER));
        Self {
            id,
            customer: format!("c-{:05}", random.u32(..CUSTOMERS)),
            product: random.u32(..PRODUCTS),
            quantity: random.u8(1..10),
            price: f64::from(random.u32(100..50_000)) / 100.0,
            status: STATUSES[random.usize(..STATUSES.len())],
            placed_second: id / ORDERS_A_SECOND % SECONDS_IN_JANUARY,
        }
    }
}

/// Returns the order with this id, as about 135 bytes of JSON.
pub fn order(id: u64) -> String {
    let Order { customer, product, quantity, price, status, placed_second, .. } = Order::with_id(id);
    let placed = time_in_january(placed_second);
    format!(
        r#"{{"id":{id},"customer":"{customer}","product":{product},"quantity":{quantity},"price":{price},"status":"{status}","placed":"{placed}"}}"#
    )
}

/// Formats the time that is this many seconds into January 2026.
fn time_in_january(seconds: u64) -> String {
    let day = 1 + seconds / 86_400;
    let hour = seconds / 3600 % 24;
    let minute = seconds / 60 % 60;
    let second = seconds % 60;
    format!("2026-01-{day:02}T{hour:02}:{minute:02}:{second:02}Z")
}

/// Returns a record that has the order with this id, and a key that no other order has.
pub fn keyed_order(id: u64) -> NewRecord {
    NewRecord::new(order(id)).key(format!("order-{id}"))
}
