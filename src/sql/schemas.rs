//! The statements about catalogs and schemas: `ATTACH`, `DETACH`, `CREATE SCHEMA`, `DROP SCHEMA` and
//! their listings.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use datafusion::catalog::SchemaProvider;
use datafusion::common::{SchemaReference, TableReference, plan_err};
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{
    self as logical, DdlStatement, DropCatalogSchema, LogicalPlan, TableType,
};
use datafusion::prelude::SQLOptions;
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{self, ObjectName};

use super::parse::{Attach, CatalogCommand};
use super::{expressions, rename, require_ddl, temporary, views};
use crate::catalog::{self, Server};
use crate::error::without_credentials;
use crate::options::TableOptions;

pub(super) async fn run(
    state: &SessionState,
    command: CatalogCommand,
    allowed: SQLOptions,
) -> Result<Option<RecordBatch>> {
    match command {
        CatalogCommand::Attach(statement) => {
            require_statements(allowed, "ATTACH")?;
            Box::pin(attach(state, statement)).await?;
        }
        CatalogCommand::Detach { name, if_exists } => {
            require_statements(allowed, "DETACH")?;
            let name = expressions::name(state, name);
            if !if_exists || catalog::is_attached(state, &name) {
                catalog::detach(state, &name)?;
            }
        }
        CatalogCommand::ShowSchemas => return show_schemas(state).await.map(Some),
        CatalogCommand::ShowTables(name) => {
            return Box::pin(show_tables(state, name)).await.map(Some);
        }
        CatalogCommand::Rename {
            from,
            to,
            if_exists,
        } => {
            require_ddl(allowed, "ALTER TABLE")?;
            Box::pin(rename::run(state, from, to, if_exists)).await?;
        }
        CatalogCommand::CreateView(view) => {
            require_ddl(allowed, "CREATE PERSISTENT VIEW")?;
            Box::pin(views::create(state, view)).await?;
        }
    }
    Ok(None)
}

/// For a statement that changes only the session, as `SET` does.
fn require_statements(allowed: SQLOptions, statement: &str) -> Result<()> {
    let name = String::new();
    let example = logical::Statement::Deallocate(logical::Deallocate { name });
    let verified = allowed.verify_plan(&LogicalPlan::Statement(example));
    verified.or_else(|_| plan_err!("Statement not supported: {statement}"))
}

async fn attach(state: &SessionState, statement: Attach) -> Result<()> {
    let (name, mut options) = (expressions::name(state, statement.name), statement.options);
    if !(options.text("type")).is_none_or(|kind| kind.eq_ignore_ascii_case("lance")) {
        return plan_err!("ATTACH takes only TYPE LANCE");
    }
    let server = options.text("endpoint").map(|endpoint| Server {
        endpoint,
        delimiter: options.text("delimiter").unwrap_or_else(|| "$".to_owned()),
        token: options.text("token"),
        api_key: options.text("api_key"),
    });
    // No key is quoted, because a misplaced comma makes a key of a secret.
    let options = options.into_map();
    let parsed = TableOptions::parse(&options).ok();
    let Some(parsed) = parsed.filter(|o| o.write.is_empty() && !options.contains_key("token"))
    else {
        return plan_err!(
            "ATTACH has the options TYPE, ENDPOINT and storage.<key>; with ENDPOINT, also TOKEN, API_KEY and DELIMITER"
        );
    };
    if statement.if_not_exists && catalog::is_attached(state, &name) {
        return Ok(());
    }
    let inside = TableReference::partial(name.as_str(), "");
    catalog::find_schema(state, &inside).await?;
    if state.catalog_list().catalog(&name).is_some() || state.schema_for_ref(inside).is_ok() {
        return plan_err!("'{name}' already names a catalog or a schema");
    }
    let root = catalog::open_root(state, &name, &statement.location, server, parsed.storage);
    catalog::attach(state, &root.await?).await
}

