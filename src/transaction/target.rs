//! A write bound to its table: the plain [`WriteSpec`] plus open stores and the caller's hooks.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::{DataFusionError, Result, plan_err};
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::physical_plan::EmptyRecordBatchStream;
use futures::FutureExt;
use lance::Dataset;
use lance::dataset::write::{
    PRIMARY_BASE_ID, TargetBaseInfo, validate_and_resolve_target_bases, write_fragments_internal,
};
use lance::dataset::{WriteMode, WriteParams};
use lance_file::version::ConcreteFileVersion;
use lance_io::object_store::uri_to_url;
use lance_object_store::path::Path;
use lance_table::feature_flags::ensure_can_write_manifest;
use lance_table::format::{BasePath, DataFile};

use super::change::Dependency;
use super::combined::with_schema;
use super::conflict::DERIVED_FILE_ENDING;
use super::spec::{Mode, WriteSpec, new_id};
use crate::error::{At, Error, without_credentials};
use crate::format::encode::{FileEncoder, RecentSymbols};
use crate::format::paths::base_root;
use crate::options::{BaseRef, LanceOptions, Settings, TableOptions};
use crate::table::mem_wal::{self, Unsupported};
use crate::table::stores::{self, Location, version_of};
use crate::table::{Layout, ReadVersion, TableDefinition, write_schema};

/// Everything that a write is asked to do, before the table has been consulted.
pub(crate) struct Request<'a> {
    pub(crate) location: Location,
    /// The table as the write sees it, if there is one.
    pub(crate) dataset: Option<Arc<Dataset>>,
    pub(crate) mode: Mode,
    pub(crate) definition: &'a TableDefinition,
    pub(crate) session: &'a LanceOptions,
    pub(crate) params: Option<&'a WriteParams>,
    /// The version of the table that the rows were computed from, if they were.
    pub(crate) read: Option<Arc<Dataset>>,
}

pub(crate) struct Target {
    pub(crate) spec: WriteSpec,
    pub(crate) location: Location,
    /// The table at the spec's read version, or some later version of it.
    pub(crate) dataset: Option<Arc<Dataset>>,
    /// That table with the columns that the write adds, if it adds any.
    evolved: Option<Arc<Dataset>>,
    /// The caller's hooks and stores. The plain values that count are in the spec.
    pub(crate) params: WriteParams,
    /// The spec's schema, in the types that files are written from.
    pub(crate) schema: SchemaRef,
    pub(crate) layout: Layout,
    pub(crate) file_version: ConcreteFileVersion,
    /// One for each column.
    pub(crate) symbols: Vec<Arc<RecentSymbols>>,
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} to {:?}", self.spec.mode, self.location)
    }
}

