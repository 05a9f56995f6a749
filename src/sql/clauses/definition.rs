//! The clauses of the `CREATE` and `DROP` statements that DataFusion plans.

use datafusion::common::not_impl_err;
use datafusion::error::Result;
use datafusion::sql::sqlparser::ast::{
    CreateFunction, CreateTable, CreateTableOptions, CreateView, DropBehavior, DropFunction,
    FunctionDesc, ObjectType, SchemaName, Statement, ViewColumnDef,
};

use super::columns::check_datafusion_table;

/// Checks `statement`, or returns `None` if it is none of these.
pub(super) fn check_definition(statement: &Statement) -> Option<Result<()>> {
    Some(match statement {
        Statement::CreateTable(table) => check_create_table(table),
        Statement::CreateView(view) => check_create_view(view),
        Statement::CreateFunction(function) => check_create_function(function),
        Statement::CreateSchema {
            schema_name,
            if_not_exists: _,
            with,
            options,
            default_collate_spec,
            clone,
        } => refuse_in(
            "CREATE SCHEMA",
            &[
                (
                    !matches!(schema_name, SchemaName::Simple(_)),
                    "AUTHORIZATION",
                ),
                (with.is_some(), "WITH"),
                (options.is_some(), "OPTIONS"),
                (default_collate_spec.is_some(), "DEFAULT COLLATE"),
                (clone.is_some(), "CLONE"),
            ],
        ),
        Statement::CreateDatabase {
            db_name: _,
            if_not_exists: _,
            location,
            managed_location,
            or_replace,
            transient,
            clone,
            data_retention_time_in_days,
            max_data_extension_time_in_days,
            external_volume,
            catalog,
            replace_invalid_characters,
            default_ddl_collation,
            storage_serialization_policy,
            comment,
            default_charset,
            default_collation,
            catalog_sync,
            catalog_sync_namespace_mode,
            catalog_sync_namespace_flatten_delimiter,
            with_tags,
            with_contacts,
        } => refuse_in(
            "CREATE DATABASE",
            &[
                (location.is_some(), "LOCATION"),
                (managed_location.is_some(), "MANAGEDLOCATION"),
                (*or_replace, "OR REPLACE"),
                (*transient, "TRANSIENT"),
                (clone.is_some(), "CLONE"),
                (
                    data_retention_time_in_days.is_some(),
                    "DATA_RETENTION_TIME_IN_DAYS",
                ),
                (
                    max_data_extension_time_in_days.is_some(),
                    "MAX_DATA_EXTENSION_TIME_IN_DAYS",
                ),
                (external_volume.is_some(), "EXTERNAL_VOLUME"),
                (catalog.is_some(), "CATALOG"),
                (
                    replace_invalid_characters.is_some(),
                    "REPLACE_INVALID_CHARACTERS",
                ),
                (default_ddl_collation.is_some(), "DEFAULT_DDL_COLLATION"),
                (
                    storage_serialization_policy.is_some(),
                    "STORAGE_SERIALIZATION_POLICY",
                ),
                (comment.is_some(), "COMMENT"),
                (default_charset.is_some(), "CHARACTER SET"),
                (default_collation.is_some(), "COLLATE"),
                (catalog_sync.is_some(), "CATALOG_SYNC"),
                (
                    catalog_sync_namespace_mode.is_some(),
                    "CATALOG_SYNC_NAMESPACE_MODE",
                ),
                (
                    catalog_sync_namespace_flatten_delimiter.is_some(),
                    "CATALOG_SYNC_NAMESPACE_FLATTEN_DELIMITER",
                ),
                (with_tags.is_some(), "WITH TAG"),
                (with_contacts.is_some(), "WITH CONTACT"),
            ],
        ),
        Statement::Drop {
            object_type,
            if_exists: _,
            names: _,
            cascade,
            restrict,
            purge,
            temporary,
            table,
        } => {
            // Nothing records which views read a table or a view.
            let has_dependents = !matches!(object_type, ObjectType::Schema);
            refuse_in(
                &format!("DROP {object_type}"),
                &[
                    (*cascade && has_dependents, "CASCADE"),
                    (*restrict && has_dependents, "RESTRICT"),
                    (*purge, "PURGE"),
                    (*temporary, "TEMPORARY"),
                    (table.is_some(), "ON"),
                ],
            )
        }
        Statement::DropFunction(DropFunction {
            if_exists: _,
            func_desc,
            drop_behavior,
        }) => {
            let has_types = (func_desc.iter())
                .any(|FunctionDesc { name: _, args }| args.iter().flatten().next().is_some());
            refuse_in(
                "DROP FUNCTION",
                &[
                    (func_desc.len() > 1, "more than one function"),
                    (has_types, "a list of arguments"),
                    (
                        matches!(drop_behavior, Some(DropBehavior::Cascade)),
                        "CASCADE",
                    ),
                ],
            )
        }
        _ => return None,
    })
}

