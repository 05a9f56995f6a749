//! Each kind of statement that changes a table, and what it does when nothing else runs.

use std::collections::{BTreeMap, BTreeSet};

/// A row, by column. NULLs are left out.
pub(super) type Row = BTreeMap<String, i64>;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Table {
    pub(super) rows: Vec<Row>,
    pub(super) columns: BTreeSet<String>,
    pub(super) indexes: BTreeSet<String>,
    pub(super) tags: BTreeSet<String>,
    /// The keys that start with `note`.
    pub(super) properties: BTreeSet<String>,
    /// That of the column `id`.
    pub(super) comment: Option<String>,
}

/// The statements that follow [`create`] to make the table that each case starts with.
pub(super) const HISTORY: [&str; 5] = [
    "INSERT INTO t VALUES (3, 30), (4, 40)",
    "CREATE INDEX by_id ON t (id)",
    "INSERT INTO t VALUES (5, 50), (6, 60)",
    "INSERT INTO t VALUES (7, 70), (8, 80)",
    "ALTER TABLE t CREATE TAG first AS OF VERSION 1",
];

pub(super) fn create(stable_row_ids: bool) -> String {
    format!(
        "CREATE TABLE t (id BIGINT PRIMARY KEY, v BIGINT) \
         WITH (enable_stable_row_ids = {stable_row_ids}) TBLPROPERTIES (note = 0) \
         AS VALUES (1, 10), (2, 20)"
    )
}

fn row(id: i64, v: i64) -> Row {
    Row::from([("id".to_owned(), id), ("v".to_owned(), v)])
}

impl Table {
    fn with_rows(rows: impl IntoIterator<Item = Row>) -> Self {
        Self {
            rows: rows.into_iter().collect(),
            columns: ["id", "v"].map(str::to_owned).into(),
            ..Self::default()
        }
    }

    fn with_ids_up_to(last: i64) -> Self {
        Self {
            indexes: ["by_id".to_owned()].into(),
            tags: ["first".to_owned()].into(),
            properties: ["note".to_owned()].into(),
            ..Self::with_rows((1..=last).map(|id| row(id, id * 10)))
        }
    }