impl Target {
    /// Checks `request` against the table. Nothing is written.
    pub(crate) async fn plan(request: Request<'_>) -> Result<Arc<Self>> {
        let Request {
            location,
            dataset,
            mode,
            definition,
            ..
        } = request;
        let uri = &location.uri;
        let options = TableOptions::parse(&definition.options)?;
        if let Some(dataset) = &dataset {
            if mode == Mode::Create {
                let exists = lance::Error::dataset_already_exists(without_credentials(uri));
                return Err(Error::from_lance(uri, exists));
            }
            ensure_can_write_manifest(&dataset.manifest).at(uri)?;
            if mode != Mode::Append {
                mem_wal::refuse(dataset, Unsupported::ReplaceRows).await?;
            }
        }
        let kept = dataset.as_deref().filter(|_| mode != Mode::Redefine);
        // Only SQL's OR REPLACE starts afresh; an overwrite from Rust keeps the table's options.
        let configured = dataset
            .as_deref()
            .filter(|_| kept.is_some() || request.params.is_some());
        let mut settings = Settings::new(request.session, configured.map(Dataset::config))?;
        if let (None, Some(replaced)) = (configured, &dataset) {
            settings.clear_stored(replaced.config());
        }
        if let Some(params) = request.params {
            settings.apply_params(params, dataset.is_none())?;
        }
        settings.apply_options(&options)?;
        if dataset.is_some() && !settings.initial_bases.is_empty() {
            return plan_err!("initial_bases can be given only when a table is created");
        }
        let current =
            (dataset.as_ref()).map(|d| d.manifest.data_storage_format.lance_file_format());
        let given = settings.file_version.map(|version| version.resolve());
        let version = given
            .or(current)
            .unwrap_or_else(lance_file::version::stable_file_version);
        settings.file_version = Some(version.to_selector());
        let schema = match kept {
            Some(table) => {
                check_kept_definition(table, definition, &options, version)?;
                table.schema().clone()
            }
            None => {
                lance_schema(
                    &location,
                    definition.stored_schema(&options, version)?,
                    version,
                )
                .await?
            }
        };
        if let Some(replaced) = &dataset
            && options.write.contains_key("enable_stable_row_ids")
            && settings.stable_row_ids != replaced.manifest.uses_stable_row_ids()
        {
            return plan_err!("enable_stable_row_ids can be chosen only when a table is created");
        }
        let spec = WriteSpec {
            id: new_id(),
            uri: portable_uri(uri),
            mode,
            read_version: request
                .read
                .as_deref()
                .or(dataset.as_deref())
                .map(ReadVersion::of),
            reads_target: request.read.is_some(),
            schema,
            new_columns: 0,
            settings,
        };
        let target = Self::new(
            spec,
            location,
            dataset,
            request.params.cloned().unwrap_or_default(),
        )?;
        target.bases_in_turn().await?;
        Ok(target)
    }

    /// A change to the rows of `dataset`, with the table's own settings.
    pub(crate) async fn for_change(
        dataset: Arc<Dataset>,
        session: &LanceOptions,
        reads_target: bool,
    ) -> Result<Arc<Self>> {
        let mut target = Self::plan(Request {
            location: Location::of(&dataset).await?,
            definition: &TableDefinition::new(Arc::new(Schema::empty())),
            read: reads_target.then(|| Arc::clone(&dataset)),
            dataset: Some(dataset),
            mode: Mode::Append,
            session,
            params: None,
        })
        .await?;
        if let Some(target) = Arc::get_mut(&mut target) {
            // A change writes no references to external blobs but those that the table has.
            target.params.allow_external_blob_outside_bases = true;
        }
        Ok(target)
    }

    /// Opens the table of a spec that was planned in another process.
    pub(crate) async fn reopen(spec: WriteSpec, runtime: &RuntimeEnv) -> Result<Arc<Self>> {
        let location = Location::resolve(&spec.uri, &HashMap::new(), Some(runtime)).await?;
        let mut dataset = None;
        if let Some(read) = spec.read_version {
            let Some(latest) = location.open().await? else {
                return Err(Error::conflict(&spec.uri, "the table was removed"));
            };
            dataset = Some(version_of(&latest, read.version).await?.unwrap_or(latest));
        }
        Self::new(spec, location, dataset, WriteParams::default())
    }

    pub(crate) fn new(
        spec: WriteSpec,
        location: Location,
        dataset: Option<Arc<Dataset>>,
        mut params: WriteParams,
    ) -> Result<Arc<Self>> {
        params
            .store_params
            .get_or_insert_with(|| location.params.clone());
        params
            .session
            .get_or_insert_with(|| Arc::clone(&location.session));
        params.mode = WriteMode::Append;
        params.initial_bases = None;
        params.target_bases = None;
        params.target_base_names_or_paths = None;
        params.target_all_bases = None;
        let schema = Arc::new(write_schema(&spec.schema));
        let evolved = dataset.as_ref().filter(|_| spec.new_columns > 0);
        Ok(Arc::new(Self {
            evolved: evolved.map(|table| Arc::new(with_schema(table, spec.schema.clone()))),
            layout: Layout::of(&schema)?,
            file_version: spec.settings.file_version.unwrap_or_default().resolve(),
            symbols: schema.fields().iter().map(|_| Arc::default()).collect(),
            spec,
            location,
            dataset,
            params,
            schema,
        }))
    }

