//! A folder or bucket prefix as a catalog, laid out as Lance's directory namespace is.
//!
//! The root's tables are the folders `NAME.lance`, and need no manifest. Schemas and their tables
//! are entries of the [`Manifest`]. Such a table has a folder with a random name, which never changes.

use std::fmt;

use datafusion::common::{exec_err, plan_err};
use datafusion::error::Result;
use futures::{StreamExt, TryStreamExt, stream};

use super::folder::{CONCURRENT_LISTINGS, Folder, SUFFIX, check_name, is_table_name};
use super::manifest::{DELIMITER, Entries, Entry, Manifest, SCHEMA, TABLE};
use super::stored::{Catalog, Pending, TableId, TablePlace};
use crate::LanceTableProvider;
use crate::error::Error;
use crate::maintenance::drop::{check_unused, drop_table};
use crate::maintenance::rename::move_table;
use crate::table::stores::Location;

/// How much of a table's id goes into the name of its folder.
const MAX_ID_CHARS: usize = 100;

pub(super) struct Directory {
    folder: Folder,
    manifest: Manifest,
}

impl fmt::Debug for Directory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.folder.fmt(f)
    }
}

fn object_id(schema: &str, name: &str) -> String {
    format!("{schema}{DELIMITER}{name}")
}

/// The entries directly inside `schema`, by name.
fn children<'a>(
    entries: &'a Entries,
    schema: &'a str,
) -> impl Iterator<Item = (&'a str, &'a Entry)> {
    entries.iter().filter_map(move |(id, entry)| {
        let name = id.strip_prefix(schema)?.strip_prefix(DELIMITER)?;
        (!name.contains(DELIMITER)).then_some((name, entry))
    })
}

fn table_location(entries: &Entries, schema: &str, name: &str) -> Option<String> {
    let entry = entries.get(&object_id(schema, name))?;
    (entry.location.clone()).filter(|_| entry.kind == TABLE && !name.contains(DELIMITER))
}

fn check_new_table(entries: &Entries, schema: &str, name: &str) -> Result<()> {
    check_name(name, "table")?;
    if name.contains(DELIMITER) {
        return plan_err!("the name of a table in a schema cannot have a {DELIMITER}");
    }
    match entries.get(schema) {
        Some(entry) if entry.kind == SCHEMA => Ok(()),
        _ => plan_err!("schema '{schema}' does not exist"),
    }
}

/// As Lance names it, but in ASCII: Lance's `drop_table` would miss a folder with other letters.
fn new_folder_name(id: &str) -> String {
    let plain = |c: char| match c.is_ascii_alphanumeric() || c == DELIMITER {
        true => c,
        false => '_',
    };
    let id: String = id.chars().take(MAX_ID_CHARS).map(plain).collect();
    format!("{:08x}_{id}", rand::random::<u32>())
}

impl Directory {
    pub(super) fn new(folder: Folder) -> Self {
        let manifest = Manifest::default();
        Self { folder, manifest }
    }

    async fn locate(&self, relative: &str) -> Result<Location> {
        let uri = self.folder.uri_of(relative)?;
        self.folder.tables().locate(&uri).await
    }

    async fn find(&self, schema: &str, name: &str) -> Result<Option<String>> {
        let read = self.manifest.read(&self.folder).await?;
        Ok(table_location(&read.entries, schema, name))
    }

    async fn list(&self, schema: &str, with_declared: bool) -> Result<Vec<String>> {
        let read = self.manifest.read(&self.folder).await?;
        let mut checks = Vec::new();
        for (name, entry) in children(&read.entries, schema) {
            if let Some(location) = entry.location.as_ref().filter(|_| entry.kind == TABLE) {
                checks.push(self.if_listed(name, location, with_declared));
            }
        }
        let found = stream::iter(checks).buffered(CONCURRENT_LISTINGS);
        let found: Vec<_> = found.try_collect().await?;
        Ok(found.into_iter().flatten().collect())
    }

    async fn if_listed(&self, name: &str, location: &str, always: bool) -> Result<Option<String>> {
        let is_listed = always || self.locate(location).await?.has_manifest().await?;
        Ok(is_listed.then(|| name.to_owned()))
    }

    /// Lists a dataset of the folder as a table, and says whether the name was free.
    async fn add(&self, schema: &str, name: &str, entry: &Entry) -> Result<bool> {
        let id = object_id(schema, name);
        let add = |entries: &mut Entries| {
            check_new_table(entries, schema, name)?;
            let listed = entries.entry(id.clone()).or_insert_with(|| entry.clone());
            Ok(listed.location == entry.location)
        };
        self.manifest.change(&self.folder, add).await
    }