    fn update(&mut self, selects: impl Fn(&Row) -> bool, value: impl Fn(i64) -> i64) {
        for row in self.rows.iter_mut().filter(|row| selects(row)) {
            row.insert("v".to_owned(), value(row["v"]));
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Insert,
    InsertByName,
    ReplaceWhere,
    EvolvingInsert,
    EvolvingMerge,
    Copy,
    InsertSelect,
    Overwrite,
    Replace,
    UpdateByKey,
    UpdateByValue,
    /// Rewrites a column of three fragments, and moves a row of the fourth.
    Backfill,
    /// Rewrites the indexed key of one fragment.
    BackfillKey,
    Delete,
    Merge,
    Truncate,
    AddColumn,
    FillColumn,
    Restore,
    Optimize,
    Cluster,
    CreateIndex,
    OptimizeIndexes,
    DropIndex,
    CreateTag,
    DropTag,
    SetProperty,
    UnsetProperty,
    Comment,
    Vacuum,
    DropTable,
    CreateOrReplace,
    Create,
}

use Kind::*;

/// All but `Create`, which needs the table to be gone.
pub(super) const KINDS: [Kind; 32] = [
    Insert,
    InsertByName,
    ReplaceWhere,
    EvolvingInsert,
    EvolvingMerge,
    Copy,
    InsertSelect,
    Overwrite,
    Replace,
    UpdateByKey,
    UpdateByValue,
    Backfill,
    BackfillKey,
    Delete,
    Merge,
    Truncate,
    AddColumn,
    FillColumn,
    Restore,
    Optimize,
    Cluster,
    CreateIndex,
    OptimizeIndexes,
    DropIndex,
    CreateTag,
    DropTag,
    SetProperty,
    UnsetProperty,
    Comment,
    Vacuum,
    DropTable,
    CreateOrReplace,
];

/// A statement, whose number makes its effect differ from that of others of its kind.
#[derive(Debug, Clone, Copy)]
pub(super) struct Statement(pub(super) Kind, pub(super) i64);

impl Statement {
    pub(super) fn sql(self) -> String {
        let Self(kind, n) = self;
        let table = "t (id BIGINT PRIMARY KEY, v BIGINT)";
        match kind {
            Insert => format!("INSERT INTO t (id, v) VALUES (100 + {n}, {n})"),
            InsertByName => format!("INSERT INTO t BY NAME SELECT {n} AS v, 160 + {n} AS id"),
            ReplaceWhere => format!(
                "INSERT INTO t (id, v) REPLACE WHERE id BETWEEN 3 AND 5 OR id > 100 \
                 VALUES (5, {n}), (170 + {n}, {n})"
            ),
            EvolvingInsert => format!(
                "INSERT WITH SCHEMA EVOLUTION INTO t (id, v, e) VALUES (180 + {n}, {n}, {n})"
            ),
            EvolvingMerge => format!(
                "MERGE WITH SCHEMA EVOLUTION INTO t \
                 USING (VALUES (1, {n}), (2, {n}), (7, {n}), (60, {n})) AS s (id, m{n}) \
                 ON t.id = s.id WHEN MATCHED THEN UPDATE SET * \
                 WHEN NOT MATCHED THEN INSERT (id, v, m{n}) VALUES (s.id, {n}, s.m{n})"
            ),
            Copy => format!(
                "COPY (SELECT 110 + {n} AS id, {n} AS v) TO 'faulty://store/db/t.lance' \
                 STORED AS LANCE OPTIONS (mode 'append')"
            ),
            InsertSelect => format!(
                "INSERT INTO t (id, v) SELECT 120 + {n}, 1000 + count(*) FROM t WHERE id > 0"
            ),
            Overwrite => format!("INSERT OVERWRITE t (id, v) VALUES (130 + {n}, {n})"),
            Replace => format!("REPLACE INTO t (id, v) VALUES (2, {n}), (50, {n})"),
            UpdateByKey => format!("UPDATE t SET v = v * 2 + {n} WHERE id IN (1, 5)"),
            UpdateByValue => format!("UPDATE t SET v = v + 25 * {n} WHERE v < 25"),
            Backfill => format!("UPDATE t SET v = v * 3 + {n} WHERE id <> 7"),
            BackfillKey => format!(
                "UPDATE t SET id = id + 200 * {n} FROM (VALUES (1), (2)) AS s (k) WHERE id = k"
            ),
            Delete => format!("DELETE FROM t WHERE id = 4 + {n}"),
            Merge => format!(
                "MERGE INTO t USING (VALUES (3), (50)) AS s (id) ON t.id = s.id \
                 WHEN MATCHED THEN UPDATE SET v = v - 10 * {n} \
                 WHEN NOT MATCHED THEN INSERT (id, v) VALUES (s.id, {n})"
            ),
            Truncate => "TRUNCATE t".to_owned(),
            AddColumn => format!("ALTER TABLE t ADD COLUMN c{n} BIGINT"),
            FillColumn => format!("ALTER TABLE t ADD COLUMN c{n} BIGINT DEFAULT v"),
            Restore => "RESTORE TABLE t TO VERSION AS OF 4".to_owned(),
            Optimize => "OPTIMIZE t".to_owned(),
            Cluster => "OPTIMIZE t WHERE id > 2 ORDER BY (v DESC)".to_owned(),
            CreateIndex => format!("CREATE INDEX by_v{n} ON t (v)"),
            OptimizeIndexes => "OPTIMIZE INDEXES ON t".to_owned(),
            DropIndex => "DROP INDEX IF EXISTS by_id ON t".to_owned(),
            CreateTag => format!("ALTER TABLE t CREATE TAG tag{n} AS OF VERSION 2"),
            DropTag => "ALTER TABLE t DROP TAG IF EXISTS first".to_owned(),
            SetProperty => format!("ALTER TABLE t SET TBLPROPERTIES (note{n} = {n})"),
            UnsetProperty => "ALTER TABLE t UNSET TBLPROPERTIES IF EXISTS (note)".to_owned(),
            Comment => format!("COMMENT ON COLUMN t.id IS '{n}'"),
            Vacuum => "VACUUM t WITH (retain_n_versions = 1)".to_owned(),
            DropTable => "DROP TABLE IF EXISTS t".to_owned(),
            CreateOrReplace => {
                format!("CREATE OR REPLACE TABLE {table} AS VALUES (140 + {n}, {n})")
            }
            Create => format!("CREATE TABLE {table} AS VALUES (150 + {n}, {n})"),
        }
    }

    /// `fourth` is the table's version 4, if it has one.
    fn apply(self, table: Option<Table>, fourth: Option<&Table>) -> Result<Option<Table>, ()> {
        let Self(kind, n) = self;
        let mut table = match (table, kind) {
            (_, DropTable) => return Ok(None),
            (None, Create) => return Ok(Some(Table::with_rows([row(150 + n, n)]))),
            (None, Copy | CreateOrReplace) => Table::with_rows([]),
            (None, Vacuum) => return Ok(None),
            (None, _) | (Some(_), Create) => return Err(()),
            (Some(table), _) => table,
        };
        let t = &mut table;
        match kind {
            Insert => t.rows.push(row(100 + n, n)),
            InsertByName => t.rows.push(row(160 + n, n)),
            ReplaceWhere => {
                t.rows.retain(|row| !matches!(row["id"], 3..=5 | 101..));
                t.rows.extend([row(5, n), row(170 + n, n)]);
            }
            EvolvingInsert => {
                let mut new = row(180 + n, n);
                new.insert("e".to_owned(), n);
                t.columns.insert("e".to_owned());
                t.rows.push(new);
            }
            EvolvingMerge => {
                t.columns.insert(format!("m{n}"));
                for id in [1, 2, 7, 60] {
                    if t.rows.iter().all(|row| row["id"] != id) {
                        t.rows.push(row(id, n));
                    }
                    for row in t.rows.iter_mut().filter(|row| row["id"] == id) {
                        row.insert(format!("m{n}"), n);
                    }
                }
            }
            Copy => t.rows.push(row(110 + n, n)),
            InsertSelect => t.rows.push(row(120 + n, 1000 + t.rows.len() as i64)),
            Overwrite => (t.rows, t.indexes) = (vec![row(130 + n, n)], BTreeSet::new()),
            Replace => {
                t.rows.retain(|row| ![2, 50].contains(&row["id"]));
                t.rows.extend([row(2, n), row(50, n)]);
            }
            UpdateByKey => t.update(|row| [1, 5].contains(&row["id"]), |v| v * 2 + n),
            UpdateByValue => t.update(|row| row["v"] < 25, |v| v + 25 * n),
            Backfill => t.update(|row| row["id"] != 7, |v| v * 3 + n),
            BackfillKey => {
                for row in t.rows.iter_mut().filter(|row| row["id"] <= 2) {
                    row.insert("id".to_owned(), row["id"] + 200 * n);
                }
            }
            Delete => t.rows.retain(|row| row["id"] != 4 + n),
            Merge => {
                for id in [3, 50] {
                    match t.rows.iter().any(|row| row["id"] == id) {
                        true => t.update(|row| row["id"] == id, |v| v - 10 * n),
                        false => t.rows.push(row(id, n)),
                    }
                }
            }
            Truncate => t.rows.clear(),
            AddColumn | FillColumn => {
                t.columns.insert(format!("c{n}"));
                for row in t.rows.iter_mut().filter(|_| kind == FillColumn) {
                    row.insert(format!("c{n}"), row["v"]);
                }
            }
            Restore | CreateOrReplace => {
                let tags = std::mem::take(&mut t.tags);
                let content = match kind {
                    Restore => fourth.cloned().ok_or(())?,
                    _ => Table {
                        properties: t.properties.clone(),
                        ..Table::with_rows([row(140 + n, n)])
                    },
                };
                *t = Table { tags, ..content };
            }
            CreateIndex => _ = t.indexes.insert(format!("by_v{n}")),
            DropIndex => _ = t.indexes.remove("by_id"),
            CreateTag => _ = t.tags.insert(format!("tag{n}")),
            DropTag => _ = t.tags.remove("first"),
            SetProperty => _ = t.properties.insert(format!("note{n}")),
            UnsetProperty => _ = t.properties.remove("note"),
            Comment => t.comment = Some(n.to_string()),
            Optimize | Cluster | OptimizeIndexes | Vacuum | DropTable | Create => {}
        }
        table.rows.sort();
        Ok(Some(table))
    }
}

/// The table after `statements`, or `None` if there is none. An error if one of them cannot run.
pub(super) fn run_serially(statements: &[Statement]) -> Result<Option<Table>, ()> {
    let (mut table, mut fourth) = (
        Some(Table::with_ids_up_to(8)),
        Some(Table::with_ids_up_to(6)),
    );
    let mut version = 5;
    for statement in statements {
        table = statement.apply(table, fourth.as_ref())?;
        version = if table.is_some() { version + 1 } else { 0 };
        if version <= 4 {
            fourth = table.clone().filter(|_| version == 4);
        }
    }
    Ok(table)
}
