//! Opens a dataset in the store that its location names.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::error::Result;
use datafusion::execution::runtime_env::RuntimeEnv;
use lance::Dataset;
use lance::dataset::builder::DatasetBuilder;

use crate::error::At;

pub(crate) async fn open(
    uri: &str,
    storage_options: &HashMap<String, String>,
    _runtime: Option<&RuntimeEnv>,
) -> Result<Arc<Dataset>> {
    let builder = DatasetBuilder::from_uri(uri).with_storage_options(storage_options.clone());
    builder.load().await.at(uri).map(Arc::new)
}
