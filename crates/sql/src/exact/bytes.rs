//! Keeps bytes and text apart. DataFusion would take a constant such as `'\x01ff'` for the bytes of its characters, and
//! would measure bytes by reading them as text.

use datafusion::common::{DFSchema, Result, ScalarValue, plan_datafusion_err};
use datafusion::functions::string::expr_fn::octet_length;
use datafusion::logical_expr::{Cast, Expr, ExprSchemable, TryCast, lit};
use weirgate_api::text::cut;

use super::operands::Operand;

/// An error quotes at most this much of a constant.
const MAX_QUOTED_BYTES: usize = 60;
const HEX_PREFIX: &str = r"\x";

/// Returns the bytes that a text stands for. After `\x` it is hexadecimal, in which each byte may have a `\x` of its
/// own. Any other text stands for its UTF-8.
pub fn bytes_of_text(text: &str) -> Result<ScalarValue> {
    if !text.starts_with(HEX_PREFIX) {
        return Ok(ScalarValue::Binary(Some(text.into())));
    }
    let refusal = |_| {
        plan_datafusion_err!(
            r"'{}' is not bytes; write two hex digits for each, as in '\x01ff'",
            cut(text, MAX_QUOTED_BYTES)
        )
    };
    let runs = text.split(HEX_PREFIX).map(hex::decode).collect::<Result<Vec<_>, _>>().map_err(refusal)?;
    Ok(ScalarValue::Binary(Some(runs.concat())))
}

/// Turns each constant text into bytes, if any of the operands is bytes.
pub fn unify(operands: &mut [Operand<'_>]) -> Result<()> {
    if !operands.iter().any(|operand| operand.kind.is_binary()) {
        return Ok(());
    }
    for operand in operands {
        if let Some(bytes) = operand.text_literal().map(bytes_of_text).transpose()? {
            operand.replace(|_| lit(bytes))?;
        }
    }
    Ok(())
}

/// Makes `length` of bytes count the bytes.
pub fn make_lengths_exact(expr: &mut Expr, schema: &DFSchema) -> Result<()> {
    if let Expr::ScalarFunction(call) = expr
        && call.name() == "character_length"
        && let [value] = &call.args[..]
        && value.get_type(schema)?.is_binary()
    {
        *expr = octet_length(value.clone());
    }
    Ok(())
}

/// Replaces a cast of a constant text to bytes with those bytes.
pub fn make_casts_exact(expr: Expr) -> Result<Expr> {
    let (Expr::Cast(Cast { expr: value, field }) | Expr::TryCast(TryCast { expr: value, field })) = &expr else {
        return Ok(expr);
    };
    let text = value.as_literal().and_then(ScalarValue::try_as_str).flatten();
    match text.filter(|_| field.data_type().is_binary()).map(bytes_of_text) {
        None => Ok(expr),
        Some(Err(_)) if matches!(expr, Expr::TryCast(_)) => Ok(lit(ScalarValue::Binary(None))),
        Some(bytes) => bytes.map(lit),
    }
}