    /// Whether [`FileEncoder`] writes the data files, as opposed to Lance's writer.
    pub(crate) fn has_own_encoder(&self) -> bool {
        // These two parameters steer Lance's writer.
        self.params.file_writer_options.is_none()
            && self.params.write_progress.is_none()
            && FileEncoder::supports(&self.spec.schema, self.file_version)
    }

    /// The latest version of whichever table is at the location now.
    pub(super) async fn latest(&self) -> Result<Option<Arc<Dataset>>> {
        match &self.dataset {
            Some(dataset) => stores::latest_if_any(dataset).await,
            None => self.location.open().await,
        }
    }

    pub(crate) fn uri(&self) -> &str {
        &self.spec.uri
    }

    pub(crate) fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.layout
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.spec.settings
    }

    /// Reading fails in many ways when the version that is read gets removed. That is a conflict.
    pub(crate) async fn explain(&self, error: DataFusionError) -> DataFusionError {
        if let Some(read) = self.dataset.as_ref().filter(|_| self.spec.reads_target)
            && matches!(stores::is_stored(read).await, Ok(false))
        {
            let version = read.version_id();
            let reason =
                format!("version {version} was removed while this statement read it: {error}");
            return Error::conflict(self.uri(), reason);
        }
        error
    }

    /// A name for a new data file. It shows other writers whether the rows came from the table.
    pub(crate) fn new_file_name(&self) -> String {
        let ending = if self.spec.reads_target {
            DERIVED_FILE_ENDING
        } else {
            ".lance"
        };
        format!("{}{ending}", uuid::Uuid::new_v4().simple())
    }

    /// What rows from an arbitrary query depend on: all of the table, if that query read it.
    pub(crate) fn input_dependency(&self) -> Dependency {
        match self.spec.reads_target {
            true => Dependency::AllRows,
            false => Dependency::Identity,
        }
    }

    /// Fails unless the files of this write still mean the same in `latest`.
    pub(crate) fn check_columns(&self, latest: &Dataset) -> Result<()> {
        self.evolved_schema(latest).map(drop)
    }

    /// The table whose field ids the staged files take, if the write keeps its definition.
    pub(crate) fn kept_table(&self) -> Option<&Dataset> {
        (self.evolved.as_deref().or(self.dataset.as_deref()))
            .filter(|_| self.spec.mode != Mode::Redefine)
    }

    fn registered_bases(&self) -> HashMap<u32, BasePath> {
        let existing = self
            .dataset
            .iter()
            .flat_map(|d| d.manifest.base_paths.values().cloned());
        let initial = self.spec.settings.initial_bases.iter().map(BasePath::from);
        existing
            .chain(initial)
            .map(|base| (base.id, base))
            .collect()
    }

    /// The bases that take new files in turn. Never empty.
    pub(crate) async fn bases_in_turn(&self) -> Result<Vec<TargetBaseInfo>> {
        let registered = self.registered_bases();
        let mut ids = vec![];
        for reference in &self.spec.settings.target_bases {
            match reference {
                BaseRef::Id(id) => ids.push(*id),
                BaseRef::NameOrPath(name) if *name == self.location.uri => {
                    ids.push(PRIMARY_BASE_ID)
                }
                BaseRef::NameOrPath(name) => {
                    let mut bases = registered.values();
                    match bases.find(|base| base.path == *name || base.name.as_ref() == Some(name))
                    {
                        Some(base) => ids.push(base.id),
                        None => {
                            return plan_err!(
                                "the table has no base '{}'",
                                without_credentials(name)
                            );
                        }
                    }
                }
                BaseRef::All(with_primary) => {
                    ids.extend(
                        registered
                            .keys()
                            .chain(with_primary.then_some(&PRIMARY_BASE_ID)),
                    );
                    ids.sort_unstable();
                    if ids.is_empty() {
                        return plan_err!("target_all_bases needs a table with bases");
                    }
                }
            }
        }
        let mut bases = vec![];
        for id in &ids {
            bases.push(self.base(Some(*id)).await?);
        }
        if bases.is_empty() {
            bases.push(self.base(None).await?);
        }
        Ok(bases)
    }

    /// The base that holds `file`. In a manifest, base 0 is not the table's own folder: Lance gives
    /// that id to the source of a branch or clone.
    pub(super) async fn base_of(&self, file: &DataFile) -> Result<TargetBaseInfo> {
        let registered = self.dataset.as_ref().and_then(|dataset| {
            let id = file.base_id.filter(|id| *id == PRIMARY_BASE_ID)?;
            Some((dataset, dataset.manifest.base_paths.get(&id)?))
        });
        let Some((dataset, base)) = registered else {
            return self.base(file.base_id).await;
        };
        Ok(TargetBaseInfo {
            base_id: base.id,
            object_store: dataset.object_store(file.base_id).await.at(self.uri())?,
            base_dir: base_root(dataset, file.base_id)?,
            is_dataset_root: base.is_dataset_root,
        })
    }

    pub(crate) async fn base(&self, id: Option<u32>) -> Result<TargetBaseInfo> {
        let Some(id) = id.filter(|id| *id != PRIMARY_BASE_ID) else {
            return Ok(TargetBaseInfo {
                base_id: PRIMARY_BASE_ID,
                object_store: Arc::clone(&self.location.store),
                base_dir: self.location.root.clone(),
                is_dataset_root: true,
            });
        };
        let mut params = self.params.clone().with_target_bases(vec![id]);
        let registered = self.registered_bases();
        let resolved = Box::pin(validate_and_resolve_target_bases(
            &mut params,
            Some(&registered),
        ));
        match resolved
            .await
            .at(self.uri())?
            .and_then(|mut bases| bases.pop())
        {
            Some(base) => Ok(base),
            None => plan_err!("the table has no base {id}"),
        }
    }
}