fn refuse_in(statement: &str, clauses: &[(bool, &str)]) -> Result<()> {
    match clauses.iter().find(|(is_present, _)| *is_present) {
        Some((_, clause)) => not_impl_err!("{clause} is not supported in {statement}"),
        None => Ok(()),
    }
}

/// A table outside the Lance schemas, or one inside `EXPLAIN`.
fn check_create_table(table: &CreateTable) -> Result<()> {
    let CreateTable {
        or_replace: _,
        temporary: _,
        external: _,
        dynamic: _,
        global: _,
        if_not_exists: _,
        transient: _,
        volatile: _,
        iceberg: _,
        snapshot: _,
        name: _,
        columns,
        constraints,
        hive_distribution: _,
        hive_formats: _,
        table_options,
        file_format: _,
        location: _,
        query: _,
        without_rowid: _,
        like: _,
        clone: _,
        version: _,
        comment: _,
        on_commit: _,
        on_cluster: _,
        primary_key: _,
        order_by: _,
        partition_by: _,
        cluster_by: _,
        clustered_by: _,
        inherits: _,
        partition_of: _,
        for_values: _,
        strict: _,
        copy_grants: _,
        enable_schema_evolution: _,
        change_tracking: _,
        data_retention_time_in_days: _,
        max_data_extension_time_in_days: _,
        default_ddl_collation: _,
        with_aggregation_policy: _,
        with_row_access_policy: _,
        with_storage_lifecycle_policy: _,
        with_tags: _,
        external_volume: _,
        base_location: _,
        catalog: _,
        catalog_sync: _,
        storage_serialization_policy: _,
        target_lag: _,
        warehouse: _,
        refresh_mode: _,
        initialize: _,
        require_user: _,
        diststyle: _,
        distkey: _,
        sortkey: _,
        backup: _,
    } = table;
    // DataFusion's refusal quotes the whole statement, with any credentials.
    let has_options = !matches!(table_options, CreateTableOptions::None);
    refuse_in("this CREATE TABLE", &[(has_options, "a list of options")])?;
    check_datafusion_table(columns, constraints)
}

fn check_create_view(view: &CreateView) -> Result<()> {
    let CreateView {
        or_alter,
        or_replace: _,
        materialized: _,
        secure,
        name: _,
        name_before_not_exists: _,
        columns,
        query: _,
        options,
        cluster_by: _,
        comment: _,
        with_no_schema_binding: _,
        if_not_exists: _,
        temporary: _,
        copy_grants: _,
        to: _,
        params,
    } = view;
    let has_types = columns.iter().any(|column| {
        let ViewColumnDef {
            name: _,
            data_type,
            options: _,
        } = column;
        data_type.is_some()
    });
    refuse_in(
        "CREATE VIEW",
        &[
            (*or_alter, "OR ALTER"),
            (*secure, "SECURE"),
            (has_types, "a column's type"),
            (
                !matches!(options, CreateTableOptions::None),
                "a list of options",
            ),
            (params.is_some(), "ALGORITHM, DEFINER or SQL SECURITY"),
        ],
    )
}

fn check_create_function(function: &CreateFunction) -> Result<()> {
    let CreateFunction {
        or_alter,
        or_replace: _,
        temporary: _,
        if_not_exists,
        name: _,
        args: _,
        return_type: _,
        function_body: _,
        behavior: _,
        called_on_null,
        parallel: _,
        security,
        set_params,
        using,
        language: _,
        determinism_specifier,
        options,
        remote_connection,
    } = function;
    refuse_in(
        "CREATE FUNCTION",
        &[
            (*or_alter, "OR ALTER"),
            (*if_not_exists, "IF NOT EXISTS"),
            (called_on_null.is_some(), "STRICT or ON NULL INPUT"),
            (security.is_some(), "SECURITY"),
            (!set_params.is_empty(), "SET"),
            (using.is_some(), "USING"),
            (determinism_specifier.is_some(), "DETERMINISTIC"),
            (options.is_some(), "OPTIONS"),
            (remote_connection.is_some(), "REMOTE WITH CONNECTION"),
        ],
    )
}
