//! The plain values that steer a write, and their spellings as table options.
//!
//! A value comes from the first of these that has it: the statement's options or the caller's
//! `WriteParams`, the options stored with the table, the session, the default.

use std::collections::{BTreeMap, HashMap};
use std::str::FromStr;
use std::time::Duration;

use datafusion::common::{Result, plan_datafusion_err, plan_err};
use lance::dataset::{AutoCleanupParams, WriteParams};
use lance_file::version::LanceFileVersion;
use lance_io::object_store::StorageOptionsAccessor;
use lance_table::format::BasePath;
use serde::{Deserialize, Serialize};

use super::properties::{CUSTOM_PREFIX, check_custom};
use super::session::LanceOptions;

/// Stored options are in the dataset's config under this prefix.
pub(super) const STORED_PREFIX: &str = "datafusion-lance.";
/// The options that outlast the statement which creates a table.
pub(super) const STORED: [&str; 9] = [
    "max_rows_per_file",
    "max_rows_per_group",
    "max_bytes_per_file",
    "max_partitions",
    "write_buffer_size",
    "sync_writes",
    "skip_auto_cleanup",
    "target_bases",
    "target_base_names_or_paths",
];
const CREATION: [&str; 8] = [
    "data_storage_version",
    "enable_stable_row_ids",
    "enable_v2_manifest_paths",
    "auto_cleanup_interval",
    "auto_cleanup_older_than",
    "initial_bases",
    "partitioned_by",
    "order_by",
];
const PROPERTY_PREFIX: &str = "transaction_properties.";
const CLOUDS: [&str; 3] = ["aws", "azure", "google"];
const BARE_STORAGE: [&str; 14] = [
    "access_key_id",
    "secret_access_key",
    "session_token",
    "region",
    "endpoint",
    "allow_http",
    "virtual_hosted_style_request",
    "skip_signature",
    "account_name",
    "account_key",
    "sas_token",
    "service_account",
    "service_account_key",
    "timeout",
];

/// A statement's options, sorted by what they are for. Not `Debug`: it holds credentials.
#[derive(Default)]
pub(crate) struct TableOptions {
    pub(crate) storage: HashMap<String, String>,
    pub(crate) write: BTreeMap<String, String>,
}

impl TableOptions {
    pub(crate) fn parse(options: &HashMap<String, String>) -> Result<Self> {
        let mut parsed = Self::default();
        for (key, value) in options {
            let key = key.strip_prefix("format.").unwrap_or(key);
            let key = key.strip_prefix("lance.").unwrap_or(key);
            let flat = key.to_ascii_lowercase().replace('.', "_");
            if key.starts_with(PROPERTY_PREFIX) || key.starts_with(CUSTOM_PREFIX) {
                parsed.write.insert(key.to_owned(), value.clone());
            } else if let Some(key) = storage_key(key, &flat) {
                parsed.storage.insert(key, value.clone());
            } else if STORED.contains(&&*flat) || CREATION.contains(&&*flat) {
                parsed.write.insert(flat, value.clone());
            } else {
                let known = [STORED.as_slice(), &CREATION].concat().join(", ");
                return plan_err!(
                    "unknown option '{key}' for a Lance table; the options are {known}, \
                     {PROPERTY_PREFIX}<key> and storage.<key>"
                );
            }
        }
        Ok(parsed)
    }

    /// `params`, with these storage options added to their own.
    pub(crate) fn with_storage(&self, params: &WriteParams) -> WriteParams {
        let mut params = params.clone();
        if !self.storage.is_empty() {
            let store = params.store_params.get_or_insert_default();
            let mut options = store.storage_options().cloned().unwrap_or_default();
            options.extend(self.storage.clone());
            store.storage_options_accessor =
                Some(StorageOptionsAccessor::with_static_options(options).into());
        }
        params
    }
}

