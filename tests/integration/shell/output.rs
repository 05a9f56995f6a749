//! The output formats.

use super::Folder;

const ROWS: &str = "SELECT * FROM (VALUES (1, 'a,\"b\"', [1.5]), (NULL, '日本', NULL)) t(n, s, l)";

#[test]
fn every_format_prints_the_same_rows() {
    let folder = Folder::new();
    let table = "\
+------+-------+-------+
| n    | s     | l     |
+------+-------+-------+
| 1    | a,\"b\" | [1.5] |
| NULL | 日本  | NULL  |
+------+-------+-------+
";
    assert_eq!(folder.print("table", ROWS), table);
    assert_eq!(
        folder.print("csv", ROWS),
        "n,s,l\n1,\"a,\"\"b\"\"\",[1.5]\n,日本,\n"
    );
    assert_eq!(
        folder.print("tsv", ROWS),
        "n\ts\tl\n1\t\"a,\"\"b\"\"\"\t[1.5]\n\t日本\t\n"
    );
    let (first, second) = (
        r#"{"n":1,"s":"a,\"b\"","l":[1.5]}"#,
        r#"{"n":null,"s":"日本","l":null}"#,
    );
    assert_eq!(folder.print("ndjson", ROWS), format!("{first}\n{second}\n"));
    assert_eq!(
        folder.print("json", ROWS),
        format!("[{first},\n{second}]\n")
    );
}

#[test]
fn an_empty_result_keeps_its_header() {
    let (folder, sql) = (Folder::new(), "SELECT 1 AS n WHERE false");
    assert_eq!(folder.print("csv", sql), "n\n");
    assert_eq!(folder.print("json", sql), "[]\n");
    assert_eq!(folder.print("table", sql), "+---+\n| n |\n+---+\n+---+\n");
}

#[test]
fn only_the_table_format_shortens() {
    let folder = Folder::new();
    let sql = "SELECT range(768) AS v, CAST(repeat('a', 100) AS BYTEA) AS b";
    let table = folder.print("table", sql);
    assert!(
        table.contains("| [0, 1, 2, … 768 items] | 6161616161616161… 100 bytes |"),
        "{table}"
    );
    for format in ["csv", "json"] {
        let whole = folder.print(format, sql);
        assert!(
            whole.contains("767]") && whole.contains(&"61".repeat(100)),
            "{whole}"
        );
    }

    let limited = |format| {
        folder.run(&[
            "-q",
            "--maxrows=2",
            "--format",
            format,
            "-c",
            "SELECT * FROM range(5)",
        ])
    };
    let table = limited("table");
    assert!(
        table.stdout.ends_with("| 1     |\n| …     |\n+-------+\n"),
        "{table:?}"
    );
    assert!(
        table.stderr.starts_with("5 rows; the first 2 are shown"),
        "{table:?}"
    );
    assert_eq!(limited("csv").stdout.lines().count(), 6);
}

#[test]
fn control_characters_are_escaped() {
    let folder = Folder::new();
    let value = "chr(27) || '[2J' || chr(155) || chr(10)";
    let sql = format!("SELECT {value} AS v");
    assert!(
        folder
            .print("table", &sql)
            .contains(r"| \u{1b}[2J\u{9b}\n |")
    );
    assert_eq!(
        folder.print("ndjson", &sql),
        "{\"v\":\"\\u001b[2J\\u009b\\n\"}\n"
    );
    // A file or a pipe gets the value itself.
    assert_eq!(folder.print("csv", &sql), "v\n\"\u{1b}[2J\u{9b}\n\"\n");
    folder.assert_fails(&format!("SELECT CAST({value} AS INT)"), &[r"\u{1b}[2J"]);
}

#[test]
fn formulas_are_escaped_on_request() {
    let folder = Folder::new();
    let sql = "SELECT '=1+1' AS \"@a\", -5 AS b, ' -x' AS c, 'x' AS d";
    let outcome = folder.run(&["--format=csv", "--escape-formulas", "-c", sql]);
    assert_eq!(outcome.stdout, "'@a,b,c,d\n'=1+1,-5,' -x,x\n");
    assert_eq!(folder.print("csv", sql), "@a,b,c,d\n=1+1,-5, -x,x\n");
}

#[test]
fn expanded_tables_have_one_column_a_line() {
    let script = format!("\\x\n{ROWS} LIMIT 1;\n\\x off\nSELECT 1 AS n");
    let expected = "\
-[ row 1 ]-
n | 1
s | a,\"b\"
l | [1.5]
+---+
| n |
+---+
| 1 |
+---+
";
    assert_eq!(Folder::new().print("table", &script), expected);
}

#[test]
fn the_arrow_format_is_a_stream_that_loads_again() {
    let folder = Folder::new();
    folder.print("csv", &format!("CREATE TABLE t AS {ROWS}"));
    let mut command = folder.command(&["--format", "arrow", "-c", "SELECT * FROM t"]);
    let bytes = command.output().unwrap().stdout;
    let reader = arrow::ipc::reader::StreamReader::try_new(&bytes[..], None).unwrap();
    assert_eq!(reader.schema().field(1).data_type().to_string(), "Utf8");
    folder.write("t.arrow", &bytes);
    assert_eq!(
        folder.print("json", "SELECT * FROM 't.arrow'"),
        folder.print("json", ROWS)
    );
}

#[test]
fn a_name_in_another_case_gets_a_hint() {
    let folder = Folder::new();
    folder.print("csv", r#"CREATE TABLE "Sales" ("Price" INT)"#);
    for (sql, name) in [
        ("SELECT * FROM Sales", "Sales"),
        ("INSERT INTO public.sales VALUES (1)", "Sales"),
        ("OPTIMIZE Sales", "Sales"),
        ("DROP TABLE Sales", "Sales"),
        (r#"SELECT Price FROM "Sales""#, "Price"),
        (r#"DELETE FROM "Sales" s WHERE s.price = 1"#, "Price"),
        (r#"UPDATE "Sales" SET Price = 1"#, "Price"),
    ] {
        folder.assert_fails(
            sql,
            &[&format!(r#"Did you mean "{name}"?"#), "double quotes"],
        );
    }
}
