//! Makes `COPY .. TO` write what the target's extensions say, wherever files load from.
//!
//! DataFusion 54's `copy_to_plan` knows four extensions, and writes plain text to `out.csv.gz`.

use datafusion::common::{plan_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::sql::parser::{CopyToStatement, Statement};
use datafusion::sql::sqlparser::ast::Value;
use url::Url;

use super::FileTables;
use super::format::{Extensions, Format};
use super::store::Store;
use crate::error::without_credentials;

/// If `statement` copies to files, adds the format and options that it leaves unsaid.
pub(crate) async fn complete_copy(state: &SessionState, statement: &mut Statement) -> Result<()> {
    let mut statement = statement;
    while let Statement::Explain(explain) = statement {
        statement = &mut explain.statement;
    }
    let Statement::CopyTo(copy) = statement else {
        return Ok(());
    };
    let target = without_credentials(&copy.target);
    let extensions = Extensions::of(&target);
    let format = match &copy.stored_as {
        None => extensions.format,
        Some(given) => [Format::Csv, Format::Json, Format::Parquet, Format::Arrow]
            .into_iter()
            .find(|format| format.keyword().eq_ignore_ascii_case(given)),
    };
    let Some(format) = format else {
        return Ok(());
    };
    copy.stored_as = Some(format.keyword().to_owned());
    if let (Format::Csv, Some(delimiter)) = (format, extensions.delimiter) {
        set_default(copy, "delimiter", delimiter);
    }
    match (format, extensions.compression) {
        (_, None) => {}
        (Format::Csv | Format::Json, Some(codec)) => set_default(copy, "compression", codec),
        // As in pandas, `.parquet.gzip` names the codec of the pages.
        (Format::Parquet, Some("gzip")) => set_default(copy, "compression", "gzip(6)"),
        (Format::Parquet, Some("zstd")) => set_default(copy, "compression", "zstd(3)"),
        (Format::Parquet | Format::Arrow, Some(codec)) => {
            let format = format.keyword();
            return plan_err!("{target}: {format} files cannot be compressed with {codec}");
        }
    }
    route_to_store(state, copy).await
}

fn set_default(copy: &mut CopyToStatement, option: &str, value: &str) {
    let qualified = format!("format.{option}");
    let is_set = (copy.options.iter())
        .any(|(key, _)| key.eq_ignore_ascii_case(option) || key.eq_ignore_ascii_case(&qualified));
    if !is_set {
        let value = Value::SingleQuotedString(value.to_owned());
        copy.options.push((qualified, value));
    }
}

/// Points a URL for which the session has no store at Lance's store.
async fn route_to_store(state: &SessionState, copy: &mut CopyToStatement) -> Result<()> {
    let Some(tables) = state.config().get_extension::<FileTables>() else {
        return Ok(());
    };
    if !copy.target.contains("://") {
        return Ok(());
    }
    let url = Url::parse(&copy.target)
        .map_err(|error| plan_datafusion_err!("{}: {error}", without_credentials(&copy.target)))?;
    let runtime = state.runtime_env();
    if runtime.object_store_registry.get_store(&url).is_err() {
        let (store, _) = Store::remote(&copy.target, &tables.storage_options, runtime).await?;
        let path = url.path().trim_start_matches('/');
        copy.target = format!("{}{path}", store.url.as_str());
    }
    Ok(())
}