fn storage_key(key: &str, flat: &str) -> Option<String> {
    if let Some(key) = key.strip_prefix("storage.") {
        return Some(key.to_owned());
    }
    match flat.split_once('_') {
        Some(("gcp", "service_account_path")) => Some("google_service_account_path".to_owned()),
        Some(("gcp", rest)) => Some(format!("google_{rest}")),
        Some((cloud, rest)) if CLOUDS.contains(&cloud) && rest == "allow_http" => Some(rest.into()),
        Some((cloud, _)) if CLOUDS.contains(&cloud) => Some(flat.to_owned()),
        _ => BARE_STORAGE.contains(&flat).then(|| flat.to_owned()),
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Settings {
    pub(crate) max_rows_per_file: usize,
    pub(crate) max_rows_per_group: usize,
    pub(crate) max_bytes_per_file: usize,
    pub(crate) max_partitions: usize,
    pub(crate) write_buffer_size: usize,
    pub(crate) sync_writes: bool,
    pub(crate) file_version: Option<LanceFileVersion>,
    pub(crate) stable_row_ids: bool,
    pub(crate) v2_manifest_paths: bool,
    pub(crate) skip_auto_cleanup: bool,
    pub(crate) properties: Option<HashMap<String, String>>,
    pub(crate) initial_bases: Vec<Base>,
    /// Ids, names or paths of the bases that take new files in turn. Empty: the table's folder.
    pub(crate) target_bases: Vec<BaseRef>,
    /// What a write that defines the table adds to its config.
    pub(crate) config: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Base {
    pub(crate) id: u32,
    name: Option<String>,
    path: String,
    is_dataset_root: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum BaseRef {
    Id(u32),
    NameOrPath(String),
    /// Every registered base, and with `true` the table's own folder too.
    All(bool),
}

impl From<&Base> for BasePath {
    fn from(base: &Base) -> Self {
        let (path, name) = (base.path.clone(), base.name.clone());
        Self::new(base.id, path, name, base.is_dataset_root)
    }
}

impl Settings {
    /// The session's settings, overridden by those stored in a table's `config`.
    pub(crate) fn new(
        session: &LanceOptions,
        config: Option<&HashMap<String, String>>,
    ) -> Result<Self> {
        let lance = WriteParams::default();
        let mut settings = Self {
            max_rows_per_file: lance.max_rows_per_file,
            max_rows_per_group: lance.max_rows_per_group,
            max_bytes_per_file: lance.max_bytes_per_file,
            max_partitions: session.max_partitions,
            write_buffer_size: session.write_buffer_size,
            sync_writes: session.sync_writes,
            file_version: None,
            stable_row_ids: lance.enable_stable_row_ids,
            v2_manifest_paths: lance.enable_v2_manifest_paths,
            skip_auto_cleanup: lance.skip_auto_cleanup,
            properties: None,
            initial_bases: vec![],
            target_bases: vec![],
            config: BTreeMap::new(),
        };
        for key in STORED {
            let value = config.and_then(|config| config.get(&format!("{STORED_PREFIX}{key}")));
            if let Some(value) = value.filter(|value| !value.is_empty()) {
                settings.set(key, value)?;
            }
        }
        Ok(settings)
    }

    /// Blanks the stored options of a table that is being replaced. A commit that replaces a
    /// table can set config keys but not remove them.
    pub(crate) fn clear_stored(&mut self, config: &HashMap<String, String>) {
        let ours = config.keys().filter(|key| key.starts_with(STORED_PREFIX));
        self.config
            .extend(ours.map(|key| (key.clone(), String::new())));
    }

    /// Makes the table with this `config` write new files to its own folder.
    pub(crate) fn remove_target_bases(config: &mut HashMap<String, String>) {
        let prefix = format!("{STORED_PREFIX}target_base");
        config.retain(|key, _| !key.starts_with(&prefix));
    }

    pub(crate) fn apply_options(&mut self, options: &TableOptions) -> Result<()> {
        if options
            .write
            .keys()
            .filter(|key| key.starts_with("target_base"))
            .count()
            > 1
        {
            return plan_err!("give target_bases or target_base_names_or_paths, not both");
        }
        let mut cleanup = None;
        for (key, value) in &options.write {
            let defaults = AutoCleanupParams::default;
            match key.as_str() {
                "auto_cleanup_interval" => {
                    cleanup.get_or_insert_with(defaults).interval = positive(key, value)?;
                }
                "auto_cleanup_older_than" => {
                    cleanup.get_or_insert_with(defaults).older_than = age(key, value)?;
                }
                _ => self.set(key, value)?,
            }
            if STORED.contains(&key.as_str()) {
                self.config
                    .insert(format!("{STORED_PREFIX}{key}"), value.clone());
            }
        }
        cleanup.map_or(Ok(()), |cleanup| self.set_auto_cleanup(&cleanup))
    }

    /// The first of `options` that would change how rows are written. Those that matter only
    /// to the commit that creates a table are passed over.
    pub(crate) fn first_difference<'a>(
        &self,
        options: &'a TableOptions,
    ) -> Result<Option<&'a str>> {
        for (key, value) in &options.write {
            let mut changed = self.clone();
            changed.set(key, value)?;
            changed.file_version = changed.file_version.map(|v| v.resolve().to_selector());
            let lasting = STORED.contains(&key.as_str())
                || ["data_storage_version", "enable_stable_row_ids"].contains(&key.as_str());
            if lasting && changed != *self {
                return Ok(Some(key));
            }
        }
        Ok(None)
    }

    /// Takes the plain values of `params`. Those left at Lance's default yield to the table's own.
    pub(crate) fn apply_params(&mut self, params: &WriteParams, creates: bool) -> Result<()> {
        let lance = WriteParams::default();
        for (key, given, default) in [
            (
                "max_rows_per_file",
                params.max_rows_per_file,
                lance.max_rows_per_file,
            ),
            (
                "max_rows_per_group",
                params.max_rows_per_group,
                lance.max_rows_per_group,
            ),
            (
                "max_bytes_per_file",
                params.max_bytes_per_file,
                lance.max_bytes_per_file,
            ),
        ] {
            if given != default {
                self.set(key, &given.to_string())?;
            }
        }
        self.file_version = params.data_storage_version;
        self.stable_row_ids = params.enable_stable_row_ids;
        self.v2_manifest_paths = params.enable_v2_manifest_paths;
        self.skip_auto_cleanup |= params.skip_auto_cleanup;
        self.properties = params.transaction_properties.as_deref().cloned();
        for base in params.initial_bases.iter().flatten() {
            self.add_base(base.clone());
        }
        let names = &params.target_base_names_or_paths;
        self.target_bases = match (&params.target_bases, names, params.target_all_bases) {
            (None, None, None) => std::mem::take(&mut self.target_bases),
            (Some(ids), None, None) if !ids.is_empty() => {
                ids.iter().copied().map(BaseRef::Id).collect()
            }
            (None, Some(names), None) if !names.is_empty() => {
                names.iter().cloned().map(BaseRef::NameOrPath).collect()
            }
            (None, None, Some(with_primary)) => vec![BaseRef::All(with_primary)],
            _ => {
                return plan_err!(
                    "give only one of target_bases, target_base_names_or_paths and \
                     target_all_bases, and not an empty list"
                );
            }
        };
        match &params.auto_cleanup {
            Some(cleanup) if creates => self.set_auto_cleanup(cleanup),
            _ => Ok(()),
        }
    }

    fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let flag = || parsed::<bool>(key, &value.to_ascii_lowercase(), "true or false");
        let items = || value.split(',').map(str::trim);
        match key {
            "max_rows_per_file" => {
                self.max_rows_per_file = positive(key, value)?.min(u32::MAX as usize);
            }
            "max_rows_per_group" => self.max_rows_per_group = positive(key, value)?,
            "max_bytes_per_file" => self.max_bytes_per_file = positive(key, value)?,
            "max_partitions" => self.max_partitions = positive(key, value)?,
            "write_buffer_size" => self.write_buffer_size = positive(key, value)?,
            "sync_writes" => self.sync_writes = flag()?,
            "skip_auto_cleanup" => self.skip_auto_cleanup = flag()?,
            "enable_stable_row_ids" => self.stable_row_ids = flag()?,
            "enable_v2_manifest_paths" => self.v2_manifest_paths = flag()?,
            "data_storage_version" => {
                self.file_version = Some(parsed(key, value, "a file version such as '2.2'")?);
            }
            "target_bases" => {
                let ids = items().map(|id| parsed(key, id, "base ids").map(BaseRef::Id));
                self.target_bases = ids.collect::<Result<_>>()?;
            }
            "target_base_names_or_paths" => {
                self.target_bases = items()
                    .map(|name| BaseRef::NameOrPath(name.into()))
                    .collect();
            }
            "initial_bases" => {
                for item in items() {
                    let Some((name, path)) = item.split_once('=') else {
                        return plan_err!("option '{key}' takes a list of name=location");
                    };
                    let (name, path) = (name.trim().to_owned(), path.trim().to_owned());
                    self.add_base(BasePath::new(0, path, Some(name), false));
                }
            }
            _ if let Some(key) = key.strip_prefix(CUSTOM_PREFIX) => {
                check_custom(key, value)?;
                self.config.insert(key.to_owned(), value.to_owned());
            }
            // What is left is a transaction property, or a part of the layout.
            _ => {
                if let Some(key) = key.strip_prefix(PROPERTY_PREFIX) {
                    let properties = self.properties.get_or_insert_default();
                    properties.insert(key.to_owned(), value.to_owned());
                }
            }
        }
        Ok(())
    }

    /// Id 0 asks for the next free one.
    fn add_base(&mut self, base: BasePath) {
        let highest = self.initial_bases.iter().map(|base| base.id).max();
        self.initial_bases.push(Base {
            id: match base.id {
                0 => highest.unwrap_or(0).saturating_add(1),
                id => id,
            },
            name: base.name,
            path: base.path,
            is_dataset_root: base.is_dataset_root,
        });
    }

    fn set_auto_cleanup(&mut self, cleanup: &AutoCleanupParams) -> Result<()> {
        let Ok(age) = cleanup.older_than.to_std() else {
            return plan_err!("auto_cleanup cannot have a negative age");
        };
        let age = humantime::format_duration(age).to_string();
        self.config.extend([
            (
                "lance.auto_cleanup.interval".into(),
                cleanup.interval.to_string(),
            ),
            ("lance.auto_cleanup.older_than".into(), age),
        ]);
        Ok(())
    }
}

/// Lance subtracts it from the time of a commit, and panics if that is out of range.
pub(super) fn age(key: &str, value: &str) -> Result<chrono::TimeDelta> {
    let age = parsed::<humantime::Duration>(key, value, "a duration such as '14d'")?;
    let age = chrono::TimeDelta::from_std(Duration::from(age)).ok();
    age.filter(|age| chrono::Utc::now().checked_sub_signed(*age).is_some())
        .ok_or_else(|| plan_datafusion_err!("option '{key}' is too large"))
}

pub(crate) fn positive(key: &str, value: &str) -> Result<usize> {
    parsed::<std::num::NonZeroUsize>(key, value, "a whole number above 0").map(usize::from)
}

pub(crate) fn parsed<T: FromStr>(key: &str, value: &str, expected: &str) -> Result<T> {
    let parsed = value.trim().parse();
    parsed.map_err(|_| plan_datafusion_err!("option '{key}' takes {expected}, not '{value}'"))
}
