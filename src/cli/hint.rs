//! The hint for a name that differs from an existing one only in case.

use datafusion::common::{SchemaError, TableReference};
use datafusion::error::DataFusionError;
use datafusion::prelude::SessionContext;

/// Adds to `error`, if it is about such a name, how to write the existing one.
pub fn with_hint(error: DataFusionError, ctx: &SessionContext) -> DataFusionError {
    let found = match error.find_root() {
        DataFusionError::SchemaError(cause, _) => column(cause),
        DataFusionError::Plan(message) | DataFusionError::Execution(message) => table(message, ctx),
        _ => None,
    };
    let Some((problem, name)) = found else {
        return error;
    };
    let quoted = name.replace('"', "\"\"");
    DataFusionError::Plan(format!(
        "{problem}. Did you mean \"{quoted}\"? A name is read in lower case unless it is in double quotes"
    ))
}

fn differs_in_case(a: &str, b: &str) -> bool {
    a != b && a.to_lowercase() == b.to_lowercase()
}

fn column(error: &SchemaError) -> Option<(String, String)> {
    let SchemaError::FieldNotFound {
        field,
        valid_fields,
    } = error
    else {
        return None;
    };
    let mut names = valid_fields.iter().map(|valid| &valid.name);
    let name = names.find(|name| differs_in_case(name, &field.name))?;
    Some((format!("No field named {}", field.name), name.clone()))
}

fn table(message: &str, ctx: &SessionContext) -> Option<(String, String)> {
    let forms = [("table '", "' not found"), ("Table '", "' doesn't exist.")];
    let missing =
        (forms.iter()).find_map(|(start, end)| message.strip_prefix(start)?.strip_suffix(end))?;
    // The message shows the name as it was looked up, without quotes.
    let missing = TableReference::parse_str_normalized(missing, true);
    let names = ctx
        .state()
        .schema_for_ref(missing.clone())
        .ok()?
        .table_names();
    let name = (names.into_iter()).find(|name| differs_in_case(name, missing.table()))?;
    Some((message.trim_end_matches('.').to_owned(), name))
}
