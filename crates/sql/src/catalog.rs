//! What SQL can learn about the tables: `information_schema`, and `DESCRIBE`. Types have the names that tables use.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use datafusion::arrow::datatypes::Schema;
use datafusion::catalog::{MemorySchemaProvider, SchemaProvider, TableProvider};
use datafusion::common::Result;
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use weirgate_api::Column;
use weirgate_table::json_rows;

pub const CATALOG: &str = "weirgate";
pub const INFORMATION_SCHEMA: &str = "information_schema";
const SCHEMA: &str = "public";
const VIEWS: [&str; 2] = ["tables", "columns"];
const OF_A_TABLE: [&str; 5] = ["table_catalog", "table_schema", "table_name", "table_type", "stream"];
const OF_A_COLUMN: [&str; 4] = ["column_name", "data_type", "is_nullable", "ordinal_position"];

/// A table or an alias that the caller may query.
#[derive(Clone)]
pub struct ListedTable {
    pub name: String,
    pub is_alias: bool,
    pub stream: String,
    pub columns: Vec<Column>,
}

/// Gives every name that the catalog has, so that a query may spell them in any letter case.
pub fn names() -> impl Iterator<Item = &'static str> {
    [INFORMATION_SCHEMA].into_iter().chain(VIEWS).chain(OF_A_TABLE).chain(OF_A_COLUMN)
}

pub fn is_view(name: &str) -> bool {
    VIEWS.iter().any(|view| view.eq_ignore_ascii_case(name))
}

fn texts<'a, T>(rows: &'a [T], text: impl Fn(&'a T) -> &'a str) -> ArrayRef {
    Arc::new(StringArray::from_iter_values(rows.iter().map(text)))
}

fn table_of<'a>(columns: impl IntoIterator<Item = (&'a str, ArrayRef)>) -> Result<Arc<dyn TableProvider>> {
    let batch = RecordBatch::try_from_iter(columns)?;
    Ok(Arc::new(MemTable::try_new(batch.schema(), vec![vec![batch]])?))
}

/// Gives the first three of [`OF_A_TABLE`].
fn describe_tables(tables: &[&ListedTable]) -> [ArrayRef; 3] {
    [texts(tables, |_| CATALOG), texts(tables, |_| SCHEMA), texts(tables, |table| &table.name)]
}

/// Gives the first three of [`OF_A_COLUMN`].
fn describe_columns(columns: &[&Column]) -> [ArrayRef; 3] {
    [texts(columns, |column| &column.name), texts(columns, |column| &column.r#type), texts(columns, |_| "YES")]
}

pub fn information_schema(tables: &[ListedTable]) -> Result<Arc<dyn SchemaProvider>> {
    let kinds = texts(tables, |table| if table.is_alias { "VIEW" } else { "BASE TABLE" });
    let of_tables =
        describe_tables(&Vec::from_iter(tables)).into_iter().chain([kinds, texts(tables, |table| &table.stream)]);

    let owners = Vec::from_iter(tables.iter().flat_map(|table| table.columns.iter().map(move |_| table)));
    let columns = Vec::from_iter(tables.iter().flat_map(|table| &table.columns));
    let positions = Int64Array::from_iter_values(tables.iter().flat_map(|table| 1..=table.columns.len() as i64));
    let of_columns = describe_columns(&columns).into_iter().chain([Arc::new(positions) as ArrayRef]);
    let of_columns =
        OF_A_TABLE.into_iter().zip(describe_tables(&owners)).chain(OF_A_COLUMN.into_iter().zip(of_columns));

    let schema = MemorySchemaProvider::new();
    schema.register_table("tables".into(), table_of(OF_A_TABLE.into_iter().zip(of_tables))?)?;
    schema.register_table("columns".into(), table_of(of_columns)?)?;
    Ok(Arc::new(schema))
}

/// Gives the plan of a `DESCRIBE` of these columns.
pub fn describe(schema: &Schema) -> Result<LogicalPlan> {
    let columns = json_rows::columns(schema);
    let described = table_of(OF_A_COLUMN.into_iter().zip(describe_columns(&Vec::from_iter(&columns))))?;
    LogicalPlanBuilder::scan("description", provider_as_source(described), None)?.build()
}
