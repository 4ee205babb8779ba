//! Makes UUIDs equal however they are spelled. A UUID is held as text in lower case, in a field that is marked as one.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::StringViewArray;
use datafusion::arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{DFSchema, Result, ScalarValue, exec_datafusion_err, plan_err};
use datafusion::functions::string::expr_fn::lower;
use datafusion::logical_expr::{
    Cast, ColumnarValue, Expr, ExprSchemable, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    TryCast, Union, Volatility, lit,
};
use uuid::Uuid;
use weirgate_api::text::cut;
use weirgate_table::json_rows::sql_type_name;
use weirgate_table::recast::field_for;
use weirgate_table::{Type, is_uuid};

use super::operands::OnFailure;
use super::operands::{Operand, Purpose};
use crate::budget::texts;

/// An error quotes at most this much of a text that is no UUID.
const MAX_QUOTED_BYTES: usize = 60;

/// The function `to_uuid(text)`, which is what a cast to `UUID` becomes.
#[derive(Debug, PartialEq, Eq, Hash)]
struct ToUuid {
    on_failure: OnFailure,
    signature: Signature,
}

fn to_uuid_function(on_failure: OnFailure) -> Arc<ScalarUDF> {
    Arc::new(ToUuid { on_failure, signature: Signature::any(1, Volatility::Immutable) }.into())
}

static TO_UUID: LazyLock<Arc<ScalarUDF>> = LazyLock::new(|| to_uuid_function(OnFailure::Error));
static TRY_TO_UUID: LazyLock<Arc<ScalarUDF>> = LazyLock::new(|| to_uuid_function(OnFailure::Null));

pub fn functions() -> impl Iterator<Item = Arc<ScalarUDF>> {
    [TO_UUID.clone(), TRY_TO_UUID.clone()].into_iter()
}

/// Returns true if `function` is what stands for a `CAST` to `UUID`, and so fails on other text.
pub fn is_failing_cast(function: &Arc<ScalarUDF>) -> bool {
    *function == *TO_UUID
}

/// Returns the field that a query means by the type `UUID`.
pub fn field() -> Field {
    field_for(&Type::Uuid)
}

/// Returns a UUID as a table holds it. Fails if `text` is no UUID.
fn canonical(text: &str) -> Result<String> {
    let refusal = |_| exec_datafusion_err!("'{}' is not a UUID", cut(text, MAX_QUOTED_BYTES));
    Uuid::try_parse(text).map(|id| id.to_string()).map_err(refusal)
}

/// Returns true if the values of `expr` are UUIDs. Its own operands must have been unified.
fn has_uuids(expr: &Expr, schema: &DFSchema) -> Result<bool> {
    match expr {
        // These are told without their fields, which are slow to work out for a long chain.
        Expr::BinaryExpr(_) => Ok(false),
        Expr::Case(case) => {
            let mut results = case.when_then_expr.iter().map(|(_, result)| result).chain(&case.else_expr);
            let first_value = results.find(|result| !result.as_literal().is_some_and(ScalarValue::is_null));
            first_value.map_or(Ok(false), |result| has_uuids(result, schema))
        }
        _ => Ok(is_uuid(&expr.to_field(schema)?.1)),
    }
}

/// Returns the same text without the mark of a UUID, which a cast would keep.
fn as_plain_text(id: Expr) -> Expr {
    lower(id)
}

