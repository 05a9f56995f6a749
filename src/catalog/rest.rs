//! A Lance REST namespace as a catalog. The server says where each table is, and the rows are read
//! and written there.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use datafusion::common::{exec_datafusion_err, exec_err, plan_err};
use datafusion::error::Result;
use lance::io::commit::namespace_manifest::LanceNamespaceExternalManifestStore;
use lance_io::object_store::{LanceNamespaceStorageOptionsProvider, StorageOptionsAccessor};
use lance_namespace::models::{
    CreateNamespaceRequest, DeclareTableRequest, DescribeTableRequest, DropNamespaceRequest,
    DropTableRequest, ListNamespacesRequest, ListTablesRequest, NamespaceExistsRequest,
    RenameTableRequest,
};
use lance_namespace::{ErrorCode, LanceNamespace};
use lance_table::io::commit::external_manifest::ExternalManifestCommitHandler;

use super::client::{Client, Server, error_code};
use super::folder::{Folder, check_name};
use super::opened::OpenTables;
use super::stored::{Catalog, Pending, TableId, TablePlace};
use crate::LanceTableProvider;
use crate::error::{At, Error};
use crate::maintenance::drop::{check_unused, release_source};
use crate::maintenance::rename::check_movable;
use crate::table::stores::Location;

const PAGE_SIZE: i32 = 1000;
const MANAGED: &str = "its server manages its versions";

#[derive(Debug)]
pub(super) struct RestCatalog {
    client: Arc<Client>,
    /// The namespace that is the catalog's root.
    root: Vec<String>,
    delimiter: String,
    tables: OpenTables,
}

/// What the server says of a table.
struct Description {
    uri: String,
    /// Storage options, usually credentials that expire.
    vended: HashMap<String, String>,
    is_managed: bool,
}

impl RestCatalog {
    pub(super) async fn connect(server: Server, root: &str, tables: OpenTables) -> Result<Self> {
        let client = Arc::new(Client::new(&server)?);
        if root.contains("://") || root.starts_with(['/', '.']) {
            return plan_err!(
                "with ENDPOINT, ATTACH takes the name of a namespace on the server, or '' for its root"
            );
        }
        let parts = root
            .split(&server.delimiter)
            .filter(|part| !part.is_empty());
        let catalog = Self {
            client,
            root: parts.map(str::to_owned).collect(),
            delimiter: server.delimiter,
            tables,
        };
        catalog.check_exists(None).await?;
        Ok(catalog)
    }

    fn namespace(&self, schema: Option<&str>) -> Vec<String> {
        let parts = self.root.iter().cloned();
        parts.chain(schema.map(str::to_owned)).collect()
    }

    fn table(&self, id: TableId<'_>) -> Vec<String> {
        let mut parts = self.namespace(id.schema);
        parts.push(id.name.to_owned());
        parts
    }

    /// Whether the server would take `name` for one part of an id.
    fn is_one_part(&self, name: &str) -> bool {
        !name.trim_matches('.').is_empty() && !name.contains('/') && !name.contains(&self.delimiter)
    }

    fn check_new_name(&self, name: &str, kind: &str) -> Result<()> {
        check_name(name, kind)?;
        if !self.is_one_part(name) {
            return plan_err!("the name of a {kind} cannot have a {}", self.delimiter);
        }
        Ok(())
    }

    /// `None` if the server answered with one of the `expected` errors.
    fn unless<T>(&self, answer: lance::Result<T>, expected: &[ErrorCode]) -> Result<Option<T>> {
        match answer {
            Err(error) if error_code(&error).is_some_and(|code| expected.contains(&code)) => {
                Ok(None)
            }
            other => other.map(Some).at(self.client.endpoint()),
        }
    }

    async fn check_exists(&self, schema: Option<&str>) -> Result<()> {
        let (client, id) = (&self.client, self.namespace(schema));
        if id.is_empty() {
            return Ok(());
        }
        let request = NamespaceExistsRequest {
            id: Some(id),
            ..Default::default()
        };
        let answer = client.call(client.inner.namespace_exists(request)).await;
        answer.at(client.endpoint())
    }

