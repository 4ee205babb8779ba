//! Reads files that were written before their table's columns changed, as if they had the columns that it has now.
//!
//! DataFusion adapts a scan's filters and projections to each file that it opens. A column whose type has changed is
//! put inside a [`Recast`] then. DataFusion cannot see through that, so it never skips rows by statistics or bloom
//! filters that are about the stored values. It would see through a cast, and 12 is less than 9 as text.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{FieldRef, Schema, SchemaRef};
use datafusion::common::metadata::FieldMetadata;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{Result, ScalarValue, internal_datafusion_err};
use datafusion::logical_expr::ColumnarValue;
use datafusion::physical_expr::expressions::{Column as ColumnExpr, Literal};
use datafusion::physical_expr_adapter::{DefaultPhysicalExprAdapter, PhysicalExprAdapter, PhysicalExprAdapterFactory};
use datafusion::physical_plan::PhysicalExpr;
use foldhash::HashMap;
use weirgate_table::recast::{default_values, is_held_alike, recast};
use weirgate_table::{COLUMNS_KEY, Column, Type};

use crate::errors::external;

type Expression = Arc<dyn PhysicalExpr>;

/// Returns what adapts a scan to each of a table's files, or `None` if DataFusion's own adapter does for all of them.
pub fn adapters(table: &Arc<weirgate_table::Schema>) -> Option<Arc<dyn PhysicalExprAdapterFactory>> {
    let has_defaults = table.columns.iter().any(|column| column.default.is_some());
    (table.has_changed_columns() || has_defaults).then(|| Arc::new(FileAdapters { table: table.clone() }) as _)
}

/// Makes a [`FileAdapter`] for each file of one table.
#[derive(Debug)]
struct FileAdapters {
    table: Arc<weirgate_table::Schema>,
}

/// Rewrites expressions on a table's columns into expressions on those of one file.
#[derive(Debug)]
struct FileAdapter {
    /// The expression to use for each column that the file has in another type, or lacks although it has a default.
    replacements: HashMap<String, Expression>,
    /// Finds the columns in the file, and puts null for those that it lacks.
    usual: DefaultPhysicalExprAdapter,
}

/// Builds the constant that a column has in a file from before it was added.
fn default_of(column: &Column, field: &FieldRef) -> Result<Expression> {
    let value = ScalarValue::try_from_array(&default_values(column, 1)?, 0)?;
    Ok(Arc::new(Literal::new_with_metadata(value, Some(FieldMetadata::from(&**field)))))
}

impl PhysicalExprAdapterFactory for FileAdapters {
    fn create(&self, scanned: SchemaRef, file: SchemaRef) -> Result<Arc<dyn PhysicalExprAdapter>> {
        // Parquet's reader puts the entries of the footer in the schema's metadata.
        let in_footer = file.metadata().get(COLUMNS_KEY).map(String::as_str);
        let stored_columns = self.table.columns_of_file(in_footer).map_err(external)?;
        let stored_types = HashMap::from_iter(stored_columns.iter().map(|column| (&column.name, &column.kind)));

        let mut replacements = HashMap::default();
        let mut fields = scanned.fields().to_vec();
        for (column, field) in self.table.columns.iter().zip(&mut fields) {
            let Some((index, stored_field)) = file.fields().find(&column.name) else {
                if column.default.is_some() {
                    replacements.insert(column.name.clone(), default_of(column, field)?);
                }
                continue;
            };
            if let Some(&from) = stored_types.get(&column.name)
                && !is_held_alike(from, &column.kind)
            {
                let change = Arc::new(TypeChange { from: from.clone(), to: column.clone(), field: field.clone() });
                let stored = Arc::new(ColumnExpr::new(&column.name, index));
                replacements.insert(column.name.clone(), Arc::new(Recast { stored, change }) as Expression);
                // DataFusion's adapter must find the type that it expects, or it would add a cast of its own.
                *field = stored_field.clone();
            }
        }
        let usual = DefaultPhysicalExprAdapter::new(Arc::new(Schema::new(fields)), file);
        Ok(Arc::new(FileAdapter { replacements, usual }))
    }
}

impl PhysicalExprAdapter for FileAdapter {
    fn rewrite(&self, expression: Expression) -> Result<Expression> {
        let replace = |part: Expression| {
            let replacement = part.downcast_ref::<ColumnExpr>().and_then(|column| self.replacements.get(column.name()));
            Ok(replacement.cloned().map_or(Transformed::no(part), Transformed::yes))
        };
        self.usual.rewrite(expression.transform_up(replace).data()?)
    }
}

/// The difference between a column in one file and the same column in its table.
#[derive(Debug, PartialEq, Eq)]
struct TypeChange {
    from: Type,
    to: Column,
    /// The Arrow field that holds `to`.
    field: FieldRef,
}

/// An expression that converts a file's column to the type that the table has for it now.
#[derive(Debug, Eq)]
struct Recast {
    stored: Expression,
    change: Arc<TypeChange>,
}

impl PartialEq for Recast {
    fn eq(&self, other: &Self) -> bool {
        self.stored.eq(&other.stored) && self.change == other.change
    }
}

impl Hash for Recast {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.stored.hash(state);
    }
}

impl fmt::Display for Recast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "recast({} AS {})", self.stored, self.change.to.kind)
    }
}

impl PhysicalExpr for Recast {
    fn evaluate(&self, batch: &RecordBatch) -> Result<ColumnarValue> {
        let stored = self.stored.evaluate(batch)?.into_array(batch.num_rows())?;
        Ok(ColumnarValue::Array(recast(&stored, &self.change.from, &self.change.to)?))
    }

    fn return_field(&self, _: &Schema) -> Result<FieldRef> {
        Ok(self.change.field.clone())
    }

    fn children(&self) -> Vec<&Expression> {
        vec![&self.stored]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Expression>) -> Result<Expression> {
        let stored = children.pop().ok_or_else(|| internal_datafusion_err!("a recast needs a column"))?;
        Ok(Arc::new(Self { stored, change: self.change.clone() }))
    }

    fn fmt_sql(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