    /// The name goes first, so that a table which is created in its stead gets another folder.
    async fn delete_listed(&self, schema: &str, name: &str) -> Result<()> {
        let Some(relative) = self.find(schema, name).await? else {
            return Ok(());
        };
        let location = self.locate(&relative).await?;
        check_unused(&location).await?;
        let remove = |entries: &mut Entries| {
            let is_same = table_location(entries, schema, name).as_ref() == Some(&relative);
            if !is_same {
                let reason = "the table was dropped or renamed by another statement";
                return Err(Error::conflict(&location.uri, reason));
            }
            entries.remove(&object_id(schema, name));
            // Other tools can list one dataset under several names.
            Ok((entries.values()).any(|entry| entry.location.as_ref() == Some(&relative)))
        };
        if self.manifest.change(&self.folder, remove).await? {
            return Ok(());
        }
        let Err(refusal) = drop_table(&location).await else {
            return self.folder.clear_dropped().await;
        };
        if location.has_manifest().await.unwrap_or(false) {
            let entry = Entry::new(TABLE, Some(relative));
            if !self.add(schema, name, &entry).await.unwrap_or(false) {
                return exec_err!("{refusal}; the table has lost its name, and is at {location:?}");
            }
        }
        Err(refusal)
    }

    /// LanceDB's namespace client lists the root's tables in the manifest too, and cannot use a name
    /// again that is still there. Nothing reads a table through such an entry, so a failure is minor.
    async fn follow_root_table(&self, old: &str, new: Option<&str>) {
        let folder_of = |name: &str| Some(format!("{name}{SUFFIX}"));
        let follow = |entries: &mut Entries| {
            let is_listed = !old.contains(DELIMITER)
                && (entries.get(old)).is_some_and(|entry| entry.location == folder_of(old));
            if is_listed
                && let Some(mut entry) = entries.remove(old)
                && let Some(new) = new.filter(|new| !new.contains(DELIMITER))
            {
                entry.location = folder_of(new);
                entries.entry(new.to_owned()).or_insert(entry);
            }
            Ok(())
        };
        if let Err(error) = self.manifest.change(&self.folder, follow).await {
            log::warn!("the manifest of {self:?} may still list the table '{old}': {error}");
        }
    }

    async fn rename_listed(&self, from: (&str, &str), to: (&str, &str)) -> Result<()> {
        let (old, new) = (object_id(from.0, from.1), object_id(to.0, to.1));
        let rename = |entries: &mut Entries| {
            check_new_table(entries, to.0, to.1)?;
            let found = table_location(entries, from.0, from.1).and_then(|_| entries.remove(&old));
            let Some(entry) = found else {
                return plan_err!("table '{}.{}' not found", from.0, from.1);
            };
            match entries.insert(new.clone(), entry) {
                Some(_) => plan_err!("table '{}.{}' already exists", to.0, to.1),
                None => Ok(()),
            }
        };
        self.manifest.change(&self.folder, rename).await
    }
}

impl Catalog for Directory {
    fn folder(&self) -> Option<&Folder> {
        Some(&self.folder)
    }

