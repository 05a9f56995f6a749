//! Table properties: the keys of a dataset's config, under the names that SQL gives them.
//!
//! A property is one of the stored table options, or else a custom key that is stored as it is.

use std::collections::{BTreeMap, HashMap};

use datafusion::common::{Result, plan_err};

use super::write::{STORED, STORED_PREFIX, TableOptions, age, parsed, positive};

/// The property that holds a table's comment, and the metadata key that holds a column's.
pub(crate) const COMMENT_KEY: &str = "comment";
/// Makes a custom key of what follows, even if an option has that name.
pub(super) const CUSTOM_PREFIX: &str = "properties.";
const RESERVED_PREFIXES: [&str; 2] = ["datafusion-lance:", STORED_PREFIX];
/// Each option, and its key in the config. Without an age, Lance would remove every old version, so
/// the two are stored and removed together.
const AUTO_CLEANUP: [(&str, &str); 2] = [
    ("auto_cleanup_interval", "lance.auto_cleanup.interval"),
    ("auto_cleanup_older_than", "lance.auto_cleanup.older_than"),
];

/// What a key of `TBLPROPERTIES` means.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Property {
    /// A table option, by its usual name.
    Option(String),
    /// A storage option.
    Storage(String),
    Custom(String),
}

impl Property {
    pub(crate) fn named(key: &str) -> Result<Self> {
        let lower_case = key.to_lowercase();
        let parsed = TableOptions::parse(&HashMap::from([(lower_case.clone(), String::new())]));
        let custom = match parsed.map(|options| options.write.into_keys().next()) {
            Ok(None) => return Ok(Self::Storage(lower_case)),
            Ok(Some(name)) if !name.starts_with(CUSTOM_PREFIX) => return Ok(Self::Option(name)),
            _ => key.strip_prefix(CUSTOM_PREFIX).unwrap_or(key),
        };
        check_custom_key(custom)?;
        Ok(Self::Custom(custom.to_owned()))
    }

    /// Its key in a list of table options.
    pub(crate) fn option_key(&self) -> String {
        match self {
            Self::Option(name) | Self::Storage(name) => name.clone(),
            Self::Custom(key) => format!("{CUSTOM_PREFIX}{key}"),
        }
    }

    /// Its key in the config. An error if the config does not hold it.
    pub(crate) fn config_key(&self) -> Result<String> {
        match self {
            Self::Custom(key) => Ok(key.clone()),
            Self::Option(name) if STORED.contains(&name.as_str()) => {
                Ok(format!("{STORED_PREFIX}{name}"))
            }
            Self::Option(name) => match AUTO_CLEANUP.iter().find(|pair| pair.0 == name.as_str()) {
                Some((_, key)) => Ok((*key).to_owned()),
                None if name.starts_with("transaction_properties.") => {
                    plan_err!("'{name}' belongs to one commit, so it is no property of the table")
                }
                None => plan_err!("option '{name}' can be given only when a table is created"),
            },
            Self::Storage(name) => plan_err!(
                "'{name}' is a storage option, and those are never stored; for a property of that \
                 name, write '{CUSTOM_PREFIX}{name}'"
            ),
        }
    }

    /// The config keys that go when this option is removed, besides its own.
    pub(crate) fn removed_with(&self) -> Vec<String> {
        let is_cleanup = |name: &String| AUTO_CLEANUP.iter().any(|pair| pair.0 == name.as_str());
        match self {
            Self::Option(name) if is_cleanup(name) => {
                AUTO_CLEANUP.map(|(_, key)| key.to_owned()).to_vec()
            }
            _ => Vec::new(),
        }
    }

    /// The config key of the option that this one takes the place of.
    pub(crate) fn replaces(&self) -> Option<String> {
        let other = match self {
            Self::Option(name) if name == "target_bases" => "target_base_names_or_paths",
            Self::Option(name) if name == "target_base_names_or_paths" => "target_bases",
            _ => return None,
        };
        Some(format!("{STORED_PREFIX}{other}"))
    }
}

/// Lance reads some custom keys after each commit, so their values must be ones that it takes.
pub(super) fn check_custom(key: &str, value: &str) -> Result<()> {
    match key.strip_prefix("lance.auto_cleanup.") {
        Some("interval") => parsed::<u64>(key, value, "a whole number").map(drop),
        Some("older_than") => age(key, value).map(drop),
        Some("retain_versions") => positive(key, value).map(drop),
        _ => check_custom_key(key),
    }
}

fn check_custom_key(key: &str) -> Result<()> {
    if key.is_empty() {
        return plan_err!("the key of a property cannot be empty");
    }
    let lower_case = key.to_lowercase();
    match (RESERVED_PREFIXES.iter()).find(|prefix| lower_case.starts_with(**prefix)) {
        Some(prefix) => {
            plan_err!("property '{key}' is reserved, as are all that start with '{prefix}'")
        }
        None => Ok(()),
    }
}

/// The properties in `config`, each under the key that would set it.
pub(crate) fn properties(config: &HashMap<String, String>) -> BTreeMap<String, String> {
    let has_cleanup = (AUTO_CLEANUP.iter()).all(|(_, key)| config.contains_key(*key));
    let shown = |key: &str, value: &str| {
        if let Some(name) = key.strip_prefix(STORED_PREFIX) {
            // CREATE OR REPLACE leaves the old options blank.
            return (STORED.contains(&name) && !value.is_empty()).then(|| name.to_owned());
        }
        if let Some((name, _)) = AUTO_CLEANUP
            .iter()
            .find(|pair| has_cleanup && pair.1 == key)
        {
            return Some((*name).to_owned());
        }
        Some(match Property::named(key).ok()? {
            Property::Custom(custom) if custom == key => custom,
            _ => format!("{CUSTOM_PREFIX}{key}"),
        })
    };
    let properties = config.iter();
    let properties =
        properties.filter_map(|(key, value)| Some((shown(key, value)?, value.clone())));
    properties.collect()
}
