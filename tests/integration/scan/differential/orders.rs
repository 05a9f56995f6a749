//! A table whose columns are stored in order gives, row for row, what a `MemTable` of the same rows
//! gives. `orders.sql` has the rows and the queries.

use std::collections::HashMap;

use super::*;

/// The lines of one `-- [name]` section of `orders.sql`.
fn section(name: &str) -> Vec<String> {
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
    let path = folder.join("tests/integration/scan/differential/orders.sql");
    let text = std::fs::read_to_string(path).unwrap();
    let (_, rest) = text.split_once(&format!("-- [{name}]\n")).unwrap();
    let lines = rest.lines().take_while(|line| !line.starts_with("-- ["));
    let lines = lines.filter(|line| !line.is_empty() && !line.starts_with("--"));
    lines.map(str::to_owned).collect()
}

struct Layout {
    /// Picks this layout's quarter of the queries on expressions.
    number: usize,
    is_declared: bool,
    /// One condition for each file.
    files: &'static [&'static str],
    settings: &'static [&'static str],
}

impl Layout {
    async fn write(&self, folder: &TempDir) -> LanceTableProvider {
        let (ctx, location) = (session(), folder.path().to_str().unwrap());
        ctx.register_lance_schema("public", location, HashMap::new())
            .await
            .unwrap();
        let rows = section("rows").join(" ");
        let (create, order) = match self.is_declared {
            true => ("CREATE TABLE t WITH ORDER (g, w) AS", "v"),
            false => ("CREATE TABLE t AS", "id"),
        };
        for (number, file) in self.files.iter().enumerate() {
            let write = if number == 0 { create } else { "INSERT INTO t" };
            let sql = format!("{write} SELECT * FROM ({rows}) WHERE {file} ORDER BY {order}");
            ctx.lance_sql(&sql).await.unwrap().collect().await.unwrap();
        }
        let uri = format!("{location}/t.lance");
        let table = LanceTableProvider::open(&uri).await.unwrap();
        let files = table.dataset().await.unwrap().fragments().len();
        assert_eq!(files, self.files.len());
        table
    }

    fn queries(&self) -> Vec<String> {
        let (mut queries, shapes) = (section("queries"), section("shapes"));
        for (row, expression) in section("expressions").iter().enumerate() {
            let own = shapes.iter().enumerate();
            let own = own.filter(|(column, _)| (row + column) % 4 == self.number);
            queries.extend(own.map(|(_, shape)| shape.replace("$e", expression)));
        }
        queries
    }

    async fn check(self) {
        let folder = TempDir::new().unwrap();
        let table = self.write(&folder).await;
        let (memory, plain, installed) =
            (session(), session_with(table.clone()), session_with(table));
        installed.install_lance().unwrap();
        let shuffled = section("rows").join(" ");
        run(&memory, &format!("CREATE TABLE t AS {shuffled} ORDER BY v")).await;
        // DataFusion has fewer faults in one partition.
        run(&memory, "SET datafusion.execution.target_partitions = 1").await;
        for ctx in [&plain, &installed] {
            for setting in self.settings {
                run(ctx, &format!("SET datafusion.{setting}")).await;
            }
        }

        let (anywhere, after_install) = (section("no sort"), section("no sort after install"));
        let declared = section("no sort if declared");
        let needs_install = section("wrong in DataFusion");
        let mut failures = Vec::new();
        for sql in self
            .queries()
            .iter()
            .chain(&anywhere)
            .chain(&after_install)
            .chain(&declared)
        {
            let wanted = try_run(&memory, sql).await.map(|found| found.rows);
            for (name, ctx) in [("plain", &plain), ("installed", &installed)] {
                if name == "plain" && needs_install.iter().any(|part| sql.contains(part)) {
                    continue;
                }
                let needs_no_sort = anywhere.contains(sql)
                    || (name == "installed" && after_install.contains(sql))
                    || (self.is_declared && declared.contains(sql));
                let problem = match (&wanted, try_run(ctx, sql).await) {
                    (Err(error), _) => format!("in memory: {error}"),
                    (_, Err(error)) => error.to_string(),
                    (Ok(wanted), Ok(found)) if found.rows != *wanted => {
                        format!("{:?}, not\n{wanted:?}\n{}", found.rows, found.explained())
                    }
                    (_, Ok(found)) if needs_no_sort && found.explained().contains("SortExec") => {
                        format!("it sorts\n{}", found.explained())
                    }
                    _ => continue,
                };
                failures.push(format!("{name}: {sql}\n{problem}"));
            }
        }
        assert!(failures.is_empty(), "{}", failures.join("\n\n"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn sorted_by_accident_in_one_file() {
    let layout = Layout {
        number: 0,
        is_declared: false,
        files: &["true"],
        settings: &[],
    };
    layout.check().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn sorted_by_accident_in_several_files() {
    let layout = Layout {
        number: 1,
        is_declared: false,
        files: &["id < -5", "id BETWEEN -5 AND 1", "id > 1"],
        settings: &["execution.batch_size = 5"],
    };
    layout.check().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn sorted_by_declaration_in_one_file() {
    let layout = Layout {
        number: 2,
        is_declared: true,
        files: &["true"],
        settings: &[
            "execution.batch_size = 5",
            "optimizer.prefer_hash_join = false",
            "optimizer.prefer_existing_sort = true",
        ],
    };
    layout.check().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn sorted_by_declaration_in_several_files() {
    let layout = Layout {
        number: 3,
        is_declared: true,
        files: &["g < 2", "g = 2", "g > 2"],
        settings: &[
            "execution.batch_size = 7",
            "execution.target_partitions = 3",
        ],
    };
    layout.check().await;
}
