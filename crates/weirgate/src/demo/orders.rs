//! Makes up the orders that the demo processes. Customers are numbered from 0, and each one's orders from 1.

use serde_json::json;
use weirgate_client::NewRecord;

pub const STREAM: &str = "orders";
pub const GROUP: &str = "billing";
pub const CUSTOMERS: usize = 12;
pub const ORDERS_PER_CUSTOMER: u64 = 100;
pub const TOTAL_ORDERS: u64 = CUSTOMERS as u64 * ORDERS_PER_CUSTOMER;
/// This customer has the one bad order among the demo's first orders.
pub const BAD_ORDER_CUSTOMER: usize = 6;
const BAD_ORDER_NUMBER: u64 = 30;

/// Returns the name that the demo shows for a customer, which is also the key of that customer's orders.
pub fn customer_name(customer: usize) -> String {
    format!("customer-{:02}", customer + 1)
}

pub fn is_the_bad_order(customer: usize, number: u64) -> bool {
    customer == BAD_ORDER_CUSTOMER && number == BAD_ORDER_NUMBER
}

/// Returns one order as a record. A bad order has a total that is not a number, so the worker fails it every time.
pub fn order(customer: usize, number: u64, is_bad: bool) -> NewRecord {
    let total = if is_bad { json!("twelve") } else { json!(fastrand::u32(5..500)) };
    let value = json!({"customer": customer, "number": number, "total": total});
    NewRecord::new(value.to_string()).key(customer_name(customer))
}

/// Returns the orders that the demo starts with: every customer's first order, then every customer's second, and so on.
pub fn first_orders() -> impl Iterator<Item = NewRecord> {
    (1..=ORDERS_PER_CUSTOMER).flat_map(|number| {
        (0..CUSTOMERS).map(move |customer| order(customer, number, is_the_bad_order(customer, number)))
    })
}
