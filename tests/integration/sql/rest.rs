//! ATTACH of a REST namespace, against Lance's own server on loopback.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::prelude::SessionContext;
use datafusion_lance::has_credentials;
use lance::Result;
use lance_namespace::models::*;
use lance_namespace::{LanceNamespace, NamespaceError};
use lance_namespace_impls::{
    DirectoryNamespace, DirectoryNamespaceBuilder, RestAdapter, RestAdapterConfig,
    RestAdapterHandle,
};

use super::{Database, error, rows};

const TOKEN: &str = "hunter2";

/// A folder's namespace that wants the token, and lists two names a page.
#[derive(Debug)]
struct Backend {
    inner: DirectoryNamespace,
    can_rename: bool,
}

fn authorize(identity: &Option<Box<Identity>>) -> Result<()> {
    match identity.as_ref().and_then(|it| it.auth_token.as_deref()) {
        Some(TOKEN) => Ok(()),
        other => {
            let message = format!("the token {other:?} is not known");
            Err(NamespaceError::Unauthenticated { message }.into())
        }
    }
}

macro_rules! backend {
    ($($method:ident($request:ty) -> $response:ty $(, $limit:ident)?;)*) => {
        #[async_trait]
        impl LanceNamespace for Backend {
            fn namespace_id(&self) -> String {
                self.inner.namespace_id()
            }

            $(async fn $method(&self, request: $request) -> Result<$response> {
                authorize(&request.identity)?;
                $(let mut request = request;
                request.$limit = Some(2);)?
                self.inner.$method(request).await
            })*

            async fn rename_table(&self, request: RenameTableRequest) -> Result<RenameTableResponse> {
                self.rename(request).await
            }
        }
    };
}

backend! {
    list_namespaces(ListNamespacesRequest) -> ListNamespacesResponse, limit;
    list_tables(ListTablesRequest) -> ListTablesResponse, limit;
    namespace_exists(NamespaceExistsRequest) -> ();
    create_namespace(CreateNamespaceRequest) -> CreateNamespaceResponse;
    drop_namespace(DropNamespaceRequest) -> DropNamespaceResponse;
    describe_table(DescribeTableRequest) -> DescribeTableResponse;
    declare_table(DeclareTableRequest) -> DeclareTableResponse;
    drop_table(DropTableRequest) -> DropTableResponse;
    list_table_versions(ListTableVersionsRequest) -> ListTableVersionsResponse;
    describe_table_version(DescribeTableVersionRequest) -> DescribeTableVersionResponse;
}

impl Backend {
    async fn rename(&self, request: RenameTableRequest) -> Result<RenameTableResponse> {
        if !self.can_rename {
            return self.inner.rename_table(request).await;
        }
        let mut id = request.id.clone().unwrap();
        id.pop();
        let mut id = request.new_namespace_id.unwrap_or(id);
        id.push(request.new_table_name);
        let old = DeregisterTableRequest {
            id: request.id,
            ..Default::default()
        };
        let location = self.inner.deregister_table(old).await?.location.unwrap();
        let new = RegisterTableRequest {
            id: Some(id),
            location: location.rsplit('/').next().unwrap().to_owned(),
            ..Default::default()
        };
        self.inner.register_table(new).await?;
        Ok(RenameTableResponse::default())
    }
}

struct Server {
    /// A session on the server's folder.
    db: Database,
    handle: RestAdapterHandle,
}

impl Server {
    async fn start(manages_versions: bool) -> Self {
        let db = Database::new().await;
        let inner = DirectoryNamespaceBuilder::new(db.folder.path().to_str().unwrap())
            .storage_options(HashMap::from([("vended".to_owned(), "value".to_owned())]))
            .vend_input_storage_options(true)
            .table_version_tracking_enabled(manages_versions);
        let backend = Backend {
            inner: inner.build().await.unwrap(),
            can_rename: !manages_versions,
        };
        let config = RestAdapterConfig {
            host: "127.0.0.1".to_owned(),
            port: 0,
        };
        let handle = RestAdapter::new(Arc::new(backend), config).start().await;
        let handle = handle.unwrap();
        Self { db, handle }
    }

    fn attach(&self, namespace: &str, options: &str) -> String {
        let endpoint = format!("http://127.0.0.1:{}", self.handle.port());
        format!("ATTACH '{namespace}' AS ns (TYPE LANCE, ENDPOINT '{endpoint}', {options})")
    }

    async fn client(&self, namespace: &str) -> SessionContext {
        let context = SessionContext::new();
        rows(
            &context,
            &self.attach(namespace, &format!("TOKEN '{TOKEN}'")),
        )
        .await;
        context
    }
}

