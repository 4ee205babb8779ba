//! Puts code of weirgate's own around one of DataFusion's functions, which keeps its name and its types.

use std::fmt::Debug;
use std::hash::Hash;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::common::Result;
use datafusion::logical_expr::{
    ColumnarValue, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
};

/// Code that runs in place of each call of a wrapped function.
pub trait Wrapper: Clone + Debug + Eq + Hash + Send + Sync + 'static {
    /// Returns a signature to use in place of the function's own, or `None` to keep that.
    fn signature(&self) -> Option<&Signature> {
        None
    }

    /// Handles one call. `function` is the wrapped function, which the wrapper may invoke.
    fn call(&self, function: &ScalarUDF, call: ScalarFunctionArgs) -> Result<ColumnarValue>;
}

/// Wraps those of `functions` that have one of these names.
pub fn wrap(functions: &mut [Arc<ScalarUDF>], names: &[&str], wrapper: impl Wrapper) {
    for function in functions.iter_mut().filter(|function| names.contains(&function.name())) {
        *function = Arc::new(Wrapped { function: function.clone(), wrapper: wrapper.clone() }.into());
    }
}

pub fn is_wrapped_in<W: Wrapper>(function: &ScalarUDF) -> bool {
    function.inner().is::<Wrapped<W>>()
}

/// A function whose calls go through `wrapper`.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Wrapped<W> {
    function: Arc<ScalarUDF>,
    wrapper: W,
}

impl<W: Wrapper> ScalarUDFImpl for Wrapped<W> {
    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        self.wrapper.call(&self.function, call)
    }

    fn name(&self) -> &str {
        self.function.name()
    }

    fn aliases(&self) -> &[String] {
        self.function.aliases()
    }

    fn signature(&self) -> &Signature {
        self.wrapper.signature().unwrap_or(self.function.signature())
    }

    fn coerce_types(&self, arguments: &[DataType]) -> Result<Vec<DataType>> {
        self.function.coerce_types(arguments)
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        self.function.return_type(arguments)
    }

    fn return_field_from_args(&self, arguments: ReturnFieldArgs) -> Result<FieldRef> {
        self.function.return_field_from_args(arguments)
    }
}
