//! Turns the Arrow batches that a query yields into messages for its caller.

use std::ops::Range;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::Schema;
use weirgate_api::QueryResponse;
use weirgate_table::json_rows::{self, json_names, write_rows};

use crate::Result;

/// Writes a query's answer in one format. It runs on the query's threads, so its memory counts in the query's budget.
pub trait AnswerEncoder: Send + Sync + 'static {
    /// A clone of a message must share no memory with it, because the original is freed within the query's budget.
    type Message: Clone + Send + 'static;

    /// While a row is being encoded, it takes at most this many times its size in Arrow.
    const MAX_GROWTH: usize;

    /// Takes the answer's columns, and returns the first message.
    fn begin(&mut self, schema: &Schema) -> Self::Message;

    /// Encodes enough of `rows` for one message, and takes those off the front of the range.
    fn encode(&self, batch: &RecordBatch, rows: &mut Range<usize>) -> Result<Self::Message>;

    /// Returns about how many bytes a message of rows holds.
    fn size_of(message: &Self::Message) -> usize;
}

/// Writes an answer as the API's responses. The first has the columns, and the others have a JSON object for each row.
#[derive(Default)]
pub struct JsonEncoder {
    /// Each column's name, written as `"name":`.
    names: Vec<Vec<u8>>,
}

impl AnswerEncoder for JsonEncoder {
    type Message = QueryResponse;

    /// One byte can take six in JSON, and the buffer for those can be twice as large.
    const MAX_GROWTH: usize = 12;

    fn begin(&mut self, schema: &Schema) -> QueryResponse {
        let columns = json_rows::columns(schema);
        self.names = json_names(columns.iter().map(|column| &*column.name));
        QueryResponse { columns, ..QueryResponse::default() }
    }

    fn encode(&self, batch: &RecordBatch, rows: &mut Range<usize>) -> Result<QueryResponse> {
        Ok(QueryResponse { rows: write_rows(&self.names, batch, rows)?, ..QueryResponse::default() })
    }

    fn size_of(message: &QueryResponse) -> usize {
        message.rows.len()
    }
}