    /// Follows a list through its pages. `page` gives some names and the token of the next.
    async fn all_pages<'a>(
        &self,
        page: impl Fn(Option<String>) -> Pending<'a, (Vec<String>, Option<String>)> + Send,
    ) -> Result<Vec<String>> {
        let (mut names, mut tokens, mut token) = (Vec::new(), HashSet::new(), None);
        loop {
            let request = page(token);
            let (found, next) = request.await?;
            names.extend(found.into_iter().filter(|name| self.is_one_part(name)));
            token = next.filter(|next| !next.is_empty());
            match &token {
                None => return Ok(names),
                Some(next) if tokens.insert(next.clone()) => {}
                Some(_) => return exec_err!("{:?} repeats a page of a list", self.client),
            }
        }
    }

    async fn namespaces(&self, schema: Option<&str>) -> Result<Vec<String>> {
        let client = &self.client;
        self.all_pages(|page_token| {
            let request = ListNamespacesRequest {
                id: Some(self.namespace(schema)),
                page_token,
                limit: Some(PAGE_SIZE),
                ..Default::default()
            };
            Box::pin(async move {
                let answer = client.call(client.inner.list_namespaces(request)).await;
                let page = self.unless(answer, &[ErrorCode::Unsupported])?;
                let page = page.unwrap_or_default();
                Ok((page.namespaces, page.page_token))
            })
        })
        .await
    }

    fn description(
        &self,
        location: Option<String>,
        vended: Option<HashMap<String, String>>,
        is_managed: Option<bool>,
    ) -> Result<Description> {
        let missing = || exec_datafusion_err!("{:?} gives a table no location", self.client);
        Ok(Description {
            uri: location.filter(|uri| !uri.is_empty()).ok_or_else(missing)?,
            vended: vended.unwrap_or_default(),
            is_managed: is_managed == Some(true),
        })
    }

    async fn describe(&self, id: TableId<'_>) -> Result<Option<Description>> {
        if !self.is_one_part(id.name) {
            return Ok(None);
        }
        let request = DescribeTableRequest {
            id: Some(self.table(id)),
            vend_credentials: Some(true),
            ..Default::default()
        };
        let answer = self.client.describe_table(request).await;
        let absent = [ErrorCode::TableNotFound, ErrorCode::NamespaceNotFound];
        let found = self.unless(answer, &absent)?;
        let found =
            found.map(|t| self.description(t.location, t.storage_options, t.managed_versioning));
        found.transpose()
    }

    /// Takes the name for a new table. `None` if it is taken.
    async fn declare(&self, id: TableId<'_>) -> Result<Option<Description>> {
        self.check_new_name(id.name, "table")?;
        self.check_exists(id.schema).await?;
        let request = DeclareTableRequest {
            id: Some(self.table(id)),
            vend_credentials: Some(true),
            ..Default::default()
        };
        let client = &self.client;
        let answer = client.call(client.inner.declare_table(request)).await;
        let taken = [
            ErrorCode::TableAlreadyExists,
            ErrorCode::ConcurrentModification,
        ];
        let Some(new) = self.unless(answer, &taken)? else {
            return Ok(None);
        };
        let new = self.description(new.location, new.storage_options, new.managed_versioning)?;
        if new.is_managed {
            // Only this answer says so, and the table will not be written.
            self.delete(id).await?;
        }
        Ok(Some(new))
    }

    fn storage_options(&self, table: &Description) -> HashMap<String, String> {
        let mut options = self.tables.storage_options.clone();
        options.extend(table.vended.clone());
        options
    }

    async fn locate(&self, id: TableId<'_>, table: &Description) -> Result<Location> {
        let client: Arc<dyn LanceNamespace> = self.client.clone();
        let mut location = if table.vended.is_empty() {
            self.tables.locate(&table.uri).await?
        } else {
            let renewal =
                LanceNamespaceStorageOptionsProvider::new(Arc::clone(&client), self.table(id));
            let options = StorageOptionsAccessor::with_initial_and_provider(
                self.storage_options(table),
                Arc::new(renewal),
            );
            self.tables.locate_with(&table.uri, options).await?
        };
        if table.is_managed {
            let root = location.root.clone();
            let versions = LanceNamespaceExternalManifestStore::new(client, self.table(id), root);
            location.commit_handler = Some(Arc::new(ExternalManifestCommitHandler {
                external_manifest_store: Arc::new(versions),
            }));
        }
        Ok(location)
    }
}

impl Catalog for RestCatalog {
    fn folder(&self) -> Option<&Folder> {
        None
    }