async fn assert_refused(context: &SessionContext, sql: &str, reason: &str) {
    let error = error(context, sql).await;
    assert!(error.contains(reason), "{sql}: {error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_keeps_schemas_and_tables() {
    let server = Server::start(false).await;
    let client = server.client("").await;
    for name in ["a", "b", "c"] {
        rows(&client, &format!("CREATE SCHEMA ns.{name}")).await;
        rows(&client, &format!("CREATE TABLE ns.{name}{name} (n INT)")).await;
        rows(&client, &format!("CREATE TABLE ns.z{name} (n INT)")).await;
    }
    server.db.rows("CREATE TABLE c.t AS SELECT 1 AS n").await;
    assert_eq!(rows(&client, "SHOW TABLES FROM ns").await.len(), 7);

    rows(&client, "INSERT INTO ns.c.t VALUES (2), (3)").await;
    rows(&client, "DELETE FROM ns.c.t WHERE n = 2").await;
    rows(&client, "ALTER TABLE ns.c.t RENAME TO b.u").await;
    rows(
        &client,
        "CREATE OR REPLACE TABLE ns.b.u AS SELECT sum(n) FROM ns.b.u",
    )
    .await;
    assert_eq!(server.db.rows("SELECT * FROM b.u").await, ["4"]);
    let inside = server.client("b").await;
    assert_eq!(rows(&inside, "SELECT * FROM ns.u").await, ["4"]);

    // The name of a table that could not be written stays free.
    let failing = "CREATE TABLE ns.a.t AS SELECT 1 / value FROM range(2)";
    assert_refused(&client, failing, "Divide by zero").await;
    assert!(rows(&client, "SHOW TABLES FROM ns.a").await.is_empty());
    rows(&client, "CREATE TABLE ns.a.t AS SELECT 5").await;

    for (sql, reason) in [
        ("CREATE SCHEMA ns.a", "already exists"),
        ("CREATE TABLE ns.a.t (n INT)", "already exists"),
        (r#"CREATE TABLE ns."a$x" (n INT)"#, "cannot have a $"),
        (r#"SELECT * FROM ns."a$t""#, "not found"),
        ("DROP SCHEMA ns.a", "is not empty"),
        (
            "CREATE PERSISTENT VIEW ns.v AS SELECT 1",
            "cannot store a view",
        ),
    ] {
        assert_refused(&client, sql, reason).await;
    }
    rows(&client, "CREATE TABLE ns.copy SHALLOW CLONE ns.a.t").await;
    assert_refused(&client, "DROP TABLE ns.a.t", "shallow clone").await;
    rows(&client, "DROP TABLE ns.copy").await;
    rows(&client, "DROP SCHEMA ns.a CASCADE").await;
    rows(&client, "DROP TABLE ns.aa").await;
    assert_eq!(server.db.rows("SHOW TABLES FROM datafusion").await.len(), 6);
    rows(&client, "DETACH ns").await;
    let missing = server.attach("nowhere", &format!("TOKEN '{TOKEN}'"));
    assert_refused(&client, &missing, "Namespace not found").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_whose_versions_the_server_manages_is_read_only() {
    let server = Server::start(true).await;
    server.db.rows("CREATE TABLE t AS SELECT 1 AS n").await;
    let client = server.client("").await;
    rows(&client, "CREATE VIEW total AS SELECT sum(n) FROM ns.t").await;
    server.db.rows("INSERT INTO t VALUES (2)").await;
    assert_eq!(rows(&client, "SELECT * FROM total").await, ["3"]);
    assert_eq!(
        rows(&client, "SELECT * FROM ns.t VERSION AS OF 1").await,
        ["1"]
    );

    for sql in [
        "INSERT INTO ns.t VALUES (3)",
        "INSERT OVERWRITE ns.t VALUES (3)",
        "UPDATE ns.t SET n = 0",
        "DELETE FROM ns.t",
        "TRUNCATE ns.t",
        "MERGE INTO ns.t a USING ns.t b ON a.n = b.n WHEN MATCHED THEN DELETE",
        "ALTER TABLE ns.t ADD COLUMN m INT",
        "OPTIMIZE ns.t",
        "VACUUM ns.t WITH (retain_n_versions = 1)",
        "CREATE OR REPLACE TABLE ns.t (n INT)",
        "CREATE TABLE ns.u (n INT)",
        "ALTER TABLE ns.t CREATE BRANCH b",
        "CREATE TABLE ns.u SHALLOW CLONE ns.t",
    ] {
        assert_refused(&client, sql, "its server manages its versions").await;
    }
    assert_refused(&client, "ALTER TABLE ns.t RENAME TO u", "rename").await;
    let versions = "SELECT version FROM lance_versions('t')";
    assert_eq!(server.db.rows(versions).await, ["1", "2"]);
    assert!(!std::fs::exists(server.db.uri("u")).unwrap());
}

#[tokio::test(flavor = "multi_thread")]
async fn the_token_shows_nowhere() {
    let server = Server::start(false).await;
    let context = SessionContext::new();
    let wrong = server.attach("", "TOKEN 'hunter3'");
    assert_refused(&context, &wrong, "Unauthenticated").await;
    for options in [
        "TOKEN 'hunter3'",
        "TOKEN hunter3",
        "token = \"hunter3\"",
        "API_KEY = 'hunter3'",
        "TOKEN 'x' 'hunter3'",
        "TOKEN 'x', hunter3 'y'",
        "TOKEN 'hunter3', TOKEN 'hunter3'",
        "TOKEN 'hunter3\n'",
        "TOKEN 'x') 'hunter3' (",
    ] {
        let attach = server.attach("", options);
        assert!(has_credentials(&attach), "{attach}");
        for sql in [format!("EXPLAIN {attach}"), attach] {
            let error = error(&context, &sql).await;
            assert!(!error.contains("hunter"), "{sql}: {error}");
        }
    }

    let client = server.client("").await;
    rows(&client, "CREATE TABLE ns.t AS SELECT 1 AS n").await;
    let mut shown = vec![format!("{:?}", client.state())];
    for sql in [
        "EXPLAIN VERBOSE INSERT INTO ns.t SELECT * FROM ns.t",
        "EXPLAIN ANALYZE SELECT * FROM ns.t",
        "SHOW TABLES",
        "SHOW ALL",
    ] {
        shown.extend(rows(&client, sql).await);
    }
    assert!(!shown.concat().contains(TOKEN));
}