/// Learns of the stored schemas that `statement` names, which DataFusion asks for synchronously.
pub(super) async fn discover(state: &SessionState, statement: &Statement) -> Result<()> {
    // Planning reports a name that is not valid.
    let names = state
        .resolve_table_references(statement)
        .unwrap_or_default();
    for name in &names {
        catalog::find_schema(state, name).await?;
    }
    // A view that cannot be planned has no columns, so it would be described as empty.
    if let Statement::Statement(inner) = statement
        && let ast::Statement::ExplainTable { .. } = inner.as_ref()
        && let Some(name) = names.first()
        && let Some(schema) = catalog::lance_schema(state, name)
        && let Some(table) = schema.table(name.table()).await?
    {
        catalog::check_view(table.as_ref())?;
    }
    Ok(())
}

/// Runs `ddl` if it concerns what is stored or temporary, and says whether it did.
pub(super) async fn run_ddl(state: &SessionState, ddl: &DdlStatement) -> Result<bool> {
    match ddl {
        DdlStatement::CreateCatalogSchema(create) => {
            create_schema(state, &create.schema_name, create.if_not_exists).await
        }
        DdlStatement::DropCatalogSchema(drop) => drop_schema(state, drop).await,
        DdlStatement::DropTable(drop) => temporary::drop(state, &drop.name).await,
        DdlStatement::DropView(drop) => {
            let name = drop.name.table();
            match catalog::find_schema(state, &drop.name).await? {
                Some(schema)
                    if !schema.registered().table_exist(name) && schema.has_view(name).await? =>
                {
                    schema.delete_view(name).await.map(|()| true)
                }
                _ => Ok(false),
            }
        }
        DdlStatement::CreateView(logical::CreateView { name, .. })
        | DdlStatement::CreateMemoryTable(logical::CreateMemoryTable { name, .. }) => {
            catalog::find_schema(state, name).await.map(|_| false)
        }
        _ => Ok(false),
    }
}

/// `name` is as DataFusion gives it, with a dot after any catalog.
async fn create_schema(state: &SessionState, name: &str, if_not_exists: bool) -> Result<bool> {
    let (inside, name) = match name.split('.').collect::<Vec<_>>()[..] {
        [schema] => (TableReference::partial(schema, ""), schema),
        [catalog, schema] => (TableReference::full(catalog, schema, ""), schema),
        _ => return Ok(false),
    };
    let Some(root) = catalog::root_of(state, &inside) else {
        return Ok(false);
    };
    root.refresh_children().await?;
    let is_new = state.schema_for_ref(inside).is_err() && root.create_child(name).await?;
    if !is_new && !if_not_exists {
        return plan_err!("schema '{name}' already exists");
    }
    Ok(true)
}

async fn drop_schema(state: &SessionState, drop: &DropCatalogSchema) -> Result<bool> {
    let inside = match drop.name.clone() {
        SchemaReference::Bare { schema } => TableReference::partial(schema, ""),
        SchemaReference::Full { schema, catalog } => TableReference::full(catalog, schema, ""),
    };
    let root = catalog::root_of(state, &inside);
    if let Some(root) = &root {
        root.refresh_children().await?;
    }
    match (catalog::lance_schema(state, &inside), root) {
        (Some(schema), Some(root)) if !schema.is_root() => {
            root.drop_child(&schema, drop.cascade).await.map(|()| true)
        }
        (Some(schema), _) if catalog::is_attached(state, schema.catalog_name()) => {
            plan_err!(
                "'{}' is the root of an attached catalog; use DETACH",
                drop.name
            )
        }
        (Some(_), _) if drop.cascade => plan_err!(
            "DROP SCHEMA .. CASCADE is not supported on the Lance folder '{}': it would leave the datasets; use DROP TABLE",
            drop.name
        ),
        (None, Some(_)) if state.schema_for_ref(inside).is_err() => match drop.if_exists {
            true => Ok(true),
            false => plan_err!("schema '{}' does not exist", drop.name),
        },
        _ => Ok(false),
    }
}

fn batch<const N: usize>(names: [&str; N], mut rows: Vec<[String; N]>) -> Result<RecordBatch> {
    rows.sort();
    let columns = names.into_iter().enumerate().map(|(at, name)| {
        let values = StringArray::from_iter(rows.iter().map(|row| row.get(at)));
        (name, Arc::new(values) as ArrayRef)
    });
    Ok(RecordBatch::try_from_iter(columns)?)
}