    fn schemas(&self) -> Pending<'_, Vec<String>> {
        Box::pin(self.namespaces(None))
    }

    fn create_schema<'a>(&'a self, name: &'a str) -> Pending<'a, bool> {
        Box::pin(async move {
            self.check_new_name(name, "schema")?;
            let request = CreateNamespaceRequest {
                id: Some(self.namespace(Some(name))),
                ..Default::default()
            };
            let client = &self.client;
            let answer = client.call(client.inner.create_namespace(request)).await;
            let created = self.unless(answer, &[ErrorCode::NamespaceAlreadyExists])?;
            Ok(created.is_some())
        })
    }

    fn drop_schema<'a>(&'a self, name: &'a str) -> Pending<'a, ()> {
        Box::pin(async move {
            let request = DropNamespaceRequest {
                id: Some(self.namespace(Some(name))),
                ..Default::default()
            };
            let client = &self.client;
            let answer = client.call(client.inner.drop_namespace(request)).await;
            (self.unless(answer, &[ErrorCode::NamespaceNotFound])).map(drop)
        })
    }

    fn has_nested_schemas<'a>(&'a self, name: &'a str) -> Pending<'a, bool> {
        Box::pin(async move { Ok(!self.namespaces(Some(name)).await?.is_empty()) })
    }

    fn tables<'a>(
        &'a self,
        schema: Option<&'a str>,
        with_declared: bool,
    ) -> Pending<'a, Vec<String>> {
        let client = &self.client;
        Box::pin(self.all_pages(move |page_token| {
            let request = ListTablesRequest {
                id: Some(self.namespace(schema)),
                page_token,
                limit: Some(PAGE_SIZE),
                include_declared: Some(with_declared),
                ..Default::default()
            };
            Box::pin(async move {
                let answer = client.call(client.inner.list_tables(request)).await;
                let page = answer.at(client.endpoint())?;
                Ok((page.tables, page.page_token))
            })
        }))
    }

    fn open<'a>(&'a self, id: TableId<'a>) -> Pending<'a, Option<LanceTableProvider>> {
        Box::pin(async move {
            let Some(found) = self.describe(id).await? else {
                return Ok(None);
            };
            let locate = Box::pin(self.locate(id, &found));
            let opened = self.tables.get_from(&found.uri, locate).await?;
            if let Some(opened) = opened.as_ref().filter(|_| found.is_managed) {
                opened.table().forbid_writes(MANAGED);
            }
            Ok(opened)
        })
    }

    fn contains<'a>(&'a self, id: TableId<'a>) -> Pending<'a, bool> {
        Box::pin(async move {
            match self.describe(id).await? {
                Some(found) if found.is_managed => Ok(true),
                Some(found) => self.locate(id, &found).await?.has_manifest().await,
                None => Ok(false),
            }
        })
    }

    fn place<'a>(&'a self, id: TableId<'a>) -> Pending<'a, TablePlace> {
        Box::pin(async move {
            let mut found = self.describe(id).await?;
            if found.is_none() {
                found = self.declare(id).await?;
            }
            if found.is_none() {
                found = self.describe(id).await?;
            }
            let Some(found) = found else {
                let reason = "the server has the name in use for something else";
                return Err(Error::conflict(&id.to_string(), reason));
            };
            if found.is_managed {
                return plan_err!("table '{id}' cannot be written: {MANAGED}");
            }
            Ok(TablePlace {
                storage_options: self.storage_options(&found),
                uri: found.uri,
                unlisted: None,
            })
        })
    }

    // A table that was declared exists as soon as it has a version.
    fn publish<'a>(&'a self, _: TableId<'a>, _: &'a TablePlace) -> Pending<'a, ()> {
        Box::pin(std::future::ready(Ok(())))
    }

    fn delete<'a>(&'a self, id: TableId<'a>) -> Pending<'a, ()> {
        Box::pin(async move {
            let Some(found) = self.describe(id).await? else {
                return Ok(());
            };
            let location = self.locate(id, &found).await?;
            check_unused(&location).await?;
            let dataset = location.open().await.ok().flatten();
            let request = DropTableRequest {
                id: Some(self.table(id)),
                ..Default::default()
            };
            let client = &self.client;
            let answer = client.call(client.inner.drop_table(request)).await;
            self.tables.forget(&found.uri);
            answer.at(client.endpoint())?;
            if let Some(dataset) = dataset {
                release_source(&dataset, &location).await;
            }
            Ok(())
        })
    }

    fn rename<'a>(&'a self, from: TableId<'a>, to: TableId<'a>) -> Pending<'a, ()> {
        Box::pin(async move {
            self.check_new_name(to.name, "table")?;
            let Some(table) = self.open(from).await? else {
                return plan_err!("table '{from}' not found");
            };
            // The server is free to move the files.
            Box::pin(check_movable(table.table().opened())).await?;
            let request = RenameTableRequest {
                id: Some(self.table(from)),
                new_table_name: to.name.to_owned(),
                new_namespace_id: (from.schema != to.schema).then(|| self.namespace(to.schema)),
                ..Default::default()
            };
            let client = &self.client;
            let answer = client.call(client.inner.rename_table(request)).await;
            // Its credentials are renewed by its name.
            self.tables.forget(table.table().uri());
            match self.unless(answer, &[ErrorCode::Unsupported])? {
                Some(_) => Ok(()),
                None => plan_err!("the server at {client:?} cannot rename tables"),
            }
        })
    }
}
