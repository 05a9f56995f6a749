//! Parquet and Arrow files, which DataFusion's own readers decode.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::catalog::Session;
use datafusion::common::{ScalarValue, Statistics};
use datafusion::datasource::file_format::FileFormat;
use datafusion::datasource::file_format::arrow::ArrowFormat;
use datafusion::datasource::file_format::parquet::ParquetFormat;
use datafusion::datasource::listing::{
    ListingOptions, ListingTable, ListingTableConfig, ListingTableUrl, PartitionedFile,
};
use datafusion::datasource::physical_plan::parquet::metadata::DFParquetMetadata;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfigBuilder};
use datafusion::datasource::table_schema::TableSchema;
use datafusion::error::Result;
use datafusion::physical_plan::ExecutionPlan;
use object_store::ObjectMeta;
use url::Url;

use super::format::Format;
use super::pandas::RangeIndex;
use super::paths::DataFile;
use super::store::Store;

/// Reads files of one format from one store.
pub(super) struct Reader {
    format: Arc<dyn FileFormat>,
    pub(super) is_parquet: bool,
    store: Store,
}

impl Reader {
    pub(super) fn new(session: &dyn Session, format: Format, store: &Store) -> Self {
        let is_parquet = format == Format::Parquet;
        let format: Arc<dyn FileFormat> = if is_parquet {
            let mut options = session.default_table_options().parquet;
            // Spark's timestamps reach the year 9999, which overflows nanoseconds.
            (options.global.coerce_int96).get_or_insert_with(|| "us".to_owned());
            Arc::new(ParquetFormat::new().with_options(options))
        } else {
            Arc::new(ArrowFormat)
        };
        Self {
            format,
            is_parquet,
            store: store.clone(),
        }
    }

    /// The stored columns of `file`, and the index that pandas did not store.
    pub(super) async fn open(
        &self,
        session: &dyn Session,
        file: &DataFile,
    ) -> Result<(SchemaRef, Option<RangeIndex>)> {
        let (meta, objects) = (file.meta()?, &self.store.objects);
        let schema = (self.format).infer_schema(session, objects, std::slice::from_ref(&meta));
        let schema = schema.await;
        let schema = schema.map_err(|error| error.context(format!("reading {}", file.name)))?;
        if !self.is_parquet {
            return Ok((schema, None));
        }
        let cache = (session.runtime_env().cache_manager).get_file_metadata_cache();
        let footer =
            DFParquetMetadata::new(objects.as_ref(), &meta).with_file_metadata_cache(Some(cache));
        let index = RangeIndex::of(footer.fetch_metadata().await?.file_metadata());
        let index = index.filter(|index| schema.index_of(&index.name).is_err());
        Ok((schema, index))
    }

    /// DataFusion's own table for `folder`, which can add files to it.
    pub(super) fn listing_table(&self, folder: Url, schema: &TableSchema) -> Result<ListingTable> {
        let partitions = (schema.table_partition_cols().iter())
            .map(|field| (field.name().clone(), field.data_type().clone()));
        let options = ListingOptions::new(Arc::clone(&self.format))
            .with_table_partition_cols(partitions.collect());
        let config = ListingTableConfig::new(ListingTableUrl::try_new(folder, None)?)
            .with_listing_options(options)
            .with_schema(Arc::clone(schema.file_schema()));
        ListingTable::try_new(config)
    }

    /// Scans some of the stored columns of one file, in order, as one partition.
    pub(super) async fn scan_one(
        &self,
        session: &dyn Session,
        file: &DataFile,
        schema: &SchemaRef,
        projection: Vec<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let source = (self.format).file_source(TableSchema::from_file_schema(Arc::clone(schema)));
        let config = FileScanConfigBuilder::new(self.store.url.clone(), source)
            .with_file(PartitionedFile::new_from_meta(file.meta()?))
            .with_projection_indices(Some(projection))?;
        (self.format.create_physical_plan(session, config.build())).await
    }

    /// Scans files in parallel, with pruning. Each comes with the values of the table's last
    /// columns. The other columns must have the table's types wherever they are stored.
    pub(super) async fn scan_all(
        &self,
        session: &dyn Session,
        schema: TableSchema,
        files: Vec<(ObjectMeta, Vec<ScalarValue>)>,
        projection: Option<&Vec<usize>>,
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let mut listed = Vec::new();
        for (meta, constants) in files {
            let stored = Arc::clone(schema.file_schema());
            let statistics = if session.config().collect_statistics() {
                let objects = &self.store.objects;
                (self.format.infer_stats(session, objects, stored, &meta)).await?
            } else {
                Statistics::new_unknown(&stored)
            };
            let file = PartitionedFile::new_from_meta(meta).with_partition_values(constants);
            listed.push(file.with_statistics(Arc::new(statistics)));
        }
        let each = listed.iter().filter_map(|file| file.statistics.as_deref());
        let statistics = Statistics::try_merge_iter(each, schema.table_schema())?;
        let groups = FileGroup::new(listed).split_files(session.config().target_partitions());
        let source = self.format.file_source(schema);
        let config = FileScanConfigBuilder::new(self.store.url.clone(), source)
            .with_file_groups(groups)
            .with_statistics(statistics)
            .with_projection_indices(projection.cloned())?
            .with_limit(limit);
        (self.format.create_physical_plan(session, config.build())).await
    }
}
