//! `SHOW` and `RESET` of a `lance.*` setting. DataFusion can `SET` those of an extension, but
//! resets only its own, and lists the others without their prefix.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use datafusion::common::plan_datafusion_err;
use datafusion::config::{ConfigEntry, ExtensionOptions};
use datafusion::error::Result;
use datafusion::prelude::SessionContext;

use crate::LanceOptions;

pub(super) const PREFIX: &str = "lance.";

fn entry(options: &LanceOptions, key: &str) -> Result<ConfigEntry> {
    let found = options.entries().into_iter().find(|entry| entry.key == key);
    found.ok_or_else(|| plan_datafusion_err!("there is no setting {PREFIX}{key}"))
}

pub(super) fn show(options: &LanceOptions, key: &str) -> Result<RecordBatch> {
    let text = |value: Option<String>| Arc::new(StringArray::from(vec![value])) as ArrayRef;
    let (name, value) = (format!("{PREFIX}{key}"), entry(options, key)?.value);
    Ok(RecordBatch::try_from_iter([
        ("name", text(Some(name))),
        ("value", text(value)),
    ])?)
}

pub(super) fn reset(context: &SessionContext, key: &str) -> Result<()> {
    let state = context.state_ref();
    let mut state = state.write();
    let current = LanceOptions::of(state.config_options());
    entry(&current, key)?;
    // A setting that has no value by default cannot be set back to that.
    let mut reset = LanceOptions::default();
    for other in current
        .entries()
        .into_iter()
        .filter(|entry| entry.key != key)
    {
        if let Some(value) = other.value {
            reset.set(&other.key, &value)?;
        }
    }
    state.config_mut().options_mut().extensions.insert(reset);
    Ok(())
}
