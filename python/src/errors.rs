//! The engine's errors as the exceptions of `datafusion_lance.errors`.

use datafusion::error::DataFusionError;
use datafusion_lance::{Error, cli};
use pyo3::{PyErr, Python, import_exception};

import_exception!(datafusion_lance.errors, ConflictError);
import_exception!(datafusion_lance.errors, DataError);
import_exception!(datafusion_lance.errors, InterfaceError);
import_exception!(datafusion_lance.errors, InternalError);
import_exception!(datafusion_lance.errors, NotSupportedError);
import_exception!(datafusion_lance.errors, OperationalError);
import_exception!(datafusion_lance.errors, OutcomeUnknownError);
import_exception!(datafusion_lance.errors, ProgrammingError);
import_exception!(datafusion_lance.errors, Warning);

/// Carries an exception through the engine, for [`to_python`] to raise again.
pub(crate) fn from_python(error: PyErr) -> DataFusionError {
    DataFusionError::External(Box::new(error))
}

pub(crate) fn to_python(error: impl Into<DataFusionError>) -> PyErr {
    use DataFusionError::*;
    let error = error.into();
    if let External(cause) = error.find_root()
        && let Some(raised) = cause.downcast_ref::<PyErr>()
    {
        return Python::attach(|py| raised.clone_ref(py));
    }
    let message = cli::plain_message(&error);
    match (Error::find(&error), error.find_root()) {
        (Some(Error::Conflict { .. }), _) => ConflictError::new_err(message),
        (Some(Error::OutcomeUnknown { .. }), _) => OutcomeUnknownError::new_err(message),
        (Some(_), _) => OperationalError::new_err(message),
        (_, SQL(..) | Plan(_) | SchemaError(..) | Configuration(_)) => {
            ProgrammingError::new_err(message)
        }
        (_, NotImplemented(_)) => NotSupportedError::new_err(message),
        (_, ArrowError(..) | Execution(_) | ParquetError(_)) => DataError::new_err(message),
        (_, Internal(_) | ExecutionJoin(_)) => InternalError::new_err(message),
        _ => OperationalError::new_err(message),
    }
}