/// Where `file` is, in the base that holds it.
pub(crate) fn data_path(base: &TargetBaseInfo, file: &DataFile) -> Path {
    data_folder(base).join(file.path.as_str())
}

pub(crate) fn data_folder(base: &TargetBaseInfo) -> Path {
    match base.is_dataset_root {
        true => base.base_dir.clone().join("data"),
        false => base.base_dir.clone(),
    }
}

/// Refuses a write whose statement describes the existing `table` differently.
pub(crate) fn check_kept_definition(
    table: &Dataset,
    definition: &TableDefinition,
    options: &TableOptions,
    version: ConcreteFileVersion,
) -> Result<()> {
    let is_legacy = |version| version == ConcreteFileVersion::V1;
    let current = table.manifest.data_storage_format.lance_file_format();
    if is_legacy(version) != is_legacy(current) {
        return plan_err!("files of version {version} cannot join a table of version {current}");
    }
    let schema = Schema::from(table.schema());
    let declared = definition.layout(&schema, options)?;
    if declared != Layout::default() && declared != Layout::of(&schema)? {
        return plan_err!(
            "{} exists with another partitioning or order; leave them out, or replace the table",
            without_credentials(table.uri())
        );
    }
    Ok(())
}

/// Gives `schema` its field ids and Lance's own conversions, by having Lance write no rows.
pub(super) async fn lance_schema(
    location: &Location,
    schema: Schema,
    version: ConcreteFileVersion,
) -> Result<lance_core::datatypes::Schema> {
    let converted = (&schema).try_into().at(&location.uri)?;
    let written = write_fragments_internal(
        version,
        None,
        Arc::clone(&location.store),
        &location.root,
        converted,
        Box::pin(EmptyRecordBatchStream::new(Arc::new(schema))),
        WriteParams::default(),
        None,
    );
    // The future's type is so deep that it brings callers to the compiler's recursion limit.
    Ok(written.boxed().await.at(&location.uri)?.1)
}

/// A location that means the same in a process with another working directory.
pub(crate) fn portable_uri(uri: &str) -> String {
    let url = uri_to_url(uri).ok().filter(|url| url.scheme() == "file");
    let path = url.and_then(|url| url.to_file_path().ok());
    match path.map(|path| path.components().as_path().to_str().map(str::to_owned)) {
        Some(Some(path)) => path,
        _ => without_credentials(uri),
    }
}