/// Brings UUIDs and other text to one type. Text that is compared with a UUID is read as one. UUIDs that share a result
/// with other text become text.
pub fn unify(operands: &mut [Operand<'_>], purpose: Purpose) -> Result<()> {
    if operands.iter().filter(|operand| operand.kind.is_string()).count() < 2 {
        return Ok(());
    }
    let mut ids = Vec::new();
    let mut others = Vec::new();
    for operand in operands.iter_mut().filter(|operand| operand.kind.is_string()) {
        if has_uuids(operand.expr, operand.schema)? { ids.push(operand) } else { others.push(operand) }
    }
    if ids.is_empty() || others.is_empty() {
        return Ok(());
    }
    if purpose == Purpose::Result {
        return ids.into_iter().try_for_each(|id| id.replace(as_plain_text));
    }
    others.into_iter().try_for_each(read_as_uuid)
}

/// Reads a text as a UUID. A constant stays a constant, so that a scan can skip rows by it.
fn read_as_uuid(text: &mut Operand<'_>) -> Result<()> {
    match text.text_literal().map(canonical).transpose()? {
        Some(id) => text.replace(|_| lit(id)),
        None => text.replace(|text| TO_UUID.call(vec![text])),
    }
}

/// Reads text as a UUID where a function compares it with UUIDs, and marks an item that is taken from a list of them.
pub fn make_calls_exact(mut expr: Expr, schema: &DFSchema) -> Result<Expr> {
    let Expr::ScalarFunction(call) = &mut expr else { return Ok(expr) };
    let function = call.func.clone();
    let [first, second, ..] = &mut call.args[..] else { return Ok(expr) };
    let is_list_of_uuids =
        |list: &Expr| list.get_type(schema).map(|kind| matches!(kind, DataType::List(item) if is_uuid(&item)));
    let compares_with_uuids = match function.name() {
        "array_element" if is_list_of_uuids(first)? => return Ok(TO_UUID.call(vec![expr])),
        "array_has" | "array_position" | "array_positions" => is_list_of_uuids(first)?,
        "nullif" => has_uuids(first, schema)?,
        _ => false,
    };
    if compares_with_uuids && second.get_type(schema)?.is_string() {
        read_as_uuid(&mut Operand::new(second, schema)?)?;
    }
    Ok(expr)
}

/// Takes the mark off each column of a union whose UUIDs have all become text. DataFusion would keep it.
pub fn update_marks(union: &mut Union) -> Result<()> {
    if !union.schema.fields().iter().any(|field| is_uuid(field)) {
        return Ok(());
    }
    let mut fields = Vec::new();
    for (at, (table, field)) in union.schema.iter().enumerate() {
        let is_stale = is_uuid(field) && !union.inputs.iter().any(|input| is_uuid(input.schema().field(at)));
        let unmarked = || Arc::new(Field::new(field.name(), field.data_type().clone(), field.is_nullable()));
        fields.push((table.cloned(), if is_stale { unmarked() } else { field.clone() }));
    }
    union.schema = Arc::new(DFSchema::new_with_metadata(fields, union.schema.metadata().clone())?);
    Ok(())
}

/// Replaces a cast to `UUID` with a call of [`ToUuid`], and makes a cast from `UUID` to text give plain text.
pub fn make_casts_exact(expr: Expr, schema: &DFSchema) -> Result<Expr> {
    let (function, value, target) = match &expr {
        Expr::Cast(Cast { expr, field }) => (&TO_UUID, expr, field),
        Expr::TryCast(TryCast { expr, field }) => (&TRY_TO_UUID, expr, field),
        _ => return Ok(expr),
    };
    Ok(if is_uuid(target) {
        function.call(vec![Expr::clone(value)])
    } else if target.data_type().is_string() && has_uuids(value, schema)? {
        as_plain_text(expr)
    } else {
        expr
    })
}

impl ScalarUDFImpl for ToUuid {
    fn name(&self) -> &str {
        match self.on_failure {
            OnFailure::Error => "to_uuid",
            OnFailure::Null => "try_to_uuid",
        }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Utf8View)
    }

    fn return_field_from_args(&self, arguments: ReturnFieldArgs) -> Result<FieldRef> {
        let mut kinds = arguments.arg_fields.iter().map(|argument| argument.data_type());
        match kinds.find(|kind| !kind.is_string() && !kind.is_null()) {
            Some(kind) => plan_err!("only text can be cast to UUID, not {}", sql_type_name(kind)),
            None => Ok(Arc::new(field().with_name(self.name()))),
        }
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let convert = |text: Option<&str>| match text.map(canonical).transpose() {
            Err(_) if self.on_failure == OnFailure::Null => Ok(None),
            converted => converted,
        };
        let ids = texts(&call.args[0], call.number_rows)?.iter().map(convert).collect::<Result<StringViewArray>>()?;
        Ok(ColumnarValue::Array(Arc::new(ids)))
    }
}
