//! Finds the vector index of a column.

use arrow::datatypes::DataType;
use datafusion::error::Result;
use lance::Dataset;
use lance::index::{DatasetIndexExt, DatasetIndexInternalExt};
use lance_index::metrics::NoOpMetricsCollector;
use lance_index::pb::VectorIndexDetails;
use lance_linalg::distance::DistanceType;

use crate::error::At;

#[derive(Clone, Debug)]
pub(crate) struct VectorIndex {
    pub(crate) name: String,
    pub(crate) field_id: i32,
    pub(crate) distance: DistanceType,
}

impl VectorIndex {
    /// The index that Lance searches for `column`, which holds vectors.
    pub(crate) async fn of(dataset: &Dataset, column: &str) -> Result<Option<Self>> {
        let Some(field_id) = dataset.schema().field(column).map(|field| field.id) else {
            return Ok(None);
        };
        let indexes = dataset.load_indices().await.at(dataset.uri())?;
        for index in indexes.iter() {
            let details = index.index_details.as_ref();
            if index.fields.first() != Some(&field_id)
                || details.is_some_and(|details| !details.type_url.ends_with("VectorIndexDetails"))
            {
                continue;
            }
            // Early writers recorded no details.
            let details = details.filter(|details| !details.value.is_empty());
            let distance = match details.map(|details| details.to_msg::<VectorIndexDetails>()) {
                Some(Ok(details)) => details.metric_type().into(),
                _ => {
                    let opened =
                        dataset.open_vector_index(column, &index.uuid, &NoOpMetricsCollector);
                    opened.await.at(dataset.uri())?.metric_type()
                }
            };
            return Ok(Some(Self {
                name: index.name.clone(),
                field_id,
                distance,
            }));
        }
        Ok(None)
    }

    /// The index of each column of single vectors that has one.
    pub(crate) async fn all(dataset: &Dataset) -> Result<Vec<Self>> {
        let schema = dataset.schema();
        let columns: Vec<String> = schema
            .fields_pre_order()
            .filter(|field| matches!(field.data_type(), DataType::FixedSizeList(..)))
            .filter_map(|field| schema.field_path(field.id).ok())
            .collect();
        let mut found = Vec::new();
        for column in columns {
            found.extend(Self::of(dataset, &column).await?);
        }
        Ok(found)
    }
}