async fn show_schemas(state: &SessionState) -> Result<RecordBatch> {
    let mut rows = Vec::new();
    for name in state.catalog_list().catalog_names() {
        if let Some(root) = catalog::root_of(state, &TableReference::full(name.as_str(), "", "")) {
            root.refresh_children().await?;
        }
        let catalog = state.catalog_list().catalog(&name);
        let schemas = catalog.iter().flat_map(|catalog| catalog.schema_names());
        rows.extend(schemas.map(|schema| [name.clone(), schema]));
    }
    batch(["catalog_name", "schema_name"], rows)
}

/// A schema, after the names of its catalog and itself.
type Listed = (String, String, Arc<dyn SchemaProvider>);

async fn show_tables(state: &SessionState, name: ObjectName) -> Result<RecordBatch> {
    let schemas = match name.0.as_slice() {
        [part] if let Some(ident) = part.as_ident().filter(|i| i.quote_style == Some('\'')) => {
            Box::pin(schemas_at(state, &ident.value)).await?
        }
        _ => {
            Box::pin(schemas_named(
                state,
                expressions::table_name(state, name.clone())?,
            ))
            .await?
        }
    };
    let mut rows = Vec::new();
    for (catalog, name, schema) in schemas {
        for table in schema.table_names() {
            let kind = match schema.table_type(&table).await? {
                Some(TableType::Base) => "BASE TABLE",
                Some(TableType::View) => "VIEW",
                Some(TableType::Temporary) => "LOCAL TEMPORARY",
                None => continue,
            };
            rows.push([catalog.clone(), name.clone(), table, kind.to_owned()]);
        }
    }
    let columns = ["table_catalog", "table_schema", "table_name", "table_type"];
    batch(columns, rows)
}

/// The schemas of a folder that need not be attached.
async fn schemas_at(state: &SessionState, location: &str) -> Result<Vec<Listed>> {
    let shown = without_credentials(location);
    let root = catalog::open_root(state, &shown, location, None, Default::default()).await?;
    if root.lacks_folder() {
        return plan_err!("there is no folder at {shown}");
    }
    root.refresh_children().await?;
    let mut schemas: Vec<Listed> = Vec::new();
    for schema in [root.children(), vec![root]].concat() {
        schema.refresh().await?;
        schemas.push((shown.clone(), schema.name().to_owned(), schema));
    }
    Ok(schemas)
}

/// `name` has the form of a table's, and is that of a catalog, a schema, or both.
async fn schemas_named(state: &SessionState, name: TableReference) -> Result<Vec<Listed>> {
    let (catalog_name, schema_name) = match &name {
        TableReference::Bare { table } if state.catalog_list().catalog(table).is_some() => {
            (table.to_string(), None)
        }
        TableReference::Bare { table } => {
            let default = &state.config_options().catalog.default_catalog;
            (default.clone(), Some(table.to_string()))
        }
        TableReference::Partial { schema, table } => (schema.to_string(), Some(table.to_string())),
        TableReference::Full { .. } => return plan_err!("'{name}' is no name of a schema"),
    };
    let inside = |schema: &str| TableReference::full(catalog_name.as_str(), schema, "");
    let named = inside(schema_name.as_deref().unwrap_or_default());
    if let Some(root) = catalog::root_of(state, &named) {
        root.refresh_children().await?;
    }
    let names = match (schema_name, state.catalog_list().catalog(&catalog_name)) {
        (None, Some(catalog)) => catalog.schema_names(),
        (schema_name, _) => Vec::from_iter(schema_name),
    };
    let mut schemas = Vec::new();
    for schema_name in names {
        let Ok(schema) = state.schema_for_ref(inside(&schema_name)) else {
            return plan_err!("schema '{name}' does not exist");
        };
        if let Some(stored) = catalog::lance_schema(state, &inside(&schema_name)) {
            stored.refresh().await?;
        }
        schemas.push((catalog_name.clone(), schema_name, schema));
    }
    Ok(schemas)
}
