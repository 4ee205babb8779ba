//! Pairs each value that an operator or a function is given with its type, so that it can be inspected and cast in
//! place.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::{Expr, ExprSchemable};

/// Says why several values need one type.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// The values are only compared, so any type that keeps their order will do.
    Comparison,
    /// The values make up one result, as the branches of a `CASE` do.
    Result,
}

/// An expression with its current type, and the columns that it may name.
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

    /// Replaces the expression with what `make` builds from it.
    pub fn replace(&mut self, make: impl FnOnce(Expr) -> Expr) -> Result<()> {
        *self.expr = make(std::mem::take(self.expr));
        self.kind = self.expr.get_type(self.schema)?;
        Ok(())
    }

    /// Returns the operand's text, if it is a constant text.
    pub fn text_literal(&self) -> Option<&str> {
        self.expr.as_literal()?.try_as_str()?
    }
}

/// Returns true if a type passes `test`. For a list, a map or a struct, the test is applied to its items or fields
/// instead, at any depth.
pub fn has_part(kind: &DataType, test: fn(&DataType) -> bool) -> bool {
    match kind {
        DataType::List(item) | DataType::FixedSizeList(item, _) | DataType::Map(item, _) => {
            has_part(item.data_type(), test)
        }
        DataType::Struct(fields) => fields.iter().any(|field| has_part(field.data_type(), test)),
        other => test(other),
    }
}

/// Says what a cast does with a value that does not fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum OnFailure {
    /// The query fails, as with `CAST`.
    Error,
    /// The result is null, as with `TRY_CAST`.
    Null,
}
