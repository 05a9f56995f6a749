//! Where statements come from, how they are split, and how a run ends.

use std::io::Read;

use super::Folder;

#[test]
fn tables_outlive_the_program_and_views_do_not() {
    let folder = Folder::new();
    let create = "CREATE TABLE t (a INT); INSERT INTO t VALUES (1), (2); \
                  CREATE VIEW v AS SELECT sum(a) AS s FROM t; SELECT * FROM v";
    let outcome = folder.run(&["db", "--format", "csv", "-c", create]);
    assert_eq!(outcome.stdout, "count\n2\ns\n3\n", "{outcome:?}");
    assert!(outcome.stderr.contains("1 row in "), "{outcome:?}");
    assert!(folder.path().join("db/t.lance/_versions").is_dir());

    let outcome = folder.run(&["db", "-q", "--format", "csv", "-c", "\\d"]);
    assert_eq!(outcome.stdout, "schema,name,type\npublic,t,table\n");
    assert_eq!(outcome.stderr, "");
    assert_eq!(
        folder.print("csv", "SELECT max(a) m FROM 'db/t.lance'"),
        "m\n2\n"
    );
}

#[test]
fn the_shell_says_what_ends_with_the_session() {
    let folder = Folder::new();
    for (sql, note) in [
        (
            "CREATE OR REPLACE VIEW v AS SELECT 1",
            Some("PERSISTENT VIEW"),
        ),
        (
            "/* new */ create temp table t (a INT)",
            Some("the table lasts"),
        ),
        ("CREATE PERSISTENT VIEW v AS SELECT 1 AS a", None),
    ] {
        let outcome = folder.run(&["-c", sql]);
        assert_eq!(outcome.code, Some(0), "{outcome:?}");
        let found = outcome.stderr.lines().find(|line| line.starts_with("Note"));
        assert_eq!(found.is_some(), note.is_some(), "{outcome:?}");
        assert!(
            outcome.stderr.contains(note.unwrap_or_default()),
            "{outcome:?}"
        );
    }
    assert_eq!(folder.print("csv", "SELECT * FROM v"), "a\n1\n");

    let outcome = folder.run(&["--echo", "-c", "ATTACH 'x' AS x (TOKEN 'hunter2')"]);
    assert_eq!(outcome.code, Some(1), "{outcome:?}");
    assert!(!outcome.stderr.contains("hunter2"), "{outcome:?}");
}

#[test]
fn semicolons_inside_quotes_and_comments_split_nothing() {
    let script = "-- it's; a comment\nSELECT 'a;''b' AS \"x;\" /* ; /* ' */ ; */;;\n\
                  SELECT $q$;'$q$ AS y; SELECT E'\\';' AS z -- ;\n;\n\\format ndjson\nSELECT 1 AS n";
    let outcome = Folder::new().pipe(&["-q", "--format", "csv"], script);
    assert_eq!(
        outcome.stdout, "x;\na;'b\ny\n;'\nz\n';\n{\"n\":1}\n",
        "{outcome:?}"
    );
    assert_eq!(outcome.code, Some(0));
}

#[test]
fn commands_and_files_run_in_the_order_given() {
    let folder = Folder::new();
    folder.write("two.sql", "\u{feff}SELECT 2 AS n;\r\n\\i three.sql\r\n");
    folder.write("three.sql", "SELECT 3 AS n");
    let arguments = [
        "--format=csv",
        "-c",
        "SELECT 1 n",
        "-f",
        "two.sql",
        "-c",
        "\\q",
        "-c",
        "bad",
    ];
    let outcome = folder.run(&arguments);
    assert_eq!(outcome.stdout, "n\n1\nn\n2\nn\n3\n", "{outcome:?}");
    assert_eq!(outcome.code, Some(0));
}

#[test]
fn the_first_error_stops_the_run_and_says_where() {
    let folder = Folder::new();
    folder.write("s.sql", "SELECT 1 AS n;\n\nSELECT 2\nFROM (;\nSELECT 3;");
    let outcome = folder.run(&["-q", "--format", "csv", "-f", "s.sql"]);
    assert_eq!((outcome.code, outcome.stdout.as_str()), (Some(1), "n\n1\n"));
    assert!(
        outcome.stderr.starts_with("Error in s.sql, line 3: "),
        "{outcome:?}"
    );
    assert!(!outcome.stderr.contains(".rs"), "{outcome:?}");

    folder.assert_fails("SELECT * FROM nowhere", &["nowhere"]);
    folder.assert_fails("SELECT CAST('x' AS INT)", &["Error: Cast error"]);
    folder.assert_fails("SELECT 1; /* never closed", &["comment"]);
    folder.assert_fails("\\i missing.sql", &["missing.sql"]);
    folder.write("loop.sql", "\\i loop.sql");
    folder.assert_fails("\\i loop.sql", &["include each other"]);
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let endless = "SELECT * FROM range(9000000000000)";
    // 141 says that a later statement did not run.
    for (sql, code) in [
        (endless.to_owned(), 0),
        (format!("{endless}; SELECT 1"), 141),
    ] {
        for format in ["table", "csv", "json"] {
            let folder = Folder::new();
            let mut child = folder
                .command(&["--format", format, "-c", &sql])
                .spawn()
                .unwrap();
            child
                .stdout
                .take()
                .unwrap()
                .read_exact(&mut [0; 100])
                .unwrap();
            let output = child.wait_with_output().unwrap();
            assert_eq!((output.status.code(), output.stderr), (Some(code), vec![]));
        }
    }
}

#[test]
fn a_sort_spills_under_the_memory_limit() {
    let sql = "EXPLAIN ANALYZE SELECT value FROM range(1500000) ORDER BY -value";
    let outcome = Folder::new().run(&["--memory-limit", "8M", "-c", sql]);
    let (_, spills) = outcome
        .stdout
        .split_once("SortExec")
        .expect(&outcome.stderr);
    let (_, spills) = spills.split_once("spill_count=").unwrap();
    assert!(!spills.starts_with('0'), "{outcome:?}");
}

#[test]
fn bad_arguments_are_refused() {
    for arguments in [
        ["--format", "xml"],
        ["--memory-limit", "lots"],
        ["--maxrows", "x"],
    ] {
        let outcome = Folder::new().run(&arguments);
        assert_eq!(outcome.code, Some(2));
        assert!(outcome.stderr.contains(arguments[0]), "{outcome:?}");
    }
    let version = Folder::new().run(&["--version"]).stdout;
    assert_eq!(
        version,
        format!("lance-sql {}\n", env!("CARGO_PKG_VERSION"))
    );
}

#[test]
fn a_file_or_a_table_is_no_folder_of_tables() {
    let folder = Folder::new();
    folder.write("s.sql", "SELECT 1");
    folder.print("csv", "CREATE TABLE t (a INT)");
    for (dir, cause) in [("s.sql", "is a file"), ("t.lance", "is one table")] {
        let outcome = folder.run(&[dir, "-c", "SELECT 1"]);
        assert_eq!(outcome.code, Some(1));
        assert!(outcome.stderr.contains(cause), "{outcome:?}");
    }
}

#[test]
fn the_demo_shows_pruning() {
    let demo = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/demo.sql");
    let outcome = Folder::new().run(&["-f", demo]);
    assert_eq!(outcome.code, Some(0), "{outcome:?}");
    assert!(
        outcome.stdout.contains("fragments=1/12"),
        "{}",
        outcome.stdout
    );
}
