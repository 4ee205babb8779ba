//! The values that an operator or a function is given, with their types.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::{Expr, ExprSchemable};

/// Why values need one type.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// They are only compared, so any type that keeps their order will do.
    Comparison,
    /// They are the values of one result.
    Result,
}

/// A value, and the columns that it may name.
pub struct Operand<'a> {
    pub expr: &'a mut Expr,
    pub kind: DataType,
    pub schema: &'a DFSchema,
}

impl<'a> Operand<'a> {
    pub fn new(expr: &'a mut Expr, schema: &'a DFSchema) -> Result<Self> {
        Ok(Self { kind: expr.get_type(schema)?, expr, schema })
    }

    pub fn cast(&mut self, kind: &DataType) -> Result<()> {
        *self.expr = std::mem::take(self.expr).cast_to(kind, self.schema)?;
        self.kind = kind.clone();
        Ok(())
    }

    pub fn replace(&mut self, make: impl FnOnce(Expr) -> Expr) -> Result<()> {
        *self.expr = make(std::mem::take(self.expr));
        self.kind = self.expr.get_type(self.schema)?;
        Ok(())
    }

    pub fn text_literal(&self) -> Option<&str> {
        self.expr.as_literal()?.try_as_str()?
    }
}

/// Whether a type passes a test, or any of its items or fields does.
pub fn has_part(kind: &DataType, test: fn(&DataType) -> bool) -> bool {
    match kind {
        DataType::List(item) | DataType::FixedSizeList(item, _) | DataType::Map(item, _) => {
            has_part(item.data_type(), test)
        }
        DataType::Struct(fields) => fields.iter().any(|field| has_part(field.data_type(), test)),
        other => test(other),
    }
}