    fn schemas(&self) -> Pending<'_, Vec<String>> {
        Box::pin(async move {
            let read = self.manifest.read(&self.folder).await?;
            let mut names = Vec::new();
            for (id, entry) in &read.entries {
                if entry.kind == SCHEMA && !id.contains(DELIMITER) && is_table_name(id) {
                    names.push(id.clone());
                }
            }
            Ok(names)
        })
    }

    fn create_schema<'a>(&'a self, name: &'a str) -> Pending<'a, bool> {
        Box::pin(async move {
            check_name(name, "schema")?;
            // Lance's `list_tables` puts the name between quotes as it is.
            if name.contains([DELIMITER, '\'']) {
                return plan_err!("the name of a schema cannot have a {DELIMITER} or a '");
            }
            let create = |entries: &mut Entries| match entries.get(name) {
                Some(entry) if entry.kind == SCHEMA => Ok(false),
                Some(_) => plan_err!("'{name}' is the name of a table in the folder's manifest"),
                None => {
                    entries.insert(name.to_owned(), Entry::new(SCHEMA, None));
                    Ok(true)
                }
            };
            self.manifest.change(&self.folder, create).await
        })
    }

    fn drop_schema<'a>(&'a self, name: &'a str) -> Pending<'a, ()> {
        Box::pin(async move {
            let remove = |entries: &mut Entries| {
                if let Some((child, _)) = children(entries, name).next() {
                    return plan_err!("schema '{name}' is not empty: it holds '{child}'");
                }
                entries.retain(|id, entry| id != name || entry.kind != SCHEMA);
                Ok(())
            };
            self.manifest.change(&self.folder, remove).await
        })
    }

    fn has_nested_schemas<'a>(&'a self, name: &'a str) -> Pending<'a, bool> {
        Box::pin(async move {
            let read = self.manifest.read(&self.folder).await?;
            Ok(children(&read.entries, name).any(|(_, entry)| entry.kind == SCHEMA))
        })
    }

    fn tables<'a>(
        &'a self,
        schema: Option<&'a str>,
        with_declared: bool,
    ) -> Pending<'a, Vec<String>> {
        match schema {
            None => Box::pin(self.folder.list()),
            Some(schema) => Box::pin(self.list(schema, with_declared)),
        }
    }

    fn open<'a>(&'a self, id: TableId<'a>) -> Pending<'a, Option<LanceTableProvider>> {
        Box::pin(async move {
            let Some(schema) = id.schema else {
                return self.folder.open(id.name).await;
            };
            match self.find(schema, id.name).await? {
                Some(found) => self.folder.tables().get(&self.folder.uri_of(&found)?).await,
                None => Ok(None),
            }
        })
    }

    fn contains<'a>(&'a self, id: TableId<'a>) -> Pending<'a, bool> {
        Box::pin(async move {
            let Some(schema) = id.schema else {
                return self.folder.contains(id.name).await;
            };
            match self.find(schema, id.name).await? {
                Some(found) => self.locate(&found).await?.has_manifest().await,
                None => Ok(false),
            }
        })
    }

    fn place<'a>(&'a self, id: TableId<'a>) -> Pending<'a, TablePlace> {
        Box::pin(async move {
            let (uri, unlisted) = match id.schema {
                None => (self.folder.table_uri(id.name)?, None),
                Some(schema) => {
                    let read = self.manifest.read(&self.folder).await?;
                    check_new_table(&read.entries, schema, id.name)?;
                    match table_location(&read.entries, schema, id.name) {
                        Some(listed) => (self.folder.uri_of(&listed)?, None),
                        None => {
                            let new = new_folder_name(&object_id(schema, id.name));
                            (self.folder.uri_of(&new)?, Some(new))
                        }
                    }
                }
            };
            Ok(TablePlace {
                uri,
                storage_options: self.folder.tables().storage_options.clone(),
                unlisted,
            })
        })
    }

    fn publish<'a>(&'a self, id: TableId<'a>, place: &'a TablePlace) -> Pending<'a, ()> {
        Box::pin(async move {
            let (Some(schema), Some(relative)) = (id.schema, &place.unlisted) else {
                return Ok(());
            };
            let entry = Entry::new(TABLE, Some(relative.clone()));
            let error = match self.add(schema, id.name, &entry).await {
                Ok(true) => return Ok(()),
                Ok(false) => {
                    let reason = "another writer created the table: it already exists";
                    Error::conflict(&id.to_string(), reason)
                }
                Err(error) => error,
            };
            let may_be_listed = matches!(Error::find(&error), Some(Error::OutcomeUnknown { .. }));
            if !may_be_listed
                && let Ok(location) = self.locate(relative).await
                && let Err(left) = drop_table(&location).await
            {
                log::warn!("a dataset without a name is left: {left}");
            }
            Err(error)
        })
    }

    fn delete<'a>(&'a self, id: TableId<'a>) -> Pending<'a, ()> {
        Box::pin(async move {
            if let Some(schema) = id.schema {
                return self.delete_listed(schema, id.name).await;
            }
            self.folder.delete(id.name).await?;
            self.follow_root_table(id.name, None).await;
            Ok(())
        })
    }

    fn rename<'a>(&'a self, from: TableId<'a>, to: TableId<'a>) -> Pending<'a, ()> {
        Box::pin(async move {
            match (from.schema, to.schema) {
                (Some(old), Some(new)) => {
                    self.rename_listed((old, from.name), (new, to.name)).await
                }
                (None, None) => {
                    let tables = self.folder.tables();
                    let old = tables.locate(&self.folder.table_uri(from.name)?).await?;
                    let new = tables.locate(&self.folder.table_uri(to.name)?).await?;
                    Box::pin(move_table(&old, &new)).await?;
                    self.follow_root_table(from.name, Some(to.name)).await;
                    Ok(())
                }
                _ => plan_err!(
                    "a table cannot move between a folder's root and one of its schemas: its files and the manifest cannot change in one step. Copy it with CREATE TABLE .. AS"
                ),
            }
        })
    }
}
