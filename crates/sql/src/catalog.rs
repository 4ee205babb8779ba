//! Tells SQL about the tables, through `information_schema` and `DESCRIBE`. Types have the names that tables use.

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
/// The columns of `information_schema.tables`.
const TABLE_FIELDS: [&str; 5] = ["table_catalog", "table_schema", "table_name", "table_type", "stream"];
/// The columns of `information_schema.columns`, where they follow the first three of [`TABLE_FIELDS`].
const COLUMN_FIELDS: [&str; 4] = ["column_name", "data_type", "is_nullable", "ordinal_position"];

/// A table or an alias that the caller may query.
#[derive(Clone)]
pub struct ListedTable {
    pub name: String,
    pub is_alias: bool,
    pub stream: String,
    pub columns: Vec<Column>,
}

/// Returns every name that the catalog has, so that a query may spell them in any letter case.
pub fn names() -> impl Iterator<Item = &'static str> {
    [INFORMATION_SCHEMA].into_iter().chain(VIEWS).chain(TABLE_FIELDS).chain(COLUMN_FIELDS)
}

/// Returns true if `information_schema` has a view of this name, in any letter case.
pub fn is_view(name: &str) -> bool {
    VIEWS.iter().any(|view| view.eq_ignore_ascii_case(name))
}

/// Builds a column that has `text` of each row.
fn text_column<'a, T>(rows: &'a [T], text: impl Fn(&'a T) -> &'a str) -> ArrayRef {
    Arc::new(StringArray::from_iter_values(rows.iter().map(text)))
}

/// Builds a table in memory from named columns.
fn table_of<'a>(columns: impl IntoIterator<Item = (&'a str, ArrayRef)>) -> Result<Arc<dyn TableProvider>> {
    let batch = RecordBatch::try_from_iter(columns)?;
    Ok(Arc::new(MemTable::try_new(batch.schema(), vec![vec![batch]])?))
}

/// Returns the values of the first three [`TABLE_FIELDS`], with a row for each table.
fn describe_tables(tables: &[&ListedTable]) -> [ArrayRef; 3] {
    [text_column(tables, |_| CATALOG), text_column(tables, |_| SCHEMA), text_column(tables, |table| &table.name)]
}

/// Returns the values of the first three [`COLUMN_FIELDS`], with a row for each column.
fn describe_columns(columns: &[&Column]) -> [ArrayRef; 3] {
    [
        text_column(columns, |column| &column.name),
        text_column(columns, |column| &column.r#type),
        text_column(columns, |_| "YES"),
    ]
}

/// Builds `information_schema.tables`.
fn tables_view(tables: &[ListedTable]) -> Result<Arc<dyn TableProvider>> {
    let kinds = text_column(tables, |table| if table.is_alias { "VIEW" } else { "BASE TABLE" });
    let streams = text_column(tables, |table| &table.stream);
    let values = describe_tables(&Vec::from_iter(tables)).into_iter().chain([kinds, streams]);
    table_of(TABLE_FIELDS.into_iter().zip(values))
}

/// Builds `information_schema.columns`, which has a row for each column of each table.
fn columns_view(tables: &[ListedTable]) -> Result<Arc<dyn TableProvider>> {
    let owners = Vec::from_iter(tables.iter().flat_map(|table| std::iter::repeat_n(table, table.columns.len())));
    let columns = Vec::from_iter(tables.iter().flat_map(|table| &table.columns));
    let positions = Int64Array::from_iter_values(tables.iter().flat_map(|table| 1..=table.columns.len() as i64));
    let column_values = describe_columns(&columns).into_iter().chain([Arc::new(positions) as ArrayRef]);
    let about_tables = TABLE_FIELDS.into_iter().zip(describe_tables(&owners));
    let about_columns = COLUMN_FIELDS.into_iter().zip(column_values);
    table_of(about_tables.chain(about_columns))
}

/// Builds an `information_schema` that lists `tables`.
pub fn information_schema(tables: &[ListedTable]) -> Result<Arc<dyn SchemaProvider>> {
    let schema = MemorySchemaProvider::new();
    schema.register_table("tables".into(), tables_view(tables)?)?;
    schema.register_table("columns".into(), columns_view(tables)?)?;
    Ok(Arc::new(schema))
}

/// Returns a plan whose rows describe the columns of `schema`, as the answer to a `DESCRIBE`.
pub fn describe(schema: &Schema) -> Result<LogicalPlan> {
    let columns = json_rows::columns(schema);
    let described = table_of(COLUMN_FIELDS.into_iter().zip(describe_columns(&Vec::from_iter(&columns))))?;
    LogicalPlanBuilder::scan("description", provider_as_source(described), None)?.build()
}
